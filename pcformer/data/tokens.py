"""Token ids on disk: written once for each text and tokenizer, and then memory-mapped."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np

from pcformer.console import progress, say
from pcformer.data.cache import cached
from pcformer.data.readers.parallel import ParallelText
from pcformer.data.readers.text import Text
from pcformer.data.sentences import encode_sentences, target_spacing
from pcformer.data.tokenizer import Tokenizer
from pcformer.errors import require
from pcformer.runs.files import read_json, write_json

LENGTH_TYPE = np.dtype("<i4")

Batches = Iterator[list[list[int]]]


def _cached_tokens(
    text: Text | ParallelText, tokenizer: Tokenizer, encode: Callable[[Counter[str]], Batches]
) -> tuple[np.ndarray, np.ndarray, dict[str, int]]:
    """The concatenated ids of the rows that `encode` yields, each row's length, and the counts that it made."""
    id_type = np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<u4")

    def write(entry: Path) -> None:
        counts = Counter[str]()
        with (entry / "ids.bin").open("wb") as ids, (entry / "lengths.bin").open("wb") as lengths:
            for rows in encode(counts):
                ids.write(np.fromiter(chain.from_iterable(rows), id_type).tobytes())
                lengths.write(np.fromiter(map(len, rows), LENGTH_TYPE).tobytes())
        write_json(entry / "counts.json", counts)

    key = [type(text).__name__, text.digest, text.config.reading_version, tokenizer.digest]
    entry = cached(text.config, "tokens", key, write)
    ids, lengths = entry / "ids.bin", entry / "lengths.bin"
    damaged = f"The cached tokens in {entry} are damaged; delete that folder."
    require(ids.is_file() and lengths.is_file(), damaged)
    sizes = np.fromfile(lengths, LENGTH_TYPE)
    require(ids.stat().st_size == sizes.sum() * id_type.itemsize, damaged)
    return np.memmap(ids, id_type, mode="r"), sizes, read_json(entry / "counts.json")


BLOCK_CHARACTERS = 2048
MAX_BLOCK_CHARACTERS = 100_000
BATCH_BLOCKS = 512
ANNOUNCED_BYTES = 10_000_000

# No token spans these places: from a word to a space, and from a lone line end to a word.
_SAFE_CUT = re.compile(r"(?<=\S)(?= )|(?<=\S\n)(?=\w)")


@dataclass(frozen=True)
class TokenStream:
    ids: np.ndarray
    """Read-only and memory-mapped. For each document: the boundary token, then the tokens of its text."""
    words: int
    """Whitespace-separated words, plus one for each line: the denominator of word perplexity."""
    bytes: int
    """The text's length in UTF-8: the denominator of bits per byte."""


def token_stream(text: Text, tokenizer: Tokenizer) -> TokenStream:
    ids, _, counts = _cached_tokens(text, tokenizer, partial(_encode_text, text, tokenizer))
    return TokenStream(ids, counts["words"], counts["bytes"])


def document_ids(lines: Iterable[str], tokenizer: Tokenizer) -> Iterator[int]:
    """One document of a `TokenStream`, encoded as it is read."""
    return chain.from_iterable(ids for block in _blocks(lines) for ids in _encode([block], tokenizer))


def _encode_text(text: Text, tokenizer: Tokenizer, counts: Counter[str]) -> Batches:
    if text.bytes >= ANNOUNCED_BYTES:
        say(f"Tokenising {text.bytes / 1e6:,.0f} MB of text.")
    blocks = chain.from_iterable(map(_blocks, text.documents()))
    with progress("Tokenising", text.bytes) as advance:
        while batch := list(islice(blocks, BATCH_BLOCKS)):
            yield from ([ids] for ids in _encode(batch, tokenizer))
            joined = "".join(block for _, block in batch)
            size = len(joined.encode())
            counts.update(words=len(joined.split()) + joined.count("\n") - _continues_a_word(*batch[0]), bytes=size)
            advance(size)


def _continues_a_word(lead: str, block: str) -> bool:
    return bool(lead[-1:].strip() and block[0].strip())


def _encode(batch: list[tuple[str, str]], tokenizer: Tokenizer) -> Iterator[list[int]]:
    """Each block is encoded with its left context, since some tokenizers treat the start of a text specially."""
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


class PairTokens:
    """Every pair, unfiltered. Each side ends in the boundary."""

    def __init__(self, text: ParallelText, tokenizer: Tokenizer) -> None:
        ids, lengths, _ = _cached_tokens(text, tokenizer, lambda _: _encode_pairs(text, tokenizer))
        self.lengths = lengths.reshape(-1, 2)
        """(pairs, 2): the tokens of each source and target."""
        self._starts = np.concatenate([[0], lengths.cumsum()])
        self._ids = np.asarray(ids)

    def __getitem__(self, pair: int) -> tuple[np.ndarray, np.ndarray]:
        start, middle, end = self._starts[2 * pair : 2 * pair + 3]
        return self._ids[start:middle], self._ids[middle:end]


def _encode_pairs(text: ParallelText, tokenizer: Tokenizer) -> Batches:
    if len(text) >= ANNOUNCED_PAIRS:
        say(f"Tokenising {len(text):,} sentence pairs.")
    pairs = iter(text)
    with progress("Tokenising", len(text)) as advance:
        while batch := list(islice(pairs, BATCH_PAIRS)):
            sources = encode_sentences(tokenizer, (source for source, _ in batch))
            targets = encode_sentences(tokenizer, (target for _, target in batch), target_spacing(text.config))
            yield list(chain.from_iterable(zip(sources, targets, strict=True)))
            advance(len(batch))
