"""What run folders have recorded so far, arranged for drawing. Runs that differ only in their seed form a group."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pcformer.config import Config, flatten, setting_text
from pcformer.errors import require
from pcformer.runs.folder import RunFolder
from pcformer.runs.resuming import essential_settings

Curve = dict[float, float | None]
"""Values by step. None stands for a value that was not finite."""

_SEED = re.compile(r"[\W_]*((?<![a-z])(seed|s)[\W_]*\d*)?$")
_OF_EVERY_TASK = (
    *("loss", "targets", "free_energy", "prediction_error"),
    *("mean_baseline", "copy_baseline", "effective_rank", "calibration"),
)


@dataclass(frozen=True)
class History:
    name: str
    config: Config
    curves: dict[str, Curve]
    summary: dict[str, Any]
    """Empty until the run has finished."""
    divergence: str
    """What became NaN or infinite, and when. Empty if nothing did."""
    layer: str = ""
    """The class of its layers, which is no setting."""

    @property
    def step(self) -> int:
        return int(self.last("step") or self.summary.get("step", 0))

    def last(self, key: str) -> float | None:
        return next(reversed(self.curves.get(key, {}).values()), None)

    def layer_keys(self, metric: str) -> list[str]:
        prefix = f"{metric}/layer_"
        return sorted((key for key in self.curves if key.startswith(prefix)), key=lambda key: int(key[len(prefix) :]))

    def label(self, metric: str) -> str:
        """What the run's task calls a metric. A run says so once it has finished."""
        return self.summary.get("labels", {}).get(metric, metric.replace("_", " "))

    def task_metrics(self) -> list[str]:
        """The validation curves that are the task's own, beside the loss."""
        logged = [key.removeprefix("valid/") for key in self.curves if key.startswith("valid/")]
        own = [name for name in logged if "/" not in name and name not in _OF_EVERY_TASK]
        return [name for name in own if name in self.summary.get("labels", own)]

    def validation(self) -> dict[str, Any]:
        """The final metrics or, until there are any, the latest."""
        latest = {key.removeprefix("valid/"): self.last(key) for key in self.curves if key.startswith("valid/")}
        return self.summary.get("valid", latest)


@dataclass(frozen=True)
class Group:
    """One setting under one or more seeds: one line in a figure."""

    name: str
    runs: Sequence[History]


def seed_groups(runs: Sequence[History], labels: Sequence[str] | None = None) -> list[Group]:
    """In the order of their first runs. Two runs with the same seed are no repeats, and stay apart."""
    found: list[list[History]] = []
    for run in runs:
        fitting = (
            group
            for group in found
            if _setting(group[0]) == _setting(run) and all(other.config.seed != run.config.seed for other in group)
        )
        if group := next(fitting, None):
            group.append(run)
        else:
            found.append([run])
    names = _group_names(found)
    require(
        labels is None or len(labels) == len(found),
        f"--legend needs one name for each of the {len(found)} lines: {', '.join(names)}.",
    )
    return [Group(name, group) for name, group in zip(labels or names, found, strict=True)]


def _setting(run: History) -> dict[str, Any]:
    data, settings = run.config.data, essential_settings(run.config)
    del settings["seed"]
    return settings | {"data": [data.train, data.valid, data.hub], "layer": run.layer}


def _group_names(groups: list[list[History]]) -> list[str]:
    """What the names of a group's runs have in common or, if that says nothing, the settings that set it apart."""
    stems = [os.path.commonprefix([run.name for run in group]) for group in groups]  # noqa: RUF071
    names = [_SEED.sub("", stem) if len(group) > 1 else stem for stem, group in zip(stems, groups, strict=True)]
    if all(names) and len(set(names)) == len(names):
        return names
    settings = [flatten(_setting(group[0])) for group in groups]
    keys = [key for key in settings[0] if any(other.get(key) != settings[0][key] for other in settings)]
    names = [", ".join(f"{key.rpartition('.')[2]} {setting_text(own.get(key))}" for key in keys) for own in settings]
    return names if all(names) and len(set(names)) == len(names) else [group[0].name for group in groups]


def read_histories(runs: Sequence[RunFolder]) -> list[History]:
    """One history for each distinct folder, named by the shortest path ending that tells the folders apart."""
    folders = {run.path.resolve(): run for run in runs}
    return [_read(run, name) for run, name in zip(folders.values(), _names(list(folders)), strict=True)]


def _names(paths: list[Path]) -> list[str]:
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    return [Path(*path.parts[-depth:]).as_posix() for path in paths]


def _read(run: RunFolder, name: str) -> History:
    curves: defaultdict[str, Curve] = defaultdict(dict)
    for row in run.metrics.read():
        for key, value in row.items():
            curves[key][row["step"]] = value
    summary = run.read_summary()
    # A finished run that is being continued still has the summary of its earlier end.
    outdated = summary.get("step", 0) < max(curves["step"], default=0)
    divergence = run.diverged.read_text(encoding="utf-8").strip() if run.diverged.exists() else ""
    return History(
        name,
        run.read_config(),
        dict(curves),
        {} if outdated else summary,
        divergence,
        run.layer_name().rpartition(":")[2],
    )
