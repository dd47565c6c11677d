"""What an export leaves out: local paths, and text from the corpus."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from sentencepiece.sentencepiece_model_pb2 import ModelProto, NormalizerSpec, TrainerSpec  # type: ignore[attr-defined]

from pcformer.config import Config, LogConfig, flatten
from pcformer.config.paths import without_local_paths
from pcformer.errors import require


def public_config(config: Config, pretrained_on_hub: bool) -> Config:
    public = replace(without_local_paths(config, pretrained_on_hub), out=Config().out, log=LogConfig())
    for key, value in flatten(public).items():
        # The model cannot be built without its layer's settings, so they cannot be withheld.
        require(
            not (key.startswith("model.layer") and any(map(_is_local_path, _strings(value)))),
            f"{key} holds a local path, which an export would give away; make it relative in the run's config.yaml.",
        )
    return public


def public_summary(summary: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in summary.items() if key != "samples"}


def public_sentencepiece(model: bytes) -> bytes:
    """A model that the user trained records the paths of its corpus, and may hold lines of it."""
    proto = ModelProto.FromString(model)
    proto.DiscardUnknownFields()  # Newer versions of sentencepiece no longer declare self_test_data.
    for field, spec in proto.ListFields():
        if field.name == "self_test_data":
            proto.ClearField(field.name)
        elif isinstance(spec, TrainerSpec):
            for name in "input", "model_prefix", "seed_sentencepieces_file":
                spec.ClearField(name)
        elif isinstance(spec, NormalizerSpec):
            spec.ClearField("normalization_rule_tsv")
    return proto.SerializeToString()


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _is_local_path(text: str) -> bool:
    return any(path.is_absolute() and path.name for path in (PurePosixPath(text), PureWindowsPath(text)))
