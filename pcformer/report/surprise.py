"""A text with each token shaded by its prediction error, in a terminal, as JSON or on a page.

A long text passes through in blocks, so that memory does not grow with its length times the model's depth.
"""

import heapq
import math
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol, Self, runtime_checkable

from rich.console import Console
from rich.text import Text

from pcformer.console import printable
from pcformer.errors import require
from pcformer.report.figures import IMAGE_SUFFIXES, Chart, Series, lines, save_figure, save_figures
from pcformer.report.page import MOST_SPANS, Page, Scale, Span, check_page_path, check_plot_path, ramp_colour
from pcformer.report.table import Table, format_cell
from pcformer.runs.files import to_json

SURPRISAL = "Surprisal in nats"
MAX_CHARACTERS = 2_000_000
STRETCH = 128
BLOCK = 64 * STRETCH
MOST_SURPRISING_STRETCHES = 10


class SurpriseReport(Protocol):
    """What a task hands to `pcformer surprise`."""

    def present(self, layer: int | None, as_json: bool, out: Path | None) -> None:
        """Print it, and write a page or an image to `out`."""


@runtime_checkable
class ShowsSurprise(Protocol):
    """A task that `pcformer surprise` can use."""

    def surprise_report(self, *inputs: Any, **options: Any) -> SurpriseReport: ...


def write_page_or_image(page: Page, image: Chart, out: Path) -> None:
    """Write the image or the page, as the suffix of `out` says. A page's figures also go into a folder beside it."""
    check_plot_path(out)
    if out.suffix.lower() in IMAGE_SUFFIXES:
        save_figure(image, out)
    else:
        save_figures(page.charts, out.with_name(f"{out.stem}-figures"))
        page.private = True
        page.write(out)


def error_name(layer: int | None, layers: int) -> str:
    """The measure's title. A model with one error path gets no layer number, since that may be at the output."""
    return "Mean prediction error" if layer is None or layers == 1 else f"Prediction error in layer {layer}"


@dataclass(frozen=True)
class Surprise:
    """How unexpected each token of a text was. A token that a layer had not predicted has NaN there."""

    pieces: list[str]
    """The tokens' text, spaces included, so that joining them gives the text."""
    errors: list[list[float]]
    """The mean squared prediction error, as [layer][token]. Empty for a model that predicts nothing."""
    surprisal: list[float]
    """-ln p(token), for each token."""

    @classmethod
    def joined(cls, parts: Sequence["Surprise"]) -> Self:
        layers = zip(*(part.errors for part in parts), strict=True)
        pieces, surprisal = ([*chain(*(getattr(part, name) for part in parts))] for name in ("pieces", "surprisal"))
        return cls(pieces, [[*chain(*layer)] for layer in layers], surprisal)

    def cut(self, start: int, stop: int | None = None) -> "Surprise":
        return Surprise(self.pieces[start:stop], [row[start:stop] for row in self.errors], self.surprisal[start:stop])

    def measures(self, layer: int | None = None) -> dict[str, list[float]]:
        """The prediction error, if the model has one, and then surprisal."""
        error = {error_name(layer, len(self.errors)): self.error(layer)} if self.errors or layer is not None else {}
        return error | {SURPRISAL: self.surprisal}

    def error(self, layer: int | None = None) -> list[float]:
        """Each token's error in one layer, or its mean over the layers."""
        if layer is None:
            return [fmean(token) for token in zip(*self.errors, strict=True)]
        last = len(self.errors) - 1
        require(self.errors, "This model has no prediction error, only surprisal; leave out --depth.")
        require(0 <= layer <= last, f"The model has no layer {layer}; choose --depth from 0 to {last}.")
        return self.errors[layer]


def show_surprise(surprise: Surprise, layer: int | None = None) -> None:
    """Print the shaded text or, where standard output cannot show shades, a table of the tokens."""
    TextSurprise([surprise]).present(layer, as_json=False, out=None)


def write_surprise(surprise: Surprise, out: Path) -> None:
    check_page_path(out)
    excerpts = _Excerpts(layer=None)
    for block in _blocks([surprise]):
        excerpts.add(block)
    excerpts.write(out)


@dataclass(frozen=True)
class TextSurprise:
    """The consecutive parts of one text, which may still have to be computed."""

    parts: Iterable[Surprise]

    def present(self, layer: int | None, as_json: bool, out: Path | None) -> None:
        excerpts, stdout = _Excerpts(layer), Console()
        blocks = map(excerpts.add, _blocks(self.parts))
        if as_json:
            _print_json(blocks)
        elif stdout.color_system and not stdout.no_color:
            # Sixteen colours cannot show a ramp, and terminals that claim no more, such as TERM=xterm, do show 256.
            _print_shaded(blocks, layer, stdout if stdout.color_system == "truecolor" else Console(color_system="256"))
        else:
            for number, block in enumerate(blocks):
                measures, tokens = block.measures(layer), [f'"{piece}"' for piece in block.pieces]
                rows = list(zip(tokens, *map(_cells, measures.values()), strict=True))
                Table(["Token", *measures], rows).show(continued=number > 0)
        if out:
            excerpts.write(out)


def _blocks(parts: Iterable[Surprise]) -> Iterator[Surprise]:
    """The same tokens, BLOCK at a time."""
    waiting: list[Surprise] = []
    for part in parts:
        waiting.append(part)
        if (size := sum(len(each.pieces) for each in waiting)) >= BLOCK:
            whole, full = Surprise.joined(waiting), size - size % BLOCK
            yield from (whole.cut(start, start + BLOCK) for start in range(0, full, BLOCK))
            waiting = [whole.cut(full)]
    if any(part.pieces for part in waiting):
        yield Surprise.joined(waiting)


