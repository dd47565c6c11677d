"""Settings under `learning`."""

from dataclasses import dataclass
from typing import Literal

from pcformer.config import checks
from pcformer.errors import require

NudgeSign = Literal["positive", "negative", "alternating"]


@dataclass(kw_only=True)
class LearningConfig:
    """How the weights get their gradients."""

    rule: Literal["backprop", "pc"] = "backprop"
    """Backprop, or predictive coding: the blocks' states settle, and each block learns from its own error."""
    solver: str = "errors"
    """How the states settle. errors uses a global backward pass, local only messages between neighbouring blocks, and
    states is gradient descent on the states. Name a solver of your own as `module:Class`."""
    iterations: int | None = None
    """Iterations of inference in each step. By default they follow from the solver and the depth."""
    strength: float = 0.03
    """How far inference moves the errors from backprop's, as a share of their size. The nudge is steered to it."""
    sign: NudgeSign = "positive"
    """A positive nudge moves the states towards the targets and a negative one away. alternating switches each step."""

    def __post_init__(self) -> None:
        checks.at_least(1, self, "learning.", "iterations")
        checks.positive(self, "learning.", "strength")
        require(self.strength < 1, f"learning.strength must be below 1, where inference diverges, not {self.strength}.")
