"""Settings that name a class: one of ours, or a user's as `module:Class`."""

import sys
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

from pcformer.errors import did_you_mean, require

TASKS = {
    "language": "pcformer.tasks.language:LanguageTask",
    "translation": "pcformer.tasks.translation:TranslationTask",
    "classification": "pcformer.tasks.classification:ClassificationTask",
    "frames": "pcformer.tasks.frames:FramesTask",
}
"""They are listed here so that a command can check a name before it imports torch."""
TASKS_WITH_BUILT_IN_DATA = ("language",)


def require_class_name(name: str, built_in: Mapping[str, str], what: str) -> None:
    known = name in built_in or ":" in name
    require(known, f"There is no {what} {name}.{did_you_mean(name, built_in)} Name one of your own as module:Class.")


def named_class(name: str, built_in: Mapping[str, str], base: type, key: str) -> Any:
    """The subclass of `base` that the setting `key` names. `built_in` maps our own names to `module:Class`.

    The name may come from a run folder, so a user's module is never imported here: the user has to have done that.
    """
    if name in built_in:
        return resolve_name(built_in[name])
    (module, _, attribute), what = name.partition(":"), base.__name__.lower()
    require_class_name(name, built_in, what)
    require(
        module in sys.modules,
        f"The {what} {name} is not part of pcformer, and a file of settings never imports code. "
        f"If you trust it, pass --{key} {name}; in Python, import {module} first.",
    )
    found = vars(sys.modules[module]).get(attribute)
    require(
        isinstance(found, type) and issubclass(found, base),
        f"The module {module} has no subclass of pcformer's {base.__name__} that is called {attribute}.",
    )
    return found
