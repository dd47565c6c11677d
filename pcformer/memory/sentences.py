"""The memory of errors for a translator, which learns whole corrected sentences and may hold millions of tokens.

The entries, the sums O, X and S, and the network are those of a language model's memory. The sentences need not form
one text, so keys have a fixed centre, nothing decays, and a later correction overrules an earlier one. An entry counts
only if the source has the words that it translated, and the model's prediction is much as it was then.
"""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from pcformer.errors import require
from pcformer.kernels.matmul import matmul
from pcformer.memory.alignment import ALIGNED_WORDS, NO_WORD
from pcformer.memory.correction import ErrorMemory
from pcformer.memory.entries import KEY_WIDTH, Contexts, Entries, Moments
from pcformer.memory.evidence import Evidence, Neighbours, scaled, sums
from pcformer.memory.index import Index
from pcformer.memory.store import Observations, Store

CONSTANTS = Path(__file__).with_name("sentence_constants.json")
CAPACITY = 2**23
SEARCHED, NEIGHBOURS = 96, 32
"""Of the first number of nearest entries, at most the second number that apply are used."""
STORED_PREDICTIONS = 8
SHARPNESSES = (12, 30, 80)
KERNELS = len(SHARPNESSES) + 1
MAX_RISE, MAX_FALL = 2.0, 2.0
"""In nats, from an entry's context to the present one: of the model's likeliest token, and of the entry's token."""
SAME_PREDICTION = 0.1
"""An entry without source words counts only where all its log-probabilities recur to within this many nats."""
SAME_CONTEXT = 0.9
"""Above this cosine, two entries are about the same thing. If other tokens came there, only the later one counts."""
EXACT_MATCH = 0.995
EXACT_SEARCH, UNINDEXED = 2**15, 2**12
"""Up to the first number of entries, search is exact. Beyond it, at most the second wait outside the index."""
_KEY_STEP = 1 / 384
_GROWTH = 1.25
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class AlignedEntries(Entries):
    words: Tensor
    """(S, ALIGNED_WORDS): hashes of the source words that the token's word translates. All `NO_WORD` if unknown."""


class Corrected(NamedTuple):
    source: str
    target: str
    start: int
    """Its first entry."""


class Sources(NamedTuple):
    """What each of T positions is translating."""

    words: Tensor
    """(T, W): the hashes of its source's words, padded with `NO_WORD`."""
    reach: Tensor
    """(T, 2): the first entry that it may read, and the end of those."""
    end_id: int
    """The token that ends a translation."""

    def part(self, rows: Tensor | slice) -> "Sources":
        return Sources(self.words[rows], self.reach[rows], self.end_id)


