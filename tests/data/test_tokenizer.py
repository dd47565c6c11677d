import io
import pickle
import random
import textwrap
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st

from pcformer.config.data import DataConfig
from pcformer.data.corpus import TextCorpus
from pcformer.data.subwords import train_tokenizer
from pcformer.data.tokenizer import JsonTokenizer, load_tokenizer
from pcformer.errors import UserError

CODE = Path(textwrap.__file__).read_text()
AWKWARD = ["\n", "\n\n", " ", "   ", "\t", "\r", "\u2581", "\ufffd", "</s>", "<|endoftext|>", "世界", "é", "self", "."]
TEXTS = st.lists(st.sampled_from(AWKWARD) | st.text(max_size=3), max_size=12).map("".join)


def byte_level_definition(add_prefix_space=False):
    tokenizer = tokenizers.ByteLevelBPETokenizer(add_prefix_space=add_prefix_space)
    tokenizer.train_from_iterator([CODE, "世界 " * 50], 600, show_progress=False, special_tokens=["<|endoftext|>"])
    return tokenizer.to_str()


@pytest.fixture(scope="module")
def trained():
    return train_tokenizer(DataConfig(vocab_size=600), CODE.split("\n"), "code")


@pytest.fixture(scope="module", params=["sentencepiece", "json"])
def tokenizer(request, trained):
    return trained if request.param == "sentencepiece" else JsonTokenizer(byte_level_definition())


@given(text=TEXTS)
@example(text="".join(AWKWARD))
@example(text="\u2581 \u2581\u2581a")
def test_any_text_survives(tokenizer, text):
    ids = tokenizer.encode(text)
    assert tokenizer.boundary_id not in ids
    assert tokenizer.decode([tokenizer.boundary_id, *ids]) == text
    assert "".join(tokenizer.pieces(ids)) == text


@given(ids=st.lists(st.integers(0, 599), max_size=30))
def test_the_pieces_of_any_ids_join_to_their_text(tokenizer, ids):
    pieces = tokenizer.pieces(ids)
    assert len(pieces) == len(ids)
    assert "".join(pieces) == tokenizer.decode(ids)


def test_a_character_goes_to_its_first_token(tokenizer):
    ids = [tokenizer.boundary_id, *tokenizer.encode("語🙂\nß")]
    assert tokenizer.pieces(ids) == ["", "語", "", "", "🙂", "", "", "", "\n", "ß", ""]


def test_a_saved_tokenizer_loads_the_same(tokenizer, tmp_path):
    tokenizer.save(tmp_path)
    loaded = load_tokenizer(tmp_path)
    assert (loaded.digest, loaded.vocab_size, loaded.encode(CODE)) == (tokenizer.digest, 600, tokenizer.encode(CODE))


def test_a_copy_for_another_process_encodes_the_same(tokenizer):
    text = "".join(AWKWARD)
    assert pickle.loads(pickle.dumps(tokenizer)).encode(text) == tokenizer.encode(text)


def test_undecodable_bytes_of_a_command_line_are_refused(tokenizer):
    with pytest.raises(UserError, match="not UTF-8"):
        tokenizer.encode(b"caf\xe9".decode(errors="surrogateescape"))


def test_a_chosen_boundary_is_saved(tmp_path):
    JsonTokenizer(byte_level_definition(), 7).save(tmp_path)
    assert load_tokenizer(tmp_path / "tokenizer.json").boundary_id == 7


@pytest.mark.parametrize("name", ["a.model", "tokenizer.json"])
@pytest.mark.parametrize("content", ["", "{}"])
def test_other_files_are_refused(tmp_path, capfd, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match="is not a sentencepiece model"):
        load_tokenizer(tmp_path / name)
    assert not capfd.readouterr().err


def test_indentation_is_one_piece_and_a_newline_another(trained):
    assert trained.pieces(trained.encode(":\n\n        ")) == [":", "\n", "\n", " " * 8]


def test_training_is_quiet_and_fixed_by_the_seed(tmp_path, capfd):
    def digest(cache, seed):
        lines = (f"{random.Random(n).random()} {line}" for n, line in enumerate(CODE.split("\n") * 15))
        return train_tokenizer(DataConfig(cache=str(tmp_path / cache), vocab_size=300, seed=seed), lines, "key").digest

    assert digest("a", 0) == digest("b", 0) != digest("a", 1)
    assert capfd.readouterr() == ("", "Training a tokenizer of 300 pieces.\n" * 3)


@pytest.mark.parametrize("text", ["x", "\u2581", "".join(map(chr, range(0x4E00, 0x5E00)))], ids=["x", "mark", "CJK"])
def test_tiny_texts_and_large_alphabets_train(text):
    tokenizer = train_tokenizer(DataConfig(vocab_size=300), [text], text)
    assert tokenizer.vocab_size <= 300
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_long_lines_are_learnt_from():
    tokenizer = train_tokenizer(DataConfig(vocab_size=300), [" zebra" * 2000], "zebra")
    assert len(tokenizer.encode(" zebra")) == 1


def test_a_lossy_tokenizer_gets_a_warning(tmp_path, capsys, trained):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CODE.split("\n")), model_writer=model, model_type="bpe", vocab_size=200, minloglevel=2
    )
    (tmp_path / "own.model").write_bytes(model.getvalue())
    trained.save(tmp_path)
    assert TextCorpus(DataConfig(tokenizer=str(tmp_path))).tokenizer.digest == trained.digest
    assert not capsys.readouterr().err
    assert TextCorpus(DataConfig(tokenizer=str(tmp_path / "own.model"))).tokenizer.vocab_size == 200
    assert "drops line ends" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["sentencepiece", "byte-level", "prefix-space"])
def test_a_stream_has_the_ids_of_the_whole_file(tmp_path, monkeypatch, trained, kind):
    monkeypatch.setattr("pcformer.data.tokens.BLOCK_CHARACTERS", 2)
    monkeypatch.setattr("pcformer.data.tokens.MAX_BLOCK_CHARACTERS", 500)
    text = CODE + "".join(random.Random(0).choices([part for part in AWKWARD if part != "\r"], k=5000)) + "\n"
    (tmp_path / "a.txt").write_text(text)
    tokenizer = trained if kind == "sentencepiece" else JsonTokenizer(byte_level_definition(kind == "prefix-space"))
    stream = TextCorpus(DataConfig(test=str(tmp_path / "a.txt")), tokenizer).tokens("test")
    assert stream.ids.tolist() == [tokenizer.boundary_id, *tokenizer.encode(text)]
    assert (stream.words, stream.bytes) == (len(text.split()) + text.count("\n"), len(text.encode()))


def test_text_without_spaces_is_cut_without_loss(tmp_path, monkeypatch, tokenizer):
    monkeypatch.setattr("pcformer.data.tokens.MAX_BLOCK_CHARACTERS", 7)
    text = "self" * 600 + "\n"
    (tmp_path / "a.txt").write_text(text)
    stream = TextCorpus(DataConfig(test=str(tmp_path / "a.txt")), tokenizer).tokens("test")
    assert (tokenizer.decode(stream.ids), stream.words) == (text, 2)
