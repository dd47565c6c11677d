"""`attack`: runs the same attacks on every victim, with the same examples, budgets and seeds."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pcformer.config import expand_home
from pcformer.console import progress, say
from pcformer.errors import require
from pcformer.experiments.inputs import input_files, output_folder
from pcformer.experiments.runner import Job, Runner, stop_if_any
from pcformer.loading.run import is_published
from pcformer.model.custom import find_layer
from pcformer.model.decoder import LayerClass, PredictiveDecoderLayer
from pcformer.report.results import FIGURES
from pcformer.robustness.attacks import Attack, TextAttack, Transfer, Trial, worst_case
from pcformer.robustness.downloads import MissingResource
from pcformer.robustness.evaluation import STORED_RESULTS, VictimEvaluation
from pcformer.robustness.gradients import HotFlip
from pcformer.robustness.options import PATH_OPTIONS, Options
from pcformer.robustness.recipes import Bugs
from pcformer.robustness.registry import ATTACKS
from pcformer.robustness.report import FILES, SUMMARY, write_files
from pcformer.robustness.resources import Validity
from pcformer.robustness.results import NotRun, Results
from pcformer.robustness.victim_set import VictimSet, VictimSpec, counterparts, find_victims
from pcformer.robustness.victims.base import VictimModel, WhiteBoxVictim
from pcformer.robustness.victims.classification import ClassifierVictim
from pcformer.robustness.victims.external import FunctionVictim, Probabilities
from pcformer.robustness.wordnet import WordNet
from pcformer.robustness.words import WordSpans
from pcformer.runs.files import claim_outputs
from pcformer.runs.folder import locked

OUT_WITHOUT_RUN = Path("runs/attack")
WITH_HELPER_MODELS = {"textbugger", "textfooler", "bertattack"}
SMALL_MODEL = 3_000_000
"""Up to this many parameters, charmer is among the default attacks. It makes over 1,000 queries for each text."""


def attack(
    runs: Sequence[str | Path | Probabilities | FunctionVictim],
    options: Options | None = None,
    out: str | Path | None = None,
    *,
    device: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    layer: LayerClass | str | Sequence[LayerClass | str] | None = PredictiveDecoderLayer,
    on_verdict: Callable[[Results], None] | None = None,
) -> Results:
    """Attack runs, checkpoints, a `compare` folder, published classifiers, or functions from texts to probabilities.

    The results go to `out`: by default `attack/` in the first run named, or else `runs/attack`. `device`, `overrides`
    and `layer` are as in `pcformer.load`; of several layers, each run takes its own. `on_verdict` is called with the
    results as soon as the attacks have finished, before the checks.
    """
    require(isinstance(runs, list | tuple), "Pass a list of runs, not one path.")
    specs = find_victims(runs)
    own = (output_folder(one, "attack") for one in runs if isinstance(one, str | Path) and not is_published(one))
    folder = expand_home(out or next(own, OUT_WITHOUT_RUN))
    named: Any = layer if isinstance(layer, list | tuple) else [layer]
    layers = list(map(find_layer, named))
    options, overrides = options or Options(), overrides or {}
    protocol = _AttackRun(VictimSet(specs, options, device, layers, overrides), folder)
    inputs = input_files(protocol.victims.examples.config.data, *(getattr(options, name) for name in PATH_OPTIONS))
    with locked(folder):
        is_ours = (folder / STORED_RESULTS).is_dir() and (folder / SUMMARY).exists()
        claim_outputs(folder, [*FILES, FIGURES], inputs, adopt=is_ours)
        results = protocol.run(overrides, on_verdict)
        write_files(results)
    return results


class _AttackRun:
    def __init__(self, victims: VictimSet, folder: Path) -> None:
        """Reads all input, so that a fault in any of it is found before the first attack."""
        self.victims, self.options, self.folder, self.caveats = victims, victims.options, folder, list[str]()
        first, info = victims.victim(victims.specs[0]), victims.info.values()
        self.defended = any(one.defended for one in info)
        self.not_run, small = list[NotRun](), all(one.parameters <= SMALL_MODEL for one in info)
        self.names = self.options.chosen(len({spec.model for spec in victims.specs}) > 1, self.defended, small)
        with_helpers = bool(self.options.protocol or WITH_HELPER_MODELS & set(self.names))
        self.cases, self.available = victims.examples.cases(first, [one.context for one in info], with_helpers)
        self.fixed = victims.examples.fixed_set(self.options.file, first) if self.options.file else []
        self.attacks, validity = list(self._attacks()), self._validity(first)
        for user in [*self.attacks, validity]:
            for helper in user.models if user else ():
                helper.model.to(first.device)
        self.possible = {spec: self._possible(spec) for spec in victims.info}
        self.evaluations = {one: VictimEvaluation(one, victims, self.cases, validity, folder) for one in victims.info}

    def run(self, overrides: Mapping[str, Any], on_verdict: Callable[[Results], None] | None) -> Results:
        specs, evaluations, transfers = self.victims.specs, self.evaluations, "transfer" in self.names
        more = "; --limit sets how many" if len(self.cases) < self.available else ""
        say(f"Attacking {len(self.cases):,} of {self.available:,} examples with {', '.join(self.names)}{more}.")
        if not (self.options.attacks or self.options.protocol or "charmer" in self.names):
            say("charmer is a default only for small models, since it is slow; --edits 1 adds it.")
        attacks = {spec: self.possible[spec] for spec in specs}
        sources = {spec: self._transfer_sources(spec) for spec in self.victims.sources or specs if transfers}
        with Runner() as runner:

            def run(stage: str, jobs: Iterable[Job]) -> None:
                runner.run(stage, jobs)
                stop_if_any(runner.failures)

            work = [*attacks.items(), *sources.items()]
            run("attacks", (evaluations[spec].attack_job(attack) for spec, own in work for attack in own))
            if transfers:
                attacks = {spec: [*own, self._transfer(spec)] for spec, own in attacks.items()}
                run("transfer", (evaluations[spec].attack_job(own[-1]) for spec, own in attacks.items()))
            runs = [evaluations[spec].results(own, self.fixed) for spec, own in attacks.items()]
            task, measure = self.victims.examples.config.task, self.victims.measure
            caveats = [*self.caveats, *self._gaps()]
            results = Results(runs, task, measure, self.options, overrides, self.folder, caveats, self.not_run)
            if on_verdict:
                on_verdict(results)
            if self.options.skip_checks:
                return results
            checks = (evaluations[spec].checks_job(own) for spec, own in attacks.items())
            run("checks (--skip_checks skips them)", checks)
        checked = []
        with progress("detecting attacks", len(runs)) as advance:
            for one in runs:
                checked.append(evaluations[one.victim].with_checks(one, attacks[one.victim]))
                advance(1)
        return replace(results, runs=checked)

    def _attacks(self) -> Iterator[Attack]:
        """A default attack that lacks a resource is left out, unless that leaves none."""
        names, left_out = [name for name in self.names if name in ATTACKS], defaultdict[str, list[str]](list)
        for name in names:
            try:
                yield ATTACKS[name](self.options)
            except MissingResource as missing:
                self.names.remove(name)
                if self.options.attacks or not set(names) & set(self.names):
                    raise
                self.not_run.append(NotRun(name, None, missing.reason))
                left_out[str(missing)].append(name)
                say(f"{name} is left out, since {missing.reason}.")
        self.caveats += (f"The worst case lacks {' and '.join(own)}. {why}" for why, own in left_out.items())

    def _validity(self, victim: VictimModel) -> Validity | None:
        if not self.options.entailment:
            return None
        if not isinstance(victim, ClassifierVictim):
            self.caveats.append("Validity was not judged: only an attack on a classifier succeeds or fails.")
            return None
        try:
            validity = Validity(self.options.entailment, None)
        except MissingResource as missing:
            if not self.options.protocol:
                raise
            self.caveats.append(f"Validity was not judged. {missing}")
            return None
        try:
            return Validity(self.options.entailment, WordNet(self.options.nltk_data))
        except MissingResource as missing:
            self.caveats.append(f"Validity was judged without antonyms. {missing}")
            return validity

    def _possible(self, spec: VictimSpec) -> list[Attack]:
        """The attacks that can be run on this victim."""
        victim = self.victims.victim(spec)
        victim.scores(self.cases[:1])  # Refuses now a function that gives no probabilities.
        if isinstance(victim, WhiteBoxVictim) and victim.context:
            cut = sum(len(text) >= victim.context for text, _ in victim.encode(self.cases))
            if cut:
                self.caveats.append(f"{spec.name} reads {victim.context:,} tokens; {cut:,} texts are cut there.")
        possible = []
        for attack in self.attacks:
            if why := attack.why_unsupported(victim):
                self.caveats.append(f"{attack.name} was not run on {spec.name}, since {why}.")
                if (gap := NotRun(attack.name, spec.model, why)) not in self.not_run:
                    self.not_run.append(gap)
            else:
                possible.append(attack)
        return possible

    def _transfer_sources(self, spec: VictimSpec) -> list[Attack]:
        """The attacks on this victim whose texts are replayed on others."""
        on_text: list[Attack] = [attack for attack in self.possible[spec] if isinstance(attack, TextAttack)]
        return on_text or ([Bugs(self.options), HotFlip(self.options)] if spec.config else [Bugs(self.options)])

    def _transfer(self, spec: VictimSpec) -> Transfer:
        worst: list[Trial] = []
        for other in self.victims.sources or counterparts(spec, self.victims.specs):
            trials = [trial for one in self._transfer_sources(other) for trial in self.evaluations[other].trials(one)]
            worst += worst_case(trials, self.options.shares)
        return Transfer(self.options, self.cases, worst)

    def _gaps(self) -> Iterator[str]:
        """Warnings about what the results do not cover."""
        options = self.options
        if unused := options.unused(self.names, self.victims.examples.paired):
            yield f"Nothing that was run reads {', '.join(unused)}; see --attacks and --defences."
        if not any(isinstance(attack, TextAttack) for attack in self.attacks):
            return
        if self.defended and {"adaptive", "charmer"}.isdisjoint(self.names):
            yield "No adaptive attack was run, so a defence may look stronger than it is; add adaptive to --attacks."
        share, round_up = options.headline, bool(options.protocol)
        spared = sum(not WordSpans(case.text).max_edits(share, round_up) for case in self.cases)
        if share and spared and any(attack.unit == "words" for attack in self.attacks):
            yield (
                f"{spared:,} of {len(self.cases):,} texts are too short for one changed word at budget {share:g}."
                + ("" if round_up else " A budget is rounded down; --protocol textdefender rounds up.")
            )
