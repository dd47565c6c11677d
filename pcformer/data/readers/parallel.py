"""Parallel text: its files, its sentence pairs, its content hash, and the part that is held out."""

import glob
import hashlib
import zlib
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, compress, islice, zip_longest
from pathlib import Path
from typing import Self

import numpy as np

from pcformer.config import DataConfig, expand_home
from pcformer.console import progress, say
from pcformer.data.cache import cached, digest_of, digest_of_files
from pcformer.data.readers.lines import read_lines
from pcformer.data.readers.sources import Split, held_out_files, hub_files, matching_files, own_path
from pcformer.data.readers.tables import DELIMITED_SUFFIXES, format_of, has_header, is_table, pair_columns, read_table
from pcformer.data.tokenizer import spaced
from pcformer.errors import UserError, require
from pcformer.runs.files import read_json, write_json

Pair = tuple[str, str]

Part = tuple[Path, ...]
"""A table, or a file of source lines and its file of target lines."""


def split_parts(config: DataConfig, split: Split) -> list[Part]:
    """The parts at the split's own path, or else in the hub set. Empty if neither has the split."""
    pattern = own_path(config, split)
    if not pattern:
        return _parts(hub_files(config).get(split, []), config) if config.hub else []
    parts = _parts(_files(pattern, config), config)
    require(
        parts,
        f"Found no parallel text at {pattern}. Name the prefix of two files that end in .{config.source} and "
        f".{config.target} (data.source, data.target), or a .tsv, .csv, .jsonl or .parquet table.",
    )
    held_out = held_out_files(config, lambda other: _files(other, config)) if split == "train" else set()
    return [part for part in parts if held_out.isdisjoint(path.resolve() for path in part)] or parts


def read_pairs(part: Part, config: DataConfig) -> Iterator[Pair]:
    if len(part) == 2:
        return _aligned_lines(*part, encoding=config.encoding)
    rows = read_table(part[0], pair_columns(config), config.encoding, headerless=True)
    return ((row.cells[0], row.cells[1]) for row in rows)


def mention_missing_header(part: Part, config: DataConfig) -> None:
    """A header such as "German, English" cannot be told from a pair, so say how a sound table has been read."""
    if format_of(part[0]) not in DELIMITED_SUFFIXES or has_header(part[0], pair_columns(config), config.encoding):
        return
    for source, target in islice(read_pairs(part, config), 1):
        say(
            f"No header in {part[0]} names {config.source} and {config.target} (data.source, data.target), "
            f"so its first pair is read as {source[:40]!r} to {target[:40]!r}."
        )


def _files(pattern: str, config: DataConfig) -> list[Path]:
    """The files that the pattern is a prefix of, or else those that it names."""
    prefix = str(expand_home(pattern))
    return _sides(glob.escape(prefix), config) or _sides(prefix, config) or matching_files(pattern)


def _sides(prefix_pattern: str, config: DataConfig) -> list[Path]:
    """Files that add a language to the prefix, and nothing else: `train` is not the prefix of `train.tok.en`."""
    name = Path(prefix_pattern).name
    files = (path for path in matching_files(f"{prefix_pattern}.*") if name and _prefix(path).match(name))
    return [path for path in files if _language(path) in (config.source.lower(), config.target.lower())]


def _parts(files: list[Path], config: DataConfig) -> list[Part]:
    """Naming one side is enough: the other is looked for beside it."""
    languages = config.source.lower(), config.target.lower()
    prefixes = dict.fromkeys(_prefix(path) for path in files if _language(path) in languages)
    beside = [path for folder in {prefix.parent for prefix in prefixes} for path in folder.iterdir() if path.is_file()]
    sides = {(_prefix(path), _language(path)): path for path in sorted(beside, reverse=True)}

    def side(prefix: Path, language: str) -> Path:
        path = sides.get((prefix, language.lower()))
        if path is None:
            raise UserError(f"{prefix}.{language} does not exist; add it, or check data.source and data.target.")
        return path

    tables: list[Part] = [(path,) for path in files if is_table(path)]
    return tables + [(side(prefix, config.source), side(prefix, config.target)) for prefix in prefixes]


def _language(path: Path) -> str:
    return format_of(path).removeprefix(".")


def _prefix(path: Path) -> Path:
    return (path.with_suffix("") if path.suffix.lower() == ".gz" else path).with_suffix("")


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
        entry = cached(config, "parallel", key, lambda entry: _survey(parts, config, entry))
        for part in parts:
            mention_missing_header(part, config)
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
        return map(spaced, chain.from_iterable(self))

    def hold_out(self) -> tuple[Self, Self]:
        """The pairs to train on, and those of `data.holdout` of the distinct sources. No source is in both."""
        sources, config = np.unique(self.source_hashes), self.config
        require(len(sources) > 1, f"{self.parts[0][0]} has one sentence, so none can be held out; set data.valid.")
        count = min(max(round(len(sources) * config.holdout), 1), len(sources) - 1)
        held = np.isin(self.source_hashes, np.random.default_rng(config.seed).choice(sources, count, replace=False))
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
