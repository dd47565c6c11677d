"""All of the Lightning module but its steps: its settings, building its model, its run's length and its checkpoints."""

import os
import tempfile
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import lightning
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import RichProgressBar
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from torch import Tensor

from pcformer.config import Config, expand_home, flatten, load_config, override
from pcformer.config.length import in_steps, planned
from pcformer.config.paths import WITHHELD, with_absolute_paths, without_lost_cache
from pcformer.config.reading import choices, chosen_settings, inheriting
from pcformer.console import say
from pcformer.data.batches import Batch
from pcformer.data.module import Codec, TaskData
from pcformer.errors import UserError, require
from pcformer.learning import LearningRule, learning_rule, with_adversary
from pcformer.loading.origin import Origin
from pcformer.loading.pretrained import freezes_base
from pcformer.loading.run import check_same_layer, open_source, tokenizer_of, with_frozen_weights
from pcformer.model.custom import with_layer_settings
from pcformer.model.decoder import LayerClass, Stack
from pcformer.runs import packed
from pcformer.runs.files import to_json, write_text
from pcformer.runs.folder import Row, RunFolder, is_run
from pcformer.runs.weights import is_intact
from pcformer.tasks import Task
from pcformer.tasks.model import TaskModel
from pcformer.training import parts as building
from pcformer.training.checkpoints import TrainState
from pcformer.training.distributed import sharded_copy, whole
from pcformer.training.frozen import FrozenWeights, copy_base
from pcformer.training.hardware import quiet
from pcformer.training.inputs import as_batch
from pcformer.training.parts import Parts, TokenIds, Trainable

_INTERVALS_OF_FIT = "train.eval_every", "train.checkpoint_every", "train.average_last", "log.every"
"""A user's Trainer has intervals of its own, so these are not scaled."""
_being_loaded: ContextVar[str | Path | None] = ContextVar("being_loaded", default=None)
"""The path given to `load_from_checkpoint`, which Lightning does not pass on to `on_load_checkpoint`."""


