"""The memory of errors for a translator, which learns whole corrected sentences and may hold millions of tokens.

The entries, the sums O, X and S, and the network are those of a language model's memory. Three things differ, since
the sentences need not form one text: keys have a fixed centre, nothing fades, and a later correction overrules an
earlier one.
"""

import math
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from pcformer.errors import require
from pcformer.kernels.matmul import matmul
from pcformer.memory.correction import ErrorMemory
from pcformer.memory.entries import Contexts, Entries, Moments
from pcformer.memory.evidence import Evidence, Neighbours, scaled, sums
from pcformer.memory.index import Index
from pcformer.memory.store import Observations, Store

CONSTANTS = Path(__file__).with_name("sentence_constants.json")
CAPACITY = 2**23
NEIGHBOURS, STORED_PREDICTIONS = 32, 8
SHARPNESSES = (12, 30, 80)
KERNELS = len(SHARPNESSES) + 1
SAME_CONTEXT = 0.9
"""Above this cosine, two entries are about the same thing. If other tokens came there, only the later one counts."""
EXACT_MATCH = 0.995
EXACT_SEARCH, UNINDEXED = 2**15, 2**12
"""Up to the first number of entries, search is exact. Beyond it, at most the second wait outside the index."""
_KEY_STEP = 1 / 384
_GROWTH = 1.25
_ROWS_AT_ONCE = 256


class SentenceStore(Store):
    """An entry takes 330 bytes. `reach` arguments are (T, 2): the first entry that each row may read, and its end."""

    def reset(self) -> None:
        calibrated = vars(self).get("moments")
        super().reset()
        self.moments = calibrated or self.moments
        self._buffer = self.entries = _compact(self.entries)[:0]
        self.index: Index | None = None
        self.learned: dict[int, int] = {}
        """From the hash of each source to that of its latest correction."""
        self._unindexed: Tensor | None = None

    def calibrate(self, vectors: Tensor) -> None:
        """Fix how vectors are standardised. A key is then the same whatever has been learned."""
        self.moments = Moments(vectors.mean(0), vectors.var(0))

    def keys(self, vectors: Tensor) -> Tensor:
        return self.moments.keys(vectors, 1, in_order=False)[0]

    def entries_of(self, observations: Observations) -> Entries:
        """Ready for `add`, which gives them their positions."""
        contexts, came = observations.contexts, observations.tokens[:, None]
        likeliest = contexts.log_probabilities.topk(STORED_PREDICTIONS).indices
        tokens = torch.cat([came, likeliest], 1)
        probabilities = contexts.log_probabilities.gather(1, tokens).exp()
        probabilities[:, 1:] *= likeliest != came
        return _compact(Entries(self.keys(contexts.vectors), contexts.recent, tokens, probabilities, came[:, 0]))

    def add(self, new: Entries) -> None:
        start, end = self.count, self.count + len(new)
        require(end < self.capacity, f"The memory is full at {self.capacity:,} tokens; raise memory_size.")
        if end > len(self._buffer):
            self._buffer = Entries(
                *(like.new_empty(int(_GROWTH * end), *like.shape[1:]) for like in vars(new).values())
            )
            if start:
                _copy(self.entries, self._buffer[:start])
        _copy(new, self._buffer[start:end])
        torch.arange(start, end, out=self._buffer.positions[start:end])
        self.entries, self.count, self._unindexed = self._buffer[:end], end, None

    def write(self, observations: Observations) -> Evidence:
        """The positions of one sentence, which read only earlier sentences."""
        self.add(self.entries_of(observations))
        reach = observations.tokens.new_tensor([0, self.count - len(observations.tokens)])
        return self.look_up(observations.contexts, reach.expand(len(observations.tokens), 2))

    def update_index(self) -> None:
        """The index ignores `reach`: call this only while every reader may see all the entries."""
        if self.index is None and self.count > EXACT_SEARCH:
            self.index, self._unindexed = Index.of(self.entries.keys), None
        elif self.index is not None and self.count > len(self.index) + UNINDEXED:
            self.index, self._unindexed = self.index.covering(self.entries.keys), None

    def look_up(self, contexts: Contexts, reach: Tensor | None = None) -> Evidence:
        log_probabilities = contexts.log_probabilities
        neighbours, top = self._neighbours(contexts, reach), log_probabilities.topk(STORED_PREDICTIONS)
        found = neighbours.entries
        tokens = torch.cat([top.indices, found.tokens[..., 0]], 1)
        # A token that is a candidate twice keeps one column. Column 0 takes all tokens that are none.
        numbers = torch.arange(1, 1 + tokens.shape[1], dtype=torch.uint8, device=tokens.device).expand_as(tokens)
        columns = torch.zeros_like(log_probabilities, dtype=torch.uint8).scatter_(1, tokens, numbers)
        places = columns.gather(1, found.tokens.flatten(1)).long().view_as(found.tokens)
        came, expected, surprise = sums(found, neighbours.shares(), places, 1 + tokens.shape[1])[..., 1:].unbind(1)
        own, real = log_probabilities.gather(1, tokens), columns.gather(1, tokens) == numbers
        of_token = [scaled(own.exp(), 1e-10)[:, None], scaled(came, 3e-3), scaled(expected, 3e-4)]
        of_position = [neighbours.nearest, top.values[:, 0], torch.special.entr(top.values.exp()).sum(1)]
        return Evidence(
            tokens,
            own.where(real & (neighbours.weights[:, :1].sum(-1) > 0), -math.inf),
            torch.cat([*of_token, surprise / (came + 1e-2) / 5], 1).mT,
            torch.cat([scaled(neighbours.weights.sum(-1), 1e-8), torch.stack(of_position, 1)], 1),
            neighbours,
        )

    def _neighbours(self, contexts: Contexts, reach: Tensor | None) -> Neighbours:
        products, index = self._search(self.keys(contexts.vectors), reach)
        found, cosines = _widened(self.entries[index]), products * _KEY_STEP
        cosines = cosines.masked_fill(_overruled(found, cosines), -math.inf)
        broad, middle, sharp = (torch.exp(sharpness * (cosines - 1)) for sharpness in SHARPNESSES)
        weights = torch.stack([broad, middle, sharp, middle * (found.recent[..., 0] == contexts.recent[:, :1])], 1)
        return Neighbours(found, weights, F.pad(cosines, (0, 1)).amax(1), self.count - index)

    def _search(self, queries: Tensor, reach: Tensor | None) -> tuple[Tensor, Tensor]:
        """(T, M) each: the highest products with keys, and their entries. With too few in reach, the rest are -inf."""
        first = len(self.index or ())
        if self._unindexed is None:
            self._unindexed = self.entries.keys[first:].float()
        skipped = 0 if reach is None else max(0, int(reach[:, 0].min()) - first)
        products, index = matmul(queries, self._unindexed[skipped:].T), self.entries.positions[first + skipped :]
        if reach is not None:
            products.masked_fill_((index < reach[:, :1]) | (index >= reach[:, 1:]), -math.inf)
        index = index.expand_as(products)
        if self.index is not None:
            indexed, found = self.index.search(queries, self.entries.keys)
            products, index = torch.cat([indexed, products], 1), torch.cat([found, index], 1)
        products, places = products.topk(min(NEIGHBOURS, products.shape[1]), sorted=False)
        if reach is not None and places.shape[1]:  # Even with no weight, an entry would make its token a candidate.
            places = places.where(products.isfinite(), places.gather(1, products.argmax(1, keepdim=True)))
        return products, index.gather(1, places)

    def tensors(self) -> dict[str, Tensor]:
        index = {"centroids": self.index.centroids, "cells": self.index.cells} if self.index else {}
        return super().tensors() | index | {"learned": torch.tensor(list(self.learned.items()), dtype=torch.long)}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        super().restore(tensors)
        self._buffer, self.learned, self._unindexed = self.entries, dict(tensors["learned"].tolist()), None
        self.index = Index(tensors["centroids"], tensors["cells"]) if "cells" in tensors else None


