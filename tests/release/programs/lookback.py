"""An example of the released manual, as a user copied it."""

from typing import ClassVar

from pcformer.data.batches import Batch, pad_rows
from pcformer.data.examples import ExampleData
from pcformer.model.vocabulary import IGNORE
from pcformer.tasks import Metric, Task
from pcformer.tasks.model import TokenModel


class Digits(ExampleData):
    def read(self, path):
        return [[int(digit) for digit in line] for line in path.read_text().split()]

    def collate(self, examples):
        inputs, lengths = pad_rows(examples)
        targets, _ = pad_rows(([IGNORE, IGNORE, *row[:-2]] for row in examples), IGNORE)
        return Batch(inputs, targets, lengths)


class Model(TokenModel):
    def metric_sums(self, output, batch):
        return {"hits": (self.vocabulary.logits(output.hidden).argmax(-1) == batch.targets).sum()}


class Lookback(Task):
    data_class = Digits
    judged_by: ClassVar = {"hits": Metric("share of digits right", higher_is_better=True), "loss": Metric("loss")}
    reads = ("model.tie_embeddings", "model.scale_embeddings", "objective.label_smoothing")

    def build_model(self, layer):
        return Model(self.config, 10, layer)
