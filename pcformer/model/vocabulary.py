"""From token ids to vectors and back."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pcformer.config import ModelConfig
from pcformer.kernels.cross_entropy import IGNORE, chunk_rows, summed_cross_entropy, token_losses
from pcformer.kernels.matmul import full_precision, linear

__all__ = ["IGNORE", "TokenEmbedding", "Vocabulary"]


class TokenEmbedding(nn.Embedding):
    def __init__(self, config: ModelConfig, vocab_size: int, width: int | None = None) -> None:
        super().__init__(vocab_size, width or config.width)
        self.scale = config.width**0.5 if config.scale_embeddings else 1.0
        nn.init.normal_(self.weight, std=0.02)

    def forward(self, input: Tensor) -> Tensor:
        vectors = full_precision(super().forward(input))  # A frozen table may be stored in bf16.
        return vectors if self.scale == 1 else vectors * self.scale


class Vocabulary(nn.Module):
    """The input embedding and the output layer. Tied, they are one parameter under one name."""

    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__()
        self.embedding = TokenEmbedding(config, vocab_size)
        self.untied_output = None if config.tie_embeddings else TokenEmbedding(config, vocab_size)
        self.observes_head = config.observes_head
        self.packed_output: nn.Module | None = None
        """The output layer in int8, once the model has been packed for decoding."""

    @property
    def output_weight(self) -> Tensor:
        return (self.untied_output or self.embedding).weight

    def logits(self, hidden: Tensor) -> Tensor:
        if self.packed_output is not None:
            return self.packed_output(hidden)
        return full_precision(linear(hidden, self.output_weight))

    def normalised_embeddings(self) -> Tensor:
        """(vocabulary, D): each token as an error path observes it."""
        vectors = full_precision(self.output_weight if self.observes_head else self.embedding.weight)
        vectors = vectors * self.embedding.scale
        return F.layer_norm(vectors, vectors.shape[1:])

    def expectation(self, hidden: Tensor, values: Tensor) -> Tensor:
        """softmax(logits) @ values, a chunk of rows at a time."""
        chunks = hidden.flatten(0, -2).split(chunk_rows(self.output_weight))
        return torch.cat([linear(self.logits(chunk).softmax(-1), values.T) for chunk in chunks]).view_as(hidden)

    def summed_loss(self, hidden: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        return summed_cross_entropy(hidden, self._scored_weight(), targets, smoothing, self.training)

    def token_losses(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return token_losses(hidden, self._scored_weight(), targets)

    def _scored_weight(self) -> Tensor:
        """Scores count the rounding of an int8 output layer too."""
        return self.output_weight if self.packed_output is None else cast(Tensor, self.packed_output.weight)
