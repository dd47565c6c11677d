"""Lightning's own callbacks under `fit`, and the classes that a user passes to it."""

import logging
from logging.handlers import BufferingHandler

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, ModelSummary, OnExceptionCheckpoint

import pcformer
from pcformer import PredictiveDecoderLayer, RunStopped, UserError
from pcformer.data.language import LanguageData
from pcformer.errors import RunInterrupted
from pcformer.report.live import LiveReport
from pcformer.tasks.language import LanguageTask
from tests.support import tiny_config
from tests.training.runs import After, Crash, Run, ask_to_stop, crash, never_satisfied, terminate

EVERY_SECOND = {"train.steps": 9, "train.eval_every": 2, "train.checkpoint_every": 100}


def test_early_stopping_leaves_a_finished_run_that_more_steps_continue(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(LiveReport, "_draw", lambda report, live: report.folder.report.write_text("drawn"))
    run = Run(tmp_path, EVERY_SECOND | {"log.report": True})
    summary = run.fit({}, never_satisfied())
    assert (summary["step"], summary["stopped_early"], run.checkpoint_steps()) == (6, True, [6])
    assert "stopped the run early, at step 6 of 9" in capsys.readouterr().err
    assert run.report.exists()
    assert pcformer.load(run.path).evaluate()["loss"] == summary["valid"]["loss"]

    before = run.contents()
    assert (run.fit(), run.contents()) == (summary, before)
    longer = run.fit({"train.steps": 10})
    assert (longer["step"], longer["stopped_early"]) == (10, False)


def test_a_verbose_callback_is_heard(tmp_path, monkeypatch):
    heard = BufferingHandler(capacity=100)
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "handlers", [heard])
    Run(tmp_path).fit({"train.steps": 1}, EarlyStopping("valid/loss", verbose=True))
    assert any("valid/loss improved" in record.getMessage() for record in heard.buffer)


def test_early_stopping_keeps_its_patience_over_pauses_and_is_not_hidden_by_one(tmp_path):
    run = Run(tmp_path, EVERY_SECOND)
    with pytest.raises(RunStopped, match="from step 5"):
        run.fit({}, never_satisfied(), After(5, ask_to_stop))
    with pytest.raises(RunInterrupted, match="from step 6"):
        run.fit({}, never_satisfied(), After(6, terminate))
    assert run.fit()["step"] == 6
    assert [row["step"] for row in run.metrics.read() if "valid/loss" in row] == [0, 2, 4, 6]


def test_model_checkpoint_keeps_the_best_and_counts_steps_over_a_pause(tmp_path):
    def callbacks():
        best = ModelCheckpoint(monitor="valid/loss", mode="max", save_top_k=2)
        periodic = ModelCheckpoint(tmp_path / "periodic", monitor="train/loss", every_n_train_steps=3, save_top_k=-1)
        return best, periodic, ModelSummary()

    run = Run(tmp_path, EVERY_SECOND | {"train.select": "last"})
    with pytest.raises(RunStopped):
        run.fit({}, *callbacks(), After(5, ask_to_stop))
    best, periodic, _ = resumed = callbacks()
    run.fit({}, *resumed)

    assert sorted(path.name for path in run.lightning.rglob("*.ckpt")) == ["epoch=0-step=2.ckpt", "epoch=0-step=4.ckpt"]
    assert best.best_model_score.item() == pytest.approx(max(run.column("valid/loss")))
    assert [loss.item() for loss in periodic.best_k_models.values()] == run.column("train/loss")[2::3]
    saved = torch.load(tmp_path / "periodic/epoch=0-step=9.ckpt")["state_dict"]
    assert all(saved[f"model.{name}"].equal(p) for name, p in pcformer.load(run.path).model.named_parameters())


def test_a_callback_sees_every_validation_and_changes_nothing(tmp_path):
    class Watcher(Callback):
        def on_validation_end(self, trainer, module):
            seen.append((trainer.global_step, trainer.callback_metrics["valid/loss"].item()))

        def state_dict(self):
            return {"no plain type": tmp_path}

    seen, alone, run = [], Run(tmp_path / "alone"), Run(tmp_path / "watched")
    alone.fit()
    with pytest.raises(RunStopped):
        run.fit({}, Watcher(), After(4, ask_to_stop))
    run.fit({}, Watcher(), EarlyStopping("train/loss"))
    assert seen == [(step, pytest.approx(loss)) for step, loss in zip((3, 6), run.column("valid/loss"), strict=True)]
    assert run.outcome() == alone.outcome()


def test_no_callback_puts_a_file_in_place_of_the_runs_own_state(tmp_path):
    run = Run(tmp_path)
    with pytest.raises(Crash):
        run.fit({}, OnExceptionCheckpoint(tmp_path), After(4, crash))
    with pytest.raises(UserError, match=r"own state with .*on_exception\.ckpt"):
        run.fit({}, OnExceptionCheckpoint(tmp_path))


class MyLayer(PredictiveDecoderLayer):
    pass


class Peeking(PredictiveDecoderLayer):
    def forward(self, x, *args, **kwargs):
        return super().forward(x + x.roll(-1, 1), *args, **kwargs)


def test_a_layer_that_reads_the_future_is_refused_before_anything_is_written(tmp_path):
    config = tiny_config(tmp_path)
    for start in pcformer.fit, pcformer.lightning_parts:
        with pytest.raises(UserError, match="Peeking reads the future"):
            start(config, layer=Peeking)
    assert not Run(tmp_path).contents()


class MyData(LanguageData):
    def training_rows(self, step):
        return super().training_rows(0)


class MyTask(LanguageTask):
    data_class = MyData


@pytest.mark.parametrize("finished", [True, False])
def test_other_classes_than_the_runs_own_are_refused(tmp_path, finished):
    run, config = Run(tmp_path), tiny_config(tmp_path, {"train.steps": 1})
    pcformer.fit(config)
    config.train.steps += not finished
    before = run.contents()
    for parts, message in [
        ({"layer": MyLayer}, "built-in layer, not MyLayer"),
        ({"task": MyTask}, "task class was the usual one and is now MyTask"),
        ({"data": MyData(config)}, "data class was the usual one and is now MyData"),
    ]:
        with pytest.raises(UserError, match=message):
            pcformer.fit(config, **parts)
    assert run.contents() == before


def test_a_task_of_ones_own_keeps_its_data_module_and_has_to_be_passed_again(tmp_path):
    whole, run = Run(tmp_path / "whole"), Run(tmp_path / "cut")
    config = tiny_config(tmp_path / "whole")
    pcformer.fit(config, data=MyData(config))
    config = tiny_config(tmp_path / "cut")
    with pytest.raises(RunStopped):
        pcformer.fit(config, task=MyTask, callbacks=[After(2, ask_to_stop)])
    with pytest.raises(UserError, match="task class was MyTask and is now the usual one"):
        pcformer.fit(config)
    pcformer.fit(config, task=MyTask)
    assert run.outcome() == whole.outcome()
