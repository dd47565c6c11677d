"""Building a new model from its settings, its data and the user's own classes."""

import tempfile
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
from lightning.pytorch.utilities import rank_zero_only

from pcformer.config import Config, expand_home, flatten, override
from pcformer.config.paths import WITHHELD, without_local_paths
from pcformer.config.reading import HUB_SETTINGS, choices, chosen_settings, inheriting
from pcformer.console import mention, say
from pcformer.data.batches import Batch
from pcformer.data.module import Codec, TaskData
from pcformer.data.named import NamedDataModule
from pcformer.data.subwords import given_tokenizer
from pcformer.data.tokenizer import load_tokenizer
from pcformer.errors import require
from pcformer.fingerprint import digest_of_code
from pcformer.learning.solvers import solver_class
from pcformer.loading.origin import Origin
from pcformer.loading.pretrained import data_for, fingerprinted_origin, freezes_base, inherit, notices
from pcformer.loading.run import Source, is_published, open_model, open_source, source_weights
from pcformer.model.custom import check_before_training, find_layer, layer_name
from pcformer.model.decoder import LayerClass
from pcformer.runs.files import read_json, write_json
from pcformer.runs.folder import RunFolder, is_run
from pcformer.tasks import Task, task_class
from pcformer.tasks.custom import check_task
from pcformer.training.checkpoints import TrainState


@dataclass(frozen=True)
class Parts:
    """The code that a run is built from. A folder records the names of the user's own, and never imports them."""

    layer: LayerClass
    task: type[Task]
    data: TaskData | None = None
    solver: type | None = None
    """Of predictive-coding learning. Unpickling it imports its module in a worker."""

    @classmethod
    def of(cls, config: Config, layer: LayerClass | str | None, task: type[Task] | None, data: Any = None) -> "Parts":
        own = task_data_of(data)
        require(
            data is None or own is not None,
            f"`data` takes a data module of pcformer's, and a {type(data).__name__} is none. "
            "Train on it with pcformer.TrainingModule and a Trainer of your own.",
        )
        return cls(find_layer(layer), task or task_class(config.task), own)

    def for_training(self, config: Config) -> "Parts":
        """With the solver, which a model does not need in order to be opened."""
        return replace(self, solver=solver_class(config.learning.solver) if config.learning.rule == "pc" else None)

    def check_layer(self, config: Config, device: torch.device) -> None:
        check_before_training(self.layer, config.model, self.task.has_encoder(), device)

    def own_classes(self, config: Config) -> dict[str, str]:
        """The names of the task and the data module, where they are not those that the settings imply."""
        data_class = self.task.data_class if self.data is None else type(self.data)
        usual = task_class(config.task)
        pairs = {"task": (self.task, usual), "data": (data_class, usual.data_class)}
        return {part: given.__name__ for part, (given, implied) in pairs.items() if given is not implied}

    def fingerprints(self) -> dict[str, str | None]:
        """Of the user's code. None for a class of pcformer's."""
        classes = {"layer": self.layer, "task": self.task, "solver": self.solver}
        return {part: digest_of_code(given) for part, given in classes.items() if given is not None}

    def check_same_code(self, stored: dict[str, Any], run: Path | str, cure: str) -> None:
        for part, digest in self.fingerprints().items():
            name = getattr(self, part).__name__
            if part not in stored and digest:
                say(f"{run} has no record of the code of {name}, which is taken to be unchanged.")
            require(
                stored.get(part, digest) == digest,
                f"The code of the {part} {name} has changed since {run} was started.\n{cure}",
            )


def task_data_of(datamodule: Any) -> TaskData | None:
    """None for a data module that is not pcformer's."""
    if isinstance(datamodule, NamedDataModule):
        return datamodule.task_data
    return datamodule if isinstance(datamodule, TaskData) else None


@dataclass(frozen=True)
class TokenIds:
    """The codec of a model whose tokens were made elsewhere. It knows only how many there are."""

    vocab_size: int
    start_id: int = 0

    def save(self, folder: Path) -> None:
        write_json(RunFolder(folder).token_ids, {"vocab_size": self.vocab_size})


def load_codec(folder: RunFolder, task: type[Task]) -> Codec:
    if folder.token_ids.exists():
        return TokenIds(**read_json(folder.token_ids))
    return task.load_codec(folder.path)


