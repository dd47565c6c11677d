"""Variants on paired seeds, each at its own best learning rate."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from pcformer.config import Config, expand_home
from pcformer.console import say
from pcformer.errors import require
from pcformer.experiments.arm import Arm, finished
from pcformer.experiments.differences import SHRINKING, Pair
from pcformer.experiments.experiment import Experiment, JobStage, Layer, check_size, output_names, read_marker
from pcformer.experiments.reuse import with_started_settings
from pcformer.experiments.runs import Run, TrainingJob, error_and_loss, timing_fault
from pcformer.experiments.variants import ORDINARY, Variants, variant_setups
from pcformer.report.results import RESULTS, Results, write_results
from pcformer.runs.files import read_json

VARIANTS = ("predictive", "plain")
RATES = (0.5, 1, 2, 4)
SEEDS = 3
EXTEND, MAX_EXTEND = 3, 20
TOKENS_PER_PARAMETER = 20
"""What a language model needs to be trained well for its cost (Hoffmann et al., arXiv:2203.15556)."""


class Comparison(Experiment):
    """`Comparison(config).run()` trains into `config.out`, reusing the runs that are there, and returns the results."""

    command, outputs = "compare", output_names("variants", "differences", "runs")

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
        layer: Layer = None,
        extend: int | None = None,
    ) -> None:
        require(rates and all(0 < rate < math.inf for rate in rates), "--rates must be above 0, such as 0.5,1,2,4.")
        require(0 <= (extend or 0) <= MAX_EXTEND, f"--extend must be from 0 to {MAX_EXTEND}, not {extend}.")
        super().__init__(config, seeds, metric)
        # Format 1 never extended the grid, so its finished comparisons must not start to train again.
        self.extend = extend if extend is not None else EXTEND if self.version > 1 else 0
        check_size(len(variants) * (len(rates) + seeds * (1 + equal_time)))
        setups = variant_setups(config, variants, layer, baseline in (None, "plain"), self.version)
        self._require_measurable(setups.values())
        self.variants = with_started_settings(setups, self.folder)
        self.rates, self.equal_time, names = sorted(set(rates)), equal_time, list(self.variants)
        self.baseline = baseline or next((name for name in (*ORDINARY, "backprop") if name in names), names[-1])
        require(self.baseline in names, f"--baseline {baseline} is none of the variants: {', '.join(names)}.")

    def stages(self) -> list[JobStage]:
        def of_every_arm(jobs: Callable[[Arm], list[TrainingJob]]) -> Callable[[], list[TrainingJob]]:
            return lambda: _interleaved(map(jobs, self._arms()))

        stages = []
        if len(self.rates) > 1:
            stages.append(JobStage("tuning", of_every_arm(lambda arm: arm.tuning_jobs(arm.grid))))
            stages += [JobStage("further learning rates", self._further_rates, numbered=False)] * self.extend
        stages.append(JobStage("seeds", of_every_arm(Arm.seed_jobs)))
        if self.equal_time:
            stages.append(JobStage("timing", self._timing_jobs, numbered=False, alone=True))
            stages.append(JobStage("equal time", lambda: _interleaved(_equal_time_jobs(self._arms()).values())))
        return stages

    def summarise(self) -> Results:
        from pcformer.experiments.report import comparison_files

        arms = self._arms()
        timed_jobs = _equal_time_jobs(arms) if self.equal_time else {}
        timed = {name: finished(jobs) for name, jobs in timed_jobs.items()}
        runs = {arm.name: _distinct([*arm.tuning_jobs(arm.rates), *arm.seed_jobs()]) for arm in arms}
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
            "differences": [row for pair in pairs if (row := pair.at_equal_steps("valid"))],
            "test_differences": [row for pair in pairs if (row := pair.at_equal_steps("test"))],
            "equal_time": "trained" if timed else "read from curves",
            "equal_time_differences": [row for row in at_equal_time if row],
            "correlations": error_and_loss([run for own in runs.values() for run in own]),
            "runs": [{"variant": name} | run.record(self.metric) for name, own in everything.items() for run in own],
            **self._job_report(all_runs),
        }
        results["warnings"] += [*self._warnings(arms, results), *_too_short(all_runs), *_shrinking(pairs, results)]
        write_results(self.folder, comparison_files(results, arms, self.config))
        return results

    def _arms(self) -> list[Arm]:
        return [
            Arm(name, setup, self.rates, self.extend, self.seeds, self.metric, self.folder)
            for name, setup in self.variants.items()
        ]

    def _further_rates(self) -> list[TrainingJob]:
        """One more learning rate for each variant whose best is at an end of its grid."""
        jobs = []
        for arm in self._arms():
            beyond = [rate for rate in arm.rates if rate not in arm.grid]
            for rate, job in zip(beyond, arm.tuning_jobs(beyond), strict=True):
                if job.status == "unfinished" and job.name not in self.failures:
                    say(f"The best learning rate of {arm.name} is at an edge, so {rate:g} x train.lr is added.")
                    jobs.append(job)
        return jobs

    def _timing_jobs(self) -> list[TrainingJob]:
        """If any run shared its device or used another one, all variants are timed again, one at a time."""
        arms = [arm for arm in self._arms() if arm.runs]
        needed = timing_fault([run for arm in arms for run in arm.runs.values()])
        return _interleaved(arm.timing_jobs() for arm in arms) if needed else []

    def _pairs(self, arms: list[Arm]) -> list[Pair]:
        """Every variant against the baseline, then the first against every other."""
        baseline = next(arm for arm in arms if arm.name == self.baseline)
        others = [arm for arm in arms if arm is not baseline]
        pairs = [(arm, baseline) for arm in others]
        pairs += [(arms[0], arm) for arm in others[1:] if arms[0] is not baseline]
        metrics = [self.metric]
        if baseline.setup.task.judged_by[self.metric].higher_is_better:
            metrics.append("loss")
        return [Pair(*pair, metric) for metric in metrics for pair in pairs]

    def _warnings(self, arms: list[Arm], results: Results) -> list[str]:
        warnings = []
        if len(self.seeds) == 1:
            warnings.append("One seed gives no verdict. Raise --seeds; the finished runs are kept.")
        if len(self.rates) == 1:
            warnings.append("Learning rates were not tuned. A gain can vanish when each variant gets its own.")
        for edge in "lowest", "highest":
            if names := ", ".join(arm.name for arm in arms if arm.edge == edge):
                warnings.append(f"The {edge} learning rate that was tried did best for {names}. Raise --extend.")
        if any(run.job.shared_its_device for arm in arms for run in arm.timed_runs):
            warnings.append("Jobs shared a device, so their times are distorted. --equal_time times each alone.")
        if not self.equal_time and results["differences"] and not results["equal_time_differences"]:
            warnings.append(f"The curves hold no {self.metric} early enough to read at equal time. Use --equal_time.")
        return warnings


def _too_short(runs: list[Run]) -> Iterator[str]:
    """Gains from short runs on little text are mostly a head start. Only language models are checked."""
    runs = [run for run in runs if "train_tokens" in run.summary.get("data", {})]
    sizes = [(run.summary["tokens"], run.summary["parameters"]) for run in runs if not run.config.model.pretrained]
    fewest = min((tokens / (size["total"] - size["embedding"]) for tokens, size in sizes), default=math.inf)
    if fewest < TOKENS_PER_PARAMETER:
        yield (
            f"Runs saw only {fewest:.3g} tokens for each parameter outside the embedding. Below "
            f"{TOKENS_PER_PARAMETER}, a verdict may not last: raise train.steps, or compare smaller models."
        )
    epochs = max((run.summary["tokens"] / run.summary["data"]["train_tokens"] for run in runs), default=0)
    if epochs > 1:
        yield (
            f"Runs read the training data up to {epochs:.3g} times, which rewards resisting "
            "overfitting. The verdict may not hold for data that is read once: give more of it."
        )


def _shrinking(pairs: list[Pair], results: Results) -> Iterator[str]:
    """A warning for each winner whose lead on the validation curves fell in the second half of training."""
    winners = {(row["variant"], row["baseline"], row["metric"]): row["winner"] for row in results["differences"]}
    for pair in pairs:
        winner = winners.get((pair.variant.name, pair.baseline.name, pair.metric))
        # Some metrics are measured only at the end.
        drawn = pair if pair.lead_after(1) is not None else replace(pair, metric="loss")
        halfway, final = drawn.lead_after(0.5), drawn.lead_after(1)
        if winner and pair.metric == results["metric"] and halfway is not None and final is not None:
            side, loser = (1, pair.baseline) if winner == pair.variant.name else (-1, pair.variant)
            if side * halfway > 0 and final / halfway < 1 - SHRINKING:
                yield (
                    f"The lead of {winner} over {loser.name} is still shrinking: {side * halfway:.3g} in "
                    f"{drawn.metric} halfway, {side * final:.3g} at the end. Longer runs may close it."
                )


def is_comparison(path: str | Path) -> bool:
    return read_marker(expand_home(path)).get("command") == "compare"


def chosen_runs(path: str | Path) -> dict[str, list[Path]]:
    """Each variant's runs at its chosen learning rate, for the seeds that every variant has finished."""
    folder = expand_home(path)
    require(is_comparison(path), f"{path} was not made by pcformer compare.")
    require((folder / RESULTS).is_file(), f"{path} has no results yet; run its pcformer compare command to the end.")
    runs = {row["variant"]: row["runs"] for row in read_json(folder / RESULTS)["variants"]}
    seeds = sorted(set.intersection(*map(set, runs.values())), key=int)
    require(seeds, f"No seed in {path} has finished for every variant; run its pcformer compare command again.")
    return {variant: [folder / "runs" / names[seed] for seed in seeds] for variant, names in runs.items()}


def _equal_time_jobs(arms: list[Arm]) -> dict[str, list[TrainingJob]]:
    """Every variant gets the time that the slowest took."""
    seconds = max((arm.seconds for arm in arms if arm.seconds), default=1.0)
    return {arm.name: arm.equal_time_jobs(seconds) for arm in arms}


def _timed_record(runs: dict[int, Run] | None) -> dict[str, int]:
    return {"equal_time_steps": next(iter(runs.values())).config.train.steps} if runs else {}


def _interleaved(groups: Iterable[list[TrainingJob]]) -> list[TrainingJob]:
    """Alternate between the variants, so that a change in the machine's speed affects all equally."""
    return [job for turn in zip(*groups, strict=True) for job in turn]


def _distinct(jobs: list[TrainingJob]) -> list[Run]:
    return [Run(job) for job in {job.name: job for job in jobs}.values()]
