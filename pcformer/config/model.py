"""Settings under `model`."""

from dataclasses import dataclass, field
from typing import Any, Literal

from pcformer.config import checks
from pcformer.config.defence import DefenceConfig
from pcformer.config.lora import LoraConfig
from pcformer.config.sections import sections_from_dicts
from pcformer.errors import require

Kind = Literal["predictive", "plain", "strong", "shift", "observe"]


@dataclass(kw_only=True)
class PredictiveConfig:
    """The decoder's error paths. A plain or strong model has none."""

    place: Literal["layers", "output"] = "layers"
    """An error path in every layer, or one above the stack, whose prediction is the model's own of the next token."""
    backbone: Literal["plain", "strong"] = "plain"
    """The Transformer to which the error path is added: that of the plain twin, or of the strong one."""
    observation: Literal["input", "embedding", "head"] = "input"
    """What a layer predicts: its own input, or the embedding that entered the stack. An error path at the output
    predicts that embedding, or with `head`, the token's row of an untied output layer."""
    error_width: int | None = None
    """Predict only this many channels. By default all."""
    entry: Literal["ffn", "attention"] = "ffn"
    """Where the error enters: the feed-forward network, or attention's input as well."""
    query: Literal["prediction", "state", "sum"] = "prediction"
    """What queries the source in cross-attention. Twins always query with the state."""
    window: int = 1
    """How many positions ahead are predicted. Heads past the first add to free energy in training only."""
    horizon: int = 1
    """How far ahead the last layer predicts. The first predicts one position, and those between rise evenly."""
    memory: Literal["average", "recall", "none"] = "average"
    """How errors are remembered: as an EMA, by attention over past errors, or not at all."""
    alpha: float | list[float] = 0.9
    """The EMA's decay. A list gives equal groups of channels their own time scales."""
    precision: bool = False
    """Also predict each error's variance, and weight the error by it."""
    working_memory: int = 0
    """Keep this many recent errors as they are, and read them through a learned filter."""
    standardise: bool = False
    """Standardise each channel with frozen statistics before an error path or a classifier's head reads it. Set for
    published checkpoints."""

    def __post_init__(self) -> None:
        prefix = "model.predictive."
        checks.at_least(1, self, prefix, "error_width", "window", "horizon")
        checks.at_least(0, self, prefix, "working_memory")
        checks.share_below_one(self, prefix, "alpha")
        require(self.alphas, f"{prefix}alpha needs at least one value.")
        require(self.observation != "head" or self.place == "output", f"{prefix}observation head needs place output.")

    @property
    def alphas(self) -> list[float]:
        return self.alpha if isinstance(self.alpha, list) else [self.alpha]


@dataclass(kw_only=True)
class DriftConfig:
    """Drift control. It acts on the finished model at inference, never in training."""

    gain: float = 1.0
    """The error's weight rises to this factor as error runs at twice its validation level."""
    reset_every: int | None = None
    """Clear the error memory every this many positions."""
    reset_above: float | None = None
    """Clear the error memory while error runs above this multiple of its validation level."""

    def __post_init__(self) -> None:
        checks.positive(self, "model.drift.", "gain", "reset_every", "reset_above")


