"""Turns logged curves into plots, with bands over seeds, and defines the plots of the task and the schedule."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from pcformer.errors import did_you_mean, require
from pcformer.report.figures import Series, lines
from pcformer.report.history import Group, History
from pcformer.report.plots import Plot
from pcformer.report.smoothing import FEWEST_SMOOTHED, Values, numbers, smoothed

Against = Literal["steps", "tokens", "time"]

MOST_GROUPS_IN_DETAIL = 4
LOG_AXIS_FROM = 100
"""A curve that falls by more than this factor would look flat on a linear axis."""
TASK_BASELINES = {"mse": ("last_frame_mse", "repeating the last frame")}
"""For a task's metric, the key and the label of the baseline that is measured beside it."""

_X_AXES = {
    "steps": ("step", "step"),
    "tokens": ("tokens", "training tokens"),
    "time": ("train_seconds", "training time (s)"),
}
_NEVER_SMOOTHED = "beta", "teacher_forcing", "lr", "train/nudge", "valid/"


@dataclass(frozen=True)
class Curves:
    """Makes series and plots of logged keys. A group's colour is its index in `groups`."""

    groups: Sequence[Group]
    against: Against = "steps"

    def __post_init__(self) -> None:
        key = _X_AXES[self.against][0]
        for run in self.runs:
            logged = run.curves.get(key) or not run.step
            require(logged, f"{run.name} has not logged {key}; leave out --against {self.against}.")

    @property
    def runs(self) -> list[History]:
        return [run for group in self.groups for run in group.runs]

    @property
    def lone(self) -> Group | None:
        """The group, if there is only one. Then a figure shows training and validation together, and not one key."""
        return self.groups[0] if len(self.groups) == 1 else None

    def in_detail(self, key: str) -> Iterator[tuple[Group, str, str]]:
        """The groups that logged `key` and get figures of their own, with a suffix for names and one for titles."""
        having = [(number, group) for number, group in enumerate(self.groups, 1) if key in group.runs[0].curves]
        for number, group in having[:MOST_GROUPS_IN_DETAIL]:
            yield (group, "", "") if self.lone else (group, f"_{number}", f": {group.name}")

    def of_one(self, group: Group, labels: Mapping[str, str]) -> list[Series]:
        return [self.series(group, key, label, place) for place, (key, label) in enumerate(labels.items())]

    def of_each(self, key: str) -> list[Series]:
        return [self.series(group, key, self.label(group), place) for place, group in enumerate(self.groups)]

    def label(self, group: Group) -> str:
        return "" if self.lone else group.name

    def series(self, group: Group, key: str, label: str, colour: int) -> Series:
        """Only at steps that every seed has logged, since a mean over the surviving seeds would be biased."""
        curves = [run.curves.get(key, {}) for run in group.runs]
        steps = [step for step in curves[0] if all(step in curve for curve in curves)]
        places = [{0: 0} | run.curves.get(_X_AXES[self.against][0], {}) for run in group.runs]
        x = numbers([[place.get(step) for step in steps] for place in places]).mean(0)
        y = numbers([[curve[step] for step in steps] for curve in curves])
        noisy = not key.startswith(_NEVER_SMOOTHED) and len(steps) >= FEWEST_SMOOTHED
        if noisy and len(curves) > 1:
            y = np.array([smoothed(row, np.arange(len(row))) for row in y])
        series = over_seeds(label, x, y, colour)
        return replace(series, smooth=noisy and len(curves) == 1, markers=key.startswith("valid/"), note=key)

    def plot(self, name: str, title: str, series: list[Series], y_label: str = "", **options: Any) -> Iterator[Plot]:
        """Yield a line plot, unless no series has a point. Without an `x_label`, its x axis is training progress."""
        if drawn := with_points(series):
            labels = {"title": title, "x_label": _X_AXES[self.against][1], "y_label": y_label or title.lower()}
            yield Plot(name, drawn, labels | options, lines, over_training="x_label" not in options)


def task_plots(curves: Curves) -> Iterator[Plot]:
    loss = _shared_label(curves.runs, "loss")
    if curves.lone:
        both = curves.of_one(curves.lone, {"train/task_loss": "training", "valid/loss": "validation"})
        yield from curves.plot("loss", "Task loss", both, loss, log_y=_spans_decades(both))
    else:
        train, valid = curves.of_each("train/task_loss"), curves.of_each("valid/loss")
        yield from curves.plot("loss", "Training task loss", train, f"training {loss}", log_y=_spans_decades(train))
        yield from curves.plot(
            "valid_loss", "Validation loss", valid, f"validation {loss}", log_y=_spans_decades(valid)
        )
    for name in dict.fromkeys(name for run in curves.runs for name in run.task_metrics()):
        yield from _metric_plot(curves, name)
    losses, fooled = curves.of_each("train/adversarial_loss"), curves.of_each("train/attack_success")
    yield from curves.plot("adversarial_loss", "Loss on attacked texts", losses, "adversarial loss (nats per text)")
    yield from curves.plot("attack_success", "Success of the attack in training", fooled, "success rate")


