"""The one callback that runs `fit`: after each step it stops, validates, checks for divergence, logs and saves.

Every rank takes the same branches, since most of them communicate. Only rank 0 writes.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from lightning.pytorch import Callback, Trainer

from pcformer.console import warn
from pcformer.errors import RunStopped, UserError, require
from pcformer.runs.files import write_text
from pcformer.runs.folder import Row, RunFolder
from pcformer.runs.resuming import CURES_FOR_DIVERGENCE, essential_settings
from pcformer.runs.weights import save_weights
from pcformer.training import distributed
from pcformer.training.checkpoints import Checkpoint, Weights, is_plain, save_checkpoint
from pcformer.training.displays import Display
from pcformer.training.hardware import peak_flops
from pcformer.training.module import TrainingModule
from pcformer.training.signals import StopRequests


class TrainingFailed(RunStopped):
    """Raised on every rank after the same step."""


class RunLoop(Callback):
    """It follows the user's callbacks, so that a checkpoint holds what they have done.

    `trainer.should_stop` after a step pauses the run. After a validation it is early stopping, which finishes the run.
    """

    def __init__(
        self,
        module: TrainingModule,
        folder: RunFolder,
        stop: StopRequests,
        callbacks: Sequence[Callback],
        displays: Sequence[Display],
    ) -> None:
        self.module, self.state, self.config = module, module.state, module.config
        self.folder, self.stop, self.callbacks, self.displays = folder, stop, list(callbacks), displays

    def setup(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.trainer = trainer
        self._check_ranks_agree()
        # Lightning's counts of steps and batches would otherwise start from 0 on a resume.
        loop = trainer.fit_loop.epoch_loop
        loop.automatic_optimization.optim_progress.optimizer.step.total.completed = self.state.step
        loop.batch_progress.total.ready = self.state.step
        for callback in self.callbacks:
            if saved := self.state.callbacks.get(callback.state_key):
                callback.load_state_dict(saved)

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        for display in self.displays:
            display.start()
        self.throughput = Throughput(self.module)
        if self.state.step == 0:  # For the curves only: untrained weights are never selected.
            metrics = self.module.evaluate(trainer.val_dataloaders or ())
            self._log({"step": 0, "tokens": 0, "train_seconds": 0.0} | metrics)
            self.throughput.lap()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        step, train = self.state.step, self.config.train
        if step < train.steps:
            self.stop.agree(trainer.should_stop, self.module.device)
        trainer.should_stop = step == train.steps or self.stop.reason is not None
        validate = step == train.steps or step % train.eval_every == 0
        log = validate or step == 1 or step % self.config.log.every == 0
        # Lightning's own schedule would also validate before a pause, which could change the selected weights.
        trainer.limit_val_batches = float(validate)
        if log or self._should_save():  # Other steps need no host sync.
            self._check_finite(weights_too=validate or self._should_save())
            self.throughput.measure()
            if not validate:  # Otherwise Lightning validates next, and calls `on_validation_end`.
                self._write(log, validated=False)

    def on_validation_start(self, trainer: Trainer, *_: Any) -> None:
        self.was_stopping, trainer.should_stop = trainer.should_stop, False

    def on_validation_end(self, trainer: Trainer, *_: Any) -> None:
        early = bool(distributed.largest(int(trainer.should_stop), self.module.device))
        trainer.should_stop = early or self.was_stopping
        if early and self.state.step < self.config.train.steps:
            self.state.stopped_short_of, self.stop.reason = self.config.train.steps, None
        if not math.isfinite(self.module.validation_metrics["valid/loss"]):
            self._diverged("The validation loss", self.state.step)
        self._write(log=True, validated=True)

    def on_train_end(self, *_: Any) -> None:
        for display in self.displays:
            display.stop(succeeded=self.state.has_trained(self.config.train.steps))

    def on_exception(self, *_: Any) -> None:
        for display in self.displays:
            display.stop(succeeded=False)

    def on_load_checkpoint(self, trainer: Trainer, *_: Any) -> None:
        """OnExceptionCheckpoint, for one, makes Lightning load a file unasked."""
        raise UserError(f"A callback would replace the run's own state with {trainer.ckpt_path}; delete that file.")

    def _should_save(self) -> bool:
        return self.trainer.should_stop or self.state.step % self.config.train.checkpoint_every == 0

    def _write(self, log: bool, validated: bool) -> None:
        module, save = self.module, self._should_save()
        if log:
            row = {"step": self.state.step, **module.training_metrics(), **self.throughput.metrics}
            self._log(row | module.validation_metrics if validated else row)
        if not (validated or save):
            return
        weights = module.trained_weights()
        if validated:
            self._on_rank_zero(lambda: self._select(weights))
        if save:
            assert module.optimizer is not None
            # Every rank takes part in gathering the optimiser's state, and only one keeps it.
            tensors = ((name, distributed.whole(tensor)) for name, tensor in module.optimizer.named_state().items())
            optimizer = {name: tensor.cpu() for name, tensor in tensors if self.trainer.is_global_zero}
            self._on_rank_zero(lambda: self._save(weights, optimizer))
        self.throughput.lap()

    def _log(self, row: Row) -> None:
        self._on_rank_zero(lambda: self.folder.metrics.append(row))
        for display in self.displays:
            display.show(row, self.throughput.seconds_per_step)

    def _select(self, weights: Weights) -> None:
        row, selection = {"step": self.state.step, **self.module.validation_metrics}, self.state.selection
        if selection.consider(self.config.train, row, weights, self.module.task.judged_by):
            save_weights(self.folder, selection.weights, self.state.layer)

    def _save(self, weights: Weights, optimizer: Weights) -> None:
        for callback in list(self.callbacks):
            if is_plain(saved := callback.state_dict()):
                self.state.callbacks[callback.state_key] = saved
            else:
                warn(f"{callback.state_key} will not resume: its state is more than tensors and plain types.")
                self.callbacks.remove(callback)
        self.state.rule = self.module.rule.state_dict()
        checkpoint = Checkpoint(self.state, weights, optimizer, self.module.checkpoint_entries(weights))
        save_checkpoint(self.folder, checkpoint, self.config.train.keep_checkpoints)
        self.folder.diverged.unlink(missing_ok=True)

    def _on_rank_zero(self, write: Callable[[], None]) -> None:
        """Collective: if the write fails, every rank raises."""
        failure = None
        try:
            if self.trainer.is_global_zero:
                write()
        except OSError as error:
            failure = f"Could not write to {self.folder.path} at step {self.state.step}: {error.strerror or error}."
        if failure := distributed.gathered(failure)[0]:
            raise TrainingFailed(failure)

    def _check_ranks_agree(self) -> None:
        own = {"step": self.state.step, "data": self.state.data_hashes} | essential_settings(self.config)
        differing = sorted({key for other in distributed.gathered(own) for key in own if other[key] != own[key]})
        require(
            not differing,
            f"The processes disagree on {', '.join(differing)}.\n"
            "Every node needs the same command, the same data, and --out on a file system that they share.",
        )

    def _check_finite(self, weights_too: bool) -> None:
        """Nothing of a diverged step is written."""
        module = self.module
        if nonfinite_steps := distributed.largest(int(module.metrics.nonfinite_steps), module.device):
            self._diverged("The loss or its gradient", self.state.step - nonfinite_steps + 1)
        if weights_too:
            finite = all(distributed.local(parameter).isfinite().all() for parameter in module.parameters())
            if distributed.largest(int(not finite), module.device):
                self._diverged("The weights", self.state.step)

    def _diverged(self, what: str, step: int) -> NoReturn:
        message = f"{what} became NaN or infinite at step {step}."
        if self.trainer.is_global_zero:
            with suppress(OSError):
                write_text(self.folder.diverged, message + "\n")
        raise TrainingFailed(f"{message} Lower train.lr: after this, {', '.join(CURES_FOR_DIVERGENCE)} may change.")


class Throughput:
    """Keeps the state's tokens and times. Validation and saving count as wall time only."""

    def __init__(self, module: TrainingModule) -> None:
        self.module, self.state = module, module.state
        self.peak = peak_flops(module.device)
        self.flops_per_token = self.peak and module.flops_per_token()
        self.seconds_per_step, self.measured_steps, self.clock = 0.0, self.state.step, time.perf_counter()

    def measure(self) -> None:
        """Of the steps since the last call."""
        state, tokens, seconds = self.state, int(self.module.tokens), self.lap()
        speed, self.seconds_per_step = (tokens - state.tokens) / seconds, seconds / (state.step - self.measured_steps)
        state.tokens, self.measured_steps = tokens, state.step
        state.train_seconds += seconds
        self.metrics = {"tokens": tokens, "train_seconds": state.train_seconds, "tokens_per_second": speed}
        if self.peak and self.flops_per_token:
            self.metrics["flops_share"] = speed * self.flops_per_token / (self.peak * self.module.trainer.world_size)

    def lap(self) -> float:
        """Add the seconds since the last lap to the wall time, and return them."""
        before, self.clock = self.clock, time.perf_counter()
        self.state.wall_seconds += self.clock - before
        return self.clock - before
