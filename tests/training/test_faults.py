import math
import os
import random
import resource
import shutil
import signal

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from pcformer import RunStopped, UserError
from pcformer.cli.main import main
from pcformer.data.language import LanguageData
from pcformer.errors import RunInterrupted
from pcformer.tasks.language import LanguageTask
from pcformer.training import signals
from pcformer.training.checkpoints import newest_checkpoint
from tests.training import forked
from tests.training.runs import ENDLESS, RANDOM, After, Crash, Run, Trap, crash, terminate


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("whole"), RANDOM)
    run.fit()
    return run.outcome()


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path, RANDOM)


@pytest.mark.parametrize("number", signals.SIGNALS, ids=lambda number: number.name)
def test_a_signal_saves_the_step_and_exits_with_1(tmp_path, number, scontrol):
    run = Run(tmp_path, ENDLESS | {"log.progress": False})
    with forked.Forked(main, run.command()) as process:
        process.wait_until(lambda: run.column("step"))
        process.send(number)
        status, output = process.wait()
    step = run.column("step")[-1]
    assert (status, run.checkpoint_steps()) == (1, [step])
    assert output.endswith(f"Stopped by {number.name}.\nThe same command resumes {run.path} from step {step}.\n")
    assert (scontrol.read_text() if scontrol.exists() else "") == "requeue 41\n" * (number == signal.SIGUSR1)


@pytest.mark.parametrize(
    ("owner", "method", "saved"),
    [(LanguageData, "prepare", 0), (LanguageTask, "validation_metrics", 4), (LanguageTask, "measure", 6)],
    ids=["start-up", "validation", "final evaluation"],
)
def test_a_signal_outside_a_step_loses_nothing(run, uninterrupted, monkeypatch, owner, method, saved):
    original, handler = getattr(owner, method), signal.getsignal(signal.SIGTERM)
    with monkeypatch.context() as patch:
        patch.setattr(owner, method, lambda *args: terminate() or original(*args))
        with pytest.raises(RunInterrupted, match=f"Stopped by SIGTERM.\n.* from step {saved}"):
            run.fit()
    assert signal.getsignal(signal.SIGTERM) == handler
    run.fit()
    assert run.outcome() == uninterrupted


@pytest.mark.parametrize(
    ("callback", "saved"), [(LambdaCallback(on_train_start=lambda *_: terminate()), 1), (After(6, terminate), 6)]
)
def test_a_signal_before_the_first_step_or_in_the_last_is_not_lost(run, uninterrupted, callback, saved):
    with pytest.raises(RunInterrupted, match=f"Stopped by SIGTERM.\n.* from step {saved}"):
        run.fit({}, callback)
    run.fit()
    assert run.outcome() == uninterrupted


@pytest.mark.parametrize(("echo_seconds", "saved"), [(math.inf, 4), (-1, 3)], ids=["echoed", "pressed again"])
def test_a_second_ctrl_c_does_not_wait_for_the_save(run, monkeypatch, echo_seconds, saved):
    monkeypatch.setattr(signals, "ECHO_SECONDS", echo_seconds)
    with pytest.raises(RunInterrupted, match=f"Stopped by SIGINT.\n.* from step {saved}"):
        run.fit({}, After(4, lambda _: [signal.raise_signal(signal.SIGINT) for _ in range(2)]))


def test_a_warning_in_start_up_requeues_one_task_of_an_array(run, scontrol, monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "41")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "7")
    monkeypatch.setattr(LanguageData, "prepare", lambda _: signal.raise_signal(signal.SIGUSR1))
    with pytest.raises(RunStopped, match="SIGUSR1"):
        run.fit()
    assert scontrol.read_text() == "requeue 41_7\n"


def test_each_start_makes_progress_however_short_its_time(run, uninterrupted):
    for step in range(1, 6):
        with pytest.raises(RunStopped, match=f"Stopped by train.max_time.\n.* from step {step}") as stop:
            run.fit({"train.max_time": 0})
        assert stop.type is RunStopped
    run.fit({"train.max_time": 0})
    assert run.outcome() == uninterrupted


def with_file_size_limit(size, command):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    main(command)


