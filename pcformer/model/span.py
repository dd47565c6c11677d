"""What every layer knows about the positions of one pass."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pcformer.config import DriftConfig


class Source(NamedTuple):
    """An encoder's output."""

    states: Tensor  # (B, S, D)
    mask: Tensor  # (B, 1, 1, S), true at real positions


class Seats(NamedTuple):
    """Where each row sits in a table with one line for each source, as the beams of a sentence share theirs."""

    sources: Tensor  # (B,)
    places: Tensor  # (B,)
    per_source: int

    @classmethod
    def of(cls, sources: Tensor) -> "Seats":
        ordered, order = sources.sort()
        places = torch.arange(len(sources), device=sources.device) - torch.searchsorted(ordered, ordered)
        return cls(sources, places[order.argsort()], int(places.max()) + 1)


class Rotation(NamedTuple):
    cos: Tensor  # (B or 1, T, 1, 2, E / 2), for the two halves of a head
    signed_sin: Tensor


@dataclass(frozen=True)
class Span:
    embedding: Tensor
    """(B, T, D): the stack's input, before positions and dropout."""
    positions: Tensor
    """(B or 1, T): how many real tokens precede each position, over all passes."""
    lengths: Tensor | None = None
    """(B,): the real tokens in each right-padded row; None if there is no padding."""
    rotation: Rotation | None = None
    attention_mask: Tensor | None = None
    """Which keys each query sees; None for all that do not come after it."""
    source_states: Tensor | None = None
    source_mask: Tensor | None = None
    drift: DriftConfig | None = None
    seats: Seats | None = None
    """Which source each row reads; None if row i reads source i."""
    room: int = 0
    """The positions for which a new cache makes room."""

    def scored(self, horizon: int) -> Tensor:
        """(B, T): the real positions for which a prediction was made `horizon` positions earlier."""
        rows, length = self.embedding.shape[:2]
        predicted = (self.positions >= horizon).expand(rows, length)
        return predicted if self.lengths is None else predicted & real_positions(self.lengths, length)


def real_positions(lengths: Tensor, size: int) -> Tensor:
    """(B, size): true where a right-padded row holds a real token."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]
