"""The parts of a certificate, each against a plain computation."""

import math

import numpy as np
import pytest
import torch
from torch.distributions import MultivariateNormal, Normal, kl_divergence

from pcformer import theory
from pcformer.config import load_config
from pcformer.model.transformer import Attention
from pcformer.model.vocabulary import IGNORE
from pcformer.theory.diagnostics import attention_rows, describe_heads
from pcformer.theory.losses import FlatModel, Loss, loss_of, untrained_task
from pcformer.theory.options import BoundOptions
from pcformer.theory.posterior import FINAL, SHARED, GaussianPrior, Posterior, PriorSearch, WeightPartition, grid_size
from pcformer.theory.units import Unit, rows_of, units_of
from tests.support import randomise

UNITS = [Unit("one two", "0"), Unit("a text that is longer than the context\n", "1"), Unit("three", "1")]
SMALL = {"model.width": 16, "model.layers": 2, "model.heads": 4, "model.context": 12}


def new_task(task="language", **model):
    config = load_config(overrides=SMALL | {"task": task, "model": model})
    made = untrained_task(config, [], ["0", "1"] if task == "classification" else [])
    randomise(made.model)
    return made


def layout_of(task, with_frequencies=False):
    heads = describe_heads(task.model, [rows_of(task, UNITS).batch(np.arange(3))])
    types = {row["head"]: row["type"] for row in heads}
    return WeightPartition(FlatModel(task.model, with_frequencies), task.config.model, types)


def moved(partition, prior):
    posterior, generator = Posterior(partition, prior), torch.Generator().manual_seed(0)
    for parameter in posterior.parameters():
        parameter.data = 0.1 * torch.randn(parameter.shape, generator=generator)
    return posterior


def test_the_kl_is_exact_and_its_groups_add_up():
    task = new_task("translation", kv_heads=2, bias=True, positions="learned")
    partition = layout_of(task)
    posterior = moved(partition, GaussianPrior({SHARED: 0.01, "local": 0.1, "cross": 0.03}, keep=0.8))
    q, p = (
        Normal(posterior.mean.double(), posterior.deviation.double()),
        Normal(partition.model.weights, posterior.scale),
    )
    weights = kl_divergence(q, p).sum().item()
    assert posterior.kl() == pytest.approx(weights + theory.gate_kl(posterior.keep.tolist(), 0.8), rel=1e-4)
    assert posterior.training_kl(None).item() == pytest.approx(posterior.kl(), rel=1e-4)
    assert len(partition.piece_ids) == sum(parameter.numel() for parameter in task.model.parameters())

    totals = {name: partition.totals(posterior.weight_kl(), name) for name in ("layer", "module", "head", "role")}
    assert [sum(totals[name].values()) for name in ("layer", "module")] == pytest.approx([weights] * 2, rel=1e-4)
    assert sum(totals["head"].values()) == pytest.approx(sum(totals["role"].values()))
    assert {"predictor", "memory", "positions", "cross-attention"} <= totals["module"].keys()
    assert "other" not in totals["module"]
    assert len(totals["head"]) == 3 * 2 * 4


def test_a_head_owns_the_weights_that_act_through_it():
    """With one head's output cut off, just its own query, key and value weights stop mattering."""
    task = new_task(qk_norm=False)
    partition, batch = layout_of(task), rows_of(task, UNITS).batch(np.arange(3))
    posterior = Posterior(partition, GaussianPrior({SHARED: 1e-4}, keep=0.5))
    posterior.gate_shift.data = torch.tensor([9.0 if head != "decoder.1.2" else -9.0 for head in partition.head_types])
    weights = posterior.draw(torch.Generator().manual_seed(0)).detach().requires_grad_()
    [gradient] = torch.autograd.grad(partition.model.logits(weights, batch).square().sum(), weights)
    idle, closed = (partition.totals(values == 0, "head") for values in (gradient, weights))
    assert idle == dict.fromkeys(idle, 0) | {"decoder.1.2": 3 * 4 * 16}
    assert closed == dict.fromkeys(closed, 0) | {"decoder.1.2": 4 * 16}


def test_the_markov_kl_is_that_of_the_joint_gaussian():
    partition = layout_of(new_task(layers=3))
    posterior, named = moved(partition, GaussianPrior({SHARED: 0.1}, rho=0.9)), partition.model.named

    def through_layers(vector):
        return torch.stack(
            [named(vector)[f"decoder.layers.{layer}.ffn.up.weight"][1, 2] for layer in range(3)]
        ).double()

    chain = torch.linalg.inv(torch.eye(3) - 0.9 * torch.diag(torch.ones(2), -1)).double()
    q = MultivariateNormal(0.1 * through_layers(posterior.shift), through_layers(posterior.deviation).square().diag())
    expected = kl_divergence(q, MultivariateNormal(torch.zeros(3).double(), scale_tril=0.1 * chain))
    assert through_layers(posterior.weight_kl()).sum().item() == pytest.approx(expected.item(), rel=1e-5)


def test_draws_follow_the_posterior():
    posterior = moved(layout_of(new_task()), GaussianPrior({SHARED: 0.01, "query": 0.3}))
    noise = (posterior.draw(torch.Generator().manual_seed(1)) - posterior.mean) / posterior.deviation
    assert [noise.mean().item(), noise.std().item()] == pytest.approx([0, 1], abs=0.03)


def test_fixed_positions_cost_nothing_unless_they_are_randomised():
    task = new_task()
    plain, partition, batch = (
        layout_of(task),
        layout_of(task, True),
        rows_of(task, UNITS).batch(np.arange(3)),
    )
    assert "positions" not in plain.totals(plain.model.weights, "module")
    weights, positions = partition.model.weights, partition.per_weight(lambda piece: float(piece.module == "positions"))
    torch.testing.assert_close(partition.model.logits(weights, batch), task.model.logits(batch))
    assert not torch.allclose(partition.model.logits(weights + positions, batch), task.model.logits(batch), atol=1e-3)


