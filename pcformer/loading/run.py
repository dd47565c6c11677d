"""The weights of a run folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from pcformer.config import override
from pcformer.config.paths import without_lost_cache
from pcformer.console import warn
from pcformer.errors import UserError, in_one_line, require
from pcformer.model.decoder import LayerClass, PredictiveDecoderLayer
from pcformer.runs.files import replacing
from pcformer.runs.folder import RunFolder
from pcformer.tasks import Task, task_class


def load(
    run: str | Path,
    device: str | torch.device | None = None,
    layer: LayerClass = PredictiveDecoderLayer,
    overrides: Mapping[str, Any] | None = None,
) -> Any:
    """The trained task of a run folder, ready to use, on a GPU if there is one.

    A run that was trained with a layer class of your own needs it passed again: a folder never imports code.
    `overrides` change settings for this use, such as `{"model.drift.gain": 2}`.
    """
    folder = RunFolder.existing(run)
    require(not folder.symbols.exists(), f"{run} is a probe's model, which reads no text; open it with `Learner.load`.")
    device = usable_device(device)
    config = override(without_lost_cache(folder.read_config()), overrides or {})
    config.model.check_shape()
    require(folder.weights.is_file(), f"{run} has no model.safetensors yet; it is written at the first validation.")
    kind = task_class(config.task)
    task: Task = kind(config, kind.load_codec(folder.path), layer)
    try:
        with safe_open(folder.weights, "pt") as file:
            check_layer((file.metadata() or {}).get("layer", layer.__name__), layer, folder)
        task.model.load_state_dict(load_file(folder.weights))
    except (SafetensorError, RuntimeError) as error:
        detail = in_one_line(error)
        raise UserError(f"{folder.weights} is damaged or does not fit the settings: {detail:.200}") from None
    decoder, drift = task.model.eval().decoder, config.model.drift
    decoder.control_drift(drift)
    if (drift.gain != 1 or drift.reset_above) and any(path.drift.reference.isinf() for path in decoder.error_paths):
        warn("model.drift.gain and reset_above have no effect until the run has finished.")
    return task.to(device)


def save_weights(folder: RunFolder, weights: Mapping[str, Tensor], layer_name: str) -> None:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in weights.items()}
    with replacing(folder.weights) as file:
        file.write(save(tensors, {"layer": layer_name}))


def check_layer(trained_with: str, layer: LayerClass, folder: RunFolder) -> None:
    require(
        trained_with == layer.__name__,
        f"{folder.path} was trained with the layer class {trained_with}; pass it from Python as `layer=`.",
    )


def usable_device(device: str | torch.device | None) -> torch.device:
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
