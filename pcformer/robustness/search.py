"""Greedy search over word edits. The queries of all examples are batched together."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from scipy.special import expit, softmax

from pcformer.robustness.attacks import TextAttack, assess_texts
from pcformer.robustness.options import QUERIES_PER_WORD
from pcformer.robustness.victims.base import Case, Outcome, VictimModel
from pcformer.robustness.words import Edit, WordSpans

Scored = list[tuple[float, Edit]]
Candidates = list[list[Edit]]
"""A list of candidate edits for each word."""
Replacements = list[list[list[str]]]
"""For each text and each of its words, what may replace the word."""


@dataclass(eq=False)
class SearchState:
    """The state of the search on one case."""

    words: WordSpans
    answer: str
    score: float
    max_edits: int
    queries: int
    """The remaining query budget."""
    edits: list[Edit] = field(default_factory=list)
    spent: list[int] = field(default_factory=lambda: [1])
    """spent[n] is the number of queries made up to the n-th edit."""
    asked: int = 1
    """The number of queries so far."""
    paid: set[str] = field(default_factory=set)
    """The texts that have been queried."""
    tried: set[Edit] = field(default_factory=set)
    """The edits that have been scored and rejected since the last accepted one."""
    ranked_words: Candidates = field(default_factory=list)
    """For a `RankedSearch`: the candidates of each word that is still to try, the most important last."""
    is_ranked: bool = False

    def case(self, *further: Edit) -> Case:
        return Case(self.words.edited([*self.edits, *further]), self.answer)

    def within(self, max_edits: int) -> tuple[str, int]:
        """The final text and the query count of a search that is limited to `max_edits`."""
        spent = self.spent[max_edits] if max_edits <= len(self.edits) else self.asked
        return self.words.edited(self.edits[:max_edits]), spent

    def spend(self, queries: int) -> None:
        queries = min(queries, self.queries)
        self.queries, self.asked = self.queries - queries, self.asked + queries

    def pay_for(self, edits: Sequence[Edit]) -> list[Edit]:
        """Spend a query on each edit, and return those that the budget covers. A text queried before is free."""
        texts = [self.case(edit).text for edit in edits]
        new = [text for text in dict.fromkeys(texts) if text not in self.paid][: self.queries]
        self.paid.update(new)
        self.spend(len(new))
        return [edit for edit, text in zip(edits, texts, strict=True) if text in self.paid]


Ranking = Callable[[VictimModel, Sequence[SearchState]], list[list[float]]]


def query(victim: VictimModel, states: Sequence[SearchState], edits: Sequence[list[Edit]]) -> list[Scored]:
    """The score after each edit, until the query budget runs out."""
    covered = [state.pay_for(some) for state, some in zip(states, edits, strict=True)]
    cases = [state.case(edit) for state, some in zip(states, covered, strict=True) for edit in some]
    scores = iter(victim.scores(cases))
    return [[(next(scores), edit) for edit in some] for some in covered]


class Search(TextAttack):
    """Each round scores some edits for each case, and keeps the worst if it lowers the score.

    No word is edited twice. The result for a smaller budget is a prefix of the same search.
    """

    only_harmful = True
    """Whether an edit must lower the score to be kept."""

    @property
    def identity(self) -> Any:
        return {"queries": self.options.queries or f"{QUERIES_PER_WORD}/word"}

    @abstractmethod
    def propose(self, victim: VictimModel, states: Sequence[SearchState]) -> list[list[Edit]]:
        """The edits to try next in each search. An empty list ends that search."""

    def admits(self, originals: Sequence[str], texts: Sequence[str]) -> list[bool]:
        """A constraint that is checked after scoring: whether each text is close enough to its original."""
        return [True] * len(texts)

    def score_round(self, victim: VictimModel, states: Sequence[SearchState], edits: Candidates) -> list[Scored]:
        """The edits that each search chooses from, with their scores."""
        return query(victim, states, edits)

    def texts(self, victim: VictimModel, cases: Sequence[Case], budgets: Sequence[float]) -> list[list[str]]:
        return [[outcome.text for outcome in outcomes] for outcomes in self.run(victim, cases, budgets)]

    def run(self, victim: VictimModel, cases: Sequence[Case], budgets: Sequence[float]) -> list[list[Outcome]]:
        states = self.search(victim, cases, max(budgets))
        ends = [[state.within(self.max_edits(state.words, share)) for state in states] for share in budgets]
        assessed = assess_texts(victim, cases, ([text for text, _ in row] for row in ends))
        return [
            [outcome._replace(queries=spent) for outcome, (_, spent) in zip(outcomes, row, strict=True)]
            for outcomes, row in zip(assessed, ends, strict=True)
        ]

    def search(self, victim: VictimModel, cases: Sequence[Case], share: float) -> list[SearchState]:
        states = active = [self._start(victim, *pair, share) for pair in zip(cases, victim.scores(cases), strict=True)]
        while active := [s for s in active if s.score > victim.floor and len(s.edits) < s.max_edits and s.queries]:
            self.report_done(len(states) - len(active))
            scored = self.score_round(victim, active, self.propose(victim, active))
            self._keep_worst(active, scored)
            active = [state for state, tried in zip(active, scored, strict=True) if tried]
        return states

    def _start(self, victim: VictimModel, case: Case, score: float, share: float) -> SearchState:
        words = self.words(victim, case.text)
        queries = self.options.queries or QUERIES_PER_WORD * max(1, words.count)
        max_edits = self.max_edits(words, share)
        return SearchState(words, case.answer, score, max_edits, queries - 1, paid={case.text})

    def _keep_worst(self, states: Sequence[SearchState], scored: Sequence[Scored]) -> None:
        waiting = []
        for state, tried in zip(states, scored, strict=True):
            state.tried.update(edit for _, edit in tried)
            eligible = (pair for pair in tried if pair[0] < state.score or not self.only_harmful)
            waiting.append((state, sorted(eligible, reverse=True)))
        while waiting := [(state, harmful) for state, harmful in waiting if harmful]:
            texts = [state.case(harmful[-1][1]).text for state, harmful in waiting]
            verdicts = self.admits([state.words.text for state, _ in waiting], texts)
            for (state, harmful), admitted in zip(waiting, verdicts, strict=True):
                score, edit = harmful.pop()
                if admitted:
                    state.score, state.edits = score, [*state.edits, edit]
                    state.spent.append(state.asked)
                    state.tried.clear()
                    harmful.clear()


def by_deletion(victim: VictimModel, states: Sequence[SearchState], placeholder: str = "") -> list[list[float]]:
    """For each search and each word with candidates, how far the score drops when the word is left out."""
    probes = [[Edit(edits[0].position, placeholder) for edits in state.ranked_words] for state in states]
    pairs = zip(states, query(victim, states, probes), strict=True)
    return [[state.score - score for score, _ in scored] for state, scored in pairs]


def by_masking(victim: VictimModel, states: Sequence[SearchState]) -> list[list[float]]:
    """The same, when the unknown token takes the word's place."""
    return by_deletion(victim, states, victim.unknown)


