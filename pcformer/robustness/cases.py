"""The examples to attack. All runs of one comparison get the same."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from pcformer.config import Config, expand_home
from pcformer.data.classification import class_names
from pcformer.data.readers.tables import Column, is_table, read_table, text_column
from pcformer.data.tokenizer import Tokenizer
from pcformer.errors import require
from pcformer.model.decoder import count_parameters
from pcformer.robustness.measures import MEASURES
from pcformer.robustness.options import Options
from pcformer.robustness.records import Case
from pcformer.robustness.subjects import Subject
from pcformer.robustness.words import Words

T = TypeVar("T")

PASSAGE_TOKENS = 80
LONGEST_TOKEN = 64
ORIGINAL_COLUMNS = "original", "original_text", "original_sentence"

# The default number of cases keeps parameters * tokens * cases near this: about two minutes on one core.
_CPU_WORK = {"classification": 6.5e9, "language": 2e9, "translation": 2.5e9}
_FEWEST_CASES, _MOST_CASES = 20, 1000


def load_cases(subject: Subject, contexts: Sequence[int], options: Options) -> tuple[list[Case], int]:
    """A seeded sample of the data in its own order, and how many cases there were to draw from."""
    task = subject.task
    module, split = task.open_data(options.data, options.split)
    if task.config.task == "language":
        cases, available = _passages(module.corpus.tokens(split).ids, task.codec, min(contexts), options)
    else:
        pairs = module.pairs(split) if task.config.task == "translation" else module.examples(split)
        pairs = [pair for pair in pairs if pair[0].strip() and pair[1].strip()]
        chosen = _sample(pairs, options.limit or _MOST_CASES, options)
        cases, available = [Case(_readable(text, max(contexts)), answer) for text, answer in chosen], len(pairs)
    require(cases, "The data has no text to attack, or model.context is too short for a few words; check --data.")
    return _sample(cases, options.limit or _default_limit(subject, cases), options), available


def read_fixed_set(path: str | Path, subject: Subject) -> list[tuple[Case, str | None]]:
    """Ready-made adversarial cases, each with its original text if its row has one."""
    config, path = subject.task.config, expand_home(path)
    require(is_table(path), f"{path} is no table; --file takes .jsonl, .csv, .tsv or .parquet.")
    rows = (row.cells for row in read_table(path, _columns(config), config.data.encoding))
    fixed = [
        (Case(text, answer), original if original.strip() and original != answer else None)
        for text, answer, original in rows
        if text.strip() and answer.strip()
    ]
    require(fixed, f"{path} has no row with both a text and a {MEASURES[config.task].answer}.")
    if config.task == "classification":
        names = class_names((case.answer for case, _ in fixed), subject.task.codec.labels, str(path))
        fixed = [(Case(text, names[label]), original) for (text, label), original in fixed if label in names]
    subject.encode([case for case, _ in fixed])  # Refuses now what the model cannot read.
    return fixed


def _columns(config: Config) -> list[Column]:
    """The text, the answer and the original. No column can be optional, so without an original the answer repeats."""
    data, answer = config.data, MEASURES[config.task].answer
    texts, answers = [*text_column(data).names, "text", "sentence"], [answer]
    if config.task == "classification":
        answers.insert(0, data.label_column)
    elif config.task == "translation":
        texts.append(data.source)
        answers.insert(0, data.target)
    return [
        Column("data.text_column", tuple(dict.fromkeys(texts))),
        Column("data.label_column" if answer == "label" else "another --file", tuple(dict.fromkeys(answers))),
        Column("data.text_column", (*ORIGINAL_COLUMNS, *answers), per_row=True),
    ]


def _passages(ids: np.ndarray, tokenizer: Tokenizer, context: int, options: Options) -> tuple[list[Case], int]:
    """A sample of a corpus's passages, and their number. A quarter of the context stays free for what edits add."""
    size = max(1, min(PASSAGE_TOKENS, 3 * context // 4))
    starts = range(0, max(1, len(ids) - size + 1), size)
    chosen = _sample(starts, options.limit or _MOST_CASES, options)
    cases = (_passage(tokenizer.decode(ids[start : start + size].tolist())) for start in chosen)
    return [case for case in cases if case], len(starts)


def _passage(text: str) -> Case | None:
    """Two thirds of a stretch of text, and the rest as its continuation. The words at both ends may be cut, and go."""
    words = Words(text)
    parts = [gap + word for gap, word in zip(words.gaps, words.words, strict=False)][1:-1]
    middle = 2 * len(parts) // 3
    return Case("".join(parts[:middle]), "".join(parts[middle:])) if middle else None


def _readable(text: str, context: int) -> str:
    """The text with single spaces, and without the words that no model will get to."""
    return " ".join(text.split()[:context])[: context * LONGEST_TOKEN]


def _default_limit(subject: Subject, cases: Sequence[Case]) -> int:
    if subject.task.device.type != "cpu":
        return _MOST_CASES
    task, model = subject.task.config.task, subject.model
    parameters = count_parameters(model.decoder if task == "classification" else model)
    tokens = sum(len(text) + len(answer) for text, answer in subject.encode(cases)) / len(cases)
    return max(_FEWEST_CASES, int(_CPU_WORK[task] / (parameters * tokens)))


def _sample(items: Sequence[T], size: int, options: Options) -> list[T]:
    chosen = random.Random(options.seed).sample(range(len(items)), min(size, len(items)))
    return [items[number] for number in sorted(chosen)]
