"""Labelled texts: their classes, and batches of similar length."""

import random
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property, lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from random import Random
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np
import torch

from pcformer.config import Config
from pcformer.config.data import DataConfig
from pcformer.console import say, warn
from pcformer.data.batches import Batch, LazyBatches, pad_rows, shuffled, sorted_batches
from pcformer.data.cache import digest_of
from pcformer.data.module import Split, TaskData
from pcformer.data.readers.sources import own_path, reading_config, split_files
from pcformer.data.readers.tables import Column, is_table, read_table, text_column
from pcformer.data.tokenizer import Tokenizer, given_tokenizer, load_tokenizer, spaced, train_tokenizer
from pcformer.data.typos import Speller, cut_words, with_typos
from pcformer.errors import UserError, require
from pcformer.model.vocabulary import IGNORE
from pcformer.runs.files import read_json, write_json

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


LABELS_FILE = "tokenizer.labels.json"
LENGTH_STEP = 8  # Training batches are padded to a multiple of this, so that they have few shapes.
TEXTS_PER_PASS = 4096


@dataclass(frozen=True)
class LabelledCodec:
    tokenizer: Tokenizer
    labels: list[str]
    speller: Speller | None = None

    @classmethod
    def load(cls, folder: Path) -> "LabelledCodec":
        stored = read_json(folder / LABELS_FILE)
        return cls(load_tokenizer(folder), stored["labels"], Speller(stored["words"]) if "words" in stored else None)

    def save(self, folder: Path) -> None:
        self.tokenizer.save(folder)
        words = {"words": list(self.speller.ranks)} if self.speller else {}
        write_json(folder / LABELS_FILE, {"labels": self.labels} | words)

    def encode(
        self, texts: Sequence[str], context: int, cut: Callable[[str], list[str]] | None = None
    ) -> list[list[int]]:
        """The boundary token, then as much of each text as fits. `cut` gives parts of a text that no token may span."""
        words = (map(self.speller or str, text.split(maxsplit=context)[:context]) for text in texts)
        starts = (spaced(" ".join(some)) for some in words)
        parts = [cut(start) if cut else [start] for start in starts]
        ids = iter(self.tokenizer.encode_batch(list(chain.from_iterable(parts))))
        return [[self.tokenizer.boundary_id, *chain(*islice(ids, len(row)))][:context] for row in parts]

    def targets(self, labels: Sequence[str]) -> torch.Tensor:
        for label in labels:
            require(label_key(label) in self._numbers, f"{label:.40} is none of {', '.join(self.labels):.200}.")
        return torch.tensor([self._numbers[label_key(label)] for label in labels])

    def batch(self, texts: Sequence[str], labels: Sequence[str] | None, context: int) -> Batch:
        inputs, lengths = pad_rows(self.encode(texts, context))
        return Batch(inputs, torch.full_like(lengths, IGNORE) if labels is None else self.targets(labels), lengths)

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {label_key(label): number for number, label in enumerate(self.labels)}


