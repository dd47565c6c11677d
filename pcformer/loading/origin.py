"""What a pretrained model means for the settings of a run that starts from it."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from pcformer.config import Config, ModelConfig, expand_home, flatten, override
from pcformer.config.reading import chosen_settings
from pcformer.console import warn
from pcformer.errors import require
from pcformer.fingerprint import digest_of, digest_of_files
from pcformer.loading.adapter_config import AdapterConfig
from pcformer.loading.hub_cache import ADAPTER_FILE, CONFIG_FILE, cached_snapshot, is_hub_name
from pcformer.runs.files import read_json, write_json
from pcformer.runs.folder import RunFolder

LR_TIMES_WIDTH = 0.1
LORA_LR_TIMES_WIDTH = 1.0
HIGHEST_LR, HIGHEST_LORA_LR = 6e-3, 2e-3
_RUN_FILES = "model.safetensors", "tokenizer.*", "codec/tokenizer.*"
_PUBLISHED_FILES = CONFIG_FILE, "*.safetensors", "pytorch_model*.bin", "*token*", "*.model", "vocab.*", "merges.txt"
_ADAPTER_FILES = ADAPTER_FILE, "adapter_model.bin"


def source_fingerprint(name: str | Path, revision: str | None = None) -> str | None:
    """The content hash of a model's weights and tokenizer, or its cached hub commit. None if it is not here.

    An adapter's fingerprint also covers the model that it names.
    """
    folder, own = _located(name, revision)
    if folder is None or not (folder / ADAPTER_FILE).is_file() or has_weights(folder):
        return own
    adapter = AdapterConfig(folder, str(name))
    _, base = _located(adapter.base_name, adapter.base_revision)
    return base and digest_of([own, base])


def _located(name: str | Path, revision: str | None) -> tuple[Path | None, str | None]:
    """A model's folder, and the fingerprint of what is in it."""
    path = expand_home(name)
    if path.is_file():
        return None, digest_of_files([path])
    if path.is_dir():
        patterns = _RUN_FILES if RunFolder(path).config.is_file() else (*_PUBLISHED_FILES, *_ADAPTER_FILES)
        files = {file for pattern in patterns for file in path.glob(pattern) if file.is_file()}
        return path, digest_of_files(sorted(files))
    snapshot = cached_snapshot(str(name), revision) if is_hub_name(str(name)) else None
    return snapshot, None if snapshot is None else snapshot.name


def has_weights(folder: Path) -> bool:
    """Whether it holds a whole model for `transformers`, and not just an adapter."""
    weights = [*folder.glob("model*.safetensors"), *folder.glob("pytorch_model*.bin")]
    return bool(weights) and (folder / CONFIG_FILE).is_file()


@dataclass(frozen=True)
class Origin:
    """What a run records of `model.pretrained`. Unless that model is frozen, the run resumes even once it is gone."""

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
    lora_targets: list[str] | None = None
    """A published model's names for the matrices that LoRA can adapt."""
    frozen: list[str] = field(default_factory=list)
    """The weights that the run may leave out of its files, since they are still the model's."""
    path: str | None = None
    """Where a frozen model was, unless it came from the hub."""

    @classmethod
    def load(cls, folder: RunFolder) -> Self | None:
        return cls(**read_json(folder.origin)) if folder.origin.is_file() else None

    def save(self, folder: RunFolder) -> None:
        write_json(folder.origin, asdict(self))

    def default_lr(self, lora: bool = False) -> float:
        """Inversely proportional to the width, since the same update changes a wider layer's output more."""
        factor, highest = (LORA_LR_TIMES_WIDTH, HIGHEST_LORA_LR) if lora else (LR_TIMES_WIDTH, HIGHEST_LR)
        return min(float(f"{factor / self.shape['model.width']:.0e}"), highest)

    @property
    def ffn_width(self) -> int:
        return round(self.shape["model.ffn_ratio"] * self.shape["model.width"])

    def adopt(self, config: Config) -> Config:
        """The settings with this model's shape, and with its defaults for whatever the user has not set."""
        chosen = chosen_settings(config)
        lora = config.model.lora
        defaults, fixed = self.defaults | {"train.lr": self.default_lr(bool(lora.rank))}, self.shape
        if lora.rank:  # Alone, LoRA adds nothing else: a published model stays plain, and as wide as it is.
            as_published = (
                {} if "model.kind" in defaults else {"model.kind": "plain", "model.ffn_width": self.ffn_width}
            )
            defaults |= as_published | {"train.optimizer": "adamw"}
            fixed = fixed | {"model.lora.targets": self._targets(config.model)}
        if "model.kind" in chosen and config.model.kind != defaults.get("model.kind"):
            defaults.pop("model.ffn_width", None)  # Another kind gets an FFN width of its own.
        adopted = override(config, fixed | {key: value for key, value in defaults.items() if key not in chosen})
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

    def _targets(self, model: ModelConfig) -> list[str]:
        """The family decides what all-linear means: GPT-2 has one adapter for queries, keys and values, Llama three."""
        names, own = model.lora.target_names, self.lora_targets
        if own is None:
            return names
        foreign = [name for name in names if name not in own]
        require(
            model.lora.adapts_all or not foreign,
            f"{model.pretrained} has no {', '.join(foreign)}; choose model.lora.targets from {', '.join(own)}.",
        )
        return own if model.lora.adapts_all else names

    def warn_of_long_context(self, model: ModelConfig) -> None:
        if self.longest is not None and model.context > self.longest:
            warn(f"{model.pretrained} was made for {self.longest:,} tokens, and model.context is {model.context:,}.")

    def overruled(self, config: Config) -> list[str]:
        """The settings that the user chose, and that the model's shape or tokenizer replaces."""
        values, usual = flatten(config), flatten(Config())
        fixed = self.shape | {"data.tokenizer": None, "data.vocab_size": None}
        return [key for key, value in fixed.items() if values[key] not in (value, usual[key])]
