"""The ways in which a layer remembers its errors. Each starts with no effect on the output."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pcformer.config import ModelConfig
from pcformer.model.linear import Linear
from pcformer.model.recurrence import accumulated, delayed, with_history
from pcformer.model.state import ForwardContext, LayerState
from pcformer.model.transformer import attend, build_norm, full_precision, rotate


class MovingAverage(nn.Module):
    """gain * M[t], where M[t] = alpha * M[t-1] + (1 - alpha) * e[t]"""

    log_alpha: Tensor
    intake: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        alpha = torch.tensor(config.predictive.alphas, dtype=torch.float32)
        self.register_buffer("log_alpha", alpha.log().view(1, 1, -1), persistent=False)
        self.register_buffer(
            "intake", (1 - alpha).repeat_interleave(config.error_width // len(alpha)), persistent=False
        )
        self.gain = nn.Parameter(torch.zeros(config.error_width))

    def forward(self, error: Tensor, reset: Tensor | None, span: ForwardContext, state: LayerState | None) -> Tensor:
        """Where `reset` (B, T, 1) is true, M[t-1] counts as zero."""
        log_decay = self.log_alpha if reset is None else torch.where(reset, -math.inf, self.log_alpha)
        # The scan is linear, so (1 - alpha) can join the gain and save a pass over the errors.
        return self.gain * self.intake * accumulated("memory", error, log_decay, span, state)


class WorkingMemory(nn.Module):
    """sum over i of filter[i] * e[t - N + 1 + i]: the last N errors, as they are."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.filter = nn.Parameter(torch.zeros(config.predictive.working_memory, config.error_width))

    def forward(self, error: Tensor, span: ForwardContext, state: LayerState | None) -> Tensor:
        length = error.shape[1]
        recent = with_history("recent errors", error, len(self.filter), span, state)
        read = torch.zeros_like(error)
        for start, weight in enumerate(self.filter.unbind(), 1):
            read = torch.addcmul(read, weight, recent[:, start : start + length])
        return read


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

    def forward(self, h: Tensor, error: Tensor, span: ForwardContext, state: LayerState | None) -> Tensor:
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

    def _heads(self, x: Tensor, span: ForwardContext | None = None) -> Tensor:
        """(B, T, K) -> (B, H, T, E). Rotated by the span's positions, cues can prefer recent matches."""
        heads = x.unflatten(-1, self.head_shape)
        return (heads if span is None or span.rotation is None else rotate(heads, span.rotation)).transpose(1, 2)
