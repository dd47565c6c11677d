"""Charts from plain data, drawn for a paper: one column wide, with no title inside, and legible in greyscale.

Put them on a `Page`, or write them with `save_figure` or `save_figures`.
"""

import codecs
import io
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, rcParams
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke
from numpy.typing import NDArray

from pcformer.errors import UserError
from pcformer.report.smoothing import Values, numbers, outline, smoothed
from pcformer.report.style import (
    HATCHES,
    HEIGHT,
    INK,
    LINE_HEIGHT,
    MUTED,
    PAGE_WIDTH,
    WIDTH,
    add_legend,
    look_of,
    set_ticks,
    shortened,
    styled,
    wrapped,
)
from pcformer.report.table import Cell, format_cell, one_line, write_csv
from pcformer.runs.files import claim_outputs, replacing

Range = tuple[float, float]

IMAGE_SUFFIXES = ".png", ".pdf", ".svg"
MOST_RANKED_LABELS = 6
MOST_MARKERS, FEW_POINTS = 25, 8
MOST_VECTOR_POINTS = 2000


class Chart(Figure):
    """A figure that keeps its data, for a CSV file. Its title is not drawn; `get_label()` gives it for a caption."""

    name: str
    """The stem of its file names."""
    columns: list[str]
    rows: Callable[[], Iterable[Sequence[Cell]]]
    """Every point as it was given, before any thinning or smoothing."""


@dataclass(frozen=True)
class Series:
    """Points under one label. None, NaN and infinity leave a gap, and an empty label stays out of the legend."""

    label: str
    x: Values
    y: Values
    _: KW_ONLY
    band: tuple[Values, Values] | None = None
    """The low and high edges of a band around a line."""
    markers: bool = False
    dashed: bool = False
    smooth: bool = False
    """Draw a moving average, over a faint line of the values themselves."""
    colour: int | None = None
    """An index into the palette, so that series can share a colour. By default, the series' own index."""
    shape: int | None = None
    """An index into the markers, to tell apart lines of one colour."""
    weight: float = 1.0
    """A factor on the size of its line and markers. A heavier line still shows under a later one with equal values."""
    sets_range: bool = True
    """Whether the y axis is fitted to it. For a line that is off the axis, the legend gives its value."""
    note: str = ""
    """Names it in the CSV, if it has no label."""


@styled()
def to_svg(figure: Figure) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    figure.set_layout_engine("none")  # Laying out is most of the work, and other formats can reuse it.
    return image.getvalue()


@styled()
def save_figure(figure: Figure, path: Path) -> None:
    """Save in the format that the suffix names, such as .png or .pdf."""
    try:
        with replacing(path) as file:
            figure.savefig(file, format=path.suffix.removeprefix("."))
    except OSError as error:
        raise UserError(f"Cannot write {path} ({error.strerror}); choose another folder.") from None


def save_figures(
    figures: Iterable[Figure], folder: Path, png: bool = False, adopt: bool = False, flag: str = "--out"
) -> None:
    """Save each chart as NAME.pdf, with its numbers in NAME.csv. `adopt` and `flag` are those of `claim_outputs`."""
    named: dict[str, Chart] = {}
    for chart in (figure for figure in figures if isinstance(figure, Chart)):
        stem = re.sub(r"[^\w.-]", "_", chart.name)
        names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
        named[next(name for name in names if name not in named)] = chart
    images = ["pdf", "png"] if png else ["pdf"]
    claim_outputs(folder, [f"{name}.{suffix}" for name in named for suffix in ("csv", *images)], adopt=adopt, flag=flag)
    for name, chart in named.items():
        for suffix in images:
            save_figure(chart, folder / f"{name}.{suffix}")
        with replacing(folder / f"{name}.csv") as file:
            write_csv(codecs.getwriter("utf-8")(file), chart.columns, chart.rows())


