"""One error path above the stack, whose predictor is the language model itself."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from pcformer.config import ModelConfig, PredictiveConfig
from pcformer.model.error_path import ErrorPath
from pcformer.model.memory import ErrorRecall
from pcformer.model.state import LayerState
from pcformer.model.transformer import Standardiser
from pcformer.model.vocabulary import Vocabulary

INITIAL_GAIN = 0.3
INITIAL_INVERSE_TEMPERATURE = 14.0
"""Of the cosine between two cues, at any width."""


class Gain(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((width,), INITIAL_GAIN))

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * x


class OutputRecall(ErrorRecall):
    """One head as wide as the model. With tied embeddings, errors lie in the output's space and need only a gain."""

    def __init__(self, config: ModelConfig, standardise: bool) -> None:
        super().__init__(replace(config, head_dim=config.width))
        nn.init.constant_(self.sharpness, INITIAL_INVERSE_TEMPERATURE / math.sqrt(config.width))
        if config.tie_embeddings:
            self.output = Gain(config.width)
        if standardise:  # Or a published model's few huge channels would make all cues alike.
            self.norm = nn.Sequential(Standardiser(config.width), self.norm)


class OutputErrorPath(ErrorPath):
    """
    o[t] = layer_norm(embedding[t])
    p[t] = sum over tokens w of softmax(logits(h[t]))[w] * layer_norm(embedding(w))
    e[t] = o[t] - p[t-1]
    y[t] = h[t] + memory(e)[t]

    With tied embeddings, e[t] is close to the gradient of the token's log-probability with respect to h[t-1].
    The task loss trains the predictor already, so free energy is measured here but has no gradient.
    """

    def __init__(self, config: ModelConfig, vocabulary: Vocabulary) -> None:
        kept = {name: getattr(config.predictive, name) for name in ("place", "memory", "alpha", "working_memory")}
        super().__init__(replace(config, predictive=PredictiveConfig(observation="embedding", **kept)), 0)
        if "recall" in self.memories:
            self.recall = OutputRecall(self.config, config.predictive.standardise)
        self._vocabulary = [vocabulary]  # In a list, so that its weights are not stored a second time.

    @property
    def predicts(self) -> bool:
        return self.config.kind == "predictive"

    def build_predictor(self) -> None:
        return None

    def _predict(self, h: Tensor, observation: Tensor, state: LayerState | None) -> tuple[Tensor, Tensor | None]:
        [vocabulary] = self._vocabulary
        if not self.predicts:
            return self.predict(h, observation)
        # Training through p gains nothing and costs time, but an attack on the finished model must see every gradient.
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.training):
            if state is None or torch.is_grad_enabled():
                return vocabulary.expectation(h, vocabulary.normalised_embeddings()), None
            if state.embeddings is None:
                state.embeddings = vocabulary.normalised_embeddings()
            return vocabulary.expectation(h, state.embeddings), None

    def _penalty(self, state: LayerState | None) -> Tensor | None:
        return torch.zeros_like(self.drift.reference) if self.predicts else None
