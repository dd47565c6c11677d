"""What step-by-step decoding carries from one pass to the next."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pcformer.model.span import Seats, Span

# Sources that no row needs any more are dropped together, since that copies all the others.
_LEAST_SHARE_IN_USE = 0.75


class KeyValueCache:
    """Keys and values, each stored at its token's position in a buffer with room to spare."""

    def __init__(self) -> None:
        self.buffer: Tensor | None = None  # (B, 2 H, capacity, E): the keys' heads, then the values'
        self.used = 0

    def extend(self, keys: Tensor, values: Tensor, span: Span) -> tuple[Tensor, Tensor]:
        """Store this pass's (B, H, T, E) keys and values, and return all so far.

        Padding is stored too. It lies after the row's real tokens, where later tokens overwrite it.
        """
        new, start, mask = torch.cat([keys, values], 1), self.used, span.attention_mask
        self.used = start + new.shape[2] if mask is None else mask.shape[-1]
        buffer = self._with_room(new, span.room)
        if mask is None:
            buffer[:, :, start : self.used] = new
        else:
            buffer[:, :, start : self.used] = 0  # Shorter rows leave this unwritten, and a mask does not hide NaN.
            buffer.scatter_(2, span.positions[:, None, :, None].expand_as(new), new)
        keys, values = buffer[:, :, : self.used].chunk(2, 1)
        return keys, values

    def select(self, rows: Tensor, moved: Tensor) -> None:
        """Unless the rows grow in number, only those that `moved` are copied, in place."""
        if self.buffer is None:
            return
        filled = self.buffer[:, :, : self.used]
        if len(rows) > len(filled):
            self.buffer = filled.new_empty(len(rows), *self.buffer.shape[1:])
            self.buffer[:, :, : self.used] = filled.index_select(0, rows)
        else:
            filled.index_copy_(0, moved, filled.index_select(0, rows[moved]))
            self.buffer = self.buffer[: len(rows)]

    def _with_room(self, new: Tensor, room: int) -> Tensor:
        old = self.buffer
        if old is not None and old.shape[2] >= self.used:
            return old
        self.buffer = new.new_empty(*new.shape[:2], room if room >= self.used else 2 * self.used, new.shape[3])
        if old is not None:
            self.buffer[:, :, : old.shape[2]] = old
        return self.buffer


@dataclass
class LayerState:
    caches: dict[str, KeyValueCache] = field(default_factory=lambda: defaultdict(KeyValueCache))
    source: tuple[Tensor, Tensor] | None = None
    """The keys and values of each source. Rows with the same source share them."""
    carried: dict[str, Tensor] = field(default_factory=dict)
    """The last predictions, the memory and the like, by name. Each has one row for each sequence."""


@dataclass
class DecoderState:
    """The decoder advances this in place. Get a fresh one from `Decoder.start`."""

    layers: list[LayerState]
    lengths: Tensor
    """(B,): the real tokens seen so far."""
    source_mask: Tensor | None = None
    room: int = 0
    seats: Seats | None = None
    longest: int = 0
    ragged: bool = False
    """Whether any pass has had padding, so that rows may stand at different positions."""

    def advance(self, size: int, lengths: Tensor | None) -> None:
        self.lengths = self.lengths + (size if lengths is None else lengths)
        self.longest = self.longest + size if lengths is None else int(self.lengths.max())
        self.ragged |= lengths is not None

    def select(self, rows: Tensor) -> None:
        """Keep, repeat or reorder rows: new row i is old row rows[i]."""
        self.lengths = self.lengths[rows]
        if self.ragged and len(rows):
            self.longest = int(self.lengths.max())
        moved = (rows != torch.arange(len(rows), device=rows.device)).nonzero()[:, 0]
        for layer in self.layers:
            for cache in layer.caches.values():
                cache.select(rows, moved)
            layer.carried = {name: value.index_select(0, rows) for name, value in layer.carried.items()}
        self._select_sources(rows)

    def _select_sources(self, rows: Tensor) -> None:
        if self.source_mask is None or not len(rows):
            return
        sources = rows if self.seats is None else self.seats.sources[rows]
        in_use, renumbered = sources.unique(return_inverse=True)
        if len(in_use) < _LEAST_SHARE_IN_USE * len(self.source_mask):
            sources, self.source_mask = renumbered, self.source_mask[in_use]
            for layer in self.layers:
                layer.source = layer.source and (layer.source[0][in_use], layer.source[1][in_use])
        self.seats = Seats.of(sources)
