"""The nudge, which steers itself.

What matters is the nudge times the loss's curvature, and curvature changes greatly between models and during
training. That product is the strength: how far inference moves the errors from backprop's, as a share of their size.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from pcformer.config.learning import NudgeSign
from pcformer.learning.inference import Inference, Solver

LEAST_FACTOR, MOST_FACTOR = 0.3, 1.5
"""By which one step may change the nudge."""
AFTER_DIVERGENCE, MOST_RETRIES = 0.1, 8
SMALLEST, LARGEST = 1e-20, 1e6
OUTCOME_SIZE = 4
"""How many numbers `settle` returns for `steer`."""


@dataclass
class Nudge:
    """Training state: keep one for a whole run."""

    strength: float = 0.03
    """The strength to steer to."""
    sign: NudgeSign = "positive"
    size: float = 1e-3
    steps: int = 0
    diverged: int = 0
    """How many inferences have diverged, and were repeated with a smaller nudge."""

    @property
    def value(self) -> float:
        negative = self.sign == "negative" or (self.sign == "alternating" and self.steps % 2 == 1)
        return -self.size if negative else self.size

    def settle(
        self, inference: Inference, solver: Solver, iterations: int | None, watch: Callable[[], None] = lambda: None
    ) -> Tensor:
        """Run inference, again with a smaller nudge for as long as it diverges. The last resort is no nudge.

        Returns what `steer` needs, which adds up over micro-batches and ranks.
        """
        iterations = iterations or solver.default_iterations(inference.depth)
        for retries in range(MOST_RETRIES + 1):
            inference.run(
                solver, self.value * AFTER_DIVERGENCE**retries if retries < MOST_RETRIES else 0, iterations, watch
            )
            moved, size = departure = inference.departure()
            # At a strength above 1, each iteration moves the errors further than the one before. NaN fails too.
            if (moved <= size and inference.energy().isfinite()) or not inference.forward_loss.isfinite():
                break
        return torch.cat([departure, departure.new_tensor([retries > 0, retries])])

    def steer(self, outcome: Tensor) -> tuple[float, float]:
        """After a step. Returns the nudge that it used, and the strength that was measured."""
        moved, size, diverged, retries = outcome.tolist()
        measured = math.sqrt(moved / size) if size > 0 else math.nan
        if diverged:
            self.size *= AFTER_DIVERGENCE ** (retries / diverged)
        used = self.value
        if not diverged and math.isfinite(measured):
            self.size *= min(MOST_FACTOR, max(LEAST_FACTOR, math.sqrt(self.strength / max(measured, SMALLEST))))
        self.size = min(LARGEST, max(SMALLEST, self.size))
        self.steps, self.diverged = self.steps + 1, self.diverged + round(diverged)
        return used, measured if math.isfinite(measured) else 0.0
