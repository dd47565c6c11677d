"""Start a run or continue it, train it to its end, and write its summary."""

import logging
import platform
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.utilities import rank_zero_only

import pcformer
from pcformer.config import Config, load_config
from pcformer.config.paths import with_absolute_paths
from pcformer.config.reading import read_as_version
from pcformer.console import say, warn
from pcformer.data.module import TaskData
from pcformer.errors import RunInterrupted, RunStopped, UserError, in_one_line, require
from pcformer.loading.origin import Origin
from pcformer.loading.pretrained import Source, data_for, inherit, notices, open_source
from pcformer.loading.published import PublishedModel
from pcformer.loading.run import check_same_layer, save_weights
from pcformer.model.custom import check_before_training, find_layer, layer_name, with_layer_settings
from pcformer.model.decoder import LayerClass, count_parameters
from pcformer.model.vocabulary import TokenEmbedding
from pcformer.runs.files import write_json
from pcformer.runs.folder import RunFolder, locked
from pcformer.runs.resuming import check_same_data, check_same_settings
from pcformer.tasks import Task, settings, task_class
from pcformer.tasks.custom import check_task
from pcformer.training import distributed
from pcformer.training.callbacks import TrainingFailed, run_callbacks
from pcformer.training.checkpoints import Checkpoint, TrainState, newest_checkpoint, save_checkpoint
from pcformer.training.cluster import OneMachine, find_cluster, requeue_if_warned
from pcformer.training.hardware import (
    build_trainer,
    describe_devices,
    explaining_failed_compilation,
    explaining_out_of_memory,
    quiet,
    reuse_freed_memory,
)
from pcformer.training.module import TrainingModule
from pcformer.training.precision import describe_matmuls, settle_precision, use_precision
from pcformer.training.signals import BY_CALLBACK, SIGNAL_NAMES, Interrupted, StopRequests
from pcformer.training.workers import pack, workers


