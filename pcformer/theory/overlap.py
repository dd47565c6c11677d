"""Finds the units of a bound set that also occur in a model's training data."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import islice

from pcformer.theory.units import Unit

PASSAGE_WORDS = 16
SEEN_SHARE = 0.25
SEEN_SHARE_OF_LINES = 0.5  # Higher, since short lines recur by chance.
LINES_PER_CHUNK = 1000

# In scripts without spaces, and in runs of over 40 letters, each letter counts as a word: a block may end at any.
_LETTER = r"[^\W\u2e80-\ud7ff]"
_WORD = re.compile(rf"(?<!{_LETTER}){_LETTER}{{1,40}}+(?!{_LETTER})|\S")
_STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")

Passage = tuple[str, ...]


def seen_whole(units: Sequence[Unit], known: Iterable[Unit]) -> list[bool]:
    """Whether each unit's text is that of a known unit."""
    texts = [_words(unit.text) for unit in units]
    found = set(texts).intersection(_words(unit.text) for unit in known)
    return [text in found for text in texts]


def seen_in_running_text(units: Sequence[Unit], known: Iterable[Unit]) -> list[bool]:
    """Whether much of each unit occurs anywhere in the text that the known units make up.

    Passages that span line ends detect a copy with other line breaks. Passages within lines detect shuffled lines.
    """
    across = [_passages(unit.text) for unit in units]
    within = [[passage for line in unit.text.split("\n") for passage in _passages(line)] for unit in units]
    found = _occurring({passage for own in across + within for passage in own}, known)

    def share(passages: list[Passage]) -> float:
        return sum(len(passage) for passage in passages if passage in found) / sum(map(len, passages))

    return [share(a) >= SEEN_SHARE or share(w) >= SEEN_SHARE_OF_LINES for a, w in zip(across, within, strict=True)]


def _words(text: str) -> Passage:
    return tuple(_WORD.findall(unicodedata.normalize("NFC", text).casefold().translate(_STRAIGHT_QUOTES)))


def _passages(text: str) -> list[Passage]:
    """Runs of 16 words that do not overlap. A shorter text is one passage."""
    words = _words(text)
    return list(zip(*[iter(words)] * min(len(words), PASSAGE_WORDS), strict=False))


def _occurring(wanted: set[Passage], known: Iterable[Unit]) -> set[Passage]:
    lengths, texts, found = set(map(len, wanted)), (unit.text for unit in known), set[Passage]()
    words: Passage = ()
    while lines := list(islice(texts, LINES_PER_CHUNK)):
        words = words[1 - PASSAGE_WORDS :] + _words("\n".join(lines))
        shifted = [words[start:] for start in range(PASSAGE_WORDS)]
        for length in lengths:
            found |= wanted.intersection(zip(*shifted[:length], strict=False))
    return found
