"""The adapter through which each task's model is attacked, like TextAttack's model wrappers."""

from pcformer.robustness.victims.base import RunVictim
from pcformer.robustness.victims.classification import RunClassifier
from pcformer.robustness.victims.generation import LanguageVictim, TranslatorVictim
from pcformer.tasks import Task
from pcformer.tasks.classification import ClassificationTask
from pcformer.tasks.language import LanguageTask
from pcformer.tasks.translation import TranslationTask

VICTIMS: dict[type[Task], type[RunVictim]] = {
    LanguageTask: LanguageVictim,
    TranslationTask: TranslatorVictim,
    ClassificationTask: RunClassifier,
}


def victim_class(task: type[Task]) -> type[RunVictim] | None:
    """None for a task that cannot be attacked."""
    return next((VICTIMS[base] for base in task.__mro__ if base in VICTIMS), None)
