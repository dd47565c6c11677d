"""What `fit` finds in its folder: nothing, a run to resume, or a finished run. It refuses a run of other inputs."""

from contextlib import nullcontext
from dataclasses import replace

from pcformer.config import Config
from pcformer.config.length import planned
from pcformer.console import say, warn
from pcformer.data.module import TaskData
from pcformer.errors import UserError, in_one_line, require
from pcformer.loading.origin import Origin
from pcformer.loading.pretrained import has_changed
from pcformer.loading.run import check_same_layer, frozen_base, with_frozen_weights
from pcformer.model.custom import with_layer_settings
from pcformer.runs.folder import RunFolder
from pcformer.runs.resuming import check_same_data, resumed_config
from pcformer.training.checkpoints import Checkpoint, newest_checkpoint
from pcformer.training.frozen import FrozenWeights
from pcformer.training.hardware import returning_freed_memory
from pcformer.training.module import TrainingModule
from pcformer.training.parts import Parts, Trainable, build, open_data


def start_run(config: Config, folder: RunFolder, parts: Parts) -> TrainingModule | None:
    """Check everything that can be refused, and write nothing. Returns None if the run has already finished."""
    with returning_freed_memory() if config.model.pretrained else nullcontext():
        return _started(config, folder, parts)


def _started(config: Config, folder: RunFolder, parts: Parts) -> TrainingModule | None:
    if not folder.has_work():
        return new_module(config, parts, run_by_fit=True)
    config, data = _checked(config, folder, parts)
    summary = folder.read_summary()
    if summary and config.train.steps == folder.read_config().train.steps:
        return None
    if checkpoint := newest_checkpoint(folder):
        return _resumed(config, folder, parts, data, checkpoint)
    require(not summary, f"{folder.path} is finished and has no checkpoint to continue from; choose another --out.")
    say(f"{folder.path} has no whole checkpoint, so the run starts again from step 0.")
    return new_module(config, parts, run_by_fit=True)


def new_module(asked: Config, parts: Parts, run_by_fit: bool = False) -> TrainingModule:
    """Under a Trainer of the user's, the schedules are fitted later, to that Trainer's length."""
    asked = with_layer_settings(asked, parts.layer)
    source, config, data = open_data(asked, parts)
    data.prepare()
    if run_by_fit:
        config = planned(config, data.steps_per_epoch)
    return TrainingModule.of(build(asked, config, parts, data.codec, source, data), run_by_fit)


def _checked(config: Config, folder: RunFolder, parts: Parts) -> tuple[Config, TaskData]:
    """The settings and the data module with which the run in the folder goes on."""
    check_same_layer(folder.layer_name() or parts.layer.__name__, parts.layer, folder.path)
    config = with_layer_settings(config, parts.layer)
    origin = Origin.load(folder) if config.model.pretrained else None
    config = origin.adopt(config) if origin else config
    config = resumed_config(folder, config, lambda stored: _reopened_data(stored, folder, parts).steps_per_epoch())
    if origin and config.model.pretrained and has_changed(origin, config.model.pretrained):
        require(
            origin.frozen,
            f"The weights of {config.model.pretrained} have changed since {folder.path} started from them.\n"
            "Choose another --out to start from the new ones. To go on with this run, which no longer reads them, "
            f"set `fingerprint` and `revision` in {folder.origin} to null.",
        )
        frozen_base(folder, config.model)
        say(f"{config.model.pretrained} has changed. The run keeps the earlier version, from which it started.")
    summary, fingerprints = folder.read_summary(), folder.read_fingerprints()
    if fingerprints or summary:
        _check_same_classes(folder, config, parts, (fingerprints or summary).get("own_classes"))
    data = _reopened_data(config, folder, parts)
    if stored := fingerprints.get("data") or summary.get("data_hashes"):
        check_same_data(folder, stored, data.fingerprint)
    cure = f"Restore it, or choose another --out. If the edit changes no result, delete {folder.fingerprints}."
    parts.check_same_code(fingerprints, folder.path, cure)
    return config, data


def _resumed(config: Config, folder: RunFolder, parts: Parts, data: TaskData, checkpoint: Checkpoint) -> TrainingModule:
    state = checkpoint.state
    check_same_layer(state.layer, parts.layer, folder.path)
    if not folder.summary.exists():
        _check_same_classes(folder, config, parts, state.own_classes)
    check_same_data(folder, state.data_hashes, data.fingerprint)
    data.prepare()
    if not state.schedule_length:  # A run of no steps has had no schedule.
        state.schedule_length = config.train.steps
    state.own_classes, state.data_hashes = parts.own_classes(config), data.fingerprint
    weights = with_frozen_weights(checkpoint.weights, folder, config.model, compact=True)
    task = parts.task(config, data.codec, parts.layer)
    try:
        task.model.load_state_dict(weights)
    except RuntimeError as error:
        raise UserError(
            f"The model's code has changed since {folder.path} was started: {in_one_line(error):.200}\n"
            "Restore it to continue the run, or choose another --out."
        ) from None
    module = TrainingModule.of(Trainable(task, parts, state, data, Origin.load(folder)), run_by_fit=True)
    module.frozen = FrozenWeights({name: tensor for name, tensor in weights.items() if name not in checkpoint.weights})
    module.saved_optimizer_state = checkpoint.optimizer or None
    return module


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
