"""What the Lightning module writes into a run folder or a checkpoint, and how it is restored from one."""

import tempfile
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import lightning
from torch import Tensor

from pcformer.config import expand_home, flatten, load_config, override
from pcformer.config.paths import without_lost_cache
from pcformer.config.reading import chosen_settings, inheriting
from pcformer.errors import require
from pcformer.loading.origin import Origin
from pcformer.loading.run import check_same_layer, with_frozen_weights
from pcformer.runs import packed
from pcformer.runs.files import to_json, write_text
from pcformer.runs.folder import RunFolder, is_run
from pcformer.runs.weights import is_intact
from pcformer.training import parts as building
from pcformer.training.base import ConfiguredModule, read_settings, require_same_tokenizer
from pcformer.training.checkpoints import TrainState
from pcformer.training.distributed import whole
from pcformer.training.frozen import FrozenWeights, copy_base
from pcformer.training.parts import Parts, Trainable

_being_loaded: ContextVar[str | Path | None] = ContextVar("being_loaded", default=None)
"""The path given to `load_from_checkpoint`, which Lightning does not pass on to `on_load_checkpoint`."""


class SavableModule(ConfiguredModule):
    """The base class of `TrainingModule`."""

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
            kwargs["overrides"] = chosen_settings(
                read_settings(kwargs["config"], flatten(kwargs.get("overrides") or {}))
            )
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
        require_same_tokenizer(self.task.codec, building.load_codec(folder, parts.task), name)
        if resuming:
            cure = "Restore it, or start a new run from `TrainingModule.load_from_checkpoint`."
            parts.check_same_code(folder.read_fingerprints(), name, cure)
            now = self.state.data_hashes
            require(not (now and state.data_hashes) or now == state.data_hashes, f"{name} has other data. {cure}")


def _copied(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: whole(tensor).to("cpu", copy=True) for name, tensor in weights.items()}


def _require_intact(path: Any) -> None:
    if isinstance(path, str | Path) and expand_home(path).is_file():
        require(is_intact(expand_home(path)), f"{path} is damaged; use an earlier checkpoint.")


def _migrate_manual_optimization(checkpoint: dict[str, Any]) -> None:
    """Until format 2 the module optimised manually, for which Lightning keeps another count of steps."""
    if loop := checkpoint.get("loops", {}).get("fit_loop"):
        steps = loop["epoch_loop.manual_optimization.optim_step_progress"]
        loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"] = steps
