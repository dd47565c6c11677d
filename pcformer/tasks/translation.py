"""Translation: a standard encoder, and the decoder with cross-attention."""

from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pcformer.config import Config
from pcformer.console import progress, warn
from pcformer.data.batches import Batch, pad_rows, sorted_batches
from pcformer.data.module import Split
from pcformer.data.readers.parallel import Pair
from pcformer.data.tokenizer import (
    UNKNOWN,
    Tokenizer,
    decode_sentence,
    encode_sentences,
    fitting_parts,
    join_sentences,
    load_tokenizer,
    split_sentences,
    target_spacing,
    with_unknown_copied,
)
from pcformer.data.translation import TranslationData, pair_batch, source_prefix
from pcformer.decoding.beam import Search, beam_search
from pcformer.errors import require
from pcformer.model import DecoderOutput, Encoder, Source
from pcformer.model.decoder import LayerClass
from pcformer.model.flops import stack_flops
from pcformer.tasks.bleu import bleu_metrics, score_hypotheses, translation_metrics
from pcformer.tasks.measurement import Measurement
from pcformer.tasks.model import TokenModel
from pcformer.tasks.settings import TEXT_SETTINGS
from pcformer.tasks.task import Metric, Metrics, Task
from pcformer.tasks.units import SentencePairs
from pcformer.tasks.victims import TranslatorVictim

VALIDATION_PAIRS = 512
SAMPLE_PAIRS = 8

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
                f"the model's vocabulary lacks {' '.join(self.unknown):.200}. Where it passes them on, they are copied "
                f"from the source; where that is unclear, the translation has {UNKNOWN} or leaves them out."
            )
        if self.halved:
            warn(f"{_some(self.halved)} went beyond model.context {context}, and had to be translated in parts.")
        if self.unfinished:
            warn(
                f"the translation of {_some(self.unfinished)} stopped at the limit of tokens. "
                f"--max_tokens sets it, up to --model.context {context}."
            )


def _some(sentences: list[str]) -> str:
    return f'"{sentences[0].strip():.40}"' + (f" and {len(sentences) - 1:,} more" if sentences[1:] else "")


class TranslationModel(TokenModel):
    """Both languages share one embedding."""

    prefix: Tensor
    """The tokens that the encoder reads before each source. They do not count against the context."""

    def __init__(self, config: Config, vocab_size: int, layer: LayerClass, prefix: Sequence[int] = ()) -> None:
        super().__init__(config, vocab_size, layer, cross_attention=True)
        self.encoder = Encoder(config.model)
        self.register_buffer("prefix", torch.tensor(prefix, dtype=torch.long), persistent=False)
        require(
            not prefix or config.model.positions != "learned", "data.prefix needs other model.positions than learned."
        )

    def encode(self, ids: Tensor, lengths: Tensor) -> Source:
        return self.encode_vectors(self.vocabulary.embedding(ids), lengths)

    def encode_vectors(self, x: Tensor, lengths: Tensor) -> Source:
        if len(self.prefix):
            x = torch.cat([self.vocabulary.embedding(self.prefix).expand(len(x), -1, -1), x], 1)
        return self.encoder(x, lengths + len(self.prefix))

    def decode(self, batch: Batch) -> DecoderOutput:
        assert batch.source is not None and batch.source_lengths is not None  # noqa: PT018
        source = self.encode(batch.source, batch.source_lengths)
        return self.decoder(self.vocabulary.embedding(batch.inputs), batch.lengths, source=source)

    def flops(self, batch: Batch) -> float:
        assert batch.source_lengths is not None
        lengths = batch.source_lengths + len(self.prefix)
        return super().flops(batch._replace(source_lengths=lengths)) + stack_flops(self.encoder, lengths, causal=False)


class TranslationTask(Task[Tokenizer, TranslationData, TranslationModel]):
    data_class = TranslationData
    victim_class = TranslatorVictim
    units = SentencePairs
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
        with progress("Translating", total=1) as advance:
            translated = self._translate(lines, Search(beam, length_penalty, max_tokens), whole_lines, advance)
        translated.warn(self.config.model.context)
        return translated.lines

    def evaluate(
        self,
        data: str | Path | None = None,
        split: Split = "valid",
        beam: int = Search.beam,
        length_penalty: float = Search.length_penalty,
        hypotheses: str | Path | None = None,
        max_tokens: int | None = None,
        whole_lines: bool = False,
    ) -> Metrics:
        """The loss, BLEU and chrF of the model; or, given a file of `hypotheses`, the BLEU and chrF of its lines."""
        search = Search(beam, length_penalty, max_tokens)
        module, split = self.open_data(data, split)
        if hypotheses is not None:
            return score_hypotheses(hypotheses, module.config, split)
        scores = self._scores(module, split, search, whole_lines)
        means = self.measure(module.evaluation_batches(split)).metrics(self.config.objective.predictor_penalty)
        return {"loss": None, "free_energy": None} | scores | means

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
    ) -> Translated:
        by_line = [[line] if whole_lines else split_sentences(line, self.config.data.source) for line in lines]
        sentences = [sentence for line in by_line for sentence in line]
        parts = fitting_parts(self.codec, sentences, self.config.model.context)
        found = iter(self._search([part for sentence in parts for part in sentence], search, advance))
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
        self, sources: list[list[int]], search: Search, advance: Callable[[float], None]
    ) -> list[tuple[str, bool]]:
        """Each source's translation, and whether the model ended it before the limit did."""
        model, device = self.model.eval(), self.device
        limits = np.array([search.limit(len(source), self.config.model.context) for source in sources], dtype=np.int64)
        budget = _SEARCH_TOKENS.get(device.type, _ACCELERATOR_SEARCH_TOKENS) // search.beam
        outputs, end, start = {}, self.codec.boundary_id, self.codec.start_id
        for rows in sorted_batches(np.maximum(limits, [len(source) for source in sources]), budget):
            source = model.encode(*(tensor.to(device) for tensor in pad_rows([sources[row] for row in rows])))
            most = torch.from_numpy(limits[rows]).to(device)
            found = beam_search(model.decoder, model.vocabulary, source, most, end, search, start)
            for row, ids in zip(rows, found, strict=True):
                outputs[row] = decode_sentence(self.codec, ids), len(ids) < limits[row]
            advance(len(rows) / len(sources))
        return [outputs[row] for row in range(len(sources))]


def _even_sample(pairs: list[Pair], size: int) -> tuple[Sequence[str], Sequence[str]]:
    """The sources and targets of at most `size` pairs."""
    sources, targets = zip(*pairs[:: -(-len(pairs) // size)], strict=True)
    return sources, targets
