"""What every study needs to know of its inputs: their fingerprints, their files, and names that reveal no folder."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pcformer.config import DataConfig, expand_home
from pcformer.config.paths import DATA_LOCATIONS
from pcformer.fingerprint import digest_of, digest_of_code, digest_of_weights

if TYPE_CHECKING:
    from pcformer.tasks import Task

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


def model_fingerprint(task: "Task") -> dict[str, str | None]:
    """Content hashes of all that decides a loaded model's outputs, apart from its tokenizer."""
    layers = dict.fromkeys(map(type, task.model.decoder.layers))
    return {
        "weights": digest_of_weights(task.model.state_dict()),
        "settings": digest_of(asdict(task.config.model)),
        "code": digest_of_code(type(task), *layers),
    }


def input_files(data: DataConfig, *others: str | Path | None) -> list[Path]:
    """The local files of every split, and those at the other paths. Folders and globs are expanded."""
    from pcformer.data.readers.sources import data_files

    return data_files(data) + [file for path in others if path for file in data_files(DataConfig(train=str(path)))]


def output_folder(run: str | Path, command: str) -> Path:
    """Where a command's results go by default: inside a run folder, or beside a checkpoint file."""
    path = expand_home(run)
    return path.with_name(f"{path.stem}-{command}") if path.is_file() else path / command


def public_name(name_or_path: str | Path) -> str:
    """A hub name as it is, and a local path without its folders."""
    path = expand_home(name_or_path)
    return str(name_or_path) if _HUB_NAME.fullmatch(str(name_or_path)) and not path.exists() else path.resolve().name


def without_folders(values: Mapping[str, Any], others: Iterable[str] = ()) -> dict[str, Any]:
    """For a page or a table, which may be published: settings and `others` that are paths keep only their last part."""
    keys = *DATA_LOCATIONS, "data.hub", "data.tokenizer", "model.pretrained", "out", *others
    return dict(values) | {key: public_name(values[key]) for key in keys if isinstance(values.get(key), str | Path)}
