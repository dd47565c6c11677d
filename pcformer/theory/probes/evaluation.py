"""The test sets, and the scoring of answers. The sets depend on no seed, so every model gets the same."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from random import Random
from statistics import fmean
from typing import TypedDict

from pcformer.theory.probes.formal import Answer, FormalTask, Language, ProbeExample
from pcformer.theory.probes.plan import Lengths
from pcformer.theory.probes.regular import FlipFlop

END = "<end>"
_MAX_GAPS = 100


class Accuracies(TypedDict):
    """One model's results on one test set. The lists have an entry for each length, or each gap."""

    at: list[int]
    accuracy: list[float]
    token_accuracy: list[float]
    chance: float
    token_chance: float


@dataclass(frozen=True)
class Evaluator:
    task: FormalTask
    short: Lengths
    long: Lengths
    examples: int

    @property
    def name(self) -> str:
        return f"{self.examples} examples at lengths {self.short} and {self.long}"

    @property
    def sets(self) -> dict[str, dict[int, list[ProbeExample]]]:
        """Examples by length in `short` and `long` and their hard sets; for flip-flop, also by `gap`."""
        task, sets = self.task, {}
        for name, lengths in ("short", self.short), ("long", self.long):
            sets[name] = self._draw("test", task.draw_many, task.lengths(*lengths))
            if isinstance(task, Language):
                sets[f"{name}_hard"] = self._draw("hard", task.draw_hard, task.lengths(*lengths))
        # All gaps are tested at the longest training length, so that none is confounded with a new length.
        if isinstance(task, FlipFlop) and (gaps := _gaps(self.short.high)):
            sets["gap"] = self._draw("gap", lambda rng, gap, n: task.draw_with_gap(rng, self.short.high, gap, n), gaps)
        return sets

    def score(self, answer: Callable[[Sequence[ProbeExample]], list[Answer]]) -> dict[str, Accuracies]:
        """Score `answer` on every test set. A string has to end with END."""
        sets = self.sets
        examples = [example for groups in sets.values() for group in groups.values() for example in group]
        given, accuracies = iter(answer(examples)), {}
        for name, groups in sets.items():
            wanted = [[expected(self.task, example) for example in group] for group in groups.values()]
            pairs = [[(next(given), right) for right in group] for group in wanted]
            accuracies[name] = Accuracies(
                at=list(groups),
                accuracy=[fmean(output == right for output, right in group) for group in pairs],
                token_accuracy=[fmean(_share_right(*pair) for pair in group) for group in pairs],
                chance=_best_constant((right, 1.0) for group in wanted for right in group),
                token_chance=_best_constant(
                    (symbol, 1 / len(right)) for group in wanted for right in group for symbol in right
                ),
            )
        return accuracies

    def _draw(
        self, purpose: str, draw: Callable[[Random, int, int], list[ProbeExample]], keys: Iterable[int]
    ) -> dict[int, list[ProbeExample]]:
        return {key: draw(Random(f"{self.task.name} {purpose} {key}"), key, self.examples) for key in keys}


def expected(task: FormalTask, example: ProbeExample) -> Answer:
    """The right output: the label, or the string and then END."""
    return (*example.answer, END) if task.writes_strings else example.answer


def _gaps(length: int) -> range:
    """The flip-flop gaps to test. They leave a quarter of the input for the writes."""
    limit = 3 * length // 4
    return range(1, limit, 1 + limit // _MAX_GAPS)


def _share_right(output: Answer, right: Answer) -> float:
    """Symbols that an answer ended too early to give count as wrong."""
    return sum(a == b for a, b in zip(output, right, strict=False)) / len(right)


def _best_constant(weighted: Iterable[tuple[Answer | str, float]]) -> float:
    """The score of always giving the commonest outcome."""
    totals: dict[Answer | str, float] = defaultdict(float)
    for outcome, weight in weighted:
        totals[outcome] += weight
    return max(totals.values()) / sum(totals.values())
