"""The splits of a model that reads tokens: their text, their tokenizer, and their token ids on disk."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from pcformer.config.data import DataConfig
from pcformer.console import progress, say
from pcformer.data.cache import cached
from pcformer.data.readers.parallel import ParallelText, Part, split_parts
from pcformer.data.readers.sources import Split, own_path, reading_config, split_files
from pcformer.data.readers.text import Text, stdlib_files
from pcformer.data.tokenizer import Tokenizer, encode_sentences, given_tokenizer, train_tokenizer
from pcformer.errors import require
from pcformer.runs.files import read_json, write_json

BLOCK_CHARACTERS = 2048
MAX_BLOCK_CHARACTERS = 100_000
BATCH_BLOCKS = 512
ANNOUNCED_BYTES = 10_000_000

# No token spans these places: from a word to a space, and from a lone line end to a word.
_SAFE_CUT = re.compile(r"(?<=\S)(?= )|(?<=\S\n)(?=\w)")


@dataclass(frozen=True)
class TokenStream:
    ids: np.ndarray
    """Read-only and memory-mapped. For each file: the boundary token, then the tokens of its text."""
    words: int
    """Whitespace-separated words, plus one for each line: the denominator of word perplexity."""
    bytes: int
    """The text's length in UTF-8: the denominator of bits per byte."""


def token_stream(text: Text, tokenizer: Tokenizer) -> TokenStream:
    entry = cached(text.config, "tokens", [text.digest, tokenizer.digest], partial(_write_stream, text, tokenizer))
    counts, file, dtype = read_json(entry / "counts.json"), entry / "ids.bin", id_type(tokenizer)
    require(
        file.is_file() and file.stat().st_size == counts["tokens"] * dtype.itemsize,
        f"The cached tokens in {entry} are damaged; delete that folder.",
    )
    return TokenStream(np.memmap(file, dtype, mode="r"), counts["words"], counts["bytes"])


def id_type(tokenizer: Tokenizer) -> np.dtype:
    return np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<u4")


def _write_stream(text: Text, tokenizer: Tokenizer, entry: Path) -> None:
    if text.bytes >= ANNOUNCED_BYTES:
        say(f"Tokenising {text.bytes / 1e6:,.0f} MB of text.")
    counts = {"tokens": 0, "words": 0, "bytes": 0}
    blocks = chain.from_iterable(map(_blocks, text.documents()))
    with (entry / "ids.bin").open("wb") as file, progress("Tokenising", text.bytes) as advance:
        while batch := list(islice(blocks, BATCH_BLOCKS)):
            ids = np.fromiter(chain.from_iterable(_encode(batch, tokenizer)), id_type(tokenizer))
            file.write(ids.tobytes())
            joined = "".join(block for _, block in batch)
            size = len(joined.encode())
            counts["tokens"] += len(ids)
            counts["words"] += len(joined.split()) + joined.count("\n") - _continues_a_word(*batch[0])
            counts["bytes"] += size
            advance(size)
    write_json(entry / "counts.json", counts)


def _continues_a_word(lead: str, block: str) -> bool:
    return bool(lead[-1:].strip() and block[0].strip())


def _encode(batch: list[tuple[str, str]], tokenizer: Tokenizer) -> Iterator[list[int]]:
    """Each block is encoded behind the characters that precede it, as some tokenizers mark the start of a text."""
    leads = tokenizer.encode_batch([lead for lead, _ in batch])
    wholes = tokenizer.encode_batch([lead + block for lead, block in batch])
    for (lead, block), lead_ids, ids in zip(batch, leads, wholes, strict=True):
        if not lead:
            yield [tokenizer.boundary_id, *ids]
        elif ids[: len(lead_ids)] == lead_ids:
            yield ids[len(lead_ids) :]
        else:  # A token spans the cut.
            yield tokenizer.encode(block)


def _blocks(lines: Iterable[str]) -> Iterator[tuple[str, str]]:
    """A document in short blocks, each with the two characters before it: none, for the first."""
    lead = rest = ""
    for chunk in _chunks(lines):
        rest += chunk
        start = 0
        while True:
            limit = start + MAX_BLOCK_CHARACTERS
            cut = _SAFE_CUT.search(rest, start + BLOCK_CHARACTERS, limit)
            end = cut.start() if cut else limit
            if end >= len(rest):
                break
            yield lead, rest[start:end]
            lead, start = rest[end - 2 : end], end
        rest = rest[start:]
    if rest:
        yield lead, rest


def _chunks(lines: Iterable[str]) -> Iterator[str]:
    chunk: list[str] = []
    size = 0
    for line in lines:
        chunk.append(line)
        size += len(line) + 1
        if size >= MAX_BLOCK_CHARACTERS:
            yield "\n".join(chunk) + "\n"
            chunk, size = [], 0
    if chunk:
        yield "\n".join(chunk) + "\n"


