"""When `train.compile auto` compiles, and that a failure to compile loses nothing."""

from functools import partial
from unittest.mock import MagicMock

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

from pcformer import load_config
from pcformer.errors import RunStopped
from pcformer.experiments.compiling import compile_all
from pcformer.experiments.runs import TrainingJob
from pcformer.tasks import task_class
from pcformer.training import compilation, module
from pcformer.training.compilation import reason_not_to_compile
from tests.fixtures.make_runs import COMMON, TASKS
from tests.training.runs import RANDOM, After, Run, ask_to_stop

CPU, LONG = torch.device("cpu"), {"train.steps": 10**8}


def reason(folder, task="language", device=CPU, settings=LONG):
    write, suffix, own = TASKS[task]
    write(data := folder / f"train{suffix}", 32)
    config = load_config(overrides=COMMON | own | {"task": task, "data.train": data} | settings)
    return reason_not_to_compile(config, device, lambda: task_class(task).data_class(config))


@pytest.fixture
def compiler(monkeypatch):
    monkeypatch.setattr(compilation, "_missing_compiler", lambda device: None)


@pytest.mark.usefixtures("compiler")
def test_auto_compiles_only_long_runs_of_one_shape(tmp_path):
    assert reason(tmp_path) is None
    assert reason(tmp_path, "frames") is None
    assert "too short" in reason(tmp_path, settings={})
    assert "block by block" in reason(tmp_path, settings=LONG | {"learning.rule": "pc"})
    assert "block by block" in reason(tmp_path, "classification", settings=LONG | {"model.defence.attack": "typos"})
    assert "FSDP" in reason(tmp_path, settings=LONG | {"train.devices": 2, "train.strategy": "fsdp"})
    assert "mps" in reason(tmp_path, device=torch.device("mps"))
    assert "vary in shape" in reason(tmp_path, "translation")
    assert "vary in shape" in reason(tmp_path, "classification")


def test_auto_needs_a_compiler(tmp_path, monkeypatch):
    monkeypatch.setattr("torch._inductor.cpp_builder.get_cpp_compiler", MagicMock(side_effect=RuntimeError))
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda: False)
    assert "C++" in reason(tmp_path)
    assert "Triton" in reason(tmp_path, device=torch.device("cuda"), settings={"train.steps": 10**10})


@pytest.mark.parametrize("first", [None, "it is a test"])
def test_a_resumed_run_keeps_its_choice(first, tmp_path, monkeypatch, capsys):
    run, compiling = Run(tmp_path), MagicMock()
    monkeypatch.setattr(module, "compile_or_fall_back", compiling)
    monkeypatch.setattr(module, "reason_not_to_compile", lambda *_: first)
    with pytest.raises(RunStopped):
        run.fit({}, After(2, ask_to_stop))
    assert f"since {first or 'the run is long enough to gain'}." in capsys.readouterr().err
    monkeypatch.setattr(module, "reason_not_to_compile", lambda *_: None if first else "the machine has changed")
    assert run.fit()["compiled"] == (first is None)
    assert compiling.call_count == (0 if first else 2)


@pytest.mark.usefixtures("compiler")
def test_an_experiment_compiles_all_its_runs_or_none(tmp_path):
    def job(name, settings):
        return TrainingJob(load_config(overrides=Run(tmp_path / name, settings).settings), None, language, None)

    language = task_class("language")
    long, short = job("long", LONG), job("short", {})
    assert compile_all([long])
    assert not compile_all([long, short])
    long.folder.path.mkdir()
    long.folder.write_config(job("long", LONG | {"train.compile": False}).config)
    assert not compile_all([long])


def test_a_failure_to_compile_the_backward_pass_changes_nothing(tmp_path, monkeypatch, capsys):
    def fail(*_):
        torch.rand(1)
        raise OSError("No working C++ compiler")

    settings = RANDOM | {"model.layers": 1, "model.kind": "plain", "model.ffn_width": 8}
    eager, failed = (Run(tmp_path / name, settings) for name in ("eager", "failed"))
    eager.fit()
    backend = aot_autograd(fw_compiler=lambda graph, _: graph, bw_compiler=fail)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    assert not failed.fit({"train.compile": True})["compiled"]
    assert capsys.readouterr().err.count("goes on without compiling. The cause: No working C++ compiler") == 1
    assert failed.outcome() == eager.outcome()


def test_compiled_passes_are_deterministic_on_a_cpu(monkeypatch):
    modes, model = [], torch.nn.Identity()
    model.register_forward_hook(lambda *_: modes.append(torch.are_deterministic_algorithms_enabled()))
    monkeypatch.setattr(torch, "compile", lambda function: function)
    compilation.compile_or_fall_back(model, CPU, pytest.fail)
    model(None)
    assert modes == [True]
    assert not torch.are_deterministic_algorithms_enabled()
