"""Opening a trained model: a run folder, a Lightning checkpoint, or a published model."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar, overload

import torch
from safetensors import SafetensorError, safe_open

from pcformer.config import ModelConfig, expand_home, flatten, override
from pcformer.config.paths import without_lost_cache
from pcformer.console import warn
from pcformer.data.classification import LabelledCodec
from pcformer.data.module import Codec
from pcformer.data.tokenizer import Tokenizer
from pcformer.errors import UserError, in_one_line, require
from pcformer.fingerprint import digest_of_code
from pcformer.kernels.matmul import halved_if_exact
from pcformer.loading.families.family import ENCODER_SHAPE, SHAPE, Weights, within_context
from pcformer.loading.hub_cache import ADAPTER_FILE, is_published
from pcformer.loading.origin import Origin, source_fingerprint
from pcformer.loading.published import PublishedModel
from pcformer.model.custom import find_layer, layer_name
from pcformer.model.decoder import LayerClass, PredictiveDecoderLayer
from pcformer.model.lora import with_adapters_merged
from pcformer.runs.folder import RunFolder, is_run
from pcformer.runs.weights import load_weights, read_if_intact
from pcformer.tasks import Task, settings, task_class

TaskT = TypeVar("TaskT", bound=Task)
Device = str | torch.device | None
OWN_CODEC = "codec"
"""The folder of our tokenizer, in an export whose tokenizer.json is for `transformers`."""


class SavedRun:
    """A run folder or a Lightning checkpoint, read as a `PublishedModel` is."""

    def __init__(self, path: str | Path) -> None:
        self.name, self.folder = str(path), RunFolder.existing(path)
        require(
            not (self.folder.path / ADAPTER_FILE).exists(),
            f"{path} holds both a pcformer model and a PEFT adapter, which applies only to a published model. "
            "Move the adapter's files into a folder of their own.",
        )
        probe = self.folder.symbols.exists()
        require(not probe, f"{path} is a probe's model, which reads no text; open it with `Learner.load`.")
        require(
            not self.folder.token_ids.exists(),
            f"{path} was trained on token ids and holds no tokenizer, so it reads no text. "
            "Open it with TrainingModule.load_from_checkpoint, or pass `tokenizer=` when you train.",
        )
        self.config = without_lost_cache(self.folder.read_config())
        trained = self.folder.weights.is_file()
        require(trained, f"{path} has no model.safetensors yet; it is written at the first validation.")

    @cached_property
    def summary(self) -> dict[str, Any]:
        return self.folder.read_summary()

    @cached_property
    def started_from(self) -> Origin | None:
        """What it recorded of its own `model.pretrained`."""
        return Origin.load(self.folder)

    @cached_property
    def trained_on(self) -> dict[str, str] | None:
        """The fingerprint of its data. An unfinished run of format 1 or 2 has it in its checkpoints only."""
        if stored := self.folder.read_fingerprints().get("data") or self.summary.get("data_hashes"):
            return stored
        checkpoints = (read_if_intact(self.folder.checkpoint(step)) for step in self.folder.checkpoint_steps())
        return next((saved["ledger"]["data_hashes"] for saved in checkpoints if saved), None)

    @cached_property
    def codec(self) -> Codec:
        return self.codec_for(task_class(self.config.task))

    def codec_for(self, task: type[Task]) -> Codec:
        own = self.folder.path / OWN_CODEC
        return task.load_codec(own if own.is_dir() else self.folder.path)

    @property
    def tokenizer(self) -> Tokenizer | None:
        return tokenizer_of(self.codec)

    @cached_property
    def origin(self) -> Origin:
        model, values = self.config.model, flatten(self.config)
        names = SHAPE + (ENCODER_SHAPE if task_class(self.config.task).has_encoder() else ())
        shape = {f"model.{name}": values[f"model.{name}"] for name in names}
        ffn_width = self.merged_weights()["decoder.layers.0.ffn.down.weight"].shape[1]
        inherited = ("model.kind", "model.context", "model.predictive.")
        defaults = {key: value for key, value in values.items() if key.startswith(inherited)}
        if self.config.data.prefix:
            defaults["data.prefix"] = self.config.data.prefix
        if model.kind != "predictive":  # A twin has been widened already.
            defaults["model.ffn_width"] = ffn_width
        return Origin(
            shape=shape | {"model.ffn_ratio": ffn_width / model.width},
            defaults=defaults,
            positions=model.context if model.positions == "learned" else None,
        )

    def weights(self) -> Weights:
        """All of them, also those of a frozen base."""
        return with_frozen_weights(load_weights(self.folder), self.folder, self.config.model)

    def merged_weights(self) -> Weights:
        """With LoRA merged, and the feed-forward units that the run added to its own source joined to the others."""
        weights, gated = with_adapters_merged(self.weights(), self.config.model.lora), self.config.model.is_gated
        for added in [name for name in weights if ".ffn.added." in name]:
            name = added.replace(".added.", ".")
            parts = [weights[name], weights.pop(added)]
            if name.endswith(".down.weight"):
                weights[name] = torch.cat(parts, 1)
            else:  # All gates come before all values.
                weights[name] = torch.cat([part.unflatten(0, (1 + gated, -1)) for part in parts], 1).flatten(0, 1)
        return weights

    @cached_property
    def layer(self) -> str | None:
        """The name of the layer that it was trained with."""
        try:
            with safe_open(self.folder.weights, "pt") as file:
                return (file.metadata() or {}).get("layer")
        except SafetensorError as error:
            raise UserError(f"{self.folder.weights} is damaged: {in_one_line(error):.200}") from None

    def check_layer(self, layer: LayerClass) -> None:
        check_same_layer(self.layer or layer.__name__, layer, self.name)

    def changed_code(self, layer: LayerClass, task: type[Task] | None = None) -> str | None:
        """Says which of the user's classes is no longer the one that the run was trained with, if any."""
        stored = self.folder.read_fingerprints()
        for part, kind in ("layer", layer), ("task", task):
            if kind is not None and stored.get(part) not in (None, digest_of_code(kind)):
                return f"The code of {kind.__name__} has changed since {self.name} was trained."
        return None

    def check_task(self, task: type[Task]) -> None:
        """As with a layer, only the class's name has to agree. For a built-in task, a subclass will do too."""
        given_to_fit = (self.summary.get("own_classes") or {}).get("task")
        if task.__name__ == (given_to_fit or self.config.task.rpartition(":")[2]):
            return
        _require_subclass(task, self.config.task, self.name)
        require(
            not given_to_fit,
            f"{self.name} was trained as a {given_to_fit}, whose results a {task.__name__} may not give. "
            f"Pass --task MODULE:{given_to_fit}, or `task=` from Python.",
        )

    def layer_among(self, layers: Sequence[LayerClass]) -> LayerClass:
        """For a command that opens the runs of several models: its own if that is given, and else the built-in."""
        own = (layer for layer in layers if layer.__name__ == (self.layer or "").rpartition(":")[2])
        return next(own, PredictiveDecoderLayer)


