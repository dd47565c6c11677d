"""What a comparison and a sweep share: stages of jobs, carried out all at once or one by one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import pcformer
from pcformer.config import Config, expand_home, flatten
from pcformer.config.reading import FORMAT_VERSION, read_as_version
from pcformer.errors import UserError, require
from pcformer.experiments.runner import Runner
from pcformer.experiments.runs import Run, Setup, Training
from pcformer.report.results import Results
from pcformer.report.table import Table
from pcformer.runs.files import read_json, write_json
from pcformer.runs.folder import is_unused, locked
from pcformer.runs.resuming import check_same_data, check_same_settings

if TYPE_CHECKING:
    from pcformer.model.decoder import LayerClass

Layer: TypeAlias = "LayerClass | str | None"
"""A layer's class, or its name as `module:Class`. None is the built-in one."""

MAX_JOBS = 10_000
COMMON_SETTINGS = ("task", "seed", "out")
MARKER = "experiment.json"


@dataclass(frozen=True)
class Stage:
    name: str
    size: int
    """How many job numbers it has. A stage of size 0 is not always needed, and only the whole command does it."""
    jobs: Callable[[], list[Training]]
    """May depend on the results of earlier stages."""
    alone: bool = False
    """Whether its jobs need the device to themselves."""


class Experiment(ABC):
    command: ClassVar[str]

    def __init__(self, config: Config, seeds: int, metric: str | None) -> None:
        from pcformer.tasks import task_class

        require(1 <= seeds <= MAX_JOBS, f"--seeds must be from 1 to {MAX_JOBS:,}, not {seeds}.")
        self.config, self.seeds = config, range(config.seed, config.seed + seeds)
        known = task_class(config.task).judged_by
        self.metric = metric or next(iter(known))
        require(self.metric in known, f"The {config.task} task has no --metric {metric}; use {' or '.join(known)}.")
        self.folder = folder_of(config, self.command)
        marker = read_marker(self.folder)
        self.version = marker.get("format_version", 1) if marker else FORMAT_VERSION
        """The format under which the folder was begun, which says what the command means."""
        self.failures: dict[str, str] = {}
        """What went wrong, by the name of the run."""
        self._hashes: dict[str, dict[str, str]] = {}
        self._sound_layers: set[type] = set()

    @abstractmethod
    def stages(self) -> list[Stage]: ...

    @abstractmethod
    def conclude(self) -> Results:
        """Read the runs, and write the results into the folder."""

    def run(self, workers: int = 1) -> Results:
        """Do every job that is still to do, and return the results. Jobs that failed are listed under `failures`."""
        runner = Runner(workers, self.config.train.accelerator)
        claim_folder(self.folder, self.command)
        self.failures = {}
        with locked(self.folder), runner:
            for stage in self.stages():
                if jobs := stage.jobs():
                    self._work_through(stage, jobs, runner)
            return self.conclude()

    def run_job(self, index: int) -> Run:
        """Do one job, as numbered in `job_table`. Many processes may do so at once."""
        stages, first = [stage for stage in self.stages() if stage.size], 0
        total = sum(stage.size for stage in stages)
        require(0 <= index < total, f"--job must be from 0 to {total - 1}, not {index}; --list_jobs shows them.")
        claim_folder(self.folder, self.command)
        for stage in stages:
            if index < first + stage.size:
                break
            waiting = [number for number, job in enumerate(stage.jobs(), first) if job.status == "unfinished"]
            if waiting:
                raise UserError(f"Job {index} needs the results of job {waiting[0]} ({stage.name}); run that first.")
            first += stage.size
        job = stage.jobs()[index - first]
        with Runner() as runner:
            self._work_through(stage, [job], runner)
        return Run(job)

    def job_table(self) -> Table:
        rows, first = [], 0
        for stage in self.stages():
            if stage.size:
                rows.append([stage.name, f"{first}-{first + stage.size - 1}"])
            first += stage.size
        return Table(["stage", "jobs"], rows)

    def _work_through(self, stage: Stage, jobs: Sequence[Training], runner: Runner) -> None:
        runner.run(stage.name, [self._checked(job) for job in jobs], stage.alone)
        self.failures |= runner.failures
        # While choosing, divergence is an answer. Afterwards it leaves a hole in the results.
        self.failures |= {job.name: "It diverged." for job in jobs if job.chosen and job.status == "diverged"}

    def _account(self, runs: Sequence[Run]) -> Results:
        """What the results say of how the jobs went."""
        diverged = [run.job.name for run in runs if run.job.status == "diverged" and run.job.name not in self.failures]
        return {
            "devices": sorted({run.summary["device"] for run in runs if run.summary}),
            "failures": self.failures,
            "warnings": [f"{name} failed. {message}" for name, message in self.failures.items()]
            + [f"{name} diverged." for name in diverged]
            + [
                f"The file of {name} has changed since some of its runs were trained, and they were not trained again. "
                "If the layer itself has changed, choose another --out."
                for name in sorted({run.job.layer.__name__ for run in runs if run.job.layer_was_edited})
            ],
        }

    def _checked(self, job: Training) -> Training:
        """Refuses a run in the folder that is not the one that was asked for, and drops a test on other data."""
        if job.folder.has_work() or job.status == "finished":
            check_same_settings(job.folder, job.config)
        self._check_layer(job)
        hashes = self._data_hashes(job)
        test_hash = hashes.get("test") if job.chosen else None
        if job.chosen and job.test_file.exists() and read_json(job.test_file)["data_hash"] != test_hash:
            job.test_file.unlink()
        if job.status == "finished":
            check_same_data(job.folder, job.folder.read_summary()["data_hashes"], hashes)
        rivals = [] if job.config.model.kind == "predictive" else self._predictive_settings
        shared = [key for key, value in flatten(job.config).items() if any(one.get(key) == value for one in rivals)]
        return replace(job, test_hash=test_hash, excused=tuple(shared))

    @cached_property
    def _predictive_settings(self) -> list[dict[str, Any]]:
        return [flatten(job.config) for job in self.stages()[0].jobs() if job.config.model.kind == "predictive"]

    def _check_layer(self, job: Training) -> None:
        """`fit` checks each run too, but by then others may have trained for hours."""
        import torch

        from pcformer.loading.run import SavedRun
        from pcformer.model.custom import check_before_training

        if job.folder.weights.exists():
            SavedRun(job.folder.path).check_layer(job.layer)
        elif job.layer not in self._sound_layers:
            check_before_training(job.layer, job.config.model, job.task.has_encoder(), torch.device("cpu"))
            self._sound_layers.add(job.layer)

    def _data_hashes(self, job: Training) -> dict[str, str]:
        key = repr((job.config.data, job.config.model.pretrained, job.config.model.context))
        if key not in self._hashes:
            self._hashes[key] = prepare_data(job)
        require(
            len({(hashes["valid"], hashes.get("test")) for hashes in self._hashes.values()}) == 1,
            f"{job.name} would be measured on other data than the rest. Give all the same data.valid and data.test.",
        )
        return self._hashes[key]


