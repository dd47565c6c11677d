"""Each task's independent units for a bound: examples, sentence pairs, documents, lines or blocks. Never tokens."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pcformer.config import Config, DataConfig
from pcformer.console import mention
from pcformer.data.batches import Batch, pad_rows, sorted_batches
from pcformer.data.classes import class_numbers, find_classes, with_classes
from pcformer.data.classification import LabelledCodec, LabelledSplits
from pcformer.data.corpus import TextCorpus
from pcformer.data.labelled import Example, join_pair, text_columns
from pcformer.data.module import Codec
from pcformer.data.readers.files import mention_left_out_rows
from pcformer.data.readers.parallel import mention_tables, read_pairs, split_parts
from pcformer.data.readers.sources import Split, own_path, reading_config, split_name
from pcformer.data.readers.tables import Column, mention_unused, open_table, pair_columns, text_column
from pcformer.data.readers.text import file_documents, file_lines, is_text_table
from pcformer.data.sentences import spaced
from pcformer.data.subwords import given_tokenizer, train_tokenizer
from pcformer.data.tokenizer import Tokenizer
from pcformer.errors import require
from pcformer.fingerprint import digest_of
from pcformer.model.vocabulary import IGNORE
from pcformer.tasks import Task, task_class
from pcformer.tasks.classification import ClassificationTask
from pcformer.tasks.language import LanguageTask
from pcformer.tasks.translation import TranslationTask

MIN_DOCUMENTS = 16
PASS_ROWS, PASS_TOKENS = 32, 4096
UNITS_PER_ENCODING = 4096

_REST_OF_WORD = re.compile(r"\S{0,40}")


class Unit(NamedTuple):
    text: str
    answer: str = ""
    """The label or the translation."""


@dataclass(frozen=True)
class Rows:
    """Units as a model scores them. The mean loss over units is the sum of `weights` times the rows' losses."""

    weights: np.ndarray
    sizes: np.ndarray
    """The rows' lengths, in characters or tokens."""
    batch: Callable[[np.ndarray], Batch]
    rows_per_batch: int = PASS_ROWS

    def sample(self, count: int, rng: np.random.Generator, batches: int) -> Iterator[Batch]:
        """Independent batches. The expected mean loss of each is the mean loss over units."""
        return map(self.batch, rng.choice(len(self.weights), (batches, count), p=self.weights))

    def batches(self) -> Iterator[tuple[Batch, Tensor]]:
        """Every row once, with its weight."""
        for rows in sorted_batches(self.sizes, max_rows=self.rows_per_batch):
            yield self.batch(rows), torch.from_numpy(self.weights[rows])


class Units(ABC):
    """The independent units of a data set. How they are cut does not depend on a tokenizer."""

    name: ClassVar[str]
    running_text: ClassVar[bool] = False
    """Whether a model may have seen a unit as part of a longer text, cut at other places."""
    caveats: ClassVar[tuple[str, ...]] = ()
    """Limits of a bound on this task, which its report lists."""

    def __init__(self, data: DataConfig, codec: Any = None) -> None:
        """`codec` is the trained model's, if there is one."""
        self.data, self.codec = data, codec

    @abstractmethod
    def stream(self, split: Split) -> Iterator[Unit]:
        """Everything that training reads from the split, blank units included. Empty if the split has no files."""

    @abstractmethod
    def columns(self, path: Path) -> list[Column]:
        """The columns of this table that make up a unit."""

    def from_cells(self, cells: Sequence[str]) -> Unit:
        return Unit(*cells)

    @abstractmethod
    def as_file(self, units: Sequence[Unit]) -> tuple[str, str]:
        """The name and the content of a training file that holds these units."""

    def kind(self, split: Split, wanted: str | None = None) -> str:
        """What one unit of this split is called."""
        require(wanted is None, f"--unit applies to language models. Here the unit is always the {self.name}.")
        return self.name

    def read(self, split: Split, kind: str, block_size: int, classes: Sequence[str] = ()) -> list[Unit]:
        """Every unit in the split's own files."""
        units, path = self._read(split, kind, block_size, classes), own_path(self.data, split)
        require(units or path, f"There is no {split} split; set {'--data' if split == 'test' else 'data.train'}.")
        require(units, f"{path} holds no {kind}; {'lower --block_size' if kind == 'block' else 'add some'}.")
        return units

    def classes(self, units: Sequence[Unit]) -> list[str]:
        """The classes among the answers, if answers are classes."""
        return []

    def new_codec(self, units: Sequence[Unit], classes: list[str]) -> Codec:
        """A codec trained on these units only. With no units, it is byte-level."""
        return self._tokenizer([spaced(text) for unit in units for text in unit])

    @classmethod
    def rows(cls, task: Any, units: Sequence[Unit], whole: bool = True) -> Rows:
        """One row for each unit. In `TextUnits`, with `whole`, a unit longer than the context takes several."""

        def batch(rows: np.ndarray) -> Batch:
            return cls._batch(task, *zip(*(units[row] for row in rows), strict=True)).to(task.device)

        return Rows(np.full(len(units), 1 / len(units)), np.array([len(unit.text) for unit in units]), batch)

    @staticmethod
    def _batch(task: Any, texts: Sequence[str], answers: Sequence[str]) -> Batch:
        return task.batch(texts, answers)

    def _read(self, split: Split, kind: str, block_size: int, classes: Sequence[str]) -> list[Unit]:
        units = list(self.stream(split))
        filled = [unit for unit in units if unit.text.strip() and unit.answer.strip()]
        mention_left_out_rows(split_name(self.data, split), len(units) - len(filled), "a side is empty")
        return filled

    def _tokenizer(self, texts: list[str]) -> Tokenizer:
        data = self.data
        return given_tokenizer(data.tokenizer) if data.tokenizer else train_tokenizer(data, texts, digest_of(texts))


