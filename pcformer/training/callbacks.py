"""What follows a step of `fit`: stopping, validation, the check for divergence, logging and checkpoints.

Every rank takes the same branches, since most of them communicate. Only rank 0 writes.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

import torch
from lightning.pytorch import Callback, Trainer

from pcformer.console import warn
from pcformer.errors import RunStopped, UserError, require
from pcformer.loading.run import save_weights
from pcformer.runs.files import write_text
from pcformer.runs.folder import RunFolder
from pcformer.runs.resuming import CURES_FOR_DIVERGENCE, essential_settings
from pcformer.training import distributed
from pcformer.training.checkpoints import Checkpoint, is_plain, save_checkpoint
from pcformer.training.displays import Display, ProgressBar, WandbTracker
from pcformer.training.distributed import local, whole
from pcformer.training.hardware import peak_flops
from pcformer.training.module import TrainingModule
from pcformer.training.signals import StopRequests


def run_callbacks(
    module: TrainingModule, folder: RunFolder, stop: StopRequests, users: Sequence[Callback], is_writer: bool
) -> list[Callback]:
    """In the order in which they act. The user's come first, so that a checkpoint holds what they have done."""
    config, throughput = module.config, Throughput(module)
    displays: list[Display] = [WandbTracker(config, folder)] if is_writer and config.log.wandb != "disabled" else []
    if is_writer and config.log.progress:
        displays.append(ProgressBar(module.step, config.train.steps, module.task.judged_by))
    return [
        *users,
        RankAgreement(module),
        Stopper(module, stop),
        ValidationSchedule(module),
        DivergenceGuard(module, folder),
        *displays,
        throughput,  # Its clock starts once wandb has.
        MetricsLogger(module, folder, throughput, displays),
        Checkpointer(module, folder, throughput, users),
    ]


class TrainingFailed(RunStopped):
    """Raised on every rank after the same step."""


class Due(NamedTuple):
    validation: bool
    log: bool
    checkpoint: bool


class RunCallback(Callback):
    def __init__(self, module: TrainingModule) -> None:
        self.module, self.state, self.config = module, module.state, module.config

    def due(self, trainer: Trainer) -> Due:
        """What the latest step calls for."""
        step, train = self.state.step, self.config.train
        validation = step == train.steps or step % train.eval_every == 0
        log = validation or step == 1 or step % self.config.log.every == 0
        return Due(validation, log, checkpoint=trainer.should_stop or step % train.checkpoint_every == 0)


class RankAgreement(RunCallback):
    def setup(self, *_: Any, **__: Any) -> None:
        own = {"step": self.state.step, "data": self.state.data_hashes} | essential_settings(self.config)
        differing = sorted({key for other in distributed.gathered(own) for key in own if other[key] != own[key]})
        require(
            not differing,
            f"The processes disagree on {', '.join(differing)}.\n"
            "Every node needs the same command, the same data, and --out on a file system that they share.",
        )


class Stopper(RunCallback):
    """A request to stop after a step pauses the run. One after a validation is early stopping, which finishes it."""

    def __init__(self, module: TrainingModule, requests: StopRequests) -> None:
        super().__init__(module)
        self.requests = requests

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self.state.step < self.config.train.steps:
            self.requests.agree(trainer.should_stop, self.module.device)
            trainer.should_stop = self.requests.reason is not None

    def on_validation_start(self, trainer: Trainer, *_: Any) -> None:
        self.stopping, trainer.should_stop = trainer.should_stop, False

    def on_validation_end(self, trainer: Trainer, *_: Any) -> None:
        early = bool(distributed.largest(int(trainer.should_stop), self.module.device))
        trainer.should_stop = early or self.stopping
        if early and self.state.step < self.config.train.steps:
            self.state.stopped_short_of, self.requests.reason = self.config.train.steps, None


class ValidationSchedule(RunCallback):
    """Lightning's own schedule would also validate before a pause, which could change the weights that are selected."""

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        trainer.limit_val_batches = float(self.due(trainer).validation)


class DivergenceGuard(RunCallback):
    """Nothing of a diverged step is written. It looks only when something would be, since that waits for the GPU."""

    def __init__(self, module: TrainingModule, folder: RunFolder) -> None:
        super().__init__(module)
        self.folder = folder

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        due, device = self.due(trainer), self.module.device
        if any(due) and (bad_steps := distributed.largest(int(self.module.tally.bad_steps), device)):
            self._fail(trainer, "The loss or its gradient", self.state.step - bad_steps + 1)
        if due.validation or due.checkpoint:
            spoilt = not all(local(parameter).isfinite().all() for parameter in self.module.parameters())
            if distributed.largest(int(spoilt), device):
                self._fail(trainer, "The weights", self.state.step)

    def on_validation_end(self, trainer: Trainer, *_: Any) -> None:
        if not math.isfinite(self.module.validation_metrics["valid/loss"]):
            self._fail(trainer, "The validation loss", self.state.step)

    def _fail(self, trainer: Trainer, what: str, step: int) -> NoReturn:
        message = f"{what} became NaN or infinite at step {step}."
        if trainer.is_global_zero:
            with suppress(OSError):
                write_text(self.folder.diverged, message + "\n")
        raise TrainingFailed(f"{message} Lower train.lr: after this, {', '.join(CURES_FOR_DIVERGENCE)} may change.")


