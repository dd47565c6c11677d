"""Messages as data sets write them: under other keys and roles, in parts, or as a string in a CSV cell."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from pcformer.data.tokenizer import Message
from pcformer.errors import UserError, require

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "bing", "bard"), "assistant"),
}
TOOL_ROLES = {"tool", "function", "ipython", "observation", "function_call", "tool_call", "tool_response"}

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
    given_replies: int = 0
    """How many replies in the text belong to its prompt, and are not to be learned."""
    unused: frozenset[str] = frozenset()
    """Keys of its messages that were not read."""


def holds_messages(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(_LIST_OF_MESSAGES.match(cell))
    first = cell[0] if isinstance(cell, list) and cell else cell
    return isinstance(first, dict) and ("role" in first or "type" not in first)  # Or it is a part of one content.


def message_list(cell: Any) -> list[Any]:
    if isinstance(cell, str):
        cell = _parsed(cell) if cell.strip() else []
    if isinstance(cell, dict):  # One message, or a list for each key, as `datasets` may store a list of objects.
        is_columnar = all(isinstance(values, list) for values in cell.values())
        rows = zip(*cell.values(), strict=False) if is_columnar else [cell.values()]
        return [dict(zip(cell, row, strict=True)) for row in rows]
    require(cell is None or isinstance(cell, list), f"found {cell!r:.40} instead of a list of messages")
    return cell or []


def _parsed(cell: str) -> Any:
    """A CSV cell holds JSON, or the `repr` that pandas writes. That of a numpy array has no commas."""
    for parse in json.loads, lambda text: ast.literal_eval(text.strip().replace("}\n {", "}, {")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(cell)
    raise UserError(f"found {cell!r:.40} instead of a list of messages in JSON")


def as_dialogue(system: str, prompt: list[Any], rest: list[Any]) -> Dialogue:
    """The assistant's messages in `rest` are the replies, unless their weight is 0 or nothing precedes them."""
    messages, replies, unused = list[Message](), list[int](), set[str]()
    for place, given in enumerate([*prompt, *rest]):
        require(
            isinstance(given, dict), f'found {given!r:.40} instead of a message such as {{"role": ..., "content": ...}}'
        )
        fields = {str(key).casefold(): value for key, value in given.items() if value not in (None, "", [], {})}
        role, content = _role(fields), as_text(fields.pop("content", fields.pop("value", None)))
        weight = as_text(fields.pop("weight", 1))
        require(weight in ("0", "0.0", "1", "1.0"), f"a message has the weight {weight:.40}, which must be 0 or 1")
        require(content or {"content", "value"} & {str(key).casefold() for key in given}, "a message has no `content`")
        if place == 0 and role != "system" and system.strip():
            messages.append({"role": "system", "content": system})
        is_prompted = any(message["content"].strip() for message in messages)
        if role == "assistant" and place >= len(prompt) and float(weight) and content.strip() and is_prompted:
            replies.append(len(messages))
        messages.append({"role": role, "content": content})
        unused.update(fields)
    return Dialogue(messages, replies, unused=frozenset(unused))


def _role(fields: dict[str, Any]) -> str:
    name = as_text(fields.pop("role", None) or fields.pop("from", None)).strip().casefold()
    require(name not in TOOL_ROLES and not fields.keys() & {"tool_calls", "function_call"}, _NO_TOOLS)
    require(name, "a message has no `role`")
    require(name in ROLES, f"a message has the role {name:.40}; rename it to system, user or assistant")
    return ROLES[name]


def as_text(value: Any) -> str:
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
    return as_text(part["text"])
