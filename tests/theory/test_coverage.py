"""Each bound against a risk that is known, over many data sets. Beside each stands a wrong bound that is caught."""

import numpy as np
import torch
from scipy import stats
from torch import nn

from pcformer import theory
from pcformer.config import ModelConfig
from pcformer.data.batches import Batch
from pcformer.theory.families import Regressor, linear_episodes
from pcformer.theory.losses import FlatModel, Loss
from pcformer.theory.maml import HYPER_DEVIATION, MetaLearner, log_density_ratio, measure
from pcformer.theory.options import BoundOptions, MetaOptions
from pcformer.theory.posterior import FINAL, SHARED, GaussianPrior, Posterior, PriorSearch, WeightPartition
from pcformer.theory.units import Rows

REPETITIONS, DELTA = 200, 0.05


def failure_rate(bounds, risks):
    assert len(bounds) == REPETITIONS
    return np.mean(np.array(bounds) < risks)


def test_the_holdout_bound_holds_for_the_best_of_five():
    losses = np.random.default_rng(0).binomial(400, 0.3, (REPETITIONS, 5)).min(1) / 400
    assert failure_rate([theory.holdout_bound(loss, 400, 5) for loss in losses], 0.3) <= DELTA
    assert failure_rate([loss + 0.03 for loss in losses], 0.3) > DELTA


def test_the_chance_that_the_holdout_bound_fails_is_exactly_known_and_below_delta():
    bounds = np.array([theory.holdout_bound(errors / 50, 50) for errors in range(51)])
    # The chance is highest for a risk just above one of the values that the bound can take.
    worst = max(stats.binom.cdf(errors, 50, bound) for errors, bound in enumerate(bounds[:-1]))
    assert 0.99 * DELTA < worst <= DELTA + 1e-12


class Linear(nn.Linear):
    def logits(self, batch):
        return nn.functional.pad(self(batch.inputs), (1, 0))


def test_the_certificate_holds_for_a_posterior_that_has_memorised_noise():
    """The labels are coin flips, so every classifier's risk is 1/2."""
    rng, n, draws = np.random.default_rng(0), 80, 25
    partition = WeightPartition(FlatModel(Linear(2 * n, 1, bias=False)), ModelConfig(), {})
    partition.model.weights.zero_()
    posterior, options, bounds, without_kl = (
        Posterior(partition, GaussianPrior({SHARED: 0.1})),
        BoundOptions(draws=draws),
        [],
        [],
    )
    for seed in range(REPETITIONS):
        x, y = torch.from_numpy(rng.normal(size=(n, 2 * n))).float(), torch.from_numpy(rng.integers(2, size=n))
        rows = Rows(np.full(n, 1 / n), np.ones(n), lambda chosen, x=x, y=y: Batch(x[chosen], y[chosen]))
        search = PriorSearch(partition, rows, n, Loss(theory.Smoothing(2, 0.01), classifies=True), options, seed)
        posterior.shift.data = 2 * torch.linalg.lstsq(x, 20.0 * (2 * y[:, None] - 1), driver="gels").solution[:, 0]
        risk = search.risk(posterior, draws, FINAL)
        bounds.append(search.bound(risk, posterior.kl()))
        without_kl.append(search.bound(risk, 0))
    assert failure_rate(bounds, 0.5) <= DELTA
    assert failure_rate(without_kl, 0.5) > 0.5


def test_the_certificate_holds_where_it_is_nearly_tight():
    """The best of 1,000 classifiers that each have risk 0.3, under a uniform prior."""
    rng, n, draws = np.random.default_rng(0), 2000, 100_000
    risks = rng.binomial(draws, rng.binomial(n, 0.3, (REPETITIONS, 1000)).min(1) / n) / draws
    bounds = [theory.certificate_bound(risk, draws, np.log(1000), n) for risk in risks]
    assert failure_rate(bounds, 0.3) <= DELTA
    assert np.mean(bounds) < 0.34
    assert failure_rate([theory.holdout_bound(risk, n) for risk in risks], 0.3) > 0.5


