"""How long each side trains to reach the final validation loss of a peer with tuned AdamW."""

import math
import time
from collections.abc import Callable, Generator, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

import pcformer
from benchmarks.speed.shapes import DEVICE, OURS, PeerLoss, Shape, autocast
from benchmarks.speed.training import peer_optimizer, train_step
from pcformer.data.batches import Batch
from pcformer.data.language import LanguageData
from pcformer.data.readers.text import stdlib_files
from pcformer.runs.folder import RunFolder
from pcformer.training.hardware import reuse_freed_memory
from pcformer.training.optimizer import Schedule

FIRST_PEER_RATE, FIRST_OWN_RATE = 1e-3, 6e-3
TUNING_SHARE, SHORTER_SHARES, LONGER_SHARES = 0.35, [0.28, 0.22], [0.42, 0.5, 0.7]
WARMUP_SHARE = 0.1
VALID_LINES_PER_FILE = 30


class Trial(NamedTuple):
    contender: str
    steps: int
    rate: float
    loss: float
    seconds: float


def trials(shape: Shape, peers: list[tuple[str, bool]], steps: int, scratch: Path) -> Iterator[Trial]:
    """`peers` are (name, compiled). Every run has a whole schedule of its own.

    Our rates are tuned on a share of the peer's steps. The run is then shortened while it still reaches the peer's
    loss, or else lengthened until it does.
    """
    valid, goal = _validation_sample(scratch), math.inf
    for peer, compiled in peers:
        best = yield from _tune(partial(_peer_trial, peer, compiled, shape, valid, steps), FIRST_PEER_RATE)
        goal = min(goal, best.loss)
    for name in "plain twin", "predictive":
        run = partial(_our_trial, name, shape, scratch, valid)
        best = yield from _tune(partial(run, round(TUNING_SHARE * steps)), FIRST_OWN_RATE)
        reached = best.loss <= goal
        for share in SHORTER_SHARES if reached else LONGER_SHARES:
            yield (trial := run(round(share * steps), best.rate))
            if (trial.loss <= goal) != reached:
                break


def _tune(run: Callable[[float], Trial], rate: float) -> Generator[Trial, None, Trial]:
    """Halve and double the rate until the best has a worse one on either side."""
    tried: dict[float, Trial] = {}
    while untried := [near for near in (rate, rate * 2, rate / 2) if near not in tried]:
        tried[untried[0]] = run(untried[0])
        yield tried[untried[0]]
        rate = min(tried.values(), key=lambda trial: trial.loss).rate
    return tried[rate]


def _validation_sample(scratch: Path) -> Path:
    """The middle of each validation file: the whole split would take longer than a short run does."""
    files = (path.read_text("utf-8").splitlines(keepends=True) for path in stdlib_files(0)["valid"])
    sample = scratch / "valid.txt"
    sample.write_text("".join("".join(lines[len(lines) // 2 :][:VALID_LINES_PER_FILE]) for lines in files), "utf-8")
    return sample


def _settings(steps: int, rate: float, valid: Path) -> dict[str, Any]:
    lengths = dict.fromkeys(["train.steps", "train.eval_every", "train.checkpoint_every"], steps)
    once = {"train.eval_tokens": 1, "train.select": "last", "data.valid": valid}
    return lengths | once | {"train.lr": rate, "train.warmup": round(WARMUP_SHARE * steps)}


def _our_trial(name: str, shape: Shape, scratch: Path, valid: Path, steps: int, rate: float) -> Trial:
    folder, settings = RunFolder(scratch / f"{name} {steps} {rate}"), _settings(steps, rate, valid)
    loss = pcformer.fit(shape.config(OURS[name] | settings | {"out": folder.path}))["valid"]["loss"]
    return Trial(f"pcformer {name}", steps, rate, loss, folder.metrics.read()[-1]["train_seconds"])


def _peer_trial(peer: str, compiled: bool, shape: Shape, valid: Path, steps: int, rate: float) -> Trial:
    reuse_freed_memory()
    torch.manual_seed(0)
    config, model = shape.config(_settings(steps, rate, valid)), PeerLoss(peer, shape)
    data, schedule, optimizer = LanguageData(config), Schedule(config), peer_optimizer(model, rate)
    data.prepare()
    if compiled:
        _compile_now(model, data.step_batch(0).micro_batches[0].to(DEVICE))
    began = time.perf_counter()
    for step in range(steps):
        for group in optimizer.param_groups:
            group["lr"] = rate * schedule.at(step).lr_factor
        batches = (batch.to(DEVICE) for batch in data.step_batch(step).micro_batches)
        train_step(model, optimizer, lambda batch: model(batch.inputs, batch.targets), batches)
    torch.get_device_module(DEVICE).synchronize()
    seconds = time.perf_counter() - began
    return Trial(f"{peer}, {'compiled' if compiled else 'eager'}", steps, rate, _peer_loss(model, data), seconds)


def _compile_now(model: PeerLoss, batch: Batch) -> None:
    """Before the clock starts, so that the peer does not pay for it."""
    model.compile()
    with autocast():
        loss = model(batch.inputs, batch.targets)
    loss.backward()
    model.zero_grad()


@torch.no_grad()
def _peer_loss(model: PeerLoss, data: LanguageData) -> float:
    total = count = 0
    with autocast():
        for batch in data.evaluation_batches("valid"):
            targets = int((batch.targets >= 0).sum())
            total += targets * model.forward(batch.inputs.to(DEVICE), batch.targets.to(DEVICE)).item()
            count += targets
    return total / count
