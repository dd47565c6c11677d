"""The meta-parameters phi: how they adapt to a task, are trained on their bound, and are measured."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from pcformer.console import progress
from pcformer.data.batches import Batch
from pcformer.theory.arithmetic import relaxed_kl_inverse, standard_kl, two_level_complexities
from pcformer.theory.families import BaseLearner, Episode, TaskFamily, sample_from
from pcformer.theory.losses import RowLosses
from pcformer.theory.options import MetaOptions, Plan

HYPER_DEVIATION = 0.05
HEURISTIC_KL_WEIGHT = 0.01


def initial_phi(learner: BaseLearner, prior: float | None = None, posterior: float | None = None) -> Tensor:
    """The weights, then the log deviations of the task prior, then those of the task posterior."""
    weights = learner.model.weights
    logs = (weights.new_full((learner.adapted,), math.log(s or learner.deviation)) for s in (prior, posterior))
    return torch.cat([weights, *logs])


@dataclass(frozen=True)
class MetaLearner:
    """On each task, P = N(start, prior deviation^2) and Q = N(adapted weights, posterior deviation^2)."""

    learner: BaseLearner
    phi: Tensor
    plan: Plan

    @property
    def parts(self) -> tuple[Tensor, ...]:
        """The shared weights, the initial adapted weights, and the log deviations of the prior and the posterior."""
        adapted = self.learner.adapted
        return self.phi.split([len(self.phi) - 3 * adapted, adapted, adapted, adapted])

    def unadapted(self, tasks: int) -> Tensor:
        return self.parts[1].expand(tasks, -1)

    def adapt(self, supports: Sequence[Batch]) -> Tensor:
        """MAML's inner loop: SGD from the initial weights, out of place. Returns the weights as (tasks, adapted).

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

    def scores(self, own: Tensor, batches: Sequence[Batch]) -> RowLosses:
        return self.learner.scores(self.parts[0], own, batches)

    def draw(self, means: Tensor, generator: torch.Generator) -> Tensor:
        noise = torch.randn(means.shape, generator=generator, device=means.device, dtype=means.dtype)
        return means + self.parts[3].exp() * noise

    def task_kl(self, means: Tensor) -> Tensor:
        """(tasks,): KL(Q, P), in the precision and on the device of `means`."""
        _, start, log_prior, log_posterior = (part.to(means) for part in self.parts)
        return standard_kl((means - start) / log_prior.exp(), log_posterior - log_prior).sum(-1)


class MetaObjective(NamedTuple):
    objective: Tensor
    risk: Tensor
    kl: Tensor | None = None
    """The mean over tasks."""


class Trained(NamedTuple):
    meta: MetaLearner
    divergence: float
    """D: the term that the bound pays if phi was trained on the bound's own tasks."""
    history: list[dict[str, float | None]]


def objective(
    meta: MetaLearner,
    episodes: Sequence[Episode],
    n: int,
    options: MetaOptions,
    generator: torch.Generator,
    divergence: Tensor | float = 0.0,
    ramp: float = 1.0,
) -> MetaObjective:
    """f(f(r, c1), c2) for the two-level bound, with the task KLs times `ramp`; f(r, c) for the query bound."""
    supports = [episode.support for episode in episodes]
    means = meta.adapt(supports)
    if not meta.plan.two_level:
        risk = meta.scores(means, [episode.query for episode in episodes]).surrogate.mean()
        return MetaObjective(relaxed_kl_inverse(risk, math.log(1 / options.delta) / n), risk)
    scores, kl = meta.scores(meta.draw(means, generator), supports), meta.task_kl(means).mean()
    risk = scores.surrogate.mean()
    if options.heuristic_objective:
        return MetaObjective(scores.plain.mean() + HEURISTIC_KL_WEIGHT * kl, risk, kl)
    c1, c2 = two_level_complexities(divergence, ramp * n * kl, n, meta.plan.examples, options.delta)
    return MetaObjective(relaxed_kl_inverse(relaxed_kl_inverse(risk, c1), c2), risk, kl)


