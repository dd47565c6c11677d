"""What a pretrained model means for the settings of a run that starts from it."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from pcformer.config import Config, ModelConfig, TrainConfig, expand_home, flatten, override
from pcformer.config.reading import chosen_settings
from pcformer.console import warn
from pcformer.errors import require
from pcformer.fingerprint import digest_of_files
from pcformer.loading.hub_cache import CONFIG_FILE, cached_snapshot, is_hub_name
from pcformer.runs.files import read_json, write_json
from pcformer.runs.folder import RunFolder

LR_TIMES_WIDTH = 0.1
_RUN_FILES = "model.safetensors", "tokenizer.*", "codec/tokenizer.*"
_PUBLISHED_FILES = CONFIG_FILE, "*.safetensors", "pytorch_model*.bin", "*token*", "*.model", "vocab.*", "merges.txt"


def source_fingerprint(name: str | Path) -> str | None:
    """The content hash of a model's weights and tokenizer, or its cached hub commit. None if it is not here."""
    path = expand_home(name)
    if path.is_file():
        return digest_of_files([path])
    if path.is_dir():
        patterns = _RUN_FILES if RunFolder(path).config.is_file() else _PUBLISHED_FILES
        return digest_of_files(sorted({file for pattern in patterns for file in path.glob(pattern) if file.is_file()}))
    snapshot = cached_snapshot(str(name)) if is_hub_name(str(name)) else None
    return None if snapshot is None else snapshot.name


@dataclass(frozen=True)
class Origin:
    """What a run records of `model.pretrained`, so that it can resume once that model is gone."""

    shape: dict[str, Any]
    """The settings that the weights dictate."""
    defaults: dict[str, Any]
    """The settings that hold unless the user sets them."""
    positions: int | None
    """The size of the table of learned positions, if the model has one."""
    revision: str | None = None
    """The hub commit that the weights came from."""
    longest: int | None = None
    """The longest context that a published model was made for."""
    fingerprint: str | None = None
    """The `source_fingerprint` of the weights that the run started from. Format 2 did not record it."""

    @classmethod
    def load(cls, folder: RunFolder) -> Self | None:
        return cls(**read_json(folder.origin)) if folder.origin.is_file() else None

    def save(self, folder: RunFolder) -> None:
        write_json(folder.origin, asdict(self))

    @property
    def default_lr(self) -> float:
        """Inversely proportional to the width, since the same update changes a wider layer's output more."""
        return min(float(f"{LR_TIMES_WIDTH / self.shape['model.width']:.0e}"), TrainConfig().lr)

    @property
    def ffn_width(self) -> int:
        return round(self.shape["model.ffn_ratio"] * self.shape["model.width"])

    def adopt(self, config: Config) -> Config:
        """The settings with this model's shape, and with its defaults for whatever the user has not set."""
        chosen = chosen_settings(config)
        defaults = self.defaults | {"train.lr": self.default_lr}
        if "model.kind" in chosen and config.model.kind != defaults.get("model.kind"):
            defaults.pop("model.ffn_width", None)  # Another kind gets an FFN width of its own.
        adopted = override(config, self.shape | {key: value for key, value in defaults.items() if key not in chosen})
        model = adopted.model
        model.check_shape()
        require(
            self.positions is None or model.context <= self.positions,
            f"{model.pretrained} has learned {self.positions} positions; lower model.context from {model.context}.",
        )
        require(
            model.own_ffn_width >= self.ffn_width,
            f"{model.pretrained} has {self.ffn_width} FFN units; raise model.ffn_width or leave it out.",
        )
        return adopted

    def warn_of_long_context(self, model: ModelConfig) -> None:
        if self.longest is not None and model.context > self.longest:
            warn(f"{model.pretrained} was made for {self.longest:,} tokens, and model.context is {model.context:,}.")

    def overruled(self, config: Config) -> list[str]:
        """The settings that the user chose, and that the model's shape or tokenizer replaces."""
        values, usual = flatten(config), flatten(Config())
        fixed = self.shape | {"data.tokenizer": None, "data.vocab_size": None}
        return [key for key, value in fixed.items() if values[key] not in (value, usual[key])]
