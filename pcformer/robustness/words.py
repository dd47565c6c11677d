"""Texts as words that can be edited in place. In a script without spaces, each character counts as a word."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher
from itertools import accumulate, pairwise
from random import Random
from typing import NamedTuple

import regex

from pcformer.data.typos import UNSPACED, typo

WORD = regex.compile(rf"(?={UNSPACED.pattern})\X|(?:(?!{UNSPACED.pattern})\S)+")

# English closed-class words, which the recipes leave alone: to change one is to change the grammar or the logic.
FUNCTION_WORDS = frozenset(
    """
    a an the this that these those some any each every all both either neither few more most other such own same
    i me my mine myself we us our ours ourselves you your yours yourself yourselves he him his himself she her hers
    herself it its itself they them their theirs themselves who whom whose which what
    am is are was were be been being have has had having do does did doing
    can ca could will wo would shall should may might must s t d m re ve ll n't
    about above after against among at before below between by down during for from in into of off on onto out over
    through to under until up upon with within without
    and but or nor so yet if because as while although though than when where why how whether
    no not never only just very too also again once then there here now
    """.split()  # noqa: SIM905
)


class Edit(NamedTuple):
    place: int
    word: str
    """Empty to drop the word."""


class Words:
    def __init__(self, text: str, sides: str = "both") -> None:
        """`sides` says which texts of a pair may be changed."""
        spans = [word.span() for word in WORD.finditer(text)]
        self.text, self.words = text, [text[start:end] for start, end in spans]
        self.gaps = [text[end:start] for (_, end), (start, _) in pairwise([(0, 0), *spans, (len(text), 0)])]
        middle = len(WORD.findall(text.partition("\t")[0]))
        self.open = range(middle if sides == "second" else 0, middle if sides == "first" else len(spans))
        """The places that may be edited."""

    def __len__(self) -> int:
        return len(self.words)

    @property
    def count(self) -> int:
        """The number of words as papers count them: without punctuation."""
        return sum(any(map(str.isalnum, word)) for word in self.words)

    def allowance(self, share: float, round_up: bool = False) -> int:
        """How many words a budget lets an attack change."""
        return math.ceil(share * self.count - 1e-9) if round_up else math.floor(share * len(self) + 1e-9)

    def edited(self, edits: Iterable[Edit]) -> str:
        """The text with these edits, and its whitespace as it was. A dropped word takes one gap along, but no tab."""
        words, gaps = self.words.copy(), self.gaps.copy()
        for place, word in edits:
            words[place] = word
        for place, word in enumerate(words):
            if not word:
                before, after = gaps[place : place + 2]
                at_start = not any(words[:place])
                keeps_before = "\t" in before or (
                    "\t" not in after and (at_start or not after) and place + 1 < len(words)
                )
                gaps[place : place + 2] = "", before if keeps_before else after
        return "".join(gap + word for gap, word in zip(gaps, [*words, ""], strict=True))

    def rng(self, *keys: object) -> Random:
        """Random numbers that depend on this text and the keys alone, so that every model meets the same."""
        return Random(repr((self.text, *keys)))


def is_unspaced(word: str) -> bool:
    """Whether it is a character of a script that puts no spaces between words."""
    return not word.isascii() and bool(UNSPACED.match(word))


def character_slips(character: str) -> list[str]:
    """For such a character: dropped, doubled, or its neighbour in Unicode, which mostly shares its radical."""
    neighbours = (chr(ord(character[0]) + step) + character[1:] for step in (-1, 1))
    return ["", character * 2, *(other for other in neighbours if other[0].isalpha() and is_unspaced(other))]


def slip(word: str, rng: Random) -> str:
    """The word with one typing mistake, in any script."""
    return rng.choice(character_slips(word)) if is_unspaced(word) else typo(word, rng)


def bare(word: str) -> str:
    """The word without the punctuation around it."""
    if word.isalnum() or is_unspaced(word):
        return word
    kept = [place for place, character in enumerate(word) if character.isalnum()]
    return word[kept[0] : kept[-1] + 1] if kept else word


def is_content(word: str) -> bool:
    return any(map(str.isalnum, word)) and bare(word).lower() not in FUNCTION_WORDS


def in_place_of(word: str, other: str) -> str:
    """`other`, with the capitals and the surrounding punctuation of `word`."""
    core = bare(word)
    other = other.upper() if core.isupper() and len(core) > 1 else other.capitalize() if core[0].isupper() else other
    return word.replace(core, other, 1)


class Location(NamedTuple):
    """Where a token's characters lie: in which word, and where in it."""

    place: int
    start: int
    end: int


def locate(pieces: Sequence[str], text: str, from_end: bool = False) -> list[Location | None]:
    """Where each token starts in the text, or None for whitespace. The tokens may cover only its start, or its end."""
    starts, count = [word.start() for word in WORD.finditer("".join(pieces))], len(Words(text))
    skipped = count - len(starts) if from_end else 0

    def location(piece: str, end: int) -> Location | None:
        start = end - len(piece.lstrip())
        index = bisect_right(starts, start) - 1
        if len(piece.split()) != 1 or not 0 <= index + skipped < count:
            return None
        return Location(index + skipped, start - starts[index], start - starts[index] + len(piece.strip()))

    return list(map(location, pieces, accumulate(map(len, pieces))))


def differences(original: str, changed: str) -> list[tuple[str, range, range]]:
    """difflib's opcodes over words: a tag, and the places in each text."""
    opcodes = SequenceMatcher(None, WORD.findall(original), WORD.findall(changed), autojunk=False).get_opcodes()
    return [(tag, range(a, b), range(c, d)) for tag, a, b, c, d in opcodes]


def share_changed(original: str, changed: str) -> float:
    """Of the original's words. An insertion counts as one."""
    edits = sum(max(1, len(old)) for tag, old, _ in differences(original, changed) if tag != "equal")
    return edits / max(1, Words(original).count)
