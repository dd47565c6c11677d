"""A grid over any settings, and the best of its cells."""

import hashlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import Any

from pcformer.config import Config, dump_config, flatten, override, setting_text
from pcformer.config.paths import with_absolute_paths
from pcformer.config.yaml_file import parse_yaml
from pcformer.console import say
from pcformer.errors import UserError, require
from pcformer.experiments.experiment import (
    COMMON_SETTINGS,
    Experiment,
    JobStage,
    Layer,
    check_size,
    make_setup,
    output_names,
)
from pcformer.experiments.reuse import with_started_settings
from pcformer.experiments.runs import (
    Run,
    Setup,
    TrainingJob,
    error_and_loss,
    mean_metric,
    mean_metrics,
    metric_interval,
    ranking_key,
)
from pcformer.experiments.statistics import paired_t
from pcformer.report.results import Results, write_results
from pcformer.runs.files import write_text

GRID = {"objective.beta": [0, 0.05, 0.1, 1], "model.predictive.alpha": [0.5, 0.9, 0.95, 0.99]}
SEEDS = 1
BEST = "best.yaml"

Grid = Mapping[str, Sequence[Any]]
_CHANGE_THE_TOKENIZER = {"data.tokenizer", "data.vocab_size", "model.pretrained"}


@dataclass(frozen=True)
class GridPoint:
    settings: dict[str, Any]
    setup: Setup

    @property
    def label(self) -> str:
        """Part of a run folder's name. The hash tells apart cells whose values differ only in punctuation."""
        items = sorted(self.settings.items())
        text = "_".join(f"{key.rpartition('.')[2]}{setting_text(value)}" for key, value in items)
        digest = hashlib.sha256(json.dumps(items).encode()).hexdigest()
        return f"{re.sub(r'[^A-Za-z0-9_.]+', '-', text)[:64]}_{digest[:8]}"


def read_grid(axes: Sequence[str]) -> Grid:
    """Each axis is KEY=a,b. Values are read as YAML, so one of them may itself be a list: KEY=0.9,[0.5,0.99]."""
    grid = {}
    for axis in axes:
        key, _, values = axis.partition("=")
        require(values.strip(), f"--grid {axis} has no values; write KEY=a,b with no spaces.")
        require(key not in grid, f"--grid names {key} twice; give all its values at once.")
        grid[key] = parse_yaml(f"[{values}]", f"--grid {key}")
    return grid


def _cell(config: Config, settings: dict[str, Any], layer: Layer, version: int) -> GridPoint:
    try:
        config = override(config, settings)
        setup = make_setup(config, layer, version)
    except UserError as error:
        where = ", ".join(f"{key}={setting_text(value)}" for key, value in settings.items())
        raise UserError(f"In the cell {where}: {error}") from None
    typed = flatten(setup.config) | {"train.epochs": config.train.epochs}
    for key in settings:
        require(key in typed, f"{key} is a section; give --grid one of its settings, as {key}.NAME.")
    return GridPoint({key: typed[key] for key in settings}, setup)


