"""What a comparison and a sweep share: stages of jobs, carried out all at once or one by one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import pcformer
from pcformer.config import Config, expand_home
from pcformer.errors import UserError, require
from pcformer.experiments.metrics import choose_metric
from pcformer.experiments.runner import Runner
from pcformer.experiments.runs import Run, Training
from pcformer.report.results import Results
from pcformer.report.table import Table
from pcformer.runs.files import read_json, write_json
from pcformer.runs.folder import is_unused, locked
from pcformer.runs.resuming import check_same_data, check_same_settings

MAX_JOBS = 10_000
COMMON_SETTINGS = ("task", "seed", "out")
MARKER = "experiment.json"


@dataclass(frozen=True)
class Stage:
    name: str
    size: int
    jobs: Callable[[], list[Training]]
    """May depend on the results of earlier stages."""


class Experiment(ABC):
    command: ClassVar[str]

    def __init__(self, config: Config, seeds: int, metric: str | None) -> None:
        require(1 <= seeds <= MAX_JOBS, f"--seeds must be from 1 to {MAX_JOBS:,}, not {seeds}.")
        self.config, self.seeds = config, range(config.seed, config.seed + seeds)
        self.metric = choose_metric(config.task, metric)
        self.folder = expand_home(f"runs/{self.command}" if config.out == Config.out else config.out)
        self.failures: dict[str, str] = {}
        """What went wrong, by the name of the run."""
        self._hashes: dict[str, dict[str, str]] = {}

    @abstractmethod
    def stages(self) -> list[Stage]: ...

    @abstractmethod
    def conclude(self) -> Results:
        """Read the runs, and write the results into the folder."""

    def run(self, workers: int = 1) -> Results:
        """Do every job that is still to do, and return the results. Jobs that failed are listed under `failures`."""
        runner = Runner(workers, self.config.train.accelerator)
        self._claim_folder()
        self.failures = {}
        with locked(self.folder), runner:
            for stage in self.stages():
                self._work_through(stage.name, stage.jobs(), runner)
            return self.conclude()

    def run_job(self, index: int) -> Run:
        """Do one job, as numbered in `job_table`. Many processes may do so at once."""
        stages, first = self.stages(), 0
        total = sum(stage.size for stage in stages)
        require(0 <= index < total, f"--job must be from 0 to {total - 1}, not {index}; --list_jobs shows them.")
        self._claim_folder()
        for stage in stages:
            if index < first + stage.size:
                break
            waiting = [number for number, job in enumerate(stage.jobs(), first) if job.status == "unfinished"]
            if waiting:
                raise UserError(f"Job {index} needs the results of job {waiting[0]} ({stage.name}); run that first.")
            first += stage.size
        job = stage.jobs()[index - first]
        with Runner() as runner:
            self._work_through(stage.name, [job], runner)
        return Run(job)

    def job_table(self) -> Table:
        rows, first = [], 0
        for stage in self.stages():
            rows.append([stage.name, f"{first}-{first + stage.size - 1}"])
            first += stage.size
        return Table(["stage", "jobs"], rows)

    def _claim_folder(self) -> None:
        """Mark an empty folder as the command's, and refuse one that holds other things."""
        # Listed before the marker is read, since another job of an array may be claiming the folder just now.
        unused = is_unused(self.folder)
        if made_by(self.folder) == self.command:
            return
        require(
            unused, f"{self.folder} is not empty and was not made by pcformer {self.command}; choose another --out."
        )
        try:
            write_json(self.folder / MARKER, {"command": self.command})
        except OSError as error:
            raise UserError(f"Cannot write to {self.folder} ({error.strerror}); choose another --out.") from None

    def _work_through(self, stage: str, jobs: Sequence[Training], runner: Runner) -> None:
        runner.run(stage, [self._checked(job) for job in jobs])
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
            + [f"{name} diverged." for name in diverged],
        }

    def _checked(self, job: Training) -> Training:
        """Refuses a run in the folder that is not the one that was asked for, and drops a test on other data."""
        if job.folder.has_work() or job.status == "finished":
            check_same_settings(job.folder, job.config)
        hashes = self._data_hashes(job)
        test_hash = hashes.get("test") if job.chosen else None
        if job.chosen and job.test_file.exists() and read_json(job.test_file)["data_hash"] != test_hash:
            job.test_file.unlink()
        if job.status == "finished":
            check_same_data(job.folder, job.folder.read_summary()["data_hashes"], hashes)
        return replace(job, test_hash=test_hash)

    def _data_hashes(self, job: Training) -> dict[str, str]:
        key = repr((job.config.data, job.config.model.pretrained, job.config.model.context))
        if key not in self._hashes:
            self._hashes[key] = prepare_data(job.config)
        require(
            len({(hashes["valid"], hashes.get("test")) for hashes in self._hashes.values()}) == 1,
            f"{job.name} would be measured on other data than the rest. Give all the same data.valid and data.test.",
        )
        return self._hashes[key]


def made_by(folder: Path) -> str | None:
    """`compare` or `sweep`; None for any other folder."""
    return read_json(folder / MARKER).get("command") if (folder / MARKER).is_file() else None


def prepare_data(config: Config) -> dict[str, str]:
    """Fill the cache, so that bad data is refused before any job starts. Returns the content hash of each split."""
    from pcformer.tasks import task_class

    pcformer.prepare(config)
    data_class = task_class(config.task).data_class
    data = data_class(config)
    if not data.has("test"):
        return data.hashes
    if config.data.test is None:
        return data.hashes | {"test": f"{config.data.hub} {config.data.subset} {config.data.revision}"}
    test_as_valid = replace(config, data=replace(config.data, valid=config.data.test))
    return data.hashes | {"test": data_class(test_as_valid).hashes["valid"]}


def runnable(config: Config) -> Config:
    """The settings as `fit` will use them."""
    require(config.train.steps >= 1, "An experiment needs train.steps of at least 1.")
    require(
        config.train.devices * config.train.nodes == 1,
        "Each job of an experiment uses one device. Leave train.devices and train.nodes at 1, and raise --workers.",
    )
    if not config.model.pretrained:
        return config
    from pcformer.loading.pretrained import resolved

    return resolved(config)


def check_size(jobs: int) -> None:
    require(jobs <= MAX_JOBS, f"That makes {jobs:,} jobs, and the limit is {MAX_JOBS:,}; ask for fewer.")
