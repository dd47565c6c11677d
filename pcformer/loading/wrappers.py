"""Our models behind the interface of `transformers`. Exported folders import these classes, so their names stay."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import GenerationMixin, TokenizersBackend
from transformers.loss.loss_utils import ForSequenceClassificationLoss
from transformers.modeling_outputs import (
    BaseModelOutput,
    CausalLMOutputWithPast,
    Seq2SeqLMOutput,
    SequenceClassifierOutput,
)
from transformers.utils import logging

from pcformer.config import Config
from pcformer.data.batches import Batch, pad_rows
from pcformer.data.known_words import KnownWords
from pcformer.data.typos import Speller
from pcformer.decoding.session import Session, TextSession
from pcformer.errors import UserError, require
from pcformer.loading.wrapper_base import PcformerConfig, Wrapper
from pcformer.model import Decoder, Source
from pcformer.model.state import real_positions
from pcformer.tasks.classification import ClassificationTask, Classifier
from pcformer.tasks.language import LanguageTask
from pcformer.tasks.model import TokenModel
from pcformer.tasks.translation import TranslationTask
from pcformer.tasks.translation_model import TranslationModel

__all__ = [
    "WRAPPERS",
    "PcformerConfig",
    "PcformerForCausalLM",
    "PcformerForSeq2SeqLM",
    "PcformerForSequenceClassification",
    "SpellingTokenizer",
]

logger = logging.get_logger("transformers.pcformer")
_UNSUPPORTED = "output_attentions", "output_hidden_states", "decoder_inputs_embeds", "decoder_position_ids", "head_mask"


def _standard_forward(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Adds autocast, `return_dict` and the older name of `cache`."""

    @wraps(forward)
    def wrapped(self: Wrapper, *arguments: Any, return_dict: bool | None = None, **options: Any) -> Any:
        if (cache := options.pop("past_key_values", None)) is not None:
            options["cache"] = cache
        with self.autocast():
            output = forward(self, *arguments, **options)
        return output if (self.config.return_dict if return_dict is None else return_dict) else output.to_tuple()

    return wrapped


def _refuse(others: dict[str, Any]) -> None:
    """Ignoring one of these arguments would silently give a wrong result."""
    for name in _UNSUPPORTED:
        require(others.get(name) is None or others[name] is False, f"An exported pcformer model takes no {name}.")


class _Rows:
    """Our models read one right-padded sequence in each row.

    `transformers` pads on either side, and packs several sequences into a row by restarting `position_ids`.
    """

    def __init__(
        self, x: Tensor, mask: Tensor | None, position_ids: Tensor | None = None, ids: Tensor | None = None
    ) -> None:
        require(mask is None or mask.shape == x.shape[:2], "attention_mask must have the shape (batch, tokens).")
        real = x.new_ones(x.shape[:2], dtype=torch.bool) if mask is None else mask.bool()
        order = (~real).to(torch.uint8).argsort(dim=1, stable=True)
        real, columns = real.gather(1, order), torch.arange(x.shape[1], device=x.device).expand_as(order)
        positions = columns if position_ids is None else position_ids.expand_as(order).gather(1, order)
        starts = F.pad((positions.diff() != 1) & real[:, 1:], (1, 0), value=True)
        sequences = starts.flatten().cumsum(0).view_as(starts) - 1
        offsets = columns - (columns * starts).cummax(1).values
        self.lengths = sequences[real].bincount(minlength=int(starts.sum()))
        self.start_at_zero = not positions[starts & real].any()
        self._places = sequences.gather(1, order.argsort(1)), offsets.gather(1, order.argsort(1))
        self.x = x.new_zeros(len(self.lengths), int(offsets.max()) + 1, x.shape[-1]).index_put(self._places, x)
        self.ids = None if ids is None else ids.new_zeros(self.x.shape[:2]).index_put(self._places, ids)
        self.packed = len(self.x) > len(x)

    def in_their_order(self, hidden: Tensor) -> Tensor:
        return hidden[self._places]


def _decode(decoder: Decoder, rows: _Rows, keep_states: bool | None) -> tuple[Any, tuple[Tensor, ...] | None]:
    """The decoder's output and, with `keep_states`, the `hidden_states` in the caller's layout."""
    config = decoder.config
    require(
        rows.start_at_zero or config.positions not in ("learned", "sinusoidal"),
        "This model has absolute positions, so the position_ids of each sequence must start at 0.",
    )
    carried = config.carry > 1 and rows.x.shape[1] > config.context
    with _layer_outputs(decoder.layers[:-1] if keep_states else []) as outputs:
        output = (decoder.in_windows if carried else decoder)(rows.x, rows.lengths, ids=rows.ids)
    states = rows.x, *(torch.cat(windows, 1) for windows in outputs), output.hidden
    return output, tuple(map(rows.in_their_order, states)) if keep_states else None


