"""The Gaussian prior around a checkpoint, the posterior that is trained from it, and the search among priors."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pcformer.config import ModelConfig
from pcformer.console import progress
from pcformer.theory.arithmetic import (
    certificate_bound,
    certificate_complexity,
    gate_kl,
    relaxed_kl_inverse,
    standard_kl,
)
from pcformer.theory.losses import FlatModel, Loss
from pcformer.theory.options import BoundOptions
from pcformer.theory.units import Rows

SHARED = "weights"
_GATE_LOGIT_STEP = 10.0  # Scales the gates' learning rate up: their logits must move further than the weights.
_GATE_LOGIT_LIMIT = 12.0

SCALES = (0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3)
SMOOTHINGS = (0.001, 0.01, 0.05, 0.1, 0.5)
RHOS = (0.0, 0.5, 0.9)

POSTERIOR_LR = 0.01  # In units of the prior's deviation s0, so the mean's learning rate is s0 / 100.
TRIAL_DRAWS = 200
ROWS_PER_DRAW = 8

# Separate random streams: the final draws must be independent of those that trained and chose the posterior.
TRAINING, TRIAL, FINAL, CHECK = range(4)

_LAYER = re.compile(r"(\w+)\.layers\.(\d+)\.")
_PROJECTION = re.compile(r"attention\.(query_key_value|key_value|query|output)\.(weight|bias)$")

# The first of these that occurs in a parameter's name gives its module.
_MODULES = {
    "positions.": "positions",
    "vocabulary.": "embedding",
    "lookups.": "embedding",
    "predictor.": "predictor",
    "memory.": "memory",
    "error": "error input",
    "norm.": "norms",
    "cross_attention.": "cross-attention",
    "attention.": "attention",
    "ffn.": "feed-forward",
    "head.": "classifier head",
}


def head_name(attention: str, head: int) -> str:
    """`decoder.layers.1.attention` and 2 give `decoder.1.2`; cross-attention gives `cross.1.2`."""
    stack, _, layer, kind = attention.split(".")[:4]
    return f"{'cross' if kind == 'cross_attention' else stack}.{layer}.{head}"


class Piece(NamedTuple):
    layer: str
    module: str
    head: str | None = None
    head_type: str | None = None
    role: str | None = None
    """Query, key, value or output."""


class WeightPartition:
    """Maps each weight to its layer, module and head. Weights that agree in all three form a `Piece`."""

    def __init__(self, model: FlatModel, config: ModelConfig, head_types: Mapping[str, str]) -> None:
        self.model, self.config, self.head_types = model, config, head_types
        self.pieces: list[Piece] = []
        piece_ids = [self._partition(name, shape).flatten() for name, shape in model.shapes.items()]
        self.piece_ids = torch.cat(piece_ids).to(model.weights.device)
        """For each weight, the index of its piece."""

    def per_weight(self, value: Callable[[Piece], float]) -> Tensor:
        """For each weight, the value of its piece."""
        return torch.tensor([value(piece) for piece in self.pieces], device=self.piece_ids.device)[self.piece_ids]

    def totals(self, values: Tensor, attribute: str) -> dict[str, float]:
        """Sum per-weight values by an attribute of `Piece`, such as the layer. Pieces without it are left out."""
        sums = torch.bincount(self.piece_ids.cpu(), values.cpu().double(), len(self.pieces))
        totals: dict[str, float] = {}
        for piece, value in zip(self.pieces, sums.tolist(), strict=True):
            if (key := getattr(piece, attribute)) is not None:
                totals[key] = totals.get(key, 0.0) + value
        return totals

    @cached_property
    def gate_numbers(self) -> Tensor:
        """For each weight of an output projection, the index of its head; for any other, -1."""
        heads = list(self.head_types)
        return self.per_weight(lambda piece: heads.index(piece.head) if piece.head and piece.role == "output" else -1)

    @cached_property
    def predecessors(self) -> Tensor:
        """For each weight, the index of the same weight in the layer before, or -1 if there is none."""
        places, parts = self.model.named(torch.arange(len(self.piece_ids))), []
        for name, own in places.items():
            before = _LAYER.sub(lambda match: f"{match[1]}.layers.{int(match[2]) - 1}.", name, count=1)
            linked = before != name and self.model.shapes.get(before) == own.shape
            parts.append((places[before] if linked else torch.full_like(own, -1)).flatten())
        return torch.cat(parts).to(self.piece_ids.device)

    def _partition(self, name: str, shape: torch.Size) -> Tensor:
        """Add the pieces of one parameter, and return the index of each entry's piece."""
        match, first, heads = _LAYER.match(name), len(self.pieces), self.config.heads
        layer = f"{match[1]}.{match[2]}" if match else "outside the layers"
        module = next((module for part, module in _MODULES.items() if part in name), "other")
        projection = _PROJECTION.search(name) if match else None
        if projection is None or name.endswith("output.bias"):
            self.pieces.append(Piece(layer, module))
            return torch.full(shape, first)
        roles, names = projection[1].split("_"), [head_name(name, head) for head in range(heads)]
        self.pieces += [Piece(layer, module, head, self.head_types[head], role) for role in roles for head in names]
        # With GQA, a key or value projection is split evenly among the heads that share it.
        kv_heads = self.config.kv_heads or heads
        widths = [(kv_heads if role in ("key", "value") else heads) * self.config.head_width for role in roles]
        ids = torch.cat([first + n * heads + torch.arange(width) * heads // width for n, width in enumerate(widths)])
        return (ids if roles == ["output"] or len(shape) == 1 else ids[:, None]).expand(shape)


@dataclass(frozen=True)
class GaussianPrior:
    """P = N(checkpoint + rho * the displacement of the layer before, s0^2)"""

    scales: Mapping[str, float]
    """s0 for all weights, under SHARED, and for any head types or roles that have their own."""
    rho: float = 0.0
    keep: float | None = None
    """The probability of keeping each head, if heads are gated."""

    def scale_of(self, piece: Piece) -> float:
        return next(self.scales[key] for key in (piece.head_type, piece.role, SHARED) if key and key in self.scales)


class Posterior(nn.Module):
    """Q = N(checkpoint + s0 * shift, (s0 * exp(log_ratio))^2), and a Bernoulli gate on each head."""

    def __init__(self, partition: WeightPartition, prior: GaussianPrior) -> None:
        super().__init__()
        self.partition, self.prior, self.centre = partition, prior, partition.model.weights
        self.scale = partition.per_weight(prior.scale_of)
        self.shift = nn.Parameter(torch.zeros_like(self.centre))
        self.log_ratio = nn.Parameter(torch.zeros_like(self.centre))
        self.gate_shift = nn.Parameter(self.centre.new_zeros(0 if prior.keep is None else len(partition.head_types)))

    @property
    def mean(self) -> Tensor:
        return self.centre + self.scale * self.shift

    @property
    def deviation(self) -> Tensor:
        return self.scale * self.log_ratio.exp()

    @property
    def keep(self) -> Tensor:
        """The probability of keeping each head; empty without gates."""
        prior = self.prior.keep or 0.5
        logits = math.log(prior / (1 - prior)) + _GATE_LOGIT_STEP * self.gate_shift
        return logits.clamp(-_GATE_LOGIT_LIMIT, _GATE_LOGIT_LIMIT).sigmoid()

    def draw(self, generator: torch.Generator) -> Tensor:
        """Weights, with the output projections of closed heads at zero. Gradients pass straight through a gate."""
        noise = torch.randn(self.centre.shape, generator=generator, device=self.centre.device)
        weights = self.mean + self.deviation * noise
        if self.prior.keep is None:
            return weights
        keep = self.keep
        gates = torch.bernoulli(keep.detach(), generator=generator) + (keep - keep.detach())
        return weights * F.pad(gates, (0, 1), value=1.0)[self.partition.gate_numbers]

    def training_kl(self, head_weights: Tensor | None) -> Tensor:
        """The differentiable KL, in the model's dtype. `head_weights` has a factor for each weight."""
        weights = _weight_kl(self.shift, self.log_ratio, self.scale, self.prior.rho, self.partition)
        total = (weights if head_weights is None else weights * head_weights).sum()
        if self.prior.keep is None:
            return total
        q, p = self.keep, self.prior.keep
        return total + (q * (q / p).log() + (1 - q) * ((1 - q) / (1 - p)).log()).sum()

    def weight_kl(self, rho: float | None = None) -> Tensor:
        """Each weight's exact KL in float64, under the prior's own rho unless another is given."""
        shift, log_ratio, scale = (part.detach().cpu().double() for part in (self.shift, self.log_ratio, self.scale))
        return _weight_kl(shift, log_ratio, scale, self.prior.rho if rho is None else rho, self.partition).clamp(min=0)

    def gate_kl(self) -> float:
        return gate_kl(self.keep.tolist(), self.prior.keep or 0.5)

    def kl(self) -> float:
        """KL(Q, P). It is infinite if training diverged."""
        if not all(parameter.isfinite().all() for parameter in self.parameters()):
            return math.inf
        return self.weight_kl().sum().item() + self.gate_kl()


def _weight_kl(shift: Tensor, log_ratio: Tensor, scale: Tensor, rho: float, partition: WeightPartition) -> Tensor:
    """ln(s0 / s) + (s^2 + rho^2 s'^2 + (m - rho m')^2) / (2 s0^2) - 1/2, where ' marks the layer before."""
    if not rho:
        return standard_kl(shift, log_ratio)

    def inherited(standardised: Tensor) -> Tensor:
        return rho * F.pad(standardised * scale, (0, 1))[partition.predecessors.to(scale.device)] / scale

    return standard_kl(shift - inherited(shift), log_ratio) + inherited(log_ratio.exp()).square() / 2


def own_scale_names(partition: WeightPartition, options: BoundOptions) -> list[str]:
    """The groups with an s0 of their own. They depend on the architecture alone, and so does the grid."""
    if options.own_scales == "head_type":
        return ["local", "global", "cross"] if "cross" in partition.head_types.values() else ["local", "global"]
    return ["query", "key", "value", "output"] if options.own_scales == "role" else []


def grid_size(partition: WeightPartition, options: BoundOptions, classifies: bool) -> int:
    """K, for the union bound. It counts the whole grid, including points that the search does not visit."""
    priors = len(SCALES) ** (1 + len(own_scale_names(partition, options))) * (len(RHOS) if options.markov else 1)
    return priors * (1 if classifies else len(SMOOTHINGS))


@dataclass
class PriorSearch:
    """Chooses a prior from a grid that was fixed beforehand, trains its posterior, and measures that."""

    partition: WeightPartition
    rows: Rows
    n: int
    loss: Loss
    options: BoundOptions
    seed: int
    trials: list[dict[str, Any]] = field(default_factory=list)

    @property
    def grid_size(self) -> int:
        return grid_size(self.partition, self.options, self.loss.classifies)

    def bound(self, risk: float, kl: float) -> float:
        return certificate_bound(risk, self.options.draws, kl, self.n, self.grid_size, self.options.delta)

    def best_posterior(self) -> Posterior:
        """Try each s0 for all weights; then each for one group at a time, and each rho."""
        names = own_scale_names(self.partition, self.options)
        uniform = [GaussianPrior(dict.fromkeys([SHARED, *names], scale), keep=self.options.gates) for scale in SCALES]
        best, bound = self._best_of(uniform, "the prior's deviation")
        for name in [*names, "rho"] if self.options.markov else names:
            other, other_bound = self._best_of(_neighbours(best.prior, name), name)
            if other_bound < bound:
                best, bound = other, other_bound
        return best

    def train(self, prior: GaussianPrior) -> Posterior:
        """Minimise f(batch loss, c), with a learning rate that decays to zero so that Adam's noise adds no KL."""
        posterior, options = Posterior(self.partition, prior), self.options
        optimizer = torch.optim.Adam(posterior.parameters(), POSTERIOR_LR, eps=1e-12)
        head_weights = self._head_weights()
        rng, generator = self._randomness(TRAINING)
        for step, batch in enumerate(self.rows.sample(options.batch_size, rng, options.posterior_steps)):
            risk = self.loss(self.partition.model.logits(posterior.draw(generator), batch), batch.targets).surrogate
            c = certificate_complexity(posterior.training_kl(head_weights), self.n, self.grid_size, options.delta)
            optimizer.param_groups[0]["lr"] = POSTERIOR_LR * (1 - step / options.posterior_steps)
            optimizer.zero_grad()
            relaxed_kl_inverse(risk.mean(), c).backward()
            optimizer.step()
        return posterior

    @torch.no_grad()
    def risk(self, posterior: Posterior, draws: int, stream: int, rows: Rows | None = None) -> float:
        """The mean loss of independent weight draws, each on its own batch."""
        (rng, generator), losses = self._randomness(stream), []
        with progress("Drawing weights", draws) as advance:
            for batch in (rows or self.rows).sample(ROWS_PER_DRAW, rng, draws):
                logits = self.partition.model.logits(posterior.draw(generator), batch)
                losses.append(self.loss(logits, batch.targets).bounded.mean())
                advance(1)
        return torch.stack(losses).cpu().double().mean().item()

    def _best_of(self, priors: list[GaussianPrior], subject: str) -> tuple[Posterior, float]:
        """The posterior with the lowest estimated bound, and that estimate. All are compared on the same batches."""
        with progress(f"Choosing {subject}", len(priors)) as advance:

            def trial(prior: GaussianPrior) -> tuple[Posterior, float]:
                posterior = self.train(prior)
                risk, kl = self.risk(posterior, min(TRIAL_DRAWS, self.options.draws), TRIAL), posterior.kl()
                estimate = self.loss.in_unit(self.bound(risk, kl))
                scales = {f"s0_{name}": scale for name, scale in prior.scales.items()}
                self.trials.append(scales | {"rho": prior.rho, "kl": kl, "rough_estimate": estimate})
                advance(1)
                return posterior, estimate

            return min(map(trial, priors), key=lambda result: result[1])

    def _head_weights(self) -> torch.Tensor | None:
        if self.options.head_weights is None:
            return None
        weights: dict[str | None, float] = dict(zip(self.partition.head_types, self.options.head_weights, strict=True))
        return self.partition.per_weight(lambda piece: float(weights.get(piece.head, 1)))

    def _randomness(self, stream: int) -> tuple[np.random.Generator, torch.Generator]:
        rng = np.random.default_rng([self.seed, stream, 1])
        return rng, torch.Generator(self.partition.piece_ids.device).manual_seed(int(rng.integers(2**62)))


def _neighbours(prior: GaussianPrior, name: str) -> list[GaussianPrior]:
    if name == "rho":
        return [replace(prior, rho=rho) for rho in RHOS if rho != prior.rho]
    return [replace(prior, scales={**prior.scales, name: scale}) for scale in SCALES if scale != prior.scales[name]]