class ClassificationData(TaskData[LabelledCodec]):
    """Given a bare tokenizer, as a pretrained model has, it takes the classes from the training split."""

    def __init__(self, config: Config, codec: LabelledCodec | Tokenizer | None = None) -> None:
        super().__init__(config, codec if isinstance(codec, LabelledCodec) else None)
        self.given_tokenizer = codec if isinstance(codec, Tokenizer) else None
        self._rows: dict[Split, list[Example]] = {}
        self._examples: dict[Split, list[Example]] = {}
        self._data_pass, self._batches = -1, list[np.ndarray]()
        require(
            all(stage.teacher_forcing == 1 for stage in config.curriculum.stages),
            "A classifier does not predict its own inputs; set every teacher_forcing in curriculum.stages to 1.",
        )

    @cached_property
    def codec(self) -> LabelledCodec:
        if self.given_codec:
            return self.given_codec
        speller = Speller.of(text for text, _ in self.examples("train")) if self.config.model.defence.spelling else None
        return LabelledCodec(self.given_tokenizer or self._own_tokenizer(), self._classes, speller)

    @cached_property
    def hashes(self) -> dict[str, str]:
        return {"train": digest_of(self.examples("train")), "valid": digest_of(self.examples("valid"))}

    def has(self, split: Split) -> bool:
        """A test split whose labels are withheld, as SST-2's are, does not count."""
        if split != "test" or self.config.data.test:
            return True
        rows = self._read(split) if split_files(self.config.data, split) else []
        return any(label_key(row.label) not in UNLABELLED for row in rows)

    def examples(self, split: Split) -> list[Example]:
        """The split's labelled rows as (text, label) pairs, each label spelt as its class is."""
        if split not in self._examples:
            if split != "test" and not split_files(self.config.data, "valid"):
                self._examples["train"], self._examples["valid"] = hold_out(self._labelled("train"), self.config.data)
            else:
                self._examples[split] = self._labelled(split)
        return self._examples[split]

    def prepare(self) -> dict[str, Any]:
        counts = {"valid_examples": len(self.examples("valid")), "train_examples": len(self._training_sizes)}
        return counts | {"classes": len(self.codec.labels), "vocab_size": self.codec.tokenizer.vocab_size}

    def training_rows(self, step: int) -> np.ndarray:
        """Every pass deals the examples of each size anew, and takes the batches in a new order."""
        seed, sizes, count = self.config.seed, self._training_sizes, self._batches_in_a_pass
        if self._data_pass != step // count:
            self._data_pass = step // count
            order = np.random.default_rng([seed, self._data_pass, 1]).permutation(len(sizes))
            self._batches = [order[rows] for rows in sorted_batches(sizes[order], self.config.train.batch_tokens)]
        return self._batches[shuffled(count, seed, step, 1)[0]]

    def training_batch(self, rows: np.ndarray, rng: np.random.Generator) -> Batch:
        texts, labels = zip(*(self.examples("train")[row] for row in rows), strict=True)
        defence, noise = self.config.model.defence, Random(rng.bytes(8))
        noisy = [with_typos(text, defence.typos, noise) for text in texts] if defence.typos else texts
        cut = partial(cut_words, share=defence.splits, rng=noise) if defence.splits else None
        ids = self.codec.encode(noisy, self.config.model.context, cut)
        inputs, lengths = pad_rows(ids, size=int(self._padded(max(map(len, ids)))))
        return Batch(inputs, self.codec.targets(labels), lengths)

    def evaluation_batches(self, split: Split) -> Sequence[Batch]:
        examples = self.examples(split)

        def batch(rows: np.ndarray) -> Batch:
            texts, labels = zip(*(examples[row] for row in rows), strict=True)
            return self.codec.batch(texts, labels, self.config.model.context)

        return LazyBatches(batch, sorted_batches(self._lengths(examples), self.evaluation_batch_tokens))

    @cached_property
    def _training_sizes(self) -> np.ndarray:
        lengths, context = self._lengths(self.examples("train")), self.config.model.context
        if full := int((lengths == context).sum()):
            say(f"{full:,} of {len(lengths):,} training texts fill model.context {context}, and are cut there.")
        return self._padded(lengths)

    @cached_property
    def _batches_in_a_pass(self) -> int:
        return len(sorted_batches(self._training_sizes, self.config.train.batch_tokens))

    def _padded(self, lengths: Any) -> np.ndarray:
        return np.minimum(-(-lengths // LENGTH_STEP) * LENGTH_STEP, self.config.model.context)

    def _lengths(self, examples: Sequence[Example]) -> np.ndarray:
        parts = (examples[start : start + TEXTS_PER_PASS] for start in range(0, len(examples), TEXTS_PER_PASS))
        rows = (
            row for part in parts for row in self.codec.encode([text for text, _ in part], self.config.model.context)
        )
        return np.fromiter(map(len, rows), np.int64)

    @cached_property
    def _classes(self) -> list[str]:
        return self.given_codec.labels if self.given_codec else find_classes(self._read("train"), self.config.data)

    def _own_tokenizer(self) -> Tokenizer:
        data = self.config.data
        if data.tokenizer:
            return given_tokenizer(data.tokenizer)
        return train_tokenizer(data, (spaced(text) for text, _ in self.examples("train")), self.hashes["train"])

    def _labelled(self, split: Split) -> list[Example]:
        rows, where = self._read(split), own_path(self.config.data, split) or f"The {split} split"
        labelled = with_classes(rows, self._classes, where)
        if len(labelled) < len(rows):
            cure = " If -1 is a class, set data.minus_one_is_class." if split == "train" else ""
            say(f"{where}: {len(rows) - len(labelled):,} rows are left out, since their label is empty or -1.{cure}")
        return labelled

    def _read(self, split: Split) -> list[Example]:
        if split not in self._rows:
            data, files = self.config.data, split_files(self.config.data, split)
            require(files, f"There is no {split} split; set data.{split} to a table of texts and labels, or data.hub.")
            self._rows[split] = read_examples(files, data, reading_config(data, split).encoding)
        return self._rows[split]
