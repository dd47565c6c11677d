"""The defence that is predictive coding: each word is read as the one that best explains it, given the prediction."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from rapidfuzz.distance import OSA
from rapidfuzz.process import cdist
from torch import Tensor

from pcformer.data.batches import pad_rows, sorted_batches
from pcformer.data.cache import digest_of, digest_of_files
from pcformer.data.typos import MAX_WORDS
from pcformer.errors import require
from pcformer.loading.run import SavedRun, load, open_model
from pcformer.model.decoder import LayerClass
from pcformer.robustness.options import PRECISION
from pcformer.robustness.resources import WordList
from pcformer.robustness.words import WORD, Edit, Words, bare, in_place_of, is_content, is_unspaced
from pcformer.tasks.victim import Memo, batch_tokens

# Costs, in slips. They were chosen on held-out training sentences: `benchmarks/defences.py tune`.
SWAP_COST = 1.0
NOVELTY_COST = 2.0
"""An unknown word is as likely as a word that was seen once and lies this far away."""
MOST_SLIPS = 2
CONTEXT_SHARE = 0.8
"""The rest of the prediction is the unigram's, so that a prior from another domain rules out no word."""
WORDS_AT_ONCE = 512


class Prior:
    """A language model, as a prediction of each word's first token from the words before it."""

    def __init__(self, name: str | Path, device: Any = None, layers: Sequence[LayerClass] = ()) -> None:
        source = open_model(name)
        task: Any = load(name, device, source.layer_among(layers) if isinstance(source, SavedRun) else None)
        require(
            hasattr(task, "generate") or task.config.model.defence.language,
            f"{name} predicts no words; give --prior a language model, or a classifier with model.defence.language.",
        )
        self.name, self.model, self.device = str(name), task.model, task.device
        self.context, self.tokenizer = task.config.model.context, getattr(task.codec, "tokenizer", task.codec)
        self.digest = digest_of_files([source.folder.weights]) if isinstance(source, SavedRun) else source.revision
        self.spell = cache(lambda word: self.tokenizer.encode_continuation(word if is_unspaced(word) else f" {word}"))

    @torch.no_grad()
    def states(self, rows: Sequence[list[int]]) -> list[Tensor]:
        """(tokens + 1, width) for each row: the state before each token, and after the last."""
        size = self.context - 1
        windows = [[row[start : start + size] for start in range(0, len(row) + 1, size)] for row in rows]
        flat, found = [window for own in windows for window in own], {}
        for numbers in sorted_batches(np.array([len(window) + 1 for window in flat]), batch_tokens(self.device)):
            inputs, lengths = (
                t.to(self.device) for t in pad_rows([self.tokenizer.boundary_id, *flat[n]] for n in numbers)
            )
            hidden = self.model.decoder(self.model.vocabulary.embedding(inputs), lengths).hidden
            found |= {
                n: states[: min(len(flat[n]) + 1, size)] for n, states in zip(numbers.tolist(), hidden, strict=True)
            }
        ends = list(accumulate(map(len, windows), initial=0))
        return [torch.cat([found[n] for n in range(start, end)]) for start, end in pairwise(ends)]

    @torch.no_grad()
    def surprisals(self, texts: Sequence[str]) -> list[float]:
        """The mean over each text's tokens: the logarithm of its perplexity."""
        rows = [[token for word in WORD.findall(text) for token in self.spell(word)] or [0] for text in texts]
        losses = self.model.vocabulary.token_losses
        pairs = zip(self.states(rows), rows, strict=True)
        return [losses(states[:-1], torch.tensor(row, device=self.device)).mean().item() for states, row in pairs]


class Explanations(NamedTuple):
    """The known words that an observed one may stand for."""

    rows: np.ndarray
    """In the lexicon."""
    costs: np.ndarray


class Prediction(NamedTuple):
    """For each place in a text, and the one after it."""

    states: np.ndarray
    normalisers: np.ndarray


