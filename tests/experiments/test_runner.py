import multiprocessing

import pytest

from pcformer.errors import RunInterrupted, UserError
from pcformer.experiments.runner import Allocation, Runner, allocate
from tests.experiments.odd_jobs import OddJob


@pytest.fixture
def run(tmp_path):
    def run(runner, *names, alone=False):
        runner.run("odd jobs", [OddJob(tmp_path / name) for name in names], alone)
        return {name: (tmp_path / name).read_text() for name in names if (tmp_path / name).exists()}

    return run


def on(gpus, workers, threads):
    runner = Runner()
    runner.allocations = allocate(workers, gpus, threads)
    return runner


def test_gpus_are_taken_in_turn_and_threads_are_divided():
    assert allocate(3, ["4", "6"], 16) == [Allocation("4", 5), Allocation("6", 5), Allocation("4", 5)]
    assert allocate(2, [], 1) == [Allocation(None, 1)] * 2


def test_a_job_is_done_once_and_a_failure_stops_no_other(run, tmp_path, capsys):
    (tmp_path / "old").write_text("kept")
    with Runner() as runner:
        assert run(runner, "old", "crash", "new", "new")["old"] == "kept"
    assert runner.failures == {"crash": "ZeroDivisionError: planted"}
    said = capsys.readouterr().err
    assert "Odd jobs: 2 of 3 jobs to do." in said
    assert "[2/2] new: done" in said


def test_workers_live_on_between_jobs_and_are_replaced_after_a_crash_or_a_death(run):
    with on(["4", "6"], workers=2, threads=6) as runner:
        first = run(runner, "a", "b", "c", "d", "e")
        assert len(set(first.values())) == 2
        assert [first[name].split()[1:] for name in "ab"] == [["4", "3", "False"], ["6", "3", "False"]]
        second = run(runner, "die", "crash", "f", "g")
    assert "SIGKILL" in runner.failures["die"]
    assert second["crash"] == first["b"]
    assert not {second["f"], second["g"]} & set(first.values())


def test_jobs_on_one_device_know_of_it_get_it_alone_if_they_need_it_and_end_on_a_signal(run):
    with on(["0"], workers=2, threads=2) as runner:
        assert all(where.endswith("0 1 False") for where in run(runner, "a", "b", alone=True).values())
        assert all(where.endswith("0 1 True") for where in run(runner, "c", "d").values())
        assert run(runner, "large", "huge")["large"].endswith("False")
        assert runner.failures == {"huge": "Out of memory."}
        with pytest.raises(RunInterrupted):
            run(runner, "hang", "interrupt")
    assert runner.workers[0].process.exitcode < 0
    assert not {worker.process for worker in runner.workers.values()} & set(multiprocessing.active_children())


def test_a_job_that_cannot_be_pickled_is_explained(tmp_path):
    class Local(OddJob): ...

    with on([], workers=2, threads=2) as runner, pytest.raises(UserError, match="top level of a module"):
        runner.run("odd jobs", [Local(tmp_path / "a")])
