"""Multi-head attention, over the sequence itself or over a source."""

from functools import partial

from torch import Tensor, nn
from torch.nn import functional as F

from pcformer.config import ModelConfig
from pcformer.model.linear import Linear
from pcformer.model.norms import build_norm, full_precision
from pcformer.model.positions import rotate
from pcformer.model.span import Rotation, Span
from pcformer.model.state import LayerState


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """(B, H, T, E) queries -> (B, T, H, E)"""
    mix = partial(F.scaled_dot_product_attention, queries, keys, values, enable_gqa=keys.shape[1] != queries.shape[1])
    # With no mask, either queries and keys are the same positions, or one query follows all the keys.
    mixed = mix(is_causal=True) if mask is None and queries.shape[2] > 1 else mix(mask)
    return mixed.transpose(1, 2)


class Attention(nn.Module):
    """All but the input projections, which differ with where the keys come from."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_width = config.head_width
        self.kv_width = (config.kv_heads or config.heads) * config.head_width
        self.query_norm = build_norm(config, config.head_width) if config.qk_norm else None
        self.key_norm = build_norm(config, config.head_width) if config.qk_norm else None
        self.output = Linear(config.width, config.width, config.bias)

    def heads(self, x: Tensor, norm: nn.Module | None = None, rotation: Rotation | None = None) -> Tensor:
        """(B, T, H E) -> (B, H, T, E), normalised and rotated on request."""
        heads = x.unflatten(-1, (-1, self.head_width))
        if norm is not None:
            heads = norm(full_precision(heads))
        if rotation is not None:
            heads = rotate(heads, rotation)
        return heads.type_as(x).transpose(1, 2)


class SelfAttention(Attention):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.query_key_value = Linear(config.width, config.width + 2 * self.kv_width, config.bias)

    def project(self, x: Tensor, span: Span) -> tuple[Tensor, Tensor, Tensor]:
        queries, keys, values = self.query_key_value(x).split([x.shape[-1], self.kv_width, self.kv_width], -1)
        return (
            self.heads(queries, self.query_norm, span.rotation),
            self.heads(keys, self.key_norm, span.rotation),
            self.heads(values),
        )

    def forward(self, x: Tensor, span: Span, state: LayerState | None) -> Tensor:
        queries, keys, values = self.project(x, span)
        if state is not None:
            keys, values = state.caches["attention"].extend(keys, values, span)
        return self.output(attend(queries, keys, values, span.attention_mask).flatten(2))


class CrossAttention(Attention):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.query = Linear(config.width, config.width, config.bias)
        self.key_value = Linear(config.width, 2 * self.kv_width, config.bias)

    def project_source(self, source_states: Tensor | None) -> tuple[Tensor, Tensor]:
        if source_states is None:
            raise ValueError("A layer with cross-attention needs a source.")
        keys, values = self.key_value(source_states).chunk(2, -1)
        return self.heads(keys, self.key_norm), self.heads(values)

    def forward(self, x: Tensor, span: Span, state: LayerState | None) -> Tensor:
        keys, values = state.source if state and state.source else self.project_source(span.source_states)
        queries = self.heads(self.query(x), self.query_norm)
        if span.seats is None:
            return self.output(attend(queries, keys, values, span.source_mask).flatten(2))
        # The rows of one source ask together, as one longer row, so that its keys and values are read once.
        sources, places, per_source = span.seats
        table = queries.new_zeros(len(keys), queries.shape[1], per_source, *queries.shape[2:])
        table[sources, :, places] = queries
        mixed = attend(table.flatten(2, 3), keys, values, span.source_mask)
        return self.output(mixed.unflatten(1, (per_source, -1))[sources, places].flatten(2))
