"""Predictive coding under `fit`, the command line and a user's own Trainer."""

import socket
import sys

import pytest
import torch

import pcformer
from pcformer import RunStopped
from pcformer.cli.main import main
from tests.fixtures import made_up
from tests.loading.checkpoints import save_checkpoint
from tests.training import forked
from tests.training.runs import RANDOM, After, Crash, Run, ask_to_stop, crash, stock_trainer

PC = {"learning.rule": "pc"}
FILES = {
    "translation": (made_up.parallel, "pairs"),
    "classification": (made_up.labelled, "reviews.tsv"),
    "frames": (made_up.episodes, "episodes.npz"),
}
ADAMW = {"train.optimizer": "adamw", "train.batch_tokens": 7 * 16, "train.lr": 0.02}


@pytest.mark.parametrize(
    "settings",
    [
        {"learning.solver": "local", "learning.sign": "alternating", "train.precision": "bf16"},
        {"learning.solver": "states", "learning.iterations": 3, "train.activation_checkpointing": True},
    ],
    ids=["local", "states"],
)
def test_a_resumed_run_is_bit_identical(tmp_path, settings):
    whole, run = Run(tmp_path / "whole", PC | RANDOM | settings), Run(tmp_path / "cut", PC | RANDOM | settings)
    whole.fit()
    with pytest.raises(RunStopped):
        run.fit({}, After(1, ask_to_stop))
    with pytest.raises(Crash):
        run.fit({}, After(6, crash))
    run.fit()
    assert run.outcome() == whole.outcome()
    assert run.column("train/nudge") == whole.column("train/nudge")
    assert len(set(whole.column("train/nudge"))) == 6


def test_two_processes_and_a_users_trainer_give_the_curves_of_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    one = Run(tmp_path / "one", PC | ADAMW)
    one.fit()
    two = Run(tmp_path / "two", PC | ADAMW | {"train.devices": 2, "train.accumulation": 4})
    status, output = forked.run(main, two.command())
    assert status == 0, output
    for key in "train/loss", "train/energy_after", "train/nudge", "train/strength", "grad_norm", "valid/loss":
        assert two.column(key) == pytest.approx(one.column(key), rel=5e-3), key

    module, data = pcformer.lightning_parts(pcformer.load_config(overrides=one.settings))
    stock_trainer(max_epochs=-1, limit_val_batches=0).fit(module, datamodule=data)
    assert module.rule.metrics()["energy_after"] == pytest.approx(one.column("train/energy_after")[-1], rel=1e-5)


@pytest.mark.parametrize("task", ["translation", "classification", "frames", "published"])
def test_every_task_follows_backprop_at_a_small_strength(tmp_path, task):
    if task == "published":
        save_checkpoint(tmp_path / "gpt2", "gpt2")
        own = {"model.pretrained": str(tmp_path / "gpt2"), "train.new_parts_only": True}
    else:
        write, name = FILES[task]
        write(tmp_path / name, 60)
        own = {"task": task, "data.train": str(tmp_path / name), "data.valid": None, "model.context": 48}
    runs = [
        Run(tmp_path / rule, ADAMW | own | {"learning.rule": rule, "learning.strength": 1e-3})
        for rule in ("pc", "backprop")
    ]
    for run in runs:
        run.fit()
    assert runs[0].column("train/loss") == pytest.approx(runs[1].column("train/loss"), rel=2e-3)
    assert runs[0].column("train/loss")[1:] != runs[1].column("train/loss")[1:]
    assert min(runs[0].column("valid/gradient_cosine")) > 0.999


def test_a_users_solver_is_named_on_the_command_line_and_the_run_opens_without_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "idle.py").write_text(
        "from pcformer.learning import Solver\nclass Idle(Solver):\n    def step(self, inference): ...\n"
    )
    run = Run(tmp_path, PC | {"learning.solver": "idle:Idle", "train.weight_decay": 0})
    main(run.command())
    del sys.modules["idle"]
    task = pcformer.load(run.path)
    # No error leaves the head, so the layers keep their initial weights but for their own free energy's.
    initial = type(task)(task.config, task.codec).model
    assert torch.equal(task.model.decoder.layers[0].ffn.down.weight, initial.decoder.layers[0].ffn.down.weight)
    assert not torch.equal(task.model.vocabulary.embedding.weight, initial.vocabulary.embedding.weight)