def _print_json(blocks: Iterable[Surprise]) -> None:
    """Print all blocks as one `Surprise`. Each list is buffered in a temporary file, which bounds memory."""
    with ExitStack() as stack:
        files: list = []
        for block in blocks:
            lists, comma = [block.pieces, block.surprisal, *block.errors], ", " if files else ""
            files = files or [stack.enter_context(tempfile.TemporaryFile("w+", encoding="ascii")) for _ in lists]
            for file, values in zip(files, lists, strict=True):
                file.write(comma + to_json(values)[1:-1])
        layers = files[2:]
        openings = ['{"pieces": [', '], "surprisal": [']
        openings += ["], [" if number else '], "errors": [[' for number in range(len(layers))]
        for opening, file in zip(openings, files, strict=True):
            print(opening, end="")
            file.seek(0)
            shutil.copyfileobj(file, sys.stdout)
        print("]]}" if layers else '], "errors": []}')


def _print_shaded(blocks: Iterable[Surprise], layer: int | None, stdout: Console) -> None:
    """The first block sets the colour scale for the whole text."""
    name, scale = "", None
    for block in blocks:
        name, values = next(iter(block.measures(layer).items()))
        scale, text = scale or Scale.of(values), Text()
        for piece, value in zip(block.pieces, values, strict=True):
            text.append(printable(piece), f"#000000 on {scale.colour(value)}")
        stdout.print(text, soft_wrap=True, end="")
    if scale:
        legend = Text(f"\n\n{name}: {format_cell(scale.low)} ")
        for step in range(11):
            legend.append(" ", f"on {ramp_colour(step / 10)}")
        stdout.print(legend.append(f" {format_cell(scale.high)}"), soft_wrap=True)


@dataclass
class _Excerpts:
    """What a page has room for: a text's beginning, its most surprising stretches, and the mean of every stretch."""

    layer: int | None
    tokens: int = 0
    beginning: list[Surprise] = field(default_factory=list)
    means: dict[str, list[float]] = field(default_factory=dict)
    highest: list[tuple[float, int, Surprise]] = field(default_factory=list)

    def add(self, block: Surprise) -> Surprise:
        if (room := MOST_SPANS // (len(block.errors) + 2) - self.tokens) > 0:
            self.beginning.append(block.cut(0, room))
        measures = block.measures(self.layer)
        for start in range(0, len(block.pieces), STRETCH):
            means = {name: _mean(values[start : start + STRETCH]) for name, values in measures.items()}
            for name, mean in means.items():
                self.means.setdefault(name, []).append(mean)
            self.highest.append((next(iter(means.values())), self.tokens + start, block.cut(start, start + STRETCH)))
        self.highest = heapq.nlargest(MOST_SURPRISING_STRETCHES, self.highest, key=lambda stretch: stretch[0])
        self.tokens += len(block.pieces)
        return block

    def write(self, out: Path) -> None:
        shown = Surprise.joined(self.beginning)
        page = Page("Surprise", f"{self.tokens:,} tokens. Darker is less expected; hover for a token's value.")
        if shown.errors:
            page.paragraph(
                "Prediction error is the squared distance between what a layer observes at a token and what it had "
                "predicted; predicting zero scores 1. Surprisal is -ln p(token), which any language model has."
            )
        if len(shown.pieces) < self.tokens:
            self._add_overview(page, shown)
        for name, values in shown.measures().items():
            page.passage(_spans(shown.pieces, values), name)
        if (layers := len(shown.errors)) > 1:
            page.heading("By layer")
            page.paragraph("Each layer is shaded on its own scale.")
            for layer, errors in enumerate(shown.errors):
                page.passage(_spans(shown.pieces, errors), error_name(layer, layers), folded=True)
        write_page_or_image(page, next(self._charts(shown)), out)

    def _add_overview(self, page: Page, shown: Surprise) -> None:
        page.warning(
            f"A page has room for the first {len(shown.pieces):,} tokens and the most surprising stretches. "
            "--json gives every token."
        )
        page.figures(self._charts(shown))
        page.heading("The most surprising stretches")
        name, usual = next(iter(shown.measures(self.layer).items()))
        for mean, start, stretch in self.highest:
            title = f"From token {start:,}: {name.lower()} {format_cell(mean)}"
            page.passage(_spans(stretch.pieces, stretch.measures(self.layer)[name]), title, scale=Scale.of(usual))
        page.heading("The beginning")

    def _charts(self, shown: Surprise) -> Iterator[Chart]:
        step, curves = (STRETCH, self.means) if len(shown.pieces) < self.tokens else (1, shown.measures(self.layer))
        for name, values in curves.items():
            title = name if step == 1 else f"{name}, over stretches of {step} tokens"
            series = Series("", range(0, step * len(values), step), values)
            yield lines([series], title=title, x_label="token", y_label=name.lower())


def _mean(values: list[float]) -> float:
    return fmean([value for value in values if not math.isnan(value)] or [0.0])


def _cells(values: list[float]) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values]


def _spans(pieces: list[str], values: list[float]) -> list[Span]:
    pairs = zip(pieces, _cells(values), strict=True)
    return [Span(piece, value, "not predicted" if value is None else format_cell(value)) for piece, value in pairs]
