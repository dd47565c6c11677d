"""Train many models, and say which is better."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from pcformer.cli.analysis import details_of_attacks, print_verdict
from pcformer.cli.command import Measures, ReadsConfig, TakesLayer, Trains, flag
from pcformer.config import Config, load_config
from pcformer.console import printable, warn
from pcformer.errors import require
from pcformer.experiments import compare, sweep
from pcformer.experiments.experiment import Experiment
from pcformer.experiments.runner import stop_if_any
from pcformer.experiments.sizes import ComparisonBySize
from pcformer.experiments.variants import BUILT_IN, LORA, read_changes, read_variants
from pcformer.report.results import REPORT, Results
from pcformer.robustness.options import Options
from pcformer.runs.files import require_not_input
from pcformer.theory import probes
from pcformer.theory.probes.catalogue import find_tasks
from pcformer.theory.probes.plan import DEFAULT_SETTINGS, PRESETS


@dataclass(kw_only=True)
class _RunsJobs(Trains, Measures):
    workers: int = 1
    """jobs side by side, over the cores or GPUs"""


@dataclass(kw_only=True)
class _RunsExperiment(TakesLayer, ReadsConfig, _RunsJobs):
    metric: str | None = flag(None, metavar="NAME")
    """the validation metric to choose by (default: loss, bleu, accuracy or mse)"""
    job: int | None = flag(None, metavar="I")
    """do only this job, as one task of a SLURM array"""
    list_jobs: bool = False
    """print the job numbers of each stage and stop"""

    def read_config(self) -> Config:
        if self.overrides.get("out") == Config.out:  # The library takes this value for "not given".
            self.overrides["out"] = f"./{Config.out}"
        return super().read_config()

    def _require_no_input_is_replaced(self, experiment: Experiment) -> None:
        for name in experiment.outputs:  # As in `sweep --config OUT/best.yaml --out OUT`.
            require_not_input(experiment.folder / name, [self.config])

    def dispatch(self, experiment: Experiment) -> None:
        self._require_no_input_is_replaced(experiment)
        if self.list_jobs:
            table = experiment.job_table()
            self.show({"stages": table.records()}, [table])
        elif self.job is not None:
            self.show_metrics(experiment.run_job(self.job).record(experiment.metric))
            stop_if_any(experiment.failures)
        else:
            self.run_all(experiment)

    def run_all(self, experiment: Experiment | ComparisonBySize) -> None:
        from pcformer.experiments.report import tables, verdicts

        results = experiment.run(self.workers)
        notes = [*verdicts(results), f"Report: {experiment.folder / REPORT}"]
        self.show(results, tables(results), notes, results["warnings"])
        stop_if_any(experiment.failures)


@dataclass(kw_only=True)
class CompareCommand(_RunsExperiment):
    """Train the predictive model and parameter-matched baselines, and say which is better."""

    headings: ClassVar = {"robustness": "attack attacks protocol limit edits skip_checks"}
    uses = (
        "--data.train corpus.txt --out runs/twins",
        "--config sst2 --attack --out runs/verdict",
        "--data.train corpus.txt --variants predictive,strong --seeds 5 --workers 4 --out runs/strong",
        "--data.train corpus.txt --variants pc,backprop --out runs/rules",
    )

    variants: str = flag(
        ",".join(compare.VARIANTS),
        metavar="KINDS_OR_FILE",
        help=f"some of {','.join([*BUILT_IN, LORA])} and layers as module:Class, or a YAML file that maps names to "
        "settings (default: predictive,plain)",
    )
    baseline: str | None = flag(None, metavar="NAME")
    """what to compare with (default: strong, plain, backprop, or else the last)"""
    rates: Sequence[float] = compare.RATES
    """multiples of train.lr to try for each variant; 1 means no tuning"""
    extend: int | None = None
    """how many learning rates may be added while the best is the lowest or the highest (default: 3)"""
    sizes: str | None = flag(None, metavar="FILE")
    """a YAML file that maps names to settings: compare at each, and plot the gain against size"""
    equal_time: bool = False
    """also train the faster variants for as long as the slowest took"""
    seeds: int = compare.SEEDS
    """how many seeds, from --seed on"""
    attack: bool = False
    """then attack every seed, and say which is more robust; `pcformer attack OUT` has further options"""
    attacks: Sequence[str] = ()
    """which attacks, as for `pcformer attack` (default: the standard ones)"""
    protocol: Literal["textdefender"] | None = None
    """TextDefender's attacks and budgets, which papers use"""
    limit: int | None = None
    """attack a sample of this many validation examples (default: about two minutes' worth a run)"""
    edits: Sequence[int] = ()
    """how many characters charmer may insert, delete or replace (default: 1)"""
    skip_checks: bool = False
    """stop at the verdict on robustness, without the sanity checks"""

    def execute(self) -> None:
        attack_options = self._attack_options()
        config, variants = self.read_config(), read_variants(self.variants)
        names = "seeds", "rates", "baseline", "metric", "equal_time", "layer", "extend"
        options = {name: getattr(self, name) for name in names}
        if attack_options:
            self._compare_under_attack(compare.Comparison(config, variants, **options), attack_options)
        elif self.sizes is None:
            self.dispatch(compare.Comparison(config, variants, **options))
        else:
            cure = "Run each size by itself into OUT/NAME; then this command joins them."
            require(self.job is None and not self.list_jobs, f"--sizes has no job numbers. {cure}")
            self.run_all(ComparisonBySize(config, read_changes(self.sizes), variants, **options))

    def _attack_options(self) -> Options | None:
        """None unless this command is to attack. The jobs of an array only train, and the last command attacks."""
        names = "protocol", "limit", "edits", "skip_checks"
        given = {name: getattr(self, name) for name in names if getattr(self, name) != getattr(CompareCommand, name)}
        if not (self.attack or self.attacks):
            require(not given, f"--{next(iter(given), '')} goes with --attack.")
            return None
        require(self.sizes is None, "--attack does not go with --sizes; afterwards, run `pcformer attack OUT/NAME`.")
        options = Options(attacks=[name.lower() for name in self.attacks], **given, typed=list(given))
        return options if self.job is None and not self.list_jobs else None

    def _compare_under_attack(self, comparison: compare.Comparison, options: Options) -> None:
        from pcformer.experiments.report import verdicts
        from pcformer.robustness import compare_under_attack

        def print_comparison(results: Results) -> None:
            print(printable("\n".join(verdicts(results))), end="\n\n", flush=True)

        self._require_no_input_is_replaced(comparison)
        printing: dict[str, Any] = {} if self.json else {"on_trained": print_comparison, "on_verdict": print_verdict}
        trained, attacked = compare_under_attack(comparison, options, self.workers, **printing)
        notes = [*details_of_attacks(attacked), f"Report on training: {comparison.folder / REPORT}"]
        warnings = [*trained["warnings"], *attacked.summary["warnings"]]
        self.show(trained | {"robustness": attacked.summary}, [], notes, warnings)
        stop_if_any(comparison.failures)


