"""Conversations as a model reads them: rendered by its chat template, tokenised, and with the replies marked.

Few templates say where a reply is. So a reply is found as `chat` meets it: it is what the template adds to the
generation prompt, up to the end token.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, takewhile
from operator import eq
from typing import NamedTuple

from pcformer.console import mention
from pcformer.data.tokenizer import Message, Tokenizer
from pcformer.errors import UserError, require

# It needs no new token, since a frozen embedding could not learn one.
_DEFAULT = (
    "{{ START }}{% for message in messages %}"
    "{{ message['role'].capitalize() + ':\\n' + message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ END }}{% endif %}{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
_QUESTION, _ANSWER, _FOLLOW_UP = "A first question.", "A first answer.", "A second question."
_PROBE = [
    {"role": "user", "content": _QUESTION},
    {"role": "assistant", "content": _ANSWER},
    {"role": "user", "content": _FOLLOW_UP},
]


class Transcript(NamedTuple):
    """The text of one row."""

    text: str
    replies: list[tuple[int, int]]
    """Where each reply starts and stops. Each includes its end token."""


class Encoded(NamedTuple):
    ids: list[int]
    in_reply: list[bool]


@dataclass(frozen=True)
class Markup:
    """What a template writes around the messages, by which text that is already in it can be read."""

    openings: tuple[str, ...]
    """How a conversation may start."""
    reply_start: str
    end: str
    """The token that ends a reply."""
    next_turn: str
    """What stands between that token and the user's next message."""

    def matches(self, text: str) -> bool:
        return text.lstrip().startswith(self.openings) and self.reply_start in text and self.end in text

    def transcript(self, text: str) -> Transcript:
        """A last reply that lacks its end token gets one."""
        _, found, last = text.rpartition(self.reply_start)
        text = text.rstrip() + self.end if found and last.strip() and self.end not in last else text
        replies = re.finditer(f"{re.escape(self.reply_start)}((.*?){re.escape(self.end)})", text, re.DOTALL)
        return Transcript(text, [reply.span(1) for reply in replies if reply[2].strip()])


