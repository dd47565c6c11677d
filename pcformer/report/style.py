"""How every chart looks: its size, colours, labels, ticks and legend."""

import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from pcformer.report.table import Cell, one_line

WIDTH, HEIGHT, LINE_HEIGHT = 3.25, 2.1, 0.15  # In inches: one column of a two-column paper.
PAGE_WIDTH = 6.75
LEGEND_CHARACTERS = 58

# The colours of Okabe and Ito, which stay apart under every common colour blindness; their yellow is too pale.
# Dark and light alternate, and each also has its own marker or hatching, so that a print in grey loses nothing.
PALETTE = "#0072b2", "#e69f00", "#222222", "#cc79a7", "#009e73", "#56b4e9", "#d55e00"
_SHAPES = "os^DvPX"
HATCHES = "", "/////", "-----", "xxxxx", "\\\\\\\\\\", ".....", "|||||"
_DASHES = "-", "-.", ":"
INK, MUTED, RULE = "#1c2430", "#4a5462", "#e4e8ee"

_STYLE: dict[str, Any] = {
    "axes.axisbelow": True,
    "axes.edgecolor": "#aab2bd",
    "axes.grid": True,
    "axes.labelcolor": INK,
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.xmargin": 0.02,
    "figure.constrained_layout.h_pad": 0.03,
    "figure.constrained_layout.use": True,
    "figure.constrained_layout.w_pad": 0.04,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "font.size": 7.5,
    "grid.color": RULE,
    "grid.linewidth": 0.6,
    "hatch.linewidth": 0.5,
    "legend.columnspacing": 1.0,
    "legend.borderpad": 0.1,
    "legend.fontsize": 7,
    "legend.handletextpad": 0.5,
    "legend.labelspacing": 0.3,
    "legend.frameon": False,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.2,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "savefig.dpi": 300,
    "svg.fonttype": "none",  # The browser draws the text, so every script shows.
    "svg.hashsalt": "pcformer",
    "text.color": INK,
    "text.parse_math": False,
    "xtick.color": MUTED,
    "xtick.major.size": 0,
    "xtick.minor.size": 0,
    "ytick.color": MUTED,
    "ytick.major.size": 0,
    "ytick.minor.size": 0,
}


@contextmanager
def styled() -> Iterator[None]:
    """Our style in place of the user's own, which is restored afterwards. Both building and drawing need it."""
    with matplotlib.style.context(_STYLE, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        yield


def wrapped(label: str, width: int = 30) -> str:
    """Wrap an axis label, keeping a unit in brackets on one line if it fits."""
    name, bracket, unit = (label := shortened(label, 3 * width)).partition(" (")
    parts = [name, f"({unit}"] if bracket and len(label) > width else [label]
    return "\n".join(textwrap.fill(part, width) for part in parts)


def shortened(value: Cell, most: int) -> str:
    """One line of at most so many characters. Both ends are kept, since either may tell labels apart."""
    text = f"{value:g}" if isinstance(value, float) else one_line(value)
    return text if len(text) <= most else f"{text[: most // 2 - 1]}…{text[-(most // 2) :]}"


def look_of(place: int) -> dict[str, Any]:
    lap, colour = divmod(place, len(PALETTE))
    shape = _SHAPES[(colour + lap) % len(_SHAPES)]
    return {"color": PALETTE[colour], "linestyle": _DASHES[lap % len(_DASHES)], "marker": shape}


def set_ticks(axis: Axis, log: bool, whole: bool = False) -> None:
    """A few ticks at round numbers, written without mathtext."""
    low, high = axis.get_view_interval()
    if log and high > 8 * low:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
    elif log:
        axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    else:
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=whole, min_n_ticks=1 if whole else 3))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(lambda value, _: _tick(value, abbreviate=1e4 <= high < 1e13))


def _tick(value: float, abbreviate: bool) -> str:
    for unit, suffix in (1e9, "B"), (1e6, "M"), (1e3, "k"):
        if abbreviate and abs(value) >= unit:
            return f"{value / unit:.10g}{suffix}"
    return f"{value:.10g}"


def add_legend(figure: Figure, entries: Sequence[tuple[str, Any]], grow: bool = True) -> None:
    """Below the axes, where it hides no data. With `grow`, the figure grows to hold it."""
    room = round(LEGEND_CHARACTERS * figure.get_figwidth() / WIDTH)
    labels = [shortened(label, room - 8) for label, _ in entries if label]
    if not labels:
        return
    sizes = np.array([len(label) + 7 for label in labels])
    widths = {n: sum(column.max() for column in np.array_split(sizes, n)) for n in range(1, len(labels) + 1)}
    fitting = [n for n, width in widths.items() if width <= room]
    columns = min(fitting, key=lambda n: math.ceil(len(labels) / n))
    if grow:
        figure.set_figheight(figure.get_figheight() + LINE_HEIGHT * math.ceil(len(labels) / columns))
    figure.legend([drawn for label, drawn in entries if label], labels, loc="outside lower center", ncols=columns)
