"""Checking that a model in pcformer and its counterpart in `transformers` compute the same logits."""

from typing import Any

import torch
from torch import Tensor

from pcformer.data.batches import Batch
from pcformer.errors import require
from pcformer.tasks import Task

PROBE_TOKENS = 12
TOLERANCE = 5e-3
"""As a share of the largest logit. In float32, the smallest Pythias differ by about 2e-4 from rounding alone."""


def require_same_logits(ours: Tensor, theirs: Tensor, problem: str) -> None:
    difference = float((ours - theirs).abs().max()) if ours.shape == theirs.shape else float("inf")
    require(difference <= TOLERANCE * float(theirs.abs().max()), f"{problem} (logits differ by {difference:.3g}).")


@torch.no_grad()
def require_same_model(ours: Task, theirs: Any, problem: str) -> None:
    """Compare a language model or a translator with a model of `transformers`, on random tokens."""
    length = min(PROBE_TOKENS, ours.config.model.context)
    ids = torch.randint(ours.codec.vocab_size, (1, length), generator=torch.Generator().manual_seed(0))
    if ours.has_encoder():
        lengths = torch.tensor([length])
        batch = Batch(ids, ids, lengths, ids, lengths)
        inputs = {"input_ids": torch.cat([ours.model.prefix[None], ids], 1), "decoder_input_ids": ids}
    else:
        batch, inputs = Batch(ids, ids), {"input_ids": ids}
    require_same_logits(ours.model.eval().logits(batch), theirs.eval()(**inputs, use_cache=False).logits, problem)
