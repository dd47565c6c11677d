"""Defences that wrap any victim: spelling correction, and voting over masked copies of the text."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain, islice
from random import Random
from typing import Any

import numpy as np

from pcformer.data.typos import Speller
from pcformer.errors import require
from pcformer.fingerprint import digest_of
from pcformer.robustness.batching import BatchCache
from pcformer.robustness.options import Options
from pcformer.robustness.resources import neighbours_of
from pcformer.robustness.spelling import ContextPrior, Lexicon, PredictiveReader
from pcformer.robustness.victims.base import Case, Outcome, VictimModel, WhiteBoxVictim
from pcformer.robustness.victims.classification import ClassifierVictim
from pcformer.robustness.words import WORD, Edit, WordSpans

CERTIFIED_WORDS = 1, 2
TEXTS_PER_BATCH = 256


class NearestWord:
    """What `model.defence.spelling` does: an unknown word becomes the commonest known word one edit away."""

    def __init__(self, texts: Iterable[str]) -> None:
        speller = Speller.of(texts)
        self.words = list(speller.ranks)
        self.digest, self._correct = digest_of(speller.ranks), BatchCache[str, str](lambda words: map(speller, words))

    def __call__(self, texts: Sequence[str]) -> list[str]:
        return [WORD.sub(lambda word: self._correct([word[0]])[0], text) for text in texts]

    def corrections(self, before: str, words: Sequence[str]) -> list[str]:
        return self._correct(words)


SpellingDefence = NearestWord | PredictiveReader


class Defended(VictimModel):
    defended = True

    def __init__(self, model: VictimModel, identity: Any) -> None:
        self.model, self.digest = model, digest_of([model.digest, identity])
        self.measure, self.device, self.context = model.measure, model.device, model.context
        self.floor, self.unknown, self.paired = model.floor, model.unknown, model.paired
        self.known_words = model.known_words

    @property
    def white_box(self) -> WhiteBoxVictim | None:
        return self.model.white_box

    def corrections(self, before: str, words: Sequence[str]) -> list[str]:
        return self.model.corrections(before, words)


class SpellChecked(Defended):
    """The model gets each text after a spelling defence has corrected it."""

    def __init__(self, model: VictimModel, speller: SpellingDefence) -> None:
        super().__init__(model, [type(speller).__name__, speller.digest])
        self.speller, self._correct = speller, BatchCache[str, str](speller, batch=TEXTS_PER_BATCH)
        self.known_words = speller.words if isinstance(speller, NearestWord) else speller.lexicon.words

    def scores(self, cases: Sequence[Case]) -> list[float]:
        return self.model.scores(self._corrected(cases))

    def assess(self, cases: Sequence[Case]) -> list[Outcome]:
        pairs = zip(cases, self.model.assess(self._corrected(cases)), strict=True)
        return [outcome._replace(text=case.text) for case, outcome in pairs]

    def corrections(self, before: str, words: Sequence[str]) -> list[str]:
        return self.model.corrections(before, self.speller.corrections(before, words))

    def _corrected(self, cases: Sequence[Case]) -> list[Case]:
        return list(map(Case, self._correct([case.text for case in cases]), (case.answer for case in cases)))


class Voting(Defended, ClassifierVictim):
    """The majority over copies of the text that each keep a few of its words, after RanMASK (Zeng et al. 2023).

    Which positions a copy keeps depends on the number of words and the seed alone, and an attacker may know it. So the
    vote is a fixed function, and its certificate is exact and needs no confidence level.
    """

    model: ClassifierVictim
    texts_per_call = TEXTS_PER_BATCH

    def __init__(self, model: VictimModel, copies: int, keep: float, seed: int = 0) -> None:
        require(isinstance(model, ClassifierVictim), "Only a classifier can vote; take voting out of --defences.")
        super().__init__(model, ["voting", copies, keep, seed])
        self.labels, self.copies, self.keep, self.seed = self.model.labels, copies, keep, seed
        self.kept = cache(self._masks)

    def _masks(self, count: int) -> np.ndarray:
        """(copies, count): the positions that each copy keeps. Each position is in as few copies as possible."""
        rng, size = Random(repr((count, self.seed))), max(1, round(self.keep * count))
        dealt = chain.from_iterable(rng.sample(range(count), count) for _ in range(self.copies))
        kept = np.zeros((self.copies, count), bool)
        for row in kept:
            row[list(islice(dealt, size))] = True
        return kept

    def compute_logits(self, texts: list[str]) -> np.ndarray:
        """The mean probability counts as half a vote. It breaks ties, and gives a search a slope to follow."""
        probabilities = self._probabilities(texts)
        totals = self._votes(probabilities).sum(1) + probabilities.mean(1) / 2
        return np.log(totals.clip(1e-300) / (self.copies + 0.5))

    def certify(self, cases: Sequence[Case]) -> list[int]:
        """For each case, how many words (up to 2) can be replaced by any others with the answer still right.

        At worst, every copy that keeps a replaced word votes for one rival. -1 means that the answer is wrong anyway.
        """
        radii = []
        for case, target, score in zip(cases, self.targets(cases).tolist(), self.scores(cases), strict=True):
            votes, kept = self._votes(self._probabilities([case.text])[0]), self.kept(len(WordSpans(case.text)))
            leads = np.delete(votes[:, [target]] - votes, target, 1).T
            slack = np.min([lead.sum() - _worst_losses(kept, lead + 1) for lead in leads], 0)
            radii.append(int((slack > 0).sum()) if score > 0 else -1)
        return radii

    def _probabilities(self, texts: Sequence[str]) -> np.ndarray:
        """(texts, copies, labels)"""
        copies = [
            words.edited(Edit(position, "") for position in np.flatnonzero(~row).tolist())
            for words in map(WordSpans, texts)
            for row in self.kept(len(words))
        ]
        return self.model.logits(copies).softmax(-1).view(len(texts), self.copies, -1).numpy()

    def _votes(self, probabilities: np.ndarray) -> np.ndarray:
        return np.eye(len(self.labels))[probabilities.argmax(-1)]


def _worst_losses(kept: np.ndarray, loss_per_copy: np.ndarray) -> np.ndarray:
    """The largest loss of vote margin from replacing any one word, and from replacing any two."""
    both = kept.T @ (kept * loss_per_copy[:, None])
    one = both.diagonal()
    return np.array([one.max(initial=0), (one[:, None] + one - both).max(initial=0)])


def build_spellers(
    names: Sequence[str], texts: list[str], options: Options, device: str | None, layers: Any
) -> dict[str, SpellingDefence]:
    """The spelling defences of these names, which learn their words from the clean `texts`."""
    if {"unigram", "reading"} & set(names):
        lexicon = Lexicon(texts, neighbours_of(options) if options.vectors or options.neighbours else None)

    def build(name: str) -> SpellingDefence:
        if name == "spelling":
            return NearestWord(texts)
        prior = ContextPrior(options.prior, lexicon, device, layers) if name == "reading" else None
        return PredictiveReader(lexicon, prior, options.precision)

    return {name: build(name) for name in names}
