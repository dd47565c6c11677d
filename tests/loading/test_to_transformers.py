import io
import json
from pathlib import Path

import pytest
import sentencepiece
import torch
import transformers
import yaml
from hypothesis import given
from lightning.pytorch import Trainer
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoModelForSequenceClassification, AutoTokenizer

import pcformer
from pcformer.cli.main import main
from pcformer.config.data import DataConfig
from pcformer.data.sentences import encode_sentences
from pcformer.data.subwords import train_tokenizer
from pcformer.data.tokenizer import REPLACEMENT, SentencePieceTokenizer
from pcformer.errors import UserError
from pcformer.loading.tokenizer_export import for_running_text, for_sentences
from pcformer.runs.folder import RunFolder
from tests.data.test_tokenizer import CODE, TEXTS
from tests.loading.checkpoints import (
    CHAT,
    END,
    LLAMA3_ROPE,
    VOCABULARY,
    assert_same_logits,
    config_from,
    logits_of,
    save_chat_checkpoint,
    save_checkpoint,
    some_ids,
    started,
    with_random_weights,
)
from tests.support import tiny_config

RELEASED = Path(__file__).parents[1] / "fixtures/format-1"
PROMPTS = ["the fox", "my aunt sees the old fox today and", "a"]


class Doubling(pcformer.PredictiveDecoderLayer):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.register_buffer("factor", torch.tensor(2.0), persistent=False)

    def forward(self, x, ctx=None, state=None):
        return super().forward(self.factor * x, ctx, state)


def exported(run, out, auto=AutoModelForCausalLM, trust=True, layer=None):
    pcformer.export(run, out, "transformers", layer)
    tokenizer = AutoTokenizer.from_pretrained(out, trust_remote_code=trust)
    return pcformer.load(run, "cpu", layer), auto.from_pretrained(out, trust_remote_code=trust), tokenizer


def assert_same_text(ours, theirs, tokenizer, prompt="the fox sees"):
    batch = tokenizer(prompt, return_tensors="pt")
    assert batch.input_ids[0].tolist() == ours.codec.prompt_ids(prompt)
    written = theirs.generate(**batch, max_new_tokens=5, do_sample=False)[0, batch.input_ids.shape[1] :]
    text = tokenizer.decode(written, skip_special_tokens=True)
    assert text.replace(REPLACEMENT, "") == ours.generate(prompt, 5, temperature=0).replace(REPLACEMENT, "")


@pytest.fixture(scope="module")
def language(tmp_path_factory):
    folder = tmp_path_factory.mktemp("language")
    predictive = {"memory": "recall", "working_memory": 2, "horizon": 2, "standardise": True}
    return with_random_weights(tiny_config(folder, {"train.steps": 0, "model.predictive": predictive}))


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch_has_our_logits_and_loss(language, tmp_path, side):
    ours, theirs, tokenizer = exported(language, tmp_path / "out")
    batch = tokenizer(PROMPTS, padding=True, padding_side=side, return_tensors="pt")
    for prompt, logits, real in zip(PROMPTS, theirs(**batch).logits, batch.attention_mask.bool(), strict=True):
        ids = torch.tensor([ours.codec.prompt_ids(prompt)])
        assert_same_logits(logits[real], expected := logits_of(ours.model, ids)[0])
        loss = torch.nn.functional.cross_entropy(expected[:-1], ids[0, 1:])
        assert theirs(ids, labels=ids).loss.item() == pytest.approx(loss.item(), abs=1e-5)


def test_generate_writes_our_text_with_its_cache_in_padded_batches_and_past_the_context(tmp_path):
    ours, theirs, tokenizer = exported(RELEASED / "memories/run", tmp_path / "out")
    batch, length = tokenizer(PROMPTS, padding=True, padding_side="left", return_tensors="pt"), 60
    assert length > ours.config.model.context
    read = []
    theirs.model.decoder.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].shape[1]))
    written = theirs.generate(**batch, max_new_tokens=length)[:, batch.input_ids.shape[1] :]
    assert tokenizer.batch_decode(written) == [ours.generate(prompt, length, temperature=0) for prompt in PROMPTS]
    assert read.count(1) == length - 1


