import csv
import json
import shutil
import sys
from importlib import import_module
from pathlib import Path

import pytest
from lightning.pytorch import Trainer

import pcformer
from pcformer.cli.main import main
from pcformer.errors import UserError
from pcformer.robustness import Options, attack
from pcformer.robustness.gradients import PGD
from pcformer.robustness.protocol import ATTACKS
from pcformer.robustness.recipes import Bugs
from pcformer.robustness.victim_set import counterparts, find_victims
from pcformer.robustness.victims.classification import Accuracy, RunClassifier
from tests.robustness.reviews import review_settings, reviews, write_table

OWN = "--attacks", "typos,words,bugs,hotflip,pgd"
QUICK = ["--budgets", "0.5", "--headline", "0.25", "--radii", "0.1", "--steps", "3", "--restarts", "1"]


def attacked(capsys, *arguments):
    main(["attack", *map(str, arguments), *QUICK, "--json"])
    return json.loads(capsys.readouterr().out)


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_two_classifiers_are_compared(runs, tmp_path, capsys):
    weights = Path(runs["predictive"], "model.safetensors").read_bytes()
    data = write_table(tmp_path / "new.tsv", [(f"<b> {text}", label) for text, label in reviews(24, 1)])
    both = runs["predictive"], runs["plain"], "--attacks", f"{OWN[1]},transfer"
    summary = attacked(capsys, *both, "--data", data, "--out", tmp_path / "out")
    assert Path(runs["predictive"], "model.safetensors").read_bytes() == weights

    run, task = summary["runs"][0], pcformer.load(runs["predictive"], "cpu")
    assert run["clean_accuracy"] == pytest.approx(task.evaluate(data)["accuracy"])
    assert {row["name"] for row in run["attacks"]} == {"typos", "words", "bugs", "hotflip", "pgd", "transfer"}
    assert {(row["variant"], row["baseline"]) for row in summary["differences"]} == {("predictive", "plain")}

    examples = [row for row in lines_of(tmp_path / "out/adversarial.jsonl") if row["run"] == "predictive"]
    assert task.classify([row["text"] for row in examples]) == [row["output"] for row in examples]
    fooled = {row["example"] for row in examples if row["output"] != row["label"] and row["budget"] == 0.25}
    assert fooled
    assert run["worst_case"][0]["accuracy"] == pytest.approx(run["clean_accuracy"] - len(fooled) / 24)
    assert run["worst_case"][0]["success_rate"] == pytest.approx(len(fooled) / 24 / run["clean_accuracy"])
    theirs = {row["text"] for row in lines_of(tmp_path / "out/adversarial.jsonl") if row["run"] == "plain"}
    assert {row["text"] for row in examples if row["attack"] == "transfer"} <= theirs

    assert json.loads((tmp_path / "out/robustness.json").read_text()) == summary
    table = list(csv.DictReader((tmp_path / "out/robustness.csv").read_text().splitlines()))
    assert float(table[1]["success_rate"]) == run["worst_case"][0]["success_rate"]
    assert f"{100 * run['worst_case'][0]['success_rate']:.1f}" in (tmp_path / "out/robustness.tex").read_text()
    page = (tmp_path / "out/robustness.html").read_text()
    assert "<ins>" in page
    assert "&lt;b&gt;" in page
    assert "<b>" not in page


@pytest.mark.usefixtures("no_figures")
def test_a_language_model_loses_bits(runs, tmp_path, capsys):
    [run] = attacked(capsys, runs["language"], *OWN, "--limit", 5, "--out", tmp_path)["runs"]
    for row in run["attacks"]:
        assert row["bits_per_byte_rise"] == pytest.approx(row["bits_per_byte"] - run["clean_bits_per_byte"])
        assert row["bits_per_byte_rise"] > 0 or row["name"] in ("typos", "words")
    assert {row["signal"] for row in run["detection"]} == {"prediction error", "surprisal"}


