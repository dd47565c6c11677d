"""The job runner of `compare`, `sweep`, `probe` and `attack`.

A job stores its result on disk, so the runner holds no state: resuming skips the jobs that are done.
It uses no process pool library. pebble and loky kill a worker before it can save a checkpoint, neither gives each
worker its own GPU, and in loky one worker's death fails every job.
"""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, Literal, Self

from pcformer.console import mentioning_once, say
from pcformer.errors import OutOfMemory, RunInterrupted, RunStopped, UserError, in_one_line, require
from pcformer.threads import keep_to_usable_cores

MAX_WORKERS = 256

# A forked process cannot use CUDA.
_SPAWN = multiprocessing.get_context("spawn")


class Job(ABC):
    """A unit of work that stores its result. It is pickled to go to a worker process."""

    @property
    @abstractmethod
    def name(self) -> str:
        """Jobs of one name are the same job."""

    @abstractmethod
    def is_done(self) -> bool: ...

    @abstractmethod
    def work(self) -> None:
        """Do whatever is left, and write the result."""

    def outcome(self) -> str:
        """A few words on the result."""
        return "done"

    def for_worker(self, shares_device: bool) -> Self:
        """The job, adjusted to run in a worker process."""
        return self


class Runner:
    """Does jobs in this process, or side by side in workers that live until the `with` block ends.

    A worker imports torch once, does one job at a time, and is replaced if it dies.
    """

    def __init__(self, workers: int = 1, accelerator: str = "auto") -> None:
        require(1 <= workers <= MAX_WORKERS, f"--workers must be from 1 to {MAX_WORKERS}, not {workers}.")
        self.allocations = allocate_here(workers, accelerator) if workers > 1 else []
        self.workers: dict[int, _JobProcess] = {}
        self.failures: dict[str, str] = {}
        """What went wrong, by the name of the job. A job that failed is not tried again by this runner."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """A worker that is training saves a checkpoint before it ends."""
        for worker in self.workers.values():
            worker.stop()
        for worker in self.workers.values():
            worker.process.join()

    def run(self, stage: str, jobs: Iterable[Job], alone: bool = False) -> None:
        """Do the jobs that are not done; if `alone`, one at a time. A failure stops no other job, but a signal does."""
        distinct = {job.name: job for job in jobs}
        left = [job for name, job in distinct.items() if name not in self.failures and not job.is_done()]
        say(f"{stage[:1].upper()}{stage[1:]}: {len(left)} of {len(distinct)} jobs to do.")
        allocations = self.allocations[:1] if alone else self.allocations[: len(left)]
        ends = self._in_workers(left, allocations) if allocations else ((job, _attempt(job)) for job in left)
        out_of_memory = []
        for number, (job, failure) in enumerate(ends, 1):
            if failure and failure.kind == "interrupted":
                raise RunInterrupted(f"{failure.message}\nThe same command resumes, and keeps the jobs that are done.")
            if failure and failure.kind == "out of memory" and len(allocations) > 1:
                out_of_memory.append(job)
            elif failure:
                self.failures[job.name] = failure.message
            say(f"[{number}/{len(left)}] {job.name}: {f'failed. {failure.message}' if failure else job.outcome()}")
        if out_of_memory:
            self.run("again, one at a time, since memory ran out (lower --workers)", out_of_memory, alone=True)

    def _in_workers(
        self, jobs: Sequence[Job], allocations: Sequence["Allocation"]
    ) -> Iterator[tuple[Job, "_Failure | None"]]:
        """Yield each job as it ends."""
        devices = [allocation.gpu for allocation in allocations]
        waiting, idle = deque(jobs), deque(range(len(allocations)))
        busy: dict[Any, tuple[int, Job]] = {}
        while waiting or busy:
            while waiting and idle:
                slot, job = idle.popleft(), waiting.popleft()
                if slot not in self.workers or not self.workers[slot].process.is_alive():
                    self.workers[slot] = _JobProcess(allocations[slot])
                self.workers[slot].submit(job.for_worker(shares_device=devices.count(devices[slot]) > 1))
                busy[self.workers[slot].connection] = slot, job
            for connection in wait(list(busy)):
                slot, job = busy.pop(connection)
                idle.append(slot)
                yield job, self.workers[slot].answer()


def stop_if_any(failures: dict[str, str]) -> None:
    if failures:
        raise RunStopped(f"{len(failures)} of the jobs failed. The same command retries them, and keeps the others.")


@dataclass(frozen=True)
class Allocation:
    """A worker's share of the machine."""

    gpu: str | None
    threads: int


