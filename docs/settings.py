"""Print settings.md, from the docstrings of the settings."""

from functools import reduce

from pcformer.config import Config
from pcformer.config.help import Setting, describe_settings

OPENING = """\
# Settings

Every setting has a default. A [recipe](recipes.md) or a YAML file overrides the defaults, and a flag overrides both.
`--print_config` shows the result.

The flag `--model.width 128` is `width: 128` under `model:` in a file, and `overrides={"model.width": 128}` in Python.
`null` means that a setting is not set. [Only some settings may change](../how-to/runs.md#what-you-may-change) when a
run resumes.

<!-- Made from the docstrings in pcformer/config/ by: python docs/settings.py > docs/reference/settings.md -->
"""


def page() -> str:
    sections: dict[str, list[Setting]] = {}
    for setting in describe_settings():
        sections.setdefault(setting.key.rpartition(".")[0], []).append(setting)
    return "\n".join([OPENING, *(_section(name, settings) for name, settings in sections.items())])


def _section(name: str, settings: list[Setting]) -> str:
    heading = f"## {name}\n\n{reduce(getattr, name.split('.'), Config()).__doc__}\n\n" if name else ""
    return heading + "| Setting | Default | Meaning |\n|---|---|---|\n" + "".join(map(_row, settings))


def _row(setting: Setting) -> str:
    choices = ", ".join(f"`{choice}`" for choice in setting.choices)
    meaning = setting.description.replace("|", r"\|") + (f" One of {choices}." if choices else "")
    return f"| `{setting.key}` | `{setting.default}` | {meaning} |\n"


if __name__ == "__main__":
    print(page(), end="")
