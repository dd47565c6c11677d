"""How a result is stated. Every number is a bound, a diagnostic or a heuristic, and says which."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pcformer.config import expand_home
from pcformer.errors import require
from pcformer.report.table import Table, format_cell
from pcformer.runs.folder import is_unused, locked

REPORT = "report.html"

Result = dict[str, Any]


def bound_claim(
    name: str,
    loss: float,
    value: float,
    unit: str,
    delta: float,
    baselines: Mapping[str, float],
    components: Mapping[str, Any],
    declared: bool = False,
) -> Result:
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


def bounds_table(claims: Sequence[Result]) -> Table:
    rows = [[c["name"], c["kind"], c["value"], min(c["baselines"].values()), c["verdict"]] for c in claims]
    title = f"Risk, as {claims[0]['unit']}. Each bound holds with probability {1 - claims[0]['delta']:.10g}"
    return Table(["risk of", "kind", "at most", "baseline", "verdict"], rows, title)


def components_table(claim: Result) -> Table:
    return Table.of_figures(claim["components"], f"Components of the bound on {claim['name']}")


def labelled_table(section: Result, title: str) -> Table:
    """The figures of a section whose `kind` applies to them all."""
    figures = {name: value for name, value in section.items() if name != "kind"}
    return Table.of_figures(figures, f"{title} ({section['kind']})")


def rows_table(rows: Sequence[Result], title: str) -> Table:
    return Table([name.replace("_", " ") for name in rows[0]], [list(row.values()) for row in rows], title)


def headline(claims: Sequence[Result]) -> dict[str, str]:
    return {f"bound on {claim['name']}": format_cell(claim["value"]) for claim in claims}


@contextmanager
def results_folder(path: str | Path, marks: Sequence[str]) -> Iterator[Path]:
    """Lock a folder that is unused, or that has one of the `marks` which only the same command leaves."""
    folder = expand_home(path)
    ours = any((folder / name).exists() for name in marks)
    require(ours or is_unused(folder), f"{path} holds other files; choose another --out.")
    with locked(folder):
        yield folder
