"""What a command leaves out of a user's files and settings, or may have misread, it says, and says once."""

import io
import json
import random

import pytest

from pcformer.cli.main import main
from pcformer.config import DataConfig
from pcformer.data.classes import find_classes
from pcformer.data.classification import LabelledCodec
from pcformer.data.labelled import Example
from pcformer.data.sentences import split_sentences
from tests.support import TINY, flags

SMALL = TINY | {"model.layers": 1, "train.steps": 1, "train.warmup": 1, "log.progress": False}
BOUND = "--draws 2 --posterior_steps 0 --json"
META = "meta --family groups --task classification --steps 0 --examples 2 --data.vocab_size 280 --json"


def sentences(count, seed=0):
    rng, words = random.Random(seed), ["fox", "heron", "aunt", "sees", "paints", "river", "stone", "cloud"]
    return [" ".join(rng.choices(words, k=8)) for _ in range(count)]


def write(path, header, rows):
    path.write_text("".join("\t".join(map(str, row)) + "\n" for row in [header.split(), *rows]), encoding="utf-8")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    rows = [(text, text.upper(), "ab"[number % 2]) for number, text in enumerate(sentences(60))]
    write(folder / "data.tsv", "sentence de label", rows)
    for task in "classification", "translation", "language":
        own = {"task": task, "data.train": folder / "data.tsv", "data.source": "sentence", "out": folder / task}
        main(["fit", *flags(SMALL | own | {"model.context": 64})])
    return folder


@pytest.fixture
def command(runs, tmp_path, monkeypatch, capsys):
    def run(line, stdin=""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        capsys.readouterr()
        main([word.replace("@", f"{runs}/") for word in line.split()])
        return capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    return run


@pytest.mark.parametrize("verb", ["classify @classification", "translate @translation --max_tokens 1"])
@pytest.mark.parametrize(
    ("first", "warns"),
    [("id,text", True), ('"Text";"id"', True), ("a fox\tb", True), ('{"text": "a"}', True), ("Yes, text me.", False)],
)
def test_a_table_that_is_read_as_lines_is_pointed_out(command, tmp_path, verb, first, warns):
    (tmp_path / "input.txt").write_text(f"{first}\nfox\n")
    for out, err in command(f"{verb} --input input.txt"), command(verb, f"{first}\nfox\n"):
        assert (out.count("\n"), err.count("starts like a table")) == (2, warns)


@pytest.mark.parametrize(("saved", "warnings"), [("utf-8", 1), ("utf-8-sig", 1), ("cp1252", 0)])
def test_utf8_under_a_legacy_encoding_is_pointed_out(command, tmp_path, saved, warnings):
    (tmp_path / "input.txt").write_text("fox\ncafé\nZoë\n", encoding=saved)
    err = command("classify @classification --input input.txt --data.encoding cp1252").err
    assert err.count("looks like UTF-8") == warnings


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("evaluate @language --data.test @data.tsv", "data.test has no effect, since the valid split is measured"),
        ("evaluate @language --data new.tsv --data.valid new.tsv", "data.valid has no effect, since --data is read"),
        ("translate @translation --data.target fr", "data.target has no effect"),
        ("prepare --data.train @data.tsv --data.valid @data.tsv --data.vocab_size 300", "names the training files"),
        ("evaluate @classification --data new.tsv", "all 20 texts have the label a"),
        ("evaluate @translation --data new.tsv --max_tokens 1", "5 of 20 pairs to evaluate have an empty side"),
        ("attack @translation --data new.tsv --attacks typos --limit 1 --queries 1 --out a", "5 rows are left out"),
        (f"bound @translation --data new.tsv {BOUND} --out b", "5 rows are left out, since a side is empty"),
        (f"bound @language --data new.tsv {BOUND} --data.text_column de --unit document --out b", "5 rows are left"),
        (f"bound @classification --data new.tsv {BOUND} --out b", "the columns question, de are not used"),
        (f"bound @classification --data new.tsv {BOUND} --data.test x --out b", "data.test has no"),
        (
            f"bound --data.train new.tsv --data.valid new.txt --prior_share 0 {BOUND} {' '.join(flags(SMALL))}",
            "valid has no",
        ),
        (f"bound @classification --data new.tsv {BOUND} --block_size 9 --out b", "--block_size has no effect"),
        (f"bound @language --data new.txt {BOUND} --block_size 9 --out b", "2 of 182 characters are left out"),
    ],
)
def test_what_goes_unused_is_named_once(command, tmp_path, line, message):
    rows = [("why", text, text * (number >= 5), "a") for number, text in enumerate(sentences(20, seed=1))]
    write(tmp_path / "new.tsv", "question sentence de label", rows)
    (tmp_path / "new.txt").write_text("".join(f" word{number:04}" for number in range(20)) + " \n")
    assert command(line).err.count(message) == 1


