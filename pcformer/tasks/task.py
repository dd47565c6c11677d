"""A task: a model together with all that it takes to feed it, measure it and use it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch

from pcformer.config import Config, DriftConfig, ModelConfig
from pcformer.console import progress, warn
from pcformer.data.batches import Batch
from pcformer.data.module import CodecT, Split, TaskData
from pcformer.errors import require
from pcformer.model.decoder import LayerClass, PredictiveDecoderLayer
from pcformer.tasks.measurement import Measurement
from pcformer.tasks.model import TaskModel

ModelT = TypeVar("ModelT", bound=TaskModel)
DataT = TypeVar("DataT", bound=TaskData)

Metrics = dict[str, Any]


class Task(ABC, Generic[CodecT, DataT, ModelT]):
    """What `pcformer.load` returns. A new one has initial weights that depend on `config.seed` alone."""

    data_class: ClassVar[type[TaskData]]

    def __init__(self, config: Config, codec: CodecT, layer: LayerClass = PredictiveDecoderLayer) -> None:
        self.config, self.codec = config, codec
        for setting, reason in _idle_drift_settings(config.model):
            warn(f"{setting} has no effect, since {reason}.")
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)
            self.model = self.build_model(layer)

    @abstractmethod
    def build_model(self, layer: LayerClass) -> ModelT: ...

    @staticmethod
    @abstractmethod
    def load_codec(folder: Path, /) -> CodecT: ...

    @abstractmethod
    def final_metrics(self, data: DataT, split: Split, measurement: Measurement) -> Metrics:
        """The figures that users of this task expect beside the loss, given a measurement of the whole split."""

    def validation_metrics(self, data: DataT) -> dict[str, float]:
        """Figures for the training curves that are no mean over batches, such as BLEU."""
        return {}

    def samples(self, data: DataT) -> list[dict[str, str]]:
        """A few examples of the model's output, for the report."""
        return []

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def to(self, device: str | torch.device) -> Self:
        self.model.to(device)
        return self

    def evaluate(self, data: str | Path | None = None, split: Split = "valid") -> Metrics:
        """Measure the model on the data at a path, or else on one of the run's own splits."""
        module, split = self.open_data(data, split)
        return self.metrics(module, split, self.measure(module.evaluation_batches(split)))

    def open_data(self, path: str | Path | None = None, split: Split = "valid") -> tuple[DataT, Split]:
        """A data module with this model's codec, and the split under which it offers `path`, if there is one."""
        config = self.config
        if path is not None:
            require(path, "The path of the data is empty; name a file, or leave out --data.")
            config, split = replace(config, data=replace(config.data, test=str(path))), "test"
        module: Any = self.data_class(config, self.codec)
        return module, split

    def measure(self, batches: Sequence[Batch]) -> Measurement:
        measurement = Measurement()
        self.model.eval()
        with progress("Evaluating", len(batches)) as advance:
            for batch in batches:
                measurement.add(self.model, batch.to(self.device))
                advance(1)
        return measurement.cpu()

    def metrics(self, data: DataT, split: Split, measurement: Measurement) -> Metrics:
        means = measurement.metrics(self.config.objective.predictor_penalty)
        # A twin has no free energy, but every task's result has the key.
        return {"loss": None, "free_energy": None} | self.final_metrics(data, split, measurement) | means


def _idle_drift_settings(model: ModelConfig) -> Iterator[tuple[str, str]]:
    """Each with its reason. They are not refused, since the variants of a comparison share their settings."""
    drift = model.drift
    if model.kind == "plain" and drift != DriftConfig():
        yield "model.drift", "a plain model has no prediction error"
    elif (drift.reset_every or drift.reset_above) and model.predictive.memory != "average":
        yield "resetting the memory", f"model.predictive.memory is {model.predictive.memory}, not average"
    elif drift.reset_every and drift.reset_every >= model.context:
        yield "model.drift.reset_every", f"the memory starts anew within model.context {model.context}"
