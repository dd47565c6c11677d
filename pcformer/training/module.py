"""The Lightning module: one optimiser step for each batch, for any task and any kind of model."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor

from pcformer.config import CurriculumConfig
from pcformer.data.batches import Batch, StepBatch
from pcformer.data.module import TaskData
from pcformer.model.decoder import Stack
from pcformer.tasks import Task
from pcformer.tasks.measurement import Measurement
from pcformer.tasks.model import Counts, Objective, TaskModel, objective
from pcformer.training import distributed
from pcformer.training.checkpoints import TrainState
from pcformer.training.cuda_graphs import GraphedUpdate, Update
from pcformer.training.distributed import sharded_copy, whole
from pcformer.training.optimizer import MuonAdamW, Schedule

_TERMS = Objective._fields[:-1]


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
    # Autocast has cached these passes' casts of the weights, which would silently cut the next pass off from them.
    torch.clear_autocast_cache()
    return batch


class StepTally:
    """What the steps have measured. It stays on the device, so that a step never waits for it."""

    def __init__(self, layers: int, device: torch.device) -> None:
        self.terms = torch.zeros(len(_TERMS) + layers, device=device)
        """This rank's share of the latest step's `Objective`."""
        self.grad_norm = torch.zeros((), device=device)
        self.tokens = torch.zeros((), dtype=torch.long, device=device)
        """On all ranks, since this process started."""
        self.bad_steps = torch.zeros_like(self.tokens)
        """The steps from the first whose loss or gradient was not finite up to the latest."""

    def begin(self, tokens: Tensor) -> None:
        self.terms.zero_()
        self.tokens += tokens

    def add(self, terms: Objective) -> None:
        self.terms += torch.hstack(terms).detach()

    def end(self, grad_norm: Tensor) -> None:
        self.grad_norm.copy_(grad_norm)
        self.bad_steps += (self.bad_steps > 0) | ~(self.terms.sum() + grad_norm).isfinite()

    def metrics(self) -> dict[str, float]:
        values = distributed.summed(self.terms).tolist()
        layers = [f"free_energy/layer_{index}" for index in range(len(values) - len(_TERMS))]
        names = [*_TERMS, *layers] if layers else ["loss", "task_loss"]
        metrics = {f"train/{name}": value for name, value in zip(names, values, strict=False)}
        return metrics | {"grad_norm": self.grad_norm.item()}


class TrainingModule(LightningModule):
    """Minimises task loss + beta * free energy. Pair it with the task's data module, under `fit` or any `Trainer`."""

    def __init__(self, task: Task, new_parts: Collection[str] = (), state: TrainState | None = None) -> None:
        """`new_parts` names the parameters that a pretrained checkpoint did not supply. A given `state` has its own."""
        super().__init__()
        self.automatic_optimization = False
        self.task, self.config = task, task.config
        self.model: TaskModel = task.model
        self.state = state or TrainState(self.config.train.steps, new_parts=list(new_parts))
        self.schedule = Schedule(self.config, self.state.schedule_length)
        self.saved_optimizer_state: Mapping[str, Tensor] | None = None
        self.validation_metrics: dict[str, float] = {}
        """Those of the latest validation, under the keys of metrics.jsonl."""
        self.observed = True
        """Whether a user's callback or logger may be watching. If not, a step need not log, nor even run Python."""
        self._configured = False
        if self.config.train.new_parts_only:
            for name, parameter in self.model.named_parameters():
                parameter.requires_grad_(name in self.state.new_parts)

    @property
    def step(self) -> int:
        """How many optimiser steps are done."""
        return self.state.step

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.state.step = checkpoint["global_step"]

    def configure_model(self) -> None:
        if self._configured:
            return
        self._configured = True
        for stack in self.model.modules():
            if isinstance(stack, Stack):
                stack.recompute_layers = self.config.train.activation_checkpointing
        if self.device_mesh is not None:
            self.model = sharded_copy(self.model, self.device_mesh["data_parallel"])
        if self.config.train.compile:
            self.model.compile()

    def configure_optimizers(self) -> MuonAdamW:
        self.optimizer = MuonAdamW(self.model, self.config.train, self.state.new_parts)
        if self.saved_optimizer_state is not None:
            self.optimizer.load_named_state(self.saved_optimizer_state)
            self.saved_optimizer_state = None
        return self.optimizer

    def on_train_start(self) -> None:
        self.model.train()
        # As tensors, new values need no new graph.
        self.beta, self.teacher_forcing = torch.zeros(2, device=self.device)
        self.tally = StepTally(len(self.model.decoder.predicted_horizons), self.device)
        self.update: Update = GraphedUpdate(self._update) if self._can_replay_steps() else self._update

    def _can_replay_steps(self) -> bool:
        train, on_one_gpu = self.config.train, self.device.type == "cuda" and self.trainer.world_size == 1
        wanted = train.cuda_graph and not train.activation_checkpointing
        return wanted and on_one_gpu and self.model.capturable and not self.observed

    def training_step(self, batch: StepBatch) -> None:
        point = self.schedule.at(batch.step)
        self.optimizer.set_lr_factor(point.lr_factor)
        self.beta.fill_(point.beta)
        self.teacher_forcing.fill_(point.teacher_forcing)
        self._reseed(batch.step)
        self.update(batch.micro_batches, point.teacher_forcing < 1)
        self.state.step = batch.step + 1
        self.trainer.should_stop |= self.step >= self.config.train.steps
        if self.observed and self.step % self.trainer.log_every_n_steps == 0:  # type: ignore[attr-defined]
            self.log_dict(self.training_metrics(), batch_size=1)

    def training_metrics(self) -> dict[str, float]:
        """The latest step, under the keys of metrics.jsonl. Every rank has to ask at once."""
        point = self.schedule.at(self.step - 1)
        return self.tally.metrics() | {
            "beta": point.beta,
            "teacher_forcing": point.teacher_forcing,
            "lr": point.lr_factor * self.config.train.lr,
        }

    def _update(self, batches: list[Batch], with_proposals: bool) -> None:
        """Sums are divided by the counts of the whole step, so accumulation and devices do not change the gradient."""
        totals = distributed.summed(torch.stack([torch.hstack(self.model.counts(batch)) for batch in batches]).sum(0))
        counts = Counts._make([*totals[:4], totals[4:]])
        self.tally.begin(counts.tokens)
        for number, batch in enumerate(batches, 1):
            if with_proposals:
                batch = scheduled_sampling(self.model, batch, self.teacher_forcing, self.config.curriculum)
            terms = objective(self.model(batch), counts, self.beta, self.config.objective.predictor_penalty)
            self.tally.add(terms)
            with self._outside_autocast(), self._gradient_sync(number == len(batches)):
                # DDP and FSDP average gradients over ranks, where we need their sum.
                self.manual_backward(self.trainer.world_size * terms.loss)
        with self._outside_autocast():
            self.tally.end(whole(torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.config.train.clip)))
            cast(Any, self.optimizers()).step()
        self.optimizer.zero_grad()

    def _outside_autocast(self) -> AbstractContextManager:
        return torch.autocast(self.device.type, enabled=False)

    def _gradient_sync(self, needed: bool) -> AbstractContextManager:
        strategy = self.trainer.strategy
        return strategy.block_backward_sync() if isinstance(strategy, DDPStrategy) and not needed else nullcontext()

    def _reseed(self, step: int) -> None:
        """Dropout and sampling depend on the seed, the step and the rank alone, so a resumed run draws the same."""
        seed = int(np.random.SeedSequence([self.config.seed, step, self.global_rank]).generate_state(1)[0])
        generators = torch.default_generator if self.device.type == "cpu" else torch.get_device_module(self.device)
        generators.manual_seed(seed)

    def whole_weights(self) -> dict[str, Tensor]:
        """A copy of the weights on the CPU. Every rank has to ask at once."""
        return {name: whole(tensor).to("cpu", copy=True) for name, tensor in self.model.state_dict().items()}

    def on_validation_epoch_start(self) -> None:
        self.measurement = Measurement()
        if self.model is not self.task.model:
            # On a whole copy, ranks may validate on unequal numbers of batches, and decode as they please.
            self.task.model.load_state_dict(self.whole_weights())
            self.task.to(self.device)
        self.task.model.eval()

    def validation_step(self, batch: Batch | None) -> None:
        if batch is not None:
            with self._outside_autocast():
                self.measurement.add(self.task.model, batch)

    def on_validation_epoch_end(self) -> None:
        measurement = Measurement.merged(distributed.gathered(self.measurement.cpu()))
        metrics = measurement.metrics(self.config.objective.predictor_penalty) | {"targets": measurement.targets}
        metrics |= measurement.errors_by_layer()
        metrics |= self.task.validation_metrics(self.data)
        if self.model is not self.task.model:
            self.task.to("cpu")
        self.validation_metrics = {f"valid/{name}": value for name, value in metrics.items()}
        self.log_dict(self.validation_metrics)

    @property
    def data(self) -> TaskData:
        return cast(Any, self.trainer).datamodule
