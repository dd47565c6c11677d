"""A user's list of misspellings or synonyms, and how a listed word takes another's place."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from pcformer.data.readers.lines import read_lines
from pcformer.errors import require


def read_word_list(path: str | Path) -> dict[str, list[str]]:
    """Each line holds a word and then what may replace it, apart by spaces, tabs, commas, semicolons or a colon."""
    listed: dict[str, list[str]] = defaultdict(list)
    for line in read_lines(path):
        if words := line.translate(str.maketrans(',;:"', "    ")).lower().split():
            listed[words[0]] += [word for word in words[1:] if word != words[0]]
    require(any(listed.values()), f"{path} lists nothing; write a word and then its replacements on each line.")
    return {word: list(dict.fromkeys(others)) for word, others in listed.items()}


def replacements(word: str, listed: Mapping[str, Sequence[str]]) -> list[str]:
    return [in_place_of(word, other) for other in listed.get(bare(word).lower(), [])]


def bare(word: str) -> str:
    """The word without the punctuation around it."""
    kept = [place for place, character in enumerate(word) if character.isalnum()]
    return word[kept[0] : kept[-1] + 1] if kept else word


def in_place_of(word: str, other: str) -> str:
    """`other`, with the capitals and the surrounding punctuation of `word`."""
    core = bare(word)
    other = other.upper() if core.isupper() and len(core) > 1 else other.capitalize() if core[0].isupper() else other
    return word.replace(core, other, 1)
