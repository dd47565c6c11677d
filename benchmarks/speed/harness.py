"""Times contenders in turns. Each lives in its own process, so that its peak memory is its own.

Nothing here imports pcformer, so that a contender may import another version of it.
"""

import multiprocessing
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from unittest import mock

import torch

OPENMP_SPINS = {"GOMP_SPINCOUNT": "300000"}
"""OpenMP's own default, which importing pcformer lowers. It is the faster on an idle machine, so the peers keep it."""


class Turns:
    """A contender's side of the race. The first turn warms up, and does not count."""

    def __init__(self, driver: Connection) -> None:
        self.driver = driver
        self.began: float | None = None
        self.own_seconds: float | None = None
        """Set by a contender that times its own turn."""

    def next(self) -> None:
        """End the running turn, if there is one, and wait for the next."""
        if self.began is not None:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            self.driver.send((self.own_seconds or time.perf_counter() - self.began, _peak_bytes()))
        self.driver.recv()
        self.began = time.perf_counter()

    def __iter__(self) -> Iterator[None]:
        while True:
            yield self.next()


Contender = Callable[[Turns], None]


@dataclass
class Result:
    rates: list[float] = field(default_factory=list)
    peak_bytes: int = 0

    @property
    def median(self) -> float:
        return statistics.median(self.rates)

    def times(self, other: "Result") -> float:
        """The median ratio within a round, which a machine's drift touches less than it does the medians."""
        return statistics.median(mine / theirs for mine, theirs in zip(self.rates, other.rates, strict=True))


def race(contenders: Mapping[str, Contender], work: float, rounds: int, patience: float) -> dict[str, Result]:
    """Let the contenders do `work` one at a time, round after round."""
    with _warmed_up(contenders, patience) as pipes:
        results = {name: Result() for name in pipes}
        for _ in range(rounds):
            for name, result in results.items():
                ((seconds, result.peak_bytes),) = _turn([pipes[name]])
                result.rates.append(work / seconds)
        return results


def side_by_side(twins: Mapping[str, Contender], work: float, rounds: int, patience: float) -> tuple[Result, Result]:
    """The rate of the first contender alone, and that of all together, until the last has finished."""
    alone, together = Result(), Result()
    with _warmed_up(twins, patience) as ready:
        pipes = [ready[name] for name in twins]
        for _ in range(rounds):
            for result, group in (alone, pipes[:1]), (together, pipes):
                result.rates.append(len(group) * work / max(seconds for seconds, _ in _turn(group)))
    return alone, together


def _turn(pipes: Sequence[Connection]) -> list[tuple[float, int]]:
    for pipe in pipes:
        pipe.send("go")
    return [pipe.recv() for pipe in pipes]


@contextmanager
def _warmed_up(contenders: Mapping[str, Contender], patience: float) -> Iterator[dict[str, Connection]]:
    """All warm up at once. One that fails, or takes more than `patience` seconds, is left out."""
    context, pipes, processes = multiprocessing.get_context("spawn"), {}, {}
    try:
        for name, contender in contenders.items():
            pipes[name], theirs = context.Pipe()
            process = context.Process(target=contender, args=(Turns(theirs),))
            with mock.patch.dict(os.environ, {} if name.startswith("pcformer") else OPENMP_SPINS):
                process.start()
            processes[name] = process
            theirs.close()
            pipes[name].send("warm up")
        deadline = time.monotonic() + patience
        for name in contenders:
            if not _answers(pipes[name], deadline):
                print(f"{name} failed or was not ready in time, and is left out.", file=sys.stderr)
                processes[name].kill()
                del pipes[name]
        yield pipes
    finally:
        for process in processes.values():
            process.kill()
            process.join()


def _answers(pipe: Connection, deadline: float) -> bool:
    with suppress(EOFError, ConnectionError):
        return bool(pipe.poll(max(0, deadline - time.monotonic())) and pipe.recv())
    return False


def _peak_bytes() -> int:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
