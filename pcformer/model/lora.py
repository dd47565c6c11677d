"""LoRA (Hu et al. 2021): y = x W^T + alpha / rank * x A^T B^T, with W frozen.

Our layers stack queries, keys and values in one matrix, and the gate with the FFN's other input. As in peft, each of
these projections has an A and a B of its own, and its update goes to its own rows of that matrix.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from pcformer.config.lora import TARGETS, LoraConfig
from pcformer.errors import require
from pcformer.kernels.matmul import Linear, autocast_input
from pcformer.model.transformer import CrossAttention, FeedForward, SelfAttention


class LoraLinear(Linear):
    """Takes over the weight and the bias of `base`, under the same names. Its projections share one dropout mask."""

    def __init__(self, base: nn.Linear, outputs: Mapping[str, int], config: LoraConfig) -> None:
        """`outputs` has the number of rows of each projection that gets an adapter."""
        super().__init__(base.in_features, base.out_features, device="meta")
        assert config.rank is not None
        self.weight, self.bias = base.weight, base.bias
        self.scale, self.dropout = config.scale, config.dropout
        self.lora_A, self.lora_B = nn.ParameterDict(), nn.ParameterDict()
        bound = self.in_features**-0.5  # As in peft, A starts as the weight of an nn.Linear does.
        for projection, rows in outputs.items():
            self.lora_A[projection] = nn.Parameter(torch.empty(config.rank, self.in_features).uniform_(-bound, bound))
            self.lora_B[projection] = nn.Parameter(torch.zeros(rows, config.rank))

    def forward(self, input: Tensor, activation: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """With `activation`, the input is `activation(input)`, which the backward pass computes again.

        Only A's gradient needs that input, since W is frozen, and it is the widest tensor that a layer would keep.
        """
        if activation is None:
            x, low_rank = self._through_a(input)
        else:
            assert not self.dropout
            x, low_rank = checkpoint(
                lambda hidden: self._through_a(activation(hidden)), input, use_reentrant=False, preserve_rng_state=False
            )
        b = torch.cat([_in_its_rows(own, projection, self.out_features) for projection, own in self.lora_B.items()], 1)
        return super().forward(x).addmm_(low_rank, autocast_input(self.scale * b).T).view(*input.shape[:-1], -1)

    def _through_a(self, input: Tensor) -> tuple[Tensor, Tensor]:
        """The input as a matrix x, and x A^T for all projections in one matmul."""
        x, a = autocast_input(input.flatten(0, -2)), torch.cat(list(self.lora_A.values()))
        return x, F.linear(F.dropout(x, self.dropout, self.training) if self.dropout else x, a)


def _in_its_rows(b: Tensor, projection: str, total: int) -> Tensor:
    """A projection's B, with zeros for the other rows of a matrix that has `total`."""
    after = {"key": len(b), "value": 0, "up": 0}.get(projection, total - len(b))
    return F.pad(b, (0, 0, total - len(b) - after, after))


def add_adapters(layers: Iterable[nn.Module], config: LoraConfig) -> None:
    """Give the targets in each layer an adapter. Error paths and a twin's added units get none: they train whole."""
    adapted: set[str] = set()
    for part in (part for layer in layers for part in layer.children()):
        for name, projections in _matrices(part):
            if outputs := {projection: rows for projection, rows in projections.items() if config.adapts(projection)}:
                setattr(part, name, LoraLinear(getattr(part, name), outputs, config))
                adapted.update(outputs)
        if isinstance(part, FeedForward):  # A CUDA graph cannot draw a dropout mask a second time.
            part.down_activates = isinstance(part.down, LoraLinear) and not config.dropout
    present = {name for projection in adapted for name in TARGETS[projection]}
    absent = [name for name in config.target_names if name not in present]
    require(
        adapted if config.adapts_all else not absent,
        f"This model's layers have nothing that model.lora.targets {','.join(absent)} names.",
    )


def _matrices(part: nn.Module) -> Iterator[tuple[str, dict[str, int]]]:
    """The name of each matrix in a part of a layer, and the number of rows of each projection in it."""
    if isinstance(part, SelfAttention):
        whole = {"query_key_value": part.query_key_value.out_features}
        yield "query_key_value", whole | {"query": part.query_width, "key": part.kv_width, "value": part.kv_width}
    if isinstance(part, CrossAttention):
        yield "query", {"query": part.query_width}
        yield "key_value", {"key": part.kv_width, "value": part.kv_width}
    if isinstance(part, SelfAttention | CrossAttention):
        yield "output", {"output": part.output.out_features}
    if isinstance(part, FeedForward):
        yield "up", dict.fromkeys(["gate", "up"] if part.gated else ["up"], part.down.in_features)
        yield "down", {"down": part.down.out_features}


def is_adapter(name: str) -> bool:
    """Whether the parameter of this name is an A or a B."""
    return ".lora_A." in name or ".lora_B." in name


class Update(NamedTuple):
    """One projection's adapter, in a state dict."""

    module: str
    projection: str
    a: Tensor
    b: Tensor


def updates_in(weights: Mapping[str, Tensor]) -> Iterator[Update]:
    for name, a in weights.items():
        module, found, projection = name.partition(".lora_A.")
        if found:
            yield Update(module, projection, a, weights[f"{module}.lora_B.{projection}"])


def with_adapters_merged(weights: Mapping[str, Tensor], config: LoraConfig) -> dict[str, Tensor]:
    """The state dict of the same model without LoRA: each update is added to its matrix."""
    merged = {name: tensor for name, tensor in weights.items() if not is_adapter(name)}
    for module, projection, a, b in updates_in(weights):
        matrix = merged[f"{module}.weight"].to(a.dtype)
        merged[f"{module}.weight"] = matrix.addmm(_in_its_rows(b, projection, len(matrix)), a, alpha=config.scale)
    return merged
