"""The results as tables, sentences and a page. A model with several seeds is shown by their mean."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure

from pcformer.experiments.inputs import without_folders
from pcformer.report.figures import Series, lines, save_figures
from pcformer.report.page import Page, Span
from pcformer.report.results import FIGURES, write_results
from pcformer.report.table import Table, format_cell
from pcformer.robustness.attacks import WORST_CASE
from pcformer.robustness.options import MODEL_OPTIONS, PATH_OPTIONS
from pcformer.robustness.results import Results, VictimResults, mean_over_seeds
from pcformer.robustness.victims.base import Attempt
from pcformer.robustness.words import WordSpans, differences
from pcformer.runs.files import to_json, write_text

Row = Mapping[str, Any]
FILES = PAGE, SUMMARY, CSV, LATEX, TEXTS = (
    *(f"robustness.{suffix}" for suffix in ("html", "json", "csv", "tex")),
    "adversarial.jsonl",
)
EXAMPLES_IN_VIEW = 2
EXAMPLES_ON_PAGE = 3000
"""Beyond this a browser slows down. adversarial.jsonl has them all."""
RESULTS_OF_CHECKS = {True: "passed", False: "FAILED", None: "not run"}
VALIDITY = {True: "valid", False: "not valid: the meaning may have changed", None: "validity not judged"}


def write_files(results: Results) -> None:
    """The page and the changed texts quote the data, so only their owner may read them."""
    folder, filled = results.folder, [table for table in tables(results) if table.rows]
    write_results(folder, {SUMMARY: results.summary, CSV: Table.of_records(_attack_rows(results)), LATEX: filled})
    write_text(folder / TEXTS, "".join(f"{to_json(row)}\n" for row in results.adversarial_rows()), private=True)
    page = _page(results)
    write_text(folder / PAGE, page.html(), private=True)
    save_figures(page.charts, folder / FIGURES, adopt=True)


def tables(results: Results) -> list[Table]:
    """The headline comes last, where a terminal leaves it in view."""
    details = _attack_table, _detection_table, _difference_table, _certified_table, _headline_table
    return [table(results) for table in details]


def notes(results: Results) -> list[str]:
    """The signatures, each model against its baseline in the worst case, and the count of checks."""
    counts = Counter(check.passed for run in results.runs for check in run.checks)
    unrun = f"; {counts[None]} had nothing to test and were not run" if counts[None] else ""
    return [
        *_signatures(results),
        "",
        *_verdicts(results),
        f"{counts[True]} of {counts[True] + counts[False]} checks passed{unrun}.",
    ]


def _signatures(results: Results) -> list[str]:
    return list(dict.fromkeys(signature for run in results.runs for signature in run.signatures.values()))


def _attack_rows(results: Results) -> list[Row]:
    """For each run: its clean metrics, its worst cases, and each attack at each budget."""
    rows: list[Row] = []
    for run in results.summary["runs"]:
        clean = {name.removeprefix("clean_"): value for name, value in run.items() if name.startswith("clean_")}
        for metrics in {"name": "clean", "budget": None} | clean, *run["worst_case"], *run["attacks"]:
            rest = {name: value for name, value in metrics.items() if name != "name"}
            rows.append({"run": run["name"], "model": run["model"], "attack": metrics["name"]} | rest)
    return rows


def _by_model(rows: Iterable[Row], keys: Sequence[str]) -> list[Row]:
    """Group the rows by model and by these keys, and average each group over its seeds."""
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in keys), row["model"]].append(row)

    order, names = list(dict.fromkeys(shared for shared, _ in groups)), ("run", "model", "signature", *keys)
    return [
        dict(zip(keys, shared, strict=True))
        | {"model": model}
        | mean_over_seeds([{name: row[name] for name in row if name not in names} for row in group])
        for (shared, model), group in sorted(groups.items(), key=lambda item: order.index(item[0][0]))
    ]


def _per_seed(results: Results, key: str) -> Iterator[Row]:
    return ({"model": run["model"]} | row for run in results.summary["runs"] for row in run[key])


def _headline_table(results: Results) -> Table:
    """A row for each model, and a column for each text attack."""
    measure, budget, rows = results.measure, results.options.headline, defaultdict[str, dict](dict)

    def with_interval(row: Row, name: str) -> str | None:
        value, low, high = (row[f"{name}{end}"] for end in ("", "_low", "_high"))
        return format_cell(value) if low is None else f"{value:.3f} ({low:.2f}, {high:.2f})"

    for row in _by_model(_attack_rows(results), ["attack", "budget"]):
        cells = rows[row["model"]]
        if row["attack"] == "clean":
            cells |= {"model": row["model"], f"clean {measure.headline}": row[measure.headline]}
        elif (row["attack"], row["budget"]) == (WORST_CASE, budget):
            cells[WORST_CASE] = with_interval(row, measure.metric)
            if row.get("valid_success_rate") is not None:
                cells["valid"] = with_interval(row, "valid_success_rate")
        elif row["budget"] == budget and row["attack"] != "pgd":
            cells[row["attack"]] = row[measure.metric]
    examples = results.summary["examples"]
    title = f"The {measure.description} at budget {budget:g}, on {examples:,} examples, with 95% intervals"
    if any(len(runs) > 1 for runs in results.models.values()):
        title += " over examples and seeds"
    return Table.of_records(list(rows.values()), title=title)


def _attack_table(results: Results) -> Table:
    """Only the metric that models are compared on has its interval here. The files have all."""
    ends = {f"{results.measure.metric}_{end}": end for end in ("low", "high")}
    rows = []
    for row in _by_model(_attack_rows(results), ["attack", "budget"]):
        shown = [name for name in row if name in ends or not name.endswith(("_low", "_high"))]
        rows.append({ends.get(name, name): row[name] for name in shown})
    return _shown(rows, results, f"Attacks on {results.summary['examples']:,} examples")


def _difference_table(results: Results) -> Table:
    hidden = "metric", "relative_low", "relative_high"
    rows = [{key: value for key, value in row.items() if key not in hidden} for row in results.summary["differences"]]
    return _shown(rows, results, f"The {results.measure.description}, minus the baseline's, with 95% intervals")


def _detection_table(results: Results) -> Table:
    rows = _by_model(_per_seed(results, "detection"), ["attack", "budget", "signal"])
    return _shown(rows, results, "Detection (AUROC)")


def _certified_table(results: Results) -> Table:
    rows = _by_model(_per_seed(results, "certified"), ["words"])
    return Table.of_records(rows, title="Certified accuracy against any replacement of so many words")


def _check_table(results: Results) -> Table:
    rows = [
        [run.victim.name, check.name, RESULTS_OF_CHECKS[check.passed], check.detail]
        for run in results.runs
        for check in run.checks
    ]
    return Table(["run", "check", "result", "detail"], rows, "Checks")


def _shown(rows: Sequence[Row], results: Results, title: str) -> Table:
    """Budgets are shown as they were typed. A lone model needs no column, and nor does what was not measured."""
    filled = {name for row in rows for name, value in row.items() if value is not None} | {"budget"}
    filled -= {"model"} if len(results.models) == 1 else set()
    typed = ({**row, "budget": "" if row["budget"] is None else f"{row['budget']:g}"} for row in rows)
    return Table.of_records([{name: row[name] for name in row if name in filled} for row in typed], title=title)


def _verdicts(results: Results) -> Iterator[str]:
    for row in results.summary["differences"]:
        if (row["attack"], row["budget"]) != (WORST_CASE, results.options.headline) or row["low"] is None:
            continue
        seeds = min(len(results.models[row[side]]) for side in ("variant", "baseline"))
        relative = "" if row["relative"] is None else f" That is a relative change of {row['relative']:+.0%}."
        scope = f"examples and {seeds} seeds" if seeds > 1 else "examples; another training seed may differ"
        yield (
            f"{row['variant']} against {row['baseline']}: {row['verdict']}. In the worst case at budget "
            f"{row['budget']:g}, the {results.measure.description} differs by {row['mean']:+.3f} "
            f"(95% interval {row['low']:+.3f} to {row['high']:+.3f}, over {scope}).{relative}"
        )


def _page(results: Results) -> Page:
    summary, models = results.summary, results.models
    attacks, detection, compared, certified, headline = tables(results)
    names = ", ".join(name if len(runs) == 1 else f"{name} ({len(runs)} seeds)" for name, runs in models.items())
    subtitle = f"{names}: {summary['task']}, {summary['examples']:,} examples"
    page = Page("Adversarial robustness", subtitle, _colours(results))

    def add_by_model(table: Table, folded: bool) -> None:
        for part in _for_each_model(table) if len(models) > 1 else [table]:
            page.table(part, folded=folded)

    for warning in summary["warnings"]:
        page.warning(warning)
    page.table(headline)
    page.table(certified)
    for verdict in _verdicts(results):
        page.paragraph(verdict)
    page.heading("Damage by budget")
    page.paragraph(
        "Lower is more robust. The worst case takes, for each example, the worst of all text attacks. "
        "pgd stands apart, since no text produces its embeddings. In a figure, a band spans the seeds."
    )
    page.figures(_curves(results))
    add_by_model(attacks, folded=len(results.options.shares) > 1)
    page.table(compared, folded=True)
    page.heading("Checks and detection")
    page.paragraph("A model that fails a check may be masking its gradients: do not trust its figures.")
    page.table(_check_table(results), folded=len(results.runs) > 1)
    add_by_model(detection, folded=len(models) > 1)
    for runs in models.values():
        _add_examples(page, runs[0], results)
    page.heading("Signatures and options")
    page.table(Table(["signature"], [[signature] for signature in _signatures(results)]))
    options = without_folders(summary["options"], [*PATH_OPTIONS, *MODEL_OPTIONS, "nltk_data"])
    page.table(Table.of_figures(options), folded=True)
    return page


def _colours(results: Results) -> dict[str, int]:
    """Each model's and each run's index in the palette. The order is that of the command, and so that of `compare`."""
    models = {name: index for index, name in enumerate(dict.fromkeys(run.victim.model for run in results.runs))}
    return {run.victim.name: models[run.victim.model] for run in results.runs} | models


def _for_each_model(table: Table) -> list[Table]:
    """A published model's name is too long for a column of the page."""
    rows = defaultdict(list)
    for record in table.records():
        rows[record.pop("model")].append(record)
    return [Table.of_records(own, title=f"{table.title}: {model}") for model, own in rows.items()]


