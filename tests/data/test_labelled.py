import json
import re
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pcformer.config.data import DataConfig
from pcformer.data.classes import class_names, find_classes
from pcformer.data.classification import LabelledCodec, LabelledSplits
from pcformer.data.labelled import Example, read_texts
from pcformer.data.subwords import train_tokenizer
from pcformer.errors import UserError


def splits_of(path, content, codec=None, **settings):
    if content is not None:
        path.write_text(content, encoding="utf-8")
    copy = shutil.copy(path, path.with_name(f"valid-{path.name}"))
    return LabelledSplits(DataConfig(train=str(path), valid=str(copy), **settings), codec)


def classes_of(labels, **settings):
    return find_classes([Example("a", str(label)) for label in labels], DataConfig(**settings))


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl", "a.json", "a.parquet"])
def test_a_label_is_the_text_that_was_written(tmp_path, capsys, name):
    labels = ["3.1", "3.10", "010", "10", "1e1"]
    records = [f'{{"text": "a", "label": {json.dumps(one) if one == "010" else one}}}' for one in labels]
    pq.write_table(pa.table({"text": ["a"] * 5, "label": labels}), tmp_path / "a.parquet")
    content = {
        "a.csv": "text,label\n" + "".join(f"a,{label}\n" for label in labels),
        "a.tsv": "text\tlabel\n" + "".join(f"a\t{label}\n" for label in labels),
        "a.jsonl": "\n".join(records),
        "a.json": f"[{','.join(records)}]",
    }
    splits = splits_of(tmp_path / name, content.get(name))
    assert [label for _, label in splits["train"]] == splits.classes == labels
    assert not capsys.readouterr().err


def test_spellings_of_one_label_are_merged_aloud_or_kept_apart(tmp_path, capsys):
    labels = ["Good", "good ", "Good\u200b", "1.0", "1", "+1", "Ne\u0301gatif", "n\u00e9gatif", "NaN", "-1.0"]
    content = "text\tlabel\n" + "".join(f"a\t{label}\n" for label in labels)
    merged = splits_of(tmp_path / "a.tsv", content)
    assert [label for _, label in merged["train"]] == ["Good"] * 3 + ["1"] * 3 + ["N\u00e9gatif"] * 2
    messages = capsys.readouterr().err
    assert all(part in messages for part in ["good as Good", "1.0 as 1", "data.exact_labels", "2 rows are left out"])
    apart = splits_of(tmp_path / "a.tsv", content, exact_labels=True)
    codec = LabelledCodec(None, apart.classes)
    assert sorted(codec.targets([label for _, label in apart["train"]]).tolist()) == list(range(8))


def test_only_a_released_run_takes_equal_numbers_for_one_label():
    labels = ["3.10", "3.1", "010", "10", "2.0"]
    assert classes_of(labels, reading_version=1) == ["2", "3.1", "10"]
    assert class_names(["3.10"], ["3.1"], "", DataConfig(reading_version=1)) == {"3.10": "3.1"}
    with pytest.raises(UserError, match=r"label 3\.10, which is none"):
        class_names(["3.10"], ["3.1"], "", DataConfig())


@pytest.mark.parametrize("labels", [range(40), [f"a whole sentence {n}" for n in range(20_000)]], ids=["ids", "texts"])
def test_a_label_for_each_row_is_refused(labels):
    with pytest.raises(UserError, match=r"no set of classes.*\n.*data\.label_column"):
        classes_of(labels)


@pytest.mark.parametrize(
    ("labels", "warning"),
    [
        ([n / 5 for n in range(26)] * 3, "look like measurements"),
        ([f"{n},5" for n in range(10)] * 3, "look like measurements"),
        ([n * n for n in range(12)] * 3, "look like measurements"),
        (["news", "sport", "news, sport"] * 9, "look like lists, .*: news, sport"),
        (["['a']", "['a', 'b']", "['b']"] * 9, "look like lists"),
        *((["yes", "no", odd] * 9, "look like no label") for odd in ["N/A", "nan", "?", "-", "#REF!", "Label"]),
        ([0, 1] * 20 + ["spam"] * 2, r"look like no label.*spam \(2 rows\)"),
        (["yes", "no"] * 50 + [100], "may be typos: 100"),
        *((["yes", "no", odd], "differ only in punctuation") for odd in ["yes.", "\uff59\uff45\uff53", "'no'"]),
        (list(range(77)) * 2, None),
        (["Sci/Tech", "Arts, culture", "C++", "C#", "C"] * 9, None),
    ],
)
def test_doubtful_classes_get_a_warning(capsys, labels, warning):
    classes_of(labels)
    assert capsys.readouterr().err == "" if warning is None else re.search(warning, capsys.readouterr().err)


