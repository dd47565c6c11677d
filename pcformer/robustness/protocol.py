"""The same attacks, on the same examples, with the same budgets and seeds, for every run."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pcformer.config import expand_home
from pcformer.console import say
from pcformer.data.classification import LabelledCodec, label_key
from pcformer.errors import require
from pcformer.loading.run import load
from pcformer.model.decoder import LayerClass, PredictiveDecoderLayer
from pcformer.robustness.attacks import Attack, TextAttack
from pcformer.robustness.cases import load_cases, read_fixed_set
from pcformer.robustness.checks import check_trials
from pcformer.robustness.detection import detect
from pcformer.robustness.entrants import Entrant, counterparts, find_entrants, require_comparable
from pcformer.robustness.examination import Examination
from pcformer.robustness.hotflip import HotFlip
from pcformer.robustness.measures import MEASURES, worst_case
from pcformer.robustness.noise import Typos, WordOrder
from pcformer.robustness.options import Options
from pcformer.robustness.pgd import PGD
from pcformer.robustness.report import write_files
from pcformer.robustness.results import Findings, Results
from pcformer.robustness.search import Bugs
from pcformer.robustness.subjects import SUBJECTS, Subject
from pcformer.robustness.synonyms import Synonyms
from pcformer.robustness.transfer import Transfer
from pcformer.runs.folder import locked

ATTACKS: dict[str, type[Attack]] = {kind.name: kind for kind in (Typos, WordOrder, Bugs, Synonyms, HotFlip, PGD)}


def attack(
    runs: Sequence[str | Path],
    options: Options | None = None,
    out: str | Path | None = None,
    *,
    device: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    layer: LayerClass = PredictiveDecoderLayer,
) -> Results:
    """Attack run folders or a `compare` folder, and write the results to `out`: by default `attack/` in the first.

    `device`, `overrides` and `layer` are as in `pcformer.load`.
    """
    require(not isinstance(runs, str | Path), "Pass a list of runs, not one path.")
    entrants = find_entrants(runs)
    folder = expand_home(out or Path(runs[0]) / "attack")
    overrides = overrides or {}

    def subject_of(entrant: Entrant) -> Subject:
        return SUBJECTS[entrant.config.task](load(entrant.folder.path, device, layer, overrides))

    protocol = _Protocol(entrants, options or Options(), folder, subject_of)
    with locked(folder):
        results = Results(protocol.run(), protocol.measure, protocol.options, overrides, folder)
        write_files(results)
    return results


class _Protocol:
    def __init__(
        self, entrants: list[Entrant], options: Options, out: Path, subject_of: Callable[[Entrant], Subject]
    ) -> None:
        """Reads all input, so that a fault in any of it is found before the first attack."""
        self.entrants, self.options, self.out, self.subject_of = entrants, options, out, subject_of
        self.names = options.chosen(several_models=len({entrant.model for entrant in entrants}) > 1)
        self.sources = find_entrants([options.source]) if options.source else []
        first, everyone = entrants[0], [*entrants, *self.sources]
        for entrant in self.sources:
            require_comparable(entrant, first)
        if first.config.task == "classification":
            _require_same_classes(everyone)
        subject, self.measure = subject_of(first), MEASURES[first.config.task](first.config)
        self.cases, self.available = load_cases(subject, [one.config.model.context for one in everyone], options)
        self.fixed = read_fixed_set(options.file, subject) if options.file else []
        self.attacks = [ATTACKS[name](options) for name in self.names if name in ATTACKS]

    def run(self) -> list[Findings]:
        more = "; --limit sets how many" if len(self.cases) < self.available else ""
        say(f"Attacking {len(self.cases):,} of {self.available:,} examples with {', '.join(self.names)}{more}.")
        return [self._findings(entrant) for entrant in self.entrants]

    def _findings(self, entrant: Entrant) -> Findings:
        exam = self._examination(entrant)
        attacks = [*self.attacks, self._transfer(entrant)] if "transfer" in self.names else self.attacks
        curves = {attack: exam.trials(attack) for attack in attacks}
        trials = [trial for curve in curves.values() for trial in curve]
        on_text = [trial for attack, curve in curves.items() if isinstance(attack, TextAttack) for trial in curve]
        at_headline = [trial for trial in on_text if trial.budget == self.options.headline]
        return Findings(
            entrant,
            exam.untouched(),
            trials=[*trials, exam.replay(self.fixed)] if self.fixed else trials,
            worst=worst_case(on_text),
            checks=[*exam.checks(attacks), *check_trials(trials, self.measure)],
            detection=[row for trial in at_headline for row in detect(exam.subject, trial)],
        )

    def _transfer(self, entrant: Entrant) -> Transfer:
        on_text: list[Attack] = [attack for attack in self.attacks if isinstance(attack, TextAttack)]
        attacks, worst = on_text or [Bugs(self.options), HotFlip(self.options)], []
        for exam in map(self._examination, self.sources or counterparts(entrant, self.entrants)):
            worst += worst_case([trial for attack in attacks for trial in exam.trials(attack)])
        return Transfer(self.options, self.cases, worst)

    def _examination(self, entrant: Entrant) -> Examination:
        return Examination(entrant, self.subject_of(entrant), self.cases, self.options, self.out)


def _require_same_classes(entrants: Sequence[Entrant]) -> None:
    classes = [set(map(label_key, LabelledCodec.load(one.folder.path).labels)) for one in entrants]
    for entrant, own in zip(entrants, classes, strict=True):
        require(
            own == classes[0],
            f"{entrant.folder.path} and {entrants[0].folder.path} have different classes; attack them apart.",
        )
