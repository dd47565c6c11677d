"""Which settings have no effect, given the task and the other settings.

They are named and not refused, since a recipe or the variants of a comparison share their settings.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain

from pcformer.config import Config, flatten
from pcformer.console import mention

TEXT_SETTINGS = (
    *("data.hub", "data.subset", "data.revision", "data.encoding", "data.tokenizer", "data.vocab_size"),
    *("model.scale_embeddings", "objective.label_smoothing"),
)
"""What every task that reads text has in its `reads`."""
PER_TASK = (
    *TEXT_SETTINGS,
    *("data.text_column", "data.rows", "data.pair_column", "data.label_column", "data.exact_labels"),
    *("data.prompt_column", "data.completion_column", "data.messages_column", "data.loss_on"),
    *("data.minus_one_is_class", "data.source", "data.target", "data.prefix", "data.max_length_ratio", "data.frames."),
    *("model.encoder_layers", "model.encoder_ffn_ratio", "model.tie_embeddings", "model.predictive.query"),
    *("model.carry", "model.defence.", "curriculum.anchor_every", "curriculum.passes"),
)
"""The settings that a task reads only if its `reads` says so. A section's name ends in a dot."""

Unused = Iterator[tuple[tuple[str, ...], str]]
"""Settings or sections, with the reason why they have no effect."""

_excused: ContextVar[tuple[str, ...]] = ContextVar("excused", default=())

_FREE_ENERGY = "objective.beta", "objective.gamma", "objective.floor", "objective.predictor_penalty"
_OF_THE_PREDICTOR = tuple(f"model.predictive.{name}" for name in ("window", "precision", "query"))
_OF_A_LAYER = "error_width", "entry", "query", "window", "horizon", "precision"
_RESETS = "model.drift.reset_every", "model.drift.reset_above"


def unused_by_task(config: Config, reads: tuple[str, ...]) -> Unused:
    yield tuple(key for key in PER_TASK if not key.startswith(reads)), f"the task is {config.task}"


def unused_by_model(config: Config, keeps_standardiser: bool) -> Unused:
    model, predictive, drift = config.model, config.model.predictive, config.model.drift
    if not model.has_error_path:
        # A twin is still sized against the predictive layer that these describe.
        sizing = "place", "backbone", "error_width", "entry", "query", "window", "memory", "precision", "working_memory"
        kept = [*sizing] if model.ffn_width is None else []
        if model.ffn_width is None and model.observes_head:
            kept.append("observation")
        if keeps_standardiser:
            kept.append("standardise")
        idle = (f"model.predictive.{name}" for name in vars(predictive) if name not in kept)
        yield (*idle, "model.drift.", *_FREE_ENERGY), f"a {model.kind} model has no prediction error"
    elif model.kind != "predictive":
        yield (*_FREE_ENERGY, *(_OF_THE_PREDICTOR if model.ffn_width else ())), f"a {model.kind} twin has no predictor"
    if model.errors_at_output:
        standardises = keeps_standardiser or predictive.memory == "recall"
        idle = (f"model.predictive.{name}" for name in (_OF_A_LAYER if standardises else (*_OF_A_LAYER, "standardise")))
        yield (*idle, "model.drift.gain"), "model.predictive.place is output"
        if not model.observes_head:
            yield ("model.predictive.observation",), "an error path at the output predicts the embedding"
        yield _FREE_ENERGY, "the task loss trains the only predictor: model.predictive.place is output"
    if predictive.memory != "average":
        alpha = ("model.predictive.alpha",) if drift.gain == 1 else ()
        yield (*_RESETS, *alpha), f"model.predictive.memory is {predictive.memory}, not average"
    if (drift.reset_every or 0) >= model.context * model.carry:
        yield ("model.drift.reset_every",), f"the memory starts anew within {model.context * model.carry} positions"
    if model.positions not in ("rotary", "sinusoidal"):
        yield ("model.rotary_base",), f"model.positions is {model.positions}"
    if model.positions != "rotary":
        rotary = "model.rotary_share", "model.rotary_scaling", "model.rotary_scaling_range"
        yield rotary, f"model.positions is {model.positions}"
    if model.positions != "relative":
        yield ("model.relative_buckets", "model.relative_distance"), f"model.positions is {model.positions}"
    if model.rotary_scaling == 1:
        yield ("model.rotary_scaling_range",), "model.rotary_scaling is 1"
    if (
        model.layers == 1
        and model.positions in ("rotary", "relative", "none")
        and not (model.bigrams or model.observes_head)
    ):
        yield ("model.predictive.observation",), "the input of the only layer is the embedding"
    if model.bias:
        yield ("model.qkv_bias",), "model.bias gives every projection a bias"
    if model.ffn_width:
        yield ("model.ffn_ratio",), "model.ffn_width is set"
    if not model.lora.rank:
        yield ("model.lora.",), "model.lora.rank is not set"
    if not model.defence.attack:
        of_the_attack = (f"model.defence.{name}" for name in ("budget", "queries", "target", "weight"))
        yield tuple(of_the_attack), "model.defence.attack is not set"
    if model.defence.attack in ("charmer", "typos", "words"):
        yield ("model.defence.queries",), f"model.defence.attack is {model.defence.attack}"
    if not model.defence.freelb:
        yield ("model.defence.freelb_steps",), "model.defence.freelb is 0"


