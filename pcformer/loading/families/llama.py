"""Llama, up to version 3, and the Qwens, which differ from it in a few settings."""

from typing import Any, ClassVar

from pcformer.config import ModelConfig
from pcformer.loading.families.family import Link, ModelFamily, Settings


class Llama(ModelFamily):
    model_type = "llama"
    renamed = ModelFamily.renamed | {"kv_heads": "num_key_value_heads", "norm_eps": "rms_norm_eps"}
    constants = ModelFamily.constants | {"activation": "swiglu", "norm": "rms", "positions": "rotary"}
    supported: ClassVar = {"hidden_act": ["silu", "swish"], "rope_interleaved": [False]}

    def settings(self, config: Any) -> Settings:
        rotary, head_dim = self.rotary_settings(config), getattr(config, "head_dim", None)
        self.require("partial_rotary_factor", rotary["rotary_share"], 1)
        sizes = {
            "head_dim": None if head_dim == config.hidden_size / config.num_attention_heads else head_dim,
            "ffn_ratio": config.intermediate_size / config.hidden_size,
        }
        return super().settings(config) | sizes | rotary | self.biases(config)

    def biases(self, config: Any) -> Settings:
        self.require("mlp_bias", config.mlp_bias, config.attention_bias)
        return {"bias": config.attention_bias}

    def their_settings(self, model: ModelConfig) -> Settings:
        sizes = {"head_dim": model.head_width, "intermediate_size": model.own_ffn_width}
        biases = {"attention_bias": True, "mlp_bias": True} if model.bias else {}
        return super().their_settings(model) | sizes | biases | self.their_rotary_settings(model)

    def links(self, config: Any) -> list[Link]:
        ours, theirs = "decoder.layers.{}", "model.layers.{}"
        return [
            Link("vocabulary.embedding", "model.embed_tokens"),
            Link(f"{ours}.attention_norm", f"{theirs}.input_layernorm"),
            Link(f"{ours}.attention.query_key_value", *(f"{theirs}.self_attn.{part}_proj" for part in "qkv")),
            Link(f"{ours}.attention.query_norm", f"{theirs}.self_attn.q_norm"),
            Link(f"{ours}.attention.key_norm", f"{theirs}.self_attn.k_norm"),
            Link(f"{ours}.attention.output", f"{theirs}.self_attn.o_proj"),
            Link(f"{ours}.ffn_norm", f"{theirs}.post_attention_layernorm"),
            Link(f"{ours}.ffn.up", f"{theirs}.mlp.gate_proj", f"{theirs}.mlp.up_proj"),
            Link(f"{ours}.ffn.down", f"{theirs}.mlp.down_proj"),
            Link("decoder.norm", "model.norm"),
            Link("vocabulary.untied_output", "lm_head"),
        ]


class Qwen2(Llama):
    model_type = "qwen2"

    def biases(self, config: Any) -> Settings:
        return {"qkv_bias": True}


class Qwen3(Llama):
    model_type = "qwen3"
    constants = Llama.constants | {"qk_norm": True}

    def biases(self, config: Any) -> Settings:
        self.require("attention_bias", config.attention_bias, False)
        return {}
