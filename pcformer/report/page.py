"""One self-contained HTML page, built block by block. It has no scripts and loads nothing."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from pcformer.console import printable
from pcformer.errors import UserError, require
from pcformer.report.figures import to_svg
from pcformer.report.shading import RAMP, Scale
from pcformer.report.table import Cell, Table, format_cell
from pcformer.runs.files import write_text

_TEMPLATES = Environment(
    loader=PackageLoader("pcformer.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["cell"] = format_cell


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

    def __init__(self, title: str, subtitle: str = "") -> None:
        self.title = title
        self.subtitle = subtitle
        self._blocks: list[dict[str, Any]] = []

    def heading(self, text: str) -> None:
        self._add("heading", text=text)

    def paragraph(self, text: str) -> None:
        self._add("paragraph", text=text)

    def warning(self, text: str) -> None:
        self._add("warning", text=text)

    def headline(self, figures: Mapping[str, Cell]) -> None:
        """A few named figures, set large."""
        self._add("headline", figures=figures)

    def table(self, table: Table, *, folded: bool = False) -> None:
        self._add("table", table=table, title=table.title, folded=folded)

    def figures(self, figures: Iterable[Figure]) -> None:
        """A grid of figures: two abreast on a laptop, one on a phone."""
        images = [(figure.get_suptitle(), base64.b64encode(to_svg(figure)).decode()) for figure in figures]
        self._add("figures", images=images)

    def passage(
        self, spans: Sequence[Span], title: str = "", *, scale: Scale | None = None, folded: bool = False
    ) -> None:
        """Running text. If spans have values, a legend follows; the scale is by default that of those values."""
        if scale is None and any(span.value is not None for span in spans):
            scale = Scale.of(span.value for span in spans)
        self._add("passage", spans=spans, title=title, scale=scale, folded=folded)

    def html(self) -> str:
        template = _TEMPLATES.get_template("page.html")
        return printable(template.render(title=self.title, subtitle=self.subtitle, blocks=self._blocks, ramp=RAMP))

    def write(self, path: Path) -> None:
        check_page_path(path)
        try:
            write_text(path, self.html())
        except OSError as error:
            raise UserError(f"Cannot write {path} ({error.strerror}); choose another --out.") from None

    def _add(self, kind: str, **content: Any) -> None:
        self._blocks.append({"kind": kind} | content)


def check_page_path(path: Path) -> None:
    """Refuse a name that a browser would not open, which also keeps a slip from overwriting a run's files."""
    require(path.suffix.lower() in (".html", ".htm"), f"The page is HTML, so give {path} a name that ends in .html.")
