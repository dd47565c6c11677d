"""Families of tasks to meta-learn on: linear regression, token chains, and the groups of rows in a user's table."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional as F

from pcformer.config import Config
from pcformer.console import mention, say
from pcformer.data.batches import Batch
from pcformer.data.classes import class_names
from pcformer.data.module import Codec
from pcformer.data.readers.files import listed, mention_left_out_rows
from pcformer.data.readers.sources import Split, reading_config, split_files, split_name
from pcformer.data.readers.tables import Column, read_table
from pcformer.errors import require
from pcformer.model import PredictiveDecoderLayer
from pcformer.tasks.model import TokenModel
from pcformer.theory.arithmetic import MIN_UNITS, Smoothing
from pcformer.theory.losses import FlatModel, Loss, RowLosses, loss_of, untrained_task
from pcformer.theory.options import MetaOptions
from pcformer.theory.units import Unit, rows_of, units_of

SHIFTS = (0.0, 0.1, 0.3, 0.5, 0.8, 1.0)
TRAINING_TASKS = 500
SMOOTHING = 0.1
CHAIN_TOKENS, CHAIN_LENGTH = 8, 17

Group = list[Unit]


class BaseLearner(ABC):
    """MAML's base learner. Some of its weights are shared by all tasks, and the rest are adapted to each."""

    model: FlatModel
    adapted: int
    """How many weights, at the end of the model's vector, are adapted to each task."""
    unit: str
    deviation = 0.1
    """The initial standard deviation of the task prior and posterior."""
    tasks_per_batch = 1

    @abstractmethod
    def scores(self, shared: Tensor, own: Tensor, batches: Sequence[Batch]) -> RowLosses:
        """The mean losses of each task, given its row of `own` and its batch of examples."""

    @abstractmethod
    def baselines(self, batches: Sequence[Batch]) -> dict[str, float]: ...

    def in_unit(self, loss: float) -> float:
        return loss


class Regressor(BaseLearner):
    """A ReLU network that adapts its last layer. With no hidden layer it is linear."""

    unit = "min(1, squared error)"
    tasks_per_batch = 500

    def __init__(self, hidden: Sequence[int]) -> None:
        layers = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise([2, *hidden, 1]))
        self.model, self.adapted = FlatModel(layers), [2, *hidden][-1] + 1
        self.deviation = 0.1 if hidden else 0.3

    def scores(self, shared: Tensor, own: Tensor, batches: Sequence[Batch]) -> RowLosses:
        x, y = torch.stack([batch.inputs for batch in batches]), torch.stack([batch.targets for batch in batches])
        hidden = list(self.model.named(F.pad(shared, (0, self.adapted))).values())[:-2]
        for weight, bias in zip(hidden[::2], hidden[1::2], strict=True):
            x = F.linear(x, weight, bias).relu()
        squared = ((x * own[:, None, :-1]).sum(-1) + own[:, -1:] - y).square()
        bounded = squared.nan_to_num(1.0).clamp(max=1).mean(1)
        return RowLosses(bounded, bounded, squared.mean(1))

    def baselines(self, batches: Sequence[Batch]) -> dict[str, float]:
        return {"predicting zero": torch.stack([b.targets for b in batches]).square().clamp(max=1).mean().item()}


class TransformerLearner(BaseLearner):
    """A classifier, language model or translator, which adapts all its weights."""

    def __init__(self, model: Any, loss: Loss) -> None:
        self.model, self.loss, self.unit = FlatModel(model), loss, loss.unit
        self.adapted = len(self.model.weights)

    def scores(self, shared: Tensor, own: Tensor, batches: Sequence[Batch]) -> RowLosses:
        tasks = [self.loss(self.model.logits(w, batch), batch.targets) for w, batch in zip(own, batches, strict=True)]
        return RowLosses(*(torch.stack([rows.mean() for rows in kind]) for kind in zip(*tasks, strict=True)))

    def baselines(self, batches: Sequence[Batch]) -> dict[str, float]:
        evenly = (torch.ones(len(b.targets), dtype=torch.float64) / len(b.targets) / len(batches) for b in batches)
        return self.loss.baselines(zip(batches, evenly, strict=True))

    def in_unit(self, loss: float) -> float:
        return self.loss.in_unit(loss)


class Episode(NamedTuple):
    """Two independent samples of one task."""

    support: Batch
    """The m examples to adapt on."""
    query: Batch


class Target(NamedTuple):
    shift: float | None
    """None for the user's groups, whose `tv` is declared and not computed."""
    tv: float | None
    episodes: list[Episode]
    """Fresh tasks to measure on, if there are any."""


@dataclass(frozen=True)
class TaskFamily:
    learner: BaseLearner
    name: str
    training: Callable[[Generator, int], list[Episode]]
    """Samples a batch of meta-training tasks."""
    episodes: list[Episode]
    """The tasks on which the bound is computed."""
    targets: Iterable[Target]
    assumptions: list[str] = field(default_factory=list)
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


def generated_family(options: MetaOptions, config: Config, device: str) -> TaskFamily:
    m, linear = options.plan().examples, options.family == "linear"
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        if linear:
            learner: BaseLearner = Regressor([20, 20] if options.learner == "network" else [])
            name = f"{options.learner or 'linear'} learner on linear tasks"
        else:
            require(
                config.model.context >= CHAIN_LENGTH - 1,
                f"A chain has {CHAIN_LENGTH} tokens; raise model.context to at least {CHAIN_LENGTH - 1}.",
            )
            model = TokenModel(config, CHAIN_TOKENS, PredictiveDecoderLayer).to(device)
            learner = TransformerLearner(model, Loss(Smoothing(CHAIN_TOKENS, SMOOTHING)))
            name = f"{config.model.kind} decoder on token chains"

    def episodes(stream: int, count: int, shift: float = 0) -> list[Episode]:
        rng = np.random.default_rng([config.seed, stream, 2])
        if linear:
            return linear_episodes(rng, count, m, shift, options.shift_noise)
        return chain_episodes(rng, count, m, shift, device)

    tests, shifts = options.test_tasks or (2000 if linear else 100), sorted(set(options.shifts or SHIFTS))
    return TaskFamily(
        learner,
        name,
        partial(sample_from, episodes(0, options.training_tasks or TRAINING_TASKS)),
        episodes(1, options.bound_tasks or (2000 if linear else 500)),
        (Target(shift, options.generated_tv(shift), episodes(2, tests, shift)) for shift in shifts),
    )


