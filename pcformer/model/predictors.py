"""What makes the prediction p[t]: a linear head in a layer, or the language model itself above the stack."""

from typing import Any

import torch
from torch import Tensor, nn

from pcformer.config import ModelConfig
from pcformer.kernels.matmul import Linear, full_precision
from pcformer.model.state import LayerState
from pcformer.model.transformer import build_norm
from pcformer.model.vocabulary import Vocabulary

LOG_VARIANCE_LIMIT = 4.0


class Predictor(nn.Module):
    """p[t] = head(norm(h[t]))"""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, error_width, settings = config.width, config.error_width, config.predictive
        self.norm = build_norm(config)
        self.head = Linear(width, error_width, config.bias)
        self.window_heads = nn.ModuleList(Linear(width, error_width, config.bias) for _ in range(settings.window - 1))
        self.variance_head = Linear(width, error_width) if settings.precision else None
        if self.variance_head is not None:
            nn.init.zeros_(self.variance_head.weight)
            nn.init.zeros_(self.variance_head.bias)

    def forward(self, h: Tensor, state: LayerState | None = None) -> tuple[Tensor, Tensor | None]:
        """The prediction p and, with `precision`, the log-variance v of its error."""
        normed = self.norm(h)
        if self.variance_head is None:
            return self.head(normed), None
        log_variance = full_precision(self.variance_head(normed))
        return self.head(normed), log_variance.clamp(-LOG_VARIANCE_LIMIT, LOG_VARIANCE_LIMIT)

    def further_predictions(self, h: Tensor) -> list[Tensor]:
        """With `window`, in training: predictions of the positions after the one that p is about."""
        if not (self.training and self.window_heads):
            return []
        normed = self.norm(h)
        return [head(normed) for head in self.window_heads]

    def penalty(self) -> Tensor:
        """R: the squared weights per output channel."""
        heads: list[Any] = [self.head, *self.window_heads]
        return torch.cat([head.weight.square().sum(1) for head in heads]).mean()


class OutputPredictor(nn.Module):
    """p[t] = sum over tokens w of softmax(logits(h[t]))[w] * layer_norm(embedding(w))

    With tied embeddings, the error is close to the gradient of the token's log-probability with respect to h[t-1].
    The task loss trains this predictor already, so its free energy is measured but has no gradient.
    """

    vocabulary: Vocabulary

    def bind(self, vocabulary: Vocabulary) -> None:
        vars(self)["vocabulary"] = vocabulary  # Not a submodule, or its weights would be stored twice.

    def forward(self, h: Tensor, state: LayerState | None = None) -> tuple[Tensor, None]:
        # Training through p gains nothing and costs time, but an attack on the finished model must see every gradient.
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.training):
            if state is None or torch.is_grad_enabled():
                return self.vocabulary.expectation(h, self.vocabulary.normalised_embeddings()), None
            if state.embeddings is None:
                state.embeddings = self.vocabulary.normalised_embeddings()
            return self.vocabulary.expectation(h, state.embeddings), None

    def further_predictions(self, h: Tensor) -> list[Tensor]:
        return []

    def penalty(self) -> Tensor:
        return self.vocabulary.output_weight.new_zeros(())
