"""The model that learns a formal task. It trains through `fit`, like any other."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from pcformer.data.batches import pad_rows
from pcformer.data.module import Split
from pcformer.errors import UserError, require
from pcformer.loading.run import default_device
from pcformer.model.decoder import LayerClass
from pcformer.runs.folder import RunFolder
from pcformer.tasks.measurement import Measurement
from pcformer.tasks.model import TokenModel
from pcformer.tasks.task import Metrics, Task
from pcformer.theory.probes.data import ProbeData, Symbols
from pcformer.theory.probes.exam import END, expected
from pcformer.theory.probes.formal import Answer, Example
from pcformer.theory.probes.plan import Cell
from pcformer.training.fit import fit

_BATCH_TOKENS = {"cpu": 2**14}
_ACCELERATOR_BATCH_TOKENS = 2**19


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
    def train(cls, cell: Cell, folder: RunFolder) -> dict[str, Any]:
        """Train into the folder, or continue there, and return the run's summary."""
        config = replace(cell.config, out=str(folder.path))
        return folder.read_summary() or fit(config, data=ProbeData(config, cell.task, cell.lengths), task=cls)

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

    def answer(self, examples: Sequence[Example]) -> list[Answer]:
        """The model's greedy answers. Each is cut at the true one's length, past which it is wrong anyway."""
        answers: dict[int, Answer] = {}
        for rows in self._batches(examples):
            answers.update(zip(rows, self._decode([examples[row] for row in rows]), strict=True))
        return [answers[row] for row in range(len(examples))]

    def _batches(self, examples: Sequence[Example]) -> Iterator[list[int]]:
        """The examples' numbers, longest first, in groups that fit the device."""
        tokens = _BATCH_TOKENS.get(self.device.type, _ACCELERATOR_BATCH_TOKENS)
        order, start = sorted(range(len(examples)), key=lambda row: -len(examples[row].word)), 0
        while start < len(order):
            size = max(1, tokens // self.codec.task.row_size(len(examples[order[start]].word)))
            yield order[start : start + size]
            start += size

    @torch.inference_mode()
    def _decode(self, examples: list[Example]) -> list[Answer]:
        """At each step, the likeliest of the symbols that an answer may hold. Finished rows leave the batch."""
        codec, decoder, vocabulary = self.codec, self.model.eval().decoder, self.model.vocabulary
        inputs, lengths = (tensor.to(self.device) for tensor in pad_rows(codec.prompt(word) for word, _ in examples))
        allowed = torch.tensor(codec.answer_ids, device=self.device)
        limits = [len(expected(codec.task, example)) for example in examples]
        said: list[list[str]] = [[] for _ in examples]
        rows = list(range(len(examples)))
        state = decoder.start(len(rows)) if codec.task.writes_strings else None
        hidden = decoder(vocabulary.embedding(inputs), lengths, state).hidden[rows, lengths - 1]
        while True:
            chosen = allowed[vocabulary.logits(hidden)[:, allowed].argmax(-1)]
            for row, index in zip(rows, chosen.tolist(), strict=True):
                said[row].append(codec.names[index])
            going = [place for place, row in enumerate(rows) if said[row][-1] != END and len(said[row]) < limits[row]]
            if state is None or not going:
                return list(map(tuple, said))
            if len(going) < len(rows):
                state.select(torch.tensor(going, device=self.device))
                rows, chosen = [rows[place] for place in going], chosen[going]
            hidden = decoder(vocabulary.embedding(chosen[:, None]), state=state).hidden[:, 0]
