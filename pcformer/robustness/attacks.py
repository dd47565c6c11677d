"""The base classes of attacks, and the attacks that make no queries: random noise, and transfer from other models."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from random import Random
from typing import Any, ClassVar, NamedTuple

from pcformer.data.typos import character_typos, is_unspaced, typo
from pcformer.robustness.options import Options
from pcformer.robustness.resources import HubModel, WordList
from pcformer.robustness.victims.base import Attempt, Case, Outcome, VictimModel
from pcformer.robustness.words import Edit, WordSpans

WORST_CASE = "worst case"


class Trial(NamedTuple):
    """One attack at one budget, on every case."""

    name: str
    budget: float | None
    attempts: list[Attempt]
    unit: str = "words"
    """What the budget measures; see `Attack.unit`."""


def worst_case(trials: Sequence[Trial], shares: Iterable[float] = ()) -> list[Trial]:
    """For each share of the words, each case's worst outcome over the trials within it. Ties go to a valid text.

    A trial whose budget counts character edits is within every share above 0. `shares` defaults to the trials' own.
    """

    def worst_first(attempt: Attempt) -> tuple[float, bool, float]:
        return attempt.attacked.quality, not attempt.attacked.valid, attempt.attacked.score

    def worst(share: float) -> Trial:
        within = [one.attempts for one in trials if ((one.budget or 0) <= share if one.unit == "words" else share)]
        attempts = (min(same_case, key=worst_first) for same_case in zip(*within, strict=True))
        unqueried = [one._replace(attacked=one.attacked._replace(queries=None)) for one in attempts]
        return Trial(WORST_CASE, share, unqueried)

    own = {trial.budget or 0 for trial in trials if trial.unit == "words"}
    return [trial for trial in map(worst, sorted(set(shares) or own)) if trial.attempts]


class Attack(ABC):
    name: ClassVar[str]
    unit: ClassVar[str] = "words"
    """What a budget measures: a share of the `words`, a number of character `edits`, or a `radius`."""
    models: Sequence[HubModel] = ()
    """Helper models, such as a sentence encoder. They are moved to the victim's device."""
    report_done: Callable[[int], None] = staticmethod(lambda cases: None)
    """For a progress bar. `run` may call it with the number of its cases that are finished."""

    def __init__(self, options: Options) -> None:
        self.options = options

    @property
    def budgets(self) -> list[float]:
        return self.options.shares

    @property
    def identity(self) -> Any:
        """The attack's part of the cache key: all that decides its results but the model, cases, budgets and seed."""
        return None

    @property
    def signature(self) -> str:
        """A string that says how to reproduce the attack, like sacreBLEU's signature."""
        identity = self.identity if isinstance(self.identity, dict) else {}
        sides = None if self.options.sides == Options(protocol=self.options.protocol).sides else self.options.sides
        parts = {"protocol": self.options.protocol, "sides": sides} | identity | {"seed": self.options.seed}
        return "|".join([self.name, *(f"{name}:{value}" for name, value in parts.items() if value is not None)])

    def why_unsupported(self, victim: VictimModel) -> str | None:
        """Why this attack cannot be run on the victim, if it cannot."""
        return None

    @abstractmethod
    def run(self, victim: VictimModel, cases: Sequence[Case], budgets: Sequence[float]) -> list[list[Outcome]]:
        """For each budget, the outcome of each case."""


class TextAttack(Attack):
    """Changes at most a share of each text's words, before the tokenizer sees them."""

    @abstractmethod
    def texts(self, victim: VictimModel, cases: Sequence[Case], budgets: Sequence[float]) -> list[list[str]]:
        """For each budget, the changed text of each case."""

    def run(self, victim: VictimModel, cases: Sequence[Case], budgets: Sequence[float]) -> list[list[Outcome]]:
        return assess_texts(victim, cases, self.texts(victim, cases, budgets))

    def words(self, victim: VictimModel, text: str) -> WordSpans:
        return WordSpans(text, self.options.sides if victim.paired else "both")

    def max_edits(self, words: WordSpans, share: float) -> int:
        return words.max_edits(share, round_up=bool(self.options.protocol))


