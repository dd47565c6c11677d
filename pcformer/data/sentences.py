"""Sentences in any script: their spacing, where they end, and their tokens."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

import sentencex

from pcformer.config.data import DataConfig
from pcformer.data.literals import Literals
from pcformer.data.tokenizer import Tokenizer

UNKNOWN = "\u2047"
"""What a translation shows for the unknown token, as sentencepiece does."""

_FULL_WIDTH_END = re.compile("[\\u3000-\\u9fff\\uff00-\\uff9f][\\u2019\\u201d]?$")
_ORDINARY_SPACE = re.compile(r"[^\S\u00a0\u2007\u2009\u202f\u3000]+")
# An ordinal, as in "am 3. Mai"; an ellipsis; a mark with no space after it, as in "System.Console";
# a Japanese quotation, after which the sentence goes on.
_DOUBTFUL_END = re.compile(r"(\b\d\d?\.\s*|\.\.\.\s*|[.!?\u300d\u300f])$")
_LITERALS = Literals()
_SPACE_BEFORE_STOP = re.compile(r"\s(?=\s*\.)")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f])")


def spaced(sentence: str) -> str:
    """One space before each word, so that the first is spelt in the same tokens as any other."""
    return " ".join(["", *sentence.split()])


def typeset(sentence: str) -> str:
    """As `spaced`, but a no-break, thin or ideographic space stays: it is part of how a language is written."""
    return " ".join(["", *filter(None, _ORDINARY_SPACE.split(sentence.strip()))])


def target_spacing(config: DataConfig) -> Callable[[str], str]:
    """A translator reads all spaces alike, and writes each as its training data does."""
    return spaced if config.reading_version == 1 else typeset


def encode_sentences(
    tokenizer: Tokenizer, sentences: Iterable[str], spacing: Callable[[str], str] = spaced
) -> list[list[int]]:
    """Each sentence's tokens, and then the boundary."""
    return [[*ids, tokenizer.boundary_id] for ids in tokenizer.encode_batch(list(map(spacing, sentences)))]


def decode_sentence(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """Always one line, whatever the tokens."""
    if tokenizer.unknown_id in ids:
        parts = (UNKNOWN.encode() if id_ == tokenizer.unknown_id else tokenizer.token_bytes(id_) for id_ in ids)
        return typeset(b"".join(parts).decode(errors="ignore"))[1:]
    return typeset(tokenizer.whole_characters(ids))[1:]


def split_sentences(line: str, language: str) -> list[str]:
    """By the language's abbreviations, and never within markup or in doubt. Together they are the line."""
    sentences: list[str] = []
    inside, place = {at for start, end in _LITERALS.spans(line) for at in range(start + 1, end)}, 0
    # sentencex panics at a no-break or ideographic space between an initial and its full stop.
    characters = iter(line)
    for found in sentencex.segment(language, _SPACE_BEFORE_STOP.sub(" ", line)):
        part = "".join(islice(characters, len(found)))
        continues = sentences and (place in inside or _DOUBTFUL_END.search(sentences[-1]))
        sentences.append(sentences.pop() + part if continues else part)
        place += len(part)
    return sentences


def join_sentences(sentences: Iterable[str]) -> str:
    """With a space between them, but for Chinese and Japanese."""
    return "".join(one if _FULL_WIDTH_END.search(one) else f"{one} " for one in sentences if one).rstrip(" ")


def fitting_parts(tokenizer: Tokenizer, lines: Sequence[str], limit: int) -> list[list[list[int]]]:
    """Each line as parts of at most `limit` tokens: none if it is blank, and one unless it is too long."""

    def parts(line: str, ids: list[int]) -> list[list[int]]:
        if len(ids) <= limit or len(line) == 1:
            return [ids[-limit:]] if len(ids) > 1 else []
        return [part for piece in fitting_parts(tokenizer, _pieces(line), limit) for part in piece]

    return [parts(line.strip(), ids) for line, ids in zip(lines, encode_sentences(tokenizer, lines), strict=True)]


def _pieces(text: str) -> list[str]:
    """Its sentences; failing that, two halves of its words; failing that, of its characters."""
    if len(sentences := list(filter(None, _SENTENCE_END.split(text)))) > 1:
        return sentences
    if len(words := text.split()) > 1:
        return [" ".join(words[: len(words) // 2]), " ".join(words[len(words) // 2 :])]
    # A vowel sign or an accent stays with its letter.
    letters = [place for place in range(1, len(text)) if not unicodedata.category(text[place]).startswith("M")]
    middle = letters[len(letters) // 2] if letters else len(text) // 2
    return [text[:middle], text[middle:]]
