"""Tune each model's learning rate on validation data of the training lengths, then train and test it at every seed.

In a probe's folder, cells/ holds a JSON record of each training run. The run folders, under runs/, may be deleted.
"""

import hashlib
import shutil
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import pcformer
from pcformer.config import Config
from pcformer.errors import RunStopped
from pcformer.experiments.runner import Job, Runner, stop_if_any
from pcformer.fingerprint import digest_of_code
from pcformer.report.results import Results, results_folder, write_results
from pcformer.runs.files import claim_outputs, read_json, to_json, write_json
from pcformer.runs.folder import RunFolder
from pcformer.runs.resuming import essential_settings
from pcformer.theory.probes.evaluation import Accuracies, Evaluator
from pcformer.theory.probes.plan import Candidate, Probe
from pcformer.theory.probes.results import ProbeResult, Record, summarise

# A job's name hashes these settings always, and newer settings only if they differ from their defaults.
# So adding a setting does not rename the records that users have stored.
_FIRST_SETTINGS = {
    "": "task seed",
    "data.": "subset revision text_column label_column minus_one_is_class source target max_length_ratio "
    "encoding holdout seed tokenizer vocab_size",
    "data.frames.": "observed ignored loss mel_bands window_ms hop_ms",
    "model.": "kind width layers heads context kv_heads ffn_ratio ffn_width encoder_layers "
    "encoder_ffn_ratio activation norm norm_eps bias positions rotary_base qk_norm tie_embeddings "
    "scale_embeddings dropout pretrained",
    "model.predictive.": "observation error_width entry query window horizon memory alpha precision working_memory "
    "standardise",
    "model.drift.": "gain reset_every reset_above",
    "model.defence.": "spelling typos splits freelb freelb_steps language",
    "objective.": "beta gamma floor predictor_penalty label_smoothing",
    "curriculum.": "stages anchor_every passes",
    "train.": "steps batch_tokens optimizer lr adamw_lr_ratio new_parts_lr new_parts_only weight_decay clip "
    "warmup decay final_lr_ratio eval_tokens select average_last precision",
}


def run_probe(probe: Probe, out: str | Path, report: bool = True, workers: int = 1) -> Results:
    """Train and test whatever `out` does not hold yet, write the results there, and return them."""
    from pcformer.theory.probes.report import FILES, files  # `--help` should not wait for matplotlib.

    candidates = probe.candidates()
    runner = Runner(workers, candidates[0].config.train.accelerator)
    with results_folder(out, "cells") as folder, runner:
        claim_outputs(folder, FILES, adopt=(folder / "by_length.csv").exists())
        (folder / "cells").mkdir(exist_ok=True)
        results = summarise(probe, _measure(probe, candidates, folder, runner))
        write_results(folder, files(results, with_page=report))
    if not any(model["runs"] for model in results["models"]):
        raise RunStopped("Every run diverged. Lower train.lr or --rates.")
    return results


def _measure(probe: Probe, candidates: list[Candidate], folder: Path, runner: Runner) -> list[ProbeResult]:
    """Only the chosen learning rate is ever tested, so the test sets cannot steer the choice."""

    def job(candidate: Candidate, rate: float, run: int = 0, tested: bool = False) -> ProbeJob:
        evaluator = Evaluator(candidate.task, probe.short, probe.long, probe.examples)
        return ProbeJob(folder, candidate.run_config(rate, run), evaluator, tested)

    tuning = [{rate: job(candidate, rate) for rate in sorted(probe.rates)} for candidate in candidates]
    runner.run("tuning", [trial for trials in tuning for trial in trials.values()])
    stop_if_any(runner.failures)
    seeds = [
        [job(candidate, rate, run, tested=True) for run in range(probe.seeds)]
        for candidate, rate in zip(candidates, map(_best_rate, tuning), strict=True)
    ]
    runner.run("seeds", [run for runs in seeds for run in runs])
    stop_if_any(runner.failures)
    return [
        ProbeResult(
            candidate,
            tuning={trial.config.train.lr: trial.record() for trial in trials.values()},
            lr=runs[0].config.train.lr,
            runs=[accuracies for run in runs if (accuracies := run.accuracies())],
        )
        for candidate, trials, runs in zip(candidates, tuning, seeds, strict=True)
    ]