def _episodes(inputs: torch.Tensor, targets: torch.Tensor, m: int) -> list[Episode]:
    return [Episode(Batch(x[:m], y[:m]), Batch(x[m:], y[m:])) for x, y in zip(inputs, targets, strict=True)]


def grouped_family(options: MetaOptions, config: Config, device: str) -> TaskFamily:
    """The groups are split at random. The tokenizer and the meta-parameters never see those of the bound."""
    source = units_of(config)
    m, rng = options.plan().examples, np.random.default_rng([config.data.seed, 3])
    groups = _read_groups(config, "train", options.group_column)
    classes = source.classes([unit for group in groups for unit in group])
    groups = _usable(_labelled(groups, classes, config, "train"), m)
    bound_groups, training_groups = _split([groups[index] for index in rng.permutation(len(groups))], options)
    shifted = []
    if config.data.test:
        shifted = _usable(_labelled(_read_groups(config, "test", options.group_column), classes, config, "test"), m)
    task = untrained_task(config, [unit for group in training_groups for unit in group], classes).to(device)

    def training(rng: Generator, count: int) -> list[Episode]:
        return [_episode(task, training_groups[i], rng, m) for i in rng.integers(len(training_groups), size=count)]

    tv = options.declared_tv
    return TaskFamily(
        TransformerLearner(task.model, loss_of(task, SMOOTHING)),
        f"{config.model.kind} {config.task} model on groups",
        training,
        [_episode(task, group, rng, m) for group in bound_groups],
        [Target(None, tv, [_episode(task, group, rng, m) for group in shifted])] if shifted or tv is not None else [],
        [
            f"Assumes that groups of more than {m} rows are independent tasks, each of independent rows.",
            "Assumes that the names of the classes were known in advance."
            if classes
            else "Each row is scored on its first model.context tokens.",
        ],
        codec=task.codec,
    )


def _read_groups(config: Config, split: Split, group_column: str) -> list[Group]:
    data, files = reading_config(config.data, split), split_files(config.data, split)
    require(files, f"--family groups needs a table with a column of task names; set data.{split}.")
    names, source = Column("--group_column", (group_column,)), units_of(config)
    groups, spellings = defaultdict[str, Group](list), defaultdict[str, set[str]](set)
    for path in files:
        empty = 0
        for number, (group, *cells) in read_table(path, [names, *source.columns(path)], data.encoding):
            if not all(map(str.strip, cells)):
                empty += 1
                continue
            require(
                name := group.strip(), f"{path}, row {number}: its {group_column} is empty; name a task in every row."
            )
            groups[name.casefold()].append(source.from_cells(cells))
            spellings[name.casefold()].add(name)
        mention_left_out_rows(path, empty, "a cell is empty")
    if merged := [" and ".join(sorted(alike)) for alike in spellings.values() if len(alike) > 1]:
        mention(f"These names differ only in letter case, and are read as one group: {listed(merged)}.")
    return list(groups.values())


def _labelled(groups: list[Group], classes: Sequence[str], config: Config, split: Split) -> list[Group]:
    """Map each label to its class's name. An unknown class is refused, since dropping its rows would lower the risk."""
    if not classes:
        return groups
    where, labels = split_name(config.data, split), [unit.answer for one in groups for unit in one]
    names = class_names(labels, classes, where, config.data)
    mention_left_out_rows(where, sum(label not in names for label in labels), "the label is -1 or NaN")
    return [[Unit(text, names[label]) for text, label in group if label in names] for group in groups]


def _usable(groups: Sequence[Group], m: int) -> list[Group]:
    """The groups that have m labelled rows to adapt on, and at least one more to be scored on."""
    usable = [group for group in groups if len(group) > m]
    require(usable, f"No group has more than {m} usable rows; lower --examples, or check --group_column.")
    if len(usable) < len(groups):
        say(f"{len(groups) - len(usable):,} of {len(groups):,} groups are left out: they have {m} rows or fewer.")
    require(
        len({tuple(sorted(group)) for group in usable}) == len(usable),
        "Some groups are copies of others, so they are not independent tasks; remove the copies.",
    )
    return usable


def _split(groups: list[Group], options: MetaOptions) -> tuple[list[Group], list[Group]]:
    """The groups for the bound, and those for meta-training. A hyper-posterior trains on the former."""
    spare = 0 if options.hyper_posterior else 1
    n = options.bound_tasks or max(len(groups) // (1 + spare), MIN_UNITS)
    require(
        len(groups) >= n + spare,
        f"There are {len(groups):,} usable groups, but {n + spare:,} are needed for a bound on {n:,} tasks; "
        f"add groups{', or lower --bound_tasks' if n > MIN_UNITS else ''}.",
    )
    return groups[:n], groups[n:] if spare else []


def _episode(task: Any, group: Group, rng: Generator, m: int) -> Episode:
    units = [group[index] for index in rng.permutation(len(group))[: 2 * m]]
    rows = rows_of(task, units, whole=False)
    return Episode(rows.batch(np.arange(m)), rows.batch(np.arange(m, len(units))))
