"""Short runs, and faults to inject into them."""

import os
import signal

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping

from pcformer import fit, load_config
from pcformer.runs.folder import RunFolder
from tests.support import tiny_settings
from tests.training import kills

RANDOM = {key: kills.SETTINGS[key] for key in ("model.dropout", "curriculum.stages", "train.accumulation")}
ENDLESS = {"train.steps": 10**6, "train.checkpoint_every": 10**6, "train.compile": False}


class Run(RunFolder):
    """A run of six steps, which validates and saves after the third and the last."""

    def __init__(self, parent, overrides=None):
        self.settings = tiny_settings(parent, overrides)
        super().__init__(self.settings["out"])

    def fit(self, overrides=None, *callbacks):
        return fit(load_config(overrides=self.settings | (overrides or {})), callbacks=callbacks)

    def command(self, overrides=None):
        return kills.command(self.settings | (overrides or {}))

    def outcome(self):
        return kills.outcome(self)

    def column(self, key):
        """Without the validation before the first step."""
        return [row[key] for row in self.metrics.read() if key in row and row["step"]]

    def contents(self):
        return {path: path.read_bytes() for path in self.path.rglob("[!.]*") if path.is_file()}


class After(Callback):
    """Calls `action(module)` on one rank, when a step is done and before it is logged or saved."""

    def __init__(self, step, action, rank=0):
        self.step, self.action, self.rank = step, action, rank

    def on_train_batch_end(self, trainer, module, *_):
        if (module.step, trainer.global_rank) == (self.step, self.rank):
            self.action(module)


def ask_to_stop(module):
    module.trainer.should_stop = True


def never_satisfied():
    """Stops at the third validation."""
    return EarlyStopping("valid/loss", min_delta=100, patience=2)


def terminate(module=None):
    signal.raise_signal(signal.SIGTERM)


def die(module):
    signal.raise_signal(signal.SIGKILL)


class Crash(Exception):
    """Ends a run in this process without a save, as a kill would."""


def crash(module):
    raise Crash


def stock_trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return Trainer(accelerator="cpu", enable_model_summary=False, **quiet | options)


class Gradients(Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.latest = {name: None if p.grad is None else p.grad.clone() for name, p in module.model.named_parameters()}


class Trap:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)
