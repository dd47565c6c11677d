from dataclasses import astuple

import numpy as np
import pytest
import torch

import pcformer
from pcformer.robustness import Options, compare_damage
from pcformer.robustness.attacks import Trial, Typos, worst_case
from pcformer.robustness.checks import check_model, check_trials
from pcformer.robustness.detection import _read, area_under_curve, detect
from pcformer.robustness.gradients import PGD
from pcformer.robustness.results import mean_over_seeds, share_interval
from pcformer.robustness.victims.base import Attempt, Case, Outcome
from pcformer.robustness.victims.classification import Accuracy, RunClassifier
from tests.robustness.reviews import random_classifier, reviews

CASES = [Case(*row) for row in reviews(12, 1)]


def failures(victim, cases=CASES, attacks=()):
    options = Options(steps=5)
    return [check.name for check in check_model(victim, cases, [*attacks, PGD(options)], options) if not check.passed]


def own_answers(task):
    texts = [case.text for case in CASES]
    return list(map(Case, texts, task.classify(texts)))


def trial(name, budget, fooled, count=30):
    right, wrong = Outcome("a", "", 1.0, 1.0), Outcome(name, "", -1.0, 0.0)
    return Trial(name, budget, [Attempt("", right, wrong if number in fooled else right) for number in range(count)])


def test_an_honest_model_passes(victims):
    assert failures(victims["predictive"], attacks=[Typos(Options())]) == []


def test_a_model_that_rounds_its_input_is_flagged(runs):
    task = pcformer.load(runs["predictive"], "cpu")
    task.model.decoder.register_forward_pre_hook(lambda _, inputs: ((inputs[0] * 64).round() / 64, *inputs[1:]))
    assert {"pgd beats random noise", "gradients match finite differences"} <= set(failures(RunClassifier(task)))


def test_a_detached_error_is_flagged():
    task = random_classifier()
    for path in task.model.decoder.error_paths:
        path.register_forward_hook(lambda _, __, trace: trace._replace(signal=trace.signal.detach()))
    assert "gradients match finite differences" in failures(RunClassifier(task), own_answers(task))


@pytest.mark.parametrize("setting", [{"model.predictive.precision": True}, {"model.drift.gain": 3.0}])
def test_our_own_settings_hide_no_gradient(setting):
    task = random_classifier(setting)
    task.model.double().decoder.control_drift(task.config.model.drift)
    victim = RunClassifier(task)
    batch = victim.collate(victim.encode([Case("the film is fine", "0")]))
    assert torch.autograd.gradcheck(
        lambda x: victim.score(batch, x), victim.embed(batch).requires_grad_(), fast_mode=True
    )


def test_an_attack_that_ignores_its_budget_is_flagged(victims):
    class Careless(Typos):
        def perturbed(self, words, share):
            return super().perturbed(words, 1)

    assert failures(victims["plain"], attacks=[Careless(Options())]) == ["a budget of 0 changes nothing"]


def test_falling_success_and_a_weak_hotflip_are_flagged():
    def passed(*trials):
        return [check.passed for check in check_trials(trials, Accuracy())][1:]

    assert passed(trial("pgd", 0.1, range(20)), trial("pgd", 0.2, range(5))) == [False, None]
    assert passed(trial("pgd", 0.1, range(20)), trial("pgd", 0.2, range(19))) == [True, None]
    assert passed(trial("typos", 0.1, range(20)), trial("hotflip", 0.1, range(5))) == [None, False]


def test_the_worst_case_is_the_union_within_the_budget():
    trials = [trial("a", 0.1, [0, 1]), trial("a", 0.2, [1, 2]), trial("b", 0.1, [1, 3]), trial("b", 0.2, [4])]
    assert [Accuracy().damage(worst.attempts) for worst in worst_case(trials)] == [3 / 30, 5 / 30]


def test_the_area_under_the_curve_counts_pairs():
    positives, negatives = np.random.default_rng(0).integers(5, size=(2, 20))
    wins = [(a > b) + (a == b) / 2 for a in positives for b in negatives[:13]]
    assert area_under_curve(positives, negatives[:13]) == pytest.approx(np.mean(wins))
    assert area_under_curve([], negatives) is None


