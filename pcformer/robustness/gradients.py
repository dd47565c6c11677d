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
from pcformer.robustness.attacks import Attack
from pcformer.robustness.search import Search, Trail
from pcformer.robustness.victim import Case, Outcome, VictimModel, WhiteBoxVictim
from pcformer.robustness.words import WORD, Edit, is_unspaced, locate
from pcformer.tasks.classification import ascend, on_sphere, radii

FLIPS_PER_ROUND = 16
FLIPS_PER_TOKEN = 4
GAINS_AT_ONCE = 2**25
PATH_IN_RADII = 2.5
"""The length of all of PGD's steps together: enough to cross the ball."""


class Offer(NamedTuple):
    """A token of the text, and the replacements that promise the most."""

    token: int
    gains: list[float]
    replacements: list[int]


class HotFlip(Search):
    """Ebrahimi et al. 2018: changes one token in a word, as the gradient suggests and a real pass confirms.

    Any token of letters may take its place, so the meaning may change too. For the gradient a defence counts as the
    identity (Athalye et al. 2018); the real pass goes through it.
    """

    name = "hotflip"

    def obstacle(self, victim: VictimModel) -> str | None:
        return None if victim.white_box else "it offers no gradients"

    def propose(self, victim: VictimModel, trails: Sequence[Trail]) -> list[list[Edit]]:
        model = victim.white_box
        assert model
        offers = model.map(partial(_offers, model), [trail.case() for trail in trails])
        flips = (_flips(model, *pair) for pair in zip(trails, offers, strict=True))
        return [list(dict.fromkeys(edit for _, edit in heapq.nlargest(FLIPS_PER_ROUND, some))) for some in flips]


def _offers(model: WhiteBoxVictim, _: list[Case], batch: Batch) -> list[list[Offer]]:
    """To first order, putting token v in the place of x lowers the score by (x - embedding[v]) . gradient."""
    (ids, exposed), vectors = model.exposed(batch), model.embed(batch)
    descent = -model.gradient(batch, vectors)[1]
    spellings, kinds, usable = _vocabulary(model.tokenizer)
    table = model.embedding(torch.arange(len(spellings), device=ids.device))
    kinds, usable, offers = kinds.to(ids.device), usable.to(ids.device), list[Offer]()
    parts = (tensor[exposed].split(max(1, GAINS_AT_ONCE // len(table))) for tensor in (ids, vectors, descent))
    for tokens, vector, direction in zip(*parts, strict=True):
        fitting = usable & (kinds == kinds[tokens, None])
        gains = direction @ table.T - (direction * vector).sum(-1, keepdim=True)
        best = gains.masked_fill_(~fitting, -torch.inf).topk(FLIPS_PER_TOKEN)
        offers += map(Offer, tokens.tolist(), best.values.tolist(), best.indices.tolist())
    ends = exposed.sum(1).cumsum(0).tolist()
    return [offers[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def _flips(model: WhiteBoxVictim, trail: Trail, offers: list[Offer]) -> Iterator[tuple[float, Edit]]:
    """The untried flips in words that are still as they were, each with its first-order gain."""
    spellings, text = _vocabulary(model.tokenizer)[0], trail.case().text
    free = set(trail.words.open) - {edit.place for edit in trail.edits}
    pieces = model.pieces([offer.token for offer in offers], text)
    for offer, location in zip(offers, locate(pieces, text, model.keeps_end), strict=True):
        if location is None or location.place not in free:
            continue
        word = trail.words.words[location.place]
        for gain, token in zip(offer.gains, offer.replacements, strict=True):
            edit = Edit(location.place, word[: location.start] + spellings[token] + word[location.end :])
            is_one_word = WORD.fullmatch(edit.word) and is_unspaced(edit.word) == is_unspaced(word)
            if gain > -torch.inf and is_one_word and edit.word != word and edit not in trail.tried:
                yield gain, edit


@lru_cache(maxsize=1)
def _vocabulary(tokenizer: Tokenizer) -> tuple[list[str], Tensor, Tensor]:
    """For each token: its spelling, its kind, and whether it is all letters and no more than one word.

    A token starts a word, goes on with one, or is in a script without spaces. It is replaced by one of its own kind.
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

    name = "pgd"

    @property
    def budgets(self) -> list[float]:
        return sorted(set(self.options.radii))

    @property
    def identity(self) -> Any:
        return {"steps": self.options.steps, "restarts": self.options.restarts}

    def obstacle(self, victim: VictimModel) -> str | None:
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
