"""Replaying a whole optimiser step as a CUDA graph."""

import gc
from collections import Counter
from collections.abc import Callable, Hashable

import torch

from pcformer.data.batches import Batch

EAGER_STEPS = 2
"""Steps of a shape that run as usual first, so that compilation and lazy allocations stay out of its graph."""
MAX_GRAPHS = 256

Update = Callable[[list[Batch], bool], None]


class GraphedUpdate:
    """Wraps an update that never waits for the GPU and leaves its results in tensors that outlive it.

    Graphs keep their activations in a pool that ordinary steps cannot use, so each kind frees the other's memory first.
    """

    def __init__(self, update: Update) -> None:
        self.update = update
        self.stream = torch.cuda.Stream()
        self.use_sampling: bool | None = None
        self.sightings: Counter[Hashable] = Counter()
        self.graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Batch]]] = {}

    def __call__(self, batches: list[Batch], use_sampling: bool) -> None:
        if use_sampling != self.use_sampling:
            self._start_stage(use_sampling)
        key = tuple(None if tensor is None else tensor.shape for batch in batches for tensor in batch)
        self.sightings[key] += 1
        if key not in self.graphs and self.sightings[key] > EAGER_STEPS and len(self.graphs) < MAX_GRAPHS:
            self.graphs[key] = self._capture(batches, use_sampling)
        if key in self.graphs:
            self._replay(*self.graphs[key], batches)
            return
        # Autograd ties its nodes to a stream, so these steps use the one that captures.
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            self.update(batches, use_sampling)
        torch.cuda.current_stream().wait_stream(self.stream)

    def _start_stage(self, use_sampling: bool) -> None:
        """The curriculum has changed what a step does, so the graphs so far are of no more use."""
        torch.cuda.synchronize()
        self.graphs.clear()
        self.sightings.clear()
        _release_gpu_memory()
        self.use_sampling, self.pool = use_sampling, torch.cuda.graph_pool_handle()

    def _capture(self, batches: list[Batch], use_sampling: bool) -> tuple[torch.cuda.CUDAGraph, list[Batch]]:
        _release_gpu_memory()
        graph, slots = torch.cuda.CUDAGraph(), [batch.map(torch.clone) for batch in batches]
        with torch.cuda.graph(graph, pool=self.pool, stream=self.stream):
            self.update(slots, use_sampling)
            torch.clear_autocast_cache()
        return graph, slots

    def _replay(self, graph: torch.cuda.CUDAGraph, slots: list[Batch], batches: list[Batch]) -> None:
        for slot, batch in zip(slots, batches, strict=True):
            for target, tensor in zip(slot, batch, strict=True):
                if target is not None and tensor is not None:
                    target.copy_(tensor)
        graph.replay()


def _release_gpu_memory() -> None:
    gc.collect()  # A cycle of references may still hold a step's tensors.
    torch.cuda.empty_cache()
