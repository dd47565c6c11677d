"""The figures of one run or several: loss, free energy and the schedule, with bands over seeds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Literal

import numpy as np

from pcformer.report.figures import Chart, Series, Values, lines, numbers, scatter, smoothed
from pcformer.report.history import Group, History

Against = Literal["steps", "tokens", "time"]

BASELINES = {"mean_baseline": "predicting the mean", "copy_baseline": "copying the last"}
_BASELINE_CURVES = {f"valid/{name}": label for name, label in BASELINES.items()}
MOST_GROUPS_SHOWN_BY_LAYER = 4

_X_AXES = {
    "steps": ("step", "step"),
    "tokens": ("tokens", "training tokens"),
    "time": ("train_seconds", "training time (s)"),
}
_SCHEDULED = "beta", "teacher_forcing", "lr"


@dataclass(frozen=True)
class Curves:
    """The figures of a report. A lone group shows training beside validation; several show one metric each."""

    groups: Sequence[Group]
    against: Against = "steps"

    def of_task(self) -> Iterator[Chart]:
        runs = [run for group in self.groups for run in group.runs]
        loss = _shared_label(runs, "loss")
        if len(self.groups) == 1:
            both = self._of_one(self.groups[0], {"train/task_loss": "training", "valid/loss": "validation"})
            yield from self._chart("loss", "Task loss", both, loss)
        else:
            yield from self._chart("loss", "Training task loss", self._of_each("train/task_loss"), f"training {loss}")
            yield from self._chart("valid_loss", "Validation loss", self._of_each("valid/loss"), f"validation {loss}")
        for name in dict.fromkeys(name for run in runs for name in run.task_metrics()):
            label = f"validation {_shared_label(runs, name)}"
            yield from self._chart(name, f"{capital(label)}, on a sample", self._of_each(f"valid/{name}"), label)

    def of_free_energy(self) -> Iterator[Chart]:
        if len(self.groups) == 1:
            labels = {"train/free_energy": "training", "valid/free_energy": "validation"} | _BASELINE_CURVES
            if _has_precision(self.groups[0]):
                labels["valid/prediction_error"] = "validation squared error"
            yield from self._chart("free_energy", "Free energy", self._of_one(self.groups[0], labels))
        else:
            yield from self._chart("free_energy", "Training free energy", self._of_each("train/free_energy"))
            best = [self._series(group, "best", "", place) for place, group in enumerate(self.groups)]
            series = self._of_each("valid/free_energy") + self._as_baselines(best)
            yield from self._chart("valid_free_energy", "Validation free energy", series)
        yield from self._by_layer()
        yield from self._by_depth()
        ranks = self._of_each("valid/effective_rank")
        yield from self._chart("effective_rank", "Effective rank of the observations", ranks, "effective rank")
        yield from self._against_loss()

    def of_schedule(self) -> Iterator[Chart]:
        betas = zip(self._of_each("beta"), self.groups, strict=True)
        weighing = [beta for beta, group in betas if group.runs[0].config.model.kind == "predictive"]
        yield from self._chart("beta", "Beta, the weight of free energy", weighing, "beta")
        lowest = min(stage.teacher_forcing for group in self.groups for stage in group.runs[0].config.curriculum.stages)
        ratios = self._of_each("teacher_forcing")
        yield from self._chart("teacher_forcing", "Teacher forcing", ratios, y_range=(lowest - 0.05, 1.009))
        yield from self._chart("lr", "Learning rate", self._of_each("lr"))
        yield from self._chart("grad_norm", "Gradient norm", self._of_each("grad_norm"), log_y=True)
        yield from self._chart("tokens_per_second", "Tokens per second", self._of_each("tokens_per_second"))
        shares = self._of_each("flops_share")
        yield from self._chart("flops_share", "Share of the GPU's peak FLOPs", shares, "share of peak FLOPs")

    def _by_layer(self) -> Iterator[Chart]:
        layered = [
            (n, group) for n, group in enumerate(self.groups, 1) if group.runs[0].layer_keys("train/free_energy")
        ]
        for number, group in islice(layered, MOST_GROUPS_SHOWN_BY_LAYER):
            keys = group.runs[0].layer_keys("train/free_energy")
            series = self._of_one(group, {key: f"layer {layer}" for layer, key in enumerate(keys)})
            if not _has_precision(group):
                series += [
                    self._series(group, key, f"{label}, all layers", 2 + n)
                    for n, (key, label) in enumerate(_BASELINE_CURVES.items())
                ]
            suffix, whose = ("", "") if len(self.groups) == 1 else (f"_{number}", f": {group.name}")
            title, label = f"Free energy by layer{whose}", "training free energy"
            yield from self._chart(f"free_energy_by_layer{suffix}", title, series, label, ordered=True)

    def _by_depth(self) -> Iterator[Chart]:
        """Each layer against its own baselines, at the last validation."""
        errors, baselines = [], []
        for place, group in enumerate(self.groups):
            error = _last_by_layer(group, "prediction_error")
            if not error.size and not _has_precision(group):
                error = _last_by_layer(group, "free_energy")
            own = {label: _last_by_layer(group, name) for name, label in BASELINES.items()}
            errors.append(replace(_over_seeds(group.name, range(error.shape[1]), error, place), markers=True))
            if len(self.groups) > 1:
                own = {"": np.fmin(*own.values())}
            for number, (label, values) in enumerate(own.items()):
                colour = place if len(self.groups) > 1 else 2 + number
                baselines.append(_over_seeds(label, range(values.shape[1]), values, colour))
        if len(self.groups) == 1:
            errors = [replace(errors[0], label="predictor")]
        series = errors + [replace(line, markers=True) for line in self._as_baselines(baselines)]
        title = "Prediction error by layer, at the last validation"
        yield from self._chart("free_energy_by_depth", title, series, "mean squared error", x_label="layer")

    def _against_loss(self) -> Iterator[Chart]:
        series = []
        for place, group in enumerate(self.groups):
            points = [
                (energy, run.curves.get("valid/loss", {}).get(step))
                for run in group.runs
                for step, energy in run.curves.get("valid/free_energy", {}).items()
            ]
            series.append(Series(self._name(group), [x for x, _ in points], [y for _, y in points], colour=place))
        if drawn := _with_points(series):
            title = "Free energy against validation loss"
            chart = scatter(drawn, title=title, x_label="validation free energy", y_label="validation loss")
            chart.name = "free_energy_against_loss"
            yield chart

    def _as_baselines(self, series: list[Series]) -> list[Series]:
        """Dashed and without bands. Of several groups' best baselines, the legend explains only the first."""
        series = [replace(line, dashed=True, band=None) for line in series]
        if len(self.groups) == 1:
            return series
        notes = (f"best baseline of {group.name}" for group in self.groups)
        drawn = _with_points([replace(line, note=note) for line, note in zip(series, notes, strict=True)])
        return [replace(line, label=line.note) for line in drawn[:1]] + drawn[1:]

    def _of_one(self, group: Group, labels: Mapping[str, str]) -> list[Series]:
        return [self._series(group, key, label, place) for place, (key, label) in enumerate(labels.items())]

    def _of_each(self, key: str) -> list[Series]:
        return [self._series(group, key, self._name(group), place) for place, group in enumerate(self.groups)]

    def _name(self, group: Group) -> str:
        return group.name if len(self.groups) > 1 else ""

    def _series(self, group: Group, key: str, label: str, colour: int) -> Series:
        """At the steps that every seed has logged: a mean over the seeds that got furthest would flatter."""
        curves = [_curve(run, key) for run in group.runs]
        steps = [step for step in curves[0] if all(step in curve for curve in curves)]
        places = [run.curves.get(_X_AXES[self.against][0], {}) for run in group.runs]
        x = numbers([[place.get(step) for step in steps] for place in places]).mean(0)
        y = numbers([[curve[step] for step in steps] for curve in curves])
        noisy = key not in _SCHEDULED and not key.startswith(("valid/", "best"))
        if noisy and len(curves) > 1:
            y = np.array([smoothed(row, np.arange(len(row))) for row in y])
        series = replace(_over_seeds(label, x, y, colour), smooth=noisy and len(curves) == 1, note=key)
        if key in _BASELINE_CURVES:
            return replace(series, dashed=True, band=None)
        return replace(series, markers=key.startswith("valid/"))

    def _chart(self, name: str, title: str, series: list[Series], y_label: str = "", **options: Any) -> Iterator[Chart]:
        if drawn := _with_points(series):
            options.setdefault("x_label", _X_AXES[self.against][1])
            chart = lines(drawn, title=title, y_label=y_label or title.lower(), **options)
            chart.name = name
            yield chart


