"""Setting up the Lightning module: its settings, building its model, and its run's length."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import RichProgressBar
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from torch import Tensor

from pcformer.config import Config, flatten, load_config, override
from pcformer.config.length import in_steps, planned
from pcformer.config.paths import WITHHELD, with_absolute_paths
from pcformer.config.reading import choices, inheriting
from pcformer.console import say
from pcformer.data.batches import Batch
from pcformer.data.module import Codec, TaskData
from pcformer.errors import UserError, require
from pcformer.learning import LearningRule, learning_rule, with_adversary
from pcformer.loading.pretrained import freezes_base
from pcformer.loading.run import open_source, tokenizer_of
from pcformer.model.custom import with_layer_settings
from pcformer.model.decoder import LayerClass, Stack
from pcformer.runs.folder import Row
from pcformer.tasks import Task
from pcformer.tasks.model import TaskModel
from pcformer.training import parts as building
from pcformer.training.distributed import sharded_copy
from pcformer.training.frozen import FrozenWeights
from pcformer.training.hardware import quiet
from pcformer.training.inputs import as_batch
from pcformer.training.parts import Parts, TokenIds, Trainable

_INTERVALS_OF_FIT = "train.eval_every", "train.checkpoint_every", "train.average_last", "log.every"
"""A user's Trainer has intervals of its own, so these are not scaled."""


