"""A run goes on, and its weights are used, only if all that it was made from is as it was."""

import importlib
import sys
from pathlib import Path

import pytest

import pcformer
from pcformer import RunStopped, UserError
from tests.support import made_up_text, tiny_config
from tests.training.runs import After, Run, ask_to_stop

ONE_STEP = {"train.steps": 1, "model.layers": 1}
CODE = """
from pcformer import PredictiveDecoderLayer
from pcformer.tasks.language import LanguageTask

class Mine(PredictiveDecoderLayer):
    gain = {layer}  # {comment}

class MyTask(LanguageTask):
    weight = {task}
"""


def test_an_edited_layer_or_task_is_refused_but_an_edited_comment_is_not(tmp_path, monkeypatch, capsys):
    def classes(layer=1, task=1, comment=""):
        (tmp_path / "edited.py").write_text(CODE.format(layer=layer, task=task, comment=comment))
        sys.modules.pop("edited", None)
        module = importlib.import_module("edited")
        return {"layer": module.Mine, "task": module.MyTask}

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    config, run = tiny_config(tmp_path, ONE_STEP | {"train.steps": 2}), Run(tmp_path)
    with pytest.raises(RunStopped):
        pcformer.fit(config, **classes(), callbacks=[After(1, ask_to_stop)])
    for _ in "unfinished", "finished":
        before = run.contents()
        for part in "layer", "task":
            with pytest.raises(UserError, match=f"The code of the {part} .* has changed"):
                pcformer.fit(config, **classes(**{part: 2}))
        assert run.contents() == before
        assert pcformer.fit(config, **classes(comment="reworded"))["step"] == 2

    pcformer.load(run.path, **classes(layer=2))
    assert "The code of Mine has changed" in capsys.readouterr().err
    run.fingerprints.unlink()
    assert pcformer.fit(config, **classes(layer=2))["step"] == 2
    assert "no record of the code of Mine" in capsys.readouterr().err
    del sys.modules["edited"]


def test_pretrained_weights_that_were_trained_further_are_refused(tmp_path):
    source = Run(tmp_path / "source", ONE_STEP)
    source.fit()
    tuned = Run(tmp_path / "tuned", ONE_STEP | {"model.pretrained": str(source.path)})
    summary = tuned.fit()
    assert tuned.fit() == summary
    source.fit({"train.steps": 2})
    for steps in 1, 2:
        with pytest.raises(UserError, match=r"The weights of .* have changed"):
            tuned.fit({"train.steps": steps})
    source.path.rename(tmp_path / "gone")
    assert tuned.fit({"train.steps": 2})["step"] == 2


def test_an_unfinished_run_and_its_checkpoint_refuse_a_held_out_part_that_has_moved(tmp_path):
    run = Run(tmp_path, {"data.valid": None})
    with pytest.raises(RunStopped):
        run.fit({}, After(3, ask_to_stop))
    assert pcformer.load(run.path).evaluate()["loss"] == pytest.approx(run.column("valid/loss")[0])
    Path(run.settings["data.train"]).write_text(made_up_text(250), encoding="utf-8")
    for model in run.checkpoint(3), run.path, run.path:
        with pytest.raises(UserError, match="may have been trained on"):
            pcformer.load(model).evaluate()
        if model == run.path:
            run.fingerprints.unlink(missing_ok=True)  # As in a run of format 2.
    assert pcformer.load(run.path).evaluate(tmp_path / "valid.txt")["loss"] > 0


def test_damaged_weights_are_refused(tmp_path):
    run = Run(tmp_path, ONE_STEP)
    run.fit()
    content = run.weights.read_bytes()
    half = len(content) // 2
    for damaged in content[:half], content[:half].ljust(len(content), b"\0"), content[:-1] + bytes([content[-1] ^ 1]):
        run.weights.write_bytes(damaged)
        with pytest.raises(UserError, match=r"model\.safetensors is damaged"):
            pcformer.load(run.path)
