import json
import re
from dataclasses import replace

import pytest

import pcformer
from pcformer.cli.main import main
from pcformer.errors import UserError
from pcformer.experiments.compare import Comparison
from pcformer.experiments.sweep import Sweep
from pcformer.robustness import Options, attack, compare_under_attack
from pcformer.robustness.attacks import worst_case
from pcformer.robustness.tables import paper_table, verdicts
from pcformer.robustness.victims.classification import Accuracy
from pcformer.robustness.words import locate
from tests.robustness.reviews import review_settings, reviews, write_table
from tests.robustness.test_checks import trial

pytestmark = pytest.mark.usefixtures("no_figures")


def knows_its_words(texts):
    """Right on every clean review, and wrong on any text with a word that it does not know."""
    return [[0.1, 0.9] if is_good(text) == (set(text.split()) <= KNOWN) else [0.9, 0.1] for text in texts]


def counts_clauses(texts):
    """Right on the reviews below whatever their spelling: the good ones are the long ones."""
    return [[0.1, 0.9] if len(text.split()) > 4 else [0.9, 0.1] for text in texts]


def is_good(text):
    return counts_clauses([text]) == [[0.1, 0.9]]


ROWS = [(text, "Good" if is_good(text) else "Bad") for text, _ in reviews(20)]
KNOWN = {word for text, _ in ROWS for word in text.split()}


@pytest.fixture
def data(tmp_path):
    return write_table(tmp_path / "dev.tsv", ROWS)


def test_the_table_has_plain_headings_and_names_what_did_not_run(data, tmp_path):
    results = attack([knows_its_words], Options(data=data, headline=0.25), tmp_path / "out")
    table, [row] = paper_table(results), results.summary["runs"][0]["attacks"][3:4]
    first, *others = table.records()
    assert first == {
        "Attack": "DeepWordBug",
        "Clean accuracy": "100.0",
        "Accuracy under attack": "0.0",
        "Success": "100.0",
        "95% interval": "83.9 to 100.0",  # Wilson's, for 20 of 20.
        "Queries": f"{row['mean_queries']:.0f}",
        "Words changed": f"{100 * sum(1 / len(text.split()) for text, _ in ROWS) / 20:.1f}",
    }
    assert {one["Attack"]: one["Success"] for one in others} == dict.fromkeys(
        ["TextBugger", "TextFooler", "BERT-Attack"], "not run"
    )
    assert [one["attack"] for one in results.summary["not_run"]] == ["textbugger", "textfooler", "bertattack"]
    why = "Not run: TextBugger and TextFooler, since counter-fitted-vectors.txt.zip could not be downloaded."
    latex, page = ((tmp_path / f"out/robustness.{suffix}").read_text() for suffix in ("tex", "html"))
    assert why in latex
    assert why in page
    assert "& 100.0 & 83.9--100.0 &" in latex
    assert latex.count(r"\begin{tabular}{lrrrrrr}") == 1
    assert not re.search(r"success\\?_rate|mean\\?_queries", latex + page)


def test_nothing_to_run_is_an_error(data, tmp_path):
    with pytest.raises(UserError, match="Tests do not load"):
        attack([knows_its_words], Options(data=data, protocol="textdefender"), tmp_path / "out")


def test_the_verdict_names_the_more_robust_model(data, tmp_path):
    results = attack([knows_its_words, counts_clauses], Options(data=data, attacks=["typos"], headline=0.25), tmp_path)
    assert verdicts(results)[0] == "Verdict: counts_clauses is more robust than knows_its_words."
    assert "differs by -100.0 points" in verdicts(results)[1]
    few = attack([knows_its_words, counts_clauses], replace(results.options, limit=4), tmp_path)
    assert verdicts(few)[0].startswith("Verdict: no clear difference")
    assert verdicts(few)[1].endswith("too few examples.")


def test_character_edits_are_no_share_of_the_words():
    trials = [trial("a", 0.1, [0]), trial("a", 1, [1]), trial("charmer", 1, [2, 3])._replace(unit="edits")]
    assert [Accuracy().damage(one.attempts) for one in worst_case(trials)] == [3 / 30, 4 / 30]
    assert [one.budget for one in worst_case(trials[2:], [0, 0.1])] == [0.1]


