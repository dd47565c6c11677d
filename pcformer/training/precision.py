"""The precision of a run's products. Weights, the optimiser, errors and scores are float32 whatever it is."""

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import MixedPrecision

from pcformer.config import Config
from pcformer.console import say, warn
from pcformer.model import processor
from pcformer.training.checkpoints import TrainState

LEAST_BF16_WIDTH = 128
"""On a processor, a narrower model spends more on converting to bf16 than its products save."""


def settle_precision(config: Config, state: TrainState, device: torch.device) -> None:
    """`auto` is settled once, at a run's first start. The state then remembers it."""
    asked = config.train.precision
    if asked != "auto":
        if state.precision not in (None, asked):
            say(f"The run goes on in {asked}; until step {state.step} it was in {state.precision}.")
        state.precision = asked
    elif state.precision is None:
        # A checkpoint that names no precision is of format 1, which never chose bf16 on a processor.
        pays = device.type != "cpu" or (config.model.width >= LEAST_BF16_WIDTH and not state.step)
        state.precision = "bf16" if pays and has_bf16(device) else "float32"
    if state.precision == "bf16" and not has_bf16(device):
        cure = " To go on in float32, set train.precision float32." * (asked == "auto")
        warn(f"This run is in bf16, which this device can only emulate, up to 50 times more slowly.{cure}")


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and processor.HAS_BF16


def use_precision(trainer: Trainer, precision: str | None) -> None:
    if precision == "bf16":
        trainer.strategy.precision_plugin = MixedPrecision("bf16-mixed", trainer.strategy.root_device.type)


def describe_products(precision: str | None, device: torch.device) -> str:
    by_onednn = processor.HAS_BF16 if precision == "bf16" else processor.PREFERS_ONEDNN
    return f"{precision} products" + " by oneDNN" * (device.type == "cpu" and by_onednn)
