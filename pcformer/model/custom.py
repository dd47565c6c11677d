"""A researcher's own layer: finding it by name, typing its settings, and checking it before it is trained."""

import os
import sys
from dataclasses import asdict, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from traceback import extract_tb
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from pcformer.config import Config, ModelConfig
from pcformer.config.reading import typed_layer_settings
from pcformer.console import warn
from pcformer.errors import UserError, in_one_line, require
from pcformer.model.decoder import Decoder, LayerClass, PredictiveDecoderLayer, count_parameters
from pcformer.model.error_path import ErrorPath
from pcformer.model.state import Source, real_positions
from pcformer.model.vocabulary import Vocabulary


def find_layer(layer: LayerClass | str | None) -> LayerClass:
    """The class that `module:Class` names. The module may lie in the working folder."""
    if not isinstance(layer, str):
        return layer or PredictiveDecoderLayer
    module, class_name = import_named(layer, "--layer")
    layers = {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, PredictiveDecoderLayer)
    }
    own = [name for name, value in layers.items() if value is not PredictiveDecoderLayer]
    require(
        class_name in layers,
        f"--layer {layer}: {module.__name__} has no subclass of PredictiveDecoderLayer by that name"
        + (f"; it has {', '.join(own)}." if own else "."),
    )
    return layers[class_name]


def import_named(name: str, flag: str) -> tuple[ModuleType, str]:
    """The module of `module:Class`, and the name of the class. Only for what the user has named in the command."""
    module_name, _, class_name = name.rpartition(":")
    module_name = module_name.removesuffix(".py").removeprefix("./").replace("/", ".")
    well_formed = all(part.isidentifier() for part in [*module_name.split("."), class_name])
    require(well_formed, f"{flag} takes module:Class, such as mine:Mine for ./mine.py, not {name!r}.")
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    try:
        return import_module(module_name), class_name
    except Exception as error:  # Importing runs the user's code.
        missing = isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}.")
        require(not missing, f"{flag} {name}: there is no module {module_name} in {Path.cwd()} or Python's path.")
        raise UserError(f"{flag} {name}: importing it failed with {error!r}.") from error


def layer_name(layer: LayerClass) -> str:
    """`module:Class`, as `--layer` takes it."""
    module = layer.__module__.replace("__mp_main__", "__main__")  # What a worker process calls the user's script.
    return f"{module}:{layer.__name__}"


def with_layer_settings(config: Config, layer: LayerClass) -> Config:
    """The settings with all of the layer's own, typed, so that a run records them even at their defaults."""
    settings = typed_layer_settings(layer.Settings, config.model.layer)
    return replace(config, model=replace(config.model, layer=asdict(settings)))


def check_layer(
    layer: LayerClass | str,
    config: ModelConfig | None = None,
    cross_attention: bool = False,
    device: str | torch.device = "cpu",
) -> None:
    """Raise `UserError` unless a stack of this layer is causal, ignores padding, and decodes as it trains."""
    trial = _Trial(find_layer(layer), config or ModelConfig(), cross_attention, torch.device(device))
    faults = trial.faults()
    require(not any(faults), "\n".join(filter(None, faults)))


def check_before_training(layer: LayerClass, config: ModelConfig, cross_attention: bool, device: torch.device) -> None:
    """Refuse a layer whose results would be wrong. One that only fails cached decoding is slow to generate."""
    if not config.has_error_path and layer.error_path_class is not ErrorPath:
        warn(f"model.kind is {config.kind}, so {layer.__name__}'s error path is not used; add --model.kind predictive.")
    if layer is not PredictiveDecoderLayer:
        fatal, cached = _Trial(layer, config, cross_attention, device).faults()
        require(not fatal, str(fatal))
        if cached:
            require(config.carry == 1, f"model.carry needs a layer that can continue from a state. {cached}")
            warn(f"{cached} Until then, generation recomputes the whole context for each token.")


