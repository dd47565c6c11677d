import io

import pytest
from rich.console import Console

from pcformer import RunStopped
from pcformer.report.live import LiveReport
from pcformer.training.displays import ProgressBar
from tests.support import CURRICULUM
from tests.training.runs import After, Run, terminate


def test_the_live_bar_shows_every_figure_in_80_columns():
    display, terminal = ProgressBar(0, 1000), Console(file=io.StringIO(), width=80)
    row = {"step": 400, "train/task_loss": 4.1234, "train/free_energy": 0.5, "beta": 0.15, "tokens_per_second": 12345}
    display.show(row, seconds_per_step=0.1)
    terminal.print(display.bar.get_renderable())
    [line] = terminal.file.getvalue().splitlines()
    assert line.split()[0] == "400/1000"
    assert line.rstrip().endswith("loss 4.123  F 0.500  beta 0.15  12,345 tok/s  0:01:00 left")


@pytest.mark.parametrize(
    ("settings", "lacking"),
    [
        (CURRICULUM, ""),
        ({}, " (no curriculum)"),
        (CURRICULUM | {"objective.beta": 0, "model.predictive.memory": "none"}, " (no beta, no EMA)"),
        ({"model.predictive": {"place": "output", "memory": "recall"}}, " (no beta, no EMA, no curriculum)"),
    ],
)
def test_the_launch_line_says_what_the_run_lacks(tmp_path, capsys, settings, lacking):
    Run(tmp_path, settings | {"train.steps": 0}).fit()
    assert f"predictive language model{lacking}, " in capsys.readouterr().err


def test_the_report_is_refreshed_at_validations_and_written_after_a_signal(tmp_path, monkeypatch):
    def note(name):
        return lambda report: calls.append((name, report.folder.metrics.read()[-1]["step"]))

    calls, run = [], Run(tmp_path, {"log.report": True})
    for name in "refresh", "write":
        monkeypatch.setattr(LiveReport, name, note(name))
    with pytest.raises(RunStopped):
        run.fit({}, After(4, terminate))
    assert calls == [("refresh", 0), ("refresh", 3), ("write", 4)]
    assert run.metrics.read()[0]["valid/loss"] == pytest.approx(
        Run(tmp_path / "0").fit({"train.steps": 0})["valid"]["loss"]
    )
