"""Batches of conversations, and runs that learn them."""

from collections import Counter

import pytest
import torch
import transformers

import pcformer
from pcformer.data.batches import Batch
from pcformer.data.language import LanguageData
from pcformer.model.vocabulary import IGNORE
from pcformer.training.curriculum import scheduled_sampling
from tests.conversations.support import MARKED_TEMPLATE, config_for, made_up_chats, turns, write_chats
from tests.loading.checkpoints import save_t5_checkpoint
from tests.support import CURRICULUM, made_up_text, randomise

CHATS = made_up_chats(40)


@pytest.fixture
def chats(tmp_path):
    return write_chats(tmp_path / "chats.jsonl", CHATS)


def test_the_loss_is_that_of_transformers_on_the_replies(model, theirs, chats):
    oracle, nats, targets = transformers.AutoModelForCausalLM.from_pretrained(model), 0.0, 0
    for messages in CHATS:
        encoded = theirs.apply_chat_template(
            messages, chat_template=MARKED_TEMPLATE, return_assistant_tokens_mask=True, return_tensors="pt"
        )
        ids, mask = encoded["input_ids"], encoded["assistant_masks"].bool()
        with torch.no_grad():
            nats += oracle(ids, labels=ids.where(mask, IGNORE)).loss.item() * int(mask.sum())
        targets += int(mask.sum())
    metrics = pcformer.load(model, "cpu").evaluate(chats)
    assert metrics["loss"] == pytest.approx(nats / targets, abs=1e-5)
    assert (metrics["tokens"], metrics["conversations"]) == (targets, len(CHATS))
    assert not {"bits_per_byte", "word_perplexity"} & metrics.keys()


@pytest.mark.parametrize("memory", ["average", "recall"])
def test_examples_do_not_see_each_other(memory, tmp_path):
    """Loss and free energy of a batch are the sums over its conversations, each run alone and without padding."""
    chats = write_chats(tmp_path / "a.jsonl", CHATS[:6])
    settings = {"model.predictive.memory": memory, "data.tokenizer": "bytes", "train.batch_tokens": 4096}
    module, data = pcformer.lightning_parts(config_for(chats, settings))
    model, [batch] = randomise(module.task.model), data.step_batch(0).micro_batches
    assert len(set(batch.lengths.tolist())) > 2
    alone = [model(Batch(a[None, :size], b[None, :size])) for a, b, size in zip(*batch[:3], strict=True)]
    together = model(batch)
    torch.testing.assert_close(together.task, sum(one.task for one in alone))
    torch.testing.assert_close(together.energy.sums, sum(one.energy.sums for one in alone))


def test_an_epoch_has_each_conversation_once_and_little_padding(ours, tmp_path):
    data = LanguageData(config_for(write_chats(tmp_path / "a.jsonl", made_up_chats(300))), ours)
    counts = data.prepare()
    batches = [data.step_batch(step).micro_batches[0] for step in range(data.steps_per_epoch())]
    rows = Counter(tuple(row[:size].tolist()) for one in batches for row, size in zip(one[0], one[2], strict=True))
    assert (len(rows), set(rows.values())) == (285, {1})
    assert max(batch.inputs.numel() for batch in batches) <= 512
    padding = 1 - sum(map(len, rows)) / sum(batch.inputs.numel() for batch in batches)
    assert padding == pytest.approx(counts["padding"])
    assert padding <= 0.02
    assert sum(int((batch.targets != IGNORE).sum()) for batch in batches) == counts["train_targets"]


def test_long_conversations_are_cut_or_left_out_and_named(ours, tmp_path, capsys):
    path = write_chats(tmp_path / "a.jsonl", [turns("a", "b"), turns("a", "b " * 50), turns("a " * 50, "b")])
    rows = LanguageData(config_for(path, {"data.test": str(path), "model.context": 48}), ours).rows("test")
    [batch], said = rows.in_order_of_length(999), capsys.readouterr().err
    assert rows.counts == {"conversations": 2, "cut": 1, "dropped_too_long": 1, "dropped_no_reply": 0}
    assert batch.targets[0, 47:].tolist() == [rows[1][0][48]]
    assert f"1 of 3 conversations is left out, as no reply starts within 48 tokens ({path}, line 3)" in said
    assert f"1 of 3 conversations is cut after 48 tokens ({path}, line 2). Raise model.context" in said
    with pytest.raises(pcformer.UserError, match=r"No reply in .* starts within 8 tokens\. Raise model\.context"):
        LanguageData(config_for(path, {"data.test": str(path), "model.context": 8}), ours).rows("test")


