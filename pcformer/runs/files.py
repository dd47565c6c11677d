"""Writing files safely: atomic replacement, guards against overwriting the user's files, and locks."""

import errno
import json
import math
import os
import re
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import AcquireReturnProxy, FileLock, SoftFileLease, Timeout

from pcformer.console import say, warn
from pcformer.errors import UserError, require

if sys.platform != "win32":
    import fcntl

PARTIAL_SUFFIX = ".partial"
MANIFEST = ".pcformer-files"
"""Lists the files that pcformer has written in a folder, one name a line."""
LEASE_SECONDS = 60.0
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def replacing(path: Path, private: bool = False) -> Iterator[BinaryIO]:
    """Write to a sibling file, which replaces `path` once it is whole and on disk.

    A `private` file has mode 0600 from its creation. Any other is no more open than the file that it replaces.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_partials(path)
    partial = path.with_name(f"{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    mode = 0o600 if private else stat.S_IMODE(path.stat().st_mode) if path.exists() else 0o666
    try:
        with _create_locked(partial, mode) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":  # Windows renames no open file.
                file.close()
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _create_locked(partial: Path, mode: int) -> BinaryIO:
    """The flock tells `remove_partials` that the writer is alive."""
    while True:
        partial.unlink(missing_ok=True)
        file = open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115
        if sys.platform != "win32":
            with suppress(OSError):  # Not every file system has flock.
                fcntl.flock(file, fcntl.LOCK_EX)
        if partial.exists():  # Another process may have removed it before it was locked.
            return file
        file.close()


def remove_partials(path: Path) -> None:
    """Delete the partial files that killed writers of `path` left behind."""
    name = re.compile(rf"{re.escape(path.name)}\.\d+{re.escape(PARTIAL_SUFFIX)}")
    for partial in path.parent.glob(f"*{PARTIAL_SUFFIX}"):
        with suppress(OSError):
            if name.fullmatch(partial.name) and _writer_is_dead(partial):
                partial.unlink()


def _writer_is_dead(partial: Path) -> bool:
    if sys.platform == "win32":  # Windows refuses to delete a live writer's file.
        return True
    with partial.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno in _NO_FLOCK and time.time() - partial.stat().st_mtime > 10 * LEASE_SECONDS
    return True


def require_not_input(output: Path, inputs: Iterable[str | Path | None], flag: str = "--out") -> None:
    """Refuse an output that is an input under any name or link, or is a file inside an input folder.

    Inputs that are None or name nothing on disk, such as hub names, are skipped.
    """
    if not output.is_file():
        return
    for source in (Path(os.path.expanduser(source)) for source in inputs if source):  # noqa: PTH111 (never raises)
        same = source.exists() and any(path.samefile(source) for path in (output, *output.resolve().parents))
        require(not same, f"{output} is an input of this command and would be overwritten; choose another {flag}.")


def claim_outputs(
    folder: Path,
    names: Iterable[str],
    inputs: Iterable[str | Path | None] = (),
    *,
    adopt: bool = False,
    flag: str = "--out",
) -> None:
    """Reserve `names` in `folder` for files whose names the command chose. Call it before any long work.

    Refuses a name that is one of the `inputs`, or an existing file that the folder's manifest does not list.
    `adopt` says that pcformer wrote this folder: if that was before manifests, the existing files count as its own.
    """
    names, inputs, manifest = list(names), list(inputs), folder / MANIFEST
    listed = set(manifest.read_text("utf-8").splitlines()) if manifest.exists() else set()
    for name in names:
        require_not_input(folder / name, inputs, flag)
        ours = name in listed or (adopt and not listed) or not os.path.lexists(folder / name)
        require(ours, f"pcformer did not write {folder / name}, and will not replace it; move it or change {flag}.")
    if new := [name for name in names if name not in listed]:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with manifest.open("a", encoding="utf-8") as file:  # Appending loses no concurrent claim.
                file.write("".join(f"{name}\n" for name in new))
        except OSError as error:
            raise UserError(f"Cannot write to {folder} ({error.strerror}); choose another {flag}.") from None


def acquire_lock(path: Path, timeout: float = -1) -> AcquireReturnProxy:
    """A lock that does not outlive its process, however that dies. Raises `Timeout`; by default it waits for ever.

    Some clusters' file systems have no flock. There it is a lease, which runs out once its holder stops renewing it.
    """
    try:
        return FileLock(path, fallback_to_soft=False).acquire(timeout)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
    lost = f"The lock {path} was lost, so another process may be writing there too."
    lease = SoftFileLease(f"{path}.lease", lease_duration=LEASE_SECONDS, on_compromise=lambda _: warn(lost))
    with suppress(Timeout):
        return lease.acquire(0)
    say(f"{path} is taken. If its holder has died, it is free in {LEASE_SECONDS:g} seconds.")
    return lease.acquire(timeout if timeout < 0 else timeout + 1.5 * LEASE_SECONDS)


def write_text(path: Path, text: str, private: bool = False) -> None:
    with replacing(path, private) as file:
        file.write(text.encode())


def write_json(path: Path, value: Any, private: bool = False) -> None:
    write_text(path, to_json(value, indent=2) + "\n", private)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}); restore or delete it.") from None


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: it has no NaN or infinity, so those become null."""
    return json.dumps(_finite(value), indent=indent)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
