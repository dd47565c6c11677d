"""Labelled texts from tables, and the classes that their labels stand for."""

import random
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from pcformer.config.data import DataConfig
from pcformer.console import warn
from pcformer.data.columns import Column, text_column
from pcformer.data.tables import is_table, read_table
from pcformer.errors import UserError, require

MAX_CLASSES = 10_000
SUSPICIOUS_ONE_IN = 20
UNLABELLED = "", "-1"

_NUMBER = re.compile(r"[+-]?\d{1,18}([.,]0+|\.\d{1,18})?(e[+-]\d\d?)?")


class Example(NamedTuple):
    text: str
    label: str


@lru_cache(maxsize=MAX_CLASSES)
def label_key(label: str) -> str:
    """What all spellings of one label share: `1`, ` 1 ` and `1.0`, or `Good` and `good`. pandas writes none as NaN."""
    label = "" if label.strip() == "NaN" else normalize("NFC", " ".join(label.split()).casefold())
    return f"{Decimal(label.replace(',', '.')).normalize() + 0:f}" if _NUMBER.fullmatch(label) else label


def read_examples(files: Iterable[Path], config: DataConfig, encoding: str) -> list[Example]:
    """Every row that has a text, with its label as typed."""
    columns = [text_column(config), Column("data.label_column", (config.label_column,))]
    examples = []
    for path in files:
        require(is_table(path), f"{path} is no table; labelled text has to be .csv, .tsv, .jsonl or .parquet.")
        examples += [Example(*row.cells) for row in read_table(path, columns, encoding) if row.cells[0].strip()]
    return examples


def find_classes(examples: Sequence[Example], config: DataConfig) -> list[str]:
    """The classes in order, each as it is first spelt. -1 marks an unlabelled row, except beside 1 alone."""
    spellings: dict[str, str] = {}
    for label in dict.fromkeys(example.label for example in examples):
        key = label_key(label)
        spellings.setdefault(key, key if _NUMBER.fullmatch(key) else " ".join(label.split()))
    spellings.pop("", None)
    if not (config.minus_one_is_class or spellings.keys() == {"-1", "1"}):
        spellings.pop("-1", None)
    require(
        2 <= len(spellings) <= MAX_CLASSES,
        f"The training data has {len(spellings):,} distinct labels, where 2 to {MAX_CLASSES:,} are needed; "
        "check data.label_column.",
    )
    counts = Counter(label_key(example.label) for example in examples)
    if len(examples) >= SUSPICIOUS_ONE_IN and (lone := [name for key, name in spellings.items() if counts[key] == 1]):
        warn(f"these labels have one example each, so they may be slips: {', '.join(lone):.200}")
    order = sorted(spellings, key=lambda key: (0, float(key), "") if _NUMBER.fullmatch(key) else (1, 0, key))
    return [spellings[key] for key in order]


def with_classes(examples: Sequence[Example], classes: Sequence[str], where: str) -> list[Example]:
    """The labelled examples, each label spelt as its class is."""
    names = class_names((example.label for example in examples), classes, where)
    return [Example(text, names[label]) for text, label in examples if label in names]


def class_names(labels: Iterable[str], classes: Sequence[str], where: str) -> dict[str, str]:
    """The class of each of these labels, except those that mark a row as unlabelled."""
    known, names = {label_key(name): name for name in classes}, {}
    for label in dict.fromkeys(labels):
        if (key := label_key(label)) in known:
            names[label] = known[key]
        elif key not in UNLABELLED:
            raise UserError(
                f"{where} has the label {label:.40}, which is none of the training data's classes "
                f"({', '.join(classes):.200}); correct it, or check data.label_column."
            )
    require(names, f"{where} has no labelled rows: its labels are all empty or -1. Use data that has labels.")
    return names


def hold_out(examples: Sequence[Example], config: DataConfig) -> tuple[list[Example], list[Example]]:
    """Training and validation examples. All copies of a text end up on one side."""
    texts = list(dict.fromkeys(example.text for example in examples))
    require(len(texts) > 1, "One text is too few to hold some out; add more, or set data.valid.")
    count = min(max(1, round(config.holdout * len(texts))), len(texts) - 1)
    held = set(random.Random(config.seed).sample(texts, count))
    return [one for one in examples if one.text not in held], [one for one in examples if one.text in held]
