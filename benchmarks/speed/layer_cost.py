"""What the error path costs: counted FLOPs, and how it grows with the length."""

import statistics
import time
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.speed.shapes import OURS, Shape
from pcformer import Decoder
from pcformer.model import ForwardContext
from pcformer.model.error_path import ErrorPath
from pcformer.report.table import Cell
from pcformer.training.hardware import reuse_freed_memory

LENGTHS = [1024, 10240]


def flops_rows(shape: Shape) -> Iterator[list[Cell]]:
    """Model, FLOPs per token in the layers' forward and backward passes, and their ratio to the first model's."""
    counts = []
    for name in "standard", "plain twin", "predictive":
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            x = torch.zeros(1, shape.context, shape.width, requires_grad=True)
            Decoder(shape.config(OURS[name]).model)(x).hidden.sum().backward()
        counts.append(counter.get_total_flops() // shape.context)
        yield [name, counts[-1], counts[-1] / counts[0]]


def length_rows(shape: Shape, rounds: int) -> Iterator[list[Cell]]:
    """Length, median milliseconds of one error path's forward and backward pass, and the KiB kept between them."""
    reuse_freed_memory()  # As `fit` does.
    path = ErrorPath(shape.config(OURS["predictive"]).model, index=0)
    for length in LENGTHS:
        passes = [_one_pass(path, torch.randn(1, length, shape.width, requires_grad=True)) for _ in range(5 * rounds)]
        yield [length, 1000 * statistics.median(seconds for seconds, _ in passes), passes[0][1] // 1024]


def _one_pass(path: ErrorPath, x: Tensor) -> tuple[float, int]:
    kept: dict[int, int] = {}

    def keep(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    began = time.perf_counter()
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        trace = path(x, x, ForwardContext(x, torch.arange(x.shape[1])[None]), None)
        loss = trace.correction.sum() + trace.energy().sum()
    loss.backward()
    return time.perf_counter() - began, sum(kept.values())
