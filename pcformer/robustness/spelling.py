"""A noisy-channel spelling defence: each word is corrected to the likeliest source word, given a prediction."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from rapidfuzz.distance import OSA
from rapidfuzz.process import cdist
from torch import Tensor

from pcformer.data.batches import pad_rows
from pcformer.data.typos import MAX_WORDS, is_unspaced
from pcformer.errors import require
from pcformer.experiments.inputs import model_fingerprint
from pcformer.fingerprint import digest_of
from pcformer.loading.run import SavedRun, load, open_model, tokenizer_of
from pcformer.model.decoder import LayerClass, count_parameters
from pcformer.robustness.batching import BatchCache, low_padding_batches
from pcformer.robustness.options import PRECISION
from pcformer.robustness.resources import WordList
from pcformer.robustness.words import WORD, Edit, WordSpans, core_of, is_content, match_case
from pcformer.tasks.language import LanguageTask

# These two and the precision were chosen on held-out training sentences.
SWAP_COST = 0.5
NOVELTY_COST = 2.0
MAX_EDITS = 2
CONTEXT_SHARE = 0.8
"""The prior's weight in a mixture with the unigram, so that a prior from another domain rules out no word."""
WORDS_PER_BATCH = 512


class WordCandidates(NamedTuple):
    """The lexicon's words that an observed word may be a corruption of. A known word is its own first candidate."""

    rows: np.ndarray
    edits: np.ndarray
    """Edit distances. Infinite for a word that is only a neighbour in meaning."""
    swaps: np.ndarray


class Lexicon:
    """The words of some clean texts, in lower case, and how often each occurs."""

    def __init__(self, texts: Iterable[str], neighbours: WordList | None = None) -> None:
        require(not isinstance(texts, str), "Pass a list of texts, not one string.")
        counts = Counter(key for text in texts for key in _keys(text))
        known = dict(counts.most_common(MAX_WORDS))
        require(known, "The lexicon has no word of two or more letters; give --lexicon clean text in a spaced script.")
        self.words, self.rows, self.neighbours = list(known), {word: row for row, word in enumerate(known)}, neighbours
        self.log_p_singleton = -math.log(sum(known.values()))
        """The log-probability of a word that was seen once."""
        self.unigram = np.log(list(known.values())) + self.log_p_singleton
        self.digest = digest_of([known, neighbours and neighbours.signature])
        self._sources = BatchCache(self._find_sources, batch=WORDS_PER_BATCH)

    def sources(self, words: Sequence[str]) -> list[WordCandidates]:
        return self._sources([core_of(word).lower() for word in words])

    def rarity(self, text: str) -> float:
        """-ln of the frequency of the text's rarest word. An unknown word counts as seen half a time."""
        unknown = self.log_p_singleton - math.log(2)
        return -min((self.unigram[self.rows[key]] if key in self.rows else unknown for key in _keys(text)), default=0.0)

    def _find_sources(self, keys: list[str]) -> Iterator[WordCandidates]:
        """A known word's candidates are one edit away, and an unknown word's up to MAX_EDITS."""
        table = cdist(keys, self.words, scorer=OSA.distance, score_cutoff=MAX_EDITS, dtype=np.uint8)
        for key, distances in zip(keys, table, strict=True):
            most = -1 if not _is_readable(key) else 1 if key in self.rows else MAX_EDITS
            edits = {int(row): float(distances[row]) for row in np.flatnonzero(distances <= most)}
            near = self.neighbours.near(key) if self.neighbours and is_content(key) else ()
            swaps = {self.rows[other] for other in near if other in self.rows}
            rows = sorted({*edits, *swaps}, key=lambda row: (edits.get(row, math.inf), row))
            columns = rows, [edits.get(row, math.inf) for row in rows], [row in swaps for row in rows]
            yield WordCandidates(*map(np.array, columns, (np.int32, np.float32, bool)))


class Prediction(NamedTuple):
    """The language model's hidden state before a word, and the log of its softmax denominator."""

    state: np.ndarray
    normaliser: float


