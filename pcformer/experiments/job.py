"""One run of an experiment: what is asked of it, and what its folder has recorded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean, median
from typing import Any, Literal, Self

from pcformer.config import Config, flatten
from pcformer.experiments.folder import ExperimentFolder
from pcformer.experiments.metrics import direction
from pcformer.runs.files import read_json
from pcformer.runs.folder import Row, RunFolder
from pcformer.runs.resuming import CURES_FOR_DIVERGENCE

Split = Literal["valid", "test"]


@dataclass(frozen=True)
class Job:
    config: Config
    chosen: bool = False
    """Whether the choosing is over and this run was chosen. Only then may it see the test split."""

    @classmethod
    def within(cls, folder: ExperimentFolder, label: str, config: Config, seed: int, chosen: bool = False) -> Self:
        """The name holds the steps, because a run that is continued past its schedule does not equal a longer run."""
        out = folder.runs / f"{label}_steps{config.train.steps}_seed{seed}"
        log = replace(config.log, report=False, wandb_group=config.log.wandb_group or folder.path.resolve().name)
        return cls(replace(config, out=str(out), seed=seed, log=log), chosen)

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.config.out)

    @property
    def name(self) -> str:
        return self.folder.path.name

    @property
    def test_file(self) -> Path:
        return self.folder.path / "test.json"

    @property
    def shared_marker(self) -> Path:
        return self.folder.path / "shared-device"

    @property
    def status(self) -> Literal["finished", "diverged", "unfinished"]:
        """Divergence is an outcome: the run would only diverge again, unless a setting that cures it has changed."""
        if self.folder.summary.exists():
            return "finished"
        if not self.folder.diverged.exists():
            return "unfinished"
        stored, wanted = flatten(self.folder.read_config()), flatten(self.config)
        return "diverged" if all(stored[key] == wanted[key] for key in CURES_FOR_DIVERGENCE) else "unfinished"


class Run:
    """A job's results. Each file is read once."""

    def __init__(self, job: Job) -> None:
        self.job, self.config, self.summary = job, job.config, job.folder.read_summary()
        tested = job.chosen and job.test_file.exists()
        self.figures = {"valid": self.summary.get("valid", {}), "test": read_json(job.test_file) if tested else {}}

    def figure(self, name: str, split: Split = "valid") -> Any:
        """None if the run has not finished, or has no such figure, or the figure was not finite."""
        return self.figures[split].get(name)

    @cached_property
    def rows(self) -> list[Row]:
        return self.job.folder.metrics.read()

    def curve(self, name: str) -> dict[float, float]:
        """A validation figure by step."""
        return {row["step"]: value for row in self.rows if (value := row.get(f"valid/{name}")) is not None}

    @cached_property
    def seconds(self) -> float:
        """Training time at the run's median speed, which leaves out compiling and a process's slow first steps."""
        return self.summary["tokens"] / median(row["tokens_per_second"] for row in self.rows)

    def record(self, metric: str) -> dict[str, Any]:
        train = self.config.train
        return {
            "run": self.job.name,
            "seed": self.config.seed,
            "lr": train.lr,
            "steps": train.steps,
            "status": self.job.status,
            **{name: self.figure(name) for name in (metric, "loss", "prediction_error")},
            "seconds": self.seconds if self.summary else None,
        }


def mean_figure(runs: Sequence[Run], name: str, split: Split = "valid") -> float | None:
    """None unless every run has the figure: a mean over the survivors would flatter an unstable setting."""
    values = [run.figure(name, split) for run in runs]
    return fmean(values) if values and None not in values else None


def mean_figures(runs: Sequence[Run], metric: str, split: Split = "valid") -> dict[str, float]:
    names = metric, "loss", "perplexity", "prediction_error"
    return {name: value for name in names if (value := mean_figure(runs, name, split)) is not None}


def shortfall(runs: Sequence[Run], metric: str) -> tuple[float, float]:
    """The key to choose by, on validation data alone. Lower is better, and the loss breaks ties."""
    value, loss = mean_figure(runs, metric), mean_figure(runs, "loss")
    return (math.inf, math.inf) if value is None or loss is None else (-direction(metric) * value, loss)
