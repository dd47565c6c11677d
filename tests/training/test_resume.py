import random
import shutil
import signal
from pathlib import Path

import pytest
from safetensors.torch import load_file

import pcformer
from pcformer import RunStopped, UserError
from pcformer.cli.main import main
from pcformer.report.live import LiveReport
from pcformer.runs.folder import locked
from pcformer.training.checkpoints import newest_checkpoint
from tests.training import forked, kills
from tests.training.runs import RANDOM, After, Crash, Run, ask_to_stop, crash


@pytest.fixture
def stopped(tmp_path):
    run = Run(tmp_path)
    with pytest.raises(RunStopped, match=r"Stopped by a callback.\n.* from step 2"):
        run.fit({}, After(2, ask_to_stop))
    return run


@pytest.mark.parametrize("devices", [1, 2])
def test_a_run_killed_at_random_moments_ends_as_an_uninterrupted_one(tmp_path, devices):
    settings, rng = kills.SETTINGS | {"train.devices": devices}, random.Random(devices)
    whole, victim = Run(tmp_path / "whole", settings), Run(tmp_path / "victim", settings)
    met = [kills.kill_once(victim.settings, number, rng) for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL)]
    assert any(met)
    assert kills.finish(victim.settings) == kills.finish(whole.settings)
    assert victim.column("step") == list(range(1, 25))
    assert set(victim.column("teacher_forcing")) == {1, 0.5}


@pytest.mark.parametrize("overrides", [{"train.optimizer": "adamw"}, {"train.precision": "bf16", "log.every": 4}])
def test_stops_and_crashes_between_checkpoints_change_nothing(tmp_path, overrides):
    whole, run = Run(tmp_path / "whole", RANDOM | overrides), Run(tmp_path / "cut", RANDOM | overrides)
    whole.fit()
    with pytest.raises(RunStopped):
        run.fit({}, After(2, ask_to_stop))
    with pytest.raises(Crash):
        run.fit({}, After(6, crash))
    run.fit()
    assert run.outcome() == whole.outcome()


@pytest.mark.parametrize(
    ("key", "value"), [("seed", 1), ("model.width", 32), ("train.lr", 0.5), ("train.steps", 5), ("objective.beta", 1)]
)
def test_a_changed_setting_is_refused_by_name_and_nothing_is_written(stopped, key, value):
    before = stopped.contents()
    with pytest.raises(UserError, match=f"{key} was .* and is now {value}"):
        stopped.fit({key: value})
    assert stopped.contents() == before


@pytest.mark.parametrize("split", ["train", "valid"])
def test_changed_data_is_refused_by_name(stopped, split):
    with Path(stopped.settings[f"data.{split}"]).open("a") as file:
        file.write("one more line\n")
    with pytest.raises(UserError, match=f"content of data.{split} has changed"):
        stopped.fit()


def test_the_run_and_its_data_may_move_and_logging_may_change(stopped, tmp_path_factory):
    whole, elsewhere = Run(tmp_path_factory.mktemp("whole")), tmp_path_factory.mktemp("new") / "déjà vu"
    whole.fit()
    shutil.move(stopped.path.parent, elsewhere)
    moved = Run(elsewhere)
    moved.fit({"log.every": 2, "train.checkpoint_every": 1, "data.cache": elsewhere / "cache"})
    assert moved.column("step") == [1, 2, 3, 4, 6]
    assert moved.checkpoint_steps() == [6, 5, 4]
    assert moved.outcome()["weights"] == whole.outcome()["weights"]


def test_a_finished_run_is_left_alone_until_it_gets_more_steps(tmp_path, capsys):
    run = Run(tmp_path, RANDOM)
    summary, before, rows = run.fit(), run.contents(), run.metrics.read()
    assert run.fit() == summary
    assert "already finished" in capsys.readouterr().err
    assert run.contents() == before

    assert run.fit({"train.steps": 20})["step"] == 20
    assert run.metrics.read()[:7] == rows
    assert run.column("lr")[6:] == [rows[-1]["lr"]] * 14
    assert run.column("teacher_forcing")[6:] == [0.5] * 14


def test_a_run_of_no_steps_is_usable_and_can_be_trained_later(tmp_path):
    whole, run = Run(tmp_path / "whole"), Run(tmp_path / "later")
    whole.fit()
    assert run.fit({"train.steps": 0})["valid"]["loss"] == pcformer.load(run.path).evaluate()["loss"]
    run.fit()
    assert run.outcome() == whole.outcome()
    assert not list(run.path.glob("abandoned*"))


def test_going_back_to_a_checkpoint_takes_the_model_back_too(tmp_path):
    run = Run(tmp_path, {"train.eval_every": 1, "train.select": "last"})
    with pytest.raises(Crash):
        run.fit({}, After(6, crash))
    with pytest.raises(Crash):
        run.fit({}, After(4, crash))
    saved = newest_checkpoint(run)
    assert (saved.state.step, run.column("step")) == (3, [1, 2, 3])
    assert all(tensor.equal(saved.weights[name]) for name, tensor in load_file(run.weights).items())


def test_a_report_that_a_kill_prevented_is_drawn_by_the_next_start(tmp_path, monkeypatch):
    monkeypatch.setattr(LiveReport, "_draw", lambda report, live: report.folder.report.write_text("drawn"))
    run = Run(tmp_path)
    run.fit()
    run.fit({"log.report": True})
    assert run.report.read_text() == "drawn"


def test_two_processes_cannot_write_one_folder(stopped):
    before = stopped.contents()
    with locked(stopped.path):
        status, output = forked.run(main, stopped.command())
    assert (status, stopped.contents()) == (2, before)
    assert output.startswith("error: Another process is writing")


def test_a_folder_of_other_things_is_refused_untouched_but_logs_are_welcome(tmp_path):
    run = Run(tmp_path)
    run.path.mkdir()
    run.config.write_text("someone: else\n")
    with pytest.raises(UserError, match="is not empty and holds no run"):
        run.fit()
    assert list(run.path.iterdir()) == [run.config]
    with pytest.raises(UserError, match="Cannot write to"):
        run.fit({"out": run.config})

    run.config.rename(run.path / "slurm-7.out")
    assert run.fit()["step"] == 6


def test_a_start_that_saved_nothing_leaves_no_trace_in_the_next(tmp_path):
    run = Run(tmp_path)
    with pytest.raises(Crash):
        run.fit({"model.width": 32}, After(2, crash))
    (run.path / "tokenizer.json").write_text("{}")
    summary = run.fit()
    assert run.column("step") == [1, 2, 3, 4, 5, 6]
    assert pcformer.load(run.path).evaluate()["loss"] == summary["valid"]["loss"]


def test_more_epochs_continue_a_run(tmp_path):
    run = Run(tmp_path, {"train.batch_tokens": 1024, "model.layers": 1})
    del run.settings["train.steps"]
    summary = run.fit({"train.epochs": 1})
    assert abs(summary["tokens"] - summary["data"]["train_tokens"]) < 1024
    assert run.fit({"train.epochs": 1}) == summary
    assert abs(run.fit({"train.epochs": 3})["tokens"] - 3 * summary["data"]["train_tokens"]) < 1024
