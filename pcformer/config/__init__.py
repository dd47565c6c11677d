"""Typed, documented, validated settings. Imports no torch."""

from pcformer.config.data import DataConfig
from pcformer.config.learning import LearningConfig
from pcformer.config.model import DriftConfig, ModelConfig, PredictiveConfig
from pcformer.config.reading import dump_config, expand_home, flatten, load_config, override, setting_text
from pcformer.config.schema import Config
from pcformer.config.training import CurriculumConfig, LogConfig, ObjectiveConfig, Stage, TrainConfig

__all__ = [
    "Config",
    "CurriculumConfig",
    "DataConfig",
    "DriftConfig",
    "LearningConfig",
    "LogConfig",
    "ModelConfig",
    "ObjectiveConfig",
    "PredictiveConfig",
    "Stage",
    "TrainConfig",
    "dump_config",
    "expand_home",
    "flatten",
    "load_config",
    "override",
    "setting_text",
]
