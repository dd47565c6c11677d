"""The loss terms, gradient norm and tokens of the training steps."""

import torch
from torch import Tensor

from pcformer.tasks.model import Counts, Objective
from pcformer.training import distributed

_SCALAR_TERMS = [name for name in Objective._fields if name != "energy_per_layer"]


class StepMetrics:
    """They stay on the device, so that a step needs no host sync."""

    def __init__(self, layers: int, tokens: int, device: torch.device) -> None:
        self.terms = torch.zeros(len(_SCALAR_TERMS) + layers, device=device)
        """This rank's part of the latest step's `Objective`."""
        self.grad_norm = torch.zeros((), device=device)
        self.tokens = torch.tensor(tokens, device=device)
        """Of the whole run, on all ranks."""
        self.targets = torch.zeros_like(self.tokens)
        """Of the optimiser step so far."""
        self.nonfinite_steps = torch.zeros_like(self.tokens)
        """The steps from the first whose loss or gradient was not finite up to the latest."""

    def begin_batch(self, counts: Counts) -> Tensor:
        """Returns the batch's fraction of the step's targets so far. Without `accumulate_grad_batches` that is 1."""
        first = self.targets == 0
        self.tokens += counts.tokens
        self.targets += counts.targets.long()
        fraction = torch.where(first, 1, counts.targets / self.targets.clamp(min=1))
        self.terms.masked_fill_(first, 0).mul_(1 - fraction)
        return fraction

    def add(self, terms: Objective, fraction: Tensor) -> None:
        self.terms += fraction * torch.hstack(terms).detach()

    def end_step(self) -> None:
        self.targets.zero_()
        self.nonfinite_steps += (self.nonfinite_steps > 0) | ~(self.terms.sum() + self.grad_norm).isfinite()

    def read(self) -> dict[str, float]:
        """Collective: call on all ranks."""
        values = distributed.summed(self.terms).tolist()
        layers = [f"free_energy/layer_{index}" for index in range(len(values) - len(_SCALAR_TERMS))]
        names = [*_SCALAR_TERMS, *layers] if layers else ["loss", "task_loss"]
        metrics = {f"train/{name}": value for name, value in zip(names, values, strict=False)}
        return metrics | {"grad_norm": self.grad_norm.item()}
