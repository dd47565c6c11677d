"""One streaming reader of named columns, for JSON Lines, Parquet, CSV and TSV."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from pcformer.config.data import DataConfig
from pcformer.console import say
from pcformer.data.readers.lines import MAX_LINE_LENGTH, read_lines, reading
from pcformer.errors import UserError, require


@dataclass(frozen=True)
class Column:
    """A wanted column: the first of `names` that the table has, in any letter case."""

    setting: str
    """The setting that names the column, for messages."""
    names: tuple[str, ...]
    or_only: bool = False
    """Whether a table's only column will do, whatever its name."""
    per_row: bool = False
    """Whether each line of JSON may offer another of the names."""
    paired: bool = False
    """Whether a later name counts only if the other paired columns also go by theirs."""


def text_column(config: DataConfig) -> Column:
    if config.text_column:
        return Column("data.text_column", (config.text_column,))
    return Column("data.text_column", ("text", "sentence"), or_only=True)


def pair_columns(config: DataConfig) -> list[Column]:
    """Beside a column `de`, one called `source` more likely says where a sentence came from."""
    return [
        Column("data.source", (config.source, "source"), paired=True),
        Column("data.target", (config.target, "target"), paired=True),
    ]


def position(column: Column, header: Sequence[str], where: str) -> int | None:
    for name in column.names:
        alike = [index for index, cell in enumerate(header) if cell.strip().casefold() == name.casefold()]
        matches = [index for index in alike if header[index] == name] or alike
        require(len(matches) < 2, f"{where} has {len(matches)} columns named {name}; rename all but one.")
        if matches:
            return matches[0]
    return None


def positions(columns: Sequence[Column], header: Sequence[str], where: str) -> list[int]:
    found = []
    for column in columns:
        index = 0 if column.or_only and len(header) == len(columns) == 1 else position(column, header, where)
        if index is None:
            raise missing(column, header, where)
        found.append(index)
    first_names = [replace(column, names=column.names[:1]) for column in columns if column.paired]
    absent = [column for column in first_names if position(column, header, where) is None]
    if 0 < len(absent) < len(first_names):
        raise missing(absent[0], header, where)
    return found


def missing(column: Column, header: Sequence[str], where: str) -> UserError:
    present = ", ".join(cell[:40] for cell in header[:20]) or "none"
    return UserError(f"{where} has no column {' or '.join(column.names)} (it has: {present}); set {column.setting}.")


HEADER_SEARCH_LINES = 20
SEPARATORS = "\t,;"
NO_SEPARATOR = "\x1f"  # In a table of one column, commas and semicolons are text.

_CELL = r'(?:"[^"]*+(?:""[^"]*+)*+"|[^"\t\n]*+)'
_SPREADSHEET_ROW = re.compile(rf"{_CELL}(?:\t{_CELL})*+")


@dataclass(frozen=True)
class _Layout:
    separator: str
    skipped_lines: int
    width: int
    wanted: list[int]
    padded: bool = False
    """Whether a space follows each separator, as in a table that was typed by hand."""


def delimited_rows(
    path: Path, columns: Sequence[Column], encoding: str, headerless: bool
) -> Iterator[tuple[int, list[str]]]:
    """The line number and the wanted cells of each row that is not empty."""
    head = _head(path, encoding)
    if not head:
        return
    layout = _named_layout(head, columns, path) or _unnamed_layout(head, columns, path, headerless)

    def body() -> Iterator[str]:
        return islice(read_lines(path, encoding), layout.skipped_lines, None)

    raw = layout.separator == "\t" and not _has_spreadsheet_quoting(body(), layout.width)
    needed = max(layout.wanted) + 1
    for number, cells in _records(body(), layout, raw, path):
        if not any(map(str.strip, cells)):
            continue
        if len(cells) < needed or any(cells[layout.width :]):
            raise UserError(
                f"{path}, line {number}: the table has {layout.width} columns, but this row has {len(cells)}. "
                "Fill in the row, or quote the cells that hold a separator."
            )
        yield number, [cells[index] for index in layout.wanted]


def has_header(path: Path, columns: Sequence[Column], encoding: str) -> bool:
    return _named_layout(_head(path, encoding), columns, path) is not None


def _head(path: Path, encoding: str) -> dict[int, str]:
    """The first lines that are not empty, by number."""
    numbered = ((number, line) for number, line in enumerate(read_lines(path, encoding), 1) if line.strip('\t,;" '))
    return dict(islice(numbered, HEADER_SEARCH_LINES))


def _named_layout(head: dict[int, str], columns: Sequence[Column], path: Path) -> _Layout | None:
    """The header is the first line that names every wanted column. Lines above it are a title."""
    for number, line in head.items():
        for separator in SEPARATORS:
            header = _cells(line, separator)
            if all(position(column, header, str(path)) is not None for column in columns):
                if len(header) == 1 and ".tsv" not in path.name.lower():
                    separator = NO_SEPARATOR
                wanted = positions(columns, header, str(path))
                return _Layout(separator, number, len(header), wanted, padded=f"{separator} " in line)
    return None