Source = PublishedModel | SavedRun


def open_model(name: str | Path) -> Source:
    """A run folder, a Lightning checkpoint, or a published model's folder or hub name. Only its settings are read."""
    return PublishedModel(str(name)) if is_published(name) else SavedRun(name)


def open_source(name: str, revision: str | None = None) -> Source:
    """What `model.pretrained` names."""
    return SavedRun(name) if is_run(name) else PublishedModel(name, revision)


def source_weights(source: Source) -> Weights:
    """The weights that a run inherits. Those that bf16 holds exactly are in bf16, to save memory."""
    weights = source.merged_weights() if isinstance(source, SavedRun) else source.weights()
    return {name: halved_if_exact(weights.pop(name)) for name in list(weights)}


def frozen_base(folder: RunFolder, model: ModelConfig) -> Source:
    """The model from which the run in the folder reads its frozen weights, exactly as it was when the run started."""
    origin, name = Origin.load(folder), str(model.pretrained)
    assert origin is not None
    is_checkpoint, above = folder.source != folder.path, folder.source.absolute().parent
    run = RunFolder(above.parent) if is_checkpoint and above.name == "checkpoints" else folder
    if is_run(run.base):
        return SavedRun(run.base)
    places = list(dict.fromkeys(filter(None, [origin.path, name])))
    if origin.revision and not expand_home(name).exists():
        PublishedModel(name, origin.revision)  # The cache may have to fetch that commit again.
    found = []
    for place in places:
        found.append(source_fingerprint(place, origin.revision))
        if found[-1] and origin.fingerprint in (found[-1], None):
            return open_source(place, origin.revision)
    where = "give its new place as model.pretrained" if is_checkpoint else f"set `path` in {folder.origin}"
    raise UserError(
        f"{folder.source} holds only the weights that it trained, and needs the others from {places[0]}, "
        f"which {'has changed since the run started' if any(found) else 'is not there'}.\n"
        f"Restore that model or, if it has moved, {where}. The run itself is unharmed."
    )


def with_frozen_weights(stored: Weights, folder: RunFolder, model: ModelConfig, compact: bool = False) -> Weights:
    """A run's stored weights, and those that it has left out. Only if `compact` may the latter be in bf16."""
    origin = Origin.load(folder)
    left_out = [name for name in origin.frozen if name not in stored] if origin else []
    if not left_out:
        return stored
    base = within_context(source_weights(frozen_base(folder, model)), model.context)
    return {name: base[name] if compact else base.pop(name).float() for name in left_out} | stored


