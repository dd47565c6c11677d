"""From lines of text to their translations: sentence splitting, batched search, and checks of the output."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import compress, islice
from typing import NamedTuple, Protocol

import numpy as np
import torch

from pcformer.config import Config
from pcformer.console import warn
from pcformer.data.batches import pad_rows, sorted_batches
from pcformer.data.literals import Literals, unmasked
from pcformer.data.sentences import (
    UNKNOWN,
    decode_sentence,
    encode_sentences,
    fitting_parts,
    join_sentences,
    split_sentences,
    target_spacing,
)
from pcformer.data.tokenizer import Tokenizer
from pcformer.data.translation import pair_batch
from pcformer.decoding.beam import BeamSettings, Correction, beam_search
from pcformer.decoding.generation_config import with_penalties
from pcformer.decoding.unknown import UnknownCharacters
from pcformer.tasks.translation_model import TranslationModel

LEAST_CONTRAST, CLEAR_CONTRAST = 2.0, 5.0
"""In nats. Below the first, two sources say the same to the model. Above the second, a translation tells them apart."""
_SCORED_TOKENS = 1024
# Hypotheses in one search, times the tokens that each may reach.
_SEARCH_TOKENS = {"cpu": 2**15}
_ACCELERATOR_SEARCH_TOKENS = 2**17


class CorrectionSource(Protocol):
    """What a translator asks of a memory. A `reach` is the range of the memory's entries that a sentence may use."""

    def __len__(self) -> int: ...

    def correction_of(self, source: str, reach: range) -> str | None:
        """The latest correction of this very text."""

    def corrections(self, reach: range) -> Iterable[str]:
        """The corrected translations, the latest first."""

    def near_matches(self, source: str, reach: range) -> list[str]:
        """Corrected sources that are nearly this one."""

    def correction(self, sources: Sequence[list[int]], reaches: Sequence[range]) -> Correction:
        """Changes the logits in a search for these sources."""


class Sentence(NamedTuple):
    text: str
    reach: range = range(0)
    """The entries of the memory that it may use."""


class Translation(NamedTuple):
    text: str
    split: bool = False
    """Whether the source did not fit the context, and was translated in parts."""
    truncated: bool = False
    """Whether the search stopped at the limit of tokens."""


class Translated(NamedTuple):
    lines: list[str]
    sentences: list[tuple[str, Translation]]
    unknown: list[str]
    """The characters of the sources that the vocabulary lacks."""

    @property
    def truncated(self) -> list[str]:
        return [source for source, translation in self.sentences if translation.truncated]

    def warn(self, context: int) -> None:
        if marked := [line for line in self.lines if UNKNOWN in line]:
            warn(f"{UNKNOWN} stands for a character that the model cannot write, in {quoted(marked)}.")
        if lost := [one for one in self.unknown if any(one in s and one not in t.text for s, t in self.sentences)]:
            warn(f"the model's vocabulary lacks {' '.join(lost):.200}, so it could not read the words with them.")
        if split := [source for source, translation in self.sentences if translation.split]:
            warn(f"{quoted(split)} went beyond model.context {context}, and had to be translated in parts.")
        if self.truncated:
            warn(
                f"the translation of {quoted(self.truncated)} stopped at the limit of tokens. "
                f"--max_tokens sets it, up to --model.context {context}."
            )


def quoted(sentences: list[str]) -> str:
    return f'"{sentences[0].strip():.40}"' + (f" and {len(sentences) - 1:,} more" if sentences[1:] else "")


