"""The forms in which conversations and instructions are saved, each read as a `Dialogue`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from pcformer.config import DataConfig
from pcformer.console import mention
from pcformer.data.chat_template import ChatTemplate, Markup
from pcformer.data.readers.columns import Column, TableFile, missing
from pcformer.data.readers.delimited import SEPARATORS
from pcformer.data.readers.files import format_of
from pcformer.data.readers.lines import read_lines
from pcformer.data.readers.messages import Dialogue, as_dialogue, as_text, holds_messages, message_list
from pcformer.data.readers.records import SAMPLED_ROWS, SparseJsonFile
from pcformer.data.readers.tables import ARROW_SUFFIXES, JSON_SUFFIXES, holds_table, is_table, open_table, text_column
from pcformer.data.tokenizer import Tokenizer
from pcformer.errors import UserError, require

SAMPLED_LINES = 1000


@dataclass
class ConversationFile(ABC):
    path: Path
    markup: Markup | None = field(default=None, kw_only=True)
    """Of the model's chat template, if the file is already in that."""

    @abstractmethod
    def dialogues(self) -> Iterator[tuple[int, Dialogue]]:
        """Each with its line, or its row in a file that has no line for each."""

    def notes(self) -> Iterator[str]:
        """What is left out or assumed in reading it."""
        return iter(())

    def place(self, number: int) -> str:
        return f"{self.path}, {'row' if format_of(self.path) in (*ARROW_SUFFIXES, '.json') else 'line'} {number}"

    @property
    def form(self) -> list[Any]:
        """All that decides what is read from the file's bytes."""
        return [type(self).__name__, format_of(self.path), repr(self.markup)]


@dataclass
class _Table(ConversationFile):
    table: TableFile
    columns: list[Column]

    @abstractmethod
    def dialogue(self, cells: dict[str, Any]) -> Dialogue:
        """The cells are named by their columns' settings."""

    def dialogues(self) -> Iterator[tuple[int, Dialogue]]:
        for number, cells in self.rows():
            try:
                yield number, self.dialogue(cells)
            except UserError as error:
                raise UserError(f"{self.place(number)}: {error}.") from None

    def rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        names = [column.setting for column in self.columns]
        return ((number, dict(zip(names, cells, strict=True))) for number, cells in self.table.rows(self.columns))

    def sample(self, setting: str) -> list[Any]:
        return [cells[setting] for _, cells in islice(self.rows(), SAMPLED_ROWS) if cells[setting]]

    def is_plausible(self) -> bool:
        """Whether columns that were found by their usual names hold what those names suggest."""
        return True

    def notes(self) -> Iterator[str]:
        return self.table.notes(self.columns)

    @property
    def form(self) -> list[Any]:
        return [*super().form, [column.names for column in self.columns]]


_MESSAGES, _PROMPT, _COMPLETION = "data.messages_column", "data.prompt_column", "data.completion_column"
_TEXT = "data.text_column"
_SYSTEM, _INPUT = Column("system", ("system", "system_prompt")), Column("input", ("input", "context"))


class _MessagesTable(_Table):
    """OpenAI's `messages`, and ShareGPT's `conversations`."""

    def dialogue(self, cells: dict[str, Any]) -> Dialogue:
        return as_dialogue(as_text(cells.get("system")), [], message_list(cells[_MESSAGES]))

    def is_plausible(self) -> bool:
        return any(map(holds_messages, self.sample(_MESSAGES)))


class _PromptTable(_Table):
    """A prompt and its completion, as texts or as lists of messages. Alpaca's `input` follows its `instruction`."""

    def dialogue(self, cells: dict[str, Any]) -> Dialogue:
        prompt, completion = cells[_PROMPT], cells[_COMPLETION]
        if self.markup:
            asked, answer = as_text(prompt), as_text(completion)
            given = max(0, asked.count(self.markup.reply_start) - 1)
            return Dialogue(text=asked + answer, given_replies=given) if answer.strip() else Dialogue()
        if holds_messages(prompt):
            earlier = message_list(prompt)
        else:
            parts = as_text(prompt), as_text(cells.get("input"))
            earlier = [{"role": "user", "content": "\n\n".join(part for part in parts if part.strip())}]
        # Beside a plain prompt, a text that looks like a list of messages is the answer that was asked for.
        if holds_messages(completion) and (holds_messages(prompt) or not isinstance(completion, str)):
            replies = message_list(completion)
        else:
            replies = [{"role": "assistant", "content": completion}]
        return as_dialogue(as_text(cells.get("system")), earlier, replies)