def test_rows_come_as_they_finish_and_the_verdict_before_the_checks(runs, tmp_path, monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("pcformer.robustness.evaluation.check_model", interrupt)
    arguments = ["attack", runs["plain"], "--attacks", "typos,bugs", "--limit", "6", "--out", str(tmp_path)]
    with pytest.raises(SystemExit, match="130"):
        main(arguments)
    out, err = capsys.readouterr()
    assert re.search(r"\[1/2\] plain: typos: accuracy [\d.]+% to [\d.]+%, success [\d.]+%", err)
    assert out.startswith("Verdict: ")
    assert "\nWorst case " in out
    main([*arguments, "--skip_checks"])
    assert capsys.readouterr().out.startswith(f"{out}\nThe checks were skipped.")


def test_one_command_trains_attacks_every_seed_and_resumes(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("pcformer.report.page.Page.figures", lambda *_: None)
    settings = review_settings(tmp_path, {"train.steps": 8, "train.lr": 0.02})
    command = ["compare", *(f"--{key}={value}" for key, value in settings.items()), "--rates=1", "--seeds=2"]
    command += ["--baseline=predictive", "--attacks=deepwordbug", "--limit=12", "--skip_checks"]
    main(command)
    out = capsys.readouterr().out
    assert out.index("validation accuracy") < out.index("in robustness between plain and predictive")
    assert "over examples and 2 seeds" in out

    monkeypatch.setattr(pcformer, "fit", None)
    main([*command, "--json"])
    out, err = capsys.readouterr()
    assert "Attacks: 0 of 4 jobs" in err
    results = json.loads(out)
    trained = {name for variant in results["variants"] for name in variant["runs"].values()}
    assert {run["name"] for run in results["robustness"]["runs"]} == trained
    assert len(trained) == 4


@pytest.mark.parametrize(
    ("settings", "attacks", "message"),
    [({"task": "frames"}, [], "reads no text"), ({}, ["textbugger"], "Cannot fetch")],
)
def test_what_cannot_be_attacked_is_not_trained(settings, attacks, message, tmp_path):
    comparison = Comparison(pcformer.load_config(overrides=settings | {"out": tmp_path / "out"}))
    with pytest.raises(UserError, match=message):
        compare_under_attack(comparison, Options(attacks=attacks))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("task", "headings"),
    [
        ("language", ["Clean bits per byte", "Bits per byte under attack", "Rise"]),
        ("translation", ["Clean chrF", "chrF under attack", "Drop"]),
    ],
)
def test_a_generator_has_its_own_headings(task, headings, runs, tmp_path):
    results = attack([runs[task]], Options(attacks=["deepwordbug"], limit=3, skip_checks=True), tmp_path)
    assert paper_table(results).columns[1:4] == headings
    assert results.measure.description in verdicts(results)[0]


def test_what_conversations_cannot_give_is_refused_before_training(tmp_path):
    turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day"}]
    (chats := tmp_path / "chats.jsonl").write_text(f"{json.dumps({'messages': turns})}\n" * 30)
    config = pcformer.load_config(overrides={"data.train": chats, "out": tmp_path / "out"})
    with pytest.raises(UserError, match="not conversations"):
        compare_under_attack(Comparison(config))
    with pytest.raises(UserError, match="no bits_per_byte"):
        Comparison(config, metric="bits_per_byte")
    with pytest.raises(UserError, match="no bits_per_byte"):
        Sweep(config, {"data.vocab_size": [300, 400]})
    assert not (tmp_path / "out").exists()


def test_a_default_model_whose_download_breaks_off_is_left_out(data, tmp_path, monkeypatch):
    def broken(name):
        raise UserError(f"The cache holds only part of {name}.")

    monkeypatch.setattr("pcformer.robustness.downloads.require_hub_model", lambda name: None)
    monkeypatch.setattr("pcformer.robustness.resources.TransformersCheckpoint", broken)
    results = attack([knows_its_words], Options(data=data, limit=2, skip_checks=True), tmp_path / "out")
    assert results.not_run[-1] == ("bertattack", None, "distilbert/distilbert-base-uncased could not be loaded")


@pytest.mark.parametrize(("name", "warned"), [("deepwordbug", True), ("charmer", False)])
def test_a_defence_that_met_no_adaptive_attack_gets_a_warning(name, warned, tmp_path):
    data = write_table(tmp_path / "a.tsv", [("bad", "Bad"), ("fun", "Good")])
    options = Options(data=data, lexicon=data, attacks=[name], defences=["spelling", "unigram"], edits=[2])
    warnings = attack([counts_clauses], options, tmp_path / "out").summary["warnings"]
    assert any("No adaptive attack" in warning for warning in warnings) == warned


def test_tokens_are_located_in_the_text_before_its_correction():
    pieces, text = ["the", " film", " is", " fi", "ne", " indeed"], "xqz the flim is fine in deed"
    assert [one and one.position for one in locate(pieces, text, corrected=True)] == [1, 2, 3, 4, 4, None]
