"""The examples to attack, and the clean text that defences learn from. All victims get the same."""

import random
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from pcformer.config import expand_home, load_config
from pcformer.console import say
from pcformer.data.classes import class_names, find_classes, is_unlabelled, label_key, with_classes
from pcformer.data.classification import LabelledSplits
from pcformer.data.labelled import join_pair, read_texts, text_columns
from pcformer.data.readers.columns import Column
from pcformer.data.readers.sources import find_files
from pcformer.data.readers.tables import is_table, open_table, read_table, text_column
from pcformer.errors import require
from pcformer.robustness.options import NO_DATA, Options
from pcformer.robustness.victims.base import Case, RunVictim, VictimModel, WhiteBoxVictim
from pcformer.robustness.victims.classification import ClassifierVictim
from pcformer.robustness.words import WORD

T = TypeVar("T")

MIN_CASES, MAX_CASES = 50, 1000
MAX_CASES_WITH_HELPERS = 200
"""On a CPU, the helper models of the standard attacks take about two minutes for this many, whatever the victim."""
MAX_TEXT_WORDS, LONGEST_TOKEN = 4096, 64
LEXICON_TEXTS = 1_000_000
ORIGINAL_COLUMNS = "original", "original_text", "original_sentence"


class Examples:
    """The first run says what the task is, and how data is read. Without one, the data is a table of labelled texts."""

    def __init__(self, run: RunVictim | None, options: Options, overrides: Mapping[str, Any]) -> None:
        self.run, self.options = run, options
        if run:
            self.config, self.encoding = run.task.config, run.task.input_encoding
            self.paired, self.classes = run.paired, run.labels if isinstance(run, ClassifierVictim) else []
            return
        require(options.data or overrides.get("data.hub"), NO_DATA)
        require(all(key.startswith("data.") for key in overrides), "Only a run has settings outside data to change.")
        given = {"data.train": str(options.data)} if options.data else {}
        self.config = load_config(overrides={"task": "classification", **overrides, **given})
        splits = LabelledSplits(self.config.data, None)
        self.encoding, self.paired = self.config.data.encoding, splits.paired
        self.rows = splits.rows("train" if options.data else options.split)
        labels = {label_key(label): label.strip() for _, label in self.rows if not is_unlabelled(label)}
        self.classes = find_classes(self.rows, self.config.data) if len(labels) > 1 else list(labels.values())

    def cases(self, first: VictimModel, contexts: Sequence[int], with_helpers: bool = False) -> tuple[list[Case], int]:
        """A seeded sample of the data in its own order, and how many cases there were to draw from."""
        options, longest = self.options, max(contexts)
        if self.run:
            data, split = self.run.task.open_data(options.data, options.split)
            pool = self.run.cases(data, split, min(contexts))
        else:
            pool = [Case(*row) for row in with_classes(self.rows, self.classes, str(options.data), self.config.data)]
        drawn = self._sample(pool, options.limit or MAX_CASES)
        whole = [case for case in drawn if all(map(str.strip, case))]
        require(whole, "The data has no text to attack, or model.context is too short for a few words; check --data.")
        if len(whole) < len(drawn):
            say(f"{len(drawn) - len(whole):,} of {len(drawn):,} examples are left out, since they have too few words.")
        cases = [Case(self._readable(text, longest), answer) for text, answer in whole]
        if cut := sum(case != original for case, original in zip(cases, whole, strict=True)):
            say(f"{cut:,} of {len(cases):,} texts are cut to {longest:,} words, since no victim reads further.")
        most = MAX_CASES_WITH_HELPERS if with_helpers and first.device.type == "cpu" else MAX_CASES
        size = options.limit or int(min(max(MIN_CASES, first.default_sample_size(cases)), most))
        return self._sample(cases, size), len(pool)

    def fixed_set(self, path: str | Path, victim: VictimModel) -> list[tuple[Case, str | None]]:
        """Ready-made adversarial cases, each with its original text if its row has one."""
        path, answer_name = expand_home(path), victim.measure.answer
        rows = [row.cells for row in read_table(path, self._columns(path, victim), self.encoding)]
        fixed = [
            (Case(join_pair(*sides), answer), original if original.strip() and original != answer else None)
            for *sides, answer, original in rows
            if "".join(sides).strip() and answer.strip()
        ]
        require(fixed, f"{path} has no row with both a text and a {answer_name}.")
        if isinstance(victim, ClassifierVictim):
            names = class_names((case.answer for case, _ in fixed), victim.labels, str(path), self.config.data)
            fixed = [(Case(text, names[label]), original) for (text, label), original in fixed if label in names]
        if len(fixed) < len(rows):
            say(f"{path}: {len(rows) - len(fixed):,} rows are left out, since they lack a text or a {answer_name}.")
        if isinstance(victim, WhiteBoxVictim):
            victim.encode([case for case, _ in fixed])  # Refuses now what the model cannot read.
        return fixed

    def clean_texts(self) -> list[str]:
        if self.options.lexicon:
            return [text for path in find_files(str(self.options.lexicon), "--lexicon") for text in self._texts(path)]
        require(self.run, "A defence needs clean text to learn its words from; give --lexicon FILE.")
        assert self.run
        pool = self.run.cases(self.run.task.open_data()[0], "train", self.run.context)
        return [case.text for case in self._sample(pool, LEXICON_TEXTS)]

    def _texts(self, path: Path) -> Iterable[str]:
        data = self.config.data
        paired = self.paired and is_table(path) and len(text_columns(path, data, self.encoding)) == 2
        return read_texts(path, data, self.encoding, paired)

    def _readable(self, text: str, words: int) -> str:
        return "\t".join(_within(side, words) for side in text.split("\t", self.paired))

    def _columns(self, path: Path, victim: VictimModel) -> list[Column]:
        """The texts, the answer and the original. No column is optional, so without an original the answer repeats."""
        data = self.config.data
        more_texts, answers = self.run.columns(data) if self.run else ([], [data.label_column])
        answers = list(dict.fromkeys([*answers, victim.measure.answer]))
        names = dict.fromkeys([*text_column(data).names, "text", "sentence", *more_texts])
        texts = [Column("data.text_column", tuple(names))]
        # adversarial.jsonl holds a pair in one column, beside its original.
        if self.paired and not open_table(path, self.encoding).has([Column("", ("text",)), Column("", ("original",))]):
            texts = text_columns(path, data, self.encoding, paired=True)
        return [
            *texts,
            Column("data.label_column" if self.classes else "another --file", tuple(answers)),
            Column("data.text_column", (*ORIGINAL_COLUMNS, *answers), per_row=True),
        ]

    def _sample(self, items: Sequence[T], size: int) -> list[T]:
        chosen = random.Random(self.options.seed).sample(range(len(items)), min(size, len(items)))
        return [items[number] for number in sorted(chosen)]


def _within(text: str, words: int) -> str:
    beyond = next(islice(WORD.finditer(text), words, None), None)
    return (text[: beyond.start()] if beyond else text)[: words * LONGEST_TOKEN]
