"""One file for each task. Other code asks the `Task`, and never compares its name."""

from pcformer.config.classes import TASKS, named_class
from pcformer.tasks.task import Metric, Task

__all__ = ["TASKS", "Metric", "Task", "task_class"]


def task_class(name: str) -> type[Task]:
    return named_class(name, TASKS, Task, "task")