def decodes_from_cache(layer: PredictiveDecoderLayer, device: torch.device) -> bool:
    with torch.autocast(device.type, enabled=False):
        return not _Trial(type(layer), layer.config, layer.cross_attention is not None, device).faults()[1]


_HOOKS = "observe", "predict", "compare", "signal", "build_memories"
_LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (Path(__file__).parents[1], Path(torch.__file__).parent))
_CAUSAL_TOLERANCE = 1e-4
_TOLERANCE = 2e-3
_PARAMETERS_TIMES_POSITIONS = 2e8  # Bounds the trial's time, whatever the model's size.
_SHORTEST, _LONGEST, _SINGLE_STEPS, _TOKENS = 16, 256, 4, 8
_CURE = "Look back only through delayed, with_history and accumulated, from pcformer.model.recurrence."


class _Trial:
    """A stack with random weights, since gains that start at zero would hide whatever lies behind them."""

    def __init__(self, layer: LayerClass, config: ModelConfig, cross_attention: bool, device: torch.device) -> None:
        if config.needs_ids:  # The trial's inputs are vectors without tokens.
            config = replace(config, bigrams=0, value_embeddings=False, tie_embeddings=True)
        self.layer, self.config, self.cross_attention, self.device = layer, config, cross_attention, device

    @torch.no_grad()
    def faults(self) -> tuple[str | None, str | None]:
        """What rules out training, and what is wrong with cached decoding."""
        with torch.random.fork_rng([] if self.device.type == "cpu" else [self.device], device_type=self.device.type):
            torch.manual_seed(0)
            if fatal := self._fails() or self._reads_the_future(training=True) or self._reads_the_future(False):
                return fatal, None
            return self._reads_padding() or self._misplaces_hooks(), self._decodes_differently()

    @cached_property
    def decoder(self) -> Decoder:
        vocabulary = Vocabulary(self.config, _TOKENS).to(self.device)
        decoder = Decoder(self.config, self.layer, self.cross_attention, vocabulary)
        decoder.can_use_cache = True
        for weight in decoder.parameters():
            if weight.ndim < 2 or not weight.any():
                weight.add_(torch.randn_like(weight), alpha=0.3 if weight.ndim < 2 else weight.shape[-1] ** -0.5)
        return decoder.to(self.device)

    @cached_property
    def x(self) -> Tensor:
        affordable = int(_PARAMETERS_TIMES_POSITIONS / count_parameters(self.decoder))
        length = min(max(_SHORTEST, affordable), _LONGEST, self.config.context)
        return torch.randn(2, length, self.config.width, device=self.device)

    @cached_property
    def source(self) -> Source | None:
        mask = real_positions(torch.tensor([5, 3], device=self.device), 5)[:, None, None]
        return Source(torch.randn(2, 5, self.config.width, device=self.device), mask) if self.cross_attention else None

    def _output(self, x: Tensor, lengths: Tensor | None = None, training: bool = False) -> Tensor:
        """Each call has the same dropout, and the same running statistics."""
        source, buffers = self.source, [(buffer, buffer.clone()) for buffer in self.decoder.buffers()]
        torch.manual_seed(1)
        hidden = self.decoder.train(training)(x, lengths, source=source).hidden
        for buffer, before in buffers:
            buffer.copy_(before)
        return hidden

    def _fails(self) -> str | None:
        """A wrong shape fails some steps later, in our code, so what each hook returns is noted."""
        x, source, misfits = self.x, self.source, list[str]()
        errors = (*x.shape[:2], self.config.error_width)
        for path in self.decoder.error_paths:
            for name in "observe", "compare", "signal":
                _note_misfits(path, name, [errors], misfits)
            _note_misfits(path, "predict", [(errors, None), (errors, errors)], misfits)
            for memory in path.memories.values():
                _note_misfits(memory, "read", [errors, tuple(x.shape)], misfits)
        try:
            self.decoder.train()(x, source=source).free_energy()
        except (UserError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # It is the user's code.
            frames = extract_tb(error.__traceback__)
            own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)] or frames
            where = misfits[0] if misfits else f"See {own[-1].filename}, line {own[-1].lineno}."
            return f"{self.layer.__name__} fails on an input of shape {tuple(x.shape)}: {error!r:.300}\n{where}"
        return None

    def _misplaces_hooks(self) -> str | None:
        hooks = [name for name in _HOOKS if hasattr(self.layer, name)]
        if hooks and self.layer.forward is PredictiveDecoderLayer.forward:
            return (
                f"Nothing calls {', '.join(hooks)} of {self.layer.__name__}. "
                "Override that in a subclass of ErrorPath, and name it as the layer's error_path_class."
            )
        return None

    def _reads_the_future(self, training: bool) -> str | None:
        length, before = self.x.shape[1], self._output(self.x, training=training)
        for cut in sorted({1, max(1, length // 2 - 1), length // 2, length - 1}, reverse=True):
            changed = torch.cat([self.x[:, :cut], 3 * torch.randn_like(self.x[:, cut:])], 1)
            after = self._output(changed, training=training)
            if moved := _differing(after[:, :cut], before[:, :cut], _CAUSAL_TOLERANCE):
                return (
                    f"{self.layer.__name__} reads the future: changing the input at {_named([cut, length - 1])} "
                    f"changes the output at {_named(moved)}, so its loss would mean nothing.\n{_CURE}"
                )
        return None

    def _reads_padding(self) -> str | None:
        length = self.x.shape[1]
        short = max(1, length // 3)
        padded = self._output(self.x, torch.tensor([length, short], device=self.device))[1:, :short]
        if moved := _differing(padded, self._output(self.x[:, :short])[1:], _TOLERANCE):
            return f"Padding after a row changes the output of {self.layer.__name__} at {_named(moved)}. {_CURE}"
        return None

    def _decodes_differently(self) -> str | None:
        """Prompts of unequal length, a reordering of the rows as in beam search, and then single steps."""
        length, parallel = self.x.shape[1], self._output(self.x)
        steps = min(_SINGLE_STEPS, length - 1)
        lengths = torch.tensor([length - steps, max(1, length // 2 - steps)], device=self.device)
        rows, name = torch.tensor([1, 0], device=self.device), self.layer.__name__
        state, moved = self.decoder.start(2, self.source), []
        try:
            self.decoder(self.x[:, : length - steps], lengths, state)
            state.select(rows)
            for step in range(steps):
                positions = lengths[rows] + step
                stepwise = self.decoder(self.x[rows, positions, None], state=state).hidden[:, 0]
                moved += positions[~stepwise.isclose(parallel[rows, positions], 0, _TOLERANCE).all(-1)].tolist()
        except Exception as error:  # It is the user's code, which may be fit for training all the same.
            return f"{name} fails in cached decoding ({in_one_line(error)}). {_CURE}"
        if moved:
            where = f"first at position {min(moved)}"
            return f"Cached decoding with {name} differs from the parallel pass, {where}. {_CURE}"
        return None


def _note_misfits(part: nn.Module, name: str, shapes: list[Any], misfits: list[str]) -> None:
    """From now on, a result of this method that has none of the shapes is described in `misfits`."""
    method = getattr(part, name)

    def noting(*arguments: Any, **named: Any) -> Any:
        result = method(*arguments, **named)
        if (given := _shape_of(result)) not in shapes:
            misfits.append(f"{type(part).__name__}.{name} returns {given}, where the built-in one gives {shapes[0]}.")
        return result

    setattr(part, name, noting)


def _shape_of(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_shape_of, value))
    return tuple(value.shape) if isinstance(value, Tensor) else None if value is None else type(value).__name__


def _differing(a: Tensor, b: Tensor, tolerance: float) -> list[int]:
    """The positions at which two (B, T, D) outputs differ."""
    return (~a.isclose(b, 0, tolerance, equal_nan=True)).any(2).any(0).nonzero()[:, 0].tolist()


def _named(positions: list[int]) -> str:
    first, last = positions[0], positions[-1]
    return f"position {first}" if first == last else f"positions {first} to {last}"
