"""A language model's data: running text, cut into windows, or conversations, one in each row."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from pcformer.config import Config
from pcformer.data.batches import NO_PAIR, Batch, Buckets, LazyBatches, pad_rows, shuffled
from pcformer.data.conversation_rows import ConversationRows
from pcformer.data.conversations import ConversationCorpus
from pcformer.data.corpus import TextCorpus
from pcformer.data.module import CorpusData, Split
from pcformer.data.tokenizer import Tokenizer
from pcformer.errors import require
from pcformer.model.vocabulary import IGNORE

CONVERSATION_PADDING = 0.02


class RunningTextData(CorpusData[TextCorpus]):
    corpus_class = TextCorpus

    @property
    def row_length(self) -> int:
        """A row holds all the windows through which a layer's memory is carried."""
        return self.config.model.context * self.config.model.carry

    @cached_property
    def training_ids(self) -> np.ndarray:
        ids, model = self.corpus.tokens("train").ids, self.config.model
        needed = f"model.context {model.context}" + (f" times model.carry {model.carry}" if model.carry > 1 else "")
        require(
            len(ids) > self.row_length,
            f"The training text has {len(ids) - 1} tokens, fewer than {needed}; add text or lower model.context.",
        )
        return ids

    def prepare(self) -> dict[str, Any]:
        counts = {"train_tokens": len(self.training_ids), "valid_tokens": len(self.corpus.tokens("valid").ids)}
        return counts | {"vocab_size": self.codec.vocab_size}

    @property
    def rows_per_step(self) -> int:
        return max(1, self.config.train.batch_tokens // self.row_length)

    @property
    def rows_per_epoch(self) -> int:
        """One fewer than would fit, which leaves room to shift them."""
        return max(1, (len(self.training_ids) - 1) // self.row_length - 1)

    def steps_per_epoch(self) -> float:
        return self.rows_per_epoch / self.rows_per_step

    def training_rows(self, step: int) -> np.ndarray:
        """Where each window starts. Every epoch shifts the windows, so that the text is cut in new places."""
        context, seed, last = self.row_length, self.config.seed, len(self.training_ids) - 1
        rows, windows = self.rows_per_step, self.rows_per_epoch
        passes, pass_of_row = np.unique(np.arange(step * rows, (step + 1) * rows) // windows, return_inverse=True)
        shifts = np.array([np.random.default_rng([seed, one]).integers(last - windows * context + 1) for one in passes])
        return shifts[pass_of_row] + context * shuffled(windows, seed, step * rows, rows)

    def training_batch(self, rows: np.ndarray, rng: np.random.Generator) -> Batch:
        ids = self.training_ids[rows[:, None] + np.arange(self.row_length + 1)]
        return Batch(*(torch.from_numpy(part.astype(np.int64)) for part in (ids[:, :-1], ids[:, 1:])))

    def evaluation_batches(self, split: Split, stride: int | None = None) -> Sequence[Batch]:
        return self.sliding_windows(self.corpus.tokens(split).ids, stride)

    def sliding_windows(self, ids: np.ndarray, stride: int | None = None) -> Sequence[Batch]:
        """Windows that start `stride` tokens apart. Each token after the first is a target in exactly one.

        Without a stride they follow each other, and only then is a layer's memory carried.
        """
        context = self.row_length if stride is None else self.config.model.context
        step = context if stride is None else stride
        require(1 <= step <= context, f"The stride must be from 1 to model.context {context}, not {stride}.")
        overlap, rows = context - step, max(1, self.evaluation_batch_tokens // context)

        def batch(starts: range) -> Batch:
            windows = [ids[start : start + context + 1] for start in starts]
            inputs, lengths = pad_rows(window[:-1] for window in windows)
            targets, _ = pad_rows((window[1:] for window in windows), IGNORE)
            targets[torch.tensor(starts) > 0, :overlap] = IGNORE
            # The boundary between two documents is not part of the text.
            return Batch(inputs, targets.masked_fill(targets == self.codec.boundary_id, IGNORE), lengths)

        starts = range(0, max(1, len(ids) - 1 - overlap), step)
        return LazyBatches(batch, [starts[first : first + rows] for first in range(0, len(starts), rows)])


class LanguageData(RunningTextData):
    """Running text or conversations, whichever the files hold."""

    def __init__(self, config: Config, codec: Tokenizer | None = None) -> None:
        super().__init__(config, codec)
        self._rows: dict[Split, ConversationRows] = {}

    @cached_property
    def conversations(self) -> ConversationCorpus:
        return ConversationCorpus(self.corpus)

    def holds_conversations(self, split: Split) -> bool:
        is_held_out = split == "valid" and not self.corpus.files(split)
        return bool(self.corpus.conversation_files("train" if is_held_out else split))

    def rows(self, split: Split) -> ConversationRows:
        if split not in self._rows:
            corpus = self.conversations
            self._rows[split] = ConversationRows(corpus.text(split), corpus.tokenizer, self.row_length, split)
        return self._rows[split]

    @cached_property
    def buckets(self) -> Buckets:
        config, rows = self.config, self.rows("train")
        lengths = np.column_stack([np.zeros_like(rows.kept), rows.lengths[rows.kept]])
        return Buckets(rows.kept, lengths, config.train.batch_tokens, config.seed, CONVERSATION_PADDING)

    @property
    def codec(self) -> Tokenizer:
        """A given one gets the default chat template from `prepare`, if it lacks one and is to learn conversations."""
        return self.given_codec or self._training_corpus.tokenizer

    @property
    def hashes(self) -> dict[str, str]:
        return self._training_corpus.hashes

    @property
    def _training_corpus(self) -> TextCorpus | ConversationCorpus:
        return self.conversations if self.holds_conversations("train") else self.corpus

    def expect(self, fingerprint: Mapping[str, str]) -> None:
        super().expect(fingerprint)
        self.conversations.check_held_out = self.corpus.check_held_out

    def prepare(self) -> dict[str, Any]:
        if not self.holds_conversations("train"):
            return super().prepare()
        model = self.config.model
        require(
            not (model.pretrained and model.encoder_layers),
            f"{model.pretrained} is an encoder-decoder model, and conversations need a decoder-only one.\n"
            "It can learn two columns as a translation: see T5 in docs/how-to/conversations.md.",
        )
        self.given_codec, counts = self.conversations.tokenizer, dict[str, Any]()
        for split, rows in ("train", self.rows("train")), ("valid", self.rows("valid")):
            sizes = {"tokens": int(rows.lengths.sum()), "targets": int(rows.targets.sum())}
            counts |= {f"{split}_{name}": count for name, count in (rows.counts | sizes).items()}
        cells = sum(len(bucket.pairs) * bucket.target_size for bucket in self.buckets.buckets)
        batches = {"steps_per_pass": self.steps_per_epoch(), "padding": 1 - counts["train_tokens"] / cells}
        return counts | {"vocab_size": self.codec.vocab_size} | batches

    def steps_per_epoch(self) -> float:
        return len(self.buckets.batches) if self.holds_conversations("train") else super().steps_per_epoch()

    def training_rows(self, step: int) -> np.ndarray:
        """For conversations, (rows, 2): a row, and the size to which it is padded, so that batches have few shapes."""
        if not self.holds_conversations("train"):
            return super().training_rows(step)
        bucket, rows = self.buckets.batch(step)
        return np.column_stack(np.broadcast_arrays(rows[rows != NO_PAIR], bucket.target_size))

    def training_batch(self, rows: np.ndarray, rng: np.random.Generator) -> Batch:
        if not self.holds_conversations("train"):
            return super().training_batch(rows, rng)
        return self.rows("train").batch(rows[:, 0], size=rows[0, 1])

    def evaluation_batches(self, split: Split, stride: int | None = None) -> Sequence[Batch]:
        if not self.holds_conversations(split):
            return super().evaluation_batches(split, stride)
        require(stride is None, "A stride is for running text, and this data holds conversations; leave it out.")
        return self.rows(split).in_order_of_length(self.evaluation_batch_tokens)
