"""The results as tables with plain headings, and as sentences. A model with several seeds is shown by their mean."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pcformer.console import printable
from pcformer.report.table import Table
from pcformer.robustness.attacks import WORST_CASE, Trial
from pcformer.robustness.options import Options
from pcformer.robustness.results import VERDICTS, Results, mean_over_seeds, metrics_of
from pcformer.robustness.victims.base import TaskMetrics

Row = Mapping[str, Any]

RESULTS_OF_CHECKS = {True: "passed", False: "FAILED", None: "not run"}
_TITLES = "DeepWordBug", "TextBugger", "TextFooler", "PWWS", "BERT-Attack", "HotFlip", "PGD"
_TEXT_COLUMNS = "Attack", "Budget", "Model", "Baseline", "Signal", "Verdict"


class _Format(NamedTuple):
    """How a metric is shown."""

    heading: str
    is_share: bool
    decimals: int = 1

    def number(self, value: float | None, sign: str = "") -> str | None:
        return None if value is None else f"{value * (100 if self.is_share else 1):{sign},.{self.decimals}f}"

    def interval(self, low: float | None, high: float | None, sign: str = "") -> str | None:
        return None if low is None else f"{self.number(low, sign)} to {self.number(high, sign)}"

    def in_words(self, value: float | None) -> str:
        return "-" if value is None else f"{self.number(value)}{'%' if self.is_share else ''}"


_FORMATS = {
    "accuracy": _Format("accuracy", True),
    "success_rate": _Format("success", True),
    "valid_success_rate": _Format("valid success", True),
    "bits_per_byte": _Format("bits per byte", False, 3),
    "bits_per_byte_rise": _Format("rise", False, 3),
    "chrf": _Format("chrF", False),
    "sentence_chrf_fall": _Format("drop", True),
    "mean_queries": _Format("queries", False, 0),
    "words_changed": _Format("words changed", True),
}


@dataclass(frozen=True)
class FigureTable(Table):
    """Its figures are formatted already, and line up on the right. Its notes follow it, or join its caption."""

    notes: Sequence[str] = ()

    @property
    def numeric(self) -> list[bool]:
        return [column not in _TEXT_COLUMNS for column in self.columns]

    def show(self, continued: bool = False) -> None:
        super().show(continued)
        for note in self.notes:
            print(printable(note))

    def latex(self) -> str:
        """With headings on two lines and a small font, so that it fits the width of an article."""
        plain = Table.latex(replace(self, title=" ".join([f"{self.title}.", *self.notes])))
        before, rest = plain.split("\\toprule\n", 1)
        header, body = rest.split(" \\\\\n", 1)
        body = re.sub(r"(& [\d.,]+) to (\d)", r"\1--\2", body)  # Only where no minus sign could be mistaken.
        header = " & ".join(map(_on_two_lines, header.split(" & ")))
        before = before.replace("\\centering\n", "\\centering\n\\footnotesize\n\\setlength{\\tabcolsep}{3pt}\n", 1)
        return f"{before}\\toprule\n{header} \\\\\n{body}"


def _on_two_lines(heading: str) -> str:
    words = heading.split()
    lines = " ".join(words[: len(words) // 2]), " ".join(words[len(words) // 2 :])
    return rf"\shortstack[r]{{\strut {lines[0]} \\[-4pt] \strut {lines[1]}}}" if lines[0] else heading


def title_of(attack: str) -> str:
    """The attack's name as its paper writes it."""
    return next((title for title in _TITLES if title.lower().replace("-", "") == attack), _capitalised(attack))


def label(attack: str, budget: float | None, unit: str) -> str:
    """The attack's title, with its budget unless that is a share of the words."""
    return title_of(attack) if unit == "words" else f"{title_of(attack)}, {_budget(budget, unit)}"


def _budget(budget: float | None, unit: str) -> str:
    if budget is None:
        return ""
    if unit == "edits":
        return f"{budget:g} edit{'' if budget == 1 else 's'}"
    return f"radius {budget:g}" if unit == "radius" else f"{100 * budget:g}% of the words"


def _capitalised(text: str) -> str:
    """A name such as chrF stays as it is."""
    return text.capitalize() if text.islower() else text


def is_headline(trial: Trial, options: Options) -> bool:
    """Whether the table for a paper has it. Of the shares of words, that has only the headline."""
    return trial.unit != "words" or trial.budget in (None, options.headline)


def attack_rows(results: Results) -> list[Row]:
    """For each run: its clean metrics, its worst cases, and each attack at each budget, under their keys in JSON."""
    rows: list[Row] = []
    for run in results.summary["runs"]:
        clean = {name.removeprefix("clean_"): value for name, value in run.items() if name.startswith("clean_")}
        for metrics in {"name": "clean", "budget": None, "unit": None} | clean, *run["worst_case"], *run["attacks"]:
            rest = {name: value for name, value in metrics.items() if name not in ("name", "unit")}
            rows.append(
                {"run": run["name"], "model": run["model"], "attack": metrics["name"]}
                | rest
                | {"unit": metrics["unit"]}
            )
    return rows


