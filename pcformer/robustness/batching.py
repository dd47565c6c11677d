"""Cheap model queries: a cache for batched calls, batches with little padding, and prefixes that rows share."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Generic, TypeVar

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 2048, 32768
# On a CPU, a forward pass has a fixed cost: loading the weights (counted in tokens) and Python's overhead (in MACs).
_WEIGHT_LOADING_TOKENS, _OVERHEAD_MACS = 24, 1e8
_GPU_PASS_TOKENS = 4096
_MOST_CACHED_CHARACTERS = 2**27
LEAST_SHARING_ROWS = 6
"""A prefix is read once, and cached, only if this many rows start with it."""


class BatchCache(Generic[K, T]):
    """Memoises a batched function. A nonzero `batch` limits its keys per call. It keeps about `size` results."""

    def __init__(self, compute: Callable[[list[K]], Iterable[T]], size: int = 250_000, batch: int = 0) -> None:
        self.compute, self.size, self.batch, self.known = compute, size, batch, dict[K, T]()
        self.characters = 0

    def __call__(self, keys: Sequence[K]) -> list[T]:
        if len(self.known) > self.size or self.characters > _MOST_CACHED_CHARACTERS:
            self.known, self.characters = {}, 0
        new = (key for key in dict.fromkeys(keys) if key not in self.known)
        while batch := list(islice(new, self.batch or None)):
            self.known.update(zip(batch, self.compute(batch), strict=True))
            self.characters += sum(len(key) for key in batch if isinstance(key, str))
        return [self.known[key] for key in keys]


def low_padding_batches(
    lengths: np.ndarray, device: torch.device, parameters: int, pads: bool = True
) -> list[np.ndarray]:
    """Batches of row indices, longest first. Shorter rows join a batch if padding costs less than another pass."""
    on_cpu = device.type == "cpu"
    spare = 0 if not pads else _pass_cost(device, parameters) if on_cpu else math.inf
    tokens, batches = _CPU_BATCH_TOKENS if on_cpu else _GPU_BATCH_TOKENS, list[np.ndarray]()
    for length in np.unique(lengths)[::-1].tolist():
        rows = np.flatnonzero(lengths == length)
        if batches and ((longest := int(lengths[batches[-1][0]])) - length) * len(rows) <= spare:
            joining, rows = np.split(rows, [max(0, tokens // longest - len(batches[-1]))])
            batches[-1] = np.concatenate([batches[-1], joining])
        size = max(1, tokens // max(1, length))
        batches += (rows[start : start + size] for start in range(0, len(rows), size))
    return batches


def shared_prefix_batches(
    ids: np.ndarray, lengths: np.ndarray, device: torch.device, parameters: int
) -> Iterator[tuple[int, np.ndarray]]:
    """Batches of the padded rows `ids`, which are sorted, each with the length of the prefixes to cache for it."""
    shared, waiting, lost = np.minimum(_shared_lengths(ids), lengths - 1), np.empty(0, int), 0
    for size in range(shared.max(), -1, -1):
        waiting = np.union1d(waiting, np.flatnonzero(shared == size))
        # Rows may settle for a shorter prefix, at one token each. They do until that has cost as much as two passes.
        lost += len(waiting)
        if not size or min(lost, size * len(waiting)) >= 2 * _pass_cost(device, parameters):
            # A cached token needs no matmuls, but it does need memory.
            work = lengths[waiting] - size + size // 4
            yield from ((size, waiting[rows]) for rows in low_padding_batches(work, device, parameters))
            waiting, lost = waiting[:0], 0


def _shared_lengths(ids: np.ndarray) -> np.ndarray:
    """For each sorted row, the length of its longest prefix that enough rows have."""
    span = LEAST_SHARING_ROWS - 1
    if len(ids) <= span:
        return np.zeros(len(ids), int)
    of_windows = (ids[span:] == ids[:-span]).cumprod(1, dtype=bool).sum(1)
    return sliding_window_view(np.pad(of_windows, span), span + 1).max(1)


def _pass_cost(device: torch.device, parameters: int) -> float:
    """The fixed cost of a forward pass, in tokens."""
    return _WEIGHT_LOADING_TOKENS + _OVERHEAD_MACS / parameters if device.type == "cpu" else _GPU_PASS_TOKENS
