"""Text classification, and its adversarial training on the embeddings (FreeLB)."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch._functorch import config as functorch_config
from torch.nn import functional as F

from pcformer.config import Config
from pcformer.console import warn
from pcformer.data.batches import Batch, pad_rows, sorted_batches
from pcformer.data.classification import ClassificationData, LabelledCodec, TextOrPair, mention_cut
from pcformer.data.module import Split
from pcformer.errors import require
from pcformer.kernels.matmul import full_precision
from pcformer.model import Decoder, DecoderOutput
from pcformer.model.decoder import LayerClass
from pcformer.model.flops import attention_flops, expectation_flops, linear_flops, stack_flops, weight_flops
from pcformer.model.state import real_positions
from pcformer.model.transformer import Standardiser
from pcformer.model.vocabulary import IGNORE, Vocabulary
from pcformer.tasks.measurement import Measurement
from pcformer.tasks.model import Counts, Losses, TaskModel
from pcformer.tasks.settings import TEXT_SETTINGS
from pcformer.tasks.task import Metric, Metrics, Task

_TINY = 1e-30


def radii(vectors: Tensor, movable: Tensor, share: float) -> Tensor:
    """(B, T, 1): this share of each embedding's norm where `movable`, (B, T), and 0 elsewhere."""
    return share * vectors.norm(dim=-1, keepdim=True) * movable[..., None]


def ascend(shift: Tensor, gradient: Tensor, radius: Tensor, step: float) -> Tensor:
    """Move each token's shift by `step` radii along its gradient, and project it back onto its ball."""
    shift = shift + step * radius * F.normalize(gradient, dim=-1, eps=_TINY)
    return shift * (radius / shift.norm(dim=-1, keepdim=True).clamp(min=_TINY)).clamp(max=1)


def on_sphere(like: Tensor, radius: Tensor, generator: torch.Generator) -> Tensor:
    """A shift of exactly `radius` for each token, in a random direction that does not depend on the device."""
    return radius * F.normalize(torch.randn(like.shape, generator=generator).to(like), dim=-1)


FREELB_PATH_IN_RADII = 1.5
MAX_CONFUSED_CLASSES = 200
"""With more, there is no confusion matrix."""