def true_risk(rng, start, deviation, m, shift=0.0, tasks=4000):
    """The linear learner written out. Given the weights, its residual is normal, and the loss has a closed form."""
    truth = rng.normal(0, np.sqrt([0.25 + shift**2, 0.25 + shift**2, 0.01 + 0.25 * shift**2]), (tasks, 3))
    x = np.concatenate([rng.normal(size=(tasks, m, 2)), np.ones((tasks, m, 1))], -1)
    y, weights = (x @ truth[..., None])[..., 0] + rng.normal(0, 0.1, (tasks, m)), np.tile(start, (tasks, 1))
    for _ in range(5):
        weights -= 0.2 * 2 / m * (((x @ weights[..., None])[..., 0] - y)[:, None] @ x)[:, 0]
    miss = weights + deviation * rng.normal(size=(tasks, 3)) - truth
    mean, spread = miss[:, 2], np.sqrt(miss[:, 0] ** 2 + miss[:, 1] ** 2 + 0.01)
    low, high = (-1 - mean) / spread, (1 - mean) / spread
    inside, pdf = stats.norm.cdf(high) - stats.norm.cdf(low), stats.norm.pdf
    squares = (mean**2 + spread**2) * inside + spread * ((mean - 1) * pdf(low) - (mean + 1) * pdf(high))
    return (squares + 1 - inside).mean()


def test_the_meta_bounds_hold_at_the_source_and_under_shift():
    rng, generator, n, m, draws = np.random.default_rng(0), torch.Generator().manual_seed(0), 50, 4, 200
    phi = torch.tensor([0, 0, 0, *np.log([0.4] * 3), *np.log([0.1] * 3)]).float()
    meta = MetaLearner(Regressor([]), phi, MetaOptions(examples=m).plan())
    found = [measure(meta, linear_episodes(rng, n, m), rng, generator, draws) for _ in range(REPETITIONS)]
    adapted, randomised = true_risk(rng, np.zeros(3), 0, m), true_risk(rng, np.zeros(3), 0.1, m)
    assert abs(np.mean([one.after for one in found]) - adapted) < 0.01
    assert abs(np.mean([one.randomised for one in found]) - randomised) < 0.01

    two_level = [theory.two_level_bound(one.support_risk, draws, 0, n * one.kl, n, m) for one in found]
    assert failure_rate(two_level, randomised) <= DELTA
    assert failure_rate([theory.query_bound(one.support_risk, draws) for one in found], randomised) > DELTA

    query, shifted = [theory.query_bound(one.after, n) for one in found], true_risk(rng, np.zeros(3), 0, m, shift=1.5)
    assert failure_rate(query, adapted) <= DELTA
    assert failure_rate([theory.shifted_bound(bound, theory.linear_tv(1.5)) for bound in query], shifted) <= DELTA
    assert failure_rate(query, shifted) > DELTA


def test_the_two_level_bound_holds_for_one_draw_from_a_hyper_posterior():
    """A task's examples all share its coin flip, and phi guesses it by the sign of one coordinate: the risk is 1/2.

    Tasks are numbered, and the hyper-posterior has learnt the flips of those that it was trained on.
    """
    generator, n, bounds, without_divergence = torch.Generator().manual_seed(0), 40, [], []
    for _ in range(REPETITIONS):
        flips = torch.randn(n, generator=generator).sign()
        phi = 0.1 * flips + HYPER_DEVIATION * torch.randn(n, generator=generator)
        risk, divergence = (phi.sign() != flips).double().mean().item(), log_density_ratio(phi, 0.1 * flips, 0 * flips)
        bounds.append(theory.two_level_bound(risk, 10**6, divergence, 0, n, 1000))
        without_divergence.append(theory.two_level_bound(risk, 10**6, 0, 0, n, 1000))
    assert failure_rate(bounds, 0.5) <= DELTA
    assert failure_rate(without_divergence, 0.5) > 0.5
