"""Start a run or continue it, train it to its end, and write its summary."""

import logging
import platform
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.environments import ClusterEnvironment

import pcformer
from pcformer.config import Config, load_config
from pcformer.config.paths import with_absolute_paths
from pcformer.console import say
from pcformer.data.module import TaskData
from pcformer.data.named import NamedDataModule
from pcformer.errors import RunInterrupted, RunStopped
from pcformer.loading.published import PublishedModel
from pcformer.model.decoder import LayerClass, count_parameters
from pcformer.model.vocabulary import TokenEmbedding
from pcformer.report.live import LiveReport
from pcformer.runs.folder import RunFolder, locked
from pcformer.runs.resuming import record_choices
from pcformer.runs.weights import save_weights
from pcformer.tasks import Task, settings
from pcformer.training import distributed
from pcformer.training.checkpoints import Checkpoint, save_checkpoint
from pcformer.training.cluster import OneMachine, find_cluster, requeue_if_warned
from pcformer.training.displays import displays_for
from pcformer.training.hardware import (
    build_trainer,
    describe_devices,
    explaining_out_of_memory,
    quiet,
    reuse_freed_memory,
)
from pcformer.training.loop import RunLoop, TrainingFailed
from pcformer.training.module import TrainingModule
from pcformer.training.parts import Parts, open_data, with_settings_of
from pcformer.training.precision import describe_matmuls, settle_precision, use_precision
from pcformer.training.signals import BY_CALLBACK, SIGNAL_NAMES, Interrupted, StopRequests
from pcformer.training.start import new_module, start_run
from pcformer.training.workers import pack, workers


def fit(
    config: Config | str | Path | None = None,
    *,
    layer: LayerClass | str | None = None,
    data: TaskData | NamedDataModule | None = None,
    task: type[Task] | None = None,
    callbacks: Sequence[Callback] = (),
) -> dict[str, Any]:
    """Train into the folder `config.out`, or continue the run that is there, and return its summary.

    `config` may also be a recipe's name or a YAML file. `layer` is a class or `module:Class`.
    `task` replaces the task's class, and `data` its data module.
    `callbacks` are Lightning's. One that stops the trainer after a validation, as EarlyStopping does, finishes the run.
    Any other run that ends early raises `RunStopped`, which is a `RunInterrupted` if a signal ended it.
    Under torchrun or srun, ranks other than 0 return an empty summary.
    """
    config = with_absolute_paths(_with_named_data(config if isinstance(config, Config) else load_config(config), data))
    parts = Parts.of(config, layer, task, data).for_training(config)
    job, cluster = _Job(config, RunFolder(config.out), parts, callbacks), find_cluster(config.train)
    if cluster.global_rank() == 0:
        return job.lead(cluster)
    job.follow(cluster)
    return {}


def lightning_parts(
    config: Config, layer: LayerClass | str | None = None, data: TaskData | NamedDataModule | None = None
) -> tuple[TrainingModule, Any]:
    """A new Lightning module and its data module, as `fit` builds them, for a `Trainer` of your own."""
    config = _with_named_data(config, data)
    parts = Parts.of(config, layer, None, data)
    module = new_module(config, parts)
    parts.check_layer(module.config, torch.device("cpu"))
    return module, data or module.data


def _with_named_data(config: Config, data: Any) -> Config:
    return with_settings_of(data.task_data, config) if isinstance(data, NamedDataModule) else config


def prepare(config: Config) -> dict[str, Any]:
    """Download, tokenise and cache every split, so that later commands need no network. Returns what it counted."""
    parts = Parts.of(config, None, None)
    source, config, data = open_data(config, parts)
    keys = [key for key in settings.changed_settings(config) if key.startswith("data.")]
    settings.warn_of_unused(keys, settings.unused_by_task(config, parts.task.reads), settings.unused_by_data(config))
    counts = data.prepare()
    if isinstance(source, PublishedModel):
        source.download()
    if data.has("test"):
        data.evaluation_batches("test")
    return counts


