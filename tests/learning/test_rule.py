"""The rule on every task's model."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pcformer import Config, ModelConfig, PredictiveDecoderLayer, UserError
from pcformer.data.batches import Batch
from pcformer.learning import Backprop, Nudge, learning_rule
from pcformer.model.vocabulary import IGNORE
from pcformer.tasks.classification import Classifier
from pcformer.tasks.model import TokenModel, objective
from pcformer.tasks.translation_model import TranslationModel
from tests.support import model_configs, randomise

SMALL = ModelConfig(width=16, heads=2, layers=3, context=16)


def build(shape=SMALL, task="language", **learning):
    torch.manual_seed(0)
    config = Config(model=shape, learning={"rule": "pc", **learning})
    ids, lengths = torch.randint(11, (3, 4, 9)), torch.tensor([9, 4, 7, 9])
    batch = Batch(ids[0], ids[1].masked_fill(torch.arange(9) >= lengths[:, None], IGNORE), lengths)
    if task == "translation":
        model, batch = TranslationModel(config, 11, PredictiveDecoderLayer), Batch(*batch[:3], ids[2], lengths.flip(0))
    elif task == "classification":
        config.model = replace(shape, defence={"language": 0.5})
        model, batch = Classifier(config, 11, 3, PredictiveDecoderLayer), batch._replace(targets=ids[1, :, 0] % 3)
    else:
        model = TokenModel(config, 11, PredictiveDecoderLayer)
    return learning_rule(config, model), randomise(model).double().train(), batch


def step(rule, model, *batches, counts=None):
    """The objective's terms, and the gradients by name."""
    torch.manual_seed(1)
    model.zero_grad()
    counts, beta = counts or model.counts(batches[0]), 0 if model.decoder.output_errors else 0.3
    for batch in batches:
        terms = rule(model, batch, lambda losses: objective(losses, counts, beta, 0.1))
        terms.loss.backward()
    rule.end_step(lambda sums: sums)
    return terms, {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()}


@settings(max_examples=30)
@given(
    shape=model_configs,
    task=st.sampled_from(["language", "translation", "classification"]),
    solver=st.sampled_from(["errors", "local"]),
    relative=st.booleans(),
)
def test_as_the_nudge_vanishes_it_is_backprop(shape, task, solver, relative):
    shape = replace(shape, dropout=0.2, positions="relative" if relative else shape.positions)
    rule, model, batch = build(shape, task, solver=solver)
    rule.nudge = Nudge(size=1e-13)
    torch.testing.assert_close(
        step(rule, model, batch), step(Backprop(), model, batch), check_dtype=False, atol=1e-5, rtol=1e-5
    )


@pytest.mark.parametrize("kind", ["plain", "strong", "predictive"])
@pytest.mark.parametrize("iterations", [1, 2, 3])
def test_with_local_a_change_of_target_reaches_the_weights_of_exactly_the_last_k_layers(kind, iterations):
    rule, model, batch = build(replace(SMALL, kind=kind, layers=4), solver="local", iterations=iterations)
    found = []
    for targets in batch.targets, batch.targets.roll(1, 1).where(batch.targets < 0, 3):
        rule.nudge = Nudge()
        found.append(step(rule, model, batch._replace(targets=targets), counts=model.counts(batch))[1])
    changed = {
        int(name.split(".")[2]) for name in found[0] if "layers" in name and not found[0][name].equal(found[1][name])
    }
    # The strong backbone's last layer reads the first layer's values, which makes the two neighbours.
    assert changed == {*range(4 - iterations, 4)} if kind != "strong" or iterations == 1 else {0, 3} <= changed


