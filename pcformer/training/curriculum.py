"""Scheduled sampling: training on inputs of which some are the model's own."""

import torch
from torch import Tensor

from pcformer.config import CurriculumConfig
from pcformer.data.batches import Batch
from pcformer.tasks.model import TaskModel


@torch.no_grad()
def scheduled_sampling(model: TaskModel, batch: Batch, teacher_forcing: Tensor, curriculum: CurriculumConfig) -> Batch:
    """Replace input t, with probability 1 - teacher_forcing, by what the model proposes at t - 1.

    Targets stay true. So do padding, the first input, and an anchor at every `anchor_every` positions.
    """
    true_inputs = batch.inputs
    positions = torch.arange(true_inputs.shape[1], device=true_inputs.device)
    replaced = torch.rand(true_inputs.shape[:2], device=true_inputs.device) >= teacher_forcing
    replaced &= (positions % curriculum.anchor_every != 0) & (positions < batch.row_lengths()[:, None])
    replaced = replaced.view(*replaced.shape, *[1] * (true_inputs.ndim - 2))
    for _ in range(curriculum.passes):
        batch = batch._replace(inputs=torch.where(replaced, model.propose(batch).roll(1, dims=1), true_inputs))
    # Autocast has cached casts of the weights without a graph, so the next pass would give them no gradient.
    torch.clear_autocast_cache()
    return batch
