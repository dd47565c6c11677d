import os
import signal
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import pcformer
from pcformer import RunStopped, UserError
from pcformer.cli.main import main
from pcformer.config import TrainConfig
from pcformer.data.language import LanguageData
from pcformer.errors import RunInterrupted
from pcformer.training import cluster, workers
from tests.training import forked
from tests.training.runs import ENDLESS, RANDOM, After, Run, ask_to_stop, die, never_satisfied, terminate

# Seven rows, which neither two processes nor three micro-batches share equally.
EXACT = {"train.optimizer": "adamw", "train.batch_tokens": 7 * 16, "train.lr": 0.02}
DDP, FSDP = {"train.devices": 2}, {"train.devices": 2, "train.strategy": "fsdp"}
TRAIN_SCRIPT = Path(__file__).parents[2] / "train.py"


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("one"), EXACT)
    run.fit()
    return run


def succeed(function, *args, env=None):
    status, output = forked.run(function, *args, env=env)
    assert status == 0, output
    return output


def assert_same_training(run, expected):
    for key in "train/loss", "train/free_energy", "grad_norm", "valid/loss", "valid/free_energy":
        assert run.column(key) == pytest.approx(expected.column(key), abs=1e-4), key
    for key in "step", "tokens", "valid/targets":
        assert run.column(key) == expected.column(key)
    figures, wanted = pcformer.load(run.path).evaluate(), expected.read_summary()["valid"]
    assert (figures["loss"], figures["tokens"]) == (pytest.approx(wanted["loss"], abs=1e-4), wanted["tokens"])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_accumulation_and_recomputation_change_no_loss(tmp_path, one_process):
    run = Run(tmp_path, EXACT | {"train.accumulation": 3, "train.activation_checkpointing": True})
    run.fit()
    assert_same_training(run, one_process)


@pytest.mark.parametrize("layout", [DDP, FSDP], ids=["ddp", "fsdp"])
def test_two_processes_give_the_losses_of_one(tmp_path, one_process, layout):
    """With four micro-batches each, so that one of the eight is empty."""
    run = Run(tmp_path, EXACT | layout | {"train.accumulation": 4, "log.progress": False})
    output = succeed(main, [*run.command(), "--json"])
    assert output.count("\n") == 1, "One JSON object, and no word from a library."
    assert_same_training(run, one_process)


def hop_between_layouts(run):
    for step, layout in (1, {}), (2, DDP), (4, FSDP):
        with pytest.raises(RunStopped, match=f"Stopped by a callback.\n.* from step {step}"):
            run.fit(layout, After(step, ask_to_stop, rank=len(layout) > 0))
    run.fit()


def test_a_run_may_change_its_layout_at_every_start_even_in_one_process(tmp_path, one_process):
    run = Run(tmp_path, EXACT)
    succeed(hop_between_layouts, run)
    assert_same_training(run, one_process)


def stop_early(run):
    assert run.fit({}, never_satisfied(), ModelCheckpoint(monitor="valid/loss"))["step"] == 3


@pytest.mark.parametrize("layout", [DDP, FSDP], ids=["ddp", "fsdp"])
def test_lightnings_callbacks_work_on_two_processes_of_which_one_has_nothing_to_validate(tmp_path, layout):
    run = Run(tmp_path, layout | {"train.eval_every": 1, "train.eval_tokens": 1})
    succeed(stop_early, run)
    assert len(list(run.lightning.glob("checkpoints/*.ckpt"))) == 1


def stop_rank_1(run):
    with pytest.raises(RunStopped, match=r"Stopped by SIGTERM.\n.* from step 2"):
        run.fit({}, After(2, terminate, rank=1))


def test_fsdp_resumes_exactly_with_muon_dropout_a_curriculum_and_recomputation(tmp_path):
    settings = RANDOM | FSDP | {"train.activation_checkpointing": True, "train.steps": 4}
    whole, run = Run(tmp_path / "whole", settings), Run(tmp_path / "cut", settings)
    succeed(whole.fit)
    succeed(stop_rank_1, run)
    succeed(run.fit)
    assert run.outcome() == whole.outcome()


