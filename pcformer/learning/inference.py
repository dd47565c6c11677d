"""Inference: with the weights fixed, the blocks' states settle to lower the energy.

    e[l] = z[l] - f[l](z[l-1])
    E    = sum over l of precision[l] * |e[l]|^2 / 2  +  nudge * loss

Errors are stored as precision * e / nudge, in float32. In that form they tend to minus backprop's gradients as the
nudge vanishes, where z - f(z) would be lost to rounding.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor, nn

from pcformer.kernels.matmul import full_precision
from pcformer.learning.replay import Replay
from pcformer.model.blocks import Block, States

EnergyBlock = Block[Tensor | None]
"""Returns its predictions, and its own term of the loss if it has one. The last block is the head, and has no state."""

Precision = Literal["normalised", "unit"]
"""1 / the mean square over the last dimension of each state's first prediction, or 1."""


class Solver(ABC):
    """A way to settle. A subclass gives `step`, in terms of `Inference`'s `predict`, `send`, `feedback` and `move`."""

    ends_with_backward = False
    """Whether a step leaves the states where it computed the errors, so that the last one yields the gradients too."""

    @abstractmethod
    def step(self, inference: "Inference") -> None:
        """One iteration."""

    def default_iterations(self, depth: int) -> int:
        """`depth` is the number of states on the longest path from the input to the head."""
        return 4 * depth

    def backprop_iteration(self, distance: int) -> int | None:
        """When a state at this distance from the head gets backprop's gradient. Strength is measured from there."""
        return 1 if distance == 1 else None

    def autocast(self, device: torch.device) -> AbstractContextManager:
        """The mixed precision to run in. By default, the caller's."""
        return nullcontext()


@dataclass
class _Pass:
    """One evaluation of a block, with its autograd graph, and the latest backward pass through it."""

    inputs: list[Tensor]
    leaves: States
    outputs: States
    loss: Tensor | None
    with_weights: bool
    errors: list[Tensor | None] | None = None
    messages: States = field(default_factory=dict)
    weight_messages: Sequence[Tensor | None] = ()


