"""What each head's real attention looks like. These diagnostics never enter a bound."""

import statistics
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from pcformer.data.batches import Batch
from pcformer.model.state import ForwardContext, real_positions
from pcformer.model.transformer import Attention, CrossAttention, SelfAttention
from pcformer.theory.diagnostics import dirichlet_concentration, dirichlet_kl


def head_name(attention: str, head: int) -> str:
    """`decoder.layers.1.attention` and 2 give `decoder.1.2`; cross-attention gives `cross.1.2`."""
    stack, _, layer, kind = attention.split(".")[:4]
    return f"{'cross' if kind == 'cross_attention' else stack}.{layer}.{head}"


def attention_rows(module: Attention, x: Tensor, span: ForwardContext) -> tuple[Tensor, Tensor]:
    """The weights (B, H, T, keys), and how many keys each query sees (B, T), which is 0 for padding."""
    if isinstance(module, CrossAttention):
        queries, mask = module.heads(module.query(x), module.query_norm), span.source_mask
        keys, _ = module.project_source(span.source_states)
    else:
        assert isinstance(module, SelfAttention)
        (queries, keys, _), mask = module.project(x, span), span.attention_mask
    rows, heads, length, width = queries.shape
    if mask is None:
        mask = torch.ones(1, 1, length, length, dtype=torch.bool, device=x.device).tril()
    scores = queries @ keys.repeat_interleave(heads // keys.shape[1], 1).mT / width**0.5
    visible = mask.sum(-1)[:, 0].expand(rows, length)
    real = 1 if span.lengths is None else real_positions(span.lengths, length)
    return scores.masked_fill(~mask, -torch.inf).softmax(-1), visible * real


@torch.no_grad()
def describe_heads(model: Any, batches: Iterable[Batch]) -> list[dict[str, Any]]:
    """One row for each head. A self-attention head is local if it looks less far than the median head does."""
    modules = {name: module for name, module in model.named_modules() if isinstance(module, Attention)}
    records: dict[nn.Module, list[tuple[Tensor, Tensor]]] = {module: [] for module in modules.values()}

    def record(module: Any, arguments: tuple[Any, ...]) -> None:
        records[module].append(_row_statistics(*attention_rows(module, *arguments[:2])))

    hooks = [module.register_forward_pre_hook(record) for module in modules.values()]
    try:
        for batch in batches:
            model.eval().decode(batch)
    finally:
        for hook in hooks:
            hook.remove()
    heads = [row for name, module in modules.items() for row in _summarise(name, module, records[module])]
    median = statistics.median([row["distance"] for row in heads if row["distance"] is not None] or [0])
    for row in heads:
        row["type"] = row["type"] or ("local" if (row["distance"] or 0) < median else "global")
    return heads


def _row_statistics(weights: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
    """For rows of two keys or more: the keys (rows,), and dispersion, sum w^2 and distance (rows, H, 3)."""
    queries, keys = (torch.arange(size, device=weights.device) for size in weights.shape[2:])
    distance = (weights * (queries[:, None] - keys).abs()).sum(-1)
    values = torch.stack([torch.special.entr(weights).sum(-1).exp(), weights.square().sum(-1), distance], -1)
    return visible[visible > 1].cpu(), values.transpose(1, 2)[visible > 1].cpu().double()


def _summarise(name: str, module: Attention, records: list[tuple[Tensor, Tensor]]) -> list[dict[str, Any]]:
    keys, values = (torch.cat(parts) for parts in zip(*records, strict=True))
    # The Dirichlet fit needs rows of one length, so it takes those of the median length.
    usual, crosses, rows = int(keys.median()) if len(keys) else 0, isinstance(module, CrossAttention), []
    for head, (dispersions, squares, distances) in enumerate(values.permute(1, 2, 0)):
        concentration = dirichlet_concentration(squares[keys == usual].mean().item(), usual)
        rows.append(
            {
                "head": head_name(name, head),
                "type": "cross" if crosses else None,
                "distance": None if crosses or not usual else distances.mean().item(),
                "dispersion": dispersions.mean().item(),
                "dispersion_share": (dispersions / keys).mean().item(),
                "keys": usual,
                "concentration": concentration,
                "dirichlet_kl": dirichlet_kl(concentration, usual),
            }
        )
    return rows
