"""Checking that a model in pcformer and its counterpart in `transformers` compute the same logits."""

from typing import Any

import torch
from torch import Tensor

from pcformer.data.batches import Batch
from pcformer.errors import require
from pcformer.tasks import Task

TOLERANCE = 5e-3
"""As a share of the largest logit. In float32, the smallest Pythias differ by about 2e-4 from rounding alone."""


@torch.no_grad()
def their_logits(ours: Task, theirs: Any, ids: Tensor) -> Tensor:
    """For one row of ids, (1, T). A translator gets it as both source and target. Needs none of our weights."""
    inputs = {"input_ids": ids}
    if ours.has_encoder():
        inputs["decoder_input_ids"] = ids
        if theirs.config.model_type != "pcformer":  # Only our wrapper adds the prefix itself.
            inputs["input_ids"] = torch.cat([ours.model.prefix[None], ids], 1)
    return theirs.eval()(**inputs, use_cache=False).logits


@torch.no_grad()
def require_same_logits(ours: Task, expected: Tensor, ids: Tensor, problem: str) -> None:
    """`expected` are `their_logits` for the same ids."""
    lengths = torch.tensor([ids.shape[1]])
    batch = Batch(ids, ids, lengths, ids, lengths) if ours.has_encoder() else Batch(ids, ids, lengths)
    found = ours.model.eval().logits(batch)
    difference = float((found - expected).abs().max()) if found.shape == expected.shape else float("inf")
    require(difference <= TOLERANCE * float(expected.abs().max()), f"{problem} (logits differ by {difference:.3g}).")
