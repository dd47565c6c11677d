"""Classifiers, language models and translators under attack."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
import torch
from sacrebleu.metrics import CHRF
from torch import Tensor
from torch.nn import functional as F

from pcformer.config.data import DataConfig
from pcformer.data.batches import Batch, pad_rows
from pcformer.data.classes import class_numbers, label_key
from pcformer.data.readers.files import mention_left_out_rows
from pcformer.data.readers.sources import split_name
from pcformer.data.sentences import decode_sentence, encode_sentences
from pcformer.data.tokenizer import Tokenizer
from pcformer.data.translation import pair_batch
from pcformer.data.typos import WORD
from pcformer.decoding.beam import Search, beam_search
from pcformer.errors import require
from pcformer.fingerprint import digest_of
from pcformer.model import DecoderOutput
from pcformer.model.decoder import count_parameters
from pcformer.model.state import real_positions
from pcformer.model.vocabulary import IGNORE
from pcformer.robustness.victim import (
    Attempt,
    Case,
    Measure,
    Memo,
    Outcome,
    Row,
    RunVictim,
    VictimModel,
    WhiteBoxVictim,
)
from pcformer.tasks import Task
from pcformer.tasks.bleu import translation_metrics
from pcformer.tasks.classification import ClassificationTask
from pcformer.tasks.language import LanguageTask
from pcformer.tasks.translation import TranslationTask

PASSAGE_TOKENS = 80


class Accuracy(Measure):
    answer, headline = "label", "accuracy"
    metric, description = "success_rate", "attack success rate"

    def performance(self, answers: Sequence[str], outcomes: Sequence[Outcome]) -> dict[str, float]:
        return {"accuracy": fmean(outcome.quality for outcome in outcomes)}

    def harm(self, answer: str, clean: Outcome, attacked: Outcome) -> tuple[float, float]:
        return clean.quality * (1 - attacked.quality), clean.quality


class ClassifierVictim(VictimModel):
    """Its score is the true class's logit less the highest other. Unlike a probability, that never saturates."""

    measure, floor = Accuracy(), 0.0
    labels: list[str]

    @abstractmethod
    def compute_logits(self, texts: list[str]) -> np.ndarray:
        """(texts, labels)"""

    def logits(self, texts: Sequence[str]) -> Tensor:
        """No text is scored twice."""
        return torch.from_numpy(np.array(self._logits(texts))).view(len(texts), len(self.labels))

    def targets(self, cases: Sequence[Case]) -> Tensor:
        return torch.tensor(class_numbers([case.answer for case in cases], self.labels), dtype=torch.long)

    def scores(self, cases: Sequence[Case]) -> list[float]:
        return margins(self.logits([case.text for case in cases]), self.targets(cases)).tolist()

    def assess(self, cases: Sequence[Case]) -> list[Outcome]:
        return self.judge(cases, self.logits([case.text for case in cases]))

    def judge(self, cases: Sequence[Case], logits: Tensor) -> list[Outcome]:
        rows = zip(cases, logits.argmax(-1).tolist(), margins(logits.cpu(), self.targets(cases)).tolist(), strict=True)
        return [Outcome(case.text, self.labels[choice], margin, float(margin > 0)) for case, choice, margin in rows]

    @cached_property
    def _logits(self) -> Memo[str, np.ndarray]:
        return Memo(self.compute_logits)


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
        self.digest = digest_of([self.digest, self.labels, self.speller and self.speller.ranks])

    @property
    def problem(self) -> tuple[str, Any]:
        return "classes", (set(map(label_key, self.labels)), self.paired)

    def cases(self, data: Any, split: str, context: int) -> Sequence[Case]:
        return [Case(*example) for example in data.examples(split)]

    @staticmethod
    def columns(data: DataConfig) -> tuple[list[str], list[str]]:
        return [], [data.label_column]

    def readings(self, before: str, words: Sequence[str]) -> list[str]:
        return list(map(self.speller or str, words))

    def compute_logits(self, texts: list[str]) -> np.ndarray:
        cases = [Case(text, self.labels[0]) for text in texts]
        return np.array(self.map(lambda _, batch: self.forward(batch, self.embed(batch)).tolist(), cases))

    def encode(self, cases: Sequence[Case]) -> list[Row]:
        ids = self.task.codec.encode([case.text for case in cases], self.context)
        return list(zip(ids, self.targets(cases)[:, None].tolist(), strict=True))

    def collate(self, rows: Sequence[Row]) -> Batch:
        inputs, lengths = pad_rows(ids for ids, _ in rows)
        return Batch(inputs, torch.tensor([label for _, [label] in rows]), lengths)

    def exposed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return batch.inputs, _text_positions(batch.inputs, batch.row_lengths(), self.tokenizer.boundary_id)

    def forward(self, batch: Batch, vectors: Tensor) -> Tensor:
        return self.model.read_out(self.model.decoder(vectors, batch.lengths), batch)


