"""Choosing the next token from its logits."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pcformer.config import checks


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    """0 is greedy."""
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        checks.at_least(0, self, "", "temperature", "seed")
        checks.positive(self, "", "top_k", "top_p")
        checks.share(self, "", "top_p")

    def generator(self, device: torch.device) -> torch.Generator:
        return torch.Generator(device).manual_seed(self.seed)

    def choose(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        """(B, vocabulary) -> (B,)"""
        if self.temperature < torch.finfo(logits.dtype).tiny:
            return logits.argmax(-1)
        logits = (logits - logits.amax(-1, keepdim=True)) / self.temperature
        if self.top_k is not None and self.top_k < logits.shape[-1]:
            logits = logits.masked_fill(logits < logits.topk(self.top_k).values[:, -1:], -math.inf)
        if self.top_p < 1:
            # Tokens below this floor hold less than 1 - top_p between them, and sorting them would take milliseconds.
            shares, floor = logits.softmax(-1), (1 - self.top_p) / (2 * logits.shape[-1])
            ranked, order = shares.topk(int((shares >= floor).sum(-1).max()))
            beyond = ranked.cumsum(-1) - ranked >= max(self.top_p, torch.finfo(ranked.dtype).tiny)
            logits = logits.masked_fill(torch.ones_like(shares, dtype=torch.bool).scatter(-1, order, beyond), -math.inf)
        return draw(logits, generator)


def draw(logits: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """A sample from softmax(logits), by the Gumbel trick: unlike `multinomial`, it never waits for the GPU."""
    return (logits - torch.empty_like(logits).exponential_(generator=generator).log()).argmax(-1)
