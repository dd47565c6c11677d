"""A character attack that is cheap enough to train against."""

from collections.abc import Sequence
from itertools import chain, pairwise
from random import Random
from string import ascii_lowercase
from typing import Any, NamedTuple

import numpy as np
import regex

from pcformer.data.typos import LONGEST_WORD
from pcformer.robustness.charmer import EditSearch, EditState, alphabet_of, edited, query
from pcformer.robustness.options import Options
from pcformer.robustness.victims.base import Case, VictimModel
from pcformer.robustness.victims.classification import RunClassifier

QUERIES = 16
CONTEXT_TOKENS, CONTEXTS_TRIED = 6, 16
TINY_WORD = 2
"""Up to this length, a word gets every character at each place, since it can turn into a number or a mark."""
SHORT_WORD = 4
"""Up to this length, it gets every letter at each place."""
LETTERS_PER_PLACE = 2
"""A longer word gets this many random ones, since few of its typos spell another word."""
MAX_CACHED_WORDS = 200_000
_WORD = regex.compile(r"\S+")


class Spellings(NamedTuple):
    """A word, and then those of its typos that the model reads differently, from it and from each other."""

    texts: list[str]
    tokens: np.ndarray
    """The tokens of all, end to end."""
    sizes: np.ndarray
    """The number of tokens in each."""


class Misspell(EditSearch):
    """Estimates the harm of each word's typos without the rest of the text, and queries the `--queries` worst words.

    The estimate treats the model as a bag of tokens: each counts for what it adds to the logits after the first words
    of one text under attack. Without such a context, training would teach the model to mislead the estimate.
    Typos are read through the run's own speller, so no query is spent on one that it undoes.
    """

    name = "misspell"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._codec: Any = None
        self._spellings: dict[str, Spellings] = {}

    @property
    def identity(self) -> Any:
        return {"queries": self.options.queries or QUERIES}

    def why_unsupported(self, victim: VictimModel) -> str | None:
        return (
            None if isinstance(victim, RunClassifier) else "it reads the tokens of a classifier that pcformer trained"
        )

    def try_edits(self, victim: VictimModel, states: Sequence[EditState]) -> None:
        assert isinstance(victim, RunClassifier)
        if self._codec is not victim.task.codec or len(self._spellings) > MAX_CACHED_WORDS:
            self._codec, self._spellings = victim.task.codec, {}
        by_state = [self._words(victim, state.text) for state in states]
        if not (words := list(chain(*by_state))):
            return
        for word in {word[0] for word in words} - self._spellings.keys():
            self._spellings[word] = _spellings_of(victim, word)
        spellings, counts = [self._spellings[word[0]] for word in words], list(map(len, by_state))
        targets = victim.targets([Case(state.text, state.answer) for state in states]).numpy()
        context = _neutral_start(victim, [state.text for state in states], Random(self.options.seed))
        choices, harms = _worst_spellings(victim, context, spellings, targets.repeat(counts))
        offers, limit = [], self.identity["queries"]
        for state, (start, end) in zip(states, pairwise(np.cumsum([0, *counts]).tolist()), strict=True):
            worst = sorted(range(start, end), key=harms.__getitem__, reverse=True)[:limit]
            offers.append((state, [_replaced(words[at], spellings[at].texts[choices[at]]) for at in worst]))
        query(victim, offers)

    def _words(self, victim: VictimModel, text: str) -> list[regex.Match]:
        """Those that may be edited."""
        start, end, tab = 0, len(text), text.find("\t") if victim.paired else -1
        if tab >= 0:
            start, end = {"first": (0, tab), "second": (tab, end), "both": (0, end)}[self.options.sides]
        return list(_WORD.finditer(text, start, end))


def _replaced(word: regex.Match, typo: str) -> str:
    return f"{word.string[: word.start()]}{typo}{word.string[word.end() :]}"


def _neutral_start(victim: RunClassifier, texts: list[str], rng: Random) -> tuple[int, ...]:
    """The first tokens of one text. Of a few that are drawn, those that say least, so that the next token decides."""
    rows = victim.task.codec.encode(rng.sample(texts, min(len(texts), CONTEXTS_TRIED)), victim.context)
    starts = [tuple(ids[: min(CONTEXT_TOKENS, victim.context - 1)]) for ids in rows]
    return starts[np.ptp(victim.logits_of_ids(starts), axis=1).argmin()]


def _spellings_of(victim: RunClassifier, word: str) -> Spellings:
    """They depend on the word alone, so that they can be cached through a whole run of training."""
    rng, letters = Random(word), alphabet_of(word) if len(word) <= TINY_WORD else sorted({*ascii_lowercase, *word})
    count = len(letters) if len(word) <= SHORT_WORD else LETTERS_PER_PLACE
    places = range(2 * min(len(word), LONGEST_WORD) + 1)
    typos = (edited(word, place, one) for place in places for one in ["", " ", *rng.sample(letters, count)])
    read, by_reading = victim.speller.correct if victim.speller else list, dict[str, str]()
    for text in dict.fromkeys([word, *typos]):
        by_reading.setdefault(" ".join(["", *read(text.split())]), text)
    ids = victim.tokenizer.encode_batch(list(by_reading))
    return Spellings(
        list(by_reading.values()), np.fromiter(chain(*ids), np.int32), np.fromiter(map(len, ids), np.int32)
    )


def _worst_spellings(
    victim: RunClassifier, context: tuple[int, ...], words: Sequence[Spellings], targets: np.ndarray
) -> tuple[list[int], list[float]]:
    """For each word, the index of the spelling whose tokens say least for its target class, and how much less."""
    counts, tokens = np.array([len(word.texts) for word in words]), np.concatenate([word.tokens for word in words])
    firsts, word_of_spelling = counts.cumsum() - counts, np.arange(len(words)).repeat(counts)
    spelling_of_token = np.arange(counts.sum()).repeat(np.concatenate([word.sizes for word in words]))
    is_used = np.bincount(np.append(tokens, 0)) > 0  # Never empty, even if the speller leaves out every spelling.
    logits = victim.added_logits(context, np.flatnonzero(is_used))
    centred = logits - logits.mean(1, keepdims=True)
    support = centred[is_used.cumsum()[tokens] - 1, targets[word_of_spelling][spelling_of_token]]
    totals = np.bincount(spelling_of_token, support, counts.sum())
    lowest = np.minimum.reduceat(totals, firsts)
    at_lowest = np.flatnonzero(~(totals > lowest[word_of_spelling]))  # A diverged model gives NaN.
    return (at_lowest[at_lowest.searchsorted(firsts)] - firsts).tolist(), (totals[firsts] - lowest).tolist()