@dataclass(frozen=True)
class Trainable:
    """A model, with what its training has to remember."""

    task: Task
    parts: Parts
    state: TrainState
    data: TaskData | None
    """The data that it was built for."""
    origin: Origin | None = None
    """Of `model.pretrained`."""

    def describe(self, folder: RunFolder, config: Config) -> None:
        """Write all that it takes to open the weights."""
        folder.write_config(config)
        self.task.codec.save(folder.path)
        inputs = {"data": self.state.data_hashes, "own_classes": self.state.own_classes}
        write_json(folder.fingerprints, self.parts.fingerprints() | inputs)
        if self.origin:
            self.origin.save(folder)


def open_data(config: Config, parts: Parts) -> tuple[Source | None, Config, TaskData]:
    """The pretrained model if there is one, and the settings and data module that follow from it."""
    task = parts.task
    task.check(config)
    require(parts.data or hasattr(task, "data_class"), f"{task.__name__} lacks data_class; see docs/how-to/tasks.md.")
    if not config.model.pretrained:
        return None, config, parts.data or task.data_class(config)
    source = open_source(config.model.pretrained)
    config = source.origin.adopt(config)
    return source, config, data_for(source, config, task, parts.data)


def build(
    asked: Config,
    config: Config,
    parts: Parts,
    codec: Codec,
    source: Source | None = None,
    data: TaskData | None = None,
    batches: Callable[[Task], Iterable[Batch]] = lambda task: (),
) -> Trainable:
    """A new model. `asked` are the settings as the user gave them, and `batches` stand in for missing `data`."""
    weights = {} if source is None else source_weights(source)  # First, since reading takes twice their memory.
    task = parts.task(config, codec, parts.layer)
    state = TrainState(config.train.steps, layer=layer_name(parts.layer), own_classes=parts.own_classes(config))
    if data is not None:
        check_task(task, parts.layer, data)
        state.data_hashes = data.fingerprint
    rank_zero_only(task.warn_of_unused)(asked, data)
    if source is None:
        return Trainable(task, parts, state, data)
    state.new_parts = inherit(source, weights, task, data or batches(task))
    for notice in notices(source, asked, task, state.new_parts):
        rank_zero_only(say)(notice)
    inherited = (name for name, _ in task.model.named_parameters() if not state.trains(name))
    return Trainable(task, parts, state, data, fingerprinted_origin(source, inherited if freezes_base(config) else ()))


def with_settings_of(data: TaskData, config: Config, is_built: bool = False) -> Config:
    """With the data module's task and data, so that `evaluate` and `attack` find its splits later.

    A model that is not built yet also takes its context, unless the user has set one.
    """
    theirs, ours, by_user = flatten(data.config), flatten(config), choices(config).by_user
    require(
        config.task == data.config.task or not (is_built or "task" in chosen_settings(config)),
        f"The model's task is {config.task}, and the data module's is {data.config.task}.",
    )
    keys = {"task", "train.batch_tokens", "data.train", "data.valid", "data.test", *HUB_SETTINGS}
    keys |= {key for key in chosen_settings(data.config) if key.startswith("data.")}
    if not is_built and "model.context" not in by_user:
        keys.add("model.context")
    if replaced := sorted(key for key in keys & by_user if ours[key] != theirs[key]):
        mention(f"The data module's settings replace {', '.join(replaced)}.")
    config = inheriting(config, {key: theirs[key] for key in keys})
    return override(config, {key: theirs[key] for key in replaced})


def without_unused_data(config: Config) -> Config:
    """For a model that trains on the user's own loaders. Any part of `data.train` may be among their examples."""
    return config if config.data.hub else override(config, {"data.train": WITHHELD})


def public_settings(config: Config, origin: Origin | None) -> dict[str, Any]:
    """The settings as a logger may publish them: nested plain values, and no local path."""
    public = without_local_paths(config, pretrained_on_hub=bool(origin and origin.revision))
    settings: dict[str, Any] = asdict(public) | {"out": Path(config.out).name}
    for name, value in settings["model"]["layer"].items():
        if isinstance(value, str | Path) and expand_home(value).is_absolute():
            settings["model"]["layer"][name] = WITHHELD
    return settings


def find_codec(tokenizer: Any) -> Codec:
    """From a codec of ours, a tokenizer of `transformers`, a tokenizer's file, or a model's folder or hub name."""
    if isinstance(tokenizer, _SavesPretrained):
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            return load_tokenizer(folder)
    if not isinstance(tokenizer, str | Path):
        return tokenizer
    if is_run(tokenizer) or (is_published(tokenizer) and tokenizer != "bytes"):
        return open_model(tokenizer).codec
    return given_tokenizer(str(tokenizer))


@runtime_checkable
class _SavesPretrained(Protocol):
    def save_pretrained(self, folder: str) -> Any: ...
