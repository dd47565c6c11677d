"""What the entries say about the next token.

For a kernel K(t, s) that says how alike the present position t and an earlier one s are, with prediction p_s and
token x_s there, each candidate token w has three sums:

    O(w) = sum over s of K(t, s) [x_s = w]                 how often it was observed in such contexts
    X(w) = sum over s of K(t, s) p_s(w)                    how often the model expected it there
    S(w) = sum over s of K(t, s) [x_s = w] (-ln p_s(w))    how surprising it was when it occurred

O - X is the summed prediction error.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from pcformer.kernels.matmul import matmul
from pcformer.memory.entries import HORIZONS, Contexts, Entries

NEIGHBOURS = 128
RECALLED_CANDIDATES = 112
SAME_TOKEN_BONUS = 0.1
NEIGHBOUR_SUPPORT = 100
SHARPNESSES = (6, 14, 30)
NEIGHBOUR_KERNELS = len(SHARPNESSES) + 4
KERNELS = NEIGHBOUR_KERNELS + len(HORIZONS)
TOKEN_FEATURES, POSITION_FEATURES = 1 + 3 * KERNELS, NEIGHBOUR_KERNELS + 4
_RANKS_AT_ONCE = 2**18  # They stay in the CPU's cache.


class Queries(NamedTuple):
    """T positions that consult the memory."""

    contexts: Contexts
    keys: Tensor
    """(T, key width)"""
    top_tokens: Tensor
    """(T, STORED_PREDICTIONS): the model's own candidates, best first."""
    positions: Tensor
    """(T,): each reads only the entries that were written before it."""


class Neighbours(NamedTuple):
    """The M entries most like each of T positions."""

    entries: Entries
    """Each tensor starts with (T, M)."""
    weights: Tensor
    """(T, NEIGHBOUR_KERNELS, M); 0 for an entry that the position may not read."""
    nearest: Tensor
    """(T,): the highest cosine."""
    distances: Tensor
    """(T, M): how many tokens ago each was written."""

    @classmethod
    def among(cls, entries: Entries, queries: Queries) -> "Neighbours":
        recent, positions = queries.contexts.recent, queries.positions
        ranks, index = top_columns(_ranks(entries, queries), min(NEIGHBOURS, len(entries)))
        found = replace(entries, keys=entries.keys[:, :0])[index]  # Gathering the keys would be slow, and of no use.
        matched = (found.recent == recent[:, None]).cumprod(-1)
        cosines = ranks - SAME_TOKEN_BONUS * matched[..., 0]
        broad, middle, sharp = (torch.exp(sharpness * (cosines - 1)) for sharpness in SHARPNESSES)
        distances = positions[:, None] - found.positions
        lately = torch.exp(-distances.clamp(min=0) / HORIZONS[1])
        kernels = [broad, middle, sharp, middle * lately, *(broad * matched[..., order - 1] for order in (1, 2, 4))]
        return cls(found, torch.stack(kernels, 1), F.pad(cosines, (0, 1)).amax(1), distances)

    def shares(self) -> Tensor:
        return self.weights / self.weights.sum(-1, keepdim=True).clamp(min=1e-20)

    def sources(self, tokens: Tensor, count: int) -> Tensor:
        """(T, count): the distances of the nearest neighbours at which `tokens` occurred; 0 where there are fewer."""
        weights = self.weights[:, 0] * (self.entries.tokens[..., 0] == tokens[:, None])
        best = F.pad(weights, (0, count)).topk(count)
        return F.pad(self.distances, (0, count)).gather(1, best.indices) * (best.values > 0)


