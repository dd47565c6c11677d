import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pcformer.config.data import DataConfig
from pcformer.data.corpus import TextCorpus
from pcformer.data.readers.text import Text, stdlib_files
from pcformer.data.subwords import train_tokenizer
from pcformer.errors import UserError

LINES = ["The café opens.", "", "NA", "  It closes\u2029at six. "]
CLEAN = "\n".join(LINES) + "\n"


@pytest.fixture(scope="module")
def tokenizer():
    return train_tokenizer(DataConfig(vocab_size=300), LINES, "cafe")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PCFORMER_CACHE", str(tmp_path / ".cache"))


def test_every_format_gives_the_same_tokens_and_hashes(tmp_path, tokenizer):
    (tmp_path / "a.txt").write_text(CLEAN)
    (tmp_path / "é [1].TXT").write_bytes("\r\n".join(LINES).encode("utf-8-sig"))
    (tmp_path / "a.JSONL").write_text("\n".join(json.dumps({"id": 1, "text": line}) for line in LINES))
    (tmp_path / "whole.jsonl").write_text(json.dumps({"text": CLEAN.replace("\n", "\r\n")}))
    pq.write_table(pa.table({"text": LINES}), tmp_path / "a.parquet")
    hashes = []
    for path in list(tmp_path.iterdir()):
        corpus = TextCorpus(
            DataConfig(train=path.name, valid=path.name, cache=f".{path.name}", rows="lines"), tokenizer
        )
        stream = corpus.tokens("valid")
        assert stream.ids.tolist() == [tokenizer.boundary_id, *tokenizer.encode(CLEAN)]
        assert (stream.words, stream.bytes) == (8 + 4, len(CLEAN.encode()))
        assert (stream.ids.dtype, stream.ids.flags.writeable) == (np.uint16, False)
        hashes.append(corpus.hashes)
    assert hashes == [hashes[0]] * 5


def texts(corpus, split):
    return ["".join(f"{line}\n" for line in lines) for lines in corpus.documents(split)]


def rows_corpus(path, rows, tokenizer, /, **settings):
    path.write_text("".join(json.dumps({"text": row}) + "\n" for row in rows))
    return TextCorpus(DataConfig(train=path.name, test=path.name, **settings), tokenizer)


@pytest.mark.parametrize(
    ("rows", "settings", "documents"),
    [
        (["One.", "", "Two\nlines.\n", None], {}, ["One.\n", "Two\nlines.\n"]),
        (["One.\n", "Two.\n"], {}, ["One.\n", "Two.\n"]),
        (["One.", "Two."], {"rows": "lines"}, ["One.\nTwo.\n"]),
        (["One.", "Two."], {"reading_version": 1}, ["One.\nTwo.\n"]),
        (["", " One . \n", " Two . \n"], {}, [" \n One . \n Two . \n"]),
        ([" One . \n", " Two . \n"], {"rows": "documents"}, [" One . \n", " Two . \n"]),
        (["A paragraph.", ""] * 10, {}, ["A paragraph.\n\n" * 10]),
    ],
)
def test_a_row_is_a_document_unless_the_rows_are_lines(tmp_path, tokenizer, rows, settings, documents):
    corpus = rows_corpus(tmp_path / "a.jsonl", rows, tokenizer, **settings)
    assert texts(corpus, "test") == documents
    expected = [id_ for text in documents for id_ in (tokenizer.boundary_id, *tokenizer.encode(text))]
    assert corpus.tokens("test").ids.tolist() == expected


def test_documents_are_held_out_whole(tmp_path, tokenizer):
    documents = [f"\nStory {number}.\n\nIt ends.\n" for number in range(30)]
    corpus = rows_corpus(tmp_path / "a.jsonl", ["", *documents], tokenizer, holdout=0.1)
    train, valid = (texts(corpus, split) for split in ("train", "valid"))
    assert len(valid) == 3
    assert sorted(train + valid) == sorted(documents)


