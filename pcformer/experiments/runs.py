"""One run of an experiment: the job that trains it, and what its folder has recorded."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean, median
from typing import TYPE_CHECKING, Any, Literal, Self, cast

import numpy as np

import pcformer
from pcformer.config import Config, flatten
from pcformer.config.length import scaled
from pcformer.errors import RunStopped
from pcformer.experiments.runner import Job
from pcformer.experiments.statistics import Interval, correlation, t_interval, within_range
from pcformer.report.table import format_cell
from pcformer.runs.files import read_json, write_json, write_text
from pcformer.runs.folder import Row, RunFolder
from pcformer.runs.resuming import CURES_FOR_DIVERGENCE

if TYPE_CHECKING:
    from pcformer.data.module import TaskData
    from pcformer.model.decoder import LayerClass
    from pcformer.tasks import Task
    from pcformer.training.parts import Parts

Split = Literal["valid", "test"]

# Hidden, so that it can be written before `fit`, which takes only an empty folder or a run's.
_SHARED = ".shared-device"


@dataclass(frozen=True)
class Setup:
    """What is trained. The classes are pickled with a job, so that a worker imports them."""

    config: Config
    layer: "LayerClass"
    task: "type[Task]"
    solver: type | None

    @property
    def parts(self) -> "Parts":
        from pcformer.training.parts import Parts

        return Parts(self.layer, self.task, solver=self.solver)

    def data(self) -> "TaskData":
        """With the pretrained model's tokenizer, whose chat template decides how text in it is read."""
        from pcformer.loading.pretrained import data_for, open_source

        config, name = self.config, self.config.model.pretrained
        return data_for(open_source(name), config, self.task) if name else self.task.data_class(config)

    def validates_on_conversations(self) -> bool:
        from pcformer.data.language import LanguageData

        if not issubclass(self.task.data_class, LanguageData):
            return False
        return cast(LanguageData, self.data()).holds_conversations("valid")

    def steps_per_epoch(self) -> float:
        return self.data().steps_per_epoch()


@dataclass(frozen=True)
class TrainingJob(Setup, Job):
    chosen: bool = False
    """Whether tuning has selected this run. Only then is it evaluated on the test split."""
    test_hash: str | None = None
    """Identifies the test split, if the run is to be measured on it."""
    shares_device: bool = False
    excused: tuple[str, ...] = ()
    """Settings that `fit` should not warn of as unused, such as those meant for another variant."""

    @classmethod
    def within(cls, experiment: Path, label: str, setup: Setup, seed: int, chosen: bool = False) -> Self:
        """The name holds the steps, because a run that is continued past its schedule does not equal a longer run."""
        config = setup.config
        out = experiment / "runs" / f"{label}_steps{config.train.steps}_seed{seed}"
        log = replace(config.log, report=False, wandb_group=config.log.wandb_group or experiment.resolve().name)
        return cls(replace(config, out=str(out), seed=seed, log=log), setup.layer, setup.task, setup.solver, chosen)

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
    def shared_its_device(self) -> bool:
        """Whether other jobs distorted its times. Format 1 named the marker file without a dot."""
        return any((self.folder.path / name).exists() for name in (_SHARED, "shared-device"))

    @property
    def status(self) -> Literal["finished", "diverged", "unfinished"]:
        """Divergence is an outcome: the run would only diverge again, unless a setting that cures it has changed."""
        if self.folder.summary.exists():
            return "finished"
        if not self.folder.diverged.exists():
            return "unfinished"
        stored, wanted = flatten(self.folder.read_config()), flatten(self.config)
        return "diverged" if all(stored[key] == wanted[key] for key in CURES_FOR_DIVERGENCE) else "unfinished"

    def is_done(self) -> bool:
        return self.status != "unfinished" and not self._awaits_test()

    def work(self) -> None:
        if self.status == "unfinished":
            self._train()
        if self._awaits_test():
            self._test()

    def outcome(self) -> str:
        return "diverged" if self.status == "diverged" else f"valid loss {format_cell(Run(self).metric('loss'))}"

    def for_worker(self, shares_device: bool) -> Self:
        """Several progress bars cannot share a terminal."""
        quiet = replace(self.config, log=replace(self.config.log, progress=False))
        return replace(self, config=quiet, shares_device=shares_device)

    def _awaits_test(self) -> bool:
        return self.status == "finished" and self.test_hash is not None and not self.test_file.exists()

    def _train(self) -> None:
        from pcformer.tasks.settings import excusing

        # Marked before training, so that a killed job leaves the mark too.
        if self.shares_device:
            write_text(self.folder.path / _SHARED, "Other jobs ran on the same device, and distorted the times.\n")
        elif not self.folder.has_work():
            (self.folder.path / _SHARED).unlink(missing_ok=True)
        try:
            with excusing(self.excused):
                # A timing run is shorter than the plan. Scaling it here keeps `fit` from announcing that for each job.
                pcformer.fit(scaled(self.config), layer=self.layer)
        except RunStopped:
            if self.status != "diverged":
                raise

    def _test(self) -> None:
        accelerator = self.config.train.accelerator
        # The data may have moved, or gained its test split, since the run was trained.
        data = {key: value for key, value in flatten(self.config).items() if key.startswith("data.")}
        task = pcformer.load(self.config.out, None if accelerator == "auto" else accelerator, self.layer, data)
        write_json(self.test_file, task.evaluate(split="test") | {"data_hash": self.test_hash})


