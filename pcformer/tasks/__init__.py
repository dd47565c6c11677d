"""One file for each task. Other code asks the `Task`, and never compares its name."""

import sys
from pkgutil import resolve_name

from pcformer.errors import UserError, did_you_mean, require
from pcformer.tasks.task import Metric, Task

__all__ = ["TASKS", "Metric", "Task", "task_class"]

TASKS = {
    "language": "pcformer.tasks.language:LanguageTask",
    "translation": "pcformer.tasks.translation:TranslationTask",
    "classification": "pcformer.tasks.classification:ClassificationTask",
    "frames": "pcformer.tasks.frames:FramesTask",
}


def task_class(name: str) -> type[Task]:
    """One of ours by name, or a user's as `module:Class`.

    The name may come from a run folder, so a user's module is never imported here: the user has to have done that.
    """
    if name in TASKS:
        return resolve_name(TASKS[name])
    module, colon, attribute = name.partition(":")
    if not colon:
        raise UserError(f"There is no task {name}.{did_you_mean(name, TASKS)} Name one of your own as module:Class.")
    require(
        module in sys.modules,
        f"The task {name} is not part of pcformer, and a file of settings never imports code. "
        f"If you trust it, pass --task {name}; in Python, import {module} first.",
    )
    found = vars(sys.modules[module]).get(attribute)
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise UserError(f"The module {module} has no subclass of pcformer.tasks.Task that is called {attribute}.")
    return found
