"""A model under attack: what may be changed in its input, what an attack lowers, and how the damage is measured."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from operator import itemgetter
from statistics import fmean
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from pcformer.config.data import DataConfig
from pcformer.data.batches import Batch
from pcformer.data.tokenizer import Tokenizer
from pcformer.experiments.inputs import model_fingerprint
from pcformer.fingerprint import digest_of
from pcformer.loading.run import tokenizer_of
from pcformer.model import DecoderOutput
from pcformer.model.decoder import count_parameters
from pcformer.model.state import real_positions
from pcformer.robustness.batching import BatchCache, low_padding_batches, shared_prefix_batches
from pcformer.tasks.measurement import layer_errors

T = TypeVar("T")
Row = tuple[Sequence[int], Sequence[int]]
"""The ids of a case's text and of its answer."""
ROWS_AT_ONCE = 2**15


class Case(NamedTuple):
    text: str
    """What an attack may change. A pair of texts has a tab between them."""
    answer: str
    """What it may not change: the label, the continuation, or the reference translation."""


class Outcome(NamedTuple):
    """How a model did on one text. For `score` and `quality`, higher is better for the model."""

    text: str
    output: str
    score: float
    """What attacks lower: the logit margin, or the answer's mean log-probability."""
    quality: float
    """What is reported: 1 if the label is right, minus the continuation's bits, or the sentence's chrF."""
    queries: int | None = None
    """How many queries a search needed to find this text."""
    valid: bool | None = None
    """Whether the text still means what its original does. None if that was not judged."""


class Attempt(NamedTuple):
    answer: str
    clean: Outcome | None
    """None for an example of a fixed set that comes without its original."""
    attacked: Outcome


class TaskMetrics(ABC):
    """Measures an attack's damage in the metrics of one task."""

    answer: ClassVar[str]
    """The name of the answer's column in files."""
    headline: ClassVar[str]
    """The metric of `performance` that a report leads with."""
    metric: ClassVar[str]
    """The name of `damage` among the metrics."""
    description: ClassVar[str]

    @abstractmethod
    def performance(self, answers: Sequence[str], outcomes: Sequence[Outcome]) -> dict[str, float]: ...

    @abstractmethod
    def harm(self, answer: str, clean: Outcome, attacked: Outcome) -> tuple[float, float]:
        """One case's contributions to the numerator and the denominator of `damage`."""

    def harms(self, attempts: Sequence[Attempt]) -> np.ndarray:
        """(cases, 2). A case without an original counts for nothing."""
        return np.array([self.harm(answer, clean, after) if clean else (0, 0) for answer, clean, after in attempts])

    def damage(self, attempts: Sequence[Attempt]) -> float | None:
        """The one metric on which models are compared. Lower is more robust."""
        harm, weight = self.harms(attempts).sum(0)
        return float(harm / weight) if weight else None

    def metrics(self, attempts: Sequence[Attempt]) -> dict[str, float | None]:
        answers, _, outcomes = zip(*attempts, strict=True)
        return {**self.performance(answers, outcomes), self.metric: self.damage(attempts)}


class VictimModel(ABC):
    """What a black-box attack sees: a score for each text."""

    measure: TaskMetrics
    digest: str
    """A fingerprint of all that decides the model's answers."""
    device = torch.device("cpu")
    context: int | None = None
    """The most tokens that it reads."""
    floor = -math.inf
    """The score at which an attack has won, and stops."""
    unknown = "[UNK]"
    """The token that masks a word when an attack measures the word's importance."""
    paired = False
    """Whether it reads pairs of texts."""
    defended = False
    """Whether a defence stands between the text and the model."""
    known_words: Collection[str] = ()
    """The words to which its defence corrects others. An adaptive attack knows them."""

    @abstractmethod
    def scores(self, cases: Sequence[Case]) -> list[float]: ...

    @abstractmethod
    def assess(self, cases: Sequence[Case]) -> list[Outcome]: ...

    @property
    def white_box(self) -> "WhiteBoxVictim | None":
        """Where gradients come from: the model itself, or the one behind its defence."""
        return None

    def corrections(self, before: str, words: Sequence[str]) -> list[str]:
        """How its defence would correct each of these words after the text `before`. An adaptive attack knows this."""
        return list(words)

    def default_sample_size(self, cases: Sequence[Case]) -> float:
        """How many cases like these the usual attacks get through in about two minutes."""
        return math.inf


