"""A run on a frozen base stores only what it trains."""

import json
import shutil

import pytest
import torch
from lightning.pytorch import Trainer
from safetensors.torch import load_file

import pcformer
from pcformer.errors import RunStopped, UserError
from pcformer.model.lora import is_adapter
from pcformer.runs.folder import RunFolder
from pcformer.training.frozen import FrozenWeights
from tests.loading.checkpoints import config_from, logits_of, save_checkpoint, some_ids, with_random_adapters

LORA = {"model.lora.rank": 2, "train.steps": 2}
PAUSED = {"train.max_time": 0}


def logits(model):
    return logits_of(pcformer.load(model).model, some_ids())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_base_that_has_moved_or_changed_is_named_and_the_run_survives(llama, tmp_path, monkeypatch):
    pcformer.fit(config_from(llama, tmp_path / "whole", LORA))
    base, run = shutil.copytree(llama, tmp_path / "base"), RunFolder(tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RunStopped):
        pcformer.fit(config_from("base", tmp_path, LORA | PAUSED))
    saved = torch.load(run.checkpoint(1), weights_only=True)
    assert all(map(is_adapter, [*saved["weights"], *saved["state_dict"]]))

    before, moved = contents(run.path), base.rename(tmp_path / "moved")
    for problem in "is not there", "has changed":
        with pytest.raises(UserError, match=problem):
            pcformer.fit(config_from("base", tmp_path, LORA))
        with pytest.raises(UserError, match=problem):
            pcformer.load(run.checkpoint(1))
        save_checkpoint(base, "llama", rope_theta=50.0)
    assert contents(run.path) == before
    pcformer.load(run.checkpoint(1), overrides={"model.pretrained": str(moved)})

    run.origin.write_text(json.dumps(json.loads(run.origin.read_text()) | {"path": str(moved)}))
    pcformer.fit(config_from("base", tmp_path, LORA))
    monkeypatch.chdir(run.path)
    assert logits(run.path).equal(logits(tmp_path / "whole/run"))

    pcformer.export(run.path, tmp_path / "export")
    shutil.rmtree(moved)
    assert logits(tmp_path / "export").equal(logits(tmp_path / "whole/run"))
    assert not any(str(tmp_path).encode() in content for content in contents(tmp_path / "export").values())


def test_a_run_keeps_a_base_that_is_a_run_since_training_may_replace_that(llama, tmp_path):
    first, second = with_random_adapters(llama, tmp_path / "first")[1], tmp_path / "checkpoints"
    graft = {"model.kind": "predictive", "train.new_parts_only": True, "train.steps": 1}
    pcformer.fit(config_from(first, second, graft))
    run = RunFolder(second / "run")
    assert all("error" in name for name in load_file(run.weights))
    expected = logits(run.path)
    with_random_adapters(llama, tmp_path / "first", {"model.lora.rank": 3})
    assert logits(run.path).equal(expected)
    assert logits_of(pcformer.TrainingModule.load_from_checkpoint(run.checkpoint(1)).model, some_ids()).equal(expected)
    assert pcformer.fit(config_from(first, second, graft | {"train.steps": 2}))["step"] == 2


def test_a_run_that_stored_its_whole_frozen_base_still_needs_no_other(llama, tmp_path, monkeypatch):
    base, graft = shutil.copytree(llama, tmp_path / "base"), {"train.new_parts_only": True, "train.steps": 2}
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("pcformer.training.parts.freezes_base", lambda config: False)
        with pytest.raises(RunStopped):
            pcformer.fit(config_from(base, tmp_path, graft | PAUSED))
    shutil.rmtree(base)
    pcformer.fit(config_from(base, tmp_path, graft))
    assert logits(tmp_path / "run").isfinite().all()


def test_a_trainers_checkpoint_leaves_out_the_frozen_weights_that_are_unchanged(llama, tmp_path):
    module, data = pcformer.lightning_parts(config_from(llama, tmp_path, LORA))
    module.model.decoder.norm.weight.data += 1
    silent = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = Trainer(max_steps=1, limit_val_batches=0, enable_checkpointing=False, accelerator="cpu", **silent)
    trainer.fit(module, datamodule=data)
    trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    stored = torch.load(path, weights_only=True)["state_dict"]
    assert [name for name in stored if not is_adapter(name)] == ["model.decoder.norm.weight"]
    again = pcformer.TrainingModule.load_from_checkpoint(path)
    torch.testing.assert_close(again.state_dict(), module.state_dict(), rtol=0, atol=0)
    assert again.trained_weights().keys() == module.trained_weights().keys()


@pytest.mark.filterwarnings("ignore")
def test_holding_a_base_in_bf16_changes_no_result(tmp_path, monkeypatch):
    save_checkpoint(tmp_path / "base", "llama").bfloat16().save_pretrained(tmp_path / "base")
    settings, halve, halved = LORA | {"train.precision": "bf16"}, FrozenWeights.halve, []

    def watched(frozen, model):
        halve(frozen, model)
        halved.extend(weight.dtype == torch.bfloat16 for weight in model.parameters())

    for name, method in ("halved", watched), ("whole", lambda frozen, model: None):
        monkeypatch.setattr(FrozenWeights, "halve", method)
        pcformer.fit(config_from(tmp_path / "base", tmp_path / name, settings))
    assert sum(halved) == 10
    runs = [RunFolder(tmp_path / name / "run") for name in ("halved", "whole")]
    assert runs[0].weights.read_bytes() == runs[1].weights.read_bytes()
    assert len({tuple(row.get("valid/loss") for row in run.metrics.read()) for run in runs}) == 1