def folder_of(config: Config, command: str) -> Path:
    return expand_home(f"runs/{command}" if config.out == Config.out else config.out)


def read_marker(folder: Path) -> dict[str, Any]:
    """The `command` that made the folder, and its `format_version`. Empty for a folder that holds no experiment."""
    return read_json(folder / MARKER) if (folder / MARKER).is_file() else {}


def claim_folder(folder: Path, command: str, parts: Collection[Path] = ()) -> None:
    """Mark an empty folder as the command's, and refuse one that holds other things than its `parts`."""
    # Listed before the marker is read, since another job of an array may be claiming the folder just now.
    unused = is_unused(folder, parts)
    if read_marker(folder).get("command") == command:
        return
    require(unused, f"{folder} is not empty and was not made by pcformer {command}; choose another --out.")
    try:
        write_json(folder / MARKER, {"command": command, "format_version": FORMAT_VERSION})
    except OSError as error:
        raise UserError(f"Cannot write to {folder} ({error.strerror}); choose another --out.") from None


def prepare_data(setup: Setup) -> dict[str, str]:
    """Fill the cache, so that bad data is refused before any job starts. Returns the content hash of each split."""
    config, data_class = setup.config, setup.task.data_class
    pcformer.prepare(config)
    data = data_class(config)
    if not data.has("test"):
        return data.hashes
    if config.data.test is None:
        return data.hashes | {"test": f"{config.data.hub} {config.data.subset} {config.data.revision}"}
    test_as_valid = replace(config, data=replace(config.data, valid=config.data.test))
    return data.hashes | {"test": data_class(test_as_valid).hashes["valid"]}


def runnable(config: Config, layer: Layer, version: int) -> Setup:
    """With the settings as `fit` will use them."""
    from pcformer.loading.pretrained import resolved
    from pcformer.model.custom import find_layer, with_layer_settings
    from pcformer.tasks import task_class

    require(config.train.steps >= 1, "An experiment needs train.steps of at least 1.")
    require(
        config.train.devices * config.train.nodes == 1,
        "Each job of an experiment uses one device. Leave train.devices and train.nodes at 1, and raise --workers.",
    )
    found, task = find_layer(layer), task_class(config.task)
    config = read_as_version(resolved(config) if config.model.pretrained else config, version)
    task.check(config)
    return Setup(with_layer_settings(config, found), found, task)


def check_size(jobs: int) -> None:
    require(jobs <= MAX_JOBS, f"That makes {jobs:,} jobs, and the limit is {MAX_JOBS:,}; ask for fewer.")
