"""Replaying a whole optimiser step as a CUDA graph."""

import gc
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import nn

from pcformer.console import warn
from pcformer.data.batches import Batch
from pcformer.errors import in_one_line
from pcformer.model import PredictiveDecoderLayer
from pcformer.tasks.model import TaskModel

EAGER_STEPS = 2
"""Steps of a shape that run as usual first, so that compilation and lazy allocations stay out of its graph."""
MAX_GRAPHS = 256
_SYNC_WARNING = "called a synchronizing CUDA operation"

Update = Callable[[list[Batch], bool], None]

_invalidated: list[torch.cuda.CUDAGraph] = []
"""Graphs that CUDA refused to finish. torch's allocator of pinned memory may still point to them."""


def allows_graphs(model: nn.Module) -> bool:
    """A model with classes of the user's has to opt in, since a replay would silently skip their Python code."""
    classes = {type(module) for module in model.modules()}
    own = [one for one in classes if one.__module__.partition(".")[0] not in ("torch", "pcformer")]
    # A layer or a task's model speaks for the modules that it is made of.
    speakers = [one for one in own if issubclass(one, TaskModel | PredictiveDecoderLayer)] or own
    return all(vars(one).get("capturable") for one in speakers)


class GraphedUpdate:
    """Wraps an update that never waits for the GPU and leaves its results in tensors that outlive it.

    Graphs keep their activations in a pool that ordinary steps cannot use, so each kind frees the other's memory first.
    If a capture fails, that step and all later ones run eagerly. A capture runs no kernel, so it has changed no value;
    `discard` drops the tensors that it has left behind unfilled, such as gradients.
    """

    def __init__(self, update: Update, discard: Callable[[], None]) -> None:
        self.update, self.discard = update, discard
        self.stream = torch.cuda.Stream()
        self.use_sampling: bool | None = None
        self.sightings: Counter[Hashable] = Counter()
        self.graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Batch]]] = {}
        self.replays, self.has_failed = 0, False

    def __call__(self, batches: list[Batch], use_sampling: bool) -> None:
        if use_sampling != self.use_sampling:  # The curriculum has changed what a step does.
            self.release()
            self.use_sampling, self.pool = use_sampling, torch.cuda.graph_pool_handle()
        key = tuple(None if tensor is None else tensor.shape for batch in batches for tensor in batch)
        self.sightings[key] += 1
        if key not in self.graphs and self.sightings[key] > EAGER_STEPS and self._may_capture:
            self._try_to_capture(key, batches, use_sampling)
        if key in self.graphs:
            self._replay(*self.graphs[key], batches)
        elif self.sightings[key] == EAGER_STEPS and self._may_capture:
            # torch recovers badly from a capture that CUDA refuses, so the usual cause is looked for beforehand.
            with _noting_host_syncs() as places:
                self._run_eagerly(batches, use_sampling)
            if places:
                self._give_up(f"it waits for the GPU at {places[0]}.")
        else:
            self._run_eagerly(batches, use_sampling)

    def release(self) -> None:
        """Drop the graphs, and free their pool."""
        torch.cuda.synchronize()
        self.graphs.clear()
        self.sightings.clear()
        _release_gpu_memory()

    @property
    def _may_capture(self) -> bool:
        return not self.has_failed and len(self.graphs) < MAX_GRAPHS

    def _run_eagerly(self, batches: list[Batch], use_sampling: bool) -> None:
        """Autograd ties its nodes to a stream, so these steps use the one that captures."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            self.update(batches, use_sampling)
        torch.cuda.current_stream().wait_stream(self.stream)

    def _try_to_capture(self, key: Hashable, batches: list[Batch], use_sampling: bool) -> None:
        try:
            self.graphs[key] = self._capture(batches, use_sampling)
            return
        except Exception as error:  # A fault of the step itself is raised again when it runs eagerly.
            cause = in_one_line(error.__context__ or error)  # Ending a refused capture fails too, but says less.
        self.discard()
        self._give_up(cause)  # After the handler, whose traceback holds the capture's tensors.

    def _give_up(self, cause: str) -> None:
        warn(f"The run goes on without CUDA graphs, since its step cannot be captured: {cause:.300}")
        self.has_failed = True
        self.release()

    def _capture(self, batches: list[Batch], use_sampling: bool) -> tuple[torch.cuda.CUDAGraph, list[Batch]]:
        _release_gpu_memory()
        graph, slots = torch.cuda.CUDAGraph(), [batch.map(torch.clone) for batch in batches]
        with _capturing(graph, self.pool, self.stream):
            self.update(slots, use_sampling)
        return graph, slots

    def _replay(self, graph: torch.cuda.CUDAGraph, slots: list[Batch], batches: list[Batch]) -> None:
        for slot, batch in zip(slots, batches, strict=True):
            for target, tensor in zip(slot, batch, strict=True):
                if target is not None and tensor is not None:
                    target.copy_(tensor)
        graph.replay()
        self.replays += 1


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: tuple[int, int], stream: torch.cuda.Stream) -> Iterator[None]:
    """As `torch.cuda.graph`, which leaves its stream current, and torch half capturing, if CUDA refuses the graph."""
    device = torch.cuda.current_device()
    generator = torch.cuda.default_generators[device]
    random_state = generator.clone_state()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        # CUDA calls of other threads, such as a logger's, must not invalidate the capture.
        graph.capture_begin(pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
        try:
            yield
        finally:
            torch.clear_autocast_cache()
            try:
                graph.capture_end()
            except RuntimeError:
                _invalidated.append(graph)
                generator.graphsafe_set_state(random_state)
                with suppress(RuntimeError):  # Newer versions of torch do this themselves.
                    torch._C._cuda_endAllocateToPool(device, pool)
                    torch._C._cuda_releasePool(device, pool)
                raise


@contextmanager
def _noting_host_syncs() -> Iterator[list[str]]:
    """Afterwards, the list holds each line of code that has waited for the GPU."""
    before, places = torch.cuda.get_sync_debug_mode(), list[str]()
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", message=_SYNC_WARNING)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield places
        finally:
            torch.cuda.set_sync_debug_mode(before)
    places += [f"{one.filename}:{one.lineno}" for one in caught if _SYNC_WARNING in str(one.message)]


def _release_gpu_memory() -> None:
    gc.collect()  # A cycle of references may still hold a step's tensors.
    torch.cuda.empty_cache()
