import csv
import json
from decimal import Decimal

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pcformer.config.data import DataConfig
from pcformer.data.readers.tables import Column, read_table, text_column
from pcformer.errors import UserError

TEXT = [text_column(DataConfig())]
LABELLED = [*TEXT, Column("data.label_column", ("label",))]
PAIR = [Column("data.source", ("en",)), Column("data.target", ("de",))]


@pytest.fixture
def read(tmp_path):
    def read(name, content, columns=LABELLED, **options):
        (tmp_path / name).write_bytes(content.encode())
        return [row.cells for row in read_table(tmp_path / name, columns, **options)]

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,label\nNA,1\n"a, b; c",0\n'),
        ("a.CSV", '\ufeffLabel;id; TEXT \r\n1;7;NA\r\n;;\r\n\r\n0;8;"a, b; c"'),
        ("a.csv", 'My reviews, 2024\n,\ntext,label,,\nNA,1,,\n"a, b; c",0,,\n'),
        ("a.csv", 'sep=;\ntext;label\nNA;1\n"a, b; c";0\n'),
        ("a.csv", 'text, label\nNA, 1\n"a, b; c", 0\n'),
        ("a.tsv", "sentence\tlabel\nNA\t1\na, b; c\t0\n"),
        ("a.tsv", '"text"\t"label"\n"NA"\t1\n"a, b; c"\t0\n'),
        ("a.txt", 'text\tlabel\r\nNA\t1\r\n"a, b; c"\t0\r\n'),
        ("a.json", '\ufeff\n[\n {"text": "NA",\n  "label": 1},\n {"text": "a, b; c", "label": 0}\n]\n'),
        ("a.jsonl", '{"text": "NA", "label": 1}\n\n{"label": "0", "Text": "a, b; c", "more": []}'),
    ],
)
def test_ways_of_saving_change_nothing(read, name, content):
    assert read(name, content) == [["NA", "1"], ["a, b; c", "0"]]


