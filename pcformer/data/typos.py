"""Typos: the one generator that training and attacks share, and a spelling corrector."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise
from random import Random
from typing import NamedTuple, Self

import regex

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Tibetan}\p{Line_Break=Complex_Context}\u30fc]"
UNSPACED = regex.compile(_UNSPACED)
"""A character of a script that puts no space between words, such as Chinese, Japanese or Thai."""
WORD = regex.compile(rf"(?:(?={_UNSPACED})\X){{1,2}}|(?:(?!{_UNSPACED})\S)+")
"""A run of characters between spaces. In a script without spaces, two characters count as a word."""

_ROWS = "qwertyuiop", "asdfghjkl", "zxcvbnm"
_KEY_POSITIONS = {key: (row, column + row / 3) for row, keys in enumerate(_ROWS) for column, key in enumerate(keys)}
NEIGHBOURS = {
    key: "".join(
        other for other, (y, x) in _KEY_POSITIONS.items() if other != key and max(abs(y - row), abs(x - at)) < 1.1
    )
    for key, (row, at) in _KEY_POSITIONS.items()
}


def is_unspaced(word: str) -> bool:
    """Whether it starts with a character of a script that puts no spaces between words."""
    return not word.isascii() and bool(UNSPACED.match(word))


def _swap(word: str, at: int) -> str:
    return word[:at] + word[at + 1] + word[at] + word[at + 2 :]


def _insert(word: str, at: int, letter: str) -> str:
    return word[:at] + letter + word[at:]


def _substitute(word: str, at: int, letter: str) -> str:
    return word[:at] + letter + word[at + 1 :]


class WordVariants(NamedTuple):
    """The words that are one edit away from a word, by kind of edit, each from left to right."""

    swaps: list[str]
    substitutions: list[str]
    deletions: list[str]
    insertions: list[str]


def one_edit_away(word: str, letters: Sequence[str]) -> WordVariants:
    """`letters` are those that may be substituted or inserted."""
    return WordVariants(
        [_swap(word, at) for at in range(len(word) - 1)],
        [_substitute(word, at, letter) for at in range(len(word)) for letter in letters],
        [_substitute(word, at, "") for at in range(len(word))],
        [_insert(word, at, letter) for at in range(len(word) + 1) for letter in letters],
    )


def character_typos(character: str) -> list[str]:
    """For a script without spaces: dropped, doubled, or its neighbour in Unicode, which mostly shares its radical."""
    neighbours = (chr(ord(character[0]) + step) + character[1:] for step in (-1, 1))
    return ["", character * 2, *(other for other in neighbours if other[0].isalpha() and is_unspaced(other))]


def typo(word: str, rng: Random) -> str:
    """The word with one random keyboard typo. A single character, or a word without letters, stays as it is."""
    positions = [at for at, character in enumerate(word) if character.isalpha()]
    mistyped = word
    while mistyped == word and positions and len(word) > 1:
        kind, at = rng.choice(("swap", "delete", "insert", "substitute")), rng.choice(positions)
        if kind == "swap":
            mistyped = _swap(word, min(at, len(word) - 2))
        elif kind == "insert":
            at += rng.randrange(2)
            mistyped = _insert(word, at, _nearby_key(word[min(at, len(word) - 1)], rng))
        else:
            mistyped = _substitute(word, at, "" if kind == "delete" else _nearby_key(word[at], rng))
    return mistyped


def _nearby_key(character: str, rng: Random) -> str:
    """A neighbour on a QWERTY keyboard, or the character itself if it has no key there."""
    key = rng.choice(NEIGHBOURS.get(character.lower(), character))
    return key.upper() if character.isupper() else key


def with_typos(text: str, share: float, rng: Random) -> str:
    """Each word gets a typo with probability `share`."""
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
        """The word itself if it is known; else the commonest known word one edit away, if there is one."""
        if word in self.ranks or not 1 < len(word) <= LONGEST_WORD or not any(map(str.isalpha, word)):
            return word
        if UNSPACED.search(word):  # It may be a sentence, which one character turns into its opposite.
            return word
        known = self.ranks.keys() & chain(*one_edit_away(word, self.letters))
        return min(known, key=self.ranks.__getitem__, default=word)

    def correct(self, words: Sequence[str]) -> list[str]:
        """The words of a text, as the model reads them."""
        return list(map(self, words))
