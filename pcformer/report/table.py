"""One table of results, for a terminal, a spreadsheet, LaTeX or Markdown."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations
from numbers import Integral
from typing import Any, Self

from rich.cells import cell_len
from rich.console import Console

from pcformer.config import flatten
from pcformer.console import printable

Cell = str | int | float | None

_LONGEST_RULE = 30  # The most dashes under a heading; more would wrap under a column of sentences.
_MOST_CLASSES = 12  # A larger confusion matrix would not fit a terminal.
_FORMULA = re.compile(r"\s*[=+\-@]|\t")
_MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]|$~#]|(?<![^\W_])_|_(?![^\W_])")
_MARKDOWN_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # At the start of a row, these would be read as arguments of the line break before it.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


def format_cell(value: Cell) -> str:
    """Text as it is, whole numbers in full, other numbers to four significant digits, and a dash for nothing."""
    if value is None:
        return "-"
    if isinstance(value, str | bool):
        return printable(str(value))
    if isinstance(value, Integral) or value == 0:
        return f"{int(value):,}"
    return f"{value:,.0f}" if 999.95 <= abs(value) < 1e9 else f"{value:#.4g}"


def as_cell(value: Any) -> Cell:
    """Any value of a JSON result as one cell."""
    if isinstance(value, Mapping):
        return ", ".join(f"{name} {format_cell(as_cell(item))}" for name, item in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(format_cell(as_cell(item)) for item in value)
    return value


def with_output_named(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Rename layer_0 to output, for display. With `place: output`, the only error path is logged as layer_0."""
    return {
        re.sub(r"(free_energy|error|baseline)/layer_0$", r"\1/output", name): value for name, value in metrics.items()
    }


def one_line(value: Cell) -> str:
    """A formatted cell with its line breaks and tabs spelt out."""
    return format_cell(value).replace("\n", r"\n").replace("\t", r"\t")


def write_csv(file: Any, columns: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """Numbers at full precision. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_inert, columns))
    writer.writerows(map(_inert, row) for row in rows)


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    title: str = ""

    def __post_init__(self) -> None:
        if any(len(row) != len(self.columns) for row in self.rows):
            raise ValueError(f"Each row needs one cell for each of the columns {list(self.columns)}.")

    @classmethod
    def of_figures(cls, figures: Mapping[str, Any], title: str = "") -> Self:
        """A name and a value on each row. Nested names are joined with dots."""
        return cls(["name", "value"], [[name, as_cell(value)] for name, value in flatten(figures).items()], title)

    @classmethod
    def of_metrics(cls, metrics: Mapping[str, Any], title: str = "", at_output: bool = False) -> list[Self]:
        """As `of_figures`, with a table of its own for a confusion matrix."""
        numbers = with_output_named(metrics) if at_output else dict(metrics)
        confusion = numbers.pop("confusion_matrix", None)
        return [cls.of_figures(numbers, title), *([cls.of_confusion(**confusion)] if confusion else [])]

    @classmethod
    def of_confusion(cls, labels: Sequence[str], counts: Sequence[Sequence[int]]) -> Self:
        if len(labels) <= _MOST_CLASSES:
            rows: list[list[Cell]] = [[label, *row] for label, row in zip(labels, counts, strict=True)]
            return cls(["label \\ answer", *labels], rows, "Confusion matrix")
        wrong = [(true, answer) for true, answer in permutations(range(len(labels)), 2) if counts[true][answer]]
        wrong.sort(key=lambda cell: -counts[cell[0]][cell[1]])
        rows = [[labels[true], labels[answer], counts[true][answer]] for true, answer in wrong[:_MOST_CLASSES]]
        return cls(["label", "answer", "texts"], rows, "The commonest confusions")

    @classmethod
    def of_records(
        cls, records: Sequence[Mapping[str, Any]], columns: Mapping[str, str] | None = None, title: str = ""
    ) -> Self:
        """A row for each record. `columns` maps dotted keys to headings; a key that no record has gets no column."""
        rows = [flatten(record) for record in records]
        columns = columns or {key: key for row in rows for key in row}
        keys = [key for key in columns if not rows or any(key in row for row in rows)]
        return cls([columns[key] for key in keys], [[row.get(key) for key in keys] for row in rows], title)

    def records(self) -> list[dict[str, Cell]]:
        return [dict(zip(self.columns, row, strict=True)) for row in self.rows]

    @property
    def numeric(self) -> list[bool]:
        """For each column, whether it holds no text, and so lines up on the right."""
        return [not any(isinstance(row[index], str) for row in self.rows) for index in range(len(self.columns))]

    def show(self, continued: bool = False) -> None:
        """Print to standard output, one line a row however narrow the terminal is. `continued` omits the header."""
        header, *body = self._lines()
        widths = [max(map(cell_len, column)) for column in zip(header, *body, strict=True)]
        numeric = self.numeric

        def aligned(cells: list[str]) -> str:
            return "  ".join(map(_pad, cells, widths, numeric)).rstrip()

        if not continued:
            stdout = Console(highlight=False)
            if self.title:
                stdout.out(one_line(self.title), style="bold")
            stdout.out(aligned(header), style="bold")
            body.insert(0, ["-" * min(width, _LONGEST_RULE) for width in widths])
        print("\n".join(map(aligned, body)))

    def csv(self) -> str:
        text = io.StringIO()
        write_csv(text, self.columns, self.rows)
        return text.getvalue()

    def latex(self) -> str:
        """A tabular for the booktabs package; with a title, inside a captioned table."""
        header, *body = (
            " & ".join(cell.translate(_LATEX_ESCAPES) for cell in cells) + r" \\" for cells in self._lines()
        )
        alignment = "".join("r" if numeric else "l" for numeric in self.numeric)
        lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule", *body]
        lines += [r"\bottomrule", r"\end{tabular}"]
        if self.title:
            caption = rf"\caption{{{one_line(self.title).translate(_LATEX_ESCAPES)}}}"
            lines = [r"\begin{table}", r"\centering", caption, *lines, r"\end{table}"]
        return "\n".join(lines) + "\n"

    def markdown(self) -> str:
        """A pipe table; with a title, under a heading."""
        header, *body = (list(map(_markdown, cells)) for cells in self._lines())
        rule = ["---:" if numeric else "---" for numeric in self.numeric]
        heading = f"## {_markdown(one_line(self.title))}\n\n" if self.title else ""
        return heading + "".join(f"| {' | '.join(cells)} |\n" for cells in (header, rule, *body))

    def _lines(self) -> list[list[str]]:
        return [[one_line(cell) for cell in row] for row in (self.columns, *self.rows)]


def _pad(text: str, width: int, on_the_left: bool) -> str:
    padding = " " * (width - cell_len(text))
    return padding + text if on_the_left else text + padding


def _inert(cell: Cell) -> Cell:
    if not isinstance(cell, str):
        return cell
    return ("'" if _FORMULA.match(cell) else "") + printable(cell)


def _markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", text).translate(_MARKDOWN_ENTITIES)
