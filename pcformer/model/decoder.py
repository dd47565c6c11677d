"""The predictive layer and its stacks. They take vectors, not token ids, so that every task can use them."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from pcformer.config import DriftConfig, ModelConfig
from pcformer.config.reading import typed_layer_settings
from pcformer.errors import UserError
from pcformer.kernels.matmul import full_precision
from pcformer.model.error_path import ErrorPath, ErrorTrace, FreeEnergy
from pcformer.model.output_errors import OutputErrorPath
from pcformer.model.state import DecoderState, ForwardContext, LayerState, Source, real_positions
from pcformer.model.strong import ShortConvolution, StrongAttention
from pcformer.model.transformer import CrossAttention, FeedForward, Positions, SelfAttention, build_norm
from pcformer.model.vocabulary import Vocabulary


@dataclass
class NoSettings:
    pass


class PredictiveDecoderLayer(nn.Module):
    """
    h[t] = x[t] + self_attention(norm(x))[t]
    p[t] = predictor(norm(h[t]))                          predict the layer's input at t+1
    e[t] = layer_norm(x[t]) - p[t-1]                      compare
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
        self.config = config = replace(config, layer=asdict(self.settings)) if asdict(self.settings) else config
        self.query = config.predictive.query if config.kind == "predictive" and config.has_layer_errors else "state"
        self.attention_norm = build_norm(config)
        self.attention = StrongAttention(config, index) if config.is_strong else SelfAttention(config)
        self.error_path = self.error_path_class(config, index) if config.has_layer_errors else None
        self.cross_norm = build_norm(config) if cross_attention and self.query != "prediction" else None
        self.cross_attention = CrossAttention(config) if cross_attention else None
        self.ffn_norm = build_norm(config)
        self.ffn_convolution = ShortConvolution("FFN input", config.width) if config.is_strong else None
        self.ffn = FeedForward(config)

    def forward(
        self, x: Tensor, ctx: ForwardContext | None = None, state: LayerState | None = None
    ) -> tuple[Tensor, ErrorTrace | None]:
        """(B, T, D) -> (B, T, D), and the errors. Without a ctx, x has no padding."""
        ctx = ctx or self._unpadded(x, state)
        path, normed, trace = self.error_path, self.attention_norm(x), None
        if path is not None and path.attention_gate is not None:  # With `entry: attention`, the error comes first.
            trace = path(x, x, ctx, state)
            normed = normed + path.widen(path.attention_gate * trace.signal)
        h = x + self._dropout(self.attention(normed, ctx, state))
        if path is not None and trace is None:
            trace = path(x, h, ctx, state)
        if self.cross_attention is not None:
            h = h + self._dropout(self.cross_attention(self._source_query(h, trace), ctx, state))
        normed = self.ffn_norm(x if self.config.parallel_ffn else h)
        if self.ffn_convolution is not None:
            normed = self.ffn_convolution(normed, ctx, state)
        y = h + self._dropout(self.ffn(normed, None if trace is None else trace.signal))
        return (y if trace is None or trace.correction is None else y + trace.correction), trace

    def start(self, source: Source | None = None) -> LayerState:
        """The state before the first token."""
        if self.cross_attention is None or source is None:
            return LayerState()
        return LayerState(source=self.cross_attention.project_source(source.states), source_mask=source.mask)

    def carry_over(self, earlier: LayerState, state: LayerState) -> None:
        """Give a new window's state the last predictions of the one before, and the memories that outlive it."""
        state.carried |= earlier.carried
        state.memories |= {} if self.error_path is None else self.error_path.lasting_memories(earlier)

    def _source_query(self, h: Tensor, trace: ErrorTrace | None) -> Tensor:
        parts = [] if self.cross_norm is None else [self.cross_norm(h)]
        if self.query != "state" and self.error_path is not None and trace is not None:
            parts.append(self.error_path.widen(trace.prediction))
        return sum(parts[1:], parts[0])

    def _dropout(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.config.dropout) if self.training and self.config.dropout else x

    def _unpadded(self, x: Tensor, state: LayerState | None) -> ForwardContext:
        """The context of a layer outside a stack: x continues from the positions in the state's KV cache."""
        state = state or LayerState()
        cache, size = state.caches["attention"], x.shape[1]
        if cache.ragged:
            raise ValueError("This state has seen padded rows, so the layer needs the ctx that says where each is.")
        if self.config.positions == "relative":
            raise ValueError("Relative positions belong to the stack, so the layer needs the ctx with their bias.")
        positions = torch.arange(cache.used, cache.used + size, device=x.device)[None]
        mask = causal_mask(positions, cache.used + size) if cache.used and size > 1 else None
        rotation = (
            Positions(self.config).to(x.device).rotation(positions) if self.config.positions == "rotary" else None
        )
        return ForwardContext(x, positions, None, rotation, mask, source_mask=state.source_mask)


def causal_mask(positions: Tensor, keys: int) -> Tensor:
    """(B, 1, T, keys): true where a key does not come after the query."""
    return torch.arange(keys, device=positions.device) <= positions[:, None, :, None]


LayerClass = type[PredictiveDecoderLayer]


