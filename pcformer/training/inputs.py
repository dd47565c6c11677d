"""The batches of a user's DataLoader, as the `Batch` that models read."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from pcformer.data.batches import Batch
from pcformer.errors import UserError, require
from pcformer.model.vocabulary import IGNORE
from pcformer.tasks import Task

_FORMS = "A batch is (inputs, targets), or a dict of input_ids and optionally attention_mask and labels"


def as_batch(given: Any, task: Task) -> Batch:
    """In a tuple, `targets[t]` is what follows `inputs[t]`. A dict follows `transformers`, whose models shift."""
    if isinstance(given, Batch):
        return given
    if isinstance(given, Tensor):
        batch = _of_dict({"input_ids": given}, task)
    elif isinstance(given, Mapping):
        batch = _of_dict(given, task)
    elif isinstance(given, list | tuple) and len(given) == 1:
        return as_batch(given[0], task)
    elif isinstance(given, list | tuple) and len(given) == 2:
        batch = _of_pair(_tensor(given[0], "inputs"), _tensor(given[1], "targets"), task)
    else:
        raise UserError(f"{_FORMS}, not this {type(given).__name__}.")
    model = task.config.model
    length = max(batch.inputs.shape[1], 0 if batch.source is None else batch.source.shape[1])
    require(
        length <= model.context * model.carry,
        f"The batch has rows of {length} positions; raise model.context from {model.context}, or shorten them.",
    )
    return batch


def restore_padding(logits: Tensor, given: Any, task: Task) -> Tensor:
    """Move each position's logits back to where its token stood in the user's batch."""
    mask = given.get("attention_mask") if isinstance(given, Mapping) else None
    if mask is None or task.has_encoder() or logits.ndim != 3:
        return logits
    return logits.take_along_dim(_real_first(mask).argsort(1)[..., None], 1)


def _of_pair(inputs: Tensor, targets: Tensor, task: Task) -> Batch:
    if task.has_encoder():
        return _of_dict({"input_ids": inputs, "labels": targets}, task)
    if targets.ndim != 2 or targets.is_floating_point():
        return Batch(inputs, targets)
    _require_aligned(inputs, targets, "targets")
    return Batch(inputs, targets, _lengths(targets))


def _of_dict(given: Mapping[str, Any], task: Task) -> Batch:
    require("input_ids" in given, f"{_FORMS}. This one has {', '.join(map(str, given))}.")
    require(given.get("position_ids") is None, "Packed rows are not supported; leave position_ids out of the batch.")
    ids, mask, labels, decoder_ids = (
        None if given.get(key) is None else _tensor(given[key], key)
        for key in ("input_ids", "attention_mask", "labels", "decoder_input_ids")
    )
    if ids is None or ids.ndim < 2:
        raise UserError("input_ids needs the shape (rows, positions).")
    mask = torch.ones(ids.shape[:2], dtype=torch.long, device=ids.device) if mask is None else mask.long()
    _require_aligned(ids, mask, "attention_mask")
    order, lengths = _real_first(mask), (mask != 0).sum(1)
    padding = mask.gather(1, order) == 0
    inputs = ids if ids.is_floating_point() else ids.gather(1, order).masked_fill(padding, 0)
    if task.has_encoder():
        return _translation(inputs, lengths, labels, decoder_ids, task)
    if task.classes:
        return Batch(inputs, torch.full_like(lengths, IGNORE) if labels is None else labels, lengths)
    labels = ids if labels is None else labels
    _require_aligned(ids, labels, "labels")
    labels = labels.gather(1, order).masked_fill(padding, IGNORE)
    return Batch(inputs, F.pad(labels[:, 1:], (0, 1), value=IGNORE), lengths)


def _translation(
    source: Tensor, source_lengths: Tensor, labels: Tensor | None, inputs: Tensor | None, task: Task
) -> Batch:
    if labels is None:
        if inputs is None:
            raise UserError("A translation model needs labels or decoder_input_ids beside input_ids.")
        return Batch(inputs, torch.full_like(inputs, IGNORE), None, source, source_lengths)
    if inputs is None:
        inputs = F.pad(labels[:, :-1].clamp(min=0), (1, 0), value=task.codec.start_id)
    return Batch(inputs, labels, _lengths(labels), source, source_lengths)


def _tensor(value: Any, name: str) -> Tensor:
    require(isinstance(value, Tensor), f"The batch's {name} is a {type(value).__name__}; let the loader give tensors.")
    return value if value.is_floating_point() else value.long()


def _require_aligned(inputs: Tensor, other: Tensor, name: str) -> None:
    wanted = tuple(inputs.shape[:2])
    require(other.shape == wanted, f"The batch's {name} has the shape {tuple(other.shape)}, and needs {wanted}.")


def _real_first(mask: Tensor) -> Tensor:
    """The order of each row's positions that moves its padding to the right."""
    return (mask == 0).long().argsort(dim=1, stable=True)


def _lengths(targets: Tensor) -> Tensor:
    """Positions after a row's last target are padding."""
    return ((targets != IGNORE).flip(1).cumsum(1) > 0).sum(1)
