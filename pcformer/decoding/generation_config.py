"""The penalties and bans in a published model's generation_config.json, as `transformers` applies them."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from pcformer.data.tokenizer import Tokenizer
from pcformer.decoding.beam import Correction
from pcformer.errors import UserError, in_one_line, require_extra

LogitsProcessor = Callable[[Tensor, Tensor], Tensor]
"""Maps the ids so far, (B, T), and the next token's logits, (B, vocabulary), to new logits."""

PROCESSED = (
    *("sequence_bias", "repetition_penalty", "no_repeat_ngram_size", "bad_words_ids", "min_length", "min_new_tokens"),
    *("forced_bos_token_id", "exponential_decay_length_penalty", "suppress_tokens", "begin_suppress_tokens"),
)
"""The keys that `logits_processors` reads, in the order in which `transformers` applies them."""
_NEUTRAL = {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "min_length": 0, "min_new_tokens": 0}


def active_penalties(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings among `PROCESSED` that have an effect."""
    return {key: settings[key] for key in PROCESSED if settings.get(key) not in (None, [], _NEUTRAL.get(key))}


def logits_processors(
    tokenizer: Tokenizer, prompt_length: int, overrides: Mapping[str, Any] | None = None
) -> LogitsProcessor | None:
    """The processors as a single function, or None if there are none. `overrides` replace the model's own."""
    active = active_penalties({**tokenizer.special.generation, **(overrides or {})})
    if not active:
        return None
    require_extra("transformers", f"The generation setting {next(iter(active))}")
    from transformers import generation

    if "min_new_tokens" in active:
        active.pop("min_length", None)
    ends = sorted(tokenizer.stop_ids)
    begin = prompt_length + (prompt_length == 1 and "forced_bos_token_id" in active)
    builders: dict[str, Callable[[Any], Any]] = {
        "sequence_bias": generation.SequenceBiasLogitsProcessor,
        "repetition_penalty": lambda penalty: generation.RepetitionPenaltyLogitsProcessor(float(penalty)),
        "no_repeat_ngram_size": generation.NoRepeatNGramLogitsProcessor,
        "bad_words_ids": lambda words: generation.NoBadWordsLogitsProcessor(words, ends),
        "min_length": lambda length: generation.MinLengthLogitsProcessor(length, ends),
        "min_new_tokens": lambda count: generation.MinNewTokensLengthLogitsProcessor(prompt_length, count, ends),
        "forced_bos_token_id": generation.ForcedBOSTokenLogitsProcessor,
        "exponential_decay_length_penalty": lambda decay: generation.ExponentialDecayLengthPenalty(
            decay, ends, prompt_length
        ),
        "suppress_tokens": generation.SuppressTokensLogitsProcessor,
        "begin_suppress_tokens": lambda ids: generation.SuppressTokensAtBeginLogitsProcessor(ids, begin),
    }
    try:
        processors: Any = generation.LogitsProcessorList(builders[key](value) for key, value in active.items())
    except (TypeError, ValueError) as error:
        raise UserError(f"A generation setting is invalid: {in_one_line(error):.200}") from None
    # Some processors hold token ids on the CPU.
    return lambda ids, logits: processors(ids.cpu(), logits.cpu()).to(logits.device)


def with_penalties(tokenizer: Tokenizer, correct: Correction | None = None) -> Correction | None:
    """For beam search: `correct`, and then the model's own penalties."""
    if (process := logits_processors(tokenizer, prompt_length=1)) is None:
        return correct

    def penalised(logits: Tensor, hidden: Tensor, ids: Tensor, sentences: Tensor) -> Tensor:
        return process(ids, logits if correct is None else correct(logits, hidden, ids, sentences))

    return penalised
