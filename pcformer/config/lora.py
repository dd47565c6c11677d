"""Settings under `model.lora`."""

from dataclasses import dataclass

from pcformer.config import checks
from pcformer.errors import did_you_mean, require

ALL_LINEAR = "all-linear"

TARGETS = {
    "query": ("q_proj", "q"),
    "key": ("k_proj", "k"),
    "value": ("v_proj", "v"),
    "query_key_value": ("c_attn", "query_key_value"),
    "output": ("o_proj", "o", "c_proj", "dense"),
    "gate": ("gate_proj", "wi_0"),
    "up": ("up_proj", "wi_1", "wi", "c_fc", "dense_h_to_4h"),
    "down": ("down_proj", "wo", "c_proj", "dense_4h_to_h"),
}
"""Maps each projection of our layer to what Llama and Qwen, T5, GPT-2 and GPT-NeoX call it."""
TARGET_NAMES = list(dict.fromkeys(name for names in TARGETS.values() for name in names))


@dataclass(kw_only=True)
class LoraConfig:
    """LoRA: freeze `model.pretrained`, and train a low-rank update of its matrices."""

    rank: int | None = None
    """The rank of each update, peft's `r`. Setting it turns LoRA on, and makes the default `model.kind` the
    source's own, so that nothing else is added."""
    alpha: float = 16.0
    """Each update is scaled by alpha / rank, as by peft's `lora_alpha`."""
    dropout: float = 0.0
    """Dropout on the adapters' input, peft's `lora_dropout`."""
    targets: list[str] | str = ALL_LINEAR
    """The matrices to adapt, as in peft's `target_modules`: the model's own names for them, such as q_proj,v_proj,
    or all-linear for all in attention and the feed-forward network."""

    def __post_init__(self) -> None:
        checks.at_least(1, self, "model.lora.", "rank")
        checks.positive(self, "model.lora.", "alpha")
        checks.share_below_one(self, "model.lora.", "dropout")
        require(self.target_names, "model.lora.targets needs at least one name.")
        for name in self.target_names:
            require(
                name in TARGET_NAMES or self.adapts_all,
                f"model.lora.targets takes {ALL_LINEAR} alone, or matrices in attention and the feed-forward network, "
                f"and {name!r} is none.{did_you_mean(name, TARGET_NAMES)}",
            )

    @property
    def scale(self) -> float:
        return self.alpha / (self.rank or 1)

    @property
    def target_names(self) -> list[str]:
        return [name.strip() for name in self.targets.split(",")] if isinstance(self.targets, str) else self.targets

    @property
    def adapts_all(self) -> bool:
        return self.target_names == [ALL_LINEAR]

    def adapts(self, projection: str) -> bool:
        """`projection` is a key of `TARGETS`. By default queries, keys and values each get an adapter of their own."""
        if self.adapts_all:
            return projection != "query_key_value"
        return not set(self.target_names).isdisjoint(TARGETS[projection])
