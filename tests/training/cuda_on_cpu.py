"""CUDA graphs on a CPU, with the limits of real ones.

A capture changes no value, and refuses what needs the host. A replay repeats the captured operators on the same memory
and with the same Python numbers, and runs none of the step's own code.
"""

import warnings
from contextlib import ExitStack, nullcontext
from unittest.mock import MagicMock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from pcformer.training import cuda_graphs
from pcformer.training.module import TrainingModule

aten, Tensor = torch.ops.aten, torch.Tensor
# On a CPU these copy nothing, and so reach no operator.
HOST_FUNCTIONS = Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.new_tensor, torch.tensor
# A tensor that is made without naming its device lands here. On a GPU it would be the host's.
HOST = torch.device("meta")


def needs_the_host(operator, args, kwargs):
    if operator in (aten.index.Tensor, aten.index_put_.default, aten.index_put.default):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if operator is aten.lift_fresh.default:
        return args[0].ndim > 0
    reads_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
    return reads_values or kwargs.get("device") == HOST


class HostFunctions(TorchFunctionMode):
    def __init__(self, notice):
        super().__init__()
        self.notice = notice

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in HOST_FUNCTIONS:
            self.notice(function.__name__)
        return function(*args, **kwargs or {})


class Graph(TorchDispatchMode):
    """Stands in for `torch.cuda.CUDAGraph`."""

    def capture_begin(self, *_, **__):
        self.calls, self.overwritten, self.is_valid, self.modes = [], [], True, ExitStack()
        self.random_state = torch.get_rng_state()
        for mode in HOST, HostFunctions(self.refuse), self:
            self.modes.enter_context(mode)

    def refuse(self, what):
        self.is_valid = False
        raise RuntimeError(f"{what} is not permitted when the stream is capturing")

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if needs_the_host(operator, args, kwargs):
            self.refuse(operator)
        if operator.is_view or torch.Tag.inplace_view in operator.tags or operator.namespace == "profiler":
            return operator(*args, **kwargs)
        schema, inputs = operator._schema.arguments, tree_map_only(Tensor, Tensor.detach, (args, kwargs))
        given = dict(zip((one.name for one in schema), inputs[0], strict=False)) | inputs[1]
        written = tree_leaves([given[one.name] for one in schema if one.is_write])
        self.overwritten += [(tensor, tensor.clone()) for tensor in written]
        result = operator(*args, **kwargs)
        self.calls.append((operator, *inputs, [] if written else tree_map_only(Tensor, Tensor.detach, result)))
        return result

    def capture_end(self):
        self.modes.close()
        for tensor, before in reversed(self.overwritten):
            tensor.copy_(before)
        torch.set_rng_state(self.random_state)
        if not self.is_valid:
            raise RuntimeError("operation failed due to a previous error during capture")

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, outputs in self.calls:
                for output, new in zip(tree_leaves(outputs), tree_leaves(operator(*args, **kwargs)), strict=False):
                    if isinstance(output, Tensor):
                        output.copy_(new)


class SyncDebugMode:
    """Stands in for `torch.cuda.set_sync_debug_mode`, for the functions that copy to or from the host."""

    def __init__(self):
        self.modes = ExitStack()

    def __call__(self, mode):
        self.modes.close()
        if mode == "warn":
            self.modes.enter_context(HostFunctions(self.warn))

    def warn(self, _):
        warnings.warn("called a synchronizing CUDA operation", stacklevel=3)


def use_cuda_graphs(monkeypatch):
    """Let training on a CPU use graphs wherever one GPU would. Returns what stands in for `torch.cuda`."""
    cuda = MagicMock(CUDAGraph=Graph, stream=nullcontext, set_sync_debug_mode=SyncDebugMode())
    monkeypatch.setattr(cuda_graphs, "torch", MagicMock(cuda=cuda, clone=torch.clone))
    monkeypatch.setattr(cuda_graphs, "gc", MagicMock())
    monkeypatch.setattr(TrainingModule, "_is_on_one_gpu", lambda module: True)
    monkeypatch.setattr("pcformer.kernels.cross_entropy._on_cpu", lambda weight: False)
    monkeypatch.setattr("pcformer.kernels.cross_entropy._counted_positions", lambda targets: None)
    return cuda