class WhiteBoxVictim(VictimModel):
    """A torch model, whose embeddings an attack can move and differentiate."""

    tokenizer: Tokenizer
    embedding: Callable[[Tensor], Tensor]
    parameters: int
    """The number of parameters that each token passes through."""
    cpu_work: ClassVar[float] = 6.5e9
    """The parameters * tokens * cases that take about two minutes on one core."""
    keeps_end = False
    """Whether a text that is too long loses its start, and not its end."""

    @abstractmethod
    def encode(self, cases: Sequence[Case]) -> list[Row]: ...

    @abstractmethod
    def collate(self, rows: Sequence[Row]) -> Batch: ...

    @abstractmethod
    def exposed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """(B, T) each: the input ids, and a mask of those that an attack may change: no special token or answer."""

    @abstractmethod
    def score(self, batch: Batch, vectors: Tensor) -> Tensor:
        """(B,): each row's score when the model reads `vectors` in place of `embed(batch)`."""

    @abstractmethod
    def outcomes(self, cases: Sequence[Case], batch: Batch, vectors: Tensor) -> list[Outcome]: ...

    @property
    def white_box(self) -> "WhiteBoxVictim | None":
        return self

    def scores(self, cases: Sequence[Case]) -> list[float]:
        """Cached for each row of tokens."""
        return self._scores([(tuple(text), tuple(answer)) for text, answer in self.encode(cases)]) if cases else []

    def assess(self, cases: Sequence[Case]) -> list[Outcome]:
        return self.map(lambda some, batch: self.outcomes(some, batch, self.embed(batch)), cases)

    def default_sample_size(self, cases: Sequence[Case]) -> float:
        tokens = fmean(len(text) + len(answer) for text, answer in self.encode(cases))
        return self.cpu_work / (self.parameters * tokens) if self.device.type == "cpu" else math.inf

    @torch.no_grad()
    def embed(self, batch: Batch) -> Tensor:
        return self.embedding(self.exposed(batch)[0])

    def gradient(self, batch: Batch, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """The scores, and each one's gradient at `vectors`."""
        with torch.enable_grad():
            vectors = vectors.detach().requires_grad_()
            scores = self.score(batch, vectors)
            return scores.detach(), torch.autograd.grad(scores.sum(), vectors)[0]

    def pieces(self, ids: Sequence[int], text: str) -> list[str]:
        """The part of the text that each of its exposed tokens stands for."""
        return self.tokenizer.pieces(ids)

    @torch.no_grad()
    def map(self, function: Callable[[list[Case], Batch], Sequence[T]], cases: Sequence[Case]) -> list[T]:
        """One result for each case, from a function that takes them in batches."""
        rows = self.encode(cases) if cases else []
        return self._map_rows(lambda numbers, batch: function([cases[number] for number in numbers], batch), rows)

    @torch.no_grad()
    def score_rows(self, rows: Sequence[Row]) -> list[float]:
        return self._map_rows(lambda _, batch: self.score(batch, self.embed(batch)).tolist(), rows)

    def _map_rows(self, function: Callable[[list[int], Batch], Sequence[T]], rows: Sequence[Row]) -> list[T]:
        results = dict[int, T]()
        for numbers in map(np.ndarray.tolist, self.batches(np.array([sum(map(len, row)) for row in rows]))):
            batch = self.collate([rows[number] for number in numbers]).to(self.device)
            results.update(zip(numbers, function(numbers, batch), strict=True))
        return [results[number] for number in range(len(rows))]

    def batches(self, lengths: np.ndarray) -> list[np.ndarray]:
        return low_padding_batches(lengths, self.device, self.parameters)

    @cached_property
    def _scores(self) -> BatchCache[Row, float]:
        return BatchCache(self.score_rows, batch=ROWS_AT_ONCE)


class RunVictim(WhiteBoxVictim):
    """A trained task. `victims.VICTIMS` gives the subclass for each task."""

    decodes_text = True
    """Whether the decoder reads the attacked text. If not, it reads the model's own output."""

    def __init__(self, task: Any) -> None:
        self.task, self.model, self.device = task, task.model.eval(), task.device
        tokenizer = tokenizer_of(task.codec)
        assert tokenizer is not None
        self.tokenizer: Any = tokenizer
        self.embedding, self.parameters = self.model.vocabulary.embedding, count_parameters(self.model)
        self.context: int = task.config.model.context

    @cached_property
    def digest(self) -> str:  # type: ignore[override]
        return digest_of(self.identity)

    @property
    def identity(self) -> list[Any]:
        """All that decides the model's answers."""
        return [model_fingerprint(self.task), self.tokenizer.digest, self.task.config.data.prefix]

    @property
    def problem(self) -> tuple[str, Any]:
        """What runs must share to be attacked on the same cases, as a noun for messages and a value."""
        return "", None

    @abstractmethod
    def cases(self, data: Any, split: str, context: int) -> Sequence[Case]:
        """The cases in a split of the task's data module, for models that read at least `context` tokens."""

    @staticmethod
    def columns(data: DataConfig) -> tuple[list[str], list[str]]:
        """Further names for a table's column of texts, and for that of answers."""
        return [], []

    def text_positions(self, ids: Tensor, lengths: Tensor) -> Tensor:
        """(B, T): a mask of the tokens that are neither padding nor a boundary."""
        return real_positions(lengths, ids.shape[1]) & (ids != self.tokenizer.boundary_id)

    @torch.no_grad()
    def map_causal(self, head: Callable[[DecoderOutput, Batch], Tensor], rows: Sequence[Row]) -> list[Any]:
        """What `head` makes of each row's hidden states, for a model without an encoder.

        An attack's texts mostly start alike, so each prefix that several rows share is read once, into a KV cache.
        """
        order, results = sorted(range(len(rows)), key=rows.__getitem__), dict[int, Any]()
        whole = self.collate([rows[number] for number in order])
        lengths = whole.row_lengths().numpy()
        for size, chosen in shared_prefix_batches(whole.inputs.numpy(), lengths, self.device, self.parameters):
            batch = _trimmed(whole.map(itemgetter(torch.from_numpy(chosen))), lengths[chosen].max()).to(self.device)
            output = DecoderOutput(self._hidden_states(batch, size), [])
            results.update(zip((order[at] for at in chosen.tolist()), head(output, batch).tolist(), strict=True))
        return [results[number] for number in range(len(rows))]

    def _hidden_states(self, batch: Batch, cached: int) -> Tensor:
        """Neighbouring rows whose first `cached` tokens are the same share the work on those."""
        decoder, ids = self.model.decoder, batch.inputs
        if not cached:
            return decoder(self.embedding(ids), batch.lengths, ids=ids).hidden
        prefixes, of_row = ids[:, :cached].unique_consecutive(return_inverse=True, dim=0)
        state = decoder.start(len(prefixes), room=ids.shape[1])
        start = decoder(self.embedding(prefixes), state=state, ids=prefixes).hidden
        state.select(of_row)
        # Padding comes last and the state is not used again, so the decoder need not know the lengths.
        rest = decoder(self.embedding(ids[:, cached:]), state=state, ids=ids[:, cached:]).hidden
        return torch.cat([start[of_row], rest], 1)

    def signals(self, output: DecoderOutput, batch: Batch) -> dict[str, Tensor]:
        """(B, T) each: the detection signals at each token that the decoder reads."""
        return {"prediction error": layer_errors(output).nanmean(0)} if output.traces else {}


def _trimmed(batch: Batch, size: int) -> Batch:
    return batch.map(lambda part: part[:, :size] if part.ndim > 1 else part)
