"""Which launcher started this process: none, torchrun or SLURM."""

import math
import os
import subprocess

import torch
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from pcformer.config import TrainConfig
from pcformer.console import say
from pcformer.errors import UserError, require


class OneMachine(LightningEnvironment):
    """The environment of a process that no launcher has started, or of one of its workers."""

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
    """Faults of the launch command come first, since no setting can fix them."""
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
