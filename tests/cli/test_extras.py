"""Without an extra, a command that needs it says how to install it."""

import re
import sys
import tomllib
from pathlib import Path

import pytest

import pcformer
from pcformer.cli.main import main
from pcformer.data.tokenizer import JsonTokenizer, SpecialTokens
from pcformer.errors import EXTRAS, UserError, require_extra
from tests.release.cases import FOLDERS
from tests.test_imports import ROOT, imported_modules

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def install_command(extra):
    return f"{sys.executable} -m pip install 'pcformer[{extra}]'"


def module_names(requirements):
    names = (re.match(r"[\w-]+", requirement)[0].replace("-", "_") for requirement in requirements)
    return {{"pyyaml": "yaml"}.get(name, name) for name in names}


def test_every_imported_library_is_a_dependency_or_in_its_extra():
    imported = {module.partition(".")[0] for path in ROOT.rglob("*.py") for module in imported_modules(path)}
    standard = {*sys.stdlib_module_names, "compression", "pcformer"}  # The former is Python 3.14's.
    assert imported - standard - module_names(PROJECT["dependencies"]) == set(EXTRAS)
    for module, extra in EXTRAS.items():
        assert module in module_names(PROJECT["optional-dependencies"][extra])


@pytest.mark.parametrize(
    ("module", "extra", "arguments"),
    [
        ("transformers", "pretrained", "generate owner/model"),
        ("transformers", "pretrained", "fit --model.pretrained owner/model"),
        ("transformers", "pretrained", "export {language}/run --format transformers --out new"),
        ("transformers", "pretrained", "attack owner/model --data {classification}/valid.tsv"),
        ("transformers", "pretrained", "attack {classification}/run --data {reviews} --attacks bertattack"),
        ("transformers", "pretrained", "attack {classification}/run --data {reviews} --defences reading"),
        ("tokenizers", "pretrained", "generate {published}/run"),
        ("tokenizers", "pretrained", "prepare --data.train {language}/train.txt --data.tokenizer {published}/run"),
        ("nltk", "attacks", "attack {classification}/run --data {reviews} --attacks pwws"),
        ("lm_eval", "harness", "benchmark {language}/run --tasks lambada_openai"),
    ],
)
def test_a_command_names_the_extra_that_it_lacks(module, extra, arguments, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, "pcformer.harness", raising=False)
    paths = {folder.name: folder for folder in FOLDERS.iterdir()} | {"reviews": FOLDERS / "classification/valid.tsv"}
    words = [word.format(**paths) for word in arguments.split()]
    if words[0] == "attack":
        words += ["--out=out", *[f"--lexicon={FOLDERS / 'language/train.txt'}"] * ("reading" in words)]
    with pytest.raises(SystemExit, match="2"):
        main(words)
    assert capsys.readouterr().err.splitlines()[-1].endswith(install_command(extra))


def test_a_chat_template_needs_more_than_its_tokenizer(monkeypatch):
    definition = (FOLDERS / "published/run/tokenizer.json").read_text(encoding="utf-8")
    boundary = pcformer.load(FOLDERS / "published/run", "cpu").codec.boundary_id
    tokenizer = JsonTokenizer(definition, boundary, SpecialTokens(chat_template="{{ messages }}"))
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match=re.escape(install_command("pretrained"))):
        tokenizer.chat_ids([{"role": "user", "content": "Hello"}])


def test_a_library_that_is_there_but_does_not_import_is_quoted(tmp_path, monkeypatch):
    (tmp_path / "nltk.py").write_text("raise ImportError('needs an older\\nnumpy')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "nltk", raising=False)
    with pytest.raises(UserError, match=rf"needs an older numpy.*{re.escape(install_command('attacks'))}"):
        require_extra("nltk", "WordNet")


def test_an_environment_without_pip_is_given_uvs_command(monkeypatch):
    for module in "nltk", "pip":
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=re.escape(f"uv pip install --python {sys.executable} 'pcformer[attacks]'")):
        require_extra("nltk", "WordNet")
