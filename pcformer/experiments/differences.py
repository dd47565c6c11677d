"""The difference between two variants, with a verdict and its caveats."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from pcformer.experiments.arm import SAME_TIME, Arm
from pcformer.experiments.runs import Run, Split, timing_fault
from pcformer.experiments.statistics import Interval, difference_within_range, paired_t
from pcformer.report.results import Results

SAME_SIZE = 0.02
SAME_TRAINED_TIME = 0.1
SHRINKING = 0.1
"""A lead that has lost this share of itself is shrinking."""

Difference = dict[str, Any]
BySeed = Mapping[int, float | None]


@dataclass(frozen=True)
class Pair:
    """Each method gives variant - baseline, or None if no seed has the metric for both."""

    variant: Arm
    baseline: Arm
    metric: str

    def at_equal_steps(self, split: Split) -> Difference | None:
        caveats = [] if self._alike(lambda arm: arm.summary.get("step")) else ["they trained for unequal steps"]
        # A step holds whole rows, so another context or carry changes its tokens, as another batch size does.
        caveats += self._excess("{} saw {} tokens", lambda arm: arm.summary.get("tokens")) if not caveats else []
        return self._difference([self._values(arm.runs, split) for arm in self.arms], caveats)

    def trained_for_equal_time(self, runs: Mapping[str, Mapping[int, Run]]) -> Difference | None:
        """`runs` holds each variant's runs of the same duration."""
        sides = [runs[arm.name] for arm in self.arms]
        if not all(sides):
            return None
        caveats, obstacle, handicapped = self._timing_caveats(), self._timing_obstacle(), None
        # If these runs' own times are distorted, rely on the timing runs that set their lengths.
        if not timing_fault([run for side in sides for run in side.values()]):
            times = [float(np.median([run.seconds for run in side.values()])) for side in sides]
            if max(times) > min(times) * (1 + SAME_TRAINED_TIME):
                caveats.append(f"the times came out unequal, at {times[0]:.3g} s and {times[1]:.3g} s")
                handicapped = self.arms[times.index(min(times))], "which had less time"
        return self._difference([self._values(side, "valid") for side in sides], caveats, obstacle, handicapped)

    def read_at_equal_time(self) -> Difference | None:
        """Stop the slower variant's curve when the faster has finished. Its learning rate has not yet decayed there."""
        times = [arm.seconds or 0 for arm in self.arms]
        if not all(times):
            return None
        caveats, obstacle = self._timing_caveats(), self._timing_obstacle()
        if min(times) >= max(times) * (1 - SAME_TIME):
            return self._difference([self._values(arm.runs, "valid") for arm in self.arms], caveats, obstacle)
        sides = [
            {seed: run.metric_after(min(times) / time, self.metric) for seed, run in arm.runs.items()}
            for arm, time in zip(self.arms, times, strict=True)
        ]
        slower = self.arms[times.index(max(times))]
        return self._difference(sides, caveats, obstacle, (slower, "whose learning rate has not yet decayed"))

    def lead_after(self, share: float) -> float | None:
        """By how much the variant was ahead after this share of training, as a mean over seeds."""
        seeds = self.variant.runs.keys() & self.baseline.runs.keys()
        sides = [[arm.runs[seed].metric_after(share, self.metric) for seed in seeds] for arm in self.arms]
        values = np.array(sides, float)
        return self.sign * float(np.mean(values[0] - values[1])) if seeds and not np.isnan(values).any() else None

    @property
    def sign(self) -> int:
        return self.variant.setup.task.judged_by[self.metric].sign

    @property
    def arms(self) -> tuple[Arm, Arm]:
        return self.variant, self.baseline

    def _alike(self, read: Callable[[Arm], object]) -> bool:
        return read(self.variant) == read(self.baseline)

    def _values(self, runs: Mapping[int, Run], split: Split) -> BySeed:
        return {seed: run.metric(self.metric, split) for seed, run in runs.items()}

    def _difference(
        self,
        sides: Sequence[BySeed],
        caveats: list[str],
        obstacle: str | None = None,
        handicapped: tuple[Arm, str] | None = None,
    ) -> Difference | None:
        """An `obstacle` rules out any verdict. If an arm is `handicapped`, there is a verdict only if it wins."""
        seeds = [seed for seed in self.variant.seeds if all(side.get(seed) is not None for side in sides)]
        if not seeds:
            return None
        interval = paired_t(*(np.array([side[seed] for seed in seeds]) for side in sides))
        if interval.low is not None and math.isclose(interval.low, interval.mean):
            interval = Interval(interval.mean)  # Equal differences, as between accuracies, give a false zero width.
        interval = difference_within_range(interval, self.metric)
        winner = {1: self.variant, -1: self.baseline}.get(interval.sign * self.sign)
        obstacle = self._obstacle(interval, len(seeds)) or obstacle
        if handicapped and winner is not handicapped[0]:
            obstacle = obstacle or f"the reading is biased against {handicapped[0].name}, {handicapped[1]}"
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

    def _timing_obstacle(self) -> str | None:
        return timing_fault([run for arm in self.arms for run in arm.timed_runs])

    def _timing_caveats(self) -> list[str]:
        speeds = {arm.name: [run.summary["tokens"] / run.seconds for run in arm.timed_runs] for arm in self.arms}
        unsteady = [name for name, own in speeds.items() if own and max(own) > min(own) * (1 + SAME_TRAINED_TIME)]
        return [f"the speed of {' and '.join(unsteady)} varied by over {SAME_TRAINED_TIME:.0%}"] if unsteady else []

    def _tuning_caveats(self) -> list[str]:
        if len(self.variant.rates) == 1:
            return ["learning rates were not tuned"]
        weak = {
            "best learning rate at the edge of the grid": [arm for arm in self.arms if arm.edge],
            "tuning incomplete": [arm for arm in self.arms if any(r.job.status == "unfinished" for r in arm.tuning)],
        }
        return [f"{what} for {' and '.join(arm.name for arm in arms)}" for what, arms in weak.items() if arms]

    def _size_caveats(self) -> list[str]:
        """A small model is mostly embedding, which would hide a difference between the layers."""
        in_all = self._excess("{} has {} parameters", lambda arm: arm.summary["parameters"]["total"])
        return in_all or self._excess("{} has {} parameters outside the embedding", lambda arm: arm.size)

    def _excess(self, words: str, read: Callable[[Arm], float | None]) -> list[str]:
        """A caveat if the two differ by over SAME_SIZE. `words` has slots for the variant's name and the excess."""
        own, other = map(read, self.arms)
        excess = own / other - 1 if own and other else 0
        amount = f"{abs(excess):.0%} {'more' if excess > 0 else 'fewer'}"
        return [words.format(self.variant.name, amount)] if abs(excess) > SAME_SIZE else []

    def _perplexity_ratio(self, interval: Interval) -> dict[str, Any]:
        """exp(loss - loss') = perplexity / perplexity'."""
        if self.metric != "loss" or "perplexity" not in self.variant.summary["valid"]:
            return {}
        with np.errstate(over="ignore"):
            ends = {name: None if end is None else float(np.exp(end)) for name, end in asdict(interval).items()}
        return {"perplexity_ratio": ends}


def against_baseline(results: Results, key: str) -> list[Difference]:
    """The differences under this key that compare a variant with the baseline, on the main metric."""
    return [row for row in results.get(key, []) if all(row[name] == results[name] for name in ("baseline", "metric"))]
