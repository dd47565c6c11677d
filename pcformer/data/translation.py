"""Sentence pairs: filtered and bucketed for training, and all of them for evaluation."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pcformer.config import Config, DataConfig
from pcformer.console import mention
from pcformer.data.batches import NO_PAIR, Batch, Buckets, LazyBatches, pad_rows, sorted_batches
from pcformer.data.corpus import ParallelCorpus
from pcformer.data.languages import LANGUAGES, language_code
from pcformer.data.module import CorpusData, Split
from pcformer.data.readers.parallel import Pair
from pcformer.data.tokenizer import Tokenizer
from pcformer.errors import require
from pcformer.model.vocabulary import IGNORE

Ids = Sequence[int] | np.ndarray


def source_prefix(config: DataConfig) -> str:
    """`data.prefix` with the languages' names filled in."""
    prefix = config.prefix
    for side, language in ("source", config.source), ("target", config.target):
        name = language.title() if language.title() in LANGUAGES.values() else LANGUAGES.get(language_code(language))
        require(
            name or f"{{{side}}}" not in prefix,
            f"data.prefix needs the name of the language {language}, and pcformer knows only {', '.join(LANGUAGES)}; "
            "write it out, as in --data.prefix 'translate English to Polish:'.",
        )
        prefix = prefix.replace(f"{{{side}}}", name or "")
    return prefix


class TranslationData(CorpusData[ParallelCorpus]):
    corpus_class = ParallelCorpus

    def __init__(self, config: Config, codec: Tokenizer | None = None) -> None:
        super().__init__(config, codec)
        self._pairs: dict[Split, list[Pair]] = {}
        self._evaluated: set[Split] = set()

    def pairs(self, split: Split) -> list[Pair]:
        """Every (source, target) as it stands in the files. They stay in memory, so validation needs no file again."""
        if split not in self._pairs:
            self._pairs[split] = list(self.corpus.text(split))
        return self._pairs[split]

    @cached_property
    def dropped(self) -> dict[str, np.ndarray]:
        """The training pairs that each filter drops. A pair counts under the first that applies."""
        lengths = self.corpus.tokens("train").lengths
        shorter, longer = lengths.min(1), lengths.max(1)
        empty = shorter == 1
        too_long = ~empty & (longer > self.config.model.context)
        uneven = ~empty & ~too_long & (longer > self.config.data.max_length_ratio * shorter)
        return {"dropped_empty": empty, "dropped_too_long": too_long, "dropped_ratio": uneven}

    @cached_property
    def buckets(self) -> Buckets:
        config, lengths = self.config, self.corpus.tokens("train").lengths
        kept = np.flatnonzero(~np.any(list(self.dropped.values()), axis=0))
        empty, too_long, uneven = (mask.sum() for mask in self.dropped.values())
        reasons = (
            f"{empty:,} with an empty side, {too_long:,} longer than model.context {config.model.context}, "
            f"{uneven:,} beyond data.max_length_ratio {config.data.max_length_ratio:g}"
        )
        require(len(kept), f"No training pair is left: {reasons}. Raise that setting, or check the data.")
        if len(kept) < len(lengths):
            mention(f"Dropped {len(lengths) - len(kept):,} of {len(lengths):,} training pairs: {reasons}.")
        return Buckets(kept, lengths[kept], config.train.batch_tokens, config.seed)

    def prepare(self) -> dict[str, Any]:
        return {
            "train_pairs": sum(len(bucket.pairs) for bucket in self.buckets.buckets),
            **{name: int(mask.sum()) for name, mask in self.dropped.items()},
            "valid_pairs": len(self.corpus.tokens("valid").lengths),
            "vocab_size": self.codec.vocab_size,
            "steps_per_pass": self.steps_per_epoch(),
            "batch_shapes": len(self.buckets.buckets),
            "padding": self.buckets.padding,
        }

    def steps_per_epoch(self) -> int:
        return len(self.buckets.batches)

    def training_rows(self, step: int) -> np.ndarray:
        """(rows, 3): a pair, and the sizes to which its source and target are padded."""
        bucket, pairs = self.buckets.batch(step)
        return np.column_stack(np.broadcast_arrays(pairs, bucket.source_size, bucket.target_size))

    def training_batch(self, rows: np.ndarray, rng: np.random.Generator) -> Batch:
        tokens = self.corpus.tokens("train")
        pairs = (((), ()) if pair == NO_PAIR else tokens[pair] for pair in rows[:, 0])
        return pair_batch(pairs, self.codec.start_id, self.config.model.context, *rows[0, 1:])

    def evaluation_batches(self, split: Split) -> Sequence[Batch]:
        tokens, context = self.corpus.tokens(split), self.config.model.context
        if split not in self._evaluated and (cut := np.count_nonzero(tokens.lengths.max(1) > context)):
            mention(f"{cut:,} of {len(tokens.lengths):,} pairs exceed model.context {context}; their loss ends there.")
        if split not in self._evaluated and (empty := np.count_nonzero(tokens.lengths.min(1) == 1)):
            mention(
                f"{empty:,} of {len(tokens.lengths):,} pairs to evaluate have an empty side, and count as they are."
            )
        self._evaluated.add(split)
        return LazyBatches(
            lambda pairs: pair_batch((tokens[pair] for pair in pairs), self.codec.start_id, context),
            sorted_batches(tokens.lengths.max(1).clip(max=context), self.evaluation_batch_tokens),
        )


def pair_batch(
    pairs: Iterable[tuple[Ids, Ids]], start_id: int, context: int, source_size: int = 1, target_size: int = 1
) -> Batch:
    """The decoder reads the start token and then the target. A side that is longer than the context is cut there."""
    sources, wanted = zip(*((source[:context], target[:context]) for source, target in pairs), strict=True)
    source, source_lengths = pad_rows(sources, size=source_size)
    targets, lengths = pad_rows(wanted, IGNORE, target_size)
    inputs = targets.roll(1, dims=1).clamp(min=0)
    inputs[:, 0] = start_id
    return Batch(inputs, targets, lengths, source, source_lengths)
