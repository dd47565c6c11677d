import json
from pathlib import Path

import numpy as np
import pytest
import torch

import pcformer
from pcformer.cli.main import main
from pcformer.errors import UserError
from pcformer.robustness import FunctionVictim, Options, attack
from pcformer.robustness.batching import low_padding_batches
from pcformer.robustness.victims.base import Case
from pcformer.robustness.victims.external import PublishedClassifier, match_labels
from tests.robustness.reviews import reviews, write_table

pytestmark = pytest.mark.usefixtures("no_figures")


def their_probabilities(folder, *sides):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    inputs = AutoTokenizer.from_pretrained(folder)(*sides, padding=True, return_tensors="pt")
    with torch.no_grad():
        return AutoModelForSequenceClassification.from_pretrained(folder)(**inputs).logits.softmax(-1)


def changed_rows(folder):
    return [json.loads(line) for line in (folder / "adversarial.jsonl").read_text().splitlines()]


def test_a_published_model_and_a_run_stand_in_one_table(bert, runs, tmp_path, capsys):
    folder, quick = bert("SequenceClassification", ["GOOD", "BAD"]), "--budgets 0.3 --radii 0.1 --steps 1 --limit 8"
    main(["attack", folder, runs["plain"], *quick.split(), "--attacks", "bugs,hotflip,pgd", "--out", str(tmp_path)])
    table = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [cells[1] for cells in table if cells[:1] == ["HotFlip"]] == [Path(folder).name, "plain"]
    rows = [row for row in changed_rows(tmp_path) if row["run"] == Path(folder).name]
    assert {row["attack"] for row in rows} == {"bugs", "hotflip"}
    probabilities = their_probabilities(folder, [row["text"] for row in rows])
    assert [row["output"] for row in rows] == [["Good", "Bad"][at] for at in probabilities.argmax(1)]


def test_only_the_second_text_of_a_pair_is_changed_if_asked(bert, tmp_path):
    folder, texts = bert("SequenceClassification"), [text for text, _ in reviews(12)]
    labels = their_probabilities(folder, texts[:6], texts[6:]).argmax(1).tolist()
    lines = map("{}\t{}\t{}\n".format, ["premise", *texts[:6]], ["hypothesis", *texts[6:]], ["label", *labels])
    (data := tmp_path / "pairs.tsv").write_text("".join(lines))
    options = Options(data=data, attacks=["words", "bugs", "hotflip"], sides="second", budgets=[0.4])
    assert attack([folder], options, tmp_path / "out").summary["runs"][0]["clean_accuracy"] == 1
    rows = changed_rows(tmp_path / "out")
    assert {row["attack"] for row in rows} == {"words", "bugs", "hotflip"}
    firsts, seconds = zip(*(row["text"].split("\t") for row in rows), strict=True)
    assert list(firsts) == [row["original"].split("\t")[0] for row in rows]
    odds = their_probabilities(folder, list(firsts), list(seconds)).log().diff()[:, 0]
    assert [row["score"] * (2 * int(row["label"]) - 1) for row in rows] == pytest.approx(odds.tolist(), abs=1e-4)
    again = Options(data=data, attacks=["file"], file=tmp_path / "out/adversarial.jsonl")
    [replayed] = attack([folder], again, tmp_path / "again").summary["runs"][0]["attacks"]
    assert replayed["success_rate"] == pytest.approx(np.mean([row["harmed"] for row in rows]))


@pytest.mark.parametrize("family", ["Bert", "DistilBert", "Roberta", "XLMRoberta", "GPT2"])
def test_saved_work_changes_no_logit(family, bert):
    """Padding, shared passes and a last layer on the first token, against transformers on one text at a time."""
    import transformers

    folder = bert("SequenceClassification")
    tokenizer, shape = transformers.AutoTokenizer.from_pretrained(folder), {"hidden_size": 8, "num_attention_heads": 2}
    shape |= {"vocab_size": len(tokenizer), "num_hidden_layers": 2, "initializer_range": 0.5}
    model = getattr(transformers, f"{family}ForSequenceClassification")(
        getattr(transformers, f"{family}Config")(**shape)
    )
    model.eval().save_pretrained(folder)
    texts = ["fine", "the film is fine", "the xyz is dull .", "the zyx is dull .", "the plot is warm", ""]
    expected = [model(**tokenizer(text, return_tensors="pt")).logits[0].tolist() for text in texts]
    victim, rows = PublishedClassifier(folder, "cpu"), []
    victim.hub.model.register_forward_hook(lambda _, __, output: rows.append(len(output.logits)))
    np.testing.assert_allclose(victim.compute_logits(texts), expected, atol=1e-4)
    assert sum(rows) == len(texts) - 1
    assert len(rows) == (4 if family == "GPT2" else 1)


@pytest.mark.parametrize(
    ("parameters", "pads", "most_padding"), [(10**5, True, 0.5), (10**8, True, 0.05), (1, False, 0)]
)
def test_a_large_model_gets_little_padding(parameters, pads, most_padding):
    lengths = np.random.default_rng(0).integers(0, 60, 500)
    batches = low_padding_batches(lengths, torch.device("cpu"), parameters, pads)
    sizes = [len(rows) * lengths[rows].max() for rows in batches]
    assert sorted(np.concatenate(batches)) == list(range(500))
    assert max(sizes) <= 2048
    assert sum(sizes) <= (1 + most_padding) * lengths.sum()
    assert (len(batches) < 60) == pads


