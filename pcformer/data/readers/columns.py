"""Finding columns by name, and the interface that the reader of each table format implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pcformer.data.languages import names_language
from pcformer.data.readers.files import listed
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
    """Whether a fallback name is accepted only if the other paired columns use their fallback names too."""
    language: bool = False
    """Whether the first name is a language, which a header may spell otherwise: de-DE or German for de."""


@dataclass
class TableFile(ABC):
    path: Path
    encoding: str

    @abstractmethod
    def headers(self) -> Iterator[list[str]]:
        """Each list of names that may be the table's header. None, if the file is empty."""

    @abstractmethod
    def rows(self, columns: Sequence[Column]) -> Iterator[tuple[int, Sequence[Any]]]:
        """The number and the wanted values of each row."""

    def has(self, columns: Sequence[Column]) -> bool:
        return any(names_all(columns, header, str(self.path)) for header in self.headers())

    def notes(self, columns: Sequence[Column]) -> Iterator[str]:
        """What is left out or assumed in reading these columns."""
        for header in self.headers():
            yield from unused_columns(header, positions(columns, header, str(self.path)))


def names_all(columns: Sequence[Column], header: Sequence[str], where: str) -> bool:
    return all(position(column, header, where) is not None for column in columns)


def position(column: Column, header: Sequence[str], where: str) -> int | None:
    for name in column.names:
        alike = [index for index, cell in enumerate(header) if cell.strip().casefold() == name.casefold()]
        if column.language and name == column.names[0] and not alike:
            alike = [index for index, cell in enumerate(header) if names_language(cell, name)]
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


def missing(column: Column, header: Sequence[str], where: str, advice: str = "") -> UserError:
    present = ", ".join(cell[:40] for cell in header[:20]) or "none"
    names = " or ".join(column.names)
    return UserError(f"{where} has no column {names} (it has: {present}); set {column.setting}.{advice}")


def unused_columns(header: Sequence[str], wanted: Sequence[int]) -> Iterator[str]:
    if unused := [name.strip() for index, name in enumerate(header) if index not in wanted and name.strip()]:
        yield (
            f"the column {unused[0]} is not used" if len(unused) == 1 else f"the columns {listed(unused)} are not used"
        )
