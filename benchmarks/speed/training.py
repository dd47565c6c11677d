"""Training speed: we run through `fit`, the peers in a bare loop over one batch."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from torch import Tensor, nn

import pcformer
from benchmarks.speed.fitting import through_fit
from benchmarks.speed.harness import Contender, Turns
from benchmarks.speed.shapes import DEVICE, MODES, OURS, PEERS, PRECISIONS, autocast, peer_with_loss
from pcformer.data.batches import Batch
from pcformer.gpu_check.speed import ADAMW, Shape, fused_adamw, train_step
from pcformer.tasks.model import objective
from pcformer.training.hardware import reuse_freed_memory
from pcformer.training.optimizer import MuonAdamW


def our_run(shape: Shape, settings: dict[str, Any], steps: int, scratch: Path, **version: Path) -> Contender:
    return partial(through_fit, shape.settings(settings | {"out": str(scratch / uuid4().hex)}), steps, **version)


def against_peers(shape: Shape, steps: int, scratch: Path) -> Iterator[tuple[str, Contender]]:
    """Equal models with AdamW. Ours chooses its own precision, and the peers try each that the device has."""
    for mode in MODES:
        compiled = mode == "compiled"
        for peer, precision in product(PEERS, PRECISIONS):
            yield f"{peer}, {mode}, {precision}", partial(peer_loop, peer, shape, steps, compiled, precision)
        settings = OURS["as gpt2"] | ADAMW | {"train.compile": compiled}
        yield f"pcformer as gpt2, {mode}", our_run(shape, settings, steps, scratch)


def among_ours(shape: Shape, steps: int, scratch: Path, release: Path | None) -> Iterator[tuple[str, Contender]]:
    for name in "standard", "plain twin", "predictive":
        yield f"pcformer {name}", our_run(shape, OURS[name] | ADAMW, steps, scratch)
    yield "pcformer predictive, Muon", our_run(shape, OURS["predictive"], steps, scratch)
    float32 = OURS["predictive"] | {"train.precision": "float32"}
    if "bf16" in PRECISIONS:
        yield "pcformer predictive, Muon, float32", our_run(shape, float32, steps, scratch)
    yield "pcformer predictive, bare loop", partial(own_loop, shape.config(OURS["predictive"] | ADAMW), steps)
    if release:
        yield "release predictive, Muon", our_run(shape, OURS["predictive"], steps, scratch, checkout=release)


def own_loop(config: pcformer.Config, steps: int, turns: Turns) -> None:
    module, data = pcformer.lightning_parts(config)
    model, weights = module.model.to(DEVICE), config.objective

    def loss(batch: Batch) -> Tensor:
        with autocast(PRECISIONS[0]):
            return objective(model(batch), model.counts(batch), weights.beta, weights.predictor_penalty).loss

    _loop(model, MuonAdamW(model, config.train), loss, data.step_batch(0).micro_batches, steps, turns)


def peer_loop(peer: str, shape: Shape, steps: int, compiled: bool, precision: str, turns: Turns) -> None:
    model = peer_with_loss(peer, shape)
    if compiled:
        model.compile()
    loss = partial(model.of_batch, precision=precision)
    _loop(model, fused_adamw(model), loss, shape.random_batches(), steps, turns)


def _loop(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    loss: Callable[[Batch], Tensor],
    batches: list[Batch],
    steps: int,
    turns: Turns,
) -> None:
    """One batch that is already on the device, again and again: no loading and no logging."""
    reuse_freed_memory()  # As `fit` does: the peers get the same allocator.
    batches = [part.to(DEVICE) for part in batches]
    for _ in turns:
        for _ in range(steps):
            train_step(model, optimizer, loss, batches)
