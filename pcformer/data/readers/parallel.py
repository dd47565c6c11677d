"""Parallel text: its files, its sentence pairs, its content hash, and the part that is held out."""

import glob
import hashlib
import zlib
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, compress, zip_longest
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from pcformer.config import DataConfig, expand_home
from pcformer.console import progress
from pcformer.data.cache import cached
from pcformer.data.holdout import held_out
from pcformer.data.readers.columns import Column, TableFile
from pcformer.data.readers.delimited import DelimitedFile
from pcformer.data.readers.files import format_of, named_format, unpacked_name
from pcformer.data.readers.hub import hub_files
from pcformer.data.readers.lines import read_lines
from pcformer.data.readers.sources import (
    Split,
    matching_files,
    mention_left_out,
    mention_not_data,
    own_path,
    reading_config,
    with_format,
    without_other_splits,
)
from pcformer.data.readers.tables import (
    TABBED_SUFFIXES,
    TABLE_SUFFIXES,
    as_plain_lines,
    holds_table,
    mention_unused,
    open_table,
    pair_columns,
    read_table,
    table_rows,
)
from pcformer.data.sentences import spaced, target_spacing
from pcformer.errors import UserError, require
from pcformer.fingerprint import digest_of, digest_of_files
from pcformer.runs.files import read_json, write_json

_READER_VERSION = 2
"""Part of the cache key. Raise it when the same bytes are read as other pairs."""

Pair = tuple[str, str]

Part = tuple[Path, ...]
"""A table, or a file of source lines and its file of target lines."""


class _Side(NamedTuple):
    """What the name of a file of lines says: `train.en`, `train.en.xz` and `train.en.txt` say the same."""

    folder: Path
    prefix: str
    language: str

    @classmethod
    def of(cls, path: Path) -> "_Side":
        name = unpacked_name(path)
        prefix, _, language = (name[:-4] if name.lower().endswith(".txt") else name).rpartition(".")
        return cls(path.parent, prefix, language.lower())


def split_parts(config: DataConfig, split: Split) -> list[Part]:
    """The parts at the split's own path, or else in the hub set. Empty if neither has the split."""
    pattern = own_path(config, split)
    files = _files(pattern, config) if pattern else hub_files(config, split) if config.hub else []
    if pattern and not _prefixed(pattern, config):
        mention_not_data(pattern, files)
    parts = _parts(files, reading_config(config, split))
    forms = (
        f"two files that end in .{config.source} and .{config.target} (data.source, data.target), "
        "nor a table such as .tsv, .jsonl, .parquet or a .txt with tabs"
    )
    require(parts or not (pattern or files), f"Found no parallel text at {pattern or config.hub}: neither {forms}.")
    used = list(chain(*parts))
    mention_left_out(files, used, f"as copies, or as neither tables nor .{config.source} and .{config.target} files")
    if pattern and split == "train":
        kept = set(without_other_splits(used, config, lambda other: _with_other_sides(other, config)))
        return [part for part in parts if kept.issuperset(part)]
    return parts


def read_pairs(part: Part, config: DataConfig) -> Iterator[Pair]:
    if len(part) == 2:
        return _aligned_lines(*part, encoding=config.encoding)
    return ((row.cells[0], row.cells[1]) for row in table_rows(_table(part, config), pair_columns(config)))


def read_sources(path: Path, config: DataConfig, encoding: str) -> Iterator[str]:
    """What there is to translate: one text for each row of a table or each line of another file, blank ones too."""
    columns = [Column("data.source", (config.source, "source", "text", "sentence"), or_only=True, language=True)]
    if not holds_table(path, columns, encoding):
        return as_plain_lines(read_lines(path, encoding), path)
    return (row.cells[0] for row in read_table(path, columns, encoding, blank_rows=True))


def mention_tables(parts: list[Part], config: DataConfig) -> None:
    """What `read_pairs` leaves out or assumes."""
    mention_unused((_table(part, config) for part in parts if len(part) == 1), pair_columns(config))


def _table(part: Part, config: DataConfig) -> TableFile:
    return open_table(part[0], config.encoding, headerless=True)


def _files(pattern: str, config: DataConfig) -> list[Path]:
    """The files that the pattern is a prefix of, or else those that it names."""
    return _prefixed(pattern, config) or matching_files(pattern)


def _with_other_sides(pattern: str, config: DataConfig) -> list[Path]:
    files = _files(pattern, config)
    return [*files, *chain(*_line_files(files, config))]


def _prefixed(pattern: str, config: DataConfig) -> list[Path]:
    """Files that add a language to the prefix, and nothing else: `train` is not the prefix of `train.tok.en`."""
    prefix = str(expand_home(pattern))
    for wanted in glob.escape(prefix), prefix:
        name = Path(wanted).name
        sides = _in_languages(matching_files(f"{wanted}.*"), config).items()
        if files := [path for path, side in sides if name and Path(side.prefix).match(name)]:
            return files
    return []


def _in_languages(files: list[Path], config: DataConfig) -> dict[Path, _Side]:
    languages = config.source.lower(), config.target.lower()
    return {path: side for path in files if (side := _Side.of(path)).language in languages}


