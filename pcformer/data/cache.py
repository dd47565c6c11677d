"""A cache of prepared data on disk, keyed by a hash of its inputs."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import AcquireReturnProxy, Timeout

from pcformer.config import DataConfig, expand_home
from pcformer.console import say
from pcformer.errors import UserError
from pcformer.fingerprint import digest_of
from pcformer.runs.files import PARTIAL_SUFFIX, acquire_lock

FORMAT_VERSION = 1  # Raise it whenever the same key would give other contents.


def cached(config: DataConfig, kind: str, key: Any, build: Callable[[Path], None], private: bool = True) -> Path:
    """The folder that `build` filled for this key, which is any JSON value.

    One job builds while the others wait. The folder is renamed into place when it is complete, so a killed job leaves
    no partial entry.

    Tokens and vocabularies give away the text that they came from. So unless `private` is false, only its owner can
    read an entry, and each user of a shared cache has their own.
    """
    owner = f"-{os.getuid()}" if private and os.name == "posix" else ""
    entry = cache_folder(config) / kind / f"{digest_of([FORMAT_VERSION, key])[:32]}{owner}"
    try:
        if not entry.is_dir():
            entry.parent.mkdir(parents=True, exist_ok=True)
            with _wait_for(entry.with_suffix(".lock")):
                if not entry.is_dir():
                    _build(entry, build, mode=0o700 if private else 0o777)
    except OSError as error:
        raise UserError(
            f"Cannot write to the cache {cache_folder(config)} ({error.strerror or error}); set data.cache."
        ) from None
    return entry


def cache_folder(config: DataConfig) -> Path:
    return expand_home(config.cache or os.environ.get("PCFORMER_CACHE") or "~/.cache/pcformer")


def _wait_for(lock: Path) -> AcquireReturnProxy:
    try:
        return acquire_lock(lock, timeout=2)
    except Timeout:
        say("Waiting for another job that is preparing the same data.")
        return acquire_lock(lock)


def _build(entry: Path, build: Callable[[Path], None], mode: int) -> None:
    partial = entry.with_suffix(PARTIAL_SUFFIX)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(mode)
    try:
        build(partial)
        for path in filter(Path.is_file, partial.rglob("*")):
            with path.open("r+b") as file:  # Windows syncs only a file that is open for writing.
                os.fsync(file.fileno())
        partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
