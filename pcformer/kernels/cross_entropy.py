"""A fused linear layer and cross-entropy that never holds all the logits."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from pcformer.kernels import cpu
from pcformer.kernels.matmul import add_matmul_, autocast_input, full_precision, linear, matmul

IGNORE = -100
"""A target that counts for nothing."""

# Logits in one chunk: few enough to stay near the CPU's cache, or enough to fill a GPU.
_CHUNK_LOGITS = {"cpu": 2**21}
_ACCELERATOR_CHUNK_LOGITS = 2**28
_MIN_CHUNK_ROWS = 256


def summed_cross_entropy(
    hidden: Tensor, weight: Tensor, targets: Tensor, smoothing: float = 0.0, training: bool = True
) -> Tensor:
    """`cross_entropy(hidden @ weight.T, targets, reduction="sum", label_smoothing=smoothing)`; first-order only.

    In training, the weight's gradient is computed with the loss. Otherwise, as in an attack, it is seldom wanted, so
    it is computed only if a backward pass asks for it.
    """
    hidden, targets = hidden.flatten(0, -2), targets.flatten()
    if not torch.is_grad_enabled():
        return token_losses(hidden, weight, targets, smoothing).sum()
    if (counted := _counted_positions(targets)) is not None:
        hidden, targets = hidden.index_select(0, counted), targets[counted]
    if training or not weight.requires_grad:
        return _GradientsInForward.apply(hidden, weight, targets, smoothing)
    loss = _GradientsInForward.apply(hidden, weight.detach(), targets, smoothing)
    return loss + _WeightGradientOnDemand.apply(hidden.detach(), weight, targets, smoothing)


def token_losses(hidden: Tensor, weight: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
    """The loss at each position, shaped like `targets`, and 0 where the target is ignored."""
    rows, hidden, flat = chunk_rows(weight), hidden.flatten(0, -2), targets.flatten()
    if (counted := _counted_positions(flat)) is not None:
        own = token_losses(hidden.index_select(0, counted), weight, flat[counted], smoothing)
        return own.new_zeros(len(flat)).index_copy(0, counted, own).view_as(targets)
    if weight.dtype == torch.bfloat16:  # As `linear` would for every chunk.
        weight = weight.to(autocast_input(hidden).dtype)
    chunks = zip(_logits(hidden.split(rows), weight), flat.split(rows), strict=True)
    losses = [_softmax_loss(logits, wanted, smoothing)[0] for logits, wanted in chunks]
    return torch.cat(losses).view_as(targets)


def _counted_positions(targets: Tensor) -> Tensor | None:
    """The positions that have a target, if it pays to skip the others. A GPU or a compiler needs fixed shapes."""
    if not targets.is_cpu or torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return None
    counted = (targets != IGNORE).nonzero()[:, 0]
    return counted if 0 < len(counted) < len(targets) else None


def chunk_rows(weight: Tensor) -> int:
    return max(_MIN_CHUNK_ROWS, _CHUNK_LOGITS.get(weight.device.type, _ACCELERATOR_CHUNK_LOGITS) // len(weight))


class _GradientsInForward(torch.autograd.Function):
    """Each chunk's gradients are taken while its logits are at hand; the backward pass only scales them."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        compute = _opaque if torch.compiler.is_compiling() and _on_cpu(weight) else _loss_and_gradients
        device = weight.device.type
        usual = torch.promote_types(hidden.dtype, weight.dtype)
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else usual
        loss, *gradients = compute(hidden, weight, targets, smoothing, dtype, not weight.requires_grad)
        ctx.save_for_backward(*gradients)
        return loss

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        (hidden_gradient, weight_gradient), scale = ctx.saved_tensors, gradients[0]
        return hidden_gradient * scale, weight_gradient * scale if ctx.needs_input_grad[1] else None, None, None