def _ranks(entries: Entries, queries: Queries) -> Tensor:
    """(T, S): the cosine, plus a bonus for the same last token; -inf for an entry that the query may not read."""
    # A buffer that grew at every call would come fresh from the system, which costs more than the matmul.
    ranks = queries.keys.new_empty(len(queries.keys), 1 << (len(entries) - 1).bit_length())[:, : len(entries)]
    # Comparing floats into floats is vectorised, and exact for ids below 2^24.
    own, theirs = queries.contexts.recent[:, :1].float(), entries.recent[:, 0].float()
    size = _RANKS_AT_ONCE // len(ranks)
    for part, keys, tokens in zip(ranks.split(size, 1), entries.keys.split(size), theirs.split(size), strict=True):
        cosines = matmul(queries.keys, keys.T)
        torch.add(cosines, torch.eq(own, tokens, out=torch.empty_like(cosines)), alpha=SAME_TOKEN_BONUS, out=part)
    last = slice(-len(ranks), None)  # Only the queries' own entries can be too late.
    ranks[:, last].masked_fill_(entries.positions[last] >= queries.positions[:, None], -math.inf)
    return ranks


def top_columns(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`x.topk(k, sorted=False)` for a matrix, faster: the k largest lie in the k groups with the largest maxima."""
    if not x.is_cpu or not k:
        return x.topk(k, sorted=False)
    size = math.isqrt(x.shape[1] // (2 * k))  # Choosing groups and choosing among their members then take equally long.
    if size < 2:
        columns = _largest(x, k)
        return x.gather(1, columns), columns
    groups = x.shape[1] // size
    best = _largest(x[:, : size * groups].unflatten(1, (size, groups)).amax(1), k)
    members = (best[:, None] + groups * torch.arange(size)[:, None]).flatten(1)
    columns = torch.cat([members, torch.arange(size * groups, x.shape[1]).expand(len(x), -1)], 1)
    values = x.gather(1, columns)
    places = _largest(values, k)
    return values.gather(1, places), columns.gather(1, places)


def _largest(x: Tensor, k: int) -> Tensor:
    """The columns of each row's k largest. NumPy's selection is vectorised, and three times as fast as torch's."""
    return torch.from_numpy(np.argpartition(x.detach().numpy(), -k, 1)[:, -k:])


class Evidence(NamedTuple):
    """For T positions, C candidate tokens each. The logits of all other tokens stay as they are."""

    tokens: Tensor
    """(T, C)"""
    log_probabilities: Tensor
    """(T, C): under the model alone; -inf in an empty slot."""
    token_features: Tensor
    """(T, C, TOKEN_FEATURES): ln p, then O, X and S for each kernel."""
    position_features: Tensor
    """(T, POSITION_FEATURES)"""
    neighbours: Neighbours

    def places(self, tokens: Tensor) -> Tensor:
        """(T,): where each token stands among its position's candidates, from 1; 0 if it is none of them."""
        found = (self.tokens == tokens[:, None]) & self.log_probabilities.isfinite()
        return F.pad(found, (1, 0)).int().argmax(1)


def recency(ages: Tensor) -> Tensor:
    """(..., S) -> (..., horizons, S): the weight of an entry that `ages` later tokens have followed."""
    horizons = torch.tensor(HORIZONS, device=ages.device)[:, None]
    return torch.exp(-ages[..., None, :] / horizons).where(ages[..., None, :] >= 0, 0)


def sums(entries: Entries, weights: Tensor, columns: Tensor, size: int) -> Tensor:
    """(..., 3, K, size): O, X and S for (..., K, M) weights. `columns` says where each of the entries' tokens goes."""
    shape, columns = (*weights.shape[:-1], size), columns[..., None, :, :].expand(*weights.shape, -1)
    observed = weights.new_zeros(shape).scatter_add_(-1, columns[..., 0], weights)
    surprise = weights.new_zeros(shape).scatter_add_(-1, columns[..., 0], weights * entries.surprisal[..., None, :])
    mass = weights[..., None] * entries.probabilities[..., None, :, :]
    expected = weights.new_zeros(shape).scatter_add_(-1, columns.flatten(-2), mass.flatten(-2))
    return torch.stack([observed, expected, surprise], -3)


def recalled_tokens(entries: Entries, neighbours: Neighbours, queries: Queries) -> tuple[Tensor, Tensor]:
    """(T, RECALLED_CANDIDATES) earlier tokens to add to the model's top tokens; and a mask of the filled slots."""
    log_probabilities, top_tokens, positions = queries.contexts.log_probabilities, queries.top_tokens, queries.positions
    rows = torch.arange(len(entries), device=positions.device, dtype=torch.float32)  # Apple's GPUs reduce no integers.
    first_rows = rows.new_full(log_probabilities.shape[1:], math.inf)
    first_rows.scatter_reduce_(0, entries.tokens[:, 0], rows, "amin")
    seen = (first_rows < math.inf).nonzero()[:, 0]
    support = (entries.positions[first_rows[seen].long()] < positions[:, None]).float()
    found = torch.searchsorted(seen, neighbours.entries.tokens[..., 0].contiguous())
    support.scatter_add_(1, found, NEIGHBOUR_SUPPORT * neighbours.shares()[:, 0])
    listed = torch.zeros_like(log_probabilities, dtype=torch.bool).scatter_(1, top_tokens, True)[:, seen]
    scores = (log_probabilities[:, seen] / 2 + support.log()).masked_fill(listed, -math.inf)
    best, places = top_columns(scores, min(RECALLED_CANDIDATES, len(seen)))
    spare = 0, RECALLED_CANDIDATES - places.shape[1]
    return F.pad(seen[places], spare), F.pad(best.isfinite(), spare)


def gather_evidence(entries: Entries, totals: Tensor, count: int, queries: Queries) -> Evidence:
    """What each position can learn from the entries before it.

    `totals`, (3, horizons, vocabulary), hold O, X and S over the first `count` tokens; later entries are added here.
    """
    log_probabilities, top_tokens, positions = queries.contexts.log_probabilities, queries.top_tokens, queries.positions
    neighbours = Neighbours.among(entries, queries)
    recalled, real = recalled_tokens(entries, neighbours, queries)
    tokens, real = torch.cat([top_tokens, recalled], 1), F.pad(real, (top_tokens.shape[1], 0), value=True)
    own = log_probabilities.gather(1, tokens)

    # Column 0 takes all tokens that are no candidates.
    size = 1 + tokens.shape[1]
    numbers = torch.arange(1, size, dtype=torch.uint8, device=tokens.device) * real
    columns = torch.zeros_like(log_probabilities, dtype=torch.uint8).scatter_add_(1, tokens, numbers)

    def summed(found: Entries, weights: Tensor) -> Tensor:
        places = columns.gather(1, found.tokens.flatten(-2).expand(len(tokens), -1)).long()
        return sums(found, weights, places.unflatten(1, found.tokens.shape[-2:]), size)[..., 1:]

    near, new = summed(neighbours.entries, neighbours.shares()), entries[int((entries.positions < count).sum()) :]
    lately = summed(new, recency(positions[:, None] - 1 - new.positions))
    lately += totals[..., tokens].movedim(2, 0) * recency((positions - count)[:, None])[:, None]
    observed, expected, surprise = torch.cat([near, lately], 2).unbind(1)

    top = own[:, : top_tokens.shape[1]]
    of_token = [
        scaled(own.exp(), 1e-10)[:, None],
        scaled(observed, 3e-3),
        scaled(expected, 3e-4),
        surprise / (observed + 1e-2) / 5,
    ]
    of_position = [
        neighbours.nearest,
        top[:, 0],
        torch.special.entr(top.exp()).sum(1),
        scaled(positions.clamp(max=HORIZONS[-1]), 8),
    ]
    return Evidence(
        tokens,
        own.where(real, -math.inf),
        torch.cat(of_token, 1).mT,
        torch.cat([scaled(neighbours.weights.sum(-1), 1e-8), torch.stack(of_position, 1)], 1),
        neighbours,
    )


def scaled(x: Tensor, floor: float) -> Tensor:
    """A logarithm that is 0 at 0, and of a size that suits a network."""
    return torch.log1p(x / floor) / 5
