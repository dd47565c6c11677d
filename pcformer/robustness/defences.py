"""Defences that stand before any victim: reading the text first, or voting over masked copies of it."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property
from itertools import chain, islice
from random import Random
from typing import Any, Protocol

import numpy as np

from pcformer.data.typos import Speller
from pcformer.errors import require
from pcformer.fingerprint import digest_of
from pcformer.robustness.options import Options
from pcformer.robustness.reading import Lexicon, PredictiveReader, Prior
from pcformer.robustness.resources import neighbours_of
from pcformer.robustness.task_victims import ClassifierVictim
from pcformer.robustness.victim import Case, Memo, Outcome, VictimModel, WhiteBoxVictim
from pcformer.robustness.words import WORD, Edit, Words

CERTIFIED_WORDS = 1, 2
TEXTS_AT_ONCE = 256


class Reader(Protocol):
    digest: str

    def __call__(self, texts: Sequence[str]) -> list[str]: ...

    def readings(self, before: str, words: Sequence[str]) -> list[str]: ...


class Spelling:
    """What `model.defence.spelling` does: an unknown word is read as the commonest known word one slip away."""

    def __init__(self, texts: Iterable[str]) -> None:
        speller = Speller.of(texts)
        self.digest, self._read = digest_of(speller.ranks), Memo[str, str](lambda words: map(speller, words))

    def __call__(self, texts: Sequence[str]) -> list[str]:
        return [WORD.sub(lambda word: self._read([word[0]])[0], text) for text in texts]

    def readings(self, before: str, words: Sequence[str]) -> list[str]:
        return self._read(words)


class Defended(VictimModel):
    defended = True

    def __init__(self, model: VictimModel, identity: Any) -> None:
        self.model, self.digest = model, digest_of([model.digest, identity])
        self.measure, self.device, self.context = model.measure, model.device, model.context
        self.floor, self.unknown, self.paired = model.floor, model.unknown, model.paired

    @property
    def white_box(self) -> WhiteBoxVictim | None:
        return self.model.white_box


class Reading(Defended):
    """The model gets each text as a reader reads it."""

    def __init__(self, model: VictimModel, reader: Reader) -> None:
        super().__init__(model, [type(reader).__name__, reader.digest])
        self.reader, self._read = reader, Memo[str, str](self._read_in_parts)

    def scores(self, cases: Sequence[Case]) -> list[float]:
        return self.model.scores(self._as_read(cases))

    def assess(self, cases: Sequence[Case]) -> list[Outcome]:
        pairs = zip(cases, self.model.assess(self._as_read(cases)), strict=True)
        return [outcome._replace(text=case.text) for case, outcome in pairs]

    def readings(self, before: str, words: Sequence[str]) -> list[str]:
        return self.model.readings(before, self.reader.readings(before, words))

    def _as_read(self, cases: Sequence[Case]) -> list[Case]:
        return list(map(Case, self._read([case.text for case in cases]), (case.answer for case in cases)))

    def _read_in_parts(self, texts: list[str]) -> Iterable[str]:
        return chain(*(self.reader(texts[at : at + TEXTS_AT_ONCE]) for at in range(0, len(texts), TEXTS_AT_ONCE)))


class Voting(Defended, ClassifierVictim):
    """The majority over copies of the text that each keep a few of its words, after RanMASK (Zeng et al. 2023).

    Which places a copy keeps depends on the number of words and the seed alone, and an attacker may know it. So the
    vote is a fixed function, and its certificate is a count that needs no level of confidence.
    """

    model: ClassifierVictim

    def __init__(self, model: VictimModel, copies: int, keep: float, seed: int = 0) -> None:
        require(isinstance(model, ClassifierVictim), "Only a classifier can vote; take voting out of --defences.")
        super().__init__(model, ["voting", copies, keep, seed])
        self.labels, self.copies, self.keep, self.seed = self.model.labels, copies, keep, seed
        self.kept = cache(self._deal)

    def readings(self, before: str, words: Sequence[str]) -> list[str]:
        return self.model.readings(before, words)

    def _deal(self, count: int) -> np.ndarray:
        """(copies, count): which places each copy keeps. They are dealt out in turn, so each is in few copies."""
        rng, size = Random(repr((count, self.seed))), max(1, round(self.keep * count))
        dealt = chain.from_iterable(rng.sample(range(count), count) for _ in range(self.copies))
        kept = np.zeros((self.copies, count), bool)
        for row in kept:
            row[list(islice(dealt, size))] = True
        return kept

    def compute_logits(self, texts: list[str]) -> np.ndarray:
        """The mean probability counts as half a vote. It breaks ties, and gives a search a slope to follow."""
        parts = (self._probabilities(texts[at : at + TEXTS_AT_ONCE]) for at in range(0, len(texts), TEXTS_AT_ONCE))
        totals = np.concatenate([self._votes(part).sum(1) + part.mean(1) / 2 for part in parts])
        return np.log(totals.clip(1e-300) / (self.copies + 0.5))

    def certify(self, cases: Sequence[Case]) -> list[int]:
        """For each case, how many words (up to 2) can be replaced by any others with the answer still right.

        At worst, every copy that keeps a replaced word votes for one rival. -1 means that the answer is wrong anyway.
        """
        radii = []
        for case, target, score in zip(cases, self.targets(cases).tolist(), self.scores(cases), strict=True):
            votes, kept = self._votes(self._probabilities([case.text])[0]), self.kept(len(Words(case.text)))
            leads = np.delete(votes[:, [target]] - votes, target, 1).T
            slack = np.min([lead.sum() - _worst_losses(kept, lead + 1) for lead in leads], 0)
            radii.append(int((slack > 0).sum()) if score > 0 else -1)
        return radii

    def _probabilities(self, texts: Sequence[str]) -> np.ndarray:
        """(texts, copies, labels)"""
        copies = [
            words.edited(Edit(place, "") for place in np.flatnonzero(~row).tolist())
            for words in map(Words, texts)
            for row in self.kept(len(words))
        ]
        return self.model.logits(copies).softmax(-1).view(len(texts), self.copies, -1).numpy()

    def _votes(self, probabilities: np.ndarray) -> np.ndarray:
        return np.eye(len(self.labels))[probabilities.argmax(-1)]


def _worst_losses(kept: np.ndarray, at_stake: np.ndarray) -> np.ndarray:
    """The most that is at stake in the copies that keep one place, and in those that keep either of two."""
    both = kept.T @ (kept * at_stake[:, None])
    one = both.diagonal()
    return np.array([one.max(initial=0), (one[:, None] + one - both).max(initial=0)])


class Defences:
    """Builds each reader once, for all victims."""

    def __init__(self, options: Options, clean_texts: Callable[[], list[str]], device: str | None, layers: Any) -> None:
        self.options, self.device, self.layers = options, device, layers
        names = [name for name in options.defences if name != "voting"]
        self.texts = clean_texts() if names else []
        self.readers = {name: Spelling(self.texts) if name == "spelling" else self._reader(name) for name in names}

    def around(self, model: VictimModel, name: str | None) -> VictimModel:
        if name == "voting":
            return Voting(model, self.options.copies, self.options.keep, self.options.seed)
        return Reading(model, self.readers[name]) if name else model

    def _reader(self, name: str) -> PredictiveReader:
        prior = Prior(self.options.prior, self._lexicon, self.device, self.layers) if name == "reading" else None
        return PredictiveReader(self._lexicon, prior, self.options.precision)

    @cached_property
    def _lexicon(self) -> Lexicon:
        options = self.options
        return Lexicon(self.texts, neighbours_of(options) if options.vectors or options.neighbours else None)