def allocate(workers: int, gpus: Sequence[str], threads: int) -> list[Allocation]:
    """Assigns the GPUs round-robin, and divides the threads equally."""
    share = max(1, threads // workers)
    return [Allocation(gpus[index % len(gpus)] if gpus else None, share) for index in range(workers)]


def allocate_here(workers: int, accelerator: str) -> list[Allocation]:
    import torch

    keep_to_usable_cores()
    count = torch.cuda.device_count() if accelerator in ("auto", "cuda") else 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",")[:count] if visible else [str(index) for index in range(count)]
    return allocate(workers, gpus, torch.get_num_threads())


@dataclass(frozen=True)
class _Failure:
    kind: Literal["interrupted", "out of memory", "stopped", "crashed"]
    """A worker that crashed is replaced, since its CUDA context may be broken."""
    message: str


def _attempt(job: Job) -> _Failure | None:
    try:
        job.work()
    except RunInterrupted as error:
        return _Failure("interrupted", str(error).splitlines()[0])
    except (RunStopped, UserError) as error:
        return _Failure("out of memory" if isinstance(error, OutOfMemory) else "stopped", str(error).splitlines()[0])
    except Exception as error:
        traceback.print_exc()
        return _Failure("crashed", f"{type(error).__name__}: {error}".splitlines()[0])
    return None


class _JobProcess:
    def __init__(self, allocation: Allocation) -> None:
        self.connection, theirs = _SPAWN.Pipe()
        self.process = _SPAWN.Process(target=_serve, args=(theirs, allocation))
        self.process.start()
        theirs.close()

    def submit(self, job: Job) -> None:
        try:
            packed = pickle.dumps(job)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            cure = "Define your classes at the top level of a module, or use one worker."
            raise UserError(f"{job.name} cannot be sent to a worker: {in_one_line(error)}\n{cure}") from None
        with suppress(ConnectionError):  # A worker that has just died is noticed when its answer is read.
            self.connection.send_bytes(packed)

    def answer(self) -> _Failure | None:
        try:
            failure = self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            failure = _Failure("crashed", _death(self.process.exitcode or 0))
        if failure and failure.kind == "crashed":
            self.stop()
            self.process.join()
        return failure

    def stop(self) -> None:
        self.connection.close()
        self.process.terminate()


def _death(exit_code: int) -> str:
    if exit_code >= 0:
        return f"Its process exited with status {exit_code}."
    name = signal.Signals(-exit_code).name  # Windows has no signal.SIGKILL.
    return f"Its process died of {name}." + (" If memory ran out, lower --workers." if name == "SIGKILL" else "")


def _serve(connection: Connection, allocation: Allocation) -> None:
    # Ctrl-C reaches every process of the group. Only the parent handles it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    os.environ["OMP_NUM_THREADS"] = str(allocation.threads)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(allocation.threads))
    if allocation.gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = allocation.gpu
    if torch := sys.modules.get("torch"):  # The user's script has imported it, before the variable was set.
        torch.set_num_threads(allocation.threads)
    with suppress(EOFError, ConnectionError), mentioning_once():
        while True:
            connection.send(_attempt(connection.recv()))
            if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():  # Others may need the memory.
                gc.collect()
                torch.cuda.empty_cache()


def _stop_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
