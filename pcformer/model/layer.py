"""The predictive decoder layer. Without an error path, it is an ordinary pre-norm Transformer layer."""

from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pcformer.config import ModelConfig
from pcformer.config.reading import typed_layer_settings
from pcformer.model.error_path import ErrorPath, ErrorTrace, NoErrorPath
from pcformer.model.state import ForwardContext, LayerState, Source, causal_mask
from pcformer.model.strong import NoConvolution, ShortConvolution, StrongAttention
from pcformer.model.transformer import CrossAttention, FeedForward, Positions, SelfAttention, build_norm, pad_to


@dataclass
class NoSettings:
    pass


class PredictiveDecoderLayer(nn.Module):
    """A decoder layer that predicts its next input, and corrects its output by the error.

    h[t] = x[t] + self_attention(norm(x))[t]
    p[t] = predictor(norm(h[t]))                          predict the layer's input at t+1
    e[t] = o[t] - p[t-1], with o = layer_norm(x)          compare
    M[t] = alpha * M[t-1] + (1 - alpha) * e[t]            remember
    c[t] = h[t] + cross_attention(p[t], source)           only with an encoder
    y[t] = c[t] + ffn([norm(c[t]); e[t]]) + gain * M[t]   correct
    """

    error_path_class: ClassVar[type[ErrorPath]] = ErrorPath
    Settings: ClassVar[type[Any]] = NoSettings
    """A subclass's own settings, as a dataclass with defaults. Each is a key `model.layer.NAME`."""

    def __init__(self, config: ModelConfig, index: int = 0, cross_attention: bool = False) -> None:
        super().__init__()
        self.settings = typed_layer_settings(self.Settings, config.layer)
        if own_settings := asdict(self.settings):
            config = replace(config, layer=own_settings)
        self.config = config
        self.query_kind = (
            config.predictive.query if config.kind == "predictive" and config.has_layer_errors else "state"
        )
        self.attention_norm = build_norm(config)
        self.attention = StrongAttention(config, index) if config.is_strong else SelfAttention(config)
        self.error_path = self.error_path_class(config, index) if config.has_layer_errors else NoErrorPath()
        self.cross_norm = build_norm(config) if cross_attention and self.query_kind != "prediction" else None
        self.cross_attention = CrossAttention(config) if cross_attention else None
        self.ffn_norm = build_norm(config)
        self.ffn_convolution = ShortConvolution("FFN input", config.width) if config.is_strong else NoConvolution()
        self.ffn = FeedForward(config)

    def forward(
        self, x: Tensor, ctx: ForwardContext | None = None, state: LayerState | None = None
    ) -> tuple[Tensor, ErrorTrace | None]:
        """(B, T, D) -> (B, T, D), and the trace of p, e and M. Without `ctx`, x has no padding."""
        ctx = ctx or self._context(x, state)
        trace = self.error_path.before_attention(x, ctx, state)  # None unless `entry: attention`.
        h = x + self._attend(x, trace, ctx, state)
        if trace is None:
            trace = self.error_path(x, h, ctx, state)  # Predict, compare, remember.
        c = add(h, self._attend_to_source(h, trace, ctx, state))
        y = c + self._feed_forward(x, c, trace, ctx, state)
        return add(y, None if trace is None else trace.correction), trace

    def _attend(self, x: Tensor, trace: ErrorTrace | None, ctx: ForwardContext, state: LayerState | None) -> Tensor:
        normed = add(self.attention_norm(x), self.error_path.attention_input(trace))
        return self._dropout(self.attention(normed, ctx, state))

    def _attend_to_source(
        self, h: Tensor, trace: ErrorTrace | None, ctx: ForwardContext, state: LayerState | None
    ) -> Tensor | None:
        """The query is the prediction, the normalised state, or their sum."""
        if self.cross_attention is None or ctx.skip_source:
            return None
        terms = [] if self.cross_norm is None else [self.cross_norm(h)]
        if trace is not None and self.query_kind != "state":
            terms.append(pad_to(trace.prediction, h.shape[-1]))
        query = sum(terms[1:], terms[0])
        return self._dropout(self.cross_attention(query, ctx, state))

    def _feed_forward(
        self, x: Tensor, c: Tensor, trace: ErrorTrace | None, ctx: ForwardContext, state: LayerState | None
    ) -> Tensor:
        normed = self.ffn_convolution(self.ffn_norm(x if self.config.parallel_ffn else c), ctx, state)
        return self._dropout(self.ffn(normed, None if trace is None else trace.signal.type_as(normed)))

    def _dropout(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.config.dropout) if self.training and self.config.dropout else x

    def start(self, source: Source | None = None) -> LayerState:
        """The state before the first token."""
        if self.cross_attention is None or source is None:
            return LayerState()
        return LayerState(source=self.cross_attention.project_source(source.states), source_mask=source.mask)

    def carry_over(self, earlier: LayerState, state: LayerState) -> None:
        """Copy the previous window's last predictions and lasting memories into a new window's state."""
        state.carried |= earlier.carried
        state.memories |= self.error_path.lasting_memories(earlier)

    def _context(self, x: Tensor, state: LayerState | None) -> ForwardContext:
        """For a layer outside a stack: x continues from the positions in the state's KV cache."""
        state = state or LayerState()
        cache, size = state.caches["attention"], x.shape[1]
        if cache.ragged:
            raise ValueError("This state has seen padded rows, so the layer needs the ctx that holds their positions.")
        if self.config.positions == "relative":
            raise ValueError("Relative positions belong to the stack, so the layer needs the ctx with their bias.")
        positions = torch.arange(cache.used, cache.used + size, device=x.device)[None]
        mask = causal_mask(positions, cache.used + size) if cache.used and size > 1 else None
        rotation = (
            Positions(self.config).to(x.device).rotation(positions) if self.config.positions == "rotary" else None
        )
        return ForwardContext(x, positions, None, rotation, mask, source_mask=state.source_mask)


LayerClass = type[PredictiveDecoderLayer]


def add(x: Tensor, term: Tensor | None) -> Tensor:
    """A part that the layer lacks gives None, which saves adding a tensor of zeros."""
    return x if term is None else x + term.type_as(x)