class Translator:
    def __init__(
        self,
        model: TranslationModel,
        codec: Tokenizer,
        config: Config,
        search: BeamSettings,
        memory: CorrectionSource | None = None,
    ) -> None:
        self.model, self.codec, self.config, self.search, self.memory = model, codec, config, search, memory
        self.device, self.context = model.vocabulary.output_weight.device, config.model.context
        self.characters = UnknownCharacters(codec)

    def translate(
        self,
        lines: Sequence[str],
        whole_lines: bool = False,
        advance: Callable[[float], None] | None = None,
        reaches: Sequence[range] | None = None,
    ) -> Translated:
        """`advance` is told each further share of the work that is done. By default a line may use all the memory."""
        reaches = [range(len(self.memory or ()))] * len(lines) if reaches is None else reaches
        by_line = [self._sentences(Sentence(*line), whole_lines) for line in zip(lines, reaches, strict=True)]
        sentences, unknown = [one for line in by_line for one in line], self.codec.unknown_characters(lines)
        corrected = [self._correction_of(sentence) for sentence in sentences]
        others = [sentence for sentence, text in zip(sentences, corrected, strict=True) if text is None]
        literals = Literals(unknown)
        found = iter(self._verified(others, self._with_literals(others, literals, advance), literals))
        translations = [next(found) if text is None else Translation(text) for text in corrected]
        texts = (translation.text for translation in translations)
        pairs = [(sentence.text, translation) for sentence, translation in zip(sentences, translations, strict=True)]
        return Translated([join_sentences(islice(texts, len(line))) for line in by_line], pairs, unknown)

    def _sentences(self, line: Sentence, whole_lines: bool) -> list[Sentence]:
        if whole_lines or self._correction_of(line) is not None:
            return [line]
        return [Sentence(text, line.reach) for text in split_sentences(line.text, self.config.data.source)]

    def _correction_of(self, sentence: Sentence) -> str | None:
        return self.memory.correction_of(*sentence) if self.memory else None

    def _verified(self, sentences: list[Sentence], found: list[Translation], literals: Literals) -> list[Translation]:
        """Fall back on the model's own translation where the memory's might as well translate a corrected near match.

        The contrast of a translation y is ln p(y | source) - ln p(y | near match). It is high if y keeps what differs.
        """

        def contrasts(matches: list[tuple[int, str]], texts: list[str]) -> np.ndarray:
            own = self.log_probabilities([sentences[row].text for row, _ in matches], texts)
            return own - self.log_probabilities([match for _, match in matches], texts)

        if not self.memory:
            return found
        matches = [(row, match) for row, one in enumerate(sentences) for match in self.memory.near_matches(*one)]
        contrast = contrasts(matches, [found[row].text for row, _ in matches])
        # A copy of the source has a high contrast, and is no translation.
        contrast[[found[row].text == sentences[row].text.strip() for row, _ in matches]] = -np.inf
        matches, contrast = [*compress(matches, contrast < CLEAR_CONTRAST)], contrast[contrast < CLEAR_CONTRAST]
        rows = list(dict.fromkeys(row for row, _ in matches))
        plain = [Sentence(sentences[row].text) for row in rows]
        alone = dict(zip(rows, self._with_literals(plain, literals), strict=True))
        possible = contrasts(matches, [alone[row].text for row, _ in matches])
        misled = {row for row, _ in compress(matches, (possible > LEAST_CONTRAST) & (contrast < possible / 2))}
        return [alone[row] if row in misled else translation for row, translation in enumerate(found)]

    def _with_literals(
        self, sentences: list[Sentence], literals: Literals, advance: Callable[[float], None] | None = None
    ) -> list[Translation]:
        """A sentence that loses a literal is tried again: with stand-ins, then without the memory, then in parts."""

        def broken() -> list[int]:
            pairs = enumerate(zip(sentences, translations, strict=True))
            return [row for row, (one, out) in pairs if not literals.survive(one.text, out.text, not one.reach)]

        translations = self.decode(sentences, advance)
        masks = {row: literals.masked(sentences[row].text, translations[row].text) for row in broken()}
        masks = {row: mask for row, mask in masks.items() if mask[1]}
        again = self.decode([Sentence(text, sentences[row].reach) for row, (text, _) in masks.items()])
        for (row, (_, replaced)), translation in zip(masks.items(), again, strict=True):
            translations[row] = translation._replace(text=unmasked(translation.text, replaced))

        texts = {row: sentences[row].text for row in broken()}
        parts = {row: [text] if sentences[row].reach else literals.parts(text) for row, text in texts.items()}
        # A source without literals has nothing to be cut at.
        parts = {row: own for row, own in parts.items() if sentences[row].reach or literals.spans(texts[row])}
        worded = [Sentence(part) for own in parts.values() for part in own if literals.has_words(part)]
        found = iter(self._with_literals(worded, literals) if worded else [])
        for row, own in parts.items():
            done = [next(found) if literals.has_words(part) else Translation(part.strip()) for part in own]
            text = "".join(map(_in_place_of, own, (one.text for one in done))).strip()
            translations[row] = Translation(text, any(one.split for one in done), any(one.truncated for one in done))
        return translations

    def decode(self, sentences: list[Sentence], advance: Callable[[float], None] | None = None) -> list[Translation]:
        """What the model writes, with the characters that its vocabulary lacks put back."""
        parts = fitting_parts(self.codec, [sentence.text for sentence in sentences], self.context)
        reaches = [sentence.reach for sentence, own in zip(sentences, parts, strict=True) for _ in own]
        found, translations = iter(self.search_ids([part for own in parts for part in own], reaches, advance)), []
        for sentence, own in zip(sentences, parts, strict=True):
            outputs = list(islice(found, len(own)))
            text = join_sentences(decode_sentence(self.codec, ids) for ids in outputs)
            if UNKNOWN in text:
                corrections = self.memory.corrections(sentence.reach) if self.memory else ()
                scores = partial(self._continuing, sentence.text)
                text = self.characters.restored(text, sentence.text, corrections, scores)
            limits = (self.search.limit(len(source), self.context) for source in own)
            truncated = any(len(ids) >= limit for ids, limit in zip(outputs, limits, strict=True))
            translations.append(Translation(text, len(own) > 1, truncated))
        return translations

    @torch.inference_mode()
    def search_ids(
        self, sources: list[list[int]], reaches: Sequence[range] = (), advance: Callable[[float], None] | None = None
    ) -> list[list[int]]:
        """Beam search in batches of similar length."""
        model, search, end, start = self.model.eval(), self.search, self.codec.boundary_id, self.codec.start_id
        limits = np.array([search.limit(len(source), self.context) for source in sources], dtype=np.int64)
        budget = _SEARCH_TOKENS.get(self.device.type, _ACCELERATOR_SEARCH_TOKENS) // search.beam
        outputs: dict[int, list[int]] = {}
        for rows in sorted_batches(np.maximum(limits, [len(source) for source in sources]), budget):
            ids, most = [sources[row] for row in rows], torch.from_numpy(limits[rows]).to(self.device)
            encoded = model.encode(*(tensor.to(self.device) for tensor in pad_rows(ids)))
            reach = [reaches[row] for row in rows] if reaches else []
            correct = self.memory.correction(ids, reach) if self.memory and any(reach) else None
            correct = with_penalties(self.codec, correct)
            found = beam_search(model.decoder, model.vocabulary, encoded, most, end, search, start, correct)
            outputs.update(zip(rows, found, strict=True))
            if advance:
                advance(len(rows) / len(sources))
        return [outputs[row] for row in range(len(sources))]

    @torch.inference_mode()
    def log_probabilities(self, sources: Sequence[str], targets: Sequence[str], ended: bool = True) -> np.ndarray:
        """ln p(target | source), with teacher forcing. Unless `ended`, the translation only starts with the target."""
        wanted = encode_sentences(self.codec, targets, target_spacing(self.config.data))
        pairs = list(
            zip(encode_sentences(self.codec, sources), (ids if ended else ids[:-1] for ids in wanted), strict=True)
        )
        totals, model = np.zeros(len(pairs)), self.model.eval()
        for rows in sorted_batches(np.array([max(map(len, pair)) for pair in pairs], dtype=np.int64), _SCORED_TOKENS):
            batch = pair_batch([pairs[row] for row in rows], self.codec.start_id, self.context).to(self.device)
            totals[rows] = (
                -model.vocabulary.token_losses(model.decode(batch).hidden, batch.targets).sum(1).cpu().numpy()
            )
        return totals

    def _continuing(self, source: str, beginnings: list[str]) -> list[float]:
        return self.log_probabilities([source] * len(beginnings), beginnings, ended=False).tolist()


def _in_place_of(part: str, translation: str) -> str:
    """With the part's spaces around it, and without a full stop that the model added to a fragment."""
    if not part.strip():
        return part
    if not part.rstrip().endswith("."):
        translation = translation.removesuffix(".")
    if part.rstrip()[-1] in ",;:" and translation[-1:].isalnum():
        translation += part.rstrip()[-1]
    return f"{' ' if part[0].isspace() else ''}{translation}{' ' if part[-1].isspace() else ''}"