@pytest.mark.usefixtures("no_figures")
def test_a_translator_loses_chrf(runs, tmp_path, capsys):
    [run] = attacked(capsys, runs["translation"], "--attacks", "typos,pgd", "--out", tmp_path)["runs"]
    assert run["clean_chrf"] == pytest.approx(pcformer.load(runs["translation"], "cpu").evaluate()["chrf"])
    for row in run["attacks"]:
        assert row["chrf_fall"] == pytest.approx(1 - row["chrf"] / run["clean_chrf"])
        assert (row["source_chrf"] == 100) == (row["name"] == "pgd")


@pytest.mark.usefixtures("no_figures")
def test_finished_attacks_survive_an_interruption(runs, tmp_path, monkeypatch, capsys):
    arguments = ["attack", runs["plain"], "--attacks", "bugs,pgd", "--limit", "6", *QUICK]

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(PGD, "run", interrupt)
        with pytest.raises(SystemExit, match="130"):
            main([*arguments, "--out", str(tmp_path / "a")])
    assert "plain: bugs" in capsys.readouterr().err
    main([*arguments, "--out", str(tmp_path / "a")])
    resumed = capsys.readouterr()
    assert "plain: bugs" not in resumed.err
    main([*arguments, "--out", str(tmp_path / "b")])
    assert capsys.readouterr().out == resumed.out.replace(str(tmp_path / "a"), str(tmp_path / "b"))

    monkeypatch.setattr(Bugs, "run", interrupt)
    with pytest.raises(SystemExit, match="130"):
        main([*arguments, "--queries", "9", "--out", str(tmp_path / "a")])


