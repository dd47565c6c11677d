"""What the best small Transformers add to copy early, with no prediction: the parts of the strong twin.

Each is the identity while its weights are zero, so a trained model can be given them.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pcformer.config import ModelConfig
from pcformer.kernels.matmul import Linear
from pcformer.model.recurrence import with_history
from pcformer.model.state import ForwardContext, LayerState
from pcformer.model.transformer import SelfAttention, pad_to

INDUCTION_SHARPNESS = 1.5


class ShortConvolution(nn.Module):
    """y[t] = x[t] + sum over i of taps[i] * x[t - i], for each channel."""

    def __init__(self, name: str, width: int, taps: int = 3) -> None:
        super().__init__()
        self.name = name
        # Vectors, not a matrix, so that weight decay leaves them alone as it does other gains.
        self.taps = nn.ParameterList(torch.zeros(width) for _ in range(taps))

    def forward(self, x: Tensor, ctx: ForwardContext, state: LayerState | None) -> Tensor:
        reach, length = len(self.taps) - 1, x.shape[1]
        recent, y = with_history(self.name, x, reach, ctx, state), x * (1 + self.taps[0]).type_as(x)
        for age in range(1, reach + 1):
            y = torch.addcmul(y, self.taps[age].type_as(x), recent[:, reach - age : reach - age + length])
        return y


class NoConvolution(nn.Module):
    def forward(self, x: Tensor, ctx: ForwardContext, state: LayerState | None) -> Tensor:
        return x


class StrongAttention(SelfAttention):
    """Self-attention after a short convolution, with five more changes.

    k[t] and v[t] are mixed with k[t-1] and v[t-1], so one layer can copy    KV shifting, arXiv 2411.19574
    within a stack, v[t] is mixed with the first layer's v[t]                value residual, arXiv 2410.17897
    v[t] gains the normalised embedding of its token                         tied value embeddings
    each head's output is scaled by 2 * sigmoid(gate(x[t]))
    the first head starts as an induction head                               Olsson et al. 2022
    """

    starts_at_zero = ("value_residual", "value_embedding", "shift")

    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__(config)
        self.convolution = ShortConvolution("attention input", config.width)
        self.shift = ShortConvolution("keys and values", 2 * self.kv_width, taps=2)
        self.value_residual = nn.Parameter(torch.full((self.kv_width,), 0.5)) if index else None
        self.gate = Linear(config.width, config.heads, bias=False)
        nn.init.zeros_(self.gate.weight)
        self.value_embedding = nn.Parameter(torch.full((min(self.kv_width, config.width),), 0.5))
        if self.kv_width > self.head_width:  # With one key for all heads, none would be left for other uses.
            self._start_an_induction_head()

    @torch.no_grad()
    def _start_an_induction_head(self) -> None:
        """Its key is the previous position's query, so that it attends to what followed a similar place."""
        head, projection = slice(self.head_width), self.query_key_value.weight
        projection[self.query_width :][head] = projection[head]
        self.shift.taps[0][head], self.shift.taps[1][head] = -1, 1
        if isinstance(self.query_norm, nn.LayerNorm | nn.RMSNorm):
            nn.init.constant_(self.query_norm.weight, INDUCTION_SHARPNESS)

    def project(self, x: Tensor, ctx: ForwardContext, state: LayerState | None = None) -> tuple[Tensor, ...]:
        projected = self.query_key_value(self.convolution(x, ctx, state))
        queries, keys_and_values = projected.split([self.query_width, 2 * self.kv_width], -1)
        keys, values = self.shift(keys_and_values, ctx, state).chunk(2, -1)
        if self.value_residual is None:
            ctx.outputs.values = values
        elif ctx.first_values is not None:
            values = values.lerp(ctx.first_values.type_as(values), self.value_residual.type_as(values))
        tokens = F.layer_norm(ctx.embedding, ctx.embedding.shape[2:])[..., : self.kv_width] * self.value_embedding
        values = values + pad_to(tokens, self.kv_width).type_as(values)
        return self.split_heads(queries, keys, values, ctx)

    def merge_heads(self, mixed: Tensor, x: Tensor) -> Tensor:
        return super().merge_heads(mixed * (2 * self.gate(x).sigmoid())[..., None], x)