def train(family: TaskFamily, options: MetaOptions, rng: Generator, generator: torch.Generator) -> Trained:
    learner, plan, n, hyper = family.learner, options.plan(), len(family.episodes), options.hyper_posterior
    initial = initial_phi(learner, 1.0, 0.1) if options.heuristic_objective else initial_phi(learner)
    mean, history = initial.clone().requires_grad_(), []
    optimizer = torch.optim.Adam([mean], plan.rate)
    tasks = partial(sample_from, family.episodes) if hyper else family.training

    def draw() -> Tensor:
        if not hyper:
            return mean
        return mean + HYPER_DEVIATION * torch.randn(mean.shape, generator=generator, device=mean.device)

    with progress("Meta-training", plan.steps) as advance:
        for step in range(plan.steps):
            divergence = standard_kl(mean - initial, math.log(HYPER_DEVIATION)).sum() if hyper else 0.0
            meta, ramp = MetaLearner(learner, draw(), plan), min(1.0, 2 * (step + 1) / plan.steps)
            terms = objective(meta, tasks(rng, plan.batch_size), n, options, generator, divergence, ramp)
            [mean.grad] = torch.autograd.grad(terms.objective, mean)
            if options.heuristic_objective:
                mean.grad[len(learner.model.weights) :] = 0
            optimizer.param_groups[0]["lr"] = plan.rate * (1 - step / plan.steps)
            # Adaptation can diverge on a single task, and such a step would ruin phi.
            if torch.nn.utils.clip_grad_norm_(mean, 1.0).isfinite():
                optimizer.step()
            history.append({name: None if term is None else term.item() for name, term in terms._asdict().items()})
            advance(1)
    phi = draw().detach()  # The bound holds for this one draw. Choosing among several would break it.
    return Trained(MetaLearner(learner, phi, plan), log_density_ratio(phi, mean, initial) if hyper else 0.0, history)


def log_density_ratio(phi: Tensor, mean: Tensor, initial: Tensor) -> float:
    """D = max(0, ln H(phi) - ln H0(phi)), with H = N(mean, 0.05^2) and H0 = N(initial, 1)."""
    phi, mean, initial = (vector.detach().cpu().double() for vector in (phi, mean, initial))
    ratios = ((phi - initial).square() - ((phi - mean) / HYPER_DEVIATION).square()) / 2 - math.log(HYPER_DEVIATION)
    return max(0.0, ratios.sum().item())


class Measured(NamedTuple):
    """Means over tasks. The first four are losses on the query examples, before and after adaptation."""

    before: float
    after: float
    plain_after: float
    randomised: float
    """With one draw from each task's posterior."""
    kl: float
    support_risk: float
    """r: the mean loss of posterior draws. Each draw picks a task at random, and is scored on its support examples."""


@torch.no_grad()
def measure(
    meta: MetaLearner, episodes: Sequence[Episode], rng: Generator, generator: torch.Generator, draws: int = 0
) -> Measured:
    n, size, sums = len(episodes), meta.learner.tasks_per_batch, defaultdict[str, float](float)
    draws_of_task = np.bincount(rng.integers(n, size=draws), minlength=n)
    with progress("Adapting", n) as advance:
        for first in range(0, n, size):
            supports, queries = zip(*episodes[first : first + size], strict=True)
            means = meta.adapt(supports)
            after = meta.scores(means, queries)
            terms = {"before": meta.scores(meta.unadapted(len(means)), queries).bounded}
            terms |= {"after": after.bounded, "plain_after": after.plain}
            if meta.plan.two_level:
                terms["randomised"] = meta.scores(meta.draw(means, generator), queries).bounded
                terms["kl"] = meta.task_kl(means.cpu().double()).nan_to_num(math.inf, math.inf).clamp(min=0)
            for name, values in terms.items():
                sums[name] += values.cpu().double().sum().item() / n
            owners = np.arange(len(means)).repeat(draws_of_task[first : first + size]).tolist()
            for part in (owners[start : start + size] for start in range(0, len(owners), size)):
                losses = meta.scores(meta.draw(means[part], generator), [supports[task] for task in part]).bounded
                sums["support_risk"] += losses.cpu().double().sum().item() / draws
            advance(len(means))
    # Rounding can leave a mean of losses slightly above 1.
    return Measured(
        *(sums[name] if name in ("kl", "plain_after") else min(sums[name], 1.0) for name in Measured._fields)
    )
