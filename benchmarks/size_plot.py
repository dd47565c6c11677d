"""Plot each model's perplexity against its plain twin's, by size. Of runs that differ in rate, the best counts."""

import argparse
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from pcformer.config import ModelConfig
from pcformer.report.figures import Series, lines, save_figure
from pcformer.runs.folder import RunFolder

PLAIN = "plain"


def name_of(model: ModelConfig) -> str:
    layer = "tuned layer" if model.predictive.memory == "recall" else "default layer"
    return {"plain": PLAIN, "predictive": layer}.get(model.kind, f"{layer}'s {model.kind} twin")


def gains(runs: Iterable[RunFolder]) -> Iterator[Series]:
    losses: dict[str, dict[int, float]] = defaultdict(dict)
    millions = {}
    for run in runs:
        model, summary = run.read_config().model, run.read_summary()
        by_width = losses[name_of(model)]
        by_width[model.width] = min(summary["valid"]["loss"], by_width.get(model.width, math.inf))
        millions[model.width] = summary["parameters"]["total"] / 1e6
    plain = losses.pop(PLAIN)
    for name, by_width in sorted(losses.items()):
        widths = sorted(by_width)
        percent = [-100 * math.expm1(by_width[width] - plain[width]) for width in widths]
        yield Series(name, [millions[width] for width in widths], percent, markers=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument("runs", nargs="+", type=RunFolder.existing, metavar="RUN")
    args = parser.parse_args()
    labels = {"x_label": "million parameters", "y_label": "perplexity, % below plain"}
    figure = lines(list(gains(args.runs)), title="Gain by size", log_x=True, y_range=(0, 60), **labels)
    save_figure(figure, args.picture)