def test_beams_in_a_padded_batch_equal_those_of_each_prompt_alone_without_a_cache(language, tmp_path):
    _, theirs, tokenizer = exported(language, tmp_path / "out")
    prompts, search = ["the fox", "a"], {"max_new_tokens": 8, "num_beams": 3}
    written = theirs.generate(**tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt"), **search)
    for prompt, row in zip(prompts, written, strict=True):
        alone = theirs.generate(**tokenizer(prompt, return_tensors="pt"), **search, use_cache=False)
        assert row[-8:].tolist() == alone[0, -8:].tolist()


def test_the_folder_opens_in_pcformer_too_and_holds_nothing_private(language, tmp_path):
    main(["export", language, "--out", str(out := tmp_path / "out"), "--format", "transformers"])
    ours, again = pcformer.load(language, "cpu"), pcformer.load(out, "cpu")
    assert (again.codec.digest, again.generate("the", 9)) == (ours.codec.digest, ours.generate("the", 9))
    assert not any(str(Path(language).parent).encode() in path.read_bytes() for path in out.rglob("*.*"))
    card = (out / "README.md").read_text(encoding="utf-8")
    assert all(part in card for part in ["AutoModelForCausalLM", "perplexity", "train hash", "model.width"])
    assert yaml.safe_load(card.split("---")[1])["pipeline_tag"] == "text-generation"


def test_a_layer_of_ones_own_is_imported_by_the_exported_code(tmp_path):
    run = with_random_weights(tiny_config(tmp_path, {"train.steps": 0}), Doubling)
    with pytest.raises(UserError, match="Pass --layer"):
        pcformer.export(run, tmp_path / "out", "transformers")
    ours, theirs, _ = exported(run, tmp_path / "out", layer=Doubling)
    assert_same_logits(theirs(some_ids()).logits, logits_of(ours.model, some_ids()))


@pytest.mark.parametrize(
    ("family", "variant"),
    [
        ("gpt2", {}),
        ("gpt_neox", {}),
        ("llama", {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 500.0}, "tie_word_embeddings": True}),
        ("qwen2", {}),
        ("qwen3", {}),
    ],
)
def test_a_plain_twin_of_a_published_model_is_of_that_family_again(tmp_path, family, variant):
    save_checkpoint(tmp_path / "model", family, **variant)
    run = with_random_weights(config_from(tmp_path / "model", tmp_path, {"model.kind": "plain", "model.context": 16}))
    assert any(".added." in name for name in load_file(RunFolder(run).weights))
    ours, theirs, tokenizer = exported(run, tmp_path / "out", trust=False)
    assert theirs.config.model_type == family
    assert theirs.config.max_position_embeddings == (16 if family == "gpt2" else 32)
    assert_same_text(ours, theirs, tokenizer)
    assert_same_logits(theirs(some_ids()).logits, logits_of(ours.model, some_ids()))


@pytest.mark.parametrize("kind", ["plain", "predictive"])
def test_the_chat_template_and_the_stop_tokens_are_handed_on(tmp_path, kind):
    before = save_chat_checkpoint(tmp_path / "model")
    pcformer.fit(config_from(tmp_path / "model", tmp_path, {"model.kind": kind}))
    ours, theirs, after = exported(tmp_path / "run", tmp_path / "out")
    assert after.apply_chat_template(CHAT) == before.apply_chat_template(CHAT)
    assert (after.eos_token, theirs.generation_config.eos_token_id) == (before.eos_token, ours.codec.special.end_ids)


