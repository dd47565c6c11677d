"""Translation: a standard encoder, the decoder with cross-attention, and sacreBLEU's scores."""

import re
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from sacrebleu.metrics import BLEU, CHRF
from torch import Tensor

from pcformer.config import Config
from pcformer.console import progress
from pcformer.data.batches import Batch, pad_rows, sorted_batches
from pcformer.data.module import Split
from pcformer.data.readers.lines import read_lines
from pcformer.data.readers.parallel import Pair
from pcformer.data.tokenizer import Tokenizer, decode_sentence, encode_sentences, fitting_parts, load_tokenizer
from pcformer.data.translation import TranslationData, pair_batch
from pcformer.decoding.beam import Search, beam_search
from pcformer.errors import require
from pcformer.model import DecoderOutput, Encoder, Source
from pcformer.model.decoder import LayerClass
from pcformer.tasks.measurement import Measurement
from pcformer.tasks.model import TokenModel
from pcformer.tasks.task import TEXT_SETTINGS, Metric, Metrics, Task
from pcformer.tasks.units import SentencePairs

# These scripts put no spaces between words. Characters stand in for Japanese words, which would need MeCab.
_TOKENISERS = dict.fromkeys(["zh", "zho", "cmn"], "zh") | dict.fromkeys(["ja", "jpn"], "char")


def bleu_metrics(hypotheses: Sequence[str], references: Sequence[str], language: str) -> dict[str, Any]:
    code = re.split("[-_]", language.lower())[0]  # Without a region or script, as in zh-CN or jpn_Jpan.
    # `force` only silences a warning about text that looks tokenised.
    metric = BLEU(tokenize=_TOKENISERS.get(code, "13a"), force=True)
    score = metric.corpus_score(hypotheses, [references])
    return {
        "bleu": score.score,
        "signature": str(metric.get_signature()),
        "hypothesis_length": score.sys_len,
        "reference_length": score.ref_len,
    }


def translation_metrics(hypotheses: Sequence[str], references: Sequence[str], language: str) -> dict[str, Any]:
    """BLEU and chrF, each with the signature that reproduces it."""
    metric = CHRF()
    chrf = {"chrf": metric.corpus_score(hypotheses, [references]).score, "chrf_signature": str(metric.get_signature())}
    return bleu_metrics(hypotheses, references, language) | chrf | {"sentences": len(references)}


VALIDATION_PAIRS = 512
SAMPLE_PAIRS = 8

# Hypotheses in one search, times the tokens that each may reach.
_SEARCH_TOKENS = {"cpu": 2**15}
_ACCELERATOR_SEARCH_TOKENS = 2**17


class TranslationModel(TokenModel):
    """Both languages share one embedding."""

    def __init__(self, config: Config, vocab_size: int, layer: LayerClass) -> None:
        super().__init__(config, vocab_size, layer, cross_attention=True)
        self.encoder = Encoder(config.model)

    def encode(self, ids: Tensor, lengths: Tensor) -> Source:
        return self.encoder(self.vocabulary.embedding(ids), lengths)

    def decode(self, batch: Batch) -> DecoderOutput:
        assert batch.source is not None and batch.source_lengths is not None  # noqa: PT018
        source = self.encode(batch.source, batch.source_lengths)
        return self.decoder(self.vocabulary.embedding(batch.inputs), batch.lengths, source=source)


