"""report.html: the curves, final metrics, samples and settings of one run, or of several overlaid."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from matplotlib.figure import Figure

from pcformer.config import flatten, setting_text
from pcformer.errors import require
from pcformer.report.figures import Series, lines, save_figure, scatter
from pcformer.report.history import History, read_histories
from pcformer.report.page import Page, check_page_path
from pcformer.report.table import Cell, Table, as_cell
from pcformer.runs.folder import RunFolder

Metrics = Iterator[tuple[str, Figure]]
Runs = Sequence[History]

BASELINES = {"valid/mean_baseline": "predicting the mean", "valid/copy_baseline": "copying the last"}
MOST_RUNS_SHOWN_BY_LAYER = 4

_SCHEDULED = "beta", "teacher_forcing", "lr"


def task_figures(runs: Runs) -> Metrics:
    unit = "loss" if runs[0].config.task == "frames" else "nats"
    if len(runs) == 1:
        both = _of_one(runs[0], {"train/task_loss": "training", "valid/loss": "validation"})
        yield from _chart("loss", "Task loss", both, y_label=unit)
    else:
        yield from _chart("loss", "Training task loss", _of_each(runs, "train/task_loss"), y_label=unit)
        yield from _chart("valid_loss", "Validation loss", _of_each(runs, "valid/loss"), y_label=unit)
    yield from _chart("bleu", "Validation BLEU (greedy, on a sample)", _of_each(runs, "valid/bleu"))
    yield from _chart("accuracy", "Validation accuracy", _of_each(runs, "valid/accuracy"))


def free_energy_figures(runs: Runs) -> Metrics:
    if len(runs) == 1:
        labels = {"train/free_energy": "training", "valid/free_energy": "validation"} | BASELINES
        if runs[0].config.model.predictive.precision:  # Only this is on the baselines' scale.
            labels["valid/prediction_error"] = "validation squared error"
        yield from _chart("free_energy", "Free energy", _of_one(runs[0], labels))
    else:
        yield from _chart("free_energy", "Training free energy", _of_each(runs, "train/free_energy"))
        validation = _of_each(runs, "valid/free_energy") + _better_baselines(runs)
        yield from _chart("valid_free_energy", "Validation free energy (dashed: best baseline)", validation)
    yield from _layer_figures(runs)
    yield from _free_energy_against_loss(runs)


def schedule_figures(runs: Runs) -> Metrics:
    betas = zip(_of_each(runs, "beta"), runs, strict=True)
    weighing = [beta for beta, run in betas if run.config.model.kind == "predictive"]
    yield from _chart("beta", "Beta, the weight of free energy", weighing)
    lowest = min(stage.teacher_forcing for run in runs for stage in run.config.curriculum.stages)
    ratios = _of_each(runs, "teacher_forcing")
    yield from _chart("teacher_forcing", "Teacher forcing", ratios, y_range=(lowest - 0.05, 1.009))
    yield from _chart("lr", "Learning rate", _of_each(runs, "lr"))
    yield from _chart("grad_norm", "Gradient norm", _of_each(runs, "grad_norm"), log_y=True)
    yield from _chart("tokens_per_second", "Tokens per second", _of_each(runs, "tokens_per_second"))
    yield from _chart("flops_share", "Share of the GPU's peak FLOPs", _of_each(runs, "flops_share"))


def _layer_figures(runs: Runs) -> Metrics:
    layered = {number: run for number, run in enumerate(runs, 1) if run.layer_keys("train")}
    for number, run in islice(layered.items(), MOST_RUNS_SHOWN_BY_LAYER):
        series = _of_one(run, {key: f"layer {layer}" for layer, key in enumerate(run.layer_keys("train"))})
        suffix, whose = ("", "") if len(runs) == 1 else (f"_{number}", f": {run.name}")
        yield from _chart(f"free_energy_by_layer{suffix}", f"Free energy by layer{whose}", series, ordered=True)
    if len(layered) > 1:
        depths = [[run.last(key) for key in run.layer_keys("valid")] for run in runs]
        series = [
            Series(run.name, range(len(values)), values, markers=True, colour=place)
            for place, (run, values) in enumerate(zip(runs, depths, strict=True))
        ]
        yield from _chart("free_energy_by_depth", "Free energy at the last validation", series, x_label="layer")


def _free_energy_against_loss(runs: Runs) -> Metrics:
    series = []
    for place, run in enumerate(runs):
        energy, loss = run.curves.get("valid/free_energy", {}), run.curves.get("valid/loss", {})
        label = run.name if len(runs) > 1 else ""
        series.append(Series(label, list(energy.values()), [loss.get(step) for step in energy], colour=place))
    if drawn := _with_points(series):
        title = "Free energy against validation loss"
        yield "free_energy_against_loss", scatter(drawn, title=title, x_label="validation free energy", y_label="loss")


def _better_baselines(runs: Runs) -> list[Series]:
    series = []
    for place, run in enumerate(runs):
        steps = list(run.curves.get("valid/free_energy", {}))
        scores = ([run.curves.get(key, {}).get(step) for key in BASELINES] for step in steps)
        best = [min((score for score in pair if score is not None), default=None) for pair in scores]
        series.append(Series("", steps, best, dashed=True, colour=place))
    return series


def _of_one(run: History, labels: dict[str, str]) -> list[Series]:
    return [_series(run, key, label, place) for place, (key, label) in enumerate(labels.items())]


def _of_each(runs: Runs, key: str) -> list[Series]:
    return [_series(run, key, run.name if len(runs) > 1 else "", place) for place, run in enumerate(runs)]


def _series(run: History, key: str, label: str, colour: int) -> Series:
    curve = run.curves.get(key, {})
    series = Series(label, list(curve), list(curve.values()), colour=colour)
    if key in BASELINES:
        return replace(series, dashed=True)
    if key.startswith("valid/"):
        return replace(series, markers=True)
    return replace(series, smooth=key not in _SCHEDULED)


def _with_points(series: list[Series]) -> list[Series]:
    return [each for each in series if any(value is not None for value in each.y)]


def _chart(name: str, title: str, series: list[Series], x_label: str = "step", **options: Any) -> Metrics:
    if drawn := _with_points(series):
        yield name, lines(drawn, title=title, x_label=x_label, **options)


_HEADLINE = {
    "loss": "Validation loss",
    "perplexity": "Perplexity",
    "bleu": "BLEU",
    "accuracy": "Accuracy",
    "mse": "Squared error",
    "free_energy": "Free energy",
}
_HOW_TO_READ = (
    "Free energy is each layer's squared error in predicting what it observes next; predicting zero scores 1. The "
    "predictors have learned something once validation free energy is below the dashed baselines. Faint lines are "
    "the logged values, and bold ones their moving averages."
)


def write_report(
    runs: Sequence[RunFolder], out: Path, figures: Path | None = None, figure_format: Literal["png", "pdf"] = "png"
) -> None:
    """Write the page to `out` and, if `figures` names a folder, each figure to a file there. Runs may be live."""
    require(runs, "A report needs at least one run folder.")
    check_page_path(out)
    histories = read_histories(runs)
    page = _opening(histories)
    drawn = _add_curves(page, histories)
    _add_tables(page, histories)
    page.write(out)
    if figures is not None:
        for name, figure in drawn.items():
            save_figure(figure, figures / f"{name}.{figure_format}")


def _opening(runs: list[History]) -> Page:
    if len(runs) == 1:
        (run,) = runs
        model = run.config.model
        shape = f"{model.layers} layer{'s' * (model.layers > 1)} of width {model.width}"
        page = Page(run.name, f"{run.config.task} · {model.kind} · {shape}")
        page.headline(_headline(run))
    else:
        page = Page(f"{len(runs)} runs", "Curves alone give no verdict: pcformer compare tunes rates and pairs seeds.")
        page.table(_overview(runs))
        differences = _settings(runs, "Settings that differ", only_differences=True)
        if differences.rows:
            page.table(differences)
    for warning in _warnings(runs):
        page.warning(warning)
    return page


def _headline(run: History) -> dict[str, Cell]:
    valid = run.validation()
    figures = {label: valid[key] for key, label in _HEADLINE.items() if key in valid} | {"Steps": run.step}
    if run.config.model.kind != "predictive":
        figures.pop(_HEADLINE["free_energy"], None)
    if "parameters" in run.summary:
        figures["Parameters"] = run.summary["parameters"]["total"]
    return figures


def _overview(runs: list[History]) -> Table:
    headlines = [_headline(run) for run in runs]
    names = [name for name in (*_HEADLINE.values(), "Steps", "Parameters") if any(name in each for each in headlines)]
    rows = [[run.name, *map(headline.get, names)] for run, headline in zip(runs, headlines, strict=True)]
    return Table(["Run", *names], rows)


def _warnings(runs: list[History]) -> Iterator[str]:
    for run in runs:
        if not run.summary:
            yield f"{run.name} has not finished: it has logged {run.step:,} of {run.config.train.steps:,} steps."
        if run.divergence:
            yield f"{run.name} diverged. {run.divergence}"
        if unbeaten := _unbeaten_baselines(run):
            yield (
                f"At its last validation, the layers of {run.name} did no better than {' or '.join(unbeaten)}. "
                "Train longer, or raise objective.beta."
            )
    # The hashes are of the text. Another tokenizer shows in how many tokens it made of that.
    measured = [(run.summary.get("data_hashes"), run.validation().get("tokens")) for run in runs if run.summary]
    if any(other != measured[0] for other in measured):
        yield "These runs differ in their data or tokenizer, so their losses may not be comparable."


def _unbeaten_baselines(run: History) -> list[str]:
    """They are squared errors, which free energy with `precision` is not."""
    error = run.last("valid/prediction_error")
    scores = {name: run.last(key) for key, name in BASELINES.items()}
    return [name for name, score in scores.items() if error is not None and score is not None and error >= score]


def _add_curves(page: Page, runs: list[History]) -> dict[str, Figure]:
    learning = dict([*task_figures(runs), *free_energy_figures(runs)])
    schedule = dict(schedule_figures(runs))
    if learning:
        page.heading("Learning")
        if "free_energy" in learning:
            page.paragraph(_HOW_TO_READ)
        page.figures(learning.values())
    if schedule:
        page.heading("Schedule and speed")
        page.figures(schedule.values())
    return learning | schedule


def _add_tables(page: Page, runs: list[History]) -> None:
    page.heading("Details")
    final = all(run.summary for run in runs)
    validation = _side_by_side(runs, [run.validation() for run in runs], "Final figures" if final else "Latest figures")
    facts = [{key: value for key, value in run.summary.items() if key not in ("valid", "samples")} for run in runs]
    for table in validation, *(_samples(run, named=len(runs) > 1) for run in runs):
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
        differing = [key for key in settings[0] if key != "out" and len({each[key] for each in settings}) > 1]
        settings = [{key: each[key] for key in differing} for each in settings]
    return _side_by_side(runs, settings, title)


def _side_by_side(runs: list[History], values: Sequence[Mapping[str, Any]], title: str) -> Table:
    """A column for each run, and a row for each name that any of them has."""
    columns = [flatten(each) for each in values]
    names = dict.fromkeys(name for column in columns for name in column)
    rows = [[name, *(as_cell(column.get(name)) for column in columns)] for name in names]
    return Table(["name", *([run.name for run in runs] if len(runs) > 1 else ["value"])], rows, title)
