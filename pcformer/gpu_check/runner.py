"""Runs checks in a process that is replaced after a failure, since one CUDA error spoils all later work in it."""

import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from pcformer.errors import in_one_line

Checks = Mapping[str, Callable[[], Any]]


class CheckResult(NamedTuple):
    name: str
    passed: bool
    finding: Any
    """What the check returned, or else why it failed."""
    seconds: float


def run_checks(checks: Checks, seconds_each: float, seconds_in_all: float) -> Iterator[CheckResult]:
    """One result for each check, in order, whether it returns, raises, crashes or hangs."""
    context, left, deadline = multiprocessing.get_context("spawn"), dict(checks), time.monotonic() + seconds_in_all
    while left and time.monotonic() < deadline:
        ours, theirs = context.Pipe(duplex=False)
        worker = context.Process(target=_work, args=(left, theirs))
        worker.start()
        theirs.close()
        try:
            for name in list(left):
                del left[name]
                yield (result := _awaited(name, ours, min(seconds_each, max(0, deadline - time.monotonic()))))
                if not result.passed:
                    break
        finally:
            worker.kill()
            worker.join()
    yield from (CheckResult(name, False, "no time was left for it", 0.0) for name in left)


def _awaited(name: str, pipe: Connection, patience: float) -> CheckResult:
    began = time.monotonic()
    try:
        passed, finding = pipe.recv() if pipe.poll(patience) else (False, "it took too long, and was stopped")
    except EOFError:
        passed, finding = False, "its process crashed"
    return CheckResult(name, passed, finding, time.monotonic() - began)


def _work(checks: Checks, pipe: Connection) -> None:
    for check in checks.values():
        try:
            pipe.send((True, check()))
        except Exception as error:
            traceback.print_exc()
            pipe.send((False, f"{type(error).__name__}: {in_one_line(error):.200}"))
            return
