"""Resumable states. They hold tensors and plain types only, and open on any number of devices."""

import errno
import io
import math
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pcformer.config import TrainConfig
from pcformer.config.reading import FORMAT_VERSION
from pcformer.console import say
from pcformer.errors import require
from pcformer.runs.files import replacing
from pcformer.runs.folder import Row, RunFolder
from pcformer.tasks import Metric
from pcformer.training.hardware import is_out_of_memory


@dataclass
class Selection:
    weights: dict[str, Tensor] = field(default_factory=dict)
    steps: list[int] = field(default_factory=list)
    """The steps that the weights come from: several for an average."""
    score: float | None = None
    """Their validation metric, with the sign that makes higher better."""

    def consider(
        self, config: TrainConfig, row: Row, weights: dict[str, Tensor], metrics: Mapping[str, Metric]
    ) -> bool:
        """Offer the weights of a validation step. Returns whether the selection has changed."""
        step = int(row["step"])
        if config.select == "average" and self.steps and self.steps[0] >= _first_averaged_step(config):
            self.steps.append(step)
            self.weights = {name: _mean(self.weights[name], new, len(self.steps)) for name, new in weights.items()}
            return True
        if config.select not in ("last", "average"):
            score = metrics[config.select].sign * row[f"valid/{config.select}"]
            score = -math.inf if math.isnan(score) else score
            if self.score is not None and score <= self.score:
                return False
            self.score = score
        self.weights, self.steps = weights, [step]
        return True


def _first_averaged_step(config: TrainConfig) -> int:
    validations = [*range(config.eval_every, config.steps, config.eval_every), config.steps]
    return validations[-config.average_last :][0]


def _mean(earlier_mean: Tensor, new: Tensor, count: int) -> Tensor:
    # What never changes stays exact, and an unmeasured (infinite) drift level does not become NaN.
    return new if earlier_mean.equal(new) else earlier_mean.lerp(new, 1 / count)


@dataclass
class TrainState:
    """All that a run has to remember beside its weights and its optimiser. The place in the data is the step."""

    schedule_length: int
    """`train.steps` at the first start."""
    data_hashes: dict[str, str] = field(default_factory=dict)
    layer: str = ""
    own_classes: dict[str, str] | None = None
    """The names of the user's classes for `task` and `data`, if any. None in a run of format 1, which did not say."""
    new_parts: list[str] = field(default_factory=list)
    """The parameters that a pretrained checkpoint did not supply."""
    precision: str | None = None
    """Of the products: what `train.precision` came to at the first start. None in a run of format 1."""
    step: int = 0
    tokens: int = 0
    train_seconds: float = 0.0
    wall_seconds: float = 0.0
    selection: Selection = field(default_factory=Selection)
    stopped_short_of: int | None = None
    """After early stopping, the `train.steps` that the run did not need."""
    callbacks: dict[str, Any] = field(default_factory=dict)
    """The states of the user's callbacks."""

    def has_trained(self, steps: int) -> bool:
        return self.step >= steps or self.stopped_short_of == steps


@dataclass
class Checkpoint:
    state: TrainState
    weights: dict[str, Tensor]
    optimizer: dict[str, Tensor]


def save_checkpoint(folder: RunFolder, checkpoint: Checkpoint, keep: int) -> None:
    """Older checkpoints go only once the new one is safely on disk."""
    state = vars(checkpoint.state) | {"selection": vars(checkpoint.state.selection)}
    content = {"ledger": state, "weights": checkpoint.weights, "optimizer": checkpoint.optimizer}
    folder.metrics.sync()
    with replacing(folder.checkpoint(checkpoint.state.step)) as file:
        try:
            torch.save(content | {"format_version": FORMAT_VERSION}, file)
        except RuntimeError as error:
            # torch reports a failed write as its own error, raised while it handles the real one.
            raise error.__context__ or error from None
    for step in folder.checkpoint_steps()[keep:]:
        folder.checkpoint(step).unlink()


def is_plain(value: Any) -> bool:
    """Whether a checkpoint that held the value would still open without running code."""
    try:
        torch.save(value, file := io.BytesIO())
        torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
    except Exception:  # Pickling fails in many ways.
        return False
    return True


def newest_checkpoint(folder: RunFolder) -> Checkpoint | None:
    """The newest checkpoint that is whole."""
    for step in folder.checkpoint_steps():
        path = folder.checkpoint(step)
        if saved := _read_if_whole(path):
            return _from_plain(saved, path)
        say(f"{path} is damaged, so the run goes back to the state before it.")
    return None


def _read_if_whole(path: Path) -> dict[str, Any] | None:
    """torch.save writes a zip archive, whose checksums torch.load does not check."""
    try:
        with zipfile.ZipFile(path) as archive:
            return None if archive.testzip() else torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged archive fails in many ways. Only a fault of the machine is no damage.
        unreadable = isinstance(error, OSError) and error.errno not in (None, errno.EINVAL, errno.ENOENT)
        if unreadable or is_out_of_memory(error):
            raise
        return None


def _from_plain(saved: dict[str, Any], path: Path) -> Checkpoint:
    require(saved["format_version"] <= FORMAT_VERSION, f"{path} was written by a newer pcformer; upgrade to open it.")
    state = TrainState(**saved["ledger"] | {"selection": Selection(**saved["ledger"]["selection"])})
    return Checkpoint(state, saved["weights"], saved["optimizer"])
