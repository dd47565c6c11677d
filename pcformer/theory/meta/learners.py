"""What adapts to a task: a function of weights that all tasks share and of each task's own."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pcformer.data.batches import Batch
from pcformer.theory.losses import FlatModel, Loss, Scores


class Learner(ABC):
    weights: Tensor
    """The initial ones. The last `adapted` of them are each task's own."""
    adapted: int
    unit: str
    deviation = 0.1
    """Where the deviations of the task prior and posterior start."""
    tasks_at_once = 1

    @abstractmethod
    def scores(self, shared: Tensor, own: Tensor, batches: Sequence[Batch]) -> Scores:
        """The mean losses of each task, given its row of `own` and its batch of examples."""

    @abstractmethod
    def baselines(self, batches: Sequence[Batch]) -> dict[str, float]: ...

    @abstractmethod
    def named(self, weights: Tensor) -> dict[str, Tensor]: ...

    def in_unit(self, loss: float) -> float:
        return loss


class Regressor(Learner):
    """A ReLU network that adapts its last layer. With no hidden layer it is linear."""

    unit = "min(1, squared error)"
    tasks_at_once = 500

    def __init__(self, hidden: Sequence[int]) -> None:
        layers = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise([2, *hidden, 1]))
        self.model = FlatModel(layers)
        self.weights, self.adapted = self.model.weights, [2, *hidden][-1] + 1
        self.deviation = 0.1 if hidden else 0.3

    def scores(self, shared: Tensor, own: Tensor, batches: Sequence[Batch]) -> Scores:
        x, y = torch.stack([batch.inputs for batch in batches]), torch.stack([batch.targets for batch in batches])
        hidden = list(self.named(F.pad(shared, (0, self.adapted))).values())[:-2]
        for weight, bias in zip(hidden[::2], hidden[1::2], strict=True):
            x = F.linear(x, weight, bias).relu()
        squared = ((x * own[:, None, :-1]).sum(-1) + own[:, -1:] - y).square()
        bounded = squared.nan_to_num(1.0).clamp(max=1).mean(1)
        return Scores(bounded, bounded, squared.mean(1))

    def baselines(self, batches: Sequence[Batch]) -> dict[str, float]:
        return {"predicting zero": torch.stack([b.targets for b in batches]).square().clamp(max=1).mean().item()}

    def named(self, weights: Tensor) -> dict[str, Tensor]:
        return self.model.named(weights)


class Transformer(Learner):
    """A classifier, language model or translator, which adapts all its weights."""

    def __init__(self, model: Any, loss: Loss) -> None:
        self.model, self.loss, self.unit = FlatModel(model), loss, loss.unit
        self.weights, self.adapted = self.model.weights, len(self.model.weights)

    def scores(self, shared: Tensor, own: Tensor, batches: Sequence[Batch]) -> Scores:
        tasks = [self.loss(self.model.logits(w, batch), batch.targets) for w, batch in zip(own, batches, strict=True)]
        return Scores(*(torch.stack([rows.mean() for rows in kind]) for kind in zip(*tasks, strict=True)))

    def baselines(self, batches: Sequence[Batch]) -> dict[str, float]:
        evenly = (torch.ones(len(b.targets), dtype=torch.float64) / len(b.targets) / len(batches) for b in batches)
        return self.loss.baselines(zip(batches, evenly, strict=True))

    def named(self, weights: Tensor) -> dict[str, Tensor]:
        return self.model.named(weights)

    def in_unit(self, loss: float) -> float:
        return self.loss.in_unit(loss)
