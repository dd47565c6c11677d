"""One pass over validation or test batches, in float32, with sums that do not depend on batches or devices."""

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pcformer.data.batches import Batch
from pcformer.data.module import TaskData
from pcformer.errors import require
from pcformer.learning import LearningRule
from pcformer.tasks import Task
from pcformer.tasks.measurement import Measurement
from pcformer.tasks.model import TokenModel, objective
from pcformer.training import distributed
from pcformer.training.inputs import as_batch


class Evaluation:
    """The methods that return metrics are collective: call them on all ranks."""

    def __init__(self, task: Task, device: torch.device, weights: Mapping[str, Tensor] | None) -> None:
        """`weights` are those of a sharded model. On a whole copy, ranks may evaluate unequal numbers of batches."""
        self.task, self.device = task, device
        self.penalty, self.is_copy = task.config.objective.predictor_penalty, weights is not None
        self.measurements: dict[int, Measurement] = defaultdict(Measurement)
        """By the index of their loader."""
        self.first_batch: Batch | None = None
        if weights is not None:
            task.model.load_state_dict(weights)
            task.to(device)
        task.model.eval()

    def add(self, given: Any, loader: int = 0) -> None:
        """A rank without a batch of its own is given None."""
        if given is not None:
            batch = as_batch(given, self.task)
            self.first_batch = self.first_batch or batch
            with torch.autocast(self.device.type, enabled=False):
                self.measurements[loader].add(self.task.model, batch)

    def validation_metrics(self, rule: LearningRule, beta: float, data: TaskData | None) -> dict[str, float]:
        """With `data`, also the metrics that the task computes from it, such as BLEU."""
        by_loader = {
            loader: measurement.metrics(self.penalty) | {"targets": measurement.targets} | measurement.errors_by_layer()
            for loader, measurement in self._merged().items()
        }
        by_loader[0] |= distributed.gathered(self._rule_metrics(rule, beta))[0]
        if data is not None:
            by_loader[0] |= self.task.validation_metrics(data)
        return self._finish("valid", by_loader)

    def test_metrics(self, data: TaskData | None) -> dict[str, float]:
        """With `data`, whose whole test split has been added, also the figures of `pcformer evaluate`."""
        by_loader = {}
        for loader, measurement in self._merged().items():
            metrics: dict[str, Any] = measurement.metrics(self.penalty)
            if isinstance(self.task.model, TokenModel):
                metrics["perplexity"] = math.exp(min(metrics["loss"], 700))
            if data is not None:
                metrics |= self.task.final_metrics(data, "test", measurement)
            by_loader[loader] = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
        return self._finish("test", by_loader)

    def _merged(self) -> dict[int, Measurement]:
        ranks = distributed.gathered({loader: part.cpu() for loader, part in self.measurements.items()})
        loaders = sorted({loader for rank in ranks for loader in rank})
        merged = {loader: Measurement.merged(rank[loader] for rank in ranks if loader in rank) for loader in loaders}
        require(merged and all(one.targets for one in merged.values()), "The batches to evaluate hold no targets.")
        return merged

    def _rule_metrics(self, rule: LearningRule, beta: float) -> dict[str, float]:
        """On no more rows than a micro-batch in training has, since a rule may keep their activations."""
        if self.first_batch is None:
            return {}
        train = self.task.config.train
        tokens = train.batch_tokens // (train.accumulation * train.devices * train.nodes)
        rows = max(1, tokens // self.first_batch.inputs.shape[1])
        # `trainer.validate` runs in inference mode, whose tensors a rule could not differentiate.
        with torch.inference_mode(False), torch.no_grad():
            batch, model = self.first_batch.map(lambda tensor: tensor[:rows].clone()), self.task.model
            criterion = partial(objective, counts=model.counts(batch), beta=beta, penalty_weight=self.penalty)
            return rule.validation_metrics(model, batch, criterion)

    def _finish(self, prefix: str, by_loader: dict[int, dict[str, float]]) -> dict[str, float]:
        """The first loader's keys are those of metrics.jsonl. Any other's end as Lightning's do."""
        if self.is_copy:
            self.task.to("cpu")
        self.first_batch = None
        return {
            f"{prefix}/{name}/dataloader_idx_{loader}" if loader else f"{prefix}/{name}": value
            for loader, metrics in by_loader.items()
            for name, value in metrics.items()
        }
