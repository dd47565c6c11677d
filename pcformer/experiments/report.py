"""An experiment's results as tables and figures, the same for the terminal, the files and the page."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from pcformer.config import Config, flatten, setting_text
from pcformer.experiments.arm import Arm
from pcformer.experiments.differences import Difference, against_baseline
from pcformer.experiments.inputs import without_folders
from pcformer.experiments.statistics import Interval, difference_within_range, t_interval
from pcformer.model.custom import find_layer, layer_name
from pcformer.report.figures import Series, Values, bars, heat_map, lines, numbers, scatter
from pcformer.report.page import Page
from pcformer.report.results import REPORT, RESULTS, Results
from pcformer.report.table import Table, format_cell
from pcformer.tasks import task_class

Curve = Mapping[float, float]
"""A validation metric by step."""

_DIFFERENCE = {
    **{key: key for key in ("size", "variant", "baseline", "metric", "mean", "low", "high")},
    "perplexity_ratio.mean": "perplexity ratio",
    "verdict": "verdict",
}
_DIFFERENCE_TITLE = "Variant minus baseline, with 95% interval"
_COST = {
    "parameters": "parameters",
    "tokens": "tokens",
    "flops": "training FLOPs",
    "seconds": "training seconds",
    "steps": "steps",
    "equal_time_steps": "steps in equal time",
}


def tables(results: Results) -> list[Table]:
    """The tables that have rows."""
    if "grid" in results:
        found = [_cells(results), _correlations(results), _best(results)]
    else:
        title = f"Means over seeds, at the learning rate chosen by validation {_described(results)}"
        found = [_variants(results, _metric_columns(results), title), _variants(results, _COST, "The cost of one run")]
        for where, rows in _differences(results).items():
            found.append(Table.of_records(rows, _DIFFERENCE, f"{_DIFFERENCE_TITLE}: {where}"))
        found.append(_correlations(results))
    return [table for table in found if table.rows]


def verdicts(results: Results) -> list[str]:
    """A sentence on each variant against the baseline, and one more if it was trained for equal time."""
    return [_sentence(row, budget) for budget, rows in _by_budget(results).items() for row in rows]


def _by_budget(results: Results) -> dict[str, list[Difference]]:
    """The differences from the baseline. Those at equal time count only if runs were trained for them."""
    found = {"equal steps": against_baseline(results, "differences")}
    if results.get("equal_time") == "trained":
        found["equal time"] = against_baseline(results, "equal_time_differences")
    return found


def comparison_files(results: Results, arms: Sequence[Arm], config: Config) -> dict[str, Any]:
    return _files(results, _comparison_page(results, arms, config), runs=_runs(results), **_whole_tables(results))


def size_files(results: Results) -> dict[str, Any]:
    page = _page_of_verdicts(results)
    page.paragraph("Each size has a report of its own, in its folder. A band is a 95% interval.")
    page.figures(_gains_by_size(results))
    for table in tables(results):
        page.table(table)
    return _files(results, page, **_whole_tables(results))


def _whole_tables(results: Results) -> dict[str, Table]:
    rows = [row | {"where": where} for where, own in _differences(results).items() for row in own]
    differences = Table.of_records(rows, {"where": "measured"} | _DIFFERENCE, _DIFFERENCE_TITLE)
    variants = _variants(results, _metric_columns(results) | _COST, "Means over seeds, at the chosen learning rates")
    return {"variants": variants, "differences": differences}


def sweep_files(results: Results, config: Config) -> dict[str, Any]:
    return _files(results, _sweep_page(results, config), cells=_cells(results), runs=_runs(results))


def _files(results: Results, page: Page, **named: Table) -> dict[str, Any]:
    files = {f"{name}.{suffix}": table for name, table in named.items() for suffix in ("csv", "tex")}
    return files | {RESULTS: results, REPORT: page}


def _runs(results: Results) -> Table:
    rows = [row | _as_typed({key: row[key] for key in results.get("grid", ())}) for row in results["runs"]]
    return Table.of_records(rows, title="Every run, on validation data")


def _sentence(row: Difference, budget: str) -> str:
    size = f"validation {row['metric']} differs by {format_cell(row['mean'])}"
    interval = "" if row["low"] is None else f" (95% interval {format_cell(row['low'])} to {format_cell(row['high'])})"
    who = f"{row['variant']} against {row['baseline']}" + (f" ({row['size']})" if "size" in row else "")
    return f"{who} at {budget}: {size}{interval}. Verdict: {row['verdict']}."


def _differences(results: Results) -> dict[str, list[Difference]]:
    return {
        "validation, equal steps": results["differences"],
        "test, equal steps": results["test_differences"],
        f"validation, equal time ({results['equal_time']})": results["equal_time_differences"],
    }


def _variants(results: Results, columns: Mapping[str, str], title: str) -> Table:
    rows = [row | {"seeds": len(row["runs"])} for row in results["variants"]]
    return Table.of_records(rows, _named("size", "variant") | dict(columns), title)


def _cells(results: Results) -> Table:
    metric = results["metric"]
    columns = {f"settings.{key}": key for key in results["grid"]} | {"mean": f"valid {metric}"}
    columns |= {"low": "low", "high": "high"} if len(results["seeds"]) > 1 else {}
    columns |= {f"valid.{key}": f"valid {key}" for key in ("loss", "perplexity", "prediction_error") if key != metric}
    columns |= _named("parameters", "status")
    rows = [row | {"settings": _as_typed(row["settings"])} for row in results["cells"]]
    return Table.of_records(rows, columns, f"Cells by validation {_described(results)}")


def _best(results: Results) -> Table:
    best = results["best"]
    metrics = {"valid": best["valid"], "test": best["test"], "config": Path(best["config"]).name} if best else {}
    return Table.of_figures(_as_typed(best["settings"] if best else {}) | metrics, "The best cell")


def _as_typed(settings: Mapping[str, Any]) -> dict[str, str]:
    return {key: setting_text(value) for key, value in without_folders(settings).items()}


def _named(*keys: str) -> dict[str, str]:
    return {key: key for key in keys}


def _metric_columns(results: Results) -> dict[str, str]:
    names = results["metric"], "loss", "perplexity"
    metrics = {f"{split}.{name}": f"{split} {name}" for split in ("valid", "test") for name in names}
    return _named("lr", "seeds") | metrics


def _correlations(results: Results) -> Table:
    columns = {"scope": "scope", "mean": "r", "low": "low", "high": "high", "runs": "runs"}
    title = (
        "Correlation of prediction error with loss, with 95% interval. Both fall with training, so it shows no cause"
    )
    return Table.of_records(results.get("correlations", []), columns, title)


def _colours(results: Results) -> dict[str, int]:
    """Each variant's index in the palette, the same in every figure and table."""
    return {name: index for index, name in enumerate(dict.fromkeys(row["variant"] for row in results["variants"]))}