BATCH_PAIRS = 4096
ANNOUNCED_PAIRS = 100_000
LENGTH_TYPE = np.dtype("<i4")


class PairTokens:
    """Every pair, unfiltered, from the cache if it is there. Each side ends in the boundary."""

    def __init__(self, text: ParallelText, tokenizer: Tokenizer) -> None:
        entry = cached(text.config, "pairs", [text.digest, tokenizer.digest], partial(_write_pairs, text, tokenizer))
        lengths, file, dtype = np.fromfile(entry / "lengths.bin", LENGTH_TYPE), entry / "ids.bin", id_type(tokenizer)
        require(
            len(lengths) == 2 * len(text) and file.is_file() and file.stat().st_size == lengths.sum() * dtype.itemsize,
            f"The cached tokens in {entry} are damaged; delete that folder.",
        )
        self.lengths = lengths.reshape(-1, 2)
        """(pairs, 2): the tokens of each source and target."""
        self._starts = np.concatenate([[0], lengths.cumsum()])
        self._ids = np.asarray(np.memmap(file, dtype, mode="r"))

    def __getitem__(self, pair: int) -> tuple[np.ndarray, np.ndarray]:
        start, middle, end = self._starts[2 * pair : 2 * pair + 3]
        return self._ids[start:middle], self._ids[middle:end]


def _write_pairs(text: ParallelText, tokenizer: Tokenizer, entry: Path) -> None:
    if len(text) >= ANNOUNCED_PAIRS:
        say(f"Tokenising {len(text):,} sentence pairs.")
    pairs = iter(text)
    with (
        (entry / "ids.bin").open("wb") as ids_file,
        (entry / "lengths.bin").open("wb") as lengths_file,
        progress("Tokenising", len(text)) as advance,
    ):
        while batch := list(islice(pairs, BATCH_PAIRS)):
            sides = encode_sentences(tokenizer, chain.from_iterable(batch))
            ids_file.write(np.fromiter(chain.from_iterable(sides), id_type(tokenizer)).tobytes())
            lengths_file.write(np.fromiter(map(len, sides), LENGTH_TYPE).tobytes())
            advance(len(batch))


TextT = TypeVar("TextT", Text, ParallelText)


class Corpus(ABC, Generic[TextT]):
    """Nothing is read until it is asked for, and each split needs only its own files."""

    text_class: type[TextT]

    def __init__(self, config: DataConfig, tokenizer: Tokenizer | None = None) -> None:
        self.config = config
        self._given_tokenizer = tokenizer
        self._texts: dict[Split, TextT] = {}

    @abstractmethod
    def files(self, split: Split) -> list[Any]:
        """What `text_class` reads. Empty if the split has no files of its own."""

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The one that was passed, else `data.tokenizer`, else one trained on the training split."""
        if self._given_tokenizer:
            return self._given_tokenizer
        if self.config.tokenizer:
            return given_tokenizer(self.config.tokenizer)
        return train_tokenizer(self.config, self.text("train").lines(), self.text("train").digest)

    @property
    def hashes(self) -> dict[str, str]:
        """Content hashes of the training and validation text."""
        return {"train": self.text("train").digest, "valid": self.text("valid").digest}

    def has(self, split: Split) -> bool:
        return split != "test" or bool(self.config.test or self.files(split))

    def text(self, split: Split) -> TextT:
        """Without validation files, part of the training text is held out."""
        if split not in self._texts:
            if split != "test" and not self.files("valid"):
                self._texts["train"], self._texts["valid"] = self._read("train").hold_out()
            else:
                if split == "train":  # A fault in the small split should not wait for the large one to be read.
                    self.text("valid")
                self._texts[split] = self._read(split)
        return self._texts[split]

    def _read(self, split: Split) -> TextT:
        files = self.files(split)
        require(files, f"There is no {split} split; set data.{split}, or data.hub to a set that has one.")
        return self.text_class.of(files, reading_config(self.config, split))


class TextCorpus(Corpus[Text]):
    """Running text."""

    text_class = Text

    def files(self, split: Split) -> list[Path]:
        if self.config.train or self.config.hub or own_path(self.config, split):
            return split_files(self.config, split)
        return stdlib_files(self.config.seed)[split]

    def tokens(self, split: Split) -> TokenStream:
        return token_stream(self.text(split), self.tokenizer)


class ParallelCorpus(Corpus[ParallelText]):
    """Sentence pairs, with one vocabulary for both languages."""

    text_class = ParallelText

    def __init__(self, config: DataConfig, tokenizer: Tokenizer | None = None) -> None:
        super().__init__(config, tokenizer)
        self._tokens: dict[Split, PairTokens] = {}

    def files(self, split: Split) -> list[Part]:
        return split_parts(self.config, split)

    def tokens(self, split: Split) -> PairTokens:
        if split not in self._tokens:
            self._tokens[split] = PairTokens(self.text(split), self.tokenizer)
        return self._tokens[split]
