"""What runs have logged so far, arranged for drawing. Runs that differ only in their seed form a group."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pcformer.config import Config, expand_home, flatten, setting_text
from pcformer.errors import require
from pcformer.report.lightning_logs import LightningLog
from pcformer.runs.files import read_json
from pcformer.runs.folder import RunFolder
from pcformer.runs.resuming import essential_settings

Curve = dict[float, float | None]
"""Values by step. None stands for a value that was not finite."""

RunSource = RunFolder | LightningLog | str | Path

_SEED = re.compile(r"[\W_]*((?<![a-z])(seed|s)[\W_]*\d*)?$")
_OF_EVERY_TASK = (
    *("loss", "targets", "free_energy", "prediction_error"),
    *("mean_baseline", "copy_baseline", "effective_rank", "calibration", "gradient_cosine"),
)
_DERIVED = "valid/variance_explained", "valid/best_baseline"


@dataclass(frozen=True)
class History:
    name: str
    folder_name: str
    """The shortest ending of its path that tells it from the other runs."""
    config: Config | None
    """None for the log of a module that is not ours."""
    curves: dict[str, Curve]
    summary: dict[str, Any] = field(default_factory=dict)
    """Empty until the run has finished."""
    planned_steps: int = 0
    """0 if unknown, as under a user's own Trainer."""
    divergence: str = ""
    """What became NaN or infinite, and when. Empty if nothing did."""
    layer: str = ""
    """The name of its layers' class, which the config does not hold."""
    fingerprints: dict[str, str | None] = field(default_factory=dict)
    """Content hashes of its data, the user's code and the pretrained weights, as far as the run recorded them."""

    @property
    def errors_at_output(self) -> bool:
        return self.config is not None and self.config.model.errors_at_output

    @property
    def has_precision(self) -> bool:
        """With precision, free energy is a log-likelihood, and only the squared error is on the baselines' scale."""
        return self.config is not None and self.config.model.predictive.precision

    @property
    def seed(self) -> int | None:
        return self.config.seed if self.config else None

    @property
    def step(self) -> int:
        return int(self.last("step") or self.summary.get("step", 0))

    def last(self, key: str) -> float | None:
        return next(reversed(self.curves.get(key, {}).values()), None)

    def numbered_keys(self, prefix: str) -> list[str]:
        """The keys that are `prefix` and a number, in the order of their numbers."""
        keys = [key for key in self.curves if key.startswith(prefix) and key[len(prefix) :].isdecimal()]
        return sorted(keys, key=lambda key: int(key[len(prefix) :]))

    def layer_keys(self, metric: str) -> list[str]:
        return self.numbered_keys(f"{metric}/layer_")

    def layer_label(self, number: int) -> str:
        """With `place: output`, the only error path is logged as layer_0 but shown as `output`."""
        return "output" if self.errors_at_output else f"layer {number}"

    def label(self, metric: str) -> str:
        """The task's display name for a metric. Only a finished run has recorded these."""
        return self.summary.get("labels", {}).get(metric, metric.replace("_", " "))

    def task_metrics(self) -> list[str]:
        """The validation curves that are the task's own, beside the loss."""
        own = [name for name in self._latest() if "/" not in name and name not in _OF_EVERY_TASK]
        return [name for name in own if name in self.summary.get("labels", own)]

    def validation(self) -> dict[str, Any]:
        """The final metrics or, until there are any, the latest."""
        metrics = self.summary.get("valid") or self._latest()
        return {name: value for name, value in metrics.items() if "/iteration_" not in name}

    def _latest(self) -> dict[str, float | None]:
        logged = (key for key in self.curves if key.startswith("valid/") and not key.startswith(_DERIVED))
        return {key.removeprefix("valid/"): self.last(key) for key in logged}


@dataclass(frozen=True)
class Group:
    """One setting under one or more seeds: one line in a figure."""

    name: str
    runs: Sequence[History]


