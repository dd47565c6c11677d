"""What an export leaves out: local paths, and text from the corpus."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from pcformer.config import Config, LogConfig, flatten
from pcformer.config.paths import without_local_paths
from pcformer.errors import require

# Field numbers of sentencepiece_model.proto. None marks a field to drop.
_PRIVATE_FIELDS: Mapping[int, Any] = {
    2: {1: None, 2: None, 54: None},  # trainer_spec: input, model_prefix, seed_sentencepieces_file
    3: {6: None},  # normalizer_spec: normalization_rule_tsv
    4: None,  # self_test_data, which holds lines of the corpus
    5: {6: None},  # denormalizer_spec
}
_LENGTH_DELIMITED, _FIXED_SIZES = 2, {1: 8, 5: 4}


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
    """A model that the user trained records the paths of its corpus. The protobuf library is only an extra."""
    return b"".join(_kept_fields(model, _PRIVATE_FIELDS))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _is_local_path(text: str) -> bool:
    return any(path.is_absolute() and path.name for path in (PurePosixPath(text), PureWindowsPath(text)))


def _kept_fields(message: bytes, private: Mapping[int, Any]) -> Iterator[bytes]:
    end = 0
    while (start := end) < len(message):
        tag, after_tag = _read_varint(message, start)
        number, kind = divmod(tag, 8)
        if kind in _FIXED_SIZES:
            body = end = after_tag + _FIXED_SIZES[kind]
        else:
            value, body = _read_varint(message, after_tag)
            end = body + value if kind == _LENGTH_DELIMITED else body
        if number not in private:
            yield message[start:end]
        elif private[number] is not None:
            kept = b"".join(_kept_fields(message[body:end], private[number]))
            yield message[start:after_tag] + _varint(len(kept)) + kept


def _read_varint(message: bytes, start: int) -> tuple[int, int]:
    """The value, and where it ends."""
    end = next(place for place in range(start, len(message)) if message[place] < 128) + 1
    return sum((byte & 127) << 7 * place for place, byte in enumerate(message[start:end])), end


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
