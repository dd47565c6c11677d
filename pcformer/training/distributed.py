"""Collectives and FSDP2. Each function also works in a single process."""

from copy import deepcopy
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, distribute_tensor

from pcformer.model import PredictiveDecoderLayer
from pcformer.tasks.model import TaskModel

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
    """All of a tensor. Collective if it is sharded: call on all ranks."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, as a view."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def local_part(full: Tensor, like: Tensor) -> Tensor:
    """The part of `full` that matches this rank's part of `like`. Needs no communication."""
    if not isinstance(like, DTensor):
        return full
    return distribute_tensor(full, like.device_mesh, like.placements, src_data_rank=None).to_local()