@pytest.mark.parametrize("solver", ["errors", "local", "states"])
def test_no_gradient_crosses_a_blocks_boundary(solver):
    rule, model, batch = build(replace(SMALL, predictive={"backbone": "strong"}), "translation", solver=solver)
    inputs = []
    for layer in [*model.encoder.layers[1:], *model.decoder.layers[1:]]:
        layer.register_forward_pre_hook(
            lambda _, given: inputs.extend(
                [given[0], given[1].embedding, given[1].first_values, given[1].source_states]
            )
        )
    _, gradients = step(rule, model, batch)
    assert len(inputs) >= 32
    assert all(x is None or x.grad_fn is None for x in inputs)
    assert all(gradient.any() for name, gradient in gradients.items() if "ffn.down" in name)


@pytest.mark.parametrize("solver", ["errors", "local"])
def test_micro_batches_give_the_gradient_and_the_nudge_of_one_batch(solver):
    results = []
    for parts in [slice(4)], [slice(1), slice(1, 4)]:
        rule, model, batch = build(solver=solver)
        counts = model.counts(batch)._replace(batches=torch.tensor(len(parts)))
        batches = [batch.map(lambda tensor, part=part: tensor[part]) for part in parts]
        gradients = step(rule, model, *batches, counts=counts)[1]
        results.append((gradients, rule.state_dict(), rule.metrics()["strength"]))
    assert results[0][2] > 1e-3
    torch.testing.assert_close(*results)


def test_validation_reports_the_cosine_and_the_spread_of_the_error_and_changes_nothing():
    rule, model, batch = build(replace(SMALL, kind="plain"), solver="local")
    rule.nudge, counts = Nudge(size=0.02), model.counts(batch)
    before = rule.state_dict()
    with torch.inference_mode():
        metrics = rule.validation_metrics(model, batch.map(torch.clone), lambda losses: objective(losses, counts, 0, 0))
    assert rule.state_dict() == before
    assert all(parameter.grad is None for parameter in model.parameters())
    ours, backprop = (
        torch.cat([g.flatten() for g in step(one, model, batch)[1].values()]) for one in (rule, Backprop())
    )
    assert metrics["gradient_cosine"] == pytest.approx(torch.cosine_similarity(ours, backprop, 0).item())
    assert 0.5 < metrics["gradient_cosine"] < 0.9999
    assert [metrics[f"error_energy/iteration_2/layer_{layer}"] > 0 for layer in range(4)] == [False, False, True, True]
    assert metrics["energy/iteration_7"] == pytest.approx(rule.metrics()["energy_after"])
    assert (
        metrics["energy/iteration_7"] < metrics["energy/iteration_0"] == pytest.approx(rule.metrics()["energy_before"])
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": {"carry": 2}}, "model.carry 1"),
        ({"model": {"defence": {"freelb": 0.1}}}, "freelb needs backprop"),
        ({"train": {"strategy": "fsdp", "devices": 2}}, "train.strategy ddp"),
    ],
)
def test_what_cannot_work_is_refused_by_name(changes, message):
    with pytest.raises(UserError, match=message):
        learning_rule(Config(learning={"rule": "pc"}, **changes), build()[1])


def test_a_model_whose_own_decode_would_be_bypassed_is_refused():
    class Mine(TokenModel):
        def decode(self, batch):
            return super().decode(batch._replace(inputs=batch.inputs % 2))

    with pytest.raises(UserError, match=r"cannot use Mine\.decode"):
        learning_rule(config := Config(learning={"rule": "pc"}), Mine(config, 11, PredictiveDecoderLayer))


def test_a_loss_that_reads_the_layers_errors_is_refused():
    rule, model, batch = build()
    model.summed_loss = lambda output, batch: output.squared_errors().sum()
    with pytest.raises(UserError, match="may read only"):
        step(rule, model, batch)


def test_gradients_that_are_not_finite_have_no_cosine_and_a_frozen_model_has_no_metrics():
    rule, model, batch = build()
    criterion = partial(objective, counts=model.counts(batch), beta=0, penalty_weight=0)
    model.decoder.norm.weight.data[0] = math.nan
    assert math.isnan(rule.validation_metrics(model, batch, criterion)["gradient_cosine"])
    assert rule.validation_metrics(model.requires_grad_(False), batch, criterion) == {}