def test_a_txt_is_a_table_only_under_a_header_and_its_other_columns_are_named_each_time(tmp_path, tokenizer, capsys):
    (tmp_path / "sheet.txt").write_bytes("id\tText\r\n1\tcafé\r\n2\tb\r\n".encode("utf-16"))
    (tmp_path / "prose.txt").write_text("\ttext\na\tb\n")
    for _ in range(2):
        corpus = TextCorpus(DataConfig(test="sheet.txt", encoding="utf-16"), tokenizer)
        assert texts(corpus, "test") == ["café\n", "b\n"]
        assert capsys.readouterr().err == "sheet.txt: the column id is not used.\n"
    assert texts(TextCorpus(DataConfig(test="prose.txt"), tokenizer), "test") == ["\ttext\na\tb\n"]


@pytest.mark.parametrize("name", ["wiki.valid.raw", "wiki.test.raw", "validation-00000-of-00001.parquet"])
def test_wikitext_has_sixty_articles(real_data, name):
    articles = texts(TextCorpus(DataConfig(test=str(real_data / "wikitext" / name))), "test")
    assert len(articles) == 60
    assert "".join(articles) == (real_data / "wikitext" / (name if "raw" in name else "wiki.valid.raw")).read_text()


def test_wikitext_has_its_published_counts(real_data, tokenizer):
    def stream(name):
        return TextCorpus(DataConfig(cache=name, test=str(real_data / "wikitext" / name)), tokenizer).tokens("test")

    text, table = stream("wiki.valid.raw"), stream("validation-00000-of-00001.parquet")
    assert (text.words, text.bytes) == (table.words, table.bytes) == (217_646, 1_146_846)
    assert np.array_equal(text.ids, table.ids)
    assert stream("wiki.test.raw").words == 245_569


@pytest.mark.parametrize("pattern", ["corpus", "corpus/**/*.txt"])
def test_a_folder_or_glob_is_its_data_files_in_order(tmp_path, tokenizer, pattern):
    (tmp_path / "corpus/sub").mkdir(parents=True)
    files = {"sub/b.txt": "B", "a.txt": "A", "empty.txt": "", "valid.txt": "V", ".hidden.txt": "x", "README.txt": "x"}
    for name, text in files.items():
        (tmp_path / "corpus" / name).write_text(text)
    ids = TextCorpus(DataConfig(train=pattern, valid="corpus/valid.txt"), tokenizer).tokens("train").ids
    boundary = tokenizer.boundary_id
    assert ids.tolist() == [boundary, *tokenizer.encode("A\n"), boundary, *tokenizer.encode("B\n")]


