"""Typing mistakes: making them, for training and for attacks, and reading through them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from random import Random
from typing import Self

import regex

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Tibetan}\p{Line_Break=Complex_Context}\u30fc]"
UNSPACED = regex.compile(_UNSPACED)
"""A character of a script that puts no space between words, such as Chinese, Japanese or Thai."""
WORD = regex.compile(rf"(?:(?={_UNSPACED})\X){{1,2}}|(?:(?!{_UNSPACED})\S)+")
"""What stands between spaces. Where words are not marked, two characters stand for one."""

_ROWS = "qwertyuiop", "asdfghjkl", "zxcvbnm"
_PLACES = {key: (row, column + row / 3) for row, keys in enumerate(_ROWS) for column, key in enumerate(keys)}
NEIGHBOURS = {
    key: "".join(other for other, (y, x) in _PLACES.items() if other != key and max(abs(y - row), abs(x - at)) < 1.1)
    for key, (row, at) in _PLACES.items()
}


def typo(word: str, rng: Random) -> str:
    """The word with one slip. A single character, or a word without letters, stays as it is."""
    places = [place for place, character in enumerate(word) if character.isalpha()]
    if len(word) < 2 or not places:
        return word
    while (mistyped := rng.choice(_SLIPS)(word, rng.choice(places), rng)) == word:
        pass
    return mistyped


def with_typos(text: str, share: float, rng: Random) -> str:
    """Each word gets a slip with probability `share`."""
    return WORD.sub(lambda word: typo(word[0], rng) if rng.random() < share else word[0], text)


def with_deletions(text: str, share: float, rng: Random) -> str:
    """Each word is dropped with probability `share`, unless that leaves none."""
    kept = WORD.sub(lambda word: "" if rng.random() < share else word[0], text)
    return kept if kept.strip() else text


def cut_words(text: str, share: float, rng: Random) -> list[str]:
    """The text in parts. Each word of several characters is cut somewhere with probability `share`."""
    words = (word for word in WORD.finditer(text) if len(word[0]) > 1)
    cuts = [rng.randrange(word.start() + 1, word.end()) for word in words if rng.random() < share]
    return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]


def _swap(word: str, at: int, _: Random) -> str:
    at = min(at, len(word) - 2)
    return word[:at] + word[at + 1] + word[at] + word[at + 2 :]


def _delete(word: str, at: int, _: Random) -> str:
    return word[:at] + word[at + 1 :]


def _insert(word: str, at: int, rng: Random) -> str:
    at += rng.randrange(2)
    return word[:at] + _near(word[min(at, len(word) - 1)], rng) + word[at:]


def _mistype(word: str, at: int, rng: Random) -> str:
    return word[:at] + _near(word[at], rng) + word[at + 1 :]


def _near(character: str, rng: Random) -> str:
    """A neighbour on a QWERTY keyboard, or the character itself if that has no such key."""
    key = rng.choice(NEIGHBOURS.get(character.lower(), character))
    return key.upper() if character.isupper() else key


_SLIPS: tuple[Callable[[str, int, Random], str], ...] = _swap, _delete, _insert, _mistype


MAX_WORDS = 200_000
MAX_LETTERS = 64
LONGEST_WORD = 40


class Speller:
    def __init__(self, words: Sequence[str]) -> None:
        """`words` are the known ones, the commonest first."""
        self.ranks = {word: rank for rank, word in enumerate(words)}
        letters = Counter(filter(str.isalpha, "".join(words)))
        self.letters = [letter for letter, _ in letters.most_common(MAX_LETTERS)]

    @classmethod
    def of(cls, texts: Iterable[str]) -> Self:
        counts = Counter(word for text in texts for word in text.split())
        return cls([word for word, _ in counts.most_common(MAX_WORDS)])

    def __call__(self, word: str) -> str:
        """The word itself if it is known; else the commonest known word one slip away, if there is one."""
        if word in self.ranks or not 1 < len(word) <= LONGEST_WORD or not any(map(str.isalpha, word)):
            return word
        if UNSPACED.search(word):  # It may be a sentence, which one character turns into its opposite.
            return word
        return min(self.ranks.keys() & self._one_slip_from(word), key=self.ranks.__getitem__, default=word)

    def _one_slip_from(self, word: str) -> Iterator[str]:
        for at in range(len(word) + 1):
            before, after = word[:at], word[at:]
            yield before + after[1:]
            yield before + after[1:2] + after[:1] + after[2:]
            for letter in self.letters:
                yield before + letter + after
                yield before + letter + after[1:]
