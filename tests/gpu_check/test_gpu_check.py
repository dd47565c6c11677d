"""`make gpu-check` on a CPU: every check passes, can fail, and hides no other."""

import os
import time
from functools import partial

import pytest
import torch

from pcformer import PredictiveDecoderLayer
from pcformer.gpu_check import __main__ as command
from pcformer.gpu_check import checks, speed
from pcformer.gpu_check.runner import CheckResult, run_checks
from pcformer.model.decoder import count_parameters
from pcformer.tasks.model import TokenModel
from pcformer.training.optimizer import MuonAdamW
from tests.training.cuda_on_cpu import use_cuda_graphs


def printed_by_main(capsys):
    with pytest.raises(SystemExit) as end:
        command.main([])
    return end.value.code, capsys.readouterr().out


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_every_check_passes_on_a_cpu(monkeypatch, capsys):
    """In this process, with a stand-in for CUDA graphs, and without the compiler and the attack's figures."""
    monkeypatch.setattr(command, "run_checks", lambda all, *_: (CheckResult(n, True, all[n](), 0) for n in all))
    monkeypatch.setattr(torch, "compile", lambda function: function)
    monkeypatch.setattr("pcformer.report.page.Page.figures", lambda self, figures: None)
    use_cuda_graphs(monkeypatch)
    monkeypatch.setattr(checks.Workspace, "has_graphs", True)
    monkeypatch.setattr(speed, "MOST_ROUNDS", 1)
    status, table = printed_by_main(capsys)
    assert not status
    assert table.count("| passed |") == len(checks.CHECKS) + 2
    assert "times" in table


def test_a_run_that_learns_nothing_fails(monkeypatch, tmp_path):
    monkeypatch.setattr(MuonAdamW, "step", lambda self, closure: closure())
    with pytest.raises(checks.CheckFailed, match="loss"):
        checks.CHECKS["frames"](checks.Workspace(tmp_path, "cpu"))


def test_a_failure_is_in_the_table_and_the_status(monkeypatch, capsys):
    def results(given, *_):
        return [CheckResult(name, name != command.PEER, "why" if name == command.PEER else 1.0, 0) for name in given]

    monkeypatch.setattr(command, "run_checks", results)
    status, table = printed_by_main(capsys)
    assert status == 1
    assert f"| {command.PEER} | FAILED | why |" in table


def test_an_error_a_crash_and_a_hang_hide_no_other_check():
    given = {"error": partial(int, "x"), "crash": partial(os._exit, 1), "fine": partial(str, 7)}
    results = list(run_checks(given, 60, 60))
    assert [result.passed for result in results] == [False, False, True]
    assert [result.finding.partition(":")[0] for result in results] == ["ValueError", "its process crashed", "7"]
    hung, late = run_checks({"hang": partial(time.sleep, 60), "late": str}, 60, 0.1)
    assert "too long" in hung.finding
    assert "no time" in late.finding


def test_both_sides_time_a_model_of_the_same_size():
    shape = command.TINY
    ours = TokenModel(shape.config(speed.AS_GPT2), shape.vocab_size, PredictiveDecoderLayer)
    assert count_parameters(ours) == count_parameters(speed.transformers_model("gpt2", shape))
