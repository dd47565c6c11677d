"""report.html: the curves, final metrics, samples and settings of one run, or of several overlaid."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pcformer.config import flatten, setting_text
from pcformer.errors import require
from pcformer.report import free_energy, inference
from pcformer.report.figures import IMAGE_SUFFIXES, save_figure, save_figures
from pcformer.report.history import History, RunSource, read_histories, seed_groups
from pcformer.report.page import Page, check_plot_path
from pcformer.report.plots import Plot, View
from pcformer.report.run_figures import (
    MOST_GROUPS_IN_DETAIL,
    TASK_BASELINES,
    Against,
    Curves,
    capital,
    chosen_plots,
    other_plots,
    schedule_plots,
    task_plots,
)
from pcformer.report.table import Cell, Table, as_cell, with_output_named

GENERATOR = "pcformer report"
RELOAD_SECONDS = 60

_SMOOTHING = "Faint lines are the logged values, and bold ones their moving averages."
_BANDS = "Runs that differ only in their seed are drawn as their mean, in a band of one standard deviation: "


def write_report(
    runs: Sequence[RunSource],
    out: str | Path,
    figures: str | Path | None = None,
    figure_format: Literal["png", "pdf"] = "png",
    against: Against = "steps",
    labels: Sequence[str] | None = None,
    view: View | None = None,
) -> None:
    """Write the page to `out` or, if its name is an image's, the one figure that `view` chooses.

    A run is a run folder, which may be live, or a checkpoint or log of your own Trainer. Runs that differ only in
    their seed share a line, and `labels` name the lines in the order of their first runs.
    Into the folder `figures` goes each figure as PDF and CSV, and as PNG if that is the format.
    """
    check_plot_path(out := Path(out))
    page = curves_page(runs, against, labels, view)
    as_image = out.suffix.lower() in IMAGE_SUFFIXES
    require(not as_image or len(page.charts) == 1, f"{out} can hold one figure; choose it with --only or --metrics.")
    if figures is not None:
        save_figures(page.charts, Path(figures), png=figure_format == "png", flag="--figures")
    if as_image:
        save_figure(page.charts[0], out)
    else:
        page.write(out)


def curves_page(
    runs: Sequence[RunSource],
    against: Against = "steps",
    labels: Sequence[str] | None = None,
    view: View | None = None,
    live: bool = False,
) -> Page:
    """A `live` page has the browser reload it."""
    require(runs, "A report needs at least one run folder.")
    curves = Curves(seed_groups(read_histories(runs), labels), against)
    page = _opening(curves)
    page.generator, page.reload_seconds = GENERATOR, RELOAD_SECONDS if live else None
    page.private = any(run.summary.get("samples") for run in curves.runs)
    for warning in _warnings(curves.runs):
        page.warning(warning)
    _add_curves(page, curves, view or View())
    _add_tables(page, curves.runs)
    return page


def _opening(curves: Curves) -> Page:
    groups, runs = curves.groups, curves.runs
    if len(runs) == 1:
        page = Page(runs[0].name, _description(runs[0]))
        page.headline(_headline(runs[0]))
        return page
    colours = {run.name: place for place, group in enumerate(groups) for run in group.runs if len(groups) > 1}
    subtitle = "Curves alone give no verdict: pcformer compare tunes learning rates and pairs seeds."
    page = Page(f"{len(runs)} runs", subtitle, colours)
    renamed = any(run.name != run.folder_name for run in runs)
    names = [{"Run": run.name, "Folder": run.folder_name} if renamed else {"Run": run.name} for run in runs]
    page.table(Table.of_records([name | _headline(run) for name, run in zip(names, runs, strict=True)]))
    page.table(_settings(runs, "Settings that differ", only_differences=True))
    return page


def _description(run: History) -> str:
    if run.config is None:
        return ""
    model = run.config.model
    layers = "1 layer" if model.layers == 1 else f"{model.layers} layers"
    rule = " · learned by predictive coding" if run.config.learning.rule == "pc" else ""
    return f"{run.config.task} task · {model.kind} model · {layers} of width {model.width}{rule}"


def _headline(run: History) -> dict[str, Cell]:
    valid = run.validation()
    labels = {"loss": "Validation loss", "perplexity": "Perplexity"}
    labels |= {name: capital(run.label(name)) for name in run.task_metrics()}
    labels |= {key: capital(label) for key, label in TASK_BASELINES.values()} | {"free_energy": "Free energy"}
    figures = {label: valid[name] for name, label in labels.items() if valid.get(name) is not None}
    if valid.get("mean_baseline") and valid.get("prediction_error") is not None:
        figures["Variance explained"] = 1 - valid["prediction_error"] / valid["mean_baseline"]
    size = {"Parameters": run.summary["parameters"]["total"]} if "parameters" in run.summary else {}
    return figures | {"Steps": run.step} | size


def _warnings(runs: list[History]) -> Iterator[str]:
    for run in runs:
        if not run.summary and run.step < run.planned_steps:
            yield f"{run.name} has not finished: it has logged {run.step:,} of {run.planned_steps:,} steps."
        if run.divergence:
            yield f"{run.name} diverged. {run.divergence}"
        yield from inference.divergences(run)
        yield from free_energy.narrow_margin(run)
    # The hashes are of the text. Another tokenizer shows in how many tokens it made of that.
    measured = [(run.summary.get("data_hashes"), run.validation().get("tokens")) for run in runs if run.summary]
    if any(other != measured[0] for other in measured):
        yield "These runs differ in their data or tokenizer, so their losses may not be comparable."


def _add_curves(page: Page, curves: Curves, view: View) -> None:
    regimes = [*filter(None, map(inference.regime, curves.runs))]
    energy = [*free_energy.free_energy_plots(curves)]
    learning = [*task_plots(curves), *energy]
    sections = [
        ("Chosen metrics", [], [*chosen_plots(curves, view.metrics)]),
        ("Learning", [*_notes(curves, learning, bool(energy))], learning),
        ("Inference by predictive coding", [*regimes, inference.HOW_TO_READ], [*inference.inference_plots(curves)]),
        ("Schedule and speed", [], [*schedule_plots(curves)]),
    ]
    usual = [plot for *_, plots in sections for plot in plots]
    sections.append(("Other metrics", [], others := [*other_plots(curves, usual)]))
    chosen = {plot.name: plot for plot in view.select(usual + others)}
    for heading, paragraphs, plots in sections:
        if charts := [view.draw(chosen[plot.name]) for plot in plots if plot.name in chosen]:
            page.heading(heading)
            for paragraph in paragraphs:
                page.paragraph(paragraph)
            page.figures(charts)


def _notes(curves: Curves, plots: Sequence[Plot], with_free_energy: bool) -> Iterator[str]:
    if with_free_energy:
        yield free_energy.HOW_TO_READ
    if any(line.smooth for plot in plots for line in plot.series):
        yield _SMOOTHING
    if seeds := [f"{group.name}, {len(group.runs)} seeds" for group in curves.groups if len(group.runs) > 1]:
        yield f"{_BANDS}{'; '.join(seeds)}."
    if len(curves.groups) > MOST_GROUPS_IN_DETAIL:
        yield f"At most {MOST_GROUPS_IN_DETAIL} runs get figures by layer; name fewer runs to see those of the others."


def _add_tables(page: Page, runs: list[History]) -> None:
    page.heading("Details")
    final = all(run.summary for run in runs)
    metrics = [with_output_named(run.validation()) if run.errors_at_output else dict(run.validation()) for run in runs]
    matrices = [each.pop("confusion_matrix", None) for each in metrics]
    page.table(_side_by_side(runs, metrics, "Final metrics, on validation data" if final else "The latest validation"))
    if len(runs) == 1 and matrices[0]:
        page.table(Table.of_confusion(**matrices[0]))
    for run in runs:
        page.table(_samples(run, named=len(runs) > 1))
    shown = "valid", "samples", "labels"
    facts = [{key: value for key, value in run.summary.items() if key not in shown} for run in runs]
    page.table(_side_by_side(runs, facts, "Size, time and versions"), folded=True)
    page.table(_settings(runs, "All settings"), folded=True)


def _samples(run: History, named: bool) -> Table:
    samples = run.summary.get("samples", [])
    columns = list(dict.fromkeys(column for sample in samples for column in sample))
    rows = [[as_cell(sample.get(column)) for column in columns] for sample in samples]
    return Table(columns, rows, f"Samples: {run.name}" if named else "Samples")


def _settings(runs: list[History], title: str, only_differences: bool = False) -> Table:
    known = [run for run in runs if run.config is not None]
    settings = [{key: setting_text(value) for key, value in flatten(run.config or {}).items()} for run in known]
    if only_differences:
        keys = dict.fromkeys(key for each in settings for key in each)
        differing = [key for key in keys if key != "out" and len({each.get(key) for each in settings}) > 1]
        settings = [{key: each.get(key, "-") for key in differing} for each in settings]
    return _side_by_side(known, settings, title)


def _side_by_side(runs: list[History], values: Sequence[Mapping[str, Any]], title: str) -> Table:
    """A column for each run, and a row for each name that any of them has."""
    columns = [flatten(each) for each in values]
    names = dict.fromkeys(name for column in columns for name in column)
    rows = [[name, *(as_cell(column.get(name)) for column in columns)] for name in names]
    return Table(["name", *([run.name for run in runs] if len(runs) > 1 else ["value"])], rows, title)
