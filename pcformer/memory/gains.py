"""What a memory of errors gains on a language model's data, in all and by position in a document."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pcformer.memory.correction import Scores

FIRST_BIN = 256
"""Positions are pooled in bins that start this long, and double."""
ENOUGH_DOCUMENTS, BLOCK_TOKENS = 20, 2 * FIRST_BIN


@dataclass
class Gains:
    """A gain is the loss of the model alone less that with its memory, in nats."""

    nats: float = 0.0
    """The summed loss of the model alone."""
    documents: list[tuple[float, int]] = field(default_factory=list)
    """The summed gain and the number of tokens of each document."""
    blocks: list[tuple[float, int]] = field(default_factory=list)
    bins: dict[int, tuple[float, int]] = field(default_factory=dict)
    """The same for each bin of positions, by its last position."""

    def add(self, scores: Scores, position: int = 0) -> None:
        """The part of a document that follows its first `position` tokens."""
        surprisal, gain = scores.surprisal.cpu().numpy(), scores.gain.cpu().numpy()
        self.nats += float(surprisal.sum(dtype=float))
        # No block or bin ends within a piece.
        for piece in filter(len, np.split(gain, range(-position % FIRST_BIN, len(gain), FIRST_BIN))):
            summed = float(piece.sum(dtype=float)), len(piece)
            for totals, continued in (self.documents, position), (self.blocks, position % BLOCK_TOKENS):
                totals.append(_total([totals.pop(), summed]) if continued else summed)
            end = FIRST_BIN << (position // FIRST_BIN).bit_length()
            self.bins[end] = _total([self.bins.get(end, (0.0, 0)), summed])
            position += len(piece)

    def metrics(self) -> dict[str, Any]:
        gain, tokens = _total(self.documents)
        loss, loss_without = (self.nats - gain) / tokens, self.nats / tokens
        return {
            "loss": loss,
            "loss_without_memory": loss_without,
            "gain": gain / tokens,
            "gain_standard_error": self.standard_error(),
            "perplexity": math.exp(loss),
            "perplexity_without_memory": math.exp(loss_without),
            "tokens": tokens,
            "documents": len(self.documents),
        }

    def standard_error(self) -> float | None:
        """Of the gain per token: over documents or, where they are few, over blocks."""
        gains, tokens = np.array(self.documents if len(self.documents) >= ENOUGH_DOCUMENTS else self.blocks).T
        if len(gains) < 2:
            return None
        residuals = gains - tokens * gains.sum() / tokens.sum()
        return float(residuals.std(ddof=1) * math.sqrt(len(gains)) / tokens.sum())

    def by_position(self) -> list[dict[str, Any]]:
        return [
            {"from": 1 if end == FIRST_BIN else end // 2 + 1, "to": end, "tokens": tokens, "gain": gain / tokens}
            for end, (gain, tokens) in self.bins.items()
        ]


def _total(parts: Iterable[tuple[float, int]]) -> tuple[float, int]:
    gains, tokens = zip(*parts, strict=True)
    return sum(gains), sum(tokens)
