"""Which files hold a split's sentence pairs, and reading them in step."""

import glob
from collections.abc import Iterator
from itertools import islice, zip_longest
from pathlib import Path

from pcformer.config import DataConfig, expand_home
from pcformer.console import say
from pcformer.data.columns import pair_columns
from pcformer.data.delimited import has_header
from pcformer.data.hub import hub_files
from pcformer.data.lines import read_lines
from pcformer.data.sources import Split, held_out_files, matching_files, own_path
from pcformer.data.tables import DELIMITED_SUFFIXES, format_of, is_table, read_table
from pcformer.errors import UserError, require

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
