"""A translator's corrections: how they are read, written to a memory of errors, and used in a search."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import accumulate
from operator import add
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pcformer.config import DataConfig, expand_home
from pcformer.console import progress, say, warn
from pcformer.data.batches import pad_rows, sorted_batches
from pcformer.data.readers.files import named_format
from pcformer.data.readers.parallel import Pair, mention_tables, read_pairs, split_parts
from pcformer.data.readers.tmx import read_tmx
from pcformer.data.sentences import encode_sentences, spaced, split_sentences, target_spacing, typeset
from pcformer.data.translation import pair_batch, source_prefix
from pcformer.decoding.beam import BeamSettings, Correction
from pcformer.errors import require
from pcformer.memory.alignment import NO_WORD, WordSplitter, aligned_words, decode_with_attention
from pcformer.memory.entries import Contexts, recent_tokens
from pcformer.memory.file import StoredMemory
from pcformer.memory.fuzzy import FuzzyIndex
from pcformer.memory.post_editing import document_starts, post_editing_metrics
from pcformer.memory.sentences import CAPACITY, AlignedEntries, Corrected, SentenceMemory, SentenceStore, Sources
from pcformer.memory.store import Observations
from pcformer.model.vocabulary import IGNORE, chunk_rows
from pcformer.tasks.task import Metrics
from pcformer.tasks.translation import TranslationTask

SENTENCES_AT_ONCE = 512
_BATCH_TOKENS = 1024
_PROBE_SHAPE = 24, 16


class CorrectedSentence(NamedTuple):
    """A corrected sentence, as text and as tokens."""

    source: str
    target: str
    source_ids: list[int]
    target_ids: list[int]


def read_corrections(data: DataConfig) -> list[Pair]:
    """The pairs at `data.test`: a TMX file, or any parallel text."""
    if named_format(path := expand_home(str(data.test))) == ".tmx":
        return read_tmx(path, data)
    parts = split_parts(data, "test")
    mention_tables(parts, data)
    return [pair for part in parts for pair in read_pairs(part, data)]


class TranslationMemory(StoredMemory):
    """A translation model's errors on corrected sentences. The key is the decoder's output, so it knows the source."""

    network: SentenceMemory
    store: SentenceStore
    saves_evaluated_text = False  # A test set's references are no translator's corrections.

    def __init__(self, task: TranslationTask, file: str | Path | None = None, size: int | None = None) -> None:
        self.task, self.codec, self.config = task, task.codec, task.config
        self.words, self._skipped = WordSplitter(task.codec), Counter[str]()
        capacity = CAPACITY if size is None else size
        network = SentenceMemory(task.config.model.width, task.codec.vocab_size, capacity).to(task.device)
        scope = f" {source_prefix(task.config.data)}"
        super().__init__(network, [task.model], file, resized=size is not None, scope=scope)
        self._fuzzy = FuzzyIndex(self.store.sentences)
        if self.store.unaligned:
            say(
                f"{file} holds {self.store.unaligned:,} tokens that an earlier version saved without their sources. "
                "They correct only their own sentences. To use their terms elsewhere, give those corrections again."
            )
        if not len(self):
            self.store.calibrate(self._probe())

    def learn(self, corrections: str | Path | Sequence[Pair], whole_lines: bool = False) -> None:
        """Of several corrections of one sentence, only the last is learned."""
        if isinstance(corrections, str | Path):
            corrections = read_corrections(self.task.config_for(corrections).data)
        examples = [example for pair in corrections for example in self.examples(pair, whole_lines)]
        last = {example.source: example for example in examples}
        latest = [example for example in examples if last[example.source] is example]
        [new] = self._without_known([latest])
        self._skipped["whose sentence is corrected again further on"] += len(examples) - len(latest)
        with progress("Learning", len(new)) as advance:
            for start in range(0, len(new), SENTENCES_AT_ONCE):
                self._add(part := new[start : start + SENTENCES_AT_ONCE])
                advance(len(part))
        self.store.update_index()
        self._mention_skipped()

    def post_edit(
        self, pairs: Sequence[Pair], starts: Sequence[int], search: BeamSettings, whole_lines: bool = False
    ) -> list[str]:
        """Translate each source with the memory of the pairs from its line in `starts` up to the one before it.

        Lines are learned ahead and translated in batches, and each is kept from the entries that it may not know.
        """
        resets, translator = any(starts), self.task.translator(search, self)
        require(not resets or not (len(self) or self.file), "Documents reset the memory, so leave out its file.")
        outputs, held = list[str](), [len(self)]
        with progress("Post-editing", total=len(pairs)) as advance:
            for first in range(0, len(pairs), SENTENCES_AT_ONCE):
                part = pairs[first : first + SENTENCES_AT_ONCE]
                if not resets:
                    self.store.update_index()
                by_line = [self.examples(pair, whole_lines) for pair in part]
                by_line = by_line if resets else list(self._without_known(by_line))
                for examples in by_line:
                    held.append(held[-1] + sum(len(example.target_ids) for example in examples))
                self._add([example for examples in by_line for example in examples])
                lines = range(first, first + len(part))
                reaches = [range(held[starts[line]] if resets else 0, held[line]) for line in lines]
                outputs += translator.translate([source for source, _ in part], whole_lines, reaches=reaches).lines
                advance(len(part))
        self._mention_skipped()
        return outputs

    def evaluate(
        self, pairs: Sequence[Pair], documents: Sequence[str], search: BeamSettings, whole_lines: bool
    ) -> Metrics:
        """BLEU and chrF when each reference is learned once its line has been translated, and without the memory."""
        sources, references = zip(*pairs, strict=True)
        known = sum(any(map(self._knows, self.examples(pair, whole_lines))) for pair in pairs) if len(self) else 0
        self._skipped.clear()
        starts = document_starts(documents)
        outputs = self.post_edit(pairs, starts, search, whole_lines)
        with progress("Translating without the memory", total=1) as advance:
            alone = self.task.translator(search).translate(sources, whole_lines, advance)
        alone.warn(self.config.model.context)
        metrics = post_editing_metrics(outputs, alone.lines, references, starts, self.config.data.target)
        if known:
            warning = f"The memory had already learned {known:,} of the {len(pairs):,} lines, so its gain is too high."
            metrics |= {"already_read": known, "warning": warning}
        elif self.store.unaligned:
            metrics["warning"] = "The memory lacks the sources of its oldest corrections, so it may know these lines."
        return metrics

    def prepare(self) -> None:
        self.store.update_index()

    def correction_of(self, source: str, reach: range) -> str | None:
        return self.store.correction_of(_normalised(source), reach)

    def corrections(self, reach: range) -> Iterator[str]:
        return (sentence.target for sentence in reversed(self.store.sentences) if sentence.start in reach)

    def near_matches(self, source: str, reach: range) -> list[str]:
        if self._fuzzy.sentences is not self.store.sentences:  # A merge has replaced the store.
            self._fuzzy = FuzzyIndex(self.store.sentences)
        return self._fuzzy.matches(source, reach)

    def correction(self, sources: Sequence[list[int]], reaches: Sequence[range]) -> Correction:
        queries = self.sources(sources, reaches)

        def correct(logits: Tensor, hidden: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
            contexts = Contexts(hidden.float(), recent_tokens(ids)[:, -1], logits.log_softmax(-1))
            return self.network.shifted(contexts, self.store, queries.part(rows))

        return correct

    def sources(self, sources: Sequence[list[int]], reaches: Sequence[range]) -> Sources:
        words, _ = pad_rows([self.words(ids).hashes for ids in sources], NO_WORD)
        bounds = torch.tensor([[reach.start, reach.stop] for reach in reaches])
        return Sources(words.int().to(self.task.device), bounds.to(self.task.device), self.codec.boundary_id)

    def examples(self, pair: Pair, whole_lines: bool = False) -> list[CorrectedSentence]:
        """Sentence by sentence, as it would be translated, if both sides have equally many."""
        require(
            all(isinstance(side, str) for side in pair), "A correction is two strings: a source, and its translation."
        )
        if not all(side.strip() for side in pair):
            self._skipped["with a blank side"] += 1
            return []
        data, context = self.config.data, self.config.model.context
        sources, targets = split_sentences(pair[0], data.source), split_sentences(pair[1], data.target)
        if whole_lines or len(sources) != len(targets):
            sources, targets = [pair[0]], [pair[1]]
        ids = encode_sentences(self.codec, sources), encode_sentences(self.codec, targets, target_spacing(data))
        if any(len(sentence) > context for side in ids for sentence in side):
            self._skipped[f"with a sentence beyond model.context {context}"] += 1
            return []
        return list(
            map(CorrectedSentence, map(_normalised, sources), (typeset(target)[1:] for target in targets), *ids)
        )

    @torch.inference_mode()
    def entries_of(self, examples: Sequence[CorrectedSentence]) -> AlignedEntries:
        """One entry for each token of the targets, in order."""
        made = [(self.store.entries_of(seen, words), owners) for seen, words, owners in self.passes(examples)]
        in_order = torch.cat([owners for _, owners in made]).argsort(stable=True)
        return reduce(add, (entries for entries, _ in made))[in_order]

    def passes(self, examples: Sequence[CorrectedSentence]) -> Iterator[tuple[Observations, Tensor, Tensor]]:
        """With teacher forcing, some target positions at a time: observations, aligned words, and example numbers."""
        model, lengths = self.task.model.eval(), [max(len(one.source_ids), len(one.target_ids)) for one in examples]
        for rows in sorted_batches(np.array(lengths), _BATCH_TOKENS):
            pairs = [(examples[row].source_ids, examples[row].target_ids) for row in rows]
            batch = pair_batch(pairs, self.codec.start_id, self.config.model.context).to(self.task.device)
            real, (hidden, attention) = batch.targets != IGNORE, decode_with_attention(model, batch)
            aligned = (aligned_words(one, *map(self.words, pair)) for one, pair in zip(attention, pairs, strict=True))
            owners = torch.from_numpy(rows).to(real.device)[:, None].expand_as(real)
            tensors = [tensor[real] for tensor in (hidden, recent_tokens(batch.inputs), batch.targets, owners)]
            size = chunk_rows(model.vocabulary.output_weight)
            chunks = (tensor.split(size) for tensor in [*tensors, torch.cat([*aligned])])
            for vectors, recent, tokens, owner, words in zip(*chunks, strict=True):
                contexts = Contexts(vectors, recent, model.vocabulary.logits(vectors).log_softmax(-1))
                yield Observations(contexts, tokens), words, owner

    @torch.inference_mode()
    def _add(self, examples: Sequence[CorrectedSentence]) -> None:
        if examples:
            starts = accumulate((len(example.target_ids) for example in examples), initial=0)
            sentences = (Corrected(one.source, one.target, start) for one, start in zip(examples, starts, strict=False))
            self.store.add(self.entries_of(examples), sentences)

    def _without_known(self, groups: Iterable[list[CorrectedSentence]]) -> Iterator[list[CorrectedSentence]]:
        """Leaves out each example that repeats its source's latest correction, in the store or an earlier group."""
        latest: dict[str, str] = {}
        for group in groups:
            new = [
                one for one in group if (latest.get(one.source) or self.store.correction_of(one.source)) != one.target
            ]
            latest |= {example.source: example.target for example in new}
            self._skipped["that it knew already"] += len(group) - len(new)
            yield new

    def _knows(self, example: CorrectedSentence) -> bool:
        return self.store.correction_of(example.source) is not None

    def _mention_skipped(self) -> None:
        for reason, count in (+self._skipped).items():
            warn(f"the memory left out {count:,} correction{'s' if count > 1 else ''} {reason}.")
        self._skipped.clear()

    @torch.no_grad()
    def _probe(self) -> Tensor:
        """The decoder's outputs on random tokens, drawn by Zipf's law. They show each channel's mean and scale."""
        exponents = torch.rand(_PROBE_SHAPE, generator=torch.Generator().manual_seed(0))
        rows = [[*ids, self.codec.boundary_id] for ids in (self.codec.vocab_size**exponents).long().sub(1).tolist()]
        batch = pair_batch(zip(rows, rows, strict=True), self.codec.start_id, self.config.model.context)
        return self.task.model.eval().decode(batch.to(self.task.device)).hidden.flatten(0, 1).float()


def _normalised(source: str) -> str:
    return unicodedata.normalize("NFC", spaced(source)[1:])
