"""What a memory of errors changed: token by token in one text, and by position over many."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Any

from pcformer.memory.overlap import overlap_warning
from pcformer.report.figures import Chart, Series, lines
from pcformer.report.page import MOST_SPANS, Page, Span
from pcformer.report.surprise import write_page_or_image
from pcformer.report.table import Cell, Table
from pcformer.runs.files import to_json

LARGEST_CORRECTIONS = 20
QUOTED_TOKENS = 5
GAIN = "gain in nats per token"
ALREADY_READ = "on text that the memory had already read"
_HOW_TO_READ = (
    "In the table, the corrected token is in brackets, with its loss alone and with the memory. The last column shows "
    "where the memory had seen it. In the text below, hover over a token to see the same."
)
_HEADLINES = {
    "loss": "Loss with the memory",
    "loss_without_memory": "Loss without it",
    "bleu": "BLEU with the memory",
    "bleu_without_memory": "BLEU without it",
    "tokens": "Tokens",
    "already_read": "Tokens already read",
}
_CURVES = {"gain_by_position": "By position in a document", "gain_by_corrections": "By the number of corrections"}


@dataclass(frozen=True)
class Corrections:
    """Each list has one item for each token of a text."""

    pieces: list[str]
    surprisal: list[float]
    """-ln p(token), with the memory."""
    surprisal_without_memory: list[float]
    sources: list[list[int]]
    """Up to three earlier tokens, counted from 0, that were the same and occurred in the most similar contexts.

    A negative one lies in what the memory had read before this text.
    """
    already_read: int = 0
    """How many of the tokens lie in passages that the memory had read before. Their surprisal is too low."""

    @property
    def warning(self) -> str | None:
        return overlap_warning(self.already_read, len(self.pieces)) if self.already_read else None

    def gains(self) -> list[float]:
        return [alone - own for own, alone in zip(self.surprisal, self.surprisal_without_memory, strict=True)]

    def present(self, layer: int | None, as_json: bool, out: Path | None) -> None:
        if as_json:
            print(to_json(vars(self) | ({"warning": self.warning} if self.warning else {})))
        else:
            Table.of_figures(self._headline(), f"Scores {ALREADY_READ}" if self.already_read else "").show()
            print()
            self._largest().show()
        if out:
            self._write(out)

    def _headline(self) -> dict[str, Cell]:
        losses = {"loss": fmean(self.surprisal), "loss_without_memory": fmean(self.surprisal_without_memory)}
        read = {"already_read": self.already_read} if self.already_read else {}
        return {**losses, "tokens": len(self.pieces), **read}

    def _largest(self) -> Table:
        gains = self.gains()
        rows: list[list[Cell]] = [
            [at, self._quote(at), self.surprisal_without_memory[at], self.surprisal[at], self._origin(at, most=1)]
            for at in heapq.nlargest(LARGEST_CORRECTIONS, range(len(gains)), key=gains.__getitem__)
            if gains[at] > 0
        ]
        return Table(["token", "text", "alone", "with memory", "learnt at"], rows, "The largest corrections, in nats")

    def _quote(self, at: int) -> str:
        before = "".join(self.pieces[max(0, at - QUOTED_TOKENS) : at])
        return " ".join(f"{before}[{self.pieces[at]}]".split())

    def _origin(self, at: int, most: int | None = None) -> str:
        places = (f"{source}: {self._quote(source)}" if source >= 0 else "earlier text" for source in self.sources[at])
        return "; ".join(list(dict.fromkeys(places))[:most])

    def _write(self, out: Path) -> None:
        gains, page = self.gains(), Page("The memory's corrections", "Losses are in nats per token.")
        total = Series(ALREADY_READ if self.already_read else "", range(len(gains)), list(accumulate(gains)))
        chart = lines([total], title="What the memory has saved so far", x_label="token", y_label="nats saved so far")
        if self.warning:
            page.warning(_sentence(self.warning))
        page.headline({_HEADLINES[name]: value for name, value in self._headline().items()})
        page.figures([chart])
        page.paragraph(_HOW_TO_READ)
        page.table(self._largest())
        if len(gains) > MOST_SPANS:
            page.warning(f"A page has room for the first {MOST_SPANS:,} tokens. --json gives every token.")
        spans = [
            Span(self.pieces[at], max(gain, 0), f"Token {at}: {gain:+.2f} nats. {self._origin(at)}")
            for at, gain in enumerate(gains[:MOST_SPANS])
        ]
        page.passage(spans, "Nats saved on each token")
        write_page_or_image(page, chart, out)


def gain_tables(metrics: Mapping[str, Any], title: str, at_output: bool = False) -> list[Table]:
    """The results of `evaluate` with a memory."""
    figures = {name: value for name, value in metrics.items() if name != "warning" and name not in _CURVES}
    curves = [Table.of_records(metrics[key], title=heading) for key, heading in _CURVES.items() if metrics.get(key)]
    title = f"{title}, {ALREADY_READ}" if "already_read" in metrics else title
    return [*Table.of_metrics(figures, title, at_output), *curves]


def write_gain(metrics: Mapping[str, Any], title: str, out: Path, at_output: bool = False) -> None:
    translates, page = "gain_by_corrections" in metrics, Page("A memory of errors", title)
    label = ALREADY_READ if "already_read" in metrics else ""  # It reaches the legend and the CSV.
    chart = (
        _by_corrections(metrics["gain_by_corrections"], label)
        if translates
        else _by_position(metrics["gain_by_position"], label)
    )
    score = "bleu" if translates else "loss"
    if "warning" in metrics:
        page.warning(_sentence(metrics["warning"]))
    scores = {_HEADLINES[name]: metrics[name] for name in (score, f"{score}_without_memory")}
    page.headline(scores | {"Gain in BLEU" if translates else "Gain in nats per token": metrics["gain"]})
    page.figures([chart])
    for table in gain_tables(metrics, "All documents", at_output):
        page.table(table)
    write_page_or_image(page, chart, out)


def _sentence(warning: str) -> str:
    return warning[0].upper() + warning[1:]


def _by_position(bins: Sequence[Mapping[str, Any]], label: str) -> Chart:
    return lines(
        [Series(label, [part["to"] for part in bins], [part["gain"] for part in bins], markers=True)],
        title="The gain by position: each point covers the tokens since the one before",
        x_label="tokens into the document",
        y_label=GAIN,
        log_x=True,
        references={"no memory": 0},
    )


def _by_corrections(bins: Sequence[Mapping[str, Any]], label: str) -> Chart:
    ends, gains, low, high = ([part[name] for part in bins] for name in ("to", "gain", "gain_low", "gain_high"))
    return lines(
        [Series(label, ends, gains, band=(low, high), markers=True)],
        title="The gain, with its 95% interval: each point covers the lines since the one before",
        x_label="corrections so far",
        y_label="gain in BLEU",
        references={"no memory": 0},
    )
