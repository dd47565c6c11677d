"""Tables that are read by token id. They add parameters, but no matmuls."""

from torch import Tensor, nn

from pcformer.config import ModelConfig
from pcformer.errors import require
from pcformer.model.recurrence import delayed
from pcformer.model.state import ForwardContext, LayerState
from pcformer.model.vocabulary import TokenEmbedding, Vocabulary

# Stored weights depend on the hash. It is one step of the Park-Miller generator, on the pair as one number.
_RADIX, _MULTIPLIER, _MODULUS = 1_000_003, 48_271, 2**31 - 1


class Lookups(nn.Module):
    """
    x[t] += bigrams[hash(token[t-1], token[t])]     before the first layer
    v[t] += values[layer][token[t]]                 in each layer's self-attention

    The tables start at zero, so a row that training never reads adds nothing.
    """

    def __init__(self, config: ModelConfig, vocabulary: Vocabulary | None) -> None:
        super().__init__()
        self.tokens = tokens = 0 if vocabulary is None else vocabulary.embedding.num_embeddings
        require(
            tokens or not (config.bigrams or config.value_embeddings),
            "model.bigrams and model.value_embeddings need a task with a vocabulary.",
        )
        self.bigrams = TokenEmbedding(config, config.bigrams) if config.bigrams else None
        layers = range(config.layers if config.value_embeddings else 0)
        self.values = nn.ModuleList(TokenEmbedding(config, tokens, config.kv_width) for _ in layers)
        for table in self.parameters():
            nn.init.zeros_(table)

    def add_bigrams(self, x: Tensor, ctx: ForwardContext, state: LayerState | None) -> Tensor:
        if self.bigrams is None:
            return x
        ids = ctx.token_ids()
        previous = delayed("token", ids[..., None] + 1, 1, ctx, state)[..., 0]  # 0 before the first token.
        hashes = (previous * _RADIX + ids) % _MODULUS * _MULTIPLIER % _MODULUS
        return x + self.bigrams(hashes % self.bigrams.num_embeddings)

    def token_values(self, layer: int, ctx: ForwardContext) -> Tensor | None:
        if not self.values:
            return None
        # Tokens that `resize_token_embeddings` has added share rows with the others.
        return self.values[layer](ctx.token_ids() % self.tokens)
