"""What the training step asks of a learning rule, and the usual one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from torch import Tensor

from pcformer.data.batches import Batch
from pcformer.tasks.model import Losses, Objective, TaskModel

Criterion = Callable[[Losses], Objective]
"""A micro-batch's share of the optimiser step's objective."""


class LearningRule(ABC):
    """Turns a micro-batch into gradients. Accumulation, clipping, the optimiser and devices are the trainer's."""

    capturable = False
    """Whether a step can be replayed as a CUDA graph."""

    @abstractmethod
    def __call__(self, model: TaskModel, batch: Batch, criterion: Criterion) -> Objective:
        """The objective of the plain forward pass. One `backward` on its `loss` gives this rule's gradients."""

    def end_step(self, all_reduce: Callable[[Tensor], Tensor]) -> None:  # noqa: B027
        """Follows each optimiser step. Collective: `all_reduce` returns a tensor's sum over the ranks."""

    def metrics(self) -> dict[str, float]:
        """Of the latest step, logged as `train/NAME`."""
        return {}

    def validation_metrics(self, model: TaskModel, batch: Batch, criterion: Criterion) -> dict[str, float]:
        """Of one validation batch, logged as `valid/NAME`. It changes no state, and may run under `no_grad`."""
        return {}

    def flops_factor(self, model: TaskModel) -> float:
        """A step's FLOPs as a multiple of backprop's."""
        return 1.0

    def state_dict(self) -> dict[str, Any]:
        """Plain values, which checkpoints store."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        pass


class Backprop(LearningRule):
    capturable = True

    def __call__(self, model: TaskModel, batch: Batch, criterion: Criterion) -> Objective:
        return criterion(model(batch))
