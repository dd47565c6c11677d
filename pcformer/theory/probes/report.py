"""A probe's results as tables and as a page. Accuracies are percentages, except in the CSV files."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from inspect import getdoc
from itertools import pairwise
from random import Random
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure

from pcformer.report.figures import Series, lines
from pcformer.report.page import Page
from pcformer.report.results import REPORT, RESULTS, Results
from pcformer.report.table import Cell, Table
from pcformer.theory.probes.catalogue import ANCHOR_NOTE, ANCHORS, TASKS
from pcformer.theory.probes.formal import FormalTask, Word
from pcformer.theory.probes.plan import Lengths
from pcformer.theory.probes.results import SHAPE, SOLVED, Row, grouped, metric

_METHOD = (
    "A model that has learned the rule stays accurate on inputs longer than those it was trained on. Each accuracy is "
    "a diagnostic: it measures these runs, and is no bound on what the model can compute. Each model has its own "
    "learning rate (lr), chosen by validation loss at the training lengths."
)
_COLUMNS = {
    "best run": "Best run is the highest of the seeds.",
    "chance": "Chance is the score of the best constant answer.",
    "hard set": "A hard set pairs each member of a language with a non-member one edit away, so chance there is 50%.",
    "per token": "A string counts only if all of it is right; per token, each of its symbols counts.",
}
_HORIZON = (
    "In flip_flop, the answer is the last bit that was written. The gap is the number of positions since that write, "
    "and the horizon is the longest gap that a model still bridges. A predictive layer's EMA fades over about "
    "1/(1-alpha) positions."
)
_MAX_POINTS = 10
_Y_RANGE = -0.03, 1.03
_LONG_BINS = 3
_SET_METRICS = [prefix + name for prefix in ("", "token_") for name in ("mean", "best", "chance")]

FILES = "results.csv", "by_length.csv", RESULTS, REPORT


def files(results: Results, with_page: bool) -> dict[str, Any]:
    contents = _every_set(results), _every_length(results), results, _page(results) if with_page else None
    return dict(zip(FILES, contents, strict=True))


def result_tables(results: Results) -> list[Table]:
    """The tables that a terminal shows."""
    return [summary(results), by_length(results), by_gap(results), horizons(results), depths(results)]


def summary(results: Results) -> Table:
    models, short, long = results["models"], Lengths(*results["train_lengths"]), Lengths(*results["test_lengths"])
    wanted = {
        f"lengths {short}": ("short", "mean"),
        f"lengths {long}": ("long", "mean"),
        "best run": ("long", "best"),
        "chance": ("long", "chance"),
        "hard set": ("long_hard", "mean"),
        "per token": ("long", "token_mean"),
        "token chance": ("long", "token_chance"),
    }
    if results["seeds"] == 1:
        del wanted["best run"]
    shown = {name: key for name, key in wanted.items() if any(metric(model, *key) is not None for model in models)}
    keys = ["task", "variant", *swept(results), "lr", "runs"]
    rows = [[*(m[key] for key in keys), *(_percent(metric(m, *key)) for key in shown.values())] for m in models]
    title = f"Accuracy in %, mean of the runs. The columns after lengths {long} are on those lengths too (diagnostic)"
    return Table([*keys, *shown], rows, title)


def by_length(results: Results) -> Table:
    long = Lengths(*results["test_lengths"])
    edges = [long.low + (long.high + 1 - long.low) * part // _LONG_BINS for part in range(_LONG_BINS + 1)]
    bins = [("short", Lengths(*results["train_lengths"]))]
    bins += [("long", Lengths(low, high - 1)) for low, high in pairwise(edges)]
    return _side_by_side(results, "lengths", bins, "Accuracy in % by length, mean of the runs (diagnostic)")


def by_gap(results: Results) -> Table:
    length = results["train_lengths"][1]
    longest = max((row["longest_gap"] for row in results["horizons"]), default=0)
    bins = [("gap", Lengths(2**power, min(2 ** (power + 1) - 1, longest))) for power in range(longest.bit_length())]
    title = f"Accuracy in % by the gap since the last write, at length {length}; chance is 50 (diagnostic)"
    return _side_by_side(results, "gaps", bins, title)


def horizons(results: Results) -> Table:
    keys = ["task", "variant", *swept(results), "horizon", "longest_gap"]
    rows = [[*(row[key] for key in keys), row["fading"] and row["fading"]["positions"]] for row in results["horizons"]]
    title = f"Horizon: every gap up to it scores at least {SOLVED:.0%} (diagnostic)"
    return Table([*keys[:-1], "longest gap tested", "1/(1-alpha) (heuristic)"], rows, title)


def depths(results: Results) -> Table:
    keys = ["task", "variant", *(key for key in swept(results) if key != "layers")]
    rows = [[row[key] for key in (*keys, "short", "long")] for row in results["depths"]]
    lengths = [f"lengths {Lengths(*results[name])}" for name in ("train_lengths", "test_lengths")]
    title = f"The smallest depth with a mean accuracy of {SOLVED:.0%}; a dash if none had it (diagnostic)"
    return Table([*keys, *lengths], rows, title)


def tuning(results: Results) -> Table:
    keys = ["task", "variant", *swept(results), "parameters", "device"]
    rates = [f"lr {trial['lr']:g}" for trial in results["models"][0]["tuning"]]
    rows = [[*(m[key] for key in keys), *(trial["valid_loss"] for trial in m["tuning"])] for m in results["models"]]
    title = "Validation loss at each learning rate; a dash if the run diverged (diagnostic)"
    return Table([*keys, *rates], rows, title)


def rules_of_thumb(advice: dict[str, dict[str, Any]]) -> Table:
    """The rules are the same for every task, so the first task's are shown."""
    first = next(iter(advice.values()))
    rule = first["rule_of_thumb"]
    rows = [[f"floor(log2 n) + 1, at n = {rule['length']}", rule["layers"], "any"]]
    rows += [[f"a customary {row['name']} depth", row["layers"], row["positions"]] for row in first["presets"]]
    return Table(["rule", "layers", "positions"], rows, "Rules of thumb, with no guarantee (heuristic)")


