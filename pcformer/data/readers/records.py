"""Tables whose rows carry their own names: JSON Lines, JSON arrays, Parquet and Arrow."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import count, islice
from typing import Any

from pcformer.data.readers.columns import Column, TableFile, names_all, position, positions, unused_columns
from pcformer.data.readers.files import format_of, open_file
from pcformer.data.readers.lines import BYTE_ORDER_MARK, MAX_LINE_LENGTH, decode_pieces, read_lines
from pcformer.errors import UserError

NESTED_COLUMN = "translation"  # The hub keeps parallel text in one column of this name, with a field per language.
SAMPLED_ROWS = 100
BATCH_ROWS = 1024
PIECE_CHARACTERS = 2**16

# A number stays as it was written, since 3.10 is another label than 3.1.
_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)
_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can spell half a character, which no tokenizer accepts.
_ABSENT = "\0"
_BETWEEN_ITEMS = re.compile(r"\s*,?\s*")


class JsonFile(TableFile):
    def headers(self) -> Iterator[list[str]]:
        return (list(record) for _, record in islice(self._records(), 1))

    def notes(self, columns: Sequence[Column]) -> Iterator[str]:
        """Rows need not all have the same keys."""
        used, keys = set[str](), dict[str, Any]()
        for _, record, wanted in islice(self._keyed(columns), SAMPLED_ROWS):
            used.update(wanted)
            keys |= record
        return unused_columns([key for key in keys if key not in used], [])

    def rows(self, columns: Sequence[Column]) -> Iterator[tuple[int, list[Any]]]:
        for number, record, keys in self._keyed(columns):
            values = [record.get(key) for key in keys]
            if any(isinstance(value, str) and not value.isascii() and _SURROGATE.search(value) for value in values):
                raise UserError(f"{self.path}, row {number}: holds half of a surrogate pair; remove that \\u escape.")
            yield number, values

    def _keyed(self, columns: Sequence[Column]) -> Iterator[tuple[int, dict[str, Any], list[str]]]:
        """Each record with its number and the keys of the wanted columns."""
        keys: list[str] = []
        unit = "row" if self._is_array() else "line"
        if any(names_all(columns, list(record), str(self.path)) for _, record in islice(self._records(), SAMPLED_ROWS)):
            columns = [replace(column, or_only=False) for column in columns]  # A first row may lack its text.
        for number, record in self._records():
            if not keys or any(column.per_row for column in columns) or not all(key in record for key in keys):
                header = list(record)
                keys = [header[index] for index in positions(columns, header, f"{self.path}, {unit} {number},")]
                # The first row settles the columns: a later row cannot offer another key instead.
                columns = [c if c.per_row else Column(c.setting, (key,)) for c, key in zip(columns, keys, strict=True)]
            yield number, record, keys

    def _records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for number, record in self._array_items() if self._is_array() else self._lines():
            if isinstance(record.get(NESTED_COLUMN), dict):
                record.update(record.pop(NESTED_COLUMN))
            yield number, record

    def _lines(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in enumerate(read_lines(self.path, self.encoding), 1):
            if not line.strip():
                continue
            try:
                record = _DECODER.decode(line.removeprefix(BYTE_ORDER_MARK))  # Joined files each bring theirs.
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise self._not_an_object(f"line {number}")
            yield number, record

    def _array_items(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """One at a time, since a whole array may be one line, and larger than memory."""
        pieces = self._pieces()
        text, start = next(piece for piece in pieces if piece.strip()).lstrip(), 1
        for number in count(1):
            while True:
                at = _BETWEEN_ITEMS.match(text, start).end()  # type: ignore[union-attr]
                if text.startswith("]", at):
                    if text[at + 1 :].strip() or any(map(str.strip, pieces)):
                        raise self._not_an_object(f"after row {number - 1}")
                    return
                try:
                    record, start = _DECODER.raw_decode(text, at)
                    break
                except (ValueError, RecursionError):  # More likely the end of the piece than a fault.
                    more = _at_least(len(text) - start + PIECE_CHARACTERS, pieces)
                    if not more or len(text) - start > MAX_LINE_LENGTH:
                        raise self._not_an_object(f"row {number}") from None
                    text, start = text[start:] + more, 0
            if not isinstance(record, dict):
                raise self._not_an_object(f"row {number}")
            yield number, record

    def _is_array(self) -> bool:
        return next(filter(None, map(str.strip, self._pieces())), "").startswith("[")

    def _pieces(self) -> Iterator[str]:
        with open_file(self.path) as file:
            yield from decode_pieces(file, str(self.path), self.encoding, PIECE_CHARACTERS)

    def _not_an_object(self, place: str) -> UserError:
        return UserError(
            f"{self.path}, {place}: not a JSON object. "
            'A table is one whole object on each line, or one array of objects, such as [{"text": "..."}].'
        )


class SparseJsonFile(JsonFile):
    """Any row may lack any key, whose value is then None."""

    def headers(self) -> Iterator[list[str]]:
        return filter(None, [self._first_keys])

    @cached_property
    def _first_keys(self) -> list[str]:
        return list({key: None for _, record in islice(self._records(), SAMPLED_ROWS) for key in record})

    def _keyed(self, columns: Sequence[Column]) -> Iterator[tuple[int, dict[str, Any], list[str]]]:
        for number, record in self._records():
            header = list(record)
            places = (position(column, header, f"{self.path}, row {number},") for column in columns)
            yield number, record, [_ABSENT if place is None else header[place] for place in places]


def _at_least(characters: int, pieces: Iterator[str]) -> str:
    taken = []
    while characters > 0 and (piece := next(pieces, "")):
        taken.append(piece)
        characters -= len(piece)
    return "".join(taken)


class ArrowFile(TableFile):
    """Parquet, or Arrow's own formats: the stream that `datasets` saves, and Feather."""

    def headers(self) -> Iterator[list[str]]:
        with self._batches() as (schema, _):
            yield list(_holders(schema))

    def rows(self, columns: Sequence[Column]) -> Iterator[tuple[int, Sequence[Any]]]:
        with self._batches() as (schema, read):
            holders, number = _holders(schema), 1
            header = list(holders)
            names = [header[index] for index in positions(columns, header, str(self.path))]
            for batch in read(list({holders[name] for name in names})):
                arrays = (batch[name] if holders[name] == name else batch[NESTED_COLUMN].field(name) for name in names)
                yield from enumerate(zip(*map(_values, arrays), strict=True), number)
                number += len(batch)

    @contextmanager
    def _batches(self) -> Iterator[tuple[Any, Any]]:
        """The schema, and a function from the wanted columns to batches of rows."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        kind = "Parquet" if format_of(self.path) == ".parquet" else "Arrow"
        try:
            with open_file(self.path) as file:
                is_feather = file.read(6) == b"ARROW1"
                file.seek(0)
                if kind == "Parquet":
                    table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                    yield table.schema_arrow, lambda names: table.iter_batches(BATCH_ROWS, columns=names)
                elif is_feather:
                    table = pa.ipc.open_file(file)
                    yield table.schema, lambda _: map(table.get_batch, range(table.num_record_batches))
                else:
                    table = pa.ipc.open_stream(file)
                    yield table.schema, lambda _: table
        except (pa.ArrowException, UnicodeError):
            raise UserError(f"{self.path} is not a whole {kind} file; download or write it again.") from None


def _holders(schema: Any) -> dict[str, str]:
    """Each name on offer, and the top-level column that holds it."""
    import pyarrow as pa

    holders: dict[str, str] = {}
    for field in schema:
        nested = field.name == NESTED_COLUMN and pa.types.is_struct(field.type)
        holders |= {part.name: field.name for part in (field.type if nested else [field])}
    return holders


def _values(array: Any) -> list[Any]:
    """By way of text, a float32 of 3.1 does not become 3.0999999046325684."""
    return (array.cast("string").cast("double") if array.type == "float" else array).to_pylist()
