"""Train a run to its end, or continue it."""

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
from pcformer.errors import RunInterrupted, RunStopped
from pcformer.loading.run import save_weights
from pcformer.model.decoder import LayerClass, PredictiveDecoderLayer, count_parameters, training_flops_per_token
from pcformer.model.vocabulary import TokenEmbedding
from pcformer.runs.files import write_json
from pcformer.runs.folder import RunFolder, locked
from pcformer.tasks import Task
from pcformer.training import distributed
from pcformer.training.allocator import reuse_freed_memory
from pcformer.training.callbacks import RunKeeper
from pcformer.training.checkpoints import Checkpoint, save_checkpoint
from pcformer.training.distributed import OneMachine, find_cluster
from pcformer.training.hardware import (
    build_trainer,
    describe_devices,
    explaining_failed_compilation,
    explaining_out_of_memory,
    quiet,
)
from pcformer.training.start import Start, start_run
from pcformer.training.stopping import SIGNAL_NAMES, Interrupted, StopRequests, requeue_if_warned
from pcformer.training.workers import pack, workers


def fit(
    config: Config | str | Path | None = None,
    *,
    layer: LayerClass = PredictiveDecoderLayer,
    data: TaskData | None = None,
    task: type[Task] | None = None,
    callbacks: Sequence[Callback] = (),
) -> dict[str, Any]:
    """Train into the folder `config.out`, or continue the run that is there, and return its summary.

    `config` may also be a recipe's name or a YAML file. `data` replaces the task's own data module, and with it
    `task` may replace the task's class, for data that needs other final figures.
    A run that ends early raises `RunStopped`, which is a `RunInterrupted` if a signal ended it.
    Under torchrun or srun, ranks other than 0 return an empty summary.
    """
    config = with_absolute_paths(config if isinstance(config, Config) else load_config(config))
    job, cluster = _Job(config, RunFolder(config.out), layer, data, task, callbacks), find_cluster(config.train)
    if cluster.global_rank() == 0:
        return job.lead(cluster)
    job.follow(cluster)
    return {}


@dataclass(frozen=True)
class _Job:
    config: Config
    folder: RunFolder
    layer: LayerClass
    data: TaskData | None
    task: type[Task] | None
    callbacks: Sequence[Callback]

    def lead(self, cluster: ClusterEnvironment) -> dict[str, Any]:
        """Rank 0, the only one that writes."""
        folder, train = self.folder, self.config.train
        work = pack(self.follow) if isinstance(cluster, OneMachine) and train.devices > 1 else None
        folder.require_ours()
        with self._explaining_faults(is_writer=True) as stop:
            trainer = build_trainer(train, self.callbacks, cluster)
            device = trainer.strategy.root_device
            with locked(folder.path):
                if (start := start_run(self.config, folder, self.layer, self.data, self.task)) is None:
                    return self._already_finished()
                with self._explaining_failed_writes():
                    open_folder(folder, start)
                announce(folder, start, device)
                if start.ledger.step < train.steps:
                    with workers(work, train.devices, device) if work else nullcontext():
                        early_end = self._train(trainer, start, stop)
                    if early_end:
                        raise early_end
                with self._explaining_failed_writes():
                    return finish_run(start, folder, device)

    def follow(self, cluster: ClusterEnvironment) -> None:
        """Any other rank. It never leaves on a signal by itself, which would strand rank 0."""
        with self._explaining_faults(is_writer=False) as stop, stop.deferring():
            trainer = build_trainer(self.config.train, self.callbacks, cluster)
            start = start_run(self.config, self.folder, self.layer, self.data, self.task)
            if start is None or start.ledger.step >= self.config.train.steps:
                return
            early_end = self._train(trainer, start, stop)
            # A launcher needs the status. For our own workers, rank 0 speaks.
            if early_end and not isinstance(cluster, OneMachine):
                raise early_end

    def _train(self, trainer: Trainer, start: Start, stop: StopRequests) -> RunStopped | None:
        """Returns why the run cannot go on to its final evaluation, if it cannot."""
        module, train = start.module, start.module.config.train
        # A replayed graph runs no Python, so users' callbacks would miss their hooks.
        module.use_cuda_graphs = (
            not self.callbacks
            and train.cuda_graph
            and module.model.capturable
            and not train.activation_checkpointing
            and trainer.world_size == 1
            and trainer.strategy.root_device.type == "cuda"
        )
        if trainer.strategy.root_device.type == "cpu":
            reuse_freed_memory()
        keeper = RunKeeper(start, self.folder, stop, trainer.is_global_zero)
        trainer.callbacks.append(keeper)  # type: ignore[attr-defined]
        with stop.deferring(), explaining_failed_compilation():
            try:
                trainer.fit(module, datamodule=start.data)
            finally:
                keeper.close()
            # A signal that came after the last step still ends the command, which may have more runs to train.
            reason = next(filter(None, distributed.gathered(keeper.stop_reason or stop.signal)), None)
            if trainer.is_global_zero and not keeper.failure:
                requeue_if_warned(reason)
            distributed.gathered(None)  # A launcher kills every rank once one has left.
        if keeper.failure:
            return RunStopped(self._with_advice(keeper.failure))
        return self._stopped_by(reason) if reason else None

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


