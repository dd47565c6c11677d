"""Charmer, and the greedy search that it shares with other attacks whose budget is an edit distance."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from random import Random
from string import ascii_lowercase, ascii_uppercase, digits, punctuation
from typing import Any

from pcformer.robustness.attacks import TextAttack, assess_texts
from pcformer.robustness.rewrites import Rewrites
from pcformer.robustness.victims.base import Case, Outcome, VictimModel

ALPHABET = f"{ascii_lowercase}{digits}{punctuation} "
MOST_PLACES_AT_ONCE = 20
CHARACTERS_PER_CALL = 2**22
"""Bounds the memory of one call of the victim, since a text of n characters has 2n + 1 probes."""


def edited(text: str, place: int, character: str) -> str:
    """Place 2i is the gap before character i, and place 2i + 1 is that character. An empty `character` deletes."""
    return f"{text[: place // 2]}{character}{text[(place + 1) // 2 :]}"


def alphabet_of(text: str) -> list[str]:
    """What an edit may write: nothing, ASCII, and the text's own characters. Capitals only if the text has some."""
    capitals = ascii_uppercase if text != text.lower() else ""
    return ["", *dict.fromkeys(ALPHABET + capitals + "".join(text.split()))]


@dataclass(eq=False)
class EditState:
    """The state of the search on one case."""

    text: str
    answer: str
    score: float
    worst: str
    """The text with the lowest score so far. It becomes `text` when the round ends."""
    queries: int = 1
    rounds: list[tuple[str, int]] = field(default_factory=list)
    """The text and the count of queries after 0, 1, 2... edits."""
    seen: dict[int, float] = field(default_factory=dict)
    """The scores of this round, by the hash of their text. The texts of a long case would fill the memory."""


class EditSearch(TextAttack):
    """Each round applies the worst of some single edits. The result for a smaller budget is a prefix of the search."""

    unit = "edits"

    @property
    def budgets(self) -> list[float]:
        return sorted(set(self.options.edits))

    @abstractmethod
    def try_edits(self, victim: VictimModel, states: Sequence[EditState]) -> None:
        """One round: `query` texts that are one edit away from each state's."""

    def places(self, victim: VictimModel, text: str) -> list[int]:
        """Where the text may be edited. The tab between a pair of texts stays."""
        every, tab = range(2 * len(text) + 1), 2 * text.find("\t") + 1
        if not victim.paired or tab < 0:
            return list(every)
        first, second = every[:tab], every[tab + 1 :]
        return {"first": [*first], "second": [*second], "both": [*first, *second]}[self.options.sides]

    def texts(self, victim: VictimModel, cases: Sequence[Case], budgets: Sequence[float]) -> list[list[str]]:
        return [[text for text, _ in row] for row in self._search(victim, cases, budgets)]

    def run(self, victim: VictimModel, cases: Sequence[Case], budgets: Sequence[float]) -> list[list[Outcome]]:
        ends = self._search(victim, cases, budgets)
        assessed = assess_texts(victim, cases, ([text for text, _ in row] for row in ends))
        return [
            [outcome._replace(queries=queries) for outcome, (_, queries) in zip(outcomes, row, strict=True)]
            for outcomes, row in zip(assessed, ends, strict=True)
        ]

    def _search(
        self, victim: VictimModel, cases: Sequence[Case], budgets: Sequence[float]
    ) -> list[list[tuple[str, int]]]:
        """For each budget, each case's text and count of queries."""
        states = active = [
            EditState(text, answer, score, worst=text, rounds=[(text, 1)])
            for (text, answer), score in zip(cases, victim.scores(cases), strict=True)
        ]
        for _ in range(int(max(budgets))):
            active = [state for state in active if state.score > victim.floor]
            self.report_done(len(states) - len(active))
            for state in active:
                state.seen = {hash(state.text): state.score}
            self.try_edits(victim, active)
            for state in active:
                state.text, state.seen = state.worst, {}
                state.rounds.append((state.text, state.queries))
        return [[state.rounds[min(int(budget), len(state.rounds) - 1)] for state in states] for budget in budgets]


