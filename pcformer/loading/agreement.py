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
def require_same_logits(ours: Task, theirs: Any, ids: Tensor, problem: str) -> None:
    """Compare the two models on one row of ids, (1, T). A translator gets it as both source and target."""
    lengths = torch.tensor([ids.shape[1]])
    batch, inputs = Batch(ids, ids, lengths), {"input_ids": ids}
    if ours.has_encoder():
        batch, inputs["decoder_input_ids"] = Batch(ids, ids, lengths, ids, lengths), ids
        if theirs.config.model_type != "pcformer":  # Only our wrapper adds the prefix itself.
            inputs["input_ids"] = torch.cat([ours.model.prefix[None], ids], 1)
    found, expected = ours.model.eval().logits(batch), theirs.eval()(**inputs, use_cache=False).logits
    difference = float((found - expected).abs().max()) if found.shape == expected.shape else float("inf")
    require(difference <= TOLERANCE * float(expected.abs().max()), f"{problem} (logits differ by {difference:.3g}).")
