"""95% intervals for paired differences and for correlations."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

_UPPER = 0.975
_DRAWS_AT_ONCE = 1 << 22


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


def t_interval(values: ArrayLike) -> Interval:
    """mean +- t(0.975, n - 1) * s / sqrt(n)."""
    sample = np.asarray(values, dtype=float)
    if len(sample) < 2:
        return Interval(float(sample.mean()))
    return _student(sample.mean(), sample.var(ddof=1) / len(sample), len(sample) - 1)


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

    Over examples alone it is the percentile bootstrap, and speaks only of these very models. Over seeds as well it
    speaks of the way they were trained. Resampling a handful of seeds gives far too narrow an interval, so their
    share is computed instead: mean +- t * sqrt(v_examples + v_seeds), where v_examples is the bootstrap's variance,
    v_seeds = s^2 / n over the seeds' means, and t has Satterthwaite's degrees of freedom. Noise that belongs to one
    seed on one example is in both terms, so the interval errs on the wide side. One seed counts as examples alone.
    """
    differences = np.atleast_2d(_differences(variant, baseline))
    (seeds, examples), mean = differences.shape, float(differences.mean())
    if examples < 2:
        return Interval(mean)
    means = _resampled_means(differences.mean(0), resamples, np.random.default_rng(seed))
    if over == "examples" or seeds == 1:
        return Interval(mean, *np.quantile(means, [1 - _UPPER, _UPPER]).tolist())
    of_examples, of_seeds = means.var(), differences.mean(1).var(ddof=1) / seeds
    variance = of_examples + of_seeds
    if not variance:
        return Interval(mean, mean, mean)
    return _student(mean, variance, variance**2 / (of_examples**2 / (examples - 1) + of_seeds**2 / (seeds - 1)))


def correlation(x: ArrayLike, y: ArrayLike) -> Interval | None:
    """Pearson's r, with Fisher's tanh(atanh(r) +- 1.96 / sqrt(n - 3)). None for under three points, or a constant."""
    points = np.array([x, y], dtype=float)
    count = points.shape[1]
    if count < 3 or not np.ptp(points, axis=1).all():
        return None
    r = float(np.corrcoef(points)[0, 1])
    if count == 3 or abs(r) == 1:
        return Interval(r)
    margin = NormalDist().inv_cdf(_UPPER) / np.sqrt(count - 3)
    return Interval(r, *np.tanh(np.arctanh(r) + np.array([-margin, margin])).tolist())


def _differences(variant: ArrayLike, baseline: ArrayLike) -> NDArray:
    first, second = np.asarray(variant, dtype=float), np.asarray(baseline, dtype=float)
    if first.shape != second.shape or not first.size:
        raise ValueError(f"Paired metrics need one shape and at least one pair, not {first.shape} and {second.shape}.")
    return first - second


def _student(mean: float, variance: float, freedom: float) -> Interval:
    from scipy.special import stdtrit  # Imported late, so that `--help` does not wait for it.

    margin = stdtrit(freedom, _UPPER) * np.sqrt(variance)
    return Interval(float(mean), float(mean - margin), float(mean + margin))


def _resampled_means(values: NDArray, resamples: int, rng: np.random.Generator) -> NDArray:
    rows = max(1, _DRAWS_AT_ONCE // len(values))
    sizes = (min(rows, resamples - done) for done in range(0, resamples, rows))
    return np.concatenate([rng.choice(values, (size, len(values))).mean(1) for size in sizes])
