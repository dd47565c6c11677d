"""Which files make up a split. Every file that a folder or glob holds is read, or is named as left out."""

import glob
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pcformer.config import DataConfig, expand_home
from pcformer.config.paths import WITHHELD
from pcformer.console import mention
from pcformer.data.readers.files import format_of, is_data, listed, named_format, unpacked_name
from pcformer.data.readers.hub import hub_files
from pcformer.errors import require

Split = Literal["train", "valid", "test"]

_OTHER_SPLITS = {"test", "valid", "validation", "val", "dev"}
_OTHER_SPLIT_FILE = re.compile(rf"({'|'.join(_OTHER_SPLITS)})(\.|-\d)", re.IGNORECASE)


def own_path(config: DataConfig, split: Split) -> str | None:
    return {"train": config.train, "valid": config.valid, "test": config.test}[split]


def split_name(config: DataConfig, split: Split) -> str:
    """For a message."""
    return own_path(config, split) or f"The {split} split"


def reading_config(config: DataConfig, split: Split) -> DataConfig:
    """The settings to read the split with: `data.encoding` describes the user's own files, and no others."""
    return config if own_path(config, split) else replace(config, encoding="utf-8")


def split_files(config: DataConfig, split: Split) -> list[Path]:
    """The files at the split's own path, or else in the hub set. Empty if neither has the split."""
    pattern = own_path(config, split)
    if not pattern:
        return hub_files(config, split) if config.hub else []
    if split == "test":  # Its path may have come from an option such as --data, and not from the setting.
        return find_files(pattern)
    files = find_files(pattern, f"data.{split}")
    return without_other_splits(files, config, matching_files) if split == "train" else files


def data_files(config: DataConfig) -> list[Path]:
    """Every local file that a split may read, so that a command can avoid overwriting one. Reads and says nothing."""
    patterns = [expand_home(pattern) for pattern in (config.train, config.valid, config.test, config.hub) if pattern]
    prefixed = [Path(f"{pattern}.*") for pattern in patterns if not pattern.exists()]  # Parallel text.
    return [file for pattern in patterns + prefixed for file in _matches(pattern) if file.is_file()]


def without_other_splits(files: list[Path], config: DataConfig, find: Callable[[str], list[Path]]) -> list[Path]:
    """A training folder often holds the validation and test files too. Training on them would flatter the scores."""
    others = {path.resolve() for pattern in (config.valid, config.test) if pattern for path in find(pattern)}
    kept = [path for path in files if path.resolve() not in others]
    if files and not kept:
        mention("Warning: data.valid or data.test names the training files, so its scores are not on unseen data.")
        return files
    mention_left_out(files, kept, "of training, since data.valid or data.test names them")
    if len(kept) < 2 or config.reading_version < 3:
        return kept
    named = _named_as_other_splits(kept)
    training = [path for path in kept if path not in named] or kept
    mention_left_out(kept, training, "of training, since they are named as validation or test data")
    # Of a file that is there twice, the part that is held out would be trained on.
    originals = _without_copies(training)
    mention_left_out(training, originals, "of training, as packed copies or backups of files beside them")
    return originals


def _named_as_other_splits(files: list[Path]) -> set[Path]:
    """Such as test.txt, or wiki.valid.raw beside wiki.train.raw, or all that is in val/ beside train/."""
    # Each file and each folder on the way to one, as the parts of its path, with the words in its name.
    entries = {path.parts[:end] for path in files for end in range(1, len(path.parts) + 1)}
    words = {entry: set(re.split("[^a-z]+", entry[-1].lower())) for entry in entries}
    training = {entry for entry in entries if "train" in words[entry]}
    folders = {entry[:-1] for entry in training}
    others = {entry for entry in entries - training if entry[:-1] in folders and words[entry] & _OTHER_SPLITS}
    inside_others = {path for path in files for end in range(len(path.parts)) if path.parts[: end + 1] in others}
    return inside_others | {path for path in files if _OTHER_SPLIT_FILE.match(path.name)}


def _without_copies(files: list[Path]) -> list[Path]:
    """Of a.txt, a.txt.gz and a.txt~, the one with the shortest name."""
    by_original: dict[Path, Path] = {}
    for path in sorted(files, key=lambda path: len(path.name)):
        by_original.setdefault(path.with_name(unpacked_name(path).removesuffix("~") or path.name), path)
    kept = set(by_original.values())
    return [path for path in files if path in kept]


def find_files(pattern: str, setting: str = "the path") -> list[Path]:
    """A file, every file below a folder, or the matches of a glob, in sorted order."""
    require(pattern != WITHHELD, "An exported or published model has no data of its own; name some.")
    files = matching_files(pattern)
    problem = "is a folder without data files" if expand_home(pattern).is_dir() else "does not exist"
    require(files, f"{pattern} {problem}; check {setting}.")
    mention_not_data(pattern, files)
    return files


def matching_files(pattern: str) -> list[Path]:
    path = expand_home(pattern)
    if path.is_file():
        return [path]
    require(path.is_dir() or not path.exists(), f"{pattern} is not a regular file; save the data to one first.")
    return [file for file in _matches(path) if file.is_file() and is_data(file)]


def with_format(files: Sequence[Path], suffixes: Collection[str]) -> list[Path]:
    """Archives are looked into only if no name will do: one that lies beside its unpacked files may be huge."""
    named = [path for path in files if named_format(path) in suffixes]
    return named or [path for path in files if format_of(path) in suffixes]


def mention_not_data(pattern: str, files: Collection[Path]) -> None:
    path = expand_home(pattern)
    if not path.is_file():
        hidden = _matches(path, "**/.*") if path.is_dir() else []
        present = [one for one in _matches(path) if not one.is_dir()]
        mention_left_out([*present, *hidden], files, "as hidden, unreadable or not data")


def mention_left_out(files: Sequence[Path], kept: Collection[Path], why: str) -> None:
    if left := sorted(set(files).difference(kept)):
        mention(f"Left out {why}: {listed(left)}.")


def _matches(path: Path, within_folder: str = "**") -> list[Path]:
    # Path.glob takes no absolute pattern, and would match hidden files.
    pattern = f"{glob.escape(str(path))}/{within_folder}" if path.is_dir() else str(path)
    return sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207