class ConfiguredModule(LightningModule):
    """The base class of `TrainingModule`."""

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
        self.config = self.asked = with_absolute_paths(_read(config, self.overrides))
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
            _require_same_tokenizer(self.task.codec, data.codec, "The data module")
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

    def whole_weights(self) -> dict[str, Tensor]:
        """A copy of the weights on the CPU. Collective: call on all ranks."""
        return _copied(self.model.state_dict())

    def trained_weights(self) -> dict[str, Tensor]:
        """The same without those of a frozen base. Collective: call on all ranks."""
        return _copied(self.frozen.leave_out(self.model.state_dict()))

    def describe(self, folder: RunFolder) -> None:
        """Write all that it takes to open the weights."""
        assert self.trainable is not None
        self.trainable.describe(folder, self.config)

    def keep_base(self, folder: RunFolder) -> None:
        """At a run's first start, copy a frozen base that is itself a run."""
        origin = self.trainable.origin if self.trainable else None
        if origin and origin.path and is_run(origin.path) and not folder.has_work():
            copy_base(RunFolder.existing(origin.path), folder)
            differing = self.frozen.leave_out(with_frozen_weights({}, folder, self.config.model, compact=True))
            require(not differing, f"{self.config.model.pretrained} changed while it was being read; try again.")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        def write(folder: RunFolder) -> None:
            self.describe(folder)
            write_text(folder.metrics.path, "".join(to_json(row) + "\n" for row in self.history))

        state = vars(self.state) | {"tokens": int(self.tokens), "rule": self.rule.state_dict()}
        del state["selection"], state["callbacks"]
        if self.device_mesh is None:  # A sharded checkpoint is loaded in place, and has to be complete.
            checkpoint["state_dict"] = self.frozen.leave_out(checkpoint["state_dict"], packed.WEIGHTS_PREFIX)
        checkpoint[packed.KEY] = {"files": packed.pack_files(write), "state": state}

    def checkpoint_entries(self, weights: dict[str, Tensor]) -> dict[str, Any]:
        """What `load_from_checkpoint` needs of a checkpoint that no Trainer writes."""
        entries = {
            "state_dict": {packed.WEIGHTS_PREFIX + name: tensor for name, tensor in weights.items()},
            "pytorch-lightning_version": lightning.__version__,
            "hyper_parameters": dict(self.hparams),
            "global_step": self.step,
        }
        self.on_save_checkpoint(entries)
        return entries

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """As Lightning's. It runs no pickled code, and needs neither the data nor, unless frozen, `model.pretrained`.

        A `layer` or `task` of your own has to be passed again. `overrides` change settings.
        """
        _require_intact(checkpoint_path)
        if kwargs.get("config") is not None:
            kwargs["overrides"] = chosen_settings(_read(kwargs["config"], flatten(kwargs.get("overrides") or {})))
        kwargs.setdefault("weights_only", True)
        token = _being_loaded.set(checkpoint_path if isinstance(checkpoint_path, str | Path) else None)
        try:
            return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)
        finally:
            _being_loaded.reset(token)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        trainer = self._trainer
        if trainer is not None:
            _require_intact(trainer.ckpt_path)
        name = str((trainer and trainer.ckpt_path) or _being_loaded.get() or "The checkpoint")
        if packed.KEY not in checkpoint:
            self.build()
            _migrate_manual_optimization(checkpoint)
            self.state.step = checkpoint["global_step"]
            return
        state = TrainState(**checkpoint[packed.KEY]["state"])
        with tempfile.TemporaryDirectory(prefix="pcformer-") as scratch:
            folder = packed.unpack_files(checkpoint[packed.KEY]["files"], Path(scratch))
            if self.trainable is None:
                self._adopt(self._stored_model(folder, state, name))
                if trainer is not None:
                    self._attach_data()
                    self.configure_model()
            elif not self.run_by_fit:
                self._check_fits(folder, state, name, resuming=trainer is not None and trainer.state.fn == "fit")
                vars(self.state).update(vars(state))
                self.tokens = state.tokens
                vars(self).pop("rule", None)
            self.history = folder.metrics.read()
            self._add_frozen_weights(checkpoint, folder, name)

    def _add_frozen_weights(self, checkpoint: dict[str, Any], folder: RunFolder, name: str) -> None:
        """They come from the checkpoint's own base. Its record of that base replaces this module's."""
        assert self.trainable is not None
        origin, prefix, entries = Origin.load(folder), packed.WEIGHTS_PREFIX, checkpoint.get("state_dict", {})
        if self.run_by_fit or self.device_mesh is not None or origin is None:
            return
        folder.source = expand_home(name)
        stored = {key.removeprefix(prefix): tensor for key, tensor in entries.items()}
        weights = with_frozen_weights(stored, folder, self.config.model)
        base = {key: tensor for key, tensor in weights.items() if key not in stored}
        entries.update({prefix + key: tensor for key, tensor in base.items()})
        self.trainable, self.frozen = replace(self.trainable, origin=origin), FrozenWeights(base)

    def _stored_model(self, folder: RunFolder, state: TrainState, name: str) -> Trainable:
        # As inherited values, the stored schedules scale to a new run.
        stored = flatten(without_lost_cache(folder.read_config()))
        config = override(inheriting(load_config(), stored), self.overrides)
        parts = Parts.of(config, *self.classes)
        check_same_layer(state.layer, parts.layer, name)
        own_task = (state.own_classes or {}).get("task", parts.task.__name__)
        require(own_task == parts.task.__name__, f"{name} was trained as a {own_task}; pass that class as `task=`.")
        task = parts.task(config, building.load_codec(folder, parts.task), parts.layer)
        task.trained_on = state.data_hashes or None
        return Trainable(task, parts, state, None, Origin.load(folder))

    def _check_fits(self, folder: RunFolder, state: TrainState, name: str, resuming: bool) -> None:
        assert self.trainable is not None
        parts = self.trainable.parts
        check_same_layer(state.layer, parts.layer, name)
        _require_same_tokenizer(self.task.codec, building.load_codec(folder, parts.task), name)
        if resuming:
            cure = "Restore it, or start a new run from `TrainingModule.load_from_checkpoint`."
            parts.check_same_code(folder.read_fingerprints(), name, cure)
            now = self.state.data_hashes
            require(not (now and state.data_hashes) or now == state.data_hashes, f"{name} has other data. {cure}")


def _copied(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: whole(tensor).to("cpu", copy=True) for name, tensor in weights.items()}


def _read(config: Any, overrides: dict[str, Any]) -> Config:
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


def _require_same_tokenizer(own: Codec, other: Codec, owner: str) -> None:
    ours, theirs = tokenizer_of(own), tokenizer_of(other)
    require(not (ours and theirs) or ours.digest == theirs.digest, f"{owner} has another tokenizer than the model.")


def _require_intact(path: Any) -> None:
    if isinstance(path, str | Path) and expand_home(path).is_file():
        require(is_intact(expand_home(path)), f"{path} is damaged; use an earlier checkpoint.")


def _migrate_manual_optimization(checkpoint: dict[str, Any]) -> None:
    """Until format 2 the module optimised manually, for which Lightning keeps another count of steps."""
    if loop := checkpoint.get("loops", {}).get("fit_loop"):
        steps = loop["epoch_loop.manual_optimization.optim_step_progress"]
        loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"] = steps
