"""Translation: a standard encoder, and the decoder with cross-attention."""

import pkgutil
from collections.abc import Sequence
from itertools import starmap
from pathlib import Path
from typing import ClassVar, Protocol

import torch

from pcformer.config import Config, expand_home
from pcformer.console import progress
from pcformer.data.batches import Batch
from pcformer.data.module import Split
from pcformer.data.readers.lines import read_lines
from pcformer.data.readers.parallel import Pair
from pcformer.data.sentences import encode_sentences, target_spacing
from pcformer.data.tokenizer import Tokenizer, load_tokenizer
from pcformer.data.translation import TranslationData, pair_batch, source_prefix
from pcformer.decoding.beam import BeamSettings
from pcformer.errors import require
from pcformer.model.decoder import LayerClass
from pcformer.report.surprise import Surprise, SurpriseReport, TextSurprise
from pcformer.tasks.bleu import bleu_metrics, score_hypotheses, translation_metrics
from pcformer.tasks.measurement import Measurement, layer_errors
from pcformer.tasks.settings import TEXT_SETTINGS
from pcformer.tasks.task import Metric, Metrics, Task
from pcformer.tasks.translation_model import TranslationModel
from pcformer.tasks.translator import CorrectionSource, Translator, quoted

VALIDATION_PAIRS = 512
SAMPLE_PAIRS = 8


