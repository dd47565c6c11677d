"""Classifiers under attack."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcformer.config.data import DataConfig
from pcformer.data.batches import Batch, pad_rows
from pcformer.data.classes import class_numbers, label_key
from pcformer.model.decoder import count_parameters
from pcformer.robustness.batching import BatchCache
from pcformer.robustness.victims.base import (
    ROWS_AT_ONCE,
    Case,
    Outcome,
    Row,
    RunVictim,
    TaskMetrics,
    VictimModel,
    WhiteBoxVictim,
)

TOKENS_AT_ONCE = 2048


class Accuracy(TaskMetrics):
    answer, headline = "label", "accuracy"
    metric, description = "success_rate", "attack success rate"

    def performance(self, answers: Sequence[str], outcomes: Sequence[Outcome]) -> dict[str, float]:
        return {"accuracy": fmean(outcome.quality for outcome in outcomes)}

    def harm(self, answer: str, clean: Outcome, attacked: Outcome) -> tuple[float, float]:
        return clean.quality * (1 - attacked.quality), clean.quality


class ClassifierVictim(VictimModel):
    """Its score is the logit margin of the true class. Unlike a probability, that never saturates."""

    measure, floor = Accuracy(), 0.0
    labels: list[str]
    texts_per_call = 0
    """The most texts that `compute_logits` is given at once, or 0 for no limit."""

    @abstractmethod
    def compute_logits(self, texts: list[str]) -> np.ndarray:
        """(texts, labels)"""

    def logits(self, texts: Sequence[str]) -> Tensor:
        """Cached for each text."""
        return torch.from_numpy(np.array(self._logits(texts))).view(len(texts), len(self.labels))

    def targets(self, cases: Sequence[Case]) -> Tensor:
        answers = list({case.answer for case in cases})
        numbers = dict(zip(answers, class_numbers(answers, self.labels), strict=True))
        return torch.tensor([numbers[case.answer] for case in cases], dtype=torch.long)

    def scores(self, cases: Sequence[Case]) -> list[float]:
        return margins(self.logits([case.text for case in cases]), self.targets(cases)).tolist()

    def assess(self, cases: Sequence[Case]) -> list[Outcome]:
        return self.judge(cases, self.logits([case.text for case in cases]))

    def judge(self, cases: Sequence[Case], logits: Tensor) -> list[Outcome]:
        rows = zip(cases, logits.argmax(-1).tolist(), margins(logits.cpu(), self.targets(cases)).tolist(), strict=True)
        return [Outcome(case.text, self.labels[choice], margin, float(margin > 0)) for case, choice, margin in rows]

    @cached_property
    def _logits(self) -> BatchCache[str, np.ndarray]:
        return BatchCache(self.compute_logits, batch=self.texts_per_call)


def margins(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.gather(1, targets[:, None])[:, 0] - logits.scatter(1, targets[:, None], -math.inf).amax(1)


class WhiteBoxClassifier(ClassifierVictim, WhiteBoxVictim):
    @abstractmethod
    def forward(self, batch: Batch, vectors: Tensor) -> Tensor:
        """(B, labels): the logits when the model reads `vectors` in place of `embed(batch)`."""

    def score(self, batch: Batch, vectors: Tensor) -> Tensor:
        return margins(self.forward(batch, vectors), batch.targets)

    def outcomes(self, cases: Sequence[Case], batch: Batch, vectors: Tensor) -> list[Outcome]:
        return self.judge(cases, self.forward(batch, vectors))


class RunClassifier(WhiteBoxClassifier, RunVictim):
    def __init__(self, task: Any) -> None:
        super().__init__(task)
        self.labels, self.speller, self.paired = task.codec.labels, task.codec.speller, task.codec.paired
        self.parameters, self.defended = count_parameters(self.model.decoder), self.speller is not None
        self.known_words = self.speller.ranks if self.speller else ()

    @property
    def identity(self) -> list[Any]:
        return [*super().identity, self.labels, self.speller and [type(self.speller).__name__, self.speller.ranks]]

    @property
    def problem(self) -> tuple[str, Any]:
        return "classes", (set(map(label_key, self.labels)), self.paired)

    def cases(self, data: Any, split: str, context: int) -> Sequence[Case]:
        return [Case(*example) for example in data.examples(split)]

    @staticmethod
    def columns(data: DataConfig) -> tuple[list[str], list[str]]:
        return [], [data.label_column]

    def corrections(self, before: str, words: Sequence[str]) -> list[str]:
        return list(map(self.speller or str, words))

    def compute_logits(self, texts: list[str]) -> np.ndarray:
        return self.logits_of_ids(list(map(tuple, self.task.codec.encode(texts, self.context))))

    def logits_of_ids(self, rows: Sequence[tuple[int, ...]]) -> np.ndarray:
        return np.array(self._logits_of_ids(rows))

    @torch.no_grad()
    def added_logits(self, start: Sequence[int], tokens: np.ndarray) -> np.ndarray:
        """(tokens, labels): the head's logits for each token's own state, when it follows the ids `start`."""
        inputs = torch.from_numpy(np.column_stack([np.tile(start, (len(tokens), 1)), tokens])).to(self.device)
        states = [self._hidden_states(Batch(ids, ids), len(start))[:, -1] for ids in inputs.split(TOKENS_AT_ONCE)]
        return self.model.head(self.model.standardise(torch.cat(states))).float().cpu().numpy()

    @cached_property
    def _logits_of_ids(self) -> BatchCache[tuple[int, ...], list[float]]:
        """Texts with the same tokens, such as those that a speller reads alike, cost one row."""

        def logits(rows: list[tuple[int, ...]]) -> list[list[float]]:
            return self.map_causal(self.model.read_out, [(ids, [0]) for ids in rows])

        return BatchCache(logits, batch=ROWS_AT_ONCE)

    def encode(self, cases: Sequence[Case]) -> list[Row]:
        ids = self.task.codec.encode([case.text for case in cases], self.context)
        return list(zip(ids, self.targets(cases)[:, None].tolist(), strict=True))

    def collate(self, rows: Sequence[Row]) -> Batch:
        inputs, lengths = pad_rows(ids for ids, _ in rows)
        return Batch(inputs, torch.tensor([label for _, [label] in rows]), lengths)

    def exposed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return batch.inputs, self.text_positions(batch.inputs, batch.row_lengths())

    def forward(self, batch: Batch, vectors: Tensor) -> Tensor:
        return self.model.read_out(self.model.decoder(vectors, batch.lengths, ids=batch.inputs), batch)
