"""Our models behind the interface of `transformers`. Exported folders import these classes, so their names stay."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import (
    BaseModelOutput,
    CausalLMOutputWithPast,
    Seq2SeqLMOutput,
    SequenceClassifierOutput,
)

from pcformer.config import Config, load_config
from pcformer.config.reading import FORMAT_VERSION, read_as_version
from pcformer.data.batches import Batch
from pcformer.decoding.sampling import Stream
from pcformer.errors import require
from pcformer.model import Source
from pcformer.model.decoder import LayerClass, PredictiveDecoderLayer
from pcformer.model.state import DecoderState, real_positions
from pcformer.tasks import Task
from pcformer.tasks.classification import ClassificationTask, Classifier
from pcformer.tasks.language import LanguageTask
from pcformer.tasks.model import TokenModel
from pcformer.tasks.translation import TranslationTask
from pcformer.tasks.translation_model import TranslationModel


class PcformerConfig(PreTrainedConfig):
    model_type = "pcformer"

    settings: dict[str, Any] | None = None
    """The run's `task` and `model`, as in its config.yaml."""
    format_version: int = FORMAT_VERSION
    vocab_size: int = 0
    hidden_size: int = 0
    max_position_embeddings: int = 0

    def ours(self) -> Config:
        require(self.format_version <= FORMAT_VERSION, "A newer pcformer exported this model; upgrade pcformer.")
        return read_as_version(load_config(overrides=self.settings), self.format_version)


class Wrapper(PreTrainedModel):
    config_class = PcformerConfig
    base_model_prefix = "model"

    task_class: ClassVar[type[Task]]
    auto_class: ClassVar[str]
    layer: ClassVar[LayerClass] = PredictiveDecoderLayer
    model: Any

    def __init__(self, config: PcformerConfig) -> None:
        super().__init__(config)
        ours, dtype = config.ours(), torch.get_default_dtype()
        # `from_pretrained` would build it without values and maybe in half precision, which RoPE's tables cannot bear.
        torch.set_default_dtype(torch.float32)
        try:
            with torch.device("cpu"):
                self.model = self.build(ours)
        finally:
            torch.set_default_dtype(dtype)
        self.model.decoder.control_drift(ours.model.drift)
        self._constants = dict(self.named_non_persistent_buffers())
        self.post_init()

    def build(self, ours: Config) -> nn.Module:
        raise NotImplementedError

    def initialize_weights(self) -> None:
        """Our modules have done that. Loading empties the buffers that no file holds, so those are put back."""
        for name, constant in self._constants.items():
            self.get_buffer(name).copy_(constant)

    def get_input_embeddings(self) -> nn.Module:
        return self.model.vocabulary.embedding

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False


class _Rows:
    """Our models read rows that are padded on the right. `transformers` pads on either side."""

    def __init__(self, ids: Tensor, mask: Tensor | None) -> None:
        real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
        self._order = (~real).to(torch.uint8).argsort(dim=1, stable=True)
        self.ids, self.lengths = ids.gather(1, self._order), real.sum(1)

    def in_their_order(self, hidden: Tensor) -> Tensor:
        return hidden.take_along_dim(self._order.argsort(1)[..., None], 1)


class DecodingCache:
    """What `generate` carries from step to step: the KV cache, and each layer's predictions and memories."""

    is_compileable = is_croppable = False

    def __init__(self, state: Any, columns: int) -> None:
        self.state: Stream | DecoderState = state
        self.columns = columns

    def get_seq_length(self, layer: int = 0) -> int:
        return self.columns

    def reorder_cache(self, beams: Tensor) -> None:
        self.state.select(beams)


