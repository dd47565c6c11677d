"""What our models share as a `PreTrainedModel`: loading, saving, precision and the embedding table."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from pcformer.config import Config, load_config
from pcformer.config.reading import FORMAT_VERSION, read_as_version
from pcformer.console import warn
from pcformer.data.classification import LabelledCodec
from pcformer.data.tokenizer import JSON_FILE, JsonTokenizer
from pcformer.errors import UserError, require
from pcformer.kernels.matmul import full_precision
from pcformer.loading.run import OWN_CODEC, tokenizer_of
from pcformer.loading.tokenizer_export import for_running_text
from pcformer.model.custom import layer_name
from pcformer.model.decoder import LayerClass, PredictiveDecoderLayer, Stack
from pcformer.model.vocabulary import TokenEmbedding
from pcformer.runs.files import write_text
from pcformer.runs.folder import RunFolder
from pcformer.runs.weights import save_weights
from pcformer.tasks import Task

_HALF = torch.bfloat16, torch.float16
_HUB_OPTIONS = "revision", "token", "cache_dir", "local_files_only"


class PcformerConfig(PreTrainedConfig):
    model_type = "pcformer"
    keys_to_ignore_at_inference: ClassVar = ["cache", "encoder_last_hidden_state"]

    settings: dict[str, Any] | None = None
    """The run's `task` and `model`, as in its config.yaml."""
    format_version: int = FORMAT_VERSION
    vocab_size: int = 0
    hidden_size: int = 0
    max_position_embeddings: int = 0
    prefix_ids: list[int] | None = None
    """The tokens of `data.prefix`, which a translator reads before each source."""

    def ours(self) -> Config:
        require(self.format_version <= FORMAT_VERSION, "A newer pcformer exported this model; upgrade pcformer.")
        return read_as_version(load_config(overrides=self.settings), self.format_version)


