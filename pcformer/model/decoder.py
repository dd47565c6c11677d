"""The decoder and the encoder. They take vectors, not token ids, so that every task can use them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pcformer.config import DriftConfig, ModelConfig
from pcformer.kernels.matmul import full_precision
from pcformer.model.blocks import EMBEDDING, HIDDEN, SOURCE, Block, States, run_blocks
from pcformer.model.energy import FreeEnergy
from pcformer.model.error_path import ErrorPath, ErrorTrace
from pcformer.model.layer import LayerClass, PredictiveDecoderLayer
from pcformer.model.lookups import Lookups
from pcformer.model.lora import add_adapters
from pcformer.model.output_errors import output_error_path
from pcformer.model.state import (
    DecoderState,
    ForwardContext,
    LayerOutputs,
    LayerState,
    Source,
    causal_mask,
    real_positions,
)
from pcformer.model.transformer import Positions, build_norm
from pcformer.model.vocabulary import Vocabulary

# Matmuls are much slower on a wide FFN that is no multiple of this, which would handicap a twin's wall time.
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


def _output_errors(first_layer: PredictiveDecoderLayer, vocabulary: Vocabulary | None) -> ErrorPath | None:
    config = first_layer.config
    if not (config.has_error_path and config.errors_at_output):
        return None
    return output_error_path(config, first_layer.error_path_class, vocabulary)


def decoder_ffn_width(config: ModelConfig, layer: LayerClass, cross_attention: bool) -> int:
    """The configured width; for a twin, the one that comes closest to the predictive model's parameter count."""
    base = config.own_ffn_width
    if config.ffn_width or config.kind == "predictive":
        return base

    def parameters(variant: ModelConfig, ffn_width: int) -> int:
        with torch.device("meta"):
            first = layer(replace(variant, ffn_width=ffn_width), 0, cross_attention)
            above = _output_errors(first, Vocabulary(variant, 1))
            return variant.layers * count_parameters(first) + (0 if above is None else count_parameters(above))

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
        return FreeEnergy.from_traces(self.traces, like=full_precision(self.hidden))

    def squared_errors(self) -> Tensor:
        """(layers, B, T): each position's mean squared prediction error, and 0 where nothing was predicted."""
        if not self.traces:
            return self.hidden.new_zeros(0, *self.hidden.shape[:2])
        return torch.stack([trace.squared_error() for trace in self.traces])


def _joined(windows: tuple[ErrorTrace, ...]) -> ErrorTrace:
    """One layer's traces, end to end. What has no positions is the same in each."""
    fields = zip(*windows, strict=True)
    return ErrorTrace._make(torch.cat(parts, 1) if getattr(parts[0], "ndim", 0) else parts[0] for parts in fields)


LayerBlock = Block[list[ErrorTrace]]


class Stack(nn.Module):
    causal = True
    input_name, output_name = EMBEDDING, HIDDEN

    def __init__(
        self, config: ModelConfig, layer: LayerClass, cross_attention: bool, vocabulary: Vocabulary | None = None
    ) -> None:
        super().__init__()
        self.config = config
        self.lookups = Lookups(config, vocabulary)
        self.positions = Positions(config, self.causal)
        self.dropout = nn.Dropout(config.dropout)
        self.layers = nn.ModuleList(layer(config, index, cross_attention) for index in range(config.layers))
        if config.lora.rank:
            add_adapters(self.layers, config.lora)
        self.norm = build_norm(config)
        self.recompute_layers = False

    def blocks(self, ctx: ForwardContext, state: DecoderState | None = None) -> list[LayerBlock]:
        """One for each layer. The first also adds the positions, and the last applies the final norm."""
        shared = {"embedding": self.input_name, "source": SOURCE} if self.causal else {"embedding": self.input_name}
        inputs, blocks = shared, []
        for index in range(len(self.layers)):
            blocks.append(Block(inputs, partial(self._block, index, ctx, state)))
            inputs = shared | {"x": f"{self.output_name} {index}", "first_values": f"{self.output_name} values"}
        return blocks

    def _block(
        self,
        index: int,
        ctx: ForwardContext,
        state: DecoderState | None,
        embedding: Tensor,
        x: Tensor | None = None,
        first_values: Tensor | None = None,
        source: Tensor | None = None,
    ) -> tuple[States, list[ErrorTrace]]:
        ctx = replace(
            ctx,
            embedding=embedding,
            source_states=source,
            first_values=first_values,
            token_values=self.lookups.token_values(index, ctx),
            outputs=LayerOutputs(),
        )
        if x is None:
            x = self.lookups.add_bigrams(embedding, ctx, None if state is None else state.output)
            x = self.dropout(self.positions(x, ctx.positions))
        if self.recompute_layers and state is None and torch.is_grad_enabled():
            x, trace = checkpoint(self.layers[index], x, ctx, use_reentrant=False)
        else:
            x, trace = self.layers[index](x, ctx, None if state is None else state.layers[index])
        traces = [] if trace is None else [trace]
        if index == len(self.layers) - 1:
            hidden, output_traces = self._output(x, ctx, state)
            return {self.output_name: hidden}, traces + output_traces
        values = {} if ctx.outputs.values is None else {f"{self.output_name} values": ctx.outputs.values}
        return {f"{self.output_name} {index}": x} | values, traces

    def _output(self, x: Tensor, ctx: ForwardContext, state: DecoderState | None) -> tuple[Tensor, list[ErrorTrace]]:
        return self.norm(x), []

    def check_length(self, length: int) -> None:
        if self.config.positions == "learned" and length > self.config.context:
            raise ValueError(f"{length} positions exceed the {self.config.context} that have a learned encoding.")


