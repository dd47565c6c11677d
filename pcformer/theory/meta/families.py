"""Families of tasks, and the two that are generated: linear regression and token chains."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator

from pcformer.config import Config
from pcformer.data.batches import Batch
from pcformer.data.module import Codec
from pcformer.errors import require
from pcformer.model import PredictiveDecoderLayer
from pcformer.tasks.model import TokenModel
from pcformer.theory.arithmetic import Smoothing
from pcformer.theory.losses import Loss
from pcformer.theory.meta.learners import Learner, Regressor, Transformer
from pcformer.theory.options import MetaOptions

SHIFTS = (0.0, 0.1, 0.3, 0.5, 0.8, 1.0)
TRAINING_TASKS = 500
SMOOTHING = 0.1
CHAIN_TOKENS, CHAIN_LENGTH = 8, 17


class Episode(NamedTuple):
    """Two independent samples of one task."""

    support: Batch
    """The m examples to adapt on."""
    query: Batch


class Target(NamedTuple):
    shift: float | None
    tv: float | None
    episodes: list[Episode]
    """Fresh tasks to measure on, if there are any."""


@dataclass(frozen=True)
class Family:
    learner: Learner
    name: str
    training: Callable[[Generator, int], list[Episode]]
    """A batch of the tasks that train the meta-parameters."""
    episodes: list[Episode]
    """The tasks of the bound."""
    targets: Iterable[Target]
    assumptions: list[str] = field(default_factory=list)
    declared: bool = False
    """Whether the total variation is the user's word."""
    codec: Codec | None = None


def linear_episodes(rng: Generator, count: int, m: int, shift: float = 0, shift_noise: bool = False) -> list[Episode]:
    """y = w.x + b + N(0, 0.1^2), with x ~ N(0, I), w ~ N(0, (0.25 + z^2) I) and b ~ N(0, 0.01 + 0.25 z^2)."""
    slopes = rng.normal(0, np.sqrt(0.25 + shift**2), (count, 1, 2))
    intercepts = rng.normal(0, np.sqrt(0.01 + 0.25 * shift**2), (count, 1))
    x = rng.normal(size=(count, 2 * m, 2))
    y = (x * slopes).sum(-1) + intercepts + rng.normal(0, 0.1 * (1 + shift_noise * shift / 2), (count, 2 * m))
    return _episodes(torch.from_numpy(x).float(), torch.from_numpy(y).float(), m)


def chain_episodes(rng: Generator, count: int, m: int, shift: float = 0, device: str = "cpu") -> list[Episode]:
    """Markov chains with Dirichlet(0.3) rows. With probability `shift`, a task has Dirichlet(3) rows instead."""
    concentrations = np.where(rng.random(count) < shift, 3.0, 0.3)
    tables = rng.gamma(concentrations[:, None, None], size=(count, CHAIN_TOKENS, CHAIN_TOKENS)).cumsum(-1)
    thresholds = tables[..., :-1] / tables[..., -1:]
    tokens = [rng.integers(CHAIN_TOKENS, size=(count, 2 * m))]
    while len(tokens) < CHAIN_LENGTH:
        rows = thresholds[np.arange(count)[:, None], tokens[-1]]
        tokens.append((rng.random((count, 2 * m, 1)) >= rows).sum(-1))
    ids = torch.from_numpy(np.stack(tokens, -1)).to(device)
    return _episodes(ids[..., :-1], ids[..., 1:].contiguous(), m)


def sample_from(episodes: list[Episode], rng: Generator, count: int) -> list[Episode]:
    return [episodes[index] for index in rng.integers(len(episodes), size=count)]


def generated_family(options: MetaOptions, config: Config, device: str) -> Family:
    m, linear = options.plan().examples, options.family == "linear"
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        if linear:
            learner: Learner = Regressor([20, 20] if options.learner == "network" else [])
            name = f"{options.learner or 'linear'} learner on linear tasks"
        else:
            require(
                config.model.context >= CHAIN_LENGTH - 1,
                f"A chain has {CHAIN_LENGTH} tokens; raise model.context to at least {CHAIN_LENGTH - 1}.",
            )
            model = TokenModel(config, CHAIN_TOKENS, PredictiveDecoderLayer).to(device)
            learner = Transformer(model, Loss(Smoothing(CHAIN_TOKENS, SMOOTHING)))
            name = f"{config.model.kind} decoder on token chains"

    def episodes(stream: int, count: int, shift: float = 0) -> list[Episode]:
        rng = np.random.default_rng([config.seed, stream, 2])
        if linear:
            return linear_episodes(rng, count, m, shift, options.shift_noise)
        return chain_episodes(rng, count, m, shift, device)

    tests, shifts = options.test_tasks or (2000 if linear else 100), sorted(set(options.shifts or SHIFTS))
    return Family(
        learner,
        name,
        partial(sample_from, episodes(0, options.training_tasks or TRAINING_TASKS)),
        episodes(1, options.bound_tasks or (2000 if linear else 500)),
        (Target(shift, options.generated_tv(shift), episodes(2, tests, shift)) for shift in shifts),
    )


def _episodes(inputs: torch.Tensor, targets: torch.Tensor, m: int) -> list[Episode]:
    return [Episode(Batch(x[:m], y[:m]), Batch(x[m:], y[m:])) for x, y in zip(inputs, targets, strict=True)]
