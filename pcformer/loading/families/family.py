"""Converting a model family's settings, weights and tokenizer between `transformers` ("theirs") and us."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, takewhile
from typing import Any, ClassVar

import torch
from torch import Tensor

from pcformer.config import Config, ModelConfig
from pcformer.config.lora import TARGET_NAMES
from pcformer.data.tokenizer import JsonTokenizer, SpecialTokens
from pcformer.errors import require

Weights = dict[str, Tensor]
Settings = dict[str, Any]

SHAPE = (
    *("width", "layers", "heads", "kv_heads", "head_dim", "activation", "norm", "norm_eps", "bias", "qkv_bias"),
    *("positions", "rotary_base", "rotary_share", "rotary_scaling", "rotary_scaling_range"),
    *("parallel_ffn", "qk_norm", "tie_embeddings", "scale_embeddings", "bigrams", "value_embeddings"),
    *("relative_buckets", "relative_distance", "scale_attention", "scale_output"),
)
"""The settings under `model` that trained weights dictate, besides the FFN width."""
ENCODER_SHAPE = "encoder_layers", "encoder_ffn_ratio"

GELUS = {"gelu": "gelu"} | dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], "gelu_tanh")
THEIR_GELUS = {"gelu": "gelu", "gelu_tanh": "gelu_new"}


_SUPPORTED_IN_ALL: Settings = {
    "is_causal": [True],
    "use_bidirectional_attention": [False, None],
}
_WINDOWS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
_NOT_INHERITED = "bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "transformers_version"


class Link:
    """Maps one of our modules to the modules of theirs that are stacked in it. In a name, {} is the layer index."""

    def __init__(self, ours: str, *theirs: str) -> None:
        self.ours, self.theirs = ours, theirs

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts)) if len(parts) > 1 else parts[0]

    def split(self, whole: Tensor, like: Sequence[Tensor]) -> Sequence[Tensor]:
        """The inverse of `join`, given tensors with the shapes of the parts."""
        return whole.split([len(part) for part in like])

    def in_their_order(self, rows: Tensor) -> Tensor:
        """Reorder what has a row for each output of one of their modules, as LoRA's B does."""
        return rows

    def names(self, present: Collection[str]) -> Iterator[tuple[str, list[str]]]:
        """Our name and theirs for each weight and bias that is `present` in their model."""
        for kind in "weight", "bias":
            layers = count() if "{}" in self.ours else [0]
            names = [f"{module}.{kind}" for module in (self.ours, *self.theirs)]
            numbered = ([name.format(layer) for name in names] for layer in layers)
            for ours, *theirs in takewhile(lambda row: row[1] in present, numbered):
                yield ours, theirs


