"""Which parts of a text a memory has read before. A score on those says nothing about new text."""

from collections.abc import Sequence

import numpy as np

from pcformer.memory.entries import RECENT_TOKENS, Entries

NGRAM = 13
"""This many consecutive tokens rarely recur by chance. A shorter text has to match whole."""
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Overlap:
    """Matches n-grams against the text that these entries spell out. Forgotten stretches match nothing."""

    def __init__(self, entries: Entries) -> None:
        positions, recent = entries.positions.cpu().numpy(), entries.recent.cpu().numpy()
        # Each entry knows its own token and the few before it. A longer gap shrinks to one unknown token, -1.
        at = np.diff(positions, prepend=-RECENT_TOKENS - 2).clip(max=RECENT_TOKENS + 2).cumsum() - 1
        self._text = np.full(at.max(initial=0) + 1, -1)
        self._text[at[:, None] - np.arange(1, RECENT_TOKENS + 1)] = recent
        self._text[at] = entries.tokens[:, 0].cpu().numpy()
        self._known: dict[int, np.ndarray] = {}
        """The sorted hashes of the text's n-grams, by their size."""

    def count(self, ids: Sequence[int] | np.ndarray) -> int:
        """How many of these tokens lie in an n-gram that the memory has read."""
        size = min(NGRAM, len(ids))
        if not 0 < size <= len(self._text):
            return 0
        if size not in self._known:
            self._known[size] = np.sort(_hashes(self._text, size))
        known, hashes = self._known[size], _hashes(np.asarray(ids), size)
        found = known.take(known.searchsorted(hashes), mode="clip") == hashes
        return int(np.convolve(found, np.ones(size, dtype=bool)).sum())


def _hashes(ids: np.ndarray, size: int) -> np.ndarray:
    """A polynomial hash, modulo 2^64, of each n-gram of this size."""
    hashes = np.zeros(len(ids) - size + 1, dtype=np.uint64)
    for offset in range(size):
        hashes = hashes * _MULTIPLIER + ids[offset : offset + len(hashes)].astype(np.uint64)
    return hashes


def overlap_warning(read: int, total: int, unit: str = "tokens") -> str:
    return (
        f"{read:,} of these {total:,} {unit} overlap text that the memory had already read, "
        "so the scores with it are too good, and say nothing about new text."
    )