def _over_seeds(label: str, x: Values, y: np.ndarray, colour: int) -> Series:
    """The mean of the rows of y, and one standard deviation to each side if there are several."""
    mean = y.mean(0)
    band = (mean - y.std(0, ddof=1), mean + y.std(0, ddof=1)) if len(y) > 1 else None
    return Series(label, x, mean, band=band, colour=colour)


def _curve(run: History, key: str) -> Mapping[float, float | None]:
    """A logged curve or, for `best`, the lower of the baselines."""
    if key != "best":
        return run.curves.get(key, {})
    mean, copy = (run.curves.get(key, {}) for key in _BASELINE_CURVES)
    return {step: np.fmin(*numbers([value, copy.get(step)])) for step, value in mean.items()}


def _last_by_layer(group: Group, metric: str) -> np.ndarray:
    """(seeds, layers)"""
    keys = group.runs[0].layer_keys(f"valid/{metric}")
    return numbers([[run.last(key) for key in keys] for run in group.runs])


def _has_precision(group: Group) -> bool:
    """Then free energy is a log-likelihood, and only the squared error is on the baselines' scale."""
    return group.runs[0].config.model.predictive.precision


def _with_points(series: list[Series]) -> list[Series]:
    return [each for each in series if not np.isnan(numbers(each.y)).all()]


def _shared_label(runs: Sequence[History], metric: str) -> str:
    labels = {run.label(metric) for run in runs if "labels" in run.summary}
    return labels.pop() if len(labels) == 1 else metric.replace("_", " ")


def capital(text: str) -> str:
    return text if text[1:] != text[1:].lower() and " " not in text else text[:1].upper() + text[1:]
