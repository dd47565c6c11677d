"""Predictive coding for a network of your own."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pcformer.errors import require
from pcformer.learning.inference import EnergyBlock, Inference, Precision, Solver
from pcformer.learning.nudge import Nudge
from pcformer.learning.solvers import solver_class
from pcformer.model.blocks import Block, States

_MOST_CALIBRATIONS = 6


class Settled(NamedTuple):
    loss: Tensor
    """Of the forward pass, before the states saw the target."""
    energy: Tensor
    """After inference, over the nudge, so that it compares with `loss`."""
    states: list[Tensor]
    """The settled output of each module but the last."""
    nudge: float
    strength: float
    diverged: bool
    """Whether inference diverged at the nudge that was asked for, and was repeated with a smaller one."""


def settle(
    modules: Iterable[nn.Module],
    x: Tensor,
    loss: Callable[[Tensor], Tensor],
    solver: str | Solver = "errors",
    iterations: int | None = None,
    nudge: Nudge | float | None = None,
    precision: Precision = "normalised",
) -> Settled:
    """Settle a chain of modules on the input x, and add each module's local gradients to `.grad`, as `backward` does.

    `loss` maps the last module's output to one number. If it has parameters to train, it must be a module.
    Pass the same `Nudge` at every step, and it steers itself. Without one, each call first searches for the nudge of
    the default strength. A number is used as it is, unless inference diverges at it.
    """
    chain = nn.ModuleList(modules)
    require(len(chain) > 1, "settle needs at least two modules: the last is the head, whose output is not a state.")
    require(iterations is None or iterations >= 1, f"iterations must be at least 1, not {iterations}.")
    solver = solver_class(solver)() if isinstance(solver, str) else solver

    def forward(index: int, x: Tensor) -> tuple[States, Tensor | None]:
        output = chain[index](x.clone() if index else x)  # A module such as ReLU(inplace=True) overwrites its input.
        if index < len(chain) - 1:
            require(
                isinstance(output, Tensor) and output.is_floating_point(),
                f"Module {index}, a {type(chain[index]).__name__}, has to return one floating-point tensor.",
            )
            return {str(index): output}, None
        value = loss(output)
        require(value.ndim == 0, f"The loss has to be one number, but has the shape {tuple(value.shape)}.")
        return {}, value

    blocks: list[EnergyBlock] = [Block({}, lambda: forward(0, x.detach().clone()))]
    blocks += [Block({"x": str(index - 1)}, partial(forward, index)) for index in range(1, len(chain))]
    with solver.autocast(x.device):
        inference = Inference(blocks, nn.ModuleList([chain, loss]) if isinstance(loss, nn.Module) else chain, precision)
        steered = _as_nudge(nudge, inference, solver, iterations)
        before = steered.diverged
        _, strength = steered.steer(steered.settle(inference, solver, iterations))
        energy, states = inference.energy(), list(inference.states.values())
    torch.autograd.backward(inference.weights, inference.gradients())
    return Settled(inference.forward_loss, energy, states, inference.nudge, strength, steered.diverged > before)


def _as_nudge(given: Nudge | float | None, inference: Inference, solver: Solver, iterations: int | None) -> Nudge:
    if isinstance(given, Nudge):
        return given
    if given is not None:
        return Nudge(size=abs(given), sign="negative" if given < 0 else "positive")
    nudge = Nudge()
    for _ in range(_MOST_CALIBRATIONS):
        _, strength = nudge.steer(nudge.settle(inference, solver, iterations))
        nudge.size = inference.nudge * min(100, nudge.strength / max(strength, 1e-30))
        if 0.1 < strength / nudge.strength < 10:
            break
    return nudge
