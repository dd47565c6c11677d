"""One file for each task. Other code asks the `Task`, and never compares its name."""

from pcformer.config.classes import named_class
from pcformer.tasks.task import Metric, Task

__all__ = ["TASKS", "Metric", "Task", "task_class"]

TASKS = {
    "language": "pcformer.tasks.language:LanguageTask",
    "translation": "pcformer.tasks.translation:TranslationTask",
    "classification": "pcformer.tasks.classification:ClassificationTask",
    "frames": "pcformer.tasks.frames:FramesTask",
}


def task_class(name: str) -> type[Task]:
    return named_class(name, TASKS, Task, "task")