def _unnamed_layout(head: dict[int, str], columns: Sequence[Column], path: Path, headerless: bool) -> _Layout:
    first, line = next(iter(head.items()))
    for separator in SEPARATORS if headerless else ():
        cells = _cells(line, separator)
        half_named = any(position(column, cells, str(path)) is not None for column in columns)
        if len(cells) == len(columns) and not half_named:
            return _Layout(separator, first - 1, len(cells), list(range(len(cells))))
    header = max((_cells(line, separator) for line in islice(head.values(), 2) for separator in SEPARATORS), key=len)
    if len(header) == len(columns) == 1 and columns[0].or_only:
        say(f"{path}: its first row, {header[0]:.40}, is read as a header. If it is data, add a row `text` above it.")
        return _Layout(NO_SEPARATOR, first, 1, [0])
    raise missing(next(c for c in columns if position(c, header, str(path)) is None), header, str(path))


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
        raise UserError(
            f"{path}, line {number}: not valid CSV ({error}). Close each quoted cell, and double the quotes inside it."
        ) from None


JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
DELIMITED_SUFFIXES = (".csv", ".tsv")
TABLE_SUFFIXES = (*JSON_SUFFIXES, *DELIMITED_SUFFIXES, ".parquet")
NESTED_COLUMN = "translation"  # The hub keeps parallel text in one column of this name, with a field per language.
PARQUET_BATCH_ROWS = 1024


class Row(NamedTuple):
    number: int
    """The line on which the row starts, or its place in a Parquet file, from 1."""
    cells: list[str]


def format_of(path: Path) -> str:
    """The lower-cased extension, under any `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_table(path: Path) -> bool:
    return format_of(path) in TABLE_SUFFIXES


def read_table(
    path: Path, columns: Sequence[Column], encoding: str = "utf-8", *, headerless: bool = False
) -> Iterator[Row]:
    """The wanted columns of each row, as text: a number is spelt out and a null is empty.

    With `headerless`, a CSV or TSV file that has just the wanted number of columns needs no header.
    """
    rows: Iterator[tuple[int, Sequence[Any]]]
    if format_of(path) == ".parquet":
        rows = _parquet_rows(path, columns)
    elif format_of(path) in JSON_SUFFIXES:
        rows = _json_rows(path, columns, encoding)
    else:
        rows = delimited_rows(path, columns, encoding, headerless)
    for number, values in rows:
        yield Row(number, [_as_text(*pair, path, number) for pair in zip(values, columns, strict=True)])


def _as_text(value: Any, column: Column, path: Path, number: int) -> str:
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, int | float):
        return json.dumps(value)
    raise UserError(f"{path}, row {number}: found a {type(value).__name__} instead of text; check {column.setting}.")


def _json_rows(path: Path, columns: Sequence[Column], encoding: str) -> Iterator[tuple[int, list[Any]]]:
    keys: list[str] = []
    for number, line in enumerate(read_lines(path, encoding), 1):
        if not line.strip():
            continue
        record = _json_object(line, path, number)
        if isinstance(record.get(NESTED_COLUMN), dict):
            record.update(record.pop(NESTED_COLUMN))
        if not keys or any(column.per_row for column in columns) or not all(key in record for key in keys):
            header = list(record)
            keys = [header[index] for index in positions(columns, header, f"{path}, line {number},")]
            # The first row settles the columns: a later row cannot offer another key instead.
            columns = [c if c.per_row else Column(c.setting, (key,)) for c, key in zip(columns, keys, strict=True)]
        yield number, [record[key] for key in keys]


def _json_object(line: str, path: Path, number: int) -> dict[str, Any]:
    try:
        record = json.loads(line)
        if "\\ud" in line or "\\uD" in line:  # JSON can spell half a character, which no tokenizer accepts.
            json.dumps(record, ensure_ascii=False).encode()
    except UnicodeError:
        raise UserError(f"{path}, line {number}: holds half of a surrogate pair; remove that \\u escape.") from None
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise UserError(f"{path}, line {number}: not a JSON object. JSON Lines has one whole object on each line.")
    return record


def _parquet_rows(path: Path, columns: Sequence[Column]) -> Iterator[tuple[int, Sequence[Any]]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with reading(path), path.open("rb") as file:
            table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            holders: dict[str, str] = {}  # Each name on offer, and the top-level column that holds it.
            for field in table.schema_arrow:
                nested = field.name == NESTED_COLUMN and pa.types.is_struct(field.type)
                holders |= {part.name: field.name for part in (field.type if nested else [field])}
            header = list(holders)
            names = [header[index] for index in positions(columns, header, str(path))]
            number = 1
            for batch in table.iter_batches(PARQUET_BATCH_ROWS, columns=list({holders[name] for name in names})):
                arrays = (batch[name] if holders[name] == name else batch[NESTED_COLUMN].field(name) for name in names)
                yield from enumerate(zip(*(array.to_pylist() for array in arrays), strict=True), number)
                number += len(batch)
    except (pa.ArrowException, UnicodeError):
        raise UserError(f"{path} is not a whole Parquet file; download or write it again.") from None
