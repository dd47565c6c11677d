"""Cheap model queries: a cache for batched calls, and batches with little padding."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import islice
from typing import Generic, TypeVar

import numpy as np
import torch

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 2048, 32768
# On a CPU, a forward pass has a fixed cost: loading the weights (counted in tokens) and Python's overhead (in MACs).
_WEIGHT_LOADING_TOKENS, _OVERHEAD_MACS = 24, 1e8


class BatchCache(Generic[K, T]):
    """Memoises a batched function. A nonzero `batch` limits its keys per call. It keeps about `size` results."""

    def __init__(self, compute: Callable[[list[K]], Iterable[T]], size: int = 250_000, batch: int = 0) -> None:
        self.compute, self.size, self.batch, self.known = compute, size, batch, dict[K, T]()

    def __call__(self, keys: Sequence[K]) -> list[T]:
        if len(self.known) > self.size:
            self.known.clear()
        new = (key for key in dict.fromkeys(keys) if key not in self.known)
        while batch := list(islice(new, self.batch or None)):
            self.known.update(zip(batch, self.compute(batch), strict=True))
        return [self.known[key] for key in keys]


def low_padding_batches(
    lengths: np.ndarray, device: torch.device, parameters: int, pads: bool = True
) -> list[np.ndarray]:
    """Batches of row indices, longest first. Shorter rows join a batch if padding costs less than another pass."""
    on_cpu = device.type == "cpu"
    spare = 0 if not pads else _WEIGHT_LOADING_TOKENS + _OVERHEAD_MACS / parameters if on_cpu else math.inf
    tokens, batches = _CPU_BATCH_TOKENS if on_cpu else _GPU_BATCH_TOKENS, list[np.ndarray]()
    for length in np.unique(lengths)[::-1].tolist():
        rows = np.flatnonzero(lengths == length)
        if batches and ((longest := int(lengths[batches[-1][0]])) - length) * len(rows) <= spare:
            joining, rows = np.split(rows, [max(0, tokens // longest - len(batches[-1]))])
            batches[-1] = np.concatenate([batches[-1], joining])
        size = max(1, tokens // max(1, length))
        batches += (rows[start : start + size] for start in range(0, len(rows), size))
    return batches