@dataclass(kw_only=True)
class SweepCommand(_RunsExperiment):
    """Train over a grid of settings, and find the best."""

    uses = ("--data.train corpus.txt --grid objective.beta=0,0.1,1 model.layers=2,4 --out runs/grid",)

    grid: Sequence[str] = flag((), nargs="+", action="extend", type=str, metavar="KEY=A,B")
    """the settings to vary, in every combination (default: objective.beta=0,0.05,0.1,1
    model.predictive.alpha=0.5,0.9,0.95,0.99)"""
    seeds: int = sweep.SEEDS
    """how many seeds, from --seed on"""

    def execute(self) -> None:
        grid = sweep.read_grid(self.grid) if self.grid else sweep.GRID
        self.dispatch(sweep.Sweep(self.read_config(), grid, seeds=self.seeds, metric=self.metric, layer=self.layer))


_PROBE_SETTINGS = "model.", "objective.", "train."
_SWEPT_SETTINGS = {
    "layers": "model.layers",
    "widths": "model.width",
    "positions": "model.positions",
    "alphas": "model.predictive.alpha",
}
_PROBE_DEFAULTS = (f"{key} {value}" for key, value in DEFAULT_SETTINGS.items() if key.startswith(_PROBE_SETTINGS))


@dataclass
class ProbeCommand(_RunsJobs):
    """Test what the decoder can compute, on formal languages."""

    takes = probes.Probe
    settings = *_PROBE_SETTINGS, "log.report"
    either = "list", "advice"
    epilog = f"In place of the defaults below, a quick probe has {', '.join(_PROBE_DEFAULTS)}."
    uses = (
        "--list",
        "parity dyck2 reverse",
        "dyck1 --layers 1,2,4 --positions rotary,none --out runs/depth",
    )

    names: Sequence[str] = flag((), nargs="*", type=str, metavar="TASK")
    """tasks, families or all; see --list"""
    _: KW_ONLY
    preset: str = flag("quick", choices=[*PRESETS], metavar=None)
    """a named experiment, which sets the defaults of the other options"""
    out: Path = flag(Path("runs/probe"), metavar="FOLDER")
    """for the results"""
    seed: int = 0
    """the first run's seed; the others count up from it"""
    list: bool = False
    """show the tasks, each with an example, and stop"""
    advice: bool = False
    """say what is known of the depth needed, and stop"""

    def execute(self) -> None:
        from pcformer.theory.probes import report

        if names := [name for word in self.names for name in word.split(",") if name]:
            self.options["tasks"] = names
        drawn = load_config(overrides={"log.report": self.overrides.pop("log.report", True)}).log.report
        for option, key in _SWEPT_SETTINGS.items():
            if option in self.options and key in self.overrides:
                warn(f"{key} has no effect, since --{option} replaces it.")
        probe = probes.preset(self.preset, **self.options, settings=self.overrides | {"seed": self.seed})
        tasks = find_tasks(probe.tasks or ["all"])
        if self.list:
            table = report.catalogue(tasks)
            self.show({"tasks": table.records()}, [table])
        elif self.advice:
            advice = {task.name: probes.depth_advice(task, probe.long.high) for task in tasks}
            self.show({"advice": advice}, [report.rules_of_thumb(advice)], report.known_results(advice))
        else:
            results = probes.run_probe(probe, self.out, drawn, self.workers)
            where = f"Report: {self.out / REPORT}" if drawn else f"Results: {self.out}"
            self.show(results, report.result_tables(results), [where], results["warnings"])
