"""What follows a step, as each falls due: validation, logging, checkpoints and stopping."""

import math
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import timedelta
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column
from torch import Tensor

from pcformer.config import Config
from pcformer.console import console, say
from pcformer.errors import require
from pcformer.loading.run import save_weights
from pcformer.model.decoder import training_flops_per_token
from pcformer.runs.files import write_text
from pcformer.runs.folder import Row, RunFolder
from pcformer.runs.resuming import CURES_FOR_DIVERGENCE, essential_settings
from pcformer.training import distributed
from pcformer.training.checkpoints import Checkpoint, save_checkpoint
from pcformer.training.distributed import whole
from pcformer.training.hardware import peak_flops
from pcformer.training.start import Start
from pcformer.training.stopping import StopRequests

_LIVE = {"train/task_loss": "loss {:#.4g}"}
_PREDICTIVE = {"train/free_energy": "F {:.3f}", "beta": "beta {:.2g}"}
_VALID = {
    "valid/loss": "valid loss {:#.5g}",
    "valid/free_energy": "free energy {:.4f}",
    "valid/bleu": "BLEU {:.2f}",
    "valid/accuracy": "accuracy {:.4f}",
}


class Display:
    def __init__(self, first_step: int, steps: int, enabled: bool) -> None:
        self.steps, self.enabled = steps, enabled
        count = MofNCompleteColumn(table_column=Column(no_wrap=True))
        columns = count, BarColumn(bar_width=12), TextColumn("{task.description}", markup=False)
        live = enabled and console.is_terminal
        self.bar = Progress(*columns, console=console, transient=True, refresh_per_second=2, disable=not live)
        self.task = self.bar.add_task("starting", total=steps, completed=first_step)

    def show(self, row: Row, seconds_per_step: float) -> None:
        left = timedelta(seconds=round((self.steps - row["step"]) * seconds_per_step))
        pace = [f"{row['tokens_per_second']:,.0f} tok/s", f"{left} left"]
        live = _LIVE | _PREDICTIVE if "train/free_energy" in row else _LIVE
        self.bar.update(self.task, completed=row["step"], description="  ".join(_filled(live, row) + pace))
        if self.enabled and "valid/loss" in row:
            say("  ".join([f"step {row['step']}/{self.steps}", *_filled(_VALID, row), *pace]))


def _filled(templates: dict[str, str], row: Row) -> list[str]:
    return [template.format(row[key]) for key, template in templates.items() if key in row]


PATIENCE_SECONDS = 30


