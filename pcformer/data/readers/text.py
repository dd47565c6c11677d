"""The running text of a set of files: its lines, its content hash, and the part that is held out."""

import hashlib
import os
import random
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path
from typing import Self

from pcformer.config.data import DataConfig
from pcformer.console import progress
from pcformer.data.cache import cached, digest_of, digest_of_files
from pcformer.data.readers.lines import read_lines
from pcformer.data.readers.tables import format_of, is_table, read_table, text_column
from pcformer.errors import UserError, require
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


MAX_HELD_OUT_BLOCKS = 32
MIN_BLOCK_LINES = 100


@dataclass(frozen=True)
class Text:
    """Files that have been read through once and found sound, or some blocks of their lines."""

    config: DataConfig
    files: list[Path]
    files_digest: str
    """A hash of the bytes on disk."""
    digest: str
    """A hash of the text, the same however and wherever it was saved."""
    bytes: int
    filled_lines: int
    blocks: list[range] | None = None
    """The filled lines that belong to this text, if not all do. A blank line goes with the line before it."""

    @classmethod
    def of(cls, files: list[Path], config: DataConfig) -> Self:
        files_digest = digest_of_files(files)
        key = [files_digest, [format_of(path) for path in files], config.encoding, config.text_column]
        entry = cached(config, "texts", key, lambda entry: write_json(entry / "text.json", _survey(files, config)))
        return cls(config, files, files_digest, **read_json(entry / "text.json"))

    def documents(self) -> Iterator[Iterator[str]]:
        """The lines of each file, or of each block within a file. Read each document before asking for the next."""
        if self.blocks is None:
            yield from (file_lines(path, self.config) for path in self.files)
        else:
            for _, group in groupby(self._lines_in_blocks(self.blocks), itemgetter(0)):
                yield map(itemgetter(1), group)
        require(
            digest_of_files(self.files) == self.files_digest,
            f"{_name(self.files)} changed while it was being read; run the command again.",
        )

    def lines(self) -> Iterator[str]:
        return chain.from_iterable(self.documents())

    def hold_out(self) -> tuple[Self, Self]:
        """The text to train on, and `data.holdout` of the lines in contiguous blocks, spread over the whole."""
        total, share = self.filled_lines, self.config.holdout
        require(total > 1, f"{_name(self.files)} has one line, so none can be held out; set data.valid.")
        held = min(max(round(total * share), 1), total - 1)
        kept, count = total - held, min(max(held // MIN_BLOCK_LINES, 1), MAX_HELD_OUT_BLOCKS)
        generator = random.Random(self.config.seed)
        edges = [0]
        for part in range(count):
            kept_before = generator.randint(part * kept // count, (part + 1) * kept // count)
            edges += [kept_before + part * held // count, kept_before + (part + 1) * held // count]
        blocks = list(map(range, edges, [*edges[1:], total]))
        return self._part(blocks[::2]), self._part(blocks[1::2])

    def _part(self, blocks: list[range]) -> Self:
        blocks = [block for block in blocks if block]
        lines = sum(map(len, blocks))
        digest = digest_of([self.digest, [(block.start, block.stop) for block in blocks]])
        estimate = self.bytes * lines // self.filled_lines
        return replace(self, digest=digest, bytes=estimate, filled_lines=lines, blocks=blocks)

    def _lines_in_blocks(self, blocks: list[range]) -> Iterator[tuple[tuple[int, int], str]]:
        filled = block = 0
        for file, path in enumerate(self.files):
            for line in file_lines(path, self.config):
                filled += bool(line.strip())
                index = max(filled - 1, 0)
                if index >= blocks[block].stop and (block := block + 1) == len(blocks):
                    return
                if index >= blocks[block].start:
                    yield (file, block), line


def file_lines(path: Path, config: DataConfig) -> Iterator[str]:
    """The lines of a text file, or of the text column of a table."""
    return _table_lines(path, config) if is_table(path) else read_lines(path, config.encoding)


def _table_lines(path: Path, config: DataConfig) -> Iterator[str]:
    def rows() -> Iterator[str]:
        return (row.cells[0] for row in read_table(path, [text_column(config)], config.encoding))

    # The hub's WikiText keeps each line's " \n", except on blank lines, which it empties.
    blank = " " if next(filter(None, rows()), "").endswith(" \n") else ""
    for row in rows():
        yield from (row or blank).replace("\r\n", "\n").removesuffix("\n").split("\n")


def _survey(files: list[Path], config: DataConfig) -> dict[str, str | int]:
    digests = []
    size = filled = 0
    with progress(f"Checking {_name(files)}", len(files) if len(files) > 1 else None) as advance:
        for path in files:
            digest, size_before = hashlib.sha256(), size
            for line in file_lines(path, config):
                digest.update(data := line.encode() + b"\n")
                size += len(data)
                filled += bool(line.strip())
            if size > size_before:
                digests.append(digest.hexdigest())
            advance(1)
    require(filled, f"{_name(files)} is empty: it holds no text.")
    return {"digest": digest_of(digests), "bytes": size, "filled_lines": filled}


def _name(files: list[Path]) -> str:
    return str(files[0]) if len(files) == 1 else f"{files[0]} (with {len(files) - 1:,} more)"
