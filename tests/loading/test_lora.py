"""LoRA against peft, which is the oracle for its forward pass, its gradients and its files."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

import pcformer
from pcformer.data.batches import Batch
from pcformer.errors import UserError
from pcformer.experiments.variants import variant_setups
from pcformer.model.lora import is_adapter
from tests.fixtures import made_up
from tests.loading.checkpoints import (
    assert_same_logits,
    config_from,
    logits_of,
    save_checkpoint,
    save_t5_checkpoint,
    some_ids,
    started,
    trained,
    with_random_adapters,
)

LORA = {"model.lora.rank": 2}


def size(model):
    return sum(weight.numel() for weight in trained(model).values())


def squared_gradients(model):
    return torch.tensor(sorted(weight.grad.square().sum() for weight in trained(model).values()))


@pytest.mark.parametrize(
    ("family", "targets"),
    [("gpt2", "all-linear"), ("gpt_neox", "all-linear"), ("qwen2", "all-linear"), ("llama", "k_proj,up_proj")],
)
def test_peft_computes_the_same_logits_and_gradients_with_the_exported_adapter(family, targets, tmp_path):
    base, ids = save_checkpoint(tmp_path / "base", family), some_ids()
    ours, run = with_random_adapters(tmp_path / "base", tmp_path, {"model.lora.targets": targets})
    pcformer.export(run, tmp_path / "adapter", "peft")
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    theirs = peft.PeftModel.from_pretrained(theirs, tmp_path / "adapter", is_trainable=True).eval()
    logits, expected = ours.logits(Batch(ids, ids)), theirs(ids).logits
    assert_same_logits(logits, expected)
    assert (expected - base(ids).logits).abs().max() > 0.01
    (logits.square().mean() + expected.square().mean()).backward()
    torch.testing.assert_close(squared_gradients(ours), squared_gradients(theirs), rtol=1e-3, atol=0)
    for model in run, tmp_path / "adapter":
        assert_same_logits(logits_of(pcformer.load(model).model, ids), expected)
    chosen = targets.split(",") if "," in targets else targets
    conv1d = {"fan_in_fan_out": family == "gpt2"}
    assert size(ours) == size(peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=chosen, **conv1d)))
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in (tmp_path / "adapter").iterdir())


def test_a_translator_exports_its_adapter_too(tmp_path):
    save_t5_checkpoint(tmp_path / "base", feed_forward_proj="gated-gelu")
    made_up.parallel(tmp_path / "pairs", 40)
    data = {"task": "translation", "data.train": str(tmp_path / "pairs"), "data.valid": None, "model.context": 128}
    ours, run = with_random_adapters(tmp_path / "base", tmp_path, data)
    pcformer.export(run, tmp_path / "adapter", "peft")
    theirs = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "base")
    theirs = peft.PeftModel.from_pretrained(theirs, tmp_path / "adapter", is_trainable=True).eval()
    ids, lengths = some_ids()[:1] % 50, torch.tensor([16])
    expected = theirs(input_ids=torch.cat([ours.prefix[None], ids], 1), decoder_input_ids=ids).logits
    assert_same_logits(ours.eval().logits(Batch(ids, ids, lengths, ids, lengths)), expected)
    assert size(ours) == size(theirs)


def test_merged_it_is_an_ordinary_model_and_a_source_for_another_run(llama, tmp_path):
    ours, run = with_random_adapters(llama, tmp_path)
    expected = logits_of(ours, some_ids())
    pcformer.export(run, tmp_path / "merged", "transformers")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert merged.config.model_type == "llama"
    assert_same_logits(merged(some_ids()).logits, expected)
    assert_same_logits(logits_of(started(run, tmp_path / "next", LORA).model, some_ids()), expected)
    switched_off = pcformer.load(run, overrides={"model.lora.alpha": 1e-9})
    assert_same_logits(logits_of(switched_off.model, some_ids()), logits_of(pcformer.load(llama).model, some_ids()))


def test_with_the_predictive_parts_it_exports_whole_but_not_as_an_adapter(llama, tmp_path):
    ours, run = with_random_adapters(llama, tmp_path, {"model.kind": "predictive"})
    with pytest.raises(UserError, match="trained more than LoRA"):
        pcformer.export(run, tmp_path / "adapter", "peft")
    pcformer.export(run, tmp_path / "whole", "transformers")
    wrapper = AutoModelForCausalLM.from_pretrained(tmp_path / "whole", trust_remote_code=True)
    assert_same_logits(wrapper(some_ids()).logits, logits_of(ours, some_ids()))


@pytest.mark.parametrize(
    "settings",
    [
        {"model.lora.dropout": 0.1, "train.activation_checkpointing": True},
        {"model.kind": "predictive", "learning.rule": "pc"},
        {"task": "classification"},
    ],
)
def test_training_moves_the_adapters_and_the_new_parts_and_stores_nothing_else(llama, tmp_path, settings):
    if "task" in settings:
        made_up.labelled(tmp_path / "labelled.tsv", 40)
        settings = settings | {"data.train": str(tmp_path / "labelled.tsv"), "data.valid": None}
    settings = LORA | {"train.steps": 2, "train.weight_decay": 0, "train.select": "last"} | settings
    before = started(llama, tmp_path, settings).model
    pcformer.fit(config_from(llama, tmp_path, settings))
    stored = load_file(tmp_path / "run/model.safetensors")
    assert stored.keys() - dict(before.named_buffers()).keys() == trained(before).keys()
    assert not any(weight.equal(stored[name]) for name, weight in trained(before).items())
    assert all(map(is_adapter, stored)) == ("model.lora.dropout" in settings)


def test_it_starts_at_the_published_model_with_defaults_of_its_own(llama, tmp_path):
    module = started(llama, tmp_path, LORA)
    assert (module.config.model.kind, module.config.train.optimizer) == ("plain", "adamw")
    assert_same_logits(logits_of(module.model, some_ids()), logits_of(pcformer.load(llama).model, some_ids()))


def test_dropout_acts_in_training_only(llama, tmp_path):
    model, _ = with_random_adapters(llama, tmp_path, {"model.lora.dropout": 0.5})
    batch = Batch(some_ids(), some_ids())
    assert not model.train().logits(batch).equal(model.logits(batch))
    assert model.eval().logits(batch).equal(model.logits(batch))


def test_int8_rounds_the_merged_weights(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("pcformer.model.packing.LEAST_INT8_WEIGHTS", 1)
    ours, run = with_random_adapters(llama, tmp_path)
    rounded = logits_of(pcformer.load(run).pack(int8=True).model, some_ids())
    assert_same_logits(rounded, logits_of(ours, some_ids()), tolerance=0.05)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.lora.targets": "q_proj"}, "has no q_proj; choose model.lora.targets from c_attn, c_proj, c_fc"),
        ({"model.lora.targets": "c_atn"}, "Did you mean c_attn"),
        ({"model.pretrained": None}, "needs a model.pretrained"),
    ],
)
def test_bad_settings_are_refused(gpt2, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        started(gpt2, tmp_path, LORA | settings)


def test_a_run_without_lora_has_no_adapter_to_export(gpt2, tmp_path):
    pcformer.fit(config_from(gpt2, tmp_path))
    with pytest.raises(UserError, match=r"not trained with model\.lora\.rank"):
        pcformer.export(tmp_path / "run", tmp_path / "adapter", "peft")
    assert json.loads((tmp_path / "run/pretrained.json").read_text())["frozen"] == []


def test_in_a_comparison_lora_alone_trains_as_many_parameters_as_its_rival(llama, tmp_path):
    config = config_from(llama, tmp_path, LORA | {"train.steps": 1})
    setups = variant_setups(config, ["predictive", "observe", "lora"])
    sizes = {name: size(pcformer.lightning_parts(setup.config)[0].model) for name, setup in setups.items()}
    per_rank = sizes["lora"] / setups["lora"].config.model.lora.rank
    assert abs(sizes["lora"] - sizes["predictive"]) <= per_rank / 2
    assert sizes["observe"] == pytest.approx(sizes["predictive"], rel=0.03)
    against_full = variant_setups(config_from(llama, tmp_path, {"train.steps": 1}), ["plain", "lora"])
    assert [setup.config.model.lora.rank for setup in against_full.values()] == [None, 8]


def test_in_a_comparison_lora_alone_leaves_a_predictive_base_as_it_is(llama, tmp_path):
    base, run = with_random_adapters(llama, tmp_path, {"model.kind": "predictive", "model.predictive.error_width": 4})
    setups = variant_setups(config_from(run, tmp_path, {"train.steps": 1}), ["predictive", "lora"])
    model = pcformer.lightning_parts(setups["lora"].config)[0].model
    assert all(map(is_adapter, trained(model)))
    assert model.state_dict().keys() == base.state_dict().keys()