class TokenVictim(RunVictim):
    """Its score is the mean log-probability of the answer's tokens."""

    def mean_log_probability(self, output: DecoderOutput, targets: Tensor) -> Tensor:
        counted = targets != IGNORE
        losses = self.model.vocabulary.token_losses(output.hidden[counted], targets[counted])
        return -losses.new_zeros(counted.shape).masked_scatter(counted, losses).sum(1) / counted.sum(1)

    def signals(self, output: DecoderOutput, batch: Batch) -> dict[str, Tensor]:
        losses = self.model.vocabulary.token_losses(output.hidden, batch.inputs.roll(-1, 1))
        return super().signals(output, batch) | {"surprisal": F.pad(losses[:, :-1], (1, 0))}


class BitsPerByte(Measure):
    answer, headline = "continuation", "bits_per_byte"
    metric, description = "bits_per_byte_rise", "rise in bits per byte"

    def performance(self, answers: Sequence[str], outcomes: Sequence[Outcome]) -> dict[str, float]:
        return {"bits_per_byte": -sum(outcome.quality for outcome in outcomes) / len("".join(answers).encode())}

    def harm(self, answer: str, clean: Outcome, attacked: Outcome) -> tuple[float, float]:
        return clean.quality - attacked.quality, len(answer.encode())