def test_the_grid_counts_every_choice():
    partition = layout_of(new_task())
    sizes = [
        grid_size(partition, BoundOptions(), classifies=True),
        grid_size(partition, BoundOptions(), classifies=False),
        grid_size(partition, BoundOptions(own_scales="head_type", markov=True), classifies=True),
        grid_size(partition, BoundOptions(own_scales="role"), classifies=False),
    ]
    assert sizes == [7, 35, 7**3 * 3, 7**5 * 5]


@torch.no_grad()
def test_the_risk_is_a_mean_over_units_of_token_means():
    task = new_task(dropout=0.5)
    smoothing, expected = loss_of(task, 0.1).smoothing, []
    for unit in UNITS:
        ids, losses = task.codec.encode("\n") + task.codec.encode(unit.text), []
        for place in range(1, len(ids)):
            window = torch.tensor([ids[(place - 1) // 12 * 12 : place]])
            hidden = task.model.decoder(task.model.vocabulary.embedding(window)).hidden
            losses.append(smoothing.loss(task.model.vocabulary.logits(hidden)[0, -1].softmax(-1)[ids[place]].item()))
        expected.append(np.mean(losses))
    task.model.train()
    rows, loss, partition = rows_of(task, UNITS), loss_of(task, 0.1), layout_of(task)
    exact = sum(loss(task.model.logits(b), b.targets).bounded.double() @ weights for b, weights in rows.batches())
    assert exact.item() == pytest.approx(np.mean(expected), abs=1e-5)

    sampled = np.concatenate([batch.lengths for batch in rows.sample(100, np.random.default_rng(0), 10)])
    assert np.mean(sampled == len(task.codec.encode("three"))) == pytest.approx(1 / 3, abs=0.05)
    search = PriorSearch(partition, rows, 3, loss, BoundOptions(), seed=0)
    assert search.risk(Posterior(partition, GaussianPrior({SHARED: 1e-6})), 30, FINAL) == pytest.approx(
        exact.item(), abs=0.01
    )


@pytest.mark.parametrize("task", ["classification", "translation"])
@torch.no_grad()
def test_a_units_loss_does_not_depend_on_its_batch(task):
    made = new_task(task)
    rows, loss, model = rows_of(made, UNITS), loss_of(made, 0.1), FlatModel(made.model)
    batches = map(rows.batch, [[0], [2], [0, 1, 2]])
    first, last, together = (loss(model.logits(model.weights, batch), batch.targets).surrogate for batch in batches)
    torch.testing.assert_close(torch.cat([first, last]), together[::2])


def test_what_cannot_be_scored_has_the_worst_loss():
    logits = torch.tensor([[math.nan, 0], [9, 0], [9, 0]])
    targets, smoothing = torch.tensor([0, IGNORE, 0]), theory.Smoothing(2, 0.1)
    assert Loss(smoothing, classifies=True)(logits, targets).bounded.tolist() == [1, 1, 0]
    assert Loss(smoothing)(logits[:, None], targets[:, None]).bounded.tolist() == pytest.approx([1, 1, 0], abs=1e-3)


@torch.no_grad()
def test_the_diagnostics_read_the_attention_that_the_model_uses():
    task, compared = new_task("translation", kv_heads=2), []

    def compare(module, arguments, output):
        x, ctx = arguments[:2]
        weights, visible = attention_rows(module, x, ctx)
        values = module.project_source(ctx.source_states)[1] if hasattr(module, "query") else module.project(x, ctx)[2]
        mixed = module.output((weights @ values.repeat_interleave(2, 1)).transpose(1, 2).flatten(2))
        torch.testing.assert_close(mixed[visible > 0], output[visible > 0], atol=1e-4, rtol=1e-4)
        compared.append(int((visible > 0).sum()) == int(ctx.lengths.sum()))

    for module in task.model.modules():
        if isinstance(module, Attention):
            module.register_forward_hook(compare)
    task.model.decode(rows_of(task, [Unit("ab", "cde fg"), Unit("hij klm", "n")]).batch([0, 1]))
    assert compared == [True] * 6


def test_uniform_attention_has_known_diagnostics():
    task = new_task(layers=1)
    task.model.decoder.layers[0].attention.query_key_value.weight.data.zero_()
    head, *_ = describe_heads(task.model, [rows_of(task, [Unit("xyzxy"), Unit("xyz")]).batch([0, 1])])
    keys = np.array([2, 3, 4, 5, 2, 3])
    assert [head["dispersion"], head["distance"]] == pytest.approx([keys.mean(), (keys.mean() - 1) / 2])
    assert head["dispersion_share"] == pytest.approx(1)
    assert head["concentration"] > 1e5


def test_text_is_cut_into_documents_lines_or_blocks(tmp_path):
    for number in range(16):
        (tmp_path / f"{number:02}.txt").write_text(f"file {number}\n\nalpha beta gamma\n")
    folder, file = (load_config(overrides={"data.train": path}) for path in (tmp_path, tmp_path / "00.txt"))
    assert [units_of(folder).kind("train", None), units_of(file).kind("train", None)] == ["document", "block"]
    assert len(units_of(folder).read("train", "document", 0)) == 16
    assert [unit.text for unit in units_of(file).read("train", "line", 0)] == ["file 0\n", "alpha beta gamma\n"]
    assert [unit.text for unit in units_of(file).read("train", "block", 10)] == ["file 0\n\nalpha", " beta gamma"]
