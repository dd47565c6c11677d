"""Folders that peft wrote, against peft's own unmerged forward pass."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import pcformer
from pcformer.errors import UserError
from pcformer.loading.origin import source_fingerprint
from pcformer.loading.published import TransformersCheckpoint
from tests.loading.checkpoints import VOCABULARY, assert_same_logits, logits_of, save_checkpoint, some_ids, started

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def lora(**settings):
    return peft.LoraConfig(**{"r": 2, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | settings)


def save_adapter(base, config, folder):
    """Returns peft's model. `base` is a folder or a model."""
    model = base if isinstance(base, torch.nn.Module) else transformers.AutoModelForCausalLM.from_pretrained(base)
    model, generator = peft.get_peft_model(model, config), torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data + 0.1 * torch.randn(weight.shape, generator=generator)
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize(
    "config",
    [
        lora(use_dora=True),
        lora(use_rslora=True, rank_pattern={"q_proj": 4}, alpha_pattern={"v_proj": 1}, layers_to_transform=None),
        lora(modules_to_save=["norm", "lm_head"]),
        lora(target_modules=["embed_tokens", "o_proj"]),
        lora(trainable_token_indices=[1, 2]),
        peft.IA3Config(task_type="CAUSAL_LM"),
    ],
)
def test_each_part_of_an_adapter_is_applied(config, tmp_path):
    base = save_checkpoint(tmp_path / "base", "llama", tie_word_embeddings=True)
    expected = save_adapter(tmp_path / "base", config, tmp_path / "adapter")(some_ids()).logits
    assert_same_logits(logits_of(pcformer.load(tmp_path / "adapter").model, some_ids()), expected)
    assert (expected - base(some_ids()).logits).abs().max() > 0.01


def test_beside_weights_it_is_applied_to_them_and_a_run_can_start_from_it(gpt2, tmp_path, capsys):
    folder = shutil.copytree(gpt2, tmp_path / "model")
    expected = save_adapter(gpt2, lora(bias="all"), folder)(some_ids()).logits
    edit(folder, base_model_name_or_path="/gone")
    assert_same_logits(logits_of(pcformer.load(folder).model, some_ids()), expected)
    assert "is applied to the weights beside it" in capsys.readouterr().err
    assert_same_logits(logits_of(started(folder, tmp_path, {"model.lora.rank": 1}).model, some_ids()), expected)


def test_an_adapter_brings_its_added_tokens(llama, tmp_path):
    model, tokenizer = (
        kind.from_pretrained(llama) for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    tokenizer.add_tokens("<new>")
    tokenizer.save_pretrained(tmp_path)
    model.resize_token_embeddings(VOCABULARY + 1, mean_resizing=False)
    ids = torch.tensor([[1, VOCABULARY, 2]])
    expected, ours = save_adapter(model, lora(), tmp_path)(ids).logits, pcformer.load(tmp_path)
    assert_same_logits(logits_of(ours.model, ids), expected)
    assert ours.codec.encode("<new>") == [VOCABULARY]
    weights = load_file(tmp_path / "adapter_model.safetensors")
    save_file(
        {name: one for name, one in weights.items() if "lm_head" not in name}, tmp_path / "adapter_model.safetensors"
    )
    with pytest.raises(UserError, match="lacks 1 of its weights"):
        pcformer.load(tmp_path)


def test_a_classifier_gets_its_head_and_its_classes_from_the_adapter(gpt2, tmp_path):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(gpt2, num_labels=3)
    expected = save_adapter(model, lora(task_type="SEQ_CLS"), tmp_path)(some_ids()[:1]).logits
    merged, loading = TransformersCheckpoint(str(tmp_path)).their_model("AutoModelForSequenceClassification")
    assert_same_logits(merged(some_ids()[:1]).logits, expected)
    assert not loading["missing_keys"]
    with pytest.raises(UserError, match="adapter for the task SEQ_CLS"):
        pcformer.load(tmp_path)


def edit(folder, **settings):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.fixture(scope="module")
def adapter(llama, tmp_path_factory):
    save_adapter(llama, lora(), folder := tmp_path_factory.mktemp("adapter"))
    return folder


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target_modules": ["q_proj"]}, "unexpected adapter keys"),
        ({"use_dora": True}, "missing adapter keys"),
        ({"modules_to_save": ["norm"]}, "Cannot read the model"),
        ({"use_newer_trick": True}, "sets use_newer_trick"),
        ({"megatron_config": {"a": 1}}, "never run"),
        ({"peft_type": "NEW"}, "unknown to peft"),
        ({"base_model_name_or_path": "/gone"}, "adapter for /gone, which is not there"),
        ({"base_model_name_or_path": "./copy"}, "holds an adapter itself"),
        ({"base_model_name_or_path": None}, "names no model"),
    ],
)
def test_an_adapter_that_cannot_be_applied_whole_is_refused(adapter, tmp_path, settings, message):
    edit(shutil.copytree(adapter, tmp_path / "copy"), **settings)
    with pytest.raises(UserError, match=message):
        pcformer.load(tmp_path / "copy")


def test_a_learned_prompt_is_refused(llama, tmp_path):
    save_adapter(llama, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), tmp_path)
    with pytest.raises(UserError, match="learned prompt"):
        pcformer.load(tmp_path)


def test_the_fingerprint_covers_the_settings_and_the_base(adapter, llama, tmp_path):
    copy, base = shutil.copytree(adapter, tmp_path / "copy"), shutil.copytree(llama, tmp_path / "base")
    edit(copy, base_model_name_or_path=str(base))
    seen = {source_fingerprint(copy)}
    edit(copy, lora_alpha=1)
    seen.add(source_fingerprint(copy))
    save_checkpoint(base, "llama", num_hidden_layers=1)
    assert len({*seen, source_fingerprint(copy)}) == 3
