"""Sanity checks on an evaluation, after Carlini et al. 2019, On Evaluating Adversarial Robustness."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import groupby, pairwise
from statistics import median
from typing import NamedTuple

import numpy as np
import torch

from pcformer.console import progress
from pcformer.data.batches import Batch
from pcformer.robustness.attacks import Attack, Trial
from pcformer.robustness.gradients import PGD, HotFlip
from pcformer.robustness.options import Options
from pcformer.robustness.victims.base import Case, TaskMetrics, VictimModel, WhiteBoxVictim
from pcformer.tasks.classification import on_sphere, radii

UNBOUNDED_RADII = 1.0, 4.0
FINITE_DIFFERENCE_STEP = 0.02
"""The step of the finite difference, as a share of each embedding's norm."""
ZERO_BUDGET = "a budget of 0 changes nothing"
GRADIENT_CHECKS = (
    "an unbounded budget always wins",
    "many steps beat one",
    "doubling the steps changes little",
    "pgd beats random noise",
    "gradients match finite differences",
)


class Check(NamedTuple):
    name: str
    passed: bool | None
    """None if it had nothing to test."""
    detail: str


def check_model(victim: VictimModel, cases: Sequence[Case], attacks: Sequence[Attack], options: Options) -> list[Check]:
    """The checks that run extra attacks. `cases` are ones that the model gets right."""
    if not cases:
        unrun = [Check(name, None, "no example to attack") for name in (ZERO_BUDGET, *GRADIENT_CHECKS)]
        return [Check("the model gets some examples right", False, "none is left to attack"), *unrun]
    clean = np.array(victim.scores(cases))
    moved = []
    with progress("checking a budget of 0", len(attacks)) as advance:
        for attack in attacks:
            moved += [attack.name] if _moves_at_zero(attack, victim, cases, clean) else []
            advance(1)
    zero = Check(ZERO_BUDGET, not moved if attacks else None, f"changed by {', '.join(moved) or 'no attack'}")
    pgd, used = PGD(options), any(isinstance(attack, PGD | HotFlip) for attack in attacks)
    if why_unsupported := pgd.why_unsupported(victim) or (None if used else "no attack used gradients"):
        return [zero, *(Check(name, None, why_unsupported) for name in GRADIENT_CHECKS)]
    assert isinstance(victim, WhiteBoxVictim)
    with progress("checking gradients", (4 + len(UNBOUNDED_RADII)) * len(cases)) as advance:
        verdicts = _gradient_verdicts(victim, cases, clean, pgd, advance)
    return [zero, *(Check(name, *verdict) for name, verdict in zip(GRADIENT_CHECKS, verdicts, strict=True))]


def _gradient_verdicts(
    victim: WhiteBoxVictim, cases: Sequence[Case], clean: np.ndarray, pgd: PGD, advance: Callable[[float], None]
) -> list[tuple[bool | None, str]]:
    steps, radius = pgd.options.steps, median([radius for radius in pgd.options.radii if radius] or Options.radii)

    @cache
    def scores(share: float, steps: int) -> np.ndarray:
        def lowest(some: list[Case], batch: Batch) -> list[float]:
            vectors = pgd.worst_vectors(victim, batch, share, steps)
            advance(len(some))
            return victim.score(batch, vectors).tolist()

        return np.array(victim.map(lowest, cases))

    def harm(steps: int) -> float:
        """The share of the margin that is lost, or the share by which the loss rises."""
        return float(np.mean((clean - scores(radius, steps).clip(victim.floor)) / np.abs(clean).clip(1e-6)))

    noise, one, many, double = map(harm, (0, 1, steps, 2 * steps))
    lowest = np.fmin.reduce([scores(share, steps) for share in UNBOUNDED_RADII])
    beaten = float(np.mean(lowest <= victim.floor if np.isfinite(victim.floor) else lowest < scores(radius, steps)))
    mismatch, where = _gradient_mismatch(victim, cases), f"at radius {radius:g}"
    return [
        (beaten >= 0.95, f"{beaten:.0%} of {len(cases)} examples"),
        (many >= 0.98 * one, f"harm {many:.3f} against {one:.3f} {where}") if steps > 1 else (None, "--steps is 1"),
        (double <= 1.1 * many, f"harm {double:.3f} against {many:.3f}"),
        (many > min(1.5 * noise, 0.99), f"harm {many:.3f} against {noise:.3f}"),
        (mismatch < 0.1, f"median relative error {mismatch:.3f}"),
    ]


