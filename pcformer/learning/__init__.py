"""Learning rules: how a micro-batch becomes gradients."""

from pcformer.config import Config
from pcformer.learning.inference import Inference, Solver
from pcformer.learning.modules import settle
from pcformer.learning.nudge import Nudge
from pcformer.learning.predictive_coding import PredictiveCoding
from pcformer.learning.rule import Backprop, LearningRule
from pcformer.tasks.model import TaskModel

__all__ = ["Backprop", "Inference", "LearningRule", "Nudge", "PredictiveCoding", "Solver", "learning_rule", "settle"]


def learning_rule(config: Config, model: TaskModel) -> LearningRule:
    """The rule that the settings name. It refuses a model that it cannot train."""
    return PredictiveCoding(config, model) if config.learning.rule == "pc" else Backprop()