def signal_a_worker_in_start_up(run):
    first, prepare = os.getpid(), LanguageData.prepare
    LanguageData.prepare = lambda data: (os.getpid() != first and terminate()) or prepare(data)
    with pytest.raises(RunInterrupted, match="from step 1"):
        run.fit()


def test_a_worker_that_is_signalled_in_start_up_lets_the_first_process_act(tmp_path):
    succeed(signal_a_worker_in_start_up, Run(tmp_path, DDP))


def use_all_memory(module):
    torch.empty(2**60, dtype=torch.uint8)


def divide_by_zero(module):
    return 1 / 0


def lose_a_worker_in_each_way(run):
    for fault, message in [
        (die, "rank 1 was killed by SIGKILL. The same command resumes"),
        (use_all_memory, "Out of memory"),
        (divide_by_zero, "(?s)rank 1 failed.*in divide_by_zero.*ZeroDivisionError"),
    ]:
        with pytest.raises(RunStopped, match=message):
            run.fit({}, After(4, fault, rank=1))


def test_the_first_process_says_what_became_of_a_worker(tmp_path):
    run = Run(tmp_path, DDP)
    assert "Traceback" not in succeed(lose_a_worker_in_each_way, run)
    assert run.checkpoint_steps() == [3]


def hang(module):
    while True:
        signal.pause()


def fit_until_stuck(run, dying_rank):
    workers.GRACE_SECONDS = 0.1
    run.fit({}, After(1, die, dying_rank), After(1, hang, 1 - dying_rank))


@pytest.mark.parametrize(("dying_rank", "expected"), [(0, -signal.SIGKILL), (1, 1)])
def test_no_process_outlives_the_others_even_if_it_is_stuck(tmp_path, dying_rank, expected):
    status, output = forked.run(fit_until_stuck, Run(tmp_path, DDP), dying_rank)
    assert status == expected
    assert ("rank 1 was killed by SIGKILL" in output) == (dying_rank == 1)


def note_threads(module):
    Path(module.config.out, f"threads-{module.global_rank}").write_text(str(torch.get_num_threads()))


def test_workers_are_started_afresh_share_the_cores_and_leave_no_trace(tmp_path, one_process, monkeypatch, request):
    run, threads = Run(tmp_path, EXACT | DDP), torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    monkeypatch.delenv("OMP_NUM_THREADS")
    torch.set_num_threads(3)
    run.fit({}, After(1, note_threads, rank=0), After(1, note_threads, rank=1))
    assert [path.read_text() for path in run.path.glob("threads-*")] == ["1", "1"]
    assert (torch.get_num_threads(), torch.distributed.is_initialized()) == (3, False)
    assert not {"OMP_NUM_THREADS", "LOCAL_RANK", "MASTER_PORT"} & set(os.environ)
    assert_same_training(run, one_process)


def torchrun_node(node, port, command):
    from torch.distributed.run import main as torchrun

    place = f"--nnodes=2 --node-rank={node} --master-addr=127.0.0.1 --local-addr=127.0.0.1 --master-port={port}"
    torchrun([*place.split(), "--start-method=fork", "--run-path", str(TRAIN_SCRIPT), *command[1:]])


def test_two_torchrun_nodes_train_one_run(tmp_path, one_process):
    run, port = Run(tmp_path, EXACT | {"train.nodes": 2}), free_port()
    with ExitStack() as stack:
        nodes = [stack.enter_context(forked.Forked(torchrun_node, node, port, run.command())) for node in (0, 1)]
        endings = [node.wait() for node in nodes]
    assert [ending.status for ending in endings] == [0, 0], endings
    assert "step 6/6" in endings[0].output
    assert "step 6/6" not in endings[1].output
    assert_same_training(run, one_process)


def srun_task(rank, port):
    """The environment that srun gives to one of two tasks, on a node each."""
    sizes = {"NTASKS": 2, "STEP_NUM_TASKS": 2, "NNODES": 2, "STEP_NUM_NODES": 2, "NTASKS_PER_NODE": 1}
    slurm = sizes | {"JOB_ID": 41, "NODELIST": "127.0.0.1", "PROCID": rank, "NODEID": rank, "LOCALID": 0}
    return {f"SLURM_{name}": str(value) for name, value in slurm.items()} | {"MASTER_PORT": str(port)}


