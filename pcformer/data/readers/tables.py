"""One streaming reader of named columns, for every format of table."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pcformer.config.data import DataConfig
from pcformer.console import mention, warn
from pcformer.data.readers.columns import Column, TableFile, names_all
from pcformer.data.readers.delimited import DelimitedFile
from pcformer.data.readers.files import format_of, name_of
from pcformer.data.readers.records import ArrowFile, JsonFile
from pcformer.errors import UserError

JSON_SUFFIXES = ".jsonl", ".ndjson", ".json"
ARROW_SUFFIXES = ".parquet", ".arrow", ".feather"
TABLE_SUFFIXES = *JSON_SUFFIXES, *ARROW_SUFFIXES, ".csv", ".tsv"
TABBED_SUFFIXES = ".txt", ".tab"
"""These may hold lines of text, or a table with tabs, as Excel saves one."""

_START_OF_TABLE = re.compile(r'^\[?\s*\{"|(^|[\t,;|])"?(text|sentence1?|premise|source|label)"?($|[\t,;|])', re.I)


class Row(NamedTuple):
    number: int
    """The line on which the row starts, or its place in a file that has no line for each, from 1."""
    cells: list[str]


def text_column(config: DataConfig) -> Column:
    if config.text_column:
        return Column("data.text_column", (config.text_column,))
    return Column("data.text_column", ("text", "sentence"), or_only=True)


def pair_columns(config: DataConfig) -> list[Column]:
    """Beside a column `de`, one called `source` more likely says where a sentence came from."""
    return [
        Column("data.source", (config.source, "source"), paired=True, language=True),
        Column("data.target", (config.target, "target"), paired=True, language=True),
    ]


def is_table(path: Path) -> bool:
    return format_of(path) in TABLE_SUFFIXES


def holds_table(path: Path, columns: Sequence[Column], encoding: str) -> bool:
    """For a file that may also be lines of text. A .txt is a table if a header with tabs names the columns."""
    if format_of(path) not in TABBED_SUFFIXES:
        return is_table(path)
    rows = (line.replace('"', "").split("\t") for line in DelimitedFile(path, encoding).head.values())
    return any(sum(map(bool, cells)) > 1 and names_all(columns, cells, str(path)) for cells in rows)


def as_plain_lines(lines: Iterable[str], where: object, tabs: int = 0) -> Iterator[str]:
    """Each line is a text with that many tabs. A table that nothing marks as one would be answered as it stands."""
    for number, line in enumerate(lines):
        if number == 0 and (line.strip().count("\t") > tabs or _START_OF_TABLE.search(line)):
            warn(
                f"{where} starts like a table ({line[:40]!r}), but each whole line is read as text. "
                "To have its columns told apart, give a .csv, .tsv or .jsonl file with column names as --input."
            )
        yield line


def open_table(path: Path, encoding: str, headerless: bool = False, blank_rows: bool = False) -> TableFile:
    suffix = format_of(path)
    if suffix in ARROW_SUFFIXES:
        return ArrowFile(path, encoding)
    return (
        JsonFile(path, encoding) if suffix in JSON_SUFFIXES else DelimitedFile(path, encoding, headerless, blank_rows)
    )


def read_table(
    path: Path,
    columns: Sequence[Column],
    encoding: str = "utf-8",
    *,
    headerless: bool = False,
    blank_rows: bool = False,
) -> Iterator[Row]:
    """The wanted columns of each row, as text: a number is spelt out and a null is empty. Other columns are named.

    With `headerless`, a CSV or TSV file that has just the wanted number of columns needs no header.
    With `blank_rows`, its empty rows are kept, so that answers line up with them.
    """
    table = open_table(path, encoding, headerless, blank_rows)
    mention_unused([table], columns)
    yield from table_rows(table, columns)


def table_rows(table: TableFile, columns: Sequence[Column]) -> Iterator[Row]:
    """As `read_table`, but silent, for a table that is read more than once."""
    for number, values in table.rows(columns):
        yield Row(number, [_as_text(*pair, table.path, number) for pair in zip(values, columns, strict=True)])


def mention_unused(tables: Iterable[TableFile], columns: Sequence[Column]) -> None:
    """Say what reading these columns leaves out or assumes, once for all the shards that are alike."""
    paths = defaultdict(list)
    for table in tables:
        for note in table.notes(columns):
            paths[note].append(table.path)
    for note, alike in paths.items():
        mention(f"{name_of(alike)}: {note}.")


def _as_text(value: Any, column: Column, path: Path, number: int) -> str:
    if isinstance(value, list | dict | bytes):
        kind = {list: "a list", dict: "an object", bytes: "bytes"}[type(value)]
        pandas_hint = '\nIf that row is the whole table, save an array of rows, as pandas does with orient="records".'
        raise UserError(
            f"{path}, row {number}: found {kind} instead of text; check {column.setting}. "
            f"Each row needs a single text or number there.{pandas_hint if format_of(path) == '.json' else ''}"
        )
    if isinstance(value, int | float):
        return json.dumps(value)
    return "" if value is None else str(value)