@dataclass(kw_only=True)
class ModelConfig:
    """The network."""

    kind: Kind = "predictive"
    """The predictive model, or a twin with as many parameters: plain is an ordinary Transformer, strong is
    one that is built to copy early, shift takes the previous observation as its prediction, and observe predicts
    zero."""
    width: int = 96
    """The width of the residual stream."""
    layers: int = 3
    """The number of decoder layers."""
    heads: int = 3
    """The number of attention heads."""
    context: int = 128
    """The longest sequence that the model sees at once. With `model.pretrained`, by default the source's, up to
    1024."""
    carry: int = 1
    """A language model's layers keep their EMA of errors through this many consecutive windows, in training
    and evaluation. No gradient passes between the windows."""
    kv_heads: int | None = None
    """The number of key and value heads, for GQA. By default one for each head."""
    head_dim: int | None = None
    """The width of each head. By default width / heads."""
    ffn_ratio: float = 3.0
    """The feed-forward width as a multiple of the width. A twin's decoder is widened from there."""
    ffn_width: int | None = None
    """The decoder's exact feed-forward width. A twin is then not widened."""
    encoder_layers: int | None = None
    """The number of encoder layers, in translation. By default as many as the decoder has."""
    encoder_ffn_ratio: float = 4.0
    """The encoder's feed-forward width as a multiple of the width."""
    activation: Literal["gelu", "gelu_tanh", "relu", "swiglu", "geglu"] = "gelu"
    """The feed-forward activation. swiglu and geglu are gated."""
    norm: Literal["layer", "rms"] = "layer"
    """The kind of normalisation."""
    norm_eps: float = 1e-5
    """Added to the variance in each normalisation."""
    bias: bool = False
    """Give projections and layer norms a bias."""
    qkv_bias: bool = False
    """Give queries, keys and values a bias even without `model.bias`, as Qwen2 does."""
    parallel_ffn: bool = False
    """The feed-forward network reads the layer's input, not attention's output, as in GPT-NeoX."""
    positions: Literal["rotary", "sinusoidal", "learned", "relative", "none"] = "rotary"
    """The position encoding. relative is T5's: each head has a learned bias for each bucket of distances."""
    relative_buckets: int = 32
    """The number of those buckets."""
    relative_distance: int = 128
    """The distance from which all share the last bucket."""
    rotary_base: float = 10000.0
    """The base of the rotary frequencies."""
    rotary_share: float = 1.0
    """The share of each head's channels that are rotated."""
    rotary_scaling: float = 1.0
    """Llama 3's RoPE scaling: the long wavelengths are stretched by this factor."""
    rotary_scaling_range: list[float] = field(default_factory=lambda: [2048.0, 8192.0])
    """The wavelengths, in positions, at which that stretching begins and at which it is full."""
    qk_norm: bool = True
    """Normalise queries and keys."""
    tie_embeddings: bool = True
    """Use the token embedding as the output layer."""
    bigrams: int = 0
    """The rows of a hashed table of token pairs, which is added to the first layer's input. 0 for none."""
    value_embeddings: bool = False
    """Give each decoder layer a table of its own, whose row for the token is added to attention's values."""
    scale_embeddings: bool = True
    """Multiply the input embedding by the square root of the width."""
    scale_attention: bool = True
    """Divide attention's scores by the square root of a head's width. T5 does not."""
    scale_output: bool = False
    """Divide the decoder's output by the square root of the width, as T5 does."""
    dropout: float = 0.0
    """Dropout on the embedding and on each branch that joins the residual stream."""
    pretrained: str | None = None
    """Start from a published checkpoint (a hub name or a folder), or from a run folder. Its shape and
    tokenizer replace the ones set here."""
    layer: dict[str, Any] = field(default_factory=dict)
    """The settings that a layer of your own declares."""
    predictive: PredictiveConfig = field(default_factory=PredictiveConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    drift: DriftConfig = field(default_factory=DriftConfig)
    defence: DefenceConfig = field(default_factory=DefenceConfig)

    def __post_init__(self) -> None:
        sections_from_dicts(self)
        checks.at_least(
            1, self, "model.", "width", "layers", "heads", "kv_heads", "head_dim", "ffn_width", "encoder_layers"
        )
        checks.at_least(2, self, "model.", "context")
        checks.at_least(1, self, "model.", "carry")
        checks.at_least(0, self, "model.", "bigrams")
        checks.positive(self, "model.", "ffn_ratio", "encoder_ffn_ratio", "norm_eps", "rotary_base")
        checks.positive(self, "model.", "rotary_share", "rotary_scaling", "rotary_scaling_range")
        checks.share(self, "model.", "rotary_share")
        checks.at_least(4, self, "model.", "relative_buckets")
        require(
            self.relative_distance > self.relative_buckets // 2,
            "model.relative_distance must be more than half of model.relative_buckets.",
        )
        ends = self.rotary_scaling_range
        require(len(ends) == 2 and ends[0] < ends[1], "model.rotary_scaling_range takes two rising wavelengths.")
        checks.share_below_one(self, "model.", "dropout")
        require(self.pretrained or not self.lora.rank, "model.lora.rank needs a model.pretrained to adapt.")
        if not self.pretrained:
            self.check_shape()

    def check_shape(self) -> None:
        """That the sizes fit each other. With `pretrained`, this waits until the source's shape has been adopted."""
        require(
            self.head_dim or self.width % self.heads == 0,
            f"model.width {self.width} is not divisible by model.heads {self.heads}; change one of them.",
        )
        require(
            self.heads % (self.kv_heads or self.heads) == 0,
            f"model.heads {self.heads} is not divisible by model.kv_heads {self.kv_heads}; change one of them.",
        )
        require(
            self.positions != "rotary" or (self.rotary_width and self.rotary_width % 2 == 0),
            f"Rotary positions need an even model.width / model.heads (times rotary_share), not {self.rotary_width}.",
        )
        require(self.error_width <= self.width, f"model.predictive.error_width exceeds model.width {self.width}.")
        require(
            self.error_width % len(self.predictive.alphas) == 0,
            f"The error's {self.error_width} channels do not split evenly among the values of model.predictive.alpha.",
        )
        require(
            self.predictive.memory != "recall" or self.errors_at_output or self.error_width % self.head_width == 0,
            f"The recall memory needs a model.predictive.error_width that is a multiple of {self.head_width}, "
            "the width of a head.",
        )
        require(
            self.predictive.horizon + self.predictive.window <= self.context,
            f"model.predictive.horizon and window reach past model.context {self.context}; lower them.",
        )

    @property
    def has_error_path(self) -> bool:
        return self.kind not in ("plain", "strong")

    @property
    def errors_at_output(self) -> bool:
        return self.predictive.place == "output"

    @property
    def observes_head(self) -> bool:
        """With tied embeddings, the output layer's row is the embedding."""
        return self.predictive.observation == "head" and not self.tie_embeddings

    @property
    def needs_ids(self) -> bool:
        """Whether the decoder reads the tokens themselves, beside their embeddings."""
        return bool(self.bigrams) or self.value_embeddings or (self.has_error_path and self.observes_head)

    @property
    def has_layer_errors(self) -> bool:
        return self.has_error_path and not self.errors_at_output

    @property
    def is_strong(self) -> bool:
        return (self.predictive.backbone if self.has_error_path else self.kind) == "strong"

    @property
    def is_gated(self) -> bool:
        return self.activation in ("swiglu", "geglu")

    @property
    def head_width(self) -> int:
        return self.head_dim or self.width // self.heads

    @property
    def kv_width(self) -> int:
        return (self.kv_heads or self.heads) * self.head_width

    @property
    def rotary_width(self) -> int:
        return int(self.head_width * self.rotary_share)

    @property
    def own_ffn_width(self) -> int:
        """The feed-forward width as configured, before any widening of a twin."""
        return self.ffn_width or max(1, round(self.ffn_ratio * self.width))

    @property
    def error_width(self) -> int:
        return self.width if self.errors_at_output else self.predictive.error_width or self.width
