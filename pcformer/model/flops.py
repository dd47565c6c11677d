"""What a training pass costs, counted from shapes: the FLOPs of its matmuls, forward and backward.

As is usual for model FLOPs, padding, recomputation and the half of causal attention that is masked count for nothing.
"""

from collections.abc import Iterable

from torch import Tensor, nn

from pcformer.model.lora import is_adapter
from pcformer.model.memory import ErrorRecall
from pcformer.model.predictors import OutputPredictor
from pcformer.model.transformer import CrossAttention, SelfAttention


def weight_flops(weights: Iterable[Tensor]) -> int:
    """For one vector: 2 for each weight forward, 2 for the input's gradient, and 2 for its own unless it is frozen."""
    return sum((6 if weight.requires_grad else 4) * weight.numel() for weight in weights)


def linear_flops(module: nn.Module) -> int:
    """For one vector that passes through every linear map in the module."""
    adapters = (weight for name, weight in module.named_parameters() if is_adapter(f".{name}"))
    return weight_flops([*(part.weight for part in module.modules() if isinstance(part, nn.Linear)), *adapters])


def attention_flops(stack: nn.Module, lengths: Tensor, causal: bool = True) -> float:
    """Of the matmuls between queries, keys and values, in self-attention and recall: 12 * width * length^2 each."""
    width = sum(part.query_width for part in stack.modules() if isinstance(part, SelfAttention))
    width += sum(part.cue.out_features for part in stack.modules() if isinstance(part, ErrorRecall))
    return (6 if causal else 12) * width * float(lengths.square().sum())


def expectation_flops(stack: nn.Module, output_weight: Tensor) -> int:
    """For one position: an error path above the stack takes two matmuls with the vocabulary, forward only."""
    paths = sum(isinstance(part, OutputPredictor) for part in stack.modules())
    return 4 * output_weight.numel() * paths


def stack_flops(stack: nn.Module, lengths: Tensor, source_lengths: Tensor | None = None, causal: bool = True) -> float:
    """Of an encoder or a decoder, on rows of these lengths."""
    total = linear_flops(stack) * float(lengths.sum()) + attention_flops(stack, lengths, causal)
    for cross in (part for part in stack.modules() if isinstance(part, CrossAttention)):
        assert source_lengths is not None
        total += linear_flops(cross.key_value) * float((source_lengths - lengths).sum())  # It reads the source instead.
        total += 12 * cross.output.in_features * float((lengths * source_lengths).sum())
    return total
