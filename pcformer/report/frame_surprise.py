"""The error along a sequence of frames, in a terminal, on a page or as an image."""

from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from pcformer.errors import require
from pcformer.report.figures import Chart, Series, lines
from pcformer.report.page import Page
from pcformer.report.surprise import SURPRISAL, error_name, write_page_or_image
from pcformer.report.table import Cell, Table, format_cell
from pcformer.runs.files import to_json

PEAKS, PEAK_RADIUS = 5, 3
PLOT_COLUMNS, PLOT_ROWS = 64, 8
_EIGHTHS = " ▁▂▃▄▅▆▇█"

SQUARED_ERROR, BY_LAYER = "Squared error", "Prediction error by layer"
_HOW_TO_READ = (
    "Squared error compares a frame with its prediction, in units of the training data's variance. Prediction error, "
    "which a plain model lacks, compares what a layer observes with what it expected; predicting zero scores 1."
)


@dataclass(frozen=True)
class FrameSurprise:
    """How unexpected each frame was, in standardised units. A frame that nothing predicted, such as 0, has NaN."""

    mse: list[float]
    """The squared error of the model's prediction of each frame."""
    last_frame_mse: list[float]
    """That of repeating the frame before."""
    streams: dict[str, list[float]]
    """`mse` within each predicted stream."""
    errors: list[list[float]]
    """The layers' own prediction errors, as [layer][frame]. Empty for a plain model."""
    surprisal: list[float] | None = None
    """-ln p(frame) in nats per channel, for a model with the Gaussian loss."""
    frame_seconds: float | None = None
    """The time from one frame to the next, for sound."""

    def measures(self, layer: int | None = None) -> dict[str, list[float]]:
        """The model's loss and, if it has one, the prediction error in one layer or its mean over the layers."""
        loss = {SQUARED_ERROR: self.mse} if self.surprisal is None else {SURPRISAL: self.surprisal}
        name = error_name(layer, len(self.errors))
        if layer is None:
            return loss | {name: np.mean(self.errors, 0).tolist()} if self.errors else loss
        require(self.errors, "A plain model has no prediction error in its layers; leave out --depth.")
        require(0 <= layer < len(self.errors), f"--depth must be from 0 to {len(self.errors) - 1}, not {layer}.")
        return loss | {name: self.errors[layer]}

    def as_json(self, layer: int | None = None) -> dict[str, Any]:
        found = map(peaks, self.measures(layer).values())
        return asdict(self) | {"peaks": next(found), "error_peaks": next(found, None)}

    def present(self, layer: int | None, as_json: bool, out: Path | None) -> None:
        if as_json:
            print(to_json(self.as_json(layer)))
        else:
            show_frame_surprise(self, layer)
        if out:
            write_frame_surprise(self, out, layer)


def peaks(curve: list[float]) -> list[int]:
    """The most surprising frames, highest first. A frame next to a higher peak belongs to that one."""
    found: list[int] = []
    for frame in sorted(np.flatnonzero(~np.isnan(curve)).tolist(), key=lambda frame: -curve[frame]):
        if len(found) < PEAKS and all(abs(frame - peak) > PEAK_RADIUS for peak in found):
            found.append(frame)
    return found


def show_frame_surprise(surprise: FrameSurprise, layer: int | None = None) -> None:
    for name, curve in surprise.measures(layer).items():
        print(f"{name}, by frame\n{_text_plot(curve)}\n")
        _peak_table(surprise, name, curve).show()
        print()
    Table.of_figures(_summary(surprise)).show()


def write_frame_surprise(surprise: FrameSurprise, out: Path, layer: int | None = None) -> None:
    """A page with every curve or, if the name is that of an image, the loss alone, or the error in `layer`."""
    figures = _figures(surprise, layer)
    page = Page("Surprise", "How unexpected each frame was.")
    page.headline(_summary(surprise))
    page.paragraph(_HOW_TO_READ)
    page.figures(figures)
    for name, curve in surprise.measures(layer).items():
        page.table(_peak_table(surprise, name, curve))
    write_page_or_image(page, figures[0 if layer is None else 1], out)


def _summary(surprise: FrameSurprise) -> dict[str, Cell]:
    return {
        "Frames": len(surprise.mse),
        "Mean squared error": fmean(surprise.mse[1:]),
        "Repeating the last frame": fmean(surprise.last_frame_mse[1:]),
    }


def _peak_table(surprise: FrameSurprise, name: str, curve: list[float]) -> Table:
    columns = {name: curve, SQUARED_ERROR: surprise.mse, "Repeating the last frame": surprise.last_frame_mse}
    if len(surprise.streams) > 1:
        columns |= {f"In {stream}": errors for stream, errors in surprise.streams.items()}
    if surprise.frame_seconds:
        columns = {"Seconds": [frame * surprise.frame_seconds for frame in range(len(curve))]} | columns
    rows = [[frame, *(column[frame] for column in columns.values())] for frame in peaks(curve)]
    return Table(["Frame", *columns], rows, f"Peaks of {name.lower()}")


def _figures(surprise: FrameSurprise, layer: int | None) -> list[Chart]:
    time = np.arange(len(surprise.mse)) * (surprise.frame_seconds or 1)
    charts = {name: [Series("", time, curve)] for name, curve in surprise.measures(layer).items()}
    # The baseline comes first and sets no range, so that it neither hides nor flattens the model's line.
    baseline = Series("repeating the last frame", time, surprise.last_frame_mse, colour=1, sets_range=False)
    charts[SQUARED_ERROR] = [baseline, Series("model", time, surprise.mse, colour=0)]
    if len(surprise.streams) > 1:
        charts["Squared error by stream"] = [Series(name, time, curve) for name, curve in surprise.streams.items()]
    if len(surprise.errors) > 1:
        charts[BY_LAYER] = [Series(f"layer {number}", time, curve) for number, curve in enumerate(surprise.errors)]
    return [
        lines(
            series,
            title=title,
            x_label="seconds" if surprise.frame_seconds else "frame",
            y_label=title.lower().partition(" by ")[0],
            ordered=title == BY_LAYER,
        )
        for title, series in charts.items()
    ]


def _text_plot(values: list[float]) -> str:
    """Bars from frame 1 on. Each column shows the highest of its frames, so that no peak is lost."""
    curve = np.nan_to_num(np.array(values[1:], np.float32)).astype(float)
    columns = np.array([part.max() for part in np.array_split(curve, min(PLOT_COLUMNS, len(curve)))])
    low, high = min(0.0, columns.min()), columns.max()
    eighths = np.ceil(8 * PLOT_ROWS * (columns - low) / (high - low or 1)).astype(int).clip(min=1)
    labels = {PLOT_ROWS - 1: format_cell(high), 0: format_cell(low)}
    rows = [
        f"{labels.get(row, ''):>9} |" + "".join(_EIGHTHS[level] for level in (eighths - 8 * row).clip(0, 8))
        for row in reversed(range(PLOT_ROWS))
    ]
    axis = f"{'':11}1 {len(curve):>{max(1, len(columns) - 2)}}"
    return "\n".join(row.rstrip() for row in [*rows, axis])
