"""Sharing a machine: how many threads to start, and how long an idle one may spin."""

import math
import os
from contextlib import suppress
from pathlib import Path

SPINS = 1000
"""Some tens of microseconds. OpenMP's own 300,000 last milliseconds, longer than most operations do."""

CGROUP = Path("/sys/fs/cgroup")
# The files that hold a container's quota and its period, under cgroup v2 and v1.
_QUOTA_FILES = ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]


def limit_spinning() -> None:
    """On a busy machine, a thread that spins holds the core that the thread it waits for needs.

    OpenMP reads this once, when torch is first imported.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(SPINS))


def usable_cores() -> int:
    """The cores that this job was given, which on a cluster or in a container are fewer than the machine has."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # No such cgroup, or a quota of "max".
            quota, period = (int(word) for name in names for word in (CGROUP / name).read_text().split())
            if quota > 0:
                return min(cores, math.ceil(quota / period))
    return cores


def keep_to_usable_cores() -> None:
    """torch starts a thread for each core of the host, whatever the container's quota."""
    import torch

    if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > usable_cores():
        torch.set_num_threads(usable_cores())