def fit(
    config: Config | str | Path | None = None,
    *,
    layer: LayerClass | str | None = None,
    data: TaskData | None = None,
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
    config = with_absolute_paths(config if isinstance(config, Config) else load_config(config))
    parts = Parts(find_layer(layer), task or task_class(config.task), data)
    job, cluster = _Job(config, RunFolder(config.out), parts, callbacks), find_cluster(config.train)
    if cluster.global_rank() == 0:
        return job.lead(cluster)
    job.follow(cluster)
    return {}


def lightning_parts(
    config: Config, layer: LayerClass | str | None = None, data: TaskData | None = None
) -> tuple[TrainingModule, TaskData]:
    """A new Lightning module and its data module, as `fit` builds them, for a `Trainer` of your own."""
    parts = Parts(find_layer(layer), task_class(config.task), data)
    start = _afresh(with_layer_settings(config, parts.layer), parts)
    parts.try_layer(start.module.config, torch.device("cpu"))
    return start.module, start.data


def prepare(config: Config) -> dict[str, Any]:
    """Download, tokenise and cache every split, so that later commands need no network. Returns what it counted."""
    kind = task_class(config.task)
    source, config, data = _open(config, kind, None)
    keys = [key for key in settings.changed_settings(config) if key.startswith("data.")]
    settings.warn_of_unused(keys, settings.unused_by_task(config, kind.reads), settings.unused_by_data(config))
    counts = data.prepare()
    if isinstance(source, PublishedModel):
        source.download()
    if data.has("test"):
        data.evaluation_batches("test")
    return counts


@dataclass(frozen=True)
class Parts:
    """The code that a run is built from. A folder records the names of the user's own, and never imports them."""

    layer: LayerClass
    task: type[Task]
    data: TaskData | None

    def try_layer(self, config: Config, device: torch.device) -> None:
        check_before_training(self.layer, config.model, self.task.has_encoder(), device)

    def own_classes(self, config: Config) -> dict[str, str]:
        """The names of the task and the data module, where they are not those that the settings imply."""
        data_class = self.task.data_class if self.data is None else type(self.data)
        usual = task_class(config.task)
        pairs = {"task": (self.task, usual), "data": (data_class, usual.data_class)}
        return {part: given.__name__ for part, (given, implied) in pairs.items() if given is not implied}


@dataclass(frozen=True)
class Start:
    module: TrainingModule
    data: TaskData
    origin: Origin | None = None
    """What the run folder has yet to record of `model.pretrained`."""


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
                if (start := start_run(self.config, folder, self.parts)) is None:
                    return self._already_finished()
                if start.module.step == 0:
                    self.parts.try_layer(start.module.config, device)
                settle_precision(start.module, device)
                with self._explaining_failed_writes():
                    open_folder(folder, start)
                announce(folder, start, device)
                if not start.module.state.has_trained(train.steps):
                    with workers(work, train.devices, device) if work else nullcontext():
                        early_end = self._train(trainer, start, stop)
                    if early_end:
                        raise early_end
                with self._explaining_failed_writes():
                    return finish_run(start, folder, device)

    def follow(self, cluster: ClusterEnvironment) -> None:
        """Any other rank. It never leaves on a signal by itself, which would strand rank 0."""
        with self._explaining_faults(is_writer=False) as stop, stop.deferring():
            trainer = build_trainer(self.config.train, cluster, self.folder.lightning)
            start = start_run(self.config, self.folder, self.parts)
            if start is None or start.module.state.has_trained(self.config.train.steps):
                return
            settle_precision(start.module, trainer.strategy.root_device)
            early_end = self._train(trainer, start, stop)
            # A launcher needs the status. For our own workers, rank 0 speaks.
            if early_end and not isinstance(cluster, OneMachine):
                raise early_end

    def _train(self, trainer: Trainer, start: Start, stop: StopRequests) -> RunStopped | None:
        """Returns why the run cannot go on to its final evaluation, if it cannot."""
        module, failure = start.module, None
        module.observed = bool(self.callbacks)
        if any(getattr(callback, "verbose", False) for callback in self.callbacks):
            logging.getLogger("lightning.pytorch").setLevel(logging.INFO)  # `quiet` puts it back.
        use_precision(trainer, module.state.precision)
        if trainer.strategy.root_device.type == "cpu":
            reuse_freed_memory()
        callbacks = run_callbacks(module, self.folder, stop, self.callbacks, trainer.is_global_zero)
        trainer.callbacks += callbacks  # type: ignore[attr-defined]
        with stop.deferring(), explaining_failed_compilation():
            try:
                trainer.fit(module, datamodule=start.data)
            except TrainingFailed as error:
                failure = RunStopped(self._with_advice(str(error)))
            # A signal that came after the last step still ends the command, which may have more runs to train.
            reason = next(filter(None, distributed.gathered(stop.reason or stop.signal)), None)
            if trainer.is_global_zero and not failure:
                requeue_if_warned(reason)
            distributed.gathered(None)  # A launcher kills every rank once one has left.
        if reason is None and module.state.has_trained(self.config.train.steps):
            return failure
        return failure or self._stopped_by(reason or BY_CALLBACK)

    def _already_finished(self) -> dict[str, Any]:
        say(f"{self.folder.path} has already finished. Raise train.steps to continue it, or choose another --out.")
        if not self.folder.report.exists():
            draw_report(self.folder, self.config)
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


def start_run(config: Config, folder: RunFolder, parts: Parts) -> Start | None:
    """Check everything that can be refused, and write nothing. Returns None if the run has already finished."""
    check_same_layer(folder.layer_name() or parts.layer.__name__, parts.layer, folder)
    config = with_layer_settings(config, parts.layer)
    if not folder.has_work():
        return _afresh(config, parts)
    if config.model.pretrained and (origin := Origin.load(folder)):
        config = origin.adopt(config)
    config = read_as_version(config, folder.format_version())
    check_same_settings(folder, config)
    summary = folder.read_summary()
    if summary and config.train.steps == folder.read_config().train.steps:
        _check_same_classes(folder, config, parts, summary.get("own_classes"))
        check_same_data(folder, summary["data_hashes"], _reopened_data(config, folder, parts).hashes)
        return None
    if checkpoint := newest_checkpoint(folder):
        return _resumed(config, folder, parts, checkpoint)
    require(not summary, f"{folder.path} is finished and has no checkpoint to continue from; choose another --out.")
    say(f"{folder.path} has no whole checkpoint, so the run starts again from step 0.")
    return _afresh(config, parts)


def _afresh(asked: Config, parts: Parts) -> Start:
    source, config, data = _open(asked, parts.task, parts.data)
    data.prepare()
    task = parts.task(config, data.codec, parts.layer)
    check_task(task, parts.layer, data)
    state = TrainState(config.train.steps, data.hashes, layer_name(parts.layer), parts.own_classes(config))
    rank_zero_only(task.warn_of_unused)(asked, data)
    if source is not None:
        state.new_parts = inherit(source, task, data)
        for notice in notices(source, asked, task, state.new_parts):
            rank_zero_only(say)(notice)
    return Start(TrainingModule(task, state=state), data, None if source is None else source.origin)


def _open(config: Config, task: type[Task], data: TaskData | None) -> tuple[Source | None, Config, TaskData]:
    """The pretrained model if there is one, and the settings and data module that follow from it."""
    task.check(config)
    require(data or hasattr(task, "data_class"), f"{task.__name__} lacks data_class; see docs/tasks.md.")
    if not config.model.pretrained:
        return None, config, data or task.data_class(config)
    source = open_source(config.model.pretrained)
    config = source.origin.adopt(config)
    return source, config, data_for(source, config, task, data)


def _resumed(config: Config, folder: RunFolder, parts: Parts, checkpoint: Checkpoint) -> Start:
    state = checkpoint.state
    check_same_layer(state.layer, parts.layer, folder)
    _check_same_classes(folder, config, parts, state.own_classes)
    data = _reopened_data(config, folder, parts)
    check_same_data(folder, state.data_hashes, data.hashes)
    data.prepare()
    state.schedule_length = state.schedule_length or config.train.steps  # A run of no steps has had no schedule.
    state.own_classes = parts.own_classes(config)
    module = TrainingModule(parts.task(config, data.codec, parts.layer), state=state)
    try:
        module.model.load_state_dict(checkpoint.weights)
    except RuntimeError as error:
        raise UserError(
            f"The model's code has changed since {folder.path} was started: {in_one_line(error):.200}\n"
            "Restore it to continue the run, or choose another --out."
        ) from None
    module.saved_optimizer_state = checkpoint.optimizer or None
    return Start(module, data)


def _reopened_data(config: Config, folder: RunFolder, parts: Parts) -> TaskData:
    data = parts.data or parts.task.data_class(config, parts.task.load_codec(folder.path))
    data.config = replace(data.config, model=config.model)
    return data


def _check_same_classes(folder: RunFolder, config: Config, parts: Parts, stored: dict[str, str] | None) -> None:
    given = parts.own_classes(config)
    for part in "task", "data":
        before, now = ((names or {}).get(part, "the usual one") for names in (stored, given))
        if stored is None and part in given:
            warn(f"{folder.path} is too old to record its {part} class, which is taken to be {now}.")
        require(
            stored is None or before == now,
            f"{folder.path} holds a run whose {part} class was {before} and is now {now}.\n"
            f"Pass the same `{part}=` to fit, or choose another --out.",
        )


def open_folder(folder: RunFolder, start: Start) -> None:
    """Each step may be cut short by a kill, and done again."""
    state = start.module.state
    folder.rewind(state.step)
    folder.write_config(start.module.config)
    start.data.codec.save(folder.path)
    if start.origin:
        start.origin.save(folder)
    if state.selection.weights:
        save_weights(folder, state.selection.weights, state.layer)
    else:
        folder.weights.unlink(missing_ok=True)


def announce(folder: RunFolder, start: Start, device: torch.device) -> None:
    config = start.module.config
    if config.log.progress:
        size, place = count_parameters(start.module.model), describe_devices(device, config.train)
        place += f" with {describe_matmuls(start.module.state.precision, device)}"
        task = (start.module.state.own_classes or {}).get("task", config.task)
        say(f"{config.model.kind} {task} model, {size:,} parameters, on {place}, in {folder.path}")
    if start.module.step:
        say(f"Resuming from step {start.module.step}.")


def finish_run(start: Start, folder: RunFolder, device: torch.device) -> dict[str, Any]:
    """Validate the selected weights on the whole split, in float32. summary.json marks the run as done."""
    began, task, data, state = time.perf_counter(), start.module.task, start.data, start.module.state
    config, model = task.config, task.model
    if state.step < config.train.steps:
        say(f"A callback stopped the run early, at step {state.step} of {config.train.steps}.")
    if state.selection.weights:
        model.load_state_dict(state.selection.weights)
    else:  # A run of no steps has had no validation, and no checkpoint.
        save_checkpoint(folder, Checkpoint(state, start.module.whole_weights(), {}), config.train.keep_checkpoints)

    measurement = task.to(device).measure(data.evaluation_batches("valid"))
    for path, level in zip(model.decoder.error_paths, measurement.squared_errors(), strict=True):
        path.drift.reference.fill_(level)
    save_weights(folder, model.state_dict(), state.layer)
    model.decoder.control_drift(config.model.drift)
    if model.decoder.drift is not None:
        measurement = task.measure(data.evaluation_batches("valid"))

    embeddings = [module for module in model.modules() if isinstance(module, TokenEmbedding)]
    summary = {
        "step": state.step,
        "stopped_early": state.step < config.train.steps,
        "selected_steps": state.selection.steps,
        "valid": task.metrics(data, "valid", measurement),
        "labels": {name: metric.label for name, metric in task.judged_by.items()},
        "samples": task.samples(data),
        "parameters": {"total": count_parameters(model), "embedding": sum(map(count_parameters, embeddings))},
        "flops_per_token": task.flops_per_token(data),
        "tokens": state.tokens,
        "data": data.prepare(),
        "data_hashes": state.data_hashes,
        "own_classes": state.own_classes,
        "versions": _versions(),
        "device": describe_devices(device, config.train),
        "precision": state.precision,
        "train_seconds": state.train_seconds,
        "wall_seconds": state.wall_seconds + time.perf_counter() - began,
    }
    write_json(folder.summary, summary)
    draw_report(folder, config)
    return summary


def draw_report(folder: RunFolder, config: Config) -> None:
    if config.log.report:
        from pcformer.report.curves import write_report

        write_report([folder], folder.report)


def _versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "lightning", "sentencepiece")}
    return {"pcformer": pcformer.__version__, "python": platform.python_version()} | libraries
