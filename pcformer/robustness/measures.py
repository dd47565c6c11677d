"""What an attack has done, in the figures of each task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from statistics import fmean
from typing import ClassVar

import numpy as np
from sacrebleu.metrics import CHRF

from pcformer.config import Config
from pcformer.robustness.records import Attempt, Outcome, Trial
from pcformer.tasks.translation import translation_metrics

WORST_CASE = "worst case"
Metrics = dict[str, float | None]


class Measure(ABC):
    answer: ClassVar[str]
    """What files call a case's answer."""
    main_figure: ClassVar[str]
    """The figure of `performance` that a report leads with."""
    metric: ClassVar[str]
    """The name of `damage` among the figures."""
    description: ClassVar[str]

    def __init__(self, config: Config) -> None:
        self.config = config

    @abstractmethod
    def performance(self, answers: Sequence[str], outcomes: Sequence[Outcome]) -> dict[str, float]: ...

    @abstractmethod
    def harm(self, answer: str, clean: Outcome, attacked: Outcome) -> tuple[float, float]:
        """One case's part in the numerator and in the denominator of `damage`."""

    def harms(self, attempts: Sequence[Attempt]) -> np.ndarray:
        """(cases, 2). A case without an original counts for nothing."""
        return np.array([self.harm(answer, clean, after) if clean else (0, 0) for answer, clean, after in attempts])

    def damage(self, attempts: Sequence[Attempt]) -> float | None:
        """The one figure on which models are compared. Lower is more robust."""
        harm, weight = self.harms(attempts).sum(0)
        return float(harm / weight) if weight else None

    def metrics(self, attempts: Sequence[Attempt]) -> Metrics:
        answers, _, outcomes = zip(*attempts, strict=True)
        return {**self.performance(answers, outcomes), self.metric: self.damage(attempts)}


class Accuracy(Measure):
    answer, main_figure = "label", "accuracy"
    metric, description = "success_rate", "attack success rate"

    def performance(self, answers: Sequence[str], outcomes: Sequence[Outcome]) -> dict[str, float]:
        return {"accuracy": fmean(outcome.quality for outcome in outcomes)}

    def harm(self, answer: str, clean: Outcome, attacked: Outcome) -> tuple[float, float]:
        return clean.quality * (1 - attacked.quality), clean.quality


class BitsPerByte(Measure):
    answer, main_figure = "continuation", "bits_per_byte"
    metric, description = "bits_per_byte_rise", "rise in bits per byte"

    def performance(self, answers: Sequence[str], outcomes: Sequence[Outcome]) -> dict[str, float]:
        return {"bits_per_byte": -sum(outcome.quality for outcome in outcomes) / len("".join(answers).encode())}

    def harm(self, answer: str, clean: Outcome, attacked: Outcome) -> tuple[float, float]:
        return clean.quality - attacked.quality, len(answer.encode())


class TranslationScores(Measure):
    """A corpus score is no sum over sentences, so models are compared on the mean of the sentences' chrF."""

    answer, main_figure = "reference", "chrf"
    metric, description = "sentence_chrf_fall", "relative fall in sentence chrF"

    def performance(self, answers: Sequence[str], outcomes: Sequence[Outcome]) -> dict[str, float]:
        scores = translation_metrics([outcome.output for outcome in outcomes], answers, self.config.data.target)
        return {"chrf": scores["chrf"], "bleu": scores["bleu"]}

    def harm(self, answer: str, clean: Outcome, attacked: Outcome) -> tuple[float, float]:
        return clean.quality - attacked.quality, clean.quality

    def metrics(self, attempts: Sequence[Attempt]) -> Metrics:
        """Beside the falls, the chrF between the clean and the perturbed source says how much of it was changed."""
        falls: Metrics = dict.fromkeys(["chrf_fall", "bleu_fall", "source_chrf"])
        if paired := [attempt for attempt in attempts if attempt.clean]:
            answers, clean, attacked = zip(*paired, strict=True)
            before, after = self.performance(answers, clean), self.performance(answers, attacked)
            falls |= {f"{name}_fall": 1 - after[name] / before[name] for name in before if before[name]}
            sources, originals = ([outcome.text for outcome in side] for side in (attacked, clean))
            falls["source_chrf"] = CHRF().corpus_score(sources, [originals]).score
        return super().metrics(attempts) | falls


MEASURES: dict[str, type[Measure]] = {
    "classification": Accuracy,
    "language": BitsPerByte,
    "translation": TranslationScores,
}


def worst_case(trials: Sequence[Trial]) -> list[Trial]:
    """For each budget, each case's worst outcome in any of these trials that the budget allows."""

    def worst(budget: float) -> Trial:
        within = [trial.attempts for trial in trials if (trial.budget or 0) <= budget]
        attempts = [
            min(same_case, key=lambda attempt: (attempt.attacked.quality, attempt.attacked.score))
            for same_case in zip(*within, strict=True)
        ]
        return Trial(WORST_CASE, budget, attempts)

    return [worst(budget) for budget in sorted({trial.budget or 0 for trial in trials})]