class PredictiveReader:
    """read(word) = argmax over w of  log p(w | context) - precision * cost(w -> word)

    w is any word of `texts`. The cost counts slips, or a swap for one of the word's `neighbours`. The prior predicts
    w's first token, and the words that share it divide its probability by their counts. The context is the text as it
    is read without a prior, which is also all that happens if there is none. Call it on a list of texts.
    """

    def __init__(
        self,
        texts: Iterable[str],
        prior: Prior | str | Path | None = None,
        precision: float = PRECISION,
        neighbours: WordList | None = None,
    ) -> None:
        counts = Counter(bare(word).lower() for text in texts for word in WORD.findall(text))
        known = {word: count for word, count in counts.most_common(MAX_WORDS) if _is_readable(word)}
        require(known, "The lexicon has no word of two or more letters; give --lexicon clean text in a spaced script.")
        self.lexicon, self.rows = list(known), {word: row for row, word in enumerate(known)}
        self.log_total = math.log(sum(known.values()))
        self.unigram = np.log(list(known.values())) - self.log_total
        self.precision, self.neighbours, self.swap_cost, self.novelty_cost = (
            precision,
            neighbours,
            SWAP_COST,
            NOVELTY_COST,
        )
        self.prior = Prior(prior) if isinstance(prior, str | Path) else prior
        self.digest = digest_of([known, precision, neighbours and neighbours.name, self.prior and self.prior.digest])
        self._near, self._predictions = Memo(self._find_near), Memo(self._predict, 4096)
        self._context_free = Memo(lambda words: [self._best(word) for word in self._looked_up(words)])
        if self.prior:
            tokens, self.classes = np.unique([self.prior.spell(word)[0] for word in known], return_inverse=True)
            self.log_class_shares = np.log(np.bincount(self.classes, np.exp(self.unigram)))
            self.output = self.prior.model.vocabulary.output_weight.detach()[tokens].float().cpu()

    def __call__(self, texts: Sequence[str]) -> list[str]:
        return [text for text, _ in self.read(texts)]

    def read(self, texts: Sequence[str]) -> list[tuple[str, float]]:
        """Each text as it is read, and its prediction error: the most nats by which a word lost to its reading."""
        observed = self._joined(list(map(Words, texts)))
        return [
            (words.edited(Edit(at, word) for at, (word, _) in enumerate(read)), max([0, *(error for _, error in read)]))
            for words, read in zip(observed, self._read_words([words.words for words in observed]), strict=True)
        ]

    def readings(self, before: str, words: Sequence[str]) -> list[str]:
        """How each of these words is read after the text `before`."""
        if self.prior is None:
            return [word for word, _ in self._context_free(words)]
        [context] = self._joined([Words(before)])
        [prediction] = self._predictions([tuple(word for word, _ in self._context_free(context.words))])
        return [self._best(word, prediction, -1)[0] for word in self._looked_up(words)]

    def rarity(self, text: str) -> float:
        """-ln of the frequency of the text's rarest word. An unknown word counts as seen half a time."""
        keys = filter(_is_readable, (bare(word).lower() for word in WORD.findall(text)))
        unknown = self.log_total + math.log(2)
        return max((-self.unigram[self.rows[key]] if key in self.rows else unknown for key in keys), default=0.0)

    def _read_words(self, texts: list[list[str]]) -> list[list[tuple[str, float]]]:
        plain = [self._context_free(words) for words in texts]
        if self.prior is None:
            return plain
        predictions = self._predictions([tuple(word for word, _ in read) for read in plain])
        return [
            [self._best(word, prediction, at) for at, word in enumerate(self._looked_up(words))]
            for words, prediction in zip(texts, predictions, strict=True)
        ]

    def _best(
        self, seen: tuple[str, Explanations], prediction: Prediction | None = None, at: int = 0
    ) -> tuple[str, float]:
        """The word's reading, and the nats by which that beats the word as it stands."""
        word, (rows, costs) = seen
        is_known = len(rows) and not costs[0]
        if len(rows) <= is_known:
            return word, 0.0
        scores = self.unigram[rows] - self.precision * costs
        if prediction:
            classes = self.classes[rows]
            predicted = self.output.numpy()[classes] @ prediction.states[at] - prediction.normalisers[at]
            scores += np.log(1 - CONTEXT_SHARE + CONTEXT_SHARE * np.exp(predicted - self.log_class_shares[classes]))
        best = scores.argmax()
        error = scores[best] - (scores[0] if is_known else -self.log_total - self.precision * self.novelty_cost)
        return (in_place_of(word, self.lexicon[rows[best]]), float(error)) if error > 0 else (word, 0.0)

    def _looked_up(self, words: Sequence[str]) -> Iterable[tuple[str, Explanations]]:
        return zip(words, self._near([bare(word).lower() for word in words]), strict=True)

    def _find_near(self, keys: list[str]) -> Iterable[Explanations]:
        """The cheapest first. Only a word that is unknown is taken to have more than one slip."""
        for start in range(0, len(keys), WORDS_AT_ONCE):
            some = keys[start : start + WORDS_AT_ONCE]
            table = cdist(some, self.lexicon, scorer=OSA.distance, score_cutoff=MOST_SLIPS, dtype=np.uint8)
            for key, slips in zip(some, table, strict=True):
                rows = np.flatnonzero(slips <= (1 if key in self.rows else MOST_SLIPS)) if _is_readable(key) else []
                costs = dict(zip(map(int, rows), map(float, slips[rows]), strict=True))
                for other in self.neighbours.near(key) if self.neighbours and is_content(key) else ():
                    if other in self.rows:
                        costs[self.rows[other]] = min(self.swap_cost, costs.get(self.rows[other], math.inf))
                order = sorted(costs, key=costs.__getitem__)
                yield Explanations(np.array(order, np.int32), np.array([costs[row] for row in order], np.float32))

    def _joined(self, texts: list[Words]) -> list[Words]:
        """A stray space is a slip too: two words become one if that explains them better."""
        self._context_free([word for words in texts for word in words.words])  # All in one batch.
        return list(map(self._join, texts))

    def _join(self, words: Words) -> Words:
        edits: list[Edit] = []
        for at, (first, second) in enumerate(pairwise(words.words)):
            row = self.rows.get(bare(first + second).lower())
            if row is None or words.gaps[at + 1] != " " or not (first[-1] + second[0]).isalpha():
                continue
            apart = self._evidence(first) + self._evidence(second)
            if self.unigram[row] - self.precision > apart and not (edits and edits[-1].place == at):
                edits += Edit(at, first + second), Edit(at + 1, "")
        return Words(words.edited(edits)) if edits else words

    def _evidence(self, word: str) -> float:
        """The score of the word's best reading without context. A single letter counts as a word seen once."""
        key = bare(word).lower()
        own = self.unigram[self.rows[key]] if key in self.rows else -self.log_total
        novelty = self.precision * self.novelty_cost * (key not in self.rows and len(key) > 1)
        return own - novelty + self._context_free([word])[0][1]

    def _predict(self, texts: list[tuple[str, ...]]) -> Iterable[Prediction]:
        assert self.prior
        spelt = [list(map(self.prior.spell, words)) for words in texts]
        for tokens, states in zip(spelt, self.prior.states([sum(one, []) for one in spelt]), strict=True):  # noqa: RUF017
            before = states[list(accumulate(map(len, tokens), initial=0))].float().cpu()
            yield Prediction(before.numpy(), (before @ self.output.T).logsumexp(1).numpy())


def _is_readable(word: str) -> bool:
    """Numbers and single characters are left as they are."""
    return len(word) > 1 and any(map(str.isalpha, word)) and not is_unspaced(word)
