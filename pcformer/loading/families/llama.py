"""Llama."""

from typing import Any, ClassVar

from pcformer.config import ModelConfig
from pcformer.loading.families.family import Family, Link, Settings


class Llama(Family):
    model_type = "llama"
    renamed = Family.renamed | {"kv_heads": "num_key_value_heads", "norm_eps": "rms_norm_eps", "bias": "attention_bias"}
    constants = Family.constants | {"activation": "swiglu", "norm": "rms", "positions": "rotary"}
    supported: ClassVar = {"hidden_act": ["silu", "swish"], "rope_interleaved": [False]}

    def settings(self, config: Any) -> Settings:
        rope = config.rope_parameters
        self.require("head_dim", config.head_dim, config.hidden_size // config.num_attention_heads)
        self.require("rope_scaling", rope["rope_type"], "default")
        self.require("partial_rotary_factor", rope.get("partial_rotary_factor", 1), 1)
        self.require("mlp_bias", config.mlp_bias, config.attention_bias)
        return super().settings(config) | {
            "ffn_ratio": config.intermediate_size / config.hidden_size,
            "rotary_base": float(rope["rope_theta"]),
        }

    def their_settings(self, model: ModelConfig) -> Settings:
        return super().their_settings(model) | {
            "intermediate_size": model.own_ffn_width,
            "mlp_bias": model.bias,
            "rope_parameters": {"rope_type": "default", "rope_theta": model.rotary_base},
        }

    def links(self, config: Any) -> list[Link]:
        ours, theirs = "decoder.layers.{}", "model.layers.{}"
        return [
            Link("vocabulary.embedding", "model.embed_tokens"),
            Link(f"{ours}.attention_norm", f"{theirs}.input_layernorm"),
            Link(f"{ours}.attention.query_key_value", *(f"{theirs}.self_attn.{part}_proj" for part in "qkv")),
            Link(f"{ours}.attention.output", f"{theirs}.self_attn.o_proj"),
            Link(f"{ours}.ffn_norm", f"{theirs}.post_attention_layernorm"),
            Link(f"{ours}.ffn.up", f"{theirs}.mlp.gate_proj", f"{theirs}.mlp.up_proj"),
            Link(f"{ours}.ffn.down", f"{theirs}.mlp.down_proj"),
            Link("decoder.norm", "model.norm"),
            Link("vocabulary.untied_output", "lm_head"),
        ]
