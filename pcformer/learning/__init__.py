"""Learning rules: how a micro-batch becomes gradients."""

from pkgutil import resolve_name

from pcformer.config import Config
from pcformer.learning.inference import Inference, Solver
from pcformer.learning.modules import settle
from pcformer.learning.nudge import Nudge
from pcformer.learning.predictive_coding import PredictiveCoding
from pcformer.learning.rule import Backprop, LearningRule
from pcformer.tasks import Task
from pcformer.tasks.model import TaskModel

__all__ = ["Backprop", "Inference", "LearningRule", "Nudge", "PredictiveCoding", "Solver", "learning_rule", "settle"]

ADVERSARIAL_TRAINING = "pcformer.robustness.adversarial_training:AdversarialTraining"


def learning_rule(config: Config, model: TaskModel) -> LearningRule:
    """The rule that the settings name. It refuses a model that it cannot train."""
    return PredictiveCoding(config, model) if config.learning.rule == "pc" else Backprop()


def with_adversary(rule: LearningRule, task: Task) -> LearningRule:
    """The rule, inside adversarial training if the settings ask for it. That is a study's, so it is found by name."""
    return resolve_name(ADVERSARIAL_TRAINING)(rule, task) if task.config.model.defence.attack else rule