def shared_start(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens they have in common at the start."""
    return sum(takewhile(bool, map(eq, first, second)))


def for_chat(tokenizer: Tokenizer) -> Tokenizer:
    """The tokenizer with a chat template, its own or the default, and with that template's end among its end tokens."""
    if not tokenizer.special.chat_template:
        mention("The model has no chat template, so conversations get a default one, with `User:` and `Assistant:`.")
        boundary = tokenizer.token_name(tokenizer.boundary_id)
        start = boundary if tokenizer.starts_with_boundary else ""
        tokens = {"START": start, "END": tokenizer.special.roles.get("eos_token", boundary)}
        template = re.sub("START|END", lambda name: json.dumps(tokens[name[0]], ensure_ascii=False), _DEFAULT)
        tokenizer = tokenizer.with_special(chat_template=template)
    end, ends = tokenizer.special_ids[ChatTemplate(tokenizer).end], tokenizer.special.end_ids
    return tokenizer if end in tokenizer.stop_ids else tokenizer.with_special(end_ids=[end, *ends])


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    @cached_property
    def end(self) -> str:
        """The first special token that the template writes after a reply, or else the model's end of text."""
        tokenizer = self.tokenizer
        closing = tokenizer.special_pattern.search(tokenizer.render_chat(_PROBE[:2], False).partition(_ANSWER)[2])
        return closing[0] if closing else tokenizer.special.roles.get("eos_token", self._boundary)

    @cached_property
    def markup(self) -> Markup | None:
        """None if the template does not mark both the start and the end of a reply."""
        opening, _, rest = self.tokenizer.render_chat(_PROBE).partition(_QUESTION)
        before_reply, _, rest = rest.partition(_ANSWER)
        _, ends, next_turn = rest.partition(_FOLLOW_UP)[0].partition(self.end)
        reply_start = before_reply.lstrip().removeprefix(self.end).lstrip().rstrip(" ")
        if not (reply_start and ends):
            return None
        openings = [opening, next_turn, *self.tokenizer.special_ids]
        with suppress(UserError):  # Some templates take no system message.
            with_system = self.tokenizer.render_chat([{"role": "system", "content": _ANSWER}, _PROBE[0]])
            openings.append(with_system.partition(_ANSWER)[0])
        # Llama 3's opening goes on with today's date.
        first_lines = {text.strip().partition("\n")[0] for text in openings} - {""}
        return Markup(tuple(sorted(first_lines)), reply_start, self.end, next_turn)

    def transcripts(self, messages: Sequence[Message], replies: Sequence[int]) -> list[Transcript]:
        """The rows in which the messages at the places `replies` follow exactly the text that `chat` would prefill.

        That is one row, unless the template rewrites earlier turns, as Qwen3's does when it drops their reasoning.
        """
        messages, rows = self._guarded(messages), list[Transcript]()
        for place in replies:
            prompt = self.tokenizer.render_chat(messages[:place])
            text = prompt + self._added(prompt, self.tokenizer.render_chat(messages[: place + 1], False))
            if self.end not in text[len(prompt) :]:
                text += self.end
            spans = [(len(prompt), text.index(self.end, len(prompt)) + len(self.end))]
            if rows and prompt.startswith(rows[-1].text[: rows[-1].replies[-1][1]]):
                spans = rows.pop().replies + spans
            rows.append(Transcript(text, spans))
        return rows

    def whole(self, messages: Sequence[Message]) -> Transcript:
        """The conversation in one row, with no reply marked."""
        return Transcript(self.tokenizer.render_chat(self._guarded(messages), False), [])

    def transcript_of(self, text: str) -> Transcript:
        """Of text that is already in the template. It is often saved without the start token."""
        assert self.markup is not None
        text = text.lstrip()
        return self.markup.transcript(text if text.startswith(self._start) else self._start + text)

    def encode(self, transcripts: Sequence[Transcript]) -> Iterator[Encoded]:
        """A token that spans the start of a reply belongs to the reply."""
        encoded = iter(self.tokenizer.encode_template([text for one in transcripts for text in self._pieces(one)]))
        for transcript in transcripts:
            row = Encoded([], [])
            for number in range(len(transcript.replies) + 1):
                is_tail = number == len(transcript.replies)
                pieces = [ids[number > 0 :] for ids in islice(encoded, 1 if is_tail else 2)]
                prompt = shared_start(pieces[0], pieces[-1])
                row.ids.extend(pieces[-1])
                row.in_reply.extend([False] * prompt + [True] * (len(pieces[-1]) - prompt))
            yield row

    def _pieces(self, transcript: Transcript) -> Iterator[str]:
        """Each exchange without and with its reply, and then what follows the last.

        No token spans an end token. Each piece but the first starts with the one before it, since some tokenizers
        treat the start of a text specially.
        """
        text, first = transcript.text, 0
        for start, stop in transcript.replies:
            yield from (text[first:start], text[first:stop])
            first = stop - len(self.end)
        yield text[first:]

    def _guarded(self, messages: Sequence[Message]) -> list[Message]:
        """Data sets often spell out the end token after a reply. The template writes it anyway."""
        return self.tokenizer.guarded(
            {**message, "content": message["content"].removesuffix(self.end)}
            if message["role"] == "assistant"
            else message
            for message in messages
        )

    def _added(self, prompt: str, with_reply: str) -> str:
        """The reply as the template writes it, with whatever closes the turn."""
        if with_reply.startswith(prompt):
            return with_reply[len(prompt) :]
        start = self.markup.reply_start if self.markup else ""
        require(start and start in with_reply, "The model's chat template does not show where a reply starts.")
        return with_reply.rpartition(start)[2]

    @cached_property
    def _boundary(self) -> str:
        return self.tokenizer.token_name(self.tokenizer.boundary_id)

    @cached_property
    def _start(self) -> str:
        starts = self.tokenizer.starts_with_boundary and self.tokenizer.render_chat(_PROBE).startswith(self._boundary)
        return self._boundary if starts else ""
