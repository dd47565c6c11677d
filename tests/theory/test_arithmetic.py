import math
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import rel_entr

from pcformer import UserError, theory

ROW = [0.5, 0.25, 0.125, 0.125]
SMOOTHING = theory.Smoothing(8000, 0.1)


@pytest.mark.parametrize(
    ("value", "reference"),
    [
        (theory.kl_inverse(0.1, 0.05), 0.220078601),
        (theory.kl_inverse(0, 0.01), 0.009950166),
        (theory.certificate_bound(0.08, draws=10000, kl=150, n=20000, grid_size=7), 0.128880999),
        (theory.holdout_bound(0.12, n=1000), 0.146653316),
        (theory.gaussian_kl([0.3, -0.1], [0.05, 0.08], 0.1), 5.361290732),
        (theory.markov_kl([0.2, 0.1, -0.1], [0.05, 0.1, 0.08], 0.1, rho=0.5), 3.64254073),
        (SMOOTHING.lowest, 0.105346627),
        (SMOOTHING.width, 11.1844353),
        (SMOOTHING.loss(0.02), 0.349713024),
        (theory.gate_kl([0.9, 0.2], 0.5), 0.560808964),
        (theory.dispersion(ROW), 3.36358566),
        (theory.dirichlet_concentration(sum(w * w for w in ROW), 4), 1.75),
        (theory.dirichlet_kl(1.75, 4), 0.249160582),
        (theory.linear_tv(0.1), 0.056248683),
        (theory.linear_tv(0.3), 0.303257923),
        (theory.linear_tv(0.8), 0.707335858),
        (theory.two_level_bound(0.03, draws=10000, divergence=25, summed_kl=8000, n=2000, m=100), 0.17948767),
        (theory.naive_bound(0.1, 120000, 10000), 2.54957439),
    ],
)
def test_reference_values(value, reference):
    assert value == pytest.approx(reference, abs=1e-6)


@given(st.floats(0, 0.99), st.floats(1e-6, 0.2))
def test_the_inverse_errs_upwards_and_stays_below_its_relaxation(q, c):
    p = theory.kl_inverse(q, c)
    assert q <= p <= theory.relaxed_kl_inverse(q, c)
    assert theory.binary_kl(q, p) > c
    assert rel_entr([q, 1 - q], [p - 1e-9, 1 - p + 1e-9]).sum() < c


def test_the_ends_of_the_ranges():
    assert theory.kl_inverse(1, 0) == theory.kl_inverse(0.2, math.inf) == 1
    assert theory.certificate_bound(0, 100, math.inf, 100) == 1
    assert [SMOOTHING.loss(1), SMOOTHING.loss(0)] == pytest.approx([0, 1])
    assert theory.dirichlet_concentration(1, 4) == 0
    assert theory.dirichlet_concentration(0.25, 4) == theory.dirichlet_kl(0, 4) == math.inf
    assert theory.linear_tv(0) == 0
    assert theory.linear_tv(1.01e-4) < theory.linear_tv(0.99e-4) < 1e-6  # Below 1e-4 it is an upper limit.
    assert theory.shifted_bound(0.4, 0.7) == 1
    assert theory.reweighted_tv([1, 1], [0.7, 0.3]) == pytest.approx(0.2)


def test_rounding_never_makes_a_divergence_negative():
    for factor in 1 + np.linspace(-1e-9, 1e-9, 20):
        assert 0 <= theory.gaussian_kl([0], [0.1 * factor], 0.1) < 1e-15
        assert 0 <= theory.gate_kl([0.3 * factor], 0.3) < 1e-15


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (theory.kl_inverse, (1.1, 0.1)),
        (theory.kl_inverse, (math.nan, 0.1)),
        (theory.kl_inverse, (0.1, math.nan)),
        (theory.holdout_bound, (0.1, 7)),
        (theory.holdout_bound, (0.1, 100, 1, 1.0)),
        (theory.query_bound, (-0.1, 100)),
        (theory.certificate_bound, (0.1, 100, -1, 100)),
        (theory.certificate_bound, (0.1, 0, 1, 100)),
        (theory.certificate_bound, (0.1, 100, 1, 7)),
        (theory.two_level_bound, (0.1, 100, 0, 1, 7, 100)),
        (theory.gaussian_kl, ([0.0], [0.0], 1)),
        (theory.reweighted_tv, ([1, 1], [1])),
        (theory.reweighted_tv, ([1, -1], [1, 1])),
    ],
)
def test_what_no_bound_covers_is_refused(function, arguments):
    with pytest.raises(UserError):
        function(*arguments)


@pytest.mark.parametrize("z", [0.05, 1.0, 30.0])
def test_total_variation_against_sampled_density_ratios(z):
    source, target = np.sqrt([0.25, 0.25, 0.01]), np.sqrt([0.25 + z**2, 0.25 + z**2, 0.01 + 0.25 * z**2])
    tasks = np.random.default_rng(0).normal(0, source, (100_000, 3))
    ratios = np.exp((stats.norm.logpdf(tasks, 0, target) - stats.norm.logpdf(tasks, 0, source)).sum(1))
    assert theory.linear_tv(z) == pytest.approx((1 - ratios).clip(min=0).mean(), abs=2e-3)


def test_the_arithmetic_and_the_commands_help_need_no_torch():
    code = "import sys, pcformer.theory, pcformer.cli.analysis; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
