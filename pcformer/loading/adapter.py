"""A PEFT adapter in a folder. peft reads it and merges it into its base, and an adapter never applies in part."""

import re
import warnings
from collections.abc import Collection
from dataclasses import fields
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from pcformer.errors import require, require_extra
from pcformer.loading.adapter_config import AdapterConfig
from pcformer.loading.hub_cache import ADAPTER_FILE

ADAPTER_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"
"""A .bin file is read with weights_only."""

_VOCABULARY_LAYER = re.compile(r"\.(embed_tokens|embed_in|wte|shared|word_embeddings|lm_head|embed_out)\.")
_CLASS_HEAD = re.compile(r"^base_model\.model\.(score|classifier|classification_head)\.(\w+\.)?weight$")
_AUTO_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "FEATURE_EXTRACTION": "AutoModel",
}
_PROBE_TOKENS = 12
_TOLERANCE = 5e-3


class Adapter(AdapterConfig):
    @cached_property
    def peft_config(self) -> Any:
        require_extra("peft", f"{self.name} holds a PEFT adapter, which")
        from peft import PEFT_TYPE_TO_CONFIG_MAPPING, PeftConfig

        kind, settings = str(self.settings.get("peft_type")), self.settings
        classes = {known.value: config_class for known, config_class in PEFT_TYPE_TO_CONFIG_MAPPING.items()}
        require(kind in classes, f"{self.name} is an adapter of type {kind:.40}, unknown to peft.")
        known = {field.name for field in fields(classes[kind])}
        unknown = sorted(key for key, value in settings.items() if value and key not in known)
        require(not unknown, f"The adapter {self.name} sets {', '.join(unknown):.100}, which peft ignores; upgrade it.")
        require(not settings.get("megatron_config"), f"The adapter {self.name} needs code of Megatron's, never run.")
        config = PeftConfig.from_peft_type(**{key: value for key, value in settings.items() if key in known})
        require(
            not (config.is_prompt_learning or config.is_adaption_prompt),
            f"The adapter {self.name} is a learned prompt ({kind}). pcformer applies only adapters that merge into "
            "the weights, such as LoRA.",
        )
        return config

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        self.peft_config  # noqa: B018 (It may refuse the adapter.)
        from peft import load_peft_weights

        present = any((self.folder / file).is_file() for file in ADAPTER_WEIGHTS)
        require(present, f"{self.name} has an {ADAPTER_FILE}, but no {ADAPTER_WEIGHTS[0]}.")
        return {name: tensor.shape for name, tensor in load_peft_weights(str(self.folder), "cpu").items()}

    def adjust(self, config: Any) -> None:
        """Change the base's configuration in place, where the adapter brings a vocabulary or classes of its own."""
        own = {name: shape for name, shape in self.shapes.items() if _VOCABULARY_LAYER.search(name)}
        if own:  # The adapter may change one of the two layers and not the other.
            config.tie_word_embeddings = False
        if rows := [shape[0] for name, shape in own.items() if name.endswith(".weight") and ".lora_" not in name]:
            config.vocab_size = max(rows)
        classes = [shape[0] for name, shape in self.shapes.items() if _CLASS_HEAD.search(name)]
        if classes and min(classes) != config.num_labels:
            config.num_labels = min(classes)

    def check_use(self, auto_class: str) -> None:
        task = self.settings.get("task_type")
        require(
            not task or _AUTO_CLASSES.get(task) == auto_class,
            f"{self.name} is an adapter for the task {task!s:.40}, and an {auto_class} is needed here.",
        )

    @torch.no_grad()
    def merge_into(self, model: Any, vocab_size: int, lacking: Collection[str]) -> tuple[Any, list[str]]:
        """The merged model, and the weights that are missing from both the base (`lacking`) and the adapter."""
        from peft import PeftModel

        _mark_as_unset(model, vocab_size, lacking)
        with warnings.catch_warnings(action="ignore"):  # peft's advice is about training and saving.
            options = {"config": self.peft_config, "torch_device": "cpu", "strict_adapter_check": "error"}
            adapted = PeftModel.from_pretrained(model, self.folder, **options).eval()
            expected = _outputs(model)
            if any(map(_VOCABULARY_LAYER.search, self.shapes)):
                _untie(model)
            merged = adapted.merge_and_unload()
        missing = [name for name, weight in merged.named_parameters() if weight.isnan().any()]
        difference = (_outputs(merged) - expected).abs().max()
        require(
            missing or difference <= _TOLERANCE * expected.abs().max(),
            f"Merging the adapter {self.name} into its base changes its outputs by {difference:.3g}, so pcformer "
            "cannot apply it.",
        )
        return merged, missing


def _mark_as_unset(model: Any, vocab_size: int, lacking: Collection[str]) -> None:
    """Fill what the base lacks with NaN, which stays there unless the adapter supplies it."""
    for name, weight in model.named_parameters():
        if name in lacking and ".pooler." not in f".{name}":  # BERT's pooler is often absent, and then unused.
            weight.fill_(torch.nan)
    if vocab_size != (rows := model.config.vocab_size):
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
        for layer in filter(None, [model.get_input_embeddings(), model.get_output_embeddings()]):
            layer.weight[rows:] = torch.nan


def _untie(model: Any) -> None:
    """Merging into a tied matrix would change the embedding and the output layer at once."""
    for part in [] if (head := model.get_output_embeddings()) is None else head.modules():
        if isinstance(part, nn.Linear):
            part.weight = nn.Parameter(part.weight.clone())


def _outputs(model: Any) -> Tensor:
    """For a few random tokens. An encoder-decoder classifier reads the last of them, which must be an end token."""
    ids = torch.randint(model.config.vocab_size, (1, _PROBE_TOKENS), generator=torch.Generator().manual_seed(0))
    if not model.config.is_encoder_decoder:
        return model(input_ids=ids)[0]
    ids[0, -1] = model.config.eos_token_id
    return model(input_ids=ids, decoder_input_ids=ids)[0]
