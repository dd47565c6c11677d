"""report.html: the curves, final metrics, samples and settings of one run, or of several overlaid."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pcformer.config import flatten, setting_text
from pcformer.errors import require
from pcformer.report.figures import save_figures
from pcformer.report.history import History, read_histories, seed_groups
from pcformer.report.page import Page, check_page_path
from pcformer.report.run_figures import BASELINES, Against, Curves, capital
from pcformer.report.table import Cell, Table, as_cell, format_cell
from pcformer.runs.folder import RunFolder

LEAST_MARGIN = 0.01

_HOW_TO_READ = (
    "Free energy is each layer's squared error in predicting what it observes next; predicting zero scores 1. The "
    "predictors have learned something once validation free energy is below the dashed baselines. Faint lines are "
    "the logged values, and bold ones their moving averages."
)
_BANDS = "Runs that differ only in their seed are drawn as their mean, in a band of one standard deviation: "


def write_report(
    runs: Sequence[RunFolder],
    out: Path,
    figures: Path | None = None,
    figure_format: Literal["png", "pdf"] = "png",
    against: Against = "steps",
    labels: Sequence[str] | None = None,
) -> None:
    """Write the page to `out`. Runs may be live, and those that differ only in their seed share a line.

    Into the folder `figures` goes each figure as PDF and CSV, and as PNG if that is the format.
    `labels` name the lines, in the order of their first runs.
    """
    require(runs, "A report needs at least one run folder.")
    check_page_path(out)
    histories = read_histories(runs)
    page = _opening(histories)
    _add_curves(page, Curves(seed_groups(histories, labels), against))
    _add_tables(page, histories)
    page.write(out)
    if figures is not None:
        save_figures(page.charts, figures, png=figure_format == "png")


def _opening(runs: list[History]) -> Page:
    if len(runs) == 1:
        (run,) = runs
        model = run.config.model
        shape = f"{model.layers} layer{'s' * (model.layers > 1)} of width {model.width}"
        page = Page(run.name, f"{run.config.task} · {model.kind} · {shape}")
        page.headline(_headline(run))
    else:
        page = Page(f"{len(runs)} runs", "Curves alone give no verdict: pcformer compare tunes rates and pairs seeds.")
        page.table(Table.of_records([{"Run": run.name} | _headline(run) for run in runs]))
        differences = _settings(runs, "Settings that differ", only_differences=True)
        if differences.rows:
            page.table(differences)
    for warning in _warnings(runs):
        page.warning(warning)
    return page


def _headline(run: History) -> dict[str, Cell]:
    valid = run.validation()
    labels = {"loss": "Validation loss", "perplexity": "Perplexity"}
    labels |= {name: capital(run.label(name)) for name in run.task_metrics()}
    if run.config.model.kind == "predictive":
        labels["free_energy"] = "Free energy"
    size = {"Parameters": run.summary["parameters"]["total"]} if "parameters" in run.summary else {}
    return {label: valid[name] for name, label in labels.items() if name in valid} | {"Steps": run.step} | size


def _warnings(runs: list[History]) -> Iterator[str]:
    for run in runs:
        if not run.summary:
            yield f"{run.name} has not finished: it has logged {run.step:,} of {run.config.train.steps:,} steps."
        if run.divergence:
            yield f"{run.name} diverged. {run.divergence}"
        yield from _narrow_margins(run)
    # The hashes are of the text. Another tokenizer shows in how many tokens it made of that.
    measured = [(run.summary.get("data_hashes"), run.validation().get("tokens")) for run in runs if run.summary]
    if any(other != measured[0] for other in measured):
        yield "These runs differ in their data or tokenizer, so their losses may not be comparable."


def _narrow_margins(run: History) -> Iterator[str]:
    """From the same numbers as the table. The baselines are squared errors, which free energy may not be."""
    valid = run.validation()
    error = valid.get("prediction_error")
    or_beta = "" if run.config.model.errors_at_output else ", or raise objective.beta"
    for name, baseline in BASELINES.items():
        if error is None or not (score := valid.get(name)) or (margin := 1 - error / score) >= LEAST_MARGIN:
            continue
        verdict, side = ("barely better", "below") if margin > 0 else ("no better", "above")
        yield (
            f"The layers of {run.name} do {verdict} than {baseline}: their prediction error of {format_cell(error)} is "
            f"{abs(margin):.2%} {side} its {format_cell(score)}. Train longer{or_beta}."
        )


def _add_curves(page: Page, curves: Curves) -> None:
    energy, schedule = list(curves.of_free_energy()), list(curves.of_schedule())
    learning = [*curves.of_task(), *energy]
    if learning:
        page.heading("Learning")
        if energy:
            page.paragraph(_HOW_TO_READ)
        if seeds := [f"{group.name}, {len(group.runs)} seeds" for group in curves.groups if len(group.runs) > 1]:
            page.paragraph(f"{_BANDS}{'; '.join(seeds)}.")
        page.figures(learning)
    if schedule:
        page.heading("Schedule and speed")
        page.figures(schedule)


def _add_tables(page: Page, runs: list[History]) -> None:
    page.heading("Details")
    final = all(run.summary for run in runs)
    metrics = [dict(run.validation()) for run in runs]
    matrices = [each.pop("confusion_matrix", None) for each in metrics]
    validation = _side_by_side(runs, metrics, "Final metrics" if final else "Latest metrics")
    confusion = [Table.of_confusion(**matrices[0])] if len(runs) == 1 and matrices[0] else []
    shown = "valid", "samples", "labels"
    facts = [{key: value for key, value in run.summary.items() if key not in shown} for run in runs]
    for table in validation, *confusion, *(_samples(run, named=len(runs) > 1) for run in runs):
        if table.rows:
            page.table(table)
    for table in _side_by_side(runs, facts, "Size, time and versions"), _settings(runs, "All settings"):
        if table.rows:
            page.table(table, folded=True)


def _samples(run: History, named: bool) -> Table:
    samples = run.summary.get("samples", [])
    columns = list(dict.fromkeys(column for sample in samples for column in sample))
    rows = [[as_cell(sample.get(column)) for column in columns] for sample in samples]
    return Table(columns, rows, f"Samples: {run.name}" if named else "Samples")


def _settings(runs: list[History], title: str, only_differences: bool = False) -> Table:
    settings = [{key: setting_text(value) for key, value in flatten(run.config).items()} for run in runs]
    if only_differences:
        keys = dict.fromkeys(key for each in settings for key in each)
        differing = [key for key in keys if key != "out" and len({each.get(key) for each in settings}) > 1]
        settings = [{key: each.get(key, "-") for key in differing} for each in settings]
    return _side_by_side(runs, settings, title)


def _side_by_side(runs: list[History], values: Sequence[Mapping[str, Any]], title: str) -> Table:
    """A column for each run, and a row for each name that any of them has."""
    columns = [flatten(each) for each in values]
    names = dict.fromkeys(name for column in columns for name in column)
    rows = [[name, *(as_cell(column.get(name)) for column in columns)] for name in names]
    return Table(["name", *([run.name for run in runs] if len(runs) > 1 else ["value"])], rows, title)
