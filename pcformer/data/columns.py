"""Finding the wanted columns among those that a table has."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pcformer.config.data import DataConfig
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
