"""Resumable states. They hold tensors and plain types only, and open on any number of devices."""

import io
import math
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
from pcformer.model.lora import is_adapter
from pcformer.runs.files import replacing
from pcformer.runs.folder import Row, RunFolder
from pcformer.runs.weights import read_if_intact
from pcformer.tasks import Metric

Weights = dict[str, Tensor]


@dataclass
class Selection:
    """The weights that `train.select` has picked so far."""

    weights: Weights = field(default_factory=dict)
    steps: list[int] = field(default_factory=list)
    """The steps that the weights come from: several for an average."""
    score: float | None = None
    """Their validation metric, with the sign that makes higher better."""
    recent: list[Weights] = field(default_factory=list)
    """The terms of an average. With them it can move on if the run is extended, and is whole if it stops early."""

    def consider(self, config: TrainConfig, row: Row, weights: Weights, metrics: Mapping[str, Metric]) -> bool:
        """Offer the weights of a validation step. Returns whether the selection has changed."""
        step = int(row["step"])
        if config.select == "average":
            self._average(step, weights, config.average_last)
            return True
        if config.select != "last":
            score = metrics[config.select].sign * row[f"valid/{config.select}"]
            score = -math.inf if math.isnan(score) else score
            if self.score is not None and score <= self.score:
                return False
            self.score = score
        self.weights, self.steps = weights, [step]
        return True

    def _average(self, step: int, weights: Weights, count: int) -> None:
        self.steps, self.recent = [*self.steps, step], [*self.recent, weights][-count:]
        if len(self.recent) < min(count, len(self.steps)):
            # Format 2 kept only the mean. It grows until there are enough terms to replace it.
            self.weights = _with_term(self.weights, weights, len(self.steps))
            return
        self.steps, self.weights = self.steps[-count:], self.recent[0]
        for terms, term in enumerate(self.recent[1:], 2):
            self.weights = _with_term(self.weights, term, terms)


def _with_term(mean: Weights, term: Weights, terms: int) -> Weights:
    # What never changes stays exact, and an unmeasured (infinite) drift level does not become NaN.
    return {name: new if mean[name].equal(new) else mean[name].lerp(new, 1 / terms) for name, new in term.items()}


@dataclass
class TrainState:
    """All that a run has to remember beside its weights and its optimiser. The step fixes the place in the data."""

    schedule_length: int
    """`train.steps` at the first start."""
    data_hashes: dict[str, str] = field(default_factory=dict)
    layer: str = ""
    own_classes: dict[str, str] | None = None
    """The names of the user's classes for `task` and `data`, if any. None in a run of format 1, which did not say."""
    new_parts: list[str] = field(default_factory=list)
    """The parameters that a pretrained checkpoint did not supply, apart from LoRA's."""
    precision: str | None = None
    """Of the matmuls: what `train.precision` came to at the first start. None in a run of format 1."""
    compiled: bool = False
    """What `train.compile` came to."""
    step: int = 0
    tokens: int = 0
    train_seconds: float = 0.0
    wall_seconds: float = 0.0
    selection: Selection = field(default_factory=Selection)
    stopped_short_of: int | None = None
    """After early stopping, the `train.steps` that the run did not need."""
    callbacks: dict[str, Any] = field(default_factory=dict)
    """The states of the user's callbacks."""
    rule: dict[str, Any] = field(default_factory=dict)
    """The state of the learning rule."""

    def trains(self, name: str) -> bool:
        """Whether the parameter of this name trains even if the base is frozen."""
        return is_adapter(name) or name in self.new_parts

    def has_trained(self, steps: int) -> bool:
        return self.step >= steps or self.stopped_short_of == steps


@dataclass
class Checkpoint:
    state: TrainState
    weights: Weights
    """Without those of a frozen base."""
    optimizer: dict[str, Tensor]
    for_lightning: dict[str, Any] = field(default_factory=dict)
    """The entries with which `TrainingModule.load_from_checkpoint` opens it too."""


def save_checkpoint(folder: RunFolder, checkpoint: Checkpoint, keep: int) -> None:
    """Older checkpoints go only once the new one is safely on disk."""
    state = vars(checkpoint.state) | {"selection": vars(checkpoint.state.selection)}
    content = {"ledger": state, "weights": checkpoint.weights, "optimizer": checkpoint.optimizer}
    folder.metrics.sync()
    with replacing(folder.checkpoint(checkpoint.state.step)) as file:
        try:
            torch.save(checkpoint.for_lightning | content | {"format_version": FORMAT_VERSION}, file)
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
    """The newest checkpoint that is not damaged."""
    for step in folder.checkpoint_steps():
        path = folder.checkpoint(step)
        if saved := read_if_intact(path):
            return _from_plain(saved, path)
        say(f"{path} is damaged, so the run goes back to the state before it.")
    return None


def _from_plain(saved: dict[str, Any], path: Path) -> Checkpoint:
    require(saved["format_version"] <= FORMAT_VERSION, f"{path} was written by a newer pcformer; upgrade to open it.")
    state = TrainState(**saved["ledger"] | {"selection": Selection(**saved["ledger"]["selection"])})
    return Checkpoint(state, saved["weights"], saved["optimizer"])
