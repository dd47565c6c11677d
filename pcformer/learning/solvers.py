"""Three ways to settle. Each has the same fixed point, where every state's error equals its feedback."""

from contextlib import AbstractContextManager

import torch

from pcformer.config.classes import named_class
from pcformer.learning.inference import Inference, Solver


class ErrorSolver(Solver):
    """Run forward with the errors added, then set every error from one backward pass.

    This is ePC (Goemaere et al. 2025) at step size 1. Inference is global, and only the weight updates are local.
    """

    ends_with_backward = True

    def step(self, inference: Inference) -> None:
        blocks = range(len(inference.blocks))
        for index in blocks:
            for name in inference.predict(index):
                inference.move(name)
        for index in reversed(blocks):
            for name in inference.outputs[index]:
                inference.accept_feedback(name)
            inference.send(index)

    def default_iterations(self, depth: int) -> int:
        return 2

    def backprop_iteration(self, distance: int) -> int:
        return 1


class LocalSolver(Solver):
    """Every block at once, from the last iteration's values. A message travels one block in each iteration."""

    def step(self, inference: Inference) -> None:
        for index in range(len(inference.blocks)):
            inference.send(index)
        for name in inference.states:
            inference.accept_feedback(name)
            inference.move(name)

    def default_iterations(self, depth: int) -> int:
        """The error goes down to the embedding, and the change of the states comes back up to the head."""
        return 2 * depth - 1

    def backprop_iteration(self, distance: int) -> int:
        return distance


class StateSolver(Solver):
    """Gradient descent on the states, the textbook form. The step size is halved whenever a step raises the energy."""

    FIRST_STEP_SIZE, MOST_HALVINGS, TOLERANCE = 0.5, 12, 1e-6

    def step(self, inference: Inference) -> None:
        if inference.iteration == 1:
            self.step_size = self.FIRST_STEP_SIZE
        for index in range(len(inference.blocks)):
            inference.send(index)
        feedback = {name: sent for name in inference.states if (sent := inference.feedback(name)) is not None}
        energy, errors, predictions = inference.energy(), dict(inference.errors), dict(inference.predictions)
        for _ in range(self.MOST_HALVINGS):
            # z moves and f(z) with it, so an error loses what its prediction gains.
            for index in range(len(inference.blocks)):
                for name, prediction in inference.predict(index).items():
                    if name in feedback or prediction is not predictions[name]:
                        error = (1 - self.step_size) * errors.get(name, 0) + self.step_size * feedback.get(name, 0)
                        scale = inference.nudge * inference.variances[name]
                        inference.errors[name] = error - ((prediction - predictions[name]) / scale).nan_to_num(0, 0, 0)
                        inference.move(name)
            if inference.nudge * (inference.energy() - energy) <= self.TOLERANCE * abs(inference.nudge * energy):
                break
            self.step_size /= 2

    def autocast(self, device: torch.device) -> AbstractContextManager:
        """It takes differences of predictions, which bf16 would round away."""
        return torch.autocast(device.type, enabled=False)


SOLVERS = {
    "errors": f"{__name__}:ErrorSolver",
    "local": f"{__name__}:LocalSolver",
    "states": f"{__name__}:StateSolver",
}


def solver_class(name: str) -> type[Solver]:
    return named_class(name, SOLVERS, Solver, "learning.solver")