def test_a_pair_has_the_same_score_by_its_embeddings(bert):
    victim, cases = PublishedClassifier(bert("SequenceClassification"), "cpu"), [Case("The films.\tis fine", "LABEL_1")]
    victim.paired = True
    by_vectors = victim.map(lambda _, batch: victim.score(batch, victim.embed(batch)).tolist(), cases)
    assert by_vectors == pytest.approx(victim.scores(cases))
    assert victim.pieces([], cases[0].text) == ["The", " film", "s", ".", "\tis", " fine"]


@pytest.mark.parametrize(
    ("classes", "given", "expected"),
    [
        (["negative", "positive"], [], ["positive", "negative"]),
        (["0", "1"], [], ["0", "1"]),
        (["1"], ["1", "0"], ["1", "0"]),
        (["bad", "good"], ["Good", "bad"], ["good", "bad"]),
        (["bad", "good"], [], "give --labels"),
        (["1", "2"], [], "give --labels"),
        (["bad", "good"], ["good", "good"], "one different name for each"),
    ],
)
def test_labels_are_matched_or_the_message_says_how(classes, given, expected, capsys):
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            match_labels("model", ["POSITIVE", "NEGATIVE"], classes, given)
    else:
        assert match_labels("model", ["POSITIVE", "NEGATIVE"], classes, given) == expected
        assert ("0 as POSITIVE" in capsys.readouterr().err) == (classes == ["0", "1"])


def test_a_model_without_a_head_or_data_is_refused(bert, tmp_path):
    with pytest.raises(UserError, match="give --data"):
        attack([bert("SequenceClassification")], out=tmp_path / "out")
    with pytest.raises(UserError, match="no SequenceClassification model"):
        attack([bert("MaskedLM")], Options(data=write_table(tmp_path / "a.tsv", reviews(4))), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"problem_type": "multi_label_classification"}, "multi-label head"),
        ({"function_to_apply": "sigmoid"}, "multi-label head"),
        ({"problem_type": "regression"}, "regression head"),
    ],
)
def test_a_head_without_exclusive_classes_is_refused(setting, message, bert, tmp_path):
    config = Path(folder := bert("SequenceClassification", ["entailment", "other"]), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | setting))
    data = write_table(tmp_path / "a.tsv", [("fine", "0"), ("dull", "1")])
    for victim, judge in (folder, None), (lambda texts: [[1, 0]] * len(texts), folder):
        with pytest.raises(UserError, match=message):
            attack([victim], Options(data=data, entailment=judge), tmp_path / "out")


@pytest.mark.parametrize(("row", "message"), [([2.0, -1.0], "apply a softmax"), ([1.0], "shape"), ("ab", "shape")])
def test_a_function_has_to_give_probabilities(row, message, tmp_path):
    with pytest.raises(UserError, match=message):
        attack([lambda texts: [row] * len(texts)], Options(data=write_table(tmp_path / "a.tsv", reviews(4))), tmp_path)


def test_a_changed_function_is_attacked_anew_unless_its_version_is_the_same(tmp_path):
    options = Options(data=write_table(tmp_path / "a.tsv", [("fine", "a"), ("warm", "a"), ("dull", "b")]))

    def accuracy(row, version=""):
        victim = FunctionVictim(lambda texts: [row] * len(texts), version=version)
        return attack([victim], options, tmp_path / "out").summary["runs"][0]["clean_accuracy"]

    assert [accuracy([1, 0]), accuracy([0, 1])] == [2 / 3, 1 / 3]
    assert [accuracy([1, 0], "1"), accuracy([0, 1], "1")] == [2 / 3, 2 / 3]


def test_labels_in_the_wrong_order_are_suspected(tmp_path):
    options = Options(data=write_table(tmp_path / "a.tsv", [("fine", "1"), ("dull", "0")]), attacks=["typos"])
    results = attack(
        [lambda texts: [[1, 0] if text == "fine" else [0, 1] for text in texts]], options, tmp_path / "out"
    )
    assert any("see --labels" in warning for warning in results.summary["warnings"])


def test_what_had_nothing_to_test_is_not_passed(tmp_path):
    data = write_table(tmp_path / "a.tsv", [("1 2 3", "a"), ("4 5", "b")])
    options = Options(data=data, attacks=["typos", "pgd"], budgets=[0.4], headline=0.4, keep=0.5)
    summary = attack([lambda texts: [[1, 0]] * len(texts)], options, tmp_path / "out").summary
    verdicts = {check["name"]: check["passed"] for check in summary["runs"][0]["checks"]}
    assert verdicts.pop("every attack had edits to try") is False
    assert verdicts.pop("a budget of 0 changes nothing") is True
    assert not verdicts
    assert "pgd beats random noise" in [check["name"] for check in summary["runs"][0]["checks_not_run"]]
    assert "pgd was not run on <lambda>, since it offers no gradients." in summary["warnings"]
    assert "Nothing that was run reads --keep; see --attacks and --defences." in summary["warnings"]
    assert any(
        "1 of 2 texts are too short for one changed word at budget 0.4" in warning for warning in summary["warnings"]
    )


def test_a_victim_that_was_spared_an_attack_is_no_more_robust(runs, tmp_path):
    run = runs["predictive"]
    task, options = pcformer.load(run), Options(attacks=["typos", "hotflip"], budgets=[0.4], headline=0.4, limit=20)
    itself = FunctionVictim(task.probabilities, labels=task.codec.labels)
    assert {row["mean"] for row in attack([run, itself], options, tmp_path).summary["differences"]} == {0}
