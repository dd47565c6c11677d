"""A task: a model together with all that it takes to feed it, measure it and use it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch

from pcformer.config import Config
from pcformer.config.defence import DefenceConfig
from pcformer.console import progress
from pcformer.data.batches import Batch
from pcformer.data.examples import NoCodec
from pcformer.data.module import Codec, CodecT, Split, TaskData
from pcformer.data.tokenizer import Tokenizer
from pcformer.errors import require
from pcformer.model.decoder import LayerClass, PredictiveDecoderLayer
from pcformer.model.packing import pack_for_decoding
from pcformer.tasks import settings
from pcformer.tasks.measurement import Measurement
from pcformer.tasks.model import TaskModel

ModelT = TypeVar("ModelT", bound=TaskModel)
DataT = TypeVar("DataT", bound=TaskData)

Metrics = dict[str, Any]

FLOPS_STEPS = 16


@dataclass(frozen=True)
class Metric:
    """A number by which runs are judged."""

    label: str
    """What an axis calls it, with its unit."""
    higher_is_better: bool = False
    during_training: bool = True
    """Whether every validation measures it, so that it has a curve and `train.select` can name it."""

    @property
    def sign(self) -> int:
        """The factor that makes higher better."""
        return 1 if self.higher_is_better else -1


class Task(ABC, Generic[CodecT, DataT, ModelT]):
    """What `pcformer.load` returns. A new one has initial weights that depend on `config.seed` alone.

    A subclass gives `data_class` and `build_model`; the rest has defaults. Commands such as `generate` and
    `translate` need a subclass of the built-in task that they are for.
    """

    data_class: ClassVar[type[TaskData]]
    purpose: ClassVar[str] = "a task of its own"
    """Completes "trained for ..." on the model card."""
    judged_by: ClassVar[Mapping[str, Metric]] = {"loss": Metric("loss")}
    """The metrics that can rank runs. The first is the default, and `loss` is always among them."""
    reads: ClassVar[tuple[str, ...]] = ()
    """Which of `settings.PER_TASK` it reads. A user who sets another is told that it has no effect."""
    evaluate_options: ClassVar[tuple[str, ...]] = ()
    """The flags of `pcformer evaluate`, such as `stride`, that its `evaluate` takes as keyword arguments."""
    trained_on: Mapping[str, str] | None = None
    """The fingerprint of the run's data, if the model was loaded from a run."""
    input_encoding = "utf-8"
    """Of the files that are given to the trained model. `data.encoding` describes only those of its own splits."""

    def __init__(self, config: Config, codec: CodecT, layer: LayerClass = PredictiveDecoderLayer) -> None:
        self.config, self.codec = config, codec
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)
            self.model = self.build_model(layer)

    @abstractmethod
    def build_model(self, layer: LayerClass) -> ModelT: ...

    @staticmethod
    def load_codec(folder: Path, /) -> Any:
        """What the data module's `codec` has saved there."""
        return NoCodec()

    @classmethod
    def check(cls, config: Config) -> None:
        """Refuse settings that this task cannot train with."""
        missing = ", ".join(sorted(cls.__abstractmethods__))
        require(not missing, f"{cls.__name__} lacks {missing}; see docs/how-to/tasks.md.")
        require("loss" in cls.judged_by, f'{cls.__name__}.judged_by needs the entry "loss": Metric("loss") too.')
        choices = [*(name for name, metric in cls.judged_by.items() if metric.during_training), "last", "average"]
        require(
            config.train.select in choices,
            f"The {config.task} task has no {config.train.select}; set train.select to one of {', '.join(choices)}.",
        )
        require(
            "model.defence." in cls.reads or config.model.defence == DefenceConfig(),
            f"model.defence is for classifiers, and the {config.task} task has none; leave it out.",
        )

    @classmethod
    def has_encoder(cls) -> bool:
        return "model.encoder_layers" in cls.reads

    @classmethod
    def inherited_codec(cls, config: Config, tokenizer: Tokenizer | None, codec: Codec | None) -> Codec | None:
        """What the data module is given of `model.pretrained`: of its tokenizer and, if it is a run, its codec."""
        return tokenizer if "data.tokenizer" in cls.reads else None

    @classmethod
    def facts(cls, config: Config) -> dict[str, str]:
        """What a model card says of the run beside its settings. No local path, and no text from the corpus."""
        return {}

    def unused_settings(self, data: DataT | None = None) -> settings.Unused:
        """The settings that have no effect on this run; with its data module, also given what its files are."""
        config = self.config
        yield from settings.unused_by_task(config, self.reads)
        yield from settings.unused_by_model(config, keeps_standardiser=bool(self.classes))
        yield from settings.unused_by_data(config)
        yield from settings.unused_in_training(config)

    def warn_of_unused(self, asked: Config, data: DataT | None = None) -> None:
        """Name each setting that the user has changed in vain."""
        settings.warn_of_unused(settings.changed_settings(asked), self.unused_settings(data))

    def final_metrics(self, data: DataT, split: Split, measurement: Measurement) -> Metrics:
        """The metrics that users of this task expect beside the loss, given a measurement of the whole split."""
        return {}

    def validation_metrics(self, data: DataT) -> dict[str, float]:
        """Metrics for the training curves that are no mean over batches, such as BLEU."""
        return {}

    def samples(self, data: DataT) -> list[dict[str, str]]:
        """A few examples of the model's output, for the report."""
        return []

    @property
    def classes(self) -> list[str]:
        """The labels among which a classifier chooses."""
        return []

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def to(self, device: str | torch.device) -> Self:
        self.model.to(device)
        return self

    def pack(self, int8: bool = False) -> Self:
        """Lay the weights out for fast decoding on a CPU. The model is then not for training or saving."""
        pack_for_decoding(self.model, int8)
        return self

    def evaluate(self, data: str | Path | None = None, split: Split = "valid") -> Metrics:
        """Measure the model on the data at a path, or else on one of the run's own splits."""
        module, split = self.open_data(data, split)
        return self.metrics(module, split, self.measure(module.evaluation_batches(split)))

    def open_data(self, path: str | Path | None = None, split: Split = "valid") -> tuple[DataT, Split]:
        """A data module with this model's codec, and the split under which it offers `path`, if there is one."""
        module: Any = self.data_class(self.config_for(path), self.codec)
        if self.trained_on and path is None:
            module.expect(self.trained_on)
        return module, split if path is None else "test"

    def config_for(self, path: str | Path | None) -> Config:
        """The settings under which the data at a path, if there is one, is the test split."""
        if path is None:
            return self.config
        require(path, "The path of the data is empty; name a file, or leave out --data.")
        return replace(self.config, data=replace(self.config.data, test=str(path), encoding=self.input_encoding))

    def flops_per_token(self, data: DataT) -> int:
        """Training FLOPs for each token that the decoder reads, on the batches of the first steps."""
        steps, curriculum = min(max(self.config.train.steps, 1), FLOPS_STEPS), self.config.curriculum
        flops = tokens = 0.0
        for batch in (batch for step in range(steps) for batch in data.step_batch(step).micro_batches):
            flops, tokens = flops + self.model.flops(batch), tokens + float(batch.row_lengths().sum())
        # Scheduled sampling adds forward passes, each a third of a whole one.
        sampled = sum(stage.share for stage in curriculum.stages if stage.teacher_forcing < 1)
        return round(flops / tokens * (1 + sampled * curriculum.passes / 3))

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
