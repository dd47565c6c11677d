"""Training speed: we run through `fit`, the peers in a bare loop over the same batches."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import pcformer
from benchmarks.speed.harness import Contender, Turns
from benchmarks.speed.shapes import DEVICE, OURS, PEERS, PeerLoss, Shape, autocast
from pcformer.data.batches import Batch, StepBatch
from pcformer.data.language import LanguageData
from pcformer.tasks.model import objective
from pcformer.training.hardware import reuse_freed_memory
from pcformer.training.optimizer import MuonAdamW

ENDLESS = {"train.steps": 10**6, "train.eval_every": 10**6, "train.checkpoint_every": 10**6}


def contenders(shape: Shape, steps: int, compiled: bool, scratch: Path) -> dict[str, Contender]:
    adamw = {"train.optimizer": "adamw", "train.lr": 1e-3, "train.compile": compiled}
    muon = adamw | {"train.optimizer": "muon"}
    ours = {f"pcformer {name}": settings | adamw for name, settings in OURS.items()}
    ours |= {f"pcformer {name} with Muon": OURS[name] | muon for name in ("plain twin", "predictive")}
    entries: dict[str, Contender] = {peer: partial(peer_loop, peer, shape, steps, compiled) for peer in PEERS}
    for name, settings in ours.items():
        config = shape.config(settings | ENDLESS | {"out": scratch / f"{name} {compiled}"})
        entries[name] = partial(through_fit, config, steps)
    entries["pcformer predictive in a bare loop"] = partial(own_loop, shape.config(OURS["predictive"] | adamw), steps)
    if compiled == (DEVICE.type == "cuda"):
        return entries
    # All take part in the usual mode for the device. In the other, only these do, so that all fit in memory at once.
    return {name: entries[name] for name in [*PEERS, "pcformer as gpt2", "pcformer predictive"]}


class _PacedData(LanguageData):
    """Hands over the turn between steps, without a callback that would change how `fit` runs."""

    def __init__(self, config: pcformer.Config, steps: int, turns: Turns) -> None:
        super().__init__(config)
        self.steps, self.turns = steps, turns

    def step_batch(self, step: int, rank: int = 0, world_size: int = 1) -> StepBatch:
        if step % self.steps == 0:
            self.turns.next()
        return super().step_batch(step, rank, world_size)


def through_fit(config: pcformer.Config, steps: int, turns: Turns) -> None:
    pcformer.fit(config, data=_PacedData(config, steps, turns))


def own_loop(config: pcformer.Config, steps: int, turns: Turns) -> None:
    module, data = pcformer.lightning_parts(config)
    model = module.model.to(DEVICE)
    if config.train.compile:
        model.compile()

    def loss(batch: Batch) -> Tensor:
        weights = config.objective
        return objective(model(batch), model.counts(batch), weights.beta, weights.predictor_penalty).loss

    _loop(model, MuonAdamW(model, config.train), loss, data.step_batch(0), steps, turns)


def peer_loop(peer: str, shape: Shape, steps: int, compiled: bool, turns: Turns) -> None:
    model = PeerLoss(peer, shape)
    if compiled:
        model.compile()
    batch = LanguageData(shape.config()).step_batch(0)
    _loop(model, peer_optimizer(model, 1e-3), lambda part: model(part.inputs, part.targets), batch, steps, turns)


def peer_optimizer(model: nn.Module, rate: float) -> torch.optim.Optimizer:
    groups: list[dict[str, Any]] = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == matrix], "weight_decay": 0.1 * matrix}
        for matrix in (True, False)
    ]
    return torch.optim.AdamW(groups, rate, betas=(0.9, 0.95), fused=True)


def train_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, loss: Callable[[Batch], Tensor], batches: Iterable[Batch]
) -> None:
    for batch in batches:
        with autocast():
            value = loss(batch)
        value.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def _loop(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    loss: Callable[[Batch], Tensor],
    batch: StepBatch,
    steps: int,
    turns: Turns,
) -> None:
    """One batch that is already on the device, again and again: no loading and no logging."""
    reuse_freed_memory()  # As `fit` does: the peers get the same allocator.
    batches = [part.to(DEVICE) for part in batch.micro_batches]
    for _ in turns:
        for _ in range(steps):
            train_step(model, optimizer, loss, batches)
