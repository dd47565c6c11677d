"""Worker processes for several devices on one machine, where no launcher has started them."""

import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from pcformer.console import say
from pcformer.errors import RunStopped, UserError
from pcformer.training.cluster import OneMachine
from pcformer.training.signals import SIGNALS

START_METHOD = "spawn"
GRACE_SECONDS = 60

_GUARD_ADVICE = '\nWorkers import the script that defines your classes: call fit under `if __name__ == "__main__":`.'


def pack(work: Callable[[OneMachine], None]) -> bytes:
    try:
        return pickle.dumps(work)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UserError(
            f"On several devices, `layer`, `data` and `callbacks` are pickled, which failed: {error}\n"
            "Define their classes at the top level of a module, or start the script with torchrun."
        ) from None


@contextmanager
def workers(work: bytes, world_size: int, device: torch.device) -> Iterator[None]:
    """Be rank 0 of a process group whose other ranks run the packed `work`, and live no longer than this one.

    Lightning's launcher reruns the user's whole command, which fails in a notebook or a sweep. torch's `elastic_launch`
    runs rank 0 in a child too, so the caller's callbacks would never see the run, and it reruns an unguarded script.
    """
    with ExitStack() as cleanup:
        cleanup.enter_context(_sharing_cores(world_size))
        rendezvous = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="pcformer-")), "store").as_uri()
        started: list[_Worker] = []
        cleanup.callback(lambda: dist.is_initialized() and dist.destroy_process_group())
        for rank in range(1, world_size):
            started.append(_Worker(rank, world_size, device.type, rendezvous, needs_script=b"__main__" in work))
            cleanup.callback(started[-1].kill)
        cleanup.enter_context(_watching(started))
        for worker in started:
            worker.hand_over(work)
        _join(0, world_size, device.type, rendezvous)
        try:
            yield
        except RuntimeError:  # Among others, what gloo raises when a rank has gone.
            gone = wait([worker.pipe for worker in started], timeout=1)
            if lost := [worker for worker in started if worker.pipe in gone]:
                raise RunStopped(lost[0].failure()) from None
            raise
        dist.destroy_process_group()
        for worker in started:
            worker.process.join(GRACE_SECONDS)


class _Worker:
    def __init__(self, rank: int, world_size: int, device_type: str, rendezvous: str, needs_script: bool) -> None:
        context: Any = multiprocessing.get_context(START_METHOD)
        self.rank, self.needs_script = rank, needs_script
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(far_end, rank, world_size, device_type, rendezvous))
        with far_end, _blocking_signals(), nullcontext() if needs_script else _hiding_script():
            self.process.start()

    def hand_over(self, work: bytes) -> None:
        """Returns once the worker has unpacked it."""
        try:
            self.pipe.send(work)
            fault = self.pipe.recv()
        except (EOFError, OSError):
            fault = self.failure() + (_GUARD_ADVICE if self.needs_script else "")
        if fault:
            raise RunStopped(fault)

    def failure(self) -> str:
        """Why the worker ended."""
        with suppress(EOFError, OSError):
            return self.pipe.recv()
        self.process.join()
        code = self.process.exitcode
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with status {code}"
        return f"The process of rank {self.rank} {how}. The same command resumes the run."

    def kill(self) -> None:
        self.process.kill()
        self.process.join()


def _serve(pipe: Connection, rank: int, world_size: int, device_type: str, rendezvous: str) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    for number in SIGNALS:  # Rank 0 handles them until `work` installs its handlers.
        signal.signal(number, signal.SIG_IGN)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    try:
        work = pickle.loads(pipe.recv())
        pipe.send(None)
        _join(rank, world_size, device_type, rendezvous)
        work(OneMachine(rank))
        dist.destroy_process_group()
    except Exception as error:
        known = isinstance(error, UserError | RunStopped)
        with suppress(OSError):
            pipe.send(str(error) if known else f"The process of rank {rank} failed.\n{traceback.format_exc().strip()}")
        os._exit(1)  # An orderly exit could wait for ever in the process group.


def _join(rank: int, world_size: int, device_type: str, rendezvous: str) -> None:
    device = torch.device(device_type, rank) if device_type == "cuda" else None
    backend = dist.get_default_backend_for_device(device_type)
    dist.init_process_group(backend, init_method=rendezvous, rank=rank, world_size=world_size, device_id=device)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


@contextmanager
def _watching(started: list[_Worker]) -> Iterator[None]:
    """NCCL does not notice that a rank has gone, and waits where no exception can reach it."""
    done = threading.Event()

    def watch() -> None:
        gone = wait([worker.process.sentinel for worker in started])
        lost = next(worker for worker in started if worker.process.sentinel in gone)
        if not done.wait(GRACE_SECONDS) and lost.process.exitcode:
            say(lost.failure())
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


@contextmanager
def _blocking_signals() -> Iterator[None]:
    """A worker inherits the block, so that no signal ends it while it starts. Windows cannot block signals."""
    with ExitStack() as cleanup:
        if hasattr(signal, "pthread_sigmask"):
            resource_tracker.ensure_running()  # Starting it would unblock the signals.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
            cleanup.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        yield


@contextmanager
def _hiding_script() -> Iterator[None]:
    """A new process would import the user's script, and so run it again."""
    script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script


@contextmanager
def _sharing_cores(world_size: int) -> Iterator[None]:
    """Each process would otherwise start a thread for every core."""
    if "OMP_NUM_THREADS" in os.environ:
        yield
        return
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads // world_size))
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    try:
        yield
    finally:
        del os.environ["OMP_NUM_THREADS"]
        torch.set_num_threads(threads)
