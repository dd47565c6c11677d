"""Several processes: who starts them, how they agree, and FSDP2. Each function also works in a single process."""

import math
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from copy import deepcopy
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, distribute_tensor

from pcformer.config import TrainConfig
from pcformer.console import say
from pcformer.errors import RunStopped, UserError, require
from pcformer.model import PredictiveDecoderLayer
from pcformer.tasks.model import TaskModel

SIGNAL_NAMES = "SIGINT", "SIGTERM", "SIGUSR1"
SIGNALS = [number for number in signal.Signals if number.name in SIGNAL_NAMES]

T = TypeVar("T")


def several() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def summed(tensor: Tensor) -> Tensor:
    if not several():
        return tensor
    total = tensor.clone()
    dist.all_reduce(total)
    return total


def largest(number: int, device: torch.device) -> int:
    if not several():
        return number
    tensor = torch.tensor(number, device=device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return int(tensor)


def gathered(value: T) -> list[T]:
    if not several():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def sharded_copy(model: TaskModel, mesh: DeviceMesh) -> TaskModel:
    copy = deepcopy(model)
    for layer in [module for module in copy.modules() if isinstance(module, PredictiveDecoderLayer)]:
        fully_shard(layer, mesh=mesh)
    fully_shard(copy, mesh=mesh, reshard_after_forward=True)
    register_fsdp_forward_method(copy, "propose")
    return copy


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor. If it is sharded, every rank has to ask at once."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, as a view."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def local_part(full: Tensor, like: Tensor) -> Tensor:
    """The part of `full` that matches this rank's part of `like`. Needs no communication."""
    if not isinstance(like, DTensor):
        return full
    return distribute_tensor(full, like.device_mesh, like.placements, src_data_rank=None).to_local()


class OneMachine(LightningEnvironment):
    """The place of a process that no launcher has started, or of one of its workers."""

    creates_processes_externally = True

    def __init__(self, rank: int = 0) -> None:
        super().__init__()
        self._global_rank = rank

    def local_rank(self) -> int:
        return self._global_rank

    def node_rank(self) -> int:
        return 0


def find_cluster(config: TrainConfig) -> ClusterEnvironment:
    """Refuses settings that do not match the launch, since the ranks would wait for each other for half an hour."""
    # A batch script has SLURM_NTASKS too, but only srun starts a step.
    srun_tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    if TorchElasticEnvironment.detect():
        processes, nodes = int(os.environ["WORLD_SIZE"]), int(os.environ["GROUP_WORLD_SIZE"])
        _check_launch(config, "torchrun", processes, nodes, cure_for_gpus="Lower --nproc-per-node")
        return TorchElasticEnvironment()
    if srun_tasks > 1:
        nodes = int(os.environ["SLURM_STEP_NUM_NODES"])
        per_node = math.ceil(srun_tasks / nodes)
        require(
            os.environ.get("SLURM_NTASKS_PER_NODE") == str(per_node),
            f"srun started {srun_tasks} tasks, and has to be told how many go on each node.\n"
            f"Give it --nodes={nodes} --ntasks-per-node={per_node} in place of --ntasks.",
        )
        cure = f"Each task needs to see them all: use --gpus-per-node={per_node}, not --gpus-per-task or --gpu-bind"
        _check_launch(config, "srun", srun_tasks, nodes, cure_for_gpus=cure)
        try:
            cluster = SLURMEnvironment(auto_requeue=False)
            cluster.validate_settings(config.devices, config.nodes)
        except (RuntimeError, ValueError) as error:
            raise UserError(str(error)) from None
        return cluster
    require(config.nodes == 1, f"train.nodes {config.nodes} needs a launcher; start the run with torchrun or srun.")
    return OneMachine()


def _check_launch(config: TrainConfig, launcher: str, processes: int, nodes: int, cure_for_gpus: str) -> None:
    """First what no setting of ours can mend, so that one piece of advice never leads back to another."""
    per_node, gpus = processes // nodes, torch.cuda.device_count() if config.accelerator in ("auto", "cuda") else 0
    require(
        processes % nodes == 0,
        f"{launcher} started {processes} processes on {nodes} nodes; start the same number on each.",
    )
    require(
        not 0 < gpus < per_node,
        f"{launcher} started {per_node} processes on each node, but the number of GPUs that this one sees is {gpus}.\n"
        f"{cure_for_gpus}.",
    )
    require(
        (config.nodes, config.nodes * config.devices) == (nodes, processes),
        f"{launcher} started {processes} processes, but train.nodes is {config.nodes} and train.devices is "
        f"{config.devices}.\nSet --train.nodes {nodes} --train.devices {per_node}.",
    )


def requeue_if_warned(reason: str | None) -> None:
    """Under SLURM, SIGUSR1 warns of the time limit: put the job back in the queue, where it will resume."""
    job = os.environ.get("SLURM_JOB_ID")
    if reason != "SIGUSR1" or not job:
        return
    if "SLURM_ARRAY_JOB_ID" in os.environ:  # One task's own id is also the id of the whole array.
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        subprocess.run(["scontrol", "requeue", job], check=True)
        say(f"Requeued SLURM job {job}.")
    except (OSError, subprocess.CalledProcessError) as error:
        say(f"Could not requeue SLURM job {job} ({error}); submit it again.")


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

    Lightning's launcher runs the user's whole command again instead. That fails in a notebook or a sweep, and when a
    child dies it kills the first process without a word.
    """
    with ExitStack() as cleanup:
        cleanup.enter_context(_sharing_cores(world_size))
        meeting = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="pcformer-")), "store").as_uri()
        team: list[_Worker] = []
        cleanup.callback(lambda: dist.is_initialized() and dist.destroy_process_group())
        for rank in range(1, world_size):
            team.append(_Worker(rank, world_size, device.type, meeting, needs_script=b"__main__" in work))
            cleanup.callback(team[-1].kill)
        cleanup.enter_context(_watching(team))
        for worker in team:
            worker.hand_over(work)
        _join(0, world_size, device.type, meeting)
        try:
            yield
        except RuntimeError:  # Among others, what gloo raises when a rank has gone.
            gone = wait([worker.pipe for worker in team], timeout=1)
            if lost := [worker for worker in team if worker.pipe in gone]:
                raise RunStopped(lost[0].fate()) from None
            raise
        dist.destroy_process_group()
        for worker in team:
            worker.process.join(GRACE_SECONDS)


class _Worker:
    def __init__(self, rank: int, world_size: int, device_type: str, meeting: str, needs_script: bool) -> None:
        context: Any = multiprocessing.get_context(START_METHOD)
        self.rank, self.needs_script = rank, needs_script
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(far_end, rank, world_size, device_type, meeting))
        with far_end, _blocking_signals(), nullcontext() if needs_script else _hiding_script():
            self.process.start()

    def hand_over(self, work: bytes) -> None:
        """Returns once the worker has unpacked it."""
        try:
            self.pipe.send(work)
            fault = self.pipe.recv()
        except (EOFError, OSError):
            fault = self.fate() + (_GUARD_ADVICE if self.needs_script else "")
        if fault:
            raise RunStopped(fault)

    def fate(self) -> str:
        """What became of a worker that has failed."""
        with suppress(EOFError, OSError):
            return self.pipe.recv()
        self.process.join()
        code = self.process.exitcode
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with status {code}"
        return f"The process of rank {self.rank} {how}. The same command resumes the run."

    def kill(self) -> None:
        self.process.kill()
        self.process.join()


def _serve(pipe: Connection, rank: int, world_size: int, device_type: str, meeting: str) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    for number in SIGNALS:  # Until the work listens to them, they are the first process's business.
        signal.signal(number, signal.SIG_IGN)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    try:
        work = pickle.loads(pipe.recv())
        pipe.send(None)
        _join(rank, world_size, device_type, meeting)
        work(OneMachine(rank))
        dist.destroy_process_group()
    except Exception as error:
        known = isinstance(error, UserError | RunStopped)
        with suppress(OSError):
            pipe.send(str(error) if known else f"The process of rank {rank} failed.\n{traceback.format_exc().strip()}")
        os._exit(1)  # An orderly exit could wait for ever in the process group.


def _join(rank: int, world_size: int, device_type: str, meeting: str) -> None:
    device = torch.device(device_type, rank) if device_type == "cuda" else None
    backend = dist.get_default_backend_for_device(device_type)
    dist.init_process_group(backend, init_method=meeting, rank=rank, world_size=world_size, device_id=device)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


@contextmanager
def _watching(team: list[_Worker]) -> Iterator[None]:
    """NCCL does not notice that a rank has gone, and waits where no exception can reach it."""
    done = threading.Event()

    def watch() -> None:
        gone = wait([worker.process.sentinel for worker in team])
        lost = next(worker for worker in team if worker.process.sentinel in gone)
        if not done.wait(GRACE_SECONDS) and lost.process.exitcode:
            say(lost.fate())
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
