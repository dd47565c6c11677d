import math
from statistics import fmean
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest

from pcformer.errors import UserError
from pcformer.report.figures import (
    Series,
    bars,
    heat_map,
    lines,
    save_figure,
    save_figures,
    scatter,
    to_svg,
)
from pcformer.report.smoothing import numbers, smoothed

pytestmark = pytest.mark.filterwarnings("error")


def texts(figure):
    return [element.text for element in ElementTree.fromstring(to_svg(figure)).findall(".//{*}text")]


def test_labels_stay_text_in_every_chart(awkward):
    text, shown = awkward
    series, labels = [Series(text, [1, 2], [1, 2])], {"title": text, "x_label": text, "y_label": text}
    assert texts(lines(series, references={text: 1.5}, **labels)).count(shown) == 4
    assert texts(scatter(series, **labels)).count(shown) == 3
    assert texts(bars([text], {"": [1]}, title=text, value_label=text)).count(shown) == 2
    assert texts(heat_map([[1]], ["$x^$"], ["$x^$"], **labels)).count("$x^$") == 2


@pytest.mark.parametrize(("suffix", "magic"), [("png", b"\x89PNG"), ("pdf", b"%PDF")])
def test_saving_ignores_and_restores_the_users_style(tmp_path, awkward, suffix, magic):
    with matplotlib.rc_context({"text.usetex": True}):
        save_figure(lines([Series(awkward[0], [1, 2], [1, 2])]), tmp_path / f"figure.{suffix}")
        assert matplotlib.rcParams["text.usetex"]
    assert (tmp_path / f"figure.{suffix}").read_bytes().startswith(magic)


def test_an_unwritable_place_is_a_user_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="Cannot write"):
        save_figure(lines([]), tmp_path / "file" / "figure.png")


def test_a_million_steps_stay_small_and_keep_their_spikes():
    y = np.random.default_rng(0).normal(size=1_000_000)
    y[123_456], y[654_321] = 50, -50
    figure = lines([Series("loss", np.arange(len(y)), y, smooth=True)])
    raw, _ = figure.axes[0].lines
    assert {(123_456, 50), (654_321, -50), (0, y[0]), (999_999, y[-1])} <= set(zip(*raw.get_data(), strict=True))
    assert len(to_svg(figure)) < 80_000


def test_smoothing_equals_a_plain_loop_even_after_a_huge_spike():
    y = [None if index % 7 == 3 else math.sin(index) for index in range(300)]
    y[50] = 1e30
    expected = []
    for index, value in enumerate(y):
        radius = min(index // 8, 6)
        window = [each for each in y[index - radius : index + radius + 1] if each is not None]
        expected.append(math.nan if value is None else fmean(window))
    np.testing.assert_allclose(smoothed(numbers(y), np.arange(300)), expected)


def test_a_lone_point_is_visible_among_gaps():
    series = [Series("a", [1, 2, 3], [None, 1.0, math.inf]), Series("b", [], [], smooth=True)]
    assert lines(series).axes[0].lines[0].get_marker() == "o"


def test_log_axes_have_plain_ticks_and_never_drop_a_zero():
    figure = lines([Series("", [0, 1, 2], [0.001, 1, 100_000])], log_x=True, log_y=True)
    assert (figure.axes[0].get_xscale(), figure.axes[0].get_yscale()) == ("linear", "log")
    assert {"0.01", "1", "10k"} <= set(texts(figure))


def test_bars_have_their_values_and_intervals():
    (axes,) = bars(["a", "b"], {"": [1, -2]}, intervals={"": ([0, -3], [2, -1])}).axes
    assert [bar.get_width() for bar in axes.patches] == [1, -2]
    assert [segment.tolist() for segment in axes.collections[0].get_segments()] == [
        [[0, 0], [2, 0]],
        [[-3, 1], [-1, 1]],
    ]


def test_heat_map_writes_each_value_in_its_cell():
    axes, _ = heat_map([[1.0, None, 3.0], [4.0, 5.0, 6.0]], ["a", "b"], [0, 0.05, 1]).axes
    cells = {text.get_position(): text.get_text() for text in axes.texts}
    assert (cells[2.5, 0.5], cells[1.5, 0.5], cells[0.5, 1.5]) == ("3.000", "-", "4.000")
    assert [label.get_text() for label in axes.get_xticklabels()] == ["0", "0.05", "1"]


def test_every_kind_of_chart_is_saved_for_a_column_with_its_numbers(tmp_path):
    labels = {"title": "The title", "x_label": "x", "y_label": "y"}
    charts = [
        lines([Series("=a", [1, 2], [0.5, None], band=([0.25, 1], [0.75, 2]))], references={"chance": 0.1}, **labels),
        scatter([Series("a", [1], [1 / 3])], **labels),
        bars(["c"], {"a": [2]}, title="The title", value_label="y"),
        heat_map([[1.5, None]], ["r"], ["c", "d"], value_label="z", **labels),
    ]
    save_figures(charts, tmp_path)
    names = ["the_title", "the_title_2", "the_title_3", "the_title_4"]
    assert [(tmp_path / f"{name}.csv").read_text() for name in names] == [
        "series,x,y,low,high\n'=a,1,0.5,0.25,0.75\n'=a,2,,1,2\nchance,,0.1,,\n",
        f"series,x,y\na,1,{1 / 3}\n",
        "series,category,y\na,c,2\n",
        "y,x,z\nr,c,1.5\nr,d,\n",
    ]
    for name, chart in zip(names, charts, strict=True):
        assert b"/MediaBox [ 0 0 234 " in (tmp_path / f"{name}.pdf").read_bytes()  # 3.25 inches, in points.
        assert "The title" not in texts(chart)


def test_a_heavier_line_shows_under_an_equal_one():
    under, over = lines([Series("a", [1, 2], [1, 1], weight=2), Series("b", [1, 2], [1, 1])]).axes[0].lines
    assert (under.get_linewidth(), under.get_markersize()) == (2 * over.get_linewidth(), 2 * over.get_markersize())


def test_no_two_lines_differ_by_colour_alone():
    drawn = lines([Series(str(n), [1, 2], [n, n]) for n in range(12)]).axes[0].lines
    assert len({(line.get_marker(), line.get_linestyle()) for line in drawn}) == 12
