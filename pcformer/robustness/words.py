"""Texts as words that can be edited in place. In a script without spaces, each character counts as a word."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher
from itertools import accumulate, chain, pairwise
from random import Random
from typing import NamedTuple

import regex

from pcformer.data.typos import UNSPACED, is_unspaced

WORD = regex.compile(rf"(?={UNSPACED.pattern})\X|(?:(?!{UNSPACED.pattern})\S)+")

# English closed-class words, which the recipes leave alone, since they carry the grammar and the logic.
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
    position: int
    word: str
    """Empty to drop the word."""


class WordSpans:
    def __init__(self, text: str, sides: str = "both") -> None:
        """`sides` says which texts of a pair may be changed."""
        spans = [word.span() for word in WORD.finditer(text)]
        self.text, self.words = text, [text[start:end] for start, end in spans]
        self.gaps = [text[end:start] for (_, end), (start, _) in pairwise([(0, 0), *spans, (len(text), 0)])]
        middle = len(WORD.findall(text.partition("\t")[0]))
        self.editable = range(middle if sides == "second" else 0, middle if sides == "first" else len(spans))
        """The positions that may be edited."""

    def __len__(self) -> int:
        return len(self.words)

    @property
    def count(self) -> int:
        """The number of words as papers count them: without punctuation."""
        return sum(any(map(str.isalnum, word)) for word in self.words)

    def max_edits(self, share: float, round_up: bool = False) -> int:
        """How many words an attack may change under this budget."""
        return math.ceil(share * self.count - 1e-9) if round_up else math.floor(share * len(self) + 1e-9)

    def edited(self, edits: Iterable[Edit]) -> str:
        """The text after these edits, with its whitespace kept. Dropping a word removes one gap, but never a tab."""
        words, gaps = self.words.copy(), self.gaps.copy()
        for position, word in edits:
            words[position] = word
        for position, word in enumerate(words):
            if not word:
                before, after = gaps[position : position + 2]
                at_start, is_last = not any(words[:position]), position + 1 == len(words)
                if "\t" in before or "\t" in after:
                    gap = "".join(side for side in (before, after) if "\t" in side)
                else:
                    gap = before if (at_start or not after) and not is_last else after
                gaps[position : position + 2] = "", gap
        return "".join(gap + word for gap, word in zip(gaps, [*words, ""], strict=True))

    def window(self, position: int, size: int) -> range | None:
        """The positions that span `size` words around this one, not counting punctuation. None in a shorter text."""
        counted = [at for at, word in enumerate(self.words) if any(map(str.isalnum, word))]
        if len(counted) < size:
            return None
        first = min(max(0, bisect_left(counted, position) - size // 2), len(counted) - size)
        return range(counted[first], counted[first + size - 1] + 1)

    def excerpt(self, positions: range, edits: Iterable[Edit]) -> str:
        """The text at these positions, after these edits."""
        changed = dict(edits)
        return "".join(self.gaps[at] + changed.get(at, self.words[at]) for at in positions).strip()

    def rng(self, *keys: object) -> Random:
        """Random numbers that depend on this text and the keys alone, so that every victim gets the same."""
        return Random(repr((self.text, *keys)))


def core_of(word: str) -> str:
    """The word without the punctuation around it."""
    if word.isalnum() or is_unspaced(word):
        return word
    kept = [position for position, character in enumerate(word) if character.isalnum()]
    return word[kept[0] : kept[-1] + 1] if kept else word


def is_content(word: str) -> bool:
    return any(map(str.isalnum, word)) and core_of(word).lower() not in FUNCTION_WORDS


def match_case(word: str, other: str) -> str:
    """`other`, with the capitals and the surrounding punctuation of `word`."""
    core = core_of(word)
    other = other.upper() if core.isupper() and len(core) > 1 else other.capitalize() if core[0].isupper() else other
    return word.replace(core, other, 1)


class Location(NamedTuple):
    """A token's place in a text: the index of its word, and its span within that word."""

    position: int
    start: int
    end: int


def locate(pieces: Sequence[str], text: str, from_end: bool = False, corrected: bool = False) -> list[Location | None]:
    """Where each token starts in the text, or None for whitespace. The tokens may cover only its start, or its end.

    If they spell the text as a speller has `corrected` it, a word that was joined or split has no location either.
    """
    read = "".join(pieces)
    starts, count = [word.start() for word in WORD.finditer(read)], len(WordSpans(text))
    skipped = count - len(starts) if from_end else 0
    positions = {index: index + skipped for index in range(len(starts)) if 0 <= index + skipped < count}
    if corrected:
        spans = (zip(new, old, strict=True) for _, old, new in differences(text, read) if len(old) == len(new))
        positions = dict(chain(*spans))

    def location(piece: str, end: int) -> Location | None:
        start = end - len(piece.lstrip())
        index = bisect_right(starts, start) - 1
        if len(piece.split()) != 1 or index not in positions:
            return None
        return Location(positions[index], start - starts[index], start - starts[index] + len(piece.strip()))

    return list(map(location, pieces, accumulate(map(len, pieces))))


def differences(original: str, changed: str) -> list[tuple[str, range, range]]:
    """difflib's opcodes over words: a tag, and the positions in each text."""
    opcodes = SequenceMatcher(None, WORD.findall(original), WORD.findall(changed), autojunk=False).get_opcodes()
    return [(tag, range(a, b), range(c, d)) for tag, a, b, c, d in opcodes]


def share_changed(original: str, changed: str) -> float:
    """Of the original's words. An insertion counts as one."""
    edits = sum(max(1, len(old)) for tag, old, _ in differences(original, changed) if tag != "equal")
    return edits / max(1, WordSpans(original).count)
