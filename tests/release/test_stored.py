"""Memory files and exports that the release wrote. If one fails here, users' would too: mend the code, not the file."""

import shutil

import pytest

import pcformer
from tests.release import stored
from tests.release.cases import read
from tests.release.test_runs import assert_figures


@pytest.fixture
def among_memories(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stored.MEMORIES, tmp_path / "copy"))
    return read("behaviour.json")


@pytest.mark.parametrize("name", stored.READERS)
def test_a_document_memory_corrects_the_model_as_it_did(name, among_memories):
    measured, recorded = stored.with_document_memory(name), among_memories[name]
    assert measured.pop("gain") == pytest.approx(recorded.pop("gain"), abs=1e-3)
    assert_figures(measured, recorded)


def test_stored_corrections_give_the_translations_that_they_gave(among_memories):
    assert stored.with_corrections() == among_memories["corrections"]
    uncorrected = pcformer.load("translator", "cpu").translate(list(stored.CORRECTIONS))
    assert not set(uncorrected) & set(among_memories["corrections"]["translations"])


@pytest.mark.parametrize("name", stored.EXPORTED)
def test_an_export_with_remote_code_behaves_as_it_did(name, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.chdir(stored.EXPORTS)
    measured, recorded = stored.in_transformers(name), read("behaviour.json")[name]
    assert measured.pop("logits") == pytest.approx(recorded.pop("logits"), abs=1e-4)
    assert measured == recorded


@pytest.mark.parametrize("name", stored.EXPORTED)
def test_pcformer_opens_an_export_as_its_run(name):
    run = stored.EXPORTED[name][0]
    data = str(run.with_name({"translation": "valid", "classification": "valid.tsv"}.get(name, "valid.txt")))
    loss = pcformer.load(stored.EXPORTS / name, "cpu").evaluate(data)["loss"]
    assert loss == pytest.approx(read(run / "summary.json")["valid"]["loss"], rel=1e-4)