def assess_texts(victim: VictimModel, cases: Sequence[Case], texts: Iterable[list[str]]) -> list[list[Outcome]]:
    changed = [[Case(text, case.answer) for text, case in zip(row, cases, strict=True)] for row in texts]
    distinct = list(dict.fromkeys(case for row in changed for case in row))
    outcomes = dict(zip(distinct, victim.assess(distinct), strict=True))
    return [[outcomes[case] for case in row] for row in changed]


class Noise(TextAttack):
    """Edits at random positions. Every budget draws the same edits, and applies as many as it allows."""

    @abstractmethod
    def edits(self, words: WordSpans, positions: list[int], rng: Random) -> Iterator[list[Edit]]:
        """Edits at these positions, in this order. Each group is applied in full or not at all."""

    def texts(self, victim: VictimModel, cases: Sequence[Case], budgets: Sequence[float]) -> list[list[str]]:
        return [[self.perturbed(self.words(victim, case.text), budget) for case in cases] for budget in budgets]

    def perturbed(self, words: WordSpans, share: float) -> str:
        rng, max_edits, made = words.rng(self.name, self.options.seed), self.max_edits(words, share), list[Edit]()
        groups = self.edits(words, rng.sample(words.editable, len(words.editable)), rng)
        while len(made) < max_edits and (group := next(groups, None)):
            if len(made) + len(group) <= max_edits:
                made += group
        return words.edited(made)


def any_typo(word: str, rng: Random) -> str:
    """The word with one random typo, in any script."""
    return rng.choice(character_typos(word)) if is_unspaced(word) else typo(word, rng)


class Typos(Noise):
    """Swap, delete, insert or mistype one character; or use a real misspelling, where the user's list has one."""

    name = "typos"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.misspellings = WordList(options.misspellings) if options.misspellings else None

    @property
    def identity(self) -> Any:
        return {"misspellings": self.misspellings and self.misspellings.signature}

    def edits(self, words: WordSpans, positions: list[int], rng: Random) -> Iterator[list[Edit]]:
        for position in positions:
            word = words.words[position]
            listed = self.misspellings.replacements(word) if self.misspellings else []
            if (mistyped := rng.choice(listed) if listed else any_typo(word, rng)) != word:
                yield [Edit(position, mistyped)]


class WordOrder(Noise):
    """Drop a word, repeat it, or swap it with the next, which changes two."""

    name = "words"

    def edits(self, words: WordSpans, positions: list[int], rng: Random) -> Iterator[list[Edit]]:
        free = set(positions)
        for position in filter(free.__contains__, positions):
            word = words.words[position]
            repeated = word * 2 if is_unspaced(word) else f"{word} {word}"
            choices = [[Edit(position, repeated)]]
            if len(words) > 1:
                choices.append([Edit(position, "")])
            can_swap = position + 1 in free and "\t" not in words.gaps[position + 1]
            following = words.words[position + 1] if can_swap else word
            if following != word and is_unspaced(following) == is_unspaced(word):
                choices.append([Edit(position, following), Edit(position + 1, word)])
            chosen = rng.choice(choices)
            free.difference_update(edit.position for edit in chosen)
            yield chosen


class Transfer(TextAttack):
    """Replays the texts found for other models. Of several texts for one case and budget, the worst counts."""

    name = "transfer"

    def __init__(self, options: Options, cases: Sequence[Case], trials: Iterable[Trial]) -> None:
        super().__init__(options)
        self.found: dict[tuple[float | None, Case], list[str]] = defaultdict(list)
        for trial in trials:
            for case, attempt in zip(cases, trial.attempts, strict=True):
                self.found[trial.budget, case].append(attempt.attacked.text)

    @property
    def identity(self) -> Any:
        return list(self.found.values())

    def texts(self, victim: VictimModel, cases: Sequence[Case], budgets: Sequence[float]) -> list[list[str]]:
        return [self._worst(victim, cases, budget) for budget in budgets]

    def _worst(self, victim: VictimModel, cases: Sequence[Case], budget: float) -> list[str]:
        offers = [self.found.get((budget, case), [case.text]) for case in cases]
        tried = [Case(text, case.answer) for case, texts in zip(cases, offers, strict=True) for text in texts]
        scores = iter(victim.scores(tried))
        return [min((next(scores), text) for text in texts)[1] for texts in offers]
