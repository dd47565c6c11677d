"""The independent units of a data set: examples, sentence pairs, documents, lines or blocks. Never tokens."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from pcformer.config import Config, DataConfig
from pcformer.data.classification import find_classes, read_examples, with_classes
from pcformer.data.corpus import TextCorpus
from pcformer.data.readers.parallel import read_pairs, split_parts
from pcformer.data.readers.sources import Split, own_path, reading_config, split_files
from pcformer.data.readers.tables import is_table, read_table, text_column
from pcformer.data.readers.text import file_lines
from pcformer.errors import require

FEWEST_DOCUMENTS = 16

_REST_OF_WORD = re.compile(r"\S{0,40}")


class Unit(NamedTuple):
    text: str
    answer: str = ""
    """The label or the translation."""


def require_text_task(config: Config) -> None:
    require(config.task != "frames", "Bounds need a loss from 0 to 1: use a classifier, language model or translator.")


def unit_kind(config: Config, split: Split, wanted: str | None) -> str:
    """What one unit of this split is called."""
    if config.task != "language":
        require(wanted is None, f"--unit applies to language models, not to {config.task}.")
        return "example" if config.task == "classification" else "sentence pair"
    if wanted:
        return wanted
    files, data = TextCorpus(config.data).files(split), reading_config(config.data, split)
    documents = chain.from_iterable(_documents(path, data) if is_table(path) else [""] for path in files)
    return "document" if len(list(islice(documents, FEWEST_DOCUMENTS))) == FEWEST_DOCUMENTS else "block"


def read_units(
    config: Config, split: Split, kind: str, block_size: int, classes: Sequence[str] | None = None
) -> list[Unit]:
    """Every unit in the split's own files. How they are cut does not depend on a tokenizer."""
    data = reading_config(config.data, split)
    if config.task == "language":
        files = TextCorpus(config.data).files(split)
        units = [Unit(text) for path in files for text in _cut(path, data, kind, block_size) if text.strip()]
    elif config.task == "translation":
        units = [unit for unit in stream_units(config, split) if unit.text.strip() and unit.answer.strip()]
    elif examples := read_examples(split_files(config.data, split), data, data.encoding):
        where = own_path(data, split) or f"The {split} split"
        units = [Unit(*example) for example in with_classes(examples, classes or find_classes(examples, data), where)]
    else:
        units = []
    cure = "lower --block_size" if kind == "block" else "add some"
    require(
        units or own_path(data, split),
        f"There is no {split} split; set {'--data' if split == 'test' else 'data.train'}.",
    )
    require(units, f"{own_path(data, split)} holds no {kind}; {cure}.")
    return units


def stream_units(config: Config, split: Split) -> Iterator[Unit]:
    """The split's lines, examples or sentence pairs, blank ones too. Nothing if it has no files of its own."""
    data = reading_config(config.data, split)
    if config.task == "language":
        yield from (Unit(line) for path in TextCorpus(config.data).files(split) for line in file_lines(path, data))
    elif config.task == "translation":
        yield from (Unit(*pair) for part in split_parts(config.data, split) for pair in read_pairs(part, data))
    else:
        yield from map(Unit._make, read_examples(split_files(config.data, split), data, data.encoding))


def _cut(path: Path, data: DataConfig, kind: str, block_size: int) -> Iterator[str]:
    if kind == "line":
        return (f"{line}\n" for line in file_lines(path, data))
    if kind == "document":
        return _documents(path, data)
    return _blocks(_whole_text(path, data), block_size)


def _blocks(text: str, size: int) -> Iterator[str]:
    """A block runs on to the end of its last word. What is left at the end of the text is no block."""
    start = 0
    while rest_of_word := start + size <= len(text) and _REST_OF_WORD.match(text, start + size):
        yield text[start : rest_of_word.end()]
        start = rest_of_word.end()


def _documents(path: Path, data: DataConfig) -> Iterator[str]:
    if not is_table(path):
        return iter([_whole_text(path, data)])
    rows = (row.cells[0] for row in read_table(path, [text_column(data)], data.encoding))
    return (text.replace("\r\n", "\n").removesuffix("\n") + "\n" for text in rows if text.strip())


def _whole_text(path: Path, data: DataConfig) -> str:
    return "".join(f"{line}\n" for line in file_lines(path, data))
