"""Batched beam search on the decoding state."""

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
class Search:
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
    search: Search,
    start_id: int | None = None,
    correct: Correction | None = None,
) -> list[list[int]]:
    """The best output for each source. One ends at the boundary, which is left out, or at its limit of tokens.

    Each step keeps a sentence's `beam` likeliest continuations. Of those, the decoder goes on only with the ones
    that have not ended and could still beat the best that has, so its rows dwindle to none.
    """
    state, best = decoder.start(len(limits), source, room=int(limits.max())), _Best(limits, boundary_id)
    # One row for each live hypothesis: its sentence, its place in that sentence's beam, its log P and its tokens.
    sentences, places = torch.arange(len(limits), device=limits.device), torch.zeros_like(limits)
    totals = torch.zeros(len(limits), device=limits.device)
    ids = torch.full_like(limits, boundary_id if start_id is None else start_id)[:, None]
    while len(ids):
        hidden = decoder(vocabulary.embedding(ids[:, -1:]), state=state).hidden[:, 0]
        logits = vocabulary.logits(hidden)
        if correct is not None:
            logits = correct(logits, hidden, ids, sentences)
        totals, parents, tokens = _continuations(logits, totals, sentences, places, len(limits), search.beam)
        length, grown = ids.shape[1], torch.cat([ids[parents], tokens[..., None]], -1)
        ended = (tokens == boundary_id) | (limits[:, None] <= length)
        best.consider(search.score(totals, length).where(ended, -math.inf), grown[..., 1:])
        # log P can only fall, so a hypothesis scores at most what it would at the limit with no further loss.
        hopeful = ~ended & (search.score(totals, limits[:, None]) > best.scores[:, None])
        sentences, places = hopeful.nonzero(as_tuple=True)
        order = _in_parents_rows(parents[sentences, places], len(logits))
        sentences, places = live = sentences[order], places[order]
        totals, ids = totals[live], grown[live]
        state.select(parents[live])
    return best.outputs()


def _continuations(
    logits: Tensor, totals: Tensor, sentences: Tensor, places: Tensor, count: int, beam: int
) -> tuple[Tensor, Tensor, Tensor]:
    """(count, beam) each: the log P, parent row and token of each sentence's likeliest. An empty place has -inf."""
    width = min(beam, logits.shape[1])
    log_probabilities, tokens = _likeliest(logits, width)
    candidates = log_probabilities.new_full((count, beam, width), -math.inf)
    candidates[sentences, places] = totals[:, None] + log_probabilities
    rows = sentences.new_zeros(count, beam)
    rows[sentences, places] = torch.arange(len(logits), device=logits.device)
    totals, chosen = candidates.flatten(1).topk(beam)
    parents = rows.gather(1, chosen // width)
    return totals, parents, tokens[parents, chosen % width]


def _likeliest(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`logits.log_softmax(-1).topk(count)`, three times as fast on a processor. Overwrites the logits.

    With the vocabulary folded into a table, the likeliest tokens lie in the columns whose maxima are the highest.
    """
    if spare := -logits.shape[1] % _FOLDS:
        logits = F.pad(logits, (0, spare), value=-math.inf)
    width = logits.shape[1] // _FOLDS
    columns = logits.unflatten(1, (_FOLDS, width)).amax(1).topk(min(count, width)).indices
    tokens = (columns[..., None] + width * torch.arange(_FOLDS, device=logits.device)).flatten(1)
    top, places = logits.gather(1, tokens).topk(count)
    totals = exponentiate_(logits.sub_(top[:, :1])).sum(-1, keepdim=True)
    return top - top[:, :1] - totals.log(), tokens.gather(1, places)


def _in_parents_rows(parents: Tensor, rows: int) -> Tensor:
    """An order in which each parent's last child keeps its row, if the row remains. Only the others cost a copy."""
    children = torch.arange(len(parents), device=parents.device)
    # By sorting, since Apple's GPUs have no scatter_reduce for integers.
    in_order, siblings = parents.sort(stable=True)
    last = in_order.diff(append=parents.new_full((1,), -1)) != 0
    heirs = parents.new_full((max(rows, len(parents)),), -1)
    heirs[in_order[last]] = siblings[last]
    moving_first = ((heirs[parents] == children) & (parents < len(parents))).argsort(stable=True)
    heirs = heirs[: len(parents)]
    return heirs.where(heirs >= 0, moving_first[(heirs < 0).cumsum(0) - 1])


class _Best:
    """Each sentence's best hypothesis that has ended."""

    def __init__(self, limits: Tensor, boundary_id: int) -> None:
        self.boundary_id = boundary_id
        self.scores = torch.full(limits.shape, -math.inf, device=limits.device)
        self.ids = limits.new_full((len(limits), int(limits.max()) + 1), boundary_id)

    def consider(self, scores: Tensor, ids: Tensor) -> None:
        """`scores` is (sentences, beam), and `ids` (sentences, beam, length)."""
        top, places = scores.max(1)
        better, offered = top > self.scores, ids.take_along_dim(places[:, None, None], 1)[:, 0]
        self.scores = top.where(better, self.scores)
        self.ids[:, : ids.shape[2]] = offered.where(better[:, None], self.ids[:, : ids.shape[2]])

    def outputs(self) -> list[list[int]]:
        return [row[: row.index(self.boundary_id)] for row in self.ids.tolist()]
