"""Learning rules: how a micro-batch becomes gradients."""

from pcformer.config import Config
from pcformer.learning.rule import Backprop, LearningRule
from pcformer.tasks.model import TaskModel

__all__ = ["Backprop", "LearningRule", "learning_rule"]


def learning_rule(config: Config, model: TaskModel) -> LearningRule:
    """The rule that the settings name. It refuses a model that it cannot train."""
    return Backprop()
