"""What the best small Transformers add to copy early, with no prediction: the parts of the strong twin.

Each is the identity while its weights are zero, so a trained model can be given them.
"""

import torch
from torch import Tensor, nn

from pcformer.config import ModelConfig
from pcformer.model.linear import Linear
from pcformer.model.recurrence import with_history
from pcformer.model.state import ForwardContext, LayerState
from pcformer.model.transformer import SelfAttention


class ShortConvolution(nn.Module):
    """y[t] = x[t] + sum over i of taps[i] * x[t - i], for each channel."""

    def __init__(self, name: str, width: int, taps: int = 3) -> None:
        super().__init__()
        self.name = name
        # Vectors, not a matrix, so that weight decay leaves them alone as it does other gains.
        self.taps = nn.ParameterList(torch.zeros(width) for _ in range(taps))

    def forward(self, x: Tensor, span: ForwardContext, state: LayerState | None) -> Tensor:
        reach, length = len(self.taps) - 1, x.shape[1]
        recent, y = with_history(self.name, x, reach, span, state), x * (1 + self.taps[0]).type_as(x)
        for age in range(1, reach + 1):
            y = torch.addcmul(y, self.taps[age].type_as(x), recent[:, reach - age : reach - age + length])
        return y


class StrongAttention(SelfAttention):
    """Self-attention after a short convolution, with three more changes.

    k[t] and v[t] are mixed with k[t-1] and v[t-1], so one layer can copy    KV shifting, arXiv 2411.19574
    within a stack, v[t] is mixed with the first layer's v[t]                value residual, arXiv 2410.17897
    each head's output is scaled by 2 * sigmoid(gate(x[t]))
    """

    starts_at_zero = ("value_residual",)

    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__(config)
        self.convolution = ShortConvolution("attention input", config.width)
        self.shift = ShortConvolution("keys and values", 2 * self.kv_width, taps=2)
        self.value_residual = nn.Parameter(torch.full((self.kv_width,), 0.5)) if index else None
        self.gate = Linear(config.width, config.heads, bias=False)
        nn.init.zeros_(self.gate.weight)

    def project(self, x: Tensor, span: ForwardContext, state: LayerState | None = None) -> tuple[Tensor, ...]:
        projected = self.query_key_value(self.convolution(x, span, state))
        queries, keys_and_values = projected.split([self.query_width, 2 * self.kv_width], -1)
        keys, values = self.shift(keys_and_values, span, state).chunk(2, -1)
        if self.value_residual is None:
            span.first_layer.values = values
        elif span.first_layer.values is not None:
            values = values.lerp(span.first_layer.values, self.value_residual.type_as(values))
        return self.split_heads(queries, keys, values, span)

    def merge_heads(self, mixed: Tensor, x: Tensor) -> Tensor:
        return super().merge_heads(mixed * (2 * self.gate(x).sigmoid())[..., None], x)
