"""Bigram and value embeddings, and errors in the output layer's rows: the parts that need token ids."""

import pytest
import torch
from torch.nn import functional as F

import pcformer
from pcformer.config import Config, ModelConfig, PredictiveConfig
from pcformer.data.batches import Batch
from pcformer.decoding.sampling import Sampling
from pcformer.decoding.session import TextSession
from pcformer.errors import UserError
from pcformer.model import Decoder, PredictiveDecoderLayer
from pcformer.tasks.model import TokenModel
from tests.support import randomise, tiny_config

SHAPE = {"width": 8, "heads": 2, "layers": 2, "bigrams": 37, "value_embeddings": True, "tie_embeddings": False}
AT_HEAD = PredictiveConfig(place="output", observation="head", memory="recall", backbone="strong")
IDS = torch.randint(11, (2, 9), generator=torch.Generator().manual_seed(0))


def build(**changes):
    return randomise(TokenModel(Config(model=ModelConfig(**SHAPE | changes)), 11, PredictiveDecoderLayer))


@torch.no_grad()
def test_the_tables_follow_their_equations():
    model, tokens = build(kind="plain", positions="none", qk_norm=False, scale_embeddings=False), IDS[0].tolist()
    tables, pairs = model.decoder.lookups, zip([-1, *tokens], tokens, strict=False)
    # Stored weights depend on this hash, so it must never change.
    rows = [((first + 1) * 1_000_003 + second) * 48_271 % (2**31 - 1) % 37 for first, second in pairs]
    stream = model.vocabulary.embedding.weight[tokens] + tables.bigrams.weight[rows]
    for layer, table in zip(model.decoder.layers, tables.values, strict=True):
        queries, keys, values = layer.attention.query_key_value(layer.attention_norm(stream)).chunk(3, -1)
        heads = (part.view(9, 2, 4).transpose(0, 1) for part in (queries, keys, values + table.weight[tokens]))
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        stream = stream + layer.attention.output(mixed.transpose(0, 1).flatten(1))
        stream = stream + layer.ffn(layer.ffn_norm(stream))
    torch.testing.assert_close(model.decode(Batch(IDS, IDS)).hidden[0], model.decoder.norm(stream))


@torch.no_grad()
def test_the_error_is_the_heads_row_less_its_expectation():
    model, states = build(predictive=AT_HEAD), []
    model.decoder.norm.register_forward_hook(lambda *call: states.append(call[-1]))
    [trace], head = model.decode(Batch(IDS, IDS)).traces, model.vocabulary.untied_output.weight
    rows = F.layer_norm(head * 8**0.5, [8])
    expected = (states[0] @ head.T).softmax(-1) @ rows
    torch.testing.assert_close(trace.error[:, 1:], rows[IDS[:, 1:]] - expected[:, :-1])


@pytest.mark.parametrize("can_use_cache", [True, False])
@torch.no_grad()
def test_decoding_padded_and_reordered_rows_equals_the_parallel_pass(can_use_cache):
    model, lengths, order = build(predictive=AT_HEAD), torch.tensor([5, 3]), torch.tensor([1, 0])
    decoder, whole = model.decoder, model.decode(Batch(IDS, IDS)).hidden
    decoder.can_use_cache, state = can_use_cache, decoder.start(2)
    decoder(model.embed(IDS[:, :5]), lengths, state, ids=IDS[:, :5])
    state.select(order)
    for step in range(3):
        ids = IDS[order, lengths[order] + step, None]
        hidden = decoder(model.embed(ids), state=state, ids=ids).hidden[:, 0]
        torch.testing.assert_close(hidden, whole[order, lengths[order] + step])


def test_missing_ids_and_a_missing_vocabulary_are_refused():
    model = build()
    with pytest.raises(ValueError, match="pass their `ids`"):
        model.decoder(model.embed(IDS))
    with pytest.raises(UserError, match="need a task with a vocabulary"):
        Decoder(ModelConfig(**SHAPE))


def test_the_tables_count_as_embeddings_and_cost_no_flops(tmp_path):
    tables, short = {"model.bigrams": 37, "model.value_embeddings": True}, {"train.steps": 1}
    without = pcformer.fit(tiny_config(tmp_path / "without", short))
    summary = pcformer.fit(tiny_config(tmp_path / "with", short | tables))
    added = 16 * (37 + 2 * summary["data"]["vocab_size"])
    assert summary["parameters"] == {name: count + added for name, count in without["parameters"].items()}
    assert summary["flops_per_token"] == without["flops_per_token"]


@pytest.mark.parametrize("kind", ["plain", "predictive"])
def test_an_export_generates_as_the_run_does_with_left_padding_and_past_the_context(kind, tmp_path):
    transformers = pytest.importorskip("transformers")
    settings = {f"model.{name}": value for name, value in SHAPE.items()} | {"model.kind": kind, "train.lr": 0.1}
    config = tiny_config(
        tmp_path, settings | {"model.predictive.place": "output", "model.predictive.observation": "head"}
    )
    pcformer.fit(config)
    pcformer.export(config.out, tmp_path / "export", "transformers")
    task, prompts = pcformer.load(config.out, "cpu"), ["the fox sees a", "Zoë"]
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export", trust_remote_code=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "export", padding_side="left")
    padded = tokenizer(prompts, padding=True, return_tensors="pt")
    with torch.no_grad():
        logits = model(**padded).logits
        for row, real in enumerate(padded.attention_mask.bool()):
            ids = padded.input_ids[row, real][None]
            torch.testing.assert_close(logits[row, real], task.model.logits(Batch(ids, ids))[0])

    [ours] = TextSession(task.model.decoder, task.model.vocabulary).complete(ids.tolist(), 24, Sampling(temperature=0))
    theirs = model.generate(**padded, max_new_tokens=24, do_sample=False, eos_token_id=None)
    assert theirs[-1, -24:].tolist() == ours
