"""A memory that errors write by key: when things last looked like this, how was the prediction wrong?"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pcformer.config import ModelConfig
from pcformer.model.attention import attend
from pcformer.model.linear import Linear
from pcformer.model.norms import build_norm, full_precision
from pcformer.model.positions import rotate
from pcformer.model.recurrence import delayed
from pcformer.model.span import Span
from pcformer.model.state import LayerState

INITIAL_SHARPNESS = 2.0


class ErrorRecall(nn.Module):
    """output(gate[t] * sum over s <= t of softmax_s(sharpness * c[t] . c[s-1]) e[s]), for each head.

    The cue c is a projection of the state. Each error is filed under the cue of the position that predicted it, and
    looked up by the cue of the position that predicts next.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_shape = heads, _ = config.error_width // config.head_width, config.head_width
        self.norm = build_norm(config)
        self.cue = Linear(config.width, config.error_width, bias=False)
        self.sharpness = nn.Parameter(torch.full((config.error_width,), INITIAL_SHARPNESS))
        self.gate = Linear(config.width, heads)
        self.output = Linear(config.error_width, config.width, bias=False)

    def forward(self, h: Tensor, error: Tensor, span: Span, state: LayerState | None) -> Tensor:
        normed = self.norm(h)
        cues = self.cue(normed)
        dtype = cues.dtype
        cues = F.layer_norm(full_precision(cues).unflatten(-1, self.head_shape), self.head_shape[1:]).flatten(2)
        queries = self._heads(self.sharpness * cues, span).to(dtype)
        keys = self._heads(delayed("cue", cues, 1, span, state), span).to(dtype)
        values = self._heads(error).to(dtype)
        if state is not None:
            keys, values = state.caches["recall"].extend(keys, values, span)
        recalled = attend(queries, keys, values, span.attention_mask) * 2 * self.gate(normed).sigmoid()[..., None]
        return self.output(recalled.flatten(2))

    def _heads(self, x: Tensor, span: Span | None = None) -> Tensor:
        """(B, T, K) -> (B, H, T, E). Rotated by the span's positions, cues can prefer recent matches."""
        heads = x.unflatten(-1, self.head_shape)
        return (heads if span is None or span.rotation is None else rotate(heads, span.rotation)).transpose(1, 2)
