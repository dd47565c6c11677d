"""Learning by predictive coding: the states settle, and then each block learns from its own error."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from pcformer.config import Config
from pcformer.data.batches import Batch
from pcformer.errors import UserError, require
from pcformer.learning.inference import EnergyBlock, Inference
from pcformer.learning.nudge import OUTCOME_SIZE, Nudge
from pcformer.learning.rule import Criterion, LearningRule
from pcformer.learning.solvers import solver_class
from pcformer.model import DecoderOutput, ErrorTrace
from pcformer.model.blocks import EMBEDDING, HIDDEN, Block, States
from pcformer.model.decoder import LayerBlock, Stack
from pcformer.model.energy import FreeEnergy
from pcformer.tasks.model import Losses, Objective, TaskModel


class PredictiveCoding(LearningRule):
    def __init__(self, config: Config, model: TaskModel) -> None:
        _check(config, model)
        self.solver, self.iterations = solver_class(config.learning.solver)(), config.learning.iterations
        self.nudge = Nudge(config.learning.strength, config.learning.sign)
        self._sums: list[Tensor] = []
        self._metrics: dict[str, float] = {}

    def __call__(self, model: TaskModel, batch: Batch, criterion: Criterion) -> Objective:
        with self.solver.autocast(batch.inputs.device):
            network = _Network(model, batch, criterion)
            inference = network.start()
            outcome = self.nudge.settle(inference, self.solver, self.iterations)
            energies = inference.forward_loss, inference.energy(), inference.error_energies()
        self._sums.append(torch.hstack([outcome, model.target_count(batch), *energies]))
        # The settled states have seen the targets, so what is reported is the forward pass.
        objective = network.forward_objective()
        loss = _WithGradients.apply(objective.loss, network.scale, inference.gradients(), *inference.weights)
        return objective._replace(loss=loss)

    def end_step(self, all_reduce: Callable[[Tensor], Tensor]) -> None:
        sums, self._sums = all_reduce(torch.stack(self._sums).sum(0)), []
        outcome, targets, energies = sums.tensor_split([OUTCOME_SIZE, OUTCOME_SIZE + 1])
        before, after, *layers = (energies / targets.clamp(min=1)).tolist()
        nudge, strength = self.nudge.steer(outcome)
        self._metrics = {"energy_before": before, "energy_after": after, "nudge": nudge, "strength": strength}
        self._metrics["diverged"] = self.nudge.diverged
        self._metrics |= {f"energy/layer_{index}": energy for index, energy in enumerate(layers)}

    def metrics(self) -> dict[str, float]:
        return self._metrics

    def validation_metrics(self, model: TaskModel, batch: Batch, criterion: Criterion) -> dict[str, float]:
        """The energies at each iteration, and the cosine between this rule's gradient and backprop's."""
        metrics: dict[str, float] = {}
        if not any(weight.requires_grad for weight in model.parameters()):
            return metrics
        with torch.inference_mode(False), torch.enable_grad(), self.solver.autocast(batch.inputs.device):
            batch = batch.map(torch.clone)  # Autograd refuses a tensor that was made in inference mode.
            inference, targets = _Network(model, batch, criterion).start(), max(1, int(model.target_count(batch)))

            def record() -> None:
                iteration = f"iteration_{inference.iteration}"
                metrics[f"energy/{iteration}"] = inference.energy().item() / targets
                for index, energy in enumerate(inference.error_energies().tolist()):
                    metrics[f"error_energy/{iteration}/layer_{index}"] = energy / targets

            metrics["energy/iteration_0"] = inference.forward_loss.item() / targets
            replace(self.nudge).settle(inference, self.solver, self.iterations, record)
            loss = criterion(model.forward(batch)).loss
            backprop = torch.autograd.grad(loss, inference.weights, materialize_grads=True)
        return metrics | {"gradient_cosine": _cosine(inference.gradients(), backprop)}

    def flops_factor(self, model: TaskModel) -> float:
        """An upper bound: an iteration is a forward pass and a backward pass without the weights' gradients."""
        depth = 1 + sum(len(stack.layers) for stack in model.modules() if isinstance(stack, Stack))
        iterations = self.iterations or self.solver.default_iterations(depth)
        return 1 + 2 / 3 * (iterations - self.solver.ends_with_backward)

    def state_dict(self) -> dict[str, Any]:
        return {"nudge": self.nudge.size, "steps": self.nudge.steps, "diverged": self.nudge.diverged}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            self.nudge = replace(self.nudge, size=state["nudge"], steps=state["steps"], diverged=state["diverged"])


