"""Kill training runs at random moments, and check that they end as if nothing had happened.

    python -m benchmarks.kills --kills 100

The kills are shared equally between kill -9 and SIGTERM, on one process and on two. Each run has dropout,
accumulation and a curriculum. Exits with 1 if any run differs from its uninterrupted twin.
"""

import argparse
import os
import random
import signal
import sys
import tempfile
from collections import Counter
from itertools import count, product
from pathlib import Path
from typing import Any

from tests.training.kills import SETTINGS, finish, kill_once


def survive(settings: dict[str, Any], number: signal.Signals, kills: int, rng: random.Random) -> Counter[str]:
    """Kill a run up to `kills` times, and once at most after its last step. Counts what the kills met."""
    met: Counter[str] = Counter()
    while met.total() < kills and not met["the end"] and (moment := kill_once(settings, number, rng)):
        met[moment] += 1
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    rng, different = random.Random(arguments.seed), 0

    with tempfile.TemporaryDirectory() as scratch:
        base = SETTINGS | {"data.train": Path(random.__file__), "data.cache": Path(scratch, "cache")}
        folders = (Path(scratch, f"run-{number}") for number in count())
        for devices, number in product((1, 2), (signal.SIGKILL, signal.SIGTERM)):
            settings = base | {"train.devices": devices}
            expected, met, identical = finish(settings | {"out": next(folders)}), Counter[str](), []
            while (left := arguments.kills // 4 - met.total()) > 0:
                victim = settings | {"out": next(folders)}
                met += survive(victim, number, left, rng)
                identical.append(finish(victim) == expected)
            different += identical.count(False)
            moments = ", ".join(f"{times} in {moment}" for moment, times in met.most_common())
            runs = f"{sum(identical)} of {len(identical)} runs identical"
            print(f"{number.name} on {devices}: {met.total()} kills ({moments}); {runs}", flush=True)
    return 1 if different else 0


if __name__ == "__main__":
    sys.exit(main())
