"""The results as files and as a page. A model with several seeds is shown by their mean."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import fmean

from matplotlib.figure import Figure

from pcformer.experiments.inputs import without_folders
from pcformer.report.figures import Series, lines, save_figures
from pcformer.report.page import Page, Span
from pcformer.report.results import FIGURES, write_results
from pcformer.report.table import Table
from pcformer.robustness.options import MODEL_OPTIONS, PATH_OPTIONS
from pcformer.robustness.results import Results, VictimResults
from pcformer.robustness.tables import (
    attack_rows,
    budget_table,
    certified_table,
    check_table,
    detection_table,
    difference_table,
    is_headline,
    label,
    paper_table,
    title_of,
    verdicts,
)
from pcformer.robustness.victims.base import Attempt
from pcformer.robustness.words import WordSpans, differences
from pcformer.runs.files import to_json, write_text

FILES = PAGE, SUMMARY, CSV, LATEX, TEXTS = (
    *(f"robustness.{suffix}" for suffix in ("html", "json", "csv", "tex")),
    "adversarial.jsonl",
)
EXAMPLES_IN_VIEW = 2
EXAMPLES_ON_PAGE = 3000
"""Beyond this a browser slows down. adversarial.jsonl has them all."""
UNITS = {"words": "share of words", "edits": "character edits", "radius": "share of each embedding's norm"}
VALIDITY = {True: "valid", False: "not valid: the meaning may have changed", None: "validity not judged"}


def write_files(results: Results) -> None:
    """The page and the changed texts quote the data, so only their owner may read them."""
    folder = results.folder
    write_results(
        folder, {SUMMARY: results.summary, CSV: Table.of_records(attack_rows(results)), LATEX: tables(results)}
    )
    write_text(folder / TEXTS, "".join(f"{to_json(row)}\n" for row in results.adversarial_rows()), private=True)
    page = _page(results)
    write_text(folder / PAGE, page.html(), private=True)
    save_figures(page.charts, folder / FIGURES, adopt=True)


def tables(results: Results) -> list[Table]:
    """The table for a paper, and that of the certificates if a defence gives any."""
    return [table for table in (paper_table(results), certified_table(results)) if table.rows]


def notes(results: Results) -> list[str]:
    """The count of checks, and the signatures."""
    return [_checks_passed(results), "", "Signatures:", *_signatures(results)]


def _checks_passed(results: Results) -> str:
    if results.options.skip_checks:
        return "The checks were skipped."
    counts = Counter(check.passed for run in results.runs for check in run.checks)
    unrun = f"; {counts[None]} had nothing to test and were not run" if counts[None] else ""
    return f"{counts[True]} of {counts[True] + counts[False]} checks passed{unrun}."


def _signatures(results: Results) -> list[str]:
    return list(dict.fromkeys(signature for run in results.runs for signature in run.signatures.values()))


def _page(results: Results) -> Page:
    summary, models, paper = results.summary, results.models, paper_table(results)
    names = ", ".join(name if len(runs) == 1 else f"{name} ({len(runs)} seeds)" for name, runs in models.items())
    subtitle = f"{names}: {summary['task']}, {summary['examples']:,} examples"
    page = Page("Adversarial robustness", subtitle, _colours(results))
    for verdict in verdicts(results):
        (page.verdict if verdict.startswith("Verdict") else page.paragraph)(verdict)
    page.table(paper)
    page.paragraph(" ".join(paper.notes))
    page.table(certified_table(results))
    for warning in summary["warnings"]:
        page.warning(warning)
    page.heading("Damage by budget")
    page.paragraph("Lower is more robust. Where a figure has a band, it spans the seeds.")
    page.figures(_curves(results))
    page.table(budget_table(results), folded=True)
    page.table(difference_table(results), folded=True)
    page.heading("Checks and detection")
    page.paragraph(_checks_passed(results))
    if failed := any(check.passed is False for run in results.runs for check in run.checks):
        page.paragraph("A failed check means that the figures may overstate the model's robustness.")
    page.table(check_table(results), folded=not failed)
    page.table(detection_table(results), folded=True)
    for runs in models.values():
        _add_examples(page, runs[0], results)
    page.heading("Signatures and options")
    page.table(Table(["signature"], [[signature] for signature in _signatures(results)]))
    options = without_folders(summary["options"], [*PATH_OPTIONS, *MODEL_OPTIONS, "nltk_data"])
    page.table(Table.of_figures(options, "Options"), folded=True)
    return page


def _colours(results: Results) -> dict[str, int]:
    """Each model's and each run's index in the palette. The order is that of the command, and so that of `compare`."""
    models = {name: index for index, name in enumerate(dict.fromkeys(run.victim.model for run in results.runs))}
    return {run.victim.name: models[run.victim.model] for run in results.runs} | models


def _curves(results: Results) -> Iterator[Figure]:
    """One for each attack that was run at several budgets."""
    curves = defaultdict[tuple[str, str], set[float]](set)
    for trial in (trial for run in results.runs for trial in run.every_trial):
        curves[trial.name, trial.unit] |= {trial.budget} if trial.budget else set()
    for (name, unit), budgets in curves.items():
        if len(budgets) > 1:
            attacked = [model for model in results.models if results.trials(model, name, max(budgets))]
            series = [_series(results, model, name, sorted(budgets)) for model in attacked]
            yield lines(series, title=title_of(name), x_label=UNITS[unit], y_label=results.measure.description)


def _series(results: Results, model: str, name: str, budgets: list[float]) -> Series:
    sums = [results.harms(model, name, budget).sum(1) for budget in budgets]
    by_seed = [[0.0], *([harm / weight for harm, weight in seeds if weight] or [float("nan")] for seeds in sums)]
    band = ([min(one) for one in by_seed], [max(one) for one in by_seed]) if len(results.models[model]) > 1 else None
    legend, colour = model if len(results.models) > 1 else "", _colours(results)[model]
    return Series(legend, [0, *budgets], list(map(fmean, by_seed)), band=band, markers=True, colour=colour)


def _add_examples(page: Page, run: VictimResults, results: Results) -> None:
    """For each attack, the texts that it changed at the headline budget: first those that did harm."""
    measure, trials = results.measure, [one for one in run.trials if is_headline(one, results.options)]
    room = max(EXAMPLES_IN_VIEW, EXAMPLES_ON_PAGE // max(1, len(trials) * len(results.models)))
    page.heading(f"Examples against {run.victim.name}")
    page.paragraph(
        "Read them: an edit that changes the meaning also counts as a success. All are in adversarial.jsonl."
    )
    for attack, budget, attempts, unit in trials:
        name = label(attack, budget, unit)
        changed = [one for one in attempts if one.clean and one.clean.text != one.attacked.text]
        changed.sort(key=lambda attempt: measure.harms([attempt])[0, 0] <= 0)
        marked = [list(_marked(attempt, measure.answer)) for attempt in changed[:room]]
        for spans in marked[:EXAMPLES_IN_VIEW]:
            page.passage(spans, name)
        if rest := marked[EXAMPLES_IN_VIEW:]:
            title = f"{name}: {len(rest):,} more of the {len(changed):,} changed texts"
            page.passage([span for spans in rest for span in (*spans, Span("\n\n"))], title, folded=True)


def _marked(attempt: Attempt, answer_name: str) -> Iterator[Span]:
    answer, clean, attacked = attempt
    assert clean is not None
    before, after = WordSpans(clean.text), WordSpans(attacked.text)

    def text(words: WordSpans, positions: range) -> str:
        return "".join((words.gaps[at] if at > positions.start else "") + words.words[at] for at in positions)

    for tag, old, new in differences(clean.text, attacked.text):
        yield Span(before.gaps[old.start] if old else after.gaps[new.start])
        if old:
            yield Span(text(before, old), edit=None if tag == "equal" else "deleted")
        if new and tag != "equal":
            yield Span(text(after, new), edit="inserted")
    yield Span(f"\n{answer_name}: {' '.join(answer.split())}")
    if clean.output or attacked.output:
        yield Span(f"\noutput: {clean.output} \u2192 {attacked.output}")
    else:
        yield Span(f"\nbits: {-clean.quality:.1f} \u2192 {-attacked.quality:.1f}")
    if attacked.quality < clean.quality:
        yield Span(f" ({VALIDITY[attacked.valid]})")
