"""The settings that may hold local paths."""

import os
from pathlib import Path

from pcformer.config.data import BYTES
from pcformer.config.reading import expand_home, flatten, override
from pcformer.config.schema import Config

DATA_LOCATIONS = ("data.train", "data.valid", "data.test", "data.cache")

WITHHELD = "(local path withheld)"


def with_absolute_paths(config: Config) -> Config:
    """Settings that find their data from any working directory."""
    values = flatten(config)
    keys = [key for key in DATA_LOCATIONS if values[key]]
    if config.data.hub and expand_home(config.data.hub).is_dir():
        keys.append("data.hub")
    return override(config, {key: expand_home(values[key]).absolute() for key in keys})


def without_lost_cache(config: Config) -> Config:
    """A run that has moved to another machine uses the usual cache there."""
    lost = config.data.cache and not os.path.isdir(config.data.cache)  # noqa: PTH112 (Path's may raise PermissionError)
    return override(config, {"data.cache": None}) if lost else config


def without_local_paths(config: Config, pretrained_on_hub: bool) -> Config:
    """A hub name looks like a relative path, so only the run knows which of them `model.pretrained` was."""
    values, keys = flatten(config), list(DATA_LOCATIONS)
    if config.data.tokenizer != BYTES:
        keys.append("data.tokenizer")
    if config.data.hub and Path(config.data.hub).is_absolute():
        keys.append("data.hub")
    if not pretrained_on_hub:
        keys.append("model.pretrained")
    # A null data.train would mean the built-in corpus, so a placeholder stands for each path.
    withheld = {key: WITHHELD for key in keys if values[key]}
    # data.encoding described only the withheld files.
    return override(config, withheld | {"data.cache": None, "data.encoding": "utf-8"})
