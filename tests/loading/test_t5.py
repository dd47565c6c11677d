"""T5 against `transformers`: tiny random checkpoints, and t5-small where real data is at hand."""

import json
import shutil

import pytest
import torch
import transformers

import pcformer
from pcformer.cli.main import main
from pcformer.data.sentences import encode_sentences
from pcformer.decoding.beam import BeamSettings
from pcformer.errors import UserError
from pcformer.runs.folder import RunFolder
from tests.loading.checkpoints import config_from, save_t5_checkpoint, settings_from, started

SOURCES = ["the fox sees a small red dog and the dog sees the fox", "a cat", "the old dog runs"]
TARGETS = ["a dog", "the small cat sees the old red fox and runs to a dog", "the cat runs"]
VERSIONS = {"t5": {}, "flan": {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}}


@pytest.fixture(scope="module", params=VERSIONS)
def checkpoint(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    save_t5_checkpoint(folder, **VERSIONS[request.param])
    return folder


def opened(name, **trust):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, **trust).eval()
    return model, transformers.AutoTokenizer.from_pretrained(name, **trust)


def their_inputs(tokenizer, sources, language="German"):
    prompts = [f"translate English to {language}: {source}" for source in sources]
    return tokenizer(prompts, padding=True, return_tensors="pt", return_token_type_ids=False)


@torch.no_grad()
def assert_same_logits(task, theirs, tokenizer, language="German"):
    labels = tokenizer(text_target=TARGETS, padding=True, return_tensors="pt")
    expected = theirs(**their_inputs(tokenizer, SOURCES, language), labels=labels.input_ids).logits
    difference = task.model.eval().logits(task.batch(SOURCES, TARGETS)) - expected
    assert difference[labels.attention_mask.bool()].abs().max() < 1e-4


def our_translations(task, sources, beam, max_tokens):
    """The model's own output, before `translate` repairs numbers, markup and unknown characters."""
    found = task.translator(BeamSettings(beam, 0, max_tokens)).search_ids(encode_sentences(task.codec, sources))
    return [" ".join(task.codec.decode(ids).split()) for ids in found]


def their_translations(theirs, tokenizer, sources, beam, max_tokens):
    """The two libraries' length penalties differ in form, so they are compared without one."""
    search = {"length_penalty": 0.0, "early_stopping": "never"} if beam > 1 else {}
    found = theirs.generate(**their_inputs(tokenizer, sources), num_beams=beam, max_new_tokens=max_tokens, **search)
    return [" ".join(text.split()) for text in tokenizer.batch_decode(found, skip_special_tokens=True)]


def test_logits_are_those_of_transformers(checkpoint):
    assert_same_logits(pcformer.load(checkpoint), *opened(checkpoint))
    assert_same_logits(pcformer.load(checkpoint, overrides={"data.target": "fr"}), *opened(checkpoint), "French")


@pytest.mark.parametrize("beam", [1, 4])
def test_beam_search_gives_the_outputs_of_transformers(checkpoint, beam):
    ours = our_translations(pcformer.load(checkpoint), SOURCES, beam, 14)
    assert any(ours)
    assert ours == their_translations(*opened(checkpoint), SOURCES, beam, 14)


def test_the_makers_penalties_apply_as_in_transformers(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "copy")
    settings = transformers.GenerationConfig.from_pretrained(folder)
    settings.update(repetition_penalty=1.5, no_repeat_ngram_size=1)
    settings.save_pretrained(folder)
    ours = our_translations(pcformer.load(folder), SOURCES, 1, 14)
    assert ours == their_translations(*opened(folder), SOURCES, 1, 14)
    assert ours != our_translations(pcformer.load(checkpoint), SOURCES, 1, 14)


def test_an_activation_that_overrules_the_usual_one_is_refused(tmp_path):
    transformers.T5Config(feed_forward_proj="gated-gelu", dense_act_fn="gelu").save_pretrained(tmp_path)
    with pytest.raises(UserError, match="dense_act_fn gelu,"):
        pcformer.load(tmp_path)


def translating(folder, overrides=None):
    pairs = folder / "pairs.tsv"
    pairs.write_text("source\ttarget\n" + "".join(f"{a}\t{b}\n" for a, b in zip(SOURCES, SOURCES[::-1], strict=True)))
    paths = {"data.train": str(pairs), "data.valid": str(pairs), "data.max_length_ratio": 9}
    return paths | {"task": "translation", "model.context": 64, "train.batch_tokens": 128} | (overrides or {})


@pytest.mark.parametrize("kind", ["predictive", "plain", "strong"])
def test_a_run_starts_exactly_at_the_published_model(checkpoint, tmp_path, kind):
    task = started(checkpoint, tmp_path, translating(tmp_path, {"model.kind": kind})).task
    assert_same_logits(task, *opened(checkpoint))


def test_a_query_that_would_change_the_model_is_refused(checkpoint, tmp_path):
    with pytest.raises(UserError, match=r"model\.predictive\.query"):
        started(checkpoint, tmp_path, translating(tmp_path, {"model.predictive.query": "sum"}))