def _metric_plot(curves: Curves, name: str) -> Iterator[Plot]:
    label, series = f"validation {_shared_label(curves.runs, name)}", curves.of_each(f"valid/{name}")
    if curves.lone and name in TASK_BASELINES:
        key, baseline = TASK_BASELINES[name]
        own, other = curves.of_one(curves.lone, {f"valid/{name}": "model", f"valid/{key}": baseline})
        series = [own, replace(other, dashed=True, markers=False)]
    # The final BLEU is from beam search, so the curve need not end at it.
    how = "by greedy search on a sample" if name == "bleu" else "on a sample"
    yield from curves.plot(name, f"{capital(label)}, {how}", series, label, log_y=_spans_decades(series))


def _spans_decades(series: list[Series]) -> bool:
    """Whether the lines fall by orders of magnitude, as a squared error does."""
    values = [y[~np.isnan(y)] for y in (numbers(line.y) for line in with_points(series))]
    return any(0 < LOG_AXIS_FROM * y[-1] < y[0] for y in values)


def schedule_plots(curves: Curves) -> Iterator[Plot]:
    betas = zip(curves.of_each("beta"), curves.groups, strict=True)
    weighing = [beta for beta, group in betas if "train/free_energy" in group.runs[0].curves]
    yield from curves.plot("beta", "Beta, the weight of free energy", weighing, "beta")
    ratios = with_points(curves.of_each("teacher_forcing"))
    lowest = min((np.nanmin(numbers(line.y)) for line in ratios), default=1)
    if lowest < 1:
        yield from curves.plot("teacher_forcing", "Teacher forcing", ratios, y_range=(lowest - 0.05, 1.009))
    yield from curves.plot("lr", "Learning rate", curves.of_each("lr"))
    yield from curves.plot("grad_norm", "Gradient norm", curves.of_each("grad_norm"), log_y=True)
    yield from curves.plot("tokens_per_second", "Tokens per second", curves.of_each("tokens_per_second"))
    shares = curves.of_each("flops_share")
    yield from curves.plot("flops_share", "Share of the GPU's peak FLOPs", shares, "share of peak FLOPs")


def chosen_plots(curves: Curves, keys: Sequence[str]) -> Iterator[Plot]:
    """One plot of the keys that the user named. With several groups, colours mark groups and markers mark keys."""
    logged = dict.fromkeys(key for run in curves.runs for key in run.curves)
    for key in keys:
        require(key in logged, f"These runs have not logged {key}.{did_you_mean(key, logged)}")
    if curves.lone:
        series = curves.of_one(curves.lone, {key: key for key in keys})
    else:
        series = [
            replace(line, label=f"{line.label}: {key}" if len(keys) > 1 else line.label, shape=place)
            for place, key in enumerate(keys)
            for line in curves.of_each(key)
        ]
    yield from curves.plot("metrics", ", ".join(keys), series, keys[0] if len(keys) == 1 else "value")


def other_plots(curves: Curves, drawn: Sequence[Plot]) -> Iterator[Plot]:
    """A plot for each key that a module other than ours has logged, and that no other plot shows."""
    shown = {line.note for plot in drawn for line in plot.series} | {"step"}
    for key in dict.fromkeys(key for run in curves.runs if run.config is None for key in run.curves):
        if key not in shown and not key.startswith("valid/"):
            yield from curves.plot(key, key, curves.of_each(key), key)


def over_seeds(label: str, x: Values, y: np.ndarray, colour: int) -> Series:
    """The mean of the rows of y, and one standard deviation to each side if there are several."""
    mean = y.mean(0)
    band = (mean - y.std(0, ddof=1), mean + y.std(0, ddof=1)) if len(y) > 1 else None
    return Series(label, x, mean, band=band, colour=colour)


def with_points(series: list[Series]) -> list[Series]:
    return [each for each in series if not np.isnan(numbers(each.y)).all()]


def capital(text: str) -> str:
    """With a capital first letter, unless it is a name such as chrF."""
    return text if text[1:] != text[1:].lower() and " " not in text else text[:1].upper() + text[1:]


def _shared_label(runs: Sequence[History], metric: str) -> str:
    labels = {run.label(metric) for run in runs if "labels" in run.summary}
    return labels.pop() if len(labels) == 1 else metric.replace("_", " ")
