"""Units as the rows that a model scores."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcformer.config import Config
from pcformer.data.batches import Batch, pad_rows
from pcformer.data.cache import digest_of
from pcformer.data.classification import LabelledCodec, label_key
from pcformer.data.tokenizer import given_tokenizer, spaced, train_tokenizer
from pcformer.model.decoder import LayerClass, PredictiveDecoderLayer
from pcformer.model.vocabulary import IGNORE
from pcformer.tasks import task_class
from pcformer.theory.arithmetic import Smoothing
from pcformer.theory.losses import Loss
from pcformer.theory.units import Unit

PASS_ROWS = 32
UNITS_PER_ENCODING = 4096


@dataclass(frozen=True)
class Rows:
    """The mean loss over units is the sum of `weights` times the rows' losses."""

    weights: np.ndarray
    sizes: np.ndarray
    """Anything that orders the rows by length."""
    batch: Callable[[np.ndarray], Batch]

    def sample(self, count: int, rng: np.random.Generator, batches: int) -> Iterator[Batch]:
        """Independent batches. The expected mean loss of each is the mean loss over units."""
        return map(self.batch, rng.choice(len(self.weights), (batches, count), p=self.weights))

    def each_once(self) -> Iterator[tuple[Batch, Tensor]]:
        order = np.argsort(self.sizes, kind="stable")
        for rows in np.split(order, range(PASS_ROWS, len(order), PASS_ROWS)):
            yield self.batch(rows), torch.from_numpy(self.weights[rows])


def rows_of(task: Any, units: Sequence[Unit], whole: bool = True) -> Rows:
    """One row for each unit. A language model's long units take several, unless only their starts are wanted."""
    if task.config.task == "language":
        return _windows(task, units, whole)
    classes = {label_key(label): number for number, label in enumerate(classes_of(task) or [])}

    def batch(rows: np.ndarray) -> Batch:
        texts, answers = zip(*(units[row] for row in rows), strict=True)
        if not classes:
            return task.batch(texts, answers).to(task.device)
        targets = torch.tensor([classes.get(label_key(label), IGNORE) for label in answers], device=task.device)
        return task.batch(texts)._replace(targets=targets)

    return Rows(np.full(len(units), 1 / len(units)), np.array([len(unit.text) for unit in units]), batch)


def classes_of(task: Any) -> list[str] | None:
    return task.codec.labels if task.config.task == "classification" else None


def loss_of(task: Any, smoothing: float) -> Loss:
    classes = classes_of(task)
    return Loss(Smoothing(len(classes) if classes else task.codec.vocab_size, smoothing), classifies=bool(classes))


def untrained_task(
    config: Config, units: Sequence[Unit], classes: list[str], layer: LayerClass = PredictiveDecoderLayer
) -> Any:
    """A new model, whose tokenizer has seen these units only. With none, it reads bytes."""
    if config.task == "language":
        texts = [line for unit in units for line in unit.text.split("\n")]
    else:
        texts = [spaced(text) for unit in units for text in unit[: 1 if classes else 2]]
    data = config.data
    tokenizer = given_tokenizer(data.tokenizer) if data.tokenizer else train_tokenizer(data, texts, digest_of(texts))
    return task_class(config.task)(config, LabelledCodec(tokenizer, classes) if classes else tokenizer, layer)


def _windows(task: Any, units: Sequence[Unit], whole: bool) -> Rows:
    """Each token is a target once. A window weighs as much of its unit as it has of the unit's tokens."""
    codec, context = task.codec, task.config.model.context
    # Training reads running text, in which a line end is the usual thing to start after and the boundary is rare.
    lead = codec.encode("\n")[-1:] or [codec.boundary_id]
    windows, shares = [], []
    for first in range(0, len(units), UNITS_PER_ENCODING):
        for tokens in codec.encode_batch([unit.text for unit in units[first : first + UNITS_PER_ENCODING]]):
            ids = np.array(lead + (tokens if whole else tokens[:context]), dtype=np.int32)
            own = [ids[start : start + context + 1] for start in range(0, max(len(ids) - 1, 1), context)]
            windows += own
            shares += [(len(window) - 1) / (len(ids) - 1) if len(own) > 1 else 1.0 for window in own]

    def batch(rows: np.ndarray) -> Batch:
        inputs, lengths = pad_rows(windows[row][:-1] for row in rows)
        targets, _ = pad_rows((windows[row][1:] for row in rows), IGNORE)
        return Batch(inputs, targets, lengths).to(task.device)

    return Rows(np.array(shares) / len(units), np.array([len(window) for window in windows]), batch)
