"""A task's nn.Module: its embedding, head and loss around the shared decoder, and the objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pcformer.config import Config
from pcformer.data.batches import Batch
from pcformer.decoding.sampling import draw
from pcformer.kernels.cross_entropy import chunk_rows
from pcformer.model import Decoder, DecoderOutput
from pcformer.model.blocks import EMBEDDING, HIDDEN, run_blocks
from pcformer.model.decoder import LayerBlock, LayerClass
from pcformer.model.energy import FreeEnergy, layer_mean
from pcformer.model.flops import expectation_flops, linear_flops, stack_flops, weight_flops
from pcformer.model.vocabulary import IGNORE, Vocabulary


class Losses(NamedTuple):
    """Sums, not means: only the whole optimiser step knows what to divide them by."""

    task: Tensor
    energy: FreeEnergy
    auxiliary: Tensor | float = 0.0
    """A weighted part of the task loss that has targets of its own, such as a classifier's next tokens."""


class Counts(NamedTuple):
    """What the losses are sums over. Like them, counts add up over micro-batches and devices."""

    batches: Tensor
    tokens: Tensor
    targets: Tensor
    auxiliary_targets: Tensor
    predictions: Tensor  # (layers,)

    @classmethod
    def total(cls, parts: "list[Counts]", all_reduce: Callable[[Tensor], Tensor]) -> "Counts":
        """The sum over micro-batches and ranks, with one collective call."""
        totals, scalars = all_reduce(torch.stack([torch.hstack(part) for part in parts]).sum(0)), len(cls._fields) - 1
        return cls._make([*totals[:scalars], totals[scalars:]])


class Objective(NamedTuple):
    loss: Tensor
    task_loss: Tensor
    free_energy: Tensor
    prediction_term: Tensor
    predictor_penalty: Tensor
    energy_per_layer: Tensor


def objective(losses: Losses, counts: Counts, beta: Tensor | float, penalty_weight: float) -> Objective:
    """L = task loss + beta * F.

    Given the counts of a whole optimiser step, the results of its micro-batches add up to that of one large batch.
    """
    task = losses.task / counts.targets.clamp(min=1) + losses.auxiliary / counts.auxiliary_targets.clamp(min=1)
    energy = FreeEnergy(losses.energy.sums, counts.predictions.clamp(min=1), losses.energy.penalty / counts.batches)
    free_energy, layers = energy.mean(penalty_weight), energy.sums / energy.counts
    penalty = penalty_weight * energy.penalty
    return Objective(task + beta * free_energy, task, free_energy, layer_mean(layers), penalty, layers)


