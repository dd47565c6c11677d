"""Writing files so that a crash leaves the old version or the new one, never a mixture, and locks."""

import errno
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import AcquireReturnProxy, FileLock, SoftFileLease, Timeout

from pcformer.console import say, warn
from pcformer.errors import UserError

PARTIAL_SUFFIX = ".partial"
LEASE_SECONDS = 60.0


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write to a sibling file, which takes the place of `path` once it is whole and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def acquire_lock(path: Path, timeout: float = -1) -> AcquireReturnProxy:
    """A lock that does not outlive its process, however that dies. Raises `Timeout`; by default it waits for ever.

    Some clusters' file systems have no flock. There it is a lease, which runs out once its holder stops renewing it.
    """
    try:
        return FileLock(path, fallback_to_soft=False).acquire(timeout)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
    lost = f"The lock {path} was lost, so another process may be writing there too."
    lease = SoftFileLease(f"{path}.lease", lease_duration=LEASE_SECONDS, on_compromise=lambda _: warn(lost))
    with suppress(Timeout):
        return lease.acquire(0)
    say(f"{path} is taken. If its holder has died, it is free in {LEASE_SECONDS:g} seconds.")
    return lease.acquire(timeout if timeout < 0 else timeout + 1.5 * LEASE_SECONDS)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value, indent=2) + "\n")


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
