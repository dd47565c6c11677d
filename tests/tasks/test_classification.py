import io
import json

import numpy as np
import pytest
import torch

import pcformer
from pcformer.cli.main import main
from pcformer.data.classification import ClassificationData
from pcformer.errors import UserError
from tests.robustness.reviews import random_classifier, review_settings, reviews, write_table
from tests.support import KINDS, tiny_config


def config_of(folder, overrides=None):
    return pcformer.load_config(overrides=review_settings(folder, overrides))


def data_of(folder, name, content, overrides=None):
    (folder / name).write_bytes(content.encode())
    return ClassificationData(
        config_of(folder, dict.fromkeys(["data.train", "data.valid"], folder / name) | (overrides or {}))
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    config = config_of(tmp_path_factory.mktemp("reviews"), {"train.steps": 60, "train.lr": 0.02})
    pcformer.fit(config)
    return config.out


def test_it_learns_and_its_accuracy_is_that_of_its_labels(run, tmp_path):
    task, rows = pcformer.load(run, "cpu"), reviews(30, 2)
    assert task.classify([text for text, _ in rows]) == [label for _, label in rows]
    wrong = [(text, "bad" if label == "Good" else "GOOD ") for text, label in rows[:6]]
    figures = task.evaluate(write_table(tmp_path / "new.tsv", [*wrong, *rows[6:], ("the film", -1), ("the cast", "")]))
    assert (figures["accuracy"], figures["examples"]) == (pytest.approx(0.8), 30)


@pytest.mark.parametrize("kind", KINDS)
def test_scores_do_not_depend_on_the_batch(kind):
    task, texts = random_classifier({"model.kind": kind}, classes=3), ["dull", "the film is fine " * 9, "", "the cast"]
    torch.testing.assert_close(task(texts), torch.cat([task([text]) for text in texts]))


def test_an_encoding_belongs_to_the_files_that_it_was_given_for(tmp_path, capsys, monkeypatch):
    content = "text,label\nnaïve,négatif\nfine,bon\n"
    (tmp_path / "old.csv").write_text(content, encoding="cp1252")
    (tmp_path / "new.csv").write_text(content, encoding="utf-8")
    own = dict.fromkeys(["data.train", "data.valid"], tmp_path / "old.csv")
    config = config_of(tmp_path, own | {"data.encoding": "cp1252"})
    pcformer.fit(config)
    pcformer.export(config.out, tmp_path / "export")
    assert "cp1252" not in (tmp_path / "export/config.yaml").read_text()
    task, moved = (pcformer.load(config.out, "cpu", overrides=one) for one in ({}, {"data.test": tmp_path / "new.csv"}))
    assert task.evaluate() == task.evaluate(tmp_path / "new.csv") == moved.evaluate(split="test")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("naïve".encode())))
    for options in [], ["--input=new.csv"], ["--input=old.csv", "--data.encoding=cp1252"]:
        capsys.readouterr()
        main(["classify", config.out, "--json", *options])
        assert json.loads(capsys.readouterr().out.splitlines()[0])["text"] == "naïve"


def test_one_answer_for_every_text_is_shown_for_what_it_is(run, tmp_path, capsys):
    good, bad = ([text for text, label in reviews(90, 2) if label == wanted] for wanted in ("Good", "Bad"))
    task = pcformer.load(run, "cpu")
    path = write_table(tmp_path / "new.tsv", [*((text, "Good") for text in good[:24]), (bad[0], "Bad")])
    assert task.evaluate(path)["macro_f1"] == 1
    assert "Warning" not in capsys.readouterr().err
    task.model.head.bias.data[1] = 1e3
    metrics = task.evaluate(path)
    assert metrics["accuracy"] == metrics["majority_baseline"] == 0.96
    assert metrics["macro_f1"] == pytest.approx((0 + 2 * 0.96 / 1.96) / 2)
    assert metrics["confusion_matrix"] == {"labels": ["Bad", "Good"], "counts": [[0, 1], [0, 24]]}
    assert "answers Good for every text" in capsys.readouterr().err
    main(["evaluate", run, "--data", str(write_table(path, [(text, "Bad") for text in good[:3]]))])
    assert [line.split() for line in capsys.readouterr().out.splitlines()[-2:]] == [
        ["Bad", "0", "3"],
        ["Good", "0", "0"],
    ]


def test_pairs_are_learned_from_both_texts(tmp_path, capsys, monkeypatch):
    """Neither text alone says anything about whether the two are the same."""
    rows = [(one, other, "same" if one == other else "other") for one in ("cat", "dog") for other in ("cat", "dog")]
    path = tmp_path / "pairs.tsv"
    path.write_text("".join("\t".join(row) + "\n" for row in [("question", "sentence", "label"), *rows * 8]))
    config = config_of(tmp_path, {"data.train": path, "data.valid": path, "train.steps": 60, "train.lr": 0.02})
    assert pcformer.fit(config)["valid"]["accuracy"] == 1
    assert pcformer.load(config.out, "cpu").classify([("cat", "dog"), ("dog", "dog")]) == ["other", "same"]
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"cat\tcat\n\ndog\tcat\n")))
    capsys.readouterr()
    main(["classify", config.out])
    main(["classify", config.out, "--input", str(path)])
    assert capsys.readouterr().out.splitlines() == ["same", "", "other", *(label for *_, label in rows * 8)]