@contextmanager
def _layer_outputs(layers: Any) -> Iterator[list[list[Tensor]]]:
    outputs: list[list[Tensor]] = [[] for _ in layers]
    with ExitStack() as hooks:
        for layer, calls in zip(layers, outputs, strict=True):
            hooks.enter_context(layer.register_forward_hook(lambda _, __, out, calls=calls: calls.append(out[0])))
        yield outputs


class DecodingCache:
    """What `generate` carries from step to step: the KV cache, and each layer's predictions and memories."""

    is_compileable = is_croppable = False

    def __init__(self, state: Any, columns: int) -> None:
        self.state, self.columns = state, columns

    def get_seq_length(self, layer: int = 0) -> int:
        return self.columns

    def reorder_cache(self, beams: Tensor) -> None:
        self.state.select(beams)


def _own_cache(cache: Any) -> DecodingCache | None:
    """An empty cache of `transformers` counts as none."""
    if cache is None or isinstance(cache, DecodingCache):
        return cache
    require(not cache.get_seq_length(), "An exported pcformer model continues only a cache that it has returned.")
    return None


class PcformerForCausalLM(Wrapper, GenerationMixin):
    task_class, auto_class = LanguageTask, "AutoModelForCausalLM"

    def build(self, ours: Config) -> TokenModel:
        return TokenModel(ours, self.config.vocab_size, self.layer)

    @_standard_forward
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cache: Any = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        output_hidden_states: bool | None = None,
        **others: Any,
    ) -> CausalLMOutputWithPast:
        """With a cache, a row that fills the context goes on from its last half, as in `pcformer generate`."""
        _refuse(others)
        packed = others.get("cu_seq_lens_q") is not None or others.get("seq_idx") is not None
        require(position_ids is not None or not packed, "Packed sequences need position_ids.")
        x, decoder, states = self.embed(input_ids, inputs_embeds), self.model.decoder, None
        needs_ids = decoder.config.needs_ids
        if (inputs := input_ids if needs_ids else x) is None:
            raise UserError("This model looks up its tokens in tables; give input_ids.")
        use_cache, cache = use_cache or cache is not None, _own_cache(cache)
        keep_states = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        if cache is not None:
            require(not keep_states, "output_hidden_states needs use_cache=False.")
            unpadded = attention_mask is None or attention_mask[:, -x.shape[1] :].all()
            require(unpadded, "The tokens that continue a cache must have no padding.")
            steps = []
            for column in inputs.unbind(1):
                cache.state.step(column)
                steps.append(cache.state.hidden)
            hidden = torch.stack(steps, 1)
            cache.columns += x.shape[1]
        else:
            rows = _Rows(x, attention_mask, position_ids, input_ids)
            if use_cache and not rows.packed:
                session = TextSession(decoder, self.model.vocabulary) if needs_ids else Session(decoder)
                cache = DecodingCache(session, x.shape[1])
                cache.state.prefill(rows.ids if needs_ids else rows.x, rows.lengths)
            if cache is not None and isinstance(logits_to_keep, int) and logits_to_keep == 1 and not keep_states:
                hidden = cache.state.hidden[:, None]
            else:
                output, states = _decode(decoder, rows, keep_states)
                hidden = rows.in_their_order(output.hidden)
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.model.vocabulary.logits(hidden[:, kept])
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **others)
        return CausalLMOutputWithPast(loss=loss, logits=logits, cache=cache, hidden_states=states)