def query(victim: VictimModel, offers: Iterable[tuple[EditState, Iterable[str]]]) -> None:
    """Score each state's texts, but for those that it has seen in this round, and keep its worst."""
    for call in _calls(offers):
        scores = victim.scores([Case(text, state.answer) for state, text in call])
        for (state, text), score in zip(call, scores, strict=True):
            state.seen[hash(text)] = score
            state.queries += 1
            if score < state.score:
                state.worst, state.score = text, score


def _calls(offers: Iterable[tuple[EditState, Iterable[str]]]) -> Iterator[list[tuple[EditState, str]]]:
    """The new texts, in parts that fit in memory."""
    call, size = list[tuple[EditState, str]](), 0
    for state, texts in offers:
        for text in texts:
            if (key := hash(text)) not in state.seen:
                state.seen[key] = math.inf
                call.append((state, text))
                if (size := size + len(text)) >= CHARACTERS_PER_CALL:
                    yield call
                    call, size = [], 0
    if call:
        yield call


class Charmer(EditSearch):
    """Rocamora et al. 2024: probe every place with a space, then try every character at the places that hurt most.

    A case stops as soon as it has reached the victim's floor. That changes its text and queries, but not its success.

    The paper's search is easy to mislead, so behind a defence it does more. If the defence undoes a probe, every place
    is tried. From the second edit on, so are `Rewrites`.
    """

    name = "charmer"
    _rewrites: Rewrites | None = None

    @property
    def identity(self) -> Any:
        return {"places": self.options.places, "behind a defence": "every place and rewrites"}

    def try_edits(self, victim: VictimModel, states: Sequence[EditState]) -> None:
        if later := [state for state in states if len(state.rounds) > 1]:
            if victim.defended:
                self._try_rewrites(victim, later)
            # A round that found no harmful edit would find none again.
            states = [state for state in later if state.score > victim.floor and state.rounds[-2][0] != state.text]
        places = {state: self.places(victim, state.text) for state in states}
        query(victim, ((state, map(partial(_probe, state.text), places[state])) for state in states))
        ranked = {state: self._worst_places(victim, state, places[state]) for state in states}
        # The best places go first, and in ever larger groups, since most cases that fall do so at the first few.
        start, size = 0, 1
        while states := [state for state in states if state.score > victim.floor and start < len(ranked[state])]:
            query(victim, ((state, _every_edit(state.text, ranked[state][start : start + size])) for state in states))
            start, size = start + size, min(2 * size, MOST_PLACES_AT_ONCE)

    def _try_rewrites(self, victim: VictimModel, states: list[EditState]) -> None:
        """In place of this round's edit and the last one's."""
        if self._rewrites is None or self._rewrites.victim is not victim:
            self._rewrites = Rewrites(victim)
        cases = [Case(state.rounds[-2][0], state.answer) for state in states]
        texts = map(self._rewrites, cases, (self.places(victim, case.text) for case in cases))
        query(victim, zip(states, texts, strict=True))

    def _worst_places(self, victim: VictimModel, state: EditState, places: list[int]) -> list[int]:
        """Those to try, the most harmful first. Ties are broken at random."""
        Random(repr((state.text, self.options.seed))).shuffle(places)
        scores = {place: state.seen[hash(_probe(state.text, place))] for place in places}
        ranked, words, clean = sorted(places, key=scores.__getitem__), state.text.split(), state.seen[hash(state.text)]
        undone = (scores[place] == clean and _probe(state.text, place).split() != words for place in places)
        return ranked if victim.defended and any(undone) else ranked[: self.options.places]


def _probe(text: str, place: int) -> str:
    """The text with a space at this place, or without the space that is there."""
    return edited(text, place, "" if place % 2 and text[place // 2] == " " else " ")


def _every_edit(text: str, places: Iterable[int]) -> Iterator[str]:
    alphabet = alphabet_of(text)
    return (edited(text, place, character) for place in places for character in alphabet)