class Encoder(Stack):
    """A standard bidirectional encoder. It is the same for the predictive model and its twins."""

    causal = False
    input_name, output_name = "source embedding", SOURCE

    def __init__(self, config: ModelConfig) -> None:
        layers, ffn_ratio = config.encoder_layers or config.layers, config.encoder_ffn_ratio
        plain = replace(config, kind="plain", layers=layers, ffn_ratio=ffn_ratio, ffn_width=None, layer={})
        plain = replace(plain, scale_output=False, bigrams=0, value_embeddings=False)
        super().__init__(plain, PredictiveDecoderLayer, cross_attention=False)

    def forward(self, x: Tensor, lengths: Tensor) -> Source:
        ctx = self.context(x, lengths)
        outputs, _ = run_blocks(self.blocks(ctx), {self.input_name: x})
        assert ctx.attention_mask is not None
        return Source(outputs[SOURCE], ctx.attention_mask)

    def context(self, x: Tensor, lengths: Tensor) -> ForwardContext:
        """The positions and masks for an input shaped like x."""
        self.check_length(x.shape[1])
        positions = torch.arange(x.shape[1], device=x.device)[None]
        # An empty row keeps one key: some kernels give NaN for a query that sees none.
        mask = real_positions(lengths.clamp(min=1), x.shape[1])[:, None, None]
        bias = None if self.positions.relative is None else self.positions.relative.between(positions, mask)
        return ForwardContext(x, positions, lengths, self.positions.rotation(positions), mask, position_bias=bias)