class _TemplatedTable(_Table):
    def dialogue(self, cells: dict[str, Any]) -> Dialogue:
        return Dialogue(text=as_text(cells[_TEXT]))


@dataclass
class _TemplatedText(ConversationFile):
    """After a reply, a conversation goes on if the text does as the template would. Anything else starts a new one."""

    encoding: str
    markup: Markup = field(kw_only=True)

    def dialogues(self) -> Iterator[tuple[int, Dialogue]]:
        exchanges, line, first_line, text = self._exchanges(), 1, 1, ""
        next_turn = self.markup.next_turn.rstrip(" ") if self._marks_starts() else None
        for exchange in exchanges:
            if not text or next_turn is None or not exchange.startswith(next_turn):
                if text:
                    yield first_line, Dialogue(text=text)
                first_line, text = line + exchange.count("\n", 0, len(exchange) - len(exchange.lstrip())), ""
            text, line = text + exchange, line + exchange.count("\n")
        if text:
            yield first_line, Dialogue(text=text)

    def notes(self) -> Iterator[str]:
        if len(list(islice(self._exchanges(), 2))) > 1 and not self._marks_starts():
            yield (
                "nothing in it marks where a conversation starts, so each exchange is read as one. "
                "To keep turns together, put a blank line between conversations"
            )

    def _marks_starts(self) -> bool:
        next_turn = self.markup.next_turn.rstrip(" ")
        return not all(exchange.startswith(next_turn) for exchange in islice(self._exchanges(), 1, None))

    def _exchanges(self) -> Iterator[str]:
        """The text, cut after the end token of each reply."""
        start, end, text = self.markup.reply_start, self.markup.end, ""
        for line in read_lines(self.path, self.encoding):
            text += f"{line}\n"
            while end in line and (at := text.find(start)) >= 0 and (stop := text.find(end, at + len(start))) >= 0:
                yield text[: stop + len(end)]
                text = text[stop + len(end) :]
        if text.strip():
            yield text


def open_conversations(
    path: Path, config: DataConfig, tokenizer: Tokenizer | None, insist: bool = False
) -> ConversationFile | None:
    """None if the file is running text. With `insist`, it must have the columns that the settings name.

    Without it, the usual forms will do too, so that a run can be evaluated on a file of another form.
    """
    named = _named_forms(config)
    if not (is_table(path) or (config.reading_version >= 3 and _has_header(path, config, named + _USUAL_FORMS))):
        require(not (insist and named), f"{path} is no table, so it has no columns; leave out {_settings(named)}.")
        return _templated_text(path, config, tokenizer) if config.reading_version >= 3 else None
    is_json = format_of(path) in JSON_SUFFIXES
    table = SparseJsonFile(path, config.encoding) if is_json else open_table(path, config.encoding)
    for kind, columns in named:
        if table.has(columns):
            return _opened(kind, table, columns, tokenizer)
        if insist and (headers := list(islice(table.headers(), len(SEPARATORS)))):
            absent = [column for column in columns if not table.has([column])] or columns
            raise missing(absent[0], max(headers, key=len), str(path))
    if config.reading_version < 3:
        return _for_older_run(table, config)
    is_text = config.text_column and table.has([text_column(config)])
    return (None if is_text else _in_usual_form(table, tokenizer)) or _templated_table(table, config, tokenizer)


def _has_header(path: Path, config: DataConfig, forms: list["_Form"]) -> bool:
    """Whether it is a .txt file with a table in it."""
    wanted = [text_column(config)], *(columns for _, columns in forms)
    return any(holds_table(path, columns, config.encoding) for columns in wanted)


def _in_usual_form(table: TableFile, tokenizer: Tokenizer | None) -> _Table | None:
    files = (_opened(kind, table, columns, tokenizer) for kind, columns in _USUAL_FORMS if table.has(columns))
    return next((file for file in files if file.is_plausible()), None)


