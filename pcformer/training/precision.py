"""The precision of a run's matmuls. Weights, the optimiser, errors and scores are float32 whatever it is."""

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import MixedPrecision

from pcformer.console import say, warn
from pcformer.kernels import cpu
from pcformer.model.state import Source
from pcformer.model.vocabulary import TokenEmbedding
from pcformer.tasks.model import TaskModel
from pcformer.training.module import TrainingModule

LEAST_BF16_WIDTH = 128
"""On a CPU, a narrower model spends more on converting to bf16 than its matmuls save."""
MOST_BF16_ERROR = 0.1
"""GPT-2 and SmolLM2 are off by 0.01 to 0.02, and the small Pythias by 0.35 and more."""
_PROBE_TOKENS = 32


def settle_precision(module: TrainingModule, device: torch.device) -> None:
    """`auto` is settled once, at a run's first start. The state then remembers it."""
    config, state = module.config, module.state
    asked = config.train.precision
    if asked != "auto":
        if state.precision not in (None, asked):
            say(f"The run goes on in {asked}; until step {state.step} it was in {state.precision}.")
        state.precision = asked
    elif state.precision is None:
        # A checkpoint that names no precision is of format 1, which never chose bf16 on a CPU.
        pays = device.type != "cpu" or (config.model.width >= LEAST_BF16_WIDTH and not state.step)
        state.precision = "bf16" if pays and has_bf16(device) else "float32"
    starts_from_weights = config.model.pretrained and not state.step
    if state.precision == "bf16" and starts_from_weights and (error := bf16_error(module.model)) > MOST_BF16_ERROR:
        finding = f"In bf16 this model's output changes by {error:.0%}"
        if asked == "auto":
            state.precision = "float32"
            warn(f"{finding}, so the run is in float32.")
        else:
            warn(f"{finding}, which may spoil it; set train.precision float32.")
    if state.precision == "bf16" and not has_bf16(device):
        cure = " To go on in float32, set train.precision float32." if asked == "auto" else ""
        warn(f"This run is in bf16, which this device can only emulate, up to 50 times more slowly.{cure}")


@torch.no_grad()
def bf16_error(model: TaskModel) -> float:
    """How far bf16 moves the decoder's output for a few random tokens, as a share of its spread."""
    embedding = next((part for part in model.modules() if isinstance(part, TokenEmbedding)), None)
    if embedding is None:
        return 0.0
    shape, decoder = (1, min(_PROBE_TOKENS, model.decoder.config.context)), model.decoder
    ids = torch.randint(embedding.num_embeddings, shape, generator=torch.Generator().manual_seed(0))
    x = embedding(ids)
    blank, training = Source(torch.zeros_like(x), torch.ones(shape, dtype=torch.bool)[:, None, None]), decoder.training
    exact = decoder.eval()(x, source=blank, ids=ids).hidden
    with torch.autocast("cpu", torch.bfloat16):
        rounded = decoder(x, source=blank, ids=ids).hidden
    decoder.train(training)
    return float((rounded - exact).norm() / (exact - exact.mean(1)).norm())


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and cpu.HAS_BF16


def use_precision(trainer: Trainer, precision: str | None) -> None:
    if precision == "bf16":
        trainer.strategy.precision_plugin = MixedPrecision("bf16-mixed", trainer.strategy.root_device.type)


def describe_matmuls(precision: str | None, device: torch.device) -> str:
    by_onednn = cpu.HAS_BF16 if precision == "bf16" else cpu.PREFERS_ONEDNN
    return f"{precision} matmuls by oneDNN" if device.type == "cpu" and by_onednn else f"{precision} matmuls"
