"""T5, T5 v1.1 and Flan-T5. The last two have a gated FFN and an untied output layer."""

from typing import Any, ClassVar

from torch import nn

from pcformer.config import Config, ModelConfig
from pcformer.console import warn
from pcformer.data.tokenizer import JsonTokenizer
from pcformer.data.translation import source_prefix
from pcformer.errors import require
from pcformer.loading.families.family import Link, ModelFamily, Settings, Weights

PREFIX = "translate {source} to {target}:"
TRAINED_TARGETS = "German", "French", "Romanian"
_ACTIVATIONS = {"relu": "relu", "gated-gelu": "geglu", "gated-silu": "swiglu"}
_EXPORTED_DATA = "source", "target", "prefix"
_START_OF_A_SPECIAL_TOKEN = r"<(?=(/s|pad|unk|extra_id_\d+)>)"


class T5(ModelFamily):
    model_type, task, auto_class, lossless = "t5", "translation", "AutoModelForSeq2SeqLM", False
    renamed: ClassVar = {
        "width": "d_model",
        "layers": "num_decoder_layers",
        "heads": "num_heads",
        "norm_eps": "layer_norm_epsilon",
        "relative_buckets": "relative_attention_num_buckets",
        "relative_distance": "relative_attention_max_distance",
    }
    constants = ModelFamily.constants | {"norm": "rms", "positions": "relative", "scale_attention": False}
    supported: ClassVar = {"feed_forward_proj": list(_ACTIVATIONS)}

    def settings(self, config: Any) -> Settings:
        settings, ratio = super().settings(config), config.d_ff / config.d_model
        # A config.json may overrule what feed_forward_proj implies, and `transformers` then obeys.
        implied = type(config)(feed_forward_proj=config.feed_forward_proj)
        for name in "dense_act_fn", "is_gated_act":
            self.require(name, getattr(config, name), getattr(implied, name))
        return settings | {
            "encoder_layers": config.num_layers,
            "head_dim": config.d_kv,
            "activation": _ACTIVATIONS[config.feed_forward_proj],
            "ffn_ratio": ratio,
            "encoder_ffn_ratio": ratio,
            # `transformers` calls every T5 tied, and keeps what the checkpoint said under this name.
            "tie_embeddings": config.scale_decoder_outputs,
            "scale_output": config.scale_decoder_outputs,
        }

    def their_settings(self, model: ModelConfig) -> Settings:
        return super().their_settings(model) | {
            "num_layers": model.encoder_layers or model.layers,
            "d_kv": model.head_width,
            "d_ff": model.own_ffn_width,
            "feed_forward_proj": {ours: theirs for theirs, ours in _ACTIVATIONS.items()}[model.activation],
            "tie_word_embeddings": model.tie_embeddings,
        }

    def longest_context(self, config: Any) -> int:
        return getattr(config, "n_positions", 512)

    def defaults(self, config: Any) -> Settings:
        own = getattr(config, "pcformer_data", {})
        usual = {"data.prefix": PREFIX, "model.predictive.query": "state"}
        return usual | {f"data.{name}": str(own[name]) for name in _EXPORTED_DATA if name in own}

    def their_defaults(self, config: Config) -> Settings:
        return {"pcformer_data": {name: getattr(config.data, name) for name in _EXPORTED_DATA}}

    def check_use(self, config: Config) -> None:
        require(
            config.model.kind != "predictive" or config.model.predictive.query == "state",
            "A prediction in the query would spoil T5's cross-attention; set model.predictive.query to state.",
        )
        trained = [PREFIX.format(source="English", target=target) for target in TRAINED_TARGETS]
        if config.task == self.task and config.data.prefix == PREFIX and source_prefix(config.data) not in trained:
            warn(f"T5 learned to translate English into {', '.join(TRAINED_TARGETS)}; Flan-T5 knows a little more.")

    def links(self, config: Any) -> list[Link]:
        links = [Link("vocabulary.embedding", "shared"), Link("vocabulary.untied_output", "lm_head")]
        for stack, ffn_place in ("encoder", 1), ("decoder", 2):
            ours, theirs = f"{stack}.layers.{{}}", f"{stack}.block.{{}}.layer"
            attention, ffn = f"{theirs}.0.SelfAttention", f"{theirs}.{ffn_place}.DenseReluDense"
            links += [
                Link(f"{stack}.positions.relative", f"{attention.format(0)}.relative_attention_bias"),
                Link(f"{ours}.attention_norm", f"{theirs}.0.layer_norm"),
                Link(f"{ours}.attention.query_key_value", *(f"{attention}.{part}" for part in "qkv")),
                Link(f"{ours}.attention.output", f"{attention}.o"),
                Link(f"{ours}.ffn_norm", f"{theirs}.{ffn_place}.layer_norm"),
                Link(f"{ours}.ffn.up", *([f"{ffn}.wi_0", f"{ffn}.wi_1"] if config.is_gated_act else [f"{ffn}.wi"])),
                Link(f"{ours}.ffn.down", f"{ffn}.wo"),
                Link(f"{stack}.norm", f"{stack}.final_layer_norm"),
            ]
        ours, theirs = "decoder.layers.{}", "decoder.block.{}.layer.1"
        return [
            *links,
            Link(f"{ours}.cross_norm", f"{theirs}.layer_norm"),
            Link(f"{ours}.cross_attention.query", f"{theirs}.EncDecAttention.q"),
            Link(f"{ours}.cross_attention.key_value", *(f"{theirs}.EncDecAttention.{part}" for part in "kv")),
            Link(f"{ours}.cross_attention.output", f"{theirs}.EncDecAttention.o"),
        ]

    def read_weights(self, model: Any) -> Weights:
        return super().read_weights(_untied_if_unscaled(model))

    def write_weights(self, weights: Weights, model: Any, zero_biases: bool = False) -> None:
        super().write_weights(weights, _untied_if_unscaled(model), zero_biases)
        # Other libraries, and older versions of `transformers`, read this key alone.
        model.config.tie_word_embeddings = model.config.scale_decoder_outputs

    def read_tokenizer(self, theirs: Any, config: Any, generation: Settings) -> JsonTokenizer:
        from tokenizers import Regex, pre_tokenizers

        # The special tokens are pieces of the vocabulary too, so a text that spells out </s> would end there.
        backend, cut = theirs.backend_tokenizer, pre_tokenizers.Split(Regex(_START_OF_A_SPECIAL_TOKEN), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([backend.pre_tokenizer, cut])
        start = generation.get("decoder_start_token_id", getattr(config, "decoder_start_token_id", config.pad_token_id))
        return super().read_tokenizer(theirs, config, generation).with_special(start_id=start)

    def boundary_id(self, theirs: Any, config: Any) -> int | None:
        return theirs.eos_token_id


def _untied_if_unscaled(model: Any) -> Any:
    if not model.config.scale_decoder_outputs and model.lm_head.weight is model.shared.weight:
        model.lm_head.weight = nn.Parameter(model.shared.weight.detach().clone())
    return model
