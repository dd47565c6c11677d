"""How bounds are stated. Every number is a bound, a diagnostic or a heuristic, and says which."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from matplotlib.figure import Figure

from pcformer.config import flatten
from pcformer.report.figures import Series, bars, lines
from pcformer.report.page import Page
from pcformer.report.results import Results
from pcformer.report.table import Table

_SUSPICIOUS_REPEATS = 0.02
_LEAST_GAIN = 0.01

_LABELS = (
    "A bound is informative if it is below a baseline that ignores the input, and otherwise vacuous. "
    "Numbers that are marked as diagnostic or heuristic guarantee nothing."
)
_ABOUT_CERTIFICATES = (
    "The risk is the expected loss on new data. The checkpoint is the model as it was trained. The randomised model "
    "draws its weights from a Gaussian posterior near that checkpoint, and has a PAC-Bayes bound."
)
_ABOUT_META = (
    "The risk is the expected loss on a new task, after adapting to it. The adapted learner uses the adapted weights, "
    "and the randomised learner adds Gaussian noise to them. A shift changes the distribution of tasks."
)
_ABOUT_KL = (
    "The KL divergence says how far the posterior has moved from the prior, and the bound grows with it. "
    "It does not say how complex a part of the model is."
)
_ABOUT_META_TRAINING = "The KL's weight grows through the first half of training, so the objective may rise."
_MEANINGS = {
    "n": "the independent units or tasks that were scored",
    "m": "the examples that each task was adapted on",
    "empirical_loss": "the measured loss, on a scale from 0 to 1",
    "empirical_nats": "the same loss in nats per token",
    "smoothing": "the share of probability that is spread over all tokens",
    "vocab_size": "the number of those tokens",
    "draws": "how many times the weights were drawn",
    "kl": "the posterior's KL divergence from the prior, in nats",
    "summed_kl": "the KL of each task's posterior from the prior, summed",
    "divergence": "the cost of having trained on these same tasks, in nats",
    "grid_size": "how many priors and losses there were to choose from",
    "choices": "how many losses there were to choose from",
    "s0": "the prior's standard deviation",
    "rho": "the prior's link from each layer to the next",
}
_KL_GROUPS = {
    "by_layer": "layer",
    "by_head_type": "head type",
    "by_role": "attention's projection",
    "by_position_encoding": "position encoding",
    "under_rho": "the whole, if rho were",
}
_HEAD_COLUMNS = {
    "head": "head (stack.layer.index)",
    "type": "type",
    "distance": "mean distance, in tokens",
    "dispersion": "effective number of keys",
    "dispersion_share": "their share of all keys",
    "keys": "median number of keys",
    "concentration": "Dirichlet concentration",
    "dirichlet_kl": "KL from a flat Dirichlet",
    "kl": "KL of its weights",
    "keep": "probability of being kept",
}
_RISK_COLUMNS = {
    "tasks": "tasks",
    "tv": "total variation",
    "before_adaptation": "before adaptation",
    "after_adaptation": "adapted",
    "randomised": "randomised",
    "raw_loss_after": "adapted, unbounded loss",
}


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
    introduction: str
    claims: list[Results]
    headline: dict[str, Any]
    warnings: list[str]
    assumptions: list[str]
    details: list[Table]
    figures: Callable[[], Iterator[Figure]]
    """Called only for a page."""
    caption: str
    """Says how to read the figures."""
    appendix: list[Table]
    """Further tables, which only a page has."""

    @property
    def bounds(self) -> Table:
        rows = [[c["name"], c["value"], min(c["baselines"].values()), c["verdict"]] for c in self.claims]
        first = self.claims[0]
        title = f"Risk, as {first['unit']}. Each bound holds with probability {1 - first['delta']:.10g}"
        return Table(["risk of", "at most", "baseline", "verdict"], rows, title)

    def page(self) -> Page:
        page = Page(self.title, f"{self.model} · risk as {self.claims[0]['unit']}")
        page.headline(self.headline)
        for line in self.warnings:
            page.warning(line)
        page.paragraph(f"{self.introduction} {_LABELS}")
        page.table(self.bounds)
        page.heading("Assumptions")
        for line in self.assumptions:
            page.paragraph(line)
        page.heading("Diagnostics")
        if self.caption:
            page.paragraph(self.caption)
        page.figures(self.figures())
        for table in self.details:
            page.table(table)
        for table in self.appendix:
            page.table(table, folded=True)
        return page


def certificate_report(result: Results) -> BoundReport:
    claims = [result["certificate"], result["holdout"]]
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
    return BoundReport(
        "Risk certificate",
        result["model"],
        _ABOUT_CERTIFICATES,
        claims,
        _headline(claims),
        warnings,
        ["The two bounds cover different models, and either may fail by itself.", *result["assumptions"]],
        list(_certificate_tables(result, claims)),
        partial(_kl_figures, result["kl"]),
        _ABOUT_KL,
        list(_posterior_tables(result)),
    )


def _certificate_tables(result: Results, claims: list[Results]) -> Iterator[Table]:
    if "check" in result:
        yield _labelled(result["check"], "Risk measured on the checked data")
    yield from map(_components, claims)
    if heuristics := result.get("heuristics"):
        yield _rows(heuristics["naive"], "Naive KL and bound, on the scale 0 to 1 (heuristic)")
        yield _labelled({name: value for name, value in heuristics.items() if name != "naive"}, "Other formulas")


def _posterior_tables(result: Results) -> Iterator[Table]:
    kl, attention = result["kl"], result["attention"]
    modules = [[name, kl["weights_by_module"].get(name), value] for name, value in kl["by_module"].items()]
    yield Table(["module", "weights", "KL"], modules, "KL by module, in nats (diagnostic)")
    parts = [[group, name, value] for key, group in _KL_GROUPS.items() for name, value in kl[key].items()]
    yield Table(["kind of part", "part", "KL"], parts, "KL by other parts, in nats (diagnostic)")
    heads = [
        row | {"kl": kl["by_head"][row["head"]]} | ({"keep": kl["keep"][row["head"]]} if kl["keep"] else {})
        for row in attention["heads"]
    ]
    yield Table.of_records(heads, _HEAD_COLUMNS, f"Attention heads, measured on the {attention['on']} (diagnostic)")
    yield _rows(result["search"]["trials"], "The priors that were tried, with an estimate of each bound (diagnostic)")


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
        _ABOUT_META,
        [*result["bounds"], *(target["bound"] for target in result["targets"] if target["bound"])],
        _headline(result["bounds"]),
        warnings,
        result["assumptions"],
        list(_meta_tables(result)),
        partial(_meta_figures, result),
        _ABOUT_META_TRAINING if result["settings"]["two_level"] else "",
        [Table.of_figures(result["settings"], "Settings")],
    )


def _meta_tables(result: Results) -> Iterator[Table]:
    yield from map(_components, result["bounds"])
    measured = [{"tasks": "those of the bound", **result["source"]}]
    for target in (target for target in result["targets"] if target["measured"]):
        name = "your test groups" if target["shift"] is None else f"fresh, at shift {target['shift']:g}"
        measured.append({"tasks": name, "tv": target["tv"], **target["measured"]})
    yield Table.of_records(measured, _RISK_COLUMNS, "Measured risk (diagnostic)")
    if "heuristics" in result:
        title = "r + TV/2 + sqrt((KL + ln(n/delta)) / 2n), on the scale 0 to 1 (heuristic)"
        yield _rows(result["heuristics"]["by_tv"], title)


def _meta_figures(result: Results) -> Iterator[Figure]:
    if targets := [target for target in result["targets"] if target["shift"] is not None]:
        # The measured learner has to be the one that the bound is about.
        bounded = "randomised" if result["settings"]["two_level"] else "after_adaptation"
        label = f"measured, {_RISK_COLUMNS[bounded]}"
        before = [target["measured"]["before_adaptation"] for target in targets]
        shifts = [target["shift"] for target in targets]
        series = [
            Series("bound", shifts, [target["bound"]["value"] for target in targets], markers=True),
            Series(label, shifts, [target["measured"][bounded] for target in targets], markers=True),
            Series("before adaptation", shifts, before, markers=True, weight=1.5),
            Series("baseline", shifts, [min(target["bound"]["baselines"].values()) for target in targets], dashed=True),
        ]
        y_label = f"risk, as {result['bounds'][0]['unit']}"
        yield lines(series, title="Target risk against its bound", x_label="shift", y_label=y_label)
    history = result["history"]
    for name, label in {"risk": "risk, from 0 to 1", "KL": "mean task KL (nats)", "objective": "objective"}.items():
        if history and history[0][name.lower()] is not None:
            curve = Series("", range(1, len(history) + 1), [row[name.lower()] for row in history], smooth=True)
            yield lines([curve], title=f"Training {name} (diagnostic)", x_label="step", y_label=label)


def _weak(claims: Sequence[Results]) -> list[str]:
    return [f"The bound on {c['name']} is {c['verdict']}." for c in claims if c["conditional"] or not c["informative"]]


def _headline(claims: Sequence[Results]) -> dict[str, Any]:
    bounds = {f"Bound on {claim['name']}": claim["value"] for claim in claims}
    return bounds | {f"Baseline: {name}": value for name, value in claims[0]["baselines"].items()}


def _components(claim: Results) -> Table:
    rows = [[key, value, _MEANINGS[key.partition(".")[0]]] for key, value in flatten(claim["components"]).items()]
    return Table(["name", "value", "meaning"], rows, f"Components of the bound on {claim['name']}")


def _labelled(section: Results, title: str) -> Table:
    """The numbers of a section whose `kind` applies to them all."""
    numbers = {name: value for name, value in section.items() if name != "kind"}
    return Table.of_figures(numbers, f"{title} ({section['kind']})")


def _rows(rows: Sequence[Results], title: str) -> Table:
    return Table([name.replace("_", " ") for name in rows[0]], [list(row.values()) for row in rows], title)
