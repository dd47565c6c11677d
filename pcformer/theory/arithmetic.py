"""The arithmetic of the bounds, in float64 and natural logarithms. It needs no model and imports no torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pcformer.errors import require

__all__ = [
    "Smoothing",
    "binary_kl",
    "certificate_bound",
    "dirichlet_concentration",
    "dirichlet_kl",
    "dispersion",
    "gate_kl",
    "gaussian_kl",
    "holdout_bound",
    "kl_inverse",
    "linear_tv",
    "markov_kl",
    "naive_bound",
    "naive_kl",
    "query_bound",
    "relaxed_kl_inverse",
    "reweighted_tv",
    "shifted_bound",
    "two_level_bound",
]

MIN_UNITS = 8
"""Maurer's inequality, E exp(n kl) <= 2 sqrt(n), is proved for n >= 8."""
MONTE_CARLO_SHARE = 0.2
"""The part of a certificate's delta that pays for estimating the empirical risk from draws."""

_NORMAL_REACH = 12.0  # Beyond it the normal density holds less mass than float64 resolves.
_PINSKER_BELOW = 1e-4


def binary_kl(q: float, p: float) -> float:
    """kl(q, p) = q ln(q / p) + (1 - q) ln((1 - q) / (1 - p)), with 0 ln 0 = 0."""
    require(0 <= q <= 1 and 0 <= p <= 1, f"kl takes two probabilities, not {q} and {p}.")
    terms = (a * (math.log(a) - math.log(b)) if b else math.inf for a, b in ((q, p), (1 - q, 1 - p)) if a)
    return max(sum(terms), 0.0)


def kl_inverse(q: float, c: float) -> float:
    """The largest p in [q, 1] with kl(q, p) <= c. Bisection returns the upper end of its last interval."""
    require(0 <= q <= 1, f"A bound needs a loss from 0 to 1, not {q}; rescale the loss.")
    require(c >= 0, f"A bound's complexity must be at least 0, not {c}.")
    low, high = float(q), 1.0
    while low < (middle := (low + high) / 2) < high:
        low, high = (middle, high) if binary_kl(q, middle) <= c else (low, middle)
    return high


def relaxed_kl_inverse(q: Any, c: Any) -> Any:
    """f(q, c) = (sqrt(q + c / 2) + sqrt(c / 2))^2 >= kl_inverse(q, c), for numbers or differentiable tensors."""
    return ((q + c / 2) ** 0.5 + (c / 2) ** 0.5) ** 2


def complexity(kl: Any, n: int, delta: float) -> Any:
    """c = (KL + ln(2 sqrt(n) / delta)) / n, for a number or a tensor."""
    _check(n, delta)
    return (kl + math.log(2 * math.sqrt(n) / delta)) / n


def certificate_complexity(kl: Any, n: int, grid_size: int, delta: float) -> Any:
    """c = (KL + ln(2 sqrt(n) K / (0.8 delta))) / n, which covers any choice among K priors and losses."""
    require(grid_size >= 1, f"A grid holds at least one prior, not {grid_size}.")
    return complexity(kl, n, (1 - MONTE_CARLO_SHARE) * delta / grid_size)


def certificate_bound(risk: float, draws: int, kl: float, n: int, grid_size: int = 1, delta: float = 0.05) -> float:
    """B = kl_inverse(kl_inverse(r, ln(1 / (0.2 delta)) / N), c), where r is the mean loss of N weight draws."""
    _check(n, delta, kl)
    empirical = _mean_of_draws(risk, draws, MONTE_CARLO_SHARE * delta)
    return kl_inverse(empirical, certificate_complexity(kl, n, grid_size, delta))


def holdout_bound(loss: float, n: int, choices: int = 1, delta: float = 0.05) -> float:
    """kl_inverse(loss, ln(A / delta) / n), for the best of A models or losses chosen independently of the n units."""
    _check(n, delta)
    require(choices >= 1, f"There is at least one choice, not {choices}.")
    return kl_inverse(loss, math.log(choices / delta) / n)


def query_bound(loss: float, n: int, delta: float = 0.05) -> float:
    """kl_inverse(loss, ln(1 / delta) / n): the holdout bound, with n fresh tasks as its units."""
    return holdout_bound(loss, n, 1, delta)


