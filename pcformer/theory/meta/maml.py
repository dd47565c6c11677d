"""The meta-parameters phi, and how they adapt to a task."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from pcformer.data.batches import Batch
from pcformer.theory.arithmetic import standard_kl
from pcformer.theory.losses import Scores
from pcformer.theory.meta.learners import Learner
from pcformer.theory.options import Plan


def initial_phi(learner: Learner, prior: float | None = None, posterior: float | None = None) -> Tensor:
    """The weights, then the log deviations of the task prior, then those of the task posterior."""
    logs = (learner.weights.new_full((learner.adapted,), math.log(s or learner.deviation)) for s in (prior, posterior))
    return torch.cat([learner.weights, *logs])


@dataclass(frozen=True)
class MetaLearner:
    """On each task, P = N(start, prior deviation^2) and Q = N(adapted weights, posterior deviation^2)."""

    learner: Learner
    phi: Tensor
    plan: Plan

    @property
    def parts(self) -> tuple[Tensor, ...]:
        """The shared weights, the start of adaptation, and the two log deviations."""
        adapted = self.learner.adapted
        return self.phi.split([len(self.phi) - 3 * adapted, adapted, adapted, adapted])

    def unadapted(self, tasks: int) -> Tensor:
        return self.parts[1].expand(tasks, -1)

    def adapt(self, supports: Sequence[Batch]) -> Tensor:
        """(tasks, adapted): w <- w - rate * grad loss(w), from the start. Nothing is changed in place.

        Gradients reach phi through the steps; to first order, they treat each step's gradient as a constant.
        """
        own, learning = self.unadapted(len(supports)), torch.is_grad_enabled() and self.phi.requires_grad
        second_order = learning and self.plan.second_order
        # The fused attention kernels have no second derivative.
        with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH) if second_order else nullcontext():
            for _ in range(self.plan.inner_steps):
                at = own if second_order else own.detach().requires_grad_()
                [gradient] = torch.autograd.grad(self.scores(at, supports).plain.sum(), at, create_graph=second_order)
                own = own - self.plan.inner_rate * gradient
        return own if learning else own.detach()

    def scores(self, own: Tensor, batches: Sequence[Batch]) -> Scores:
        return self.learner.scores(self.parts[0], own, batches)

    def draw(self, means: Tensor, generator: torch.Generator) -> Tensor:
        noise = torch.randn(means.shape, generator=generator, device=means.device, dtype=means.dtype)
        return means + self.parts[3].exp() * noise

    def task_kl(self, means: Tensor) -> Tensor:
        """(tasks,): KL(Q, P), in the precision and on the device of `means`."""
        _, start, log_prior, log_posterior = (part.to(means) for part in self.parts)
        return standard_kl((means - start) / log_prior.exp(), log_posterior - log_prior).sum(-1)