@pytest.mark.parametrize("kind", ["plain", "predictive"])
def test_the_makers_generation_settings_are_handed_on_and_the_boundary_ends_a_text(tmp_path, kind):
    save_checkpoint(source := tmp_path / "model", "llama", vocab_size=VOCABULARY + 1, eos_token_id=VOCABULARY)
    tokenizer = AutoTokenizer.from_pretrained(source, padding_side="left")
    tokenizer.add_special_tokens({"bos_token": END, "eos_token": "</s>"})
    tokenizer.save_pretrained(source)
    settings = {"repetition_penalty": 3.0, "temperature": 0.6, "do_sample": True, "min_p": 0.1, "max_new_tokens": 7}
    (source / "generation_config.json").write_text(json.dumps(settings | {"eos_token_id": VOCABULARY}))
    pcformer.fit(config_from(source, tmp_path, {"model.kind": kind}))
    ours, theirs, tokenizer = exported(tmp_path / "run", tmp_path / "out")
    assert theirs.generation_config.to_dict().items() >= settings.items()
    assert theirs.generation_config.eos_token_id == [VOCABULARY, 0]
    assert tokenizer.padding_side == "left"
    assert_same_text(ours, theirs, tokenizer)


def test_a_qwen2_with_a_tokenizer_of_its_own_keeps_it_without_remote_code(tmp_path):
    shape = {"kind": "plain", "qkv_bias": True, "bias": False, "norm": "rms", "activation": "swiglu"}
    shape |= {"qk_norm": False, "scale_embeddings": False}
    run = with_random_weights(tiny_config(tmp_path, {"train.steps": 0, "model": shape}))
    ours, theirs, tokenizer = exported(run, tmp_path / "out", trust=False)
    assert theirs.config.model_type == "llama"
    assert_same_text(ours, theirs, tokenizer)
    assert_same_logits(theirs(some_ids()).logits, logits_of(ours.model, some_ids()))


def test_an_export_that_would_behave_otherwise_is_not_written(language, tmp_path, monkeypatch):
    monkeypatch.setattr("pcformer.loading.to_transformers.for_running_text", lambda ours: for_sentences(ours, "$A"))
    with pytest.raises(UserError, match="its tokenizer gives other ids"):
        pcformer.export(language, tmp_path, "transformers")
    monkeypatch.undo()
    monkeypatch.setattr("pcformer.loading.wrapper_base.Wrapper.embed", lambda self, ids, _: torch.ones(*ids.shape, 16))
    with pytest.raises(UserError, match="logits differ"):
        pcformer.export(language, tmp_path, "transformers")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("defence", "typed"), [("spelling", "the fxo"), ("known_words", "th e fxo qqqqqq")])
def test_a_classifier_with_the_spelling_defence_corrects_typos_there_too(tmp_path, defence, typed):
    data = {f"data.{split}": str(RELEASED / f"classification/{split}.tsv") for split in ("train", "valid")}
    settings = data | {"task": "classification", "train.steps": 0, f"model.defence.{defence}": True}
    run = with_random_weights(tiny_config(tmp_path, settings))
    ours, theirs, tokenizer = exported(run, tmp_path / "out", AutoModelForSequenceClassification)
    assert tokenizer(typed) == tokenizer("the fox")
    assert_same_logits(theirs(**tokenizer([typed], return_tensors="pt")).logits, ours([typed]))


def test_a_classifier_gives_our_probabilities_in_a_pipeline(tmp_path):
    run = RELEASED / "classification/run"
    ours, theirs, tokenizer = exported(run, tmp_path / "out", AutoModelForSequenceClassification)
    texts = [*PROMPTS, "  the\told\u00a0 fox \n", "the fox " * 99]
    classify = transformers.pipeline("text-classification", theirs, tokenizer=tokenizer, device="cpu")
    for answer, shares in zip(classify(texts, batch_size=5), ours(texts).softmax(-1), strict=True):
        assert answer == {"label": ours.codec.labels[shares.argmax()], "score": pytest.approx(shares.max().item())}


