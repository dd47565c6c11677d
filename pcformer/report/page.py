"""One self-contained HTML page, built block by block. It has no scripts and loads nothing."""

import base64
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from pcformer.console import printable
from pcformer.errors import UserError, require
from pcformer.report.figures import IMAGE_SUFFIXES, save_figures, to_svg
from pcformer.report.style import look_of
from pcformer.report.table import Cell, Table, format_cell
from pcformer.runs.files import require_not_input, write_text

_TEMPLATES = Environment(
    loader=PackageLoader("pcformer.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["cell"] = format_cell

PAGE_SUFFIXES = ".html", ".htm"

# A browser takes minutes over a page of millions of elements.
MOST_ROWS = 2000
MOST_SPANS = 60_000

# Ever darker, so the order survives colour blindness, yet light enough to read black text on.
RAMP = (255, 255, 255), (253, 219, 150), (240, 120, 70)


@dataclass(frozen=True)
class Scale:
    """White at `low` and below, the full colour at `high` and above."""

    low: float
    high: float

    @classmethod
    def of(cls, values: Iterable[float | None]) -> Self:
        """From the 5th to the 95th percentile, so that one outlier does not wash out the rest."""
        known = sorted(value for value in values if value is not None and math.isfinite(value)) or [0.0]
        trimmed = len(known) // 20
        low, high = known[trimmed], known[-1 - trimmed]
        return cls(low, high) if low < high else cls(known[0], known[-1])

    def colour(self, value: float | None) -> str:
        share = 0.0
        if value is not None and value > self.low:
            share = 1.0 if value >= self.high else (value - self.low) / (self.high - self.low)
        return ramp_colour(share)


def ramp_colour(share: float) -> str:
    """The colour at a share of the way along the ramp, as #rrggbb."""
    position = share * (len(RAMP) - 1)
    index = min(int(position), len(RAMP) - 2)
    pairs = zip(RAMP[index], RAMP[index + 1], strict=True)
    return "#" + bytes(round(start + (end - start) * (position - index)) for start, end in pairs).hex()


@dataclass(frozen=True)
class Span:
    """A piece of a passage. It brings its own spaces."""

    text: str
    value: float | None = None
    """Shades the text."""
    title: str = ""
    """Shown on hover."""
    edit: Literal["inserted", "deleted"] | None = None


class Page:
    """Each method adds a block below the last. A `folded` block shows only its title until it is clicked."""

    def __init__(self, title: str, subtitle: str = "", colours: Mapping[str, int] | None = None) -> None:
        """`colours` maps run names to palette indices. In tables, each name gets a dot of its colour."""
        self.title, self.subtitle = title, subtitle
        self.colours = {name: look_of(place)["color"] for name, place in (colours or {}).items()}
        self.generator = "pcformer"
        self.reload_seconds: int | None = None
        self.private = False
        """Whether it quotes the user's data, so that only its owner may read the file."""
        self.charts: list[Figure] = []
        self._blocks: list[dict[str, Any]] = []

    def heading(self, text: str) -> None:
        self._add("heading", text=text)

    def paragraph(self, text: str) -> None:
        self._add("paragraph", text=text)

    def verdict(self, text: str) -> None:
        """A sentence that gives the page's main result."""
        self._add("verdict", text=text)

    def warning(self, text: str) -> None:
        self._add("warning", text=text)

    def headline(self, figures: Mapping[str, Cell]) -> None:
        """A few named numbers, in large type."""
        self._add("headline", figures=figures)

    def table(self, table: Table, *, folded: bool = False) -> None:
        """A table without rows is left out."""
        if not table.rows:
            return
        if len(table.rows) > MOST_ROWS:
            title = f"{table.title} (the first {MOST_ROWS:,} of {len(table.rows):,} rows)".strip()
            table = Table(table.columns, table.rows[:MOST_ROWS], title)
        of_names = [set(column) <= self.colours.keys() for column in zip(*table.rows, strict=True)]
        self._add("table", table=table, of_names=of_names, title=table.title, folded=folded)

    def figures(self, figures: Iterable[Figure]) -> None:
        """A grid of figures, each under its title: three to a row on a laptop, one on a phone."""
        images = []
        for figure in figures:
            self.charts.append(figure)
            images.append((figure.get_label(), figure.get_figwidth() > 5, base64.b64encode(to_svg(figure)).decode()))
        self._add("figures", images=images)

    def passage(
        self, spans: Sequence[Span], title: str = "", *, scale: Scale | None = None, folded: bool = False
    ) -> None:
        """Running text. If spans have values, a legend follows; the scale is by default that of those values."""
        if len(spans) > MOST_SPANS:
            title, spans = f"{title} (the first {MOST_SPANS:,} of {len(spans):,} pieces)".strip(), spans[:MOST_SPANS]
        if scale is None and any(span.value is not None for span in spans):
            scale = Scale.of(span.value for span in spans)
        self._add("passage", spans=spans, title=title, scale=scale, folded=folded)

    def html(self) -> str:
        template = _TEMPLATES.get_template("page.html")
        return printable(template.render(page=self, blocks=self._blocks, ramp=RAMP))

    def write(self, path: Path, figures: Path | None = None) -> None:
        """If a folder `figures` is named, each figure also goes there as a PDF, with its numbers as CSV."""
        check_page_path(path)
        try:
            write_text(path, self.html(), self.private)
        except OSError as error:
            raise UserError(f"Cannot write {path} ({error.strerror}); choose another --out.") from None
        if figures is not None:
            save_figures(self.charts, figures)

    def _add(self, kind: str, **content: Any) -> None:
        self._blocks.append({"kind": kind} | content)


def check_page_path(path: Path) -> None:
    """Refuse a name that a browser would not open, which also keeps a typo from overwriting a run's files."""
    require(path.suffix.lower() in PAGE_SUFFIXES, f"The page is HTML, so give {path} a name that ends in .html.")


def check_plot_path(path: Path, inputs: Iterable[str | Path | None] = ()) -> None:
    """Refuse a name that is neither a page's nor an image's, or that is one of the command's inputs."""
    suffixes = PAGE_SUFFIXES + IMAGE_SUFFIXES
    require(path.suffix.lower() in suffixes, f"Give {path} a name that ends in one of {', '.join(suffixes)}.")
    require_not_input(path, inputs)


def generator_of(path: Path) -> str:
    """The `generator` of the page in this file. Empty for any other file."""
    with path.open("rb") as file:
        found = re.search(rb'<meta name="generator" content="([ -~]*?)">', file.read(1024))
    return found[1].decode() if found else ""