@pytest.mark.parametrize("first_to_fail", ["config.yaml", "checkpoints/step-3.ckpt"])
def test_a_full_disk_stops_the_run_and_spares_what_was_saved(run, uninterrupted, first_to_fail):
    with pytest.raises(Crash):
        run.fit({}, After(5, crash))
    status, output = forked.run(with_file_size_limit, (run.path / first_to_fail).stat().st_size // 2, run.command())
    assert status == 1
    assert f"Could not write to {run.path}" in output
    assert output.endswith(f"File too large.\nThe same command resumes {run.path} from step 3.\n")
    assert not list(run.path.rglob("*.partial"))
    run.fit()
    assert run.outcome() == uninterrupted


def test_a_truncated_checkpoint_is_set_aside_for_the_one_before(run, uninterrupted, capsys):
    with pytest.raises(Crash):
        run.fit({"train.checkpoint_every": 1}, After(6, crash))
    os.truncate(run.checkpoint(5), run.checkpoint(5).stat().st_size // 2)
    os.truncate(run.checkpoint(4), 0)
    with run.metrics.path.open("ab") as file:
        file.write(b'\0\0\0\n{"step": 6, "tra')
    run.fit()
    assert f"{run.checkpoint(5)} is damaged" in capsys.readouterr().err
    assert run.outcome() == uninterrupted
    assert run.checkpoint_steps() == [6, 3]
    assert run.checkpoint(5).with_suffix(".damaged").exists()


def test_a_changed_byte_never_yields_another_state(run):
    run.fit({"train.steps": 1, "model.layers": 1})
    good, content, rng, refused = newest_checkpoint(run), run.checkpoint(1).read_bytes(), random.Random(0), 0
    # The archive's directory, at its end, has no checksum.
    for place in [*rng.sample(range(len(content)), 20), *rng.sample(range(-3000, 0), 40), *range(-100, 0, 5)]:
        changed = bytearray(content)
        changed[place] ^= 0xFF
        run.checkpoint(1).write_bytes(changed)
        if (read := newest_checkpoint(run)) is None:
            refused += 1
        else:
            assert all(read.weights[name].equal(tensor) for name, tensor in good.weights.items())
            assert all(read.optimizer[name].equal(tensor) for name, tensor in good.optimizer.items())
    assert refused > 20


def test_a_checkpoint_runs_no_code_and_a_newer_format_is_refused(run, tmp_path):
    run.checkpoint(1).parent.mkdir(parents=True)
    torch.save({"format_version": 1, "ledger": Trap(tmp_path / "sprung")}, run.checkpoint(1))
    assert newest_checkpoint(run) is None
    assert not (tmp_path / "sprung").exists()
    torch.save({"format_version": 99}, run.checkpoint(1))
    with pytest.raises(UserError, match="newer pcformer"):
        newest_checkpoint(run)


def test_weights_that_no_checkpoint_can_continue_are_kept(run, uninterrupted):
    with pytest.raises(Crash):
        run.fit({}, After(5, crash))
    reached = run.weights.read_bytes()
    shutil.rmtree(run.path / "checkpoints")
    run.fit()
    assert [path.read_bytes() for path in run.path.glob("abandoned-*.safetensors")] == [reached]
    assert run.outcome() == uninterrupted


def spoil(value):
    return lambda module: next(module.model.parameters()).data.fill_(value)


@pytest.mark.parametrize(
    ("step", "value", "overrides", "message"),
    [
        (4, math.nan, {"log.every": 100}, "The loss or its gradient became NaN or infinite at step 5"),
        (4, math.inf, {"train.checkpoint_every": 1}, "The weights became NaN or infinite at step 4"),
        (6, 3e38, {}, "The validation loss became NaN or infinite at step 6"),
    ],
)
def test_divergence_is_named_and_never_saved(run, uninterrupted, step, value, overrides, message):
    with pytest.raises(RunStopped, match=f"{message}.*\n.* from step 3"):
        run.fit(overrides, After(step, spoil(value)))
    assert not run.summary.exists()
    run.fit()
    assert run.outcome()["weights"] == uninterrupted["weights"]


def test_only_divergence_lets_the_rate_change(run):
    with pytest.raises(RunStopped, match=r"Lower train\.lr"):
        run.fit({}, After(4, spoil(math.nan)))
    with pytest.raises(UserError, match="seed was"):
        run.fit({"train.lr": 1e-4, "seed": 1})
    run.fit({"train.lr": 1e-4})
    assert max(run.column("lr")[3:]) <= 1e-4 < min(run.column("lr")[:3])
    with pytest.raises(UserError, match=r"train\.lr was"):
        run.fit({"train.lr": 1e-5, "train.steps": 9})


def test_a_rate_that_diverges_at_once_can_be_cured(run, uninterrupted):
    with pytest.raises(RunStopped, match="NaN or infinite"):
        run.fit({"train.lr": 1e30})
    run.fit()
    assert run.outcome() == uninterrupted


def test_out_of_memory_names_settings_that_continue_the_run(run):
    with pytest.raises(RunStopped, match=r"Out of memory.*accumulation.*activation_checkpointing.*train.cuda_graph"):
        run.fit({}, After(4, lambda _: torch.empty(2**60, dtype=torch.uint8)))
    assert (
        run.fit({"train.accumulation": 4, "train.activation_checkpointing": True, "train.cuda_graph": False})["step"]
        == 6
    )