def test_scheduled_sampling_leaves_the_users_messages_alone(chats):
    module, data = pcformer.lightning_parts(config_for(chats, CURRICULUM | {"data.tokenizer": "bytes"}))
    [batch] = data.step_batch(0).micro_batches
    changed = scheduled_sampling(module.model, batch, torch.zeros(()), module.config.curriculum).inputs != batch.inputs
    assert changed.any()
    assert (batch.targets.roll(1, dims=1)[changed] != IGNORE).all()


@pytest.mark.parametrize("start", ["scratch", "template"])
def test_a_run_learns_to_reply_and_stop_in_both_libraries(start, model, tmp_path, monkeypatch):
    chats = write_chats(tmp_path / "chats.jsonl", (turns(f"{number}?", "the fox") for number in range(40)))
    source = {"model.pretrained": str(model)} | {"model.kind": "plain"} if start == "template" else {"model.layers": 1}
    settings = {"train.steps": 25, "train.lr": 0.03, "train.batch_tokens": 128}
    config = config_for(chats, source | settings | {"train.eval_every": 25, "train.checkpoint_every": 25})
    summary, task = pcformer.fit(config), pcformer.load(config.out, "cpu")
    assert summary["samples"][0]["reply"] == task.chat(temperature=0).ask("7?") == "the fox"
    assert task.evaluate()["loss"] == pytest.approx(summary["valid"]["loss"])

    pcformer.export(config.out, tmp_path / "exported", "transformers")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    tokenizer, exported = (
        auto.from_pretrained(tmp_path / "exported", trust_remote_code=start == "scratch")
        for auto in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM)
    )
    ids = tokenizer.apply_chat_template(turns("7?"), add_generation_prompt=True, return_tensors="pt")["input_ids"]
    assert ids[0].tolist() == task.codec.chat_ids(turns("7?"))
    written = exported.generate(ids, max_new_tokens=20)
    assert tokenizer.decode(written[0, ids.shape[1] : -1]) == "the fox"


def test_a_base_model_keeps_its_default_template_and_a_changed_split_is_noticed(model, chats, tmp_path):
    (base := tmp_path / "base").mkdir()
    for file in model.iterdir():
        if file.name != "chat_template.jinja":
            (base / file.name).write_bytes(file.read_bytes())
    config = config_for(chats, {"model.pretrained": str(base)})
    before = pcformer.fit(config)
    after = pcformer.fit(config_for(chats, {"model.pretrained": str(base), "train.steps": 3}))
    assert (after["step"], after["data"]) == (3, before["data"])
    task = pcformer.load(config.out, "cpu")
    assert (
        task.codec.render_chat(turns("a", "b", "c")) == "User:\na\nAssistant:\nb<|endoftext|>\nUser:\nc\nAssistant:\n"
    )

    (text := tmp_path / "a.txt").write_text(made_up_text(9), encoding="utf-8")
    assert task.evaluate(text)["bits_per_byte"] > 0
    for refused in {"stride": 8}, {"memory": True}:
        with pytest.raises(pcformer.UserError, match="this data holds conversations"):
            task.evaluate(**refused)
    with pytest.raises(pcformer.UserError, match="holds conversations, but running text is needed"):
        task.rollout()
    write_chats(chats, CHATS[1:])
    with pytest.raises(pcformer.UserError, match="has changed since the run was trained"):
        task.evaluate()


def test_t5_is_refused(chats, tmp_path):
    save_t5_checkpoint(tmp_path / "t5")
    with pytest.raises(pcformer.UserError, match="is an encoder-decoder model"):
        pcformer.prepare(config_for(chats, {"model.pretrained": str(tmp_path / "t5")}))


def test_a_chat_decodes_with_packed_copies_that_follow_the_weights(model, monkeypatch):
    monkeypatch.setattr("pcformer.model.packing.LEAST_UNCACHED_WEIGHTS", 1)
    task = pcformer.load(model, "cpu")
    chat, weight, used = task.chat(max_tokens=20, temperature=0), task.model.vocabulary.output_weight, []

    def weight_in_a_turn():
        with task.model.decoder.register_forward_hook(lambda *_: used.append(weight.data)):
            pieces = chat.stream("the fox")
            next(pieces)
        assert weight.is_contiguous()
        return used[-1]

    first, second = weight_in_a_turn(), weight_in_a_turn()
    assert (first.is_contiguous(), first.data_ptr()) == (False, second.data_ptr())
    with torch.no_grad():
        weight.mul_(2)
    assert weight_in_a_turn().equal(2 * first)