@given(count=st.integers(2, 9) | st.integers(10, 3000), share=st.floats(0.001, 0.999), seed=st.integers(0, 9))
def test_holding_out_divides_the_lines_in_blocks(tmp_path, count, share, seed):
    lines = [f"line {number}" for number in range(count)]
    (tmp_path / "a").write_text("\n" + "\n\n".join(lines[: count // 2]))
    (tmp_path / "b").write_text("\n".join(lines[count // 2 :]))
    whole = Text.of([tmp_path / "a", tmp_path / "b"], DataConfig(holdout=share, seed=seed))
    train, valid = (list(part.lines()) for part in whole.hold_out())
    assert sorted(train + valid) == sorted(whole.lines())
    held = [int(line.split()[1]) for line in valid if line]
    assert any(train)
    assert held
    assert abs(len(held) - share * count) <= 1
    assert np.count_nonzero(np.diff(held) != 1) <= len(held) // 100


def test_the_seed_fixes_the_held_out_text_and_the_tokenizer_never_sees_it(tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"{letter * 2} " * 50 + "\n" for letter in "bcdefghijk"))
    corpora = [TextCorpus(DataConfig(train="a.txt", holdout=0.1, seed=seed)) for seed in (0, 0, 1)]
    assert corpora[0].hashes == corpora[1].hashes != corpora[2].hashes
    tokenizer = corpora[0].tokenizer
    seen, unseen = (tokenizer.decode(corpora[0].tokens(split).ids)[:2] for split in ("train", "valid"))
    assert (len(tokenizer.encode(f" {seen}")), len(tokenizer.encode(f" {unseen}"))) == (1, 3)


def test_the_cache_is_reused_until_the_content_changes(tmp_path, tokenizer, monkeypatch):
    def text():
        return tokenizer.decode(TextCorpus(DataConfig(test="a.txt"), tokenizer).tokens("test").ids)

    for content in "one\n", "two\n":
        (tmp_path / "a.txt").write_text(content)
        os.utime(tmp_path / "a.txt", (0, 0))
        assert text() == content
    monkeypatch.setattr(tokenizer, "encode_batch", None)
    monkeypatch.setattr("pcformer.data.readers.text.read_lines", None)
    assert text() == "two\n"


def test_a_file_that_changes_midway_is_not_cached(tmp_path, tokenizer):
    (tmp_path / "a.txt").write_text(CLEAN)
    corpus = TextCorpus(DataConfig(train="a.txt"), tokenizer)
    assert corpus.hashes
    (tmp_path / "a.txt").write_text(CLEAN.upper())
    with pytest.raises(UserError, match="changed while it was being read"):
        corpus.tokens("train")


def test_other_splits_do_not_need_the_training_data(tmp_path, tokenizer):
    (tmp_path / "a.txt").write_text(CLEAN)
    corpus = TextCorpus(DataConfig(train="gone.txt", valid="a.txt", test="a.txt"), tokenizer)
    assert corpus.has("test")
    assert corpus.tokens("valid").words == corpus.tokens("test").words == 12
    corpus = TextCorpus(DataConfig(train="a.txt"), tokenizer)
    assert (corpus.has("valid"), corpus.has("test")) == (True, False)
    with pytest.raises(UserError, match=r"set data\.test"):
        corpus.tokens("test")


@pytest.mark.parametrize("split", ["train", "valid"])
@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "does not exist"), (b"", "is empty"), (b" \n\n", "is empty"), (b"a\n\xe9", "line 2")],
)
def test_bad_input_is_found_before_a_tokenizer_is_trained(tmp_path, split, content, message):
    (tmp_path / "good.txt").write_text(CLEAN)
    if content is not None:
        (tmp_path / "bad.txt").write_bytes(content)
    corpus = TextCorpus(DataConfig(**{"train": "good.txt", "valid": "good.txt", split: "bad.txt"}))
    with pytest.raises(UserError, match=rf"bad\.txt.*{message}"):
        corpus.tokens("train")
    assert not (tmp_path / ".cache/tokenizers").exists()


@pytest.mark.parametrize(("split", "advice"), [("train", "data.train"), ("valid", "data.valid"), ("test", "the path")])
def test_a_missing_path_names_its_setting_unless_an_option_may_have_given_it(split, advice):
    with pytest.raises(UserError, match=rf"^gone\.txt does not exist; check {advice}\.$"):
        TextCorpus(DataConfig(**{split: "gone.txt"})).files(split)


def test_a_name_that_starts_with_a_tilde_need_not_be_a_home_folder(tmp_path, tokenizer):
    (tmp_path / "~draft.txt").write_text(CLEAN)
    assert TextCorpus(DataConfig(test="~draft.txt", cache="~cache"), tokenizer).tokens("test").words == 12


def test_the_standard_library_is_split_by_file():
    splits = stdlib_files(0)
    files = [path for paths in splits.values() for path in paths]
    assert len(set(files)) == len(files)
    assert "textwrap.py" in {path.name for path in files}
    assert not any("site-packages" in path.parts for path in files)
    assert all(path.read_bytes().decode().strip() for path in files)
    for split in "valid", "test":
        assert 100_000 < sum(path.stat().st_size for path in splits[split]) <= 1_000_000