def _page_of_verdicts(results: Results) -> Page:
    page = Page(f"Comparison with {results['baseline']}", _subtitle(results), _colours(results))
    for verdict in verdicts(results):
        page.verdict(verdict)
    for warning in results["warnings"]:
        page.warning(warning)
    return page


def _comparison_page(results: Results, arms: Sequence[Arm], config: Config) -> Page:
    page = _page_of_verdicts(results)
    for table in tables(results):
        page.table(table)
    page.heading("Curves")
    page.paragraph(
        "Lines are means over seeds at the chosen learning rates. A band around a curve spans its seeds, and "
        "a band around a gain is its 95% interval."
    )
    page.figures(_comparison_figures(results, arms))
    page.heading("Details")
    page.table(_runs(results), folded=True)
    page.table(_changes(arms, config), folded=True)
    page.table(_settings(config), folded=True)
    return page


def _sweep_page(results: Results, config: Config) -> Page:
    page = Page(f"Sweep over {', '.join(results['grid'])}", _subtitle(results))
    if best := results["best"]:
        settings = {f"best {key}": text for key, text in _as_typed(best["settings"]).items()}
        page.headline(settings | {f"validation {results['metric']}": best["mean"]})
    for warning in results["warnings"]:
        page.warning(warning)
    if best:
        page.figures([*_heat_maps(results), *_error_against_loss(results, [""])])
    for table in tables(results):
        page.table(table)
    page.heading("Details")
    page.table(_runs(results), folded=True)
    page.table(_settings(config), folded=True)
    return page


