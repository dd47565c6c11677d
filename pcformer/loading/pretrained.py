"""Starting a run from `model.pretrained`: a published model, or an earlier run."""

import re
from collections.abc import Iterator
from dataclasses import replace

import torch

from pcformer.config import Config, ModelConfig
from pcformer.data.classification import LabelledCodec
from pcformer.data.module import Codec, TaskData
from pcformer.data.tokenizer import Tokenizer
from pcformer.errors import require
from pcformer.loading.calibration import calibrate
from pcformer.loading.earlier_run import EarlierRun, tokenizer_of
from pcformer.loading.families import Weights
from pcformer.loading.published import PublishedModel
from pcformer.model.norms import Standardiser
from pcformer.runs.folder import RunFolder
from pcformer.tasks import Task, task_class

Source = PublishedModel | EarlierRun

# The last factor of each path that a source may lack. Gains, filters and gates start at zero in any model.
_STARTING_AT_ZERO = re.compile(
    r"\.(ffn\.up_error|ffn\.added\.down|cross_attention\.output|error_path\.(.+\.)?output)\."
)
_RISKY_RATE_MULTIPLE = 10


def open_source(name: str) -> Source:
    return EarlierRun(name) if RunFolder(name).config.is_file() else PublishedModel(name)


def resolved(config: Config) -> Config:
    """The settings as `fit` will use them: with the shape of `model.pretrained`, and its defaults for the unset."""
    return open_source(config.model.pretrained).origin.adopt(config) if config.model.pretrained else config


def data_for(source: Source, config: Config, given: TaskData | None = None) -> TaskData:
    """The task's data module with the source's codec, or the user's own once it is seen to have the same tokenizer."""
    codec = _inherited_codec(source, config)
    if given is None:
        return task_class(config.task).data_class(config, codec)
    given.config = replace(given.config, model=config.model)
    if isinstance(codec, Tokenizer):
        own = tokenizer_of(given.codec)
        require(
            own and own.digest == codec.digest,
            "The data module has another tokenizer than model.pretrained; give it `open_source(name).tokenizer`.",
        )
    return given


def _inherited_codec(source: Source, config: Config) -> Codec | None:
    """Between text and frames only the decoder carries over, and the data makes its own codec."""
    if config.task != "frames":
        return source.tokenizer
    return source.codec if isinstance(source, EarlierRun) and source.config.task == "frames" else None


def inherit(source: Source, task: Task, data: TaskData) -> list[str]:
    """Copy each weight that the source has under the same name. Returns the names of the other parameters."""
    model, weights = task.model, _fitting_weights(source, task)
    model.load_state_dict(weights, strict=False)
    new_parts = [name for name, _ in model.named_parameters() if name not in weights]
    require(
        new_parts or not task.config.train.new_parts_only,
        f"This model has no parts that {task.config.model.pretrained} lacks, so train.new_parts_only would train "
        "nothing; leave it out, or choose another model.kind.",
    )
    for name in new_parts:
        if _STARTING_AT_ZERO.search(name):
            torch.nn.init.zeros_(model.get_parameter(name))
    unmeasured = [
        module
        for name, module in model.named_modules()
        if isinstance(module, Standardiser) and f"{name}.mean" not in weights
    ]
    if unmeasured:
        calibrate(model, unmeasured, data)
    return new_parts


def notices(source: Source, asked: Config, task: Task, new_parts: list[str]) -> Iterator[str]:
    """What the source has decided, and warnings of settings that would undo what it has learned."""
    model, train, origin = task.config.model, task.config.train, source.origin
    if task.config.log.progress and train.steps:
        size = sum(task.model.get_parameter(name).numel() for name in new_parts)
        old = "are frozen" if train.new_parts_only else f"train at rate {train.lr:g}"
        new = f", and {size:,} new ones train at {train.new_parts_lr or train.lr:g}" if new_parts else ""
        yield f"Starting from {model.pretrained} with context {model.context}. Its parameters {old}{new}."
    if overruled := origin.overruled(asked):
        yield f"The shape and tokenizer of {model.pretrained} replace {', '.join(overruled)}."
    if train.steps and not train.new_parts_only and train.lr > _RISKY_RATE_MULTIPLE * origin.rate:
        yield (
            f"Warning: train.lr {train.lr:g} may wreck trained weights of this width. Left out, it is {origin.rate:g}."
        )
    if isinstance(source, EarlierRun) and _changes_error_path(source.config.model, model):
        yield (
            f"Warning: {model.pretrained} was trained with another model.kind or model.predictive, "
            "so this run may not start from its loss."
        )


def _changes_error_path(before: ModelConfig, now: ModelConfig) -> bool:
    return before.kind != "plain" and (before.kind, before.predictive) != (now.kind, now.predictive)


def _fitting_weights(source: Source, task: Task) -> Weights:
    weights, ours = source.weights(), task.model.state_dict()
    # Drift levels are measured on a run's own data, and a head means nothing for other classes.
    keep_head = isinstance(source, EarlierRun) and _labels(source.codec) == _labels(task.codec)
    fitting = {}
    for name, tensor in weights.items():
        if name.endswith(".drift.reference") or (name.startswith("head.") and not keep_head):
            continue
        if name.endswith(".positions.table.weight"):
            tensor = tensor[: task.config.model.context]
        if name in ours and tensor.shape == ours[name].shape:
            fitting[name] = tensor
    return fitting


def _labels(codec: object) -> list[str] | None:
    return codec.labels if isinstance(codec, LabelledCodec) else None