def _best_rate(trials: dict[float, "ProbeJob"]) -> float:
    """The multiple of train.lr with the lowest validation loss or, if every run diverged, the smallest."""
    losses = {rate: loss for rate, trial in trials.items() if (loss := trial.record()["valid_loss"]) is not None}
    return min(losses, key=losses.__getitem__, default=min(trials))


@dataclass(frozen=True)
class ProbeJob(Job):
    """One training run and, if it is `tested`, its test."""

    folder: Path
    config: Config
    evaluator: Evaluator
    tested: bool = False

    @cached_property
    def name(self) -> str:
        """A cache key: it hashes all that decides the training, and nothing that concerns only the test."""
        first = {f"{section}{name}" for section, names in _FIRST_SETTINGS.items() for name in names.split()}
        settings = essential_settings(self.config).items()
        defaults = essential_settings(Config()).items()
        identity = sorted(item for item in settings if item[0] in first or item not in defaults)
        if code := digest_of_code(type(self.evaluator.task)):  # A task that the user has added to TASKS.
            identity.append(("code", code))
        digest = hashlib.sha256(to_json(["0.1.0", self.evaluator.short, identity]).encode()).hexdigest()
        return f"{self.evaluator.task.name}-{self.config.model.kind}-seed{self.config.seed}-{digest[:10]}"

    def record(self) -> Record:
        return read_json(self._file)

    def accuracies(self) -> dict[str, Accuracies] | None:
        """None if it diverged, or has not been tested."""
        return self.record()["exams"].get(self.evaluator.name)

    def is_done(self) -> bool:
        return self._file.exists() and not self._awaits_test()

    def work(self) -> None:
        if not self._run.summary.exists() or not self._file.exists():
            # Its record may have outlived its run folder, which was deleted or is on another machine.
            write_json(self._file, self._train() | {"exams": self.record()["exams"] if self._file.exists() else {}})
        if self._awaits_test():
            record = self.record()
            record["exams"][self.evaluator.name] = self._evaluate()
            write_json(self._file, record)

    def outcome(self) -> str:
        loss = self.record()["valid_loss"]
        return f"at lr {self.config.train.lr:g}, {'diverged' if loss is None else f'valid loss {loss:.4f}'}"

    def _awaits_test(self) -> bool:
        return self.tested and self.record()["valid_loss"] is not None and self.accuracies() is None

    def _train(self) -> Record:
        from pcformer.theory.probes.learner import Learner, ProbeData

        run, config = self._run, replace(self.config, out=str(self._run.path))
        if config.model.kind != "predictive":  # A baseline ignores the probe's beta, and `fit` would warn of that.
            beta = (run.read_config() if run.has_work() else Config()).objective.beta
            config = replace(config, objective=replace(config.objective, beta=beta))
        data = ProbeData(config, self.evaluator.task, self.evaluator.short)
        try:
            summary = run.read_summary() or pcformer.fit(config, data=data, task=Learner)
        except RunStopped:
            if not run.diverged.exists():
                raise
            return Record(valid_loss=None, parameters=None, device=None, exams={})
        shutil.rmtree(run.checkpoint(0).parent, ignore_errors=True)
        loss, parameters = summary["valid"]["loss"], summary["parameters"]["total"]
        return Record(valid_loss=loss, parameters=parameters, device=summary["device"], exams={})

    def _evaluate(self) -> dict[str, Accuracies]:
        from pcformer.theory.probes.learner import Learner
        from pcformer.training.hardware import explaining_out_of_memory

        with explaining_out_of_memory():
            return self.evaluator.score(Learner.load(self._run.path, self.config.train.accelerator).answer)

    @property
    def _file(self) -> Path:
        return self.folder / "cells" / f"{self.name}.json"

    @property
    def _run(self) -> RunFolder:
        return RunFolder(self.folder / "runs" / self.name)
