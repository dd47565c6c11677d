"""The parts of an ordinary Transformer: norms, position encodings, attention and the feed-forward network."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pcformer.config import ModelConfig
from pcformer.kernels.attention import attend
from pcformer.kernels.matmul import Linear, full_precision
from pcformer.model.state import ForwardContext, LayerState, Rotation


class Standardiser(nn.Module):
    """Frozen statistics per channel, which keep a few huge channels from swamping the others."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("deviation", torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.deviation


def build_norm(config: ModelConfig, width: int | None = None) -> nn.Module:
    if config.norm == "rms":
        return nn.RMSNorm(width or config.width, config.norm_eps)
    return nn.LayerNorm(width or config.width, config.norm_eps, bias=config.bias)


def pad_to(x: Tensor, width: int) -> Tensor:
    """Pad the channels with zeros."""
    return F.pad(x, (0, width - x.shape[-1])) if x.shape[-1] < width else x


class RelativeBias(nn.Embedding):
    """T5's positions (Raffel et al. 2020). Near keys have a bucket each, and far ones share ever wider buckets."""

    buckets: Tensor

    def __init__(self, config: ModelConfig, causal: bool) -> None:
        super().__init__(config.relative_buckets, config.heads)
        nn.init.normal_(self.weight, std=0.02)
        self.reach = reach = config.relative_distance
        ahead, each_way = torch.arange(-reach, reach + 1), config.relative_buckets // (1 if causal else 2)
        distance, exact = ahead.abs(), each_way // 2
        wide = exact + ((distance / exact).clamp(min=1).log() / math.log(reach / exact) * (each_way - exact)).long()
        buckets = distance.where(distance < exact, wide.clamp(max=each_way - 1))
        self.register_buffer("buckets", buckets if causal else buckets + each_way * (ahead > 0), persistent=False)

    def between(self, positions: Tensor, seen: Tensor) -> Tensor:
        """(B, H, T, keys), for (B, T) positions and a (B, 1, T, keys) mask of the keys that each sees."""
        ahead = torch.arange(seen.shape[-1], device=positions.device) - positions[..., None]
        bias = self(self.buckets[ahead.clamp(-self.reach, self.reach) + self.reach])
        return bias.movedim(-1, 1).contiguous().where(seen, -math.inf)


class Positions(nn.Module):
    frequencies: Tensor

    def __init__(self, config: ModelConfig, causal: bool = True) -> None:
        super().__init__()
        self.kind = config.positions
        self.relative = RelativeBias(config, causal) if self.kind == "relative" else None
        width = config.rotary_width if self.kind == "rotary" else config.width
        frequencies = config.rotary_base ** -(torch.arange(0, width, 2) / width)
        self.register_buffer("frequencies", _stretched(frequencies, config), persistent=False)
        self.table = nn.Embedding(config.context, config.width) if self.kind == "learned" else None
        if self.table is not None:
            nn.init.normal_(self.table.weight, std=0.02)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        """x with its positions added, for the kinds that add them."""
        if self.table is not None:
            # Only padding may lie past the table; the stack refuses real tokens there.
            return x + self.table(positions.clamp(max=self.table.num_embeddings - 1))
        if self.kind == "sinusoidal":
            angles = positions[..., None] * self.frequencies
            return x + torch.cat([angles.sin(), angles.cos()], -1)[..., : x.shape[-1]]
        return x

    def rotation(self, positions: Tensor) -> Rotation | None:
        if self.kind != "rotary":
            return None
        angles = positions[..., None, None] * self.frequencies
        cos, sin = angles.cos(), angles.sin()
        table = torch.stack([cos, cos, -sin, sin], -2)
        return Rotation(*(_materialised(table) if torch.compiler.is_compiling() else table).chunk(2, -2))


def _stretched(frequencies: Tensor, config: ModelConfig) -> Tensor:
    """Llama 3's RoPE scaling: high frequencies stay, low ones are divided by the factor, and those between blend."""
    high, low = (2 * math.pi / wavelength for wavelength in config.rotary_scaling_range)
    return (frequencies / config.rotary_scaling).lerp(frequencies, ((frequencies - low) / (high - low)).clamp(0, 1))


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Turn channels i and i + E / 2 of (B, T, H, E) as one complex number. Channels beyond the rotation's stay."""
    if (width := 2 * rotation.cos.shape[-1]) < x.shape[-1]:
        turned, kept = x.split([width, x.shape[-1] - width], -1)
        return torch.cat([rotate(turned, rotation), kept], -1)
    halves = x.unflatten(-1, (2, -1))
    return torch.addcmul(halves * rotation.cos, halves.flip(-2), rotation.signed_sin).flatten(-2)


@torch.library.custom_op("pcformer::materialised", mutates_args=())
def _materialised(table: Tensor) -> Tensor:
    """Opaque to the compiler, which would otherwise take the sines anew for every head of every row and layer."""
    return table.clone()


_materialised.register_fake(torch.empty_like)


