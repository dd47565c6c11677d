"""Language models and translators under attack."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sacrebleu.metrics import CHRF
from torch import Tensor
from torch.nn import functional as F

from pcformer.config.data import DataConfig
from pcformer.data.batches import Batch, pad_rows
from pcformer.data.readers.files import mention_left_out_rows
from pcformer.data.readers.sources import split_name
from pcformer.data.sentences import decode_sentence, encode_sentences
from pcformer.data.tokenizer import Tokenizer
from pcformer.data.translation import pair_batch
from pcformer.data.typos import WORD
from pcformer.decoding.beam import BeamSettings, beam_search
from pcformer.decoding.generation_config import with_penalties
from pcformer.errors import require
from pcformer.model import DecoderOutput
from pcformer.model.vocabulary import IGNORE
from pcformer.robustness.victims.base import Attempt, Case, Outcome, Row, RunVictim, TaskMetrics
from pcformer.tasks.bleu import translation_metrics

PASSAGE_TOKENS = 80


class TokenVictim(RunVictim):
    """Its score is the mean log-probability of the answer's tokens."""

    def mean_log_probability(self, output: DecoderOutput, targets: Tensor) -> Tensor:
        counted = targets != IGNORE
        losses = self.model.vocabulary.token_losses(output.hidden[counted], targets[counted])
        return -losses.new_zeros(counted.shape).masked_scatter(counted, losses).sum(1) / counted.sum(1)

    def signals(self, output: DecoderOutput, batch: Batch) -> dict[str, Tensor]:
        losses = self.model.vocabulary.token_losses(output.hidden, batch.inputs.roll(-1, 1))
        return super().signals(output, batch) | {"surprisal": F.pad(losses[:, :-1], (1, 0))}


class BitsPerByte(TaskMetrics):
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
        targets, _ = pad_rows(([*[IGNORE] * len(text), *answer] for text, answer in rows), IGNORE)
        return Batch(inputs, targets, lengths)

    def exposed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        lengths = (batch.targets != IGNORE).int().argmax(1) + 1
        return batch.inputs, self.text_positions(batch.inputs, lengths)

    def score(self, batch: Batch, vectors: Tensor) -> Tensor:
        return self.mean_log_probability(self.model.decoder(vectors, batch.lengths, ids=batch.inputs), batch.targets)

    def score_rows(self, rows: Sequence[Row]) -> list[float]:
        return self.map_causal(lambda output, batch: self.mean_log_probability(output, batch.targets), rows)

    def outcomes(self, cases: Sequence[Case], batch: Batch, vectors: Tensor) -> list[Outcome]:
        rows = zip(cases, self.score(batch, vectors).tolist(), (batch.targets != IGNORE).sum(1).tolist(), strict=True)
        return [Outcome(case.text, "", score, score * tokens / math.log(2)) for case, score, tokens in rows]


@dataclass(frozen=True)
class Passages(Sequence):
    """Passages of a corpus, decoded lazily: two thirds as the text, the rest as its continuation."""

    ids: np.ndarray
    tokenizer: Tokenizer
    size: int

    def __len__(self) -> int:
        return max(1, len(self.ids) // self.size)

    def __getitem__(self, number: Any) -> Any:
        start = range(len(self))[number] * self.size
        text = self.tokenizer.decode(self.ids[start : start + self.size].tolist())
        ends = [word.end() for word in WORD.finditer(text)][:-1] or [0]  # Drop the end words, which may be cut.
        middle = ends[2 * (len(ends) - 1) // 3]
        return Case(text[ends[0] : middle], text[middle : ends[-1]])


class TranslationScores(TaskMetrics):
    """A corpus score is no sum over sentences, so models are compared on the mean of the sentences' chrF."""

    answer, headline = "reference", "chrf"
    metric, description = "sentence_chrf_fall", "relative drop in sentence chrF"

    def __init__(self, language: str) -> None:
        self.language = language

    def performance(self, answers: Sequence[str], outcomes: Sequence[Outcome]) -> dict[str, float]:
        scores = translation_metrics([outcome.output for outcome in outcomes], answers, self.language)
        return {"chrf": scores["chrf"], "bleu": scores["bleu"]}

    def harm(self, answer: str, clean: Outcome, attacked: Outcome) -> tuple[float, float]:
        return clean.quality - attacked.quality, clean.quality

    def metrics(self, attempts: Sequence[Attempt]) -> dict[str, float | None]:
        """Adds the relative drops in chrF and BLEU, and `source_chrf`, which says how much of the source is intact."""
        drops: dict[str, float | None] = dict.fromkeys(["chrf_fall", "bleu_fall", "source_chrf"])
        if paired := [attempt for attempt in attempts if attempt.clean]:
            answers, clean, attacked = zip(*paired, strict=True)
            before, after = self.performance(answers, clean), self.performance(answers, attacked)
            drops |= {f"{name}_fall": 1 - after[name] / before[name] for name in before if before[name]}
            sources, originals = ([outcome.text for outcome in side] for side in (attacked, clean))
            drops["source_chrf"] = CHRF().corpus_score(sources, [originals]).score
        return super().metrics(attempts) | drops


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
        pairs = data.pairs(split)
        cases = [Case(*pair) for pair in pairs if all(map(str.strip, pair))]
        mention_left_out_rows(split_name(data.config.data, split), len(pairs) - len(cases), "a side is empty")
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
        return batch.source, self.text_positions(batch.source, batch.source_lengths)

    def score(self, batch: Batch, vectors: Tensor) -> Tensor:
        source, inputs = self.model.encode_vectors(vectors, batch.source_lengths), self.embedding(batch.inputs)
        output = self.model.decoder(inputs, batch.lengths, source=source, ids=batch.inputs)
        return self.mean_log_probability(output, batch.targets)

    def outcomes(self, cases: Sequence[Case], batch: Batch, vectors: Tensor) -> list[Outcome]:
        model, lengths, chrf = self.model, batch.source_lengths, CHRF()
        assert lengths is not None
        source, search = model.encode_vectors(vectors, lengths), BeamSettings()
        limits = lengths.new_tensor([search.limit(length, self.context) for length in lengths.tolist()])
        end, start = self.tokenizer.boundary_id, self.tokenizer.start_id
        found = beam_search(
            model.decoder, model.vocabulary, source, limits, end, search, start, with_penalties(self.tokenizer)
        )
        outputs = [decode_sentence(self.tokenizer, ids) for ids in found]
        return [
            Outcome(case.text, output, score, chrf.sentence_score(output, [case.answer]).score)
            for case, output, score in zip(cases, outputs, self.score(batch, vectors).tolist(), strict=True)
        ]
