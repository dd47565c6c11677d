"""The running text of a set of files: its documents, its content hash, and the part that is held out."""

import hashlib
import os
import random
import re
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, groupby, islice, pairwise
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple, Self

from pcformer.config.data import DataConfig
from pcformer.console import mention, progress
from pcformer.data.cache import cached
from pcformer.data.holdout import held_out_blocks
from pcformer.data.readers.columns import Column
from pcformer.data.readers.files import format_of, mention_left_out_rows, name_of, open_file
from pcformer.data.readers.lines import decode_lines, read_lines
from pcformer.data.readers.tables import holds_table, is_table, mention_unused, open_table, table_rows, text_column
from pcformer.errors import UserError, require
from pcformer.fingerprint import digest_of, digest_of_files
from pcformer.runs.files import read_json, write_json

HELD_OUT_BYTES = 1_000_000
HELD_OUT_SHARE = 0.05
NOT_THE_LIBRARY = {"site-packages", "dist-packages", "__pycache__"}


@cache
def stdlib_files(seed: int) -> dict[str, list[Path]]:
    """The files of each split. No file is in two splits, and no one file makes up much of a held-out split."""
    root = Path(sysconfig.get_path("stdlib"))
    sizes = {path: path.stat().st_size for path in sorted(_sources(root)) if _is_utf8_text(path)}
    room = min(HELD_OUT_BYTES, HELD_OUT_SHARE * sum(sizes.values()))
    left = {"valid": room, "test": room}
    splits: dict[str, list[Path]] = {"train": [], "valid": [], "test": []}
    for path in random.Random(seed).sample(list(sizes), len(sizes)):
        split = max(left, key=left.__getitem__)
        if sizes[path] <= min(left[split], room / 10):
            left[split] -= sizes[path]
        else:
            split = "train"
        splits[split].append(path)
    require(all(splits.values()), f"This Python has too little source code in {root} to train on; set data.train.")
    return splits


def _sources(root: Path) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = set(subfolders) - NOT_THE_LIBRARY
        yield from (Path(folder, name) for name in names if name.endswith(".py"))


def _is_utf8_text(path: Path) -> bool:
    try:
        return any(map(str.strip, list(read_lines(path))))
    except UserError:
        return False


class Document(NamedTuple):
    """What a model reads from one boundary token to the next: a file, or a row of a table."""

    lines: Iterable[str]
    is_row: bool = False


