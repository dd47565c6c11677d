"""What a certificate reports beside its bounds: attention, where the KL goes, and heuristics. None enters a bound."""

import math
import statistics
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from pcformer.data.batches import Batch
from pcformer.model.state import ForwardContext, real_positions
from pcformer.model.transformer import Attention, CrossAttention, SelfAttention
from pcformer.report.results import Results
from pcformer.theory.arithmetic import dirichlet_concentration, dirichlet_kl, naive_bound, naive_kl
from pcformer.theory.posterior import RHOS, SCALES, SHARED, Posterior, head_name

COUPLING = 0.5


def attention_rows(module: Attention, x: Tensor, ctx: ForwardContext) -> tuple[Tensor, Tensor]:
    """The weights (B, H, T, keys), and how many keys each query sees (B, T), which is 0 for padding."""
    if isinstance(module, CrossAttention):
        queries, mask = module.heads(module.query(x), module.query_norm), ctx.source_mask
        keys, _ = module.project_source(ctx.source_states)
    else:
        assert isinstance(module, SelfAttention)
        (queries, keys, _), mask = module.project(x, ctx), ctx.attention_mask
    rows, heads, length, width = queries.shape
    if mask is None:
        mask = torch.ones(1, 1, length, length, dtype=torch.bool, device=x.device).tril()
    scores = queries @ keys.repeat_interleave(heads // keys.shape[1], 1).mT / width**0.5
    visible = mask.sum(-1)[:, 0].expand(rows, length)
    real = 1 if ctx.lengths is None else real_positions(ctx.lengths, length)
    return scores.masked_fill(~mask, -torch.inf).softmax(-1), visible * real


@torch.no_grad()
def describe_heads(model: Any, batches: Iterable[Batch]) -> list[dict[str, Any]]:
    """One row for each head. A self-attention head is local if its mean attention distance is below the median."""
    modules = {name: module for name, module in model.named_modules() if isinstance(module, Attention)}
    records: dict[nn.Module, list[tuple[Tensor, Tensor]]] = {module: [] for module in modules.values()}

    def record(module: Any, arguments: tuple[Any, ...]) -> None:
        records[module].append(_row_statistics(*attention_rows(module, *arguments[:2])))

    with ExitStack() as hooks:
        for module in modules.values():
            hooks.enter_context(module.register_forward_pre_hook(record))
        for batch in batches:
            model.eval().decode(batch)
    heads = [row for name, module in modules.items() for row in _summarise(name, module, records[module])]
    median = statistics.median([row["distance"] for row in heads if row["distance"] is not None] or [0])
    for row in heads:
        row["type"] = row["type"] or ("local" if (row["distance"] or 0) < median else "global")
    return heads


def _row_statistics(weights: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
    """For queries that see two keys or more: their key counts (N,), and dispersion, sum w^2 and distance (N, H, 3)."""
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


def kl_breakdown(posterior: Posterior) -> Results:
    """The splits by module and by layer each add up to the total."""
    partition, kl, gates = posterior.partition, posterior.weight_kl(), posterior.gate_kl()
    gated = {} if posterior.prior.keep is None else {"head gates": gates}
    modules = partition.totals(kl, "module")
    return {
        "kind": "diagnostic",
        "total": posterior.kl(),
        "by_module": modules | gated,
        "by_layer": partition.totals(kl, "layer") | gated,
        **{f"by_{attribute}": partition.totals(kl, attribute) for attribute in ("head", "head_type", "role")},
        "by_position_encoding": {partition.config.positions: modules.get("positions", 0.0)},
        "weights_by_module": {
            name: int(size) for name, size in partition.totals(torch.ones_like(kl), "module").items()
        },
        "under_rho": {str(rho): posterior.weight_kl(rho).sum().item() + gates for rho in RHOS},
        "keep": dict(zip(partition.head_types, posterior.keep.tolist(), strict=False)),
    }


def heuristics(task: Any, posterior: Posterior, risk: float, dispersion: float, n: int, delta: float) -> Results:
    """Formulas that look like bounds but guarantee nothing: they treat the spread of a tensor's weights as a posterior.

    All are on the loss's scale from 0 to 1. `risk` is the checkpoint's.
    """
    tensors = {name: tensor.detach().float() for name, tensor in task.model.named_parameters()}
    variances = {name: tensor.var().item() if tensor.numel() > 1 else 0.0 for name, tensor in tensors.items()}

    def naive(scale: float) -> Results:
        kls = [naive_kl(tensors[name].numel(), variance, scale) for name, variance in variances.items() if variance]
        bound, extra = naive_bound(risk, sum(kls), n, delta), 0.1 * (1 - math.exp(-sum(kls) / len(kls) / 1000))
        return {"s0": scale, "naive_kl": sum(kls), "naive_bound": bound, "with_extra_term": bound + extra}

    model, kl = task.config.model, naive(posterior.prior.scales[SHARED])["naive_kl"]
    layers, heads, width = model.layers, model.heads, model.width
    tokens = task.model.vocabulary.embedding.num_embeddings
    return {
        "kind": "heuristic",
        "naive": [naive(scale) for scale in SCALES],
        "constant_tensors": [name for name, variance in variances.items() if not variance],
        "dispersion_formula": risk + math.sqrt((kl + dispersion + math.log(1 / delta)) / (2 * n)),
        "layer_coupling": _layer_coupling(posterior),
        "parameter_estimate": (4 * heads + 2) * layers * width**2 + 4 * layers * width + tokens * width,
        "parameters": sum(tensor.numel() for tensor in tensors.values()),
    }


def _layer_coupling(posterior: Posterior) -> float:
    """The sum of KL[l] + rho^2 Var(theta[l-1]) over layers, at the prior's rho or else at 0.5."""
    partition = posterior.partition
    weights = partition.model.weights.cpu().double()
    sizes, sums, squares = (partition.totals(x, "layer") for x in (torch.ones_like(weights), weights, weights.square()))
    kls, total = partition.totals(posterior.weight_kl(rho=0), "layer"), 0.0
    for layer, kl in kls.items():
        stack, dot, index = layer.partition(".")
        if dot:
            total += kl
        if dot and f"{stack}.{int(index) + 1}" in kls:
            variance = squares[layer] / sizes[layer] - (sums[layer] / sizes[layer]) ** 2
            total += (posterior.prior.rho or COUPLING) ** 2 * variance
    return total