class SentencePairs(Units):
    name = "sentence pair"
    caveats = ("Each side is cut at model.context tokens. The bound says nothing about BLEU.",)

    def stream(self, split: Split) -> Iterator[Unit]:
        data, parts = reading_config(self.data, split), split_parts(self.data, split)
        mention_tables(parts, data)
        yield from (Unit(*pair) for part in parts for pair in read_pairs(part, data))

    def columns(self, path: Path) -> list[Column]:
        return pair_columns(self.data)

    def as_file(self, units: Sequence[Unit]) -> tuple[str, str]:
        return _as_table(units, self.data.source, self.data.target)


class LabelledTexts(Units):
    name = "example"

    def stream(self, split: Split) -> Iterator[Unit]:
        yield from map(Unit._make, self._examples(split))

    def columns(self, path: Path) -> list[Column]:
        texts = text_columns(path, self.data, self.data.encoding, self._splits.paired)
        return [*texts, Column("data.label_column", (self.data.label_column,))]

    def from_cells(self, cells: Sequence[str]) -> Unit:
        return Unit(join_pair(*cells[:-1]), cells[-1])

    def as_file(self, units: Sequence[Unit]) -> tuple[str, str]:
        if self._splits.paired:
            return _as_table([(*text.split("\t"), label) for text, label in units], "text", "text_pair", "label")
        return _as_table(units, "text", "label")

    def classes(self, units: Sequence[Unit]) -> list[str]:
        return find_classes([Example(*unit) for unit in units], self.data)

    def new_codec(self, units: Sequence[Unit], classes: list[str]) -> Codec:
        paired = bool(self._splits.files("train")) and self._splits.paired
        return LabelledCodec(self._tokenizer([spaced(unit.text) for unit in units]), classes, paired=paired)

    @staticmethod
    def _batch(task: Any, texts: Sequence[str], answers: Sequence[str]) -> Batch:
        """An unknown class gets the target IGNORE, which `Loss` counts as an error."""
        numbers = [IGNORE if number is None else number for number in class_numbers(answers, task.classes)]
        return task.batch(texts)._replace(targets=torch.tensor(numbers))

    def _read(self, split: Split, kind: str, block_size: int, classes: Sequence[str]) -> list[Unit]:
        if not (examples := self._examples(split)):
            return []
        classes = classes or find_classes(examples, self.data)
        return [Unit(*one) for one in with_classes(examples, classes, split_name(self.data, split), self.data)]

    def _examples(self, split: Split) -> list[Example]:
        return self._splits.rows(split) if self._splits.files(split) else []

    @cached_property
    def _splits(self) -> LabelledSplits:
        return LabelledSplits(self.data, self.codec)