class ContextPrior:
    """A language model as p(word | the words before), over a lexicon.

    It predicts the word's first token, and the words that share that token divide its probability by their counts.
    So one pass over a text scores every word at every position.
    """

    def __init__(
        self, name: str | Path, lexicon: Lexicon, device: Any = None, layers: Sequence[LayerClass] = ()
    ) -> None:
        source = open_model(name)
        task: Any = load(name, device, source.layer_among(layers) if isinstance(source, SavedRun) else None)
        require(
            isinstance(task, LanguageTask) or task.config.model.defence.language,
            f"{name} predicts no words; give --prior a language model, or a classifier with model.defence.language.",
        )
        self.model, self.device, self.context = task.model, task.device, task.config.model.context
        self._parameters = count_parameters(self.model.decoder)
        tokenizer = tokenizer_of(task.codec)
        assert tokenizer is not None
        self.tokenizer: Any = tokenizer
        self.digest = digest_of([model_fingerprint(task), self.tokenizer.digest])
        self._spell = cache(lambda word: self.tokenizer.encode_continuation(word if is_unspaced(word) else f" {word}"))
        tokens, self._classes = np.unique([self._spell(word)[0] for word in lexicon.words], return_inverse=True)
        self._class_unigram = np.log(np.bincount(self._classes, np.exp(lexicon.unigram)))
        self._output = self.model.vocabulary.output_weight.detach()[tokens].float().cpu().numpy()
        self.predictions = BatchCache(self._predict, 4096)
        """Maps a tuple of words to the prediction before each of them, and after the last."""

    def lift(self, rows: np.ndarray, prediction: Prediction) -> np.ndarray:
        """log p(word | context) - log p(word), for these rows of the lexicon."""
        classes = self._classes[rows]
        predicted = self._output[classes] @ prediction.state - prediction.normaliser
        return np.log(1 - CONTEXT_SHARE + CONTEXT_SHARE * np.exp(predicted - self._class_unigram[classes]))

    @torch.no_grad()
    def surprisals(self, texts: Sequence[str]) -> list[float]:
        """The mean over each text's tokens: the logarithm of its perplexity."""
        rows = [[token for word in WORD.findall(text) for token in self._spell(word)] for text in texts]
        pairs, losses = zip(self._states(rows), rows, strict=True), self.model.vocabulary.token_losses
        return [
            losses(own[:-1], torch.tensor(row, device=self.device)).mean().item() if row else 0 for own, row in pairs
        ]

    def _predict(self, texts: list[tuple[str, ...]]) -> Iterator[list[Prediction]]:
        spelt = [list(map(self._spell, words)) for words in texts]
        pairs = zip(spelt, self._states([list(chain(*one)) for one in spelt]), strict=True)
        before = [states[list(accumulate(map(len, tokens), initial=0))].float().cpu() for tokens, states in pairs]
        output, parts = torch.from_numpy(self._output), torch.cat(before).split(WORDS_PER_BATCH)
        normalisers = torch.cat([(part @ output.T).logsumexp(1) for part in parts]).split(list(map(len, before)))
        for states, own in zip(before, normalisers, strict=True):
            yield list(map(Prediction, states.numpy(), own.tolist()))

    @torch.no_grad()
    def _states(self, rows: Sequence[list[int]]) -> list[Tensor]:
        """For each row, the state before each token and after the last. A long row is read in windows."""
        size, boundary = self.context - 1, self.tokenizer.boundary_id
        windows = [[[boundary, *row[at : at + size]] for at in range(0, len(row) + 1, size)] for row in rows]
        flat, found = list(chain(*windows)), dict[int, Tensor]()
        for numbers in low_padding_batches(np.array(list(map(len, flat))), self.device, self._parameters):
            inputs, lengths = (tensor.to(self.device) for tensor in pad_rows(flat[number] for number in numbers))
            hidden = self.model.decoder(self.model.vocabulary.embedding(inputs), lengths, ids=inputs).hidden
            found |= {at: own[: min(len(flat[at]), size)] for at, own in zip(numbers.tolist(), hidden, strict=True)}
        ends = accumulate(map(len, windows), initial=0)
        return [torch.cat([found[at] for at in range(start, end)]) for start, end in pairwise(ends)]


class CorrectedText(NamedTuple):
    text: str
    error: float
    """The log-odds of the correction against the word as written. For a text, the maximum over its words."""


