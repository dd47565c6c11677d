"""The evaluation of one victim. Each finished part is cached on disk."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pcformer
from pcformer.config import expand_home
from pcformer.console import progress
from pcformer.experiments.runner import Job
from pcformer.fingerprint import digest_of, digest_of_code, sha256_of
from pcformer.robustness.attacks import WORST_CASE, Attack, TextAttack, Trial
from pcformer.robustness.checks import Check, check_model, check_trials
from pcformer.robustness.defences import Voting
from pcformer.robustness.detection import detect
from pcformer.robustness.downloads import signature
from pcformer.robustness.resources import Validity
from pcformer.robustness.results import VictimResults
from pcformer.robustness.tables import is_headline, row_in_words
from pcformer.robustness.victim_set import VictimSet, VictimSpec
from pcformer.robustness.victims.base import Attempt, Case, Outcome, VictimModel
from pcformer.runs.files import read_json, write_json

STORED_RESULTS = "finished"
CPU_CASES_PER_BATCH, GPU_CASES_PER_BATCH = 128, 1024
CHECKED_CASES = 20, 100
"""The checks take an eighth of the cases, within these limits."""


@dataclass(frozen=True)
class CachedJob(Job):
    """Its result is a JSON file, named by a hash of all its inputs."""

    title: str
    path: Path
    compute: Callable[[], Any]
    describe: Callable[[], str] = lambda: "done"

    @property
    def name(self) -> str:
        return self.title

    def is_done(self) -> bool:
        return self.path.is_file()

    def work(self) -> None:
        write_json(self.path, self.compute(), private=True)

    def outcome(self) -> str:
        return self.describe()

    def result(self) -> Any:
        if not self.is_done():
            self.work()
        return read_json(self.path)


def _attack_key(attack: Attack) -> Any:
    """A user's attack may read any option, so for one of those every option counts."""
    code = digest_of_code(type(attack))
    return [attack.name, attack.budgets, attack.identity, code and [code, repr(attack.options)]]


@contextmanager
def _counting(description: str, total: int) -> Iterator[Callable[[int, int], None]]:
    """A progress bar, and a function that sets it to the cases of earlier batches plus those done in this one."""
    shown = 0

    def reach(earlier: int, done: int) -> None:
        nonlocal shown
        advance(earlier + done - shown)
        shown = earlier + done

    with progress(description, total) as advance:
        yield reach


