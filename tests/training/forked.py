"""Real, killable processes that start in milliseconds: each is forked from a server that has imported the libraries."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Self

PATIENCE_SECONDS = 300

_SERVER = multiprocessing.get_context("forkserver")


class Ending(NamedTuple):
    status: int
    output: str
    """Standard output and standard error."""


class Forked:
    """Calls a function in a session of its own. Leaving the `with` block kills whatever is left of that session."""

    def __init__(self, function: Callable[..., Any], *args: Any, env: Mapping[str, str] | None = None) -> None:
        _SERVER.set_forkserver_preload(["tests.training.preloaded"])
        self._pipe, far_end = _SERVER.Pipe(duplex=False)
        self._process = _SERVER.Process(target=_run, args=(far_end, {**os.environ, **(env or {})}, function, args))
        with far_end:
            self._process.start()
        self._pid: int = self._pipe.recv()
        self._output, self._all_gone = b"", False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.send(signal.SIGKILL, to_all=True)
        self._process.join()
        self._pipe.close()

    def send(self, number: int, to_all: bool = False) -> None:
        """Signal the first process or, as a terminal does, all of them."""
        if self.is_running():
            with suppress(ProcessLookupError):
                (os.killpg if to_all else os.kill)(self._pid, number)

    def is_running(self) -> bool:
        """Whether the process or any of its children still holds its output open."""
        while not self._all_gone and self._pipe.poll():
            chunk = os.read(self._pipe.fileno(), 65536)
            self._output, self._all_gone = self._output + chunk, not chunk
        return not self._all_gone

    def wait_until(self, condition: Callable[[], object]) -> None:
        """Returns early if the processes end."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.is_running() and not condition():
            if time.monotonic() > deadline:
                raise TimeoutError(f"The process hangs, after printing:\n{self._output.decode()}")
            time.sleep(0.01)

    def wait(self) -> Ending:
        self.wait_until(lambda: False)
        self._process.join()
        return Ending(self._process.exitcode, self._output.decode())


def run(function: Callable[..., Any], *args: Any, env: Mapping[str, str] | None = None) -> Ending:
    with Forked(function, *args, env=env) as process:
        return process.wait()


def _run(pipe: Connection, env: dict[str, str], function: Callable[..., Any], args: tuple) -> None:
    from pcformer.training import workers

    os.setsid()
    os.environ.clear()
    os.environ.update(env)
    workers.START_METHOD = "fork"  # Safe until this process has used threads, a GPU or FSDP.
    pipe.send(os.getpid())
    for stream in 1, 2:
        os.dup2(pipe.fileno(), stream)
    pipe.close()
    function(*args)
