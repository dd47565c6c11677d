"""Scaled dot-product attention, by the kernel that is fastest for its device and precision."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

_HALF_PRECISIONS = torch.bfloat16, torch.float16


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float | None = None) -> Tensor:
    """(B, H, T, E) queries -> (B, T, H, E). The scale is by default 1 / sqrt(E)."""
    if _suits_matmuls(queries, keys):
        return _attend_by_matmuls(queries, keys, values, mask, scale).transpose(1, 2)
    if queries.is_cuda and (queries.dtype not in _HALF_PRECISIONS or mask is not None):
        # Only flash attention has GQA on every GPU. Otherwise torch takes its math kernel, which holds all the scores.
        keys, values = _for_each_head(keys, queries), _for_each_head(values, queries)
    grouped = keys.shape[1] != queries.shape[1]
    mix = partial(F.scaled_dot_product_attention, queries, keys, values, scale=scale, enable_gqa=grouped)
    # With no mask, either queries and keys are the same positions, or one query follows all the keys.
    mixed = mix(is_causal=True) if mask is None and queries.shape[2] > 1 else mix(mask)
    return mixed.transpose(1, 2)


def _for_each_head(shared: Tensor, queries: Tensor) -> Tensor:
    """With GQA, the keys or values repeated for each query head of their group."""
    group = queries.shape[1] // shared.shape[1]
    return shared.repeat_interleave(group, 1) if group > 1 else shared


MOST_KEYS_PER_CHANNEL = 16
"""Up to here, a layer's attention weights take about as much memory as its other activations."""


def _suits_matmuls(queries: Tensor, keys: Tensor) -> bool:
    """In bf16 on a CPU, torch's fused kernel takes up to five times as long to train as plain matmuls."""
    short = keys.shape[2] <= MOST_KEYS_PER_CHANNEL * keys.shape[3]
    return queries.is_cpu and queries.dtype == torch.bfloat16 and torch.is_grad_enabled() and short


def _attend_by_matmuls(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float | None
) -> Tensor:
    """With GQA, the queries of a group are one longer sequence, so that keys and values need no copies."""
    (rows, heads, length, width), (groups, seen) = queries.shape, keys.shape[1:3]
    grouped = heads // groups * length
    if mask is None:
        mask = queries.new_ones(length, seen, dtype=torch.bool).tril(seen - length)
    bias = mask if mask.is_floating_point() else torch.where(mask, 0, -math.inf)
    bias = bias.type_as(queries)[(None,) * (4 - bias.ndim)]
    bias = bias.expand(-1, max(bias.shape[1], heads // groups), length, -1)
    bias = bias.reshape(len(bias), -1, grouped, seen).expand(rows, groups, -1, -1).flatten(0, 1)
    queries = queries.reshape(-1, grouped, width)
    scores = torch.baddbmm(bias, queries, keys.flatten(0, 1).mT, alpha=scale or width**-0.5)
    return (scores.softmax(-1) @ values.flatten(0, 1)).view(rows, heads, length, -1)
