"""One error path above the stack, whose predictor is the language model itself."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from pcformer.config import ModelConfig, PredictiveConfig
from pcformer.errors import UserError
from pcformer.model.error_path import ErrorPath
from pcformer.model.memory import ErrorRecall
from pcformer.model.predictors import OutputPredictor
from pcformer.model.transformer import Standardiser
from pcformer.model.vocabulary import Vocabulary

INITIAL_GAIN = 0.3
INITIAL_INVERSE_TEMPERATURE = 14.0
"""Of the cosine between a query and a key, at any width."""


class Gain(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((width,), INITIAL_GAIN))

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * x


class OutputRecall(ErrorRecall):
    """One head as wide as the model.

    Errors in the output layer's rows lie in the output's space, and need only a gain.
    """

    def __init__(self, config: ModelConfig, standardise: bool, in_output_space: bool) -> None:
        super().__init__(replace(config, head_dim=config.width))
        nn.init.constant_(self.sharpness, INITIAL_INVERSE_TEMPERATURE / math.sqrt(config.width))
        if in_output_space:
            self.output = Gain(config.width)
        if standardise:  # Or a published model's few huge channels would make all keys alike.
            self.norm = nn.Sequential(Standardiser(config.width), self.norm)


def output_error_path(config: ModelConfig, path_class: type[ErrorPath], vocabulary: Vocabulary | None) -> ErrorPath:
    """
    o[t] = layer_norm(embedding[t]), or with `observation: head`, of the token's row in the output layer
    p[t] = the expectation of o[t+1] under the model's own next-token distribution
    e[t] = o[t] - p[t-1]
    y[t] = h[t] + memory(e)[t]
    """
    if vocabulary is None:
        raise UserError("model.predictive.place output needs a task with a vocabulary; set it to layers.")
    kept = {name: getattr(config.predictive, name) for name in ("place", "memory", "alpha", "working_memory")}
    path = path_class(replace(config, predictive=PredictiveConfig(observation="embedding", **kept)), 0)
    if type(path.memories.get("recall")) is ErrorRecall:
        in_output_space = config.tie_embeddings or config.observes_head
        path.recall = OutputRecall(path.config, config.predictive.standardise, in_output_space)
    if isinstance(path.predictor, OutputPredictor):
        path.predictor.bind(vocabulary)
    return path
