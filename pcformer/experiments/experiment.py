"""What a comparison and a sweep share: stages of jobs, run all at once or one by one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from pcformer.config import Config, expand_home, flatten, override
from pcformer.config.length import SCHEDULES, in_steps
from pcformer.config.reading import FORMAT_VERSION, choices, read_as_version
from pcformer.errors import UserError, require
from pcformer.experiments.compiling import compile_all
from pcformer.experiments.inputs import input_files
from pcformer.experiments.reuse import InputCheck, require_known_weights
from pcformer.experiments.runner import Runner
from pcformer.experiments.runs import Run, Setup, TrainingJob
from pcformer.report.results import FIGURES, REPORT, RESULTS, Results
from pcformer.report.table import Table
from pcformer.runs.files import claim_outputs, read_json, write_json
from pcformer.runs.folder import is_unused, locked

if TYPE_CHECKING:
    from pcformer.model.decoder import LayerClass

Layer: TypeAlias = "LayerClass | str | None"
"""A layer's class, or its name as `module:Class`. None is the built-in one."""

MAX_JOBS = 10_000
COMMON_SETTINGS = ("task", "seed", "out")
MARKER = "experiment.json"
_OF_EACH_JOB = "seed", "train.steps", "train.lr", "train.new_parts_lr"


@dataclass(frozen=True)
class JobStage:
    name: str
    jobs: Callable[[], list[TrainingJob]]
    """May depend on the results of earlier stages."""
    numbered: bool = True
    """Whether `--job` can run its jobs. If their count depends on results, only the whole command runs them."""
    alone: bool = False
    """Whether its jobs need the device to themselves."""


class Experiment(ABC):
    command: ClassVar[str]
    outputs: ClassVar[tuple[str, ...]]
    """The files that `summarise` writes."""

    def __init__(self, config: Config, seeds: int, metric: str | None) -> None:
        require(1 <= seeds <= MAX_JOBS, f"--seeds must be from 1 to {MAX_JOBS:,}, not {seeds}.")

        from pcformer.tasks import task_class

        self.config, self.seeds = config, range(config.seed, config.seed + seeds)
        known = task_class(config.task).judged_by
        self.metric = metric or next(iter(known))
        require(self.metric in known, f"The {config.task} task has no --metric {metric}; use {' or '.join(known)}.")
        self.folder = folder_of(config, self.command)
        marker = read_marker(self.folder)
        self.version = marker.get("format_version", 1) if marker else FORMAT_VERSION
        """The format version of the folder, which decides the defaults."""
        self.failures: dict[str, str] = {}
        """What went wrong, by the name of the run."""
        self._inputs = InputCheck()
        self._checked_layers: set[type] = set()

    def _require_measurable(self, setups: Iterable[Setup]) -> None:
        require(
            self.metric != "bits_per_byte" or not any(setup.validates_on_conversations() for setup in setups),
            "Conversations have no bits_per_byte. Give --metric loss, which compares only models with one tokenizer.",
        )

    @abstractmethod
    def stages(self) -> list[JobStage]: ...

    @abstractmethod
    def summarise(self) -> Results:
        """Read the runs, and write the results into the folder."""

    def run(self, workers: int = 1) -> Results:
        """Do every job that is still to do, and return the results. Jobs that failed are listed under `failures`."""
        runner = Runner(workers, self.config.train.accelerator)
        claim_folder(self.folder, self.command)
        self.failures = {}
        with locked(self.folder), runner:
            claim_outputs(self.folder, self.outputs, input_files(self.config.data), adopt=True)
            for stage in self.stages():
                if jobs := stage.jobs():
                    self._run_stage(stage, jobs, runner)
            return self.summarise()

    def run_job(self, index: int) -> Run:
        """Do one job, as numbered in `job_table`. Many processes may do so at once."""
        stages = self._numbered_stages()
        total = sum(len(jobs) for _, jobs in stages)
        require(0 <= index < total, f"--job must be from 0 to {total - 1}, not {index}; --list_jobs shows them.")
        claim_folder(self.folder, self.command)
        for stage, jobs in stages:
            if index in jobs:
                break
            if waiting := [number for number, job in jobs.items() if job.status == "unfinished"]:
                raise UserError(f"Job {index} needs the results of job {waiting[0]} ({stage.name}); run that first.")
        with Runner() as runner:
            self._run_stage(stage, [jobs[index]], runner)
        return Run(jobs[index])

    def job_table(self) -> Table:
        rows = [[stage.name, f"{min(jobs)}-{max(jobs)}"] for stage, jobs in self._numbered_stages()]
        return Table(["stage", "jobs"], rows)

    def _numbered_stages(self) -> list[tuple[JobStage, dict[int, TrainingJob]]]:
        numbers = count()
        return [(stage, {next(numbers): job for job in stage.jobs()}) for stage in self.stages() if stage.numbered]

    def _run_stage(self, stage: JobStage, jobs: Sequence[TrainingJob], runner: Runner) -> None:
        # The first stage has a job of every variant, so `--job` too sees the runs that it would be pooled with.
        require_known_weights([*self.stages()[0].jobs(), *jobs])
        runner.run(stage.name, [self._checked(job) for job in jobs], stage.alone)
        self.failures |= runner.failures
        # In tuning, divergence is a result. For a selected run it is a failure.
        self.failures |= {job.name: "It diverged." for job in jobs if job.chosen and job.status == "diverged"}

    def _job_report(self, runs: Sequence[Run]) -> Results:
        """Devices, failures and warnings. Other processes may have trained the runs, so each is checked again."""
        require_known_weights([run.job for run in runs])
        for run in runs:
            self._inputs.require_same(run.job)
        diverged = [run.job.name for run in runs if run.job.status == "diverged" and run.job.name not in self.failures]
        failed = [f"{name} failed. {message}" for name, message in self.failures.items()]
        return {
            "devices": sorted({run.summary["device"] for run in runs if run.summary}),
            "failures": self.failures,
            "warnings": [*failed, *(f"{name} diverged." for name in diverged)],
        }

    def _checked(self, job: TrainingJob) -> TrainingJob:
        """The job, ready to run. Refuses a stored run that had other inputs, and drops an outdated test result."""
        self._inputs.require_same(job)
        self._check_layer(job)
        hashes = self._inputs.data_hashes(job)  # Refuses bad data before any job starts.
        test_hash = hashes.get("test") if job.chosen else None
        if job.chosen and job.test_file.exists() and read_json(job.test_file)["data_hash"] != test_hash:
            job.test_file.unlink()
        scaled = set(SCHEDULES) - choices(job.config).by_user  # Planning changed these, and the user did not.
        job = replace(job, test_hash=test_hash, excused=(*self._meant_for_others(job.config), *scaled))
        if job.config.train.compile != "auto":
            return job
        return replace(job, config=override(job.config, {"train.compile": self._compiles}))

    @cached_property
    def _compiles(self) -> bool:
        return compile_all(self.stages()[0].jobs())

    def _meant_for_others(self, config: Config) -> tuple[str, ...]:
        """The settings that a twin shares with a predictive model, or a backprop run with predictive coding."""
        settings, is_twin = flatten(config), config.model.kind != "predictive"
        others = [
            other
            for other in self._all_settings
            if (is_twin and other["model.kind"] == "predictive") or other["learning.rule"] != config.learning.rule
        ]
        return tuple(key for key, value in settings.items() if any(other.get(key) == value for other in others))

    @cached_property
    def _all_settings(self) -> list[dict[str, Any]]:
        return [flatten(job.config) for job in self.stages()[0].jobs()]

    def _check_layer(self, job: TrainingJob) -> None:
        """`fit` checks each run too, but by then others may have trained for hours."""
        import torch

        if job.layer not in self._checked_layers and not job.folder.weights.exists():
            job.parts.check_layer(job.config, torch.device("cpu"))
            self._checked_layers.add(job.layer)


