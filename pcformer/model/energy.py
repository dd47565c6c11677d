"""Free energy: what the layers' prediction errors add to the loss."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pcformer.errors import require
from pcformer.model.error_path import ErrorTrace


class FreeEnergy(NamedTuple):
    """Free energy per layer as sums and counts, which add up over micro-batches and devices. Twins have no layers."""

    sums: Tensor  # (layers,)
    counts: Tensor  # (layers,)
    penalty: Tensor  # R, the mean over layers

    @classmethod
    def of(cls, traces: Sequence[ErrorTrace], like: Tensor) -> "FreeEnergy":
        penalties = [trace.penalty for trace in traces if trace.penalty is not None]
        if not penalties:
            return cls(like.new_zeros(0), like.new_zeros(0), like.new_zeros(()))
        sums = torch.stack([trace.energy().sum() for trace in traces])
        return cls(sums, torch.stack([trace.scored.sum() for trace in traces]), torch.stack(penalties).mean())

    def mean(self, predictor_penalty: float) -> Tensor:
        """F = mean over layers, positions and channels of (stop_gradient(o[t]) - p[t-1])^2 + lambda * R"""
        return layer_mean(self.sums / self.counts.clamp(min=1)) + predictor_penalty * self.penalty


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
    return FreeEnergy.of(traces, like=traces[0].error if traces else torch.zeros(())).mean(predictor_penalty)


def layer_mean(per_layer: Tensor) -> Tensor:
    """The mean over layers; zero for a twin, which has none to count."""
    return per_layer.sum() / max(1, len(per_layer))
