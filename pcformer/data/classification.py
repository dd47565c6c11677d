"""Labelled texts as a classifier reads them, in batches of similar length."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, compress
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch

from pcformer.config import Config
from pcformer.config.data import DataConfig
from pcformer.console import mention, say
from pcformer.data.batches import Batch, LazyBatches, pad_rows, shuffled, sorted_batches
from pcformer.data.classes import class_numbers, find_classes, is_unlabelled, with_classes
from pcformer.data.holdout import held_out
from pcformer.data.known_words import KnownWords
from pcformer.data.labelled import Example, join_pair, read_examples, text_columns
from pcformer.data.module import Split, SplitData
from pcformer.data.readers.sources import reading_config, split_name
from pcformer.data.sentences import spaced
from pcformer.data.splits import Splits
from pcformer.data.subwords import given_tokenizer, train_tokenizer
from pcformer.data.tokenizer import Tokenizer, load_tokenizer
from pcformer.data.typos import Speller, cut_words, with_deletions, with_typos
from pcformer.errors import UserError, require
from pcformer.fingerprint import digest_of
from pcformer.model.vocabulary import IGNORE
from pcformer.runs.files import read_json, write_json

LABELS_FILE = "tokenizer.labels.json"
LENGTH_STEP = 8  # Training batches are padded to a multiple of this, so that they have few shapes.
TEXTS_AT_ONCE = 4096
LONGEST_TOKEN = 64  # In characters. Without spaces, one word may be a whole book.

TextOrPair = str | tuple[str, str]


@dataclass(frozen=True)
class LabelledCodec:
    tokenizer: Tokenizer
    labels: list[str]
    speller: Speller | None = None
    paired: bool = False
    """Whether the model reads pairs of texts."""

    @classmethod
    def load(cls, folder: Path) -> "LabelledCodec":
        stored = read_json(folder / LABELS_FILE)
        speller = (KnownWords if stored.get("only_known") else Speller)(stored["words"]) if "words" in stored else None
        return cls(load_tokenizer(folder), stored["labels"], speller, stored.get("paired", False))

    def save(self, folder: Path) -> None:
        self.tokenizer.save(folder)
        words: dict[str, Any] = {"words": list(self.speller.ranks)} if self.speller else {}
        words |= {"only_known": True} if isinstance(self.speller, KnownWords) else {}
        write_json(folder / LABELS_FILE, {"labels": self.labels, "paired": self.paired} | words)

    def sides(self, text: TextOrPair) -> list[str]:
        """The text alone, or the two of a pair."""
        if not isinstance(text, str):
            require(self.paired, "This model reads single texts, not pairs.")
            text = join_pair(*text)
        if not self.paired:
            return [text]
        sides = text.split("\t") if text.strip() else ["", ""]
        if len(sides) != 2:
            raise UserError(f"This model reads pairs: two texts with one tab between them, unlike {text[:60]!r}.")
        return sides

    def encode(
        self, texts: Sequence[TextOrPair], context: int, cut: Callable[[str], list[str]] | None = None
    ) -> list[list[int]]:
        """The boundary token, then as much of each text as fits. `cut` gives parts that no token may span."""
        sides = chain.from_iterable(map(self.sides, texts))
        words = (side.split(maxsplit=context)[:context] for side in sides)
        read = map(self.speller.correct, words) if self.speller else words
        starts = (" ".join(["", *some])[: context * LONGEST_TOKEN] for some in read)
        parts = [cut(start) if cut else [start] for start in starts]
        distinct = list(dict.fromkeys(chain.from_iterable(parts)))  # A speller reads most of an attack's texts alike.
        ids = dict(zip(distinct, self.tokenizer.encode_batch(distinct), strict=True))
        rows = [[self.tokenizer.boundary_id, *chain(*map(ids.__getitem__, row))][:context] for row in parts]
        return list(map(partial(_fitting_pair, context), rows[::2], rows[1::2])) if self.paired else rows

    def mention_left_out(self, texts: Sequence[TextOrPair], what: str) -> None:
        if isinstance(self.speller, KnownWords):
            sides = [side.split() for text in texts for side in self.sides(text)]
            if unknown := sum(map(self.speller.count_left_out, sides)):
                total = sum(map(len, sides))
                say(f"model.defence.known_words leaves out {unknown:,} of the {total:,} words in the {what}.")

    def targets(self, labels: Sequence[str]) -> torch.Tensor:
        numbers = class_numbers(labels, self.labels)
        if None in numbers:
            raise UserError(f"{labels[numbers.index(None)]:.40} is none of {', '.join(self.labels):.200}.")
        return torch.tensor(numbers)

    def batch(self, texts: Sequence[TextOrPair], labels: Sequence[str] | None, context: int) -> Batch:
        inputs, lengths = pad_rows(self.encode(texts, context))
        return Batch(inputs, torch.full_like(lengths, IGNORE) if labels is None else self.targets(labels), lengths)


def _fitting_pair(context: int, first: list[int], second: list[int]) -> list[int]:
    """The longer text is cut first."""
    kept = first[: max(context - len(second), context // 2)]
    return [*kept, *second][:context]


def mention_cut(lengths: Sequence[int] | np.ndarray, context: int, what: str) -> None:
    if full := np.count_nonzero(np.equal(lengths, context)):
        say(f"{full:,} of {len(lengths):,} {what} fill model.context {context}, and are cut there.")


class LabelledSplits(Splits[list[Example]]):
    """Each label is spelt as its class is. Without a codec, the training files say what the classes are."""

    cure = "a table of texts and labels, or data.hub"

    def __init__(self, config: DataConfig, codec: LabelledCodec | None) -> None:
        super().__init__(config)
        self._codec, self._rows = codec, dict[Split, list[Example]]()

    @cached_property
    def classes(self) -> list[str]:
        return self._codec.labels if self._codec else find_classes(self.rows("train"), self.config)

    @cached_property
    def paired(self) -> bool:
        if self._codec:
            return self._codec.paired
        path = self.required_files("train")[0]
        columns = text_columns(path, self.config, reading_config(self.config, "train").encoding)
        if len(columns) == 2 and not self.config.pair_column:
            names = " and ".join(column.names[0] for column in columns)
            mention(f"{path}: {names} are read as a pair of texts. For one of them alone, set data.text_column.")
        return len(columns) == 2

    def rows(self, split: Split) -> list[Example]:
        """As they stand in the split's own files, the unlabelled ones too."""
        if split not in self._rows:
            encoding = reading_config(self.config, split).encoding
            self._rows[split] = read_examples(self.required_files(split), self.config, encoding, self.paired)
        return self._rows[split]

    def read(self, split: Split) -> list[Example]:
        return with_classes(self.rows(split), self.classes, split_name(self.config, split), self.config)

    def hold_out(self, whole: list[Example]) -> tuple[list[Example], list[Example]]:
        """All copies of a text end up on one side."""
        numbers: dict[str, int] = {}
        of_example = [numbers.setdefault(example.text, len(numbers)) for example in whole]
        held = held_out(len(numbers), self.config, "The training data has one text", "sample")[of_example]
        return list(compress(whole, ~held)), list(compress(whole, held))

    def has(self, split: Split) -> bool:
        """A hub set's test split does not count if its labels are withheld, as SST-2's are."""
        if split != "test" or self.config.test:
            return True
        return bool(self.files(split)) and not all(is_unlabelled(row.label) for row in self.rows(split))