class Decoder(Stack):
    """A causal stack of layers with a final norm. It takes and returns vectors, not tokens."""

    observed_head: nn.Module | None

    def __init__(
        self,
        config: ModelConfig,
        layer: LayerClass = PredictiveDecoderLayer,
        cross_attention: bool = False,
        vocabulary: Vocabulary | None = None,
    ) -> None:
        sized = replace(config, ffn_width=decoder_ffn_width(config, layer, cross_attention))
        super().__init__(sized, layer, cross_attention, vocabulary)
        # Not a submodule, or its weights would be stored twice.
        vars(self)["observed_head"] = vocabulary.untied_output if vocabulary and config.observes_head else None
        self.output_errors = _output_errors(cast(PredictiveDecoderLayer, self.layers[0]), vocabulary)
        self.drift: DriftConfig | None = None
        self.can_use_cache: bool | None = True if layer is PredictiveDecoderLayer else None
        """Whether cached decoding equals the parallel pass. For a user's layer, `start` tests it."""

    def forward(
        self,
        x: Tensor,
        lengths: Tensor | None = None,
        state: DecoderState | None = None,
        source: Source | None = None,
        ids: Tensor | None = None,
    ) -> DecoderOutput:
        """Run on x, (B, T, D), whose rows hold `lengths` real positions and then padding.

        With a state, x continues the sequences that the state has seen, and the state advances in place.
        `ids`, (B, T), are x's tokens, which `model.bigrams`, `model.value_embeddings` and `observation: head` need.
        """
        if state is not None and self.can_use_cache is False:
            return self._without_cache(x, lengths, state, ids)
        return self._run(x, lengths, state, source, ids)

    def _run(
        self, x: Tensor, lengths: Tensor | None, state: DecoderState | None, source: Source | None, ids: Tensor | None
    ) -> DecoderOutput:
        ctx = self.context(x, lengths, state, None if source is None else source.mask, ids)
        states = {EMBEDDING: x} if source is None else {EMBEDDING: x, SOURCE: source.states}
        outputs, traces = run_blocks(self.blocks(ctx, state), states)
        if state is not None:
            state.advance(x.shape[1], lengths)
            self.check_length(state.longest)
        return DecoderOutput(outputs[HIDDEN], traces)

    def _without_cache(
        self, x: Tensor, lengths: Tensor | None, state: DecoderState, ids: Tensor | None
    ) -> DecoderOutput:
        """Keep the inputs, run on all of them again, and return the new positions."""
        ctx = self.context(x, lengths, state)
        inputs, _ = state.output.caches["inputs"].extend(x[:, None], x[:, None], ctx)
        if ids is not None:
            ids = state.output.caches["ids"].extend(ids[:, None, :, None], ids[:, None, :, None], ctx)[0][:, 0, :, 0]
        state.advance(x.shape[1], lengths)
        layers = [LayerState(source=layer.source, source_mask=layer.source_mask) for layer in state.layers]
        fresh = DecoderState(layers, torch.zeros_like(state.lengths), state.source_mask, beams=state.beams)
        output = self._run(inputs[:, 0], state.lengths if state.ragged else None, fresh, None, ids)

        def new(part: Any) -> Any:
            """Fields without positions, such as the penalty, stay whole."""
            return part[torch.arange(len(x))[:, None], ctx.positions] if getattr(part, "ndim", 0) else part

        return DecoderOutput(new(output.hidden), [ErrorTrace._make(map(new, trace)) for trace in output.traces])

    def _output(self, x: Tensor, ctx: ForwardContext, state: DecoderState | None) -> tuple[Tensor, list[ErrorTrace]]:
        scale = self.config.width**-0.5 if self.config.scale_output else 1
        hidden = self.norm(x) if scale == 1 else self.norm(x) * scale
        if self.output_errors is None:
            return hidden, []
        if self.observed_head is not None:
            ctx = replace(ctx, embedding=self.observed_head(ctx.token_ids()))
        trace = self.output_errors(ctx.embedding, hidden, ctx, state and state.output)
        return hidden if trace.correction is None else hidden.add(trace.correction, alpha=scale), [trace]

    def in_windows(self, x: Tensor, lengths: Tensor | None = None, ids: Tensor | None = None) -> DecoderOutput:
        """Run on rows that are longer than the context, a window at a time. Only the layers' memories connect them."""
        state, outputs, context = None, [], self.config.context
        for start in range(0, x.shape[1], context):
            state, window = self.start(len(x), room=context, after=state), slice(start, start + context)
            real = None if lengths is None else (lengths - start).clamp(0, context)
            ctx = self.context(x[:, window], real, state, ids=None if ids is None else ids[:, window])
            # Not `forward`, which would advance the state: for padded rows that takes a host sync.
            states, own = run_blocks(self.blocks(ctx, state), {EMBEDDING: x[:, window]})
            outputs.append(DecoderOutput(states[HIDDEN], own))
            state.detach()
        # A window's first positions were predicted too, at the end of the one before.
        ctx, layers = self.context(x, lengths), zip(*(output.traces for output in outputs), strict=True)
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
        if self.can_use_cache is None and self.config.carry == 1:  # With `carry`, training has required it.
            from pcformer.model.custom import decodes_from_cache

            self.can_use_cache = decodes_from_cache(layers[0], lengths.device)
        states = [layer.start(source) for layer in layers]
        if after is not None:
            for layer, state, earlier in zip(layers, states, after.layers, strict=True):
                layer.carry_over(earlier, state)
        memories, output = {} if after is None else after.memories, LayerState()
        if after is not None:
            lasting = {} if self.output_errors is None else self.output_errors.lasting_memories(after.output)
            output = LayerState(dict(after.output.carried), memories=lasting)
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

    def context(
        self,
        x: Tensor,
        lengths: Tensor | None = None,
        state: DecoderState | None = None,
        source_mask: Tensor | None = None,
        ids: Tensor | None = None,
    ) -> ForwardContext:
        """The positions and masks for an input shaped like x."""
        size = x.shape[1]
        positions, mask, beams, room = torch.arange(size, device=x.device)[None], None, None, 0
        if state is None:
            self.check_length(size)
        else:
            source_mask, beams, room = state.source_mask, state.beams, state.room
            positions = positions + (state.lengths[:, None] if state.ragged else state.longest)
            if state.ragged or (state.longest and size > 1):
                mask = causal_mask(positions, state.longest + size)
        rotation, drift = self.positions.rotation(positions), None if self.training else self.drift
        ctx = ForwardContext(x, positions, lengths, rotation, mask, None, source_mask, drift, beams, room, ids=ids)
        if self.positions.relative is None:
            return ctx
        seen = causal_mask(positions, size + (state.longest if state else 0))
        return replace(ctx, position_bias=self.positions.relative.between(positions, seen))
