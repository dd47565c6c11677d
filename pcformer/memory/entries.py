"""What the memory holds: one entry for each token read, and running totals for each token of the vocabulary."""

from dataclasses import dataclass, fields
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

KEY_WIDTH = 256
RECENT_TOKENS = 4
STORED_PREDICTIONS = 16
HORIZONS = (48, 512, 8192)
"""After this many tokens, an entry counts 1 / e in the totals."""


class Contexts(NamedTuple):
    """What a model knew and predicted at T positions."""

    vectors: Tensor
    """(T, D): its hidden states."""
    recent: Tensor
    """(T, RECENT_TOKENS): the last tokens that it read, the latest first."""
    log_probabilities: Tensor
    """(T, vocabulary): its prediction of the next one."""

    def part(self, rows: slice) -> "Contexts":
        return Contexts(*(tensor[rows] for tensor in self))


def recent_tokens(ids: Tensor) -> Tensor:
    """(..., T) -> (..., T, RECENT_TOKENS), with -1 before the start."""
    return F.pad(ids, (RECENT_TOKENS - 1, 0), value=-1).unfold(-1, RECENT_TOKENS, 1).flip(-1)


@dataclass(frozen=True)
class Entries:
    """S contexts, each with what was predicted there and what was observed."""

    keys: Tensor
    """(S, at most KEY_WIDTH), at unit length."""
    recent: Tensor
    """(S, RECENT_TOKENS)"""
    tokens: Tensor
    """(S, 1 + STORED_PREDICTIONS): the observed token, then the model's top tokens."""
    probabilities: Tensor
    """The model's probability of each of `tokens`. An observed token that is also a top token has 0 the second time."""
    positions: Tensor
    """(S,): how many tokens the memory had read before."""

    @classmethod
    def none(cls, key_width: int, device: torch.device) -> Self:
        ids, slots = torch.zeros(0, dtype=torch.long, device=device), 1 + STORED_PREDICTIONS
        keys = torch.zeros(0, key_width, device=device)
        return cls(keys, ids.view(0, RECENT_TOKENS), ids.view(0, slots), keys.view(0, slots), ids)

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: Tensor | slice) -> Self:
        return type(self)(*(getattr(self, one.name)[index] for one in fields(self)))

    def __add__(self, later: Self) -> Self:
        return type(self)(*(torch.cat([getattr(self, one.name), getattr(later, one.name)]) for one in fields(self)))

    @property
    def surprisal(self) -> Tensor:
        return -self.probabilities[..., 0].clamp(min=torch.finfo(torch.float32).tiny).log()


class Moments(NamedTuple):
    """Sums over all context vectors read, with which the next ones are standardised."""

    sums: Tensor  # (D,)
    squared_deviations: Tensor  # (D,)

    def keys(self, vectors: Tensor, count: int, width: int, in_order: bool) -> tuple[Tensor, "Moments"]:
        """The (T, width) keys of (T, D) vectors and, if each comes after the one before, the moments after them.

        The centre is the text's own running mean: with a fixed centre, all contexts of a novel look alike.
        """
        earlier = count + in_order * torch.arange(len(vectors), device=vectors.device)[:, None]
        sums = self.sums + (vectors.cumsum(0) - vectors if in_order else 0)
        deviations = vectors - sums / earlier.clamp(min=1)
        # The first vector has no mean to deviate from.
        squares = deviations.square() * (earlier > 0)
        squares = self.squared_deviations + (squares.cumsum(0) if in_order else squares)
        standardised = deviations * (earlier > 0) / (squares + 1e-12).sqrt()
        # Summing distant channels keeps cosines almost as they were, at a sixth of the cost.
        folded = F.pad(standardised, (0, -vectors.shape[1] % width)).unflatten(1, (-1, width)).sum(1)
        return F.normalize(folded, dim=1), Moments(self.sums + vectors.sum(0), squares[-1])
