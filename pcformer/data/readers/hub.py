"""The files of a Hugging Face data set, or of a local folder in its layout.

`datasets` only says which files make up each split. They are then read like any other files, since its own loaders
split lines at a lone CR and turn the text NA into a missing value.
"""

import errno
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

from pcformer.config import DataConfig, expand_home
from pcformer.console import mention, say
from pcformer.data.cache import cached
from pcformer.data.readers.files import is_data, listed
from pcformer.errors import UserError, require
from pcformer.runs.files import read_json, write_json

SPLIT_NAMES = {
    "train": ("train",),
    "valid": ("validation", "valid", "dev", "val", "validation_matched"),
    "test": ("test", "test_matched"),
}
TIMEOUT_SECONDS = 5
MANIFEST = "files.json"


def hub_files(config: DataConfig, split: str) -> list[Path]:
    """The split's files in `data.hub`, if it has any. The first call downloads every split, for use without network."""
    assert config.hub is not None
    hub, folder = config.hub, expand_home(config.hub)
    if folder.is_dir():
        offered = _local_files(folder.resolve(), config.subset, listing=frozenset(folder.rglob("[!.]*")))
    else:
        key, build = [hub, config.subset, config.revision], partial(_write_manifest, hub, config)
        manifest = read_json(cached(config, "hub", key, build, private=False) / MANIFEST)
        offered = manifest["splits"]
    known = [name for name in offered if config.reading_version > 1 or not name.endswith("_matched")]
    used = {ours: name for ours, names in SPLIT_NAMES.items() for name in reversed(names) if name in known}
    if split == "train" and (unused := [name for name in offered if name not in used.values()]):
        mention(f"{hub}: these splits are not used: {listed(unused)}.")
    if split == "train" and folder.is_dir():
        _mention_other_files([Path(file) for files in offered.values() for file in files], config.subset)
    fetch = Path if folder.is_dir() else partial(_download, hub, config, manifest["commit"])
    return {ours: [fetch(file) for file in offered[name]] for ours, name in used.items()}.get(split, [])


def _mention_other_files(offered: list[Path], subset: str | None) -> None:
    """`datasets` passes over files whose name or format is unlike the rest."""
    beside = {path for folder in {file.parent for file in offered} for path in folder.glob("[!.]*") if path.is_file()}
    if others := sorted(filter(is_data, beside.difference(offered))):
        mention(f"Left out as in no split{f' of {subset}' if subset else ''}: {listed(others)}.")


@cache
def _local_files(folder: Path, subset: str | None, listing: frozenset[Path]) -> dict[str, list[str]]:
    """`listing` is only part of the cache's key, so that a file that is added later is found."""
    # A copy often lacks the README that lists the subsets, or some of the subsets that it lists.
    if subset and (folder / subset).is_dir():
        folder, subset = folder / subset, None
    if subset and not (folder / "README.md").exists():
        present = ", ".join(sorted(path.name for path in folder.glob("[!.]*/"))) or "none"
        raise UserError(f"{folder} has no subset {subset} (it has: {present}); check data.subset.")
    splits = _resolve(str(folder), subset, None)
    for names in splits.values():
        files = list(map(Path, names))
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
    return {str(split): list(names) for split, names in (files or {}).items()}


def _download(hub: str, config: DataConfig, commit: str, name: str) -> Path:
    def build(entry: Path) -> None:
        from huggingface_hub import hf_hub_download

        say(f"Downloading {name} from {hub}.")
        with _explained(hub):
            hf_hub_download(hub, name, repo_type="dataset", revision=commit, local_dir=entry)

    return cached(config, "downloads", [hub, commit, name], build, private=False) / name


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
