"""Linear maps that keep all of a processor's threads busy while decoding."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

BLOCK_OUTPUTS = 64
FEW_ROWS = 256
LEAST_WEIGHTS = 2**16


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias.

    For a few rows, the time goes into reading the weights, and MKL leaves most of that to one thread. As a batch of
    products, one for each block of outputs, every thread reads its own share.
    """
    if not _is_thin(x, weight):
        return F.linear(x, weight, bias)
    rows, (blocks, spare) = x.reshape(-1, x.shape[-1]), divmod(len(weight), BLOCK_OUTPUTS)
    stacked = weight[: len(weight) - spare].view(blocks, BLOCK_OUTPUTS, -1)
    y = torch.bmm(rows.expand(blocks, -1, -1), stacked.mT).transpose(0, 1).reshape(*x.shape[:-1], -1)
    if spare:
        y = torch.cat([y, F.linear(x, weight[-spare:])], -1)
    return y if bias is None else y.add_(bias)


def _is_thin(x: Tensor, weight: Tensor) -> bool:
    return (
        not torch.is_grad_enabled()
        and x.is_cpu
        and 0 < x.numel() <= FEW_ROWS * x.shape[-1]
        and weight.numel() >= LEAST_WEIGHTS
        and len(weight) > BLOCK_OUTPUTS
        and (torch.compiler.is_compiling() or torch.get_num_threads() > 1)  # The compiler cannot ask.
    )