class TranslationTask(Task[Tokenizer, TranslationData, TranslationModel]):
    data_class = TranslationData
    units = SentencePairs
    purpose = "translation"
    judged_by: ClassVar = {
        "bleu": Metric("BLEU", higher_is_better=True),
        "chrf": Metric("chrF", higher_is_better=True, during_training=False),
        "loss": Metric("loss (nats per token)"),
    }
    reads = (
        *TEXT_SETTINGS,
        *("data.source", "data.target", "data.max_length_ratio", "curriculum."),
        *("model.encoder_layers", "model.encoder_ffn_ratio", "model.tie_embeddings", "model.predictive.query"),
    )

    @classmethod
    def facts(cls, config: Config) -> dict[str, str]:
        return {"languages": f"{config.data.source} to {config.data.target}"}

    @staticmethod
    def load_codec(folder: Path) -> Tokenizer:
        return load_tokenizer(folder)

    def build_model(self, layer: LayerClass) -> TranslationModel:
        return TranslationModel(self.config, self.codec.vocab_size, layer)

    def translate(
        self, lines: Sequence[str], beam: int = Search.beam, length_penalty: float = Search.length_penalty
    ) -> list[str]:
        """One line for each line, in order. A blank one stays blank; one beyond the context is translated in parts."""
        require(not isinstance(lines, str), "translate takes a list of lines, not one string.")
        with progress("Translating", total=1) as advance:
            return self._translate(lines, Search(beam, length_penalty), advance)

    def evaluate(
        self,
        data: str | Path | None = None,
        split: Split = "valid",
        beam: int = Search.beam,
        length_penalty: float = Search.length_penalty,
        hypotheses: str | Path | None = None,
    ) -> Metrics:
        """The loss, BLEU and chrF of the model; or, given a file of `hypotheses`, the BLEU and chrF of its lines."""
        search = Search(beam, length_penalty)
        module, split = self.open_data(data, split)
        if hypotheses is not None:
            return self._score_file(hypotheses, [target for _, target in module.pairs(split)])
        means = self.measure(module.evaluation_batches(split)).metrics(self.config.objective.predictor_penalty)
        return {"loss": None, "free_energy": None} | self._scores(module, split, search) | means

    def batch(self, sources: Sequence[str], targets: Sequence[str]) -> Batch:
        """These pairs as the model is trained on them, on the CPU."""
        pairs = zip(encode_sentences(self.codec, sources), encode_sentences(self.codec, targets), strict=True)
        return pair_batch(pairs, self.codec.boundary_id, self.config.model.context)

    def final_metrics(self, data: TranslationData, split: Split, measurement: Measurement) -> Metrics:
        return self._scores(data, split, Search())

    def validation_metrics(self, data: TranslationData) -> dict[str, float]:
        sources, references = _even_sample(data.pairs("valid"), VALIDATION_PAIRS)
        outputs = self._translate(sources, Search(beam=1), advance=lambda _: None)  # Training has its own progress bar.
        return {"bleu": bleu_metrics(outputs, references, self.config.data.target)["bleu"]}

    def samples(self, data: TranslationData) -> list[dict[str, str]]:
        sources, references = _even_sample(data.pairs("valid"), SAMPLE_PAIRS)
        rows = zip(sources, self.translate(sources), references, strict=True)
        return [{"source": source, "translation": output, "reference": reference} for source, output, reference in rows]

    def _scores(self, data: TranslationData, split: Split, search: Search) -> Metrics:
        sources, references = zip(*data.pairs(split), strict=True)
        outputs = self.translate(sources, search.beam, search.length_penalty)
        overlong = int((data.corpus.tokens(split).lengths.max(1) > self.config.model.context).sum())
        settings = {"overlong_pairs": overlong, "beam": search.beam, "length_penalty": search.length_penalty}
        return translation_metrics(outputs, references, self.config.data.target) | settings

    def _score_file(self, path: str | Path, references: list[str]) -> Metrics:
        lines = list(read_lines(path))  # UTF-8, as `translate` writes it, whatever the corpus was saved in.
        require(
            len(lines) == len(references),
            f"{path} has {len(lines)} lines, but there are {len(references)} references; "
            "give one line for each, or check --data and --split.",
        )
        return translation_metrics(lines, references, self.config.data.target)

    def _translate(self, lines: Sequence[str], search: Search, advance: Callable[[float], None]) -> list[str]:
        parts = fitting_parts(self.codec, lines, self.config.model.context)
        sources = [part for line in parts for part in line]
        limits = np.minimum([2 * len(source) + 10 for source in sources], self.config.model.context)
        budget = _SEARCH_TOKENS.get(self.device.type, _ACCELERATOR_SEARCH_TOKENS) // search.beam
        outputs = np.empty(len(sources), dtype=object)
        for rows in sorted_batches(limits, budget):
            outputs[rows] = self._search([sources[row] for row in rows], limits[rows], search)
            advance(len(rows) / len(sources))
        in_order = iter(outputs)
        return [" ".join(filter(None, islice(in_order, len(line)))) for line in parts]

    @torch.inference_mode()
    def _search(self, sources: list[list[int]], limits: np.ndarray, search: Search) -> list[str]:
        model, most = self.model.eval(), torch.from_numpy(limits).to(self.device)
        source = model.encode(*(tensor.to(self.device) for tensor in pad_rows(sources)))
        found = beam_search(model.decoder, model.vocabulary, source, most, self.codec.boundary_id, search)
        return [decode_sentence(self.codec, ids) for ids in found]


def _even_sample(pairs: list[Pair], size: int) -> tuple[Sequence[str], Sequence[str]]:
    """The sources and targets of at most `size` pairs."""
    sources, targets = zip(*pairs[:: -(-len(pairs) // size)], strict=True)
    return sources, targets
