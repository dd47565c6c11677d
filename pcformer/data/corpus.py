"""The splits of a model that reads tokens: their text, their tokenizer, and their token ids."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TypeVar

from pcformer.config.data import DataConfig
from pcformer.data.readers.parallel import ParallelText, Part, split_parts
from pcformer.data.readers.sources import Split, own_path, reading_config
from pcformer.data.readers.text import Text, articles, stdlib_files
from pcformer.data.splits import Splits
from pcformer.data.subwords import given_tokenizer, train_tokenizer
from pcformer.data.tokenizer import Tokenizer
from pcformer.data.tokens import PairTokens, TokenStream, token_stream

TextT = TypeVar("TextT", Text, ParallelText)


class Corpus(Splits[TextT]):
    text_class: type[TextT]

    def __init__(self, config: DataConfig, tokenizer: Tokenizer | None = None) -> None:
        super().__init__(config)
        self._given_tokenizer = tokenizer

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The one that was passed, else `data.tokenizer`, else one trained on the training split."""
        if self._given_tokenizer:
            return self._given_tokenizer
        if self.config.tokenizer:
            return given_tokenizer(self.config.tokenizer)
        text = self.text("train")
        return train_tokenizer(self.config, text.lines(), [text.digest, self.config.reading_version])

    @property
    def hashes(self) -> dict[str, str]:
        """Content hashes of the training and validation text."""
        return {"train": self.text("train").digest, "valid": self.text("valid").digest}

    def text(self, split: Split) -> TextT:
        if split == "train":  # A fault in the small split should not wait for the large one to be read.
            self.text("valid")
        return self[split]

    def read(self, split: Split) -> TextT:
        return self.text_class.of(self.required_files(split), reading_config(self.config, split))

    def hold_out(self, whole: TextT) -> tuple[TextT, TextT]:
        return whole.hold_out()


class TextCorpus(Corpus[Text]):
    """Running text."""

    text_class = Text

    def find(self, split: Split) -> list[Path]:
        return stdlib_files(self.config.seed)[split] if self._is_built_in(split) else super().find(split)

    def is_cut_from_training_data(self, split: Split) -> bool:
        """The built-in corpus is split anew under another version of Python."""
        return (self._is_built_in(split) and not self.config.valid) or super().is_cut_from_training_data(split)

    def _is_built_in(self, split: Split) -> bool:
        return not (self.config.train or self.config.hub or own_path(self.config, split))

    def tokens(self, split: Split) -> TokenStream:
        return token_stream(self.text(split), self.tokenizer)

    def documents(self, split: Split) -> Iterator[Iterable[str]]:
        """The lines of each file, row of a table, or article of WikiText. Read each before asking for the next."""
        return chain.from_iterable(map(articles, self.text(split).documents()))


class ParallelCorpus(Corpus[ParallelText]):
    """Sentence pairs, with one vocabulary for both languages."""

    text_class = ParallelText

    def __init__(self, config: DataConfig, tokenizer: Tokenizer | None = None) -> None:
        super().__init__(config, tokenizer)
        self._tokens: dict[Split, PairTokens] = {}

    def find(self, split: Split) -> list[Part]:
        return split_parts(self.config, split)

    def tokens(self, split: Split) -> PairTokens:
        if split not in self._tokens:
            self._tokens[split] = PairTokens(self.text(split), self.tokenizer)
        return self._tokens[split]