class Attention(nn.Module):
    """All but the input projections, which differ with where the keys come from."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_width, self.scale = config.head_width, None if config.scale_attention else 1.0
        self.query_width = config.heads * config.head_width
        self.kv_width = config.kv_width
        self.query_norm = build_norm(config, config.head_width) if config.qk_norm else None
        self.key_norm = build_norm(config, config.head_width) if config.qk_norm else None
        self.output = Linear(self.query_width, config.width, config.bias)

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
        self.query_key_value = Linear(
            config.width, self.query_width + 2 * self.kv_width, config.bias or config.qkv_bias
        )

    def forward(self, x: Tensor, ctx: ForwardContext, state: LayerState | None) -> Tensor:
        queries, keys, values = self.project(x, ctx, state)
        if state is not None:
            keys, values = state.caches["attention"].extend(keys, values, ctx)
        mask = ctx.attention_mask if ctx.position_bias is None else ctx.position_bias
        return self.merge_heads(attend(queries, keys, values, mask, self.scale), x)

    def project(self, x: Tensor, ctx: ForwardContext, state: LayerState | None = None) -> tuple[Tensor, ...]:
        queries, keys, values = self.query_key_value(x).split([self.query_width, self.kv_width, self.kv_width], -1)
        return self.split_heads(queries, keys, values, ctx)

    def split_heads(self, queries: Tensor, keys: Tensor, values: Tensor, ctx: ForwardContext) -> tuple[Tensor, ...]:
        return (
            self.heads(queries, self.query_norm, ctx.rotation),
            self.heads(keys, self.key_norm, ctx.rotation),
            self.heads(values if ctx.token_values is None else values + ctx.token_values.type_as(values)),
        )

    def merge_heads(self, mixed: Tensor, x: Tensor) -> Tensor:
        return self.output(mixed.flatten(2))


class CrossAttention(Attention):
    starts_at_zero = ("output",)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.query = Linear(config.width, self.query_width, config.bias)
        self.key_value = Linear(config.width, 2 * self.kv_width, config.bias)

    def project_source(self, source_states: Tensor | None) -> tuple[Tensor, Tensor]:
        if source_states is None:
            raise ValueError("A layer with cross-attention needs a source.")
        keys, values = self.key_value(source_states).chunk(2, -1)
        return self.heads(keys, self.key_norm), self.heads(values)

    def forward(self, x: Tensor, ctx: ForwardContext, state: LayerState | None) -> Tensor:
        keys, values = state.source if state and state.source else self.project_source(ctx.source_states)
        queries = self.heads(self.query(x), self.query_norm)
        if ctx.beams is None:
            return self.output(attend(queries, keys, values, ctx.source_mask, self.scale).flatten(2))
        # The rows of one source are one longer row of queries, so that its keys and values are read once.
        sources, places, per_source = ctx.beams
        table = queries.new_zeros(len(keys), queries.shape[1], per_source, *queries.shape[2:])
        table[sources, :, places] = queries
        mixed = attend(table.flatten(2, 3), keys, values, ctx.source_mask, self.scale)
        return self.output(mixed.unflatten(1, (per_source, -1))[sources, places].flatten(2))


_GELU_TANH = partial(F.gelu, approximate="tanh")
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": _GELU_TANH,
    "relu": F.relu,
    "swiglu": F.silu,
    "geglu": _GELU_TANH,
}


class FeedForward(nn.Module):
    """ffn([x; e]), with the concatenation as two matrices, so that the error's can start at zero or train alone."""

    starts_at_zero = ("up_error", "added.down")
    down_activates = False
    """Whether `down` applies the activation in training, as LoRA's does to save memory."""

    def __init__(self, config: ModelConfig, added_units: int = 0) -> None:
        super().__init__()
        self.activation, self.gated = _ACTIVATIONS[config.activation], config.is_gated
        # Units beyond a pretrained model's are a network of their own, so that they too can train alone.
        inherited = round(config.ffn_ratio * config.width) if config.pretrained else config.own_ffn_width
        hidden = added_units or min(inherited, config.own_ffn_width)
        pre_activations = 2 * hidden if self.gated else hidden
        self.up = Linear(config.width, pre_activations, config.bias)
        self.up_error = Linear(config.error_width, pre_activations, bias=False) if config.has_layer_errors else None
        self.down = Linear(hidden, config.width, config.bias and not added_units)
        missing = 0 if added_units else config.own_ffn_width - hidden
        self.added = FeedForward(config, missing) if missing else None

    def forward(self, x: Tensor, error: Tensor | None = None) -> Tensor:
        hidden = self.up(x)
        if self.up_error is not None:
            hidden = hidden + self.up_error(error)
        recomputes = self.down_activates and self.training
        output = self.down(hidden, self._activate) if recomputes else self.down(self._activate(hidden))
        return output if self.added is None else output + self.added(x, error)

    def _activate(self, hidden: Tensor) -> Tensor:
        if not self.gated:
            return self.activation(hidden)
        gate, value = hidden.chunk(2, -1)
        return self.activation(gate) * value