def open_folder(folder: RunFolder, start: Start) -> None:
    """Each step may be cut short by a kill, and done again."""
    ledger = start.ledger
    folder.rewind(ledger.step)
    folder.write_config(start.module.config)
    start.data.codec.save(folder.path)
    if start.origin:
        start.origin.save(folder)
    if ledger.selection.weights:
        save_weights(folder, ledger.selection.weights, ledger.layer)
    else:
        folder.weights.unlink(missing_ok=True)


def announce(folder: RunFolder, start: Start, device: torch.device) -> None:
    config = start.module.config
    if config.log.progress:
        size, place = count_parameters(start.module.model), describe_devices(device, config.train)
        say(f"{config.model.kind} {config.task} model, {size:,} parameters, on {place}, in {folder.path}")
    if start.ledger.step:
        say(f"Resuming from step {start.ledger.step}.")


def finish_run(start: Start, folder: RunFolder, device: torch.device) -> dict[str, Any]:
    """Validate the selected weights on the whole split, in float32. summary.json marks the run as done."""
    began, task, data, ledger = time.perf_counter(), start.module.task, start.data, start.ledger
    config, model = task.config, task.model
    if ledger.selection.weights:
        model.load_state_dict(ledger.selection.weights)
    else:  # A run of no steps has had no validation, and no checkpoint.
        save_checkpoint(folder, Checkpoint(ledger, start.module.whole_weights(), {}), config.train.keep_checkpoints)

    measurement = task.to(device).measure(data.evaluation_batches("valid"))
    for path, level in zip(model.decoder.error_paths, measurement.squared_errors(), strict=True):
        path.drift.reference.fill_(level)
    save_weights(folder, model.state_dict(), ledger.layer)
    model.decoder.control_drift(config.model.drift)
    if model.decoder.drift is not None:
        measurement = task.measure(data.evaluation_batches("valid"))

    embeddings = [module for module in model.modules() if isinstance(module, TokenEmbedding)]
    summary = {
        "step": ledger.step,
        "selected_steps": ledger.selection.steps,
        "valid": task.metrics(data, "valid", measurement),
        "samples": task.samples(data),
        "parameters": {"total": count_parameters(model), "embedding": sum(map(count_parameters, embeddings))},
        "flops_per_token": training_flops_per_token(model, config.model),
        "tokens": ledger.tokens,
        "data": data.prepare(),
        "data_hashes": ledger.data_hashes,
        "versions": _versions(),
        "device": describe_devices(device, config.train),
        "train_seconds": ledger.train_seconds,
        "wall_seconds": ledger.wall_seconds + time.perf_counter() - began,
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