class Sweep(Experiment):
    """`Sweep(config, grid).run()` trains into `config.out`, reusing the runs there, and returns the results."""

    command, outputs = "sweep", (*output_names("cells", "runs"), BEST)

    def __init__(
        self, config: Config, grid: Grid = GRID, *, seeds: int = SEEDS, metric: str | None = None, layer: Layer = None
    ) -> None:
        from pcformer.tasks import task_class

        super().__init__(config, seeds, metric)
        check_size(seeds * math.prod(map(len, grid.values())))
        require(grid and all(grid.values()), "A sweep needs a grid with values, such as --grid objective.beta=0,0.1.")
        for key in COMMON_SETTINGS:
            require(key not in grid, f"A sweep cannot vary {key}." + (" Use --seeds." if key == "seed" else ""))
        if (
            metric is None
            and grid.keys() & _CHANGE_THE_TOKENIZER
            and "bits_per_byte" in task_class(config.task).judged_by
        ):
            self.metric = "bits_per_byte"
            say("The grid changes the tokenizer, so the cells are ranked by bits_per_byte.")
        points = (dict(zip(grid, values, strict=True)) for values in product(*grid.values()))
        cells = [_cell(config, settings, layer, self.version) for settings in points]
        require(len({cell.label for cell in cells}) == len(cells), "An axis of the grid has the same value twice.")
        self._require_measurable(cell.setup for cell in cells)
        setups = with_started_settings({cell.label: cell.setup for cell in cells}, self.folder)
        self.cells = [replace(cell, setup=setups[cell.label]) for cell in cells]
        self.grid = {key: _distinct([cell.settings[key] for cell in self.cells]) for key in grid}
        # Without data.train, the splits are those of a hub set or of the built-in corpus.
        self.has_test = bool(config.data.test or config.data.hub or not config.data.train)

    def stages(self) -> list[JobStage]:
        grid = JobStage("grid", lambda: [job for cell in self.cells for job in self._jobs(cell)])
        test = JobStage("test of the best", lambda: self._jobs(self._ranked()[0][0], chosen=True))
        return [grid, test] if self.has_test else [grid]

    def summarise(self) -> Results:
        from pcformer.experiments.report import sweep_files

        ranked = self._ranked()
        records = [self._record(cell, runs) for cell, runs in ranked]
        best = self._keep_best(ranked[0][0], records[0])
        runs = [run for _, own in ranked for run in own]
        results = {
            "task": self.config.task,
            "metric": self.metric,
            "seeds": list(self.seeds),
            "grid": self.grid,
            "best": best,
            "cells": records,
            "correlations": error_and_loss(runs),
            **self._job_report(runs),
            "runs": [cell.settings | run.record(self.metric) for cell, own in ranked for run in own],
        }
        results["warnings"] += self._warnings(ranked) if best else []
        write_results(self.folder, sweep_files(results, self.config))
        return results

    def _jobs(self, cell: GridPoint, chosen: bool = False) -> list[TrainingJob]:
        return [TrainingJob.within(self.folder, cell.label, cell.setup, seed, chosen) for seed in self.seeds]

    def _ranked(self) -> list[tuple[GridPoint, list[Run]]]:
        """The best on validation data comes first."""
        cells = [(cell, [Run(job) for job in self._jobs(cell)]) for cell in self.cells]
        tokens = {runs[0].metric("tokens") for _, runs in cells if mean_metric(runs, self.metric) is not None}
        require(
            self.metric != "loss" or len(tokens) < 2,
            "The cells' tokenizers differ, so their losses cannot be ranked. "
            "Repeat the command with another --metric, such as bits_per_byte; the finished runs are kept.",
        )
        return sorted(cells, key=lambda pair: ranking_key(pair[1], self.metric))

    def _record(self, cell: GridPoint, runs: list[Run]) -> dict[str, Any]:
        complete = mean_metric(runs, self.metric) is not None
        return {
            "settings": cell.settings,
            **(asdict(metric_interval(runs, self.metric)) if complete else dict.fromkeys(["mean", "low", "high"])),
            "valid": mean_metrics(runs, self.metric),
            "parameters": runs[0].summary.get("parameters", {}).get("total"),
            "status": next((status for run in runs if (status := run.job.status) != "finished"), "finished"),
            "runs": [run.job.name for run in runs],
        }

    def _keep_best(self, cell: GridPoint, record: dict[str, Any]) -> dict[str, Any] | None:
        if record["mean"] is None:
            (self.folder / BEST).unlink(missing_ok=True)
            self.failures.setdefault(record["runs"][0], "No cell of the grid has a result.")
            return None
        write_text(self.folder / BEST, dump_config(with_absolute_paths(replace(cell.setup.config, out=Config.out))))
        tested = [Run(job) for job in self._jobs(cell, chosen=self.has_test)]
        return record | {"test": mean_metrics(tested, self.metric, "test"), "config": str(self.folder / BEST)}

    def _warnings(self, ranked: list[tuple[GridPoint, list[Run]]]) -> list[str]:
        scored = [runs for _, runs in ranked if mean_metric(runs, self.metric) is not None]
        warnings = [
            f"The best {key}, {value:g}, is at the edge of the grid. Try values beyond it."
            for key, value in ranked[0][0].settings.items()
            if _at_edge(value, self.grid[key])
        ]
        if len(self.seeds) == 1:
            warnings.append("With one seed, the best cell may only be the luckiest. Raise --seeds to see the spread.")
        elif len(scored) > 1 and not paired_t(*([r.metric(self.metric) for r in runs] for runs in scored[:2])).sign:
            warnings.append("The best cell is not clearly better than the second: their difference could be chance.")
        return warnings


def _at_edge(value: Any, axis: list[Any]) -> bool:
    """Whether a better value may lie beyond the axis. None lies below zero."""
    numbers = [item for item in axis if type(item) in (int, float)]
    return len(numbers) > 1 and value != 0 and value in (min(numbers), max(numbers))


def _distinct(values: list[Any]) -> list[Any]:
    """In order. Values may be lists, which have no hash."""
    return list({repr(value): value for value in values}.values())