def _for_older_run(table: TableFile, config: DataConfig) -> _Table | None:
    """Whatever was running text to that run stays so: a column of text, or the only column if it holds strings."""
    file = None if table.has([text_column(config)]) else _in_usual_form(table, None)
    return None if isinstance(file, _MessagesTable) and isinstance(file.sample(_MESSAGES)[0], str) else file


def _opened(kind: type[_Table], table: TableFile, columns: list[Column], tokenizer: Tokenizer | None) -> _Table:
    """With the optional columns that the table has. In JSON, any later row may bring one."""
    taken = {name.casefold() for column in columns for name in column.names}
    optional = [_SYSTEM, _INPUT] if columns[0].names[0] == "instruction" else [_SYSTEM]
    optional = [column for column in optional if taken.isdisjoint(column.names)]
    present = [one for one in optional if isinstance(table, SparseJsonFile) or table.has([*columns, one])]
    file = kind(table.path, table, columns + present)
    return _with_templated_prompts(file, tokenizer) if kind is _PromptTable else file


_Form = tuple[type[_Table], list[Column]]
_REPLY = Column(_COMPLETION, ("completion", "output", "response"))
_USUAL_FORMS: list[_Form] = [
    *((_MessagesTable, [Column(_MESSAGES, (name,))]) for name in ("messages", "conversations", "conversation")),
    *((_PromptTable, [Column(_PROMPT, (name,)), _REPLY]) for name in ("instruction", "prompt")),
]


def _named_forms(config: DataConfig) -> list[_Form]:
    if config.messages_column:
        return [(_MessagesTable, [Column(_MESSAGES, (config.messages_column,))])]
    if not (config.prompt_column or config.completion_column):
        return []
    prompt = Column(_PROMPT, (config.prompt_column,) if config.prompt_column else ("prompt", "instruction"))
    completion = Column(_COMPLETION, (config.completion_column,)) if config.completion_column else _REPLY
    return [(_PromptTable, [prompt, completion])]


def _settings(forms: list[_Form]) -> str:
    return " and ".join(column.setting for _, columns in forms for column in columns)


def _markup(tokenizer: Tokenizer | None, texts: Sequence[Any]) -> Markup | None:
    """The template is rendered only if these texts spell a special token, since that imports `transformers`."""
    if tokenizer is None or not tokenizer.special.chat_template:
        return None
    spelt = any(isinstance(text, str) and tokenizer.special_pattern.search(text) for text in texts)
    return ChatTemplate(tokenizer).markup if spelt else None


def _templated_text(path: Path, config: DataConfig, tokenizer: Tokenizer | None) -> ConversationFile | None:
    if tokenizer is None or not tokenizer.special.chat_template:
        return None
    start = "\n".join(islice(read_lines(path, config.encoding), SAMPLED_LINES))
    markup = _markup(tokenizer, [start])
    return _TemplatedText(path, config.encoding, markup=markup) if markup and markup.matches(start) else None


def _templated_table(table: TableFile, config: DataConfig, tokenizer: Tokenizer | None) -> ConversationFile | None:
    if tokenizer is None or not tokenizer.special.chat_template:
        return None
    header = next(table.headers(), [])
    only = Column(_TEXT, tuple(header)) if len(header) == 1 and not config.text_column else None
    column = text_column(config) if table.has([text_column(config)]) else only
    if column is None:
        return None
    file = _TemplatedTable(table.path, table, [column])
    texts = file.sample(_TEXT)
    file.markup = markup = _markup(tokenizer, texts)
    templated = sum(isinstance(text, str) and markup.matches(text) for text in texts) if markup else 0
    if 0 < 2 * templated <= len(texts):
        mention(
            f"Warning: {templated} of the first {len(texts)} rows of {table.path} are in the model's chat template. "
            "Since most are not, all are read as ordinary characters; give the conversations a file of their own."
        )
    return file if 2 * templated > len(texts) else None


def _with_templated_prompts(file: _Table, tokenizer: Tokenizer | None) -> _Table:
    """Most prompts decide, so that a user's message which imitates the template stays text."""
    prompts = file.sample(_PROMPT)
    if markup := _markup(tokenizer, prompts):
        texts = [prompt.strip() for prompt in prompts if isinstance(prompt, str)]
        templated = sum(text.startswith(markup.openings) and markup.reply_start.strip() in text for text in texts)
        file.markup = markup if 2 * templated > len(prompts) else None
    return file