@dataclass(frozen=True)
class _Job:
    config: Config
    folder: RunFolder
    parts: Parts
    callbacks: Sequence[Callback]

    def lead(self, cluster: ClusterEnvironment) -> dict[str, Any]:
        """Rank 0, the only one that writes."""
        folder, train = self.folder, self.config.train
        work = pack(self.follow) if isinstance(cluster, OneMachine) and train.devices > 1 else None
        folder.require_ours()
        with self._explaining_faults(is_writer=True) as stop:
            trainer = build_trainer(train, cluster, folder.lightning)
            device = trainer.strategy.root_device
            with locked(folder.path):
                if (module := start_run(self.config, folder, self.parts)) is None:
                    return self._already_finished()
                if module.step == 0:
                    self.parts.check_layer(module.config, device)
                settle_precision(module, device)
                with self._explaining_failed_writes():
                    open_folder(folder, module)
                announce(folder, module, device)
                try:
                    if not module.state.has_trained(module.config.train.steps):
                        with workers(work, train.devices, device) if work else nullcontext():
                            early_end = self._train(trainer, module, stop)
                        if early_end:
                            raise early_end
                    with self._explaining_failed_writes():
                        return finish_run(module, folder, device)
                finally:
                    self._draw_report()

    def follow(self, cluster: ClusterEnvironment) -> None:
        """Any other rank. It never exits on a signal by itself, which would leave rank 0 waiting."""
        with self._explaining_faults(is_writer=False) as stop, stop.deferring():
            trainer = build_trainer(self.config.train, cluster, self.folder.lightning)
            module = start_run(self.config, self.folder, self.parts)
            if module is None or module.state.has_trained(module.config.train.steps):
                return
            settle_precision(module, trainer.strategy.root_device)
            early_end = self._train(trainer, module, stop)
            # A launcher needs the exit status. For our own workers, rank 0 reports it.
            if early_end and not isinstance(cluster, OneMachine):
                raise early_end

    def _train(self, trainer: Trainer, module: TrainingModule, stop: StopRequests) -> RunStopped | None:
        """Returns why the run cannot go on to its final evaluation, if it cannot."""
        module.has_listeners, failure = bool(self.callbacks), None
        if any(getattr(callback, "verbose", False) for callback in self.callbacks):
            logging.getLogger("lightning.pytorch").setLevel(logging.INFO)  # `quiet` puts it back.
        use_precision(trainer, module.state.precision)
        if trainer.strategy.root_device.type == "cpu":
            reuse_freed_memory()
        displays = displays_for(module, self.folder) if trainer.is_global_zero else []
        loop = RunLoop(module, self.folder, stop, self.callbacks, displays)
        trainer.callbacks += [*self.callbacks, loop]  # type: ignore[attr-defined]
        with stop.deferring():
            try:
                trainer.fit(module, datamodule=module.data)
            except TrainingFailed as error:
                failure = RunStopped(self._with_advice(str(error)))
            # A signal that came after the last step still ends the command, which may have more runs to train.
            reason = next(filter(None, distributed.gathered(stop.reason or stop.signal)), None)
            if trainer.is_global_zero and not failure:
                requeue_if_warned(reason)
            distributed.gathered(None)  # A barrier: a launcher kills every rank once one has exited.
        if reason is None and module.state.has_trained(module.config.train.steps):
            return failure
        return failure or self._stopped_by(reason or BY_CALLBACK)

    def _draw_report(self) -> None:
        if self.config.log.report and (self.folder.metrics.path.exists() or self.folder.summary.exists()):
            LiveReport(self.folder).write()

    def _already_finished(self) -> dict[str, Any]:
        say(f"{self.folder.path} has already finished. Raise train.steps to continue it, or choose another --out.")
        if not self.folder.report.exists():
            self._draw_report()
        return self.folder.read_summary()

    def _stopped_by(self, reason: str) -> RunStopped:
        kind = RunInterrupted if reason in SIGNAL_NAMES else RunStopped
        return kind(self._with_advice(f"Stopped by {reason}."))

    def _with_advice(self, cause: str) -> str:
        step = max(self.folder.checkpoint_steps(), default=0)
        return f"{cause}\nThe same command resumes {self.folder.path} from step {step}."

    @contextmanager
    def _explaining_faults(self, is_writer: bool) -> Iterator[StopRequests]:
        stop = StopRequests(self.config.train.max_seconds)
        try:
            with quiet(completely=not is_writer), explaining_out_of_memory(), stop.listening():
                yield stop
        except Interrupted as interruption:
            if is_writer:
                requeue_if_warned(str(interruption))
            raise self._stopped_by(str(interruption)) from None

    @contextmanager
    def _explaining_failed_writes(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = f"Could not write to {self.folder.path}: {error.strerror or error}."
            raise RunStopped(self._with_advice(cause)) from None


def open_folder(folder: RunFolder, module: TrainingModule) -> None:
    """Each write may be cut short by a kill, and done again."""
    state = module.state
    folder.rewind(state.step)
    module.describe(folder)
    record_choices(folder, module.config)
    module.keep_base(folder)
    if state.selection.weights:
        save_weights(folder, state.selection.weights, state.layer)
    else:
        folder.weights.unlink(missing_ok=True)


def announce(folder: RunFolder, module: TrainingModule, device: torch.device) -> None:
    config, state = module.config, module.state
    if config.log.progress:
        task = (state.own_classes or {}).get("task", config.task)
        model = f"{config.model.kind} {task} model{_missing_parts(config)}"
        place = f"{describe_devices(device, config.train)} with {describe_matmuls(state.precision, device)}"
        say(f"{model}, {count_parameters(module.model):,} parameters, on {place}, in {folder.path}")
        if config.model.kind == "predictive" and config.model.errors_at_output:
            say("It predicts only at the output, so no free-energy loss trains it.")
    if module.step:
        say(f"Resuming from step {module.step}.")


def _missing_parts(config: Config) -> str:
    """Which parts of the method the run lacks, as in " (no EMA, no curriculum)"."""
    model, stages = config.model, config.curriculum.stages
    betas = [config.objective.beta if stages[0].beta is None else 0, *(stage.beta for stage in stages)]
    present = {
        "beta": model.kind == "predictive" and not model.errors_at_output and any(betas),
        "EMA": model.has_error_path and model.predictive.memory == "average",
        "curriculum": any(stage.teacher_forcing < 1 for stage in stages),
    }
    missing = [f"no {name}" for name, is_present in present.items() if not is_present]
    return f" ({', '.join(missing)})" if missing else ""


def finish_run(module: TrainingModule, folder: RunFolder, device: torch.device) -> dict[str, Any]:
    """Validate the selected weights on the whole split, in float32. summary.json marks the run as done."""
    began, task, data, state = time.perf_counter(), module.task, module.data, module.state
    assert data is not None
    config, model = task.config, task.model
    if state.step < config.train.steps:
        say(f"A callback stopped the run early, at step {state.step} of {config.train.steps}.")
    if state.selection.weights:
        model.load_state_dict(state.selection.weights, strict=False)  # They leave out a frozen base.
    else:  # A run of no steps has had no validation, and no checkpoint.
        save_checkpoint(folder, Checkpoint(state, module.trained_weights(), {}), config.train.keep_checkpoints)

    measurement = task.to(device).measure(data.evaluation_batches("valid"))
    for path, level in zip(model.decoder.error_paths, measurement.squared_errors(), strict=True):
        path.drift.reference.fill_(level)
    save_weights(folder, module.frozen.leave_out(model.state_dict()), state.layer)
    model.decoder.control_drift(config.model.drift)
    if model.decoder.drift is not None:
        measurement = task.measure(data.evaluation_batches("valid"))

    embeddings = [part for part in model.modules() if isinstance(part, TokenEmbedding)]
    summary = {
        "step": state.step,
        "stopped_early": state.step < config.train.steps,
        "selected_steps": state.selection.steps,
        "valid": task.metrics(data, "valid", measurement),
        "labels": {name: metric.label for name, metric in task.judged_by.items()},
        "samples": task.samples(data),
        "parameters": {"total": count_parameters(model), "embedding": sum(map(count_parameters, embeddings))},
        "flops_per_token": module.flops_per_token(),
        "tokens": state.tokens,
        "data": data.prepare(),
        "data_hashes": state.data_hashes,
        "own_classes": state.own_classes,
        "versions": _versions(),
        "device": describe_devices(device, config.train),
        "precision": state.precision,
        "compiled": state.compiled,
        "cuda_graph_steps": module.graph.replays if module.graph else 0,
        "train_seconds": state.train_seconds,
        "wall_seconds": state.wall_seconds + time.perf_counter() - began,
    }
    folder.report.unlink(missing_ok=True)  # It shows an unfinished run. After a kill, the next start draws it again.
    folder.write_summary(summary)
    return summary


def _versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "lightning", "sentencepiece")}
    return {"pcformer": pcformer.__version__, "python": platform.python_version()} | libraries
