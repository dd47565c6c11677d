"""What a layer knows beside its input: the context of one pass, and the state that decoding carries between passes."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from pcformer.config import DriftConfig


class Source(NamedTuple):
    """An encoder's output."""

    states: Tensor  # (B, S, D)
    mask: Tensor  # (B, 1, 1, S), true at real positions


class BeamIndex(NamedTuple):
    """Maps each row to its source sentence and its beam, since the beams of a sentence share the source's keys."""

    sources: Tensor  # (B,)
    places: Tensor  # (B,)
    per_source: int

    @classmethod
    def of(cls, sources: Tensor) -> "BeamIndex":
        ordered, order = sources.sort()
        places = torch.arange(len(sources), device=sources.device) - torch.searchsorted(ordered, ordered)
        return cls(sources, places[order.argsort()], int(places.max()) + 1)


class Rotation(NamedTuple):
    cos: Tensor  # (B or 1, T, 1, 2, E / 2), for the two halves of a head
    signed_sin: Tensor


class LayerOutputs:
    """What one call of a layer returns beside its output. Not a dataclass, since FSDP copies those."""

    values: Tensor | None = None
    """The first layer's attention values, in the strong backbone."""


@dataclass(frozen=True)
class ForwardContext:
    """What the stack tells each layer about one pass. A layer receives it as `ctx`."""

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
    beams: BeamIndex | None = None
    """Which source each row reads; None if row i reads source i."""
    room: int = 0
    """How many positions a new KV cache preallocates."""
    first_values: Tensor | None = None
    """The first layer's attention values, for the strong backbone's value residual."""
    outputs: LayerOutputs = field(default_factory=lambda: LayerOutputs())  # torch.compile needs the lambda.
    skip_source: bool = False
    """Leave out cross-attention."""
    position_bias: Tensor | None = None
    """(B or 1, H, T, keys): with relative positions, what self-attention adds to its scores; -inf at unseen keys."""
    ids: Tensor | None = None
    """(B, T): the tokens behind the embedding, if the caller has given them."""
    token_values: Tensor | None = None
    """(B, T, KV width): with `model.value_embeddings`, what this layer adds to attention's values."""

    def token_ids(self) -> Tensor:
        if self.ids is None:
            raise ValueError("This model looks up its tokens in tables, so pass their `ids` beside their embeddings.")
        return self.ids

    def scored(self, horizon: int) -> Tensor:
        """(B, T): the real positions for which a prediction was made `horizon` positions earlier."""
        rows, length = self.embedding.shape[:2]
        predicted = (self.positions >= horizon).expand(rows, length)
        return predicted if self.lengths is None else predicted & real_positions(self.lengths, length)


def real_positions(lengths: Tensor, size: int) -> Tensor:
    """(B, size): true where a right-padded row holds a real token."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


def causal_mask(positions: Tensor, keys: int) -> Tensor:
    """(B, 1, T, keys): true where a key does not come after the query."""
    return torch.arange(keys, device=positions.device) <= positions[:, None, :, None]


# Sources that no row needs any more are dropped together, since that copies all the others.
_LEAST_SHARE_IN_USE = 0.75


class KVCache:
    """Keys and values, each stored at its token's position in a buffer with room to spare."""

    def __init__(self) -> None:
        self.buffer: Tensor | None = None  # (B, 2 H, capacity, E): the keys' heads, then the values'
        self.used = 0
        self.ragged = False
        """Whether padding has been stored, so that rows may stand at different positions."""

    def extend(self, keys: Tensor, values: Tensor, ctx: ForwardContext) -> tuple[Tensor, Tensor]:
        """Store this pass's (B, H, T, E) keys and values, and return all so far.

        Padding is stored too. It lies after the row's real tokens, where later tokens overwrite it.
        """
        new, start, mask = torch.cat([keys, values], 1), self.used, ctx.attention_mask
        self.used = start + new.shape[2] if mask is None else mask.shape[-1]
        self.ragged |= ctx.lengths is not None
        buffer = self._with_room(new, ctx.room)
        if buffer.requires_grad or new.requires_grad:  # An earlier pass's backward needs the buffer as it was.
            buffer = self.buffer = buffer.clone()
        if mask is None:
            buffer[:, :, start : self.used] = new
        else:
            buffer[:, :, start : self.used] = 0  # Shorter rows leave this unwritten, and a mask does not hide NaN.
            buffer.scatter_(2, ctx.positions[:, None, :, None].expand_as(new), new)
        keys, values = buffer[:, :, : self.used].chunk(2, 1)
        return keys, values

    def select(self, rows: Tensor) -> None:
        """Unless the rows grow in number, only those that moved are copied, in place."""
        if self.buffer is None:
            return
        filled = self.buffer[:, :, : self.used]
        if len(rows) > len(filled) or filled.requires_grad:
            self.buffer = filled.new_empty(len(rows), *self.buffer.shape[1:])
            self.buffer[:, :, : self.used] = filled.index_select(0, rows)
        else:
            moved = (rows != torch.arange(len(rows), device=rows.device)).nonzero()[:, 0]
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
class MemoryState:
    """What one part of the model keeps between passes. Each tensor has one row for each sequence."""

    carried: dict[str, Tensor] = field(default_factory=dict)
    """Values of a fixed size, such as the last prediction or an EMA, by name."""
    caches: dict[str, KVCache] = field(default_factory=lambda: defaultdict(KVCache))
    """Values for each position of the window, by name."""

    def select(self, rows: Tensor) -> None:
        """Keep, repeat or reorder rows: new row i is old row rows[i]."""
        self.carried = {name: value.index_select(0, rows) for name, value in self.carried.items()}
        for cache in self.caches.values():
            cache.select(rows)

    def detach(self) -> None:
        """Let no later gradient reach the passes so far."""
        self.carried = {name: value.detach() for name, value in self.carried.items()}
        for cache in self.caches.values():
            cache.buffer = None if cache.buffer is None else cache.buffer.detach().clone()

    def reset(self) -> None:
        """Forget everything, as at the start of a document."""
        self.carried.clear()
        self.caches.clear()


