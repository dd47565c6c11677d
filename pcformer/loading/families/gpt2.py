"""GPT-2."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor

from pcformer.config import ModelConfig
from pcformer.loading.families.family import GELUS, THEIR_GELUS, Link, ModelFamily, Settings


class Transposed(Link):
    """GPT-2 stores its matrices as (in, out)."""

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return parts[0].t()

    def split(self, whole: Tensor, like: Sequence[Tensor]) -> Sequence[Tensor]:
        return [whole.t()]


class GPT2(ModelFamily):
    model_type, stores_transposed = "gpt2", True
    renamed = ModelFamily.renamed | {"norm_eps": "layer_norm_epsilon"}
    constants = ModelFamily.constants | {"norm": "layer", "bias": True, "positions": "learned"}
    supported: ClassVar = {
        "activation_function": list(GELUS),
        "scale_attn_weights": [True],
        "scale_attn_by_inverse_layer_idx": [False],
        "add_cross_attention": [False],
    }

    def settings(self, config: Any) -> Settings:
        return super().settings(config) | {
            "ffn_ratio": config.n_inner / config.n_embd if config.n_inner else 4.0,
            "activation": GELUS[config.activation_function],
        }

    def their_settings(self, model: ModelConfig) -> Settings:
        return super().their_settings(model) | {
            "n_inner": model.own_ffn_width,
            "activation_function": THEIR_GELUS.get(model.activation, model.activation),
        }

    def links(self, config: Any) -> list[Link]:
        ours, theirs = "decoder.layers.{}", "transformer.h.{}"
        return [
            Link("vocabulary.embedding", "transformer.wte"),
            Link("decoder.positions.table", "transformer.wpe"),
            Link(f"{ours}.attention_norm", f"{theirs}.ln_1"),
            Transposed(f"{ours}.attention.query_key_value", f"{theirs}.attn.c_attn"),
            Transposed(f"{ours}.attention.output", f"{theirs}.attn.c_proj"),
            Link(f"{ours}.ffn_norm", f"{theirs}.ln_2"),
            Transposed(f"{ours}.ffn.up", f"{theirs}.mlp.c_fc"),
            Transposed(f"{ours}.ffn.down", f"{theirs}.mlp.c_proj"),
            Link("decoder.norm", "transformer.ln_f"),
            Link("vocabulary.untied_output", "lm_head"),
        ]