class SentenceStore(Store):
    """An entry takes 362 bytes."""

    entries: AlignedEntries
    key_width = KEY_WIDTH

    def reset(self) -> None:
        calibrated = vars(self).get("moments")
        super().reset()
        self.moments = calibrated or self.moments
        self._buffer = self.entries = _compact(_unaligned(self.entries))
        self.index: Index | None = None
        self.sentences: list[Corrected] = []
        self._by_source: dict[str, list[Corrected]] = {}
        self._unindexed: Tensor | None = None

    def calibrate(self, vectors: Tensor) -> None:
        """Fix how vectors are standardised. A key is then the same whatever has been learned."""
        self.moments = Moments(vectors.mean(0), vectors.var(0))

    def keys(self, vectors: Tensor) -> Tensor:
        return self.moments.keys(vectors, 1, self.key_width, in_order=False)[0]

    def entries_of(self, observations: Observations, words: Tensor) -> AlignedEntries:
        """Ready for `add`, which gives them their positions."""
        contexts, observed = observations.contexts, observations.tokens[:, None]
        likeliest = contexts.log_probabilities.topk(STORED_PREDICTIONS).indices
        tokens = torch.cat([observed, likeliest], 1)
        probabilities = contexts.log_probabilities.gather(1, tokens).exp()
        probabilities[:, 1:] *= likeliest != observed
        keys = self.keys(contexts.vectors)
        return _compact(AlignedEntries(keys, contexts.recent, tokens, probabilities, observed[:, 0], words))

    def add(self, new: AlignedEntries, sentences: Iterable[Corrected] = ()) -> None:
        """The sentences' starts count from the first new entry."""
        start, end = self.count, self.count + len(new)
        require(end < self.capacity, f"The memory is full at {self.capacity:,} tokens; raise memory_size.")
        if end > len(self._buffer):
            tensors = (like.new_empty(int(_GROWTH * end), *like.shape[1:]) for like in vars(new).values())
            self._buffer = AlignedEntries(*tensors)
            if start:
                _copy(self.entries, self._buffer[:start])
        _copy(new, self._buffer[start:end])
        torch.arange(start, end, out=self._buffer.positions[start:end])
        self.entries, self.count, self._unindexed = self._buffer[:end], end, None
        self._record(sentence._replace(start=start + sentence.start) for sentence in sentences)

    def _record(self, sentences: Iterable[Corrected]) -> None:
        for sentence in sentences:
            self.sentences.append(sentence)
            self._by_source.setdefault(sentence.source, []).append(sentence)

    def correction_of(self, source: str, reach: range | None = None) -> str | None:
        """The latest one that starts within the reach."""
        latest_first = reversed(self._by_source.get(source, []))
        return next((one.target for one in latest_first if reach is None or one.start in reach), None)

    def update_index(self) -> None:
        """The index ignores reach: call this only while every query may see all the entries."""
        if self.index is None and self.count > EXACT_SEARCH:
            self.index, self._unindexed = Index.of(self.entries.keys), None
        elif self.index is not None and self.count > len(self.index) + UNINDEXED:
            self.index, self._unindexed = self.index.covering(self.entries.keys), None

    def evidence(self, contexts: Contexts, sources: Sources) -> Evidence:
        log_probabilities = contexts.log_probabilities
        top = log_probabilities.topk(STORED_PREDICTIONS)
        neighbours = self._neighbours(contexts, sources, top.indices[:, 0])
        found = neighbours.entries
        tokens = torch.cat([top.indices, found.tokens[..., 0]], 1)
        # A token that is a candidate twice keeps one column. Column 0 takes all tokens that are none.
        numbers = torch.arange(1, 1 + tokens.shape[1], dtype=torch.uint8, device=tokens.device).expand_as(tokens)
        columns = torch.zeros_like(log_probabilities, dtype=torch.uint8).scatter_(1, tokens, numbers)
        places = columns.gather(1, found.tokens.flatten(1)).long().view_as(found.tokens)
        observed, expected, surprise = sums(found, neighbours.shares(), places, 1 + tokens.shape[1])[..., 1:].unbind(1)
        own, real = log_probabilities.gather(1, tokens), columns.gather(1, tokens) == numbers
        of_token = [scaled(own.exp(), 1e-10)[:, None], scaled(observed, 3e-3), scaled(expected, 3e-4)]
        of_position = [neighbours.nearest, top.values[:, 0], torch.special.entr(top.values.exp()).sum(1)]
        return Evidence(
            tokens,
            own.where(real & (neighbours.weights[:, :1].sum(-1) > 0), -math.inf),
            torch.cat([*of_token, surprise / (observed + 1e-2) / 5], 1).mT,
            torch.cat([scaled(neighbours.weights.sum(-1), 1e-8), torch.stack(of_position, 1)], 1),
            neighbours,
        )

    def _neighbours(self, contexts: Contexts, sources: Sources, best: Tensor) -> Neighbours:
        products, index = self._search(self.keys(contexts.vectors), sources.reach)
        applies = self._applies(index, contexts, best, sources)
        cosines = (products * _KEY_STEP).where(applies, -math.inf)
        cosines, places = cosines.topk(min(NEIGHBOURS, cosines.shape[1]))
        # Even with no weight, an entry would make its token a candidate.
        index = index.gather(1, places.where(cosines.isfinite(), places[:, :1]))
        found = _widened(self.entries[index])
        cosines = cosines.masked_fill(_overruled(found, cosines), -math.inf)
        broad, middle, sharp = (torch.exp(sharpness * (cosines - 1)) for sharpness in SHARPNESSES)
        weights = torch.stack([broad, middle, sharp, middle * (found.recent[..., 0] == contexts.recent[:, :1])], 1)
        return Neighbours(found, weights, F.pad(cosines, (0, 1)).amax(1), self.count - index)

    def _applies(self, index: Tensor, contexts: Contexts, best: Tensor, sources: Sources) -> Tensor:
        """(T, M): which of these entries may count. `best` is the model's likeliest token at each position."""
        aligned, tokens = self.entries.words[index], self.entries.tokens[index].long()
        stored, log_probabilities = self.entries.probabilities[index].float(), contexts.log_probabilities
        change = log_probabilities.gather(1, tokens.flatten(1)).view_as(tokens) - stored.log()
        present = ((aligned[..., None] == sources.words[:, None, None]).any(-1) | (aligned == NO_WORD)).all(-1)
        # Words that the corrected source lacked, such as "not", show in the model's prediction.
        rise = log_probabilities.gather(1, best[:, None]) - (stored * (tokens == best[:, None, None])).sum(-1).log()
        # After another token than the correction's last, an end would leave something untranslated.
        ends_early = (tokens[..., 0] == sources.end_id) & (self.entries.recent[index, 0] != contexts.recent[:, :1])
        applies = present & (rise < MAX_RISE) & (change[..., 0] > -MAX_FALL) & ~ends_early
        unchanged = ((change.abs() < SAME_PREDICTION) | (stored == 0)).all(-1)
        return applies.where(aligned[..., 0] != NO_WORD, unchanged)

    def _search(self, queries: Tensor, reach: Tensor) -> tuple[Tensor, Tensor]:
        """(T, M) each: the highest inner products with keys, and their entries; -inf where too few are in reach."""
        first = len(self.index or ())
        if self._unindexed is None:
            self._unindexed = self.entries.keys[first:].float()
        skipped = max(0, int(reach[:, 0].min()) - first)
        products, index = matmul(queries, self._unindexed[skipped:].T), self.entries.positions[first + skipped :]
        products.masked_fill_((index < reach[:, :1]) | (index >= reach[:, 1:]), -math.inf)
        index = index.expand_as(products)
        if self.index is not None:
            indexed, found = self.index.search(queries, self.entries.keys)
            products, index = torch.cat([indexed, products], 1), torch.cat([found, index], 1)
        products, places = products.topk(min(SEARCHED, products.shape[1]), sorted=False)
        return products, index.gather(1, places)

    def tensors(self) -> dict[str, Tensor]:
        index = {"centroids": self.index.centroids, "cells": self.index.cells} if self.index else {}
        text = torch.frombuffer(bytearray(json.dumps(self.sentences).encode()), dtype=torch.uint8)
        return super().tensors() | index | {"sentences": text}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        """A file of version 1 has neither words nor sentences."""
        super().restore(tensors)
        self._buffer = self.entries = _unaligned(self.entries)
        if "words" in tensors:
            self.entries.words.copy_(tensors["words"])
            self._record(starmap(Corrected, json.loads(tensors["sentences"].cpu().numpy().tobytes())))
        self.index = Index(tensors["centroids"], tensors["cells"]) if "cells" in tensors else None
        self._unindexed = None

    @property
    def unaligned(self) -> int:
        """The number of entries that come from a file of version 1. They are the first."""
        return self.sentences[0].start if self.sentences else self.count

    def merge(self, saved: Self) -> None:
        """Append to `saved` the sentences that were learned here since the last save, unless it has them too."""
        new = [sentence for sentence in self.sentences if sentence.start >= self.saved_count]
        for sentence, end in zip(new, [*(later.start for later in new[1:]), self.count], strict=False):
            if saved.correction_of(sentence.source) != sentence.target:
                saved.add(self.entries[sentence.start : end], [sentence._replace(start=0)])

    def is_intact(self) -> bool:
        in_order = torch.equal(self.entries.positions.long(), torch.arange(len(self.entries), device=self.device))
        return in_order and bool(self.entries.keys.any(1).all())