@overload
def load(
    run: str | Path,
    device: Device = ...,
    layer: LayerClass | str | None = ...,
    overrides: Mapping[str, Any] | None = ...,
) -> Task: ...
@overload
def load(
    run: str | Path,
    device: Device = ...,
    layer: LayerClass | str | None = ...,
    overrides: Mapping[str, Any] | None = ...,
    *,
    task: type[TaskT],
) -> TaskT: ...
def load(
    run: str | Path,
    device: Device = None,
    layer: LayerClass | str | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    task: type[Task] | None = None,
) -> Task:
    """A run folder, a Lightning checkpoint, or a published model's folder or hub name, on a GPU if there is one.

    A run that was trained with a layer class of your own needs it again, or its `module:Class`: a folder never imports
    code. LoRA and PEFT adapters are merged into the weights.
    `overrides` change settings for this use, such as `{"model.drift.gain": 2}`. `task` is the class that you expect,
    such as `LanguageTask`, or a subclass of your own; a model of another task is then refused.
    """
    source, device, layer = open_model(run), usable_device(device), find_layer(layer)
    given = flatten(overrides or {})
    # An encoding belongs to the files that it was given for.
    encoding = {"data.encoding": "utf-8"} if given.get("data.valid") or given.get("data.test") else {}
    config = override(source.config, encoding | given)
    config.model.check_shape()
    lora, trained = config.model.lora, source.config.model.lora
    require(replace(lora, alpha=trained.alpha) == trained, "Of model.lora, only alpha can change in a trained model.")
    kind = task or task_class(config.task)
    if isinstance(source, SavedRun):
        source.check_task(kind)
        source.check_layer(layer)
        if changed := source.changed_code(layer, kind):
            warn(f"{changed} The results are those of the new code.")
    else:
        _require_subclass(kind, config.task, source.name)
        source.family.check_use(config)
    codec = source.codec_for(kind) if isinstance(source, SavedRun) else source.codec
    if isinstance(source, SavedRun):  # A frozen base may have moved.
        source.config = override(source.config, {"model.pretrained": config.model.pretrained})
    weights = within_context(with_adapters_merged(source.weights(), config.model.lora), config.model.context)
    if isinstance(source, PublishedModel):
        source.origin.warn_of_long_context(config.model)
    loaded = kind(override(config, {"model.lora.rank": None}), codec, layer)
    loaded.trained_on = source.trained_on if isinstance(source, SavedRun) else None
    loaded.input_encoding = given.get("data.encoding", "utf-8")
    try:
        loaded.model.load_state_dict(weights)
    except RuntimeError as error:
        raise UserError(f"The model in {run} does not fit the settings: {in_one_line(error):.200}") from None
    changed_keys = settings.changed_settings(config, source.config)
    unused = chain(loaded.unused_settings(), settings.unused_once_trained())
    settings.warn_of_unused([key for key in changed_keys if not (lora.rank and key == "model.lora.alpha")], unused)
    decoder, drift = loaded.model.eval().decoder, config.model.drift
    decoder.control_drift(drift)
    if (drift.gain != 1 or drift.reset_above) and any(path.drift.reference.isinf() for path in decoder.error_paths):
        warn("model.drift.gain and reset_above have no effect until `fit` has finished the run.")
    return loaded.to(device)


def _require_subclass(kind: type[Task], task: str, run: str) -> None:
    require(issubclass(kind, task_class(task)), f"{run} is a {task} run, which a {kind.__name__} cannot open.")


def tokenizer_of(codec: object) -> Tokenizer | None:
    if isinstance(codec, LabelledCodec):
        return codec.tokenizer
    return codec if isinstance(codec, Tokenizer) else None


def check_same_layer(trained_with: str, layer: LayerClass, run: str | Path) -> None:
    """`trained_with` is `module:Class`, or the class alone. Only the class has to agree: files get renamed."""
    module, _, name = trained_with.rpartition(":")
    importable = module if re.fullmatch(r"[\w.]+", module) and module != "__main__" else None
    if name == layer.__name__:
        if importable and layer is not PredictiveDecoderLayer and layer_name(layer) != trained_with:
            warn(f"{run} was trained with {trained_with}, and is opened with {layer_name(layer)}.")
    elif name == PredictiveDecoderLayer.__name__:
        raise UserError(f"{run} was trained with the built-in layer, not {layer.__name__}; leave out --layer.")
    else:
        named = f"{importable or 'MODULE'}:{name if name.isidentifier() else 'CLASS'}"
        raise UserError(
            f"{run} was trained with the layer class {name}, and a run folder never imports code.\n"
            f"Pass --layer {named}, or `layer=` from Python."
        )


def usable_device(device: Device) -> torch.device:
    device = device or default_device()
    try:
        torch.zeros(1, device=device).item()
    except Exception:  # Each kind of missing device fails in a way of its own.
        kind, count = default_device().type, torch.accelerator.device_count()
        present = ["cpu", *(f"{kind}:{index}" for index in range(count))]
        raise UserError(f"There is no device {device} here; choose from {', '.join(present)}.") from None
    return torch.device(device)


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
