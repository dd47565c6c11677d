"""Which of the training data's units are held out for validation. `data.holdout` and `data.seed` alone decide."""

import random
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from pcformer.config import DataConfig
from pcformer.errors import require

MAX_BLOCKS = 32
MIN_BLOCK_UNITS = 100

Draw = Literal["sample", "choice", "permutation"]

# All are uniform. A task must not change its draw, or stored runs would resume with another split.
_DRAWS: dict[Draw, Callable[[int, int, int], Sequence[int] | np.ndarray]] = {
    "sample": lambda seed, units, held: random.Random(seed).sample(range(units), held),
    "choice": lambda seed, units, held: np.random.default_rng(seed).choice(units, held, replace=False),
    "permutation": lambda seed, units, held: np.random.default_rng(seed).permutation(units)[:held],
}


def held_out(units: int, config: DataConfig, too_few: str, draw: Draw) -> np.ndarray:
    """For each unit, whether it is held out. `too_few` starts the message for data of a single unit."""
    return np.isin(np.arange(units), _DRAWS[draw](config.seed, units, _count(units, config, too_few)))


def held_out_blocks(units: int, config: DataConfig, too_few: str) -> list[range]:
    """For running text: consecutive ranges of units, alternately kept and held out, spread evenly over the data."""
    held = _count(units, config, too_few)
    kept, count = units - held, min(max(held // MIN_BLOCK_UNITS, 1), MAX_BLOCKS)
    generator = random.Random(config.seed)
    edges = [0]
    for part in range(count):
        kept_before = generator.randint(part * kept // count, (part + 1) * kept // count)
        edges += [kept_before + part * held // count, kept_before + (part + 1) * held // count]
    return list(map(range, edges, [*edges[1:], units]))


def _count(units: int, config: DataConfig, too_few: str) -> int:
    require(units > 1, f"{too_few}, so none can be held out; add more, or set data.valid.")
    return min(max(round(units * config.holdout), 1), units - 1)
