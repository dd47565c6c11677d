"""Matmuls, each by the library that is fastest for its shape on this CPU."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.flop_counter import register_flop_formula

from pcformer.kernels import cpu

# A call of oneDNN costs as much as MKL takes for about this many multiplications.
LEAST_MULTIPLICATIONS = 2**22

BLOCK_OUTPUTS = 64
MOST_SHARES = 8
FEW_ROWS = 256
LEAST_WEIGHTS = 2**16


def full_precision(x: Tensor) -> Tensor:
    """Raise half precision to float32; float64 stays as it is."""
    return x if x.dtype == torch.float64 else x.float()


def autocast_input(x: Tensor) -> Tensor:
    """x as autocast would give it to a matmul. Several matmuls can then share one copy."""
    device = x.device.type
    casts = x.dtype == torch.float32 and torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return x.to(torch.get_autocast_dtype(device)) if casts else x


def halved_if_exact(weight: Tensor) -> Tensor:
    """In bf16 if that rounds nothing, as for a model that was published in bf16."""
    halved = weight.bfloat16()
    return halved if weight.dtype == torch.float32 and halved.float().equal(weight) else weight


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias. A frozen weight may be stored in bf16, whatever the precision of the matmul."""
    if weight.dtype == torch.bfloat16:
        x = autocast_input(x)
        weight = weight.to(x.dtype)
    one_row = x.numel() == x.shape[-1]
    if not one_row and suits_onednn(x, weight):
        y = torch.ops.pcformer.linear(x.reshape(-1, x.shape[-1]), weight, bias)
        return y if x.ndim == 2 else y.view(*x.shape[:-1], -1)  # LoRA adds in place, which is slow on a view.
    if not _is_thin(x, weight):
        return F.linear(x, weight, bias)
    y = _by_shares_of_inputs(x, weight) if one_row and weight.stride(0) == 1 else _by_blocks_of_outputs(x, weight)
    return y if bias is None else y.add_(bias)


def _by_blocks_of_outputs(x: Tensor, weight: Tensor) -> Tensor:
    """As a batch of matmuls, in which every thread reads its own share of the weights."""
    rows, (blocks, spare) = x.reshape(-1, x.shape[-1]), divmod(weight.shape[0], BLOCK_OUTPUTS)
    stacked = (weight[:-spare] if spare else weight).view(blocks, BLOCK_OUTPUTS, -1)
    y = torch.bmm(rows.expand(blocks, -1, -1), stacked.mT).transpose(0, 1).reshape(*x.shape[:-1], -1)
    return torch.cat([y, F.linear(x, weight[-spare:])], -1) if spare else y


def _by_shares_of_inputs(x: Tensor, weight: Tensor) -> Tensor:
    """The same for one row and a weight that is stored by columns."""
    shares = math.gcd(weight.shape[1], MOST_SHARES)
    return (
        torch.bmm(x.reshape(shares, 1, -1), weight.T.view(shares, -1, weight.shape[0])).sum(0).view(*x.shape[:-1], -1)
    )


def matmul(a: Tensor, b: Tensor, scratch: Tensor | None = None) -> Tensor:
    """a @ b for two matrices or two stacks of them, outside autograd. It may be written over `scratch`."""
    if a.ndim == 3:
        return torch.stack(list(map(matmul, a, b))) if suits_onednn(a[0], b[0].T) else a @ b
    if suits_onednn(a, b.T):
        return torch.ops.pcformer.linear(a, b.T, None)
    return a @ b if scratch is None else torch.mm(a, b, out=scratch[: len(a) * b.shape[1]].view(len(a), -1))


def add_matmul_(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total += a @ b, where the total may be more precise than the operands."""
    if total.dtype != a.dtype or suits_onednn(a, b.T):
        total += matmul(a, b)
    else:
        total.addmm_(a, b)


def _is_thin(x: Tensor, weight: Tensor) -> bool:
    """For a few rows, the time goes into reading the weights, and MKL leaves most of that to one thread."""
    return (
        not torch.is_grad_enabled()
        and x.is_cpu
        and 0 < x.numel() <= FEW_ROWS * x.shape[-1]
        and weight.numel() >= LEAST_WEIGHTS
        and weight.shape[0] > BLOCK_OUTPUTS
        and (torch.compiler.is_compiling() or torch.get_num_threads() > 1)  # torch.compile cannot trace this call.
    )


def suits_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        cpu.PREFERS_ONEDNN
        and x.is_cpu
        and x.numel() * weight.shape[0] >= LEAST_MULTIPLICATIONS
        and x.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")  # torch gives bfloat16 to oneDNN by itself.
        and not torch._C._are_functorch_transforms_active()  # torch.func refuses operators with their own gradient.
    )


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # oneDNN is fast on a weight in either order, but on no other strides.
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")


def _save_operands(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor | None], output: Tensor) -> None:
    x, weight, _ = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight)


def _linear_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    (x, weight), (for_x, for_weight, *for_bias) = ctx.saved_tensors, ctx.needs_input_grad
    return (
        linear(gradient, weight.T) if for_x else None,
        _weight_gradient(gradient, x) if for_weight else None,
        gradient.sum(0) if any(for_bias) else None,
    )


def _weight_gradient(gradient: Tensor, x: Tensor) -> Tensor:
    """gradient.T @ x. oneDNN copies its first operand into row order, so the narrower one goes first."""
    return linear(gradient.T, x.T) if gradient.shape[1] <= x.shape[1] else linear(x.T, gradient.T).T


# torch has oneDNN's matmul for inference only. As an operator of ours it has gradients of any order, and compiles.
torch.library.define("pcformer::linear", "(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
torch.library.impl("pcformer::linear", "cpu", _onednn_linear)
torch.library.register_fake("pcformer::linear", lambda x, weight, bias: x.new_empty(x.shape[0], weight.shape[0]))
torch.library.register_autograd("pcformer::linear", _linear_gradients, setup_context=_save_operands)
register_flop_formula(torch.ops.pcformer.linear)(lambda x, weight, *_, **__: 2 * x[0] * x[1] * weight[0])