class Throughput(RunCallback):
    """Keeps the state's tokens and times. Validation and saving count as wall time only."""

    def on_train_start(self, *_: Any) -> None:
        self.peak = peak_flops(self.module.device)
        self.flops_per_token = self.peak and self.module.task.flops_per_token(self.module.data)
        self.tokens_at_start, self.steps_in_lap, self.clock = self.state.tokens, 0, time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self.steps_in_lap += 1
        if not any(self.due(trainer)):
            return
        state, tokens, seconds = self.state, self.tokens_at_start + int(self.module.tally.tokens), self.lap()
        speed, self.seconds_per_step = (tokens - state.tokens) / seconds, seconds / self.steps_in_lap
        state.tokens, self.steps_in_lap = tokens, 0
        state.train_seconds += seconds
        self.metrics = {"tokens": tokens, "train_seconds": state.train_seconds, "tokens_per_second": speed}
        if self.peak and self.flops_per_token:
            self.metrics["flops_share"] = speed * self.flops_per_token / (self.peak * trainer.world_size)

    def lap(self) -> float:
        """Add the seconds since the last lap to the wall time."""
        before, self.clock = self.clock, time.perf_counter()
        self.state.wall_seconds += self.clock - before
        return self.clock - before


class Writer(RunCallback):
    """Acts once for each step, after its validation if it has one."""

    def __init__(self, module: TrainingModule, folder: RunFolder, throughput: Throughput) -> None:
        super().__init__(module)
        self.folder, self.throughput = folder, throughput

    def after_step(self, trainer: Trainer, due: Due) -> None:
        raise NotImplementedError

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if not (due := self.due(trainer)).validation:
            self.after_step(trainer, due)

    def on_validation_end(self, trainer: Trainer, *_: Any) -> None:
        self.after_step(trainer, self.due(trainer))

    def on_rank_zero(self, trainer: Trainer, write: Callable[[], None]) -> None:
        failure = None
        try:
            if trainer.is_global_zero:
                write()
        except OSError as error:
            failure = f"Could not write to {self.folder.path} at step {self.state.step}: {error.strerror or error}."
        if failure := distributed.gathered(failure)[0]:
            raise TrainingFailed(failure)


class MetricsLogger(Writer):
    """Writes metrics.jsonl, and hands each of its rows to the displays."""

    def __init__(
        self, module: TrainingModule, folder: RunFolder, throughput: Throughput, displays: Sequence[Display]
    ) -> None:
        super().__init__(module, folder, throughput)
        self.displays = displays

    def after_step(self, trainer: Trainer, due: Due) -> None:
        if due.log:
            row = {"step": self.state.step, **self.module.training_metrics(), **self.throughput.metrics}
            row |= self.module.validation_metrics if due.validation else {}
            self.on_rank_zero(trainer, lambda: self.folder.metrics.append(row))
            for display in self.displays:
                display.show(row, self.throughput.seconds_per_step)


class Checkpointer(Writer):
    """Saves the weights that `train.select` picks, and checkpoints, which hold the state of the user's callbacks."""

    def __init__(
        self, module: TrainingModule, folder: RunFolder, throughput: Throughput, users: Sequence[Callback]
    ) -> None:
        super().__init__(module, folder, throughput)
        self.users = list(users)

    def setup(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        # Lightning's callbacks read the step as `trainer.global_step`, which would otherwise count from this start.
        trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total.completed = self.state.step
        for callback in self.users:
            if saved := self.state.callbacks.get(callback.state_key):
                callback.load_state_dict(saved)

    def on_load_checkpoint(self, trainer: Trainer, *_: Any) -> None:
        """OnExceptionCheckpoint, for one, makes Lightning load a file unasked."""
        raise UserError(f"A callback would replace the run's own state with {trainer.ckpt_path}; delete that file.")

    def after_step(self, trainer: Trainer, due: Due) -> None:
        if not (due.validation or due.checkpoint):
            return
        weights = self.module.whole_weights()
        if due.validation:
            self.on_rank_zero(trainer, lambda: self._select(weights))
        if due.checkpoint:
            # Every rank takes part in gathering the optimiser's state, and only one keeps it.
            tensors = ((name, whole(tensor)) for name, tensor in self.module.optimizer.named_state().items())
            optimizer = {name: tensor.cpu() for name, tensor in tensors if trainer.is_global_zero}
            self.on_rank_zero(trainer, lambda: self._save(Checkpoint(self.state, weights, optimizer)))
        self.throughput.lap()

    def _select(self, weights: dict[str, torch.Tensor]) -> None:
        row, selection = {"step": self.state.step, **self.module.validation_metrics}, self.state.selection
        if selection.consider(self.config.train, row, weights, self.module.task.judged_by):
            save_weights(self.folder, selection.weights, self.state.layer)

    def _save(self, checkpoint: Checkpoint) -> None:
        for callback in list(self.users):
            if is_plain(saved := callback.state_dict()):
                self.state.callbacks[callback.state_key] = saved
            else:
                warn(f"{callback.state_key} will not resume: its state is more than tensors and plain types.")
                self.users.remove(callback)
        save_checkpoint(self.folder, checkpoint, self.config.train.keep_checkpoints)
        self.folder.diverged.unlink(missing_ok=True)
