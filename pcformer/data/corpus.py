"""The splits of a model that reads tokens: their text, their tokenizer, and their token ids."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Protocol, Self, TypeVar

from pcformer.config.data import DataConfig
from pcformer.data.readers.conversations import ConversationFile, open_conversations
from pcformer.data.readers.files import name_of
from pcformer.data.readers.parallel import ParallelText, Part, split_parts
from pcformer.data.readers.sources import Split, own_path, reading_config
from pcformer.data.readers.text import Text, articles, stdlib_files
from pcformer.data.splits import Splits
from pcformer.data.subwords import given_tokenizer, train_tokenizer
from pcformer.data.tokenizer import Tokenizer
from pcformer.data.tokens import PairTokens, TokenStream, token_stream
from pcformer.errors import UserError, require


class SplitText(Protocol):
    """What a corpus needs of a split."""

    @property
    def digest(self) -> str: ...

    def lines(self) -> Iterable[str]: ...

    def hold_out(self) -> tuple[Self, Self]: ...


TextT = TypeVar("TextT", bound=SplitText)


class Corpus(Splits[TextT]):
    def __init__(self, config: DataConfig, tokenizer: Tokenizer | None = None) -> None:
        super().__init__(config)
        self._given_tokenizer = tokenizer

    @cached_property
    def chosen_tokenizer(self) -> Tokenizer | None:
        """The one that was passed, else `data.tokenizer`."""
        return self._given_tokenizer or (given_tokenizer(self.config.tokenizer) if self.config.tokenizer else None)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The chosen one, else one trained on the training split."""
        return self.chosen_tokenizer or self._trained_tokenizer()

    def _trained_tokenizer(self) -> Tokenizer:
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

    def hold_out(self, whole: TextT) -> tuple[TextT, TextT]:
        return whole.hold_out()


class TextCorpus(Corpus[Text]):
    """Running text."""

    def __init__(self, config: DataConfig, tokenizer: Tokenizer | None = None) -> None:
        super().__init__(config, tokenizer)
        self._conversation_files: dict[Split, list[ConversationFile]] = {}

    def read(self, split: Split) -> Text:
        files = self.required_files(split)
        require(
            not self.conversation_files(split),
            f"{name_of(files)} holds conversations, but running text is needed here; name some.",
        )
        return Text.of(files, reading_config(self.config, split))

    def conversation_files(self, split: Split) -> list[ConversationFile]:
        """The split's own files if they hold conversations, and none if they are running text."""
        if split not in self._conversation_files:
            config, paths = reading_config(self.config, split), [] if self._is_built_in(split) else self.files(split)
            opened = {path: open_conversations(path, config, self.chosen_tokenizer, split == "train") for path in paths}
            files, texts = list(filter(None, opened.values())), [path for path in paths if not opened[path]]
            if files and (texts := [path for path in texts if path.stat().st_size]):
                raise UserError(
                    f"{files[0].path} holds conversations, and {name_of(texts)} does not. "
                    "One split cannot mix the two; name the files of one kind."
                )
            self._conversation_files[split] = files
        return self._conversation_files[split]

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

    def __init__(self, config: DataConfig, tokenizer: Tokenizer | None = None) -> None:
        super().__init__(config, tokenizer)
        self._tokens: dict[Split, PairTokens] = {}

    def read(self, split: Split) -> ParallelText:
        return ParallelText.of(self.required_files(split), reading_config(self.config, split))

    def find(self, split: Split) -> list[Part]:
        return split_parts(self.config, split)

    def tokens(self, split: Split) -> PairTokens:
        if split not in self._tokens:
            self._tokens[split] = PairTokens(self.text(split), self.tokenizer)
        return self._tokens[split]
