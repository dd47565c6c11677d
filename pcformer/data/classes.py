"""Which classes a column of labels names, and whether it is a set of classes at all."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from functools import lru_cache
from itertools import chain
from unicodedata import normalize

from pcformer.config.data import DataConfig
from pcformer.console import mention, warn
from pcformer.data.labelled import Example
from pcformer.data.readers.files import listed, mention_left_out_rows
from pcformer.errors import UserError, require

MAX_CLASSES = 10_000
UNLABELLED = "", "-1"

_NUMBER = re.compile(r"[+-]?\d{1,18}([.,]0+|\.\d{1,18})?(e[+-]\d\d?)?")
_WHOLE_NUMBER = re.compile(r"\+?(0|-?[1-9]\d*)([.,]00?)?")
_INVISIBLE = re.compile("[\u200b\u200e\u200f\u2060\ufeff]")


def _as_written(label: str) -> str:
    """pandas writes a missing label as NaN."""
    return "" if label.strip() == "NaN" else normalize("NFC", " ".join(label.split()))


@lru_cache(maxsize=MAX_CLASSES)
def label_key(label: str) -> str:
    """Equal for spellings of one label, such as `Good` and `good` or `1` and `1.0`, but not `3.1` and `3.10`."""
    label = _as_written(_INVISIBLE.sub("", label)).casefold()
    return whole[1] if (whole := _WHOLE_NUMBER.fullmatch(label)) else label


def _as_number(label: str) -> str:
    label = normalize("NFC", _as_written(label).casefold())
    return f"{Decimal(label.replace(',', '.')).normalize() + 0:f}" if _NUMBER.fullmatch(label) else label


def _key_of(config: DataConfig | None) -> Callable[[str], str]:
    """What all the labels of one class share."""
    if config and config.exact_labels:
        return _as_written
    return _as_number if config and config.reading_version == 1 else label_key


def is_unlabelled(label: str) -> bool:
    return _as_number(label) in UNLABELLED


def find_classes(examples: Sequence[Example], config: DataConfig) -> list[str]:
    """The classes in order, each in its shortest spelling. -1 marks an unlabelled row, except beside 1 alone."""
    require(examples, "The training data has no row with a text; check data.train and data.text_column.")
    key_of, labels = _key_of(config), Counter(example.label for example in examples)
    minus_one = config.minus_one_is_class or set(map(_as_number, labels)) - {""} == {"-1", "1"}
    names, counts = dict[str, str](), Counter[str]()
    for label in sorted(labels, key=lambda label: len(_as_written(label))):
        if (key := key_of(label)) and (minus_one or not is_unlabelled(label)):
            name = key if key_of is _as_number and _NUMBER.fullmatch(key) else _as_written(label)
            counts[names.setdefault(key, name)] += labels[label]
    _check_classes(counts, config.label_column)
    return sorted(counts, key=lambda name: (0, _value(name), name) if _is_number(name) else (1, 0, name.casefold()))


def with_classes(
    examples: Sequence[Example], classes: Sequence[str], where: str, config: DataConfig | None = None
) -> list[Example]:
    """The labelled examples, each label spelt as its class is."""
    names = class_names((example.label for example in examples), classes, where, config)
    labelled = [Example(text, names[label]) for text, label in examples if label in names]
    minus_one = any(_as_number(label) == "-1" for _, label in examples if label not in names)
    cure = ". If -1 is a class, train with data.minus_one_is_class" if minus_one else ""
    mention_left_out_rows(where, len(examples) - len(labelled), f"the label is empty or -1{cure}")
    return labelled


def class_names(
    labels: Iterable[str], classes: Sequence[str], where: str, config: DataConfig | None = None
) -> dict[str, str]:
    """The class of each of these labels, except those that mark a row as unlabelled."""
    key_of, names = _key_of(config), {}
    exact, alike = set(classes), {key_of(name): name for name in classes}
    for label in dict.fromkeys(labels):
        if name := label if label in exact else alike.get(key_of(label)):
            names[label] = name
        elif not is_unlabelled(label):
            raise UserError(
                f"{where} has the label {label:.40}, which is none of the training data's classes "
                f"({', '.join(classes):.200}); correct it, or check data.label_column."
            )
    require(names, f"{where} has no labelled rows: its labels are all empty or -1. Use data that has labels.")
    if merged := [f"{_as_written(label)} as {name}" for label, name in names.items() if _as_written(label) != name]:
        cure = "To keep them apart, train with data.exact_labels."
        mention(f"{where}: reading the labels {listed(dict.fromkeys(merged))}. {cure}")
    return names


def class_numbers(labels: Iterable[str], classes: Sequence[str]) -> list[int | None]:
    """Each label's place among the classes, if it has one."""
    numbers = _numbers(tuple(classes))
    return [numbers.get(label, numbers.get(label_key(label))) for label in labels]


