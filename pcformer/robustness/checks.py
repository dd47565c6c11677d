"""Signs that an evaluation has gone wrong, after Carlini et al. 2019, On Evaluating Adversarial Robustness."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from statistics import median

import numpy as np
import torch

from pcformer.data.batches import Batch
from pcformer.robustness.attacks import Attack
from pcformer.robustness.measures import Measure
from pcformer.robustness.options import Options
from pcformer.robustness.pgd import PGD
from pcformer.robustness.records import Case, Check, Trial
from pcformer.robustness.subjects import Subject
from pcformer.tasks.classification import on_sphere

UNBOUNDED_RADII = 1.0, 4.0
NUDGE = 0.02
"""The step of the finite difference, as a share of each embedding's norm."""


def check_model(subject: Subject, cases: Sequence[Case], attacks: Sequence[Attack], options: Options) -> list[Check]:
    """The checks that need attacks of their own, on cases that the model gets right."""
    clean, pgd, steps = np.array(subject.scores(cases)), PGD(options), options.steps
    radius = median([radius for radius in options.radii if radius] or Options.radii)

    def scores(share: float, steps: int) -> np.ndarray:
        def lowest(_: list[Case], batch: Batch) -> list[float]:
            return subject.score(batch, pgd.worst_vectors(subject, batch, share, steps)).tolist()

        return np.array(subject.map(lowest, cases))

    def harm(steps: int) -> float:
        """The share of the margin that is lost, or the share by which the loss rises."""
        return float(np.mean((clean - scores(radius, steps).clip(subject.floor)) / np.abs(clean).clip(1e-6)))

    noise, one, many, double = map(harm, (0, 1, steps, 2 * steps))
    lowest = np.fmin.reduce([scores(share, steps) for share in UNBOUNDED_RADII])
    beaten = float(np.mean(lowest <= subject.floor if np.isfinite(subject.floor) else lowest < scores(radius, steps)))
    moved = [attack.name for attack in attacks if _moves_at_zero(attack, subject, cases, clean)]
    mismatch, where = _gradient_mismatch(subject, cases), f"at radius {radius:g}"
    return [
        Check("a budget of 0 changes nothing", not moved, f"changed by {', '.join(moved) or 'no attack'}"),
        Check("an unbounded budget always wins", beaten >= 0.95, f"{beaten:.0%} of {len(cases)} examples"),
        Check("many steps beat one", many >= 0.98 * one, f"harm {many:.3f} against {one:.3f} {where}"),
        Check("doubling the steps changes little", double <= 1.1 * many, f"harm {double:.3f} against {many:.3f}"),
        Check("pgd beats random noise", many > min(1.5 * noise, 0.99), f"harm {many:.3f} against {noise:.3f}"),
        Check("gradients match finite differences", mismatch < 0.1, f"median relative error {mismatch:.3f}"),
    ]


def check_trials(trials: Sequence[Trial], measure: Measure) -> Iterator[Check]:
    """The checks that the results themselves allow."""
    curves = {name: list(curve) for name, curve in groupby(trials, lambda trial: trial.name)}
    falling = [name for name, curve in curves.items() if any(_less(b, a, measure) for a, b in pairwise(curve))]
    yield Check("success grows with the budget", not falling, f"falls for {', '.join(falling) or 'no attack'}")
    if "hotflip" in curves and "typos" in curves:
        pairs = zip(curves["hotflip"], curves["typos"], strict=True)
        weaker = [f"{flips.budget:g}" for flips, typos in pairs if _less(flips, typos, measure)]
        yield Check("hotflip beats random typos", not weaker, f"weaker at {', '.join(weaker) or 'no budget'}")


def _less(trial: Trial, other: Trial, measure: Measure) -> bool:
    """Whether the trial does less damage than the other, by more than two standard errors of the paired difference."""
    difference = measure.harms(trial.attempts)[:, 0] - measure.harms(other.attempts)[:, 0]
    return bool(difference.sum() < -2 * np.linalg.norm(difference))


def _moves_at_zero(attack: Attack, subject: Subject, cases: Sequence[Case], clean: np.ndarray) -> bool:
    [outcomes] = attack.run(subject, cases, [0.0])
    return not np.allclose([outcome.score for outcome in outcomes], clean, rtol=1e-3, atol=1e-3)


def _gradient_mismatch(subject: Subject, cases: Sequence[Case]) -> float:
    """g . d against (f(x + d) - f(x - d)) / 2, in a random direction d. A `detach` on any path shows here."""

    def slopes(_: list[Case], batch: Batch) -> list[list[float]]:
        vectors = subject.embed(batch)
        nudge = on_sphere(vectors, subject.radii(batch, NUDGE), torch.Generator().manual_seed(0))
        claimed = (subject.gradient(batch, vectors)[1] * nudge).sum((1, 2))
        measured = (subject.score(batch, vectors + nudge) - subject.score(batch, vectors - nudge)) / 2
        return torch.stack([claimed, measured], 1).tolist()

    claimed, measured = np.array(subject.map(slopes, cases)).T
    scale = np.median(np.maximum(np.abs(claimed), np.abs(measured)))
    # A score that does not move at all has a step or a plateau, which hides gradients as well as a `detach` does.
    return float(np.median(np.abs(claimed - measured)) / scale) if scale else 1.0
