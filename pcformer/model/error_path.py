"""The predictive part of a layer: predict, compare, remember."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pcformer.config import ModelConfig
from pcformer.errors import require
from pcformer.kernels.matmul import full_precision
from pcformer.model.memory import ErrorRecall, Errors, Memory, MovingAverage, WorkingMemory
from pcformer.model.predictors import OutputPredictor, Predictor
from pcformer.model.recurrence import accumulated, delayed
from pcformer.model.state import ForwardContext, LayerState, MemoryState
from pcformer.model.transformer import Standardiser, pad_to


class ErrorTrace(NamedTuple):
    """One layer, one pass. Tensors are (B, T, K) unless marked, where K is the error width."""

    observation: Tensor
    """o[t]"""
    prediction: Tensor
    """p[t], about a position still to come."""
    expected: Tensor
    """p[t-1]: what was predicted for this position."""
    log_variance: Tensor | None
    """v[t-1]: the predicted log-variance of the error, with `predictive.precision`."""
    error: Tensor
    """e[t] = o[t] - p[t-1]"""
    signal: Tensor
    """The error as the layer reads it, weighted by its inverse deviation and by drift control."""
    correction: Tensor | None
    """(B, T, D): what the memories add to the layer's output."""
    scored: Tensor
    """(B, T): the real positions that had a prediction."""
    lookahead_energy: Tensor | None
    """(B, T): what the heads that look further ahead add, in training."""
    penalty: Tensor | None
    """R: the predictor's squared weights per output channel. None for a baseline without a predictor."""
    own_error: Tensor | None
    """What an overridden `compare` makes of stop_gradient(o[t]) and p[t-1], for the loss."""

    def squared_error(self) -> Tensor:
        """(B, T): the mean of e[t]^2 over channels, and 0 where nothing was predicted."""
        return self.error.square().mean(-1) * self.scored

    def energy(self) -> Tensor:
        """(B, T): the mean over channels of d^2, or of d^2 exp(-v) + v, where d = stop_gradient(o[t]) - p[t-1]."""
        if self.own_error is None:  # One kernel each way, where a subtraction and a square take six.
            terms = F.mse_loss(self.expected, self.observation.detach(), reduction="none")
        else:
            terms = self.own_error.square()
        if self.log_variance is not None:
            terms = terms * torch.exp(-self.log_variance) + self.log_variance
        energy = terms.sum(-1) / terms.shape[-1]  # The backward pass of `mean` would divide every channel.
        return (energy if self.lookahead_energy is None else energy + self.lookahead_energy) * self.scored