def _heat_maps(results: Results) -> Iterator[Figure]:
    """The first axis against each other one. Where further axes remain, a square shows the best over them."""
    (first, *others), title = results["grid"], f"Validation {_described(results)}"
    labels = {key: [setting_text(value) for value in values] for key, values in results["grid"].items()}
    for second in others or [""]:
        squares: dict[tuple[str, str], float | None] = {}
        for cell in results["cells"]:  # The best come first.
            column, row = (setting_text(cell["settings"].get(key, "")) for key in (first, second))
            squares.setdefault((row, column), cell["mean"])
        rows = labels.get(second, [""])
        values = [[squares[row, column] for column in labels[first]] for row in rows]
        best_of = ", best over the other settings" if len(others) > 1 else ""
        down, across = ([_as_typed({key: text})[key] for text in labels.get(key, [""])] for key in (second, first))
        yield heat_map(values, down, across, title=title + best_of, x_label=first, y_label=second)


def _described(results: Results) -> str:
    higher = task_class(results["task"]).judged_by[results["metric"]].higher_is_better
    return f"{results['metric']} ({'higher' if higher else 'lower'} is better)"


def _subtitle(results: Results) -> str:
    seeds = len(results["seeds"])
    return " · ".join([f"{results['task']} task", f"{seeds} seed{'s' if seeds > 1 else ''}", *results["devices"]])


