"""Validation metrics, gathered as sums and counts so that they do not depend on batches or devices."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional as F

from pcformer.data.batches import Batch
from pcformer.model import DecoderOutput, ErrorTrace
from pcformer.model.energy import FreeEnergy
from pcformer.tasks.model import TaskModel


@dataclass
class Measurement:
    task_sums: dict[str, Tensor] = field(default_factory=dict)
    error_sums: dict[str, Tensor] = field(default_factory=dict)
    """Each has one entry for each layer."""

    @torch.no_grad()
    def add(self, model: TaskModel, batch: Batch) -> None:
        output = model.decode(batch)
        sums = {"targets": model.target_count(batch), "loss": model.summed_loss(output, batch)}
        _accumulate(self.task_sums, sums | model.metric_sums(output, batch))
        measured, paths = model.measured_positions(batch), model.decoder.error_paths
        with torch.autocast(measured.device.type, enabled=False):
            layers = [
                _error_sums(trace, path.horizon, measured) for trace, path in zip(output.traces, paths, strict=True)
            ]
        if layers:
            _accumulate(self.error_sums, {name: torch.stack([sums[name] for sums in layers]) for name in layers[0]})

    def cpu(self) -> "Measurement":
        return Measurement(
            {name: total.cpu() for name, total in self.task_sums.items()},
            {name: total.cpu() for name, total in self.error_sums.items()},
        )

    @classmethod
    def merged(cls, parts: Iterable["Measurement"]) -> "Measurement":
        whole = cls()
        for part in parts:
            _accumulate(whole.task_sums, part.task_sums)
            _accumulate(whole.error_sums, part.error_sums)
        return whole

    @property
    def targets(self) -> int:
        return int(self.task_sums["targets"])

    def squared_errors(self) -> list[float]:
        """The mean squared prediction error of each layer."""
        return self._per_position("squared_error").tolist() if self.error_sums else []

    def metrics(self, predictor_penalty: float) -> dict[str, float]:
        """The task's means and, for a predictive model, free energy with the scores that it has to beat."""
        sums = {name: total for name, total in self.task_sums.items() if name != "targets" and not total.ndim}
        metrics = {name: total.item() / self.targets for name, total in sums.items()}
        if "penalty" not in self.error_sums:
            return metrics
        energy = self._per_position("energy")
        free = FreeEnergy(self.error_sums["energy"], self.error_sums["positions"], self._per_position("penalty").mean())
        means = {"free_energy": free.mean(predictor_penalty)} | self._squared_errors()
        means["effective_rank"] = _effective_rank(self._covariance())
        if "scaled_error" in self.error_sums:
            means["calibration"] = self._per_position("scaled_error")
        metrics |= {name: values.mean().item() for name, values in means.items()}
        return metrics | {f"free_energy/layer_{index}": value for index, value in enumerate(energy.tolist())}

    def errors_by_layer(self) -> dict[str, float]:
        """Each layer's prediction error and baselines, for the curves."""
        errors = self._squared_errors() if "penalty" in self.error_sums else {}
        return {f"{name}/layer_{n}": value for name in errors for n, value in enumerate(errors[name].tolist())}

    def _squared_errors(self) -> dict[str, Tensor]:
        """(layers,) each: of the predictor, of predicting the mean, and of copying the last observation."""
        return {
            "prediction_error": self._per_position("squared_error"),
            "mean_baseline": self._covariance().diagonal(dim1=1, dim2=2).mean(-1),
            "copy_baseline": self._per_position("copy_error"),
        }

    def _per_position(self, name: str) -> Tensor:
        return torch.einsum("l...,l->l...", self.error_sums[name], 1 / self.error_sums["positions"].clamp(min=1))

    def _covariance(self) -> Tensor:
        mean = self._per_position("observation")
        return self._per_position("outer_product") - mean[:, :, None] * mean[:, None, :]


def layer_errors(output: DecoderOutput) -> Tensor:
    """(layers, B, T): the squared errors, with NaN where a layer had predicted nothing: before its horizon."""
    errors = output.squared_errors()
    for layer, trace in zip(errors, output.traces, strict=True):
        layer.masked_fill_(~trace.scored, math.nan)
    return errors


def _error_sums(trace: ErrorTrace, horizon: int, measured: Tensor) -> dict[str, Tensor]:
    # Masking, unlike indexing, does not wait for the GPU.
    counted = trace.scored & measured

    def total(values: Tensor) -> Tensor:
        return values.where(counted, 0).sum()

    squared = trace.error.square()
    sums = {"positions": counted.sum(), "squared_error": total(squared.mean(-1))}
    if trace.penalty is None:
        return sums
    if trace.log_variance is not None:
        sums["scaled_error"] = total((squared * torch.exp(-trace.log_variance)).mean(-1))
    copied = F.pad(trace.observation, (0, 0, horizon, 0))[:, :-horizon]
    observed = trace.observation.where(counted[..., None], 0).flatten(0, 1)
    return sums | {
        "energy": total(trace.energy()),
        "penalty": trace.penalty * counted.sum(),
        "copy_error": total((trace.observation - copied).square().mean(-1)),
        "observation": observed.sum(0),
        "outer_product": observed.T @ observed,
    }


def _accumulate(totals: dict[str, Tensor], sums: dict[str, Tensor]) -> None:
    for name, value in sums.items():
        # Apple's GPUs have no float64.
        totals[name] = totals.get(name, 0) + (value.cpu() if value.is_mps else value).double()


def _effective_rank(covariance: Tensor) -> Tensor:
    """exp of the entropy of the normalised eigenvalues: how many directions the observations really use."""
    spectrum = torch.linalg.eigvalsh(covariance.nan_to_num()).clamp(min=1e-30)
    return torch.special.entr(spectrum / spectrum.sum(-1, keepdim=True)).sum(-1).exp()
