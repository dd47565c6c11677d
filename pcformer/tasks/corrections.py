"""A translator's corrections: how they are read, written to a memory of errors, and used in a search."""

import hashlib
from collections import ChainMap, Counter
from collections.abc import Iterator, MutableMapping, Sequence
from functools import reduce
from itertools import accumulate
from operator import add
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pcformer.config import Config, DataConfig, expand_home
from pcformer.console import warn
from pcformer.data.batches import sorted_batches
from pcformer.data.readers.files import named_format
from pcformer.data.readers.parallel import Pair, mention_tables, read_pairs, split_parts
from pcformer.data.readers.tmx import read_tmx
from pcformer.data.sentences import encode_sentences, split_sentences, target_spacing
from pcformer.data.tokenizer import Tokenizer
from pcformer.data.translation import pair_batch, source_prefix
from pcformer.decoding.beam import Correction
from pcformer.errors import require
from pcformer.kernels.cross_entropy import chunk_rows
from pcformer.memory import Contexts, ModelMemory, recent_tokens
from pcformer.memory.entries import Entries
from pcformer.memory.sentences import CAPACITY, SentenceMemory, SentenceStore
from pcformer.memory.store import Observations, fingerprint
from pcformer.model.vocabulary import IGNORE
from pcformer.tasks.model import TokenModel

Encoded = tuple[list[int], list[int]]

_BATCH_TOKENS = 1024
_PROBE_SHAPE = 24, 16


def read_corrections(data: DataConfig) -> list[Pair]:
    """The pairs at `data.test`: a TMX file, or any parallel text."""
    if named_format(path := expand_home(str(data.test))) == ".tmx":
        return read_tmx(path, data)
    parts = split_parts(data, "test")
    mention_tables(parts, data)
    return [pair for part in parts for pair in read_pairs(part, data)]


