"""Translation: a standard encoder, and the decoder with cross-attention."""

from collections.abc import Callable, Sequence
from itertools import islice, starmap
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pcformer.config import Config, expand_home
from pcformer.console import progress, warn
from pcformer.data.batches import Batch, pad_rows, sorted_batches
from pcformer.data.module import Split
from pcformer.data.readers.lines import read_lines
from pcformer.data.readers.parallel import Pair
from pcformer.data.sentences import (
    UNKNOWN,
    decode_sentence,
    encode_sentences,
    fitting_parts,
    join_sentences,
    split_sentences,
    target_spacing,
    with_unknown_copied,
)
from pcformer.data.tokenizer import Tokenizer, load_tokenizer
from pcformer.data.translation import TranslationData, pair_batch, source_prefix
from pcformer.decoding.beam import Search, beam_search
from pcformer.errors import require
from pcformer.model.decoder import LayerClass
from pcformer.report.surprise import Surprise, SurpriseReport, TextSurprise
from pcformer.tasks.bleu import bleu_metrics, score_hypotheses, translation_metrics
from pcformer.tasks.corrections import TranslationMemory, read_corrections
from pcformer.tasks.measurement import Measurement, layer_errors
from pcformer.tasks.post_editing import document_starts, post_editing_metrics
from pcformer.tasks.settings import TEXT_SETTINGS
from pcformer.tasks.task import Metric, Metrics, Task
from pcformer.tasks.translation_model import TranslationModel

VALIDATION_PAIRS = 512
SAMPLE_PAIRS = 8
PAIRS_AT_ONCE = 512

# Hypotheses in one search, times the tokens that each may reach.
_SEARCH_TOKENS = {"cpu": 2**15}
_ACCELERATOR_SEARCH_TOKENS = 2**17


class Translated(NamedTuple):
    lines: list[str]
    halved: list[str]
    """The sentences that did not fit the context, and were translated in parts."""
    unfinished: list[str]
    """The sentences whose translation stopped at the limit of tokens."""
    unknown: list[str]
    """The characters of the sources that the vocabulary lacks."""

    def warn(self, context: int) -> None:
        if self.unknown:
            warn(
                f"the model's vocabulary lacks {' '.join(self.unknown):.200}. They are copied from the source "
                "where the translation shows their place, and are otherwise lost."
            )
        if marked := [line for line in self.lines if UNKNOWN in line]:
            warn(f"{UNKNOWN} stands for a character that the model cannot write, in {_some(marked)}.")
        if self.halved:
            warn(f"{_some(self.halved)} went beyond model.context {context}, and had to be translated in parts.")
        if self.unfinished:
            warn(
                f"the translation of {_some(self.unfinished)} stopped at the limit of tokens. "
                f"--max_tokens sets it, up to --model.context {context}."
            )


def _some(sentences: list[str]) -> str:
    return f'"{sentences[0].strip():.40}"' + (f" and {len(sentences) - 1:,} more" if sentences[1:] else "")


