"""Variants on paired seeds, each at its own best learning rate."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from pcformer.config import Config, expand_home
from pcformer.errors import require
from pcformer.experiments.differences import Difference, Pair
from pcformer.experiments.experiment import Experiment, Stage, check_size, made_by
from pcformer.experiments.runs import Run, Training, error_and_loss
from pcformer.experiments.variants import Arm, Variants, finished, variant_configs
from pcformer.report.results import RESULTS, Results, write_results
from pcformer.runs.files import read_json

VARIANTS = ("predictive", "plain")
RATES = (0.5, 1, 2, 4)
SEEDS = 3


class Comparison(Experiment):
    """`Comparison(config).run()` trains into `config.out`, reusing the runs that are there, and returns the results."""

    command = "compare"

    def __init__(
        self,
        config: Config,
        variants: Variants = VARIANTS,
        *,
        seeds: int = SEEDS,
        rates: Sequence[float] = RATES,
        baseline: str | None = None,
        metric: str | None = None,
        equal_time: bool = False,
    ) -> None:
        super().__init__(config, seeds, metric)
        require(rates and all(0 < rate < math.inf for rate in rates), "--rates must be above 0, such as 0.5,1,2,4.")
        check_size(len(variants) * (len(rates) + seeds * (1 + equal_time)))
        self.variants, self.rates, self.equal_time = variant_configs(config, variants), sorted(set(rates)), equal_time
        names = list(self.variants)
        self.baseline = baseline or ("plain" if "plain" in names else names[-1])
        require(self.baseline in names, f"--baseline {baseline} is none of the variants: {', '.join(names)}.")

    def stages(self) -> list[Stage]:
        count, seeds = len(self.variants), len(self.seeds)
        tuning = Stage("tuning", count * len(self.rates), lambda: _joined(arm.tuning_jobs() for arm in self._arms()))
        repeats = Stage("seeds", count * seeds, lambda: _joined(arm.seed_jobs() for arm in self._arms()))
        timed = Stage("equal time", count * seeds, lambda: _joined(_timed_jobs(self._arms()).values()))
        return [tuning] * (len(self.rates) > 1) + [repeats] + [timed] * self.equal_time

    def conclude(self) -> Results:
        from pcformer.experiments.report import comparison_files

        arms = self._arms()
        timed_jobs = _timed_jobs(arms) if self.equal_time else {}
        timed = {name: finished(jobs) for name, jobs in timed_jobs.items()}
        runs = {arm.name: _distinct([*arm.tuning_jobs(), *arm.seed_jobs()]) for arm in arms}
        everything = {name: _distinct([*(run.job for run in runs[name]), *timed_jobs.get(name, [])]) for name in runs}
        pairs, all_runs = self._pairs(arms), [run for own in everything.values() for run in own]
        at_equal_time = (pair.trained_for_equal_time(timed) if timed else pair.read_at_equal_time() for pair in pairs)
        results = {
            "task": self.config.task,
            "metric": self.metric,
            "baseline": self.baseline,
            "seeds": list(self.seeds),
            "rates": self.rates,
            "variants": [arm.record() | _timed_record(timed.get(arm.name)) for arm in arms],
            "differences": _present(pair.at_equal_steps("valid") for pair in pairs),
            "test_differences": _present(pair.at_equal_steps("test") for pair in pairs),
            "equal_time": "trained" if timed else "read from curves",
            "equal_time_differences": _present(at_equal_time),
            "correlations": error_and_loss([run for own in runs.values() for run in own]),
            "runs": [{"variant": name} | run.record(self.metric) for name, own in everything.items() for run in own],
            **self._account(all_runs),
        }
        results["warnings"] += self._warnings(arms, results, all_runs)
        write_results(self.folder, comparison_files(results, arms, self.config))
        return results

    def _arms(self) -> list[Arm]:
        return [Arm(*variant, self.rates, self.seeds, self.metric, self.folder) for variant in self.variants.items()]

    def _pairs(self, arms: list[Arm]) -> list[Pair]:
        """Every variant against the baseline, then the first against every other."""
        baseline = next(arm for arm in arms if arm.name == self.baseline)
        others = [arm for arm in arms if arm is not baseline]
        pairs = [(arm, baseline) for arm in others]
        pairs += [(arms[0], arm) for arm in others[1:] if arms[0] is not baseline]
        metrics = [self.metric, "loss"] if self.metric in ("bleu", "chrf", "accuracy") else [self.metric]
        return [Pair(*pair, metric) for metric in metrics for pair in pairs]

    def _warnings(self, arms: list[Arm], results: Results, runs: list[Run]) -> list[str]:
        warnings = []
        if len(self.seeds) == 1:
            warnings.append("One seed gives no verdict. Raise --seeds; the finished runs are kept.")
        if len(self.rates) == 1:
            warnings.append("Learning rates were not tuned. A gain can vanish when each variant gets its best rate.")
        for edge, further in ("lowest", self.rates[0] / 2), ("highest", self.rates[-1] * 2):
            if names := ", ".join(arm.name for arm in arms if arm.edge == edge):
                warnings.append(f"The {edge} rate that was tried did best for {names}. Add {further:g} to --rates.")
        if any(run.job.shared_marker.exists() for run in runs):
            warnings.append("Jobs shared a device, so their times are distorted. For timing, give each its own.")
        if not self.equal_time and results["differences"] and not results["equal_time_differences"]:
            warnings.append(f"The curves hold no {self.metric} early enough to read at equal time. Use --equal_time.")
        return warnings


def is_comparison(path: str | Path) -> bool:
    return made_by(expand_home(path)) == "compare"


def chosen_runs(path: str | Path) -> dict[str, list[Path]]:
    """Each variant's runs at its chosen rate, by seed. Only seeds that all finished count, so the lists pair up."""
    folder = expand_home(path)
    require(is_comparison(path), f"{path} was not made by pcformer compare.")
    require((folder / RESULTS).is_file(), f"{path} has no results yet; run its pcformer compare command to the end.")
    runs = {row["variant"]: row["runs"] for row in read_json(folder / RESULTS)["variants"]}
    seeds = sorted(set.intersection(*map(set, runs.values())), key=int)
    require(seeds, f"No seed in {path} has finished for every variant; run its pcformer compare command again.")
    return {variant: [folder / "runs" / names[seed] for seed in seeds] for variant, names in runs.items()}


def _timed_jobs(arms: list[Arm]) -> dict[str, list[Training]]:
    """Every variant gets the time that the slowest took."""
    seconds = max((arm.seconds for arm in arms if arm.seconds), default=1.0)
    return {arm.name: arm.timed_jobs(seconds) for arm in arms}


def _timed_record(runs: dict[int, Run] | None) -> dict[str, int]:
    return {"equal_time_steps": next(iter(runs.values())).config.train.steps} if runs else {}


def _joined(groups: Iterable[list[Training]]) -> list[Training]:
    """Variants in turn, so that a machine's changing speed falls on all alike."""
    return [job for turn in zip(*groups, strict=True) for job in turn]


def _distinct(jobs: list[Training]) -> list[Run]:
    return [Run(job) for job in {job.name: job for job in jobs}.values()]


def _present(differences: Iterable[Difference | None]) -> list[Difference]:
    return [difference for difference in differences if difference]
