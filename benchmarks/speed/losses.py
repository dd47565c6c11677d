"""Whole short runs: the steps that each side takes to a peer's loss, and whether bf16 reaches the loss of float32."""

import multiprocessing
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import pcformer
from benchmarks.speed.shapes import DEVICE, OURS, PRECISIONS, peer_with_loss
from pcformer.data.language import LanguageData
from pcformer.data.readers.text import stdlib_files
from pcformer.gpu_check.speed import PeerLoss, Shape, train_step
from pcformer.training.optimizer import MuonAdamW, Schedule

FIRST_RATE = 6e-3
SHORTER_SHARES, LONGER_SHARES = [0.9, 0.8, 0.7, 0.6, 0.5], [1.1, 1.25, 1.5]
WARMUP_SHARE = 0.1
VALID_LINES_PER_FILE = 30
SEEDS = 0, 1, 2


class Trial(NamedTuple):
    contender: str
    steps: int
    rate: float
    loss: float


def steps_to_loss(shape: Shape, peer: str, steps: int, scratch: Path) -> Iterator[Trial]:
    """All sides use our Muon, and tune its rate alike. Every run has a whole schedule of its own.

    Ours are then shortened while they still reach the peer's loss, or else lengthened until they do.
    """
    valid, ours = _validation_sample(scratch), {}
    goal = (yield from _tune(partial(_peer_trial, peer, shape, valid, steps))).loss
    for name in "predictive", "plain twin":
        run = partial(_our_trial, name, shape, valid)
        ours[run] = yield from _tune(partial(run, steps))
    for run, best in ours.items():
        reached = best.loss <= goal
        for share in SHORTER_SHARES if reached else LONGER_SHARES:
            yield (trial := run(round(share * steps), best.rate))
            if (trial.loss <= goal) != reached:
                break


def losses_by_precision(shape: Shape, steps: int, scratch: Path) -> Iterator[tuple[str, int, float, float]]:
    """Precision, seed, validation loss and tokens per second of the predictive model, on one thread a run."""
    settings = OURS["predictive"] | _settings(steps, FIRST_RATE, _validation_sample(scratch))
    pcformer.prepare(shape.config(settings))
    cases = [(precision, seed) for seed in SEEDS for precision in ("bf16", "float32")]
    runs = [
        shape.config(settings | {"train.precision": precision, "seed": seed, "out": scratch / uuid4().hex})
        for precision, seed in cases
    ]
    workers, context = min(len(runs), torch.get_num_threads()), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, torch.set_num_threads, (1,)) as pool:
        for case, summary in zip(cases, pool.map(_fit_emulating_bf16, runs), strict=True):
            yield *case, summary["valid"]["loss"], summary["tokens"] / summary["train_seconds"]


class _EmulatedBf16(TorchDispatchMode):
    """Multiplies bf16 as hardware does, summing in float32 and rounding once, but at the speed of float32."""

    MATMULS = torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator in (*self.MATMULS, torch.ops.aten.mm.out) and args[0].dtype == torch.bfloat16:
            widened = tree_map_only(torch.Tensor, torch.Tensor.float, args)
            if operator in self.MATMULS:
                return operator(*widened, **kwargs or {}).bfloat16()
            return kwargs["out"].copy_(torch.mm(*widened))
        return operator(*args, **kwargs or {})


def _fit_emulating_bf16(config: pcformer.Config) -> dict[str, Any]:
    with nullcontext() if config.train.precision in PRECISIONS else _EmulatedBf16():
        return pcformer.fit(config)


def _tune(run: Callable[[float], Trial]) -> Generator[Trial, None, Trial]:
    """Halve and double the rate until the best has a worse one on either side."""
    tried: dict[float, Trial] = {}
    rate = FIRST_RATE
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


def _our_trial(name: str, shape: Shape, valid: Path, steps: int, rate: float) -> Trial:
    settings = OURS[name] | _settings(steps, rate, valid) | {"out": valid.with_name(uuid4().hex)}
    return Trial(f"pcformer {name}", steps, rate, pcformer.fit(shape.config(settings))["valid"]["loss"])


class _PeerLayers(pcformer.PredictiveDecoderLayer):
    """Our optimiser gives Muon the matrices that lie inside a layer of this class."""

    def __init__(self, peer: nn.Module) -> None:
        nn.Module.__init__(self)
        self.layers = next(part for part in peer.modules() if isinstance(part, nn.ModuleList))


def _peer_trial(peer: str, shape: Shape, valid: Path, steps: int, rate: float) -> Trial:
    torch.manual_seed(0)
    config, model = shape.config(_settings(steps, rate, valid)), peer_with_loss(peer, shape)
    data, schedule = LanguageData(config), Schedule(config)
    optimizer = MuonAdamW(nn.ModuleList([model, _PeerLayers(model)]), config.train)
    assert any(group["muon"] for group in optimizer.param_groups), f"The layers of {peer} hold no nn.Linear."
    data.prepare()
    for step in range(steps):
        optimizer.set_lr_factor(schedule.at(step).lr_factor)
        batches = (batch.to(DEVICE) for batch in data.step_batch(step).micro_batches)
        train_step(model, optimizer, partial(model.of_batch, precision=PRECISIONS[0]), batches)
    return Trial(peer, steps, rate, _peer_loss(model, data))


@torch.no_grad()
def _peer_loss(model: PeerLoss, data: LanguageData) -> float:
    total = count = 0
    for batch in data.evaluation_batches("valid"):
        targets = int((batch.targets >= 0).sum())
        total += targets * model.of_batch(batch.to(DEVICE), "float32").item()
        count += targets
    return total / count