class _WeightGradientOnDemand(torch.autograd.Function):
    """Zero, with the loss's gradient for the weight. Autograd skips this node unless that gradient is wanted."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        ctx.save_for_backward(hidden, weight, targets)
        ctx.smoothing = smoothing
        return weight.new_zeros(())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor, None, None]:
        hidden, weight, targets = ctx.saved_tensors
        *_, weight_gradient = _loss_and_gradients(hidden, weight, targets, ctx.smoothing, weight.dtype, frozen=False)
        return None, weight_gradient * gradients[0], None, None


def _loss_and_gradients(
    hidden: Tensor, weight: Tensor, targets: Tensor, smoothing: float, dtype: torch.dtype, frozen: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient of a frozen weight is empty."""
    rows, weight_gradient = chunk_rows(weight), _zero_gradient(weight, frozen)
    cast_weight, hidden_gradients, losses = weight.to(dtype), [], []
    # In float32, oneDNN would copy its first operand into row order for every chunk.
    columns = cast_weight.T.contiguous() if weight.is_cpu and cpu.PREFERS_ONEDNN and dtype == torch.float32 else None
    parts = hidden.to(dtype).split(rows)
    for part, logits, wanted in zip(parts, _logits(parts, cast_weight), targets.split(rows), strict=True):
        loss, exps, totals = _softmax_loss(logits, wanted, smoothing)
        losses.append(loss.sum())
        # Dividing by the totals after the matmuls, where rows are narrow, saves a pass over the logits.
        excess = _less_targets(exps, totals, wanted, smoothing).to(dtype)
        scale = (wanted != IGNORE)[:, None] / totals
        hidden_gradients.append((excess @ cast_weight if columns is None else matmul(columns, excess.T).T) * scale)
        if not frozen:
            add_matmul_(weight_gradient, excess.T, (part * scale).to(dtype))
    return torch.stack(losses).sum(), torch.cat(hidden_gradients).to(hidden.dtype).contiguous(), weight_gradient


def _zero_gradient(weight: Tensor, frozen: bool) -> Tensor:
    return weight.new_zeros(0) if frozen else torch.zeros_like(weight)


# On a CPU, the compiler would only slow it down.
_opaque = torch.library.custom_op("pcformer::loss_and_gradients", _loss_and_gradients, mutates_args=())
_opaque.register_fake(
    lambda hidden, weight, *rest: (*map(hidden.new_empty, [(), hidden.shape]), _zero_gradient(weight, rest[-1]))
)


def _on_cpu(weight: Tensor) -> bool:
    return weight.is_cpu


def _logits(parts: Sequence[Tensor], weight: Tensor) -> Iterator[Tensor]:
    """part @ weight.T for each part. Each may overwrite the one before."""
    if torch.is_grad_enabled() or not _on_cpu(weight) or parts[0].dtype != weight.dtype:
        yield from (full_precision(linear(part, weight)) for part in parts)
        return
    # A CPU is up to twice as fast when the vocabulary comes first, and in memory that it has touched before.
    scratch = weight.new_empty(len(weight) * len(parts[0]))
    for part in parts:
        yield full_precision(matmul(weight, part.T, scratch).T)


def _softmax_loss(logits: Tensor, targets: Tensor, smoothing: float) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss, exp(logits - max), and its sum: the softmax is exps / totals."""
    wanted = logits.gather(1, targets.clamp(min=0)[:, None])
    if smoothing:
        wanted = wanted.lerp(logits.mean(-1, keepdim=True), smoothing)
    highest = logits.detach().amax(-1, keepdim=True)
    # Autograd needs the logits as they were. Without it, they are the only large tensor.
    exps = exponentiate_(logits - highest if logits.requires_grad else logits.sub_(highest))
    totals = exps.sum(-1, keepdim=True)
    return (totals.log() + (highest - wanted))[:, 0] * (targets != IGNORE), exps, totals


def exponentiate_(x: Tensor) -> Tensor:
    """On a CPU, `exp_` goes to MKL, which can take three times as long."""
    return x.mul_(math.log2(math.e)).exp2_()


def _less_targets(exps: Tensor, totals: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    """totals * (softmax - smoothed one-hot target). Overwrites the exps."""
    index, vocabulary = targets.clamp(min=0)[:, None], exps.shape[1]
    if smoothing:
        exps -= smoothing / vocabulary * totals
    if torch.compiler.is_compiling():
        # A comparison fuses into the softmax's kernel; a scatter would need the float32 logits written out.
        return exps - (1 - smoothing) * totals * (torch.arange(vocabulary, device=index.device) == index)
    return exps.scatter_add_(1, index, (smoothing - 1) * totals)
