"""One arm of a comparison: a variant's search for its learning rate, its seeds, and its speed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any

from pcformer.config import Config
from pcformer.experiments.runs import Run, Setup, TrainingJob, mean_metrics, ranking_key

SAME_TIME = 0.03
"""Training times within this share of each other count as equal."""
TIMING_RUNS, TIMING_STEPS, TIMING_READINGS = 2, 60, 10


@dataclass(frozen=True)
class Arm:
    """An arm caches what it reads from its runs, so each stage builds new arms."""

    name: str
    setup: Setup
    grid: Sequence[float]
    """Multipliers of train.lr, in rising order. Here and in the results, a `rate` is such a multiplier."""
    extend: int
    """How many rates may be added beyond the grid's ends."""
    seeds: range
    metric: str
    folder: Path

    @property
    def config(self) -> Config:
        return self.setup.config

    def tuning_jobs(self, rates: Sequence[float]) -> list[TrainingJob]:
        return [self._job(rate, self.seeds[0]) for rate in rates]

    def seed_jobs(self) -> list[TrainingJob]:
        """The first is the best tuning run, which is not trained again."""
        return [replace(self._job(self.rate, seed), chosen=True) for seed in self.seeds]

    def timing_jobs(self) -> list[TrainingJob]:
        """Short runs that only measure the speed."""
        steps = min(TIMING_STEPS, self.config.train.steps)
        config = self._job(self.rate, 0, steps).config
        log = replace(config.log, every=max(1, steps // TIMING_READINGS), wandb="disabled", progress=False)
        setup, label = replace(self.setup, config=replace(config, log=log)), f"{self._label(self.rate)}_timing"
        return [TrainingJob.within(self.folder, label, setup, seed) for seed in range(TIMING_RUNS)]

    def equal_time_jobs(self, seconds: float) -> list[TrainingJob]:
        """Runs whose whole learning-rate schedule fits into this time."""
        steps = self._steps_within(seconds)
        return [self._job(self.rate, seed, steps) for seed in self.seeds]

    @cached_property
    def rates(self) -> list[float]:
        """The grid, halved or doubled beyond an end for as long as the best rate lies there.

        It is derived from the runs on disk, so an interrupted search resumes. The rate added last may have no run yet.
        """
        rates = list(self.grid)
        for _ in range(self.extend if len(rates) > 1 else 0):
            best = self._best(rates)
            if best not in (rates[0], rates[-1]) or any(job.status == "unfinished" for job in self.tuning_jobs(rates)):
                break
            rates = sorted([*rates, best / 2 if best == rates[0] else best * 2])
        return rates

    @cached_property
    def tuning(self) -> list[Run]:
        return [Run(job) for job in self.tuning_jobs(self.rates)]

    @cached_property
    def rate(self) -> float:
        return self._best(self.rates)

    @property
    def edge(self) -> str | None:
        """`lowest` or `highest`, if the best rate is at that end of those that were tried."""
        ends = {self.rates[0]: "lowest", self.rates[-1]: "highest"}
        return ends.get(self.rate) if len(self.rates) > 1 and self.runs else None

    @cached_property
    def runs(self) -> dict[int, Run]:
        """The finished runs at the chosen learning rate, by seed."""
        return finished(self.seed_jobs())

    @property
    def summary(self) -> dict[str, Any]:
        """One of its runs' summaries, for what does not depend on the seed."""
        return next((run.summary for run in self.runs.values()), {})

    @property
    def size(self) -> int | None:
        """Its parameters outside the embedding."""
        parameters = self.summary.get("parameters")
        return parameters and parameters["total"] - parameters["embedding"]

    @cached_property
    def timed_runs(self) -> list[Run]:
        """The runs from which its speed is measured."""
        return list((finished(self.timing_jobs()) or self.runs).values())

    @cached_property
    def seconds(self) -> float | None:
        """The training time of one run."""
        if not self.runs:
            return None
        return self.summary["tokens"] * median(run.seconds / run.summary["tokens"] for run in self.timed_runs)

    def record(self) -> dict[str, Any]:
        from pcformer.model.custom import layer_name

        runs, summary = list(self.runs.values()), self.summary
        flops, parameters = summary.get("flops_per_token"), summary.get("parameters", {})
        return {
            "variant": self.name,
            "layer": layer_name(self.setup.layer),
            "rate": self.rate,
            "rates": self.rates,
            "lr": _scaled_lr(self.rate, self.config.train.lr),
            "edge": self.edge,
            "steps": self.config.train.steps,
            "tokens": summary.get("tokens"),
            "parameters": parameters.get("total"),
            "parameters_outside_embedding": self.size,
            "flops_per_token": flops,
            "flops": flops and float(flops * summary["tokens"]),
            "seconds": self.seconds,
            "valid": mean_metrics(runs, self.metric),
            "test": mean_metrics(runs, self.metric, "test"),
            "runs": {str(seed): run.job.name for seed, run in self.runs.items()},
        }

    def _job(self, rate: float, seed: int, steps: int | None = None) -> TrainingJob:
        train = self.config.train
        new_parts_lr = train.new_parts_lr and _scaled_lr(rate, train.new_parts_lr)
        train = replace(train, lr=_scaled_lr(rate, train.lr), new_parts_lr=new_parts_lr, steps=steps or train.steps)
        setup = replace(self.setup, config=replace(self.config, train=train))
        return TrainingJob.within(self.folder, self._label(rate), setup, seed)

    def _best(self, rates: Sequence[float]) -> float:
        """The best multiplier on validation data, or the lowest if no run has finished."""
        return min(rates, key=lambda rate: ranking_key([Run(self._job(rate, self.seeds[0]))], self.metric))

    def _label(self, rate: float) -> str:
        return f"{self.name}_lr{_scaled_lr(rate, self.config.train.lr):.12g}"

    def _steps_within(self, seconds: float) -> int:
        """Measured speeds shift a little when seeds are added, so an existing run's length is kept if it is close."""
        steps = self.config.train.steps
        wanted = steps * seconds / (self.seconds or seconds)
        prefix, suffix = f"{self._label(self.rate)}_steps", f"_seed{self.seeds[0]}"
        lengths = (path.name[len(prefix) : -len(suffix)] for path in self.folder.glob(f"runs/{prefix}*{suffix}"))
        known = [steps, *sorted(int(length) for length in lengths if length.isdecimal())]
        return next((length for length in known if abs(length / wanted - 1) <= SAME_TIME), round(wanted))


def finished(jobs: Sequence[TrainingJob]) -> dict[int, Run]:
    return {run.config.seed: run for run in map(Run, jobs) if run.summary}


def _scaled_lr(rate: float, lr: float) -> float:
    """Rounded, so that 3 x 0.006 is the same learning rate as 0.018."""
    return float(f"{rate * lr:.12g}")
