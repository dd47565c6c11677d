"""From token ids to vectors and back."""

from torch import Tensor, nn

from pcformer.config import ModelConfig
from pcformer.model.cross_entropy import summed_cross_entropy, token_losses
from pcformer.model.linear import linear
from pcformer.model.norms import full_precision


class TokenEmbedding(nn.Embedding):
    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__(vocab_size, config.width)
        self.scale = config.width**0.5 if config.scale_embeddings else 1.0
        nn.init.normal_(self.weight, std=0.02)

    def forward(self, input: Tensor) -> Tensor:
        vectors = super().forward(input)
        return vectors if self.scale == 1 else vectors * self.scale


class Vocabulary(nn.Module):
    """The input embedding and the output layer. Tied, they are one parameter under one name."""

    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__()
        self.embedding = TokenEmbedding(config, vocab_size)
        self.untied_output = None if config.tie_embeddings else TokenEmbedding(config, vocab_size)

    @property
    def output_weight(self) -> Tensor:
        return (self.untied_output or self.embedding).weight

    def logits(self, hidden: Tensor) -> Tensor:
        return full_precision(linear(hidden, self.output_weight))

    def summed_loss(self, hidden: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        return summed_cross_entropy(hidden, self.output_weight, targets, smoothing)

    def token_losses(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return token_losses(hidden, self.output_weight, targets)
