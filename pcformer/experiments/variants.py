"""The variants of a comparison: how the user names them, and the jobs that belong to each."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any, get_args

from pcformer.config import Config, expand_home, flatten, override
from pcformer.config.model import Kind
from pcformer.config.yaml_file import read_yaml_mapping
from pcformer.errors import UserError, require
from pcformer.experiments.experiment import COMMON_SETTINGS, runnable
from pcformer.experiments.runs import Run, Training, mean_figures, shortfall

KINDS = get_args(Kind)
SAME_TIME = 0.03
"""Training times within this share of each other count as equal."""

Variants = Sequence[str] | Mapping[str, Mapping[str, Any] | None]

# A name becomes part of a folder's name.
_NAME = re.compile(r"\w[\w.+=-]{0,47}")


def read_variants(text: str) -> Variants:
    """Kinds with commas between them, or the path of a YAML file."""
    path = expand_home(text)
    if path.suffix.lower() in (".yaml", ".yml") or path.is_file():
        return {str(name): changes for name, changes in read_yaml_mapping(path).items()}
    return [name.strip() for name in text.split(",")]


def variant_configs(config: Config, variants: Variants) -> dict[str, Config]:
    """A variant that is named after a kind is of that kind, unless it says otherwise."""
    if not isinstance(variants, Mapping):
        for name in variants:
            require(name in KINDS, f"{name!r} is no kind of model. --variants takes {', '.join(KINDS)} or a YAML file.")
    require(len(variants) >= 2, "A comparison needs at least two variants, such as --variants predictive,plain.")
    require(len({name.casefold() for name in variants}) == len(variants), "Two variants have the same name.")
    changes = variants if isinstance(variants, Mapping) else dict.fromkeys(variants)
    return {name: _configured(config, name, own) for name, own in changes.items()}


def _configured(config: Config, name: str, changes: Mapping[str, Any] | None) -> Config:
    require(_NAME.fullmatch(name), f"Name the variant {name!r} with up to 48 letters, digits and _ . + = - only.")
    require(isinstance(changes, Mapping | None), f"The variant {name} should hold settings, as `model.kind: plain`.")
    settings = ({"model.kind": name} if name in KINDS else {}) | flatten(changes or {})
    for key in COMMON_SETTINGS:
        require(key not in settings, f"The variant {name} sets {key}, which all variants share; remove it.")
    try:
        return runnable(override(config, settings))
    except UserError as error:
        raise UserError(f"In the variant {name}: {error}") from None


@dataclass(frozen=True)
class Arm:
    """It keeps what it reads of its runs, so each stage makes its own."""

    name: str
    config: Config
    rates: Sequence[float]
    """Multiples of the configured rate, in rising order."""
    seeds: range
    metric: str
    folder: Path

    def job(self, rate: float, seed: int, steps: int | None = None, chosen: bool = False) -> Training:
        train = self.config.train
        new_parts_lr = train.new_parts_lr and _times(rate, train.new_parts_lr)
        train = replace(train, lr=_times(rate, train.lr), new_parts_lr=new_parts_lr, steps=steps or train.steps)
        return Training.within(self.folder, self._label(rate), replace(self.config, train=train), seed, chosen)

    def tuning_jobs(self) -> list[Training]:
        return [self.job(rate, self.seeds[0]) for rate in self.rates]

    def seed_jobs(self) -> list[Training]:
        """The first is the best tuning run, which is not trained again."""
        return [self.job(self.rate, seed, chosen=True) for seed in self.seeds]

    def timed_jobs(self, seconds: float) -> list[Training]:
        """Runs with a whole schedule of their own that fills the time."""
        steps = self._steps_within(seconds)
        return [self.job(self.rate, seed, steps) for seed in self.seeds]

    @cached_property
    def tuning(self) -> list[Run]:
        return [Run(job) for job in self.tuning_jobs()]

    @cached_property
    def rate(self) -> float:
        """The best on validation data. If no run has finished, the lowest."""
        return self.rates[min(range(len(self.rates)), key=lambda index: shortfall([self.tuning[index]], self.metric))]

    @cached_property
    def runs(self) -> dict[int, Run]:
        """The finished runs at the chosen rate, by seed."""
        return finished(self.seed_jobs())

    @cached_property
    def seconds(self) -> float | None:
        return median(run.seconds for run in self.runs.values()) if self.runs else None

    @property
    def summary(self) -> dict[str, Any]:
        """One of its runs' summaries, for what does not depend on the seed."""
        return next((run.summary for run in self.runs.values()), {})

    @property
    def edge(self) -> str | None:
        """`lowest` or `highest`, if the best rate is at that end of a grid."""
        ends = {self.rates[0]: "lowest", self.rates[-1]: "highest"}
        return ends.get(self.rate) if len(self.rates) > 1 and self.runs else None

    def record(self) -> dict[str, Any]:
        runs = list(self.runs.values())
        flops = self.summary.get("flops_per_token")
        return {
            "variant": self.name,
            "rate": self.rate,
            "lr": _times(self.rate, self.config.train.lr),
            "edge": self.edge,
            "steps": self.config.train.steps,
            "parameters": self.summary.get("parameters", {}).get("total"),
            "flops_per_token": flops,
            "flops": flops and float(flops * self.summary["tokens"]),
            "seconds": self.seconds,
            "valid": mean_figures(runs, self.metric),
            "test": mean_figures(runs, self.metric, "test"),
            "runs": {str(seed): run.job.name for seed, run in self.runs.items()},
        }

    def _label(self, rate: float) -> str:
        return f"{self.name}_lr{_times(rate, self.config.train.lr):.12g}"

    def _steps_within(self, seconds: float) -> int:
        """Measured speeds shift a little when seeds are added, so a length that is there and close enough is kept."""
        steps = self.config.train.steps
        wanted = steps * seconds / (self.seconds or seconds)
        prefix, suffix = f"{self._label(self.rate)}_steps", f"_seed{self.seeds[0]}"
        lengths = (path.name[len(prefix) : -len(suffix)] for path in self.folder.glob(f"runs/{prefix}*{suffix}"))
        known = [steps, *sorted(int(length) for length in lengths if length.isdecimal())]
        return next((length for length in known if abs(length / wanted - 1) <= SAME_TIME), round(wanted))


def finished(jobs: Sequence[Training]) -> dict[int, Run]:
    return {run.config.seed: run for run in map(Run, jobs) if run.summary}


def _times(rate: float, lr: float) -> float:
    """Rounded, so that 3 x 0.006 is the same rate as 0.018."""
    return float(f"{rate * lr:.12g}")