def _by_model(rows: Iterable[Row], keys: Sequence[str]) -> list[Row]:
    """Group the rows by these keys and then by model, and average each group over its seeds."""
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


def _model_rows(results: Results) -> list[Row]:
    """Each attack at each budget on each model, with the model's clean figure. The worst cases come last."""
    rows, metric = _by_model(attack_rows(results), ["attack", "budget", "unit"]), results.measure.headline
    clean = {row["model"]: row[metric] for row in rows if row["attack"] == "clean"}
    attacked = [{**row, "clean": clean[row["model"]]} for row in rows if row["attack"] != "clean"]
    return sorted(attacked, key=lambda row: row["attack"] == WORST_CASE)


def _figures(row: Row, measure: TaskMetrics) -> dict[str, str | None]:
    """One row's cells by their headings."""
    quality, damage = _FORMATS[measure.headline], _FORMATS[measure.metric]
    cells = {
        f"Clean {quality.heading}": quality.number(row["clean"]),
        f"{_capitalised(quality.heading)} under attack": quality.number(row[measure.headline]),
        _capitalised(damage.heading): damage.number(row[measure.metric]),
        "95% interval": damage.interval(row[f"{measure.metric}_low"], row[f"{measure.metric}_high"]),
    }
    for name in "valid_success_rate", "mean_queries", "words_changed":
        cells[_capitalised(_FORMATS[name].heading)] = _FORMATS[name].number(row.get(name))
    return cells


def _table(records: Sequence[Row], results: Results, title: str, notes: Sequence[str] = ()) -> FigureTable:
    """A lone model needs no column, and nor does what was not measured."""
    columns = dict.fromkeys(name for record in records for name in record)
    shown = [name for name in columns if any(record.get(name) is not None for record in records)]
    shown = [name for name in shown if name != "Model" or len(results.models) > 1]
    return FigureTable(shown, [[record.get(name) for name in shown] for record in records], title, notes)


def paper_table(results: Results) -> FigureTable:
    """A row for each attack and model, at the headline budget, and one for each attack that was not run."""
    measure, headline, every = results.measure, results.options.headline, _model_rows(results)
    rows = [row for row in every if row["unit"] != "words" or row["budget"] in (None, headline)]
    if len({trial.name for run in results.runs for trial in run.on_text}) == 1:  # It is its own worst case.
        rows = [row for row in rows if row["attack"] != WORST_CASE]
    records = [
        {"Attack": label(row["attack"], row["budget"], row["unit"]), "Model": row["model"]} | _figures(row, measure)
        for row in rows
    ]
    damage = _capitalised(_FORMATS[measure.metric].heading)
    missing = [{"Attack": title_of(one.attack), "Model": one.model, damage: "not run"} for one in results.not_run]
    single = sum(row["attack"] != WORST_CASE for row in rows)
    table = _table([*records[:single], *missing, *records[single:]], results, _title(results))
    return replace(table, notes=list(_notes(results, rows, table.columns)))


def _title(results: Results) -> str:
    [first, *others], examples = results.models, results.summary["examples"]
    return f"Attacks on {examples:,} examples" if others else f"Attacks on {first}, with {examples:,} examples"


def _notes(results: Results, rows: Sequence[Row], columns: Sequence[str]) -> Iterator[str]:
    shares = [one.heading for one in _FORMATS.values() if one.is_share and _capitalised(one.heading) in columns]
    shares = ["accuracy", *shares] if results.measure.headline == "accuracy" else shares
    sentences = [f"{_capitalised(_listed(shares))} {'are' if shares[1:] else 'is'} in percent."] if shares else []
    if any(len(runs) > 1 for runs in results.models.values()):
        sentences.append("Figures are means over seeds, and intervals cover examples and seeds.")
    if sentences:
        yield " ".join(sentences)
    if limits := _limits(results):
        protocol = ", under TextDefender's protocol" if results.options.protocol else ""
        worst = " The worst case takes each example's worst text." if rows[-1]["attack"] == WORST_CASE else ""
        yield f"An attack may change {limits}{protocol}.{worst}"
    by_reason = defaultdict(list)
    for attack, model, reason in results.not_run:
        by_reason[reason].append(title_of(attack) + (f" on {model}" if model and len(results.models) > 1 else ""))
    for reason, attacks in by_reason.items():
        yield f"Not run: {_listed(attacks)}, since {reason}."


def _limits(results: Results) -> str:
    """The budgets of the text attacks in the headline's worst case."""
    trials = [trial for run in results.runs for trial in run.on_text]
    limits = [_budget(results.options.headline, "words")] if any(one.unit == "words" for one in trials) else []
    if edits := max((one.budget or 0 for one in trials if one.unit == "edits"), default=0):
        limits.append(f"{edits:g} character{'' if edits == 1 else 's'}")
    return " or ".join(limits)


def _listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def budget_table(results: Results) -> FigureTable:
    records = [
        {"Attack": title_of(row["attack"]), "Budget": _budget(row["budget"], row["unit"]), "Model": row["model"]}
        | _figures(row, results.measure)
        for row in _model_rows(results)
    ]
    return _table(records, results, "Every attack at every budget")