class PcformerForSequenceClassification(Wrapper):
    task_class, auto_class = ClassificationTask, "AutoModelForSequenceClassification"
    accepts_loss_kwargs = False  # Or `Trainer` would not divide the loss by its accumulation steps.

    def build(self, ours: Config) -> Classifier:
        return Classifier(ours, self.config.vocab_size, len(self.config.id2label or ()), self.layer)

    @_standard_forward
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        output_hidden_states: bool | None = None,
        **others: Any,
    ) -> SequenceClassifierOutput:
        _refuse(others)
        if input_ids is not None and position_ids is None and input_ids.shape[1] > self.config.max_position_embeddings:
            input_ids, attention_mask = self._truncated(input_ids, attention_mask)
        rows = _Rows(self.embed(input_ids, inputs_embeds), attention_mask, position_ids, input_ids)
        require(not rows.packed, "A classifier reads one text in each row, but position_ids pack several.")
        output, states = _decode(self.model.decoder, rows, output_hidden_states)
        # Of the batch, only the shape of the inputs and the lengths are read.
        logits = self.model.read_out(output, Batch(rows.x[..., 0], rows.lengths, rows.lengths))
        loss = None if labels is None else ForSequenceClassificationLoss(labels, logits, self.config)
        return SequenceClassifierOutput(loss=loss, logits=logits, hidden_states=states)

    def _truncated(self, ids: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Cut each row to the context, as pcformer does. The model has never seen a longer text."""
        context = self.config.max_position_embeddings
        real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
        rows = [row[kept].tolist() for row, kept in zip(ids, real, strict=True)]
        for row in rows:
            if len(row) > context:
                logger.warning_once(f"Texts of over {context} tokens are cut there, as they were in training.")
            if self.config.bos_token_id in row[1:]:  # Of a pair, the longer text is cut first.
                second = row.index(self.config.bos_token_id, 1)
                del row[max(context - len(row) + second, context // 2) : second]
        cut, lengths = pad_rows(row[:context] for row in rows)
        return cut.to(ids.device), real_positions(lengths, cut.shape[1]).to(ids.device)


class SpellingTokenizer(TokenizersBackend):
    """Corrects typos before it tokenizes, as `model.defence.spelling` or `known_words` does."""

    @cached_property
    def _speller(self) -> Speller:
        return (KnownWords if self.init_kwargs.get("only_known") else Speller)(self.init_kwargs["known_words"])

    def _encode_plus(self, text: Any, text_pair: Any = None, **options: Any) -> Any:  # type: ignore[override]
        return super()._encode_plus(self._corrected(text), self._corrected(text_pair), **options)

    def _corrected(self, texts: Any) -> Any:
        if isinstance(texts, str):
            return " ".join(self._speller.correct(texts.split()))
        return None if texts is None else type(texts)(map(self._corrected, texts))


class _Encoder(nn.Module):
    def __init__(self, wrapper: Wrapper) -> None:
        super().__init__()
        self.encoder, self._wrapper = wrapper.model.encoder, [wrapper]  # In a list, so that it is no submodule.

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **others: Any,
    ) -> BaseModelOutput:
        """Each row's states come first, whichever side was padded, and start with those of the prefix."""
        [wrapper] = self._wrapper
        with wrapper.autocast():
            rows = _Rows(wrapper.embed(input_ids, inputs_embeds), attention_mask)
            return BaseModelOutput(last_hidden_state=wrapper.model.encode_vectors(rows.x, rows.lengths).states)


class PcformerForSeq2SeqLM(Wrapper, GenerationMixin):
    task_class, auto_class = TranslationTask, "AutoModelForSeq2SeqLM"
    accepts_loss_kwargs = False

    def build(self, ours: Config) -> TranslationModel:
        return TranslationModel(ours, self.config.vocab_size, self.layer, self.config.prefix_ids or ())

    def get_encoder(self, modality: str | None = None) -> nn.Module:
        return _Encoder(self)

    def prepare_decoder_input_ids_from_labels(self, labels: Tensor) -> Tensor:
        return F.pad(labels[:, :-1].clamp(min=0), (1, 0), value=self.config.decoder_start_token_id)

    @_standard_forward
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        encoder_outputs: Any = None,
        cache: Any = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        inputs_embeds: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        **others: Any,
    ) -> Seq2SeqLMOutput:
        _refuse(others)
        require(
            decoder_attention_mask is None or (decoder_attention_mask.long().diff() <= 0).all(),
            "The decoder's inputs must be padded on the right.",
        )
        if decoder_input_ids is None:
            if labels is None:
                raise UserError("Give decoder_input_ids or labels.")
            decoder_input_ids = self.prepare_decoder_input_ids_from_labels(labels)
        states = (encoder_outputs or self.get_encoder()(input_ids, attention_mask, inputs_embeds))[0]
        lengths = torch.full((len(states),), states.shape[1], device=states.device)
        if attention_mask is not None:
            lengths = attention_mask.sum(1) + len(self.model.prefix)
        source = Source(states, real_positions(lengths, states.shape[1])[:, None, None])
        use_cache, cache, decoder = use_cache or cache is not None, _own_cache(cache), self.model.decoder
        if cache is None and use_cache:
            cache = DecodingCache(decoder.start(len(states), source), 0)
        if cache is not None:
            cache.columns += decoder_input_ids.shape[1]
        output = decoder(
            self.embed(decoder_input_ids), state=cache and cache.state, source=source, ids=decoder_input_ids
        )
        logits = self.model.vocabulary.logits(output.hidden)
        loss = None if labels is None else F.cross_entropy(logits.mT, labels)
        return Seq2SeqLMOutput(loss=loss, logits=logits, cache=cache, encoder_last_hidden_state=states)


WRAPPERS = PcformerForCausalLM, PcformerForSequenceClassification, PcformerForSeq2SeqLM