def known_results(advice: dict[str, dict[str, Any]]) -> list[str]:
    """Each cited result once. One that holds for only some of the tasks names them."""
    sentences = [text for each in advice.values() for text in each["known"]]
    holders = {text: [name for name, each in advice.items() if text in each["known"]] for text in sentences}
    general = [text for text, names in holders.items() if len(names) == len(advice)]
    return general + [f"{', '.join(names)}: {text}" for text, names in holders.items() if text not in general]


def _every_set(results: Results) -> Table:
    keys = ["label", "task", "variant", *SHAPE, "parameters", "lr", "runs"]
    rows = [
        [*(model[key] for key in keys), name, *(metrics.get(key) for key in _SET_METRICS)]
        for model in results["models"]
        for name, metrics in model["sets"].items()
    ]
    return Table([*keys, "set", *_SET_METRICS], rows)


def _every_length(results: Results) -> Table:
    keys, curves = ["label", "task", "variant", *SHAPE], ["curve", "low", "high", "token_curve"]
    rows = [
        [*(model[key] for key in keys), name, at, *(metrics[key][index] if key in metrics else None for key in curves)]
        for model in results["models"]
        for name, metrics in model["sets"].items()
        for index, at in enumerate(metrics["at"])
    ]
    return Table([*keys, "set", "length_or_gap", "mean", "low", "high", "token_mean"], rows)


def catalogue(tasks: Iterable[FormalTask]) -> Table:
    rows = []
    for task in tasks:
        word, answer = task.draw(Random(task.name), task.lengths(1, 3 if task.name == "s5" else 7)[-1])
        question = (getdoc(type(task)) or "").partition("\n")[0]
        rows.append([task.name, task.family, f"{_spelt(word)} -> {_spelt(answer)}", question])
    return Table(["task", "family", "example", "question"], rows)


def swept(results: Results) -> list[str]:
    """The parts of the model's shape that differ between rows."""
    return [key for key in SHAPE if len({model[key] for model in results["models"]}) > 1]


def _side_by_side(results: Results, heading: str, bins: Sequence[tuple[str, Lengths]], title: str) -> Table:
    """A row for each task and range, and a column for each variant."""
    keys, rows = ["task", *swept(results)], []
    for values, group in grouped(results["models"], *keys).items():
        for test_set, lengths in bins:
            cells = [_mean_within(model, test_set, lengths) for model in group]
            if any(cell is not None for cell in cells):
                rows.append([*values, str(lengths), *cells])
    return Table([*keys, heading, *dict.fromkeys(model["variant"] for model in results["models"])], rows, title)


def _mean_within(model: Row, test_set: str, lengths: Lengths) -> Cell:
    points = zip(metric(model, test_set, "at") or [], metric(model, test_set, "curve") or [], strict=True)
    within = [accuracy for at, accuracy in points if lengths.low <= at <= lengths.high]
    return _percent(fmean(within)) if within else None


def _percent(share: float | None) -> Cell:
    return None if share is None else 100 * share


def _spelt(word: Word) -> str:
    return (" " if any(len(symbol) > 1 for symbol in word) else "").join(word)