@dataclass
class LayerState(MemoryState):
    """A layer's decoding state: attention's KV cache, the last predictions, and its memories."""

    memories: dict[str, MemoryState] = field(default_factory=dict)
    """The state of each of the layer's memories."""
    source: tuple[Tensor, Tensor] | None = None
    """The keys and values of each source. Rows with the same source share them."""
    source_mask: Tensor | None = None
    penalty: Tensor | None = None
    """Cached weight penalty R of the predictor, which costs as much as a step of decoding."""
    embeddings: Tensor | None = None
    """Cached LayerNorm of the embedding table, for an error path above the stack."""


@dataclass
class DecoderState:
    """The decoder advances this in place. Get a fresh one from `Decoder.start`."""

    layers: list[LayerState]
    lengths: Tensor
    """(B,): the real tokens seen so far."""
    source_mask: Tensor | None = None
    room: int = 0
    memories: dict[str, MemoryState] = field(default_factory=dict)
    """The states of memories above the stack, which follow their rows as the layers' do."""
    beams: BeamIndex | None = None
    longest: int = 0
    ragged: bool = False
    """Whether any pass has had padding, so that rows may stand at different positions."""
    output: LayerState = field(default_factory=LayerState)
    """The state of the parts outside the layers: the error path above the stack, and the last token."""

    def advance(self, size: int, lengths: Tensor | None) -> None:
        self.lengths = self.lengths + (size if lengths is None else lengths)
        self.longest = self.longest + size if lengths is None else int(self.lengths.max())
        self.ragged |= lengths is not None

    def select(self, rows: Tensor) -> None:
        """Keep, repeat or reorder rows: new row i is old row rows[i]."""
        self.lengths = self.lengths[rows]
        if self.ragged and len(rows):
            self.longest = int(self.lengths.max())
        for part in self._parts():
            part.select(rows)
        self._select_sources(rows)

    def detach(self) -> None:
        """Let no later gradient reach the passes so far, as truncated backpropagation needs."""
        for part in self._parts():
            part.detach()
        for layer in self.layers:
            layer.source = layer.source and (layer.source[0].detach(), layer.source[1].detach())

    def _parts(self) -> list[MemoryState]:
        layers = *self.layers, self.output
        return [*layers, *(memory for layer in layers for memory in layer.memories.values()), *self.memories.values()]

    def _select_sources(self, rows: Tensor) -> None:
        if self.source_mask is None or not len(rows):
            return
        sources = rows if self.beams is None else self.beams.sources[rows]
        in_use, renumbered = sources.unique(return_inverse=True)
        if len(in_use) < _LEAST_SHARE_IN_USE * len(self.source_mask):
            sources, self.source_mask = renumbered, self.source_mask[in_use]
            for layer in self.layers:
                layer.source = layer.source and (layer.source[0][in_use], layer.source[1][in_use])
        self.beams = BeamIndex.of(sources)
