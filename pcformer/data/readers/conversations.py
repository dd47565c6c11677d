"""The forms in which conversations and instructions are saved, each read as a `Dialogue`."""

import ast
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from pcformer.config import DataConfig
from pcformer.console import mention
from pcformer.data.chat_template import ChatTemplate, Markup
from pcformer.data.readers.columns import Column, TableFile, missing
from pcformer.data.readers.files import format_of
from pcformer.data.readers.lines import read_lines
from pcformer.data.readers.records import SAMPLED_ROWS, SparseJsonFile
from pcformer.data.readers.tables import ARROW_SUFFIXES, JSON_SUFFIXES, holds_table, open_table, text_column
from pcformer.data.readers.text import is_text_table
from pcformer.data.tokenizer import Message, Tokenizer
from pcformer.errors import UserError, require

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "bing", "bard"), "assistant"),
}
TOOL_ROLES = {"tool", "function", "ipython", "observation", "function_call", "tool_call", "tool_response"}
SAMPLED_LINES = 1000

_LIST_OF_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value|name|weight)["']\s*:""")
_SURROGATE = re.compile("[\ud800-\udfff]")
_NO_TOOLS = (
    "it uses tools, which are not read from messages. Leave such conversations out, or render all with "
    "`apply_chat_template(..., tokenize=False)` and give them as a column `text`"
)


class Dialogue(NamedTuple):
    """One example: messages, or else a text that is already in the model's chat template."""

    messages: Sequence[Message] = ()
    replies: Sequence[int] = ()
    """The places of the messages that are to be learned."""
    text: str = ""
    unused: frozenset[str] = frozenset()
    """Keys of its messages that were not read."""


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
        return _dialogue(cells, [], _message_list(cells[_MESSAGES]))


class _PromptTable(_Table):
    """A prompt and its completion, as texts or as lists of messages. Alpaca's `input` follows its `instruction`."""

    def dialogue(self, cells: dict[str, Any]) -> Dialogue:
        prompt, completion = cells[_PROMPT], cells[_COMPLETION]
        if self.markup:
            return Dialogue(text=_text(prompt) + _text(completion))
        if _holds_messages(prompt):
            earlier = _message_list(prompt)
        else:
            parts = _text(prompt), _text(cells.get("input"))
            earlier = [{"role": "user", "content": "\n\n".join(part for part in parts if part.strip())}]
        # Beside a plain prompt, a text that looks like a list of messages is the answer that was asked for.
        if _holds_messages(completion) and (_holds_messages(prompt) or not isinstance(completion, str)):
            return _dialogue(cells, earlier, _message_list(completion))
        return _dialogue(cells, earlier, [{"role": "assistant", "content": completion}])


class _TemplatedTable(_Table):
    def dialogue(self, cells: dict[str, Any]) -> Dialogue:
        return Dialogue(text=_text(cells[_TEXT]))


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
    if config.reading_version < 3:
        return None
    named = _named_forms(config)
    wanted = [columns for _, columns in named + _USUAL_FORMS]
    if not (is_text_table(path, config) or any(holds_table(path, one, config.encoding) for one in wanted)):
        require(not (insist and named), f"{path} is no table, so it has no columns; leave out {_settings(named)}.")
        return _templated_text(path, config, tokenizer)
    is_json = format_of(path) in JSON_SUFFIXES
    table = SparseJsonFile(path, config.encoding) if is_json else open_table(path, config.encoding)
    text_is_chosen = config.text_column and table.has([text_column(config)])
    for kind, columns in named if text_is_chosen else named + _USUAL_FORMS:
        if table.has(columns):
            optional = [_SYSTEM, _INPUT] if columns[0].names == ("instruction",) else [_SYSTEM]
            taken = {name.casefold() for column in columns for name in column.names}
            present = [
                one for one in optional if taken.isdisjoint(one.names) and (is_json or table.has([*columns, one]))
            ]
            file = kind(path, table, columns + present)
            if kind is _PromptTable:
                return _with_templated_prompts(file, tokenizer)
            if (kind, columns) in named or any(map(_holds_messages, file.sample(_MESSAGES))):
                return file
        elif insist and (kind, columns) in named and (headers := list(islice(table.headers(), 4))):
            absent = [column for column in columns if not table.has([column])] or columns
            raise missing(absent[0], max(headers, key=len), str(path))
    return _templated_table(table, config, tokenizer)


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
    return [
        (
            _PromptTable,
            [prompt, Column(_COMPLETION, (config.completion_column,)) if config.completion_column else _REPLY],
        )
    ]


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