class TextUnits(Units):
    """Documents, lines or blocks of running text."""

    running_text = True

    def stream(self, split: Split) -> Iterator[Unit]:
        data = reading_config(self.data, split)
        yield from (Unit(line) for path in TextCorpus(self.data).files(split) for line in file_lines(path, data))

    def columns(self, path: Path) -> list[Column]:
        return [text_column(self.data)]

    def as_file(self, units: Sequence[Unit]) -> tuple[str, str]:
        return "train.txt", "".join(unit.text for unit in units)

    def kind(self, split: Split, wanted: str | None = None) -> str:
        if wanted:
            return wanted
        files, data = TextCorpus(self.data).files(split), reading_config(self.data, split)
        documents = chain.from_iterable(_documents(path, data) if is_text_table(path, data) else [""] for path in files)
        return "document" if len(list(islice(documents, MIN_DOCUMENTS))) == MIN_DOCUMENTS else "block"

    def new_codec(self, units: Sequence[Unit], classes: list[str]) -> Codec:
        return self._tokenizer([line for unit in units for line in unit.text.split("\n")])

    @classmethod
    def rows(cls, task: Any, units: Sequence[Unit], whole: bool = True) -> Rows:
        """Each token is a target once. A window is weighted by its share of its unit's tokens."""
        codec, context = task.codec, task.config.model.context
        # Start each unit after a newline: in training text that is common, and the boundary token is rare.
        lead = codec.encode("\n")[-1:] or [codec.boundary_id]
        windows, shares = [], []
        for first in range(0, len(units), UNITS_PER_ENCODING):
            for tokens in codec.encode_batch([unit.text for unit in units[first : first + UNITS_PER_ENCODING]]):
                ids = np.array(lead + (tokens if whole else tokens[:context]), dtype=np.int32)
                own = [ids[start : start + context + 1] for start in range(0, max(len(ids) - 1, 1), context)]
                windows += own
                shares += [(len(window) - 1) / (len(ids) - 1) if len(own) > 1 else 1.0 for window in own]

        def batch(rows: np.ndarray) -> Batch:
            inputs, lengths = pad_rows(windows[row][:-1] for row in rows)
            targets, _ = pad_rows((windows[row][1:] for row in rows), IGNORE)
            return Batch(inputs, targets, lengths).to(task.device)

        sizes = np.array([len(window) for window in windows])
        # Limits memory: a forward pass holds all logits and attention weights of its batch.
        rows_per_batch = min(PASS_ROWS, max(1, PASS_TOKENS // sizes.max()))
        return Rows(np.array(shares) / len(units), sizes, batch, rows_per_batch)

    def _read(self, split: Split, kind: str, block_size: int, classes: Sequence[str]) -> list[Unit]:
        files, data = TextCorpus(self.data).files(split), reading_config(self.data, split)
        tables = (open_table(path, data.encoding) for path in files if is_text_table(path, data))
        mention_unused(tables, [text_column(data)])
        units = [Unit(text) for path in files for text in _cut(path, data, kind, block_size) if text.strip()]
        if kind == "block" and units:
            name = split_name(self.data, split)
            whole = sum(len(line) + 1 for path in files for line in file_lines(path, data))
            if left := whole - sum(len(unit.text) for unit in units):
                mention(f"{name}: {left:,} of {whole:,} characters are left out, since they fill no block.")
        return units


def _as_table(units: Sequence[Sequence[str]], *keys: str) -> tuple[str, str]:
    return "train.jsonl", "".join(json.dumps(dict(zip(keys, unit, strict=True))) + "\n" for unit in units)


def _cut(path: Path, data: DataConfig, kind: str, block_size: int) -> Iterator[str]:
    if kind == "document":
        return _documents(path, data)
    lines = (f"{line}\n" for line in file_lines(path, data))
    return lines if kind == "line" else _blocks("".join(lines), block_size)


def _blocks(text: str, size: int) -> Iterator[str]:
    """Blocks of `size` characters, extended to the end of their last word. A shorter remainder is dropped."""
    start = 0
    while rest_of_word := start + size <= len(text) and _REST_OF_WORD.match(text, start + size):
        yield text[start : rest_of_word.end()]
        start = rest_of_word.end()


def _documents(path: Path, data: DataConfig) -> Iterator[str]:
    """The documents as training reads them. Table rows that are lines of one text count as one document."""
    if data.reading_version == 1 and data.rows == "auto":  # Format 1 trained on rows as lines, but certified each.
        data = replace(data, rows="documents")
    empty = 0
    for lines, is_row in file_documents(path, data):
        if text := "".join(f"{line}\n" for line in lines):
            yield text
        else:
            empty += is_row
    mention_left_out_rows(path, empty, "the text is empty")


UNITS_BY_TASK: dict[type[Task], type[Units]] = {
    LanguageTask: TextUnits,
    TranslationTask: SentencePairs,
    ClassificationTask: LabelledTexts,
}


def _adapter(task: type[Task]) -> type[Units]:
    found = [UNITS_BY_TASK[base] for base in task.__mro__ if base in UNITS_BY_TASK]
    require(found, "Bounds need a loss from 0 to 1: use a classifier, language model or translator.")
    return found[0]


def units_of(config: Config, codec: Any = None) -> Units:
    return _adapter(task_class(config.task))(config.data, codec)


def rows_of(task: Task, units: Sequence[Unit], whole: bool = True) -> Rows:
    return _adapter(type(task)).rows(task, units, whole)
