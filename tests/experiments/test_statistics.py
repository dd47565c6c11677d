import numpy as np
import pytest
from scipy import stats

from pcformer.experiments.statistics import Interval, correlation, paired_bootstrap, paired_t


def coverage(intervals, truth):
    return np.mean([interval.low <= truth <= interval.high for interval in intervals])


def test_paired_t_and_correlation_agree_with_scipy():
    x, y = np.random.default_rng(0).normal(size=(2, 7))
    interval, r = paired_t(x, y), correlation(x, y)
    assert (interval.low, interval.high) == pytest.approx(stats.ttest_rel(x, y).confidence_interval())
    assert (r.mean, r.low, r.high) == pytest.approx(
        (stats.pearsonr(x, y)[0], *stats.pearsonr(x, y).confidence_interval())
    )


@pytest.mark.parametrize("seeds", [2, 3, 10])
def test_paired_t_covers_the_truth_whatever_the_pairs_share(seeds):
    rng = np.random.default_rng(seeds)
    shared, own = rng.normal(0, 10, (2000, seeds)), rng.normal(0, 1, (2, 2000, seeds))
    assert coverage(map(paired_t, shared + own[0] + 0.3, shared + own[1]), 0.3) == pytest.approx(0.95, abs=0.015)


def test_bootstrap_over_examples_covers_a_difference_in_accuracy():
    rng = np.random.default_rng(0)
    difficulty = rng.random((400, 200))
    variant = difficulty + rng.uniform(-0.2, 0.2, difficulty.shape) < 0.75
    intervals = [paired_bootstrap(a, b, resamples=400) for a, b in zip(variant, difficulty < 0.7, strict=True)]
    assert coverage(intervals, 0.05) == pytest.approx(0.95, abs=0.03)


@pytest.mark.parametrize(("seeds", "seed_spread"), [(2, 0.3), (2, 1), (3, 0.2), (5, 0)])
def test_an_interval_over_seeds_and_examples_covers_both(seeds, seed_spread):
    rng = np.random.default_rng(0)
    shapes = {(300, seeds, 1): seed_spread, (300, 1, 100): 1, (300, seeds, 100): 0.5}
    trials = 0.3 + sum(rng.normal(0, spread, shape) for shape, spread in shapes.items())
    examples = [paired_bootstrap(trial, 0 * trial, "examples", resamples=200) for trial in trials]
    both = [one.over_seeds(trial.mean(1)) for one, trial in zip(examples, trials, strict=True)]
    assert both[0] == paired_bootstrap(trials[0], 0 * trials[0], resamples=200)
    assert 0.925 <= coverage(both, 0.3) < 0.995
    assert coverage(examples, 0.3) < 0.88 or not seed_spread


def test_a_difference_of_rates_stays_between_minus_one_and_one():
    variant, baseline = (np.arange(20) < np.array(counts)[:, None] for counts in ([2, 14], [12, 9]))
    assert paired_t(variant.mean(1), baseline.mean(1)).low < -1
    assert paired_bootstrap(variant, baseline) == Interval(pytest.approx(-0.125), -1, 1)


def test_tuning_on_the_first_seed_costs_little_coverage():
    """The worst case for reusing a tuning run: four rates that are all equally good, against one clear best."""
    rng = np.random.default_rng(0)
    variant, baseline = rng.normal(size=(2, 2000, 3))
    variant[:, 0] = rng.normal(size=(2000, 4)).min(1)
    assert coverage(map(paired_t, variant, baseline), 0) > 0.93


def test_too_little_gives_no_interval():
    assert paired_t([2], [1]) == paired_bootstrap([2], [1]) == Interval(1)
    assert correlation([1, 2], [1, 2]) is None
    assert correlation([1, 2, 3], [1, 1, 1]) is None
    assert [Interval(1).sign, Interval(1, 0, 2).sign, Interval(2, 1, 3).sign, Interval(-2, -3, -1).sign] == [
        0,
        0,
        1,
        -1,
    ]
    with pytest.raises(ValueError, match="one shape"):
        paired_t([1, 2, 3], [1])
