"""A memory of errors above a frozen model. It corrects the next-token distribution, and needs no gradient."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pcformer.memory.entries import Contexts
from pcformer.memory.evidence import POSITION_FEATURES, TOKEN_FEATURES, Evidence
from pcformer.memory.store import Observations, Store
from pcformer.memory.trust import STRENGTHS

CONSTANTS = Path(__file__).with_name("constants.json")
CAPACITY = 32_768
UNITS = 32, 16
BLOCK = 128
"""Positions scored together. It changes the speed, and not the result."""
SOURCES = 3


class Scores(NamedTuple):
    """What the model and the memory made of each of T tokens."""

    surprisal: Tensor
    """(T,): -ln p(token) of the model alone."""
    gain: Tensor
    """(T,): the nats that the memory saves."""
    sources: Tensor
    """(T, SOURCES): how many tokens earlier the same token occurred in the most similar contexts; 0 for no more."""

    @classmethod
    def joined(cls, parts: list["Scores"]) -> "Scores":
        return cls(*(torch.cat(tensors) for tensors in zip(*parts, strict=True)))


class ErrorMemory(nn.Module):
    """p'(w) = sum over strengths g of trust(g) p(w) exp(g shift(w)) / Z(g)

    A small network gives each candidate's shift from the evidence. Its weights are the same for every model.
    """

    features: ClassVar = TOKEN_FEATURES, POSITION_FEATURES

    def __init__(self, width: int, vocab_size: int, capacity: int = CAPACITY, constants: Path | None = CONSTANTS):
        """`width` is that of the context vectors. Without constants the network is untrained, to be fitted."""
        super().__init__()
        self.width, self.vocab_size, self.capacity = width, vocab_size, capacity
        with torch.random.fork_rng(devices=[], enabled=constants is not None):
            self.of_token = nn.Linear(self.features[0], UNITS[0])
            self.of_position = nn.Linear(self.features[1], UNITS[0])
            self.shift = nn.Sequential(nn.ReLU(), nn.Linear(*UNITS), nn.ReLU(), nn.Linear(UNITS[1], 1))
        if constants is not None:
            weights = json.loads(constants.read_bytes())
            self.load_state_dict({name: torch.tensor(values) for name, values in weights.items()})

    def start(self) -> Store:
        return Store(self.width, self.vocab_size, self.capacity, self.of_token.weight.device)

    def read(self, evidence: Evidence) -> Tensor:
        """(T, C): the shift of each candidate's logit."""
        hidden = self.of_token(evidence.token_features) + self.of_position(evidence.position_features)[:, None]
        return self.shift(hidden)[..., 0].where(evidence.log_probabilities.isfinite(), 0)

    @torch.no_grad()
    def observe(self, contexts: Contexts, tokens: Tensor, store: Store) -> Scores:
        """Score consecutive tokens, each with the memory of those before it, and remember them."""
        return Scores.joined([self._observe(block, store) for block in blocks(contexts, tokens, store)])

    @torch.no_grad()
    def correct(self, contexts: Contexts, store: Store, strongest: bool = False) -> Tensor:
        """(T, vocabulary): ln p' in contexts that are independent, such as beams. Nothing is remembered."""
        evidence = store.look_up(contexts)
        gains = gains_by_strength(evidence, self.read(evidence))
        gains = gains[..., -1] if strongest else store.trust.mix(gains)
        others, candidates = gains[:, :1], gains[:, 1:]
        return (contexts.log_probabilities + others).scatter_add_(1, evidence.tokens, candidates - others)

    def _observe(self, block: Observations, store: Store) -> Scores:
        evidence = store.write(block)
        gain = store.trust.update(gains_of(block.tokens, evidence, self.read(evidence)))
        surprisal = -block.contexts.log_probabilities.gather(1, block.tokens[:, None])[:, 0]
        return Scores(surprisal, gain, evidence.neighbours.sources(block.tokens, SOURCES))


def blocks(contexts: Contexts, tokens: Tensor, store: Store) -> Iterator[Observations]:
    """Split the text into blocks. A block ends where the store evicts entries, so the result ignores BLOCK."""
    start = 0
    while start < len(tokens):
        rows = slice(start, start := start + min(BLOCK, store.room))
        yield Observations(contexts.part(rows), tokens[rows])


def gains_by_strength(evidence: Evidence, shifts: Tensor) -> Tensor:
    """(T, 1 + C, strengths): ln p' - ln p, first of any token that is no candidate, and then of each that is."""
    rest = (1 - evidence.log_probabilities.exp().sum(1, keepdim=True)).clamp(min=1e-7).log()
    scaled = F.pad(shifts, (1, 0))[..., None] * shifts.new_tensor(STRENGTHS)
    normalisers = (torch.cat([rest, evidence.log_probabilities], 1)[..., None] + scaled).logsumexp(1, keepdim=True)
    return scaled - normalisers


def gains_of(tokens: Tensor, evidence: Evidence, shifts: Tensor) -> Tensor:
    """(T, strengths): ln p' - ln p of these tokens."""
    return gains_by_strength(evidence, shifts)[torch.arange(len(tokens)), evidence.places(tokens)]