def two_level_complexities(divergence: Any, summed_kl: Any, n: int, m: int, delta: float) -> tuple[Any, Any]:
    """c1 = (D + sum KL + ln(2 sqrt(nm) / e)) / (nm) and c2 = (D + ln(2 sqrt(n) / e)) / n, with e = delta / 3."""
    require(m >= 1, f"Each task needs at least one example, not {m}.")
    return complexity(divergence + summed_kl, n * m, delta / 3), complexity(divergence, n, delta / 3)


def two_level_bound(
    risk: float, draws: int, divergence: float, summed_kl: float, n: int, m: int, delta: float = 0.05
) -> float:
    """B = kl_inverse(kl_inverse(kl_inverse(r, ln(3 / delta) / N), c1), c2), on n tasks of m examples.

    The steps lead from the draws to the examples, from the examples to these tasks, and from these to new tasks.
    """
    _check(n, delta, divergence, summed_kl)
    to_these_tasks, to_new_tasks = two_level_complexities(divergence, summed_kl, n, m, delta)
    return kl_inverse(kl_inverse(_mean_of_draws(risk, draws, delta / 3), to_these_tasks), to_new_tasks)


def standard_kl(shift: Any, log_ratio: Any) -> Any:
    """KL(N(shift, e^(2 log_ratio)), N(0, 1)), for a number or for each entry of a tensor."""
    return (math.e ** (2 * log_ratio) - 1 + shift**2) / 2 - log_ratio


def gaussian_kl(shifts: Sequence[float], deviations: Sequence[float], prior_deviation: float) -> float:
    """The sum of ln(s0 / s) + (s^2 + shift^2) / (2 s0^2) - 1/2 over coordinates."""
    return markov_kl(shifts, deviations, prior_deviation, rho=0)


def markov_kl(shifts: Sequence[float], deviations: Sequence[float], prior_deviation: float, rho: float) -> float:
    """One coordinate through the layers, under the prior u[l] ~ N(rho u[l-1], s0^2). With m = s = 0 before the first:

    sum of ln(s0 / s[l]) + (s[l]^2 + rho^2 s[l-1]^2 + (m[l] - rho m[l-1])^2) / (2 s0^2) - 1/2
    """
    require(len(shifts) == len(deviations), "Each shift needs one deviation.")
    require(all(s > 0 for s in [*deviations, prior_deviation]), "Deviations must be above 0.")
    total = math.fsum(
        standard_kl((m - rho * m_before) / prior_deviation, math.log(s / prior_deviation))
        + (rho * s_before / prior_deviation) ** 2 / 2
        for m, s, m_before, s_before in zip(shifts, deviations, [0, *shifts], [0, *deviations], strict=False)
    )
    return max(total, 0.0)  # Rounding can leave it below 0, which a bound would refuse.


def gate_kl(keep: Sequence[float], prior: float) -> float:
    """The sum of kl(q, p) over heads that are each kept with probability q, and with p under the prior."""
    return math.fsum(binary_kl(q, prior) for q in keep)


@dataclass(frozen=True)
class Smoothing:
    """p' = (1 - a) p + a / V, which keeps a token's -ln p' between `lowest` and `lowest + width`."""

    vocab_size: int
    share: float

    def __post_init__(self) -> None:
        require(self.vocab_size > 1 and 0 < self.share < 1, "Smoothing needs two tokens and a share inside (0, 1).")

    @property
    def lowest(self) -> float:
        return -math.log1p(self.share / self.vocab_size - self.share)

    @property
    def width(self) -> float:
        return math.log1p((1 - self.share) * self.vocab_size / self.share)

    def loss(self, probability: Any) -> Any:
        """(-ln p' - lowest) / width, from 0 to 1, for a number or a tensor."""
        smoothed = (1 - self.share) * probability + self.share / self.vocab_size
        log = math.log(smoothed) if isinstance(smoothed, float) else smoothed.log()
        return (-log - self.lowest) / self.width

    def nats(self, loss: float) -> float:
        return self.lowest + self.width * loss


def shifted_bound(bound: float, tv: float) -> float:
    """min(1, B + TV): for a loss in [0, 1], a shift adds at most the total variation between task distributions."""
    require(0 <= bound <= 1 and 0 <= tv <= 1, f"A bound and a total variation are from 0 to 1, not {bound} and {tv}.")
    return min(1.0, bound + tv)


