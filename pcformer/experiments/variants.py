"""What a comparison trains: kinds of model, layers of the user's, or named changes to the settings."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

from pcformer.config import Config, ModelConfig, expand_home, flatten, override
from pcformer.config.model import Kind
from pcformer.config.reading import FORMAT_VERSION
from pcformer.config.yaml_file import read_yaml_mapping
from pcformer.console import mention
from pcformer.errors import UserError, require
from pcformer.experiments.experiment import COMMON_SETTINGS, Layer, make_setup
from pcformer.experiments.runs import Setup

KINDS = get_args(Kind)
RULES = "pc", "backprop"
BUILT_IN = {kind: {"model.kind": kind} for kind in KINDS} | {rule: {"learning.rule": rule} for rule in RULES}
"""The names that stand for a setting: a kind of model, or a learning rule."""
LORA, LORA_RANK = "lora", 8
"""The variant that is LoRA alone, and its rank unless the settings or a rival's size give another."""
ORDINARY = "strong", "plain"
"""The kinds that are an ordinary Transformer. The stronger baseline comes first."""

Changes = Mapping[str, Mapping[str, Any] | None]
"""Changes to the settings, by name."""
Variants = Sequence[Layer] | Changes

# A name becomes part of a folder's name.
_NAME = re.compile(r"\w[\w.+=-]{0,47}")


def read_variants(text: str) -> Variants:
    """Kinds or layers with commas between them, or the path of a YAML file."""
    path = expand_home(text)
    if path.suffix.lower() in (".yaml", ".yml") or path.is_file():
        return read_changes(text)
    return [name.strip() for name in text.split(",")]


def read_changes(file: str) -> Changes:
    return {str(name): changes for name, changes in read_yaml_mapping(expand_home(file)).items()}


def checked_changes(changes: Changes, what: str) -> dict[str, dict[str, Any]]:
    """With dotted keys. `what` is "variant" or "size"."""
    require(len({name.casefold() for name in changes}) == len(changes), f"Two {what}s have the same name.")
    for name, own in changes.items():
        require(_NAME.fullmatch(name), f"Name the {what} {name!r} with up to 48 letters, digits and _ . + = - only.")
        require(isinstance(own, Mapping | None), f"The {what} {name} should hold settings, as `model.width: 128`.")
        for key in COMMON_SETTINGS:
            require(key not in (own or {}), f"The {what} {name} sets {key}, which all {what}s share; remove it.")
    return {name: flatten(own or {}) for name, own in changes.items()}


def variant_setups(
    config: Config, variants: Variants, layer: Layer = None, add_twin: bool = True, version: int = FORMAT_VERSION
) -> dict[str, Setup]:
    """A variant that is named after a kind of model or a learning rule has that setting, unless it says otherwise.

    `layer` goes to each variant that names none, except to the ordinary Transformers. With `add_twin`, a plain
    baseline is added to a user's layer, unless there already is one or learning rules are compared.

    The variant `lora` is LoRA alone. Beside one that adds parts to a frozen base, it gets the rank that matches that
    variant's trained parameters, and so does `plain` if it has LoRA.
    """
    changes = checked_changes(variants if isinstance(variants, Mapping) else _by_name(variants, layer), "variant")
    matched = [name for name in (LORA, "plain") if name in changes and "model.lora.rank" not in changes[name]]
    if LORA in changes:
        changes[LORA] = _lora_alone(config.model) | changes[LORA]
    kinds = {name: own.get("model.kind", name if name in KINDS else None) for name, own in changes.items()}
    layers = {
        name: own.pop("layer", None if (kinds[name] or config.model.kind) in ORDINARY else layer)
        for name, own in changes.items()
    }
    for name, own in layers.items():
        require(isinstance(own, str | type | None), f"The variant {name} should name its layer as module:Class.")
    custom = [name for name in changes if layers[name]]
    require(custom or not layer, "--layer would go unused: these variants are all ordinary Transformers.")
    has_baseline = any(name in ("plain", *RULES) or kind in ORDINARY for name, kind in kinds.items())
    if custom and add_twin and not has_baseline:
        changes["plain"], layers["plain"] = {}, None
        matched.append("plain")
    require(len(changes) >= 2, "A comparison needs at least two variants, such as --variants predictive,plain.")

    def set_up(name: str) -> Setup:
        # The settings of a user's layer mean nothing to the built-in one.
        common = replace(config, model=replace(config.model, layer={})) if custom and not layers[name] else config
        settings = BUILT_IN.get(name, {}) | changes[name]
        try:
            return make_setup(override(common, settings), layers[name], version)
        except UserError as error:
            raise UserError(f"In the variant {name}: {error}") from None

    setups = {name: set_up(name) for name in changes}
    for name, setup in setups.items():
        if custom and not layers[name] and setup.config.model.kind in ORDINARY:
            setups[name] = _as_large_as(setups[custom[0]], setup)
    rivals = [setup for name, setup in setups.items() if name not in matched and _adds_to_frozen_base(setup.config)]
    for name in matched:
        if rivals and setups[name].config.model.lora.rank:
            setups[name] = _with_rank_to_match(rivals[0], setups[name], name)
    return setups