# Matrix kernels are much slower on a wide FFN that is no multiple of this, which would handicap a twin's wall time.
_ALIGNMENT = 8
_ALIGNED_FROM = 256


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def start_at_zero(model: nn.Module, new_parameters: Iterable[str]) -> None:
    """Make the parts that were added to a trained model change nothing yet.

    Each module names, in `starts_at_zero`, the last factor of each path that it may add. Gains start at zero anyway.
    """
    last_factors = tuple(
        f"{path}.{part}.".lstrip(".")
        for path, module in model.named_modules()
        for part in getattr(module, "starts_at_zero", ())
    )
    for name in new_parameters:
        if f"{name}.".startswith(last_factors):
            nn.init.zeros_(model.get_parameter(name))


def _output_errors(config: ModelConfig, vocabulary: Vocabulary | None) -> OutputErrorPath | None:
    if not (config.has_error_path and config.errors_at_output):
        return None
    if vocabulary is None:
        raise UserError("model.predictive.place output needs a task with a vocabulary; set it to layers.")
    return OutputErrorPath(config, vocabulary)


def decoder_ffn_width(config: ModelConfig, layer: LayerClass, cross_attention: bool) -> int:
    """The configured width; for a twin, the one that comes closest to the predictive model's parameter count."""
    base = config.own_ffn_width
    if config.ffn_width or config.kind == "predictive":
        return base

    def parameters(variant: ModelConfig, ffn_width: int) -> int:
        with torch.device("meta"):
            one = count_parameters(layer(replace(variant, ffn_width=ffn_width), 0, cross_attention))
            above = _output_errors(variant, Vocabulary(variant, 1))
            return variant.layers * one + (0 if above is None else count_parameters(above))

    own = parameters(config, base)
    missing = parameters(replace(config, kind="predictive"), base) - own
    exact = base + missing / (parameters(config, base + 1) - own)
    unit = _ALIGNMENT if exact >= _ALIGNED_FROM else 1
    return max(base, unit * round(exact / unit))


@dataclass(frozen=True)
class DecoderOutput:
    hidden: Tensor
    """(B, T, D), after the final norm."""
    traces: list[ErrorTrace]
    """One for each error path; none in a plain model."""

    def free_energy(self) -> FreeEnergy:
        return FreeEnergy.of(self.traces, like=full_precision(self.hidden))

    def squared_errors(self) -> Tensor:
        """(layers, B, T): each position's mean squared prediction error, and 0 where nothing was predicted."""
        if not self.traces:
            return self.hidden.new_zeros(0, *self.hidden.shape[:2])
        return torch.stack([trace.squared_error() for trace in self.traces])


def _joined(windows: tuple[ErrorTrace, ...]) -> ErrorTrace:
    """One layer's traces, end to end. What has no positions is the same in each."""
    fields = zip(*windows, strict=True)
    return ErrorTrace._make(torch.cat(parts, 1) if getattr(parts[0], "ndim", 0) else parts[0] for parts in fields)


class Stack(nn.Module):
    causal = True

    def __init__(self, config: ModelConfig, layer: LayerClass, cross_attention: bool) -> None:
        super().__init__()
        self.config = config
        self.positions = Positions(config, self.causal)
        self.dropout = nn.Dropout(config.dropout)
        self.layers = nn.ModuleList(layer(config, index, cross_attention) for index in range(config.layers))
        self.norm = build_norm(config)
        self.recompute_layers = False

    def run(self, ctx: ForwardContext, state: DecoderState | None = None) -> DecoderOutput:
        x, traces = self.dropout(self.positions(ctx.embedding, ctx.positions)), []
        for index, layer in enumerate(self.layers):
            if self.recompute_layers and state is None and torch.is_grad_enabled():
                x, trace = checkpoint(layer, x, ctx, use_reentrant=False)
            else:
                x, trace = layer(x, ctx, None if state is None else state.layers[index])
            if trace is not None:
                traces.append(trace)
        hidden = self.norm(x)
        return DecoderOutput(hidden * self.config.width**-0.5 if self.config.scale_output else hidden, traces)

    def check_length(self, length: int) -> None:
        if self.config.positions == "learned" and length > self.config.context:
            raise ValueError(f"{length} positions exceed the {self.config.context} that have a learned encoding.")


class Encoder(Stack):
    """A standard bidirectional encoder. It is the same for the predictive model and its twins."""

    causal = False

    def __init__(self, config: ModelConfig) -> None:
        layers, ffn_ratio = config.encoder_layers or config.layers, config.encoder_ffn_ratio
        plain = replace(config, kind="plain", layers=layers, ffn_ratio=ffn_ratio, ffn_width=None, layer={})
        super().__init__(replace(plain, scale_output=False), PredictiveDecoderLayer, cross_attention=False)

    def forward(self, x: Tensor, lengths: Tensor) -> Source:
        self.check_length(x.shape[1])
        positions = torch.arange(x.shape[1], device=x.device)[None]
        # An empty row keeps one key: some kernels give NaN for a query that sees none.
        mask = real_positions(lengths.clamp(min=1), x.shape[1])[:, None, None]
        ctx = ForwardContext(x, positions, lengths, self.positions.rotation(positions), mask)
        if self.positions.relative is not None:
            ctx = replace(ctx, position_bias=self.positions.relative.between(positions, mask))
        return Source(self.run(ctx).hidden, mask)


