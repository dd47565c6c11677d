"""Where a run's metrics are shown as it trains: the progress bar, and wandb."""

import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from datetime import timedelta
from typing import Any

from lightning.pytorch import Callback, Trainer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column

from pcformer.config import Config
from pcformer.console import console, say
from pcformer.runs.files import write_text
from pcformer.runs.folder import Row, RunFolder
from pcformer.tasks import Metric


class Display(Callback):
    """Shows the rows of metrics.jsonl elsewhere. It runs on rank 0 alone."""

    def show(self, row: Row, seconds_per_step: float) -> None:
        raise NotImplementedError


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

    def on_train_start(self, *_: Any) -> None:
        self.bar.start()

    def on_train_end(self, *_: Any) -> None:
        self.bar.stop()

    def on_exception(self, *_: Any) -> None:
        self.bar.stop()

    def show(self, row: Row, seconds_per_step: float) -> None:
        left = timedelta(seconds=round((self.steps - row["step"]) * seconds_per_step))
        pace = [f"{row['tokens_per_second']:,.0f} tok/s", f"{left} left"]
        live = _LIVE | _PREDICTIVE if "train/free_energy" in row else _LIVE
        self.bar.update(self.task, completed=row["step"], description="  ".join(_filled(live, row) + pace))
        if "valid/loss" in row:
            say("  ".join([f"step {row['step']}/{self.steps}", *_filled(self.validated, row), *pace]))


def _filled(templates: dict[str, str], row: Row) -> list[str]:
    return [template.format(row[key]) for key, template in templates.items() if key in row]


PATIENCE_SECONDS = 30


class WandbTracker(Display):
    def __init__(self, config: Config, folder: RunFolder) -> None:
        self.config, self.folder = config, folder
        self.run: Any = None

    def on_train_start(self, *_: Any) -> None:
        log = self.config.log
        with self._never_failing():
            import wandb

            if not self.folder.wandb_id.exists():
                write_text(self.folder.wandb_id, uuid.uuid4().hex)
            self.run = wandb.init(
                id=self.folder.wandb_id.read_text(),
                resume="allow",  # Offline too, or syncing a later start would erase the curves of the earlier ones.
                mode=log.wandb,
                project=log.wandb_project,
                group=log.wandb_group,
                name=self.folder.path.name,
                dir=self.folder.path,
                config=asdict(self.config),
                reinit="create_new",  # The caller may have a wandb run of their own.
                settings=wandb.Settings(
                    silent=True,
                    console="off",
                    init_timeout=PATIENCE_SECONDS,
                    login_timeout=PATIENCE_SECONDS,
                    finish_timeout=PATIENCE_SECONDS,
                ),
            )
            # With an axis of our own, a resumed run may log again the steps that followed its checkpoint.
            self.run.define_metric("*", step_metric="step")

    def show(self, row: Row, seconds_per_step: float) -> None:
        if self.run is not None:
            with self._never_failing():
                self.run.log(row)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self._finish(succeeded=module.state.has_trained(self.config.train.steps))

    def on_exception(self, *_: Any) -> None:
        self._finish(succeeded=False)

    def _finish(self, succeeded: bool) -> None:
        if self.run is not None:
            with self._never_failing():
                self.run.finish(exit_code=0 if succeeded else 1)

    @contextmanager
    def _never_failing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.run = None
            say(f"wandb failed ({error}). Training goes on, and metrics.jsonl has every figure.")