@pytest.mark.parametrize("kind", ["predictive", "plain"])
def test_an_export_translates_plain_sentences_as_the_run_does(checkpoint, tmp_path, kind):
    # A widened twin's decoder would have another FFN than its encoder, which a T5 cannot.
    settings = {"model.kind": kind, "model.ffn_width": 40, "train.steps": 2, "train.lr": 0.01}
    pcformer.fit(config_from(checkpoint, tmp_path, translating(tmp_path, settings | {"data.target": "fr"})))
    main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "out"), "--format", "transformers"])
    ours, (theirs, tokenizer) = pcformer.load(tmp_path / "run"), opened(tmp_path / "out", trust_remote_code=True)
    batch = tokenizer(SOURCES, padding=True, return_tensors="pt")
    written = tokenizer.batch_decode(theirs.generate(**batch, max_new_tokens=6), skip_special_tokens=True)
    assert [" ".join(line.split()) for line in written] == our_translations(ours, SOURCES, 1, 6)
    assert theirs.generation_config.max_length == 65
    assert theirs.config.model_type == "pcformer"  # A t5 would load without remote code, and lose the prefix.
    assert tokenizer(TARGETS).input_ids == encode_sentences(ours.codec, TARGETS)
    # A prefix that the user writes out is not doubled, and the labels have none.
    assert_same_logits(ours, theirs, tokenizer, "French")
    assert_same_logits(pcformer.load(tmp_path / "out"), theirs, tokenizer, "French")
    assert "translate English to French:" in (tmp_path / "out/README.md").read_text()


@torch.no_grad()
def test_a_plain_model_without_a_prefix_is_exported_as_an_ordinary_t5(checkpoint, tmp_path):
    settings = {"model.kind": "plain", "model.ffn_width": 40, "train.steps": 2, "train.lr": 0.01, "data.prefix": ""}
    pcformer.fit(config_from(checkpoint, tmp_path, translating(tmp_path, settings)))
    pcformer.export(tmp_path / "run", out := tmp_path / "out", "transformers")
    ours, (theirs, tokenizer) = pcformer.load(tmp_path / "run"), opened(out, trust_remote_code=False)
    stored = json.loads((out / "config.json").read_text())
    assert (stored["model_type"], stored["tie_word_embeddings"]) == ("t5", ours.config.model.tie_embeddings)
    assert theirs.generation_config.max_length == 65
    expected = theirs(**tokenizer(SOURCES[:1], text_target=TARGETS[:1], return_tensors="pt")).logits
    for task in ours, pcformer.load(out):
        assert (task.model.logits(task.batch(SOURCES[:1], TARGETS[:1])) - expected).abs().max() < 1e-4


@pytest.mark.parametrize("checkpoint", ["t5"], indirect=True)
def test_compare_and_attack_take_it(checkpoint, tmp_path, capsys):
    settings = settings_from(checkpoint, tmp_path, translating(tmp_path, {"train.steps": 2}))
    (tmp_path / "t5.yaml").write_text(json.dumps(settings))
    plan = ["--variants", "predictive,plain", "--seeds", "1", "--rates", "0.001", "--extend", "0"]
    main(["compare", "--config", str(tmp_path / "t5.yaml"), *plan])
    runs = [RunFolder(path) for path in (tmp_path / "run/runs").iterdir()]
    [run] = [run for run in runs if run.read_config().model.kind == "predictive"]
    assert any(row.get("valid/free_energy", 0) > 0 for row in run.metrics.read())
    capsys.readouterr()
    main(["attack", str(run.path), "--attacks", "typos", "--out", str(tmp_path / "attack"), "--json"])
    [attacked] = json.loads(capsys.readouterr().out)["runs"]
    assert attacked["clean_chrf"] == pytest.approx(pcformer.load(run.path).evaluate()["chrf"])


def test_surprise_follows_a_translation(checkpoint, capsys):
    main(["surprise", str(checkpoint), "--text", f"{SOURCES[0]}\t{TARGETS[0]}", "--json"])
    shown, (theirs, tokenizer) = json.loads(capsys.readouterr().out), opened(checkpoint)
    loss = theirs(**their_inputs(tokenizer, SOURCES[:1]), labels=tokenizer(TARGETS[:1], return_tensors="pt").input_ids)
    assert "".join(shown["pieces"]) == f"{TARGETS[0]}\n"
    assert torch.tensor(shown["surprisal"]).mean() == pytest.approx(loss.loss.item(), abs=1e-4)


def test_unknown_characters_are_named_and_special_tokens_stay_text(checkpoint, capsys, monkeypatch):
    task = pcformer.load(checkpoint)
    monkeypatch.setattr("pcformer.tasks.translator.beam_search", lambda *_: [task.codec.encode("a Zoë")])
    assert task.translate(["the fox sees Zoë"]) == ["a Zoë"]
    assert task.translate(["the fox"]) == ["a Zo\u2047"]
    assert "cannot write" in capsys.readouterr().err
    assert not {task.codec.boundary_id, task.codec.start_id} & {*task.codec.encode("a </s> fox<pad>")}


def test_languages_that_it_has_not_learned_are_named(checkpoint, capsys):
    pcformer.load(checkpoint, overrides={"data.source": "de-AT", "data.target": "en"})
    assert "T5 learned to translate English into" in capsys.readouterr().err
    with pytest.raises(UserError, match="needs the name of the language pl"):
        pcformer.load(checkpoint, overrides={"data.target": "pl"})


def test_t5_small(real_data):
    sources = (real_data / "wmt14/newstest2013.en").read_text().splitlines()[:4]
    task, (theirs, tokenizer) = pcformer.load("google-t5/t5-small"), opened("google-t5/t5-small")
    assert_same_logits(task, theirs, tokenizer)
    assert our_translations(task, sources, 4, 24) == their_translations(theirs, tokenizer, sources, 4, 24)