def _curves(results: Results) -> Iterator[Figure]:
    """One for each attack. A protocol has a single budget, and so no curve."""
    curves = defaultdict[str, set[float]](set)
    for name, budget, _ in (trial for run in results.runs for trial in run.every_trial):
        curves[name] |= {budget} if budget else set()
    for name, budgets in curves.items():
        if len(budgets) > bool(results.options.protocol):
            attacked = [model for model in results.models if results.trials(model, name, max(budgets))]
            series = [_series(results, model, name, sorted(budgets)) for model in attacked]
            unit = "each embedding's norm" if name == "pgd" else "words"
            yield lines(series, title=name, x_label=f"share of {unit}", y_label=results.measure.description)


def _series(results: Results, model: str, name: str, budgets: list[float]) -> Series:
    sums = [results.harms(model, name, budget).sum(1) for budget in budgets]
    by_seed = [[0.0], *([harm / weight for harm, weight in seeds if weight] or [float("nan")] for seeds in sums)]
    band = ([min(one) for one in by_seed], [max(one) for one in by_seed]) if len(results.models[model]) > 1 else None
    label, colour = model if len(results.models) > 1 else "", _colours(results)[model]
    return Series(label, [0, *budgets], list(map(fmean, by_seed)), band=band, markers=True, colour=colour)


def _add_examples(page: Page, run: VictimResults, results: Results) -> None:
    """For each attack, the texts that it changed at the headline budget: first those that did harm."""
    measure, trials = results.measure, [one for one in run.trials if one.budget in (None, results.options.headline)]
    room = max(EXAMPLES_IN_VIEW, EXAMPLES_ON_PAGE // max(1, len(trials) * len(results.models)))
    page.heading(f"Examples against {run.victim.name}")
    page.paragraph(
        "Read them: an edit that changes the meaning also counts as a success. All are in adversarial.jsonl."
    )
    for name, _, attempts in trials:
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