class _Network:
    """A task model as blocks with losses of their own: the embedding, each layer with its free energy, and the head."""

    def __init__(self, model: TaskModel, batch: Batch, criterion: Criterion) -> None:
        self.model, self.batch, self.criterion = model, batch, criterion
        with torch.no_grad():
            self.shape = model.embed(batch.inputs)
        self.predictors = len(model.decoder.predicted_horizons)
        self.zero = torch.zeros((), device=self.shape.device)
        self.no_energy = FreeEnergy(self.zero.expand(self.predictors), self.zero.expand(self.predictors), self.zero)
        self.scale = criterion(Losses(self.zero + 1, self.no_energy)).loss
        """1 / targets. Inference uses the summed loss, so that a nudge means the same at any batch size."""
        self.first_energies: dict[int, FreeEnergy] = {}
        self.first_losses: list[Losses] = []

    def start(self) -> Inference:
        layers = self.model.blocks(self.shape, self.batch)
        blocks: list[EnergyBlock] = [
            Block({}, lambda: ({EMBEDDING: self.model.embed(self.batch.inputs)}, None)),
            *(Block(layer.inputs, partial(self._layer, index, layer)) for index, layer in enumerate(layers)),
            Block({"hidden": HIDDEN}, self._head),
        ]
        return Inference(blocks, self.model, "normalised")

    def forward_objective(self) -> Objective:
        energies = self.first_energies.values()
        energy = FreeEnergy._make(map(sum, zip(self.no_energy, *energies, strict=True)))
        with torch.no_grad():
            return Objective._make(
                term.detach() for term in self.criterion(self.first_losses[0]._replace(energy=energy))
            )

    def _layer(self, index: int, layer: LayerBlock, **inputs: Tensor) -> tuple[States, Tensor | None]:
        outputs, traces = layer.forward(**inputs)
        if not (traces := [trace for trace in traces if trace.penalty is not None]):
            return outputs, None
        energy = self._free_energy(index, traces)
        if not self.first_losses:
            self.first_energies[index] = FreeEnergy._make(term.detach() for term in energy)
        return outputs, self.criterion(Losses(self.zero, energy)).loss / self.scale

    def _free_energy(self, index: int, traces: list[ErrorTrace]) -> FreeEnergy:
        """This layer's share, with zeros for the other layers."""
        own, before = FreeEnergy.from_traces(traces, self.zero), sum(other < index for other in self.first_energies)
        sums = F.pad(own.sums, (before, self.predictors - before - len(traces)))
        return FreeEnergy(sums, self.no_energy.counts, own.penalty * len(traces) / self.predictors)

    def _head(self, hidden: Tensor) -> tuple[States, Tensor]:
        losses = self.model.head_loss(_HeadInput(hidden, self.no_energy), self.batch)
        require(losses.energy is self.no_energy, _HEAD_IS_LOCAL)
        self.first_losses = self.first_losses or [losses]
        return {}, self.criterion(losses).loss / self.scale


_HEAD_IS_LOCAL = "With learning.rule pc, the loss may read only `output.hidden`: a layer's errors belong to its block."


class _HeadInput(DecoderOutput):
    """The last state alone. Each layer's free energy is a term of its own block."""

    no_energy: FreeEnergy

    def __init__(self, hidden: Tensor, no_energy: FreeEnergy) -> None:
        vars(self).update(hidden=hidden, no_energy=no_energy)

    @property
    def traces(self) -> list[ErrorTrace]:
        raise UserError(_HEAD_IS_LOCAL)

    def free_energy(self) -> FreeEnergy:
        return self.no_energy


class _WithGradients(torch.autograd.Function):
    """A value whose gradients are given. Through it, DDP, accumulation and loss scaling work as for backprop."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, scale: Tensor, gradients: list[Tensor], *weights: Tensor) -> Tensor:
        ctx.scale, ctx.gradients = scale, gradients
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *torch._foreach_mul(ctx.gradients, upstream[0] * ctx.scale)


def _cosine(first: Sequence[Tensor], second: Sequence[Tensor]) -> float:
    def dot(left: Sequence[Tensor], right: Sequence[Tensor]) -> float:
        return sum((a * b).sum().item() for a, b in zip(left, right, strict=True))

    norms = (dot(first, first) * dot(second, second)) ** 0.5
    return min(dot(first, second) / norms, 1.0) if 0 < norms < math.inf else math.nan


def _check(config: Config, model: TaskModel) -> None:
    train, rule = config.train, "learning.rule pc"
    for method in "forward", "decode":
        require(
            getattr(type(model), method).__module__.startswith("pcformer."),
            f"{rule} runs a model block by block, so it cannot use {type(model).__name__}.{method}. "
            "Override embed, blocks or head_loss in its place.",
        )
    require(
        train.strategy != "fsdp" or train.devices * train.nodes == 1,
        f"{rule} runs each block many times, which FSDP cannot shard; set train.strategy ddp.",
    )
    require(config.model.carry == 1, f"{rule} settles one window at a time; set model.carry 1.")
    require(
        not config.model.defence.freelb,
        f"model.defence.freelb needs backprop to the input, which {rule} does not do; leave one of them out.",
    )