class ConfiguredModule(LightningModule):
    """The part of `TrainingModule` that turns settings and data into a model."""

    def __init__(
        self,
        config: Any = None,
        overrides: dict[str, Any] | None = None,
        *,
        tokenizer: Any = None,
        vocab_size: int | None = None,
        layer: Any = None,
        task: Any = None,
    ) -> None:
        """With `tokenizer` or `vocab_size` the model is built at once, and otherwise from the Trainer's data module.

        Args:
            config: A Config, a recipe's name, a YAML file, or a dict of nested or dotted settings.
            overrides: Settings that replace those of `config`.
            tokenizer: For loaders of your own, the tokenizer of their ids. Checkpoints hold it. It is a tokenizer of
                pcformer or transformers, a tokenizer's file, or a model's folder or hub name.
            vocab_size: For loaders of your own, the number of ids, if there is no tokenizer.
            layer: Your subclass of PredictiveDecoderLayer, or its `module:Class`.
            task: Your subclass of Task.
        """
        super().__init__()
        require(tokenizer is None or vocab_size is None, "Give either tokenizer or vocab_size, not both.")
        self.overrides = flatten(overrides or {})
        self.config = self.asked = with_absolute_paths(read_settings(config, self.overrides))
        """The settings in use, and the same before they were fitted to the length of a Trainer's run."""
        self.classes: tuple[LayerClass | str | None, type[Task] | None] = layer, task
        self.trainable: Trainable | None = None
        self.data: TaskData | None = None
        """The data of the Trainer's current call, if it is pcformer's."""
        self.history: list[Row] = []
        """The logged rows, which checkpoints hold for `pcformer report`."""
        self.validation_metrics: dict[str, float] = {}
        """Those of the latest validation, under the keys of metrics.jsonl."""
        self.run_by_fit = self._configured = False
        self._log_hyperparams = True
        self._codec: Codec | None = None
        if tokenizer is not None or vocab_size is not None:
            self._codec = TokenIds(vocab_size) if vocab_size else building.find_codec(tokenizer)
        self._publish_settings()
        if self._codec is not None and not self.config.model.pretrained:
            self.build()

    @classmethod
    def of(cls, trainable: Trainable, run_by_fit: bool = False) -> Self:
        module = cls(trainable.task.config)
        module.data, module.run_by_fit = trainable.data, run_by_fit
        module._adopt(trainable)
        _ = module.rule  # It may refuse the model, and should before anything is written.
        return module

    def __getstate__(self) -> dict[str, Any]:
        """A copy leaves the data behind, as it does the Trainer."""
        state = super().__getstate__() | {"data": None}
        if self.trainable is not None:
            state["trainable"] = replace(self.trainable, data=None, parts=replace(self.trainable.parts, data=None))
        return state

    @property
    def step(self) -> int:
        """How many optimiser steps are done."""
        return self.state.step

    @cached_property
    def rule(self) -> LearningRule:
        """Made on first use, since a checkpoint opens without the user's solver."""
        rule = with_adversary(learning_rule(self.config, self.task.model), self.task)
        if self.state.rule:
            rule.load_state_dict(self.state.rule)
        return rule

    def build(self) -> None:
        """Build the model, unless that is done. Without a Trainer or a tokenizer, the settings' own data is read."""
        if self.trainable is not None:
            return
        parts = Parts.of(self.asked, *self.classes, self.data)
        asked = with_layer_settings(self.asked, parts.layer)
        names_data = asked.data.hub or asked.data.train not in (None, WITHHELD)
        if self.data is None and (self._codec or asked.data.tokenizer or asked.model.pretrained):
            trainable = self._built_without_data(asked, parts)
        else:
            require(
                self.data or names_data,
                "The model needs to know its vocabulary. Give TrainingModule a `tokenizer` or a `vocab_size`, "
                "or give the Trainer a data module of pcformer's.",
            )
            source, config, data = building.open_data(asked, parts)
            data.prepare()
            trainable = building.build(asked, config, parts, data.codec, source, data)
        parts.check_layer(trainable.task.config, trainable.task.device)
        self._adopt(trainable)

    def _built_without_data(self, asked: Config, parts: Parts) -> Trainable:
        parts.task.check(asked)
        if not asked.model.pretrained:
            return building.build(asked, asked, parts, self._codec or building.find_codec(asked.data.tokenizer))
        source = open_source(asked.model.pretrained)
        config = source.origin.adopt(asked)
        codec = parts.task.inherited_codec(config, source.tokenizer, source.codec)
        if (given := tokenizer_of(self._codec)) and (own := tokenizer_of(codec)):
            require(given.vocab_size == own.vocab_size, "`tokenizer` is not that of model.pretrained; leave it out.")
        if codec is None:
            raise UserError(f"A {asked.task} model needs a data module of pcformer's.")
        return building.build(asked, config, parts, codec, source, batches=self._first_batches)

    def _first_batches(self, task: Task) -> Iterator[Batch]:
        source = self._trainer and self._trainer.fit_loop._data_source
        if not source or not source.is_defined():
            raise UserError("The new parts of this model start from the training data; call `trainer.fit` first.")
        for batch in source.dataloader():
            yield as_batch(batch, task)

    def _adopt(self, trainable: Trainable) -> None:
        self.trainable, self.task, self.state = trainable, trainable.task, trainable.state
        self.config = self.asked = self.task.config
        self.model: TaskModel = self.task.model
        self.tokens: int | Tensor = self.state.tokens
        if freezes_base(self.config):
            for name, parameter in self.model.named_parameters():
                parameter.requires_grad_(self.state.trains(name))
        frozen = trainable.origin.frozen if trainable.origin else ()
        self.frozen = FrozenWeights({name: self.model.get_parameter(name) for name in frozen})
        self._publish_settings()

    def _use(self, config: Config) -> None:
        self.config = self.task.config = config
        self._publish_settings()

    def _publish_settings(self) -> None:
        """Loggers send `hparams` elsewhere, so it holds no local path. Checkpoints hold the whole settings as well."""
        origin = self.trainable.origin if self.trainable else None
        self.hparams["config"] = building.public_settings(self.config, origin)
        self._hparams_initial = dict(self.hparams)

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: Trainer | None) -> None:
        """A Trainer without limits stops at `train.steps`. Any later hook would find Lightning's 1,000 epochs."""
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if trainer is not None and trainer.state.fn == "fit" and trainer.max_epochs is None:
            trainer.fit_loop.max_epochs = -1

    def setup(self, stage: str) -> None:
        if self.run_by_fit:
            return
        trainer = self.trainer
        require(
            trainer.precision not in ("bf16-true", "16-true"),
            f"Errors and their memory need float32 weights; use precision={trainer.precision[:-4] + 'mixed'!r}.",
        )
        require(
            self.trainable is not None or not isinstance(trainer.strategy.launcher, _MultiProcessingLauncher),
            "ddp_spawn and ddp_notebook return weights to a model that exists already. Build it first, with "
            "`pcformer.lightning_parts(config, data=...)` or by giving TrainingModule a `tokenizer`.",
        )
        loops = {"fit": trainer.fit_loop, "validate": trainer.validate_loop, "test": trainer.test_loop}
        # `trainer.datamodule` outlives the call that it was given for.
        self.data = data = building.task_data_of(loops.get(stage, trainer.predict_loop)._data_source.instance)
        # A model that cannot be built yet comes from the checkpoint that Lightning loads next.
        can_build = self.asked.model.pretrained != WITHHELD and (data or self._codec or stage == "fit")
        if self.trainable is None and can_build:
            self.asked = self.asked if data is None else building.with_settings_of(data, self.asked)
            self.build()
        if self.trainable is not None:
            self._attach_data()
        if isinstance(bar := trainer.progress_bar_callback, RichProgressBar) and trainer.max_epochs == -1:
            bar._get_train_description = "Epoch {}".format  # type: ignore  # It would read "Epoch 0/-2".

    def _attach_data(self) -> None:
        assert self.trainable is not None
        data, is_fit = self.data, self.trainer.state.fn == "fit"
        if data is not None and data is not self.trainable.data:
            require_same_tokenizer(self.task.codec, data.codec, "The data module")
            self.asked = building.with_settings_of(data, self.asked, is_built=True) if is_fit else self.asked
        if is_fit:
            self.trainable = replace(self.trainable, parts=self.trainable.parts.for_training(self.config))
            self.state.data_hashes = {} if data is None else data.fingerprint
            self.asked = building.without_unused_data(self.asked) if data is None else self.asked

    def configure_model(self) -> None:
        if self._configured or self.trainable is None or self._trainer is None:
            return
        self._configured = True
        for stack in self.model.modules():
            if isinstance(stack, Stack):
                stack.recompute_layers = self.config.train.activation_checkpointing
        if self.device_mesh is not None:
            self.model = sharded_copy(self.model, self.device_mesh["data_parallel"])
        elif self.run_by_fit and self.state.precision == "bf16":
            self.frozen.halve(self.model)

    def teardown(self, stage: str) -> None:
        if self.run_by_fit:
            self.frozen.restore(self.task.model)

    def on_fit_start(self) -> None:
        trainer = self.trainer
        unlimited = trainer.max_steps == trainer.max_epochs == -1
        if not self.run_by_fit:
            with quiet(completely=not trainer.is_global_zero):
                self._fit_schedules(unlimited)
                if unlimited:
                    say(f"The Trainer has no limit of steps or epochs, so it stops at step {self.config.train.steps}.")
        if unlimited:
            trainer.fit_loop.epoch_loop.max_steps = self.config.train.steps

    def _fit_schedules(self, unlimited: bool) -> None:
        """They span the Trainer's run, or a longer `train.steps` that the user has set. A resume keeps them."""
        trainer, state, values = self.trainer, self.state, flatten(self.asked)
        asked = override(self.asked, {key: values[key] for key in _INTERVALS_OF_FIT})
        least = asked.train.steps if "train.steps" in choices(asked).by_user else 0
        if trainer.ckpt_path or trainer.global_step:
            config = planned(override(asked, {"train.steps": state.schedule_length}), self._steps_per_epoch)
            limit = in_steps(asked, self._steps_per_epoch).train.steps if unlimited else trainer.max_steps
            steps = max(least, state.schedule_length, limit)
            self._use(replace(config, train=replace(config.train, steps=steps)))
            return
        if not unlimited and (steps := int(trainer.estimated_stepping_batches)) >= 0:
            asked = override(asked, {"train.steps": max(least, steps)})
        elif not unlimited:
            say(f"The loader has no length, so the schedules span train.steps {asked.train.steps}.")
        self._use(planned(asked, self._steps_per_epoch))
        self.history = [] if state.step else self.history  # A validation before the first step stays.
        state.schedule_length, state.step, self.tokens = self.config.train.steps, 0, 0

    def _steps_per_epoch(self) -> float:
        trainer = self.trainer
        if self.data is not None and trainer.datamodule is self.data:
            return self.data.steps_per_epoch() / trainer.accumulate_grad_batches
        trainer.fit_loop.setup_data()
        require(trainer.num_training_batches < float("inf"), "train.epochs needs a loader with a length.")
        return -(-trainer.num_training_batches // trainer.accumulate_grad_batches)

    def record(self, metrics: dict[str, float]) -> None:
        """Add to the latest step's row of the history."""
        if not self.history or self.history[-1]["step"] != self.step:
            self.history.append({"step": self.step, "tokens": int(self.tokens)})
        self.history[-1] |= metrics


def read_settings(config: Any, overrides: dict[str, Any]) -> Config:
    if isinstance(config, Config):
        config = override(config, overrides) if overrides else config
    elif isinstance(config, dict):
        # `hparams` hold a placeholder for each local path.
        known = {key: value for key, value in flatten(config).items() if value != WITHHELD or key == "model.pretrained"}
        config = load_config(overrides=known | overrides)
    else:
        config = load_config(config, overrides)
    if "PL_GLOBAL_SEED" in os.environ and "seed" not in choices(config).by_user:  # Lightning's seed_everything.
        config = inheriting(config, {"seed": int(os.environ["PL_GLOBAL_SEED"])})
    return config


def require_same_tokenizer(own: Codec, other: Codec, owner: str) -> None:
    ours, theirs = tokenizer_of(own), tokenizer_of(other)
    require(not (ours and theirs) or ours.digest == theirs.digest, f"{owner} has another tokenizer than the model.")
