"""HotFlip (Ebrahimi et al. 2018): token substitutions that the gradient suggests and a real pass confirms."""

import heapq
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from pcformer.data.batches import Batch
from pcformer.data.tokenizer import Tokenizer
from pcformer.robustness.records import Case
from pcformer.robustness.search import Search, Trail
from pcformer.robustness.subjects import Subject
from pcformer.robustness.words import Edit, locate

FLIPS_PER_ROUND = 16
FLIPS_PER_TOKEN = 4
GAINS_AT_ONCE = 2**25


class Offer(NamedTuple):
    """A token of the text, and the replacements that promise the most."""

    token: int
    gains: list[float]
    replacements: list[int]


class HotFlip(Search):
    """Changes one token in a word. Any token of letters may take its place, so the meaning may change too."""

    name = "hotflip"

    def propose(self, subject: Subject, trails: Sequence[Trail]) -> list[list[Edit]]:
        offers = subject.map(partial(_offers, subject), [trail.case() for trail in trails])
        flips = (_flips(subject, *pair) for pair in zip(trails, offers, strict=True))
        return [list(dict.fromkeys(edit for _, edit in heapq.nlargest(FLIPS_PER_ROUND, some))) for some in flips]


def _offers(subject: Subject, _: list[Case], batch: Batch) -> list[list[Offer]]:
    """To first order, putting token v in the place of x lowers the score by (x - embedding[v]) . gradient."""
    (ids, exposed), vectors = subject.exposed(batch), subject.embed(batch)
    descent = -subject.gradient(batch, vectors)[1]
    spellings, starts_word, usable = _vocabulary(subject.tokenizer)
    table = subject.model.vocabulary.embedding(torch.arange(len(spellings), device=ids.device))
    starts_word, usable, offers = starts_word.to(ids.device), usable.to(ids.device), list[Offer]()
    parts = (tensor[exposed].split(max(1, GAINS_AT_ONCE // len(table))) for tensor in (ids, vectors, descent))
    for tokens, vector, direction in zip(*parts, strict=True):
        fitting = usable & (starts_word == starts_word[tokens, None])
        gains = direction @ table.T - (direction * vector).sum(-1, keepdim=True)
        best = gains.masked_fill_(~fitting, -torch.inf).topk(FLIPS_PER_TOKEN)
        offers += map(Offer, tokens.tolist(), best.values.tolist(), best.indices.tolist())
    ends = exposed.sum(1).cumsum(0).tolist()
    return [offers[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def _flips(subject: Subject, trail: Trail, offers: list[Offer]) -> Iterator[tuple[float, Edit]]:
    """The untried flips in words that are still as they were, each with its first-order gain."""
    spellings, edited = _vocabulary(subject.tokenizer)[0], {edit.place for edit in trail.edits}
    pieces = subject.tokenizer.pieces([offer.token for offer in offers])
    for offer, location in zip(offers, locate(pieces, trail.words.text, subject.keeps_end), strict=True):
        if location is None or location.place in edited:
            continue
        word = trail.words.words[location.place]
        for gain, token in zip(offer.gains, offer.replacements, strict=True):
            edit = Edit(location.place, word[: location.start] + spellings[token] + word[location.end :])
            if gain > -torch.inf and edit.word != word and edit not in trail.tried:
                yield gain, edit


@lru_cache(maxsize=1)
def _vocabulary(tokenizer: Tokenizer) -> tuple[list[str], Tensor, Tensor]:
    """For each token: its spelling, whether it starts a word, and whether it is all letters."""
    lead = tokenizer.encode("a")  # Some tokenizers drop the space at the start of a text.
    skipped = len(tokenizer.decode(lead))
    pieces = [tokenizer.decode([*lead, token])[skipped:] for token in range(tokenizer.vocab_size)]
    spellings = [piece.removeprefix(" ") for piece in pieces]
    starts_word = torch.tensor([piece.startswith(" ") for piece in pieces])
    return spellings, starts_word, torch.tensor([spelling.isalpha() for spelling in spellings])