@dataclass(frozen=True)
class Text:
    """Text files that have been validated and hashed, or some blocks of them."""

    config: DataConfig
    files: list[Path]
    files_digest: str
    """A hash of the bytes on disk."""
    digest: str
    """A hash of the text, the same however and wherever it was saved."""
    bytes: int
    units: int
    """What is held out whole: a row that is a document, or else a filled line with the blank ones after it."""
    blocks: list[range] | None = None
    """The units that belong to this text, if not all do."""

    @classmethod
    def of(cls, files: list[Path], config: DataConfig) -> Self:
        files_digest, tables = digest_of_files(files), [path for path in files if is_text_table(path, config)]
        formats = [format_of(path) for path in files]
        key = [files_digest, formats, config.encoding, config.text_column, config.rows, config.reading_version]
        entry = cached(config, "texts", key, lambda entry: write_json(entry / "text.json", _scan(files, config)))
        scan = read_json(entry / "text.json")
        mention_unused((open_table(path, config.encoding) for path in tables), [_text_column(config)])
        guessed = [path for path in tables if config.rows == "auto" and not _is_hub_wikitext(path, config)]
        if lines := [path for path in guessed if _rows_are_lines(path, config)]:
            mention(
                f"{name_of(lines)}: its rows are read as the lines of one text. If not, set data.rows to documents."
            )
        mention_left_out_rows(name_of(tables or files), scan.pop("empty_rows"), "the text is empty")
        return cls(config, files, files_digest, **scan)

    def documents(self) -> Iterator[Iterable[str]]:
        """The lines of each document, or of each block within one. Read each before asking for the next."""
        documents = (document for path in self.files for document in file_documents(path, self.config))
        if self.blocks is None:
            yield from (document.lines for document in documents)
        else:
            for _, group in groupby(_lines_in_blocks(documents, self.blocks), itemgetter(0)):
                yield map(itemgetter(1), group)
        require(
            digest_of_files(self.files) == self.files_digest,
            f"{name_of(self.files)} changed while it was being read; run the command again.",
        )

    def lines(self) -> Iterator[str]:
        return chain.from_iterable(self.documents())

    def hold_out(self) -> tuple[Self, Self]:
        """The text to train on, and the text to validate on."""
        blocks = held_out_blocks(self.units, self.config, f"{name_of(self.files)} has one line or document")
        return self._part(blocks[::2]), self._part(blocks[1::2])

    def _part(self, blocks: list[range]) -> Self:
        blocks = [block for block in blocks if block]
        units = sum(map(len, blocks))
        digest = digest_of([self.digest, [(block.start, block.stop) for block in blocks]])
        return replace(self, digest=digest, bytes=self.bytes * units // self.units, units=units, blocks=blocks)


def _lines_in_blocks(documents: Iterable[Document], blocks: list[range]) -> Iterator[tuple[tuple[int, int], str]]:
    """Each with the numbers of its document and its block."""
    units = block = 0
    for number, (lines, is_row) in enumerate(documents):
        for place, line in enumerate(lines):
            units += place == 0 if is_row else bool(line.strip())
            index = max(units - 1, 0)
            if index >= blocks[block].stop and (block := block + 1) == len(blocks):
                return
            if index >= blocks[block].start:
                yield (number, block), line


def _scan(files: list[Path], config: DataConfig) -> dict[str, str | int]:
    digests = []
    size = units = empty_rows = 0
    with progress(f"Checking {name_of(files)}", len(files) if len(files) > 1 else None) as advance:
        for path in files:
            digest, size_before = hashlib.sha256(), size
            for lines, is_row in file_documents(path, config):
                empty_rows += is_row and not lines
                for place, line in enumerate(lines):
                    if is_row and place == 0:
                        digest.update(b"\xff")  # UTF-8 has no such byte.
                    digest.update(data := line.encode() + b"\n")
                    size += len(data)
                    units += place == 0 if is_row else bool(line.strip())
            if size > size_before:
                digests.append(digest.hexdigest())
            advance(1)
    require(units, f"{name_of(files)} is empty: it holds no text.")
    return {"digest": digest_of(digests), "bytes": size, "units": units, "empty_rows": empty_rows}


SAMPLED_ROWS = 1000
FEWEST_BLANK_LINES = 10


def file_documents(path: Path, config: DataConfig) -> Iterator[Document]:
    if config.reading_version < 3 and format_of(path) == ".rtf":  # It was read with its markup.
        with open_file(path) as file:
            yield Document(decode_lines(file, str(path), config.encoding))
    elif not is_text_table(path, config):
        yield Document(read_lines(path, config.encoding))
    elif _rows_are_lines(path, config) or len(list(islice(_rows(path, config), 2))) == 1:  # One row is like a file.
        blank = " " if _is_hub_wikitext(path, config) else ""
        yield Document(line for row in _rows(path, config) for line in _row_lines(row or blank))
    else:
        yield from (Document(_row_lines(row) if row.strip() else [], is_row=True) for row in _rows(path, config))


def file_lines(path: Path, config: DataConfig) -> Iterator[str]:
    """The lines of a text file, or of the text column of a table."""
    return chain.from_iterable(document.lines for document in file_documents(path, config))


def read_text(path: Path, config: DataConfig) -> Iterator[str]:
    """As `file_lines`, for a file that is read once. A table's other columns are named."""
    if is_text_table(path, config):
        mention_unused([open_table(path, config.encoding)], [text_column(config)])
    return file_lines(path, config)


def is_text_table(path: Path, config: DataConfig) -> bool:
    return is_table(path) if config.reading_version == 1 else holds_table(path, [text_column(config)], config.encoding)


def _text_column(config: DataConfig) -> Column:
    """Its messages also say how to read a table of questions and answers."""
    setting = "data.text_column, or for conversations data.prompt_column and data.completion_column"
    return text_column(config) if config.text_column else replace(text_column(config), setting=setting)


def _rows(path: Path, config: DataConfig) -> Iterator[str]:
    return (row.cells[0] for row in table_rows(open_table(path, config.encoding), [_text_column(config)]))


def _is_hub_wikitext(path: Path, config: DataConfig) -> bool:
    """Its rows keep each line's " \\n", except for blank lines, which are empty."""
    return next(filter(None, _rows(path, config)), "").endswith(" \n")


def _row_lines(row: str) -> list[str]:
    return row.replace("\r\n", "\n").removesuffix("\n").split("\n")


def _rows_are_lines(path: Path, config: DataConfig) -> bool:
    """Lines hold no line break, and are set in spaces as WikiText's are, or have many blank ones between them."""
    if config.rows != "auto" or config.reading_version == 1:
        return config.rows != "documents"
    rows = list(islice(_rows(path, config), SAMPLED_ROWS))
    filled = [row for row in rows if row.strip()]
    if any(len(_row_lines(row)) > 1 for row in filled):
        return False
    in_spaces = all(row.endswith(" \n") or row[0] == row[-1] == " " for row in filled)
    return in_spaces or len(rows) - len(filled) >= max(FEWEST_BLANK_LINES, len(rows) / 5)


_TITLE = re.compile(r" = [^=].* = ")


def articles(lines: Iterable[str]) -> Iterator[Iterable[str]]:
    """A document's lines, cut before each of WikiText's titles. Read each part before asking for the next."""
    for _, group in groupby(_lines_in_articles(lines), itemgetter(0)):
        yield map(itemgetter(1), group)


def _lines_in_articles(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Each with its article's number; none if all are blank. In a text with blank lines, they surround a title."""
    number, before, has_blank_lines = 0, "", False
    waiting: list[str] = []
    for line, after in pairwise(chain(lines, [None])):
        assert line is not None
        if number and after is not None and _TITLE.fullmatch(line):
            number += not has_blank_lines or not (before.strip() or after.strip())
        before, has_blank_lines = line, has_blank_lines or not line.strip()
        waiting.append(line)
        if number := number or int(bool(line.strip())):
            yield from ((number, one) for one in waiting)
            waiting.clear()
