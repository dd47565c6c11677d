"""How bounds are stated. Every number is a bound, a diagnostic or a heuristic, and says which."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from matplotlib.figure import Figure

from pcformer.report.figures import Series, bars, lines
from pcformer.report.page import Page
from pcformer.report.results import Results
from pcformer.report.table import Table, format_cell

_SUSPICIOUS_REPEATS = 0.02
_LEAST_GAIN = 0.01


def bound_claim(
    name: str,
    loss: float,
    value: float,
    unit: str,
    delta: float,
    baselines: Mapping[str, float],
    components: Mapping[str, Any],
    declared: bool = False,
) -> Results:
    """`loss` is the bound from 0 to 1, and `value` the same in the unit of the baselines."""
    best = min(baselines, key=baselines.__getitem__)
    informative = value < baselines[best]
    verdict = f"informative: below {best}" if informative else f"vacuous: not below {best}"
    return {
        "kind": "bound",
        "name": name,
        "value": value,
        "unit": unit,
        "loss": loss,
        "delta": delta,
        "baselines": dict(baselines),
        "informative": informative,
        "conditional": declared,
        "verdict": verdict + (", conditional on your declaration" if declared else ""),
        "components": dict(components),
    }


@dataclass(frozen=True)
class BoundReport:
    """What a terminal and a page both show of a result."""

    title: str
    model: str
    claims: list[Results]
    headline: dict[str, Any]
    warnings: list[str]
    assumptions: list[str]
    details: list[Table]
    figures: Callable[[], Iterator[Figure]]
    """Called only for a page."""

    @property
    def bounds(self) -> Table:
        rows = [[c["name"], c["kind"], c["value"], min(c["baselines"].values()), c["verdict"]] for c in self.claims]
        first = self.claims[0]
        title = f"Risk, as {first['unit']}. Each bound holds with probability {1 - first['delta']:.10g}"
        return Table(["risk of", "kind", "at most", "baseline", "verdict"], rows, title)

    def page(self) -> Page:
        page = Page(self.title, self.model)
        page.headline(self.headline)
        for line in self.warnings:
            page.warning(line)
        page.table(self.bounds)
        page.figures(self.figures())
        page.heading("Assumptions")
        for line in self.assumptions:
            page.paragraph(line)
        page.heading("Details")
        for table in self.details:
            page.table(table)
        return page


def certificate_report(result: Results) -> BoundReport:
    certificate, holdout = claims = [result["certificate"], result["holdout"]]
    warnings, data = _weak(claims), result["data"]
    if data["repeats"] > _SUSPICIOUS_REPEATS * data["units"]:
        warnings.append(
            f"{data['repeats']:,} {data['unit']}s repeat others. If they are copies, the bounds do not hold."
        )
    measured = [result["check"][key] for key in ("randomised_model", "checkpoint")] if "check" in result else []
    if any(risk > claim["value"] for risk, claim in zip(measured, claims, strict=False)):
        warnings.append(
            "The risk on the checked data exceeds a bound: that data is small, or from another distribution."
        )
    tighter = "holdout bound is tighter, as usual" if holdout["value"] < certificate["value"] else "first is tighter"
    return BoundReport(
        "Risk certificate",
        result["model"],
        claims,
        _headline(claims) | {f"{name} (baseline)": value for name, value in certificate["baselines"].items()},
        warnings,
        [f"The two bounds cover different models, and each has its own delta. The {tighter}.", *result["assumptions"]],
        list(_certificate_tables(result, claims)),
        partial(_kl_figures, result["kl"]),
    )


def _certificate_tables(result: Results, claims: list[Results]) -> Iterator[Table]:
    kl = result["kl"]
    if "check" in result:
        yield _labelled(result["check"], "Risk measured on the checked data")
    yield from map(_components, claims)
    modules = [[name, kl["weights_by_module"].get(name), value] for name, value in kl["by_module"].items()]
    yield Table(["module", "weights", "KL"], modules, "KL by module, in nats (diagnostic)")
    others = "kind", "total", "by_layer", "by_head_type", "by_role", "by_position_encoding", "under_rho"
    yield _labelled({key: kl[key] for key in others}, "KL, in nats")
    heads = [
        row | {"kl": kl["by_head"][row["head"]]} | ({"keep": kl["keep"][row["head"]]} if kl["keep"] else {})
        for row in result["attention"]["heads"]
    ]
    yield _rows(heads, f"Heads, with attention on the {result['attention']['on']} (diagnostic)")
    yield _rows(result["search"]["trials"], "Priors that were tried (diagnostic)")
    if heuristics := result.get("heuristics"):
        yield _rows(heuristics["naive"], "Naive KL and bound, on the scale 0 to 1 (heuristic)")
        yield _labelled({name: value for name, value in heuristics.items() if name != "naive"}, "Other formulas")


def _kl_figures(kl: Results) -> Iterator[Figure]:
    for name in "module", "layer", "head", "head type":
        part = kl[f"by_{name.replace(' ', '_')}"]
        yield bars(list(part), {"": list(part.values())}, title=f"KL by {name} (diagnostic)", value_label="KL (nats)")


def meta_report(result: Results) -> BoundReport:
    warnings, source = _weak(result["bounds"]), result["source"]
    if source["after_adaptation"] > (1 - _LEAST_GAIN) * source["before_adaptation"]:
        warnings.append(
            "Adaptation does not lower the risk: the learner has collapsed, or --inner_rate does not suit it."
        )
    return BoundReport(
        "Meta-learning under task shift",
        result["model"],
        [*result["bounds"], *(target["bound"] for target in result["targets"] if target["bound"])],
        _headline(result["bounds"]),
        warnings,
        result["assumptions"],
        list(_meta_tables(result)),
        partial(_meta_figures, result),
    )


def _meta_tables(result: Results) -> Iterator[Table]:
    yield Table.of_figures(result["settings"], "Settings")
    yield from map(_components, result["bounds"])
    yield _labelled(result["source"], "Risk on the source tasks")
    if measured := [{"shift": t["shift"], "tv": t["tv"], **t["measured"]} for t in result["targets"] if t["measured"]]:
        yield _rows(list(map(_without_kind, measured)), "Risk measured on fresh target tasks (diagnostic)")
    if "heuristics" in result:
        title = "r + TV/2 + sqrt((KL + ln(n/delta)) / 2n), on the scale 0 to 1 (heuristic)"
        yield _rows(result["heuristics"]["by_tv"], title)


def _meta_figures(result: Results) -> Iterator[Figure]:
    if targets := [target for target in result["targets"] if target["shift"] is not None]:
        # The measured learner has to be the one that the bound is about.
        bounded = "randomised" if result["settings"]["two_level"] else "after_adaptation"
        shifts = [target["shift"] for target in targets]
        series = [
            Series("bound", shifts, [target["bound"]["value"] for target in targets], markers=True),
            Series("after adaptation", shifts, [target["measured"][bounded] for target in targets], markers=True),
            Series("before", shifts, [target["measured"]["before_adaptation"] for target in targets], markers=True),
            Series("baseline", shifts, [min(target["bound"]["baselines"].values()) for target in targets], dashed=True),
        ]
        yield lines(series, title="Target risk against its bound", x_label="shift", y_label=result["bounds"][0]["unit"])
    history = result["history"]
    for name, label in {"risk": "risk, from 0 to 1", "kl": "mean task KL (nats)", "objective": "objective"}.items():
        if history and history[0][name] is not None:
            curve = Series("", range(1, len(history) + 1), [row[name] for row in history], smooth=True)
            yield lines([curve], title=f"Training {name} (diagnostic)", x_label="step", y_label=label)


def _weak(claims: Sequence[Results]) -> list[str]:
    return [f"The bound on {c['name']} is {c['verdict']}." for c in claims if c["conditional"] or not c["informative"]]


def _headline(claims: Sequence[Results]) -> dict[str, Any]:
    return {f"bound on {claim['name']}": format_cell(claim["value"]) for claim in claims}


def _components(claim: Results) -> Table:
    return Table.of_figures(claim["components"], f"Components of the bound on {claim['name']}")


def _labelled(section: Results, title: str) -> Table:
    """The numbers of a section whose `kind` applies to them all."""
    return Table.of_figures(_without_kind(section), f"{title} ({section['kind']})")


def _without_kind(section: Results) -> Results:
    return {name: value for name, value in section.items() if name != "kind"}


def _rows(rows: Sequence[Results], title: str) -> Table:
    return Table([name.replace("_", " ") for name in rows[0]], [list(row.values()) for row in rows], title)
