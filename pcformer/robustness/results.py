"""What the attacks found: each figure with its interval, the comparison of models, and the summary as JSON."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import binomtest

from pcformer.experiments.statistics import Interval, paired_bootstrap, t_interval, within_range
from pcformer.robustness.attacks import WORST_CASE, Trial, worst_case
from pcformer.robustness.checks import Check
from pcformer.robustness.defences import CERTIFIED_WORDS
from pcformer.robustness.options import Options
from pcformer.robustness.victim_set import VictimSpec
from pcformer.robustness.victims.base import Attempt, TaskMetrics
from pcformer.robustness.victims.classification import Accuracy
from pcformer.robustness.words import share_changed

EQUAL_ACCURACY = 0.01
INFORMATIVE_SUCCESS_RATES = 0.4, 0.8
MIN_EXAMPLES = 10
VERDICTS = {-1: "more robust", 0: "no clear difference", 1: "less robust"}


def compare_damage(variant: np.ndarray, baseline: np.ndarray) -> dict[str, Any]:
    """The difference in damage, and the same relative to the baseline's, with 95% intervals and a verdict.

    Both arrays are (seeds, examples, 2): each example's harm and weight. Seeds pair up in order, as far as both go.
    """
    seeds = min(len(variant), len(baseline))
    sides = np.asarray(variant[:seeds], float), np.asarray(baseline[:seeds], float)
    counted = min(np.count_nonzero(side[..., 1], axis=1).min() for side in sides)
    are_rates, difference, relative = np.isin(sides, [0, 1]).all(), None, None
    if counted:
        ours, theirs = map(_per_example, sides)
        difference = paired_bootstrap(ours, theirs)
        if (level := theirs.mean()) > 0:
            ratio = ours.mean() / level
            relative = paired_bootstrap(ratio + (ours - ratio * theirs) / level, np.ones_like(ours))
        if are_rates:
            difference, relative = difference.clipped(-1, 1), relative and relative.clipped(-1)
    enough = counted >= MIN_EXAMPLES and (not are_rates or _passes_mcnemar(*(side[..., 0] for side in sides)))
    verdict = VERDICTS[difference.sign if difference and enough else 0]
    ends = dict(zip(["mean", "low", "high"], _named("", difference).values(), strict=True))
    return ends | _named("relative", relative) | {"verdict": verdict}


def _passes_mcnemar(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """When few examples differ, a bootstrap is overconfident. McNemar's exact test is not."""
    differences = (ours - theirs).sum(0)
    differing = np.count_nonzero(differences)
    return bool(differing and binomtest(int((differences > 0).sum()), int(differing)).pvalue < 0.05)


def _per_example(harms: np.ndarray) -> np.ndarray:
    """The delta method for the ratio D = mean(h) / mean(w): each example contributes D + (h - D w) / mean(w)."""
    harm, weight = harms[..., 0], harms[..., 1]
    scale = weight.mean(-1, keepdims=True)
    damage = harm.mean(-1, keepdims=True) / scale
    return damage + (harm - damage * weight) / scale


def share_interval(hits: Sequence[Any]) -> Interval | None:
    """Wilson's 95% interval, which still has a width at 0% and at 100%."""
    if not len(hits):
        return None
    test = binomtest(int(sum(hits)), len(hits))
    return Interval(float(test.statistic), *map(float, test.proportion_ci(method="wilson")))


def _mean_interval(values: Any) -> Interval | None:
    return t_interval(values) if len(values) else None


def _named(name: str, interval: Interval | None) -> dict[str, float | None]:
    ends = astuple(within_range(interval, name)) if interval else (None, None, None)
    return dict(zip([name, f"{name}_low", f"{name}_high"], ends, strict=True))


def mean_over_seeds(rows: Sequence[Mapping[str, Any]]) -> dict[str, float | None]:
    """The mean of each metric over one row for each seed. Intervals then cover seeds as well as examples."""
    known = {name: [row[name] for row in rows if row[name] is not None] for name in rows[0]}
    means = {name: fmean(values) if values else None for name, values in known.items()}
    for name in [name for name in means if known.get(f"{name}_low")]:
        interval = Interval(*(fmean(known[name + end]) for end in ("", "_low", "_high")))
        means |= _named(name, interval.over_seeds(known[name]))
    return means


