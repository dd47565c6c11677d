import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from torch.nn import functional as F

import pcformer
from pcformer.data.batches import Batch, pad_rows
from pcformer.errors import RunStopped, UserError
from pcformer.learning import learning_rule, with_adversary
from pcformer.robustness.adversarial_training import state_errors
from pcformer.tasks.model import objective
from tests.robustness.reviews import random_classifier, review_settings

TEXTS, LABELS = ["the film is fine and warm", "dull", "flat plot"], ["0", "1", "1"]


def defence(**settings):
    return {f"model.defence.{name}": value for name, value in ({"attack": "misspell"} | settings).items()}


def step(task, batch, beta=0.5):
    rule = with_adversary(learning_rule(task.config, task.model), task)
    criterion = partial(objective, counts=task.model.counts(batch), beta=beta, penalty_weight=0)
    loss = rule(task.model.train(), batch, criterion).loss
    rule.end_step(lambda sums: sums)
    return rule, loss, torch.autograd.grad(loss, list(task.model.parameters()), materialize_grads=True)


@pytest.mark.parametrize("target", ["label", "answer", "states"])
def test_the_loss_and_its_gradient_match_a_loop_over_texts(target):
    task = random_classifier(defence(target=target, weight=2) | {"model.bigrams": 37})
    model, batch = task.model, task.batch(TEXTS, LABELS)
    rule, loss, gradients = step(task, batch)
    attacked, _ = rule.attacked(batch)
    assert not torch.equal(attacked.inputs[:, : batch.inputs.shape[1]], batch.inputs)
    errors, energies = [], []
    for row in range(len(TEXTS)):
        clean, changed = (
            Batch(one.inputs[[row], : one.lengths[row]], batch.targets[[row]]) for one in (batch, attacked)
        )
        p, q = (model.logits(one).softmax(-1)[0] for one in (clean, changed))
        errors.append(-q[batch.targets[row]].log() if target == "label" else (p * (p / q).log()).sum())
        size = max(clean.inputs.shape[1], changed.inputs.shape[1])
        pair = [Batch(*pad_rows(one.inputs.tolist(), size=size)) for one in (clean, changed)]
        pair = [one._replace(lengths=one.targets) for one in pair]
        wanted, found = (F.layer_norm(model.decode(one).hidden, [8]) for one in pair)
        energies.append(state_errors(wanted.detach(), pair[0], found, pair[1])[0] * (target == "states"))
    error, energy = torch.stack(errors).mean(), torch.stack(energies).mean()
    expected = objective(model(batch), model.counts(batch), beta=0.5, penalty_weight=0).loss + 2 * (error + energy)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, [*model.parameters()], materialize_grads=True))
    assert rule.metrics()["adversarial_loss"] == pytest.approx(error.item(), rel=1e-4)
    assert rule.metrics().get("adversarial_free_energy", 0) == pytest.approx(energy.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        ([0, 1, 2, 3], 0),
        ([0, 7, 9, 2, 3], (8 - 1) ** 2 / 4),
        ([0, 8, 3], 2 * (8 - 1.5) ** 2 / 4),
        ([0, 1, 3], 0),
        ([0, 1, 2, 3, 3], 0),
        ([0, 1, 2, 5], (5 - 3) ** 2 / 4),
    ],
)
def test_states_are_aligned_around_the_change(changed, expected):
    """Each state is its token's id, so unchanged tokens that are aligned add nothing."""
    rows = [pad_rows([row], fill=99, size=6) for row in ([0, 1, 2, 3], changed)]
    clean, attacked = (Batch(ids, torch.zeros(1), lengths) for ids, lengths in rows)
    errors = state_errors(clean.inputs[..., None].float(), clean, attacked.inputs[..., None].float(), attacked)
    assert errors.item() == pytest.approx(expected)