def _page(results: Results) -> Page:
    short, long = Lengths(*results["train_lengths"]), Lengths(*results["test_lengths"])
    colours = {variant: index for index, (variant,) in enumerate(grouped(results["models"], "variant"))}
    page = Page("Formal-language probes", f"Trained on lengths {short}, tested on lengths {long}", colours)
    for warning in results["warnings"]:
        page.warning(warning)
    page.paragraph(_METHOD)
    page.table(overview := summary(results))
    page.paragraph(" ".join(meaning for column, meaning in _COLUMNS.items() if column in overview.columns))
    if results["depths"]:
        page.heading("Depth")
        page.table(depths(results))
        page.figures(_depth_figures(results))
    if results["horizons"]:
        page.heading("Memory horizon")
        page.paragraph(_HORIZON)
        page.figures(_gap_figures(results))
        page.table(by_gap(results))
        page.table(horizons(results))
    page.heading("Accuracy by length")
    page.paragraph(
        "Each line breaks where the training lengths end. It is the mean of the runs, and a band spans their range. "
        "Neighbouring lengths are averaged."
    )
    page.figures(_length_figures(results))
    page.table(by_length(results), folded=True)
    _add_background(page, results)
    return page


def _add_background(page: Page, results: Results) -> None:
    page.heading("Depth advice")
    for sentence in known_results(results["advice"]):
        page.paragraph(sentence)
    page.table(rules_of_thumb(results["advice"]))
    if published := [row for row in ANCHORS.items() if row[0] in results["advice"]]:
        page.heading("Published results")
        page.paragraph(ANCHOR_NOTE)
        page.table(Table(["task", "accuracy in %"], published))
    page.heading("Tasks and settings")
    page.table(catalogue(TASKS[name] for name in results["advice"]))
    page.table(tuning(results), folded=True)
    page.table(Table.of_figures(results["settings"], "Settings"), folded=True)


def _length_figures(results: Results) -> Iterator[Figure]:
    for name, models in _panels(results, swept(results)):
        yield from _curves(name, models, ["short", "long"], "input length")
        yield from _curves(f"{name}, hard set", models, ["short_hard", "long_hard"], "input length")
        yield from _curves(f"{name}, per token", models, ["short", "long"], "input length", prefix="token_")


def _gap_figures(results: Results) -> Iterator[Figure]:
    for name, models in _panels(results, swept(results)):
        yield from _curves(f"{name}, by gap", models, ["gap"], "positions since the last write")


def _curves(title: str, models: list[Row], sets: Sequence[str], x_label: str, prefix: str = "") -> Iterator[Figure]:
    """One figure, if the task has these sets. Each set is a line of its own, since the lengths between are untested."""
    series, chance = [], None
    for colour, model in enumerate(models):
        for name in sets:
            if metric(model, name, f"{prefix}curve") is not None:
                keys = "at", f"{prefix}curve", f"{prefix}low", f"{prefix}high"
                columns = [metric(model, name, key) for key in keys]
                at, curve, low, high = columns if name == "gap" else map(_pooled, columns)
                label, chance = model["variant"] if name == sets[0] else "", metric(model, name, f"{prefix}chance")
                series.append(Series(label, at, curve, band=(low, high), colour=colour))
    if chance is not None:
        yield _accuracy_figure(series, title, x_label, {"chance": chance})


def _pooled(values: list[float]) -> list[float]:
    """Average neighbouring lengths, since one length alone is too noisy. The last bin takes any remainder."""
    size = math.ceil(len(values) / _MAX_POINTS)
    starts = range(0, len(values) - size + 1, size)
    return [fmean(values[start:end]) for start, end in pairwise([*starts, len(values)])]


def _depth_figures(results: Results) -> Iterator[Figure]:
    for name, models in _panels(results, [key for key in swept(results) if key != "layers"]):
        series = []
        for colour, ((variant,), group) in enumerate(grouped(models, "variant").items()):
            group.sort(key=lambda model: model["layers"])
            layers = [model["layers"] for model in group]
            short, long = ([metric(model, test_set) for model in group] for test_set in ("short", "long"))
            series.append(Series(variant, layers, long, markers=True, colour=colour))
            series.append(Series("", layers, short, dashed=True, colour=colour))
        yield _accuracy_figure(series, name, "layers", {f"solved ({SOLVED:g})": SOLVED})


def _accuracy_figure(series: list[Series], title: str, x_label: str, levels: dict[str, float]) -> Figure:
    """Models often score the same, so each is drawn heavier than the next, which would otherwise hide it."""
    last = max(line.colour or 0 for line in series)
    series = [replace(line, weight=1 + 0.8 * (last - (line.colour or 0)) / max(last, 1)) for line in series]
    return lines(
        series,
        title=title,
        x_label=x_label,
        y_label="accuracy (diagnostic)",
        y_range=_Y_RANGE,
        references=levels,
        dashed_label="at the training lengths",
    )


def _panels(results: Results, keys: Sequence[str]) -> Iterator[tuple[str, list[Row]]]:
    """A title and the models to draw together, for each task and each value of these keys."""
    for (task, *values), models in grouped(results["models"], "task", *keys).items():
        yield ", ".join([task, *(f"{key} {value}" for key, value in zip(keys, values, strict=True))]), models