def linear_tv(shift: float) -> float:
    """TV between the linear family at 0 and at z: G(1 - 1/u, 1 - 1/v) - G(u - 1, v - 1).

    The slopes' variance grows by u = 1 + 4 z^2 and the intercept's by v = 1 + 25 z^2. G(x, y) is the chance that
    x chi2(2) + y chi2(1) < 2 ln u + ln v, which is where the source's density is the higher.
    """
    from scipy.integrate import quad

    require(0 <= shift <= 1e6, f"A shift must be from 0 to 1,000,000, not {shift}.")
    u, v = 1 + 4 * shift**2, 1 + 25 * shift**2
    if shift < _PINSKER_BELOW:  # The two integrals would cancel; Pinsker's sqrt(KL / 2) is an upper bound.
        return math.sqrt(2 * (u - 1) ** 2 + (v - 1) ** 2) / math.sqrt(8)
    level = 2 * math.log(u) + math.log(v)

    def mass(x: float, y: float) -> float:
        reach = min(math.sqrt(level / y), _NORMAL_REACH)
        integral, _ = quad(lambda t: math.exp(-t * t / 2) * -math.expm1(-(level - y * t * t) / (2 * x)), -reach, reach)
        return integral / math.sqrt(2 * math.pi)

    return min(1.0, mass(1 - 1 / u, 1 - 1 / v) - mass(u - 1, v - 1))


def reweighted_tv(source: Sequence[float], target: Sequence[float]) -> float:
    """Half the L1 distance between two weightings of the same kinds of task, which is at least their TV."""
    require(len(source) == len(target), f"There are {len(source)} source and {len(target)} target weights; match them.")
    for weights in source, target:
        valid = all(weight >= 0 for weight in weights) and 0 < sum(weights) < math.inf
        require(valid, f"Weights must be finite, at least 0 and not all 0, unlike {list(weights)}.")
    source_sum, target_sum = sum(source), sum(target)
    return min(1.0, math.fsum(abs(p / source_sum - q / target_sum) for p, q in zip(source, target, strict=True)) / 2)


def _mean_of_draws(mean: float, draws: int, delta: float) -> float:
    """Chernoff's upper bound on the expectation of independent draws in [0, 1]."""
    require(draws >= 1, f"A bound needs at least one draw, not {draws}.")
    return kl_inverse(mean, math.log(1 / delta) / draws)


def _check(n: int, delta: float, *divergences: float) -> None:
    require(n >= MIN_UNITS, f"A bound needs at least {MIN_UNITS} independent units, not {n}.")
    require(0 < delta < 1, f"delta must be above 0 and below 1, not {delta}.")
    require(all(value >= 0 for value in divergences), f"A divergence must be at least 0, not {divergences}.")


# The formulas from here on describe a model and guarantee nothing. None of them enters a bound.


def dispersion(row: Sequence[float]) -> float:
    """exp(-sum w ln w): the effective number of keys that a row of attention weights is spread over."""
    return math.exp(-math.fsum(weight * math.log(weight) for weight in row if weight))


def dirichlet_concentration(mean_square_sum: float, keys: int) -> float:
    """g = (1 - t) / (k t - 1), where t is the mean of sum w^2: 0 for one-hot rows, and infinite for uniform ones."""
    excess = keys * mean_square_sum - 1
    return max(1 - mean_square_sum, 0) / excess if excess > 0 else math.inf


def dirichlet_kl(concentration: float, keys: int) -> float:
    """KL to the flat Dirichlet: lgamma(kg) - k lgamma(g) - lgamma(k) + k (g - 1) (digamma(g) - digamma(kg))."""
    from scipy.special import digamma

    g, k = concentration, keys
    if not 0 < g < math.inf:
        return math.inf
    return math.lgamma(k * g) - k * math.lgamma(g) - math.lgamma(k) + k * (g - 1) * float(digamma(g) - digamma(k * g))


def naive_kl(size: int, variance: float, prior_deviation: float) -> float:
    """(size / 2) (v / s0^2 - 1 + ln(s0^2 / v)), as if a tensor's weights were draws from a posterior."""
    ratio = variance / prior_deviation**2
    return size / 2 * (ratio - 1 - math.log(ratio))


def naive_bound(risk: float, kl: float, n: int, delta: float = 0.05) -> float:
    """r + sqrt((KL + ln(2 sqrt(n) / delta)) / (2 n)). With a naive KL it is a heuristic."""
    return risk + math.sqrt((kl + math.log(2 * math.sqrt(n) / delta)) / (2 * n))