def seed_groups(runs: Sequence[History], labels: Sequence[str] | None = None) -> list[Group]:
    """Group the runs that differ only in their seed, in the order of each group's first run.

    Each run is renamed after its group, so that figures and tables agree.
    """
    found: list[list[History]] = []
    for run in runs:
        if group := next((group for group in found if all(_differ_only_in_seed(run, one) for one in group)), None):
            group.append(run)
        else:
            found.append([run])
    names = _group_names(found)
    require(
        labels is None or len(labels) == len(found),
        f"--legend needs one name for each of the {len(found)} lines: {', '.join(names)}.",
    )
    require(len(set(labels or names)) == len(found), "--legend needs a different name for each line.")
    return [
        Group(name, [replace(run, name=f"{name}, seed {run.seed}" if len(group) > 1 else name) for run in group])
        for name, group in zip(labels or names, found, strict=True)
    ]


def _differ_only_in_seed(run: History, other: History) -> bool:
    """Equal settings are not enough: a file that they name may have been edited between the two runs."""
    same_inputs = all(other.fingerprints.get(name, value) == value for name, value in run.fingerprints.items())
    return run.seed != other.seed and _setting(run) == _setting(other) and same_inputs


def _setting(run: History) -> dict[str, Any]:
    if run.config is None:
        return {}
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


def open_run(run: RunSource) -> RunFolder | LightningLog:
    if isinstance(run, RunFolder | LightningLog):
        return run
    return LightningLog.find(expand_home(run)) or RunFolder.existing(run)


def read_histories(runs: Sequence[RunSource]) -> list[History]:
    """One history for each distinct run, named by the shortest path ending that tells the runs apart."""
    distinct = {run.source.resolve(): run for run in map(open_run, runs)}
    return [_read(run, name) for run, name in zip(distinct.values(), short_names(list(distinct)), strict=True)]


def short_names(paths: list[Path]) -> list[str]:
    """The shortest endings that tell these distinct paths apart."""
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    return [Path(*path.parts[-depth:]).as_posix() for path in paths]


def _read(run: RunFolder | LightningLog, name: str) -> History:
    if isinstance(run, LightningLog):
        return History(name, name, run.read_config(), _curves(run.read_rows()))
    config, curves, summary = run.read_config(), _curves(run.metrics.read()), run.read_summary()
    # A finished run that is being continued still has the summary of its earlier end.
    outdated = summary.get("step", 0) < max(curves.get("step", {}), default=0)
    divergence = run.diverged.read_text(encoding="utf-8").strip() if run.diverged.exists() else ""
    layer = run.layer_name().rpartition(":")[2]
    planned = config.train.steps if run.source == run.path else 0
    fingerprints = _fingerprints(run, summary)
    return History(name, name, config, curves, {} if outdated else summary, planned, divergence, layer, fingerprints)


def _fingerprints(run: RunFolder, summary: Mapping[str, Any]) -> dict[str, str | None]:
    stored = run.read_fingerprints()
    data = stored.get("data") or summary.get("data_hashes", {})
    found = {f"data.{split}": data[split] for split in ("train", "valid", "code") if split in data}
    if run.origin.exists() and (weights := read_json(run.origin).get("fingerprint")):
        found["pretrained"] = weights
    return found | {part: stored[part] for part in ("layer", "task", "solver") if part in stored}


def _curves(rows: Iterable[Mapping[str, Any]]) -> dict[str, Curve]:
    curves: defaultdict[str, Curve] = defaultdict(dict)
    for row in rows:
        for key, value in (_derived(row) | dict(row)).items():
            curves[key][row["step"]] = value
    return dict(curves)


def _derived(row: Mapping[str, Any]) -> dict[str, float | None]:
    """The share of variance explained and the better baseline, overall and by layer; and what inference changed.

    The error of predicting the mean is the observations' variance.
    """
    derived: dict[str, float | None] = {}
    if (before := row.get("train/energy_before")) and (after := row.get("train/energy_after")) is not None:
        derived["train/energy_change"] = 100 * (after - before) / abs(before)
    for layer in (key.removeprefix("valid/mean_baseline") for key in row if key.startswith("valid/mean_baseline")):
        error, mean, copy = (
            row.get(f"valid/{name}{layer}") for name in ("prediction_error", "mean_baseline", "copy_baseline")
        )
        derived[f"valid/variance_explained{layer}"] = 1 - error / mean if mean and error is not None else None
        derived[f"valid/best_baseline{layer}"] = min((one for one in (mean, copy) if one is not None), default=None)
    return derived