class Classifier(TaskModel):
    """A linear head on the mean of the decoder's states over the text."""

    capturable = True

    def __init__(self, config: Config, vocab_size: int, classes: int, layer: LayerClass) -> None:
        super().__init__()
        self.label_smoothing, self.defence = config.objective.label_smoothing, config.model.defence
        self.vocabulary = Vocabulary(replace(config.model, tie_embeddings=True), vocab_size)
        self.decoder = Decoder(config.model, layer, vocabulary=self.vocabulary)
        require(
            self.decoder.output_errors is None or self.defence.language or config.model.pretrained,
            "model.predictive.place output needs a model that predicts tokens; set model.defence.language as well.",
        )
        self.standardise = Standardiser(config.model.width) if config.model.predictive.standardise else nn.Identity()
        self.head = nn.Linear(config.model.width, classes)
        nn.init.normal_(self.head.weight, std=1 / config.model.width)
        if self.defence.freelb and config.train.compile:
            # FreeLB goes back through each pass twice, so the first time must not overwrite what the pass has saved.
            functorch_config.donated_buffer = False

    def forward(self, batch: Batch) -> Losses:
        """With FreeLB, free energy is still that of the clean text, so that the predictors learn real input."""
        if not self.defence.freelb:
            return super().forward(batch)
        vectors = self.embed(batch.inputs)
        shift = torch.zeros_like(vectors, requires_grad=True)
        clean = self.head_loss(self.decoder(vectors + shift, batch.lengths, ids=batch.inputs), batch)
        losses = [clean.task, *self._adversarial_losses(batch, vectors, shift, clean.task)]
        return clean._replace(task=torch.stack(losses).mean())

    def embed(self, inputs: Tensor) -> Tensor:
        return self.vocabulary.embedding(inputs)

    def head_loss(self, output: DecoderOutput, batch: Batch) -> Losses:
        language = self.defence.language and self.defence.language * self._next_token_loss(output, batch)
        return Losses(self.summed_loss(output, batch), output.free_energy(), auxiliary=language)

    def counts(self, batch: Batch) -> Counts:
        return super().counts(batch)._replace(auxiliary_targets=text_positions(batch).sum())

    def flops(self, batch: Batch) -> float:
        """Each step of FreeLB adds a whole pass, and a pass back that leaves out the weights' gradients."""
        lengths, steps = batch.row_lengths(), self.defence.freelb_steps if self.defence.freelb else 0
        one_pass = stack_flops(self.decoder, lengths) + linear_flops(self.head) * len(lengths)
        one_pass += expectation_flops(self.decoder, self.vocabulary.output_weight) * float(lengths.sum())
        to_inputs = (one_pass + attention_flops(self.decoder, lengths)) / 3
        language = weight_flops([self.vocabulary.output_weight]) * float(lengths.sum()) if self.defence.language else 0
        return one_pass + steps * (one_pass + to_inputs) + language

    def logits(self, batch: Batch) -> Tensor:
        """(B, classes)"""
        return self.read_out(self.decode(batch), batch)

    def read_out(self, output: DecoderOutput, batch: Batch) -> Tensor:
        text = text_positions(batch)[..., None]
        return full_precision(self.head((text * self.standardise(output.hidden)).sum(1) / text.sum(1).clamp(min=1)))

    def summed_loss(self, output: DecoderOutput, batch: Batch) -> Tensor:
        logits, smoothing = self.read_out(output, batch), self.label_smoothing if self.training else 0.0
        return F.cross_entropy(logits, batch.targets, ignore_index=IGNORE, reduction="sum", label_smoothing=smoothing)

    def metric_sums(self, output: DecoderOutput, batch: Batch) -> dict[str, Tensor]:
        answers, classes = self.read_out(output, batch).argmax(-1), self.head.out_features
        # (B, classes) each. A row without a target is in no class.
        true = batch.targets[:, None] == torch.arange(classes, device=answers.device)
        answered = (F.one_hot(answers, classes) > 0) & true.any(1, keepdim=True)
        sums = {"accuracy": (true & answered).sum(), "by_class": torch.stack([true, answered, true & answered]).sum(1)}
        if classes <= MAX_CONFUSED_CLASSES:
            with torch.autocast(answers.device.type, enabled=False):
                sums["confusion"] = true.float().T @ answered.float()
        return sums

    def _adversarial_losses(self, batch: Batch, vectors: Tensor, shift: Tensor, loss: Tensor) -> Iterator[Tensor]:
        """FreeLB (Zhu et al. 2020): the loss at each further point of a projected ascent on the embeddings."""
        radius, steps = radii(vectors.detach(), text_positions(batch), self.defence.freelb), self.defence.freelb_steps
        for _ in range(steps):
            with torch.autocast(vectors.device.type, enabled=False):
                [gradient] = torch.autograd.grad(loss, shift, retain_graph=True)
            shift = ascend(shift.detach(), gradient, radius, FREELB_PATH_IN_RADII / steps).requires_grad_()
            loss = self.summed_loss(self.decoder(vectors + shift, batch.lengths, ids=batch.inputs), batch)
            yield loss

    def _next_token_loss(self, output: DecoderOutput, batch: Batch) -> Tensor:
        following = batch.inputs.masked_fill(~text_positions(batch), IGNORE).roll(-1, 1)
        return self.vocabulary.summed_loss(output.hidden, following)


def text_positions(batch: Batch) -> Tensor:
    """(B, T): the text's own tokens, without the boundary before them or the padding after."""
    return F.pad(real_positions(batch.row_lengths() - 1, batch.inputs.shape[1] - 1), (1, 0))


INFERENCE_TOKENS = 4096
SAMPLES = 6


