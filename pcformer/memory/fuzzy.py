"""Fuzzy matching, as in a translation memory: the corrected sentences that have most of their words in a new one."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import regex

from pcformer.data.typos import UNSPACED
from pcformer.memory.sentences import Corrected

LEAST_SHARED = 0.5
"""Of the corrected source's words."""
MATCHES = 2
_LATEST_PER_WORD, _CANDIDATES = 2000, 50
_WORD = regex.compile(rf"{UNSPACED.pattern}|(?:(?!{UNSPACED.pattern})\w)+")


class FuzzyIndex:
    """An inverted index over a list of sentences that only grows."""

    def __init__(self, sentences: Sequence[Corrected]) -> None:
        self.sentences, self._indexed = sentences, 0
        self._with_word: defaultdict[str, list[Corrected]] = defaultdict(list)

    def matches(self, source: str, reach: range) -> list[str]:
        """The nearest sources by Dice's coefficient, but for those that differ only in case and punctuation."""
        for sentence in self.sentences[self._indexed :]:
            for word in set(_words(sentence.source)):
                self._with_word[word].append(sentence)
        self._indexed, words = len(self.sentences), _words(source)
        found = (one for word in dict.fromkeys(words) for one in self._with_word.get(word, [])[-_LATEST_PER_WORD:])
        dice = {}
        for other, shared in Counter(one.source for one in found if one.start in reach).most_common(_CANDIDATES):
            if (theirs := _words(other)) != words and shared >= LEAST_SHARED * len({*theirs}):
                dice[other] = 2 * shared / (len({*theirs}) + len({*words}))
        return sorted(dice, key=dice.__getitem__, reverse=True)[:MATCHES]


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())