def srun(stack, *commands):
    port = free_port()
    return [
        stack.enter_context(forked.Forked(main, command, env=srun_task(rank, port)))
        for rank, command in enumerate(commands)
    ]


def test_a_warning_to_any_slurm_task_saves_and_requeues_the_job_once(tmp_path, scontrol):
    run = Run(tmp_path, ENDLESS | {"train.nodes": 2})
    with ExitStack() as stack:
        tasks = srun(stack, run.command(), run.command())
        tasks[0].wait_until(lambda: run.column("step"))
        tasks[1].send(signal.SIGUSR1)
        endings = [task.wait() for task in tasks]
    assert [ending.status for ending in endings] == [1, 1], endings
    assert scontrol.read_text() == "requeue 41\n"
    assert run.checkpoint_steps() == run.column("step")[-1:]


def test_nodes_that_see_different_folders_are_refused(tmp_path):
    run = Run(tmp_path, {"train.nodes": 2})
    with pytest.raises(RunStopped):
        run.fit({"train.nodes": 1}, After(2, ask_to_stop))
    with ExitStack() as stack:
        endings = [task.wait() for task in srun(stack, run.command(), run.command({"out": tmp_path / "unshared"}))]
    assert [ending.status for ending in endings] == [2, 2], endings
    assert "The processes disagree on step." in endings[0].output


@pytest.mark.parametrize(
    ("env", "overrides", "message"),
    [
        ({}, {"train.nodes": 2}, "needs a launcher"),
        ({}, {"train.accelerator": "cuda", "train.devices": 99}, "does not fit this machine"),
        (srun_task(0, 0), {}, "Set --train.nodes 2 --train.devices 1"),
        ({"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": "4", "GROUP_WORLD_SIZE": "1"}, DDP, "--train.devices 4"),
    ],
)
def test_settings_that_do_not_match_the_launch_are_refused_at_once(tmp_path, monkeypatch, env, overrides, message):
    run = Run(tmp_path, overrides)
    monkeypatch.setattr(os, "environ", os.environ | env)
    with pytest.raises(UserError, match=message):
        run.fit()
    assert not run.path.exists()


@pytest.mark.parametrize(
    ("tasks", "per_node", "gpus", "advice"),
    [
        (16, None, 8, "--nodes=2 --ntasks-per-node=8 in place of --ntasks"),
        (4, 8, 8, "--nodes=2 --ntasks-per-node=2 in place of --ntasks"),
        (15, 8, 8, "start the same number on each"),
        (16, 8, 1, "--gpus-per-node=8, not --gpus-per-task"),
    ],
)
@pytest.mark.parametrize("devices", [1, 8])
def test_a_launch_that_no_setting_can_mend_gets_advice_for_srun(monkeypatch, tasks, per_node, gpus, advice, devices):
    env = srun_task(0, 0) | {"SLURM_NTASKS": str(tasks), "SLURM_STEP_NUM_TASKS": str(tasks)}
    del env["SLURM_NTASKS_PER_NODE"]
    monkeypatch.setattr(os, "environ", env | ({"SLURM_NTASKS_PER_NODE": str(per_node)} if per_node else {}))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    with pytest.raises(UserError, match=advice):
        cluster.find_cluster(TrainConfig(nodes=2, devices=devices))


def test_under_slurm_a_stray_checkpoint_of_lightnings_is_not_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "1")
    monkeypatch.chdir(tmp_path)
    Path("hpc_ckpt_1.ckpt").write_text("Opening this fails.")
    assert Run(tmp_path).fit({"train.steps": 1})["step"] == 1


def fit_as_on_windows(run):
    del signal.pthread_sigmask
    run.fit()


def test_workers_start_where_signals_cannot_be_blocked(tmp_path):
    succeed(fit_as_on_windows, Run(tmp_path, DDP | {"train.steps": 1}))


def test_a_batch_script_without_srun_is_no_launcher(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    assert Run(tmp_path).fit({"train.steps": 1})["step"] == 1


def test_what_cannot_reach_a_worker_is_refused_at_once(tmp_path):
    with pytest.raises(UserError, match="are pickled"):
        Run(tmp_path, DDP).fit({}, After(1, lambda module: None))
