"""A model under attack. One small class for each task makes them all look alike."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from sacrebleu.metrics import CHRF
from torch import Tensor

from pcformer.data.batches import Batch, pad_rows, sorted_batches
from pcformer.data.tokenizer import Tokenizer, decode_sentence, encode_sentences
from pcformer.data.translation import pair_batch
from pcformer.decoding.beam import Search, beam_search
from pcformer.errors import require
from pcformer.model.state import real_positions
from pcformer.model.vocabulary import IGNORE
from pcformer.robustness.records import Case, Outcome
from pcformer.tasks.classification import radii, text_positions

T = TypeVar("T")
Row = tuple[list[int], list[int]]
"""The ids of a case's text and of its answer."""

_BATCH_TOKENS = {"cpu": 2048}
_ACCELERATOR_BATCH_TOKENS = 32768


class Subject(ABC):
    floor = -math.inf
    """The score at which an attack has won, and stops."""
    keeps_end = False
    """Whether a text that is too long loses its start, and not its end."""

    def __init__(self, task: Any) -> None:
        self.task, self.model, self.context = task, task.model.eval(), task.config.model.context
        self.batch_tokens = _BATCH_TOKENS.get(task.device.type, _ACCELERATOR_BATCH_TOKENS)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.task.codec

    @abstractmethod
    def encode(self, cases: Sequence[Case]) -> list[Row]: ...

    @abstractmethod
    def collate(self, rows: Sequence[Row]) -> Batch: ...

    @abstractmethod
    def exposed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """(B, T) each: the ids among which the text stands, and where. Special tokens and answers are not exposed."""

    @abstractmethod
    def score(self, batch: Batch, vectors: Tensor) -> Tensor:
        """(B,): each row's score when the model reads `vectors` in place of `embed(batch)`."""

    @abstractmethod
    def outcomes(self, cases: Sequence[Case], batch: Batch, vectors: Tensor) -> list[Outcome]: ...

    @torch.no_grad()
    def embed(self, batch: Batch) -> Tensor:
        return self.model.vocabulary.embedding(self.exposed(batch)[0])

    def radii(self, batch: Batch, share: float) -> Tensor:
        return radii(self.embed(batch), self.exposed(batch)[1], share)

    def gradient(self, batch: Batch, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """The scores, and each one's gradient at `vectors`."""
        with torch.enable_grad():
            vectors = vectors.detach().requires_grad_()
            scores = self.score(batch, vectors)
            return scores.detach(), torch.autograd.grad(scores.sum(), vectors)[0]

    @torch.no_grad()
    def map(self, function: Callable[[list[Case], Batch], Sequence[T]], cases: Sequence[Case]) -> list[T]:
        """One result for each case, from a function that takes them in batches of similar length."""
        results: dict[int, T] = {}
        for numbers, batch in self._batches(cases):
            results.update(zip(numbers, function([cases[number] for number in numbers], batch), strict=True))
        return [results[number] for number in range(len(cases))]

    def scores(self, cases: Sequence[Case]) -> list[float]:
        return self.map(lambda _, batch: self.score(batch, self.embed(batch)).tolist(), cases)

    def assess(self, cases: Sequence[Case]) -> list[Outcome]:
        return self.map(lambda some, batch: self.outcomes(some, batch, self.embed(batch)), cases)

    def _batches(self, cases: Sequence[Case]) -> Iterator[tuple[list[int], Batch]]:
        rows = self.encode(cases) if cases else []
        for numbers in sorted_batches(np.array([len(text) + len(answer) for text, answer in rows]), self.batch_tokens):
            yield numbers.tolist(), self.collate([rows[number] for number in numbers]).to(self.task.device)

    def _mean_log_probability(self, hidden: Tensor, targets: Tensor) -> Tensor:
        counted = targets != IGNORE
        losses = self.model.vocabulary.token_losses(hidden[counted], targets[counted])
        return -losses.new_zeros(counted.shape).masked_scatter(counted, losses).sum(1) / counted.sum(1)


class ClassifierSubject(Subject):
    floor = 0.0

    @property
    def tokenizer(self) -> Tokenizer:
        return self.task.codec.tokenizer

    def encode(self, cases: Sequence[Case]) -> list[Row]:
        texts, labels = zip(*cases, strict=True)
        classes = self.task.codec.targets(labels)[:, None].tolist()
        return list(zip(self.task.codec.encode(texts, self.context), classes, strict=True))

    def collate(self, rows: Sequence[Row]) -> Batch:
        inputs, lengths = pad_rows(ids for ids, _ in rows)
        return Batch(inputs, torch.tensor([label for _, [label] in rows]), lengths)

    def exposed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return batch.inputs, text_positions(batch)

    def score(self, batch: Batch, vectors: Tensor) -> Tensor:
        """The true class's logit less the highest other. Unlike a probability, it never saturates."""
        return _margin(self._logits(batch, vectors), batch.targets)

    def outcomes(self, cases: Sequence[Case], batch: Batch, vectors: Tensor) -> list[Outcome]:
        logits, labels = self._logits(batch, vectors), self.task.codec.labels
        rows = zip(cases, logits.argmax(-1).tolist(), _margin(logits, batch.targets).tolist(), strict=True)
        return [Outcome(case.text, labels[choice], margin, float(margin > 0)) for case, choice, margin in rows]

    def _logits(self, batch: Batch, vectors: Tensor) -> Tensor:
        return self.model.read_out(self.model.decoder(vectors, batch.lengths), batch)


class LanguageSubject(Subject):
    """The continuation is tokenised on its own, so it has the same tokens whatever happens to the text before it."""

    keeps_end = True

    def encode(self, cases: Sequence[Case]) -> list[Row]:
        texts, answers = (self.tokenizer.encode_batch(side) for side in zip(*cases, strict=True))
        require(
            (longest := max(map(len, answers))) < self.context,
            f"A continuation has {longest} tokens, which leaves no room for its text in model.context {self.context}; "
            "give shorter ones, or name first the run with the smallest vocabulary.",
        )
        return [(text[len(answer) - self.context :], answer) for text, answer in zip(texts, answers, strict=True)]

    def collate(self, rows: Sequence[Row]) -> Batch:
        inputs, lengths = pad_rows([self.tokenizer.boundary_id, *text, *answer[:-1]] for text, answer in rows)
        targets, _ = pad_rows(([IGNORE] * len(text) + answer for text, answer in rows), IGNORE)
        return Batch(inputs, targets, lengths)

    def exposed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return batch.inputs, text_positions(batch._replace(lengths=(batch.targets != IGNORE).int().argmax(1) + 1))

    def score(self, batch: Batch, vectors: Tensor) -> Tensor:
        return self._mean_log_probability(self.model.decoder(vectors, batch.lengths).hidden, batch.targets)

    def outcomes(self, cases: Sequence[Case], batch: Batch, vectors: Tensor) -> list[Outcome]:
        rows = zip(cases, self.score(batch, vectors).tolist(), (batch.targets != IGNORE).sum(1).tolist(), strict=True)
        return [Outcome(case.text, "", score, score * tokens / math.log(2)) for case, score, tokens in rows]


class TranslatorSubject(Subject):
    """Attacks lower the reference's log-probability. What they do to the translation is then measured by decoding."""

    def encode(self, cases: Sequence[Case]) -> list[Row]:
        sources, references = (encode_sentences(self.tokenizer, side) for side in zip(*cases, strict=True))
        return list(zip(sources, references, strict=True))

    def collate(self, rows: Sequence[Row]) -> Batch:
        return pair_batch(rows, self.tokenizer.boundary_id, self.context)

    def exposed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        ids, lengths = _source(batch)
        return ids, real_positions(lengths, ids.shape[1]) & (ids != self.tokenizer.boundary_id)

    def score(self, batch: Batch, vectors: Tensor) -> Tensor:
        source, inputs = self.model.encoder(vectors, _source(batch)[1]), self.model.vocabulary.embedding(batch.inputs)
        hidden = self.model.decoder(inputs, batch.lengths, source=source).hidden
        return self._mean_log_probability(hidden, batch.targets)

    def outcomes(self, cases: Sequence[Case], batch: Batch, vectors: Tensor) -> list[Outcome]:
        model, lengths, chrf = self.model, _source(batch)[1], CHRF()
        source, limits = model.encoder(vectors, lengths), (2 * lengths + 10).clamp(max=self.context)
        found = beam_search(model.decoder, model.vocabulary, source, limits, self.tokenizer.boundary_id, Search())
        outputs = [decode_sentence(self.tokenizer, ids) for ids in found]
        return [
            Outcome(case.text, output, score, chrf.sentence_score(output, [case.answer]).score)
            for case, output, score in zip(cases, outputs, self.score(batch, vectors).tolist(), strict=True)
        ]


SUBJECTS: dict[str, type[Subject]] = {
    "classification": ClassifierSubject,
    "language": LanguageSubject,
    "translation": TranslatorSubject,
}


def _margin(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.gather(1, targets[:, None])[:, 0] - logits.scatter(1, targets[:, None], -math.inf).amax(1)


def _source(batch: Batch) -> tuple[Tensor, Tensor]:
    assert batch.source is not None and batch.source_lengths is not None  # noqa: PT018
    return batch.source, batch.source_lengths