@styled()
def lines(
    series: Sequence[Series],
    *,
    title: str = "",
    x_label: str = "",
    y_label: str = "",
    log_x: bool = False,
    log_y: bool = False,
    x_range: Range | None = None,
    y_range: Range | None = None,
    size: tuple[float, float] | None = None,
    references: Mapping[str, float] | None = None,
    ordered: bool = False,
    dashed_label: str = "",
) -> Chart:
    """A line for each series. `references` are labelled levels, and `size` is in inches.

    `ordered` colours by rank, as suits layers. `dashed_label` is one legend entry for all unlabelled dashed lines.
    """
    figure, axes = _canvas(title, x_label, y_label or title, size)
    _record_series(figure, series, references or {}, x_label or "x", y_label or title or "y")
    places = [index if line.colour is None else line.colour for index, line in enumerate(series)]
    ranks = sorted(set(places))
    labelled = {ranks[round(rank)] for rank in np.linspace(0, len(ranks) - 1, min(len(ranks), MOST_RANKED_LABELS))}
    legend: list[tuple[str, Artist]] = []
    for index, (line, place) in enumerate(zip(series, places, strict=True)):
        look = look_of(place)
        if line.shape is not None:
            look["marker"] = look_of(line.shape)["marker"]
        if ordered:
            look |= {"color": colormaps["viridis"](0.85 * place / max(ranks[-1], 1)), "linestyle": "-"}
        # Sparse markers tell lines apart without colour. Each line's are offset, so that they do not pile up.
        named = not ordered or place in labelled
        offset = (index % 4 + 1) / 5 if named and len(series) > 1 else None
        legend.append((line.label if named else "", _draw_line(axes, line, look, log_x, offset)))
    for index, (label, level) in enumerate((references or {}).items()):
        legend.append((label, axes.axhline(level, color=MUTED, linewidth=0.8, dashes=(1 + 3 * index, 2))))
    if any(line.dashed and not line.label for line in series):
        legend.append((dashed_label, Line2D([], [], color=MUTED, linestyle="--", linewidth=0.8)))
    _set_axes(axes, series, log_x, log_y, x_range, y_range)
    for index, line in enumerate(series):
        y, (low, high) = _visible(line, x_range), axes.get_ylim()
        if legend[index][0] and y.size and (y.min() > high or y.max() < low):
            legend[index] = f"{line.label} (off the axis, near {np.median(y):.2g})", legend[index][1]
    add_legend(figure, legend, grow=size is None)
    return figure


@styled()
def scatter(
    series: Sequence[Series],
    *,
    title: str = "",
    x_label: str = "",
    y_label: str = "",
    log_x: bool = False,
    log_y: bool = False,
    y_range: Range | None = None,
    size: tuple[float, float] | None = None,
) -> Chart:
    """The points of each series, unjoined."""
    figure, axes = _canvas(title, x_label, y_label, size)
    _record_series(figure, series, {}, x_label or "x", y_label or "y")
    legend: list[tuple[str, Artist]] = []
    for index, points in enumerate(series):
        look = look_of(index if points.colour is None else points.colour)
        many = len(points.x) > MOST_VECTOR_POINTS
        look.update(linestyle="none", alpha=0.8, markersize=1.5 if many else 4, rasterized=many)
        legend.append((points.label, axes.plot(numbers(points.x), numbers(points.y), **look)[0]))
    _set_axes(axes, series, log_x, log_y, None, y_range)
    add_legend(figure, legend, grow=size is None)
    return figure


@styled()
def bars(
    categories: Sequence[Cell],
    series: Mapping[str, Values],
    *,
    title: str = "",
    value_label: str = "",
    intervals: Mapping[str, tuple[Values, Values]] | None = None,
    colours: Mapping[str, int] | None = None,
) -> Chart:
    """Horizontal bars, one for each series in each category. `intervals` gives a series' low and high ends.

    `colours` gives a place in the palette for the name of a series or, failing that, of a category.
    """
    height = 0.5 + len(categories) * (len(series) + 0.4) * LINE_HEIGHT
    figure, axes = _canvas(title, value_label or title, "", (WIDTH, max(height, HEIGHT / 2)))
    colours = colours or {}
    thickness = 0.8 / max(len(series), 1)
    legend: list[tuple[str, Any]] = []
    rows: list[list[Cell]] = []
    for index, (label, values) in enumerate(series.items()):
        places = np.arange(len(categories)) - 0.4 + (index + 0.5) * thickness
        own = [look_of(colours.get(label, colours.get(str(name), index)))["color"] for name in categories]
        fill: dict[str, Any] = {"color": own, "hatch": HATCHES[index % len(HATCHES)], "edgecolor": "white"}
        legend.append((label, axes.barh(places, numbers(values), 0.9 * thickness, linewidth=0, **fill)))
        low, high = numbers((intervals or {}).get(label, [[None] * len(categories)] * 2))
        if intervals and label in intervals:
            axes.hlines(
                places, low, high, color=INK, linewidth=1, path_effects=[withStroke(linewidth=2, foreground="w")]
            )
        rows += [[label, *row] for row in zip(categories, *map(_cells, (values, low, high)), strict=True)]
    figure.columns = ["series", "category", value_label or title or "value"]
    if intervals:
        figure.columns += ["low", "high"]
    figure.rows = lambda: [row[: len(figure.columns)] for row in rows]
    axes.set_yticks(range(len(categories)), [wrapped(shortened(category, 56), 28) for category in categories])
    spare = 0.5 + max(0, 3 - len(categories) * len(series)) / 2  # A lone bar would fill the figure's height.
    axes.set_ylim(len(categories) - 1 + spare, -spare)
    axes.yaxis.grid(False)
    set_ticks(axes.xaxis, log=False)
    add_legend(figure, legend if len(series) > 1 else [])
    return figure


