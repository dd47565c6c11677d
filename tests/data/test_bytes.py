import pytest
from hypothesis import given
from hypothesis import strategies as st

import pcformer
from pcformer.data.subwords import byte_tokenizer
from tests.support import tiny_config

BYTES = byte_tokenizer()


@given(st.text() | st.text(" \u2581\n\0a"))
def test_each_byte_is_one_token(text):
    ids = BYTES.encode(text)
    assert ids == [258 if byte == ord(" ") else byte for byte in text.encode()]
    assert BYTES.decode([BYTES.boundary_id, *ids]) == text


def test_a_byte_model_trains_loads_generates_and_exports(tmp_path):
    transformers = pytest.importorskip("transformers")
    summary = pcformer.fit(tiny_config(tmp_path, {"data.tokenizer": "bytes", "train.steps": 2}))
    assert summary["valid"]["tokens"] == (tmp_path / "valid.txt").stat().st_size
    pcformer.export(tmp_path / "run", tmp_path / "ours")
    run, exported = (pcformer.load(tmp_path / name, "cpu") for name in ("run", "ours"))
    assert exported.config.data.tokenizer == "bytes"
    assert exported.generate("Zoë ", max_tokens=8, temperature=0) == run.generate("Zoë ", max_tokens=8, temperature=0)
    pcformer.export(tmp_path / "run", tmp_path / "theirs", format="transformers")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "theirs", trust_remote_code=True)
    assert theirs.encode("Zoë  sees\n") == BYTES.prompt_ids("Zoë  sees\n")
