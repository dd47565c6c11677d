"""Prepares a long, noisy curve for drawing: gaps, a moving average, and downsampling that keeps spikes."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Values = Sequence[float | None] | NDArray

BUCKETS = 400
FEWEST_SMOOTHED = 50
"""A shorter curve is its own moving average."""


def numbers(values: Values | Sequence[Values]) -> NDArray:
    """Floats, with NaN for whatever cannot be drawn."""
    array = np.array(values, dtype=float)
    return np.where(np.isfinite(array), array, np.nan)


def smoothed(y: NDArray, at: NDArray) -> NDArray:
    """For each i in `at`, the mean of y[i - r ... i + r] with r = min(i / 8, n / 50). Gaps stay gaps.

    The window is centred, so the curve does not lag, and starts narrow, so the steep first steps keep their shape.
    Each is summed afresh: a running sum would lose its digits to one huge spike.
    """
    known, terms = ~np.isnan(y), np.nan_to_num(y)
    radii = np.minimum(at // 8, len(y) // FEWEST_SMOOTHED)
    windows = map(slice, at - radii, at + radii + 1)
    means = [terms[window].sum() / max(np.count_nonzero(known[window]), 1) for window in windows]
    return np.where(known[at], means, np.nan)


def outline(y: NDArray, log_x: bool = False) -> NDArray:
    """The indices worth drawing: both ends, and the lowest and highest point of each bucket, so no spike is lost."""
    if len(y) <= 2 * BUCKETS:
        return np.arange(len(y))
    spacing = np.geomspace if log_x else np.linspace
    edges = np.unique(spacing(1, len(y) + 1, BUCKETS + 1).round().astype(int) - 1)
    lows, highs = np.nan_to_num(y, nan=np.inf), np.nan_to_num(y, nan=-np.inf)
    extremes = [(a + lows[a:b].argmin(), a + highs[a:b].argmax()) for a, b in pairwise(edges)]
    return np.union1d(extremes, [0, len(y) - 1])