class Run:
    """A job's results. Each file is read once."""

    def __init__(self, job: TrainingJob) -> None:
        self.job, self.config, self.summary = job, job.config, job.folder.read_summary()
        tested = job.chosen and job.test_file.exists()
        self.metrics = {"valid": self.summary.get("valid", {}), "test": read_json(job.test_file) if tested else {}}

    def metric(self, name: str, split: Split = "valid") -> Any:
        """None if the run has not finished, or has no such metric, or the metric was not finite."""
        return self.metrics[split].get(name)

    @cached_property
    def rows(self) -> list[Row]:
        return self.job.folder.metrics.read()

    def curve(self, name: str) -> dict[float, float]:
        """A validation metric by step. Step 0 is left out: it would dominate a correlation or an interpolation."""
        values = {row["step"]: row.get(f"valid/{name}") for row in self.rows}
        return {step: value for step, value in values.items() if step and value is not None}

    def metric_after(self, share: float, name: str) -> float | None:
        """The validation metric after this share of the steps, interpolated. None before the first validation."""
        curve = self.curve(name)
        if not curve:
            return None
        value = float(np.interp(share * self.config.train.steps, list(curve), list(curve.values()), left=math.nan))
        return None if math.isnan(value) else value

    @cached_property
    def seconds(self) -> float:
        """Training time at the run's median speed, which leaves out compiling and a process's slow first steps."""
        return self.summary["tokens"] / median(filter(None, (row.get("tokens_per_second") for row in self.rows)))

    def record(self, metric: str) -> dict[str, Any]:
        train = self.config.train
        return {
            "run": self.job.name,
            "seed": self.config.seed,
            "lr": train.lr,
            "steps": train.steps,
            "status": self.job.status,
            **{name: self.metric(name) for name in (metric, "loss", "prediction_error")},
            "seconds": self.seconds if self.summary else None,
        }


def timing_fault(runs: Sequence[Run]) -> str | None:
    """Why the times of these finished runs cannot be compared, if they cannot."""
    if any(run.job.shared_its_device for run in runs):
        return "jobs shared a device, so their times are distorted"
    return "they were timed on different devices" if len({run.summary["device"] for run in runs}) > 1 else None


def mean_metric(runs: Sequence[Run], name: str, split: Split = "valid") -> float | None:
    """None unless every run has the metric: a mean over the survivors would flatter an unstable setting."""
    values = [run.metric(name, split) for run in runs]
    return fmean(values) if values and None not in values else None


def mean_metrics(runs: Sequence[Run], metric: str, split: Split = "valid") -> dict[str, float]:
    names = metric, "loss", "perplexity", "prediction_error"
    return {name: value for name in names if (value := mean_metric(runs, name, split)) is not None}


def metric_interval(runs: Sequence[Run], name: str) -> Interval:
    """Over seeds, of a validation metric that every run has."""
    from pcformer.tasks.classification import ClassificationTask
    from pcformer.tasks.language import LanguageTask
    from pcformer.tasks.translation import TranslationTask

    interval = within_range(t_interval([run.metric(name) for run in runs]), name)
    # The frames task's loss may be a Gaussian log-likelihood, and a user's task may have any loss.
    has_cross_entropy = issubclass(runs[0].job.task, LanguageTask | TranslationTask | ClassificationTask)
    return interval.clipped(0) if name == "loss" and has_cross_entropy else interval


def ranking_key(runs: Sequence[Run], metric: str) -> tuple[float, float]:
    """A sort key from validation data alone. Lower is better, and the loss breaks ties."""
    value, loss = mean_metric(runs, metric), mean_metric(runs, "loss")
    if value is None or loss is None:
        return math.inf, math.inf
    return -runs[0].job.task.judged_by[metric].sign * value, loss


def error_and_loss(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Pearson's r on validation data, in each way that these runs allow. Twins have no prediction error.

    Within a run both metrics fall with training, which alone makes r high; their changes are less bound to that trend.
    """
    runs = [run for run in runs if None not in (run.metric("prediction_error"), run.metric("loss"))]
    curves = [_curves(run) for run in runs]
    finals = [[run.metric(name) for run in runs] for name in ("prediction_error", "loss")]
    found = {
        "within runs": _mean([correlation(*pair) for pair in curves]),
        "within runs, changes between validations": _mean([correlation(*np.diff(pair)) for pair in curves]),
        "across runs": (correlation(*finals), len(runs)),
    }
    return [{"scope": scope, **asdict(r), "runs": count} for scope, (r, count) in found.items() if r]


def _curves(run: Run) -> list[list[float]]:
    error, loss = run.curve("prediction_error"), run.curve("loss")
    return [[curve[step] for step in error if step in loss] for curve in (error, loss)]


def _mean(correlations: Sequence[Interval | None]) -> tuple[Interval | None, int]:
    """The mean over runs, with its t interval cut to the range of r."""
    values = [r.mean for r in correlations if r]
    return t_interval(values).clipped(-1, 1) if values else None, len(values)
