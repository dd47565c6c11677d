"""Memories of errors: their one interface, and the three that a layer can have."""

import math
from abc import ABC, abstractmethod
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pcformer.config import ModelConfig
from pcformer.kernels.attention import attend
from pcformer.kernels.matmul import Linear, full_precision
from pcformer.model.recurrence import accumulated, delayed, with_history
from pcformer.model.state import ForwardContext, MemoryState
from pcformer.model.transformer import build_norm, rotate

Written = TypeVar("Written")
Contents = TypeVar("Contents")


class Memory(nn.Module, ABC, Generic[Written, Contents]):
    """A memory of errors, inside a layer or above the stack.

    `write` stores the errors of one pass and returns the contents as each position may see them. `read` turns those
    into a correction. All that lasts between passes is in the state from `start`, which has `select`, `detach` and
    `reset`. Without a state, the pass holds whole sequences.
    """

    outlives_window = True
    """Whether its state still means something when positions start again, in a document's next window."""

    def start(self) -> MemoryState:
        return MemoryState()

    @abstractmethod
    def write(self, errors: Written, ctx: ForwardContext, state: MemoryState | None) -> Contents: ...

    @abstractmethod
    def read(self, contents: Contents, ctx: ForwardContext) -> Tensor: ...

    def forward(self, errors: Written, ctx: ForwardContext, state: MemoryState | None) -> Tensor:
        return self.read(self.write(errors, ctx, state), ctx)


class Errors(NamedTuple):
    """What a layer writes to its memories. What they read, (B, T, K) or (B, T, D), is added to its output."""

    error: Tensor
    """(B, T, K): e[t]"""
    cue: Tensor
    """(B, T, D): h[t], the state from which the next prediction is made."""
    reset: Tensor | None = None
    """(B, T, 1): true where drift control asks to forget what came before."""


class MovingAverage(Memory[Errors, Tensor]):
    """gain * M[t], where M[t] = alpha * M[t-1] + (1 - alpha) * e[t]: an EMA for each channel."""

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

    def write(self, errors: Errors, ctx: ForwardContext, state: MemoryState | None) -> Tensor:
        log_decay = self.log_alpha if errors.reset is None else torch.where(errors.reset, -math.inf, self.log_alpha)
        return accumulated("sum", errors.error, log_decay.type_as(errors.error), ctx, state)

    def read(self, contents: Tensor, ctx: ForwardContext) -> Tensor:
        # The scan is linear, so (1 - alpha) can join the gain and save a pass over the errors.
        return self.gain * self.intake * contents


class WorkingMemory(Memory[Errors, Tensor]):
    """sum over i of filter[i] * e[t - N + 1 + i]: the last N errors, as they are."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.filter = nn.Parameter(torch.zeros(config.predictive.working_memory, config.error_width))

    def write(self, errors: Errors, ctx: ForwardContext, state: MemoryState | None) -> Tensor:
        return with_history("recent errors", errors.error, len(self.filter), ctx, state)

    def read(self, contents: Tensor, ctx: ForwardContext) -> Tensor:
        length = contents.shape[1] - len(self.filter)
        total = torch.zeros_like(contents[:, -length:])
        for start, weight in enumerate(self.filter.unbind(), 1):
            total = torch.addcmul(total, weight, contents[:, start : start + length])
        return total


INITIAL_SHARPNESS = 2.0


class StoredErrors(NamedTuple):
    queries: Tensor  # (B, H, T, E)
    keys: Tensor  # (B, H, all positions so far, E)
    errors: Tensor
    gates: Tensor  # (B, T, H, 1)


class ErrorRecall(Memory[Errors, StoredErrors]):
    """output(gate[t] * sum over s <= t of softmax_s(sharpness * c[t] . c[s-1]) e[s]), for each head.

    This is attention whose values are errors. One projection c of the state serves as query and key: the error e[s] is
    stored with the key c[s-1] of the position that made the prediction, and looked up with the query c[t].
    """

    outlives_window = False
    starts_at_zero = ("output",)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_shape = heads, _ = config.error_width // config.head_width, config.head_width
        self.norm = build_norm(config)
        self.cue = Linear(config.width, config.error_width, bias=False)
        self.sharpness = nn.Parameter(torch.full((config.error_width,), INITIAL_SHARPNESS))
        self.gate = Linear(config.width, heads)
        self.output: nn.Module = Linear(config.error_width, config.width, bias=False)

    def write(self, errors: Errors, ctx: ForwardContext, state: MemoryState | None) -> StoredErrors:
        normed = self.norm(errors.cue)
        c = self.cue(normed)
        dtype = c.dtype
        c = F.layer_norm(full_precision(c).unflatten(-1, self.head_shape), self.head_shape[1:]).flatten(2)
        queries = self._heads(self.sharpness * c, ctx).to(dtype)
        keys = self._heads(delayed("key", c, 1, ctx, state), ctx).to(dtype)
        values = self._heads(errors.error).to(dtype)
        if state is not None:
            keys, values = state.caches["errors"].extend(keys, values, ctx)
        return StoredErrors(queries, keys, values, 2 * self.gate(normed).sigmoid()[..., None])

    def read(self, contents: StoredErrors, ctx: ForwardContext) -> Tensor:
        recalled = attend(contents.queries, contents.keys, contents.errors, ctx.attention_mask)
        return self.output((recalled * contents.gates).flatten(2))

    def _heads(self, x: Tensor, ctx: ForwardContext | None = None) -> Tensor:
        """(B, T, K) -> (B, H, T, E). With RoPE, a query can prefer recent matches."""
        heads = x.unflatten(-1, self.head_shape)
        return (heads if ctx is None or ctx.rotation is None else rotate(heads, ctx.rotation)).transpose(1, 2)