def _holds_messages(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(_LIST_OF_MESSAGES.match(cell))
    first = cell[0] if isinstance(cell, list) and cell else cell
    return isinstance(first, dict) and "type" not in first  # Parts of one content have a type.


def _message_list(cell: Any) -> list[Any]:
    if isinstance(cell, str):
        cell = _parsed(cell) if cell.strip() else []
    if isinstance(cell, dict):  # One message, or a list for each key, as `datasets` may store a list of objects.
        is_columnar = all(isinstance(values, list) for values in cell.values())
        return (
            [dict(zip(cell, row, strict=True)) for row in zip(*cell.values(), strict=False)] if is_columnar else [cell]
        )
    require(cell is None or isinstance(cell, list), f"found {cell!r:.40} instead of a list of messages")
    return cell or []


def _parsed(cell: str) -> Any:
    """A CSV cell holds JSON, or the `repr` that pandas writes. That of a numpy array has no commas."""
    for parse in json.loads, lambda text: ast.literal_eval(text.strip().replace("}\n {", "}, {")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(cell)
    raise UserError(f"found {cell!r:.40} instead of a list of messages in JSON")


def _dialogue(cells: dict[str, Any], prompt: list[Any], rest: list[Any]) -> Dialogue:
    """The assistant's messages in `rest` are the replies, unless their weight is 0 or nothing precedes them."""
    messages, replies, unused = list[Message](), list[int](), set[str]()
    for place, given in enumerate([*prompt, *rest]):
        require(
            isinstance(given, dict), f'found {given!r:.40} instead of a message such as {{"role": ..., "content": ...}}'
        )
        fields = {str(key).casefold(): value for key, value in given.items() if value not in (None, "", [], {})}
        role, content = _role(fields), _text(fields.pop("content", fields.pop("value", None)))
        weight = _text(fields.pop("weight", 1))
        require(weight in ("0", "0.0", "1", "1.0"), f"a message has the weight {weight:.40}, which must be 0 or 1")
        require(content or {"content", "value"} & {str(key).casefold() for key in given}, "a message has no `content`")
        if place == 0 and role != "system" and (system := _text(cells.get("system"))).strip():
            messages.append({"role": "system", "content": system})
        is_prompted = any(message["content"].strip() for message in messages)
        if role == "assistant" and place >= len(prompt) and float(weight) and content.strip() and is_prompted:
            replies.append(len(messages))
        messages.append({"role": role, "content": content})
        unused.update(fields)
    return Dialogue(messages, replies, unused=frozenset(unused))


def _role(fields: dict[str, Any]) -> str:
    name = _text(fields.pop("role", None) or fields.pop("from", None)).strip().casefold()
    require(name not in TOOL_ROLES and not fields.keys() & {"tool_calls", "function_call"}, _NO_TOOLS)
    require(name, "a message has no `role`")
    require(name in ROLES, f"a message has the role {name:.40}; rename it to system, user or assistant")
    return ROLES[name]


def _text(value: Any) -> str:
    """A text, a number, or a list of parts that are texts."""
    if isinstance(value, list):
        return "".join(map(_part, value))
    require(not isinstance(value, dict | bytes), f"found {value!r:.40} instead of text")
    text = json.dumps(value) if isinstance(value, int | float) else "" if value is None else str(value)
    require(text.isascii() or not _SURROGATE.search(text), "it holds half of a surrogate pair; remove that \\u escape")
    return text


def _part(part: Any) -> str:
    require(isinstance(part, dict), f'found a list of {part!r:.40} instead of text, or of parts with a "text"')
    kind = str(part.get("type") or "text")
    require(not kind.startswith("tool"), _NO_TOOLS)
    is_text = kind in ("text", "input_text", "output_text") and part.get("text") is not None
    require(is_text, f"a message has a part of the type {kind:.40} without text, and the model reads only text")
    return _text(part["text"])
