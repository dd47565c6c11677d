"""One error path above the stack, whose predictor is the language model itself."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from pcformer.config import ModelConfig, PredictiveConfig
from pcformer.model.error_path import ErrorPath
from pcformer.model.memory import ErrorRecall, Errors, Memory
from pcformer.model.state import LayerState

Expectation = Callable[[Tensor], Tensor]
"""From the decoder's output to the embedding that the model expects next."""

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
    """One head as wide as the model, and a gain for an output map: these errors already lie in the output's space."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(replace(config, head_dim=config.width))
        nn.init.constant_(self.sharpness, INITIAL_INVERSE_TEMPERATURE / math.sqrt(config.width))
        self.output = Gain(config.width)


class OutputErrorPath(ErrorPath):
    """
    o[t] = layer_norm(embedding[t])
    p[t] = sum over tokens w of softmax(logits(h[t]))[w] * layer_norm(embedding(w))
    e[t] = o[t] - p[t-1]
    y[t] = h[t] + memory(e)[t]

    With tied embeddings, e[t] is close to the gradient of the token's log-probability with respect to h[t-1].
    The task loss trains the predictor already, so free energy is measured here but has no gradient.
    """

    def __init__(self, config: ModelConfig, expectation: Expectation) -> None:
        settings = config.predictive
        memories = {name: getattr(settings, name) for name in ("memory", "alpha", "working_memory")}
        super().__init__(replace(config, predictive=PredictiveConfig(observation="embedding", **memories)), 0)
        self.expectation = expectation

    @property
    def predicts(self) -> bool:
        return self.config.kind == "predictive"

    def build_predictor(self) -> None:
        return None

    def predict(self, h: Tensor, observation: Tensor) -> tuple[Tensor, Tensor | None]:
        if not self.predicts:
            return super().predict(h, observation)
        # Training through p gains nothing and costs time, but an attack on the finished model must see every gradient.
        return self.expectation(h.detach() if self.training else h), None

    def build_memories(self) -> dict[str, Memory[Errors, Any]]:
        memories = super().build_memories()
        return memories | {"recall": OutputRecall(self.config)} if "recall" in memories else memories

    def _penalty(self, state: LayerState | None) -> Tensor | None:
        return torch.zeros_like(self.drift.reference) if self.predicts else None