class Decoder(Stack):
    def __init__(
        self,
        config: ModelConfig,
        layer: LayerClass = PredictiveDecoderLayer,
        cross_attention: bool = False,
        vocabulary: Vocabulary | None = None,
    ) -> None:
        sized = replace(config, ffn_width=decoder_ffn_width(config, layer, cross_attention))
        super().__init__(sized, layer, cross_attention)
        self.output_errors = _output_errors(sized, vocabulary)
        self.drift: DriftConfig | None = None

    def forward(
        self, x: Tensor, lengths: Tensor | None = None, state: DecoderState | None = None, source: Source | None = None
    ) -> DecoderOutput:
        """Run on x, (B, T, D), whose rows hold `lengths` real positions and then padding.

        With a state, x continues the sequences that the state has seen, and the state advances in place.
        """
        output = self.run(self._context(x, lengths, state, source), state)
        if state is not None:
            state.advance(x.shape[1], lengths)
        self.check_length(x.shape[1] if state is None else state.longest)
        return output

    def run(self, ctx: ForwardContext, state: DecoderState | None = None) -> DecoderOutput:
        output = super().run(ctx, state)
        if self.output_errors is None:
            return output
        hidden, trace = output.hidden, self.output_errors(ctx.embedding, output.hidden, ctx, state and state.output)
        scale = self.config.width**-0.5 if self.config.scale_output else 1
        return DecoderOutput(hidden if trace.correction is None else hidden.add(trace.correction, alpha=scale), [trace])

    def in_windows(self, x: Tensor, lengths: Tensor | None = None) -> DecoderOutput:
        """Run on rows that are longer than the context, a window at a time. Only the layers' memories connect them."""
        state, outputs, context = None, [], self.config.context
        for start in range(0, x.shape[1], context):
            state, window = self.start(len(x), room=context, after=state), x[:, start : start + context]
            outputs.append(self(window, None if lengths is None else (lengths - start).clamp(0, context), state))
            state.detach()
        # A window's first positions were predicted too, at the end of the one before.
        ctx, layers = self._context(x, lengths, None, None), zip(*(output.traces for output in outputs), strict=True)
        traces = [
            _joined(windows)._replace(scored=ctx.scored(path.horizon))
            for windows, path in zip(layers, self.error_paths, strict=True)
        ]
        return DecoderOutput(torch.cat([output.hidden for output in outputs], 1), traces)

    def start(
        self, rows: int, source: Source | None = None, room: int = 0, after: DecoderState | None = None
    ) -> DecoderState:
        """The state of `rows` sequences at the start of a window. Up to `room` positions, its caches need not grow.

        With `after`, the window continues that state's documents, and takes over the memories that outlive a window.
        """
        lengths = torch.zeros(rows, dtype=torch.long, device=self.positions.frequencies.device)
        layers = [layer for layer in self.layers if isinstance(layer, PredictiveDecoderLayer)]
        states = [layer.start(source) for layer in layers]
        if after is not None:
            for layer, state, earlier in zip(layers, states, after.layers, strict=True):
                layer.carry_over(earlier, state)
        memories, output = {} if after is None else after.memories, LayerState()
        if after is not None and self.output_errors is not None:
            output = LayerState(dict(after.output.carried), memories=self.output_errors.lasting_memories(after.output))
        return DecoderState(states, lengths, None if source is None else source.mask, room, memories, output=output)

    @property
    def error_paths(self) -> list[ErrorPath]:
        return [module for module in self.modules() if isinstance(module, ErrorPath)]

    @property
    def predicted_horizons(self) -> list[int]:
        """How far ahead each layer's predictor looks. A twin has none."""
        return [path.horizon for path in self.error_paths if path.predicts]

    def control_drift(self, drift: DriftConfig | None) -> None:
        """Switch drift control on with these settings, or off."""
        self.drift = None if drift == DriftConfig() else drift

    def _context(
        self, x: Tensor, lengths: Tensor | None, state: DecoderState | None, source: Source | None
    ) -> ForwardContext:
        size = x.shape[1]
        positions, mask = torch.arange(size, device=x.device)[None], None
        (source_states, source_mask), beams, room = source or (None, None), None, 0
        if state is not None:
            source_mask, beams, room = state.source_mask, state.beams, state.room
            positions = positions + (state.lengths[:, None] if state.ragged else state.longest)
            if state.ragged or (state.longest and size > 1):
                mask = causal_mask(positions, state.longest + size)
        rotation, drift = self.positions.rotation(positions), None if self.training else self.drift
        ctx = ForwardContext(x, positions, lengths, rotation, mask, source_states, source_mask, drift, beams, room)
        if self.positions.relative is None:
            return ctx
        seen = causal_mask(positions, size + (state.longest if state else 0))
        return replace(ctx, position_bias=self.positions.relative.between(positions, seen))