def _by_name(variants: Sequence[Layer], layer: Layer) -> Changes:
    """A variant with a user's layer is named after its class, so that its runs are never taken for the built-in's."""
    from pcformer.model.custom import find_layer

    changes: dict[str, dict[str, Any]] = {}
    for variant in variants:
        if isinstance(variant, str) and variant in (*RULES, LORA):
            require(variant not in changes, "Two variants have the same name.")
            changes[variant] = {}
            continue
        if isinstance(variant, str) and ":" not in variant:
            choices = f"{', '.join(BUILT_IN)}, {LORA}, a layer as module:Class, or a YAML file"
            require(variant in KINDS, f"{variant!r} is no kind of model or learning rule. --variants takes {choices}.")
            kind, own = variant, None if variant in ORDINARY else layer
        else:
            kind, own = "predictive", variant
        name = f"{find_layer(own).__name__}-{kind}".removesuffix("-predictive") if own else kind
        require(name not in changes, "Two variants have the same name.")
        changes[name] = {"model.kind": kind} | ({"layer": own} if own else {})
    return changes


def _lora_alone(model: ModelConfig) -> dict[str, Any]:
    """The base keeps its own kind, which for a published model is plain."""
    from pcformer.loading.pretrained import open_source

    of_base = open_source(model.pretrained).origin.defaults if model.pretrained else {}
    shape = {key: value for key, value in of_base.items() if key.startswith("model.predictive.")}
    kind = {"model.kind": of_base["model.kind"]} | shape if "model.kind" in of_base else {"model.kind": "plain"}
    return kind | {"model.lora.rank": model.lora.rank or LORA_RANK}


def _adds_to_frozen_base(config: Config) -> bool:
    from pcformer.loading.pretrained import freezes_base

    return freezes_base(config) and config.model.kind != "plain"


def _with_rank_to_match(rival: Setup, lora: Setup, name: str) -> Setup:
    """LoRA alone, at the rank that comes closest to training as many parameters as `rival` does."""

    def at_rank(rank: int | None) -> Setup:
        return replace(lora, config=override(lora.config, {"model.lora.rank": rank}))

    base = _stack_parameters(at_rank(None))
    wanted, per_rank = _stack_parameters(rival) - base, _stack_parameters(at_rank(1)) - base
    rank = max(1, round(wanted / per_rank))
    mention(
        f"The variant {name} gets rank {rank}, so that it trains {rank * per_rank:,} parameters to match {wanted:,}."
    )
    return at_rank(rank)


def _stack_parameters(setup: Setup) -> int:
    import torch

    from pcformer.model.decoder import Decoder, Encoder, count_parameters
    from pcformer.model.vocabulary import Vocabulary

    model, has_encoder = setup.config.model, setup.task.has_encoder()
    with torch.device("meta"):
        decoder = Decoder(model, setup.layer, has_encoder, Vocabulary(model, 1))
        return count_parameters(decoder) + (count_parameters(Encoder(model)) if has_encoder else 0)


def _as_large_as(rival: Setup, twin: Setup) -> Setup:
    """The twin, with its FFN sized to match the parameter count of the user's layer in `rival`."""
    from pcformer.model.decoder import decoder_ffn_width

    def either(model: ModelConfig, *arguments: Any) -> Any:
        if model.kind != "predictive":
            return twin.layer(model, *arguments)
        return rival.layer(replace(model, layer=theirs.layer, predictive=theirs.predictive), *arguments)

    model, theirs = twin.config.model, rival.config.model
    matched, usual = (decoder_ffn_width(model, layer, twin.task.has_encoder()) for layer in (either, twin.layer))  # type: ignore[arg-type]
    if matched == usual or model.pretrained:
        return twin
    return replace(twin, config=override(twin.config, {"model.ffn_width": matched}))
