"""Our tokenizers as objects of `transformers`, including each task's preprocessing."""

import re
from typing import Any

from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
from tokenizers import Regex, decoders, models, normalizers, processors
from tokenizers import Tokenizer as Backend
from transformers import PreTrainedTokenizerFast

from pcformer.data.sentences import spaced
from pcformer.data.tokenizer import SPACE_MARK, JsonTokenizer, SentencePieceTokenizer, Tokenizer
from pcformer.errors import UserError, require

_NEVER = -1000.0
"""The score of a piece such as </s>, which no text should encode to."""
_PROBE = "The  first line,\n\tand \ufb01ve more: Zo\u00eb's \u4e16\u754c \U0001f642 12.5% "


def probe_text(ours: Tokenizer) -> str:
    """A text on which two tokenizers are compared. The vocabulary's own pieces bring out any rule that was missed."""
    return _PROBE + ours.whole_characters(range(ours.vocab_size - 1, 0, -max(1, ours.vocab_size // 1000)))


def for_running_text(ours: Tokenizer) -> Any:
    """Encodes as `prompt_ids` does."""
    if isinstance(ours, JsonTokenizer):
        theirs = ours.for_transformers()
    elif isinstance(ours, SentencePieceTokenizer):
        theirs = _from_sentencepiece(ours)
    else:
        raise UserError(f"A {type(ours).__name__} has no form in transformers; export without --format.")
    if theirs.encode("a") != (ids := ours.prompt_ids("a")):  # Its template adds tokens that our models never read.
        _set_template(theirs, ours, "BOUNDARY $A" if ids != ours.encode("a") else "$A")
    theirs.pad_token = theirs.pad_token or theirs.convert_ids_to_tokens(ours.boundary_id)
    return theirs


def for_sentences(ours: Tokenizer, template: str, prefix: str = "") -> Any:
    """Puts one space before each word, as `spaced` does, and removes a `prefix` that the user has written out.

    In `template`, $A stands for the text, and BOUNDARY for the boundary token.
    """
    theirs = for_running_text(ours)
    backend = theirs.backend_tokenizer
    spacing = [normalizers.Replace(Regex(r"[\s\x1c-\x1f]+"), " "), normalizers.Strip(), normalizers.Prepend(" ")]
    if prefix:
        spacing.append(normalizers.Replace(Regex(rf"\A{re.escape(spaced(prefix))}(?= )"), ""))
    backend.normalizer = normalizers.Sequence([*spacing, *filter(None, [backend.normalizer])])
    unspacing = [decoders.Fuse(), decoders.Replace(Regex(r"\A +"), "")]
    if backend.decoder is not None:  # Without one, tokens are joined with spaces.
        backend.decoder = decoders.Sequence([backend.decoder, *unspacing])
    theirs.split_special_tokens = theirs.init_kwargs["split_special_tokens"] = True
    theirs.truncation_side = theirs.init_kwargs["truncation_side"] = "right"
    _set_template(theirs, ours, template)
    return theirs


def _set_template(theirs: Any, ours: Tokenizer, single: str) -> None:
    backend = theirs.backend_tokenizer
    boundary = {"id": "BOUNDARY", "ids": [ours.boundary_id], "tokens": [backend.id_to_token(ours.boundary_id)]}
    pair = f"{single} {single.replace('$A', '$B')}"
    backend.post_processor = processors.TemplateProcessing(single, pair, [boundary] if "BOUNDARY" in single else [])


def _from_sentencepiece(ours: SentencePieceTokenizer) -> Any:
    """The pieces are spelt with real spaces, so that a U+2581 in a text does not become a space."""
    proto = ModelProto.FromString(ours.model)
    backend, spec = Backend(_subword_model(proto)), proto.normalizer_spec
    steps: list[Any] = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    if spec.remove_extra_whitespaces:
        steps += [normalizers.Strip(), normalizers.Replace(Regex(" +"), " ")]
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(" "))
    backend.normalizer = normalizers.Sequence(steps)
    backend.decoder = decoders.Sequence(
        [decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=int(spec.add_dummy_prefix))]
    )
    backend.add_special_tokens([piece.piece for piece in proto.pieces if piece.type == piece.CONTROL])
    boundary = ours.token_name(ours.boundary_id)
    theirs = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=boundary, eos_token=boundary, split_special_tokens=True
    )
    _set_template(theirs, ours, "BOUNDARY $A")
    text = f"{probe_text(ours)} {boundary}"
    require(
        theirs.encode(text) == ours.prompt_ids(text),
        "This sentencepiece model has rules that a tokenizer.json would not follow; export without --format.",
    )
    if ours.special.chat_template:  # `apply_chat_template` renders a text, whose boundaries have to be read as such.
        theirs.chat_template = ours.special.chat_template
        theirs.split_special_tokens = theirs.init_kwargs["split_special_tokens"] = False
    return theirs


def _subword_model(proto: Any) -> models.Model:
    spec, texts = proto.trainer_spec, [piece.piece.replace(SPACE_MARK, " ") for piece in proto.pieces]
    scores = {text: piece.score for text, piece in zip(texts, proto.pieces, strict=True) if piece.type == piece.NORMAL}
    if spec.model_type == spec.UNIGRAM:
        return models.Unigram([(text, scores.get(text, _NEVER)) for text in texts], spec.unk_id, spec.byte_fallback)
    # sentencepiece merges whichever neighbours make the piece of the highest score.
    ids, ranked = {text: id_ for id_, text in enumerate(texts)}, sorted(scores, key=lambda text: -scores[text])
    halves = ((text[:cut], text[cut:]) for text in ranked for cut in range(1, len(text)))
    merges = [(left, right) for left, right in halves if left in ids and right in ids]
    return models.BPE(ids, merges, unk_token=texts[spec.unk_id], fuse_unk=True, byte_fallback=spec.byte_fallback)