@pytest.mark.parametrize(
    ("header", "settings", "text", "note"),
    [
        ("question,sentence", {}, "a\tb c", "question and sentence are read as a pair"),
        ("Hypothesis,Premise", {}, "b c\ta", "premise and hypothesis are read as a pair"),
        ("sentence1,sentence2", {}, "a\tb c", "read as a pair"),
        ("x,y", {"text_column": "x", "pair_column": "y"}, "a\tb c", "1 row is left out, since the text is empty"),
        ("question,sentence", {"pair_column": "sentence"}, "a\tb c", "1 row is left out"),
        ("title,text", {}, "b\tc", "the column title is not used"),
        ("question,sentence", {"text_column": "sentence"}, "b\tc", "the column question is not used"),
        ("question,sentence", {"reading_version": 1}, "b\tc", "the column question is not used"),
    ],
)
def test_two_columns_are_a_pair_or_one_is_named_as_unused(tmp_path, capsys, header, settings, text, note):
    splits = splits_of(tmp_path / "a.csv", f"{header},label\na,b\tc,1\n,,1\nd,e,0\n", **settings)
    assert splits["train"][0] == (text, "1")
    assert note in capsys.readouterr().err


def test_a_text_cannot_be_its_own_label(tmp_path):
    with pytest.raises(UserError, match="both a text and the label"):
        splits_of(tmp_path / "a.csv", "text,label\na,1\n", label_column="Text")["train"]


def test_a_model_of_pairs_refuses_single_texts(tmp_path):
    codec = LabelledCodec(None, ["0", "1"], paired=True)
    with pytest.raises(UserError, match=r"reads pairs.*data\.pair_column"):
        splits_of(tmp_path / "a.csv", "text,label\na,1\n", codec)["valid"]
    for text in "no tab", "one\ttoo\tmany":
        with pytest.raises(UserError, match="one tab between them"):
            codec.sides(text)


@pytest.mark.parametrize(
    ("lengths", "kept"), [((2, 3), (2, 3)), ((2, 30), (2, 8)), ((30, 3), (7, 3)), ((9, 9), (5, 5))]
)
def test_the_longer_text_of_a_pair_is_cut_first(lengths, kept):
    tokenizer = train_tokenizer(DataConfig(vocab_size=300), [" a b"] * 9, "a b")
    codec, (a, b) = LabelledCodec(tokenizer, [], paired=True), tokenizer.encode(" a b")
    pair = "a " * lengths[0], "b " * lengths[1]
    expected = [tokenizer.boundary_id, *[a] * kept[0], tokenizer.boundary_id, *[b] * kept[1]]
    assert codec.encode([pair, "\t".join(pair)], context=12) == [expected] * 2


@pytest.mark.parametrize(
    ("name", "content", "paired", "texts"),
    [
        ("a.csv", 'text\na\n""\n\nb\n', False, ["a", "", "", "b"]),
        ("a.txt", "id\ttext\n1\ta\n\t\n3\tb\n", False, ["a", "", "b"]),
        ("a.txt", "text\n\na\tb\n", False, ["text", "", "a\tb"]),
        ("a.txt", "hypothesis\tpremise\na\tb\n", True, ["b\ta"]),
        ("a.txt", "a\tb\n", True, ["a\tb"]),
    ],
)
def test_there_is_a_text_to_classify_for_every_row(tmp_path, name, content, paired, texts):
    (tmp_path / name).write_text(content)
    assert list(read_texts(tmp_path / name, DataConfig(), "utf-8", paired)) == texts