class CorrectionMemory(CorrectionSource, Protocol):
    """What the task asks of its memory, which `pcformer.memory.translation` implements."""

    def learn(self, corrections: str | Path | Sequence[Pair], whole_lines: bool = False) -> None: ...

    def prepare(self) -> None:
        """Get ready for searches that may use all of it."""

    def evaluate(
        self, pairs: Sequence[Pair], documents: Sequence[str], search: BeamSettings, whole_lines: bool
    ) -> Metrics: ...

    def save(self, file: str | Path | None = None) -> None: ...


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

    evaluate_options = "beam", "length_penalty", "max_tokens", "whole_lines", "hypotheses", "documents"
    memory_class: ClassVar[str] = "pcformer.memory.translation:TranslationMemory"

    memory: CorrectionMemory | None = None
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
        beam: int = BeamSettings.beam,
        length_penalty: float = BeamSettings.length_penalty,
        max_tokens: int | None = None,
        whole_lines: bool = False,
    ) -> list[str]:
        """One line for each line, in order. Each sentence is translated apart, unless `whole_lines`."""
        require(not isinstance(lines, str), "translate takes a list of lines, not one string.")
        search = BeamSettings(beam, length_penalty, max_tokens)
        if self.memory is not None:
            self.memory.prepare()
        with progress("Translating", total=1) as advance:
            translated = self.translator(search, self.memory).translate(lines, whole_lines, advance)
        translated.warn(self.config.model.context)
        return translated.lines

    def translator(self, search: BeamSettings, memory: CorrectionSource | None = None) -> Translator:
        return Translator(self.model, self.codec, self.config, search, memory)

    def open_memory(self, file: str | Path | None = None, size: int | None = None) -> CorrectionMemory:
        """A memory of at most `size` tokens, from `file` if that exists. Its `save` writes the file."""
        return pkgutil.resolve_name(self.memory_class)(self, file, size)

    def learn(self, source: str, correction: str, whole_lines: bool = False) -> None:
        """Remember the model's errors on this translation of the source. It takes one pass and no gradient."""
        self.learn_corrections([(source, correction)], whole_lines)

    def learn_corrections(self, corrections: str | Path | Sequence[Pair], whole_lines: bool = False) -> None:
        """As `learn` for each of these pairs in turn, or for those of a TMX file or of any parallel text."""
        self.memory = self.open_memory() if self.memory is None else self.memory
        self.memory.learn(corrections, whole_lines)

    def evaluate(
        self,
        data: str | Path | None = None,
        split: Split = "valid",
        beam: int = BeamSettings.beam,
        length_penalty: float = BeamSettings.length_penalty,
        hypotheses: str | Path | None = None,
        max_tokens: int | None = None,
        whole_lines: bool = False,
        memory: CorrectionMemory | bool = False,
        documents: str | Path | None = None,
    ) -> Metrics:
        """The loss, BLEU and chrF of the model alone; or, given a file of `hypotheses`, the BLEU and chrF of its lines.

        With a `memory`, each reference is learned once its line has been translated. A file of `documents`, with an id
        for each line, makes each document start afresh.
        """
        require(documents is None or memory is not False, "--documents resets a memory; add --memory.")
        search = BeamSettings(beam, length_penalty, max_tokens)
        module, split = self.open_data(data, split)
        if hypotheses is not None:
            return score_hypotheses(hypotheses, module.config, split)
        if memory is not False:
            memory = self.open_memory() if memory is True else memory
            pairs = module.pairs(split)
            metrics = memory.evaluate(pairs, self._document_ids(documents, len(pairs)), search, whole_lines)
            return metrics | {"beam": beam, "length_penalty": length_penalty}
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
        require(max(len(given), len(ids) + 1) <= context, f"{quoted([source])} goes beyond model.context {context}.")
        # A token's error arises when it is read, so a further token makes the last one an input too.
        batch = pair_batch([(given, [*ids, ids[-1]])], self.codec.start_id, context).to(self.device)
        output = self.model.eval().decode(batch)
        surprisal = self.model.vocabulary.token_losses(output.hidden, batch.targets)[0, :-1].tolist()
        return Surprise([*self.codec.pieces(ids[:-1]), "\n"], layer_errors(output)[:, 0, 1:].tolist(), surprisal)

    def surprise_report(
        self, path: Path | None, text: str | None, sequence: int | None, memory: CorrectionMemory | None = None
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
        return self._scores(data, split, BeamSettings())

    def validation_metrics(self, data: TranslationData) -> dict[str, float]:
        sources, references = _even_sample(data.pairs("valid"), VALIDATION_PAIRS)
        outputs = self.translator(BeamSettings(beam=1)).translate(sources).lines
        return {"bleu": bleu_metrics(outputs, references, self.config.data.target)["bleu"]}

    def samples(self, data: TranslationData) -> list[dict[str, str]]:
        sources, references = _even_sample(data.pairs("valid"), SAMPLE_PAIRS)
        rows = zip(sources, self.translator(BeamSettings()).translate(sources).lines, references, strict=True)
        return [{"source": source, "translation": output, "reference": reference} for source, output, reference in rows]

    def _document_ids(self, file: str | Path | None, count: int) -> list[str]:
        if file is None:
            return [""] * count
        ids = [line.strip() for line in read_lines(expand_home(file), self.input_encoding)]
        require(len(ids) == count, f"{file} has {len(ids)} lines; give one id for each of the {count} pairs.")
        return ids

    def _scores(self, data: TranslationData, split: Split, search: BeamSettings, whole_lines: bool = False) -> Metrics:
        sources, references = zip(*data.pairs(split), strict=True)
        with progress("Translating", total=1) as advance:
            translated = self.translator(search).translate(sources, whole_lines, advance)
        return translation_metrics(translated.lines, references, self.config.data.target) | {
            "overlong_pairs": int((data.corpus.tokens(split).lengths.max(1) > self.config.model.context).sum()),
            "stopped_at_limit": len(translated.truncated),
            **({"unknown_characters": "".join(translated.unknown)} if translated.unknown else {}),
            "beam": search.beam,
            "length_penalty": search.length_penalty,
        }


def _even_sample(pairs: list[Pair], size: int) -> tuple[Sequence[str], Sequence[str]]:
    """The sources and targets of at most `size` pairs."""
    sources, targets = zip(*pairs[:: -(-len(pairs) // size)], strict=True)
    return sources, targets