def metrics_of(attempts: Sequence[Attempt], measure: TaskMetrics, judged: bool) -> dict[str, float | None]:
    """The measure's metrics and what the attack spent, each with the ends of its 95% interval over examples."""
    metrics, harms = measure.metrics(attempts), measure.harms(attempts)
    counted = [attempt for attempt, weight in zip(attempts, harms[:, 1], strict=True) if weight]
    harmed = [attempt for attempt, harm in zip(attempts, harms[:, 0], strict=True) if harm > 0]
    if isinstance(measure, Accuracy):
        valid = [bool(after.valid and not after.quality) for *_, after in counted if judged]
        metrics |= _named("accuracy", share_interval([attempt.attacked.quality for attempt in attempts]))
        metrics |= _named(measure.metric, share_interval([not after.quality for *_, after in counted]))
        metrics |= _named("valid_success_rate", share_interval(valid))
    else:
        metrics |= _named(measure.metric, _mean_interval(_per_example(harms) if counted else []))
    queries = [after.queries for *_, after in counted if after.queries]
    texts = [(clean.text, after.text) for _, clean, after in harmed if clean]
    changed = [share_changed(original, text) for original, text in texts if original != text]
    return metrics | _named("mean_queries", _mean_interval(queries)) | _named("words_changed", _mean_interval(changed))


@dataclass(frozen=True)
class VictimResults:
    victim: VictimSpec
    clean: Trial
    trials: list[Trial]
    on_text: list[Trial]
    """Those of the trials whose attacks change the text."""
    shares: list[float]
    """The shares of the words at which the worst case is taken."""
    signatures: dict[str, str]
    certified: list[int]
    """Under voting, how many changed words each example is certified against."""
    judged: bool
    """Whether the validity of successful attacks was judged."""
    checks: Sequence[Check] = ()
    detection: Sequence[dict[str, Any]] = ()

    @cached_property
    def worst(self) -> list[Trial]:
        """For each budget, each example's worst case over the text attacks."""
        return worst_case(self.on_text, self.shares)

    @property
    def every_trial(self) -> list[Trial]:
        return [*self.worst, *self.trials]


def _suspicious(run: VictimResults, row: Mapping[str, Any]) -> Iterator[str]:
    """Warnings about accuracies that are no better than a constant answer's."""
    labels = Counter(attempt.answer for attempt in run.clean.attempts)
    majority, accuracy, name = max(labels.values()) / labels.total(), row.get("clean_accuracy", 1), run.victim.name
    if not run.victim.config and not run.victim.defence and accuracy < min(0.5, 1.2 / len(labels)):
        yield f"{name} gets {accuracy:.0%} of the clean texts right. Its classes may be in another order; see --labels."
    if run.certified and row["certified"][0]["accuracy"] <= majority:
        yield f"Always answering the commonest label would certify {majority:.0%}, which {name} does not beat."


class NotRun(NamedTuple):
    attack: str
    model: str | None
    """None if it was run on no model."""
    reason: str