@lru_cache(maxsize=1)
def _numbers(classes: tuple[str, ...]) -> dict[str, int]:
    return {key(name): number for key in (label_key, str) for number, name in enumerate(classes)}


ENOUGH_ROWS = 20
MANY_CLASSES = 8
FEW_EXAMPLES = 4
PLACEHOLDERS = {"na", "n/a", "n.a.", "<na>", "nan", "null", "none", "nil", "\\n", "missing", "undefined", "unknown"}
PLACEHOLDERS |= {"unlabeled", "unlabelled", "tbd", "todo", "?", "??", "???", "-", "--", ".", "-99", "-100", "-999"}

_SPREADSHEET_ERROR = re.compile(r"#(n/a|nv|[\w/]+[!?])")
# A date or time, an address, or a dozen words.
_NO_NAME = re.compile(r"\d{1,4}([-/.:])\d\d?\1\d\d|https?://|(\S+ ){11}")
_LIST_MARKS = re.compile(r"""[,;|+\[\]'"]""")


def _check_classes(counts: Counter[str], column: str) -> None:
    """Refuse what cannot be a set of classes, and warn of what is unlikely to be one."""
    rows, lone = counts.total(), [name for name, count in counts.items() if count == 1]
    if rows >= ENOUGH_ROWS and 2 * len(lone) > rows:
        raise UserError(
            f"The column {column} is no set of classes: {len(lone):,} of {rows:,} rows have a label of their own, "
            f"such as {lone[0]:.40}.\nIds, measurements and free text cannot be learned; check data.label_column."
        )
    require(
        2 <= len(counts) <= MAX_CLASSES,
        f"The training data has {len(counts):,} distinct labels, where 2 to {MAX_CLASSES:,} are needed; "
        "check data.label_column.",
    )
    numbers = [name for name in counts if _is_number(name)]
    if len(numbers) >= MANY_CLASSES and _are_measurements(list(map(_value, numbers))):
        warn(
            f"the column {column} holds {len(numbers):,} different numbers, such as {listed(numbers[:3])}, which look "
            "like measurements. Each becomes a class, with no order among them; group them, or check data.label_column."
        )
    if len(counts) - len(numbers) >= MANY_CLASSES and (
        rows < FEW_EXAMPLES * len(counts) or all(map(_NO_NAME.match, counts))
    ):
        warn(
            f"the column {column} has {len(counts):,} labels in {rows:,} rows, such as {next(iter(counts)):.40}, which "
            "look like ids, dates or free text. Each becomes a class; check data.label_column."
        )
    if lists := _lists(counts):
        warn(
            f"these labels look like lists, but a text has one class, so each becomes its own: {' / '.join(lists):.200}"
        )
    plain = Counter(map(_plain, counts))
    if alike := [name for name in counts if plain[_plain(name)] > 1]:
        warn(f"these labels are separate classes, but differ only in punctuation or letter forms: {listed(alike)}.")
    mostly_numbers = sum(counts[name] for name in numbers) >= 0.9 * rows
    odd = [name for name in counts if _is_placeholder(name, column) or (mostly_numbers and not _is_number(name))]
    if odd:
        warn(
            "these become classes, but look like no label, such as a missing value or a repeated header: "
            f"{listed(f'{name:.40} ({counts[name]:,} rows)' for name in odd)}. To leave a row out, empty its label."
        )
    if (typos := [name for name in lone if name not in odd]) and (rows >= ENOUGH_ROWS or len(lone) >= MANY_CLASSES):
        warn(f"these labels have one example each, so they may be typos: {', '.join(typos):.200}")


def _is_number(name: str) -> bool:
    return bool(_NUMBER.fullmatch(name.casefold().replace(",", ".")))


def _plain(name: str) -> str:
    return normalize("NFKC", name).rstrip(".,;:").strip("\"'")


def _value(name: str) -> float:
    return float(name.replace(",", "."))


def _are_measurements(values: Sequence[float]) -> bool:
    """Numbered classes are whole, and leave few numbers out."""
    return not all(map(float.is_integer, values)) or max(values) - min(values) > 2 * len(values)


def _lists(names: Iterable[str]) -> list[str]:
    """The labels of several parts, each of which is also found in another label."""
    parts = {name: set(filter(None, map(str.strip, _LIST_MARKS.split(name)))) for name in names}
    uses = Counter(chain.from_iterable(parts.values()))
    return [name for name, own in parts.items() if len(own) > 1 and all(uses[part] > 1 for part in own)]


def _is_placeholder(name: str, column: str) -> bool:
    key = label_key(name)
    return key in PLACEHOLDERS or key == column.casefold() or bool(_SPREADSHEET_ERROR.fullmatch(key))