@given(st.lists(st.text('a ,;"\n', max_size=6).map("x{}x".format), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_reads_what_the_csv_module_writes(tmp_path_factory, texts, separator):
    rows = [[text, str(index)] for index, text in enumerate(texts)]
    path = tmp_path_factory.mktemp("table") / "a.csv"
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([["text", "label"], *rows])
    assert [row.cells for row in read_table(path, LABELLED)] == rows


@pytest.mark.parametrize(
    "texts", [['"open', "middle", 'close"'], ['"Yes," he said', "b"], ['"never closed', "b"], ['"a"', '5" nail']]
)
def test_quotes_in_a_plain_tsv_are_text(read, texts):
    rows = [[text, "1"] for text in texts]
    assert read("a.tsv", "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts)) == rows
    assert read("a.tsv", "label\ttext\n" + "".join(f"1\t{text}\n" for text in texts)) == rows


def test_the_only_column_is_the_text(read):
    assert read("a.csv", 'review\nfine\ngood, really\n"a ""b"""\n', TEXT) == [["fine"], ["good, really"], ['a "b"']]
    assert read("a.jsonl", '{"body": "x"}\n{"body": null}\n', TEXT) == [["x"], [""]]


def test_a_first_row_without_its_text_does_not_make_another_key_the_text(read):
    with pytest.raises(UserError, match="line 1, has no column text"):
        read("a.jsonl", '{"id": 1}\n{"id": 2, "text": "x"}\n', TEXT)


def test_a_guessed_header_is_announced(read, capsys):
    read("a.csv", "text\nfine\n", TEXT)
    assert not capsys.readouterr().err
    read("a.csv", "dull\nfine\n", TEXT)
    assert "its first row, dull, is read as a header" in " ".join(capsys.readouterr().err.split())


def test_parallel_text_in_every_form(read, tmp_path):
    pairs = [["Hello, you", "Hallo"], ["Yes", "Ja"]]
    records = [{"id": 1, "translation": {"de": de, "en": en}} for en, de in pairs]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    assert list(read_table(tmp_path / "a.parquet", PAIR)) == list(enumerate(pairs, 1))
    assert read("a.jsonl", "\n".join(map(json.dumps, records)), PAIR) == pairs
    assert read("a.tsv", "Hello, you\tHallo\nYes\tJa\n", PAIR, headerless=True) == pairs
    assert read("a.txt", "Hello, you\tHallo\t\nYes\tJa\t\n", PAIR, headerless=True) == pairs
    assert read("a.tsv", "DE\tEN\nHallo\tHello, you\nJa\tYes\n", PAIR, headerless=True) == pairs
    with pytest.raises(UserError, match="no column de"):
        read("a.tsv", "en\tfr\nYes\tOui\n", PAIR, headerless=True)


def test_the_separator_of_a_table_without_a_header_is_the_one_that_fits_its_rows(read):
    assert read("a.csv", "Yes, sir;Jawohl\nNo;Nein\n", PAIR, headerless=True) == [
        ["Yes, sir", "Jawohl"],
        ["No", "Nein"],
    ]
    with pytest.raises(UserError, match="has no header"):
        read("a.tsv", "Yes, sir\tJawohl\tCC-BY\n", PAIR, headerless=True)


@pytest.mark.parametrize("indent", [None, 1])
def test_an_array_is_read_across_pieces_of_any_size(read, monkeypatch, indent):
    records = [{"text": 'é ] , "' * number, "label": 10**number} for number in range(9)]
    for size in range(2, 40):
        monkeypatch.setattr("pcformer.data.readers.records.PIECE_CHARACTERS", size)
        assert read("a.json", json.dumps(records, indent=indent)) == [
            [one["text"], str(one["label"])] for one in records
        ]


def test_a_number_stays_as_it_was_written(read, tmp_path):
    assert read("a.jsonl", '{"text": 3.10, "label": 1e3}') == read("a.json", '[{"text": 3.10, "label": 1e3}]')
    assert read("a.jsonl", '{"text": 3.10, "label": 1e3}') == [["3.10", "1e3"]]
    table = pa.table({"text": pa.array([3.1], pa.float32()), "label": [Decimal("3.10")]})
    pq.write_table(table, tmp_path / "a.parquet")
    pa.feather.write_feather(table, tmp_path / "a.feather")
    with pa.ipc.new_stream(tmp_path / "a.arrow", table.schema) as stream:
        stream.write_table(table)
    for name in "a.parquet", "a.feather", "a.arrow":
        assert list(read_table(tmp_path / name, LABELLED)) == [(1, ["3.1", "3.10"])]


@pytest.mark.parametrize(
    ("name", "content", "note"),
    [
        ("a.csv", "id,text,label,url,\n1,a,1,b,\n", "the columns id, url are not used"),
        ("a.csv", ",text,label\n0,a,1\n", "the column number 1 is not used"),
        ("a.csv", "Reviews\ntext,label\na,1\n", "its header is line 2, and what stands above it is not used"),
        (
            "a.jsonl",
            '{"text": "a", "label": 1}\n{"text": "a", "label": 1, "title": "b"}',
            "the column title is not used",
        ),
    ],
)
def test_what_is_not_used_is_named(read, tmp_path, capsys, name, content, note):
    read(name, content)
    assert capsys.readouterr().err == f"{tmp_path / name}: {note}.\n"


def test_blank_rows_can_be_kept(read):
    assert read("a.csv", 'text\na\n\n""\nb\n', TEXT, blank_rows=True) == [["a"], [""], [""], ["b"]]
    assert read("a.csv", "id,text\n1,a\n,\n3,\n4,b\n\n", TEXT, blank_rows=True) == [["a"], [""], [""], ["b"]]


def test_rows_carry_the_line_on_which_they_start(tmp_path):
    (tmp_path / "a.csv").write_text('Title\n\ntext,label\n"two\nlines",1\n\nb,0\n')
    assert [row.number for row in read_table(tmp_path / "a.csv", LABELLED)] == [4, 7]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "review,label\nx,1\n", r"no column text or sentence \(it has: review, label\); set data.text_column"),
        ("a.csv", "text,text,label\nx,y,1\n", "2 columns named text"),
        ("a.csv", "text,label\nx,1\ngood, really,1\n", "line 3: .* this row has 3"),
        ("a.csv", 'text,label\n"open,1\nb,0\n', "line 2: not valid CSV"),
        ("a.tsv", "text\tlabel\nx\n", "line 2: .* this row has 1"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"sentence": "b", "label": 1}', "line 2, has no column text"),
        ("a.jsonl", '{"text": ["a"], "label": 1}', "row 1: found a list"),
        ("a.jsonl", '{"text": "\\ud83d", "label": 1}', "surrogate"),
        ("a.csv", "fine,1\ndull,0\n", "the table has no header"),
        ("a.json", '{\n"text": "a"\n}', "line 1: not a JSON object"),
        ("a.json", '[{"text": "a", "label": 1}, 2]', "row 2: not a JSON object"),
        ("a.json", '[{"text": "a", "label": 1}, {"te', "row 2: not a JSON object"),
        ("a.json", '[{"text": "a", "label": 1}]\n[{"text": "b", "label": 1}]', "after row 1"),
        pytest.param("a.jsonl", "[" * 100_000, "row 1: not a JSON object", id="deep"),
        ("a.arrow", "text", "not a whole Arrow file"),
        ("a.parquet", "text", "not a whole Parquet file"),
    ],
)
def test_faults_are_named(read, name, content, message):
    with pytest.raises(UserError, match=message):
        read(name, content)


def test_sst2_has_its_published_counts(real_data):
    labels = [row.cells[1] for row in read_table(real_data / "sst2/dev.tsv", LABELLED)]
    assert (len(labels), labels.count("1")) == (872, 444)