class Wrapper(PreTrainedModel):
    config_class = PcformerConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _is_stateful = True  # The layers' memories cannot be rolled back, as assisted generation would need.

    task_class: ClassVar[type[Task]]
    auto_class: ClassVar[str]
    layer: ClassVar[LayerClass] = PredictiveDecoderLayer
    model: Any

    def __init__(self, config: PcformerConfig) -> None:
        super().__init__(config)
        self.model = self._new_model()
        self._constants = dict(self.named_non_persistent_buffers())
        self._run_files: tuple[str, Any] | None = None
        """The text of config.yaml, and the codec. `save_pretrained` writes them again, so that pcformer opens it."""
        for tensor in chain(self.parameters(), self.buffers()):
            tensor._is_hf_initialized = True  # type: ignore[attr-defined]
        self.register_load_state_dict_pre_hook(_accept_our_names)
        self.post_init()

    def build(self, ours: Config) -> nn.Module:
        raise NotImplementedError

    def _new_model(self) -> Any:
        """Build in float32 on the CPU. The meta device or half precision would spoil RoPE's tables."""
        ours, dtype = self.config.ours(), torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)
        try:
            with torch.device("cpu"):
                model: Any = self.build(ours)
        finally:
            torch.set_default_dtype(dtype)
        model.decoder.control_drift(ours.model.drift)
        return model

    @torch.no_grad()
    def initialize_weights(self) -> None:
        """Fill the tensors that the file lacks: non-persistent buffers, and a new head for other classes."""
        for name, constant in self._constants.items():
            self.get_buffer(name).copy_(constant)
        stored = self.model.state_dict(keep_vars=True)
        if missing := [name for name, tensor in stored.items() if not getattr(tensor, "_is_hf_initialized", False)]:
            initial = self._new_model().state_dict()
            for name in missing:
                stored[name].copy_(initial[name])

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *arguments: Any, **options: Any) -> Any:
        loaded = super().from_pretrained(pretrained_model_name_or_path, *arguments, **options)
        wrapper = loaded[0] if isinstance(loaded, tuple) else loaded
        if pretrained_model_name_or_path is not None:
            with suppress(UserError, OSError):  # `transformers` itself needs none of them.
                wrapper._run_files = cls._read_run_files(str(pretrained_model_name_or_path), options)
        if wrapper.config.dtype is not None:
            wrapper.to(wrapper.config.dtype)
        return loaded

    @classmethod
    def _read_run_files(cls, name: str, options: dict[str, Any]) -> tuple[str, Any]:
        if not Path(name).is_dir():
            hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
            name = snapshot_download(name, allow_patterns=["*config.yaml", "*tokenizer.*"], **hub)
        folder = RunFolder(Path(name, options.get("subfolder") or ""))
        own = folder.path / OWN_CODEC
        codec = cls.task_class.load_codec(own if own.is_dir() else folder.path)
        return folder.config.read_text(encoding="utf-8"), codec

    def save_pretrained(self, save_directory: Any, is_main_process: bool = True, **options: Any) -> None:  # type: ignore[override]
        """Also writes what pcformer needs to open the folder."""
        super().save_pretrained(save_directory, is_main_process, **options)
        folder = RunFolder(save_directory)
        exclusive_classes = self.config.problem_type in (None, "single_label_classification")
        wrote_one_file = self.should_save_on_this_rank(is_main_process) and folder.weights.is_file()
        if self._run_files and exclusive_classes and wrote_one_file:
            self._write_run_files(folder, *self._run_files)

    def _write_run_files(self, folder: RunFolder, config: str, codec: Any) -> None:
        if folder.config.exists() and b"format_version:" not in folder.config.read_bytes():
            warn(f"{folder.config} is another program's, so pcformer will not open this folder; save to a new one.")
            return
        weights = {name.removeprefix("model."): tensor for name, tensor in load_file(folder.weights).items()}
        save_weights(folder, weights, layer_name(self.layer))
        write_text(folder.config, config)
        tokenizer, place = tokenizer_of(codec), folder.path / OWN_CODEC
        assert tokenizer is not None
        for path in place.glob("tokenizer.*"):
            path.unlink()
        with suppress(OSError):
            place.rmdir()
        if tokenizer.vocab_size != self.config.vocab_size or tokenizer.special.embedding_rows:
            # After `resize_token_embeddings`, only the user's tokenizer knows the new tokens. So pcformer reads the
            # tokenizer.json that they save beside the model. Until they have, it holds the old tokens.
            place, path = folder.path, folder.path / JSON_FILE
            old = for_running_text(tokenizer).backend_tokenizer.to_str()
            definition = path.read_text(encoding="utf-8") if path.is_file() else old
            special = replace(tokenizer.special, embedding_rows=self.config.vocab_size)
            tokenizer = JsonTokenizer(definition, tokenizer.boundary_id, special)
        if isinstance(codec, LabelledCodec):
            labels = [str(label) for _, label in sorted((self.config.id2label or {}).items())]
            replace(codec, tokenizer=tokenizer, labels=labels).save(place)
        else:
            tokenizer.save(place)

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    @property
    def gradient_checkpointing(self) -> bool:
        return self.model.decoder.recompute_layers

    @gradient_checkpointing.setter
    def gradient_checkpointing(self, enable: bool) -> None:
        for stack in self.model.modules():
            if isinstance(stack, Stack):
                stack.recompute_layers = enable

    def get_input_embeddings(self) -> nn.Module:
        return self.model.vocabulary.embedding

    def set_input_embeddings(self, value: nn.Module) -> None:
        _take_weight(self.model.vocabulary.embedding, value)

    def get_output_embeddings(self) -> nn.Module | None:
        """An embedding table, which is the input's if the two are tied. A classifier has none."""
        vocabulary = self.model.vocabulary
        return vocabulary.untied_output or vocabulary.embedding if self.can_generate() else None

    def set_output_embeddings(self, new_embeddings: nn.Module) -> None:
        vocabulary = self.model.vocabulary
        if vocabulary.untied_output is not None:
            _take_weight(vocabulary.untied_output, new_embeddings)
        require(new_embeddings.weight is vocabulary.output_weight, "The embeddings are tied; set the input's instead.")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Only the matrices take half precision. Norms, gates and RoPE's tables stay in float32, as in training."""
        if fn(torch.empty(0, dtype=torch.float32, device=self.device)).dtype not in _HALF:
            return super()._apply(fn, recurse)
        matrices = [module.weight for module in self.modules() if isinstance(module, nn.Linear | TokenEmbedding)]
        halved = {id(tensor) for weight in matrices for tensor in (weight, weight.grad)}
        return super()._apply(lambda old: fn(old) if id(old) in halved else old.to(fn(old).device), recurse)

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.dtype) if self.dtype in _HALF else nullcontext()

    def embed(self, input_ids: Tensor | None, inputs_embeds: Tensor | None = None) -> Tensor:
        """(B, T, D), in full precision, as the residual stream is."""
        require((input_ids is None) != (inputs_embeds is None), "Give either input_ids or inputs_embeds.")
        return full_precision(self.model.vocabulary.embedding(input_ids) if inputs_embeds is None else inputs_embeds)


def _take_weight(table: TokenEmbedding, other: Any) -> None:
    """Our table stays, since it knows the embedding's scale."""
    table.weight, table.num_embeddings = other.weight, len(other.weight)


def _accept_our_names(wrapper: Wrapper, weights: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """A saved file has pcformer's names for the weights, and `Trainer` resumes from it with `load_state_dict`."""
    for name in wrapper.model.state_dict():
        if prefix + name in weights:
            weights[f"{prefix}model.{name}"] = weights.pop(prefix + name)
