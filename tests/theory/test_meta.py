import json
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.distributions import Normal, kl_divergence

from pcformer import UserError, theory
from pcformer.cli.main import main
from pcformer.config import load_config
from pcformer.report.page import Page
from pcformer.theory.families import Episode, chain_episodes, generated_family, grouped_family, linear_episodes
from pcformer.theory.maml import MetaLearner, initial_phi, log_density_ratio, objective
from pcformer.theory.meta import MetaOptions, meta_learn
from pcformer.theory.report import BoundReport, meta_report
from tests.support import flags, randomise

MODEL = {"model.width": 8, "model.layers": 1, "model.heads": 2, "model.context": 16}
FEW = {"bound_tasks": 8, "examples": 3, "training_tasks": 2, "inner_steps": 2}
LEARNERS = {
    "linear": MetaOptions(**FEW),
    "network": MetaOptions(**FEW, learner="network", inner_rate=0.02),
    "decoder": MetaOptions(**FEW, family="chains", order="second", inner_rate=0.05),
    "decoder, two-level": MetaOptions(**FEW, family="chains", order="second", inner_rate=0.05, bound="two_level"),
}


@pytest.fixture(autouse=True)
def _no_page(request, monkeypatch):
    if request.node.name != "test_the_linear_family":
        monkeypatch.setattr(BoundReport, "page", lambda _: Page(""))


def in_float64(options):
    family = generated_family(options, load_config(overrides=MODEL), "cpu")
    learner = family.learner
    parameters = randomise(learner.model.model).double().parameters()
    learner.model.weights = torch.nn.utils.parameters_to_vector(parameters).detach()
    episodes = [
        Episode(*(batch.map(lambda x: x.double() if x.is_floating_point() else x) for batch in episode))
        for episode in family.episodes[:2]
    ]
    return MetaLearner(learner, initial_phi(learner).requires_grad_(), options.plan()), episodes


