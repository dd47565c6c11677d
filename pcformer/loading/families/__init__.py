"""The architectures that `transformers` publishes and our layer computes. A new one is a `ModelFamily`, listed here."""

from pcformer.loading.families.family import ModelFamily
from pcformer.loading.families.gpt2 import GPT2
from pcformer.loading.families.gpt_neox import GPTNeoX
from pcformer.loading.families.llama import Llama, Qwen2, Qwen3
from pcformer.loading.families.t5 import T5

FAMILIES: dict[str, ModelFamily] = {
    family.model_type: family for family in (GPT2(), GPTNeoX(), Llama(), Qwen2(), Qwen3(), T5())
}
