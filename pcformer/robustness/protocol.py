"""The same attacks, on the same examples, with the same budgets and seeds, for every victim."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pcformer
from pcformer.config import expand_home
from pcformer.console import progress, say
from pcformer.data.cache import digest_of
from pcformer.errors import require
from pcformer.experiments.runner import Job, Runner, stop_if_any
from pcformer.loading.run import is_published
from pcformer.model.custom import find_layer
from pcformer.model.decoder import LayerClass, PredictiveDecoderLayer
from pcformer.robustness.attacks import WORST_CASE, Attack, TextAttack, Transfer, Trial, Typos, WordOrder, worst_case
from pcformer.robustness.checks import Check, check_model, check_trials
from pcformer.robustness.defences import Voting
from pcformer.robustness.detection import detect
from pcformer.robustness.gradients import PGD, HotFlip
from pcformer.robustness.lineup import Lineup, VictimSpec, find_victims
from pcformer.robustness.options import Options
from pcformer.robustness.recipes import PWWS, Adaptive, BertAttack, Bugs, DeepWordBug, Synonyms, TextBugger, TextFooler
from pcformer.robustness.report import write_files
from pcformer.robustness.resources import MissingResource, Validity, WordNet
from pcformer.robustness.results import Findings, Results
from pcformer.robustness.victims import FunctionVictim, Probabilities
from pcformer.robustness.words import Words
from pcformer.runs.files import read_json, write_json
from pcformer.runs.folder import locked
from pcformer.tasks.victim import Attempt, Case, Outcome, VictimModel
from pcformer.tasks.victims import ClassifierVictim

_RECIPES = TextFooler, PWWS, BertAttack, TextBugger, DeepWordBug
ATTACKS: dict[str, type[Attack]] = {
    kind.name: kind for kind in (Typos, WordOrder, Bugs, Synonyms, *_RECIPES, Adaptive, HotFlip, PGD)
}

CASES_AT_ONCE = {"cpu": 128}
ACCELERATOR_CASES_AT_ONCE = 1024
CHECKED_CASES = 20, 100
"""The checks take an eighth of the cases, within these limits."""
OUT_WITHOUT_RUN = Path("runs/attack")


def attack(
    runs: Sequence[str | Path | Probabilities | FunctionVictim],
    options: Options | None = None,
    out: str | Path | None = None,
    *,
    device: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    layer: LayerClass | str | Sequence[LayerClass | str] | None = PredictiveDecoderLayer,
) -> Results:
    """Attack run folders, a `compare` folder, published classifiers, or functions from texts to probabilities.

    The results go to `out`: by default `attack/` in the first run named, or else `runs/attack`. `device`, `overrides`
    and `layer` are as in `pcformer.load`; of several layers, each run takes its own.
    """
    require(isinstance(runs, list | tuple), "Pass a list of runs, not one path.")
    specs = find_victims(runs)
    own = (Path(one) / "attack" for one in runs if isinstance(one, str | Path) and not is_published(one))
    folder = expand_home(out or next(own, OUT_WITHOUT_RUN))
    layers = list(map(find_layer, layer if isinstance(layer, list | tuple) else [layer]))
    options, overrides = options or Options(), overrides or {}
    evaluation = _Evaluation(Lineup(specs, options, device, layers, overrides), options, folder)
    with locked(folder):
        results = evaluation.run(overrides)
        write_files(results)
    return results


@dataclass(frozen=True)
class _KeptJob(Job):
    """Work on one victim, whose result is kept as JSON under a name that all its inputs decide."""

    title: str
    path: Path
    compute: Callable[[], Any]

    @property
    def name(self) -> str:
        return self.title

    def is_done(self) -> bool:
        return self.path.is_file()

    def work(self) -> None:
        write_json(self.path, self.compute())


class _Evaluation:
    def __init__(self, lineup: Lineup, options: Options, folder: Path) -> None:
        """Reads all input, so that a fault in any of it is found before the first attack."""
        self.lineup, self.options, self.folder, self.caveats = lineup, options, folder, list[str]()
        self.specs, first, facts = lineup.specs, lineup.victim(lineup.specs[0]), lineup.facts.values()
        self.measure, self.defended = first.measure, any(one.defended for one in facts)
        self.cases, self.available = lineup.examples.cases(first, [one.context for one in facts])
        self.fixed = lineup.examples.fixed_set(options.file, first) if options.file else []
        self.names = options.chosen(len({spec.model for spec in self.specs}) > 1, self.defended)
        self.attacks, self.validity = list(self._attacks()), self._validity(first)
        for user in filter(None, [*self.attacks, self.validity]):
            for helper in user.models:
                helper.model.to(first.device)
        self.obstacles: dict[tuple[VictimSpec, str], str] = {}
        for spec in lineup.facts:
            victim = lineup.victim(spec)
            victim.scores(self.cases[:1])  # Refuses now a function that gives no probabilities.
            self.obstacles |= {(spec, one.name): why for one in self.attacks if (why := one.obstacle(victim))}

    def run(self, overrides: Mapping[str, Any]) -> Results:
        more = "; --limit sets how many" if len(self.cases) < self.available else ""
        say(f"Attacking {len(self.cases):,} of {self.available:,} examples with {', '.join(self.names)}{more}.")
        work = [(spec, self._possible(spec, self.attacks)) for spec in self.specs]
        if "transfer" in self.names:
            work += [(spec, self._lenders(spec)) for spec in self.lineup.sources or self.specs]
        with Runner() as runner:
            runner.run("attacks", [self._attack_job(spec, attack) for spec, attacks in work for attack in attacks])
            stop_if_any(runner.failures)
            attacks = {spec: [*self._possible(spec, self.attacks), *self._transfer(spec)] for spec in self.specs}
            runner.run("checks", [job for spec in self.specs for job in self._later_jobs(spec, attacks[spec])])
            stop_if_any(runner.failures)
        findings = [self._findings(spec, attacks[spec]) for spec in self.specs]
        task, caveats = self.lineup.examples.config.task, [*self.caveats, *self._gaps()]
        return Results(findings, task, self.measure, self.options, overrides, self.folder, caveats)

    def _attacks(self) -> Iterator[Attack]:
        for name in filter(ATTACKS.__contains__, tuple(self.names)):
            try:
                yield ATTACKS[name](self.options)
            except MissingResource as missing:
                if self.options.attacks:
                    raise
                self.names.remove(name)
                self.caveats.append(f"{name} was not run, so the worst case lacks it. {missing}")
                say(self.caveats[-1])

    def _validity(self, victim: VictimModel) -> Validity | None:
        if not self.options.entailment:
            return None
        if not isinstance(victim, ClassifierVictim):
            self.caveats.append("Validity was not judged: only an attack on a classifier succeeds or fails.")
            return None
        try:
            return Validity(self.options.entailment, WordNet(self.options.nltk_data))
        except MissingResource as missing:
            self.caveats.append(f"Validity was judged without antonyms. {missing}")
            return Validity(self.options.entailment, None)

    def _possible(self, spec: VictimSpec, attacks: Sequence[Attack]) -> list[Attack]:
        return [attack for attack in attacks if (spec, attack.name) not in self.obstacles]

    def _lenders(self, spec: VictimSpec) -> list[Attack]:
        """The attacks on this victim whose texts are replayed on others."""
        on_text = [attack for attack in self._possible(spec, self.attacks) if isinstance(attack, TextAttack)]
        return [*on_text] or [Bugs(self.options), *[HotFlip(self.options)] * bool(spec.config)]

    def _transfer(self, spec: VictimSpec) -> list[Attack]:
        if "transfer" not in self.names:
            return []
        others = self.lineup.counterparts(spec)
        found = ([trial for attack in self._lenders(one) for trial in self._trials(one, attack)] for one in others)
        return [Transfer(self.options, self.cases, [trial for trials in found for trial in worst_case(trials)])]

    def _job(self, spec: VictimSpec, name: str, key: Any, compute: Callable[[VictimModel], Any]) -> _KeptJob:
        victim = [pcformer.__version__, self.lineup.facts[spec].digest, self.lineup.labels.get(spec.undefended or spec)]
        rules = [self.options.seed, self.options.protocol, self.options.sides]
        path = self.folder / "finished" / f"{name}-{digest_of([victim, self.cases, rules, key])[:24]}.json"
        return _KeptJob(f"{spec.name}: {name}", path, lambda: compute(self.lineup.victim(spec)))

    def _kept(self, job: _KeptJob) -> Any:
        """For work that takes one pass over the cases, and is not worth a line of its own."""
        if not job.is_done():
            job.work()
        return read_json(job.path)

    def _clean(self, spec: VictimSpec) -> list[Outcome]:
        return [Outcome(*row) for row in self._kept(self._job(spec, "clean", None, lambda one: one.assess(self.cases)))]

    def _standing(self, spec: VictimSpec, victim: VictimModel) -> dict[int, Case]:
        """The cases that are left to attack: for a classifier, those that it gets right."""
        return {at: self.cases[at] for at, outcome in enumerate(self._clean(spec)) if outcome.score > victim.floor}

    def _attack_job(self, spec: VictimSpec, attack: Attack) -> _KeptJob:
        key = [attack.budgets, attack.identity, self.validity and self.validity.name]
        return self._job(spec, attack.name, key, partial(self._run_attack, spec, attack))

    def _run_attack(self, spec: VictimSpec, attack: Attack, victim: VictimModel) -> list[list[Outcome]]:
        """For each budget, every case's outcome. One that was lost already keeps its clean outcome."""
        clean, standing = self._clean(spec), list(self._standing(spec, victim))
        results, size = (
            [clean.copy() for _ in attack.budgets],
            CASES_AT_ONCE.get(victim.device.type, ACCELERATOR_CASES_AT_ONCE),
        )
        with progress(attack.name, len(standing)) as advance:
            for start in range(0, len(standing), size):
                numbers = standing[start : start + size]
                cases = [self.cases[number] for number in numbers]
                for result, outcomes in zip(results, attack.run(victim, cases, attack.budgets), strict=True):
                    judged = (
                        self._judged([case.text for case in cases], outcomes)
                        if isinstance(attack, TextAttack)
                        else outcomes
                    )
                    for number, outcome in zip(numbers, judged, strict=True):
                        result[number] = outcome
                advance(len(cases))
        return results

    def _judged(self, originals: Sequence[str | None], outcomes: list[Outcome]) -> list[Outcome]:
        """With the validity of each text that fooled the model."""
        if self.validity is None:
            return outcomes
        fooled = {at: text for at, text in enumerate(originals) if text and not outcomes[at].quality}
        verdicts = dict(
            zip(fooled, self.validity(list(fooled.values()), [outcomes[at].text for at in fooled]), strict=True)
        )
        return [outcome._replace(valid=verdicts.get(at)) for at, outcome in enumerate(outcomes)]

    def _trials(self, spec: VictimSpec, attack: Attack) -> list[Trial]:
        answers, clean = [case.answer for case in self.cases], self._clean(spec)
        results = zip(attack.budgets, read_json(self._attack_job(spec, attack).path), strict=True)
        return [
            Trial(attack.name, budget, list(map(Attempt, answers, clean, map(Outcome._make, rows))))
            for budget, rows in results
        ]

    def _later_jobs(self, spec: VictimSpec, attacks: Sequence[Attack]) -> list[_KeptJob]:
        """Those that need the other attacks' results: transfer, and last the checks."""
        options = self.options

        def checks(victim: VictimModel) -> list[Check]:
            standing = list(self._standing(spec, victim).values())
            count = min(max(len(standing) // 8, CHECKED_CASES[0]), CHECKED_CASES[1])
            return check_model(victim, standing[:: max(1, len(standing) // count)][:count], attacks, options)

        key = [options.radii, options.steps, options.restarts, [attack.name for attack in attacks]]
        replays = [self._attack_job(spec, attack) for attack in attacks if isinstance(attack, Transfer)]
        return [*replays, self._job(spec, "checks", key, checks)]

    def _findings(self, spec: VictimSpec, attacks: Sequence[Attack]) -> Findings:
        curves = {attack: self._trials(spec, attack) for attack in attacks}
        trials = [trial for curve in curves.values() for trial in curve]
        on_text = [trial for attack, curve in curves.items() if isinstance(attack, TextAttack) for trial in curve]
        at_headline = [trial for trial in on_text if trial.budget == self.options.headline]
        readers = {} if spec.defence else self.lineup.defences.readers
        key = [at_headline, {name: reader.digest for name, reader in readers.items()}]
        detection = self._job(
            spec, "detection", key, lambda one: [row for trial in at_headline for row in detect(one, trial, readers)]
        )
        certified = self._job(
            spec, "certified", None, lambda one: one.certify(self.cases) if isinstance(one, Voting) else []
        )
        judge = f"|valid:{self.validity.name}" if self.validity else ""
        signatures = {attack.name: attack.signature + judge * isinstance(attack, TextAttack) for attack in attacks}
        signatures[WORST_CASE] = f"{WORST_CASE}|of:{','.join(dict.fromkeys(trial.name for trial in on_text))}"
        clean = [Attempt(case.answer, one, one) for case, one in zip(self.cases, self._clean(spec), strict=True)]
        checks = map(Check._make, read_json(self._later_jobs(spec, attacks)[-1].path))
        return Findings(
            spec,
            Trial("clean", None, clean),
            trials=[*trials, self._replay(self.lineup.victim(spec))] if self.fixed else trials,
            worst=worst_case(on_text),
            signatures=signatures
            | ({"file": f"file|path:{Path(self.options.file).name}{judge}"} if self.options.file else {}),
            checks=[*checks, *check_trials(trials, self.measure)],
            detection=self._kept(detection),
            certified=self._kept(certified) if spec.defence == "voting" else [],
        )

    def _replay(self, victim: VictimModel) -> Trial:
        cases, originals = zip(*self.fixed, strict=True)
        attacked = self._judged(originals, victim.assess(cases))
        clean = iter(victim.assess([Case(original, case.answer) for case, original in self.fixed if original]))
        rows = zip(cases, originals, attacked, strict=True)
        return Trial(
            "file", None, [Attempt(case.answer, next(clean) if text else None, one) for case, text, one in rows]
        )

    def _gaps(self) -> Iterator[str]:
        """What the figures do not cover."""
        for (spec, name), reason in self.obstacles.items():
            yield f"{name} was not run on {spec.name}, since {reason}."
        on_text = [attack for attack in self.attacks if isinstance(attack, TextAttack)]
        if self.defended and on_text and "adaptive" not in self.names:
            yield "A defence met no attack that knows it, so its figures may flatter it; add adaptive to --attacks."
        texts, round_up = [Words(case.text) for case in self.cases], bool(self.options.protocol)
        spared = {
            share: sum(not words.allowance(share, round_up) for words in texts)
            for share in self.options.shares
            if share
        }
        if on_text and any(spared.values()):
            counts = ", ".join(f"{count:,} at budget {share:g}" for share, count in spared.items() if count)
            cure = "" if round_up else " A budget is rounded down; --protocol textdefender rounds up."
            yield f"Of {len(texts):,} texts, some are too short for one edit: {counts}.{cure}"
