"""What the attacks found, and its summary as JSON."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pcformer.robustness.comparison import compare_damage
from pcformer.robustness.entrants import Entrant
from pcformer.robustness.measures import WORST_CASE, Accuracy, Measure
from pcformer.robustness.options import Options
from pcformer.robustness.records import Check, Trial
from pcformer.robustness.words import Words
from pcformer.runs.files import to_json

EQUAL_ACCURACY = 0.01
TELLING_SUCCESS = 0.4, 0.8


@dataclass(frozen=True)
class Findings:
    entrant: Entrant
    clean: Trial
    trials: list[Trial]
    worst: list[Trial]
    """For each budget, each example's worst case over the text attacks."""
    checks: list[Check]
    detection: list[dict[str, Any]]

    @property
    def every_trial(self) -> list[Trial]:
        return [*self.worst, *self.trials]


@dataclass(frozen=True)
class Results:
    runs: list[Findings]
    measure: Measure
    options: Options
    overrides: Mapping[str, Any]
    """The settings in which the runs were attacked otherwise than they were saved."""
    folder: Path

    @cached_property
    def models(self) -> dict[str, list[Findings]]:
        """Each model's seeds. The baseline comes first: the first plain model, or else the first of all."""
        models = defaultdict(list)
        for run in sorted(self.runs, key=lambda run: run.entrant.config.model.kind != "plain"):
            models[run.entrant.model].append(run)
        return dict(models)

    @cached_property
    def summary(self) -> dict[str, Any]:
        """What `--json` prints."""
        runs, config = [self._of_run(run) for run in self.runs], self.runs[0].entrant.config
        given = asdict(self.options) | dict(self.overrides)
        options = {name: str(value) if isinstance(value, Path) else value for name, value in given.items()}
        return {
            "task": config.task,
            "examples": len(self.runs[0].clean.attempts),
            "metric": self.measure.metric,
            "options": options,
            "runs": runs,
            "differences": list(self._differences()),
            "warnings": list(self._warnings(runs)),
        }

    def harms(self, model: str, name: str, budget: float | None) -> np.ndarray:
        """(seeds, examples, 2) for one attack, as `compare_damage` takes them."""
        trials = (trial for run in self.models[model] for trial in run.every_trial if trial[:2] == (name, budget))
        return np.stack([self.measure.harms(trial.attempts) for trial in trials])

    def adversarial_lines(self) -> Iterator[str]:
        """As JSON, each text that an attack changed. The attack `file` reads these lines."""
        for run in self.runs:
            for trial in run.trials:
                for number, (answer, clean, attacked) in enumerate(trial.attempts):
                    if clean and clean.text != attacked.text:
                        row = {"run": run.entrant.name, "attack": trial.name, "budget": trial.budget, "example": number}
                        row |= {"original": clean.text, "text": attacked.text, self.measure.answer: answer}
                        row |= {"clean_output": clean.output, "output": attacked.output}
                        harmed = self.measure.harm(answer, clean, attacked)[0] > 0
                        yield to_json(row | {"clean_score": clean.score, "score": attacked.score, "harmed": harmed})

    def _of_run(self, run: Findings) -> dict[str, Any]:
        def rows(trials: Sequence[Trial]) -> list[dict[str, Any]]:
            return [{"name": one.name, "budget": one.budget} | self.measure.metrics(one.attempts) for one in trials]

        answers, _, outcomes = zip(*run.clean.attempts, strict=True)
        return {
            "run": str(run.entrant.folder.path),
            "name": run.entrant.name,
            "model": run.entrant.model,
            **{f"clean_{name}": value for name, value in self.measure.performance(answers, outcomes).items()},
            "attacks": rows(run.trials),
            "worst_case": rows(run.worst),
            "checks": [check._asdict() for check in run.checks],
            "detection": run.detection,
        }

    def _differences(self) -> Iterator[dict[str, Any]]:
        baseline, *variants = self.models
        for variant in variants:
            for name, budget, _ in self.runs[0].every_trial:
                row = {"variant": variant, "baseline": baseline, "attack": name, "budget": budget}
                harms = (self.harms(model, name, budget) for model in (variant, baseline))
                yield row | {"metric": self.measure.metric} | compare_damage(*harms)

    def _warnings(self, rows: Sequence[dict[str, Any]]) -> Iterator[str]:
        for run in self.runs:
            for check in run.checks:
                if not check.passed:
                    yield f"{run.entrant.name} fails the check that {check.name} ({check.detail})."
        texts, headline = [attempt.attacked.text for attempt in self.runs[0].clean.attempts], self.options.headline
        untouched = np.mean([not Words(text).allowance(headline) for text in texts])
        if self.runs[0].worst and untouched > 0.5:
            yield f"{untouched:.0%} of the texts are too short for one edit at budget {headline:g}; raise --headline."
        if len(self.models) > 1 and isinstance(self.measure, Accuracy):
            yield from self._unfair_comparisons(rows)

    def _unfair_comparisons(self, rows: Sequence[dict[str, Any]]) -> Iterator[str]:
        baseline, *variants = self.models
        accuracy = {one: np.mean([row["clean_accuracy"] for row in rows if row["model"] == one]) for one in self.models}
        for variant in variants:
            if abs(gap := accuracy[variant] - accuracy[baseline]) > EQUAL_ACCURACY + 1e-9:
                yield f"Clean accuracy is not equal: {variant} stands {100 * gap:+.1f} points from {baseline}."
        if self.runs[0].worst:
            harm, weight = self.harms(baseline, WORST_CASE, self.options.headline).sum((0, 1))
            if weight and not TELLING_SUCCESS[0] <= harm / weight <= TELLING_SUCCESS[1]:
                yield (
                    f"At the headline budget, attacks succeed on {harm / weight:.0%} of the examples of {baseline}. "
                    "A comparison tells most between 40% and 80%: choose --headline on other data."
                )
