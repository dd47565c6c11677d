"""An exported model under the methods that users of a `PreTrainedModel` call."""

import copy
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoModelForSequenceClassification, AutoTokenizer

import pcformer
from pcformer.errors import UserError
from tests.loading.checkpoints import assert_same_logits, logits_of, some_ids, with_random_weights
from tests.support import tiny_config

RELEASED = Path(__file__).parents[1] / "fixtures/format-2"
AUTO = {
    "language": AutoModelForCausalLM,
    "classification": AutoModelForSequenceClassification,
    "translation": AutoModelForSeq2SeqLM,
}
IDS = some_ids(8)


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    predictive = {"memory": "recall", "working_memory": 2, "backbone": "strong", "precision": True}
    settings = {"train.steps": 0, "model.predictive": predictive, "model.tie_embeddings": False}
    runs = {task: RELEASED / task / "run" for task in AUTO} | {
        "language": with_random_weights(tiny_config(folder, settings))
    }
    for task, run in runs.items():
        pcformer.export(run, folder / task, "transformers")
    return folder


def opened(folder, task="language", **options):
    return AUTO[task].from_pretrained(folder, trust_remote_code=True, **options)


@pytest.fixture
def model(exports):
    return opened(exports / "language")


def inputs_of(task):
    return {"input_ids": IDS, "labels": IDS[:, 0] % 2 if task == "classification" else IDS}


def test_packed_sequences_do_not_see_each_other(model):
    parts = IDS[:1, :3], IDS[1:2], IDS[2:, :5]
    positions = torch.cat([torch.arange(part.shape[1]) for part in parts])[None]
    packed = model(torch.cat(parts, 1), position_ids=positions).logits
    assert_same_logits(packed, torch.cat([model(part).logits for part in parts], 1))


def test_embeddings_hidden_states_tuples_and_a_cache_by_hand(model):
    output = model(IDS, output_hidden_states=True)
    assert [state.shape for state in output.hidden_states] == [(3, 8, 16)] * 3
    assert_same_logits(output.hidden_states[-1] @ model.get_output_embeddings().weight.T, output.logits)
    assert torch.equal(model(inputs_embeds=model.get_input_embeddings()(IDS), return_dict=False)[0], output.logits)
    cache = model(IDS[:, :5], use_cache=True).past_key_values
    assert_same_logits(model(IDS[:, 5:], past_key_values=cache).logits, output.logits[:, 5:])
    with pytest.raises(UserError, match="takes no output_attentions"):
        model(IDS, output_attentions=True)


@pytest.mark.parametrize("task", AUTO)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_another_dtype_gives_nearly_the_same_logits_and_trains(exports, task, dtype):
    model, inputs = opened(exports / task, task), inputs_of(task)
    expected = model(**inputs).logits
    for other in model.to(dtype), opened(exports / task, task, dtype=dtype):
        assert other.dtype == dtype
        output = other(**inputs)
        assert_same_logits(output.logits, expected, 0.1)
        output.loss.backward()
        assert other.model.decoder.positions.frequencies.element_size() >= 4
    if task != "classification":
        assert model.generate(IDS, max_new_tokens=3, num_beams=2).shape[0] == 3


def test_activation_checkpointing_gives_the_same_gradients(model):
    other = copy.deepcopy(model)
    other.activation_checkpointing_enable()
    assert other.model.decoder.recompute_layers
    for one in model, other:
        one.train()(IDS, labels=IDS).loss.backward()
    torch.testing.assert_close(*(one.get_input_embeddings().weight.grad for one in (model, other)))


@pytest.mark.parametrize("task", AUTO)
def test_pcformer_opens_what_save_pretrained_wrote(exports, tmp_path, task):
    model = opened(source := shutil.copytree(exports / task, tmp_path / "export"), task)
    shutil.rmtree(source)
    model.get_input_embeddings().weight.data *= 2
    model.save_pretrained(saved := tmp_path / "saved")
    ours, again, resumed = pcformer.load(saved, "cpu"), opened(saved, task), opened(exports / task, task)
    resumed.load_state_dict(ours.model.state_dict())  # As `Trainer` resumes.
    for other in ours, again, resumed:
        torch.testing.assert_close(other.model.state_dict(), model.model.state_dict())


def test_new_tokens_reach_pcformer_too(exports, model, tmp_path):
    before, tokenizer = model(IDS).logits, AutoTokenizer.from_pretrained(exports / "language", trust_remote_code=True)
    tokenizer.add_tokens("[tool]")
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=64)
    assert model(IDS).logits.shape[-1] == 320
    assert_same_logits(model(IDS).logits[..., : before.shape[-1]], before)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    ours, ids = pcformer.load(tmp_path, "cpu"), tokenizer("the [tool]", return_tensors="pt").input_ids
    assert ours.codec.prompt_ids("the [tool]") == ids[0].tolist()
    assert len(tokenizer) - 1 in ids
    assert_same_logits(logits_of(ours.model, ids), opened(tmp_path)(ids).logits)


def test_a_head_for_other_classes_is_initialised(exports, tmp_path):
    labels = {0: "low", 1: "middle", 2: "high"}
    model = opened(exports / "classification", "classification", id2label=labels, ignore_mismatched_sizes=True)
    assert 0.01 < model.model.head.weight.std() < 1
    model.save_pretrained(tmp_path)
    assert pcformer.load(tmp_path, "cpu").classes == [*labels.values()]
