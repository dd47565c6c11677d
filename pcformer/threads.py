"""Sharing a machine: how many threads to start, and how long an idle one may spin."""

import os

SPINS = 1000
"""GOMP_SPINCOUNT: some tens of microseconds. OpenMP's default of 300,000 lasts longer than most operations."""


def limit_spinning() -> None:
    """On a busy machine, a thread that spins holds the core that the thread it waits for needs.

    OpenMP reads this once, when torch is first imported.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(SPINS))


def usable_cores() -> int:
    """The cores that this job was given, which on a cluster or in a container are fewer than the machine has."""
    from joblib import cpu_count  # It imports NumPy, which `import pcformer` does not need.

    return cpu_count()


def keep_to_usable_cores() -> None:
    """torch starts a thread for each core of the host, whatever the container's quota."""
    import torch

    if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > usable_cores():
        torch.set_num_threads(usable_cores())