def folder_of(config: Config, command: str) -> Path:
    return expand_home(f"runs/{command}" if config.out == Config.out else config.out)


def read_marker(folder: Path) -> dict[str, Any]:
    """The `command` that made the folder, and its `format_version`. Empty for a folder that holds no experiment."""
    return read_json(folder / MARKER) if (folder / MARKER).is_file() else {}


def claim_folder(folder: Path, command: str, parts: Collection[Path] = ()) -> None:
    """Mark an unused folder as the command's. Refuses one that holds anything but the paths in `parts`."""
    # Listed before the marker is read, since another job of an array may be claiming the folder just now.
    unused = is_unused(folder, parts)
    if read_marker(folder).get("command") == command:
        return
    require(unused, f"{folder} is not empty and was not made by pcformer {command}; choose another --out.")
    try:
        write_json(folder / MARKER, {"command": command, "format_version": FORMAT_VERSION})
    except OSError as error:
        raise UserError(f"Cannot write to {folder} ({error.strerror}); choose another --out.") from None


def output_names(*tables: str) -> tuple[str, ...]:
    return *(f"{table}.{suffix}" for table in tables for suffix in ("csv", "tex")), RESULTS, REPORT, FIGURES


def make_setup(config: Config, layer: Layer, version: int) -> Setup:
    """Check the settings, and resolve them as `fit` will."""
    from pcformer.loading.pretrained import resolved
    from pcformer.model.custom import with_layer_settings
    from pcformer.training.parts import Parts

    require(config.train.steps >= 1, "An experiment needs train.steps of at least 1.")
    require(
        config.train.devices * config.train.nodes == 1,
        "Each job of an experiment uses one device. Leave train.devices and train.nodes at 1, and raise --workers.",
    )
    parts = Parts.of(config, layer, None).for_training(config)
    config = read_as_version(resolved(config) if config.model.pretrained else config, version)
    parts.task.check(config)
    setup = Setup(with_layer_settings(config, parts.layer), parts.layer, parts.task, parts.solver)
    config = in_steps(setup.config, setup.steps_per_epoch)
    # These vary between jobs. Marking them as the user's keeps a job from inheriting them from a stored run.
    own = {key: value for key, value in flatten(config).items() if key in _OF_EACH_JOB}
    return replace(setup, config=override(config, own))


def check_size(jobs: int) -> None:
    require(jobs <= MAX_JOBS, f"That makes {jobs:,} jobs, and the limit is {MAX_JOBS:,}; ask for fewer.")
