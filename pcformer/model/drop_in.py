"""The predictive layer behind the interface of `torch.nn.TransformerDecoderLayer`."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from pcformer.config import ModelConfig, PredictiveConfig
from pcformer.errors import require
from pcformer.model.energy import KeepsLastTrace
from pcformer.model.layer import PredictiveDecoderLayer
from pcformer.model.state import ForwardContext

_ACTIVATION_NAMES: dict[Any, str] = {F.relu: "relu", F.gelu: "gelu"}
_MASKED_BELOW = -1e3
"""Float masks hide a key with -inf, or with a large number such as -1e4 or -1e9."""


class TransformerDecoderLayer(KeepsLastTrace):
    """Takes the arguments of torch's layer. Add `beta * pcformer.free_energy(model)` to your loss.

    Unlike torch's, it is always causal and pre-norm: an error means something only if the prediction could not see
    what it predicts. `alpha` is the decay of the errors' EMA. A decoder-only model can set `cross_attention=False`,
    so that it has no unused parameters.
    """

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = F.relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = True,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        alpha: float | list[float] = 0.9,
        cross_attention: bool = True,
    ) -> None:
        super().__init__()
        name: Any = _ACTIVATION_NAMES.get(activation, activation)
        require(name in ("relu", "gelu"), f'activation must be "relu" or "gelu", not {activation!r}.')
        require(norm_first, "The predictive layer is pre-norm; leave out norm_first=False.")
        require(d_model % nhead == 0, f"d_model {d_model} is not divisible by nhead {nhead}.")
        config = ModelConfig(
            width=d_model,
            heads=nhead,
            ffn_width=dim_feedforward,
            dropout=dropout,
            activation=name,
            norm_eps=layer_norm_eps,
            bias=bias,
            positions="none",
            qk_norm=False,
            predictive=PredictiveConfig(alpha=alpha),
        )
        self.layer = PredictiveDecoderLayer(config, cross_attention=cross_attention).to(device=device, dtype=dtype)
        self.batch_first = batch_first
        self.self_attn = SimpleNamespace(batch_first=batch_first)  # nn.TransformerDecoder reads it there.

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor | None = None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        """Masks follow torch's convention, in which True hides a key. `tgt_mask` must be the causal mask, or None."""
        x = self._batch_first(tgt)
        rows, length, _ = x.shape
        _check_causal(tgt_mask, length)
        require(memory_mask is not None or not memory_is_causal, "memory_is_causal is a hint, and needs memory_mask.")
        source = source_mask = lengths = order = None
        if memory is None:
            require(memory_mask is None and memory_key_padding_mask is None, "A mask for memory needs a memory.")
        else:
            require(self.layer.cross_attention, "This layer was built with cross_attention=False, so it has no memory.")
            source = self._batch_first(memory)
            source_mask = self._source_mask(x, source, memory_mask, memory_key_padding_mask)
        if tgt_key_padding_mask is not None:
            # Padding moves to the end of each row, where neither attention nor the error memory can read it.
            padding = _hidden(
                _by_row(tgt_key_padding_mask, "tgt_key_padding_mask", rows, length), "tgt_key_padding_mask"
            )
            lengths, order = (~padding).sum(1), padding.byte().argsort(dim=1, stable=True)[..., None]
            x = x.take_along_dim(order, 1)
            if source_mask is not None and source_mask.shape[2] > 1:
                source_mask = source_mask.take_along_dim(order[:, None], 2)

        positions = torch.arange(length, device=x.device)[None]
        ctx = ForwardContext(
            x, positions, lengths, source_states=source, source_mask=source_mask, skip_source=source is None
        )
        y, self.last_trace = self.layer(x, ctx)
        if order is not None:
            y = y.take_along_dim(order.argsort(1), 1)
        return y[0] if tgt.ndim == 2 else y if self.batch_first else y.transpose(0, 1)

    def _batch_first(self, x: Tensor) -> Tensor:
        return x[None] if x.ndim == 2 else x if self.batch_first else x.transpose(0, 1)

    def _source_mask(self, x: Tensor, source: Tensor, mask: Tensor | None, padding: Tensor | None) -> Tensor:
        """(B, H or 1, T or 1, S): what cross-attention adds to its scores."""
        (rows, length, _), keys, heads = x.shape, source.shape[1], self.layer.config.heads
        total = x.new_zeros(rows, 1, 1, keys)
        if padding is not None:
            total = total + _additive(_by_row(padding, "memory_key_padding_mask", rows, keys), x)[:, None, None]
        if mask is None:
            return total
        shapes = (length, keys), (rows * heads, length, keys)
        require(mask.shape in shapes, f"memory_mask has shape {tuple(mask.shape)}, not {shapes[0]} or {shapes[1]}.")
        return total + _additive(mask if mask.ndim == 2 else mask.unflatten(0, (rows, heads)), x)


def _by_row(mask: Tensor, name: str, rows: int, length: int) -> Tensor:
    """A padding mask is (batch, positions) whatever `batch_first` says, or (positions,) for an unbatched input."""
    mask = torch.atleast_2d(mask)
    require(mask.shape == (rows, length), f"{name} has shape {tuple(mask.shape)}, not {(rows, length)}.")
    return mask


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    return (mask if mask.is_floating_point() else torch.where(mask, -torch.inf, 0)).type_as(like)


def _hidden(mask: Tensor, name: str) -> Tensor:
    """True where the mask hides a key."""
    if mask.dtype == torch.bool:
        return mask
    require(mask.is_floating_point(), f"{name} must be a bool or float tensor, as in torch, not {mask.dtype}.")
    hidden = mask <= _MASKED_BELOW
    require((hidden | (mask == 0)).all(), f"{name} may only hide keys, with -inf; this layer takes no bias there.")
    return hidden


def _check_causal(mask: Tensor | None, length: int) -> None:
    if mask is None:
        return
    future = torch.ones(length, length, dtype=torch.bool, device=mask.device).triu(1)
    require(
        mask.shape[-2:] == future.shape and (_hidden(mask, "tgt_mask") == future).all(),
        f"tgt_mask must be the causal mask of {length} positions, or None: the error memory reads every earlier "
        "position, and no later one. For padding, use tgt_key_padding_mask.",
    )
