"""The training step, as a Lightning module. It serves any task and any kind of model, under `fit` or any `Trainer`.

Lightning optimises automatically. `training_step` computes the loss of a batch, and Lightning then calls `backward`,
`configure_gradient_clipping` and `optimizer_step`.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from lightning.pytorch.utilities import GradClipAlgorithmType
from torch import Tensor, nn

from pcformer.console import say
from pcformer.data.batches import Batch, StepBatch
from pcformer.errors import require
from pcformer.tasks.model import Counts, objective
from pcformer.training import distributed
from pcformer.training.compilation import (
    calls_whole_model,
    compile_or_fall_back,
    deterministic_on_cpu,
    reason_not_to_compile,
)
from pcformer.training.cuda_graphs import GraphedUpdate, allows_graphs
from pcformer.training.curriculum import scheduled_sampling
from pcformer.training.evaluation import Evaluation
from pcformer.training.inputs import as_batch, restore_padding
from pcformer.training.optimizer import MuonAdamW, Schedule
from pcformer.training.saving import SavableModule
from pcformer.training.step_metrics import StepMetrics

_IN_PROGRESS_BAR = ("train/loss", "train/free_energy", "valid/loss")


class TrainingModule(SavableModule):
    """Minimises task loss + beta * free energy, with the schedules of learning rate, beta and teacher forcing."""

    optimizer: MuonAdamW | None = None
    graph: GraphedUpdate | None = None
    saved_optimizer_state: Mapping[str, Tensor] | None = None
    has_listeners = True
    """Whether a user's callback or logger may be watching. If not, a step logs nothing and may be a CUDA graph."""

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, decoder_input_ids: Tensor | None = None
    ) -> Tensor:
        """The logits of the next token at each position, (B, T, vocabulary), or a classifier's, (B, classes).

        For translation, `input_ids` is the source, and the logits are those of `decoder_input_ids`.
        """
        given = {"input_ids": input_ids, "attention_mask": attention_mask, "decoder_input_ids": decoder_input_ids}
        return self._logits(given)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor | None:
        """The logits, as `forward` gives them. A rank without a batch of its own is given None."""
        return None if batch is None else self._logits(batch)

    def _logits(self, batch: Any) -> Tensor:
        self.build()
        return restore_padding(self.task.model.logits(as_batch(batch, self.task)), batch, self.task)

    def configure_optimizers(self) -> MuonAdamW:
        self.build()
        require(
            all(name.startswith("model.") for name, parameter in self.named_parameters() if parameter.requires_grad),
            "Only the parameters of `module.model` are trained. Put yours there, or override configure_optimizers.",
        )
        self.optimizer = MuonAdamW(self.model, self.config.train, self.state.new_parts, self.state.precision == "bf16")
        if self.saved_optimizer_state is not None:
            self.optimizer.load_named_state(self.saved_optimizer_state)
            self.saved_optimizer_state = None
        return self.optimizer

    def on_fit_start(self) -> None:
        super().on_fit_start()
        self.model.train()
        self.model.zero_grad()
        self.schedule = Schedule(self.config, self.state.schedule_length)
        # As tensors, new values need no new graph.
        self.beta, self.teacher_forcing = torch.zeros(2, device=self.device)
        self.metrics = StepMetrics(len(self.model.decoder.predicted_horizons), int(self.tokens), self.device)
        self.tokens = self.metrics.tokens
        self._settle_compilation()
        self.graph = GraphedUpdate(self._whole_step, self.model.zero_grad) if self._can_use_cuda_graphs() else None

    def on_train_end(self) -> None:
        if self.graph is not None:  # The final evaluation needs its memory.
            self.graph.release()

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor | None:
        point = self.schedule.at(self.global_step)
        if self.optimizer is not None:  # A subclass with its own optimiser brings its own scheduler.
            self.optimizer.set_lr_factor(point.lr_factor)
        self.beta.fill_(point.beta)
        self.teacher_forcing.fill_(point.teacher_forcing)
        self._reseed()
        batches = batch.micro_batches if isinstance(batch, StepBatch) else [as_batch(batch, self.task)]
        if self.graph is not None:
            return self.graph(batches, point.teacher_forcing < 1)
        return self.forward_backward(batches, point.teacher_forcing < 1)

    def forward_backward(self, batches: list[Batch], use_sampling: bool) -> Tensor:
        """The loss of these micro-batches. All but the last are backpropagated here, and Lightning does the last.

        Sums are divided by the counts of all micro-batches and ranks, so neither changes the gradient.
        """
        trainer = self.trainer
        counts = Counts.total([self.model.counts(batch) for batch in batches], distributed.summed)
        criterion = partial(
            objective, counts=counts, beta=self.beta, penalty_weight=self.config.objective.predictor_penalty
        )
        self.target_fraction = self.metrics.begin_batch(counts)
        if trainer.accumulate_grad_batches > 1:
            self._scale_gradients(1 - self.target_fraction)  # See `backward`.

        loss = torch.zeros((), device=self.device)
        for number, batch in enumerate(batches, 1):
            if use_sampling:
                batch = scheduled_sampling(self.model, batch, self.teacher_forcing, self.config.curriculum)
            terms = self.rule(self.model, batch, criterion)  # The forward pass, by the LearningRule.
            self.metrics.add(terms, self.target_fraction)
            # Earlier terms are already backpropagated. DDP and FSDP average over ranks, where we need the sum.
            loss = loss.detach() + trainer.world_size * terms.loss
            if number < len(batches):
                with self._without_autocast():
                    trainer.strategy.backward(loss / trainer.accumulate_grad_batches, None)
        return loss

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """With `accumulate_grad_batches`, Lightning weights batches equally. We weight them by their targets.

        Later batches are not known yet, so this is a running mean: grad = (1 - f) * grad + f * new, where f is the
        batch's fraction of the step's targets so far.
        """
        if (batches := self.trainer.accumulate_grad_batches) > 1:
            loss = loss * batches * self.target_fraction
        with deterministic_on_cpu(self.device) if self.state.compiled else nullcontext():
            loss.backward(*args, **kwargs)

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: Any = None
    ) -> None:
        """The Trainer's `gradient_clip_val` replaces `train.clip`, and 0 turns clipping off."""
        parameters = [parameter for parameter in self.parameters() if parameter.grad is not None]
        if not parameters:  # A CUDA graph has done the whole step.
            return
        norm = nn.utils.get_total_norm([cast(Tensor, parameter.grad) for parameter in parameters])
        self.metrics.grad_norm.copy_(distributed.whole(norm))
        limit = self.config.train.clip if gradient_clip_val is None else gradient_clip_val
        if limit and gradient_clip_algorithm == GradClipAlgorithmType.VALUE:
            nn.utils.clip_grad_value_(parameters, limit)
        elif limit:
            nn.utils.clip_grads_with_norm_(parameters, limit, norm)

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Callable[[], Any] | None = None
    ) -> None:
        optimizer.step(closure=optimizer_closure)
        optimizer.zero_grad()
        self.metrics.end_step()
        self.rule.end_step(distributed.summed)
        self.state.step = self.global_step + 1
        if self.has_listeners:
            self._log_step()

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Any) -> None:
        """Lightning calls this after `training_step`, whose gradients must stay. `optimizer_step` clears them."""

    def training_metrics(self) -> dict[str, float]:
        """The latest step, under the keys of metrics.jsonl. Collective: call on all ranks."""
        point = self.schedule.at(self.step - 1)
        lr = point.lr_factor * self.config.train.lr
        if self.optimizer is None:
            lr = float(self.trainer.optimizers[0].param_groups[0]["lr"])
        metrics = self.metrics.read() | {f"train/{name}": value for name, value in self.rule.metrics().items()}
        return metrics | {"beta": point.beta, "teacher_forcing": point.teacher_forcing, "lr": lr}

    def flops_per_token(self) -> int:
        """Of training with this learning rule."""
        return round(self.task.flops_per_token(self.data) * self.rule.flops_factor(self.task.model))

    def on_validation_epoch_start(self) -> None:
        self.evaluation = self.new_evaluation()

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self.evaluation.add(batch, dataloader_idx)

    def on_validation_epoch_end(self) -> None:
        trainer = self.trainer
        self.validation_metrics = self._validation_metrics(self.evaluation, with_decoding=not trainer.sanity_checking)
        self._log(self.validation_metrics | ({"step": self.step} if trainer.state.fn == "fit" else {}), sync_dist=True)
        if self.has_listeners and not trainer.sanity_checking:
            self.record(self.validation_metrics)

    def on_test_epoch_start(self) -> None:
        self.evaluation = self.new_evaluation()

    def test_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self.evaluation.add(batch, dataloader_idx)

    def on_test_epoch_end(self) -> None:
        whole_split = self.trainer.limit_test_batches == 1.0 and isinstance(self.trainer.limit_test_batches, float)
        self._log(self.evaluation.test_metrics(self.data if whole_split else None), sync_dist=True)

    def new_evaluation(self) -> Evaluation:
        """Collective: call on all ranks."""
        self.build()
        weights = None if self.model is self.task.model else self.whole_weights()
        return Evaluation(self.task, self.device, weights)

    def evaluate(self, batches: Iterable[Any]) -> dict[str, float]:
        """Validate without calling the Trainer's callbacks. Collective: call on all ranks."""
        training, evaluation = self.model.training, self.new_evaluation()
        for batch in batches:
            evaluation.add(self.trainer.strategy.batch_to_device(batch))
        # Decoding with random weights is slow, since nothing ends, and its BLEU says nothing.
        metrics = self._validation_metrics(evaluation, with_decoding=bool(self.step or self.config.model.pretrained))
        self.model.train(training)
        return metrics

    def _validation_metrics(self, evaluation: Evaluation, with_decoding: bool) -> dict[str, float]:
        beta = Schedule(self.config, self.state.schedule_length).at(max(self.step - 1, 0)).beta
        return evaluation.validation_metrics(self.rule, beta, self.data if with_decoding else None)

    def _log_step(self) -> None:
        trainer = self.trainer
        every = trainer.log_every_n_steps
        should_record = (every and self.step % every == 0) or self.step in (1, trainer.max_steps)
        self.log("step", float(self.step))  # Loggers then count finished steps, as metrics.jsonl does.
        if should_record or trainer.progress_bar_callback:
            self._log(metrics := self.training_metrics())
            if should_record:
                self.record(metrics)

    def _log(self, metrics: dict[str, float], sync_dist: bool = False) -> None:
        for name, value in metrics.items():
            shown = name in _IN_PROGRESS_BAR
            self.log(name, float(value), prog_bar=shown, sync_dist=sync_dist, add_dataloader_idx=False, batch_size=1)

    def _scale_gradients(self, factor: Tensor) -> None:
        for parameter in self.parameters():
            if parameter.grad is not None:
                distributed.local(parameter.grad).mul_(factor)

    def _reseed(self) -> None:
        """Dropout and sampling depend on the seed, the batch number and the rank alone, so a resume draws the same."""
        entropy = [self.config.seed, self.trainer.fit_loop.total_batch_idx, self.global_rank]
        generators = torch.default_generator if self.device.type == "cpu" else torch.get_device_module(self.device)
        generators.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))

    def _without_autocast(self) -> AbstractContextManager:
        return torch.autocast(self.device.type, enabled=False)

    def _settle_compilation(self) -> None:
        """`auto` is settled at a run's first start. The state then remembers it, since compiling changes rounding."""
        config, state = self.config, self.state
        if config.train.compile != "auto":
            state.compiled, why = config.train.compile and calls_whole_model(config), None
        elif state.step:
            why = "it was when the run stopped" if state.compiled else None
        else:
            train = replace(config.train, devices=self.trainer.world_size, nodes=1)  # Also under a user's Trainer.
            reason = reason_not_to_compile(replace(config, train=train), self.device, lambda: self.data)
            state.compiled, why = reason is None, reason or "the run is long enough to gain"
        if why and config.log.progress and self.trainer.is_global_zero and (self.run_by_fit or state.compiled):
            say(f"The model is {'compiled in the first step' if state.compiled else 'not compiled'}, since {why}.")
        if state.compiled:
            if self.run_by_fit:  # After an earlier run of other sizes, torch would compile for dynamic shapes.
                torch.compiler.reset()
            compile_or_fall_back(self.model, self.device, on_failure=partial(setattr, state, "compiled", False))

    def _can_use_cuda_graphs(self) -> bool:
        wanted = self.config.train.cuda_graph and not self.config.train.activation_checkpointing
        capturable = self.model.capturable and self.rule.capturable and allows_graphs(self.model)
        return wanted and capturable and not self.has_listeners and self._is_on_one_gpu()

    def _is_on_one_gpu(self) -> bool:
        return self.device.type == "cuda" and self.trainer.world_size == 1

    def _whole_step(self, batches: list[Batch], use_sampling: bool) -> None:
        """What Lightning would do, in one call that a CUDA graph can capture. It leaves no gradient."""
        assert self.optimizer is not None
        loss = self.forward_backward(batches, use_sampling)
        with self._without_autocast():
            self.backward(loss)
            self.configure_gradient_clipping(self.optimizer)
            self.optimizer.step()
        self.optimizer.zero_grad()
