"""Plots of the predictive layer: its free energy, the baselines that it has to beat, and the variance it explains."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pcformer.report.figures import Range, Series, scatter
from pcformer.report.history import Group, History
from pcformer.report.plots import Plot
from pcformer.report.run_figures import Curves, over_seeds, with_points
from pcformer.report.smoothing import numbers
from pcformer.report.table import format_cell

BASELINES = {"mean_baseline": "predicting the mean", "copy_baseline": "copying the last"}
LEAST_MARGIN = 0.01

HOW_TO_READ = (
    "A predictor tries to foresee its next input, which is called an observation. Free energy is its mean squared "
    "error, and predicting zero scores 1. The predictor has learned something once it beats both dashed baselines: "
    "predicting the mean, and copying the last observation. The observations change as the model trains, so free "
    "energy can stay flat while the predictor improves. The share of variance explained, 1 - error / variance, allows "
    "for that."
)


def free_energy_plots(curves: Curves) -> Iterator[Plot]:
    yield from _overall(curves)
    if not curves.lone:
        shares = curves.of_each("valid/variance_explained")
        yield from _variance_explained(curves, "variance_explained", "Variance explained", shares)
    for group, number, whose in curves.in_detail("train/free_energy"):
        yield from _by_layer(curves, group, number, whose)
    yield from _by_depth(curves)
    ranks = curves.of_each("valid/effective_rank")
    yield from curves.plot("effective_rank", "Effective rank of the observations", ranks, "effective rank")
    yield from _against_loss(curves)
    attacked, title = curves.of_each("train/adversarial_free_energy"), "Free energy of attacked texts"
    yield from curves.plot("adversarial_free_energy", title, attacked, "error in predicting the clean states")


def narrow_margin(run: History) -> Iterator[str]:
    """Warn if the prediction error is not clearly below the better baseline. Both are squared errors."""
    valid = run.validation()
    scores = [(valid[name], label) for name, label in BASELINES.items() if valid.get(name)]
    if not scores or (error := valid.get("prediction_error")) is None:
        return
    score, baseline = min(scores)
    if (margin := 1 - error / score) >= LEAST_MARGIN:
        return
    subject, their = ("output of {} does", "its") if run.errors_at_output else ("layers of {} do", "their")
    verdict, side = ("barely better", "below") if margin > 0 else ("no better", "above")
    cure = "Train longer" if run.errors_at_output else "Train longer, or raise objective.beta"
    yield (
        f"The {subject.format(run.name)} {verdict} than {baseline}: {their} prediction error of "
        f"{format_cell(error)} is {abs(margin):.2%} {side} the baseline's {format_cell(score)}. {cure}."
    )


def _overall(curves: Curves) -> Iterator[Plot]:
    if group := curves.lone:
        labels = {"train/free_energy": "training", "valid/free_energy": "validation"}
        labels |= {f"valid/{name}": label for name, label in BASELINES.items()}
        if group.runs[0].has_precision:
            labels["valid/prediction_error"] = "validation squared error"
        series = curves.of_one(group, labels)
        series[2:4] = _both_baselines(series[2:4])
        title = "Free energy at the output" if group.runs[0].errors_at_output else "Free energy"
        yield from curves.plot("free_energy", title, series, "free energy")
        return
    yield from curves.plot("free_energy", "Training free energy", curves.of_each("train/free_energy"))
    series = [*curves.of_each("valid/free_energy"), *map(_own_baseline, curves.of_each("valid/best_baseline"))]
    yield from curves.plot("valid_free_energy", "Validation free energy", series, dashed_label="each run's baseline")


def _by_layer(curves: Curves, group: Group, number: str, whose: str) -> Iterator[Plot]:
    run = group.runs[0]
    if run.errors_at_output and not curves.lone:
        return  # Its only curve is already in the figures that overlay all runs.

    def layers(metric: str) -> list[Series]:
        return curves.of_one(group, {key: run.layer_label(n) for n, key in enumerate(run.layer_keys(metric))})

    place = "at the output" if run.errors_at_output else "by layer"
    shares = layers("valid/variance_explained") or curves.of_one(group, {"valid/variance_explained": "all layers"})
    title = f"Variance explained {place}{whose}"
    yield from _variance_explained(curves, f"variance_explained{number}", title, shares, ordered=True)
    if run.errors_at_output:
        return  # Its one curve is the overall free energy.
    energies = layers("train/free_energy")
    baselines = [] if run.has_precision else [*map(_own_baseline, layers("valid/best_baseline"))]
    yield from curves.plot(
        f"free_energy_by_layer{number}",
        f"Free energy by layer{whose}",
        energies + baselines,
        "training free energy",
        ordered=True,
        dashed_label="each layer's own baseline",
        y_range=_after_first_fall(energies, baselines),
    )


def _variance_explained(curves: Curves, name: str, title: str, shares: list[Series], **options: bool) -> Iterator[Plot]:
    """An untrained predictor is far below zero. The axis starts just under zero, unless a line also ends lower."""
    shares = with_points(shares)
    values = [y[~np.isnan(y)] for y in (numbers(line.y) for line in shares)]
    top, low = max([0.0, *map(np.max, values)]), min([0.0, *(y[-1] for y in values)])
    margin = 0.08 * (top - low)
    yield from curves.plot(
        name,
        title,
        shares,
        "share of variance explained",
        references={"predicting the mean": 0},
        y_range=(low - margin, top + margin) if top > 0 else None,
        **options,
    )


def _after_first_fall(energies: list[Series], baselines: list[Series]) -> Range | None:
    """A range that holds the baselines and the second half of each curve, so that the gaps between them show."""
    if not with_points(baselines):
        return None
    curves = [numbers(line.y) for line in with_points(energies)]
    shown = np.concatenate([*(y[len(y) // 2 :] for y in curves), *(numbers(line.y) for line in baselines)])
    low, high = np.nanmin(np.concatenate([shown, *curves])), np.nanmax(shown)
    return (low - 0.05 * (high - low), high + 0.2 * (high - low)) if low < high else None


def _by_depth(curves: Curves) -> Iterator[Plot]:
    """Each layer against its own baselines, at the last validation."""
    series: list[Series] = []
    for place, group in enumerate(curves.groups):
        run = group.runs[0]
        if run.errors_at_output or (run.config and run.config.model.layers == 1):
            continue
        # Runs of format 1 logged only free energy by layer, which without precision is the squared error.
        error = "prediction_error" if run.layer_keys("valid/prediction_error") or run.has_precision else "free_energy"
        series.append(_last_by_layer(group, error, curves.label(group) or "predictor", place))
        if curves.lone:
            both = [_last_by_layer(group, *named, colour) for colour, named in enumerate(BASELINES.items(), 2)]
            series += _both_baselines(both)
        else:
            series.append(_own_baseline(_last_by_layer(group, "best_baseline", group.name, place)))
    yield from curves.plot(
        "free_energy_by_depth",
        "Prediction error by layer, at the last validation",
        [replace(line, markers=True) for line in series],
        "mean squared error",
        x_label="layer",
        dashed_label="each run's baseline",
    )


def _against_loss(curves: Curves) -> Iterator[Plot]:
    """Step 0 is left out: the untrained model's point would squeeze the others into a corner."""
    series = []
    for place, group in enumerate(curves.groups):
        points = [
            (energy, run.curves.get("valid/loss", {}).get(step))
            for run in group.runs
            for step, energy in run.curves.get("valid/free_energy", {}).items()
            if step
        ]
        series.append(Series(curves.label(group), [x for x, _ in points], [y for _, y in points], colour=place))
    name, title = "free_energy_against_loss", "Free energy against validation loss"
    for plot in curves.plot(name, title, series, "validation loss", x_label="validation free energy"):
        yield replace(plot, draw=scatter)


def _last_by_layer(group: Group, metric: str, label: str, colour: int) -> Series:
    keys = group.runs[0].layer_keys(f"valid/{metric}")
    values = numbers([[run.last(key) for key in keys] for run in group.runs])
    return over_seeds(label, range(len(keys)), values, colour)


def _own_baseline(line: Series) -> Series:
    """Dashed, in the colour of the line that it belongs to."""
    return replace(line, label="", note=f"baseline of {line.label}", dashed=True, band=None, markers=False)


def _both_baselines(pair: list[Series]) -> list[Series]:
    """Only the lower baseline sets the y range. On text, copying scores so badly that it would flatten the rest."""
    pair = [replace(line, dashed=True, band=None, markers=False) for line in with_points(pair)]
    better = min(pair, key=lambda line: np.nanmean(numbers(line.y)), default=None)
    return [replace(line, sets_range=line is better) for line in pair]
