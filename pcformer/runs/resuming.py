"""What may change between two starts of one run."""

from typing import Any

from pcformer.config import Config, flatten, setting_text
from pcformer.config.paths import DATA_LOCATIONS
from pcformer.errors import require
from pcformer.runs.folder import RunFolder

# The data may move, since it is recognised by its content.
_HARMLESS = {
    "out",
    "data.hub",
    *DATA_LOCATIONS,
    "train.eval_every",
    "train.checkpoint_every",
    "train.keep_checkpoints",
    "train.max_time",
    "train.accumulation",
    "train.accelerator",
    "train.devices",
    "train.nodes",
    "train.strategy",
    "train.compile",
    "train.cuda_graph",
    "train.activation_checkpointing",
}
CURES_FOR_DIVERGENCE = ("train.lr", "train.clip", "train.precision")


def essential_settings(config: Config) -> dict[str, Any]:
    """The settings that make a run the run that it is."""
    return {key: value for key, value in flatten(config).items() if key not in _HARMLESS and not key.startswith("log.")}


def check_same_settings(folder: RunFolder, wanted: Config) -> None:
    stored = folder.read_config()
    allowed = set(CURES_FOR_DIVERGENCE if folder.diverged.exists() else ())
    if wanted.train.steps > stored.train.steps:
        allowed.add("train.steps")
    if stored.train.precision == "auto" and not folder.summary.exists():  # The new machine may be slow at it.
        allowed.add("train.precision")
    before = flatten(stored)
    changes = [
        f"{key} was {setting_text(before.get(key))} and is now {setting_text(value)}"
        for key, value in essential_settings(wanted).items()
        if value != before.get(key) and key not in allowed
    ]
    require(
        not changes,
        f"{folder.path} holds a run with other settings: {'; '.join(changes)}.\n"
        "Restore them to continue it, or choose another --out.",
    )


def check_same_data(folder: RunFolder, stored: dict[str, str], now: dict[str, str]) -> None:
    changed = [f"data.{split}" for split in stored if stored[split] != now.get(split)]
    require(
        not changed,
        f"The content of {' and '.join(changed)} has changed since {folder.path} was started.\n"
        "Restore it to continue the run, or choose another --out.",
    )
