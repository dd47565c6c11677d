"""A linear layer with int8 weights, for decoding on a CPU."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pcformer.fingerprint import digest_of_weights

GROUP = 64
"""The weights from one input to this many outputs share a scale and an offset."""
FEW_ROWS = 6
_UNPACKED_AT_ONCE = 2**19


class Int8Linear(nn.Module):
    """A linear map with int8 weights and float32 activations, on FBGEMM's kernels for embedding bags.

    For a group of outputs, the matmul is a sum of rows of a table, weighted by the inputs: an embedding bag.
    Activations stay as they are because rounding them too cost published models 0.1 to 0.5 nats.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        (self.out_features, self.in_features), self.bias = weight.shape, bias
        groups = F.pad(weight.detach(), (0, 0, 0, -len(weight) % GROUP)).view(-1, GROUP, self.in_features)
        self.groups = len(groups)
        self.first_row = weight.detach()[0].clone()
        """Unrounded. Memory files of format 2 identify their model by it."""
        self.weight_digest = digest_of_weights({"weight": weight})
        """Of the unrounded weight, so that a memory file serves the model with and without int8."""
        self.table = torch.ops.quantized.embedding_bag_byte_prepack(groups.mT.reshape(-1, GROUP))
        self.indices = torch.arange(len(self.table), dtype=torch.int32)
        self.offsets = self.indices[:: self.in_features].contiguous()

    @property
    def weight(self) -> Tensor:
        return self._unpacked(self.table).mT.flatten(0, 1)[: self.out_features]

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() == self.in_features:
            y = self._one_row(x)
        elif 0 < x.numel() <= FEW_ROWS * self.in_features:
            y = torch.stack([self._one_row(row) for row in x.flatten(0, -2)])
        else:
            y = self._many_rows(x.reshape(-1, self.in_features))
        y = y.view(*x.shape[:-1], self.groups * GROUP)
        y = y[..., : self.out_features] if self.out_features % GROUP else y
        return y if self.bias is None else y.add_(self.bias)

    def _one_row(self, x: Tensor) -> Tensor:
        inputs = x.reshape(1, -1).expand(self.groups, -1).reshape(-1)
        bags = torch.ops.quantized.embedding_bag_byte_rowwise_offsets.default
        return bags(self.table, self.indices, self.offsets, per_sample_weights=inputs)

    def _many_rows(self, rows: Tensor) -> Tensor:
        """With many rows this is compute-bound, so each part is dequantised once, while it fits the CPU cache."""
        at_once = max(torch.get_num_threads(), _UNPACKED_AT_ONCE // (GROUP * self.in_features))
        y = rows.new_empty(len(rows), self.groups, GROUP)
        for part, outputs in zip(self.table.split(at_once * self.in_features), y.split(at_once, 1), strict=True):
            groups = self._unpacked(part)
            outputs.copy_(torch.bmm(rows.expand(len(groups), -1, -1), groups).transpose(0, 1))
        return y

    def _unpacked(self, table: Tensor) -> Tensor:
        """(groups, inputs, GROUP)"""
        return torch.ops.quantized.embedding_bag_byte_unpack(table).view(-1, self.in_features, GROUP)
