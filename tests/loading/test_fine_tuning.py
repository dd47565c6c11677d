import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import pcformer
from pcformer.config import Config, ModelConfig, load_config
from pcformer.data.language import LanguageData
from pcformer.errors import RunStopped, UserError
from pcformer.loading.pretrained import open_source, resolved
from pcformer.model.decoder import count_parameters
from tests.loading.checkpoints import config_from, save_checkpoint, started
from tests.robustness.reviews import reviews, write_table
from tests.support import KINDS


def settings(source, overrides=None):
    return resolved(load_config(overrides={"model.pretrained": str(source)} | (overrides or {})))


def test_unset_settings_follow_the_source(gpt2):
    config = settings(gpt2)
    assert (config.model.context, config.train.lr, config.train.new_parts_lr) == (32, 4e-3, None)
    assert config.model.predictive.standardise
    assert resolved(config) == config


def test_the_users_settings_win_even_if_they_are_the_usual_defaults(llama):
    usual = Config()
    given = {"model.context": usual.model.context, "train.lr": usual.train.lr, "model.predictive.standardise": False}
    for config in settings(llama, given), resolved(Config(model=ModelConfig(pretrained=str(llama)))):
        assert (config.model.context, config.train.lr) == (usual.model.context, usual.train.lr)
        assert not config.model.predictive.standardise

    assigned = load_config(overrides={"model.pretrained": str(llama)})
    assigned.train.lr = 0.5
    assert resolved(assigned).train.lr == 0.5


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Wider and longer than the default model, with heads of another width."""
    folder = tmp_path_factory.mktemp("wide")
    save_checkpoint(folder, "gpt2", n_embd=140, n_head=7, n_layer=1, n_positions=256)
    return folder


@pytest.mark.parametrize(
    "predictive",
    [
        {"error_width": 128},
        {"alpha": [0.1, 0.3, 0.5, 0.7, 0.9]},
        {"memory": "recall", "error_width": 40},
        {"horizon": 200},
    ],
)
def test_settings_have_to_fit_the_sources_shape_and_not_the_default_one(wide, predictive):
    model = settings(wide, {"model.predictive": predictive}).model
    assert model.width == 140
    assert {name: getattr(model.predictive, name) for name in predictive} == predictive


def test_a_shape_that_the_source_replaces_need_not_fit_itself(wide):
    assert settings(wide, {"model.width": 140}).model.heads == 7


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model.context", 33),
        ("model.ffn_width", 95),
        ("model.predictive.error_width", 32),
        ("model.predictive.alpha", [0.5] * 16),
        ("model.predictive.horizon", 32),
    ],
)
def test_a_setting_that_the_weights_cannot_meet_is_refused(gpt2, key, value):
    with pytest.raises(UserError, match=key):
        settings(gpt2, {key: value})


def test_surprises_are_announced(gpt2, tmp_path, capsys):
    started(gpt2, tmp_path, {"train.steps": 1})
    assert capsys.readouterr().err.count("\n") == 1
    risky = {"train.steps": 1, "train.lr": 0.5, "model.layers": 7, "data.vocab_size": 500}
    pcformer.fit(config_from(gpt2, tmp_path, risky))
    said = capsys.readouterr().err
    assert "replace model.layers, data.vocab_size" in said
    assert "train.lr 0.5 may wreck" in said


@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_twin_gets_as_many_new_parameters_as_the_predictive_model(gpt2, tmp_path, kind):
    def new_parameters(module):
        return sum(module.model.get_parameter(name).numel() for name in module.state.new_parts)

    predictive, twin = started(gpt2, tmp_path), started(gpt2, tmp_path, {"model.kind": kind})
    published = count_parameters(AutoModelForCausalLM.from_pretrained(gpt2))
    assert new_parameters(predictive) == count_parameters(predictive.model) - published
    assert new_parameters(twin) == pytest.approx(new_parameters(predictive), rel=0.02)


@pytest.mark.parametrize("kind", ["predictive", "plain", "shift"])
def test_new_parts_only_moves_every_new_part_and_nothing_else(llama, tmp_path, kind):
    overrides = {"model.kind": kind, "train.steps": 3, "train.new_parts_only": True, "train.weight_decay": 0}
    before = started(llama, tmp_path, overrides)
    pcformer.fit(config_from(llama, tmp_path, overrides))
    after = open_source(str(tmp_path / "run")).weights()
    moved = {name for name, tensor in before.model.state_dict().items() if not tensor.equal(after[name])}
    assert {name for name in moved if "drift" not in name} == set(before.state.new_parts)


def test_new_parts_only_is_refused_when_there_are_none(gpt2, tmp_path):
    with pytest.raises(UserError, match="would train nothing"):
        started(gpt2, tmp_path, {"model.kind": "plain", "model.ffn_width": 96, "train.new_parts_only": True})


def test_a_resumed_run_needs_no_source_and_ends_as_an_unbroken_one(gpt2, tmp_path):
    source, overrides = shutil.copytree(gpt2, tmp_path / "model"), {"train.steps": 4}
    pcformer.fit(config_from(source, tmp_path / "whole", overrides))
    with pytest.raises(RunStopped):
        pcformer.fit(config_from(source, tmp_path, overrides | {"train.max_time": 0}))
    shutil.rmtree(source)
    with pytest.raises(UserError, match=r"model\.context was 32 and is now 16"):
        pcformer.fit(config_from(source, tmp_path, overrides | {"model.context": 16}))
    pcformer.fit(config_from(source, tmp_path, overrides))
    whole, resumed = (load_file(folder / "run" / "model.safetensors") for folder in (tmp_path / "whole", tmp_path))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_a_huge_channel_does_not_swamp_the_observation(gpt2, tmp_path):
    path = shutil.copytree(gpt2, tmp_path / "model") / "model.safetensors"
    weights = load_file(path)
    weights["transformer.wpe.weight"][:, 3] += 300
    weights["transformer.wpe.weight"][0, 5] += 3000
    save_file(weights, path)

    def mean_squares(overrides):
        module, data = pcformer.lightning_parts(config_from(path.parent, tmp_path, overrides))
        observation = module.model.decode(data.evaluation_batches("valid")[0]).traces[0].observation
        return observation[:, 1:].square().mean((0, 1))

    assert mean_squares({"model.predictive.standardise": False})[3] > 0.9 * 24
    assert mean_squares({}).tolist() == pytest.approx([1] * 24, abs=0.5)


def test_the_statistics_do_not_depend_on_devices(gpt2, tmp_path):
    alone, shared = started(gpt2, tmp_path), started(gpt2, tmp_path, {"train.devices": 2, "train.accumulation": 2})
    torch.testing.assert_close(alone.model.state_dict(), shared.model.state_dict(), rtol=0, atol=0)


def test_a_data_module_of_ones_own_needs_the_sources_tokenizer(gpt2, tmp_path):
    config = config_from(gpt2, tmp_path)
    with pytest.raises(UserError, match="another tokenizer"):
        pcformer.lightning_parts(config, data=LanguageData(config))
    _, data = pcformer.lightning_parts(config, data=LanguageData(config, open_source(str(gpt2)).tokenizer))
    assert data.step_batch(0).micro_batches[0].inputs.shape[1] == 32


def test_prepare_counts_in_the_sources_tokens(gpt2, tmp_path):
    counts = pcformer.prepare(config_from(gpt2, tmp_path))
    text = (tmp_path / "valid.txt").read_text(encoding="utf-8")
    assert counts["valid_tokens"] == 1 + len(open_source(str(gpt2)).tokenizer.encode(text))


@torch.no_grad()
def test_a_classifiers_head_sees_no_huge_channel(gpt2, tmp_path):
    table = write_table(tmp_path / "reviews.tsv", reviews(200))
    overrides = {"task": "classification", "data.train": table, "data.valid": table}
    source = shutil.copytree(gpt2, tmp_path / "lopsided")
    weights = load_file(source / "model.safetensors")
    [name] = [name for name in weights if name.endswith("ln_f.bias")]
    weights[name][0] = 1000
    save_file(weights, source / "model.safetensors", {"format": "pt"})
    module, data = pcformer.lightning_parts(config_from(source, tmp_path, overrides))
    inputs = []
    module.model.head.register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
    module.model.eval().logits(data.evaluation_batches("valid")[0])
    assert 0.1 < inputs[0].abs().max() < 10
