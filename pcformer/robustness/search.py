"""One greedy search over word edits, which puts the queries of all examples into the same batches."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from scipy.special import expit, softmax

from pcformer.robustness.attacks import TextAttack, assess_texts
from pcformer.robustness.options import QUERIES_PER_WORD
from pcformer.robustness.victim import Case, Outcome, VictimModel
from pcformer.robustness.words import Edit, Words

Scored = list[tuple[float, Edit]]
Agenda = list[list[Edit]]
"""The candidates for each of some words."""


@dataclass(eq=False)
class Trail:
    """The search on one case."""

    words: Words
    answer: str
    score: float
    allowance: int
    queries: int
    """How many are left."""
    edits: list[Edit] = field(default_factory=list)
    spent: list[int] = field(default_factory=lambda: [1])
    """The queries made before the first edit was looked for, up to each edit, and since."""
    seen: dict[str, float] = field(default_factory=dict)
    """The score of each text that has been asked about."""
    tried: set[Edit] = field(default_factory=set)
    """What has been scored in vain since the last edit."""
    agenda: Agenda | None = None
    """For a search that ranks words once: those still to try, the most important last."""

    def case(self, *further: Edit) -> Case:
        return Case(self.words.edited([*self.edits, *further]), self.answer)

    def within(self, allowance: int) -> tuple[str, int]:
        """The text that a search with this allowance would have ended at, and the queries that it would have made."""
        spent = self.spent[allowance] if allowance <= len(self.edits) else len(self.seen)
        return self.words.edited(self.edits[:allowance]), spent


def query(victim: VictimModel, trails: Sequence[Trail], edits: Sequence[list[Edit]]) -> list[Scored]:
    """The score after each edit, as far as the trail's queries last. A text that it has seen costs none."""
    texts = [[trail.case(edit).text for edit in some] for trail, some in zip(trails, edits, strict=True)]
    new = [
        (trail, text)
        for trail, some in zip(trails, texts, strict=True)
        for text in islice((text for text in dict.fromkeys(some) if text not in trail.seen), trail.queries)
    ]
    for (trail, text), score in zip(new, victim.scores([Case(text, trail.answer) for trail, text in new]), strict=True):
        trail.seen[text] = score
        trail.queries -= 1
    return [
        [(trail.seen[text], edit) for text, edit in zip(own_texts, own_edits, strict=True) if text in trail.seen]
        for trail, own_texts, own_edits in zip(trails, texts, edits, strict=True)
    ]


class Search(TextAttack):
    """Each round scores some edits for each case, and keeps the worst if it lowers the score.

    No word is edited twice. The result for a smaller budget is the start of the same trail.
    """

    @property
    def identity(self) -> Any:
        return {"queries": self.options.queries or f"{QUERIES_PER_WORD}/word"}

    @abstractmethod
    def propose(self, victim: VictimModel, trails: Sequence[Trail]) -> list[list[Edit]]:
        """The edits to try next on each trail. None ends it."""

    def admits(self, originals: Sequence[str], texts: Sequence[str]) -> list[bool]:
        """Whether each text may stand for its original. Only a trail's worst edit so far is asked about."""
        return [True] * len(texts)

    def texts(self, victim: VictimModel, cases: Sequence[Case], budgets: Sequence[float]) -> list[list[str]]:
        return [[outcome.text for outcome in outcomes] for outcomes in self.run(victim, cases, budgets)]

    def run(self, victim: VictimModel, cases: Sequence[Case], budgets: Sequence[float]) -> list[list[Outcome]]:
        trails = self.search(victim, cases, max(budgets))
        ends = [[trail.within(self.allowance(trail.words, share)) for trail in trails] for share in budgets]
        assessed = assess_texts(victim, cases, ([text for text, _ in row] for row in ends))
        return [
            [outcome._replace(queries=spent) for outcome, (_, spent) in zip(outcomes, row, strict=True)]
            for outcomes, row in zip(assessed, ends, strict=True)
        ]

    def search(self, victim: VictimModel, cases: Sequence[Case], share: float) -> list[Trail]:
        trails = going = [self._start(victim, *pair, share) for pair in zip(cases, victim.scores(cases), strict=True)]
        while going := [t for t in going if t.score > victim.floor and len(t.edits) < t.allowance and t.queries]:
            scored = query(victim, going, self.propose(victim, going))
            self._keep_worst(going, scored)
            going = [trail for trail, tried in zip(going, scored, strict=True) if tried]
        return trails

    def _start(self, victim: VictimModel, case: Case, score: float, share: float) -> Trail:
        words = self.words(victim, case.text)
        queries = self.options.queries or QUERIES_PER_WORD * max(1, words.count)
        return Trail(words, case.answer, score, self.allowance(words, share), queries - 1, seen={case.text: score})

    def _keep_worst(self, trails: Sequence[Trail], scored: Sequence[Scored]) -> None:
        waiting = []
        for trail, tried in zip(trails, scored, strict=True):
            trail.tried.update(edit for _, edit in tried)
            waiting.append((trail, sorted((pair for pair in tried if pair[0] < trail.score), reverse=True)))
        while waiting := [(trail, harmful) for trail, harmful in waiting if harmful]:
            texts = [trail.case(harmful[-1][1]).text for trail, harmful in waiting]
            verdicts = self.admits([trail.words.text for trail, _ in waiting], texts)
            for (trail, harmful), admitted in zip(waiting, verdicts, strict=True):
                score, edit = harmful.pop()
                if admitted:
                    trail.score, trail.edits = score, [*trail.edits, edit]
                    trail.spent.append(len(trail.seen))
                    trail.tried.clear()
                    harmful.clear()


