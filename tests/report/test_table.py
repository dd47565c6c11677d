import csv
import io
import math
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pcformer.report.table import Table, format_cell


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (4.04118, "4.041"),
        (0.75, "0.7500"),
        (-0.0, "0"),
        (999.99, "1,000"),
        (21345.6, "21,346"),
        (3e-7, "3.000e-07"),
        (2.5e12, "2.500e+12"),
        (661248, "661,248"),
        (np.int64(7), "7"),
        (np.float32(0.5), "0.5000"),
        (math.inf, "inf"),
        (math.nan, "nan"),
        (True, "True"),
        (None, "-"),
    ],
)
def test_number_format(value, text):
    assert format_cell(value) == text


def test_show_aligns_columns(capsys):
    Table(["kind", "loss"], [["猫", 14.5], ["predictive", None]], "Losses").show()
    assert capsys.readouterr().out.splitlines() == [
        "Losses",
        "kind         loss",
        "----------  -----",
        "猫          14.50",
        "predictive      -",
    ]


def test_show_keeps_each_cell_whole_and_inert_on_one_line(capsys, monkeypatch, awkward):
    text, shown = awkward
    monkeypatch.setenv("COLUMNS", "20")
    Table([text], [[f"{text} {'long ' * 100}\nend"]], text).show()
    title, header, _, row = capsys.readouterr().out.splitlines()
    assert title == header == shown
    assert row == rf"{shown} {'long ' * 100}\nend"


@given(st.floats(allow_nan=False), st.integers())
def test_csv_keeps_numbers_exactly(real, whole):
    _, row = csv.reader(io.StringIO(Table(["a", "b", "c"], [[real, whole, None]]).csv()))
    assert (float(row[0]), int(row[1]), row[2]) == (real, whole, "")


def test_csv_keeps_text_as_text():
    formulas = ["=1+1", "+1", "-x", "@SUM(A1)", "  =1", "\t1"]
    table = Table(["=head"], [[text] for text in [*formulas, 'a,"b"\nc', "\x1b[2J"]])
    read = [cell for (cell,) in csv.reader(io.StringIO(table.csv()))]
    assert read == ["'=head", *(f"'{text}" for text in formulas), 'a,"b"\nc', r"\x1b[2J"]


def test_latex_escapes_text():
    assert Table(["a_b", "50%"], [[r"[red] $x$ \input{f} & <#>", 0.5]], "R&D").latex().splitlines() == [
        r"\begin{table}",
        r"\centering",
        r"\caption{R\&D}",
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"a\_b & 50\% \\",
        r"\midrule",
        r"{[}red{]} \$x\$ \textbackslash{}input\{f\} \& \textless{}\#\textgreater{} & 0.5000 \\",
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]


def test_markdown_escapes_text():
    row = Table(["a"], [["_x_ top_k <script> [a](b) $x$ | &"]]).markdown().splitlines()[-1]
    assert row == r"| \_x\_ top_k &lt;script&gt; \[a\](b) \$x\$ \| &amp; |"


def test_of_figures_spreads_nested_values():
    table = Table.of_figures({"loss": 4.0, "parameters": {"total": 5}, "layers": [0.5, None]})
    assert table.rows == [["loss", 4.0], ["parameters.total", 5], ["layers", "0.5000, -"]]


def test_a_ragged_row_is_refused():
    with pytest.raises(ValueError, match="one cell for each"):
        Table(["a", "b"], [[1]])


def test_tables_need_no_matplotlib_and_reports_no_torch_or_pyplot():
    code = """
import sys, pcformer.report.table
assert "matplotlib" not in sys.modules
import pcformer.report.curves, pcformer.report.surprise
assert not {"torch", "matplotlib.pyplot"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