class TaskModel(nn.Module, ABC):
    """Three stages: `embed`, `blocks` and `head_loss`. A model that only backprop trains may override `decode`."""

    decoder: Decoder
    capturable = False
    """Whether a training pass never waits for the GPU, so that it can be replayed as a CUDA graph."""

    def forward(self, batch: Batch) -> Losses:
        return self.head_loss(self.decode(batch), batch)

    def decode(self, batch: Batch) -> DecoderOutput:
        x = self.embed(batch.inputs)
        outputs, traces = run_blocks(self.blocks(x, batch), {EMBEDDING: x})
        return DecoderOutput(outputs[HIDDEN], traces)

    def embed(self, inputs: Tensor) -> Tensor:
        """(B, T, D): the decoder's input."""
        raise NotImplementedError(f"{type(self).__name__} needs either `embed` or `decode`.")

    def blocks(self, x: Tensor, batch: Batch) -> list[LayerBlock]:
        """The blocks that map the embeddings to the hidden states. Of the embeddings x, only the shape is used."""
        return self.decoder.blocks(self.decoder.context(x, batch.lengths, ids=batch.inputs))

    def head_loss(self, output: DecoderOutput, batch: Batch) -> Losses:
        # A device or micro-batch without rows gets a blank batch, whose loss must not count.
        return Losses(self.summed_loss(output, batch) * (self.target_count(batch) > 0), output.free_energy())

    @abstractmethod
    def summed_loss(self, output: DecoderOutput, batch: Batch) -> Tensor:
        """The task loss, summed over targets. Outside training it is the plain loss, without smoothing."""

    def target_count(self, batch: Batch) -> Tensor:
        return (batch.targets != IGNORE).sum()

    def counts(self, batch: Batch) -> Counts:
        """Needs no forward pass, so every micro-batch's loss can be divided by the counts of the whole step."""
        lengths, horizons = batch.row_lengths(), self.decoder.predicted_horizons
        scored = {horizon: (lengths - horizon).clamp(min=0).sum() for horizon in set(horizons)}
        predictions = torch.stack([scored[horizon] for horizon in horizons]) if horizons else lengths.new_zeros(0)
        return Counts(lengths.new_ones(()), lengths.sum(), self.target_count(batch), lengths.new_zeros(()), predictions)

    def flops(self, batch: Batch) -> float:
        """Of one training pass. By default, each linear map outside the decoder is applied at every position."""
        lengths, outside = batch.row_lengths(), linear_flops(self) - linear_flops(self.decoder)
        return stack_flops(self.decoder, lengths) + outside * float(lengths.sum())

    def measured_positions(self, batch: Batch) -> Tensor:
        """(B, T): where evaluation counts prediction errors. Padding is left out in any case."""
        return batch.inputs.new_ones(batch.inputs.shape[:2], dtype=torch.bool)

    def metric_sums(self, output: DecoderOutput, batch: Batch) -> dict[str, Tensor]:
        """Further sums over targets, such as right answers. Evaluation reports their means under these names.

        A sum that is no single number, such as a confusion matrix, is left to the task's `final_metrics`.
        """
        return {}

    def propose(self, batch: Batch) -> Tensor:
        """For scheduled sampling: at position t, the model's own choice for the input at t + 1."""
        raise NotImplementedError(f"{type(self).__name__} does not predict its own inputs, so it has no curriculum.")


class TokenModel(TaskModel):
    """Predicts the next token."""

    capturable = True

    def __init__(self, config: Config, vocab_size: int, layer: LayerClass, cross_attention: bool = False) -> None:
        super().__init__()
        self.label_smoothing = config.objective.label_smoothing
        self.vocabulary = Vocabulary(config.model, vocab_size)
        self.decoder = Decoder(config.model, layer, cross_attention, self.vocabulary)

    def embed(self, inputs: Tensor) -> Tensor:
        return self.vocabulary.embedding(inputs)

    def decode(self, batch: Batch) -> DecoderOutput:
        config = self.decoder.config
        if config.carry > 1 and batch.source is None and batch.inputs.shape[1] > config.context:
            return self.decoder.in_windows(self.embed(batch.inputs), batch.lengths, batch.inputs)
        return super().decode(batch)

    def logits(self, batch: Batch) -> Tensor:
        """(B, T, vocabulary), all at once."""
        return self.vocabulary.logits(self.decode(batch).hidden)

    def summed_loss(self, output: DecoderOutput, batch: Batch) -> Tensor:
        return self.vocabulary.summed_loss(output.hidden, batch.targets, self.label_smoothing if self.training else 0.0)

    def flops(self, batch: Batch) -> float:
        lengths, output = batch.row_lengths(), weight_flops([self.vocabulary.output_weight])
        output += expectation_flops(self.decoder, self.vocabulary.output_weight)
        if batch.source_lengths is None:
            context, windows = self.decoder.config.context, self.decoder.config.carry
            lengths = torch.cat([(lengths - window * context).clamp(0, context) for window in range(windows)])
        return stack_flops(self.decoder, lengths, batch.source_lengths) + output * float(lengths.sum())

    def measured_positions(self, batch: Batch) -> Tensor:
        return batch.targets != IGNORE

    def propose(self, batch: Batch) -> Tensor:
        chunks = self.decode(batch).hidden.flatten(0, 1).split(chunk_rows(self.vocabulary.output_weight))
        drawn = torch.cat([draw(self.vocabulary.logits(chunk)) for chunk in chunks]).view_as(batch.inputs)
        # What is no target, such as a user's message, is never the model's to write.
        return drawn.where(batch.targets != IGNORE, batch.inputs.roll(-1, dims=1))
