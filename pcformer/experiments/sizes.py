"""One comparison at several sizes of model, to see whether a gain lasts as they grow."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any

from pcformer.config import Config, override
from pcformer.console import say
from pcformer.errors import UserError, require
from pcformer.experiments.compare import VARIANTS, Comparison, is_comparison
from pcformer.experiments.differences import SHRINKING, against_baseline
from pcformer.experiments.experiment import claim_folder, folder_of, output_names
from pcformer.experiments.inputs import input_files
from pcformer.experiments.variants import Changes, Variants, checked_changes
from pcformer.report.results import Results, write_results
from pcformer.runs.files import claim_outputs
from pcformer.runs.folder import locked


class ComparisonBySize:
    """An ordinary comparison for each size, in a folder of its name. `options` are those of `Comparison`."""

    def __init__(self, config: Config, sizes: Changes, variants: Variants = VARIANTS, **options: Any) -> None:
        require(sizes, "--sizes names no size. Write one on each line, as `small: {model.width: 128}`.")
        self.config, self.folder = config, folder_of(config, Comparison.command)
        self.comparisons: dict[str, Comparison] = {}
        for name, changes in checked_changes(sizes, "size").items():
            try:
                sized = override(config, changes | {"out": self.folder / name})
                self.comparisons[name] = Comparison(sized, variants, **options)
            except UserError as error:
                raise UserError(f"At the size {name}: {error}") from None

    @property
    def failures(self) -> dict[str, str]:
        return {f"{size}/{run}": why for size, one in self.comparisons.items() for run, why in one.failures.items()}

    def run(self, workers: int = 1) -> Results:
        from pcformer.experiments.report import size_files

        # Sizes may have been compared one by one, as on a cluster, before this command joins them.
        claim_folder(self.folder, "compare --sizes", [path for path in self.folder.glob("*") if is_comparison(path)])
        with locked(self.folder):
            inputs = input_files(self.config.data)
            claim_outputs(self.folder, output_names("variants", "differences"), inputs, adopt=True)
            by_size = {}
            for number, (name, comparison) in enumerate(self.comparisons.items(), 1):
                say(f"Size {number} of {len(self.comparisons)}: {name}")
                by_size[name] = comparison.run(workers)
            results = self._summarise(by_size)
            write_results(self.folder, size_files(results))
        return results

    def _summarise(self, by_size: dict[str, Results]) -> Results:
        first = next(iter(by_size.values()))
        results = {key: first[key] for key in ("task", "metric", "baseline", "seeds", "equal_time")}
        for key in "variants", "differences", "test_differences", "equal_time_differences":
            results[key] = [{"size": size} | row for size, own in by_size.items() for row in own[key]]
        baselines = [row for row in results["variants"] if row["variant"] == results["baseline"]]
        results["sizes"] = {row["size"]: row["parameters_outside_embedding"] for row in baselines}
        warnings = [f"{size}: {warning}" for size, own in by_size.items() for warning in own["warnings"]]
        return results | {
            "devices": sorted({device for own in by_size.values() for device in own["devices"]}),
            "failures": self.failures,
            "warnings": [*warnings, *_equally_large(results["sizes"]), *_shrinking(results)],
        }


def _equally_large(sizes: dict[str, int | None]) -> Iterator[str]:
    for (first, one), (second, other) in combinations(sizes.items(), 2):
        if one and one == other:
            yield f"{first} and {second} have the same number of parameters, so the plots by size leave out {first}."


def _shrinking(results: Results) -> Iterator[str]:
    """A warning for each variant that won at the second largest size, and leads by less at the largest."""
    sizes = sorted((size for size in results["sizes"] if results["sizes"][size]), key=results["sizes"].get)[-2:]
    rows = against_baseline(results, "differences")
    if len(sizes) == 2:
        smaller, larger = ({row["variant"]: row for row in rows if row["size"] == size} for size in sizes)
        for name, row in smaller.items():
            if row["winner"] == name and name in larger and larger[name]["mean"] / row["mean"] < 1 - SHRINKING:
                yield f"The gain of {name} shrinks from {sizes[0]} to {sizes[1]}. It may vanish in larger models."
