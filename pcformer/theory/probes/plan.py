"""A probe's options, and the models that they describe."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, NamedTuple, get_args

from pcformer.config import Config, flatten, load_config, override
from pcformer.config.model import Kind
from pcformer.errors import did_you_mean, require
from pcformer.theory.probes.catalogue import find_tasks
from pcformer.theory.probes.formal import FormalTask

MAX_LENGTH = 5000
MAX_TESTED_SYMBOLS = 10**8
MAX_RUNS = 100_000

VARIANTS: dict[str, dict[str, Any]] = {
    **{kind: {"model.kind": kind} for kind in get_args(Kind)},
    "no-memory": {"model.predictive.memory": "none"},
}

DEFAULT_SETTINGS = {
    "model.width": 64,
    "model.layers": 2,
    "model.heads": 4,
    "objective.beta": 0.1,
    "train.steps": 300,
    "train.batch_tokens": 4096,
    "train.lr": 0.006,
    "train.warmup": 50,  # Left unset, `fit` would shorten it, and a stored record's name would not show that.
    "train.select": "last",
    "train.eval_every": 1000,
    "train.checkpoint_every": 1000,
    "log.every": 100,
    "log.progress": False,
    "log.report": False,
}

_FIXED_SETTINGS = {
    "model.kind": "name the models with --variants",
    "model.context": "it follows from --train_lengths and --test_lengths",
    "model.pretrained": "probes train from scratch",
    "train.devices": "each model trains on one device",
    "train.nodes": "each model trains on one device",
}


class Lengths(NamedTuple):
    """Input lengths from low to high, inclusive."""

    low: int
    high: int

    def __str__(self) -> str:
        return str(self.low) if self.low == self.high else f"{self.low}-{self.high}"


@dataclass(frozen=True, kw_only=True)
class Probe:
    """Every variant is trained on every task, at every combination of layers, widths and positions."""

    tasks: Sequence[str] = field(default=(), metadata={"flag": False})
    """Names of tasks or families, or `all`."""
    variants: Sequence[str] = ("predictive", "plain", "no-memory")
    """the models to compare: values of model.kind, or no-memory for the predictive model without its EMA"""
    alphas: Sequence[float] = ()
    """replace the variant `predictive` with one predictive model for each of these EMA decays"""
    layers: Sequence[int] = ()
    """sweep the depth, and report the smallest that is enough"""
    widths: Sequence[int] = ()
    """sweep the width"""
    positions: Sequence[str] = ()
    """sweep among rotary, sinusoidal, learned and none"""
    train_lengths: tuple[int, int] = Lengths(2, 20)
    """input lengths to train on"""
    test_lengths: tuple[int, int] = Lengths(41, 100)
    """longer input lengths to test on"""
    rates: Sequence[float] = (0.5, 1, 2)
    """multiples of train.lr; each model keeps the one with the lowest validation loss at the first seed"""
    seeds: int = 3
    """runs of each model at its best learning rate"""
    examples: int = 32
    """test examples at each length"""
    settings: Mapping[str, Any] = field(default_factory=dict, metadata={"flag": False})
    """dotted settings, such as `train.steps`, on top of DEFAULT_SETTINGS"""

    def __post_init__(self) -> None:
        require(self.variants and self.rates, "A probe needs at least one variant and one learning rate.")
        for name in self.variants:
            require(name in VARIANTS, f"Unknown variant {name}.{did_you_mean(name, VARIANTS)}")
        require(not self.alphas or "predictive" in self.variants, "--alphas needs predictive among the --variants.")
        require(all(0 < rate < math.inf for rate in self.rates), "--rates are multiples of train.lr, above 0.")
        require(self.seeds >= 1, f"--seeds must be at least 1, not {self.seeds}.")
        require(self.examples >= 2 and self.examples % 2 == 0, "--examples must be even and at least 2, to balance.")
        for name, cure in _FIXED_SETTINGS.items():
            require(name not in flatten(self.settings), f"A probe does not take {name}: {cure}.")
        self._check_lengths()

    @property
    def short(self) -> Lengths:
        return Lengths(*self.train_lengths)

    @property
    def long(self) -> Lengths:
        return Lengths(*self.test_lengths)

    @property
    def sweeps(self) -> dict[str, list[Any]]:
        """The values of each setting that is swept."""
        axes = {"model.layers": self.layers, "model.width": self.widths, "model.positions": self.positions}
        return {key: list(dict.fromkeys(values)) for key, values in axes.items() if values}

    def candidates(self) -> list["Candidate"]:
        """Every model to be tuned and scored. Building them checks their settings."""
        tasks, variants = find_tasks(self.tasks), self._variants()
        require(tasks, "Name at least one task, a family or all. `pcformer probe --list` shows them.")
        axes = [[(key, value) for value in values] for key, values in self.sweeps.items()]
        runs = len(tasks) * len(variants) * math.prod(map(len, axes)) * (len(self.rates) + self.seeds - 1)
        require(runs <= MAX_RUNS, f"This probe has {runs:,} training runs; the limit is {MAX_RUNS:,}.")
        for task, lengths in product(tasks, (self.short, self.long)):
            first = ", ".join(str(task.shortest + index * task.stride) for index in range(3))
            require(task.lengths(*lengths), f"{task.name} has no inputs of length {lengths}, only {first} and so on.")
        configs = [
            (variant, load_config(overrides=DEFAULT_SETTINGS | flatten(self.settings) | dict(shape) | settings))
            for shape in product(*axes)
            for variant, settings in variants.items()
        ]
        return [Candidate(task, variant, self._fitted(config, task)) for task in tasks for variant, config in configs]

    def _variants(self) -> dict[str, dict[str, Any]]:
        decays = {f"alpha={alpha:g}": {"model.predictive.alpha": alpha} for alpha in self.alphas}
        return decays | {name: VARIANTS[name] for name in self.variants if not (decays and name == "predictive")}

    def _fitted(self, config: Config, task: FormalTask) -> Config:
        """Set model.context. Only learned positions need it to cover the test lengths."""
        longest = self.long.high if config.model.positions == "learned" else self.short.high
        # A near miss may have one symbol more.
        return replace(config, model=replace(config.model, context=task.row_size(longest + 1)))

    def _check_lengths(self) -> None:
        for option, lengths in ("--train_lengths", self.short), ("--test_lengths", self.long):
            in_order = 1 <= lengths.low <= lengths.high <= MAX_LENGTH
            require(in_order, f"{option} must be LOW-HIGH, from 1 to {MAX_LENGTH}, not {lengths}.")
            require(
                self.examples * sum(range(lengths.low, lengths.high + 1)) <= MAX_TESTED_SYMBOLS,
                f"{option} and --examples make a test set of over {MAX_TESTED_SYMBOLS:,} symbols; lower one of them.",
            )
        require(
            self.long.low > self.short.high,
            f"--test_lengths {self.long} must start above --train_lengths {self.short}, which are scored in any case.",
        )


PRESETS: dict[str, dict[str, Any]] = {
    "quick": {},
    "full": {
        "train_lengths": (1, 40),
        "test_lengths": (41, 500),
        "examples": 16,
        "settings": {"model.layers": 5, "train.steps": 10_000, "train.batch_tokens": 8192},
    },
    "order": {
        "tasks": ("second_to_last",),
        "settings": {"model.layers": 1, "model.positions": "none", "model.width": 32, "train.batch_tokens": 1024},
    },
    "horizon": {
        "tasks": ("flip_flop",),
        "alphas": (0.5, 0.9, 0.95),
        "train_lengths": (2, 64),
        "test_lengths": (65, 100),
        # The memory's gain starts at zero and has to grow to about 1 / (1 - alpha), which takes a high learning rate.
        "settings": {"model.layers": 1, "model.positions": "none", "train.steps": 400, "train.adamw_lr_ratio": 10},
    },
}


def preset(name: str, **changes: Any) -> Probe:
    """A preset with some fields changed. `settings` add to the preset's own."""
    require(name in PRESETS, f"Unknown preset {name}.{did_you_mean(name, PRESETS)}")
    settings = PRESETS[name].get("settings", {}) | flatten(changes.get("settings", {}))
    return Probe(**PRESETS[name] | changes | {"settings": settings})


@dataclass(frozen=True)
class Candidate:
    """One model on one task, before its learning rate is chosen."""

    task: FormalTask
    variant: str
    config: Config

    def __str__(self) -> str:
        model = self.config.model
        shape = f"depth {model.layers}, width {model.width}, positions {model.positions}"
        return f"{self.task.name}, {self.variant}, {shape}"

    def run_config(self, rate: float, run: int) -> Config:
        changes = {"train.lr": float(f"{rate * self.config.train.lr:.10g}"), "seed": self.config.seed + run}
        return override(self.config, changes)
