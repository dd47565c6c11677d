"""Two edits close together. A greedy search misses them behind a spelling defence, which undoes the first."""

from collections.abc import Container, Iterator
from typing import Any

import numpy as np
import regex
from rapidfuzz.distance import Levenshtein
from rapidfuzz.process import cdist

from pcformer.robustness.victims.base import Case, VictimModel

JUNK = "#"
REWRITES_PER_DISTANCE = 12
_WORD = regex.compile(r"\S+")


class Rewrites:
    """Destroys a word or two adjacent ones, or turns a word into a harmful one that the defence knows."""

    def __init__(self, victim: VictimModel) -> None:
        self.victim, self.known = victim, list(victim.known_words)
        self._scores: dict[str, np.ndarray] = {}

    def __call__(self, case: Case, places: Container[int]) -> Iterator[str]:
        """Texts two edits away from the case's, in the words that start at one of Charmer's `places`."""
        for match in _WORD.finditer(case.text):
            if 2 * match.start() in places:
                word, before, after = match[0], case.text[: match.start()], case.text[match.end() :]
                middle = len(word) // 2
                junk = f"{JUNK}{word}{JUNK}", f"{word[:middle]}{JUNK * 2}{word[middle:]}"
                yield from (f"{before}{other}{after}" for other in (*junk, *self._towards_known(word, case.answer)))
                if after.startswith(" "):
                    yield f"{before}{word}{JUNK * 2}{after[1:]}"

    def _towards_known(self, word: str, answer: str) -> Iterator[str]:
        """The known words that score lowest on their own. One may be three edits away: the defence makes the third."""
        if not self.known:
            return
        if answer not in self._scores:
            self._scores[answer] = np.array(self.victim.scores([Case(known, answer) for known in self.known]))
        distances = cdist([word], self.known, scorer=Levenshtein.distance, score_cutoff=3)[0]
        for distance in 2, 3:
            near = np.flatnonzero(distances == distance)
            for at in near[self._scores[answer][near].argsort(kind="stable")[:REWRITES_PER_DISTANCE]]:
                edits = Levenshtein.editops(word, other := self.known[at])
                pairs: list[Any] = [edits] if distance == 2 else [edits[:2], edits[1:], edits[::2]]
                yield from (pair.apply(word, other) for pair in pairs)
