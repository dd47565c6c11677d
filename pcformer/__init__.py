"""Predictive-coding Transformers. These names are the public API; each is imported when it is first used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pcformer.threads import limit_spinning

if TYPE_CHECKING:
    from pcformer.config import Config, ModelConfig, load_config
    from pcformer.data.named import WikiText103DataModule, WMT14DataModule
    from pcformer.errors import RunStopped, UserError
    from pcformer.learning import settle
    from pcformer.loading.export import export
    from pcformer.loading.run import load
    from pcformer.model import Decoder, PredictiveDecoderLayer, free_energy
    from pcformer.model.custom import check_layer
    from pcformer.model.drop_in import TransformerDecoderLayer
    from pcformer.training.fit import fit, lightning_parts, prepare
    from pcformer.training.module import TrainingModule

__version__ = "0.2.0"

__all__ = [
    "Config",
    "Decoder",
    "ModelConfig",
    "PredictiveDecoderLayer",
    "RunStopped",
    "TrainingModule",
    "TransformerDecoderLayer",
    "UserError",
    "WMT14DataModule",
    "WikiText103DataModule",
    "check_layer",
    "export",
    "fit",
    "free_energy",
    "lightning_parts",
    "load",
    "load_config",
    "prepare",
    "settle",
]

_HOMES = {
    "config": ["Config", "ModelConfig", "load_config"],
    "data.named": ["WikiText103DataModule", "WMT14DataModule"],
    "errors": ["RunStopped", "UserError"],
    "learning": ["settle"],
    "loading.export": ["export"],
    "loading.run": ["load"],
    "model": ["Decoder", "PredictiveDecoderLayer", "free_energy"],
    "model.custom": ["check_layer"],
    "model.drop_in": ["TransformerDecoderLayer"],
    "training.fit": ["fit", "lightning_parts", "prepare"],
    "training.module": ["TrainingModule"],
}

limit_spinning()


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"pcformer.{home}"), name)
    raise AttributeError(f"module 'pcformer' has no attribute {name!r}")