@dataclass(frozen=True)
class Results:
    runs: list[VictimResults]
    task: str
    measure: TaskMetrics
    options: Options
    overrides: Mapping[str, Any]
    """The settings that were changed when the runs were loaded."""
    folder: Path
    caveats: list[str]
    """Warnings about attacks and options that could not be applied."""
    not_run: Sequence[NotRun] = ()

    @cached_property
    def models(self) -> dict[str, list[VictimResults]]:
        """Each model's seeds. The baseline comes first: a comparison's, the first plain run, or the first of all."""

        def rank(run: VictimResults) -> tuple[bool, bool]:
            config = run.victim.config
            return not run.victim.is_baseline, not config or config.model.kind != "plain"

        models = defaultdict(list)
        for run in sorted(self.runs, key=rank):
            models[run.victim.model].append(run)
        return dict(models)

    @cached_property
    def summary(self) -> dict[str, Any]:
        """What `--json` prints."""
        runs, given = list(map(self._of_run, self.runs)), asdict(self.options) | dict(self.overrides)
        del given["typed"]
        return {
            "task": self.task,
            "examples": len(self.runs[0].clean.attempts),
            "metric": self.measure.metric,
            "options": {name: str(value) if isinstance(value, Path) else value for name, value in given.items()},
            "runs": runs,
            "differences": list(self._differences()),
            "not_run": [one._asdict() for one in self.not_run],
            "warnings": [*self.caveats, *self._warnings(runs)],
        }

    def trials(self, model: str, name: str, budget: float | None) -> list[Trial]:
        """One for each seed; none if the attack could not be run on this model."""
        return [trial for run in self.models[model] for trial in run.every_trial if trial[:2] == (name, budget)]

    def harms(self, model: str, name: str, budget: float | None) -> np.ndarray:
        """(seeds, examples, 2) for one attack, as `compare_damage` takes them."""
        return np.array([self.measure.harms(trial.attempts) for trial in self.trials(model, name, budget)])

    def adversarial_rows(self) -> Iterator[dict[str, Any]]:
        """Each text that an attack changed. The attack `file` reads these rows."""
        for run in self.runs:
            for trial in run.trials:
                for number, (answer, clean, attacked) in enumerate(trial.attempts):
                    if clean and clean.text != attacked.text:
                        row = {"run": run.victim.name, "attack": trial.name, "budget": trial.budget, "example": number}
                        row |= {"original": clean.text, "text": attacked.text, self.measure.answer: answer}
                        row |= {"clean_output": clean.output, "output": attacked.output}
                        row |= {"clean_score": clean.score, "score": attacked.score}
                        harmed = self.measure.harm(answer, clean, attacked)[0] > 0
                        yield row | {"harmed": harmed, "valid": attacked.valid, "queries": attacked.queries}

    def _of_run(self, run: VictimResults) -> dict[str, Any]:
        def rows(trials: Sequence[Trial]) -> list[dict[str, Any]]:
            return [
                {"name": name, "budget": budget, "unit": unit}
                | metrics_of(attempts, self.measure, judged=run.judged and name != "pgd")
                | {"signature": run.signatures[name]}
                for name, budget, attempts, unit in trials
            ]

        answers, _, outcomes = zip(*run.clean.attempts, strict=True)
        certified = {words: [radius >= words for radius in run.certified] for words in CERTIFIED_WORDS if run.certified}
        return {
            "run": str(run.victim.source) if isinstance(run.victim.source, str | Path) else None,
            "name": run.victim.name,
            "model": run.victim.model,
            "defence": run.victim.defence,
            **{f"clean_{name}": value for name, value in self.measure.performance(answers, outcomes).items()},
            "attacks": rows(run.trials),
            "worst_case": rows(run.worst),
            "certified": [{"words": n} | _named("accuracy", share_interval(hits)) for n, hits in certified.items()],
            "checks": [check._asdict() for check in run.checks if check.passed is not None],
            "checks_not_run": [{"name": name, "detail": why} for name, passed, why in run.checks if passed is None],
            "detection": list(run.detection),
        }

    @cached_property
    def _pairs(self) -> list[tuple[str, str]]:
        """Each model with the baseline, each defence with its absence, and `reading` with its controls."""
        baseline, *variants = self.models
        own = [(run.victim.model, run.victim.undefended.model) for run in self.runs if run.victim.undefended]
        controls = [(f"{one} + reading", f"{one} + {other}") for _, one in own for other in ("spelling", "unigram")]
        pairs = dict.fromkeys([*((variant, baseline) for variant in variants), *own, *controls])
        return [pair for pair in pairs if self.models.keys() >= set(pair)]

    def _differences(self) -> Iterator[dict[str, Any]]:
        for variant, baseline in self._pairs:
            alike = self._attacked_alike(variant, baseline)
            for name, budget, _, unit in alike.models[variant][0].every_trial:
                if alike.trials(baseline, name, budget):
                    row = {"variant": variant, "baseline": baseline, "attack": name, "budget": budget, "unit": unit}
                    harms = (alike.harms(model, name, budget) for model in (variant, baseline))
                    yield row | {"metric": self.measure.metric} | compare_damage(*harms)

    def _attacked_alike(self, *models: str) -> "Results":
        """These models, with worst cases over only the attacks that were run on all of them."""
        runs = [run for model in models for run in self.models[model]]
        shared = set.intersection(*({trial.name for trial in run.on_text} for run in runs))
        return replace(self, runs=[replace(run, on_text=[t for t in run.on_text if t.name in shared]) for run in runs])

    def _warnings(self, rows: Sequence[dict[str, Any]]) -> Iterator[str]:
        for run in self.runs:
            for check in run.checks:
                if check.passed is False:
                    yield f"{run.victim.name} fails the check that {check.name} ({check.detail})."
        for run, row in zip(self.runs, rows, strict=True):
            yield from _suspicious(run, row)
        if len(self.models) > 1 and isinstance(self.measure, Accuracy):
            yield from self._unfair_comparisons(rows)

    def _unfair_comparisons(self, rows: Sequence[dict[str, Any]]) -> Iterator[str]:
        accuracy = {one: np.mean([row["clean_accuracy"] for row in rows if row["model"] == one]) for one in self.models}
        for variant, baseline in self._pairs:
            if abs(gap := accuracy[variant] - accuracy[baseline]) > EQUAL_ACCURACY + 1e-9:
                yield f"Clean accuracy is not equal: {variant} stands {100 * gap:+.1f} points from {baseline}."
        baseline = next(iter(self.models))
        if self.models[baseline][0].worst and not self.options.protocol:
            harm, weight = self.harms(baseline, WORST_CASE, self.options.headline).sum((0, 1))
            if weight and not INFORMATIVE_SUCCESS_RATES[0] <= harm / weight <= INFORMATIVE_SUCCESS_RATES[1]:
                yield (
                    f"At the headline budget, attacks succeed on {harm / weight:.0%} of the examples of {baseline}. "
                    "A comparison is most sensitive between 40% and 80%: choose --headline on other data."
                )
