import os
import subprocess
import sys

import pytest
import torch

from pcformer import threads


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_a_job_that_is_given_one_core_counts_one(request):
    cores = os.sched_getaffinity(0)
    request.addfinalizer(lambda: os.sched_setaffinity(0, cores))
    os.sched_setaffinity(0, [min(cores)])
    assert threads.usable_cores() == 1


def test_torch_keeps_to_the_quota_unless_the_user_has_chosen(monkeypatch, request):
    request.addfinalizer(lambda before=torch.get_num_threads(): torch.set_num_threads(before))  # noqa: B008
    monkeypatch.setattr("joblib.cpu_count", lambda: 2)
    torch.set_num_threads(3)
    threads.keep_to_usable_cores()
    assert torch.get_num_threads() == 3
    monkeypatch.delenv("OMP_NUM_THREADS")
    threads.keep_to_usable_cores()
    assert torch.get_num_threads() == 2


@pytest.mark.skipif(sys.platform != "linux", reason="torch uses GNU OpenMP on Linux only")
def test_the_command_line_limits_spinning_before_openmp_starts():
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    command = [sys.executable, "-c", "import pcformer.cli.main, torch"]
    shown = subprocess.run(command, env=environment | {"OMP_DISPLAY_ENV": "verbose"}, capture_output=True, text=True)
    assert f"GOMP_SPINCOUNT = '{threads.SPINS}'" in shown.stderr