def test_meta_reads_pairs_and_names_what_it_drops_or_merges(command, tmp_path):
    rows = [(f"g{number % 20}", "why", text, "ab"[number % 3 % 2]) for number, text in enumerate(sentences(80))]
    odd = [("g1", "why", "", "a"), ("g1", "why", "fox", -1), ("G1", "why", "fox", "a "), ("g2", "why", "fox", "A")]
    write(tmp_path / "groups.tsv", "group premise hypothesis label", rows + odd)
    err = command(f"{META} --data.train groups.tsv").err
    for message in "as a pair", "a cell is empty", "the label is -1", "G1 and g1", "A as a":
        assert err.count(message) == 1
    assert json.loads((tmp_path / "runs/meta/tokenizer/tokenizer.labels.json").read_text())["paired"]


def test_a_comparison_does_not_blame_the_user_for_what_its_twin_lacks(command):
    settings = " ".join(flags(SMALL | {"objective.beta": 0.3, "data.source": "fr", "data.train": "@data.tsv"}))
    err = command(f"compare {settings} --variants plain,predictive --seeds 1 --rates 0.01").err
    assert (err.count("has no effect"), err.count("data.source has no effect"), err.count("not used")) == (1, 1, 1)


def test_a_column_of_unicode_text_is_not_called_unused(command, tmp_path):
    write(tmp_path / "sheet.txt", "id body", enumerate(sentences(40)))
    assert (
        "no effect" not in command(f"fit {' '.join(flags(SMALL))} --data.train sheet.txt --data.text_column body").err
    )


@pytest.mark.parametrize(
    ("name", "content", "answers", "message"),
    [
        ("mac.txt", "a\rb\rc\n", 1, "has CR within its first line"),
        ("note.rtf", "{\\rtf1 fox}\n", 0, "formatted document"),
        ("joined.jsonl", '\ufeff{"text": "a"}\n' * 2, 2, ""),
        ("pandas.json", '{"text": {"0": "a", "1": "b"}}', 0, 'orient="records"'),
        ("quoted.csv", 'text\n"Hi" she said\n', 0, "the line's end expected"),
    ],
)
def test_a_file_is_read_rightly_or_the_cause_is_named(command, tmp_path, capsys, name, content, answers, message):
    (tmp_path / name).write_bytes(content.encode())
    try:
        out, err = command(f"classify @classification --input {name}")
    except SystemExit:
        out, err = capsys.readouterr()
    assert out.count("\n") == answers
    assert message in err if message else not err


@pytest.mark.parametrize(
    ("form", "copies", "warns"),
    [("2024-01-{:02}", 9, True), ("user{}", 2, True), ("word " * 11 + "{}", 9, True), ("topic {}", 9, False)],
)
def test_dates_ids_and_sentences_are_doubted_as_classes(capsys, form, copies, warns):
    find_classes([Example("a", form.format(number)) for number in range(1, 21)] * copies, DataConfig())
    assert ("ids, dates or free text" in capsys.readouterr().err) == warns


def test_a_japanese_sentence_goes_on_after_its_quotation():
    assert split_sentences("「行こう。」と言った。はい。", "ja") == ["「行こう。」と言った。", "はい。"]


def test_a_classifier_tokenises_only_the_start_of_a_book_without_spaces(runs, monkeypatch):
    codec, book = LabelledCodec.load(runs / "classification"), "很好" * 100_000
    expected, encode, sizes = codec.encode([book[:20]], 16), codec.tokenizer.encode_batch, []
    monkeypatch.setattr(codec.tokenizer, "encode_batch", lambda texts: sizes.extend(map(len, texts)) or encode(texts))
    assert codec.encode([book], 16) == expected
    assert max(sizes) < 2000
