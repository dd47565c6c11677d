"""GPT-NeoX, the architecture of Pythia."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor

from pcformer.config import ModelConfig
from pcformer.loading.families.family import GELUS, THEIR_GELUS, Link, ModelFamily, Settings


class ByHead(Link):
    """GPT-NeoX keeps each head's query, key and value together. We keep all queries, then all keys, then all values."""

    def __init__(self, ours: str, theirs: str, heads: int) -> None:
        super().__init__(ours, theirs)
        self.heads = heads

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return parts[0].unflatten(0, (self.heads, 3, -1)).transpose(0, 1).flatten(0, 2)

    def split(self, whole: Tensor, like: Sequence[Tensor]) -> Sequence[Tensor]:
        return [self.in_their_order(whole)]

    def in_their_order(self, rows: Tensor) -> Tensor:
        return rows.unflatten(0, (3, self.heads, -1)).transpose(0, 1).flatten(0, 2)


class GPTNeoX(ModelFamily):
    model_type = "gpt_neox"
    renamed = ModelFamily.renamed | {"norm_eps": "layer_norm_eps", "parallel_ffn": "use_parallel_residual"}
    constants = ModelFamily.constants | {"norm": "layer", "bias": True, "positions": "rotary"}
    supported: ClassVar = {"hidden_act": list(GELUS), "attention_bias": [True]}

    def settings(self, config: Any) -> Settings:
        head_dim = config.hidden_size // config.num_attention_heads
        self.require("head_dim", getattr(config, "head_dim", None) or head_dim, head_dim)
        settings = super().settings(config) | self.rotary_settings(config)
        ffn_ratio = config.intermediate_size / config.hidden_size
        return settings | {"ffn_ratio": ffn_ratio, "activation": GELUS[config.hidden_act]}

    def their_settings(self, model: ModelConfig) -> Settings:
        settings = super().their_settings(model) | self.their_rotary_settings(model)
        settings["rope_parameters"]["partial_rotary_factor"] = model.rotary_share
        activation = THEIR_GELUS.get(model.activation, model.activation)
        return settings | {"intermediate_size": model.own_ffn_width, "hidden_act": activation}

    def links(self, config: Any) -> list[Link]:
        ours, theirs, heads = "decoder.layers.{}", "gpt_neox.layers.{}", config.num_attention_heads
        return [
            Link("vocabulary.embedding", "gpt_neox.embed_in"),
            Link(f"{ours}.attention_norm", f"{theirs}.input_layernorm"),
            ByHead(f"{ours}.attention.query_key_value", f"{theirs}.attention.query_key_value", heads),
            Link(f"{ours}.attention.output", f"{theirs}.attention.dense"),
            Link(f"{ours}.ffn_norm", f"{theirs}.post_attention_layernorm"),
            Link(f"{ours}.ffn.up", f"{theirs}.mlp.dense_h_to_4h"),
            Link(f"{ours}.ffn.down", f"{theirs}.mlp.dense_4h_to_h"),
            Link("decoder.norm", "gpt_neox.final_layer_norm"),
            Link("vocabulary.untied_output", "lm_head"),
        ]