@pytest.mark.parametrize("attack", ["charmer", "hotflip", "deepwordbug", "pgd"])
def test_any_attack_raises_the_loss_and_leaves_the_model_as_it_was(attack):
    task = random_classifier(defence(attack=attack, target="label") | {"model.dropout": 1e-9})
    rule, _, _ = step(task, batch := task.batch(TEXTS, LABELS))
    assert all(module.training for module in task.model.modules())
    assert all(weight.grad is None for weight in task.model.parameters())
    assert rule.metrics()["adversarial_loss"] > F.cross_entropy(task.model.logits(batch), batch.targets) + 1e-3


@pytest.mark.parametrize("attack", ["misspell", "pgd"])
def test_a_device_without_rows_adds_nothing(attack):
    task = random_classifier(defence(attack=attack, target="states"))
    _, loss, gradients = step(task, task.batch(TEXTS, LABELS).blank())
    assert loss == 0
    assert not any(gradient.any() for gradient in gradients)


def test_both_texts_of_a_pair_stay_apart():
    task = random_classifier(defence())
    task.codec = replace(task.codec, paired=True)
    batch = task.batch([("the film", "is fine"), ("", "dull")], ["0", "1"])
    attacked, _ = step(task, batch)[0].attacked(batch)
    assert [row[:length].eq(0).sum() for row, length in zip(attacked.inputs, attacked.lengths, strict=True)] == [2, 2]


def test_a_small_negative_nudge_gives_nearly_the_gradient_of_backprop():
    settings = defence(target="states") | {"learning.sign": "negative"}
    tasks = [random_classifier(settings | {"learning.rule": rule}) for rule in ("backprop", "pc")]
    (_, loss, gradients), (rule, pc_loss, local) = (step(task, task.batch(TEXTS, LABELS)) for task in tasks)
    torch.testing.assert_close(pc_loss, loss)
    assert F.cosine_similarity(*(torch.cat([part.flatten() for part in one]) for one in (gradients, local)), 0) > 0.999
    assert rule.metrics()["nudge"] < 0 < rule.metrics()["adversarial_free_energy"]


def fit(folder, overrides, **options):
    settings = defence(known_words=True, target="states") | {"train.steps": 4, "log.every": 1} | overrides
    config = pcformer.load_config(overrides=review_settings(folder, settings))
    pcformer.fit(config, **options)
    return Path(config.out)


def last_row(run):
    row = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    return {key: value for key, value in row.items() if key.startswith(("train/", "valid/"))}


def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path):
    class Pause(Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = trainer.global_step == 2

    settings = {"learning.rule": "pc", "model.dropout": 0.1}
    whole = fit(tmp_path / "whole", settings)
    with pytest.raises(RunStopped, match="from step 2"):
        fit(tmp_path / "paused", settings, callbacks=[Pause()])
    assert last_row(fit(tmp_path / "paused", settings)) == last_row(whole)


def test_accumulation_changes_nothing_and_the_stored_run_reads_through_typos(tmp_path):
    whole, parts = (
        fit(tmp_path / str(n), defence(attack="hotflip", queries=8) | {"train.accumulation": n}) for n in (1, 3)
    )
    assert last_row(whole)["train/adversarial_free_energy"] > 0
    assert last_row(parts) == pytest.approx(last_row(whole), rel=1e-3, abs=1e-5)
    clean, mistyped = pcformer.load(whole, "cpu")(["the film is sharp", "thefilm is sh arp qqqq"])
    assert torch.equal(clean, mistyped)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (defence(attack="mispell"), "Did you mean misspell"),
        (defence(budget=0.3), "whole number of edits"),
        (defence(attack="hotflip", budget=2), "share of the words"),
        (defence(attack="deepwordbug", queries=2), "at least 8"),
        (defence(freelb=0.1), "leave one out"),
        (defence(known_words=True, spelling=True), "leave out model.defence.spelling"),
        (defence() | {"train.strategy": "fsdp", "train.devices": 2}, "train.strategy ddp"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        step(task := random_classifier(settings), task.batch(TEXTS, LABELS))