@styled()
def heat_map(
    values: Sequence[Values],
    rows: Sequence[Cell],
    columns: Sequence[Cell],
    *,
    title: str = "",
    x_label: str = "",
    y_label: str = "",
    value_label: str = "",
) -> Chart:
    """values[row][column] as coloured cells, each with its number. A missing value leaves a blank cell."""
    # Many columns take the whole width of a page.
    size = WIDTH if len(columns) <= 4 else max(PAGE_WIDTH, 1.5 + 0.4 * len(columns)), max(HEIGHT, 0.7 + 0.2 * len(rows))
    figure, axes = _canvas(title, x_label, y_label, size)
    figure.columns = [y_label or "row", x_label or "column", value_label or title or "value"]
    figure.rows = partial(_grid_rows, values, rows, columns)
    grid = numbers(values)
    mesh = axes.pcolormesh(grid, cmap="cividis", edgecolor="white", linewidth=1)
    low, high = mesh.get_clim()
    figure.colorbar(mesh, label=wrapped(value_label or title), ticks=[], aspect=30, pad=0.02).outline.set_visible(False)
    for (row, column), value in np.ndenumerate(grid):
        missing = math.isnan(value)
        ink = "white" if not missing and value <= (low + high) / 2 else INK
        text = format_cell(None if missing else values[row][column])
        axes.text(column + 0.5, row + 0.5, text, color=ink, fontsize=7, ha="center", va="center")
    names = [shortened(column, 24) for column in columns]
    crowded = max(map(len, names)) * len(names) > 11 * size[0]
    slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if crowded else {}
    axes.set_xticks(np.arange(len(columns)) + 0.5, names, **slant)
    axes.set_yticks(np.arange(len(rows)) + 0.5, [shortened(row, 24) for row in rows])
    axes.invert_yaxis()
    axes.grid(False)
    axes.spines["bottom"].set_visible(False)
    return figure


@styled()
def log_heat_map(
    values: NDArray,
    rows: Sequence[Cell],
    columns: Sequence[Cell],
    *,
    title: str,
    x_label: str,
    value_label: str,
    size: tuple[float, float] | None = None,
) -> Chart:
    """For many values of many magnitudes: colours on a log scale, and the first row at the bottom. Zero stays blank."""
    figure, axes = _canvas(title, x_label, "", size)
    figure.columns, figure.rows = ["row", x_label, value_label], partial(_grid_rows, values.tolist(), rows, columns)
    grid = np.ma.masked_where(~(numbers(values) > 0), values)
    low, high = (grid.min(), grid.max()) if grid.count() else (1, 1)
    first, last = math.floor(math.log10(low)), math.floor(math.log10(high)) + 1
    mesh = axes.pcolormesh(grid, cmap="cividis", norm=LogNorm(10.0**first, 10.0**last), rasterized=True)
    ticks = 10.0 ** np.arange(first, last + 1, math.ceil((last - first) / 5))
    label = f"{value_label} (blank is 0)" if (values == 0).any() else value_label
    bar = figure.colorbar(mesh, label=wrapped(label), ticks=ticks, format="%g", aspect=25, pad=0.02)
    bar.outline.set_visible(False)
    bar.minorticks_off()
    for axis, names in (axes.xaxis, columns), (axes.yaxis, rows):
        places = range(0, len(names), math.ceil(len(names) / 9))
        axis.set_ticks(np.array(places) + 0.5, [shortened(names[place], 24) for place in places])
    axes.grid(False)
    return figure


def _canvas(title: str, x_label: str, y_label: str, size: tuple[float, float] | None) -> tuple[Chart, Axes]:
    figure = Chart(figsize=size or (WIDTH, HEIGHT))
    figure.set_label(one_line(title))
    figure.name = "_".join(re.findall(r"[^\W_]+", title.lower().partition(". ")[0]))[:60] or "figure"
    return figure, figure.add_subplot(xlabel=wrapped(x_label, 44), ylabel=wrapped(y_label))


