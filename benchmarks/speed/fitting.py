"""A contender that trains through `pcformer.fit`, of this checkout or of another."""

import sys
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.speed.harness import Turns

ENDLESS = {"train.steps": 10**6, "train.eval_every": 10**6, "train.checkpoint_every": 10**6}


def through_fit(settings: dict[str, Any], steps: int, turns: Turns, checkout: Path | None = None) -> None:
    if checkout:
        sys.path.insert(0, str(checkout))
    import pcformer
    from pcformer.data.language import LanguageData

    assert checkout is None or Path(pcformer.__file__).is_relative_to(checkout)

    class PacedData(LanguageData):
        """Hands over the turn between steps, without a callback that would change how `fit` runs."""

        def step_batch(self, step: int, rank: int = 0, world_size: int = 1) -> Any:
            if step % steps == 0:
                turns.next()
            return super().step_batch(step, rank, world_size)

    config = pcformer.load_config(overrides=settings | ENDLESS)
    # On a GPU, `fit` would also ask for batches to count their FLOPs, and so end a turn too early.
    with mock.patch("pcformer.tasks.Task.flops_per_token", return_value=0, create=True):
        pcformer.fit(config, data=PacedData(config))