class LanguageVictim(TokenVictim):
    """The continuation has the same tokens whatever happens to the text before it."""

    measure, keeps_end, cpu_work = BitsPerByte(), True, 2e9

    def cases(self, data: Any, split: str, context: int) -> Sequence[Case]:
        """Passages of the corpus. A quarter of the context stays free for what edits add."""
        return Passages(data.corpus.tokens(split).ids, self.tokenizer, max(1, min(PASSAGE_TOKENS, 3 * context // 4)))

    def encode(self, cases: Sequence[Case]) -> list[Row]:
        opening, continuing = self.tokenizer.encode, self.tokenizer.encode_continuation
        rows = [((continuing if text[:1].isspace() else opening)(text), continuing(answer)) for text, answer in cases]
        require(
            (longest := max(len(answer) for _, answer in rows)) < self.context,
            f"A continuation has {longest} tokens, which leaves no room for its text in model.context {self.context}; "
            "give shorter ones, or name first the run with the smallest vocabulary.",
        )
        return [(text[len(answer) - self.context :], answer) for text, answer in rows]

    def collate(self, rows: Sequence[Row]) -> Batch:
        inputs, lengths = pad_rows([self.tokenizer.boundary_id, *text, *answer[:-1]] for text, answer in rows)
        targets, _ = pad_rows(([IGNORE] * len(text) + answer for text, answer in rows), IGNORE)
        return Batch(inputs, targets, lengths)

    def exposed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        lengths = (batch.targets != IGNORE).int().argmax(1) + 1
        return batch.inputs, _text_positions(batch.inputs, lengths, self.tokenizer.boundary_id)

    def score(self, batch: Batch, vectors: Tensor) -> Tensor:
        return self.mean_log_probability(self.model.decoder(vectors, batch.lengths), batch.targets)

    def outcomes(self, cases: Sequence[Case], batch: Batch, vectors: Tensor) -> list[Outcome]:
        rows = zip(cases, self.score(batch, vectors).tolist(), (batch.targets != IGNORE).sum(1).tolist(), strict=True)
        return [Outcome(case.text, "", score, score * tokens / math.log(2)) for case, score, tokens in rows]


@dataclass(frozen=True)
class Passages(Sequence):
    """Stretches of a corpus, decoded when they are asked for: two thirds as the text, the rest as its continuation."""

    ids: np.ndarray
    tokenizer: Tokenizer
    size: int

    def __len__(self) -> int:
        return max(1, len(self.ids) // self.size)

    def __getitem__(self, number: Any) -> Any:
        start = range(len(self))[number] * self.size
        text = self.tokenizer.decode(self.ids[start : start + self.size].tolist())
        ends = [word.end() for word in WORD.finditer(text)][:-1] or [0]  # The words at both ends may be cut, and go.
        middle = ends[2 * (len(ends) - 1) // 3]
        return Case(text[ends[0] : middle], text[middle : ends[-1]])


class TranslationScores(Measure):
    """A corpus score is no sum over sentences, so models are compared on the mean of the sentences' chrF."""

    answer, headline = "reference", "chrf"
    metric, description = "sentence_chrf_fall", "relative fall in sentence chrF"

    def __init__(self, language: str) -> None:
        self.language = language

    def performance(self, answers: Sequence[str], outcomes: Sequence[Outcome]) -> dict[str, float]:
        scores = translation_metrics([outcome.output for outcome in outcomes], answers, self.language)
        return {"chrf": scores["chrf"], "bleu": scores["bleu"]}

    def harm(self, answer: str, clean: Outcome, attacked: Outcome) -> tuple[float, float]:
        return clean.quality - attacked.quality, clean.quality

    def metrics(self, attempts: Sequence[Attempt]) -> dict[str, float | None]:
        """Beside the falls, the chrF between the clean and the perturbed source says how much of it was changed."""
        falls: dict[str, float | None] = dict.fromkeys(["chrf_fall", "bleu_fall", "source_chrf"])
        if paired := [attempt for attempt in attempts if attempt.clean]:
            answers, clean, attacked = zip(*paired, strict=True)
            before, after = self.performance(answers, clean), self.performance(answers, attacked)
            falls |= {f"{name}_fall": 1 - after[name] / before[name] for name in before if before[name]}
            sources, originals = ([outcome.text for outcome in side] for side in (attacked, clean))
            falls["source_chrf"] = CHRF().corpus_score(sources, [originals]).score
        return super().metrics(attempts) | falls


class TranslatorVictim(TokenVictim):
    """Attacks lower the reference's log-probability. What they do to the translation is then measured by decoding."""

    decodes_text, cpu_work = False, 2.5e9

    def __init__(self, task: Any) -> None:
        super().__init__(task)
        self.measure = TranslationScores(task.config.data.target)

    @property
    def problem(self) -> tuple[str, Any]:
        return "languages", (self.task.config.data.source, self.task.config.data.target)

    def cases(self, data: Any, split: Any, context: int) -> Sequence[Case]:
        cases = [Case(*pair) for pair in data.pairs(split) if all(map(str.strip, pair))]
        mention_left_out_rows(
            split_name(data.config.data, split), len(data.pairs(split)) - len(cases), "a side is empty"
        )
        return cases

    @staticmethod
    def columns(data: DataConfig) -> tuple[list[str], list[str]]:
        return [data.source], [data.target]

    def encode(self, cases: Sequence[Case]) -> list[Row]:
        sources, references = (encode_sentences(self.tokenizer, side) for side in zip(*cases, strict=True))
        return list(zip(sources, references, strict=True))

    def collate(self, rows: Sequence[Row]) -> Batch:
        return pair_batch(rows, self.tokenizer.start_id, self.context)

    def exposed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        assert batch.source is not None and batch.source_lengths is not None  # noqa: PT018
        return batch.source, _text_positions(batch.source, batch.source_lengths, self.tokenizer.boundary_id)

    def score(self, batch: Batch, vectors: Tensor) -> Tensor:
        source, inputs = self.model.encode_vectors(vectors, batch.source_lengths), self.embedding(batch.inputs)
        return self.mean_log_probability(self.model.decoder(inputs, batch.lengths, source=source), batch.targets)

    def outcomes(self, cases: Sequence[Case], batch: Batch, vectors: Tensor) -> list[Outcome]:
        model, lengths, chrf = self.model, batch.source_lengths, CHRF()
        assert lengths is not None
        source, search = model.encode_vectors(vectors, lengths), Search()
        limits = lengths.new_tensor([search.limit(length, self.context) for length in lengths.tolist()])
        end, start = self.tokenizer.boundary_id, self.tokenizer.start_id
        found = beam_search(model.decoder, model.vocabulary, source, limits, end, search, start)
        outputs = [decode_sentence(self.tokenizer, ids) for ids in found]
        return [
            Outcome(case.text, output, score, chrf.sentence_score(output, [case.answer]).score)
            for case, output, score in zip(cases, outputs, self.score(batch, vectors).tolist(), strict=True)
        ]


def _text_positions(ids: Tensor, lengths: Tensor, boundary: int) -> Tensor:
    return real_positions(lengths, ids.shape[1]) & (ids != boundary)


VICTIMS: dict[type[Task], type[RunVictim]] = {
    LanguageTask: LanguageVictim,
    TranslationTask: TranslatorVictim,
    ClassificationTask: RunClassifier,
}


def victim_class(task: type[Task]) -> type[RunVictim] | None:
    """None for a task that cannot be attacked."""
    return next((VICTIMS[base] for base in task.__mro__ if base in VICTIMS), None)
