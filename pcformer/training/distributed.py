"""Several processes: who starts them, how they agree, and FSDP2. Each function also works in a single process."""

import os
from copy import deepcopy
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
from pcformer.errors import UserError, require
from pcformer.model import PredictiveDecoderLayer
from pcformer.tasks.model import TaskModel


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
        _check_shape(config, "torchrun", int(os.environ["WORLD_SIZE"]), int(os.environ["GROUP_WORLD_SIZE"]))
        return TorchElasticEnvironment()
    if srun_tasks > 1:
        _check_shape(config, "srun", srun_tasks, int(os.environ["SLURM_STEP_NUM_NODES"]))
        try:
            cluster = SLURMEnvironment(auto_requeue=False)
            cluster.validate_settings(config.devices, config.nodes)
        except (RuntimeError, ValueError) as error:
            raise UserError(str(error)) from None
        return cluster
    require(config.nodes == 1, f"train.nodes {config.nodes} needs a launcher; start the run with torchrun or srun.")
    return OneMachine()


def _check_shape(config: TrainConfig, launcher: str, processes: int, nodes: int) -> None:
    require(
        (config.nodes, config.nodes * config.devices) == (nodes, processes),
        f"{launcher} started {processes} processes, but train.nodes is {config.nodes} and train.devices is "
        f"{config.devices}.\nSet --train.nodes {nodes} --train.devices {processes // nodes}.",
    )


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