def by_saliency(victim: VictimModel, states: Sequence[SearchState]) -> list[list[float]]:
    """softmax(the drop in probability when the word is masked) * the drop after its best swap."""
    masked = by_masking(victim, states)
    swaps = query(victim, states, [list(chain(*state.ranked_words)) for state in states])

    def importances(state: SearchState, drops: list[float], scored: Scored) -> list[float]:
        lowest, clean = {edit.position: score for score, edit in sorted(scored, reverse=True)}, expit(state.score)
        saliency = softmax([clean - expit(state.score - drop) for drop in drops]) if drops else []
        best = (clean - expit(lowest.get(edits[0].position, state.score)) for edits in state.ranked_words)
        return [float(weight * drop) for weight, drop in zip(saliency, best, strict=False)]

    return list(map(importances, states, masked, swaps))


def by_best_swap(victim: VictimModel, states: Sequence[SearchState]) -> list[list[float]]:
    """TextDefender's PWWS: softmax(the error when the word is masked) * the error after its best swap.

    The error is one minus the true class's probability. Each word keeps only its best swap.
    """
    masked = by_masking(victim, states)
    swaps = query(victim, states, [list(chain(*state.ranked_words)) for state in states])

    def importances(state: SearchState, drops: list[float], scored: Scored) -> list[float]:
        best = {edit.position: (score, edit) for score, edit in sorted(scored, reverse=True)}
        saliency = softmax([expit(drop - state.score) for drop in drops]) if drops else []
        positions = (edits[0].position for edits in state.ranked_words)
        kept = [(weight, *best[at]) for weight, at in zip(saliency, positions, strict=False) if at in best]
        state.ranked_words = [[edit] for *_, edit in kept]
        return [float(weight * expit(-score)) for weight, score, _ in kept]

    return list(map(importances, states, masked, swaps))


class RankedSearch(Search):
    """Ranks the words once, and then tries the candidates of one word in each round."""

    ranking: Ranking = staticmethod(by_deletion)

    @abstractmethod
    def candidates(self, texts: Sequence[WordSpans]) -> Replacements:
        """The replacements to try. They must not depend on the attacked model."""

    def constrain(self, victim: VictimModel, states: Sequence[SearchState], edits: Candidates) -> Candidates:
        """A constraint that is checked before scoring: filters each search's edits of one word."""
        return edits

    def importances(self, victim: VictimModel, states: Sequence[SearchState]) -> list[list[float]]:
        """For each search, that of each of its `ranked_words`."""
        return self.ranking(victim, states)

    def propose(self, victim: VictimModel, states: Sequence[SearchState]) -> list[list[Edit]]:
        if unranked := [state for state in states if not state.is_ranked]:
            self._rank(victim, unranked)
        proposals: dict[SearchState, list[Edit]] = {state: [] for state in states}
        while waiting := [state for state in states if state.ranked_words and not proposals[state]]:
            edits = self.constrain(victim, waiting, [state.ranked_words.pop() for state in waiting])
            proposals.update(zip(waiting, edits, strict=True))
        return list(proposals.values())

    def _rank(self, victim: VictimModel, states: Sequence[SearchState]) -> None:
        for state, offered in zip(states, self.candidates([state.words for state in states]), strict=True):
            words = [[Edit(at, other) for other in offered[at]] for at in state.words.editable if offered[at]]
            # In a long text, ranking every word would leave no queries for the edits.
            state.ranked_words = words[: max(1, state.queries // 2)]
        for state, importances in zip(states, self.importances(victim, states), strict=True):
            pairs = zip(importances, state.ranked_words, strict=False)
            ranked = sorted(pairs, key=lambda pair: (pair[0], -pair[1][0].position))
            state.ranked_words, state.is_ranked = [edits for _, edits in ranked], True
