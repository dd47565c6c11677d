"""Starting a run from `model.pretrained`: a published model, or an earlier run."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count, islice

import numpy as np
import torch
from torch import Tensor

from pcformer.config import Config, expand_home
from pcformer.console import say
from pcformer.data.batches import Batch
from pcformer.data.classification import LabelledCodec
from pcformer.data.module import TaskData
from pcformer.data.tokenizer import Tokenizer
from pcformer.errors import require
from pcformer.loading.families.family import Weights, require_placed, within_context
from pcformer.loading.origin import Origin, source_fingerprint
from pcformer.loading.published import PublishedModel
from pcformer.loading.run import Source, open_source, tokenizer_of
from pcformer.model import start_at_zero
from pcformer.model.decoder import count_parameters
from pcformer.model.lora import is_adapter
from pcformer.model.state import real_positions
from pcformer.model.transformer import Standardiser
from pcformer.tasks import Task
from pcformer.tasks.model import TaskModel

_RISKY_LR_MULTIPLE = 10
BATCHES, BATCH_TOKENS = 4, 512
"""How much data `calibrate` reads."""
SMALLEST_DEVIATION = 0.1
"""As a share of the median standard deviation, so that a nearly constant channel is not amplified."""


def resolved(config: Config) -> Config:
    """The settings as `fit` will use them, with the shape and the defaults of `model.pretrained`."""
    return open_source(config.model.pretrained).origin.adopt(config) if config.model.pretrained else config


def freezes_base(config: Config) -> bool:
    return config.train.new_parts_only or bool(config.model.lora.rank)


def fingerprinted_origin(source: Source, frozen: Iterable[str]) -> Origin:
    """The origin as a run records it. Hashing reads all the weights, so merely opening a model does not."""
    origin = replace(source.origin, fingerprint=source_fingerprint(source.name), frozen=list(frozen))
    is_local = origin.frozen and origin.revision is None
    return replace(origin, path=str(expand_home(source.name).absolute())) if is_local else origin


def has_changed(origin: Origin, name: str) -> bool:
    """Whether the model `name` is here, and differs from the one that a run with this origin started from."""
    recorded = origin.fingerprint or origin.revision
    return recorded is not None and source_fingerprint(name) not in (None, recorded)


def data_for(source: Source, config: Config, kind: type[Task], given: TaskData | None = None) -> TaskData:
    """The task's data module with the source's codec, or the `given` one if it has the same tokenizer."""
    codec = kind.inherited_codec(config, source.tokenizer, source.codec)
    if given is None:
        return kind.data_class(config, codec)
    given.config = replace(given.config, model=config.model)
    if isinstance(codec, Tokenizer):
        own = tokenizer_of(given.codec)
        require(
            own and own.digest == codec.digest,
            "The data module has another tokenizer than model.pretrained; give it `open_source(name).tokenizer`.",
        )
    return given


def inherit(source: Source, weights: Weights, task: Task, data: TaskData | Iterable[Batch]) -> list[str]:
    """Copy each of the source's weights that has a place here. Returns the names of the other parameters but LoRA's."""
    if isinstance(source, PublishedModel):
        source.family.check_use(task.config)
        source.origin.warn_of_long_context(task.config.model)
    model, weights = task.model, _fitting_weights(source, weights, task)
    model.load_state_dict(weights, strict=False)
    new_parts = [name for name, _ in model.named_parameters() if name not in weights and not is_adapter(name)]
    require(
        new_parts or task.config.model.lora.rank or not task.config.train.new_parts_only,
        f"This model has no parts that {task.config.model.pretrained} lacks, so train.new_parts_only would train "
        "nothing; leave it out, or choose another model.kind.",
    )
    start_at_zero(model, new_parts)
    unmeasured = [
        module
        for name, module in model.named_modules()
        if isinstance(module, Standardiser) and f"{name}.mean" not in weights
    ]
    if unmeasured:
        calibrate(model, unmeasured, data)
    return new_parts


def notices(source: Source, asked: Config, task: Task, new_parts: list[str]) -> Iterator[str]:
    """The lines that `fit` prints about the source, and about settings that could spoil its weights."""
    model, train, origin = task.config.model, task.config.train, source.origin
    if task.config.log.progress and train.steps:
        size = sum(task.model.get_parameter(name).numel() for name in new_parts)
        adapters = sum(weight.numel() for name, weight in task.model.named_parameters() if is_adapter(name))
        own, rate = max(1, count_parameters(task.model) - size - adapters), train.new_parts_lr or train.lr
        old = "are frozen" if freezes_base(task.config) else f"train at learning rate {train.lr:g}"
        new = f", and {size:,} new ones ({size / own:.1%} more) train at learning rate {rate:g}" if new_parts else ""
        yield f"Starting from {model.pretrained} with context {model.context}. Its parameters {old}{new}."
        if adapters:
            share = f"{adapters:,} parameters ({adapters / own:.1%} more)"
            yield f"LoRA of rank {model.lora.rank} trains {share} at learning rate {train.lr:g}."
    if overruled := origin.overruled(asked):
        yield f"The shape and tokenizer of {model.pretrained} replace {', '.join(overruled)}."
    if train.steps and not freezes_base(task.config) and train.lr > _RISKY_LR_MULTIPLE * origin.default_lr():
        yield (
            f"Warning: train.lr {train.lr:g} may wreck trained weights of this width. "
            f"The default is {origin.default_lr():g}."
        )
    before = source.config.model
    if before.has_error_path and (before.kind, before.predictive) != (model.kind, model.predictive):
        yield (
            f"Warning: {model.pretrained} was trained with another model.kind or model.predictive, "
            "so this run may not start from its loss."
        )


def _fitting_weights(source: Source, weights: Weights, task: Task) -> Weights:
    """The source's weights that fit the task's model. A published model must fit its own task entirely."""
    # Drift levels are measured on a run's own data, and a head means nothing for other classes.
    stale = () if _labels(source.codec) == _labels(task.codec) else ("head.",)
    weights = {
        name: tensor
        for name, tensor in within_context(weights, task.config.model.context).items()
        if not name.startswith(stale) and not name.endswith(".drift.reference")
    }
    ours = task.model.state_dict()
    left = [name for name, tensor in weights.items() if name not in ours or tensor.shape != ours[name].shape]
    if isinstance(source, PublishedModel) and source.config.task == task.config.task:
        require_placed(left, "this model")
    if left:
        size = sum(weights[name].numel() for name in left)
        say(f"This model has no place for {size:,} weights of {source.name}, such as {left[0]}; they are left out.")
    return {name: tensor for name, tensor in weights.items() if name not in left}


def _labels(codec: object) -> list[str] | None:
    return codec.labels if isinstance(codec, LabelledCodec) else None


@torch.no_grad()
def calibrate(model: TaskModel, standardisers: Sequence[Standardiser], data: TaskData | Iterable[Batch]) -> None:
    """Set each channel's mean and standard deviation from the first training rows, which are the same on every rank.

    One pass is enough while the error paths have no effect on the output. A row's first position is left out: it
    serves as an attention sink, with values hundreds of times those of any other.
    """
    seen: dict[Standardiser, list[Tensor]] = {standardiser: [] for standardiser in standardisers}

    def record(standardiser: Standardiser, inputs: tuple[Tensor]) -> None:
        real = real_positions(batch.row_lengths(), batch.inputs.shape[1])
        values = inputs[0][:, 1:][real[:, 1:]].double()
        seen[standardiser].append(torch.stack([torch.ones_like(values), values, values.square()]).sum(1))

    hooks, training = [standardiser.register_forward_pre_hook(record) for standardiser in seen], model.training
    for batch in islice(_first_batches(data) if isinstance(data, TaskData) else data, BATCHES):
        model.summed_loss(model.eval().decode(batch), batch)
    model.train(training)
    for hook in hooks:
        hook.remove()
    for standardiser, sums in seen.items():
        _set_statistics(standardiser, *torch.stack(sums).sum(0))


def _first_batches(data: TaskData) -> Iterator[Batch]:
    """Small batches that depend neither on the batch size nor on the number of devices."""
    rng, parts = np.random.default_rng(data.config.seed), data.config.train.batch_tokens // BATCH_TOKENS
    for step in count():
        rows = data.training_rows(step)
        for share in np.array_split(rows, np.clip(parts, 1, len(rows))):
            yield data.training_batch(share, rng)


def _set_statistics(standardiser: Standardiser, positions: Tensor, total: Tensor, squares: Tensor) -> None:
    mean = total / positions
    deviation = (squares / positions - mean.square()).clamp(min=0).sqrt()
    if deviation.median() > 0:
        standardiser.mean.copy_(mean)
        standardiser.deviation.copy_(deviation.clamp(min=SMALLEST_DEVIATION * deviation.median()))