def unused_by_data(config: Config) -> Unused:
    data = config.data
    if not data.hub:
        yield ("data.subset", "data.revision"), "data.hub is not set"
    if data.valid:
        yield ("data.holdout",), "data.valid is set"
    if data.tokenizer:
        yield ("data.vocab_size",), "data.tokenizer is set"


def unused_in_training(config: Config) -> Unused:
    train, stages = config.train, config.curriculum.stages
    if all(stage.teacher_forcing == 1 for stage in stages):
        yield ("curriculum.anchor_every", "curriculum.passes"), "every stage has teacher_forcing 1"
    if stages[0].beta is not None:
        yield ("objective.beta",), "the first of curriculum.stages has its own beta"
    if not any([config.objective.beta, *(stage.beta for stage in stages)]):
        yield ("objective.gamma", "objective.floor"), "objective.beta is 0"
    if config.model.carry > 1:
        yield ("train.activation_checkpointing",), "model.carry keeps every window's activations"
    if config.learning.rule == "backprop":
        yield tuple(f"learning.{name}" for name in vars(config.learning)), "learning.rule is backprop"
    elif train.compile:
        yield ("train.compile",), "learning.rule pc runs the model block by block"
    if config.model.defence.attack and train.compile:
        yield ("train.compile",), "model.defence.attack runs the model block by block"
    if train.optimizer == "adamw":
        yield ("train.adamw_lr_ratio",), "train.optimizer is adamw, which takes train.lr"
    if train.decay not in ("linear", "cosine"):
        yield ("train.final_lr_ratio",), f"train.decay is {train.decay}"
    if train.select != "average":
        yield ("train.average_last",), "train.select is not average"
    if train.new_parts_only and train.new_parts_lr and not config.model.lora.rank:
        yield ("train.lr",), "only the new parts train, at train.new_parts_lr"
    if train.devices * train.nodes == 1:
        yield ("train.strategy",), "there is one device"
    if config.log.wandb == "disabled":
        yield ("log.wandb_project", "log.wandb_name", "log.wandb_entity", "log.wandb_tags"), "log.wandb is disabled"


def unused_once_trained() -> Unused:
    data = "data.tokenizer", "data.vocab_size", "data.max_length_ratio", "data.frames.observed"
    objective = *_FREE_ENERGY[:3], "objective.label_smoothing", "curriculum."
    model = "model.dropout", "model.lora.dropout", "model.defence."
    yield (*data, *objective, *model, "train.lr", "train.steps"), "the model is trained"


def changed_settings(config: Config, before: Config | None = None) -> list[str]:
    """Those that differ from `before`, or from their defaults."""
    usual = flatten(before or Config())
    return [key for key, value in flatten(config).items() if value != usual.get(key)]


@contextmanager
def excusing(keys: tuple[str, ...]) -> Iterator[None]:
    """These settings were meant for another run, as when a twin shares those of the predictive model."""
    token = _excused.set(keys)
    try:
        yield
    finally:
        _excused.reset(token)


def warn_of_unused(keys: Iterable[str], *unused: Unused) -> None:
    """Name each of these settings that is unused, under the first reason for it."""
    left = [key for key in keys if key not in _excused.get()]
    for names, reason in chain(*unused):
        sections = tuple(name for name in names if name.endswith("."))
        if found := [key for key in left if key in names or key.startswith(sections)]:
            mention(f"Warning: {', '.join(found)} {'have' if len(found) > 1 else 'has'} no effect, since {reason}.")
            left = [key for key in left if key not in found]
