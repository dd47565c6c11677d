"""95% intervals for means, paired differences and correlations.

scipy.stats is imported inside the functions, so that `--help` does not wait for it.
"""

import math
from dataclasses import astuple, dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

_DRAWS_PER_BATCH = 1 << 22


@dataclass(frozen=True)
class Interval:
    """An estimate and its 95% interval. The ends are None when there is too little to estimate a spread from."""

    mean: float
    low: float | None = None
    high: float | None = None

    @property
    def sign(self) -> int:
        """1 or -1 if the whole interval lies on that side of zero, and otherwise 0."""
        if self.low is None or self.high is None:
            return 0
        return (self.low > 0) - (self.high < 0)

    def clipped(self, lowest: float, highest: float = math.inf) -> "Interval":
        """Cut to the values that are possible. The true value is among them, so no coverage is lost."""
        if self.low is None or self.high is None:
            return self
        return Interval(self.mean, max(self.low, lowest), min(self.high, highest))

    def over_seeds(self, seed_means: ArrayLike) -> "Interval":
        """Widen an interval over examples so that it also covers the choice of training seed.

        Each margin is added in quadrature to that of the seeds' t interval (Banerjee's interval), so the result
        contains both. Pooling the degrees of freedom instead (Satterthwaite) covers only 88% with two seeds.
        """
        mean, low, high = astuple(self)
        seeds = t_interval(seed_means)
        if low is None or high is None or seeds.high is None:
            return self
        margin = seeds.high - seeds.mean
        return Interval(mean, mean - math.hypot(mean - low, margin), mean + math.hypot(high - mean, margin))


def t_interval(values: ArrayLike) -> Interval:
    """mean +- t(0.975, n - 1) * s / sqrt(n)."""
    from scipy.stats import t

    sample = np.asarray(values, dtype=float)
    mean, n = float(sample.mean()), len(sample)
    if n < 2:
        return Interval(mean)
    margin = float(t.ppf(0.975, n - 1) * sample.std(ddof=1) / math.sqrt(n))
    return Interval(mean, mean - margin, mean + margin)


def paired_t(variant: ArrayLike, baseline: ArrayLike) -> Interval:
    """Student's interval for the mean of variant - baseline, given one metric of each for each seed."""
    return t_interval(_differences(variant, baseline))


def paired_bootstrap(
    variant: ArrayLike,
    baseline: ArrayLike,
    over: Literal["examples", "seeds and examples"] = "seeds and examples",
    resamples: int = 2000,
    seed: int = 0,
) -> Interval:
    """An interval for the mean of variant - baseline, given scores as [example] or as [seed, example].

    Over examples it is the percentile bootstrap, which describes these trained models only. Resampling a few seeds
    would give too narrow an interval, so `Interval.over_seeds` adds their part. If every score is 0 or 1, the means
    are rates, and the interval is cut to [-1, 1].
    """
    from scipy.stats import bootstrap

    differences = np.atleast_2d(_differences(variant, baseline))
    by_example, mean = differences.mean(0), float(differences.mean())
    if len(by_example) < 2:
        return Interval(mean)
    batch, rng = max(1, _DRAWS_PER_BATCH // len(by_example)), np.random.default_rng(seed)
    found = bootstrap([by_example], np.mean, n_resamples=resamples, batch=batch, method="percentile", rng=rng)
    interval = Interval(mean, *map(float, found.confidence_interval))
    if over != "examples":
        interval = interval.over_seeds(differences.mean(1))
    return interval.clipped(-1, 1) if np.isin(np.array([variant, baseline]), [0, 1]).all() else interval


def correlation(x: ArrayLike, y: ArrayLike) -> Interval | None:
    """Pearson's r, with Fisher's interval. None for under three points, or a constant."""
    from scipy.stats import pearsonr

    points = np.array([x, y], dtype=float)
    if points.shape[1] < 3 or not np.ptp(points, axis=1).all():
        return None
    found = pearsonr(*points)
    if points.shape[1] == 3 or abs(found.statistic) == 1:
        return Interval(float(found.statistic))
    return Interval(float(found.statistic), *map(float, found.confidence_interval()))


def _differences(variant: ArrayLike, baseline: ArrayLike) -> NDArray:
    first, second = np.asarray(variant, dtype=float), np.asarray(baseline, dtype=float)
    if first.shape != second.shape or not first.size:
        raise ValueError(f"Paired metrics need one shape and at least one pair, not {first.shape} and {second.shape}.")
    return first - second


_RANGES = {
    **dict.fromkeys(["accuracy", "success_rate", "valid_success_rate"], (0.0, 1.0)),
    **dict.fromkeys(["bleu", "chrf"], (0.0, 100.0)),
    **dict.fromkeys(["mse", "bits_per_byte", "words_changed"], (0.0, math.inf)),
    "mean_queries": (1.0, math.inf),
    "sentence_chrf_fall": (-math.inf, 1.0),
}


def within_range(interval: Interval, metric: str) -> Interval:
    """An interval for the mean of a metric, cut to the values that the metric can take."""
    return interval.clipped(*_RANGES.get(metric, (-math.inf, math.inf)))


def difference_within_range(interval: Interval, metric: str) -> Interval:
    """The same for a difference between two means."""
    lowest, highest = _RANGES.get(metric, (-math.inf, math.inf))
    return interval.clipped(lowest - highest, highest - lowest)