class ModelFamily(ABC):
    """A subclass fills in the class attributes, and extends `settings` and `their_settings` for computed values."""

    model_type: ClassVar[str]
    """As in config.json."""
    task: ClassVar[str] = "language"
    auto_class: ClassVar[str] = "AutoModelForCausalLM"
    lossless: ClassVar[bool] = True
    """Whether its tokenizers are meant to keep all spaces and characters."""
    stores_transposed: ClassVar[bool] = False
    """Whether its matrices are (inputs, outputs)."""

    renamed: ClassVar[Settings] = {
        "width": "hidden_size",
        "layers": "num_hidden_layers",
        "heads": "num_attention_heads",
        "tie_embeddings": "tie_word_embeddings",
    }
    """Our settings that are theirs under another name."""
    constants: ClassVar[Settings] = {"qk_norm": False, "scale_embeddings": False}
    """Our settings that are the same in the whole family."""
    supported: ClassVar[Mapping[str, Sequence[Any]]] = {}
    """Maps keys of their config to the only values that our layer supports."""

    @abstractmethod
    def links(self, config: Any) -> list[Link]:
        """Where each of their modules goes. With tied embeddings, the output layer's link matches no weight."""

    def settings(self, config: Any) -> Settings:
        """From their configuration to our settings under `model`. Refuses what our layer would get wrong."""
        for name, values in {**_SUPPORTED_IN_ALL, **self.supported}.items():
            self.require(name, getattr(config, name, values[0]), *values)
        require(not config.is_heterogeneous, "This model has a per_layer_config; pcformer's layers are all alike.")
        self._require_full_attention(config)
        usual = {name: getattr(ModelConfig(), name) for name in SHAPE}
        return usual | self.constants | {ours: getattr(config, theirs) for ours, theirs in self.renamed.items()}

    def _require_full_attention(self, config: Any) -> None:
        """A window is harmless if no layer uses it, or if it spans the longest context."""
        kinds = set(getattr(config, "layer_types", None) or _WINDOWS)
        for kind in sorted(kinds - {"full_attention"}):
            self.require("layer_types", kind, *_WINDOWS)
            window = getattr(config, _WINDOWS[kind], None)
            require(
                window is None or window >= self.longest_context(config),
                f"This {self.model_type} model has a {_WINDOWS[kind]} of {window} tokens, and pcformer's layer "
                "computes only full attention; choose another model.",
            )

    def their_settings(self, model: ModelConfig) -> Settings:
        """The inverse of `settings`."""
        return {theirs: getattr(model, ours) for ours, theirs in self.renamed.items()}

    def their_config(self, model: ModelConfig, **more: Any) -> Any:
        from transformers import AutoConfig

        return AutoConfig.for_model(self.model_type, **self.their_settings(model) | more)

    def has(self, model: ModelConfig) -> bool:
        """Whether a plain model of this shape is in the family, that is, survives a round trip through its config."""
        try:
            again = replace(model, **self.settings(self.their_config(model, max_position_embeddings=model.context)))
        except Exception:  # Either library may refuse the shape, with any type of exception.
            return False
        return _shape(again) == _shape(model)

    def lora_targets(self, config: Any) -> list[str]:
        """Its names for the matrices that peft's all-linear stands for."""
        names = (name.rpartition(".")[2] for link in self.links(config) for name in link.theirs)
        return list(dict.fromkeys(name for name in names if name in TARGET_NAMES))

    def longest_context(self, config: Any) -> int:
        return config.max_position_embeddings

    def defaults(self, config: Any) -> Settings:
        """Dotted settings that hold unless the user sets them."""
        return {}

    def their_defaults(self, config: Config) -> Settings:
        """What an export's config.json must hold for `defaults` to give back the run's own."""
        return {}

    def check_use(self, config: Config) -> None:  # noqa: B027
        """Refuse or warn of settings that do not suit the published model."""

    def read_weights(self, model: Any) -> Weights:
        """From their model to our state dict. Their model is emptied, so that no weight is held twice."""
        theirs = {name: parameter.detach() for name, parameter in model.named_parameters()}
        model.to("meta")
        ours = {
            name: link.join([theirs.pop(part) for part in parts])
            for link in self.links(model.config)
            for name, parts in list(link.names(theirs))
        }
        require_placed(theirs, f"pcformer's {self.model_type} model")
        return ours

    @torch.no_grad()
    def write_weights(self, weights: Weights, model: Any, zero_biases: bool = False) -> None:
        """The inverse of `read_weights`: fills their model. With `zero_biases`, a bias that ours lacks is zero."""
        ours, theirs = dict(weights), dict(model.named_parameters())
        for link in self.links(model.config):
            for name, parts in list(link.names(theirs)):
                targets = [theirs.pop(part) for part in parts]
                if zero_biases and name.endswith(".bias"):
                    ours.setdefault(name, torch.zeros(sum(map(len, targets))))
                for target, values in zip(targets, link.split(ours.pop(name), targets), strict=True):
                    target.copy_(values)
        require_placed([*ours, *theirs], f"a {self.model_type} checkpoint")

    def read_tokenizer(self, theirs: Any, config: Any, generation: Settings) -> JsonTokenizer:
        """`generation` holds the settings of generation_config.json."""
        backend, rows = theirs.backend_tokenizer, config.vocab_size
        size = max(backend.get_vocab().values()) + 1
        require(size <= rows, f"The tokenizer has {size} tokens, but the model has only {rows}.")
        # The spare rows of a padded embedding take part in the softmax, so each needs a token.
        backend.add_special_tokens([f"<|spare row {row}|>" for row in range(size, rows)])
        ends = generation.get("eos_token_id")
        ends = [*(ends if isinstance(ends, list) else [ends]), theirs.eos_token_id]
        special = SpecialTokens(
            roles={role: token for role, token in theirs.special_tokens_map.items() if isinstance(token, str)},
            end_ids=[id_ for id_ in dict.fromkeys(ends) if id_ in range(rows)],
            chat_template=theirs.chat_template or None,
            generation={key: value for key, value in generation.items() if key not in _NOT_INHERITED and key[0] != "_"},
            options={"padding_side": theirs.padding_side, "truncation_side": theirs.truncation_side},
        )
        return JsonTokenizer(backend.to_str(), self.boundary_id(theirs, config), special)

    def boundary_id(self, theirs: Any, config: Any) -> int | None:
        """The token that their tokenizer puts before every text; else the start token; else the end token."""
        encoding = theirs.backend_tokenizer.encode("a")
        leading = encoding.ids[: sum(takewhile(bool, encoding.special_tokens_mask))]
        require(len(leading) <= 1, f"The tokenizer starts a text with {len(leading)} tokens; pcformer supports one.")
        # Qwen's tokenizers name no start token, and their end token ends a turn.
        start = getattr(config, "bos_token_id", None)
        named_start = start if start in theirs.all_special_ids else None
        candidates = *leading, theirs.bos_token_id, named_start, theirs.eos_token_id, start
        return next((id_ for id_ in candidates if id_ in range(config.vocab_size)), None)

    def rotary_settings(self, config: Any) -> Settings:
        """For a family with RoPE."""
        rope = config.rope_parameters
        self.require("rope_scaling", rope["rope_type"], "default", "llama3")
        settings = {"rotary_base": float(rope["rope_theta"]), "rotary_share": rope.get("partial_rotary_factor", 1.0)}
        if rope["rope_type"] == "default":
            return settings
        ends = [rope["original_max_position_embeddings"] / rope[f"{end}_freq_factor"] for end in ("high", "low")]
        return settings | {"rotary_scaling": float(rope["factor"]), "rotary_scaling_range": ends}

    def their_rotary_settings(self, model: ModelConfig) -> Settings:
        rope: Settings = {"rope_type": "default", "rope_theta": model.rotary_base}
        if model.rotary_scaling != 1:
            short, long = model.rotary_scaling_range
            whole = math.ceil(long)
            rope |= {"rope_type": "llama3", "factor": model.rotary_scaling, "original_max_position_embeddings": whole}
            rope |= {"low_freq_factor": whole / long, "high_freq_factor": whole / short}
        return {"rope_parameters": rope}

    def require(self, name: str, value: Any, *supported: Any) -> None:
        require(
            value in supported,
            f"This {self.model_type} model has {name} {value}, and pcformer's layer computes only "
            f"{' or '.join(map(str, supported))}; choose another model.",
        )


def _shape(model: ModelConfig) -> Settings:
    implied = {"kv_heads": model.kv_heads or model.heads, "head_dim": model.head_width}
    return {name: getattr(model, name) for name in SHAPE + ENCODER_SHAPE} | implied


def require_placed(names: Collection[str], where: str) -> None:
    """Refuse weights that are left over: without them, the model would run and be wrong."""
    require(not names, f"Some weights have no place in {where}: {', '.join(sorted(names)):.200}.")


def within_context(weights: Weights, context: int) -> Weights:
    """With each table of learned positions cut to the context."""
    tables = {name: table for name, table in weights.items() if name.endswith(".positions.table.weight")}
    for rows in map(len, tables.values()):
        require(context <= rows, f"This model has learned {rows} positions; lower model.context from {context}.")
    return weights | {name: table[:context] for name, table in tables.items()}