@pytest.mark.parametrize("name", LEARNERS)
def test_the_meta_gradient_agrees_with_finite_differences(name):
    options = LEARNERS[name]
    meta, episodes = in_float64(options)

    def value(**changes):
        return objective(replace(meta, **changes), episodes, 100, options, torch.Generator().manual_seed(0)).objective

    direction = torch.randn(meta.phi.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    with torch.no_grad():
        slope = (value(phi=meta.phi + 1e-7 * direction) - value(phi=meta.phi - 1e-7 * direction)).item() / 2e-7
    plans = meta.plan, replace(meta.plan, second_order=False)
    exact, first_order = ((torch.autograd.grad(value(plan=plan), meta.phi)[0] @ direction).item() for plan in plans)
    assert exact == pytest.approx(slope, rel=1e-5)
    assert first_order != pytest.approx(slope, rel=1e-3)


@pytest.mark.parametrize("name", ["network", "decoder"])
def test_adaptation_leaves_the_meta_parameters_unchanged(name):
    meta, episodes = in_float64(LEARNERS[name])
    supports, tensors = [episode.support for episode in episodes], [meta.phi, *meta.learner.model.model.parameters()]
    before, adapted = [tensor.clone() for tensor in tensors], meta.adapt(supports)
    assert all(torch.equal(*pair) and pair[0].grad is None for pair in zip(tensors, before, strict=True))
    assert (meta.scores(adapted, supports).plain < meta.scores(meta.unadapted(2), supports).plain).all()
    with torch.no_grad():
        torch.testing.assert_close(meta.adapt(supports[1:]), adapted[1:])


def test_the_divergences_are_exact():
    meta, episodes = in_float64(LEARNERS["network"])
    meta = replace(meta, phi=meta.phi + torch.linspace(0, 0.1, len(meta.phi)))
    means, (_, start, log_prior, log_posterior) = meta.adapt([episodes[0].support]), meta.parts
    expected = kl_divergence(Normal(means, log_posterior.exp()), Normal(start, log_prior.exp())).sum(1)
    torch.testing.assert_close(meta.task_kl(means), expected)
    phi, mean, initial = torch.tensor([[0.5, 1.0], [0.45, 1.02], [0.0, 2.0]])
    ratio = (Normal(mean, 0.05).log_prob(phi) - Normal(initial, 1).log_prob(phi)).sum().item()
    assert log_density_ratio(phi, mean, initial) == pytest.approx(ratio)
    assert log_density_ratio(phi + 1, mean, initial) == 0


def test_the_families_have_their_stated_laws():
    rng = np.random.default_rng(0)
    y = torch.stack([episode.query.targets for episode in linear_episodes(rng, 3000, 10)])
    assert y.square().clamp(max=1).mean().item() == pytest.approx(0.309, abs=0.012)
    for shift, concentration in (0, 0.3), (1, 3):
        rows = []
        for support, _ in chain_episodes(rng, 30, 100, shift):
            counts = np.bincount((8 * support.inputs + support.targets).flatten(), minlength=64).reshape(8, 8)
            rows += [(row * (row - 1)).sum() / row.sum() / (row.sum() - 1) for row in counts if row.sum() > 1]
        assert np.mean(rows) == pytest.approx((concentration + 1) / (8 * concentration + 1), rel=0.1)


def meta(capsys, *arguments):
    main(["meta", "--json", *map(str, arguments)])
    return json.loads(capsys.readouterr().out)


def test_the_linear_family(tmp_path, capsys):
    options = ["--steps=40", "--rate=0.1", "--bound_tasks=1500", "--test_tasks=100", "--shifts=0.1,0.5", "--draws=2000"]
    main(["meta", *options, "--heuristics", "--out", str(tmp_path)])
    shown, result = capsys.readouterr().out, json.loads((tmp_path / "meta.json").read_text())
    two_level, query = result["bounds"]
    parts = two_level["components"]
    assert two_level["value"] == theory.two_level_bound(parts["empirical_loss"], 2000, 0, parts["summed_kl"], 1500, 100)
    assert query["value"] < two_level["value"] < 0.25
    for target in result["targets"]:
        assert target["bound"]["value"] == two_level["value"] + theory.linear_tv(target["shift"])
        assert target["measured"]["randomised"] < min(target["bound"]["value"], target["measured"]["before_adaptation"])
    assert [target["bound"]["informative"] for target in result["targets"]] == [True, False]
    for text in shown, (tmp_path / "report.html").read_text():
        assert all(word in text for word in ("vacuous", "(diagnostic)", "(heuristic)"))
    drawn = [row[2] for row in next(meta_report(result).figures()).rows() if row[0] == "measured, randomised"]
    assert drawn == [target["measured"]["randomised"] for target in result["targets"]]


def test_a_hyper_posterior_is_paid_for_and_has_no_query_bound(tmp_path):
    options = MetaOptions(
        steps=3, bound_tasks=20, test_tasks=5, draws=10, hyper_posterior=True, shift_noise=True, shifts=[0.1]
    )
    result = meta_learn(tmp_path, options)
    [two_level] = result["bounds"]
    assert two_level["components"]["divergence"] > 9  # Each of the 9 coordinates costs about ln 20 - 1/2.
    assert result["targets"][0]["bound"]["value"] == 1


def test_the_heuristic_objective_keeps_its_deviations(tmp_path):
    meta_learn(tmp_path, MetaOptions(**FEW, steps=3, test_tasks=2, draws=5, heuristic_objective=True))
    saved = load_file(tmp_path / "meta.safetensors")
    assert [*saved["prior_deviation"], *saved["posterior_deviation"]] == pytest.approx([1] * 3 + [0.1] * 3)


def test_a_learner_that_diverges_gets_no_bound(tmp_path, capsys):
    result = meta(
        capsys, *flags(FEW), "--inner_rate=1e30", "--steps=2", "--test_tasks=2", "--draws=5", "--out", tmp_path
    )
    assert [claim["value"] for claim in result["bounds"]] == [1, 1]


def test_token_chains_under_a_mixture(tmp_path, capsys):
    options = ["--family=chains", "--steps=1", "--test_tasks=1", "--shifts=0.1", "--out", tmp_path]
    result = meta(capsys, *flags(FEW | MODEL), *options)
    [query], [target] = result["bounds"], result["targets"]
    assert query["value"] == theory.Smoothing(8, 0.1).nats(theory.query_bound(query["components"]["empirical_loss"], 8))
    assert target["bound"]["loss"] == min(1, query["loss"] + 0.1)


def grouped(path, groups, rows=3):
    rng = random.Random(0)
    texts = [(group, f"{chr(0x3B1 + group) * 3} {rng.random():.4}") for _ in range(rows) for group in range(groups)]
    path.write_text("group,text,label,en,de\n" + "".join(f"{g},{t},{g % 2},{t},{t}\n" for g, t in texts), "utf-8")
    return path


@pytest.mark.parametrize("task", ["classification", "language", "translation"])
def test_users_groups(tmp_path, capsys, task):
    data = {"task": task, "data.train": grouped(tmp_path / "a.csv", 10), "data.test": grouped(tmp_path / "b.csv", 1)}
    options = ["--family=groups", "--examples=2", "--steps=1", "--inner_steps=1", "--out", tmp_path / "out"]
    result = meta(capsys, *flags(MODEL | data), *options, "--source_weights=1,1", "--target_weights=3,2")
    [query], [target] = result["bounds"], result["targets"]
    assert (query["components"]["n"], query["conditional"]) == (8, False)
    assert target["bound"]["loss"] == pytest.approx(min(1, query["loss"] + 0.1))
    assert "conditional" in target["bound"]["verdict"]


def test_an_unknown_class_in_the_target_groups_is_refused(tmp_path):
    target = grouped(tmp_path / "b.csv", 1)
    target.write_text(target.read_text("utf-8") + "0,new,2,new,new\n", "utf-8")
    data = {"task": "classification", "data.train": grouped(tmp_path / "a.csv", 10), "data.test": target}
    with pytest.raises(UserError, match="has the label 2"):
        grouped_family(MetaOptions(family="groups", examples=2), load_config(overrides=MODEL | data), "cpu")


def test_neither_tokenizer_nor_training_sees_the_groups_of_the_bound(tmp_path):
    config = load_config(overrides=MODEL | {"data.train": grouped(tmp_path / "a.csv", 11)})
    family = grouped_family(MetaOptions(family="groups", examples=2), config, "cpu")

    def letters(episodes):
        return {family.codec.decode(e.support.targets[0].clamp(min=1).tolist())[0] for e in episodes}

    trained_on, bounded = letters(family.training(np.random.default_rng(0), 30)), letters(family.episodes)
    assert (len(trained_on), len(bounded), trained_on & bounded) == (3, 8, set())
    assert {letter for letter in trained_on | bounded if len(family.codec.encode(letter)) == 1} == trained_on


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--bound_tasks=7"], "at least 8"),
        (["--tv=0.1"], "needs --family groups"),
        (["--model.width=8"], "does not apply"),
        (["--bound=query", "--hyper_posterior"], "need --bound two_level"),
        (["--family=chains", "--shifts=2"], "from 0 to 1"),
        (["--family=chains", "--model.context=8"], "raise model.context"),
        (["--family=chains", "--model.pretrained=gpt2"], "leave out model.pretrained"),
        (["--family=groups"], "set data.train"),
        (["--family=groups", "--data.train=TABLE"], "lower --examples"),
        (["--family=groups", "--data.train=TABLE", "--examples=2"], "add groups"),
        (["--family=groups", "--data.train=TABLE", "--group_column=user"], "no column user"),
        (["--family=groups", "--source_weights=1,1"], "target weights"),
    ],
)
def test_mistakes_are_named(tmp_path, capsys, arguments, message):
    table = grouped(tmp_path / "a.csv", 8)
    with pytest.raises(SystemExit, match="2"):
        meta(capsys, "--out", tmp_path / "out", *(word.replace("TABLE", str(table)) for word in arguments))
    assert message in capsys.readouterr().err
