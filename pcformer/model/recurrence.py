"""Looking back along a sequence, alike in one parallel pass and step by step.

Each function takes a `name` under which it keeps what it needs in the state. A part that looks back only
through these is causal, ignores padding, and works with cached decoding and beam search.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from pcformer.model.state import ForwardContext, MemoryState


def with_history(name: str, x: Tensor, size: int, ctx: ForwardContext | None, state: MemoryState | None) -> Tensor:
    """(B, T, K) -> (B, size + T, K): x after the `size` values that came before it, which are zero at the start."""
    earlier = None if state is None else state.carried.get(name)
    joined = F.pad(x, (0, 0, size, 0)) if earlier is None else torch.cat([earlier, x], 1)
    if state is not None:
        state.carried[name] = _last_real(joined, size, None if ctx is None else ctx.lengths)
    return joined


def delayed(name: str, x: Tensor, delay: int, ctx: ForwardContext | None, state: MemoryState | None) -> Tensor:
    """y[t] = x[t - delay]"""
    if delay == 1 and state is not None and name in state.carried and _is_one_step(x, ctx):
        earlier, state.carried[name] = state.carried[name], x
        return earlier
    return with_history(name, x, delay, ctx, state)[:, : x.shape[1]]


def accumulated(
    name: str, inputs: Tensor, log_decay: Tensor, ctx: ForwardContext | None, state: MemoryState | None
) -> Tensor:
    """M[t] = exp(log_decay[t]) * M[t-1] + inputs[t]. One decay for all has the shape (1, 1, 1); see `decay_scan`."""
    if state is None:
        return decay_scan(inputs, log_decay)
    memory = decay_scan(inputs, log_decay, state.carried.get(name))
    if _is_one_step(memory, ctx):
        state.carried[name] = memory
    else:
        with_history(name, memory, 1, ctx, state)
    return memory


def _is_one_step(x: Tensor, ctx: ForwardContext | None) -> bool:
    """A step of decoding, whose time goes into the number of operations rather than their size."""
    return x.shape[1] == 1 and (ctx is None or ctx.lengths is None)


def _last_real(joined: Tensor, size: int, lengths: Tensor | None) -> Tensor:
    if lengths is None:
        return joined[:, joined.shape[1] - size :]
    index = lengths[:, None] + torch.arange(size, device=joined.device)
    return joined.take_along_dim(index[..., None], 1)


CHUNK = 32


def decay_scan(inputs: Tensor, log_decay: Tensor, initial: Tensor | None = None) -> Tensor:
    """M[t] = exp(log_decay[t]) * M[t-1] + inputs[t], starting from M[-1] = initial, or zero.

    inputs is (B, T, K) and initial is (B, 1, K). log_decay is (B or 1, T or 1, G) for G equal groups of channels,
    and -inf clears the memory.
    """
    groups = (log_decay.shape[-1], -1)
    if inputs.shape[1] == 1 and initial is not None:
        return torch.addcmul(inputs, log_decay.exp().repeat_interleave(inputs.shape[2] // groups[0], -1), initial)
    start = None if initial is None else initial.unflatten(-1, groups)
    with torch.autocast(inputs.device.type, enabled=False):
        return _scan(inputs.unflatten(-1, groups), log_decay[..., None], start).flatten(-2)


def _scan(inputs: Tensor, log_decay: Tensor, initial: Tensor | None) -> Tensor:
    """Solve each chunk from zero with one small matrix, then add what the chunks before it leave behind."""
    length = inputs.shape[1]
    if length == 1:
        return inputs if initial is None else torch.addcmul(inputs, log_decay.exp(), initial)

    size = min(CHUNK, length)
    steps = _chunked(log_decay.expand(-1, size, -1, -1) if log_decay.shape[1] == 1 else log_decay, size)
    within = _decay_matrix(steps) @ _chunked(inputs, size)  # (B, chunks, G, size, channels)
    since_start = steps.cumsum(-2)

    # The chunks' last values obey the same recurrence, over a sequence that is `size` times shorter.
    ends = _scan(within[..., -1, :], since_start[..., -1, :], initial)
    starts = torch.cat([torch.zeros_like(ends[:, :1]) if initial is None else initial, ends[:, :-1]], 1)
    memory = torch.addcmul(within, since_start.exp(), starts[..., None, :])
    return memory.transpose(2, 3).flatten(1, 2)[:, :length]


def _chunked(x: Tensor, size: int) -> Tensor:
    """(B, T, G, channels) -> (B, chunks, G, size, channels), padded with zeros."""
    missing = -x.shape[1] % size
    padded = F.pad(x, (0, 0, 0, 0, 0, missing)) if missing else x
    return padded.unflatten(1, (-1, size)).transpose(2, 3)


def _decay_matrix(steps: Tensor) -> Tensor:
    """[i, j] is the decay from position j to i. Its logarithm is a plain sum, so nothing is divided or cancels."""
    return steps.expand(*steps.shape[:-1], steps.shape[-2]).tril(-1).cumsum(-2).exp().tril()
