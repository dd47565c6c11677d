"""The settings' docstrings, for `--help` and for the manual."""

import textwrap
from typing import Any, Literal, NamedTuple, get_args, get_origin

from jsonargparse import ArgumentParser, set_parsing_settings

from pcformer.config.reading import flatten, setting_text
from pcformer.config.schema import Config


class Setting(NamedTuple):
    key: str
    default: str
    choices: tuple[str, ...]
    description: str


def describe_settings() -> list[Setting]:
    set_parsing_settings(docstring_parse_attribute_docstrings=True)
    parser = ArgumentParser()
    parser.add_class_arguments(Config, skip={"chosen"})
    actions: dict[str, Any] = {action.dest: action for action in parser._actions}
    return [
        Setting(key, setting_text(default), _choices(actions[key]._typehint), " ".join(actions[key].help.split()))
        for key, default in flatten(Config()).items()
    ]


def settings_help(prefixes: tuple[str, ...], of_a_run: bool = False) -> str:
    """A trained run brings its own values, so defaults would mislead there."""
    shown = "that replace the run's own, as --KEY VALUE" if of_a_run else "as --KEY VALUE, shown with their defaults"
    lines = [f"settings {shown}:"]
    for key, default, choices, description in describe_settings():
        if key.startswith(prefixes):
            value = "VALUE" if of_a_run else default or "''"
            lines.append(f"  --{key} {value}" + (f"  ({', '.join(choices)})" if choices else ""))
            lines.append(textwrap.fill(description, 100, initial_indent=" " * 8, subsequent_indent=" " * 8))
    return "\n".join(lines) + "\n"


def _choices(annotation: Any) -> tuple[str, ...]:
    return tuple(map(str, get_args(annotation))) if get_origin(annotation) is Literal else ()