class ClassificationData(SplitData[LabelledCodec]):
    """Given a bare tokenizer, as a pretrained model has, it takes the classes from the training split."""

    def __init__(self, config: Config, codec: LabelledCodec | Tokenizer | None = None) -> None:
        super().__init__(config, codec if isinstance(codec, LabelledCodec) else None)
        self.given_tokenizer = codec if isinstance(codec, Tokenizer) else None
        self._lengths: dict[Split, np.ndarray] = {}
        self._epoch, self._batches = -1, list[np.ndarray]()
        require(
            all(stage.teacher_forcing == 1 for stage in config.curriculum.stages),
            "A classifier does not predict its own inputs; set every teacher_forcing in curriculum.stages to 1.",
        )

    @cached_property
    def splits(self) -> LabelledSplits:
        return LabelledSplits(self.config.data, self.given_codec)

    @cached_property
    def codec(self) -> LabelledCodec:
        if self.given_codec:
            return self.given_codec
        defence = self.config.model.defence
        kind = KnownWords if defence.known_words else Speller if defence.spelling else None
        speller = kind.of(text for text, _ in self.examples("train")) if kind else None
        tokenizer = self.given_tokenizer or self._own_tokenizer()
        return LabelledCodec(tokenizer, self.splits.classes, speller, self.splits.paired)

    @cached_property
    def hashes(self) -> dict[str, str]:
        return {"train": digest_of(self.examples("train")), "valid": digest_of(self.examples("valid"))}

    def examples(self, split: Split) -> list[Example]:
        """The split's labelled rows as (text, label) pairs, each label spelt as its class is."""
        return self.splits[split]

    def prepare(self) -> dict[str, Any]:
        counts = {"valid_examples": len(self.examples("valid")), "train_examples": len(self._training_sizes)}
        return counts | {"classes": len(self.codec.labels), "vocab_size": self.codec.tokenizer.vocab_size}

    def steps_per_epoch(self) -> int:
        return self._batches_in_an_epoch

    def training_rows(self, step: int) -> np.ndarray:
        """Every epoch reshuffles the examples within each length, and the order of the batches."""
        seed, sizes, count = self.config.seed, self._training_sizes, self._batches_in_an_epoch
        if self._epoch != step // count:
            self._epoch = step // count
            order = np.random.default_rng([seed, self._epoch, 1]).permutation(len(sizes))
            self._batches = [order[rows] for rows in sorted_batches(sizes[order], self.config.train.batch_tokens)]
        return self._batches[shuffled(count, seed, step, 1)[0]]

    def training_batch(self, rows: np.ndarray, rng: np.random.Generator) -> Batch:
        texts, labels = zip(*(self.examples("train")[row] for row in rows), strict=True)
        defence, noise = self.config.model.defence, Random(rng.bytes(8))
        noisy = [with_typos(text, defence.typos, noise) for text in texts] if defence.typos else texts
        noisy = [with_deletions(text, defence.deletions, noise) for text in noisy] if defence.deletions else noisy
        cut = partial(cut_words, share=defence.splits, rng=noise) if defence.splits else None
        ids = self.codec.encode(noisy, self.config.model.context, cut)
        inputs, lengths = pad_rows(ids, size=int(self._padded(max(map(len, ids)))))
        return Batch(inputs, self.codec.targets(labels), lengths)

    def evaluation_batches(self, split: Split) -> Sequence[Batch]:
        examples = self.examples(split)

        def batch(rows: np.ndarray) -> Batch:
            texts, labels = zip(*(examples[row] for row in rows), strict=True)
            return self.codec.batch(texts, labels, self.config.model.context)

        return LazyBatches(batch, sorted_batches(self._lengths_of(split), self.evaluation_batch_tokens))

    @cached_property
    def _training_sizes(self) -> np.ndarray:
        return self._padded(self._lengths_of("train"))

    @cached_property
    def _batches_in_an_epoch(self) -> int:
        return len(sorted_batches(self._training_sizes, self.config.train.batch_tokens))

    def _padded(self, lengths: Any) -> np.ndarray:
        return np.minimum(-(-lengths // LENGTH_STEP) * LENGTH_STEP, self.config.model.context)

    def _lengths_of(self, split: Split) -> np.ndarray:
        if split not in self._lengths:
            texts, context = [text for text, _ in self.examples(split)], self.config.model.context
            parts = (texts[start : start + TEXTS_AT_ONCE] for start in range(0, len(texts), TEXTS_AT_ONCE))
            self._lengths[split] = np.array([len(row) for part in parts for row in self.codec.encode(part, context)])
            what = "training texts" if split == "train" else "texts to evaluate"
            mention_cut(self._lengths[split], context, what)
            self.codec.mention_left_out(texts, what)
        return self._lengths[split]

    def _own_tokenizer(self) -> Tokenizer:
        data = self.config.data
        if data.tokenizer:
            return given_tokenizer(data.tokenizer)
        return train_tokenizer(data, (spaced(text) for text, _ in self.examples("train")), self.hashes["train"])
