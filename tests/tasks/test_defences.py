import numpy as np
import pytest
import torch
from torch.nn import functional as F

import pcformer
from pcformer.data.classification import ClassificationData
from pcformer.tasks.model import objective
from tests.robustness.reviews import random_classifier, review_settings

TEXTS, LABELS = ["the film is fine", "dull"], ["0", "1"]
ALL = {f"model.defence.{name}": 0.2 for name in ("typos", "splits", "freelb", "language")}


def training_rows(folder, overrides):
    settings = review_settings(folder, {"model.context": 128} | overrides)
    data = ClassificationData(pcformer.load_config(overrides=settings))
    batch = data.training_batch(np.arange(100), np.random.default_rng(0))
    rows = [ids[:length].tolist() for ids, length in zip(batch.inputs, batch.lengths, strict=True)]
    return rows, [word for row in rows for word in data.codec.tokenizer.decode(row).split()]


def test_typos_change_their_share_of_words(tmp_path):
    (_, clean), (_, noisy) = (training_rows(tmp_path, {"model.defence.typos": share}) for share in (0, 0.3))
    assert np.mean([a != b for a, b in zip(clean, noisy, strict=True)]) == pytest.approx(0.3, abs=0.05)


def test_deletions_drop_their_share_of_words(tmp_path):
    (_, clean), (_, fewer) = (training_rows(tmp_path, {"model.defence.deletions": share}) for share in (0, 0.3))
    assert len(fewer) / len(clean) == pytest.approx(0.7, abs=0.05)


def test_splits_change_the_tokens_and_keep_the_text(tmp_path):
    (whole, clean), (cut, words) = (training_rows(tmp_path, {"model.defence.splits": share}) for share in (0, 1))
    assert words == clean
    assert all(len(b) - 1 >= 2 * (len(a) - 1) for a, b in zip(whole, cut, strict=True))


def test_freelb_matches_one_step_taken_by_hand():
    task = random_classifier({"model.defence.freelb": 0.1, "model.defence.freelb_steps": 1})
    model, expected = task.model, 0
    for text, label in zip(TEXTS, LABELS, strict=True):
        batch = task.batch([text], [label])
        vectors = model.vocabulary.embedding(batch.inputs)

        def loss(x, batch=batch):
            return F.cross_entropy(model.head(model.decoder(x).hidden[:, 1:].mean(1)), batch.targets)

        [gradient] = torch.autograd.grad(loss(vectors), vectors)
        shift = 0.1 * vectors.detach().norm(dim=-1, keepdim=True) * F.normalize(gradient, dim=-1)
        shift[:, 0] = 0
        assert loss(vectors + shift) > loss(vectors)
        expected = expected + (loss(vectors) + loss(vectors + shift)) / 2
    found, weights = model(task.batch(TEXTS, LABELS)).task, list(model.parameters())
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(one, weights, materialize_grads=True) for one in (found, expected))
    torch.testing.assert_close(*gradients)


def test_the_next_token_loss_matches_a_plain_loop():
    task, losses = random_classifier({"model.defence.language": 0.5}), []
    for text in TEXTS:
        ids = task.batch([text]).inputs
        hidden = task.model.decoder(task.model.vocabulary.embedding(ids)).hidden[0, :-1]
        losses.append(F.cross_entropy(task.model.vocabulary.logits(hidden), ids[0, 1:], reduction="none"))
    batch = task.batch(TEXTS, LABELS)
    plain = F.cross_entropy(task.model.logits(batch), batch.targets)
    found = objective(task.model(batch), task.model.counts(batch), beta=0, penalty_weight=0).loss
    torch.testing.assert_close(found, plain + 0.5 * torch.cat(losses).mean())


def test_defended_training_does_not_depend_on_recomputation(tmp_path):
    def loss(name, recompute):
        settings = ALL | {"train.steps": 3, "train.accumulation": 2, "train.activation_checkpointing": recompute}
        return pcformer.fit(pcformer.load_config(overrides=review_settings(tmp_path / name, settings)))["valid"]["loss"]

    assert loss("kept", False) == pytest.approx(loss("recomputed", True), rel=1e-5)


@pytest.mark.parametrize("spelling", [False, True])
def test_a_stored_run_reads_through_typos_only_with_spelling(tmp_path, spelling):
    config = pcformer.load_config(overrides=review_settings(tmp_path, {"model.defence.spelling": spelling}))
    pcformer.fit(config)
    clean, mistyped = pcformer.load(config.out, "cpu")(["the film is sharp", "teh flm is shsrp"])
    assert torch.allclose(clean, mistyped) == spelling
