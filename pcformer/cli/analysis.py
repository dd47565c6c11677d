"""Ask how far a model can be trusted: under attack, on unseen data, and on new tasks."""

import sys
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from pcformer.cli.command import Measures, OnDevice, ReadsConfig, TakesLayer, flag, require_model
from pcformer.config import expand_home
from pcformer.console import mention, printable, warn
from pcformer.errors import require
from pcformer.experiments.compare import is_comparison
from pcformer.experiments.inputs import output_folder
from pcformer.report.results import REPORT, Results
from pcformer.robustness.options import NO_DATA, Options
from pcformer.theory.options import META_MODEL, BoundOptions, MetaOptions

if TYPE_CHECKING:
    from pcformer.robustness.results import Results as AttackResults

_SETTINGS_OF_A_RUN = ("data.", "model.drift.", "seed", "task")
_SETTINGS_OF_FAMILY = {"linear": ("seed",), "chains": ("seed", "model."), "groups": ("seed", "model.", "task", "data.")}


@dataclass
class AttackCommand(TakesLayer, OnDevice, Measures):
    """Measure how a model stands up to typos, swapped words and other adversarial input."""

    takes = Options
    settings = "task", "model.drift.", "data."
    either = "data", "split"
    uses = (
        "runs/reviews runs/reviews-plain",
        "runs/reviews --attacks typos,deepwordbug --defences spelling --limit 100",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english --data dev.tsv",
    )
    headings: ClassVar = {
        "what an attack may do": "budgets headline edits sides radii queries candidates places slips steps restarts",
        "the resources of attacks": "misspellings synonyms masked_model vectors neighbours nltk_data source file",
        "whether an attack keeps the meaning": "encoder similarity entailment",
        "defences": "defences lexicon prior precision copies keep",
    }

    runs: Sequence[str] = flag(nargs="+", type=str, metavar="RUN")
    """run folders, Lightning checkpoints, a `compare` folder, or published classifiers by their hub names or folders"""
    _: KW_ONLY
    out: Path | None = flag(None, metavar="FOLDER")
    """for the results (default: attack/ in the first run, or else runs/attack)"""

    def check(self) -> None:
        for run in self.runs:
            if not is_comparison(run):
                require_model(run)
        has_data = self.options.get("data") or self.options.get("source") or self.overrides.get("data.hub")
        require(has_data or any(expand_home(run).exists() for run in self.runs), NO_DATA)

    def execute(self) -> None:
        for key in "attacks", "defences":
            self.options[key] = [name.lower() for name in self.options.get(key, ())]
        options, layers = Options(**self.options, typed=list(self.options)), self.layer and self.layer.split(",")
        self.warn_of_unread_splits(options.data, options.split)

        from pcformer.robustness import attack

        loading: dict[str, Any] = {"device": self.device, "overrides": self.overrides, "layer": layers}
        results = attack(self.runs, options, self.out, **loading, on_verdict=None if self.json else print_verdict)
        self.show(results.summary, [], details_of_attacks(results), results.summary["warnings"])


def print_verdict(results: "AttackResults") -> None:
    """The verdict, and then the table for a paper."""
    from pcformer.robustness import report, tables

    print(printable("\n".join(tables.verdicts(results))))
    for table in report.tables(results):
        print()
        table.show()
    sys.stdout.flush()


def details_of_attacks(results: "AttackResults") -> list[str]:
    from pcformer.robustness import report

    return [
        *report.notes(results),
        "",
        f"Report: {results.folder / report.PAGE}",
        f"LaTeX: {results.folder / report.LATEX}",
    ]


@dataclass
class BoundCommand(TakesLayer, ReadsConfig, OnDevice, Measures):
    """Certify a model's risk on unseen data with a PAC-Bayes bound."""

    takes = BoundOptions
    uses = (
        "runs/mine --data unseen.txt",
        "--task classification --data.train reviews.tsv --out runs/bound",
    )

    run: Path | None = flag(None, nargs="?", metavar="RUN")
    """a run to certify, instead of a config"""
    _: KW_ONLY
    data: str | None = flag(None, metavar="PATH")
    """data that the run has never seen (default: its test split)"""
    out: Path | None = flag(None, metavar="FOLDER")
    """for the results (default: RUN/bound, or runs/bound)"""

    def execute(self) -> None:
        options, out = BoundOptions(**self.options), self.out or output_folder(self.run or Path("runs"), "bound")
        if self.run is None:
            require(self.data is None, "--data goes with a RUN. From a config, data.train is split in two.")
            config = self.read_config()
        else:
            require(not (self.config or self.print_config), "Give either a RUN or --config, not both.")
            require("prior_share" not in self.options, "--prior_share applies to a config; a run is its own prior.")
            for key in self.overrides:
                allowed = key.startswith(_SETTINGS_OF_A_RUN)
                require(allowed, f"--{key} cannot be changed in a run that is already trained.")
            if self.data and self.overrides.get("data.test"):
                warn("data.test has no effect, since --data is read instead.")

        from pcformer.model.custom import find_layer
        from pcformer.theory.certificates import certify, certify_run
        from pcformer.theory.report import certificate_report

        layer = find_layer(self.layer)
        if self.run is None:
            result = certify(config, out, options, self.device, layer)
        else:
            result = certify_run(self.run, self.data, out, options, self.device, self.overrides, layer)
        if "block_size" in self.options and (unit := result["data"]["unit"]) != "block":
            mention(f"Warning: --block_size has no effect, since the unit is the {unit}.")
        _show_bounds(self, result, certificate_report(result), out)


@dataclass(kw_only=True)
class MetaCommand(ReadsConfig, OnDevice, Measures):
    """Meta-learn, and bound the risk on tasks that have shifted."""

    takes = MetaOptions
    settings = _SETTINGS_OF_FAMILY["groups"]
    uses = (
        "",
        "--family groups --task classification --data.train reviews.csv --group_column product --tv 0.05",
    )

    out: Path = flag(Path("runs/meta"), metavar="FOLDER")
    """for the results"""

    def execute(self) -> None:
        options = MetaOptions(**self.options)
        grouped = options.family == "groups"
        require(grouped or "group_column" not in self.options, "--group_column needs --family groups.")
        for key in self.overrides:
            allowed = key.startswith(_SETTINGS_OF_FAMILY[options.family])
            require(allowed, f"--{key} does not apply to --family {options.family}.")
        if self.config is None:
            self.overrides = META_MODEL | self.overrides
        config = self.read_config()

        from pcformer.theory.meta import meta_learn
        from pcformer.theory.report import meta_report

        result = meta_learn(self.out, options, config, self.device)
        _show_bounds(self, result, meta_report(result), self.out)


def _show_bounds(command: Measures, result: Results, report: Any, out: Path) -> None:
    """The bounds come last, where a terminal leaves them in view."""
    notes = [*report.assumptions, "", f"Report: {out / REPORT}"]
    command.show(result, [*report.details, report.bounds], notes, report.warnings)
