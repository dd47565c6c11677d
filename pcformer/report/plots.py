"""Figures as data, before they are drawn, and the user's choice of figures, series, ranges and size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from pcformer.errors import did_you_mean, require

if TYPE_CHECKING:  # `--help` reads View, and should not wait for matplotlib.
    from pcformer.report.figures import Chart, Series

SMALLEST_INCHES, LARGEST_INCHES = 1.5, 40.0


@dataclass(frozen=True)
class Plot:
    name: str
    """Names its files, and selects it in `View.only`."""
    series: "Sequence[Series]"
    """Empty for a heat map."""
    options: dict[str, Any]
    """The keyword arguments of `draw`."""
    draw: "Callable[..., Chart]"
    over_training: bool = True
    """Whether its horizontal axis is the step, the tokens or the time."""


@dataclass(frozen=True, kw_only=True)
class View:
    """What a report draws. By default, every figure with all its series."""

    only: Sequence[str] = ()
    """the figures to draw, by name, such as free_energy,variance_explained (default: all)"""
    metrics: Sequence[str] = ()
    """draw these keys of metrics.jsonl in one figure, in place of the usual figures"""
    series: Sequence[str] = ()
    """the lines to keep, by their names in the legends, such as "layer 0,layer 2" (default: all)"""
    x_range: Sequence[float] = field(default=(), metadata={"metavar": "LOW,HIGH"})
    """the steps, tokens or seconds to show (default: all)"""
    y_range: Sequence[float] = field(default=(), metadata={"metavar": "LOW,HIGH"})
    """the vertical range of a single figure (default: fitted to the lines)"""
    size: Sequence[float] = field(default=(), metadata={"metavar": "WIDTH,HEIGHT"})
    """each figure's size in inches (default: one column of a paper, 3.25 wide)"""

    def __post_init__(self) -> None:
        for name, ends in ("x_range", self.x_range), ("y_range", self.y_range):
            rising = len(ends) == 2 and -1e300 < ends[0] < ends[1] < 1e300
            require(not ends or rising, f"--{name} takes a low and a high number, such as 0,100.")
        fits = len(self.size) == 2 and all(SMALLEST_INCHES <= side <= LARGEST_INCHES for side in self.size)
        limits = f"from {SMALLEST_INCHES:g} to {LARGEST_INCHES:g}"
        require(not self.size or fits, f"--size takes a width and a height in inches, {limits}, such as 6.75,3.")

    def select(self, plots: Sequence[Plot]) -> list[Plot]:
        """The chosen plots, each with its chosen series. A name that matches nothing is refused."""
        if self.only or self.metrics:
            _require_known(self.only, [plot.name for plot in plots], "These runs have no figure")
            plots = [plot for plot in plots if plot.name in (*self.only, "metrics")]
        if self.series:
            labels = [line.label for plot in plots for line in plot.series if line.label]
            _require_known(self.series, labels, "These figures have no line")
            plots = [replace(plot, series=kept) for plot in plots if (kept := self._kept(plot.series))]
        require(not self.y_range or len(plots) == 1, "--y_range is for a single figure; choose one with --only.")
        return list(plots)

    def draw(self, plot: Plot) -> "Chart":
        options = plot.options | {"size": _pair(self.size)}
        if self.x_range and plot.over_training:
            options |= {"x_range": _pair(self.x_range), "y_range": None}
        if self.y_range:
            require(plot.series, f"{plot.name} is a heat map, which takes no --y_range.")
            options["y_range"] = _pair(self.y_range)
        chart = plot.draw(plot.series, **options) if plot.series else plot.draw(**options)
        chart.name = plot.name
        return chart

    def _kept(self, series: "Sequence[Series]") -> "list[Series]":
        """A line without a label, such as a layer's baseline, goes with the line of its colour."""
        colours = {line.colour for line in series if line.label in self.series}
        return [line for line in series if line.label in self.series or (not line.label and line.colour in colours)]


def _pair(values: Sequence[float]) -> tuple[float, float] | None:
    return (values[0], values[1]) if values else None


def _require_known(names: Sequence[str], known: Sequence[str], refusal: str) -> None:
    for name in names:
        require(name in known, f"{refusal} {name}.{did_you_mean(name, dict.fromkeys(known))}")