class TranslationTask(Task[Tokenizer, TranslationData, TranslationModel]):
    data_class = TranslationData
    purpose = "translation"
    judged_by: ClassVar = {
        "bleu": Metric("BLEU", higher_is_better=True),
        "chrf": Metric("chrF", higher_is_better=True, during_training=False),
        "loss": Metric("loss (nats per token)"),
    }
    reads = (
        *TEXT_SETTINGS,
        *("data.source", "data.target", "data.prefix", "data.max_length_ratio", "curriculum."),
        *("model.encoder_layers", "model.encoder_ffn_ratio", "model.tie_embeddings", "model.predictive.query"),
    )

    memory: TranslationMemory | None = None
    """What `learn` writes and `translate` reads."""

    @classmethod
    def facts(cls, config: Config) -> dict[str, str]:
        prefix = {"prefix of each source": source_prefix(config.data)} if config.data.prefix else {}
        return {"languages": f"{config.data.source} to {config.data.target}"} | prefix

    @staticmethod
    def load_codec(folder: Path) -> Tokenizer:
        return load_tokenizer(folder)

    def build_model(self, layer: LayerClass) -> TranslationModel:
        [prefix] = encode_sentences(self.codec, [source_prefix(self.config.data)])
        return TranslationModel(self.config, self.codec.vocab_size, layer, prefix[:-1])

    def translate(
        self,
        lines: Sequence[str],
        beam: int = Search.beam,
        length_penalty: float = Search.length_penalty,
        max_tokens: int | None = None,
        whole_lines: bool = False,
    ) -> list[str]:
        """One line for each line, in order. Each sentence is translated apart, unless `whole_lines`."""
        require(not isinstance(lines, str), "translate takes a list of lines, not one string.")
        search = Search(beam, length_penalty, max_tokens)
        if self.memory is not None:
            self.memory.store.update_index()
        with progress("Translating", total=1) as advance:
            translated = self._translate(lines, search, whole_lines, advance, self.memory)
        translated.warn(self.config.model.context)
        return translated.lines

    def open_memory(self, file: str | Path | None = None, size: int | None = None) -> TranslationMemory:
        """A memory of at most `size` tokens, from `file` if that exists. Its `save` writes the file."""
        path = None if file is None else expand_home(str(file))
        return TranslationMemory(self.model, self.codec, self.config, path, size)

    def learn(self, source: str, correction: str, whole_lines: bool = False) -> None:
        """Remember the model's errors on this translation of the source. It takes one pass and no gradient."""
        self.learn_corrections([(source, correction)], whole_lines)

    def learn_corrections(self, corrections: str | Path | Sequence[Pair], whole_lines: bool = False) -> None:
        """As `learn` for each of these pairs in turn, or for those of a TMX file or of any parallel text."""
        if isinstance(corrections, str | Path):
            corrections = read_corrections(self.config_for(corrections).data)
        self.memory = memory = self.open_memory() if self.memory is None else self.memory
        with progress("Learning", len(corrections)) as advance:
            for start in range(0, len(corrections), PAIRS_AT_ONCE):
                advance(len(memory.learn(corrections[start : start + PAIRS_AT_ONCE], whole_lines)))
        memory.store.update_index()
        memory.mention_unlearned()

    def post_edit(
        self,
        pairs: Sequence[Pair],
        memory: TranslationMemory,
        starts: Sequence[int],
        search: Search,
        whole_lines: bool = False,
    ) -> list[str]:
        """Translate each source with the memory of the pairs from its line in `starts` up to the one before it.

        Lines are learned ahead and translated in batches, and each is kept from the entries that it may not know.
        """
        resets, outputs = any(starts), list[str]()
        require(not resets or not (len(memory) or memory.file), "Documents reset the memory, so leave out its file.")
        held = list[int]()
        with progress("Post-editing", total=len(pairs)) as advance:
            for first in range(0, len(pairs), PAIRS_AT_ONCE):
                part = pairs[first : first + PAIRS_AT_ONCE]
                if not resets:
                    memory.store.update_index()
                held += memory.learn(part, whole_lines, skip_known=not resets)
                reach = [(held[starts[line]] * resets, held[line]) for line in range(first, len(held))]
                sources = [source for source, _ in part]
                outputs += self._translate(sources, search, whole_lines, memory=memory, reach=reach).lines
                advance(len(part))
        memory.mention_unlearned()
        return outputs

    def evaluate(
        self,
        data: str | Path | None = None,
        split: Split = "valid",
        beam: int = Search.beam,
        length_penalty: float = Search.length_penalty,
        hypotheses: str | Path | None = None,
        max_tokens: int | None = None,
        whole_lines: bool = False,
        memory: TranslationMemory | bool = False,
        documents: str | Path | None = None,
    ) -> Metrics:
        """The loss, BLEU and chrF of the model alone; or, given a file of `hypotheses`, the BLEU and chrF of its lines.

        With a `memory`, each reference is learned once its line has been translated. A file of `documents`, with an id
        for each line, makes each document start afresh.
        """
        require(documents is None or memory is not False, "--documents resets a memory; add --memory.")
        search = Search(beam, length_penalty, max_tokens)
        module, split = self.open_data(data, split)
        if hypotheses is not None:
            return score_hypotheses(hypotheses, module.config, split)
        if memory is not False:
            memory = self.open_memory() if memory is True else memory
            return self._post_editing(module.pairs(split), memory, documents, search, whole_lines)
        scores = self._scores(module, split, search, whole_lines)
        means = self.measure(module.evaluation_batches(split)).metrics(self.config.objective.predictor_penalty)
        return {"loss": None, "free_energy": None} | scores | means

    @torch.inference_mode()
    def surprise(self, source: str, translation: str | None = None) -> Surprise:
        """Each token's prediction errors and surprisal along a translation, by default the model's own.

        The token that ends it is shown as a line end.
        """
        translation = self.translate([source], whole_lines=True)[0] if translation is None else translation
        [given], context = encode_sentences(self.codec, [source]), self.config.model.context
        [ids] = encode_sentences(self.codec, [translation], target_spacing(self.config.data))
        require(max(len(given), len(ids) + 1) <= context, f"{_some([source])} goes beyond model.context {context}.")
        # A token's error arises when it is read, so a further token makes the last one an input too.
        batch = pair_batch([(given, [*ids, ids[-1]])], self.codec.start_id, context).to(self.device)
        output = self.model.eval().decode(batch)
        surprisal = self.model.vocabulary.token_losses(output.hidden, batch.targets)[0, :-1].tolist()
        return Surprise([*self.codec.pieces(ids[:-1]), "\n"], layer_errors(output)[:, 0, 1:].tolist(), surprisal)

    def surprise_report(
        self, path: Path | None, text: str | None, sequence: int | None, memory: TranslationMemory | None = None
    ) -> SurpriseReport:
        """Each line is a source, and may add a tab and its translation."""
        require(sequence is None, "--sequence applies to a frames run only.")
        require(memory is None, "surprise shows a translator without its memory; leave out --memory.")
        lines = (text or "").splitlines() if path is None else read_lines(expand_home(path), self.input_encoding)
        sides = [line.split("\t", 1) for line in lines if line.strip()]
        require(sides, "There is no text to show; give a source, and after a tab its translation if you have one.")
        return TextSurprise(starmap(self.surprise, sides))

    def batch(self, sources: Sequence[str], targets: Sequence[str]) -> Batch:
        """These pairs as the model is trained on them, on the CPU."""
        wanted = encode_sentences(self.codec, targets, target_spacing(self.config.data))
        pairs = zip(encode_sentences(self.codec, sources), wanted, strict=True)
        return pair_batch(pairs, self.codec.start_id, self.config.model.context)

    def final_metrics(self, data: TranslationData, split: Split, measurement: Measurement) -> Metrics:
        return self._scores(data, split, Search())

    def validation_metrics(self, data: TranslationData) -> dict[str, float]:
        sources, references = _even_sample(data.pairs("valid"), VALIDATION_PAIRS)
        outputs = self._translate(sources, Search(beam=1)).lines
        return {"bleu": bleu_metrics(outputs, references, self.config.data.target)["bleu"]}

    def samples(self, data: TranslationData) -> list[dict[str, str]]:
        sources, references = _even_sample(data.pairs("valid"), SAMPLE_PAIRS)
        rows = zip(sources, self._translate(sources, Search()).lines, references, strict=True)
        return [{"source": source, "translation": output, "reference": reference} for source, output, reference in rows]

    def _post_editing(
        self,
        pairs: list[Pair],
        memory: TranslationMemory,
        documents: str | Path | None,
        search: Search,
        whole_lines: bool,
    ) -> Metrics:
        sources, references = zip(*pairs, strict=True)
        ids = (
            [""] * len(pairs)
            if documents is None
            else [*map(str.strip, read_lines(expand_home(documents), self.input_encoding))]
        )
        require(
            len(ids) == len(pairs), f"{documents} has {len(ids)} lines; give one id for each of the {len(pairs)} pairs."
        )
        starts = document_starts(ids)
        outputs = self.post_edit(pairs, memory, starts, search, whole_lines)
        with progress("Translating without the memory", total=1) as advance:
            alone = self._translate(sources, search, whole_lines, advance)
        alone.warn(self.config.model.context)
        metrics = post_editing_metrics(outputs, alone.lines, references, starts, self.config.data.target)
        return metrics | {"beam": search.beam, "length_penalty": search.length_penalty}

    def _scores(self, data: TranslationData, split: Split, search: Search, whole_lines: bool = False) -> Metrics:
        sources, references = zip(*data.pairs(split), strict=True)
        with progress("Translating", total=1) as advance:
            translated = self._translate(sources, search, whole_lines, advance)
        return translation_metrics(translated.lines, references, self.config.data.target) | {
            "overlong_pairs": int((data.corpus.tokens(split).lengths.max(1) > self.config.model.context).sum()),
            "stopped_at_limit": len(translated.unfinished),
            **({"unknown_characters": "".join(translated.unknown)} if translated.unknown else {}),
            "beam": search.beam,
            "length_penalty": search.length_penalty,
        }

    def _translate(
        self,
        lines: Sequence[str],
        search: Search,
        whole_lines: bool = False,
        advance: Callable[[float], None] = lambda share: None,
        memory: TranslationMemory | None = None,
        reach: Sequence[tuple[int, int]] | None = None,
    ) -> Translated:
        """`reach` gives each line the first entry of the memory that it may read, and the end of those."""
        by_line = [[line] if whole_lines else split_sentences(line, self.config.data.source) for line in lines]
        sentences = [sentence for line in by_line for sentence in line]
        parts = fitting_parts(self.codec, sentences, self.config.model.context)
        of_sentence = [number for number, line in enumerate(by_line) for _ in line]
        of_part = [number for number, sentence in zip(of_sentence, parts, strict=True) for _ in sentence]
        seen = None if reach is None else torch.tensor(reach, device=self.device)[of_part]
        found = iter(self._search([part for sentence in parts for part in sentence], search, advance, memory, seen))
        outputs = [list(islice(found, len(sentence))) for sentence in parts]
        pairs, unknown = list(zip(sentences, outputs, strict=True)), self.codec.unknown_characters(lines)
        texts = (with_unknown_copied(join_sentences(text for text, _ in output), one, unknown) for one, output in pairs)
        return Translated(
            lines=[join_sentences(islice(texts, len(line))) for line in by_line],
            halved=[sentence for sentence, output in pairs if len(output) > 1],
            unfinished=[sentence for sentence, output in pairs if not all(ended for _, ended in output)],
            unknown=unknown,
        )

    @torch.inference_mode()
    def _search(
        self,
        sources: list[list[int]],
        search: Search,
        advance: Callable[[float], None],
        memory: TranslationMemory | None,
        reach: Tensor | None,
    ) -> list[tuple[str, bool]]:
        """Each source's translation, and whether the model ended it before the limit did."""
        model, device = self.model.eval(), self.device
        limits = np.array([search.limit(len(source), self.config.model.context) for source in sources], dtype=np.int64)
        budget = _SEARCH_TOKENS.get(device.type, _ACCELERATOR_SEARCH_TOKENS) // search.beam
        outputs, end, start = {}, self.codec.boundary_id, self.codec.start_id
        for rows in sorted_batches(np.maximum(limits, [len(source) for source in sources]), budget):
            source = model.encode(*(tensor.to(device) for tensor in pad_rows([sources[row] for row in rows])))
            most = torch.from_numpy(limits[rows]).to(device)
            correct = memory.correction(None if reach is None else reach[rows]) if memory else None
            found = beam_search(model.decoder, model.vocabulary, source, most, end, search, start, correct)
            for row, ids in zip(rows, found, strict=True):
                outputs[row] = decode_sentence(self.codec, ids), len(ids) < limits[row]
            advance(len(rows) / len(sources))
        return [outputs[row] for row in range(len(sources))]


def _even_sample(pairs: list[Pair], size: int) -> tuple[Sequence[str], Sequence[str]]:
    """The sources and targets of at most `size` pairs."""
    sources, targets = zip(*pairs[:: -(-len(pairs) // size)], strict=True)
    return sources, targets
