"""Which files make up a split: local ones, or those of a Hugging Face data set.

`datasets` only says which files make up each split. They are then read like any other files, since its own loaders
split lines at a lone CR and turn the text NA into a missing value.
"""

import errno
import glob
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Literal

from pcformer.config import DataConfig, expand_home
from pcformer.console import say
from pcformer.data.cache import cached
from pcformer.errors import UserError, require
from pcformer.runs.files import read_json, write_json

SPLIT_NAMES = {"train": ("train",), "valid": ("validation", "valid", "dev", "val"), "test": ("test",)}
TIMEOUT_SECONDS = 5
MANIFEST = "files.json"


def hub_files(config: DataConfig) -> dict[str, list[Path]]:
    """The files of each split that `data.hub` has. The first call downloads them all; later ones need no network."""
    assert config.hub is not None
    folder = expand_home(config.hub)
    if folder.is_dir():
        return _local_files(folder.resolve(), config.subset)
    key = [config.hub, config.subset, config.revision]
    manifest = read_json(cached(config, "hub", key, partial(_write_manifest, config.hub, config)) / MANIFEST)
    return {
        split: [_download(config.hub, config, manifest["commit"], name) for name in names]
        for split, names in manifest["splits"].items()
    }


@cache
def _local_files(folder: Path, subset: str | None) -> dict[str, list[Path]]:
    # A copy often lacks the README that lists the subsets, or some of the subsets that it lists.
    if subset and (folder / subset).is_dir():
        folder, subset = folder / subset, None
    if subset and not (folder / "README.md").exists():
        present = ", ".join(sorted(path.name for path in folder.glob("[!.]*/"))) or "none"
        raise UserError(f"{folder} has no subset {subset} (it has: {present}); check data.subset.")
    splits = {split: list(map(Path, names)) for split, names in _resolve(str(folder), subset, None).items()}
    for files in splits.values():
        subsets = sorted({path.parent.name for path in files})
        require(
            subset or len({path.name for path in files}) == len(files),
            f"{folder} holds several subsets; set data.subset to one of {', '.join(subsets)}.",
        )
    return splits


def _write_manifest(hub: str, config: DataConfig, entry: Path) -> None:
    from huggingface_hub import HfApi

    require(
        hub.count("/") <= 1 and not hub.startswith(("/", ".", "~")),
        f"data.hub {hub} is neither a folder nor a hub id such as Salesforce/wikitext.",
    )
    with _explained(hub):
        # One quick request first: `datasets` retries for minutes when there is no network.
        commit = HfApi().dataset_info(hub, revision=config.revision, timeout=TIMEOUT_SECONDS).sha
    urls = _resolve(hub, config.subset, commit)
    splits = {split: [url.partition(f"@{commit}/")[2] for url in urls[split]] for split in urls}
    write_json(entry / MANIFEST, {"commit": commit, "splits": splits})


def _resolve(location: str, subset: str | None, commit: str | None) -> dict[str, list[str]]:
    import datasets

    with _explained(location), tempfile.TemporaryDirectory() as scratch, _quiet():
        files = datasets.load_dataset_builder(location, subset, revision=commit, cache_dir=scratch).config.data_files
    named = {str(split): list(names) for split, names in (files or {}).items()}
    return {split: named[name] for split, names in SPLIT_NAMES.items() for name in reversed(names) if name in named}


def _download(hub: str, config: DataConfig, commit: str, name: str) -> Path:
    def build(entry: Path) -> None:
        from huggingface_hub import hf_hub_download

        say(f"Downloading {name} from {hub}.")
        with _explained(hub):
            hf_hub_download(hub, name, repo_type="dataset", revision=commit, local_dir=entry)

    return cached(config, "downloads", [hub, commit, name], build) / name


@contextmanager
def _quiet() -> Iterator[None]:
    import datasets

    verbosity, bars = datasets.logging.get_verbosity(), datasets.is_progress_bar_enabled()
    datasets.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        datasets.logging.set_verbosity(verbosity)
        if bars:
            datasets.enable_progress_bars()


@contextmanager
def _explained(hub: str) -> Iterator[None]:
    """The hub's libraries fail with many types of exception, and with messages of many lines."""
    from huggingface_hub import errors

    try:
        yield
    except errors.RevisionNotFoundError:
        raise UserError(f"The hub set {hub} has no such revision; check data.revision.") from None
    except errors.RepositoryNotFoundError:
        raise UserError(
            f"{hub} is neither a folder nor a hub set that is open to you; check data.hub, or run `hf auth login`."
        ) from None
    except Exception as error:
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            raise
        reason = " ".join(str(error).split("Example of usage")[0].split())[:400].rstrip(".")
        if isinstance(error, ValueError | FileNotFoundError | RuntimeError) or Path(hub).is_dir():
            raise UserError(f"Cannot load {hub}: {reason}.\nCheck data.hub and data.subset.") from None
        raise UserError(
            f"Cannot reach the Hugging Face hub for {hub} ({reason}).\n"
            "Run `pcformer prepare` where there is a network and share data.cache, or set data.hub to a local copy."
        ) from None


Split = Literal["train", "valid", "test"]

# What systems, archivers and publishers leave beside the data.
NOT_DATA = {"__macosx", "__pycache__", "_success", "desktop.ini", "thumbs.db"}
NOT_DATA |= {name + suffix for name in ("readme", "license", "licence") for suffix in ("", ".md", ".txt")}


def own_path(config: DataConfig, split: Split) -> str | None:
    return {"train": config.train, "valid": config.valid, "test": config.test}[split]


def reading_config(config: DataConfig, split: Split) -> DataConfig:
    """The settings to read the split with: `data.encoding` describes the user's own files, and no others."""
    return config if own_path(config, split) else replace(config, encoding="utf-8")


def split_files(config: DataConfig, split: Split) -> list[Path]:
    """The files at the split's own path, or else in the hub set. Empty if neither has the split."""
    pattern = own_path(config, split)
    if not pattern:
        return hub_files(config).get(split, []) if config.hub else []
    if split == "test":  # Its path may have come from an option such as --data, and not from the setting.
        return find_files(pattern)
    files = find_files(pattern, f"data.{split}")
    held_out = held_out_files(config, matching_files) if split == "train" else set()
    return [path for path in files if path.resolve() not in held_out] or files


def held_out_files(config: DataConfig, find: Callable[[str], list[Path]]) -> set[Path]:
    """A training folder often holds the validation and test files too. Training on them would flatter the scores."""
    return {path.resolve() for pattern in (config.valid, config.test) if pattern for path in find(pattern)}


def find_files(pattern: str, setting: str = "the path") -> list[Path]:
    """A file, every file below a folder, or the matches of a glob, in sorted order."""
    files = matching_files(pattern)
    problem = "is a folder without data files" if expand_home(pattern).is_dir() else "does not exist"
    require(files, f"{pattern} {problem}; check {setting}.")
    return files


def matching_files(pattern: str) -> list[Path]:
    path = expand_home(pattern)
    if path.is_file():
        return [path]
    require(path.is_dir() or not path.exists(), f"{pattern} is not a regular file; save the data to one first.")
    # Path.glob takes no absolute pattern, and would match hidden files.
    names = glob.glob(f"{glob.escape(str(path))}/**" if path.is_dir() else str(path), recursive=True)  # noqa: PTH207
    files = (file for file in map(Path, names) if file.is_file())
    return sorted(file for file in files if NOT_DATA.isdisjoint({file.name.lower(), file.parent.name.lower()}))