class ClassificationTask(Task[LabelledCodec, ClassificationData, Classifier]):
    data_class = ClassificationData
    purpose = "text classification"
    judged_by: ClassVar = {
        "accuracy": Metric("accuracy", higher_is_better=True),
        "macro_f1": Metric("macro F1", higher_is_better=True, during_training=False),
        "loss": Metric("loss (nats per text)"),
    }
    reads = (
        *TEXT_SETTINGS,
        *("data.text_column", "data.pair_column", "data.label_column", "data.exact_labels", "data.minus_one_is_class"),
        "model.defence.",
    )

    @staticmethod
    def load_codec(folder: Path) -> LabelledCodec:
        return LabelledCodec.load(folder)

    def build_model(self, layer: LayerClass) -> Classifier:
        return Classifier(self.config, self.codec.tokenizer.vocab_size, len(self.codec.labels), layer)

    @property
    def classes(self) -> list[str]:
        return self.codec.labels

    def final_metrics(self, data: ClassificationData, split: Split, measurement: Measurement) -> Metrics:
        """The baseline always answers the split's commonest label. F1 is averaged over the classes that occur."""
        sums, labels, examples = measurement.task_sums, self.codec.labels, measurement.targets
        true, answered, right = sums["by_class"]
        accuracy, baseline = right.sum().item() / examples, true.max().item() / examples
        if true.count_nonzero() == 1:
            doubt = (
                f"all {examples:,} texts have the label {labels[true.argmax()]:.40}, so the other classes go untested"
            )
        elif answered.count_nonzero() == 1:
            doubt = f"the model answers {labels[answered.argmax()]:.40} for every text"
        else:
            doubt = "the model is no better than one answer for every text" if accuracy <= baseline else ""
        if doubt:
            warn(f"{doubt}: its accuracy is {accuracy:.3f}, and the majority baseline {baseline:.3f}. See macro_f1.")
        confusion = {"labels": labels, "counts": sums["confusion"].long().tolist()} if "confusion" in sums else None
        return {
            "accuracy": accuracy,
            "majority_baseline": baseline,
            "macro_f1": (2 * right / (true + answered)).nanmean().item(),
            "examples": examples,
            "confusion_matrix": confusion,
        }

    def samples(self, data: ClassificationData) -> list[dict[str, str]]:
        examples = data.examples("valid")
        texts, labels = zip(*examples[:: max(1, len(examples) // SAMPLES)][:SAMPLES], strict=True)
        rows = zip(texts, labels, self._labels(self(texts)), strict=True)
        return [{"text": text[:500], "label": label, "prediction": prediction} for text, label, prediction in rows]

    @torch.no_grad()
    def __call__(self, texts: Sequence[TextOrPair]) -> Tensor:
        """(texts, classes): the logits, on the CPU, in the order of `codec.labels`."""
        require(not isinstance(texts, str), "Pass a list of texts, not one string.")
        model, rows = self.model.eval(), self.codec.encode(texts, self.config.model.context)
        logits = torch.empty(len(rows), len(self.codec.labels))
        for chosen in sorted_batches(np.array([len(row) for row in rows]), INFERENCE_TOKENS):
            inputs, lengths = pad_rows(rows[row] for row in chosen)
            logits[chosen] = model.logits(Batch(inputs, torch.zeros_like(lengths), lengths).to(self.device)).cpu()
        return logits

    def classify(self, texts: Sequence[TextOrPair]) -> list[str]:
        """The likeliest label of each text. A pair of texts is a tuple."""
        return self._labels(self.probabilities(texts))

    def probabilities(self, texts: Sequence[TextOrPair]) -> Tensor:
        """(texts, classes), in the order of `codec.labels`. It says how many texts were cut, or words left out."""
        logits, context = self(texts), self.config.model.context
        mention_cut([len(row) for row in self.codec.encode(texts, context)], context, "texts")
        self.codec.mention_left_out(texts, "texts")
        return logits.softmax(-1)

    def _labels(self, scores: Tensor) -> list[str]:
        return [self.codec.labels[number] for number in scores.argmax(-1).tolist()]

    def batch(self, texts: Sequence[TextOrPair], labels: Sequence[str] | None = None) -> Batch:
        """The texts as the model reads them, on its device."""
        return self.codec.batch(texts, labels, self.config.model.context).to(self.device)