@pytest.mark.usefixtures("no_figures")
def test_a_fixed_set_counts_success_only_where_it_has_originals(runs, tmp_path):
    rows = [
        {"sentence": "the film is fine", "label": "good"},
        {"sentence": "the film is dull", "original_sentence": "the film is fine", "label": "GOOD"},
        {"sentence": "the plot is warm", "original_sentence": "the film is warm", "label": "Good"},
        {"sentence": "the cast is flat", "original_sentence": "the film is flat", "label": "Good"},
        {"sentence": "the cast is limp", "label": -1},
    ]
    (tmp_path / "set.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    results = attack([runs["plain"]], Options(attacks=["file"], file=tmp_path / "set.jsonl", limit=2), tmp_path)
    [row] = results.summary["runs"][0]["attacks"]
    assert row.items() >= {"name": "file", "budget": None, "accuracy": 2 / 4, "success_rate": 1 / 2}.items()


@pytest.mark.usefixtures("no_figures")
def test_each_row_of_a_fixed_set_has_its_own_original(runs, tmp_path):
    rows = [
        "the film is fine,the film is fine",  # An attack that found nothing.
        "the film is dull,the film is fine",
        "the film is dull,the film is flat",
        "the film is dull,the film is warm",
        "the film is dull,",
    ]
    (tmp_path / "set.csv").write_text("text,original,label\n" + "".join(f"{row},Good\n" for row in rows))
    [run] = attack([runs["plain"]], Options(attacks=["file"], file=tmp_path / "set.csv", limit=2), tmp_path).runs
    [trial] = run.trials
    assert [one.clean and one.clean.text[-4:] for one in trial.attempts] == ["fine", "fine", "flat", "warm", None]
    assert Accuracy().metrics(trial.attempts) == {"accuracy": 1 / 5, "success_rate": 2 / 3}


def test_a_continuation_beyond_the_context_is_refused(runs, tmp_path):
    (tmp_path / "set.jsonl").write_text(json.dumps({"text": "the fox", "continuation": " sees my aunt ." * 20}))
    with pytest.raises(UserError, match="no room for its text"):
        attack([runs["language"]], Options(file=tmp_path / "set.jsonl", limit=2), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.usefixtures("no_figures")
def test_a_source_lends_its_texts_and_overrides_are_on_record(runs, tmp_path, capsys):
    common = "--limit", 8, "--attacks"
    attacked(capsys, runs["plain"], *common, "bugs,hotflip", "--out", tmp_path / "a")
    lent = "transfer", "--source", runs["plain"], "--model.drift.gain", 2, "--out", tmp_path / "b"
    assert float(attacked(capsys, runs["predictive"], *common, *lent)["options"]["model.drift.gain"]) == 2
    found, replayed = (
        {(row["example"], row["text"]) for row in lines_of(tmp_path / name / "adversarial.jsonl")} for name in "ab"
    )
    assert replayed
    assert replayed <= found


@pytest.mark.usefixtures("no_figures")
def test_no_input_is_replaced_and_no_file_of_the_users(runs, tmp_path):
    def run(out, **options):
        attack([runs["plain"]], Options(attacks=["typos"], limit=4, headline=0.5, **options), tmp_path / out)

    run("sets")
    texts = tmp_path / "sets/adversarial.jsonl"
    before = texts.read_bytes()
    for options in {"file": texts}, {"data": tmp_path / "sets/*.jsonl"}:
        with pytest.raises(UserError, match="is an input"):
            run("sets", **options)
    assert before
    assert texts.read_bytes() == before
    quoting = [texts, tmp_path / "sets/robustness.html", *tmp_path.glob("sets/finished/*")]
    assert {path.stat().st_mode & 0o077 for path in quoting} == {0}

    (tmp_path / "sets/.pcformer-files").unlink()  # As a release left the folder.
    run("sets")
    (tmp_path / "robustness.csv").write_text("mine")
    with pytest.raises(UserError, match="did not write"):
        run(".")
    assert (tmp_path / "robustness.csv").read_text() == "mine"


ATTACK_MODULE = """
from pcformer.robustness.attacks import Typos

class Mine(Typos):
    def perturbed(self, words, share):
        return {!r}
"""


@pytest.mark.usefixtures("no_figures")
def test_an_edited_attack_is_run_again(runs, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for text in "the film is fine", "the cast is so dull":
        (tmp_path / "my_attack.py").write_text(ATTACK_MODULE.format(text))
        monkeypatch.setitem(ATTACKS, "typos", import_module("my_attack").Mine)
        attack([runs["plain"]], Options(attacks=["typos"], limit=4), tmp_path / "out")
        del sys.modules["my_attack"]
        assert {row["text"] for row in lines_of(tmp_path / "out/adversarial.jsonl")} == {text}


def test_a_victims_digest_follows_its_layers_code(runs, tmp_path, monkeypatch):
    def digest(factor):
        code = f"import pcformer\nclass Mine(pcformer.PredictiveDecoderLayer):\n    factor = {factor}\n"
        (tmp_path / "my_layer.py").write_text(code)
        task.model.decoder.layers[0].__class__ = import_module("my_layer").Mine
        try:
            return RunClassifier(task).digest
        finally:
            del sys.modules["my_layer"]

    monkeypatch.syspath_prepend(tmp_path)
    task = pcformer.load(runs["predictive"], "cpu")
    assert digest(1) == digest(1) != digest(-1)


@pytest.fixture(scope="module")
def held_out(tmp_path_factory):
    """Two runs that hold out different rows of one file."""
    folder = tmp_path_factory.mktemp("held-out")
    for seed in 0, 1:
        changes = {"data.valid": None, "data.seed": seed, "train.steps": 1, "out": folder / str(seed)}
        pcformer.fit(pcformer.load_config(overrides=review_settings(folder, changes)))
    return folder


def test_no_victim_is_attacked_on_its_training_rows(held_out, tmp_path):
    with pytest.raises(UserError, match="held out different parts"):
        attack([held_out / "0", held_out / "1"], out=tmp_path)
    write_table(held_out / "train.tsv", reviews(200)[7:])
    with pytest.raises(UserError, match="changed"):
        attack([held_out / "0"], Options(attacks=["typos"]), out=tmp_path)


@pytest.mark.usefixtures("no_figures")
def test_a_lightning_checkpoint_is_attacked_as_its_model_is(tmp_path):
    module, data = pcformer.lightning_parts(pcformer.load_config(overrides=review_settings(tmp_path)))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(max_steps=2, accelerator="cpu", enable_model_summary=False, **quiet)
    trainer.fit(module, datamodule=data)
    trainer.save_checkpoint(checkpoint := tmp_path / "last.ckpt")
    [run] = attack([checkpoint], Options(attacks=["typos"], limit=24)).summary["runs"]
    assert (run["name"], run["run"]) == ("last.ckpt", str(checkpoint))
    assert run["clean_accuracy"] == pytest.approx(pcformer.load(checkpoint, "cpu").evaluate()["accuracy"])
    assert (tmp_path / "last-attack/robustness.html").exists()


def test_an_option_without_effect_is_named_even_if_it_equals_its_default(runs, tmp_path, capsys):
    summary = attacked(capsys, runs["plain"], "--attacks", "pgd", "--limit", 2, "--keep", 0.1, "--out", tmp_path)
    assert "Nothing that was run reads --keep; see --attacks and --defences." in summary["warnings"]


@pytest.fixture
def comparison(runs, tmp_path):
    """A `compare` folder with two seeds of each kind. The seeds of a kind have the same weights."""
    names = {kind: {str(seed): f"{kind}-{seed}" for seed in (1, 0)} for kind in ("predictive", "plain")}
    for kind, seeds in names.items():
        for seed, name in seeds.items():
            config = shutil.copytree(runs[kind], tmp_path / "runs" / name) / "config.yaml"
            config.write_text(config.read_text().replace("\nseed: 0", f"\nseed: {seed}"))
    (tmp_path / "experiment.json").write_text('{"command": "compare"}')
    variants = [{"variant": kind, "runs": seeds} for kind, seeds in names.items()]
    (tmp_path / "results.json").write_text(json.dumps({"variants": variants}))
    return tmp_path


def test_a_compare_folder_is_attacked_over_its_seeds(comparison, capsys):
    summary = attacked(capsys, comparison, "--attacks", "bugs,transfer", "--limit", 12)
    rates = {run["model"]: run["worst_case"][0]["success_rate"] for run in summary["runs"]}
    assert summary["differences"][0]["mean"] == pytest.approx(rates["predictive"] - rates["plain"])
    page = (comparison / "attack/robustness.html").read_text()
    assert "over examples and 2 seeds" in page
    assert page.count("<figure") == len(["worst case", "bugs", "transfer"])


def test_seeds_and_a_compare_folder_are_grouped(comparison):
    specs = find_victims([comparison])
    expected = [(kind, seed) for kind in ("predictive", "plain") for seed in (0, 1)]
    assert [(one.model, one.config.seed) for one in specs] == expected
    assert counterparts(specs[1], specs) == [specs[3]]
    loose = find_victims([comparison / "runs" / name for name in ("plain-1", "predictive-0", "plain-0")])
    assert [one.name for one in loose] == ["plain-0", "plain-1", "predictive-0"]
    assert loose[0].model == loose[1].model != loose[2].model


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--attacks", "typo"], "Did you mean typos?"),
        (["--attacks", "transfer"], "needs another model"),
        (["--attacks", "file"], "give --file"),
        (["--budgets", "10"], "write 10% as 0.1"),
        (["--radii", "nan"], "--radii must be"),
        (["--limit", "0"], "--limit must be at least 1"),
        (["--misspellings", "absent.txt"], "Cannot read absent.txt"),
        (["--synonyms", "absent.txt"], "Cannot read absent.txt"),
        (["--split", "test"], "no test split"),
        (["language"], "different tasks"),
        (["--defences", "read"], "Did you mean reading?"),
        (["--defences", "reading", "--prior", "plain"], "predicts no words"),
        (["--attacks", "textfooler"], "give --vectors or --neighbours"),
        (["--edits", "0"], "--edits must be"),
        (["--labels", "a,b"], "not for runs"),
    ],
)
def test_mistakes_are_refused_before_any_work(runs, tmp_path, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(["attack", runs["plain"], *(runs.get(word, word) for word in arguments), "--out", str(tmp_path / "out")])
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
