"""The docstrings of settings and flags, for `--help` and for the manual."""

import textwrap
from dataclasses import is_dataclass
from functools import cache, reduce
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

from docstring_parser import parse_from_object

from pcformer.config.reading import flatten, setting_text
from pcformer.config.schema import Config


class Setting(NamedTuple):
    key: str
    default: str
    choices: tuple[str, ...]
    description: str


@cache
def field_docs(owner: type) -> dict[str, str]:
    """The string below each field of a dataclass, in one line. A class's own fields come before those it inherits."""
    docs: dict[str, str] = {}
    for base in filter(is_dataclass, owner.__mro__):
        written = {one.arg_name: one.description or "" for one in parse_from_object(base).params}
        for name in base.__annotations__:
            docs.setdefault(name, " ".join(written.get(name, "").split()))
    return docs


def describe_settings() -> list[Setting]:
    config, settings = Config(), []
    for key, default in flatten(config).items():
        *path, name = key.split(".")
        section: Any = type(reduce(getattr, path, config))
        annotation = get_type_hints(section)[name]
        choices = tuple(map(str, get_args(annotation))) if get_origin(annotation) is Literal else ()
        settings.append(Setting(key, setting_text(default), choices, field_docs(section)[name]))
    return settings


def settings_help(prefixes: tuple[str, ...], of_a_run: bool = False) -> str:
    """The --help of the settings with these prefixes. For a trained run, which has its own values, without defaults."""
    shown = "that replace the run's own, as --KEY VALUE" if of_a_run else "as --KEY VALUE, shown with their defaults"
    lines = [f"settings {shown}:"]
    for key, default, choices, description in describe_settings():
        if key.startswith(prefixes):
            value = "VALUE" if of_a_run else default or "''"
            lines.append(f"  --{key} {value}" + (f"  ({', '.join(choices)})" if choices else ""))
            lines.append(textwrap.fill(description, 100, initial_indent=" " * 8, subsequent_indent=" " * 8))
    return "\n".join(lines) + "\n"
