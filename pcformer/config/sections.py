"""Lets Python callers write a section of the settings as a dict."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from pcformer.errors import did_you_mean, require


def sections_from_dicts(config: Any) -> None:
    """Replace each dict that stands for a section, as in `ModelConfig(predictive={"alpha": 0.5})`."""
    for section in fields(config):
        kind, given = section.type, getattr(config, section.name)
        if isinstance(given, Mapping) and isinstance(kind, type) and is_dataclass(kind):
            known = [field.name for field in fields(kind)]
            for name in given:
                require(name in known, f"Unknown setting {section.name}.{name}.{did_you_mean(name, known)}")
            setattr(config, section.name, kind(**given))