def _comparison_figures(results: Results, arms: Sequence[Arm]) -> Iterator[Figure]:
    metric = results["metric"]
    drawn = metric if any(run.curve(metric) for arm in arms for run in arm.runs.values()) else "loss"
    curves = {arm.name: {seed: run.curve(drawn) for seed, run in arm.runs.items()} for arm in arms}
    label = f"validation {drawn}"
    by_step = [_spread(arm.name, list(curves[arm.name].values()), 1) for arm in arms]
    yield lines(by_step, title="By step", x_label="step", y_label=label)
    by_time = [_spread(a.name, list(curves[a.name].values()), (a.seconds or 0) / a.config.train.steps) for a in arms]
    yield lines(by_time, title="By training time", x_label="seconds", y_label=label)

    baseline = results["baseline"]
    gain, gains = _Gain(results, drawn), []
    for colour, arm in enumerate(arms):
        if arm.name != baseline and arm.runs:
            gaps = _gaps(curves[arm.name], curves[baseline], drawn)
            tokens_per_step = arm.summary["tokens"] / arm.summary["step"]
            gains.append(gain.series(arm.name, {step * tokens_per_step / 1e6: gaps[step] for step in gaps}, colour))
    # The y axis ignores the first quarter, where gaps are far larger than the final one that decides the verdict.
    settled = [numbers(values)[len(line.x) // 4 :] for line in gains for values in (line.y, *(line.band or ()))]
    yield gain.figure(gains, "Gain by tokens seen", "million tokens", y_range=_around([0], *settled))
    if rows := against_baseline(results, "differences"):
        variants, means, low, high = ([row[key] for row in rows] for key in ("variant", "mean", "low", "high"))
        title, value = f"Final difference from {baseline}", f"validation {metric} minus {baseline}'s (95% interval)"
        yield bars(
            variants,
            {"": means},
            title=title,
            value_label=value,
            intervals={"": (low, high)},
            colours=_colours(results),
        )
    if len(results["rates"]) > 1:
        yield _tuning(arms, metric)
    yield from _error_against_loss(results, [arm.name for arm in arms])


def _spread(name: str, curves: Sequence[Curve], x_per_step: float) -> Series:
    steps = _common_steps(curves)
    if not steps:
        return Series(name, [], [])
    values = np.array([[curve[step] for step in steps] for curve in curves])
    return Series(name, np.array(steps) * x_per_step, values.mean(0), band=(values.min(0), values.max(0)))


def _gaps(own: Mapping[int, Curve], other: Mapping[int, Curve], metric: str) -> dict[float, Interval]:
    """The paired difference at each step, between two variants' curves by seed."""
    seeds = [seed for seed in own if seed in other]
    steps = _common_steps([side[seed] for side in (own, other) for seed in seeds])
    gaps = {step: t_interval([own[seed][step] - other[seed][step] for seed in seeds]) for step in steps}
    return {step: difference_within_range(gap, metric) for step, gap in gaps.items()}


def _gains_by_size(results: Results) -> Iterator[Figure]:
    gain, colours = _Gain(results, results["metric"]), _colours(results)
    for budget, rows in _by_budget(results).items():
        points: dict[str, dict[float, Interval]] = defaultdict(dict)
        for row in rows:
            points[row["variant"]][results["sizes"][row["size"]] / 1e6] = Interval(row["mean"], row["low"], row["high"])
        series = [gain.series(name, own, colours[name]) for name, own in points.items()]
        yield gain.figure(series, f"Gain by size, at {budget}", "million parameters outside the embedding", log_x=True)


class _Gain:
    """Draws differences from the baseline so that up is better. A language model's loss becomes its perplexity."""

    def __init__(self, results: Results, metric: str) -> None:
        self.in_percent = metric == "loss" and any("perplexity" in row["valid"] for row in results["variants"])
        self.sign, baseline = task_class(results["task"]).judged_by[metric].sign, results["baseline"]
        self.label = f"perplexity, % below {baseline}" if self.in_percent else f"{metric}, better than {baseline} by"

    def series(self, name: str, differences: Mapping[float, Interval], colour: int) -> Series:
        x = sorted(differences)
        values = np.array([astuple(differences[at]) for at in x], dtype=float).reshape(-1, 3).T
        with np.errstate(over="ignore"):
            mean, *ends = -100 * np.expm1(values) if self.in_percent else self.sign * values
        return Series(name, x, mean, band=(np.minimum(*ends), np.maximum(*ends)), markers=True, colour=colour)

    def figure(self, series: Sequence[Series], title: str, x_label: str, **axes: Any) -> Figure:
        return lines(series, title=title, x_label=x_label, y_label=self.label, references={"": 0}, **axes)


def _common_steps(curves: Sequence[Curve]) -> list[float]:
    return sorted(set.intersection(*map(set, curves))) if curves else []


def _tuning(arms: Sequence[Arm], metric: str) -> Figure:
    """Scaled to the best learning rates and their neighbours, since one far too high would flatten the rest."""
    series, brackets = [], []
    for arm in arms:
        rates, values = [run.config.train.lr for run in arm.tuning], [run.metric(metric) for run in arm.tuning]
        diverged = ", ".join(f"{run.config.train.lr:g}" for run in arm.tuning if run.job.status == "diverged")
        label = f"{arm.name} (diverged at {diverged})" if diverged else arm.name
        series.append(Series(label, rates, values, markers=True))
        best = arm.rates.index(arm.rate)
        brackets.append(values[max(0, best - 1) : best + 2])
    title, y_label = "Tuning, on the first seed", f"validation {metric}"
    return lines(series, title=title, x_label="train.lr", y_label=y_label, log_x=True, y_range=_around(*brackets))


def _around(*groups: Values) -> tuple[float, float] | None:
    """An axis range that holds these values with a margin. None if they span none."""
    values = np.concatenate([numbers(group) for group in groups])
    values = values[~np.isnan(values)]
    margin = 0.15 * np.ptp(values) if len(values) else 0
    return (values.min() - margin, values.max() + margin) if margin else None


def _error_against_loss(results: Results, groups: Sequence[str]) -> Iterator[Figure]:
    series = []
    for colour, group in enumerate(groups):
        rows = [row for row in results["runs"] if row.get("variant", "") == group and row["prediction_error"]]
        if rows:
            errors, losses = [row["prediction_error"] for row in rows], [row["loss"] for row in rows]
            series.append(Series(group, errors, losses, colour=colour))
    if series:
        yield scatter(series, title="Final metrics of each run", x_label="prediction error", y_label="validation loss")


def _changes(arms: Sequence[Arm], config: Config) -> Table:
    common = _as_typed(flatten(config)).items()
    rows = [[arm.name, *item] for arm in arms for item in _as_typed(flatten(arm.config)).items() if item not in common]
    custom = [arm for arm in arms if arm.setup.layer is not find_layer(None)]
    rows += [[arm.name, "layer", layer_name(arm.setup.layer)] for arm in custom]
    return Table(["variant", "setting", "value"], rows, "What each variant changes")


def _settings(config: Config) -> Table:
    rows = list(map(list, _as_typed(flatten(config)).items()))
    return Table(["setting", "value"], rows, "Common settings")
