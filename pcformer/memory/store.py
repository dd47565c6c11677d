"""The contents of a language model's memory: how they are written, searched, bounded and merged."""

from dataclasses import fields, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from pcformer.errors import require
from pcformer.memory.entries import HORIZONS, KEY_WIDTH, STORED_PREDICTIONS, Contexts, Entries, Moments
from pcformer.memory.evidence import Evidence, Queries, gather_evidence, recency, sums
from pcformer.memory.trust import Trust

LEAST_CAPACITY = 16
_FORGOTTEN_SHARE = 8
_FADING_CAPACITIES = 4


class Observations(NamedTuple):
    """T consecutive positions of a text."""

    contexts: Contexts
    tokens: Tensor
    """(T,): the token that followed each."""


class Store:
    """The entries, and running sums over all tokens read. It never holds gradients."""

    def __init__(self, width: int, vocab_size: int, capacity: int, device: torch.device) -> None:
        require(capacity >= LEAST_CAPACITY, f"memory_size must be at least {LEAST_CAPACITY} tokens, not {capacity}.")
        self.width, self.vocab_size, self.capacity, self.device = width, vocab_size, capacity, device
        self.reset()

    def reset(self) -> None:
        self.count = 0
        """The tokens read, forgotten ones included."""
        self.entries, self.trust = Entries.none(self.key_width, self.device), Trust()
        self._spare = self.entries
        """Preallocated rows, of which the entries may be the first."""
        self.moments = Moments(*torch.zeros(2, self.width, device=self.device))
        self.totals = torch.zeros(3, len(HORIZONS), self.vocab_size, device=self.device)
        self.mark_saved()

    def mark_saved(self) -> None:
        """Note what the file holds now, so that `merge` knows what is new."""
        self.saved_count, self._saved_moments, self._saved_totals = self.count, self.moments, self.totals

    @property
    def key_width(self) -> int:
        """A file pads a narrow model's keys with zeros, which would only slow the search."""
        return min(self.width, KEY_WIDTH)

    @property
    def room(self) -> int:
        """How many tokens can be written before some are forgotten."""
        return self.capacity - len(self.entries)

    def has_read(self, recent: Tensor) -> bool:
        """Whether an entry follows these tokens, of which the latest comes first."""
        return bool((self.entries.recent[:, : len(recent)] == recent).all(1).any())

    def look_up(self, contexts: Contexts) -> Evidence:
        """What all the entries say about each of these contexts, which are independent of each other."""
        keys, _ = self.moments.keys(contexts.vectors, self.count, self.key_width, in_order=False)
        positions = torch.full((len(keys),), self.count, device=self.device)
        top_tokens = contexts.log_probabilities.topk(STORED_PREDICTIONS).indices
        return gather_evidence(self.entries, self.totals, self.count, Queries(contexts, keys, top_tokens, positions))

    @torch.no_grad()
    def write(self, observations: Observations) -> Evidence:
        """Store the observations, and return what each position could know before it saw its own token."""
        contexts, observed = observations.contexts, observations.tokens[:, None]
        keys, moments = self.moments.keys(contexts.vectors, self.count, self.key_width, in_order=True)
        positions = self.count + torch.arange(len(observed), device=self.device)
        top_tokens = contexts.log_probabilities.topk(STORED_PREDICTIONS).indices
        tokens = torch.cat([observed, top_tokens], 1)
        probabilities = contexts.log_probabilities.gather(1, tokens).exp()
        probabilities[:, 1:] *= top_tokens != observed
        new = Entries(keys, contexts.recent, tokens, probabilities, positions)
        entries, count = self._with(new), self.count + len(new)
        evidence = gather_evidence(entries, self.totals, self.count, Queries(contexts, keys, top_tokens, positions))
        totals = sums(new, recency(count - 1 - positions), tokens, self.vocab_size)
        totals.addcmul_(self.totals, recency(positions.new_tensor([len(new)])))
        self.entries, self.totals, self.moments, self.count = self._bounded(entries), totals, moments, count
        return evidence

    def _with(self, new: Entries) -> Entries:
        """The entries followed by `new`, mostly without copying the former."""
        start, end = len(self.entries), len(self.entries) + len(new)
        if end > len(self._spare) or self.entries.keys.data_ptr() != self._spare.keys.data_ptr():
            self._spare = (self.entries + new)[torch.arange(max(end, min(2 * end, self.capacity))).clamp(max=end - 1)]
        for rows, values in zip(vars(self._spare[start:end]).values(), vars(new).values(), strict=True):
            rows.copy_(values)
        return self._spare[:end]

    def _bounded(self, entries: Entries) -> Entries:
        """A full memory forgets the eighth of its entries that is worth least."""
        if len(entries) < self.capacity:
            return entries
        kept = self.worth(entries).topk(self.capacity - self.capacity // _FORGOTTEN_SHARE, sorted=False)
        return entries[kept.indices.sort().values]

    def worth(self, entries: Entries) -> Tensor:
        """The size of each entry's error. It fades, or old surprises would leave no room for anything new."""
        ages = entries.positions[-1] - entries.positions
        return entries.surprisal * torch.exp(-ages / (_FADING_CAPACITIES * self.capacity))

    def tensors(self) -> dict[str, Tensor]:
        """What its file holds."""
        keys = F.pad(self.entries.keys, (0, KEY_WIDTH - self.key_width))
        return vars(self.entries) | {"keys": keys} | self.moments._asdict() | {"totals": self.totals}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        entries = Entries(*(tensors[one.name] for one in fields(Entries)))
        entries = replace(entries, keys=entries.keys[:, : self.key_width].contiguous())
        moments = Moments(*(tensors[name] for name in Moments._fields))
        self.entries, self.totals, self.moments, self.trust = entries, tensors["totals"], moments, Trust()

    def merge(self, saved: Self) -> None:
        """Append what is new here to `saved`, a store to which another process has added, as if it were read last."""
        new, added = self.entries[self.entries.positions >= self.saved_count], self.count - self.saved_count
        entries = saved.entries + replace(new, positions=new.positions + saved.count - self.saved_count)
        while len(entries) >= saved.capacity:
            entries = saved._bounded(entries)
        decay, moments = recency(new.positions.new_tensor([added])), (saved.moments, self.moments, self._saved_moments)
        saved.totals = (self.totals + (saved.totals - self._saved_totals) * decay).clamp(min=0)
        saved.moments = Moments(*(theirs + (ours - common) for theirs, ours, common in zip(*moments, strict=True)))
        saved.entries, saved.count, saved.trust = entries, saved.count + added, self.trust

    def is_intact(self) -> bool:
        """For a file without a checksum: whether the entries are valid, and the totals cover at least them."""
        entries = self.entries
        has_keys = entries.keys[entries.positions > 0].any(1).all()  # The first vector has no mean to deviate from.
        valid = has_keys and entries.probabilities.any(1).all() and (entries.positions.diff() > 0).all()
        held = sums(entries, recency(self.count - 1 - entries.positions), entries.tokens, self.vocab_size)
        return bool(valid and (self.totals >= 0.99 * held - 1e-6).all())
