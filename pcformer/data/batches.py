"""The tensors that a data module hands to a model, and which examples go into each step.

Sentence pairs are bucketed by length into few shapes, since each shape costs a CUDA graph. The plane of source and
target lengths is split greedily into boxes, at the cut that saves the most padding. Each box is one bucket.
A conversation is a pair whose source is empty.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from sys import maxsize
from typing import Any, NamedTuple, overload

import numpy as np
import torch
from torch import Tensor

from pcformer.model.vocabulary import IGNORE


class Batch(NamedTuple):
    """Right-padded rows. A row of length 0, whose targets are all IGNORE, adds nothing to the loss."""

    inputs: Tensor
    """(B, T) token ids, or (B, T, channels) frames: what the decoder reads."""
    targets: Tensor
    lengths: Tensor | None = None
    """(B,); None if no row is padded."""
    source: Tensor | None = None
    source_lengths: Tensor | None = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch._make(None if tensor is None else function(tensor) for tensor in self)

    def to(self, device: torch.device, **_: Any) -> "Batch":
        if device.type != "cuda" or self.inputs.is_cuda:
            return self.map(lambda tensor: tensor.to(device))
        # From pinned memory, the host need not wait for the GPU's queue to drain.
        return self.map(lambda tensor: tensor.pin_memory().to(device, non_blocking=True))

    def blank(self) -> "Batch":
        """A batch without loss or gradient, for a rank that must take part in a step but has no rows."""
        return self._replace(
            targets=torch.full_like(self.targets, IGNORE), lengths=torch.zeros_like(self.row_lengths())
        )

    def row_lengths(self) -> Tensor:
        rows, length = self.inputs.shape[:2]
        return torch.full((rows,), length, device=self.inputs.device) if self.lengths is None else self.lengths


class StepBatch(NamedTuple):
    """One rank's share of one optimiser step."""

    step: int
    """How many steps came before it."""
    micro_batches: list[Batch]


class LazyBatches(Sequence[Batch]):
    """Batches that are built when they are asked for, each from its own key."""

    def __init__(self, build: Callable[[Any], Batch], keys: Sequence[Any]) -> None:
        self.build, self.keys = build, keys

    def __len__(self) -> int:
        return len(self.keys)

    def __iter__(self) -> Iterator[Batch]:
        # Sequence's own would take an IndexError in `build` for the end, and silently measure part of a split.
        return map(self.build, self.keys)

    @overload
    def __getitem__(self, index: int) -> Batch: ...
    @overload
    def __getitem__(self, index: slice) -> "LazyBatches": ...
    def __getitem__(self, index: int | slice) -> "Batch | LazyBatches":
        return LazyBatches(self.build, self.keys[index]) if isinstance(index, slice) else self.build(self.keys[index])


def pad_rows(rows: Iterable[Sequence[int] | np.ndarray], fill: int = 0, size: int = 1) -> tuple[Tensor, Tensor]:
    """Rows of ids as one right-padded tensor of at least `size` columns, and their lengths."""
    rows = list(rows)
    lengths = [len(row) for row in rows]
    padded = np.full((len(rows), max([size, *lengths])), fill, dtype=np.int64)
    for padded_row, row in zip(padded, rows, strict=True):
        padded_row[: len(row)] = row
    return torch.from_numpy(padded), torch.tensor(lengths)


def shuffled(count: int, seed: int, start: int, size: int) -> np.ndarray:
    """A slice of `size` indices from `start`, in an endless sequence of permutations of `range(count)`."""
    epochs, places = np.divmod(np.arange(start, start + size), count)
    return np.concatenate([_permutation(count, seed, int(one))[places[epochs == one]] for one in np.unique(epochs)])


