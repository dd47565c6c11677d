"""Losses from 0 to 1, and a model as a function of one vector of weights."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F

from pcformer.config import Config
from pcformer.data.batches import Batch
from pcformer.model.decoder import LayerClass, PredictiveDecoderLayer
from pcformer.model.transformer import Positions
from pcformer.model.vocabulary import IGNORE
from pcformer.tasks import task_class
from pcformer.theory.arithmetic import Smoothing
from pcformer.theory.units import Unit, units_of


class RowLosses(NamedTuple):
    """Each has one entry for each row, or for each task."""

    bounded: Tensor
    """The loss that is certified, from 0 to 1."""
    surrogate: Tensor
    """What training minimises in its place, also from 0 to 1."""
    plain: Tensor
    """Cross-entropy or squared error."""


@dataclass(frozen=True)
class Loss:
    """A classifier's 0-1 error, or else the smoothed cross-entropy, averaged over each row's tokens."""

    smoothing: Smoothing
    classifies: bool = False

    @property
    def unit(self) -> str:
        return "error rate" if self.classifies else "nats per token"

    def in_unit(self, loss: float) -> float:
        return loss if self.classifies else self.smoothing.nats(loss)

    def __call__(self, logits: Tensor, targets: Tensor) -> RowLosses:
        """A row gets the worst loss, 1, if its logits are not finite or it has no target, as for an unknown class."""
        real = (targets != IGNORE).view(len(targets), -1)
        nats = F.cross_entropy(logits.flatten(0, -2), targets.flatten(), ignore_index=IGNORE, reduction="none")
        nats, counts = nats.view_as(real), real.sum(1).clamp(min=1)
        smoothed = self.smoothing.loss(torch.exp(-nats)).nan_to_num(1.0).clamp(0, 1)
        surrogate = 1 - ((1 - smoothed) * real).sum(1) / counts
        if not self.classifies:
            return RowLosses(surrogate, surrogate, nats.sum(1) / counts)
        wrong = (logits.argmax(-1) != targets) | logits.isnan().any(-1)
        return RowLosses(wrong.to(nats.dtype), surrogate, nats.sum(1))

    def baselines(self, weighted: Iterable[tuple[Batch, Tensor]]) -> dict[str, float]:
        """The losses of the best predictors that ignore their input. Fitting them to these rows only favours them."""
        shares = torch.zeros(self.smoothing.vocab_size, dtype=torch.float64)
        for batch, weights in weighted:
            targets = batch.targets.cpu().view(len(weights), -1)
            real = targets != IGNORE
            shares.index_add_(0, targets[real], (weights / real.sum(1))[:, None].expand_as(targets)[real])
        if self.classifies:
            return {"the majority class": 1 - shares.max().item()}
        return {"a unigram model": torch.special.entr(shares).sum().item(), "a uniform guess": math.log(len(shares))}


def loss_of(task: Any, smoothing: float) -> Loss:
    return Loss(Smoothing(len(task.classes) or task.codec.vocab_size, smoothing), classifies=bool(task.classes))


def untrained_task(
    config: Config, units: Sequence[Unit], classes: list[str], layer: LayerClass = PredictiveDecoderLayer
) -> Any:
    """A new model, whose tokenizer has seen these units only."""
    return task_class(config.task)(config, units_of(config).new_codec(units, classes), layer)


class FlatModel:
    """A model's logits as a function of a vector. The model's own weights never change, and dropout is off."""

    def __init__(self, model: Any, with_frequencies: bool = False) -> None:
        """`with_frequencies` puts the log-frequencies of rotary and sinusoidal positions into the vector too."""
        self.model = model.eval()
        self._logits = _Logits(model)
        self._logarithms = {
            f"{name}.frequencies": module.frequencies.log()
            for name, module in model.named_modules()
            if with_frequencies and isinstance(module, Positions) and module.kind in ("rotary", "sinusoidal")
        }
        tensors = dict(model.named_parameters()) | self._logarithms
        self.shapes = {name: tensor.shape for name, tensor in tensors.items()}
        self.weights = torch.cat([tensor.detach().flatten() for tensor in tensors.values()])

    def named(self, weights: Tensor) -> dict[str, Tensor]:
        parts = weights.split([shape.numel() for shape in self.shapes.values()])
        return {name: part.view(shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=True)}

    def logits(self, weights: Tensor, batch: Batch) -> Tensor:
        tensors = {
            f"model.{name}": value.exp() if name in self._logarithms else value
            for name, value in self.named(weights).items()
        }
        return functional_call(self._logits, tensors, (batch,))


class _Logits(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch) -> Tensor:
        return self.model.logits(batch)