def difference_table(results: Results) -> FigureTable:
    damage = _FORMATS[results.measure.metric]
    records = [
        {
            "Attack": title_of(row["attack"]),
            "Budget": _budget(row["budget"], row["unit"]),
            "Model": row["variant"],
            "Baseline": row["baseline"],
            "Difference": damage.number(row["mean"], "+"),
            "95% interval": damage.interval(row["low"], row["high"], "+"),
            "Relative": None if row["relative"] is None else f"{row['relative']:+.0%}",
            "Verdict": row["verdict"],
        }
        for row in results.summary["differences"]
    ]
    points = ", in points" if damage.is_share else ""
    return _table(records, results, f"The {results.measure.description} minus the baseline's{points}")


def _per_seed(results: Results, key: str) -> Iterator[Row]:
    return ({"model": run["model"]} | row for run in results.summary["runs"] for row in run[key])


def detection_table(results: Results) -> FigureTable:
    units = {trial.name: trial.unit for run in results.runs for trial in run.on_text}
    areas = {"inputs": "Changed texts", "successes": "Successful attacks", "positions": "Edited tokens"}
    records = [
        {
            "Attack": label(row["attack"], row["budget"], units[row["attack"]]),
            "Model": row["model"],
            "Signal": row["signal"],
        }
        | {heading: None if row[key] is None else f"{row[key]:.2f}" for key, heading in areas.items()}
        for row in _by_model(_per_seed(results, "detection"), ["attack", "budget", "signal"])
    ]
    return _table(records, results, "How well each signal detects an attack (AUROC)")


def certified_table(results: Results) -> FigureTable:
    share = _FORMATS["accuracy"]
    records = [
        {
            "Model": row["model"],
            "Words replaced": row["words"],
            "Certified accuracy": share.number(row["accuracy"]),
            "95% interval": share.interval(row["accuracy_low"], row["accuracy_high"]),
        }
        for row in _by_model(_per_seed(results, "certified"), ["words"])
    ]
    return _table(records, results, "Certified accuracy against any replacement of so many words, in percent")


def check_table(results: Results) -> Table:
    rows = [
        [run.victim.name, check.name, RESULTS_OF_CHECKS[check.passed], check.detail]
        for run in results.runs
        for check in run.checks
    ]
    return Table(["Run", "Check", "Result", "Detail"], rows, "Checks")


def row_in_words(clean: Trial, trial: Trial, measure: TaskMetrics) -> str:
    """One run's row of the table, to print as soon as its attack has finished."""
    before, after = measure.metrics(clean.attempts), metrics_of(trial.attempts, measure, judged=False)
    quality = _FORMATS[measure.headline]
    parts = [f"{quality.heading} {' to '.join(quality.in_words(side[measure.headline]) for side in (before, after))}"]
    for name in measure.metric, "mean_queries", "words_changed":
        if after[name] is not None:
            parts.append(f"{_FORMATS[name].heading} {_FORMATS[name].in_words(after[name])}")
    return f"{', '.join(parts)} ({_budget(trial.budget, trial.unit)})"


def verdicts(results: Results) -> list[str]:
    """A sentence on each model against its baseline in the worst case. A lone model's says how much it suffers."""
    headline, measure, damage = results.options.headline, results.measure, _FORMATS[results.measure.metric]
    sentences = []
    for row in results.summary["differences"]:
        if (row["attack"], row["budget"]) == (WORST_CASE, headline) and row["low"] is not None:
            sentences += _comparison_in_words(row, results)
    if sentences:
        return sentences
    for row in _model_rows(results):
        if (row["attack"], row["budget"]) == (WORST_CASE, headline) and row[measure.metric] is not None:
            interval = damage.interval(row[f"{measure.metric}_low"], row[f"{measure.metric}_high"])
            sentences.append(
                f"Verdict: in the worst case, the {measure.description} for {row['model']} is "
                f"{damage.in_words(row[measure.metric])}{f' (95% interval {interval})' if interval else ''}."
            )
    return sentences or ["No verdict: it needs an attack on the text, and examples that the model gets right."]


def _comparison_in_words(row: Row, results: Results) -> list[str]:
    variant, baseline, damage = row["variant"], row["baseline"], _FORMATS[results.measure.metric]
    seeds = min(len(results.models[variant]), len(results.models[baseline]))
    scope = f"examples and {seeds} seeds" if seeds > 1 else "examples; another training seed may differ"
    relative = "" if row["relative"] is None else f" That is a relative change of {row['relative']:+.0%}."
    is_clear = row["verdict"] != VERDICTS[0]
    too_few = not is_clear and (row["low"] > 0 or row["high"] < 0)
    return [
        f"Verdict: {variant} is {row['verdict']} than {baseline}."
        if is_clear
        else f"Verdict: no clear difference in robustness between {variant} and {baseline}.",
        f"In the worst case, the {results.measure.description} differs by {damage.number(row['mean'], '+')}"
        f"{' points' if damage.is_share else ''} (95% interval {damage.interval(row['low'], row['high'], '+')}, "
        f"over {scope}).{relative}{' But it rests on too few examples.' if too_few else ''}",
    ]
