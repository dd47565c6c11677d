"""Word substitution, with candidates from the user's list or from a masked language model."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from pcformer.config import expand_home
from pcformer.console import say
from pcformer.errors import UserError, in_one_line
from pcformer.robustness.options import ENCODER, MASKED_MODEL, Options
from pcformer.robustness.search import RankedSearch
from pcformer.robustness.word_lists import bare, in_place_of, read_word_list, replacements
from pcformer.robustness.words import Words

SUBSTITUTES_PER_WORD = 12
SHORTEST_WORD = 3
TEXTS_AT_ONCE = 16


class Synonyms(RankedSearch):
    """A model's substitutes must keep the sentence similar. A list is trusted, unless `--encoder` is given too."""

    name = "synonyms"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        source = str(options.synonyms or MASKED_MODEL)
        is_list = expand_home(source).is_file() or source.lower().endswith((".txt", ".csv", ".tsv"))
        self.listed = read_word_list(source) if is_list else {}
        self.masked = None if is_list else MaskedModel(source)
        encoder = options.encoder or (None if is_list else ENCODER)
        self.encoder = SentenceEncoder(encoder) if encoder else None

    @property
    def identity(self) -> Any:
        models = [model and model.name for model in (self.masked, self.encoder)]
        return [super().identity, self.listed, models, self.options.similarity]

    def candidates(self, texts: Sequence[Words]) -> list[list[list[str]]]:
        if self.masked is None:
            return [[replacements(word, self.listed) for word in words.words] for words in texts]
        return self.masked.substitutes(texts)

    def admits(self, originals: Sequence[str], texts: Sequence[str]) -> list[bool]:
        if self.encoder is None:
            return super().admits(originals, texts)
        return (self.encoder.similarity(originals, texts) >= self.options.similarity).tolist()


class AttackModel:
    """A model that serves the attack. It runs on the CPU, and never runs code from its folder."""

    loader: ClassVar[str]
    """The class of `transformers` that loads it."""
    option: ClassVar[str]

    def __init__(self, name: str) -> None:
        try:
            import transformers
        except ImportError:
            raise UserError(
                f"{name} needs an extra: pip install 'pcformer[pretrained]'. Or give --synonyms a word list."
            ) from None
        say(f"Loading {name}.")
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.name = name
        try:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            self.model = getattr(transformers, self.loader).from_pretrained(
                name, use_safetensors=True, trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            detail = in_one_line(error)
            raise UserError(f"Cannot load {name} ({detail:.200}); check {self.option}.") from None

    def _read(self, texts: Sequence[str]) -> Iterator[tuple[Any, Tensor]]:
        """For some texts at a time: their encoding, and the model's output at each token."""
        most = min(self.tokenizer.model_max_length, 512)
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            some = list(texts[start : start + TEXTS_AT_ONCE])
            encoding = self.tokenizer(some, padding=True, truncation=True, max_length=most, return_tensors="pt")
            with torch.no_grad():
                output = self.model(**encoding)[0]
            yield encoding, output


class MaskedModel(AttackModel):
    loader, option = "AutoModelForMaskedLM", "--synonyms"

    def substitutes(self, texts: Sequence[Words]) -> list[list[list[str]]]:
        """As in BERT-Attack (Li et al. 2020) the word is not masked, so its substitutes stay nearer to its meaning."""
        rows = (
            (encoding[row], logits)
            for encoding, output in self._read([" ".join(words.words) for words in texts])
            for row, logits in enumerate(output)
        )
        return [list(self._for_each_word(words, *row)) for words, row in zip(texts, rows, strict=True)]

    def _for_each_word(self, words: Words, encoding: Any, logits: Tensor) -> Iterator[list[str]]:
        """Only a word that is one token has substitutes: the likeliest other whole words at its position."""
        likeliest, start = logits.masked_fill(~self._whole_words, -torch.inf).topk(SUBSTITUTES_PER_WORD + 1), 0
        for word in words.words:
            core = bare(word)
            first, last = (encoding.char_to_token(start + word.index(core) + at) for at in (0, len(core) - 1))
            start += len(word) + 1
            usable = first is not None and first == last and core.isalpha() and len(core) >= SHORTEST_WORD
            others = [self._spellings[token] for token in likeliest.indices[first].tolist()] if usable else []
            yield [in_place_of(word, one) for one in dict.fromkeys(others) if one.isalpha() and one != core.lower()]

    @cached_property
    def _spellings(self) -> list[str]:
        """Each token as a lower-case word; empty if it continues a word."""
        lead = self.tokenizer.encode("a", add_special_tokens=False)
        texts = self.tokenizer.batch_decode([[*lead, token] for token in range(self.model.config.vocab_size)])
        return [text.partition(" ")[2].lower() for text in texts]

    @cached_property
    def _whole_words(self) -> Tensor:
        return torch.tensor([spelling.isalpha() for spelling in self._spellings])


class SentenceEncoder(AttackModel):
    loader, option = "AutoModel", "--encoder"

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._known: dict[str, Tensor] = {}

    def similarity(self, originals: Sequence[str], texts: Sequence[str]) -> Tensor:
        """The cosine between the mean token states of each pair."""
        self._known |= self._meanings([text for text in originals if text not in self._known])
        meanings = self._meanings(texts)
        return torch.stack([self._known[one] @ meanings[other] for one, other in zip(originals, texts, strict=True)])

    def _meanings(self, texts: Sequence[str]) -> dict[str, Tensor]:
        texts = sorted(texts, key=len)
        sums = (one for code, states in self._read(texts) for one in (states * code.attention_mask[..., None]).sum(1))
        return {text: F.normalize(total, dim=0) for text, total in zip(texts, sums, strict=True)}