class PredictiveReader:
    """read(word) = argmax over w of  log p(w | context) - precision * cost(w -> word)

    w is any word of the `lexicon`, which may be a list of clean texts. The cost is the edit distance, or `swap_cost`
    for a neighbour in meaning. An unknown word is as likely as one that was seen once and is `novelty_cost` away.
    The `prior` predicts from the text as corrected by word frequencies. Without a prior, that text is the result.
    """

    def __init__(
        self,
        lexicon: Lexicon | Iterable[str],
        prior: ContextPrior | str | Path | None = None,
        precision: float = PRECISION,
        swap_cost: float = SWAP_COST,
        novelty_cost: float = NOVELTY_COST,
    ) -> None:
        self.lexicon = lexicon if isinstance(lexicon, Lexicon) else Lexicon(lexicon)
        self.prior = ContextPrior(prior, self.lexicon) if isinstance(prior, str | Path) else prior
        self.precision, self.swap_cost = precision, swap_cost
        self.novelty = self.lexicon.log_p_singleton - precision * novelty_cost
        sources = [self.lexicon.digest, self.prior and self.prior.digest]
        self.digest = digest_of([*sources, precision, swap_cost, novelty_cost])
        self._without_context: BatchCache[str, CorrectedText]
        self._without_context = BatchCache(lambda words: map(self._best, words, self.lexicon.sources(words)))

    def __call__(self, texts: Sequence[str]) -> list[str]:
        return [read.text for read in self.read(texts)]

    def read(self, texts: Sequence[str]) -> list[CorrectedText]:
        require(not isinstance(texts, str), "Pass a list of texts, not one string.")
        observed = self._joined(texts)
        reads = [self._without_context(words.words) for words in observed]
        if self.prior:
            predictions = self.prior.predictions([tuple(word.text for word in read) for read in reads])
            pairs = zip(observed, predictions, strict=True)
            reads = [list(map(self._best, one.words, self.lexicon.sources(one.words), own)) for one, own in pairs]
        corrected = []
        for words, read in zip(observed, reads, strict=True):
            text = words.edited(Edit(at, word.text) for at, word in enumerate(read))
            corrected.append(CorrectedText(text, max((word.error for word in read), default=0.0)))
        return corrected

    def corrections(self, before: str, words: Sequence[str]) -> list[str]:
        """The correction of each of these words after the text `before`."""
        if self.prior is None:
            return [read.text for read in self._without_context(words)]
        [context] = self._joined([before])
        [[*_, prediction]] = self.prior.predictions([tuple(read.text for read in self._without_context(context.words))])
        return [self._best(*pair, prediction).text for pair in zip(words, self.lexicon.sources(words), strict=True)]

    def _best(self, word: str, sources: WordCandidates, prediction: Prediction | None = None) -> CorrectedText:
        rows, edits, swaps = sources
        is_known = len(rows) and not edits[0]
        if len(rows) <= is_known:
            return CorrectedText(word, 0.0)
        scores = self.lexicon.unigram[rows] - self.precision * np.where(swaps, edits.clip(max=self.swap_cost), edits)
        if self.prior and prediction:
            scores += self.prior.lift(rows, prediction)
        best = scores.argmax()
        error = float(scores[best] - (scores[0] if is_known else self.novelty))
        if error > 0:
            return CorrectedText(match_case(word, self.lexicon.words[rows[best]]), error)
        return CorrectedText(word, 0.0)

    def _joined(self, texts: Sequence[str]) -> list[WordSpans]:
        """A stray space is a typo too: two words become one if that explains them better."""
        observed = list(map(WordSpans, texts))
        self._without_context([word for words in observed for word in words.words])  # All in one batch.
        return list(map(self._join, observed))

    def _join(self, words: WordSpans) -> WordSpans:
        edits: list[Edit] = []
        for at, (first, second) in enumerate(pairwise(words.words)):
            row = self.lexicon.rows.get(core_of(first + second).lower())
            if row is None or words.gaps[at + 1] != " " or not (first[-1] + second[0]).isalpha():
                continue
            apart = self._evidence(first) + self._evidence(second)
            if self.lexicon.unigram[row] - self.precision > apart and not (edits and edits[-1].position == at):
                edits += Edit(at, first + second), Edit(at + 1, "")
        return WordSpans(words.edited(edits)) if edits else words

    def _evidence(self, word: str) -> float:
        """The score of the word's best correction without context. A single letter counts as a word seen once."""
        key, rows = core_of(word).lower(), self.lexicon.rows
        unknown = self.novelty if len(key) > 1 else self.lexicon.log_p_singleton
        own = self.lexicon.unigram[rows[key]] if key in rows else unknown
        return own + self._without_context([word])[0].error


def _keys(text: str) -> Iterator[str]:
    return filter(_is_readable, (core_of(word).lower() for word in WORD.findall(text)))


def _is_readable(word: str) -> bool:
    """Numbers, single characters and scripts without spaces are left as they are."""
    return len(word) > 1 and any(map(str.isalpha, word)) and not is_unspaced(word)