def test_detection_points_at_the_edited_word():
    victim = RunClassifier(random_classifier())
    clean, changed = (Outcome(text, "", 0, 0) for text in ("the film is fine", "the film limp fine"))
    rows = {row["signal"]: row for row in detect(victim, Trial("x", 0.25, [Attempt("0", clean, changed)] * 3), {})}
    assert rows["unigram surprisal"]["inputs"] == rows["unigram surprisal"]["positions"] == 1
    errors = victim.model.decode(victim.task.batch([changed.text])).squared_errors().mean(0)[0, 1:]
    assert rows["prediction error"]["positions"] == pytest.approx((errors[2] > errors).sum().item() / 3)


def simulated(rng, rate, seeds, examples=150):
    right = rng.random((seeds, examples)) < 0.8
    return np.stack([right & (rng.random((seeds, examples)) < rate), right], -1).astype(float)


@pytest.mark.parametrize(("seeds", "power"), [(1, 0.6), (3, 0.4), (5, 0.95)])
def test_intervals_cover_the_true_difference(seeds, power):
    rng = np.random.default_rng(seeds)
    found = [compare_damage(simulated(rng, 0.42, seeds), simulated(rng, 0.6, seeds)) for _ in range(60)]
    assert np.mean([one["low"] < -0.18 < one["high"] for one in found]) >= 0.88
    assert np.mean([one["relative_low"] < -0.3 < one["relative_high"] for one in found]) >= 0.88
    assert np.mean([one["verdict"] == "more robust" for one in found]) > power


def test_intervals_of_rates_stay_possible():
    variant, baseline = (np.arange(20) < np.array(counts)[:, None] for counts in ([2, 14], [12, 9]))
    found = compare_damage(*(np.stack([side, np.ones_like(side)], -1) for side in (variant, baseline)))
    assert (found["low"], found["high"], found["relative_low"]) == (-1, 1, -1)


@pytest.mark.parametrize("seeds", [2, 4])
def test_the_interval_of_a_model_covers_its_seeds(seeds):
    """Each seed's true success rate is drawn around 0.5."""
    rng, covered = np.random.default_rng(seeds), []
    wilson = {hits: astuple(share_interval(np.arange(60) < hits)) for hits in range(61)}
    for counts in rng.binomial(60, rng.uniform(0.2, 0.8, (300, seeds))):
        names = "success_rate", "success_rate_low", "success_rate_high"
        _, low, high = mean_over_seeds([dict(zip(names, wilson[hits], strict=True)) for hits in counts]).values()
        covered.append(0 <= low < 0.5 < high <= 1)
    assert np.mean(covered) >= 0.93


def test_verdicts():
    rng = np.random.default_rng(0)
    weak, strong = simulated(rng, 0.9, 1), simulated(rng, 0.1, 1)
    found = compare_damage(weak, strong)
    assert found["verdict"] == "less robust"
    assert found["mean"] == pytest.approx(np.divide(*weak[0].sum(0)) - np.divide(*strong[0].sum(0)))
    assert compare_damage(weak, weak)["verdict"] == "no clear difference"
    assert compare_damage(weak[:, :5], strong[:, :5])["verdict"] == "no clear difference"
    assert compare_damage(weak, 0 * strong)["mean"] is None


def test_detection_averages_only_the_layers_that_predicted():
    task = random_classifier({"model.layers": 2, "model.predictive.horizon": 3})
    [reading] = _read(RunClassifier(task), ["0"], [Outcome("the film is fine", "", 0, 0)])
    near, far = task.model.decode(task.batch(["the film is fine"])).squared_errors()[:, 0, 1:].tolist()
    expected = [*near[:2], *((a + b) / 2 for a, b in zip(near[2:], far[2:], strict=True))]
    assert reading.signals["prediction error"] == pytest.approx(expected)


@pytest.mark.parametrize(("fooled", "verdict"), [(5, "no clear difference"), (6, "more robust")])
def test_a_verdict_needs_the_differing_examples_that_mcnemars_test_does(fooled, verdict):
    never, sometimes = (np.stack([np.arange(100) < count, np.ones(100)], 1)[None] for count in (0, fooled))
    assert compare_damage(never, sometimes)["verdict"] == verdict