def _overruled(found: Entries, cosines: Tensor) -> Tensor:
    """(T, M): a later neighbour had another token in the same context. An exact match yields only to another."""
    observed, positions, exact = found.tokens[..., 0], found.positions, cosines > EXACT_MATCH
    # (T, the earlier, the later)
    contradicts = (positions[..., None] < positions[:, None]) & (observed[..., None] != observed[:, None])
    counts = cosines.isfinite()[:, None] & (exact[..., None] <= exact[:, None])
    return (contradicts & counts & (found.keys @ found.keys.mT > SAME_CONTEXT)).any(-1)


def _unaligned(entries: Entries) -> AlignedEntries:
    words = entries.keys.new_full((len(entries), ALIGNED_WORDS), NO_WORD, dtype=torch.int32)
    return AlignedEntries(**vars(entries), words=words)


def _compact(entries: AlignedEntries) -> AlignedEntries:
    keys, recent, tokens, probabilities, positions, words = vars(entries).values()
    keys = (keys / _KEY_STEP).round().clamp(-127, 127).to(torch.int8)
    return AlignedEntries(keys, recent.int(), tokens.int(), probabilities.bfloat16(), positions.int(), words)


def _widened(entries: AlignedEntries) -> Entries:
    keys, recent, tokens, probabilities, positions, _ = vars(entries).values()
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
    def shifted(self, contexts: Contexts, store: SentenceStore, sources: Sources) -> Tensor:
        """(T, vocabulary): ln p' + ln Z, written over the contexts' ln p."""
        for start in range(0, len(contexts.vectors) if store.count else 0, _ROWS_AT_ONCE):
            part = contexts.part(rows := slice(start, start + _ROWS_AT_ONCE))
            evidence = store.evidence(part, sources.part(rows))
            part.log_probabilities.scatter_add_(1, evidence.tokens, self.read(evidence))
        return contexts.log_probabilities
