"""A run folder that has moved, and an exported one, need nothing but themselves."""

import json
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import sentencepiece
from safetensors.torch import load_file, save_file

import pcformer
from pcformer import UserError, load_config
from pcformer.cli.main import main
from pcformer.config.paths import WITHHELD, without_local_paths
from pcformer.data.tokenizer import SentencePieceTokenizer
from pcformer.loading.privacy import public_config, public_sentencepiece
from tests.support import made_up_text
from tests.training.runs import Run

PRIVATE = "secret-place"


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    """Both kinds of copy, once the data, the cache and the run itself are gone."""
    home, away = tmp_path_factory.mktemp(PRIVATE), tmp_path_factory.mktemp("away")
    run = Run(home, {"data.cache": home / "cache", "log.wandb_project": PRIVATE})
    summary, text = run.fit(), away / "new.txt"
    text.write_text(made_up_text(20, seed=5), encoding="utf-8")
    task = pcformer.load(run.path)
    expected = {"text": task.generate("the fox", 12), "figures": task.evaluate(text), "summary": summary}
    main(["export", str(run.path), "--out", str(away / "exported")])
    shutil.move(run.path, away / "moved é")
    shutil.rmtree(home)
    return SimpleNamespace(home=home, away=away, new_text=text, exported=away / "exported", **expected)


@pytest.mark.parametrize("name", ["moved é", "exported"])
def test_a_copy_generates_and_evaluates_as_the_original_did(copies, name, capsys):
    main(["evaluate", str(copies.away / name), "--data", str(copies.new_text), "--json"])
    assert json.loads(capsys.readouterr().out) == copies.figures
    assert pcformer.load(copies.away / name).generate("the fox", 12) == copies.text
    assert not copies.home.exists()


def test_an_export_holds_a_card_and_no_checkpoint_path_or_corpus_text(copies):
    files = {path.name: path.read_bytes() for path in copies.exported.iterdir()}
    assert set(files) - {"fingerprints.json"} == {
        "README.md",
        "config.yaml",
        "model.safetensors",
        "summary.json",
        "tokenizer.model",
    }
    assert b"Validation metrics" in files["README.md"]
    assert json.loads(files["summary.json"])["valid"] == copies.summary["valid"]
    phrases = {" ".join(line.split()[1:4]) for line in made_up_text(300).splitlines()}
    assert any(phrase in copies.summary["samples"][0]["prompt"] for phrase in phrases)
    for private in PRIVATE, str(copies.home.parent), "train.txt", *phrases:
        assert not any(private.encode() in content for content in files.values()), private


@pytest.mark.parametrize(
    ("key", "value", "on_hub", "exported"),
    [
        ("data.hub", "Salesforce/wikitext", False, "Salesforce/wikitext"),
        ("data.hub", "/data/wikitext", False, WITHHELD),
        ("data.tokenizer", "mine.model", False, WITHHELD),
        ("model.pretrained", "runs/first", False, WITHHELD),
        ("model.pretrained", "openai-community/gpt2", True, "openai-community/gpt2"),
    ],
)
def test_hub_names_are_handed_on_and_paths_are_not(key, value, on_hub, exported):
    section, name = key.split(".")
    config = without_local_paths(load_config(overrides={key: value}), pretrained_on_hub=on_hub)
    assert getattr(getattr(config, section), name) == exported


def test_an_export_overwrites_nothing_and_can_be_tried_again(copies, tmp_path):
    with pytest.raises(UserError, match="already exists"):
        pcformer.export(copies.away / "moved é", copies.exported)
    broken = shutil.copytree(copies.exported, tmp_path / "broken")
    (broken / "summary.json").write_text("{")
    with pytest.raises(UserError, match=r"summary\.json is damaged"):
        pcformer.export(broken, tmp_path / "second")
    pcformer.export(copies.exported, tmp_path / "second")
    assert pcformer.load(tmp_path / "second").generate("the fox", 12) == copies.text


@pytest.mark.parametrize("format", ["pcformer", "transformers"])
@pytest.mark.parametrize("damage", ["is damaged", "does not fit", "NaN"])
def test_broken_weights_are_not_exported(copies, tmp_path, format, damage):
    path = shutil.copytree(copies.exported, tmp_path / "run") / "model.safetensors"
    weights = load_file(path)
    if damage == "is damaged":
        path.write_bytes(path.read_bytes()[:-9])
    elif damage == "NaN":
        save_file(weights | {"decoder.norm.weight": weights["decoder.norm.weight"] * math.nan}, path)
    else:
        save_file({name: tensor for name, tensor in weights.items() if name != "decoder.norm.weight"}, path)
    with pytest.raises(UserError, match=damage):
        pcformer.export(path.parent, tmp_path / "out", format)
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize("moves", [0, 2])
def test_what_a_killed_export_left_does_not_block_the_next(copies, tmp_path, monkeypatch, moves):
    out, left, rename = tmp_path / "out", tmp_path / "left", Path.rename

    def rename_until_killed(path, target):
        if len(list(out.glob("[!.]*"))) == 1 + moves:
            shutil.copytree(out, left)
            raise KeyboardInterrupt
        rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Path, "rename", rename_until_killed)
        pcformer.export(copies.exported, out)
    assert not list(out.iterdir())
    (left / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="already exists"):
        pcformer.export(copies.exported, left)
    (left / "notes.txt").unlink()
    pcformer.export(copies.exported, left)
    assert {path.name for path in left.iterdir()} == {path.name for path in copies.exported.iterdir()}


def test_the_paths_and_samples_in_a_users_sentencepiece_model_are_left_out(tmp_path):
    (corpus := tmp_path / f"{PRIVATE}.txt").write_text(made_up_text(50), encoding="utf-8")
    sentencepiece.SentencePieceTrainer.train(
        input=corpus, model_prefix=tmp_path / PRIVATE, vocab_size=28, minloglevel=2
    )
    model = (tmp_path / f"{PRIVATE}.model").read_bytes()
    assert PRIVATE.encode() in model
    samples = b"\x22\x10\x0a\x0e\x0a\x0c" + PRIVATE.encode()  # self_test_data, which older versions write.
    assert PRIVATE.encode() not in (public := public_sentencepiece(model + samples))
    assert SentencePieceTokenizer(public).encode("Zoë  sees") == SentencePieceTokenizer(model).encode("Zoë  sees")


def test_a_local_path_among_a_layers_settings_is_refused():
    with pytest.raises(UserError, match=r"model\.layer.* holds a local path"):
        public_config(load_config(overrides={"model.layer": {"table": "/home/me/table.pt"}}), False)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("config.yaml", lambda old: old.replace(b"format_version: ", b"format_version: 9"), "upgrade pcformer"),
        ("config.yaml", lambda old: old.replace(b" width: 16", b" width: 32"), "does not fit the settings"),
        ("model.safetensors", lambda old: old[:-9], "is damaged"),
    ],
)
def test_a_folder_that_cannot_be_loaded_says_why(copies, tmp_path, name, change, message):
    path = shutil.copytree(copies.exported, tmp_path / "copy") / name
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(UserError, match=message):
        pcformer.load(path.parent)


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "meta", "hpu"])
def test_a_missing_device_is_named(copies, device):
    with pytest.raises(UserError, match=f"There is no device {device} here; choose from cpu"):
        pcformer.load(copies.exported, device)
