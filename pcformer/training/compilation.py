"""`torch.compile` in training: whether it pays, and going on without it if it fails."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from pcformer.config import Config
from pcformer.console import warn
from pcformer.data.module import TaskData
from pcformer.errors import in_one_line
from pcformer.runs.weights import is_out_of_memory

# Compiling fuses passes over the activations, so its gain follows their number, tokens * layers * width, not the FLOPs.
# These are the seconds that it saves for each: on an H200, and on one CPU thread by the layer's kind.
SAVED_ON_GPU = 1.3e-10
SAVED_ON_CPU = {"strong": 5.4e-8, "with errors": 3.5e-8, "plain": 0.9e-8}
SECONDS_TO_COMPILE, SECONDS_TO_COMPILE_A_LAYER = 35, 12
SAMPLED_STEPS = 8


def reason_not_to_compile(config: Config, device: torch.device, data: Callable[[], TaskData | None]) -> str | None:
    """Why `train.compile auto` leaves a new run eager, if it does. No clock is read, so that a run repeats."""
    if not calls_whole_model(config):
        return "this kind of training runs it block by block"
    if device.type not in ("cpu", "cuda"):
        return f"its gain on {device.type} is unknown"
    if config.train.strategy == "fsdp" and config.train.devices * config.train.nodes > 1:
        return "its gain under FSDP is unknown"
    if not _is_long_enough(config, device):
        return "the run is too short to gain"
    # A graph for dynamic shapes takes far longer to compile, and which one runs depends on the batches before it.
    if not _has_one_shape(data(), config):
        return "its batches may vary in shape"
    return _missing_compiler(device)


def calls_whole_model(config: Config) -> bool:
    """Predictive coding and adversarial training call its blocks, and so would not reach what is compiled."""
    return config.learning.rule == "backprop" and not config.model.defence.attack


def _is_long_enough(config: Config, device: torch.device) -> bool:
    model, train = config.model, config.train
    kind = "strong" if model.is_strong else "with errors" if model.has_error_path else "plain"
    saved = SAVED_ON_GPU if device.type == "cuda" else SAVED_ON_CPU[kind] / torch.get_num_threads()
    activations = train.steps * train.batch_tokens * model.layers * model.width / (train.devices * train.nodes)
    return activations * saved > SECONDS_TO_COMPILE + SECONDS_TO_COMPILE_A_LAYER * model.layers * model.carry


def _has_one_shape(data: TaskData | None, config: Config) -> bool:
    if data is None:
        return False
    train = config.train
    steps = {(train.steps - 1) * number // (SAMPLED_STEPS - 1) for number in range(SAMPLED_STEPS)}
    batches = (batch for step in steps for batch in data.step_batch(step, 0, train.devices * train.nodes).micro_batches)
    return len({tuple(None if tensor is None else tensor.shape for tensor in batch) for batch in batches}) == 1


def _missing_compiler(device: torch.device) -> str | None:
    # These take a second to import, which a short run is spared.
    from torch._inductor.cpp_builder import get_cpp_compiler
    from torch.utils._triton import has_triton

    if device.type == "cuda":
        return None if has_triton() else "Triton is not installed, or does not support this GPU"
    try:
        get_cpp_compiler()
    except RuntimeError:
        return "there is no C++ compiler"
    return None


def compile_or_fall_back(model: nn.Module, device: torch.device, on_failure: Callable[[], None]) -> None:
    """As `model.compile()`, but a forward pass that fails compiled is run again eagerly, as are all later ones.

    The backward pass is compiled together with the forward, so a failure comes before any gradient or metric changes.
    """
    model.compile()
    compiled: Any = model._compiled_call_impl

    def call(*args: Any, **kwargs: Any) -> Any:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():  # A capture has its own fallback.
            return compiled(*args, **kwargs)
        generator: Any = torch if device.type == "cpu" else torch.get_device_module(device)
        random_state = generator.get_rng_state()
        try:
            with torch._functorch.config.patch(force_non_lazy_backward_lowering=True), deterministic_on_cpu(device):
                return compiled(*args, **kwargs)
        except Exception as error:  # Tracing, the compiler and loading its output each fail in ways of their own.
            if isinstance(error, RuntimeError | MemoryError) and is_out_of_memory(error):
                raise
            cause = in_one_line(getattr(error, "inner_exception", error))
        model._compiled_call_impl = None
        generator.set_rng_state(random_state)
        result = model(*args, **kwargs)  # A fault of the model itself is raised here, with a plain traceback.
        warn(f"torch could not compile the model, so the run goes on without compiling. The cause: {cause:.300}")
        on_failure()
        return result

    model._compiled_call_impl = call


@contextmanager
def deterministic_on_cpu(device: torch.device) -> Iterator[None]:
    """For both passes of a compiled model. Its threads would otherwise add up an embedding's gradient in any order."""
    if device.type != "cpu" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    settings: Any = torch.utils.deterministic
    fills, settings.fill_uninitialized_memory = settings.fill_uninitialized_memory, False
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        settings.fill_uninitialized_memory = fills