class VictimEvaluation:
    """The model is loaded only when there is work left to do on it."""

    def __init__(
        self, spec: VictimSpec, victims: VictimSet, cases: list[Case], validity: Validity | None, folder: Path
    ) -> None:
        self.spec, self.victims, self.cases, self.validity, self.folder = spec, victims, cases, validity, folder
        self.options = options = victims.options
        victim = [pcformer.__version__, victims.info[spec].digest, victims.labels.get(spec.undefended or spec)]
        self._key = [victim, cases, [options.seed, options.protocol, options.sides, victims.examples.paired]]

    @cached_property
    def clean(self) -> list[Outcome]:
        return list(map(Outcome._make, self._job("clean", None, lambda victim: victim.assess(self.cases)).result()))

    def attack_job(self, attack: Attack) -> CachedJob:
        key = [_attack_key(attack), self.validity and self.validity.signature]
        job = self._job(attack.name, key, partial(self._attack, attack))
        return replace(job, describe=partial(self._describe, attack))

    def checks_job(self, attacks: Sequence[Attack]) -> CachedJob:
        key = [self.options.radii, self.options.steps, self.options.restarts, list(map(_attack_key, attacks))]
        return self._job("checks", key, partial(self._check, attacks))

    def trials(self, attack: Attack) -> list[Trial]:
        results = zip(attack.budgets, self.attack_job(attack).result(), strict=True)
        return [
            self._trial(attack.name, budget, list(map(Outcome._make, rows)), attack.unit) for budget, rows in results
        ]

    def results(self, attacks: Sequence[Attack], fixed: Sequence[tuple[Case, str | None]]) -> VictimResults:
        """Without checks and detection."""
        curves = {attack: self.trials(attack) for attack in attacks}
        trials = [trial for curve in curves.values() for trial in curve]
        on_text = [trial for attack, curve in curves.items() if isinstance(attack, TextAttack) for trial in curve]
        return VictimResults(
            self.spec,
            self._trial("clean", None, self.clean),
            trials=[*trials, self._replay(fixed)] if fixed else trials,
            on_text=on_text,
            shares=self.options.shares if any(one.unit == "words" for one in on_text) else [self.options.headline],
            signatures=self._signatures(attacks),
            certified=self._job("certified", None, self._certify).result() if self.spec.defence == "voting" else [],
            judged=self.validity is not None,
        )

    def with_checks(self, results: VictimResults, attacks: Sequence[Attack]) -> VictimResults:
        of_attacks = [trial for trial in results.trials if trial.name != "file"]
        checks = [*map(Check._make, self.checks_job(attacks).result()), *check_trials(of_attacks, self.victims.measure)]
        detection = self._detection([trial for trial in results.on_text if is_headline(trial, self.options)])
        return replace(results, checks=checks, detection=detection)

    def _job(self, name: str, key: Any, compute: Callable[[VictimModel], Any]) -> CachedJob:
        path = self.folder / STORED_RESULTS / f"{name}-{digest_of([*self._key, key])[:24]}.json"
        return CachedJob(f"{self.spec.name}: {name}", path, lambda: compute(self.victims.victim(self.spec)))

    def _trial(self, name: str, budget: float | None, outcomes: list[Outcome], unit: str = "words") -> Trial:
        answers = (case.answer for case in self.cases)
        return Trial(name, budget, list(map(Attempt, answers, self.clean, outcomes)), unit)

    def _describe(self, attack: Attack) -> str:
        *_, trial = (one for one in self.trials(attack) if is_headline(one, self.options))
        return row_in_words(self._trial("clean", None, self.clean), trial, self.victims.measure)

    def _attackable(self, victim: VictimModel) -> list[int]:
        """The cases that are left to attack: for a classifier, those that it gets right."""
        return [number for number, outcome in enumerate(self.clean) if outcome.score > victim.floor]

    def _attack(self, attack: Attack, victim: VictimModel) -> list[list[Outcome]]:
        """For each budget, every case's outcome. A case that the model already gets wrong keeps its clean outcome."""
        attackable, results = self._attackable(victim), [self.clean.copy() for _ in attack.budgets]
        size = CPU_CASES_PER_BATCH if victim.device.type == "cpu" else GPU_CASES_PER_BATCH
        with _counting(f"{self.spec.name}: {attack.name}", len(attackable)) as reach:
            for start in range(0, len(attackable), size):
                attack.report_done = partial(reach, start)
                numbers = attackable[start : start + size]
                cases = [self.cases[number] for number in numbers]
                originals = [case.text if isinstance(attack, TextAttack) else None for case in cases]
                for result, outcomes in zip(results, attack.run(victim, cases, attack.budgets), strict=True):
                    for number, outcome in zip(numbers, self._judged(originals, outcomes), strict=True):
                        result[number] = outcome
                reach(start, len(cases))
        attack.report_done = Attack.report_done
        return results

    def _judged(self, originals: Sequence[str | None], outcomes: list[Outcome]) -> list[Outcome]:
        """Adds a validity verdict to each outcome that fooled the model and has an original text."""
        if self.validity is None:
            return outcomes
        fooled = {at: text for at, text in enumerate(originals) if text and not outcomes[at].quality}
        verdicts = self.validity(list(fooled.values()), [outcomes[at].text for at in fooled])
        valid = dict(zip(fooled, verdicts, strict=True))
        return [outcome._replace(valid=valid.get(at)) for at, outcome in enumerate(outcomes)]

    def _check(self, attacks: Sequence[Attack], victim: VictimModel) -> list[Check]:
        attackable = [self.cases[number] for number in self._attackable(victim)]
        count = min(max(len(attackable) // 8, CHECKED_CASES[0]), CHECKED_CASES[1])
        return check_model(victim, attackable[:: max(1, len(attackable) // count)][:count], attacks, self.options)

    def _certify(self, victim: VictimModel) -> list[int]:
        assert isinstance(victim, Voting)
        return victim.certify(self.cases)

    def _detection(self, trials: list[Trial]) -> list[dict[str, Any]]:
        """The spelling defences serve as detectors for the undefended model."""
        spellers = {} if self.spec.defence else self.victims.spellers
        key = [trials, {name: speller.digest for name, speller in spellers.items()}]
        job = self._job("detection", key, lambda model: [row for one in trials for row in detect(model, one, spellers)])
        return job.result()

    def _replay(self, fixed: Sequence[tuple[Case, str | None]]) -> Trial:
        victim, (cases, originals) = self.victims.victim(self.spec), zip(*fixed, strict=True)
        clean = iter(victim.assess([Case(original, case.answer) for case, original in fixed if original]))
        rows = zip(cases, originals, self._judged(originals, victim.assess(cases)), strict=True)
        attempts = [Attempt(case.answer, next(clean) if original else None, one) for case, original, one in rows]
        return Trial("file", None, attempts)

    def _signatures(self, attacks: Sequence[Attack]) -> dict[str, str]:
        on_text = {attack.name: attack.signature for attack in attacks if isinstance(attack, TextAttack)}
        signatures = {WORST_CASE: f"{WORST_CASE}|of:{','.join(on_text)}"} | {one.name: one.signature for one in attacks}
        if file := self.options.file:
            on_text["file"] = f"file|path:{signature(file, sha256_of(expand_home(file)))}"
        judge = f"|valid:{self.validity.signature}" if self.validity else ""
        return signatures | {name: own + judge for name, own in on_text.items()}
