"""What a memory of errors gains on a language model's data, in all and by position in a document."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

FIRST_BIN = 256
"""Positions are pooled in bins that start this long, and double."""
ENOUGH_DOCUMENTS, BLOCK_TOKENS = 20, 512


def gain_metrics(nats: float, documents: Sequence[np.ndarray]) -> dict[str, Any]:
    """`nats` is the summed loss without the memory. Each document has, for each token, the nats that it saves."""
    gain, tokens = _totals(documents)
    loss, loss_without = (nats - gain) / tokens, nats / tokens
    return {
        "loss": loss,
        "loss_without_memory": loss_without,
        "gain": gain / tokens,
        "gain_standard_error": standard_error(documents),
        "perplexity": math.exp(loss),
        "perplexity_without_memory": math.exp(loss_without),
        "tokens": tokens,
        "documents": len(documents),
    }


def standard_error(documents: Sequence[np.ndarray]) -> float | None:
    """The standard error of the gain per token, over documents or, if there are few, over blocks of tokens."""
    samples = documents
    if len(documents) < ENOUGH_DOCUMENTS:
        samples = [block for one in documents for block in np.split(one, range(BLOCK_TOKENS, len(one), BLOCK_TOKENS))]
    if len(samples) < 2:
        return None
    gain, tokens = _totals(samples)
    residuals = [sample.sum(dtype=float) - len(sample) * gain / tokens for sample in samples]
    return float(np.std(residuals, ddof=1) * math.sqrt(len(samples)) / tokens)


def by_position(documents: Sequence[np.ndarray]) -> list[dict[str, Any]]:
    bins, start, end = [], 0, FIRST_BIN
    while parts := [one[start:end] for one in documents if len(one) > start]:
        gain, tokens = _totals(parts)
        bins.append({"from": start + 1, "to": end, "tokens": tokens, "gain": gain / tokens})
        start, end = end, 2 * end
    return bins


def _totals(parts: Sequence[np.ndarray]) -> tuple[float, int]:
    return sum(float(part.sum(dtype=float)) for part in parts), sum(map(len, parts))