def test_a_classifier_of_pairs_from_a_published_model_gives_our_logits(gpt2, tmp_path):
    rows = "".join(f"{one}\t{other}\t{len(one) % 2}\n" for one in PROMPTS for other in PROMPTS)
    (path := tmp_path / "pairs.tsv").write_text(f"question\tsentence\tlabel\n{rows}")
    settings = {"task": "classification", "data.train": str(path), "data.valid": str(path)}
    run = with_random_weights(config_from(gpt2, tmp_path, settings))
    ours, theirs, tokenizer = exported(run, tmp_path / "out", AutoModelForSequenceClassification)
    batch = tokenizer(["the fox", "a"], ["a  heron", "my aunt"], padding=True, return_tensors="pt")
    assert_same_logits(theirs(**batch).logits, ours([("the fox", "a  heron"), ("a", "my aunt")]))
    long = [("the fox " * 30, "a heron"), ("a", "my aunt " * 30), ("the fox " * 20, "my aunt " * 30), ("a", "a")]
    assert_same_logits(theirs(**tokenizer(long, padding=True, return_tensors="pt")).logits, ours(long))


def test_a_translator_gives_our_loss_and_our_translations(tmp_path):
    ours, theirs, tokenizer = exported(RELEASED / "fluent/run", tmp_path / "out", AutoModelForSeq2SeqLM)
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    written = tokenizer.batch_decode(theirs.generate(**batch, max_new_tokens=12), skip_special_tokens=True)
    assert [" ".join(line.split()) for line in written] == ours.translate(PROMPTS, beam=1, max_tokens=12)
    beams = [theirs.generate(**batch, max_new_tokens=12, num_beams=3, use_cache=cache) for cache in (True, False)]
    assert torch.equal(*beams)
    pairs = ours.batch(PROMPTS, ["heute", "die alte", "malt"])
    assert_same_logits(theirs(**batch, labels=pairs.targets).logits[:, :2], ours.model.logits(pairs)[:, :2])


@pytest.mark.parametrize("kind", ["plain", "predictive"])
def test_a_lightning_checkpoint_is_exported_and_can_start_a_run(gpt2, tmp_path, kind):
    module, data = pcformer.lightning_parts(config_from(gpt2, tmp_path, {"model.kind": kind, "train.steps": 1}))
    trainer = Trainer(
        max_steps=1, logger=False, enable_checkpointing=False, enable_progress_bar=False, accelerator="cpu"
    )
    trainer.fit(module, data)
    trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    ours, theirs, tokenizer = exported(path, tmp_path / "out")
    assert_same_text(ours, theirs, tokenizer)
    for logits in theirs(some_ids()).logits, logits_of(started(path, tmp_path / "next").model, some_ids()):
        assert_same_logits(logits, logits_of(module.model, some_ids()))
    assert not any(str(tmp_path.parent).encode() in file.read_bytes() for file in (tmp_path / "out").rglob("*.*"))


def test_a_model_of_frames_is_refused(tmp_path):
    with pytest.raises(UserError, match="no Auto class for the frames task"):
        pcformer.export(RELEASED / "frames/run", tmp_path, "transformers")
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def converted():
    ours = train_tokenizer(DataConfig(vocab_size=600), CODE.split("\n"), "code")
    return ours, for_running_text(ours), for_sentences(ours, "$A BOUNDARY")


@given(text=TEXTS)
def test_our_sentencepiece_model_encodes_any_text_the_same_as_a_tokenizer_json(converted, text):
    ours, running, sentences = converted
    assert running.encode(text) == ours.prompt_ids(text)
    assert running.decode(ours.prompt_ids(text), skip_special_tokens=True) == text
    assert [sentences.encode(text)] == encode_sentences(ours, [text])


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_a_sentencepiece_model_with_that_librarys_defaults_converts_too(kind):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CODE.split("\n")), model_writer=model, model_type=kind, vocab_size=200, minloglevel=2
    )
    ours, text = SentencePieceTokenizer(model.getvalue()), " Wrap the  text\ninto \ufb01ve lines. "
    assert for_running_text(ours).encode(text) == ours.prompt_ids(text)
