"""Adversarial robustness: victims, attacks, defences, the protocol that runs them, and its report."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pcformer.robustness.options import Options

if TYPE_CHECKING:
    from pcformer.robustness.comparison import compare_under_attack
    from pcformer.robustness.protocol import attack
    from pcformer.robustness.results import compare_damage
    from pcformer.robustness.spelling import PredictiveReader
    from pcformer.robustness.victims.external import FunctionVictim

__all__ = ["FunctionVictim", "Options", "PredictiveReader", "attack", "compare_damage", "compare_under_attack"]

# Imported when they are first used, so that `pcformer attack --help` need not wait for torch.
_HOMES = {
    "attack": "protocol",
    "compare_damage": "results",
    "compare_under_attack": "comparison",
    "FunctionVictim": "victims.external",
    "PredictiveReader": "spelling",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
