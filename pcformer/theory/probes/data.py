"""A formal task as token rows, freshly drawn at every step."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from random import Random
from typing import Any, Self

import numpy as np

from pcformer.config import Config
from pcformer.data.batches import Batch, pad_rows
from pcformer.data.module import Split, TaskData
from pcformer.model.vocabulary import IGNORE
from pcformer.runs.files import read_json, write_json
from pcformer.runs.folder import RunFolder
from pcformer.theory.probes.catalogue import TASKS
from pcformer.theory.probes.exam import END, expected
from pcformer.theory.probes.formal import Example, FormalTask, Word
from pcformer.theory.probes.plan import Lengths

START, SEPARATOR = "<start>", "="
VALIDATION_EXAMPLES = 512


class Symbols:
    """A task's token ids. A label is read at the input's last symbol; a string follows a separator."""

    def __init__(self, task: FormalTask) -> None:
        self.task = task
        self.names = list(dict.fromkeys([START, SEPARATOR, END, *task.alphabet, *task.answers]))
        self._ids = {name: index for index, name in enumerate(self.names)}

    def ids(self, symbols: Word) -> list[int]:
        return [self._ids[symbol] for symbol in symbols]

    def prompt(self, word: Word) -> list[int]:
        return self.ids([START, *word, SEPARATOR] if self.task.writes_strings else [START, *word])

    @property
    def answer_ids(self) -> list[int]:
        return self.ids([*self.task.answers, END] if self.task.writes_strings else self.task.answers)

    def batch(self, examples: Sequence[Example], size: int) -> Batch:
        """Rows of `size` tokens, in which only the answer is a target."""
        inputs, targets = [], []
        for example in examples:
            prompt, answer = self.prompt(example.word), self.ids(expected(self.task, example))
            inputs.append(prompt + answer[:-1])
            targets.append([IGNORE] * (len(prompt) - 1) + answer)
        rows, lengths = pad_rows(inputs, size=size)
        return Batch(rows, pad_rows(targets, IGNORE, size)[0], lengths)

    def save(self, folder: Path) -> None:
        write_json(RunFolder(folder).symbols, {"task": self.task.name, "symbols": self.names})

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(TASKS[read_json(RunFolder(folder).symbols)["task"]])


class ProbeData(TaskData[Symbols]):
    """All training batches have one shape, so a GPU replays every step as one graph."""

    def __init__(self, config: Config, task: FormalTask, lengths: Lengths) -> None:
        super().__init__(config)
        self.task, self.lengths = task, task.lengths(*lengths)
        self.row_size = task.row_size(self.lengths[-1])
        self.rows = max(1, config.train.batch_tokens // self.row_size)

    @cached_property
    def codec(self) -> Symbols:
        return Symbols(self.task)

    @property
    def hashes(self) -> dict[str, str]:
        """The examples follow from the task and its lengths."""
        return dict.fromkeys(("train", "valid"), f"{self.task.name} {self.lengths[0]}-{self.lengths[-1]}")

    def prepare(self) -> dict[str, Any]:
        return {"examples_per_step": self.rows, "validation_examples": VALIDATION_EXAMPLES}

    def training_rows(self, step: int) -> np.ndarray:
        return np.arange(step * self.rows, (step + 1) * self.rows)

    def training_batch(self, rows: np.ndarray, rng: np.random.Generator) -> Batch:
        return self._batch([f"train {self.config.seed} {row}" for row in rows.tolist()])

    def evaluation_batches(self, split: Split) -> Sequence[Batch]:
        keys = [f"{split} {row}" for row in range(VALIDATION_EXAMPLES)]
        size = max(1, self.evaluation_batch_tokens // self.row_size)
        return [self._batch(keys[start : start + size]) for start in range(0, len(keys), size)]

    def _batch(self, keys: list[str]) -> Batch:
        """Each row follows from its key alone, so twins see the same examples however a step is split."""
        examples = [self.task.draw(rng, rng.choice(self.lengths)) for rng in map(Random, keys)]
        return self.codec.batch(examples, self.row_size)
