"""Our training step against that of `transformers`, for GPT-2 of one shape with AdamW."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.nn import functional as F

from pcformer.config import Config, load_config
from pcformer.data.batches import Batch, StepBatch
from pcformer.errors import require_extra
from pcformer.gpu_check.checks import expect
from pcformer.model import PredictiveDecoderLayer
from pcformer.tasks.model import TokenModel
from pcformer.training.cuda_graphs import EAGER_STEPS
from pcformer.training.hardware import quiet
from pcformer.training.module import TrainingModule

AS_GPT2 = {"model.kind": "plain", "model.positions": "learned", "model.qk_norm": False, "model.bias": True}
ADAMW = {"train.optimizer": "adamw", "train.lr": 1e-3}
WARM_UP_STEPS = EAGER_STEPS + 2
STEPS_IN_A_ROUND, MOST_ROUNDS, ENOUGH_SECONDS = 4, 7, 10


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    context: int
    vocab_size: int
    rows: int
    """In one micro-batch."""
    accumulation: int = 1

    @property
    def batch_tokens(self) -> int:
        return self.rows * self.accumulation * self.context

    def settings(self, overrides: dict[str, Any]) -> dict[str, Any]:
        """By default as the peers have it: a feed-forward network of four times the width."""
        model = {"layers": self.layers, "width": self.width, "heads": self.heads, "context": self.context}
        settings = {
            "model": model | {"ffn_width": 4 * self.width},
            "data.vocab_size": self.vocab_size,
            "train": {"batch_tokens": self.batch_tokens, "accumulation": self.accumulation, "compile": False},
            "log": {"progress": False, "report": False},
        }
        return settings | overrides

    def config(self, overrides: dict[str, Any]) -> Config:
        return load_config(overrides=self.settings(overrides))

    def flops_per_token(self, overrides: dict[str, Any]) -> float:
        row = torch.zeros(1, self.context, dtype=torch.long)
        model = TokenModel(self.config(overrides), self.vocab_size, PredictiveDecoderLayer)
        return model.flops(Batch(row, row)) / self.context

    def random_batches(self) -> list[Batch]:
        """The micro-batches of one step."""
        return [Batch(*ids) for ids in torch.randint(self.vocab_size, (self.accumulation, 2, self.rows, self.context))]


GPT2_SMALL = Shape(layers=12, width=768, heads=12, context=1024, vocab_size=32768, rows=16, accumulation=2)


def transformers_model(family: str, shape: Shape) -> nn.Module:
    """`gpt2` or `llama`, with tied embeddings, no dropout, fused attention and the cheapest equivalent activation."""
    require_extra("transformers", "A comparison with transformers")
    import transformers

    transformers.logging.set_verbosity_error()
    own: dict[str, dict[str, Any]] = {
        "gpt2": {"activation_function": "gelu", "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
        "llama": {"intermediate_size": 8 * round(shape.width / 3)},
    }
    config = transformers.AutoConfig.for_model(
        family,
        num_hidden_layers=shape.layers,
        hidden_size=shape.width,
        num_attention_heads=shape.heads,
        max_position_embeddings=shape.context,
        vocab_size=shape.vocab_size,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=None,
        **own[family],
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")


class PeerLoss(nn.Module):
    """A peer's model and its mean loss, in one module so that they compile together."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def logits(self, inputs: Tensor) -> Tensor:
        return self.model(inputs, use_cache=False).logits

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(self.logits(inputs).flatten(0, 1), targets.flatten())

    def of_batch(self, batch: Batch, precision: str) -> Tensor:
        with torch.autocast(batch.inputs.device.type, torch.bfloat16, enabled=precision == "bf16"):
            return self(batch.inputs, batch.targets)


def fused_adamw(model: nn.Module) -> torch.optim.Optimizer:
    groups: list[dict[str, Any]] = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == matrix], "weight_decay": 0.1 * matrix}
        for matrix in (True, False)
    ]
    return torch.optim.AdamW(groups, 1e-3, betas=(0.9, 0.95), fused=True)


def train_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, loss: Callable[[Batch], Tensor], batches: Iterable[Batch]
) -> None:
    for batch in batches:
        loss(batch).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


class TimedSteps:
    """Yields one step's batches again and again, and times rounds of steps once they have warmed up."""

    def __init__(self, shape: Shape, batches: list[Batch], device: torch.device) -> None:
        self.tokens, self.batches, self.device = shape.batch_tokens, batches, device
        self.times: list[float] = []

    def __iter__(self) -> Iterator[StepBatch]:
        step, times = StepBatch(0, self.batches), self.times
        yield from [step] * WARM_UP_STEPS
        times.append(self._now())
        while len(times) <= MOST_ROUNDS and times[-1] - times[0] < ENOUGH_SECONDS:
            yield from [step] * STEPS_IN_A_ROUND
            times.append(self._now())

    @property
    def tokens_per_second(self) -> float:
        return STEPS_IN_A_ROUND * self.tokens / statistics.median(end - start for start, end in pairwise(self.times))

    def _now(self) -> float:
        torch.get_device_module(self.device).synchronize()
        return time.perf_counter()


def our_speed(shape: Shape, device: torch.device, precision: str) -> float:
    """In tokens a second, by the step that `fit` runs: through Lightning, with each batch copied from the host."""
    config = shape.config(AS_GPT2 | ADAMW | {"train.compile": True})
    module = TrainingModule(config, vocab_size=shape.vocab_size)
    module.has_listeners, steps = False, TimedSteps(shape, shape.random_batches(), device)
    torch.compiler.reset()
    with quiet(completely=False):
        Trainer(
            accelerator=device.type,
            devices=1,
            precision="bf16-mixed" if precision == "bf16" else "32-true",
            max_epochs=1,
            max_steps=config.train.steps,
            limit_val_batches=0,
            barebones=True,
        ).fit(module, steps)
    expect(module.state.compiled, "torch could not compile the model")
    expect(device.type != "cuda" or (module.graph and module.graph.replays), "no step ran as a CUDA graph")
    expect(math.isfinite(loss := module.training_metrics()["train/loss"]), f"the loss is {loss}")
    return steps.tokens_per_second


def peer_speed(shape: Shape, device: torch.device, precision: str) -> float:
    """In tokens a second, in a bare loop over batches that are already on the device."""
    model = PeerLoss(transformers_model("gpt2", shape)).to(device)
    optimizer, loss = fused_adamw(model), partial(model.of_batch, precision=precision)
    torch.compiler.reset()
    model.compile()
    steps = TimedSteps(shape, [batch.to(device) for batch in shape.random_batches()], device)
    for step in steps:
        train_step(model, optimizer, loss, step.micro_batches)
    return steps.tokens_per_second
