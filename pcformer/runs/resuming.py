"""What may change between two starts of one run.

A recipe or a default may: the run keeps the value with which it started. A setting that the user gives may not, unless
it is harmless. To tell the two apart, a run records which settings the user gave.
"""

from collections.abc import Callable, Mapping
from typing import Any

from pcformer.config import Config, flatten, setting_text
from pcformer.config.length import SCHEDULES, in_steps, scaled
from pcformer.config.paths import DATA_LOCATIONS
from pcformer.config.reading import HUB_SETTINGS, LAYER_PREFIX, choices, inheriting, override, read_as_version
from pcformer.console import mention
from pcformer.errors import UserError, require
from pcformer.runs.files import read_json, write_json
from pcformer.runs.folder import RunFolder

CHOICES_FILE = "choices.json"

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
# Defaults that have changed since runs were last started without a record of the user's choices.
_CHANGED_DEFAULTS = ("data.reading_version",)
CURES_FOR_DIVERGENCE = ("train.lr", "train.clip", "train.precision")


def essential_settings(config: Config) -> dict[str, Any]:
    """The settings that affect a run's result, and so may not change when it resumes."""
    return {key: value for key, value in flatten(config).items() if key not in _HARMLESS and not key.startswith("log.")}


def record_choices(folder: RunFolder, config: Config) -> None:
    """At a run's first start, note its recipe and which settings the user gave."""
    if not folder.has_work():
        chosen = choices(config)
        write_json(folder.path / CHOICES_FILE, {"recipe": chosen.recipe, "set_by_user": sorted(chosen.by_user)})


def resumed_config(
    folder: RunFolder, wanted: Config, steps_per_epoch: Callable[[Config], float] | None = None
) -> Config:
    """The settings with which the run in the folder goes on. Refuses those that the user has changed.

    `steps_per_epoch` is needed only with `train.epochs`. It is given the run's settings.
    """
    wanted = read_as_version(wanted, folder.format_version())
    if steps_per_epoch:
        wanted = in_steps(wanted, lambda: steps_per_epoch(as_started(folder, wanted)))
    config = as_started(folder, wanted)
    check_same_settings(folder, config)
    kept = _differences(flatten(scaled(wanted)), flatten(config))
    kept.pop("data.reading_version", None)  # No choice of the user's, and so no news.
    if kept:
        values = ", ".join(f"{key} {setting_text(value)}" for key, value in kept.items())
        mention(f"The run keeps the settings with which it started: {values}.")
    return config


def as_started(folder: RunFolder, wanted: Config) -> Config:
    """With the run's own value for each setting that the user gave neither then nor now."""
    stored, chosen = flatten(folder.read_config()), choices(wanted)
    candidates = {*essential_settings(wanted), *SCHEDULES, "data.hub"}
    if (file := folder.path / CHOICES_FILE).exists():
        record = read_json(file)
        candidates -= set(record["set_by_user"])
        if record["recipe"] != chosen.recipe:  # Naming another recipe is a change that the user has made.
            candidates &= set(SCHEDULES)
    else:  # An older run. A value that no recipe, scaling or new default explains was the user's.
        candidates &= {*chosen.inherited, *SCHEDULES, *_CHANGED_DEFAULTS}
    kept = {key: stored[key] for key in candidates - chosen.by_user if not key.startswith(LAYER_PREFIX)}
    if wanted.data.train and kept.get("data.hub"):  # Beside data.train, a hub set holds only if it is the user's.
        wanted = override(wanted, {key: kept[key] for key in HUB_SETTINGS if key in kept})
    try:
        # These schedules are already those of a run of this length, and are not to be scaled again.
        return inheriting(wanted, {"train.steps": wanted.train.steps} | kept)
    except UserError:  # They do not go with a changed setting, which `check_same_settings` will name.
        return wanted


def _differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in now.items() if value != before.get(key)}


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
        for key, value in _differences(before, essential_settings(wanted)).items()
        if key not in allowed
    ]
    require(
        not changes,
        f"{folder.path} holds a run with other settings: {'; '.join(changes)}.\n"
        "Restore them to continue it, or choose another --out.",
    )


def check_same_data(folder: RunFolder, stored: Mapping[str, str], now: Mapping[str, str]) -> None:
    """`stored` and `now` are fingerprints of a data module."""
    changed = _differences(now, stored)
    splits = " and ".join(f"data.{split}" for split in changed)
    what = "The code of the data class" if "code" in changed else f"The content of {splits}"
    require(
        not changed,
        f"{what} has changed since {folder.path} was started.\n"
        "Restore it to continue the run, or choose another --out.",
    )