def _overruled(found: Entries, cosines: Tensor) -> Tensor:
    """(T, M): a later neighbour had another token in the same context. An exact match yields only to another."""
    came, positions, exact = found.tokens[..., 0], found.positions, cosines > EXACT_MATCH
    # (T, the earlier, the later)
    contradicts = (positions[..., None] < positions[:, None]) & (came[..., None] != came[:, None])
    counts = cosines.isfinite()[:, None] & (exact[..., None] <= exact[:, None])
    return (contradicts & counts & (found.keys @ found.keys.mT > SAME_CONTEXT)).any(-1)


def _compact(entries: Entries) -> Entries:
    keys, recent, tokens, probabilities, positions = vars(entries).values()
    keys = (keys / _KEY_STEP).round().clamp(-127, 127).to(torch.int8)
    return Entries(keys, recent.int(), tokens.int(), probabilities.bfloat16(), positions.int())


def _widened(entries: Entries) -> Entries:
    keys, recent, tokens, probabilities, positions = vars(entries).values()
    return Entries(keys.float().mul_(_KEY_STEP), recent, tokens.long(), probabilities.float(), positions)


def _copy(entries: Entries, into: Entries) -> None:
    for tensor, target in zip(vars(entries).values(), vars(into).values(), strict=True):
        target.copy_(tensor)


class SentenceMemory(ErrorMemory):
    """p'(w) = p(w) exp(shift(w)) / Z"""

    features = 1 + 3 * KERNELS, KERNELS + 3

    def __init__(self, width: int, vocab_size: int, capacity: int = CAPACITY, constants: Path | None = CONSTANTS):
        super().__init__(width, vocab_size, capacity, constants)

    def start(self) -> SentenceStore:
        return SentenceStore(self.width, self.vocab_size, self.capacity, self.of_token.weight.device)

    @torch.no_grad()
    def shifted(self, contexts: Contexts, store: SentenceStore, reach: Tensor | None = None) -> Tensor:
        """(T, vocabulary): ln p' but for Z, written over the contexts' ln p."""
        for start in range(0, len(contexts.vectors) if store.count else 0, _ROWS_AT_ONCE):
            part = contexts.part(rows := slice(start, start + _ROWS_AT_ONCE))
            evidence = store.look_up(part, None if reach is None else reach[rows])
            part.log_probabilities.scatter_add_(1, evidence.tokens, self.read(evidence))
        return contexts.log_probabilities
