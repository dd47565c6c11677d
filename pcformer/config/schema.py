"""The root of the settings."""

from dataclasses import InitVar, dataclass, field
from typing import Any

from pcformer.config import checks
from pcformer.config.data import DataConfig
from pcformer.config.learning import LearningConfig
from pcformer.config.model import ModelConfig
from pcformer.config.sections import sections_from_dicts
from pcformer.config.training import CurriculumConfig, LogConfig, ObjectiveConfig, TrainConfig
from pcformer.errors import require


@dataclass(frozen=True)
class Choices:
    """Who set what. A setting that is in neither field has its default."""

    by_user: frozenset[str] = frozenset()
    """The dotted keys that a flag, an override or the user's own file has set, even to their default."""
    inherited: dict[str, Any] = field(default_factory=dict)
    """The values that hold where the user has set none: those of the recipe, or of the run's first start."""
    recipe: str | None = None
    default_lr: float | None = None
    """The default for the width and the optimiser that were read."""


@dataclass(kw_only=True)
class Config:
    """Every setting of a run."""

    task: str = "language"
    """What the model learns to do: language, translation, classification, frames, or your own as `module:Class`."""
    seed: int = 0
    """Fixes the initial weights, the order of batches, dropout and sampling."""
    out: str = "runs/default"
    """The run folder."""
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    learning: LearningConfig = field(default_factory=LearningConfig)
    curriculum: CurriculumConfig = field(default_factory=CurriculumConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    log: LogConfig = field(default_factory=LogConfig)

    # Not a setting. None in a Config built by hand, where every value counts as the user's.
    # As an InitVar it survives `dataclasses.replace`, but stays out of `asdict` and `==`.
    chosen: InitVar[Choices | None] = None

    def __post_init__(self, chosen: Choices | None) -> None:
        sections_from_dicts(self)
        vars(self)["chosen"] = chosen
        checks.at_least(0, self, "", "seed")
        require(
            self.model.pretrained or not (self.train.new_parts_only or self.train.new_parts_lr),
            "train.new_parts_only and train.new_parts_lr need model.pretrained.",
        )

    def default_lr(self) -> float:
        """For training from scratch. `TrainConfig.lr` suits the default width, and wider models need less."""
        factor = min(1, ModelConfig().width / self.model.width) ** 0.5 * (0.5 if self.train.optimizer == "adamw" else 1)
        return float(f"{TrainConfig().lr * factor:.2g}")
