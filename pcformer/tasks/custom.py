"""A researcher's own task: the check before it is trained."""

from pcformer.data.module import TaskData
from pcformer.errors import did_you_mean, require
from pcformer.model.decoder import LayerClass, PredictiveDecoderLayer
from pcformer.tasks.measurement import Measurement
from pcformer.tasks.model import TaskModel
from pcformer.tasks.task import Task


def check_task(task: Task, layer: LayerClass, data: TaskData) -> None:
    """Refuse the mistakes that would otherwise show late in a run, or never."""
    kind, model = type(task), task.model
    if kind.__module__.startswith("pcformer."):
        return
    require(
        layer is PredictiveDecoderLayer or any(isinstance(part, layer) for part in model.modules()),
        f"The model of {kind.__name__} has no {layer.__name__}; let build_model pass its `layer` to the Decoder.",
    )
    forced = all(stage.teacher_forcing == 1 for stage in task.config.curriculum.stages)
    require(
        forced or type(model).propose is not TaskModel.propose,
        f"{type(model).__name__} has no `propose`, so every stage of the curriculum needs teacher_forcing 1.",
    )
    measurement = Measurement()
    measurement.add(model.eval(), data.step_batch(0).micro_batches[0].map(lambda tensor: tensor[:2]))
    model.train()
    require(
        not measurement.task_sums["loss"].ndim,
        f"{type(model).__name__}.summed_loss has to return one number; add .sum().",
    )
    if kind.final_metrics is Task.final_metrics and kind.validation_metrics is Task.validation_metrics:
        measured = [*measurement.task_sums, "free_energy", "prediction_error"]
        for name in kind.judged_by:
            require(
                name in measured,
                f"{kind.__name__} is judged by {name}, which metric_sums does not give.{did_you_mean(name, measured)}",
            )