def test_a_column_is_not_named_in_vain(run, tmp_path, capsys):
    (tmp_path / "new.txt").write_text("the film is dull\n")
    for options, message in ([], "needs a table"), ([f"--input={tmp_path}/new.txt"], "no column review"):
        with pytest.raises(SystemExit):
            main(["classify", run, "--data.text_column=review", *options])
        assert message in capsys.readouterr().err


def test_classify_prints_a_line_for_each_line(run, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"the film is dull\r\n\nthe cast is warm")))
    main(["classify", run])
    assert capsys.readouterr().out == "Bad\n\nGood\n"
    (tmp_path / "new.csv").write_text('id;Text\n1;"the plot\nis flat"\n')
    main(["classify", run, "--input", str(tmp_path / "new.csv"), "--json"])
    row = json.loads(capsys.readouterr().out)
    assert row["label"] == max(row["probabilities"], key=row["probabilities"].get) == "Bad"
    assert sum(row["probabilities"].values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", "sentence\tlabel\nNA\t2\nfine, warm\t10\ndull\t2\n"),
        (
            "a.csv",
            '\ufeffMy reviews;\r\n;\r\nLabel;TEXT\r\n2,0;NA\r\n;\r\n 10 ;"fine,\r\nwarm"\r\n2;dull\r\n-1;flat\r\n',
        ),
        (
            "a.jsonl",
            '{"text": "NA", "label": 2.0}\n{"text": "fine, warm", "label": "10"}\n{"label": 2, "text": "dull"}',
        ),
    ],
)
def test_tables_read_alike(tmp_path, name, content):
    data = data_of(tmp_path, name, content)
    assert [(text.split(), label) for text, label in data.examples("train")] == [
        (["NA"], "2"),
        (["fine,", "warm"], "10"),
        (["dull"], "2"),
    ]
    assert data.codec.labels == ["2", "10"]


@pytest.mark.parametrize(
    ("labels", "overrides", "classes"),
    [
        ("0 1 -1", {}, ["0", "1"]),
        ("+1 -1", {}, ["-1", "+1"]),
        ("0 1 -1", {"data.minus_one_is_class": True}, ["-1", "0", "1"]),
    ],
)
def test_minus_one(tmp_path, labels, overrides, classes):
    data = data_of(tmp_path, "a.csv", "text,label\n" + "".join(f"a,{one}\n" for one in labels.split()), overrides)
    assert data.codec.labels == classes
    assert len(data.examples("train")) == len(classes)


def test_a_hub_set_with_withheld_test_labels(tmp_path):
    (hub := tmp_path / "hub").mkdir()
    for split, rows in ("train", reviews(9)), ("validation", reviews(4)), ("test", [("the film", -1)]):
        write_table(hub / f"{split}.tsv", rows)
    config = config_of(tmp_path, {"data.hub": hub, "data.train": None, "data.valid": None})
    assert pcformer.prepare(config)["valid_examples"] == 4
    with pytest.raises(UserError, match="no labelled rows"):
        ClassificationData(config).examples("test")


def test_held_out_texts_are_not_trained_on(tmp_path):
    data = ClassificationData(config_of(tmp_path, {"data.valid": None, "data.holdout": 0.3}))
    assert not set(data.examples("train")) & set(data.examples("valid"))
    assert sorted(data.examples("train") + data.examples("valid")) == sorted(reviews(200))


def test_each_pass_shows_each_example_once_in_a_new_order(tmp_path):
    data, passes, step = ClassificationData(config_of(tmp_path)), [], 0
    for _ in range(2):
        passes.append([])
        while len(passes[-1]) < 200:
            rows, step = data.training_rows(step), step + 1
            assert data.training_batch(rows, np.random.default_rng()).inputs.numel() <= 256
            passes[-1] += rows.tolist()
    assert sorted(passes[0]) == sorted(passes[1]) == list(range(200))
    assert passes[0] != passes[1]
    assert ClassificationData(data.config).training_rows(step - 1).tolist() == rows.tolist()


def test_it_starts_from_a_language_model(tmp_path):
    language = tiny_config(tmp_path / "text", {"train.steps": 1})
    pcformer.fit(language)
    module, _ = pcformer.lightning_parts(config_of(tmp_path, {"model.pretrained": language.out}))
    ours, theirs = module.model.state_dict(), pcformer.load(language.out, "cpu").model.state_dict()
    assert all(ours[name].equal(theirs[name]) for name in theirs if "drift" not in name)


@pytest.mark.parametrize(
    ("content", "overrides", "message"),
    [
        ("text,label\na,x\nb,X\n", {}, "1 distinct label"),
        ("text,stars\na,1\n", {}, "set data.label_column"),
        ("text,label\na,x\nb,y\n", {"curriculum.stages": [{"teacher_forcing": 0.9}]}, "does not predict its own"),
    ],
)
def test_mistakes_are_refused(tmp_path, content, overrides, message):
    with pytest.raises(UserError, match=message):
        data_of(tmp_path, "a.csv", content, overrides).prepare()


def test_a_new_label_in_evaluation_is_refused(run, tmp_path):
    with pytest.raises(UserError, match=r"label Fair, which is none of .*Bad, Good"):
        pcformer.load(run, "cpu").evaluate(write_table(tmp_path / "new.tsv", [("the film", "Fair")]))