Ranking = Callable[[VictimModel, Sequence[Trail], Sequence[Agenda]], list[list[float]]]
"""The importance of each word on each agenda."""


def _falls(victim: VictimModel, trails: Sequence[Trail], agendas: Sequence[Agenda], stand_in: str) -> list[list[float]]:
    probes = [[Edit(edits[0].place, stand_in) for edits in agenda] for agenda in agendas]
    pairs = zip(trails, query(victim, trails, probes), strict=True)
    return [[trail.score - score for score, _ in scored] for trail, scored in pairs]


def by_deletion(victim: VictimModel, trails: Sequence[Trail], agendas: Sequence[Agenda]) -> list[list[float]]:
    """How far the score falls when the word is left out."""
    return _falls(victim, trails, agendas, "")


def by_masking(victim: VictimModel, trails: Sequence[Trail], agendas: Sequence[Agenda]) -> list[list[float]]:
    """How far the score falls when the unknown token takes the word's place."""
    return _falls(victim, trails, agendas, victim.unknown)


def by_saliency(victim: VictimModel, trails: Sequence[Trail], agendas: Sequence[Agenda]) -> list[list[float]]:
    """softmax(the fall in probability when the word is masked) * the fall after its best swap."""
    masked = by_masking(victim, trails, agendas)
    swaps = query(victim, trails, [[edit for edits in agenda for edit in edits] for agenda in agendas])

    def importances(trail: Trail, agenda: Agenda, falls: list[float], scored: Scored) -> list[float]:
        lowest, clean = {edit.place: score for score, edit in sorted(scored, reverse=True)}, expit(trail.score)
        saliency = softmax([clean - expit(trail.score - fall) for fall in falls]) if falls else []
        best = (clean - expit(lowest.get(edits[0].place, trail.score)) for edits in agenda)
        return [float(weight * fall) for weight, fall in zip(saliency, best, strict=False)]

    return list(map(importances, trails, agendas, masked, swaps))


class RankedSearch(Search):
    """Ranks the words once, and then tries the candidates of one word in each round."""

    ranking: Ranking = staticmethod(by_deletion)

    @abstractmethod
    def candidates(self, texts: Sequence[Words]) -> list[list[list[str]]]:
        """For each word of each text, what may replace it. This must not depend on the attacked model."""

    def constrain(self, victim: VictimModel, trails: Sequence[Trail], edits: Agenda) -> Agenda:
        """Of each trail's edits to one word, those that are put to the victim."""
        return edits

    def propose(self, victim: VictimModel, trails: Sequence[Trail]) -> list[list[Edit]]:
        if fresh := [trail for trail in trails if trail.agenda is None]:
            self._rank(victim, fresh)
        proposals: dict[Trail, list[Edit]] = {trail: [] for trail in trails}
        while offers := {trail: trail.agenda.pop() for trail in trails if trail.agenda and not proposals[trail]}:
            proposals.update(zip(offers, self.constrain(victim, list(offers), list(offers.values())), strict=True))
        return list(proposals.values())

    def _rank(self, victim: VictimModel, trails: Sequence[Trail]) -> None:
        agendas = []
        for trail, offered in zip(trails, self.candidates([trail.words for trail in trails]), strict=True):
            agenda = [[Edit(place, other) for other in offered[place]] for place in trail.words.open if offered[place]]
            # In a long text, ranking every word would leave no queries for the edits.
            agendas.append(agenda[: max(1, trail.queries // 2)])
        for trail, agenda, importances in zip(trails, agendas, self.ranking(victim, trails, agendas), strict=True):
            ranked = sorted(zip(importances, agenda, strict=False), key=lambda pair: (pair[0], -pair[1][0].place))
            trail.agenda = [edits for _, edits in ranked]
