"""Batched beam search with a KV cache."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from pcformer.errors import require
from pcformer.kernels.cross_entropy import exponentiate_
from pcformer.model import Decoder, Source
from pcformer.model.vocabulary import Vocabulary

MAX_BEAM = 1000
MAX_LENGTH_PENALTY = 5
_FOLDS = 16

Correction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""New logits for the live hypotheses, from their logits, the decoder's outputs, their tokens and their sentences."""


@dataclass(frozen=True)
class BeamSettings:
    beam: int = 4
    """1 is greedy."""
    length_penalty: float = 0.6
    max_tokens: int | None = None
    """The longest output. By default twice its source and 10 more."""

    def __post_init__(self) -> None:
        require(1 <= self.beam <= MAX_BEAM, f"The beam must be from 1 to {MAX_BEAM}, not {self.beam}.")
        require(
            0 <= self.length_penalty <= MAX_LENGTH_PENALTY,
            f"The length penalty must be from 0 to {MAX_LENGTH_PENALTY}, not {self.length_penalty}.",
        )

    def limit(self, source_tokens: int, context: int) -> int:
        require(
            self.max_tokens is None or 1 <= self.max_tokens <= context,
            f"max_tokens must be from 1 to model.context {context}, not {self.max_tokens}.",
        )
        return self.max_tokens or min(2 * source_tokens + 10, context)

    def score(self, log_probability: Tensor, length: Tensor | int) -> Tensor:
        """log P / ((5 + length) / 6)^length_penalty, where the length counts the closing boundary."""
        return log_probability / ((5 + length) / 6) ** self.length_penalty


@torch.inference_mode()
def beam_search(
    decoder: Decoder,
    vocabulary: Vocabulary,
    source: Source,
    limits: Tensor,
    boundary_id: int,
    search: BeamSettings,
    start_id: int | None = None,
    correct: Correction | None = None,
) -> list[list[int]]:
    """The best output for each source. One ends at the boundary, which is left out, or at its limit of tokens.

    Each step keeps a sentence's `beam` likeliest continuations. Of those, the decoder goes on only with the ones
    that have not ended and could still beat the best that has, until no row is left.
    """
    state, best = decoder.start(len(limits), source, room=int(limits.max())), _Finished(limits, boundary_id)
    # One row for each live hypothesis: its sentence, its place in that sentence's beam, its log P and its tokens.
    sentences, places = torch.arange(len(limits), device=limits.device), torch.zeros_like(limits)
    totals = torch.zeros(len(limits), device=limits.device)
    ids = torch.full_like(limits, boundary_id if start_id is None else start_id)[:, None]
    while len(ids):
        hidden = decoder(vocabulary.embedding(ids[:, -1:]), state=state, ids=ids[:, -1:]).hidden[:, 0]
        logits = vocabulary.logits(hidden)
        if correct is not None:
            logits = correct(logits, hidden, ids, sentences)
        totals, parents, tokens = _continuations(logits, totals, sentences, places, len(limits), search.beam)
        length, grown = ids.shape[1], torch.cat([ids[parents], tokens[..., None]], -1)
        ended = (tokens == boundary_id) | (limits[:, None] <= length)
        best.update(search.score(totals, length).where(ended, -math.inf), grown[..., 1:])
        # log P can only fall, so a hypothesis scores at most what it would at the limit with no further loss.
        can_win = ~ended & (search.score(totals, limits[:, None]) > best.scores[:, None])
        sentences, places = can_win.nonzero(as_tuple=True)
        order = _least_copying_order(parents[sentences, places], len(logits))
        sentences, places = live = sentences[order], places[order]
        totals, ids = totals[live], grown[live]
        state.select(parents[live])
    return best.outputs()


def _continuations(
    logits: Tensor, totals: Tensor, sentences: Tensor, places: Tensor, count: int, beam: int
) -> tuple[Tensor, Tensor, Tensor]:
    """(count, beam) each: the log P, parent row and token of each sentence's likeliest. An empty place has -inf."""
    width = min(beam, logits.shape[1])
    log_probabilities, tokens = _log_softmax_topk(logits, width)
    candidates = log_probabilities.new_full((count, beam, width), -math.inf)
    candidates[sentences, places] = totals[:, None] + log_probabilities
    rows = sentences.new_zeros(count, beam)
    rows[sentences, places] = torch.arange(len(logits), device=logits.device)
    totals, chosen = candidates.flatten(1).topk(beam)
    parents = rows.gather(1, chosen // width)
    return totals, parents, tokens[parents, chosen % width]


def _log_softmax_topk(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`logits.log_softmax(-1).topk(count)`, three times as fast on a CPU. Overwrites the logits.

    With the logits reshaped to (_FOLDS, -1), the likeliest tokens lie in the columns whose maxima are the highest.
    """
    if spare := -logits.shape[1] % _FOLDS:
        logits = F.pad(logits, (0, spare), value=-math.inf)
    width = logits.shape[1] // _FOLDS
    columns = logits.unflatten(1, (_FOLDS, width)).amax(1).topk(min(count, width)).indices
    tokens = (columns[..., None] + width * torch.arange(_FOLDS, device=logits.device)).flatten(1)
    top, places = logits.gather(1, tokens).topk(count)
    totals = exponentiate_(logits.sub_(top[:, :1])).sum(-1, keepdim=True)
    return top - top[:, :1] - totals.log(), tokens.gather(1, places)


def _least_copying_order(parents: Tensor, rows: int) -> Tensor:
    """An order of the new beams in which each parent's last child keeps its row, so its KV cache is not copied."""
    children = torch.arange(len(parents), device=parents.device)
    # By sorting, since Apple's GPUs have no scatter_reduce for integers.
    sorted_parents, sorted_children = parents.sort(stable=True)
    is_last = sorted_parents.diff(append=parents.new_full((1,), -1)) != 0
    last_child = parents.new_full((max(rows, len(parents)),), -1)
    last_child[sorted_parents[is_last]] = sorted_children[is_last]
    stays = (last_child[parents] == children) & (parents < len(parents))
    # The children that have to move fill the rows that are left free.
    order, moving = last_child[: len(parents)], stays.argsort(stable=True)
    return order.where(order >= 0, moving[(order < 0).cumsum(0) - 1])


class _Finished:
    """Each sentence's best hypothesis that has ended."""

    def __init__(self, limits: Tensor, boundary_id: int) -> None:
        self.boundary_id = boundary_id
        self.scores = torch.full(limits.shape, -math.inf, device=limits.device)
        self.ids = limits.new_full((len(limits), int(limits.max()) + 1), boundary_id)

    def update(self, scores: Tensor, ids: Tensor) -> None:
        """`scores` is (sentences, beam), and `ids` (sentences, beam, length)."""
        top, places = scores.max(1)
        better, offered = top > self.scores, ids.take_along_dim(places[:, None, None], 1)[:, 0]
        self.scores = top.where(better, self.scores)
        self.ids[:, : ids.shape[2]] = offered.where(better[:, None], self.ids[:, : ids.shape[2]])

    def outputs(self) -> list[list[int]]:
        return [row[: row.index(self.boundary_id)] for row in self.ids.tolist()]
