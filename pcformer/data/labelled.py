"""Labelled texts and pairs of texts, from tables."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pcformer.config.data import DataConfig
from pcformer.data.readers.columns import Column
from pcformer.data.readers.files import mention_left_out_rows, name_of
from pcformer.data.readers.lines import read_lines
from pcformer.data.readers.tables import (
    as_plain_lines,
    holds_table,
    mention_unused,
    open_table,
    read_table,
    table_rows,
    text_column,
)
from pcformer.errors import UserError, require

PAIR_NAMES = (
    ("text", "text_pair"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question", "passage"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("#1 String", "#2 String"),
)


class Example(NamedTuple):
    text: str
    """A pair of texts is one string, with a tab between them."""
    label: str


def join_pair(*sides: str) -> str:
    """One text stays as it is."""
    return sides[0] if len(sides) == 1 else "\t".join(side.replace("\t", " ") for side in sides)


def text_columns(path: Path, config: DataConfig, encoding: str, paired: bool | None = None) -> list[Column]:
    """One column, or the two of a pair. `paired` is what a model reads; without it, the table's header decides."""
    if config.pair_column:
        require(paired is not False, "data.pair_column is set, but this model reads single texts.")
        second = config.pair_column.casefold()
        names = *(one for one, other in PAIR_NAMES if other.casefold() == second), "text", "sentence"
        first = Column("data.text_column", tuple(dict.fromkeys(name for name in names if name != second)))
        return [text_column(config) if config.text_column else first, Column("data.pair_column", (config.pair_column,))]
    require(not (paired and config.text_column), "This model reads pairs of texts; set data.pair_column too.")
    if paired is False or (paired is None and (config.text_column or config.reading_version == 1)):
        return [text_column(config)]
    table = open_table(path, encoding)
    usual = ([Column("data.text_column", (one,)), Column("data.pair_column", (other,))] for one, other in PAIR_NAMES)
    columns = next(filter(table.has, usual), [])
    require(
        columns or not paired,
        f"This model reads pairs of texts, but {path} has no usual names for them, such as premise and hypothesis; "
        "set data.text_column and data.pair_column.",
    )
    return columns or [text_column(config)]


def read_examples(
    files: Sequence[Path], config: DataConfig, encoding: str, paired: bool | None = None
) -> list[Example]:
    """Every row that has a text, with its label as typed."""
    label, rows = Column("data.label_column", (config.label_column,)), list[Example]()
    tables = defaultdict(list)
    for path in files:
        table, columns = open_table(path, encoding), (*text_columns(path, config, encoding, paired), label)
        if any(config.label_column.casefold() == column.names[0].casefold() for column in columns[:-1]):
            raise UserError(f"{config.label_column} cannot be both a text and the label; check data.label_column.")
        rows += (Example(join_pair(*cells[:-1]), cells[-1]) for _, cells in table_rows(table, columns))
        tables[columns].append(table)
    for columns, alike in tables.items():
        mention_unused(alike, columns)
    examples = [example for example in rows if example.text.strip()]
    mention_left_out_rows(name_of(files), len(rows) - len(examples), "the text is empty")
    return examples


def read_texts(path: Path, config: DataConfig, encoding: str, paired: bool, is_table: bool = False) -> Iterator[str]:
    """What there is to classify: one text for each row of a table or each line of another file, blank ones too."""
    seconds = (config.pair_column,) if config.pair_column else tuple(second for _, second in PAIR_NAMES)
    telling = Column("data.pair_column", seconds) if paired else text_column(config)
    if not (is_table or holds_table(path, [telling], encoding)):
        return as_plain_lines(read_lines(path, encoding), path, tabs=paired)
    columns = text_columns(path, config, encoding, paired)
    return (join_pair(*row.cells) for row in read_table(path, columns, encoding, blank_rows=True))
