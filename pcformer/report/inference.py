"""Plots of a run that learns by predictive coding (`learning.rule: pc`): how its inference settles, and its gradient.

The inference energy is what inference lowers at each step. It is not the predictive layer's free energy.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from pcformer.report.figures import log_heat_map
from pcformer.report.history import Group, History
from pcformer.report.plots import Plot
from pcformer.report.run_figures import Curves, over_seeds
from pcformer.report.smoothing import numbers

BACKPROP_COSINE = 0.99
MOST_VALIDATIONS_SHOWN = 4

HOW_TO_READ = (
    "At each step, inference lowers the inference energy with the weights fixed, and each block then learns from its "
    "own error. The strength is how far inference moves the errors from backprop's, as a share of their size. The "
    "nudge is the weight of the task loss in the energy, and is adjusted to keep the strength at learning.strength. "
    "The inference energy is a different quantity from the predictive layer's free energy."
)

_COSINE, _ENERGY = "valid/gradient_cosine", "valid/energy/iteration_"
_CHANGE = "change in inference energy (%)"


def inference_plots(curves: Curves) -> Iterator[Plot]:
    for group, number, whose in curves.in_detail(f"{_ENERGY}0"):
        yield from _settling(curves, group, number, whose)
        yield from _error_spread(group, number, whose)
    for group, number, whose in curves.in_detail("train/energy_after"):
        ends = curves.of_one(group, {"train/energy_before": "before inference", "train/energy_after": "after"})
        yield from curves.plot(
            f"inference_energy{number}", f"Inference energy{whose}", ends, "inference energy", log_y=True
        )
        labels = {key: _layer_label(key) for key in group.runs[0].layer_keys("train/energy")}
        name, title = f"inference_energy_by_layer{number}", f"Inference energy by layer{whose}"
        yield from curves.plot(name, title, curves.of_one(group, labels), "inference energy", log_y=True, ordered=True)
    changes, title = curves.of_each("train/energy_change"), "Change of the energy in each inference"
    yield from curves.plot("inference_energy_change", title, changes, _CHANGE)
    nudges = curves.of_each("train/nudge")
    if any((numbers(line.y) < 0).any() for line in nudges):
        sizes = [replace(line, y=abs(numbers(line.y)), band=None) for line in nudges]
        yield from curves.plot("nudge", "Nudge, without its sign", sizes, "|nudge|", log_y=True)
    else:
        yield from curves.plot("nudge", "Nudge", nudges, log_y=True)
    yield from curves.plot("strength", "Measured strength", curves.of_each("train/strength"), "strength", log_y=True)
    threshold = {f"counts as backprop above {BACKPROP_COSINE}": BACKPROP_COSINE}
    title = "Cosine with backprop's gradient"
    yield from curves.plot("gradient_cosine", title, curves.of_each(_COSINE), "cosine", references=threshold)


def regime(run: History) -> str:
    """Says whether the run's gradient has been backprop's. Empty for a run that has not measured that."""
    cosines = run.curves.get(_COSINE)
    if not cosines:
        return ""
    step, last = next(reversed(cosines.items()))
    if last is None:
        return f"{run.name}: the cosine between its gradient and backprop's was not finite at step {step:,}."
    # Rounding to the nearest could print 0.9900 for a cosine below the threshold.
    measured = f"at step {step:,}, the cosine between the two gradients is {np.floor(last * 1e4) / 1e4:.4f}"
    below = sum(value is None or value < BACKPROP_COSINE for value in cosines.values())
    count = f" It was below {BACKPROP_COSINE} at {below} of {len(cosines)} validations." if below else ""
    if last >= BACKPROP_COSINE:
        return (
            f"{run.name} is in the regime where predictive coding equals backprop: {measured}.{count} "
            "In this regime, expect it to learn what backprop would."
        )
    return f"{run.name} is outside the regime where predictive coding equals backprop: {measured}.{count}"


def divergences(run: History) -> Iterator[str]:
    if count := int(run.last("train/diverged") or 0):
        times = "once" if count == 1 else f"{count:,} times"
        yield f"The inference of {run.name} diverged {times} in {run.step:,} steps, which lowered the nudge."


def _settling(curves: Curves, group: Group, number: str, whose: str) -> Iterator[Plot]:
    """Training lowers the energy far more than one inference does, so each curve is relative to its own start."""
    steps, keys = _validations(group), group.runs[0].numbered_keys(_ENERGY)
    places = np.linspace(0, len(steps) - 1, min(len(steps), MOST_VALIDATIONS_SHOWN)).round().astype(int)
    series = []
    for colour, step in enumerate(steps[place] for place in places):
        energy = _values_at(group, step, keys)
        with np.errstate(divide="ignore", invalid="ignore"):
            change = 100 * (energy - energy[:, :1]) / abs(energy[:, :1])
        series.append(replace(over_seeds(f"step {step:,}", range(len(keys)), change, colour), markers=True))
    name, title = f"inference_by_iteration{number}", f"Inference energy by iteration{whose}"
    yield from curves.plot(name, title, series, _CHANGE, x_label="iteration", ordered=True)


def _error_spread(group: Group, number: str, whose: str) -> Iterator[Plot]:
    run, steps = group.runs[0], _validations(group)
    iterations = range(len(run.numbered_keys(_ENERGY)))
    columns = {k: keys for k in iterations if (keys := run.layer_keys(f"valid/error_energy/iteration_{k}"))}
    if steps and columns:
        values = np.stack([_values_at(group, steps[-1], keys).mean(0) for keys in columns.values()], 1)
        layers = [_layer_label(key) for key in next(iter(columns.values()))]
        labels = {"x_label": "iteration", "value_label": "energy of the error"}
        labels["title"] = f"Spread of the error, at step {steps[-1]:,}{whose}"
        draw = partial(log_heat_map, values, layers, list(columns))
        yield Plot(f"error_spread{number}", [], labels, draw, over_training=False)


def _validations(group: Group) -> list[float]:
    """The steps at which every seed has traced an inference."""
    first, *others = (run.curves.get(f"{_ENERGY}0", {}) for run in group.runs)
    return [step for step in first if all(step in other for other in others)]


def _values_at(group: Group, step: float, keys: list[str]) -> np.ndarray:
    """(seeds, keys)"""
    return numbers([[run.curves.get(key, {}).get(step) for key in keys] for run in group.runs])


def _layer_label(key: str) -> str:
    """Inference counts the embedding as its layer 0, and the blocks from 1."""
    number = int(key.rpartition("_")[2])
    return f"block {number}" if number else "embedding"