class TranslationMemory(ModelMemory):
    """A translation model's errors on corrected sentences. The key is the decoder's output, so it knows the source."""

    network: SentenceMemory
    store: SentenceStore
    saves_evaluated_text = False  # A test set's references are no translator's corrections.

    def __init__(
        self, model: TokenModel, codec: Tokenizer, config: Config, file: Path | None = None, size: int | None = None
    ) -> None:
        self.translator, self.codec, self.config = model, codec, config
        self.device = model.vocabulary.output_weight.device
        self.skipped, self.unknown = Counter[str](), set[str]()
        capacity = CAPACITY if size is None else size
        self.network = SentenceMemory(config.model.width, codec.vocab_size, capacity).to(self.device)
        self._open(f"{fingerprint(model)} {source_prefix(config.data)}", file, resized=size is not None)
        if not len(self):
            self.store.calibrate(self._probe())

    @torch.inference_mode()
    def learn(self, pairs: Sequence[Pair], whole_lines: bool = False, skip_known: bool = True) -> list[int]:
        """Read each pair once, with teacher forcing. Returns how many entries the memory held before each."""
        known = ChainMap({}, self.store.learned)  # The store hears of them only once they are in it.
        by_pair = [self._sentences(pair, whole_lines, known if skip_known else {}) for pair in pairs]
        sizes = [sum(len(target) for _, target in sentences) for sentences in by_pair]
        starts = list(accumulate(sizes, initial=len(self)))[:-1]
        if sentences := [sentence for sentences in by_pair for sentence in sentences]:
            self.store.add(self.errors_on(sentences))
        self.store.learned |= known.maps[0]
        self.unknown.update(self.codec.unknown_characters(target for _, target in pairs))
        return starts

    def mention_unlearned(self) -> None:
        """What `learn` has left out since the last mention."""
        for reason, count in self.skipped.items():
            warn(f"the memory left out {count:,} correction{'s' * (count > 1)} {reason}.")
        if self.unknown:
            characters = " ".join(sorted(self.unknown))
            warn(f"the vocabulary lacks {characters:.200} of the corrections; they can only be copied from a source.")
        self.skipped, self.unknown = Counter(), set()

    def correction(self, reach: Tensor | None = None) -> Correction:
        """For `beam_search`. With (sources, 2) `reach`, each sees only the entries from one number to another."""

        def correct(logits: Tensor, hidden: Tensor, ids: Tensor, sources: Tensor) -> Tensor:
            contexts = Contexts(hidden.float(), recent_tokens(ids)[:, -1], logits.log_softmax(-1))
            return self.network.shifted(contexts, self.store, None if reach is None else reach[sources])

        return correct

    def errors_on(self, sentences: Sequence[Encoded]) -> Entries:
        """One entry for each token of the targets, in order."""
        made = [(self.store.entries_of(observations), owners) for observations, owners in self.passes(sentences)]
        in_order = torch.cat([owners for _, owners in made]).argsort(stable=True)
        return reduce(add, (entries for entries, _ in made))[in_order]

    def passes(self, sentences: Sequence[Encoded]) -> Iterator[tuple[Observations, Tensor]]:
        """What the model predicted and what came, at some positions of the targets; and each position's sentence."""
        vocabulary, lengths = self.translator.vocabulary, np.array([max(map(len, one)) for one in sentences])
        for rows in sorted_batches(lengths, _BATCH_TOKENS):
            batch = pair_batch([sentences[row] for row in rows], self.codec.start_id, self.config.model.context)
            batch = batch.to(self.device)
            real, hidden = batch.targets != IGNORE, self.translator.eval().decode(batch).hidden.float()
            owners = torch.from_numpy(rows).to(self.device)[:, None].expand_as(real)
            tensors = hidden, recent_tokens(batch.inputs), batch.targets, owners
            chunks = (tensor[real].split(chunk_rows(vocabulary.output_weight)) for tensor in tensors)
            for vectors, recent, tokens, owner in zip(*chunks, strict=True):
                yield Observations(Contexts(vectors, recent, vocabulary.logits(vectors).log_softmax(-1)), tokens), owner

    def encoded(self, pairs: Sequence[Pair]) -> list[Encoded]:
        sources, targets = zip(*pairs, strict=True)
        wanted = encode_sentences(self.codec, targets, target_spacing(self.config.data))
        return list(zip(encode_sentences(self.codec, sources), wanted, strict=True))

    def _sentences(self, pair: Pair, whole_lines: bool, known: MutableMapping[int, int]) -> list[Encoded]:
        """Sentence by sentence, as it would be translated, if both sides have equally many."""
        require(
            all(isinstance(side, str) for side in pair), "A correction is two strings: a source, and its translation."
        )
        data, context = self.config.data, self.config.model.context
        sides = split_sentences(pair[0], data.source), split_sentences(pair[1], data.target)
        apart = not whole_lines and len(sides[0]) == len(sides[1]) > 1
        source, target = _hash(f"{data.source} {data.target} {pair[0]}"), _hash(f"{apart} {pair[1]}")
        sentences = self.encoded(list(zip(*sides, strict=True)) if apart else [pair])
        if not all(side.strip() for side in pair):
            self.skipped["with a blank side"] += 1
        elif known.get(source) == target:
            self.skipped["that it knew already"] += 1
        elif any(len(side) > context for sentence in sentences for side in sentence):
            self.skipped[f"with a sentence beyond model.context {context}"] += 1
        else:
            known[source] = target
            return sentences
        return []

    @torch.no_grad()
    def _probe(self) -> Tensor:
        """The decoder's outputs on random tokens, drawn by Zipf's law. They show each channel's mean and scale."""
        exponents = torch.rand(_PROBE_SHAPE, generator=torch.Generator().manual_seed(0))
        rows = [[*ids, self.codec.boundary_id] for ids in (self.codec.vocab_size**exponents).long().sub(1).tolist()]
        batch = pair_batch(zip(rows, rows, strict=True), self.codec.start_id, self.config.model.context)
        return self.translator.eval().decode(batch.to(self.device)).hidden.flatten(0, 1).float()


def _hash(text: str) -> int:
    words = " ".join(text.split()).encode()
    return int.from_bytes(hashlib.blake2b(words, digest_size=8).digest(), signed=True)