class DriftControl(nn.Module):
    """At inference, boosts the error or clears its memory when errors run above their validation level."""

    reference: Tensor
    """m_ref: the layer's mean squared error on validation data. Infinite until it has been measured."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.alpha = max(config.predictive.alphas)
        self.register_buffer("reference", torch.tensor(math.inf))

    def forward(
        self, error: Tensor, ctx: ForwardContext, state: LayerState | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """The error's boost, and where to reset the memory: both (B, T, 1).

        boost = 1 + (drift.gain - 1) * clamp(m[t] / m_ref - 1, 0, 1), where m is an EMA of the squared error.
        """
        if ctx.drift is None:
            return None, None
        intake = (1 - self.alpha) * error.square().mean(-1, keepdim=True)
        log_alpha = error.new_full((1, 1, 1), self.alpha).log()
        relative_error = accumulated("error level", intake, log_alpha, ctx, state) / self.reference
        reset = relative_error > (ctx.drift.reset_above or math.inf)
        if ctx.drift.reset_every:
            # Counted here, since ctx.positions start again in each window, while the memory is carried over.
            count = accumulated("positions", torch.ones_like(relative_error), torch.zeros_like(log_alpha), ctx, state)
            reset = reset | ((count - 1) % ctx.drift.reset_every == 0)
        return 1 + (ctx.drift.gain - 1) * (relative_error - 1).clamp(0, 1), reset


class ErrorPath(nn.Module):
    """A layer's predictor, error and memories.

    To try an idea, override `observe`, `predict`, `compare`, `signal` or `build_memories`, and name the subclass as a
    layer's `error_path_class`.
    """

    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        self.config, settings = config, config.predictive
        self.horizon = settings.horizon
        if config.layers > 1:  # The horizon grows linearly with depth.
            self.horizon = 1 + (settings.horizon - 1) * index // (config.layers - 1)
        self.standardise_observed = Standardiser(config.width) if settings.standardise else None
        self.standardise_state = Standardiser(config.width) if settings.standardise else None
        self.predictor = self.build_predictor()
        memories = self.build_memories()
        for name, memory in memories.items():
            self.add_module(name, memory)
        self.attention_gate = nn.Parameter(torch.zeros(config.error_width)) if settings.entry == "attention" else None
        self.drift = DriftControl(config)
        for name, memory in memories.items():  # With a wrong type or a clashing name, a memory would go unused.
            require(isinstance(memory, Memory), f"The memory {name!r} has to be a subclass of pcformer.model.Memory.")
            require(name in self.memories, f"An ErrorPath has a part called {name!r}; give the memory another name.")

    def forward(self, x: Tensor, h: Tensor, ctx: ForwardContext, state: LayerState | None) -> ErrorTrace:
        """Compare the layer's input x with what was predicted for it, and predict the next one from the state h."""
        h = h if self.standardise_state is None else self.standardise_state(h)
        observation = self.observe(x, ctx)
        prediction, log_variance = self._cached_predict(h, observation, state)
        expected = delayed("prediction", prediction, self.horizon, ctx, state).type_as(observation)
        if log_variance is not None:
            log_variance = delayed("log-variance", log_variance, self.horizon, ctx, state)
        error = self.compare(observation, expected)
        subtracts = type(self).compare is ErrorPath.compare and expected.shape == observation.shape
        boost, reset = self.drift(error, ctx, state)
        return ErrorTrace(
            observation=observation,
            prediction=prediction,
            expected=expected,
            log_variance=log_variance,
            error=error,
            signal=self.signal(error if boost is None else error * boost, log_variance),
            correction=self._remember(Errors(error, h, reset), ctx, state),
            scored=ctx.scored(self.horizon),
            lookahead_energy=self._lookahead_energy(h, observation, ctx, state),
            penalty=self._penalty(state),
            own_error=None if subtracts else self.compare(observation.detach(), expected),
        )

    def before_attention(self, x: Tensor, ctx: ForwardContext, state: LayerState | None) -> ErrorTrace | None:
        """With `entry: attention`, attention reads the error, so the prediction is made from the layer's input."""
        return None if self.attention_gate is None else self(x, x, ctx, state)

    def attention_input(self, trace: ErrorTrace | None) -> Tensor | None:
        """What that early error adds to attention's input."""
        if trace is None or self.attention_gate is None:
            return None
        return pad_to(self.attention_gate * trace.signal, self.config.width)

    def observe(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        """What is predicted: o = layer_norm(x), with no learned scale or shift that could make it easy to predict."""
        observed = full_precision(ctx.embedding if self.config.predictive.observation == "embedding" else x)
        if self.standardise_observed is not None:
            observed = self.standardise_observed(observed)
        return F.layer_norm(observed, (self.config.width,))[..., : self.config.error_width]

    def predict(self, h: Tensor, observation: Tensor) -> tuple[Tensor, Tensor | None]:
        """p[t], and the log-variance of its error if that is predicted too. `shift` and `observe` learn none."""
        if self.predictor is not None:
            return self.predictor(h)
        return (observation if self.config.kind == "shift" else torch.zeros_like(observation)), None

    def compare(self, observation: Tensor, expected: Tensor) -> Tensor:
        """e[t] = o[t] - p[t-1]. With o detached, its mean square is the free energy."""
        return observation - expected

    def signal(self, error: Tensor, log_variance: Tensor | None) -> Tensor:
        """What the FFN reads: e[t], or e[t] * exp(-v / 2) if the log-variance v is predicted."""
        if log_variance is None:
            return error
        # The task loss must not train the variance. In eval mode, adversarial attacks need the whole gradient.
        return error * torch.exp(-(log_variance.detach() if self.training else log_variance) / 2)

    def build_predictor(self) -> Predictor | OutputPredictor | None:
        if self.config.kind != "predictive":
            return None
        return OutputPredictor() if self.config.errors_at_output else Predictor(self.config)

    def build_memories(self) -> dict[str, Memory[Errors, Any]]:
        """The memories, by the names under which their weights are stored."""
        settings = self.config.predictive
        memories: dict[str, Memory[Errors, Any]] = {}
        if settings.memory == "average":
            memories["memory"] = MovingAverage(self.config)
        if settings.memory == "recall":
            memories["recall"] = ErrorRecall(self.config)
        if settings.working_memory:
            memories["working_memory"] = WorkingMemory(self.config)
        return memories

    @property
    def predicts(self) -> bool:
        """Whether its errors count as free energy."""
        return self.predictor is not None

    @property
    def memories(self) -> dict[str, Memory[Errors, Any]]:
        return {name: child for name, child in self._modules.items() if isinstance(child, Memory)}

    def lasting_memories(self, state: LayerState) -> dict[str, MemoryState]:
        """Those that a document's next window takes over."""
        return {name: kept for name, kept in state.memories.items() if self.memories[name].outlives_window}

    def _cached_predict(self, h: Tensor, observation: Tensor, state: LayerState | None) -> tuple[Tensor, Tensor | None]:
        """`predict`, but unless it is overridden, the predictor may cache work in the decoding state."""
        if self.predictor is not None and type(self).predict is ErrorPath.predict:
            return self.predictor(h, state)
        return self.predict(h, observation)

    def _remember(self, errors: Errors, ctx: ForwardContext, state: LayerState | None) -> Tensor | None:
        reads = []
        for name, memory in self.memories.items():
            if state is not None and name not in state.memories:
                state.memories[name] = memory.start()
            read = memory(errors, ctx, None if state is None else state.memories[name])
            reads.append(pad_to(read, self.config.width))
        return sum(reads[1:], reads[0]) if reads else None

    def _lookahead_energy(
        self, h: Tensor, observation: Tensor, ctx: ForwardContext, state: LayerState | None
    ) -> Tensor | None:
        predictions = [] if self.predictor is None else self.predictor.further_predictions(h)
        energies = []
        for ahead, prediction in enumerate(predictions, self.horizon + 1):
            expected = delayed(f"prediction {ahead} ahead", prediction, ahead, ctx, state)
            energies.append(self.compare(observation.detach(), expected).square().mean(-1) * ctx.scored(ahead))
        return torch.stack(energies).mean(0) if energies else None

    def _penalty(self, state: LayerState | None) -> Tensor | None:
        if self.predictor is None:
            return None
        if state is None or torch.is_grad_enabled():
            return self.predictor.penalty()
        if state.penalty is None:
            state.penalty = self.predictor.penalty()
        return state.penalty


class NoErrorPath:
    """Stands in the place of the error path in an ordinary Transformer layer."""

    def __call__(self, x: Tensor, h: Tensor, ctx: ForwardContext, state: LayerState | None) -> None:
        return None

    def before_attention(self, x: Tensor, ctx: ForwardContext, state: LayerState | None) -> None:
        return None

    def attention_input(self, trace: ErrorTrace | None) -> None:
        return None

    def lasting_memories(self, state: LayerState) -> dict[str, MemoryState]:
        return {}
