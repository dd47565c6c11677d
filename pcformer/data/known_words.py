"""Reading a text as words that training had, for `model.defence.known_words`."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any

from pcformer.data.typos import LONGEST_WORD, UNSPACED, Speller

TYPO_COST = 3.0
UNKNOWN_COST = 40.0
"""In nats, like the words' costs. It is more than a typo and two known words can cost."""
CACHED_READINGS = 2**18

Reading = tuple[float, str]
"""A cost, and the text that is read."""


class KnownWords(Speller):
    """Undoes one typo in a word or in the space between two, and leaves out the words that are still unknown.

    A reading costs -log p for each of its words, by Zipf's law p = 0.1 / rank, and `TYPO_COST` for a typo.
    The cheapest wins. A known word changes only if it is joined with its neighbour.
    """

    def __init__(self, words: Sequence[str]) -> None:
        super().__init__(words)
        self.costs = {word: math.log(10 * (rank + 1)) for word, rank in self.ranks.items()}
        self._alone, self._joined = lru_cache(CACHED_READINGS)(self._read), lru_cache(CACHED_READINGS)(self._join)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """The caches cannot be pickled."""
        return type(self), (list(self.ranks),)

    def __call__(self, word: str) -> str:
        """One known word, two with a space between them, or nothing."""
        return self._alone(word)[1]

    def correct(self, words: Sequence[str]) -> list[str]:
        return " ".join(filter(None, self._readings(words))).split()

    def count_left_out(self, words: Sequence[str]) -> int:
        return 0 if all(word in self.costs for word in words) else self._readings(words).count("")

    def _readings(self, words: Sequence[str]) -> list[str | None]:
        """For each word, what is read in its place, or None if it has been joined to the one before."""
        read: list[str | None] = [text for _, text in map(self._alone, words)]
        if any(joins := list(map(self._joined, words, words[1:]))):
            taken = set[int]()
            for (_, word), at in sorted((join, at) for at, join in enumerate(joins) if join):
                if taken.isdisjoint((at, at + 1)):
                    read[at : at + 2] = word, None
                    taken |= {at, at + 1}
        return read

    def _read(self, word: str) -> Reading:
        if word in self.costs:
            return self.costs[word], word
        if not word.isascii() and UNSPACED.search(word):  # It may be a whole sentence.
            return 0.0, word
        return min(self._corrections(word) if len(word) <= LONGEST_WORD else (), default=(UNKNOWN_COST, ""))

    def _corrections(self, word: str) -> Iterator[Reading]:
        costs, blanked = self.costs, self._blanked
        for at in range(len(word) + 1):
            start, rest, after = word[:at], word[at:], word[at + 1 :]
            swapped = f"{start}{after[:1]}{rest[:1]}{after[1:]}"
            for other in blanked.get(f"{start} {rest}"), blanked.get(f"{start} {after}"), start + after, swapped:
                if other in costs:
                    yield TYPO_COST + costs[other], other
            if start in costs:  # A space was deleted or replaced.
                for end in rest, after:
                    if end in costs:
                        yield TYPO_COST + costs[start] + costs[end], f"{start} {end}"

    def _join(self, first: str, second: str) -> Reading | None:
        """If a space was inserted into a word or replaced a character of it: the change in cost, and that word."""
        words = [word for word in (first + second, self._blanked.get(f"{first} {second}")) if word in self.costs]
        if not words:
            return None
        word = min(words, key=self.costs.__getitem__)
        change = TYPO_COST + self.costs[word] - self._alone(first)[0] - self._alone(second)[0]
        return (change, word) if change < 0 else None

    @cached_property
    def _blanked(self) -> dict[str, str]:
        """Maps a word with a space in place of one character to the commonest word that fits."""
        short = (word for word in reversed(self.ranks) if len(word) <= LONGEST_WORD)
        return {f"{word[:at]} {word[at + 1 :]}": word for word in short for at in range(len(word))}