class Tracker:
    def __init__(self, config: Config, folder: RunFolder) -> None:
        self.config, self.folder = config, folder
        self.run: Any = None

    def start(self) -> None:
        log = self.config.log
        if log.wandb == "disabled":
            return
        with self._never_failing():
            import wandb

            if not self.folder.wandb_id.exists():
                write_text(self.folder.wandb_id, uuid.uuid4().hex)
            self.run = wandb.init(
                id=self.folder.wandb_id.read_text(),
                resume="allow" if log.wandb == "online" else None,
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

    def log(self, row: Row) -> None:
        if self.run is not None:
            with self._never_failing():
                self.run.log(row)

    def finish(self, succeeded: bool) -> None:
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


class RunKeeper(Callback):
    """Every rank takes the same branches, since most of them communicate. Only rank 0 writes."""

    def __init__(self, start: Start, folder: RunFolder, stop: StopRequests, is_writer: bool) -> None:
        self.module, self.data, self.ledger, self.config = start.module, start.data, start.ledger, start.module.config
        self.folder, self.stop, self.is_writer = folder, stop, is_writer
        self.display = Display(self.ledger.step, self.config.train.steps, is_writer and self.config.log.progress)
        self.tracker = Tracker(self.config, folder)
        self.flops_per_token = training_flops_per_token(self.module.model, self.config.model)
        self.saved_step, self.tokens_at_start = self.ledger.step, self.ledger.tokens
        self.stop_reason: str | None = None
        self.failure: str | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        own = {"step": self.ledger.step, "data": self.ledger.data_hashes} | essential_settings(self.config)
        differing = sorted({key for other in distributed.gathered(own) for key in own if other[key] != own[key]})
        require(
            not differing,
            f"The processes disagree on {', '.join(differing)}.\n"
            "Every node needs the same command, the same data, and --out on a file system that they share.",
        )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.is_writer:
            self.tracker.start()
        self.display.bar.start()
        self.clock = time.perf_counter()

    def close(self) -> None:
        self.display.bar.stop()
        self.tracker.finish(succeeded=self.saved_step >= self.config.train.steps)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        step, train = self.module.step, self.config.train
        last = step == train.steps
        self.stop_reason = None if last else self.stop.agreed_reason(trainer.should_stop, self.module.device)
        validate = last or step % train.eval_every == 0
        log = validate or step == 1 or step % self.config.log.every == 0
        save = last or step % train.checkpoint_every == 0 or self.stop_reason is not None
        if log or save:
            self.failure = self._keep(trainer, validate, log, save)
            trainer.should_stop |= bool(self.failure or self.stop_reason)

    def _keep(self, trainer: Trainer, validate: bool, log: bool, save: bool) -> str | None:
        """Returns what went wrong, if anything did. Nothing of a diverged step is written."""
        step, steps_since = self.module.step, self.module.step - self.ledger.step
        if bad_steps := distributed.largest(int(self.module.tally.bad_steps), self.module.device):
            return self._diverged("The loss or its gradient", step - bad_steps + 1)
        row = {"step": step, **self.module.training_metrics()}
        paused = time.perf_counter()
        row |= self._advance_ledger(paused - self.clock, trainer.world_size)
        weights = self.module.whole_weights() if validate or save else {}
        if weights and not all(weights[name].isfinite().all() for name, _ in self.module.model.named_parameters()):
            return self._diverged("The weights", step)
        if validate:
            row |= self._validate(trainer)
            if not math.isfinite(row["valid/loss"]):
                return self._diverged("The validation loss", step)
        optimizer = self._optimizer_state() if save else {}

        failure = self._write(row if log else None, weights, optimizer) if self.is_writer else None
        self.display.show(row, seconds_per_step=(paused - self.clock) / steps_since)
        self.clock = time.perf_counter()
        self.ledger.wall_seconds += self.clock - paused
        return distributed.gathered(failure)[0]

    def _diverged(self, what: str, step: int) -> str:
        message = f"{what} became NaN or infinite at step {step}."
        if self.is_writer:
            with suppress(OSError):
                write_text(self.folder.diverged, message + "\n")
        return f"{message} Lower train.lr: after this, {', '.join(CURES_FOR_DIVERGENCE)} may change."

    def _optimizer_state(self) -> dict[str, Tensor]:
        """Every rank takes part in gathering it, and only the writer keeps it."""
        state = ((name, whole(tensor)) for name, tensor in self.module.optimizer.named_state().items())
        return {name: tensor.cpu() for name, tensor in state if self.is_writer}

    def _advance_ledger(self, seconds: float, world_size: int) -> Row:
        ledger, tokens = self.ledger, self.tokens_at_start + int(self.module.tally.tokens)
        speed = (tokens - ledger.tokens) / seconds
        ledger.step, ledger.tokens = self.module.step, tokens
        ledger.train_seconds += seconds
        ledger.wall_seconds += seconds
        row = {"tokens": tokens, "train_seconds": ledger.train_seconds, "tokens_per_second": speed}
        if peak := peak_flops(self.module.device):
            row["flops_share"] = speed * self.flops_per_token / (peak * world_size)
        return row

    def _validate(self, trainer: Trainer) -> Row:
        self.module.on_validation_epoch_start()
        with trainer.precision_plugin.forward_context():
            for batch in self.data.val_dataloader():
                self.module.validation_step(batch.to(self.module.device))
            figures = self.module.finish_validation()
        self.module.model.train()
        return figures

    def _write(self, row: Row | None, weights: dict[str, Tensor], optimizer: dict[str, Tensor]) -> str | None:
        try:
            if row is not None:
                self.folder.metrics.append(row)
                self.tracker.log(row)
                if "valid/loss" in row and self.ledger.selection.consider(self.config.train, row, weights):
                    save_weights(self.folder, self.ledger.selection.weights, self.ledger.layer)
            if optimizer:
                checkpoint = Checkpoint(self.ledger, weights, optimizer)
                save_checkpoint(self.folder, checkpoint, self.config.train.keep_checkpoints)
                self.saved_step = self.ledger.step
                self.folder.diverged.unlink(missing_ok=True)
        except OSError as error:
            return f"Could not write to {self.folder.path} at step {self.ledger.step}: {error.strerror or error}."
        return None
