"""Muon for the layers' matrices, AdamW for the rest, and the schedules of learning rate, beta and teacher forcing."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from pcformer.config import Config, TrainConfig
from pcformer.kernels.matmul import matmul, suits_onednn
from pcformer.model import ErrorPath, PredictiveDecoderLayer
from pcformer.training.distributed import local, local_part, whole

ADAM_BETA2 = 0.95
MUON_MOMENTUM = 0.95


class MuonAdamW(torch.optim.Optimizer):
    """Learning rates and step counts are device tensors, so a step needs no host sync and fits in a CUDA graph."""

    def __init__(
        self, model: nn.Module, config: TrainConfig, new_parts: Collection[str] = (), bf16: bool = False
    ) -> None:
        """`bf16` says that the run's matmuls are in bf16, and so may Muon's be."""
        super().__init__(_parameter_groups(model, config, new_parts), defaults={"capturable": True})
        self.beta1, self.bf16 = config.adam_beta1, bf16
        for group in self.param_groups:
            device = group["params"][0].device
            group["lr"] = torch.tensor(group["peak_lr"], device=device)
            for parameter in group["params"]:
                state = self.state[parameter] = {"momentum": torch.zeros_like(parameter)}
                if not group["muon"]:
                    state |= {"variance": torch.zeros_like(parameter), "step": torch.zeros((), device=device)}

    def set_lr_factor(self, factor: float) -> None:
        for group in self.param_groups:
            group["lr"].fill_(factor * group["peak_lr"])

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            result = None if closure is None else closure()
        for group in self.param_groups:
            if parameters := [parameter for parameter in group["params"] if parameter.grad is not None]:
                (self._muon if group["muon"] else self._adamw)(parameters, group["lr"], group["weight_decay"])
        return result

    def named_state(self) -> dict[str, Tensor]:
        """The state by parameter name, which does not depend on how the model is spread over devices."""
        return {
            f"{name}/{kind}": tensor
            for group in self.param_groups
            for name, parameter in zip(group["param_names"], group["params"], strict=True)
            for kind, tensor in self.state[parameter].items()
        }

    @torch.no_grad()
    def load_named_state(self, saved: Mapping[str, Tensor]) -> None:
        for name, tensor in self.named_state().items():
            local(tensor).copy_(local_part(saved[name], like=tensor))

    def _local_state(self, parameters: list[Any], kind: str) -> list[Tensor]:
        return [local(self.state[parameter][kind]) for parameter in parameters]

    def _adamw(self, parameters: list[Any], lr: Tensor, weight_decay: float) -> None:
        adamw(
            [local(parameter) for parameter in parameters],
            [local(parameter.grad) for parameter in parameters],
            self._local_state(parameters, "momentum"),
            self._local_state(parameters, "variance"),
            [],
            self._local_state(parameters, "step"),
            fused=True,
            amsgrad=False,
            beta1=self.beta1,
            beta2=ADAM_BETA2,
            lr=lr,
            weight_decay=weight_decay,
            eps=1e-8,
            maximize=False,
        )

    def _muon(self, parameters: list[Any], lr: Tensor, weight_decay: float) -> None:
        """W -= lr * (decay * W + 0.2 * sqrt(larger side) * orthogonalise(Nesterov momentum)), for one shape of W."""
        weights, gradients = [local(p) for p in parameters], [local(p.grad) for p in parameters]
        momenta = self._local_state(parameters, "momentum")
        torch._foreach_lerp_(momenta, gradients, 1 - MUON_MOMENTUM)
        torch._foreach_lerp_(gradients, momenta, MUON_MOMENTUM)
        stacked = torch.stack([whole(parameter.grad) for parameter in parameters])
        directions = orthogonalise(stacked.bfloat16() if self.bf16 else stacked)
        updates = directions.to(weights[0].dtype) * (0.2 * max(parameters[0].shape) ** 0.5 * lr)
        torch._foreach_mul_(weights, 1 - lr * weight_decay)
        torch._foreach_sub_(weights, [local_part(u, like=p) for u, p in zip(updates, parameters, strict=True)])


def _parameter_groups(model: nn.Module, config: TrainConfig, new_parts: Collection[str]) -> list[dict[str, Any]]:
    """One group for each learning rate and algorithm. Muon's are also split by shape, so that they can be stacked."""
    layers = [module for module in model.modules() if isinstance(module, PredictiveDecoderLayer | ErrorPath)]
    layer_matrices = {id(part.weight) for layer in layers for part in layer.modules() if isinstance(part, nn.Linear)}
    groups = defaultdict(list)
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        muon = config.optimizer == "muon" and id(parameter) in layer_matrices
        lr = config.new_parts_lr if config.new_parts_lr and name in new_parts else config.lr
        lr *= config.adamw_lr_ratio if config.optimizer == "muon" and not muon else 1
        decay = config.weight_decay if parameter.ndim > 1 else 0.0
        groups[muon, lr, decay, parameter.shape if muon else None].append((name, parameter))
    return [
        {"params": named, "muon": muon, "peak_lr": lr, "weight_decay": decay}
        for (muon, lr, decay, _), named in groups.items()
    ]