class PcformerForCausalLM(Wrapper, GenerationMixin):
    task_class, auto_class = LanguageTask, "AutoModelForCausalLM"

    def build(self, ours: Config) -> TokenModel:
        return TokenModel(ours, self.config.vocab_size, self.layer)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        cache: Any = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        **others: Any,
    ) -> CausalLMOutputWithPast:
        """With a cache, a row that fills the context goes on from its last half, as in `pcformer generate`."""
        _refuse(others)
        vocabulary, decoder = self.model.vocabulary, self.model.decoder
        if cache is not None:
            hidden = torch.stack([_after(cache.state, x) for x in vocabulary.embedding(input_ids).unbind(1)], 1)
            cache.columns += input_ids.shape[1]
        else:
            rows = _Rows(input_ids, attention_mask)
            x = vocabulary.embedding(rows.ids)
            cache = DecodingCache(Stream(decoder, x, rows.lengths), input_ids.shape[1]) if use_cache else None
            only_last = cache is not None and logits_to_keep == 1
            hidden = cache.state.hidden[:, None] if only_last else rows.in_their_order(decoder(x, rows.lengths).hidden)
        logits = vocabulary.logits(hidden[:, -logits_to_keep:])
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **others)
        return CausalLMOutputWithPast(loss=loss, logits=logits, cache=cache)


def _after(stream: Stream, x: Tensor) -> Tensor:
    stream.step(x)
    return stream.hidden


class PcformerForSequenceClassification(Wrapper):
    task_class, auto_class = ClassificationTask, "AutoModelForSequenceClassification"

    def build(self, ours: Config) -> Classifier:
        return Classifier(ours, self.config.vocab_size, len(self.config.id2label or ()), self.layer)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, **others: Any
    ) -> SequenceClassifierOutput:
        _refuse(others)
        rows = _Rows(input_ids, attention_mask)
        logits = self.model.logits(Batch(rows.ids, rows.lengths, rows.lengths))  # The targets are not read.
        return SequenceClassifierOutput(loss=None if labels is None else F.cross_entropy(logits, labels), logits=logits)


class _Encoder(nn.Module):
    def __init__(self, model: TranslationModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, **others: Any) -> BaseModelOutput:
        """Each row's states come first, whichever side was padded."""
        rows = _Rows(input_ids, attention_mask)
        return BaseModelOutput(last_hidden_state=self.model.encode(rows.ids, rows.lengths).states)


class PcformerForSeq2SeqLM(Wrapper, GenerationMixin):
    task_class, auto_class = TranslationTask, "AutoModelForSeq2SeqLM"

    def build(self, ours: Config) -> TranslationModel:
        return TranslationModel(ours, self.config.vocab_size, self.layer)

    def get_encoder(self, modality: str | None = None) -> nn.Module:
        return _Encoder(self.model)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        encoder_outputs: Any = None,
        cache: Any = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        **others: Any,
    ) -> Seq2SeqLMOutput:
        _refuse(others)
        vocabulary, decoder = self.model.vocabulary, self.model.decoder
        if decoder_input_ids is None:
            assert labels is not None, "Give decoder_input_ids or labels."
            decoder_input_ids = F.pad(labels[:, :-1].clamp(min=0), (1, 0), value=self.config.decoder_start_token_id)
        states = (encoder_outputs or self.get_encoder()(input_ids, attention_mask))[0]
        lengths = (torch.ones_like(states[..., 0]) if attention_mask is None else attention_mask).sum(1)
        source = Source(states, real_positions(lengths, states.shape[1])[:, None, None])
        if cache is None and use_cache:
            cache = DecodingCache(decoder.start(len(states), source), 0)
        if cache is not None:
            cache.columns += decoder_input_ids.shape[1]
        output = decoder(vocabulary.embedding(decoder_input_ids), state=cache and cache.state, source=source)
        logits = vocabulary.logits(output.hidden)
        loss = None if labels is None else F.cross_entropy(logits.mT, labels)
        return Seq2SeqLMOutput(loss=loss, logits=logits, cache=cache, encoder_last_hidden_state=states)


def _refuse(others: dict[str, Any]) -> None:
    for name in "inputs_embeds", "past_key_values", "output_attentions", "output_hidden_states":
        require(others.get(name) is None or others[name] is False, f"An exported pcformer model takes no {name}.")


WRAPPERS = PcformerForCausalLM, PcformerForSequenceClassification, PcformerForSeq2SeqLM