def _parts(files: list[Path], config: DataConfig) -> list[Part]:
    if config.reading_version == 1:  # It saw no other files in a folder.
        known = ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", f".{config.source}", f".{config.target}"
        endings = tuple(suffix.lower() + packing for suffix in known for packing in ("", ".gz"))
        files = [path for path in files if path.name.lower().endswith(endings)] or files
    lines, sides = _line_files(files, config), _in_languages(files, config)
    others, suffixes = [path for path in files if path not in sides], (*TABLE_SUFFIXES, *TABBED_SUFFIXES)
    tables = [path for path in others if named_format(path) in suffixes] if lines else with_format(others, suffixes)
    return [*((path,) for path in tables if format_of(path) in TABLE_SUFFIXES or _has_tabs(path, config)), *lines]


def _has_tabs(path: Path, config: DataConfig) -> bool:
    lines = DelimitedFile(path, config.encoding).head.values()
    return 2 * sum("\t" in line.strip() for line in lines) > len(lines)


def _line_files(files: list[Path], config: DataConfig) -> list[Part]:
    """Naming one side is enough: the other is looked for beside it."""
    named = _in_languages(files, config)
    beside = sorted(path for folder in {path.parent for path in named} for path in folder.iterdir() if path.is_file())
    paths = {_Side.of(path): path for path in reversed([*named, *beside])}

    def path_of(side: _Side, language: str) -> Path:
        if path := paths.get(side._replace(language=language.lower())):
            return path
        name = f"{side.prefix}.{language}".removeprefix(".")
        raise UserError(f"{side.folder / name} does not exist; add it, or check data.source and data.target.")

    return list(dict.fromkeys((path_of(side, config.source), path_of(side, config.target)) for side in named.values()))


def _aligned_lines(source_file: Path, target_file: Path, encoding: str) -> Iterator[Pair]:
    pairs = zip_longest(read_lines(source_file, encoding), read_lines(target_file, encoding))
    for shorter, (source, target) in enumerate(pairs):
        if source is None or target is None:
            longer = shorter + 1 + sum(1 for _ in pairs)
            sources, targets = (shorter, longer) if source is None else (longer, shorter)
            raise UserError(
                f"{source_file} has {sources} lines, but {target_file} has {targets}. "
                "Each line must be the translation of the same line in the other file."
            )
        yield source, target


@dataclass(frozen=True)
class ParallelText:
    """Files that have been read through once and found sound, or some of their pairs."""

    config: DataConfig
    parts: list[Part]
    files_digest: str
    """A hash of the bytes on disk."""
    source_hashes: np.ndarray
    """One for each pair in the files."""
    digest: str
    """A hash of the pairs, the same however and wherever they were saved."""
    chosen: np.ndarray | None = None
    """Which pairs belong to this text, if not all do."""

    @classmethod
    def of(cls, parts: list[Part], config: DataConfig) -> Self:
        files_digest = digest_of_files(chain(*parts))
        key = [files_digest, [format_of(path) for path in chain(*parts)], config.encoding, config.source, config.target]
        key.append(f"reader {_READER_VERSION}.{config.reading_version}")
        entry = cached(config, "parallel", key, lambda entry: _survey(parts, config, entry))
        mention_tables(parts, config)
        source_hashes = np.load(entry / "sources.npy", mmap_mode="r")
        return cls(config, parts, files_digest, source_hashes, **read_json(entry / "text.json"))

    def __len__(self) -> int:
        return len(self.source_hashes) if self.chosen is None else int(self.chosen.sum())

    def __iter__(self) -> Iterator[Pair]:
        pairs = chain.from_iterable(read_pairs(part, self.config) for part in self.parts)
        yield from pairs if self.chosen is None else compress(pairs, self.chosen)
        require(
            digest_of_files(chain(*self.parts)) == self.files_digest,
            f"{self.parts[0][0]} changed while it was being read; run the command again.",
        )

    def lines(self) -> Iterator[str]:
        """Both sides of each pair, as the tokenizer sees them."""
        spacing = target_spacing(self.config)
        return chain.from_iterable((spaced(source), spacing(target)) for source, target in self)

    def hold_out(self) -> tuple[Self, Self]:
        """The pairs to train on, and those of `data.holdout` of the distinct sources. No source is in both."""
        sources, of_pair = np.unique(self.source_hashes, return_inverse=True)
        held = held_out(len(sources), self.config, f"{self.parts[0][0]} has one sentence", "choice")[of_pair]
        return self._part(~held), self._part(held)

    def _part(self, chosen: np.ndarray) -> Self:
        return replace(
            self, digest=digest_of([self.digest, hashlib.sha256(chosen.tobytes()).hexdigest()]), chosen=chosen
        )


def _survey(parts: list[Part], config: DataConfig, entry: Path) -> None:
    digest, source_hashes, any_filled = hashlib.sha256(), array("I"), False
    with progress(f"Checking {parts[0][0]}", None):
        for source, target in chain.from_iterable(read_pairs(part, config) for part in parts):
            source_bytes = source.encode()
            digest.update(b"%b\xff%b\xff" % (source_bytes, target.encode()))  # UTF-8 has no byte 0xFF.
            source_hashes.append(zlib.crc32(source_bytes.strip()))
            any_filled = any_filled or bool(source.strip() and target.strip())
    require(any_filled, f"{parts[0][0]} is empty: no pair has text on both sides.")
    np.save(entry / "sources.npy", source_hashes)
    write_json(entry / "text.json", {"digest": digest.hexdigest()})
