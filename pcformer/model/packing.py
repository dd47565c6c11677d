"""Weights laid out for decoding on a CPU, where a step takes as long as reading them from memory does."""

from torch import nn

from pcformer.errors import require
from pcformer.kernels.int8 import Int8Linear
from pcformer.kernels.matmul import Linear
from pcformer.model.lora import LoraLinear
from pcformer.model.vocabulary import Vocabulary

LEAST_INT8_WEIGHTS = 2**16
LEAST_UNCACHED_WEIGHTS = 2**19


def pack_for_decoding(model: nn.Module, int8: bool = False) -> None:
    """Change a trained model in place. It can then decode and be scored, but is not meant to be trained or saved."""
    on_cpu = all(parameter.is_cpu for parameter in model.parameters())
    require(on_cpu or not int8, "int8 weights are for decoding on a CPU; add --device cpu.")
    require(
        not (int8 and any(isinstance(part, LoraLinear) for part in model.modules())),
        "int8 needs LoRA merged into the weights; open the run or checkpoint with `pcformer.load`, which merges it.",
    )
    if on_cpu:
        (_quantise if int8 else _store_by_columns)(model)


def _store_by_columns(model: nn.Module) -> None:
    """A matrix-vector multiply is up to 1.5 times as fast when the longer side is contiguous."""
    weights = [part.weight for part in model.modules() if isinstance(part, Linear)]
    weights += [part.output_weight for part in model.modules() if isinstance(part, Vocabulary)]
    for weight in weights:
        if weight.numel() >= LEAST_UNCACHED_WEIGHTS and weight.shape[0] >= weight.shape[1]:
            weight.data = weight.data.T.contiguous().T


def _quantise(model: nn.Module) -> None:
    for parent in list(model.modules()):
        if isinstance(parent, Vocabulary) and parent.output_weight.numel() >= LEAST_INT8_WEIGHTS:
            parent.packed_output = Int8Linear(parent.output_weight)
        for name, child in parent.named_children():
            if type(child) is Linear and child.weight.numel() >= LEAST_INT8_WEIGHTS:
                setattr(parent, name, Int8Linear(child.weight, child.bias))
