"""The white-box attacks: HotFlip on the tokens, and projected gradient descent on the embeddings."""

import heapq
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pcformer.data.batches import Batch
from pcformer.data.tokenizer import Tokenizer
from pcformer.data.typos import is_unspaced
from pcformer.robustness.attacks import Attack
from pcformer.robustness.search import Search, SearchState
from pcformer.robustness.victims.base import Case, Outcome, VictimModel, WhiteBoxVictim
from pcformer.robustness.words import WORD, Edit, locate
from pcformer.tasks.classification import ascend, on_sphere, radii

FLIPS_PER_ROUND = 16
FLIPS_PER_TOKEN = 4
MAX_GAIN_ENTRIES = 2**25
PATH_IN_RADII = 2.5
"""The length of all of PGD's steps together: enough to cross the ball."""


class TokenFlips(NamedTuple):
    """A token of the text, and the replacements with the largest first-order gains."""

    token: int
    gains: list[float]
    replacements: list[int]


class HotFlip(Search):
    """Ebrahimi et al. 2018: changes one token in a word, as the gradient suggests and a real pass confirms.

    Any token of letters may take its position, so the meaning may change too. For the gradient a defence counts as the
    identity (Athalye et al. 2018); the real pass goes through it.
    """

    name = "hotflip"

    def why_unsupported(self, victim: VictimModel) -> str | None:
        return None if victim.white_box else "it offers no gradients"

    def propose(self, victim: VictimModel, states: Sequence[SearchState]) -> list[list[Edit]]:
        model = victim.white_box
        assert model
        offers = model.map(partial(_best_flips, model), [state.case() for state in states])
        flips = (_flips(model, *pair) for pair in zip(states, offers, strict=True))
        return [list(dict.fromkeys(edit for _, edit in heapq.nlargest(FLIPS_PER_ROUND, some))) for some in flips]


def _best_flips(model: WhiteBoxVictim, _: list[Case], batch: Batch) -> list[list[TokenFlips]]:
    """To first order, putting token v in place of x lowers the score by (x - embedding[v]) . gradient."""
    (ids, exposed), vectors = model.exposed(batch), model.embed(batch)
    descent = -model.gradient(batch, vectors)[1]
    spellings, kinds, usable = _vocabulary(model.tokenizer)
    table = model.embedding(torch.arange(len(spellings), device=ids.device))
    kinds, usable, offers = kinds.to(ids.device), usable.to(ids.device), list[TokenFlips]()
    parts = (tensor[exposed].split(max(1, MAX_GAIN_ENTRIES // len(table))) for tensor in (ids, vectors, descent))
    for tokens, vector, direction in zip(*parts, strict=True):
        fitting = usable & (kinds == kinds[tokens, None])
        gains = direction @ table.T - (direction * vector).sum(-1, keepdim=True)
        best = gains.masked_fill_(~fitting, -torch.inf).topk(FLIPS_PER_TOKEN)
        offers += map(TokenFlips, tokens.tolist(), best.values.tolist(), best.indices.tolist())
    ends = exposed.sum(1).cumsum(0).tolist()
    return [offers[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def _flips(model: WhiteBoxVictim, state: SearchState, offers: list[TokenFlips]) -> Iterator[tuple[float, Edit]]:
    """The untried flips in words that have not been edited, each with its first-order gain."""
    spellings, text = _vocabulary(model.tokenizer)[0], state.case().text
    free = set(state.words.editable) - {edit.position for edit in state.edits}
    pieces = model.pieces([offer.token for offer in offers], text)
    for offer, location in zip(offers, locate(pieces, text, model.keeps_end, model.defended), strict=True):
        if location is None or location.position not in free:
            continue
        word = state.words.words[location.position]
        for gain, token in zip(offer.gains, offer.replacements, strict=True):
            edit = Edit(location.position, word[: location.start] + spellings[token] + word[location.end :])
            is_one_word = WORD.fullmatch(edit.word) and is_unspaced(edit.word) == is_unspaced(word)
            if gain > -torch.inf and is_one_word and edit.word != word and edit not in state.tried:
                yield gain, edit


@lru_cache(maxsize=1)
def _vocabulary(tokenizer: Tokenizer) -> tuple[list[str], Tensor, Tensor]:
    """For each token: its spelling, its kind, and whether it is all letters and no more than one word.

    The kinds: starts a word, continues one, is in a script without spaces. A flip keeps the token's kind.
    """
    lead = tokenizer.encode("a")  # Some tokenizers drop the space at the start of a text.
    skipped = len(tokenizer.decode(lead))
    pieces = [tokenizer.decode([*lead, token])[skipped:] for token in range(tokenizer.vocab_size)]
    spellings = [piece.removeprefix(" ") for piece in pieces]
    kinds = [2 if piece.strip() and is_unspaced(piece.strip()) else piece.startswith(" ") for piece in pieces]
    usable = [spelling.isalpha() and bool(WORD.fullmatch(spelling)) for spelling in spellings]
    return spellings, torch.tensor(kinds), torch.tensor(usable)


class PGD(Attack):
    """Madry et al. 2018: each token's embedding moves by at most a share of its own norm."""

    name, unit = "pgd", "radius"

    @property
    def budgets(self) -> list[float]:
        return sorted(set(self.options.radii))

    @property
    def identity(self) -> Any:
        return {"steps": self.options.steps, "restarts": self.options.restarts}

    def why_unsupported(self, victim: VictimModel) -> str | None:
        if victim.white_box is victim:
            return None
        return "its embeddings lie behind the defence" if victim.white_box else "it offers no gradients"

    def run(self, victim: VictimModel, cases: Sequence[Case], budgets: Sequence[float]) -> list[list[Outcome]]:
        assert isinstance(victim, WhiteBoxVictim)

        def outcomes(share: float, some: list[Case], batch: Batch) -> list[Outcome]:
            return victim.outcomes(some, batch, self.worst_vectors(victim, batch, share))

        return [victim.map(partial(outcomes, share), cases) for share in budgets]

    def worst_vectors(self, victim: WhiteBoxVictim, batch: Batch, share: float, steps: int | None = None) -> Tensor:
        """The lowest-scoring embeddings on any path. The first path starts at the text, the others on the sphere.

        With no steps, that is the worst of some random noise. A row is left alone once it has reached the floor.
        """
        steps = self.options.steps if steps is None else steps
        restarts = self.options.restarts if steps else max(2, self.options.restarts)
        vectors, generator = victim.embed(batch), torch.Generator().manual_seed(self.options.seed)
        radius = radii(vectors, victim.exposed(batch)[1], share)
        worst, lowest = vectors.clone(), vectors.new_full((len(vectors),), torch.inf)
        for restart in range(restarts):
            shift = on_sphere(vectors, radius, generator) if restart else torch.zeros_like(vectors)
            for step in range(steps + 1):
                rows = (lowest > victim.floor).nonzero()[:, 0]
                if not len(rows):
                    return worst
                some, moved = batch.map(itemgetter(rows)), vectors[rows] + shift[rows]
                if step < steps:
                    scores, gradient = victim.gradient(some, moved)
                    shift[rows] = ascend(shift[rows], -gradient, radius[rows], PATH_IN_RADII / steps)
                else:
                    scores = victim.score(some, moved)
                worst[rows] = moved.where((scores < lowest[rows])[:, None, None], worst[rows])
                lowest[rows] = lowest[rows].fmin(scores)
        return worst