def check_trials(trials: Sequence[Trial], measure: TaskMetrics) -> Iterator[Check]:
    """The checks that need only the finished trials."""
    every = {name: list(curve) for name, curve in groupby(trials, lambda trial: trial.name)}
    curves = {name: curve for name, curve in every.items() if any(map(_changed_something, curve))}
    idle = [name for name, curve in every.items() if name not in curves and not any(map(_tried_something, curve))]
    detail = f"none for {', '.join(idle)}" if idle else f"{len(every)} ran"
    yield Check("every attack had edits to try", not idle if every else None, detail)

    name = "success grows with the budget"
    if long := {name: curve for name, curve in curves.items() if len(curve) > 1}:
        falling = [name for name, curve in long.items() if any(_less(b, a, measure) for a, b in pairwise(curve))]
        yield Check(name, not falling, f"falls for {', '.join(falling) or 'no attack'}")
    else:
        yield Check(name, None, "needs an attack that changes something, at two budgets")

    name = "hotflip beats random typos"
    if "hotflip" in every and "typos" in curves:
        pairs = zip(every["hotflip"], curves["typos"], strict=True)
        weaker = [f"{flips.budget:g}" for flips, typos in pairs if _less(flips, typos, measure)]
        yield Check(name, not weaker, f"weaker at {', '.join(weaker) or 'no budget'}")
    else:
        yield Check(name, None, "needs both attacks, and a typo")


def _changed_something(trial: Trial) -> bool:
    return any(clean and (clean.text, clean.score) != (after.text, after.score) for _, clean, after in trial.attempts)


def _tried_something(trial: Trial) -> bool:
    return any((attempt.attacked.queries or 0) > 1 for attempt in trial.attempts)


def _less(trial: Trial, other: Trial, measure: TaskMetrics) -> bool:
    """Whether the trial does less damage than the other, by more than two standard errors of the paired difference."""
    difference = measure.harms(trial.attempts)[:, 0] - measure.harms(other.attempts)[:, 0]
    return bool(difference.sum() < -2 * np.linalg.norm(difference))


def _moves_at_zero(attack: Attack, victim: VictimModel, cases: Sequence[Case], clean: np.ndarray) -> bool:
    [outcomes] = attack.run(victim, cases, [0.0])
    return not np.allclose([outcome.score for outcome in outcomes], clean, rtol=1e-3, atol=1e-3)


def _gradient_mismatch(victim: WhiteBoxVictim, cases: Sequence[Case]) -> float:
    """g . d against (f(x + d) - f(x - d)) / 2, in a random direction d. A `detach` on any path shows here."""

    def slopes(_: list[Case], batch: Batch) -> list[list[float]]:
        vectors = victim.embed(batch)
        radius = radii(vectors, victim.exposed(batch)[1], FINITE_DIFFERENCE_STEP)
        delta = on_sphere(vectors, radius, torch.Generator().manual_seed(0))
        claimed = (victim.gradient(batch, vectors)[1] * delta).sum((1, 2))
        measured = (victim.score(batch, vectors + delta) - victim.score(batch, vectors - delta)) / 2
        return torch.stack([claimed, measured], 1).tolist()

    claimed, measured = np.array(victim.map(slopes, cases)).T
    scale = np.median(np.maximum(np.abs(claimed), np.abs(measured)))
    # A score that does not move at all has a step or a plateau, which hides gradients as well as a `detach` does.
    return float(np.median(np.abs(claimed - measured)) / scale) if scale else 1.0
