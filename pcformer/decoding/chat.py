"""A conversation in a model's chat template. The KV cache lasts from turn to turn, and a memory beyond the window."""

from collections.abc import Callable, Iterator

from pcformer.console import say
from pcformer.data.chat_template import shared_start
from pcformer.data.tokenizer import Message, Tokenizer
from pcformer.decoding.packed_weights import PackedWeights
from pcformer.decoding.sampling import Sampling
from pcformer.decoding.session import TextSession
from pcformer.decoding.text import TextStream
from pcformer.errors import require

# Dropping turns means a new prefill, so several are dropped at once.
_SHARE_KEPT = 0.75


class Conversation:
    """With `remembers`, the session's memory reads what the user says, but not the template or the replies."""

    def __init__(
        self,
        session: TextSession,
        weights: PackedWeights,
        tokenizer: Tokenizer,
        sampling: Sampling,
        max_tokens: int,
        system: str | None = None,
        remembers: bool = False,
    ) -> None:
        require(max_tokens >= 1, f"max_tokens must be at least 1, not {max_tokens}.")
        self.session, self.weights, self.tokenizer, self.sampling = session, weights, tokenizer, sampling
        self.max_tokens, self.remembers = max_tokens, remembers
        self.system: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self.messages: list[Message] = []
        """The turns that are still in the window."""
        self._generator = sampling.generator(session.device)
        self._ids("")  # Refuses a model without a chat template before the user has typed anything.

    def ask(self, text: str) -> str:
        """The model's reply."""
        return "".join(self.stream(text))

    def stream(self, text: str, remark: Callable[[str], object] = say) -> Iterator[str]:
        """The reply, piece by piece. If it is interrupted, the conversation goes on from what was said of it.

        `remark` takes the messages that arise within the reply, which a terminal should show after it.
        """
        ids, reply = self._fitted(text), ""
        try:
            if self.remembers:
                self._remember_turn(ids)
            pieces, generated = TextStream(self.tokenizer, ids), 0
            steps = self.session.generate([ids], self.max_tokens, self.sampling, generator=self._generator)
            for generated, tokens in enumerate(self.weights.during(steps, self.max_tokens), 1):
                if len(ids) + generated == self.session.context + 2:
                    remark("The reply has filled the window, so the start of the conversation leaves it.")
                reply += (piece := pieces.add(tokens[0]))
                yield piece
            if generated == self.max_tokens:
                remark(f"The reply was cut at max_tokens {self.max_tokens}.")
        finally:
            self.messages += [{"role": "user", "content": text}, {"role": "assistant", "content": reply}]

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer.chat_ids([*self.system, *self.messages, {"role": "user", "content": text}])

    def _fitted(self, text: str) -> list[int]:
        """The ids of the conversation with this turn. The oldest turns are dropped to make room for the reply."""
        context, ids, turns = self.session.context, self._ids(text), len(self.messages)
        limit = context - min(self.max_tokens, context // 2)
        if len(ids) > limit:
            while self.messages and len(ids) > _SHARE_KEPT * limit:
                del self.messages[:2]
                ids = self._ids(text)
        remembered = " The memory keeps what you said." if self.remembers else ""
        if dropped := turns - len(self.messages):
            say(f"The oldest {dropped} turns leave the window of {context:,} tokens.{remembered}")
        if len(ids) > context:
            say(f"This turn takes {len(ids):,} tokens, so its start leaves the window of {context:,}.{remembered}")
        return ids

    def _remember_turn(self, ids: list[int]) -> None:
        # The user's own words are where the conversation differs from one with an empty turn.
        empty = self._ids("")
        start, end = max(1, shared_start(ids, empty)), len(ids) - shared_start(ids[::-1], empty[::-1])
        self.session.remember(ids[:end], start)
