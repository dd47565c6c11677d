"""The root of the settings."""

from dataclasses import InitVar, dataclass, field

from pcformer.config import checks
from pcformer.config.data import DataConfig
from pcformer.config.model import ModelConfig
from pcformer.config.training import CurriculumConfig, LogConfig, ObjectiveConfig, TrainConfig
from pcformer.errors import require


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
    curriculum: CurriculumConfig = field(default_factory=CurriculumConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    log: LogConfig = field(default_factory=LogConfig)

    # Not a setting: the dotted keys that a file or an override has set, so that `model.pretrained` leaves them alone
    # even where they equal the default; None for all. As an InitVar it survives `dataclasses.replace`, unstored.
    chosen: InitVar[frozenset[str] | None] = None

    def __post_init__(self, chosen: frozenset[str] | None) -> None:
        vars(self)["chosen"] = chosen
        checks.at_least(0, self, "", "seed")
        require(
            self.model.pretrained or not (self.train.new_parts_only or self.train.new_parts_lr),
            "train.new_parts_only and train.new_parts_lr need model.pretrained.",
        )