@lru_cache(maxsize=2)
def _permutation(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


MAX_SHAPES = 120
ENOUGH_PADDING = 0.08
MIN_FILL = 0.25
"""No cut leaves a box with less than this share of one batch."""
NO_PAIR = -1


@dataclass(frozen=True)
class Bucket:
    pairs: np.ndarray
    rows: int
    source_size: int
    target_size: int

    @property
    def batches(self) -> int:
        return -(-len(self.pairs) // self.rows)


class Buckets:
    """Training batches of sentence pairs, bucketed by length. Each epoch has every pair once."""

    def __init__(
        self, pairs: np.ndarray, lengths: np.ndarray, batch_tokens: int, seed: int, padding: float = ENOUGH_PADDING
    ) -> None:
        """`lengths` is (pairs, 2). Neither side of a batch exceeds `batch_tokens`, unless one sentence does.

        Buckets are split until no more than the share `padding` is padding, as far as they can be.
        """
        self.seed, boxes = seed, _boxes(lengths, batch_tokens, padding)
        self.buckets = [_bucket(pairs[box], lengths[box], batch_tokens) for box in boxes]
        self.batches = [(number, place) for number, one in enumerate(self.buckets) for place in range(one.batches)]
        cells = sum(one.batches * one.rows * (one.source_size + one.target_size) for one in self.buckets)
        self.padding = 1 - int(lengths.sum()) / cells
        self._epoch, self._orders = -1, list[np.ndarray]()

    def batch(self, step: int) -> tuple[Bucket, np.ndarray]:
        """The step's bucket, and one pair for each of its rows. The last may be NO_PAIR, to keep the shape."""
        number, place = self.batches[shuffled(len(self.batches), self.seed, step, 1)[0]]
        if (epoch := step // len(self.batches)) != self._epoch:
            rng = np.random.default_rng([self.seed, epoch, 1])
            self._epoch, self._orders = epoch, [rng.permutation(one.pairs) for one in self.buckets]
        bucket = self.buckets[number]
        pairs = self._orders[number][place :: bucket.batches]
        return bucket, np.pad(pairs, (0, bucket.rows - len(pairs)), constant_values=NO_PAIR)


def sorted_batches(lengths: np.ndarray, batch_tokens: int = maxsize, max_rows: int = maxsize) -> list[np.ndarray]:
    """Every index once, longest first, in batches of at most `max_rows` rows and `batch_tokens` padded tokens."""
    order, batches = np.argsort(-lengths, kind="stable"), []
    while len(order):
        rows = min(max_rows, batch_tokens // max(1, int(lengths[order[0]])))
        batch, order = np.split(order, [max(1, rows)])
        batches.append(batch)
    return batches


def _bucket(pairs: np.ndarray, lengths: np.ndarray, batch_tokens: int) -> Bucket:
    source_size, target_size = lengths.max(0).tolist()
    batches = -(-len(pairs) // max(1, batch_tokens // max(source_size, target_size)))
    return Bucket(pairs, -(-len(pairs) // batches), source_size, target_size)


@dataclass(frozen=True)
class _Box:
    members: np.ndarray
    """Indices into the distinct pairs of lengths."""
    lengths: np.ndarray
    counts: np.ndarray
    min_tokens: float

    @cached_property
    def cells(self) -> int:
        return int(self.counts.sum() * self.lengths.max(0).sum())

    @cached_property
    def best_cut(self) -> tuple[int, list["_Box"]]:
        """The padding that it saves, and the two boxes that it leaves."""
        return max(self._cut(side=0), self._cut(side=1), key=lambda cut: cut[0])

    def _cut(self, side: int) -> tuple[int, list["_Box"]]:
        order = np.lexsort((self.lengths[:, 1 - side], self.lengths[:, side]))
        below, above = self._growing(order)[:-1], self._growing(order[::-1])[::-1][1:]
        allowed = np.minimum(below.max(1), above.max(1)) >= self.min_tokens
        savings = (self.cells - below.sum(1) - above.sum(1)) * allowed
        if not savings.any():
            return 0, []
        halves = np.split(order, [savings.argmax() + 1])
        return int(savings.max()), [
            _Box(self.members[half], self.lengths[half], self.counts[half], self.min_tokens) for half in halves
        ]

    def _growing(self, order: np.ndarray) -> np.ndarray:
        """Row i: the padded source and target tokens of a box that holds the first i + 1 members."""
        return self.counts[order].cumsum()[:, None] * np.maximum.accumulate(self.lengths[order])


def _boxes(lengths: np.ndarray, batch_tokens: int, padding: float) -> list[np.ndarray]:
    """The rows of `lengths` in each box."""
    base = np.int64(lengths.max() + 1)
    codes, distinct_of_row, counts = np.unique(
        lengths[:, 0] * base + lengths[:, 1], return_inverse=True, return_counts=True
    )
    boxes = [_Box(np.arange(len(codes)), np.column_stack(np.divmod(codes, base)), counts, MIN_FILL * batch_tokens)]
    enough = lengths.sum() / (1 - padding)
    while len(boxes) < MAX_SHAPES and sum(box.cells for box in boxes) > enough:
        boxes.sort(key=lambda box: box.best_cut[0])
        if not boxes[-1].best_cut[0]:
            break
        boxes += boxes.pop().best_cut[1]
    box_of_distinct = np.empty(len(codes), np.uint8)
    for number, box in enumerate(boxes):
        box_of_distinct[box.members] = number
    box_of_row = box_of_distinct[distinct_of_row]
    return [np.flatnonzero(box_of_row == number) for number in range(len(boxes))]
