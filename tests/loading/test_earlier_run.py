import numpy as np
import pytest
import torch

import pcformer
from pcformer.errors import UserError
from tests.loading.checkpoints import assert_same_logits, config_from, logits_of, some_ids, started
from tests.support import made_up_text, tiny_config

PREDICTIVE = {"model.predictive": {"error_width": 8, "precision": True, "standardise": True}}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, llama):
    folder = tmp_path_factory.mktemp("runs")
    pcformer.fit(tiny_config(folder / "predictive", PREDICTIVE))
    pcformer.fit(tiny_config(folder / "plain", {"model.kind": "plain", "model.positions": "learned"}))
    pcformer.fit(config_from(llama, folder / "widened", {"model.kind": "shift", "train.steps": 3}))
    pcformer.fit(config_from(llama, folder / "standardised", {"train.steps": 3}))
    return {path.name: path / "run" for path in folder.iterdir()}


def classification(folder, labels):
    lines = made_up_text(40).splitlines()
    rows = "".join(f"{line}\t{labels[number % 2]}\n" for number, line in enumerate(lines))
    (path := folder / f"{labels[0]}.tsv").write_text(f"text\tlabel\n{rows}", encoding="utf-8")
    return {"task": "classification", "data.train": str(path), "data.valid": str(path)}


@pytest.mark.parametrize("name", ["predictive", "plain", "widened", "standardised"])
def test_a_run_is_fine_tuned_as_what_it_is(runs, tmp_path, name):
    source, module = pcformer.load(runs[name], "cpu"), started(runs[name], tmp_path, {"seed": 1})
    assert not module.state.new_parts
    assert module.task.codec.digest == source.codec.digest
    assert_same_logits(logits_of(module.model, some_ids()), logits_of(source.model, some_ids()))


def test_a_plain_run_gains_error_paths_that_change_nothing_yet(runs, tmp_path):
    module = started(runs["plain"], tmp_path, {"model.kind": "predictive", "model.context": 8})
    assert module.state.new_parts
    assert all("error" in name for name in module.state.new_parts)
    source = pcformer.load(runs["plain"], "cpu")
    assert_same_logits(logits_of(module.model, some_ids(8)), logits_of(source.model, some_ids(8)))


@pytest.mark.parametrize("change", [{"model.kind": "plain"}, {"model.predictive.error_width": 4}])
def test_changing_a_trained_error_path_gets_a_warning(runs, tmp_path, capsys, change):
    started(runs["predictive"], tmp_path)
    assert "Warning" not in capsys.readouterr().err
    started(runs["predictive"], tmp_path, change)
    assert "may not start from its loss" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["predictive", "plain"])
def test_a_translator_starts_as_the_language_model(runs, tmp_path, name):
    for language in "en", "de":
        (tmp_path / f"pairs.{language}").write_text(made_up_text(40, seed=language), encoding="utf-8")
    pairs = {"task": "translation", "data.train": str(tmp_path / "pairs"), "data.valid": str(tmp_path / "pairs")}
    module, data = pcformer.lightning_parts(config_from(runs[name], tmp_path, pairs | {"model.context": 16}))
    assert all(part.startswith("encoder.") or ".cross_" in part for part in module.state.new_parts)
    batch = data.step_batch(0).micro_batches[0]
    source = pcformer.load(runs[name], "cpu")
    assert_same_logits(module.model.eval().logits(batch), source.model.logits(batch))


def test_a_classifier_keeps_its_head_only_for_the_same_classes(runs, tmp_path):
    moods, head = classification(tmp_path, ["good", "bad"]), ["head.weight", "head.bias"]
    assert started(runs["predictive"], tmp_path, moods).state.new_parts == head
    pcformer.fit(config_from(runs["predictive"], tmp_path, moods | {"train.steps": 2}))
    classifier = tmp_path / "run"
    again = started(classifier, tmp_path, moods | {"seed": 1}).model
    assert torch.equal(again.head.weight, pcformer.load(classifier, "cpu").model.head.weight)
    assert started(classifier, tmp_path, classification(tmp_path, ["long", "short"])).state.new_parts == head
    assert not started(classifier, tmp_path).state.new_parts


def test_a_published_model_becomes_a_classifier(gpt2, tmp_path):
    summary = pcformer.fit(config_from(gpt2, tmp_path, classification(tmp_path, "ab") | {"train.steps": 2}))
    assert summary["valid"]["examples"] == 40
    assert pcformer.load(tmp_path / "run", "cpu").classify(["the fox"])[0] in "ab"


def test_a_run_without_weights_is_refused(runs, tmp_path):
    (tmp_path / "config.yaml").write_bytes((runs["plain"] / "config.yaml").read_bytes())
    with pytest.raises(UserError, match=r"no model\.safetensors"):
        started(tmp_path, tmp_path / "next")


def test_a_model_of_frames_keeps_the_scale_that_it_was_trained_on(runs, tmp_path):
    def recordings(scale):
        np.save(path := tmp_path / f"{scale}.npy", scale * np.random.default_rng(0).normal(size=(10, 40, 3)))
        return {"task": "frames", "data.train": str(path), "data.valid": str(path)}

    pcformer.fit(config_from(runs["predictive"], tmp_path, recordings(1) | {"train.steps": 2}))
    source, module = pcformer.load(tmp_path / "run", "cpu"), started(tmp_path / "run", tmp_path, recordings(9))
    assert not module.state.new_parts
    assert module.task.evaluate()["loss"] == pytest.approx(source.evaluate(tmp_path / "9.npy")["loss"])
