"""A formal task's data, and the model that learns it. It trains through `fit`, like any other."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from random import Random
from typing import Any, NoReturn, Self

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from pcformer.config import Config
from pcformer.data.batches import Batch, pad_rows, sorted_batches
from pcformer.data.module import Split, TaskData
from pcformer.errors import UserError, require
from pcformer.loading.run import default_device
from pcformer.model.decoder import LayerClass
from pcformer.model.vocabulary import IGNORE
from pcformer.runs.files import read_json, write_json
from pcformer.runs.folder import RunFolder
from pcformer.tasks.measurement import Measurement
from pcformer.tasks.model import TokenModel
from pcformer.tasks.task import Metrics, Task
from pcformer.theory.probes.catalogue import TASKS
from pcformer.theory.probes.evaluation import END, expected
from pcformer.theory.probes.formal import Answer, FormalTask, ProbeExample, Word
from pcformer.theory.probes.plan import Lengths

START, SEPARATOR = "<start>", "="
VALIDATION_EXAMPLES = 512
_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 2**14, 2**19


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

    def batch(self, examples: Sequence[ProbeExample], size: int) -> Batch:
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
    """All training batches have one shape, so every step can replay one CUDA graph."""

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
        """Each row is seeded by its key alone, so all variants see the same examples, however a step is split."""
        examples = [self.task.draw(rng, rng.choice(self.lengths)) for rng in map(Random, keys)]
        return self.codec.batch(examples, self.row_size)


class Learner(Task[Symbols, ProbeData, TokenModel]):
    data_class = ProbeData

    @staticmethod
    def load_codec(folder: Path) -> Symbols:
        return Symbols.load(folder)

    def build_model(self, layer: LayerClass) -> TokenModel:
        return TokenModel(self.config, len(self.codec.names), layer)

    def final_metrics(self, data: ProbeData, split: Split, measurement: Measurement) -> Metrics:
        return {}

    def open_data(self, path: str | Path | None = None, split: Split = "valid") -> NoReturn:
        raise UserError("A probe's model reads no data set. Use its `answer`, or pcformer probe with --test_lengths.")

    @classmethod
    def load(cls, run: str | Path, device: str | torch.device = "auto") -> Self:
        """The trained model of a folder under a probe's runs/."""
        folder = RunFolder.existing(run)
        require(folder.symbols.is_file(), f"{run} was not trained by a probe; use pcformer.load.")
        learner = cls(folder.read_config(), cls.load_codec(folder.path))
        try:
            learner.model.load_state_dict(load_file(folder.weights))
        except (OSError, SafetensorError):
            raise UserError(f"{folder.weights} is missing or damaged; delete {run}, and probe again.") from None
        learner.model.eval().decoder.control_drift(learner.config.model.drift)
        return learner.to(default_device() if device == "auto" else device)

    def answer(self, examples: Sequence[ProbeExample]) -> list[Answer]:
        """The model's greedy answers. Each is cut at the true one's length, past which it is wrong anyway."""
        answers: dict[int, Answer] = {}
        sizes = np.array([self.codec.task.row_size(len(example.word)) for example in examples])
        tokens = _CPU_BATCH_TOKENS if self.device.type == "cpu" else _GPU_BATCH_TOKENS
        for rows in map(np.ndarray.tolist, sorted_batches(sizes, tokens)):
            answers.update(zip(rows, self._decode([examples[row] for row in rows]), strict=True))
        return [answers[row] for row in range(len(examples))]

    @torch.inference_mode()
    def _decode(self, examples: list[ProbeExample]) -> list[Answer]:
        """At each step, the likeliest of the symbols that an answer may hold. Finished rows leave the batch."""
        codec, decoder, vocabulary = self.codec, self.model.eval().decoder, self.model.vocabulary
        inputs, lengths = (tensor.to(self.device) for tensor in pad_rows(codec.prompt(word) for word, _ in examples))
        allowed = torch.tensor(codec.answer_ids, device=self.device)
        limits = [len(expected(codec.task, example)) for example in examples]
        outputs: list[list[str]] = [[] for _ in examples]
        rows = list(range(len(examples)))
        state = decoder.start(len(rows)) if codec.task.writes_strings else None
        hidden = decoder(vocabulary.embedding(inputs), lengths, state, ids=inputs).hidden[rows, lengths - 1]
        while True:
            chosen = allowed[vocabulary.logits(hidden)[:, allowed].argmax(-1)]
            for row, index in zip(rows, chosen.tolist(), strict=True):
                outputs[row].append(codec.names[index])
            active = [
                place for place, row in enumerate(rows) if outputs[row][-1] != END and len(outputs[row]) < limits[row]
            ]
            if state is None or not active:
                return list(map(tuple, outputs))
            if len(active) < len(rows):
                state.select(torch.tensor(active, device=self.device))
                rows, chosen = [rows[place] for place in active], chosen[active]
            hidden = decoder(vocabulary.embedding(chosen[:, None]), state=state, ids=chosen[:, None]).hidden[:, 0]
