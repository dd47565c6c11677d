"""Folders that earlier versions wrote. If one fails here, users' runs would too: mend the code, not the folder."""

import json
import shutil
from pathlib import Path

import pytest

import pcformer
from pcformer.cli.main import main
from pcformer.config import dump_config, load_config
from pcformer.config.reading import read_as_version
from pcformer.runs.folder import RunFolder
from pcformer.runs.resuming import essential_settings, resumed_config
from tests.release import cases
from tests.release.cases import FOLDERS, flat, read

FINISHED = sorted(path.parents[1] for path in FOLDERS.parent.glob("format-*/*/run/summary.json"))
RECIPES = read(cases.HERE / "recipes.json")
every_finished_run = pytest.mark.parametrize("folder", FINISHED, ids=lambda path: f"{path.parent.name}-{path.name}")


@pytest.fixture
def enter_copy(tmp_path, monkeypatch):
    return lambda folder: monkeypatch.chdir(shutil.copytree(folder, tmp_path / "copy"))


def assert_figures(measured, recorded):
    figures = flat(measured)
    for name, value in flat(recorded).items():
        if not name.endswith("signature"):  # It names sacreBLEU's version.
            assert figures[name] == (pytest.approx(value, rel=1e-4) if isinstance(value, float) else value), name


def assert_results(command, results, but=()):
    key = {"compare": "variants", "sweep": "cells", "probe": "models"}[command]
    for row, recorded in zip(results[key], read("printed.json")[key], strict=True):
        assert_figures(
            row, {name: value for name, value in flat(recorded).items() if isinstance(value, float) and name not in but}
        )


def assert_resumes(capsys, stopped_at):
    history, expected = Path("run/metrics.jsonl").read_bytes(), read("resumed.json")
    main(["fit", "--config", "run/config.yaml", "--train.steps", str(expected["step"]), "--json"])
    output = capsys.readouterr()
    summary = json.loads(output.out)
    assert f"Resuming from step {stopped_at}." in output.err
    assert {"step": summary["step"], "loss": summary["valid"]["loss"]} == pytest.approx(expected, rel=1e-3)
    assert Path("run/metrics.jsonl").read_bytes().startswith(history)


def test_there_is_a_run_of_every_task():
    assert {folder.name for folder in FINISHED} >= set(cases.DATA)


@every_finished_run
def test_an_old_run_gives_its_recorded_figures(folder, enter_copy):
    enter_copy(folder)
    assert_figures(pcformer.load("run", "cpu").evaluate(), read("run/summary.json")["valid"])


@every_finished_run
def test_an_old_run_resumes_as_it_did_when_it_was_written(folder, enter_copy, capsys):
    enter_copy(folder)
    assert_resumes(capsys, read("run/summary.json")["step"])


def test_an_interrupted_run_ends_as_it_would_have(enter_copy, capsys):
    enter_copy(FOLDERS / "interrupted")
    assert_resumes(capsys, 3)


@pytest.mark.parametrize("name", RECIPES)
def test_a_run_of_a_released_recipe_resumes_by_its_name_with_its_old_settings(name, tmp_path):
    folder = RunFolder(tmp_path)
    folder.weights.touch()
    folder.config.write_text(dump_config(read_as_version(load_config(overrides=RECIPES[name]), 2), 2))
    assert essential_settings(resumed_config(folder, load_config(name))) == essential_settings(folder.read_config())


def test_an_export_gives_the_figures_of_its_run():
    figures = pcformer.load(FOLDERS / "export" / "out", "cpu").evaluate(str(FOLDERS / "memories" / "valid.txt"))
    assert figures["loss"] == pytest.approx(read(FOLDERS / "memories/run/summary.json")["valid"]["loss"], rel=1e-4)


@pytest.mark.parametrize("command", cases.EXPERIMENTS)
def test_a_finished_experiment_reopens_without_training(command, enter_copy):
    def trained():
        return {path: path.read_bytes() for path in Path("out/runs").glob("*/metrics.jsonl")}

    enter_copy(FOLDERS / command)
    before, results = trained(), cases.experiment(command)
    assert before
    assert trained() == before
    assert_results(command, results)


@pytest.mark.parametrize("command", cases.EXPERIMENTS)
def test_a_half_done_experiment_ends_as_it_would_have(command, enter_copy):
    enter_copy(FOLDERS / command)
    first, *others = sorted(Path("out/runs").iterdir())
    for path in Path("out/results.json"), *Path("out").glob("cells/*"), *(run / "summary.json" for run in others):
        path.unlink()
    shutil.rmtree(first)
    assert_results(command, cases.experiment(command), but=("seconds", "flops"))
    assert sorted(Path("out/runs").iterdir()) == [first, *others]