class Inference:
    """Starts from the forward pass, where every error is zero. Blocks are addressed by their index.

    A block's inputs are always detached, so no gradient crosses its boundary. Work whose inputs have not changed is
    not repeated, which is why states and errors must be replaced, never changed in place.
    """

    def __init__(self, blocks: Sequence[EnergyBlock], model: nn.Module, precision: Precision) -> None:
        """`model` holds the blocks' parameters and buffers."""
        self.blocks, self.weights = blocks, [weight for weight in model.parameters() if weight.requires_grad]
        self.states: States = {}
        self.errors: States = {}
        """precision * e / nudge. A state that no error has reached has no entry."""
        self.predictions: States = {}
        self.outputs: list[list[str]] = []
        """The names of the states that each block predicts."""
        self.nudge, self.iteration, self._with_weights = 0.0, 0, False
        self._passes: dict[int, _Pass] = {}
        self._replay = Replay(model)
        with _frozen(self.weights):
            for index in range(len(blocks)):
                self.outputs.append(list(self.predict(index)))
                self.states |= {name: self.predictions[name] for name in self.outputs[index]}
        self._start, self.forward_loss = dict(self.states), self.loss()
        self.variances = {name: _variance(state, precision) for name, state in self.states.items()}
        """1 / precision."""
        self._readers = {
            name: [index for index, block in enumerate(blocks) if name in block.inputs.values()] for name in self.states
        }
        self._distances = self._distances_to_head()

    @property
    def depth(self) -> int:
        return max(self._distances.values())

    def predict(self, index: int) -> States:
        """f(z): run a block on the current states."""
        block, last = self.blocks[index], self._passes.get(index)
        names = [name for name in block.inputs.values() if name in self.states]
        inputs = [self.states[name] for name in names]
        if last is None or last.with_weights != self._with_weights or not _identical(last.inputs, inputs):
            last = self._passes[index] = None  # type: ignore[assignment]  # Free the old graph first.
            leaves = {name: self.states[name].detach().requires_grad_() for name in names}
            with torch.enable_grad(), self._replay.as_in_the_forward_pass(index):
                outputs, loss = block(leaves)
            last = self._passes[index] = _Pass(inputs, leaves, outputs, loss, self._with_weights)
            self.predictions |= {name: output.detach() for name, output in outputs.items()}
        return {name: self.predictions[name] for name in last.outputs}

    def send(self, index: int) -> None:
        """Pass a block's errors, and the gradient of its own loss, back to the states that it reads."""
        self.predict(index)
        last, errors = self._passes[index], [self.errors.get(name) for name in self.outputs[index]]
        if last.errors is not None and _identical(last.errors, errors):
            return
        roots = [*zip(last.outputs.values(), errors, strict=True)]
        if last.loss is not None:
            roots.append((last.loss, last.loss.new_full((), -1)))
        pairs = [(root, error.type_as(root)) for root, error in roots if error is not None and root.requires_grad]
        wanted = [*last.leaves.values(), *(self.weights if last.with_weights else ())]
        found: Sequence[Tensor | None] = [None] * len(wanted)
        if pairs and wanted:
            outputs, vectors = zip(*pairs, strict=True)
            with torch.autocast(outputs[0].device.type, enabled=False):
                found = torch.autograd.grad(outputs, wanted, vectors, retain_graph=True, allow_unused=True)
        last.errors, last.weight_messages = errors, found[len(last.leaves) :]
        last.messages = {
            name: full_precision(sent) for name, sent in zip(last.leaves, found, strict=False) if sent is not None
        }

    def feedback(self, name: str) -> Tensor | None:
        """The sum of the messages to a state, or None if none has arrived. At equilibrium, it equals the error."""
        sent = [self._passes[index].messages.get(name) for index in self._readers[name]]
        messages = [message for message in sent if message is not None]
        if not messages:
            return None
        total = sum(messages[1:], messages[0])
        if self.iteration == self._backprop_iterations[name]:
            self._backprop_errors[name] = total
        return total

    def accept_feedback(self, name: str) -> None:
        """Set a state's error to its feedback."""
        if (feedback := self.feedback(name)) is not None:
            self.errors[name] = feedback

    def move(self, name: str) -> None:
        """z = f + e, with the latest prediction."""
        prediction, error = self.predictions[name], self.errors.get(name)
        if error is None:
            self.states[name] = prediction
        else:
            self.states[name] = prediction.addcmul(self.variances[name], error, value=self.nudge).type_as(prediction)
            self._moves[name] = prediction, error

    def run(
        self, solver: Solver, nudge: float, iterations: int, after_iteration: Callable[[], None] = lambda: None
    ) -> None:
        """Settle from the forward pass, and compute each block's weight gradients at its settled input."""
        self.nudge, self.states, self.errors = nudge, dict(self._start), {}
        self._moves: dict[str, tuple[Tensor, Tensor]] = {}
        self._backprop_errors: States = {}
        self._backprop_iterations = {name: solver.backprop_iteration(far) for name, far in self._distances.items()}
        for self.iteration in range(1, iterations + 1):
            self._with_weights = solver.ends_with_backward and self.iteration == iterations
            with _frozen([] if self._with_weights else self.weights):
                solver.step(self)
                after_iteration()
        self.iteration, self._with_weights = iterations + 1, True
        for index in range(len(self.blocks)):
            self.send(index)

    def gradients(self) -> list[Tensor]:
        """For each of `weights`, the sum of the local gradients of the blocks that use it."""
        gradients = [torch.zeros_like(weight) for weight in self.weights]
        for last in self._passes.values():
            for gradient, message in zip(gradients, last.weight_messages, strict=True):
                if message is not None:
                    gradient -= message
        return gradients

    def loss(self) -> Tensor:
        """At the current states."""
        for index in range(len(self.blocks)):
            self.predict(index)
        return torch.stack([last.loss.detach() for last in self._passes.values() if last.loss is not None]).sum()

    def energy(self) -> Tensor:
        """E / nudge, at the current states: it starts at the forward pass's loss."""
        loss, errors = self.loss(), {}
        # Under autocast, rounding swamps the change of a prediction, which is small once the states have settled.
        exact = self.nudge != 0 and not torch.is_autocast_enabled(loss.device.type)
        for name, state in self.states.items():
            then, error = self._moves.get(name, (state, torch.zeros_like(state)))
            if exact and then is not self.predictions[name]:
                error = error + ((then - self.predictions[name]) / (self.nudge * self.variances[name])).nan_to_num(
                    0, 0, 0
                )
            errors[name] = error
        return loss + self.nudge / 2 * self._squared_norms(errors).sum()

    def error_energies(self) -> Tensor:
        """For each block but the head, precision * |e|^2 / 2, over the nudge's size."""
        return abs(self.nudge) / 2 * self._squared_norms(self.errors)

    def departure(self) -> Tensor:
        """Two squared norms: of how far inference has moved the errors from backprop's, and of backprop's."""
        settled = {name: self.feedback(name) for name in self._backprop_errors}
        moved = {name: error - self._backprop_errors[name] for name, error in settled.items() if error is not None}
        return torch.stack([self._squared_norms(moved).sum(), self._squared_norms(self._backprop_errors).sum()])

    def _squared_norms(self, errors: States) -> Tensor:
        norms = {
            name: (error.square().sum(-1, keepdim=True) * self.variances[name]).sum() for name, error in errors.items()
        }
        zero = torch.zeros_like(self.forward_loss)
        return torch.stack([sum((norms.get(name, zero) for name in names), zero) for names in self.outputs[:-1]])

    def _distances_to_head(self) -> dict[str, int]:
        """The blocks on each state's longest path to the loss."""
        distances: dict[str, int] = {}
        for name in reversed(self.states):
            later = (distances[output] for index in self._readers[name] for output in self.outputs[index])
            distances[name] = 1 + max(later, default=0)
        return distances


def _variance(state: Tensor, precision: Precision) -> Tensor:
    """For each position apart, so that it depends on neither the padding nor the other rows of the batch."""
    state = full_precision(state)
    return state.square().mean(-1, keepdim=True) if precision == "normalised" else state.new_ones(())


def _identical(first: Sequence[Tensor | None], second: Sequence[Tensor | None]) -> bool:
    return len(first) == len(second) and all(a is b for a, b in zip(first, second, strict=True))


@contextmanager
def _frozen(weights: Sequence[Tensor]) -> Iterator[None]:
    """Custom kernels compute the gradient of every input that requires one, whether or not it is asked for."""
    for weight in weights:
        weight.requires_grad_(False)
    try:
        yield
    finally:
        for weight in weights:
            weight.requires_grad_(True)