STEPS = 5
COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_OBLONG_FROM = 2


def orthogonalise(matrices: Tensor) -> Tensor:
    """X <- P(X X^T) X, five times, with P(A) = a + b A + c A^2, for each matrix in a stack."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    # bf16 is precise enough, but a CPU without it emulates it 50 times more slowly than it runs float32.
    x = matrices.bfloat16() if matrices.is_cuda and torch.cuda.is_bf16_supported(False) else matrices
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    if x.dtype != torch.bfloat16 and x.shape[2] >= _OBLONG_FROM * x.shape[1]:
        return matmul(_all_steps(matmul(x, x.mT)), x)
    for _ in range(STEPS):
        x = matmul(_polynomial(matmul(x, x.mT)), x)
    return x


def _all_steps(gram: Tensor) -> Tensor:
    """The product of every step's P, from A <- P A P alone: all on the short side, but too inexact in bf16."""
    steps = step = _polynomial(gram)
    for _ in range(STEPS - 1):
        gram = matmul(matmul(step, gram), step)
        step = _polynomial(gram)
        steps = matmul(step, steps)
    return steps


def _polynomial(gram: Tensor) -> Tensor:
    a, b, c = COEFFICIENTS
    if suits_onednn(gram[0], gram[0]):
        polynomial = matmul(gram, gram).mul_(c).add_(gram, alpha=b)
    else:
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    polynomial.diagonal(dim1=1, dim2=2).add_(a)
    return polynomial


class SchedulePoint(NamedTuple):
    lr_factor: float
    """The learning rate as a share of its peak."""
    beta: float
    teacher_forcing: float


class Schedule:
    """`length` is the run's length at its first start. Later steps keep the final stage and learning rate."""

    def __init__(self, config: Config, length: int | None = None) -> None:
        self.train, self.objective, self.stages = config.train, config.objective, config.curriculum.stages
        self.trains_free_energy = not config.model.errors_at_output
        self.length = length or config.train.steps
        *shares, total = accumulate(stage.share for stage in self.stages)
        self.stage_starts = [0, *(round(self.length * share / total) for share in shares)]

    def at(self, step: int) -> SchedulePoint:
        """The values for the update that follows `step` finished ones."""
        stage = bisect_right(self.stage_starts, step) - 1
        return SchedulePoint(self._lr_factor(step), self._beta(step, stage), self.stages[stage].teacher_forcing)

    def _lr_factor(self, step: int) -> float:
        update, warmup = min(step + 1, self.length), self.train.warmup
        if update <= warmup:
            return min(1, (step + 1) / max(1, warmup))
        if self.train.decay == "inverse_sqrt":
            return math.sqrt(max(1, warmup) / update)
        done = (update - warmup) / (self.length - warmup)
        left = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[self.train.decay]
        return self.train.final_lr_ratio + (1 - self.train.final_lr_ratio) * left

    def _beta(self, step: int, current_stage: int) -> float:
        """beta_0 * max(floor, gamma^steps), counting from the last stage that set its own beta_0."""
        beta, start = self.objective.beta, 0
        for stage, stage_start in zip(self.stages[: current_stage + 1], self.stage_starts, strict=False):
            if stage.beta is not None:
                beta, start = stage.beta, stage_start
        return self.trains_free_energy * beta * max(self.objective.floor, self.objective.gamma ** (step - start))
