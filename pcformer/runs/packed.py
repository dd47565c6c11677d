"""A run folder inside a Lightning checkpoint. Commands unpack it, and then read it as they read any run."""

import atexit
import shutil
import tempfile
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from pcformer.errors import require
from pcformer.runs.folder import RunFolder
from pcformer.runs.weights import read_if_intact, save_weights

KEY = "pcformer"
"""Of the checkpoint's entry, which holds `files` (names and bytes) and the training `state`."""
WEIGHTS_PREFIX = "model."


def pack_files(write: Callable[[RunFolder], None]) -> dict[str, bytes]:
    """The files that `write` puts into an empty folder."""
    with tempfile.TemporaryDirectory(prefix="pcformer-") as scratch:
        write(RunFolder(scratch))
        paths = sorted(path for path in Path(scratch).rglob("*") if path.is_file())
        # torch.load(weights_only=True) refuses an empty bytes object.
        return {path.relative_to(scratch).as_posix(): path.read_bytes() for path in paths if path.stat().st_size}


def unpack_files(files: Mapping[str, bytes], folder: Path) -> RunFolder:
    for name, content in files.items():
        path = (folder / name).resolve()
        require(path.is_relative_to(folder.resolve()), f"The checkpoint names a file outside its folder: {name!r}.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return RunFolder(folder)


def unpacked(path: Path) -> Path:
    """A temporary run folder with the checkpoint's settings, tokenizer, weights and metrics. It lasts until exit."""
    stat = path.stat()
    return _unpacked(path.absolute(), (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


@cache
def _unpacked(path: Path, version: tuple[int, ...]) -> Path:
    checkpoint = _read(path)
    scratch = tempfile.mkdtemp(prefix="pcformer-")
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    folder = unpack_files(checkpoint[KEY]["files"], Path(scratch, path.stem))
    weights = {
        name.removeprefix(WEIGHTS_PREFIX): tensor
        for name, tensor in checkpoint["state_dict"].items()
        if name.startswith(WEIGHTS_PREFIX)
    }
    save_weights(folder, weights, checkpoint[KEY]["state"]["layer"])
    return folder.path


def _read(path: Path) -> dict[str, Any]:
    checkpoint = read_if_intact(path)
    require(isinstance(checkpoint, dict), f"{path} is damaged, or holds pickled code, which pcformer never runs.")
    require(KEY in checkpoint or "ledger" not in checkpoint, f"{path} is part of a run; name {path.parent.parent}.")
    require(
        KEY in checkpoint,
        f"{path} holds no settings or tokenizer of pcformer's. If a TrainingModule wrote it, resume it with "
        "`trainer.fit(*lightning_parts(config), ckpt_path=...)` and save it again.",
    )
    return checkpoint
