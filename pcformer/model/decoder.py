"""The stacks of layers. They take vectors, not token ids, so that every task can use them."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pcformer.config import DriftConfig, ModelConfig
from pcformer.model.error_path import ErrorPath
from pcformer.model.free_energy import ErrorTrace, FreeEnergy
from pcformer.model.layer import LayerClass, PredictiveDecoderLayer
from pcformer.model.norms import build_norm, full_precision
from pcformer.model.positions import Positions
from pcformer.model.sizing import decoder_ffn_width
from pcformer.model.span import Source, Span, real_positions
from pcformer.model.state import DecoderState


@dataclass(frozen=True)
class DecoderOutput:
    hidden: Tensor
    """(B, T, D), after the final norm."""
    traces: list[ErrorTrace]
    """One for each layer; none in a plain model."""

    def free_energy(self) -> FreeEnergy:
        return FreeEnergy.of(self.traces, like=full_precision(self.hidden))

    def squared_errors(self) -> Tensor:
        """(layers, B, T): each position's mean squared prediction error, and 0 where nothing was predicted."""
        if not self.traces:
            return self.hidden.new_zeros(0, *self.hidden.shape[:2])
        return torch.stack([trace.squared_error() for trace in self.traces])


class Stack(nn.Module):
    def __init__(self, config: ModelConfig, layer: LayerClass, cross_attention: bool) -> None:
        super().__init__()
        self.config = config
        self.positions = Positions(config)
        self.dropout = nn.Dropout(config.dropout)
        self.layers = nn.ModuleList(layer(config, index, cross_attention) for index in range(config.layers))
        self.norm = build_norm(config)
        self.recompute_layers = False

    def run(self, span: Span, state: DecoderState | None = None) -> DecoderOutput:
        x, traces = self.dropout(self.positions(span.embedding, span.positions)), []
        for index, layer in enumerate(self.layers):
            if self.recompute_layers and state is None and torch.is_grad_enabled():
                x, trace = checkpoint(layer, x, span, use_reentrant=False)
            else:
                x, trace = layer(x, span, None if state is None else state.layers[index])
            if trace is not None:
                traces.append(trace)
        return DecoderOutput(self.norm(x), traces)

    def check_length(self, length: int) -> None:
        if self.config.positions == "learned" and length > self.config.context:
            raise ValueError(f"{length} positions exceed the {self.config.context} that have a learned encoding.")


class Encoder(Stack):
    """A standard bidirectional encoder. It is the same for the predictive model and its twins."""

    def __init__(self, config: ModelConfig) -> None:
        layers, ffn_ratio = config.encoder_layers or config.layers, config.encoder_ffn_ratio
        plain = replace(config, kind="plain", layers=layers, ffn_ratio=ffn_ratio, ffn_width=None)
        super().__init__(plain, PredictiveDecoderLayer, cross_attention=False)

    def forward(self, x: Tensor, lengths: Tensor) -> Source:
        self.check_length(x.shape[1])
        positions = torch.arange(x.shape[1], device=x.device)[None]
        # An empty row keeps one key: some kernels give NaN for a query that sees none.
        mask = real_positions(lengths.clamp(min=1), x.shape[1])[:, None, None]
        span = Span(x, positions, lengths, self.positions.rotation(positions), mask)
        return Source(self.run(span).hidden, mask)


class Decoder(Stack):
    def __init__(
        self, config: ModelConfig, layer: LayerClass = PredictiveDecoderLayer, cross_attention: bool = False
    ) -> None:
        sized = replace(config, ffn_width=decoder_ffn_width(config, layer, cross_attention))
        super().__init__(sized, layer, cross_attention)
        self.drift: DriftConfig | None = None

    def forward(
        self, x: Tensor, lengths: Tensor | None = None, state: DecoderState | None = None, source: Source | None = None
    ) -> DecoderOutput:
        """Run on x, (B, T, D), whose rows hold `lengths` real positions and then padding.

        With a state, x continues the sequences that the state has seen, and the state advances in place.
        """
        output = self.run(self._span(x, lengths, state, source), state)
        if state is not None:
            state.advance(x.shape[1], lengths)
        self.check_length(x.shape[1] if state is None else state.longest)
        return output

    def start(self, rows: int, source: Source | None = None, room: int = 0) -> DecoderState:
        """The state of `rows` sequences that have not begun. Up to `room` positions, its caches need not grow."""
        lengths = torch.zeros(rows, dtype=torch.long, device=self.positions.frequencies.device)
        layers = [layer.start(source) for layer in self.layers if isinstance(layer, PredictiveDecoderLayer)]
        return DecoderState(layers, lengths, None if source is None else source.mask, room)

    @property
    def error_paths(self) -> list[ErrorPath]:
        return [module for module in self.modules() if isinstance(module, ErrorPath)]

    @property
    def predicted_horizons(self) -> list[int]:
        """How far ahead each layer's predictor looks. A twin has none."""
        return [path.horizon for path in self.error_paths if path.predictor is not None]

    def control_drift(self, drift: DriftConfig | None) -> None:
        """Switch drift control on with these settings, or off."""
        self.drift = None if drift == DriftConfig() else drift

    def _span(self, x: Tensor, lengths: Tensor | None, state: DecoderState | None, source: Source | None) -> Span:
        size = x.shape[1]
        positions, mask = torch.arange(size, device=x.device)[None], None
        (source_states, source_mask), seats, room = source or (None, None), None, 0
        if state is not None:
            source_mask, seats, room = state.source_mask, state.seats, state.room
            positions = positions + (state.lengths[:, None] if state.ragged else state.longest)
            if state.ragged or (state.longest and size > 1):
                mask = torch.arange(state.longest + size, device=x.device) <= positions[:, None, :, None]
        rotation, drift = self.positions.rotation(positions), None if self.training else self.drift
        return Span(x, positions, lengths, rotation, mask, source_states, source_mask, drift, seats, room)
