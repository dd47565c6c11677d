"""CSV and TSV, as programs, spreadsheets and people write them."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

from pcformer.data.languages import is_language_header
from pcformer.data.readers.columns import Column, TableFile, missing, names_all, position, positions, unused_columns
from pcformer.data.readers.files import format_of
from pcformer.data.readers.lines import MAX_LINE_LENGTH, read_lines
from pcformer.errors import UserError

HEADER_SEARCH_LINES = 20
SEPARATORS = "\t,;|"
NO_SEPARATOR = "\x1f"  # In a table of one column, commas and semicolons are text.

_CELL = r'(?:"[^"]*+(?:""[^"]*+)*+"|[^"\t\n]*+)'
_SPREADSHEET_ROW = re.compile(rf"{_CELL}(?:\t{_CELL})*+")


@dataclass(frozen=True)
class _Layout:
    separator: str
    skipped_lines: int
    header: list[str]
    """Empty names, if the table has no header."""
    wanted: list[int]
    padded: bool = False
    """Whether a space follows each separator, as in a table that was typed by hand."""
    note: str = ""


@dataclass
class DelimitedFile(TableFile):
    headerless: bool = False
    """Whether a table that has just the wanted number of columns needs no header."""
    blank_rows: bool = False
    """Whether a row whose cells are all empty counts."""

    def headers(self) -> Iterator[list[str]]:
        return (_cells(line, separator) for line in self.head.values() for separator in SEPARATORS)

    def notes(self, columns: Sequence[Column]) -> Iterator[str]:
        if self.head:
            layout = self._layout(columns)
            yield from filter(None, [layout.note])
            rows = (
                _cells(line, layout.separator) for number, line in self.head.items() if number > layout.skipped_lines
            )
            filled = {index for cells in rows for index, cell in enumerate(cells) if cell.strip()}
            numbered = {index: f"number {index + 1}" for index in filled}
            names = [name or numbered.get(index, "") for index, name in enumerate(layout.header)]
            yield from unused_columns(names, layout.wanted)

    def rows(self, columns: Sequence[Column]) -> Iterator[tuple[int, list[str]]]:
        if not self.head:
            return
        layout = self._layout(columns)
        width, needed = len(layout.header), max(layout.wanted) + 1

        def body() -> Iterator[str]:
            return islice(read_lines(self.path, self.encoding), layout.skipped_lines, None)

        raw = layout.separator == "\t" and not _has_spreadsheet_quoting(body(), width)
        for number, cells in _records(body(), layout, raw, self.path):
            if not any(map(str.strip, cells)):
                # A blank line is how an empty cell is saved in a table of one column, and is no row of any other.
                if self.blank_rows and (width == 1 or len(cells) > 1):
                    yield number, [""] * len(columns)
            elif len(cells) < needed or any(cells[width:]):
                raise UserError(
                    f"{self.path}, line {number}: the table has {width} columns, but this row has {len(cells)}. "
                    "Fill in the row, or quote the cells that hold a separator."
                )
            else:
                yield number, [cells[index] for index in layout.wanted]

    @cached_property
    def head(self) -> dict[int, str]:
        """The first lines that are not empty, by number."""
        numbered = enumerate(read_lines(self.path, self.encoding), 1)
        return dict(islice(((number, line) for number, line in numbered if line.strip('\t,;" ')), HEADER_SEARCH_LINES))

    def _layout(self, columns: Sequence[Column]) -> _Layout:
        return self._under_header(columns) or self._without_header(columns) or self._one_column(columns)

    def _under_header(self, columns: Sequence[Column]) -> _Layout | None:
        """The header is the first line that names every wanted column. Lines above it are a title."""
        for place, (number, line) in enumerate(self.head.items()):
            for separator in SEPARATORS:
                header = _cells(line, separator)
                if names_all(columns, header, str(self.path)):
                    if len(header) == 1 and format_of(self.path) != ".tsv":
                        separator = NO_SEPARATOR
                    note = f"its header is line {number}, and what stands above it is not used" if place else ""
                    wanted = positions(columns, header, str(self.path))
                    return _Layout(separator, number, header, wanted, f"{separator} " in line, note)
        return None

    def _without_header(self, columns: Sequence[Column]) -> _Layout | None:
        def fitting_lines(separator: str) -> int:
            return sum(len(_cells(line, separator)) == len(columns) for line in self.head.values())

        first, line = next(iter(self.head.items()))
        separator = "\t" if "\t" in line else max(SEPARATORS, key=fitting_lines)
        cells = _cells(line, separator)
        cells = cells if any(cells[len(columns) :]) else cells[: len(columns)]
        half_named = any(position(column, cells, str(self.path)) is not None for column in columns)
        if not self.headerless or len(cells) != len(columns) or half_named or is_language_header(cells):
            return None
        names = " and ".join(f"{column.names[0]} ({column.setting})" for column in columns)
        note = f"no header names {names}, so its first row is read as {' to '.join(repr(cell[:40]) for cell in cells)}"
        return _Layout(separator, first - 1, [""] * len(cells), list(range(len(cells))), note=note)

    def _one_column(self, columns: Sequence[Column]) -> _Layout:
        header = max(islice(self.headers(), 2 * len(SEPARATORS)), key=len)
        if len(header) == len(columns) == 1 and columns[0].or_only:
            note = f"its first row, {header[0]:.40}, is read as a header. If it is data, add a row `text` above it"
            return _Layout(NO_SEPARATOR, next(iter(self.head)), header, [0], note=note)
        absent = [column for column in columns if position(column, header, str(self.path)) is None]
        names = ", ".join(column.names[0] for column in columns)
        advice = f"\nIf that row is data, the table has no header: add a first row that names its columns ({names})."
        raise missing(absent[0], header, str(self.path), advice if len(absent) == len(columns) else "")


def _cells(line: str, separator: str) -> list[str]:
    csv.field_size_limit(MAX_LINE_LENGTH)
    return next(csv.reader([line.replace("\r", " ")], delimiter=separator, skipinitialspace=True))


def _has_spreadsheet_quoting(lines: Iterable[str], width: int) -> bool:
    """Whether every quote in a TSV is where a spreadsheet would put it. If not, its quotes are text."""
    row: list[str] = []
    quotes = length = 0
    for line in lines:
        row.append(line)
        quotes += line.count('"')
        length += len(line) + 1
        if quotes % 2 == 0:
            swallows_rows = len(row) > 1 and all(part.count("\t") == width - 1 for part in row if part)
            if quotes and (swallows_rows or not _SPREADSHEET_ROW.fullmatch("\n".join(row))):
                return False
            row, quotes, length = [], 0, 0
        elif length > MAX_LINE_LENGTH:
            return False
    return not row


def _records(lines: Iterable[str], layout: _Layout, raw: bool, path: Path) -> Iterator[tuple[int, list[str]]]:
    number = first = layout.skipped_lines + 1
    if raw:
        yield from enumerate((line.split("\t") for line in lines), first)
        return
    reader = csv.reader(
        (line + "\n" for line in lines), delimiter=layout.separator, skipinitialspace=layout.padded, strict=True
    )
    try:
        for cells in reader:
            yield number, cells
            number = first + reader.line_num
    except csv.Error as error:
        fault = str(error).replace(f"'{NO_SEPARATOR}'", "the line's end")
        raise UserError(
            f"{path}, line {number}: not valid CSV ({fault}). Close each quoted cell, and double the quotes inside it."
        ) from None
