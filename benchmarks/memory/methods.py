"""The memory and two of its controls. All three see the same keys, neighbours and kernels, and are fitted alike."""

from typing import NamedTuple

import torch
from passes import replay
from torch import Tensor, nn

from pcformer.memory.correction import CAPACITY, UNITS, ErrorMemory, blocks, gains_of
from pcformer.memory.evidence import KERNELS, POSITION_FEATURES, Evidence, recency
from pcformer.memory.store import Store
from pcformer.memory.trust import STRENGTHS


class Cases(NamedTuple):
    """What the store said at some positions, and what came there."""

    came: Tensor
    surprisal: Tensor
    tokens: Tensor
    log_probabilities: Tensor
    token_features: Tensor
    position_features: Tensor
    shares: Tensor
    """(T, kernels): O / N of the token that came."""

    def evidence(self):
        return Evidence(self.tokens, self.log_probabilities, self.token_features.float(), self.position_features, None)

    def at(self, rows):
        return Cases(*(tensor[rows] for tensor in self))

    @classmethod
    def joined(cls, parts):
        return cls(*(torch.cat(tensors) for tensors in zip(*parts, strict=True)))


def cases(path, capacity=CAPACITY, store_class=Store):
    """A cached document, a block at a time, through a new store."""
    contexts, tokens = replay(path)
    store = store_class(contexts.vectors.shape[1], contexts.log_probabilities.shape[1], capacity, tokens.device)
    for block in blocks(contexts, tokens, store):
        positions, came = store.count + torch.arange(len(block.tokens)), block.tokens[:, None]
        evidence = store.write(block)
        near = evidence.neighbours.shares() * (evidence.neighbours.entries.tokens[..., 0] == came)[:, None]
        rows, earlier = (tokens[: store.count] == came).nonzero(as_tuple=True)
        weights = recency((positions[rows] - 1 - earlier)[:, None])[..., 0]
        totals = recency(torch.arange(-1, store.count)).cumsum(1).T[positions].clamp(min=1)
        lately = torch.zeros_like(totals).index_add_(0, rows, weights) / totals
        surprisal = -block.contexts.log_probabilities.gather(1, came)[:, 0]
        yield Cases(block.tokens, surprisal, *evidence[:4], torch.cat([near.sum(-1), lately], 1))


class Errors(ErrorMemory):
    def __init__(self):
        super().__init__(width=0, vocab_size=0, constants=None)

    def first_layers(self):
        return self.of_token, self.of_position

    def gains(self, cases):
        """(T, strengths): ln p' - ln p of what came."""
        evidence = cases.evidence()
        return gains_of(cases.came, evidence, self.read(evidence))


class NoPredictions(Errors):
    """It does not know what the model had expected. The inputs for X and S get two more views of O."""

    def gains(self, cases):
        own, came = cases.token_features[..., :1], cases.token_features[..., 1 : 1 + KERNELS]
        views = [own, came, torch.tanh(4 * came), came.square()]
        return super().gains(cases._replace(token_features=torch.cat(views, -1)))


class NeuralCache(nn.Module):
    """A mixture of p and each kernel's O / N (Grave et al. 2017), whose weights a network gives for each position."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Sequential(
            nn.Linear(POSITION_FEATURES, UNITS[0]),
            nn.ReLU(),
            nn.Linear(*UNITS),
            nn.ReLU(),
            nn.Linear(UNITS[1], KERNELS),
        )

    def first_layers(self):
        return [self.gate[0]]

    def gains(self, cases):
        # A kernel that has found nothing has no distribution to offer.
        present = torch.cat([cases.position_features[:, :-4], cases.position_features[:, -1:].expand(-1, 3)], 1) > 0
        odds = (self.gate(cases.position_features) - 4).exp() * present
        ratio = (1 + (odds * cases.shares).sum(1) * cases.surprisal.clamp(max=60).exp()) / (1 + odds.sum(1))
        return torch.log1p((ratio - 1)[:, None] * torch.tensor(STRENGTHS).clamp(max=1))


METHODS = {"errors": Errors, "no predictions": NoPredictions, "cache": NeuralCache}
