"""Free energy: what the layers' prediction errors add to the loss."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pcformer.errors import require
from pcformer.model.error_path import ErrorTrace


class FreeEnergy(NamedTuple):
    """Sums and counts for each layer with a predictor, which add up over micro-batches and devices."""

    sums: Tensor  # (layers,)
    counts: Tensor  # (layers,)
    penalty: Tensor  # R: the predictors' squared weights, as a mean over layers

    @classmethod
    def from_traces(cls, traces: Sequence[ErrorTrace], like: Tensor) -> "FreeEnergy":
        """Without a predictor, the result is empty, with the device and dtype of `like`."""
        terms = [(one.energy().sum(), one.scored.sum(), one.penalty) for one in traces if one.penalty is not None]
        if not terms:
            return cls(like.new_zeros(0), like.new_zeros(0), like.new_zeros(()))
        sums, counts, penalties = map(torch.stack, zip(*terms, strict=True))
        return cls(sums, counts, penalties.mean())

    def mean(self, penalty_weight: float) -> Tensor:
        """F = mean over layers, positions and channels of (stop_gradient(o[t]) - p[t-1])^2 + penalty_weight * R"""
        return layer_mean(self.sums / self.counts.clamp(min=1)) + penalty_weight * self.penalty


class KeepsLastTrace(nn.Module):
    """A layer that returns only a tensor, and keeps its errors for `free_energy`."""

    last_trace: ErrorTrace | None = None

    def __getstate__(self) -> dict:
        """The trace holds an autograd graph, which cannot be copied or pickled."""
        return super().__getstate__() | {"last_trace": None}


def free_energy(traces: Sequence[ErrorTrace] | nn.Module, predictor_penalty: float = 1e-4) -> Tensor:
    """F of one forward pass, from the layers' traces or from any model that holds `TransformerDecoderLayer`s."""
    if isinstance(traces, nn.Module):
        layers = [module for module in traces.modules() if isinstance(module, KeepsLastTrace)]
        require(layers, "This model has no pcformer.TransformerDecoderLayer. For our other layers, pass their traces.")
        traces = [layer.last_trace for layer in layers if layer.last_trace is not None]
        require(traces, "Free energy is that of the last forward pass, and this model has had none.")
    return FreeEnergy.from_traces(traces, like=traces[0].error if traces else torch.zeros(())).mean(predictor_penalty)


def layer_mean(per_layer: Tensor) -> Tensor:
    """The mean over layers; zero if no layer has a predictor."""
    return per_layer.sum() / max(1, len(per_layer))
