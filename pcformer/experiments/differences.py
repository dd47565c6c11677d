"""The difference between two variants, with a verdict in words and whatever weakens it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from pcformer.experiments.metrics import direction
from pcformer.experiments.runs import Run, Split
from pcformer.experiments.statistics import Interval, paired_t
from pcformer.experiments.variants import SAME_TIME, Arm

SAME_SIZE = 0.02
SAME_TRAINED_TIME = 0.1

Difference = dict[str, Any]
BySeed = Mapping[int, float | None]


@dataclass(frozen=True)
class Pair:
    """Each method gives variant - baseline, or None if no seed has the figure for both."""

    variant: Arm
    baseline: Arm
    metric: str

    def at_equal_steps(self, split: Split) -> Difference | None:
        caveats = [] if self._alike(lambda arm: arm.summary.get("step")) else ["they trained for unequal steps"]
        return self._difference([self._figures(arm.runs, split) for arm in self.arms], caveats)

    def trained_for_equal_time(self, runs: Mapping[str, Mapping[int, Run]]) -> Difference | None:
        """`runs` holds each variant's runs of the same duration."""
        sides = [runs[arm.name] for arm in self.arms]
        if not all(sides):
            return None
        times = [float(np.median([run.seconds for run in side.values()])) for side in sides]
        caveats = _timing_caveats([run for side in (*sides, *(arm.runs for arm in self.arms)) for run in side.values()])
        if max(times) > min(times) * (1 + SAME_TRAINED_TIME):
            caveats.append(f"the times came out unequal, at {times[0]:.3g} s and {times[1]:.3g} s")
        return self._difference([self._figures(side, "valid") for side in sides], caveats)

    def read_at_equal_time(self) -> Difference | None:
        """Stop the slower variant's curve when the faster has finished. Its rate has not yet decayed there."""
        times = [arm.seconds or 0 for arm in self.arms]
        if not all(times):
            return None
        caveats = _timing_caveats([run for arm in self.arms for run in arm.runs.values()])
        if min(times) >= max(times) * (1 - SAME_TIME):
            return self._difference([self._figures(arm.runs, "valid") for arm in self.arms], caveats)
        sides = [
            {seed: _read_curve(run, self.metric, min(times) / time) for seed, run in arm.runs.items()}
            for arm, time in zip(self.arms, times, strict=True)
        ]
        return self._difference(sides, caveats, cut_short=self.arms[times.index(max(times))])

    @property
    def arms(self) -> tuple[Arm, Arm]:
        return self.variant, self.baseline

    def _alike(self, read: Callable[[Arm], object]) -> bool:
        return read(self.variant) == read(self.baseline)

    def _figures(self, runs: Mapping[int, Run], split: Split) -> BySeed:
        return {seed: run.figure(self.metric, split) for seed, run in runs.items()}

    def _difference(
        self, sides: Sequence[BySeed], caveats: list[str], cut_short: Arm | None = None
    ) -> Difference | None:
        seeds = [seed for seed in self.variant.seeds if all(side.get(seed) is not None for side in sides)]
        if not seeds:
            return None
        interval = paired_t(*(np.array([side[seed] for seed in seeds]) for side in sides))
        if interval.low is not None and math.isclose(interval.low, interval.mean):
            interval = Interval(interval.mean)  # Ties, as between accuracies, would pass for certainty.
        winner = {1: self.variant, -1: self.baseline}.get(interval.sign * direction(self.metric))
        obstacle = self._obstacle(interval, len(seeds))
        if cut_short and winner is not cut_short:
            obstacle = obstacle or f"the reading is biased against {cut_short.name}, whose rate has not yet decayed"
        if len(seeds) < len(self.variant.seeds):
            caveats.append(f"only {len(seeds)} of {len(self.variant.seeds)} seeds have a result for both")
        finding = f"{winner.name} is better" if winner else "no clear difference"
        finding = f"no verdict: {obstacle}" if obstacle else finding
        caveats = self._tuning_caveats() + self._size_caveats() + caveats
        return {
            "variant": self.variant.name,
            "baseline": self.baseline.name,
            "metric": self.metric,
            **asdict(interval),
            "verdict": f"{finding} ({'; '.join(caveats)})" if caveats else finding,
            "winner": winner.name if winner and not obstacle else None,
            "seeds": len(seeds),
        } | self._perplexity_ratio(interval)

    def _obstacle(self, interval: Interval, seeds: int) -> str | None:
        if self.metric == "loss" and not self._alike(lambda arm: arm.summary["valid"].get("tokens")):
            return "their tokenizers differ, so their losses cannot be compared"
        if interval.low is None:
            return "one seed gives no interval" if seeds == 1 else "every seed gave the very same difference"
        return None

    def _tuning_caveats(self) -> list[str]:
        if len(self.variant.rates) == 1:
            return ["learning rates were not tuned"]
        weak = {
            "best rate at the edge of the grid": [arm for arm in self.arms if arm.edge],
            "tuning incomplete": [arm for arm in self.arms if any(r.job.status == "unfinished" for r in arm.tuning)],
        }
        return [f"{what} for {' and '.join(arm.name for arm in arms)}" for what, arms in weak.items() if arms]

    def _size_caveats(self) -> list[str]:
        ratio = self.variant.summary["parameters"]["total"] / self.baseline.summary["parameters"]["total"]
        excess = f"{self.variant.name} has {abs(ratio - 1):.0%} {'more' if ratio > 1 else 'fewer'} parameters"
        return [excess] if abs(ratio - 1) > SAME_SIZE else []

    def _perplexity_ratio(self, interval: Interval) -> dict[str, Any]:
        """exp(loss - loss') = perplexity / perplexity'."""
        if (self.variant.config.task, self.metric) != ("language", "loss"):
            return {}
        ends = {name: None if value is None else _exp(value) for name, value in asdict(interval).items()}
        return {"perplexity_ratio": ends}


def _exp(value: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(value))


def _read_curve(run: Run, metric: str, share: float) -> float | None:
    """The validation figure after this share of the steps, interpolated. None before the first validation."""
    curve = run.curve(metric)
    if not curve:
        return None
    value = float(np.interp(share * run.config.train.steps, list(curve), list(curve.values()), left=math.nan))
    return None if math.isnan(value) else value


def _timing_caveats(runs: Sequence[Run]) -> list[str]:
    shared = ["jobs shared a device"] if any(run.job.shared_marker.exists() for run in runs) else []
    return shared + (["they ran on different devices"] if len({run.summary["device"] for run in runs}) > 1 else [])
