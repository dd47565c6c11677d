"""Where the rows of metrics.jsonl are shown as a run trains: the progress bar, report.html, TensorBoard and wandb."""

import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column

from pcformer.config import LogConfig
from pcformer.console import console, say
from pcformer.report.live import LiveReport
from pcformer.runs.files import write_text
from pcformer.runs.folder import Row, RunFolder
from pcformer.tasks import Metric
from pcformer.training.module import TrainingModule


class Display(ABC):
    """It runs on rank 0 alone."""

    def start(self) -> None:  # noqa: B027
        pass

    @abstractmethod
    def show(self, row: Row, seconds_per_step: float) -> None: ...

    def stop(self, succeeded: bool) -> None:  # noqa: B027
        pass


def displays_for(module: TrainingModule, folder: RunFolder) -> list[Display]:
    log, displays = module.config.log, list[Display]()
    if log.wandb != "disabled":
        displays.append(Wandb(log, folder, module.hparams["config"]))
    if log.tensorboard:
        displays.append(TensorBoard(folder, module.step))
    if log.progress:
        displays.append(ProgressBar(module.step, module.config.train.steps, module.task.judged_by))
    if log.report:
        displays.append(ReportRefresh(folder))
    return displays


_LIVE = {"train/task_loss": "loss {:#.4g}"}
_PREDICTIVE = {"train/free_energy": "F {:.3f}", "beta": "beta {:.2g}"}
_VALID = {"valid/loss": "valid loss {:#.5g}", "valid/free_energy": "free energy {:.4f}"}


class ProgressBar(Display):
    """A live bar on a terminal, and a line at each validation."""

    def __init__(self, first_step: int, steps: int, metrics: Mapping[str, Metric] | None = None) -> None:
        self.steps, live = steps, console.is_terminal
        own = {f"valid/{name}": metric.label + " {:#.4g}" for name, metric in (metrics or {}).items() if name != "loss"}
        self.validated = _VALID | own
        count = MofNCompleteColumn(table_column=Column(no_wrap=True))
        columns = count, BarColumn(bar_width=12), TextColumn("{task.description}", markup=False)
        self.bar = Progress(*columns, console=console, transient=True, refresh_per_second=2, disable=not live)
        self.task = self.bar.add_task("starting", total=steps, completed=first_step)

    def start(self) -> None:
        self.bar.start()

    def show(self, row: Row, seconds_per_step: float) -> None:
        pace = []
        if row["step"]:
            left = timedelta(seconds=round((self.steps - row["step"]) * seconds_per_step))
            pace = [f"{row['tokens_per_second']:,.0f} tok/s", f"{left} left"]
            live = _LIVE | _PREDICTIVE if "train/free_energy" in row else _LIVE
            self.bar.update(self.task, completed=row["step"], description="  ".join(_filled(live, row) + pace))
        if "valid/loss" in row:
            say("  ".join([f"step {row['step']}/{self.steps}", *_filled(self.validated, row), *pace]))

    def stop(self, succeeded: bool) -> None:
        self.bar.stop()


def _filled(templates: dict[str, str], row: Row) -> list[str]:
    return [template.format(row[key]) for key, template in templates.items() if key in row]


class ReportRefresh(Display):
    def __init__(self, folder: RunFolder) -> None:
        self.report = LiveReport(folder)

    def show(self, row: Row, seconds_per_step: float) -> None:
        if "valid/loss" in row:
            self.report.refresh()


class Tracker(Display):
    """Another library's log. If it fails, a line says so once, and training goes on."""

    name: str
    run: Any = None

    @contextmanager
    def _never_failing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.run = None
            say(f"{self.name} failed ({error}). Training goes on, and metrics.jsonl has every figure.")

    def start(self) -> None:
        with self._never_failing():
            self.run = self.open()

    def show(self, row: Row, seconds_per_step: float) -> None:
        if self.run is not None:
            with self._never_failing():
                self.log(row)

    def stop(self, succeeded: bool) -> None:
        if self.run is not None:
            with self._never_failing():
                self.close(succeeded)

    @abstractmethod
    def open(self) -> Any: ...

    @abstractmethod
    def log(self, row: Row) -> None: ...

    @abstractmethod
    def close(self, succeeded: bool) -> None: ...


class TensorBoard(Tracker):
    name = "TensorBoard"

    def __init__(self, folder: RunFolder, first_step: int) -> None:
        self.folder, self.first_step = folder, first_step

    def open(self) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        # `purge_step` hides the steps that a killed start logged after its last checkpoint.
        return SummaryWriter(self.folder.tensorboard, purge_step=self.first_step and self.first_step + 1, flush_secs=10)

    def log(self, row: Row) -> None:
        for key in row.keys() - {"step"}:
            self.run.add_scalar(key, row[key], row["step"])
        if "valid/loss" in row:
            self.run.flush()

    def close(self, succeeded: bool) -> None:
        self.run.close()


PATIENCE_SECONDS = 30


class Wandb(Tracker):
    """Where a setting of ours is not given, wandb's own holds, such as WANDB_PROJECT."""

    name = "wandb"

    def __init__(self, config: LogConfig, folder: RunFolder, settings: dict[str, Any]) -> None:
        self.config, self.folder, self.settings = config, folder, settings

    def open(self) -> Any:
        import wandb

        log, folder, theirs = self.config, self.folder, wandb.setup().settings
        if not folder.wandb_id.exists():
            write_text(folder.wandb_id, os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex)
        defaults: dict[str, Any] = {"silent": True, "console": "off"}
        defaults |= dict.fromkeys(["init_timeout", "login_timeout", "finish_timeout"], PATIENCE_SECONDS)
        defaults = {name: value for name, value in defaults.items() if f"WANDB_{name.upper()}" not in os.environ}
        run = wandb.init(
            id=folder.wandb_id.read_text(),
            resume="allow",  # Offline too, or syncing a later start would erase the curves of the earlier ones.
            mode=log.wandb,
            project=log.wandb_project or theirs.project or "pcformer",
            entity=log.wandb_entity,
            name=log.wandb_name or theirs.run_name or folder.path.name,
            group=log.wandb_group,
            tags=log.wandb_tags,
            dir=None if "WANDB_DIR" in os.environ else folder.path,
            config=self.settings,
            reinit="create_new",  # The caller may have a wandb run of their own.
            # wandb's metadata holds the command line, and the paths of the program and of its folder.
            settings=wandb.Settings(x_disable_meta=True, **defaults),
        )
        # With an axis of our own, a resumed run may log again the steps that followed its checkpoint.
        run.define_metric("*", step_metric="step")
        return run

    def log(self, row: Row) -> None:
        self.run.log(row)

    def close(self, succeeded: bool) -> None:
        self.run.finish(exit_code=0 if succeeded else 1)