def _record_series(figure: Chart, series: Sequence[Series], references: Mapping[str, float], x: str, y: str) -> None:
    """Give the chart its table: a row for each point, and then one for each reference level."""
    band = ["low", "high"] if any(line.band for line in series) else []
    of_colour = {line.colour: line.label for line in series if line.label}

    def rows() -> Iterator[list[Cell]]:
        for line in series:
            name = line.label or line.note or of_colour.get(line.colour, "") + (" (dashed)" if line.dashed else "")
            edges = line.band or [[None] * len(line.x) for _ in band]
            yield from ([name, *row] for row in zip(*map(_cells, [line.x, line.y, *edges]), strict=True))
        yield from ([label, None, level, *(None for _ in band)] for label, level in references.items() if label)

    figure.columns, figure.rows = ["series", x, y, *band], rows


def _grid_rows(values: Sequence[Values], rows: Sequence[Cell], columns: Sequence[Cell]) -> Iterator[list[Cell]]:
    for row, line in zip(rows, values, strict=True):
        yield from ([row, column, value] for column, value in zip(columns, _cells(line), strict=True))


def _cells(values: Values) -> Iterator[Cell]:
    for value in map(float, numbers(values)):
        yield None if math.isnan(value) else int(value) if value.is_integer() and abs(value) < 2**53 else value


def _draw_line(axes: Axes, series: Series, look: dict[str, Any], log_x: bool, marker_offset: float | None) -> Artist:
    x, y = numbers(series.x), numbers(series.y)
    if series.band is not None:
        low, high = numbers(series.band)
        kept = np.union1d(outline(low, log_x), outline(high, log_x))
        axes.fill_between(x[kept], low[kept], high[kept], color=look["color"], alpha=0.2, linewidth=0)
    kept = outline(y, log_x)
    if series.smooth:
        axes.plot(x[kept], y[kept], color=look["color"], alpha=0.2, linewidth=0.6)
    if series.dashed:
        look = look | {"linestyle": "--", "linewidth": 0.8, "markerfacecolor": "white", "markeredgewidth": 0.6}
    usual: dict[str, Any] = {"linewidth": rcParams["lines.linewidth"], "markersize": rcParams["lines.markersize"]}
    look = look | {name: series.weight * (usual | look)[name] for name in usual}
    known = np.count_nonzero(~np.isnan(y))
    # Without a marker, a lone point is invisible.
    if known > (MOST_MARKERS if series.markers else FEW_POINTS if marker_offset else 1):
        every = math.ceil(len(kept) / 5)
        look = look | ({"markevery": (int(marker_offset * every), every)} if marker_offset else {"marker": ""})
    return axes.plot(x[kept], smoothed(y, kept) if series.smooth else y[kept], **look)[0]


def _visible(series: Series, x_range: Range | None, y: Values | None = None) -> NDArray:
    """The finite values of a series, or of its band's edge `y`, within the horizontal range."""
    x, y, (low, high) = numbers(series.x), numbers(series.y if y is None else y), x_range or (-math.inf, math.inf)
    return y[(low <= x) & (x <= high) & ~np.isnan(y)]


def _set_axes(
    axes: Axes, series: Sequence[Series], log_x: bool, log_y: bool, x_range: Range | None, y_range: Range | None
) -> None:
    x = np.concatenate([[], *(numbers(each.x) for each in series)])
    y = np.concatenate([[], *(numbers(each.y) for each in series)])
    # A log axis would silently drop values of zero or less, so with those the axis stays linear.
    log_x, log_y = log_x and _positive(x), log_y and _positive(np.append(y, y_range or []))
    axes.set(xscale="log" if log_x else "linear", yscale="log" if log_y else "linear")
    if x_range is not None:
        axes.set_xlim(*x_range)
    if y_range is not None:
        axes.set_ylim(*y_range)
    elif x_range or not all(each.sets_range for each in series):
        held = [_visible(one, x_range, edge) for one in series if one.sets_range for edge in (one.y, *(one.band or ()))]
        if (values := np.concatenate([[], *held])).size:
            axes.dataLim.intervaly = values.min(), values.max()
            axes.autoscale_view(scalex=False)
    set_ticks(axes.xaxis, log_x, whole=bool(np.all(x % 1 == 0)))
    set_ticks(axes.yaxis, log_y)


def _positive(values: NDArray) -> bool:
    return bool(np.any(values > 0) and not np.any(values <= 0))
