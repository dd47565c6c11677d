"""A conversation in a model's chat template. The KV cache lasts from turn to turn, and a memory beyond the window."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from operator import eq

from pcformer.console import say
from pcformer.data.tokenizer import Message, Tokenizer
from pcformer.decoding.sampling import Sampling
from pcformer.decoding.text import TextStream
from pcformer.errors import require
from pcformer.memory import ModelMemory, Reader
from pcformer.model import Decoder
from pcformer.model.vocabulary import Vocabulary

# The window is encoded anew whenever turns leave it, so enough of them go for that to be rare.
_SHARE_KEPT = 0.75
# A reply is in another voice than the turns that the memory has read, and correcting all of it ruins it. So the memory
# speaks only when this many tokens of the reply echo the user's. Two come together by chance too often.
_CUE = 3


class Chat:
    """Only what the user says goes into the memory: not the template, and not the model's own replies."""

    def __init__(
        self,
        decoder: Decoder,
        vocabulary: Vocabulary,
        tokenizer: Tokenizer,
        sampling: Sampling,
        max_tokens: int,
        system: str | None = None,
        memory: ModelMemory | None = None,
    ) -> None:
        require(max_tokens >= 1, f"max_tokens must be at least 1, not {max_tokens}.")
        self.tokenizer, self.max_tokens, self.memory = tokenizer, max_tokens, memory
        self.system: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self.messages: list[Message] = []
        """The turns that are still in the window."""
        self._reader = Reader(decoder, vocabulary, self._ids("")[:1], memory)
        self._choose = partial(sampling.choose, generator=sampling.generator(vocabulary.output_weight.device))

    def ask(self, text: str) -> str:
        """The model's reply."""
        return "".join(self.stream(text))

    def stream(self, text: str, remark: Callable[[str], object] = say) -> Iterator[str]:
        """The reply, piece by piece. If it is interrupted, the conversation goes on from what was said of it.

        `remark` takes the messages that arise within the reply, which a terminal should show after it.
        """
        ids, reply = self._fitted(text), ""
        try:
            self._read_turn(ids)
            pieces = TextStream(self.tokenizer, ids)
            for written in range(self.max_tokens):
                if len(ids) + written == self._reader.context + 1:
                    remark("The reply has filled the window, so the start of the conversation leaves it.")
                if (token := self._reader.write(self._choose, _CUE)) in self.tokenizer.stop_ids:
                    return
                reply += (piece := pieces.add(token))
                yield piece
            remark(f"The reply was cut at max_tokens {self.max_tokens}.")
        finally:
            self.messages += [{"role": "user", "content": text}, {"role": "assistant", "content": reply}]

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer.chat_ids([*self.system, *self.messages, {"role": "user", "content": text}])

    def _fitted(self, text: str) -> list[int]:
        """The conversation with this turn, less as many of its oldest turns as the reply needs room."""
        context, ids, turns = self._reader.context, self._ids(text), len(self.messages)
        limit = context - min(self.max_tokens, context // 2)
        if len(ids) > limit:
            while self.messages and len(ids) > _SHARE_KEPT * limit:
                del self.messages[:2]
                ids = self._ids(text)
        remembered = "" if self.memory is None else " The memory keeps what you said."
        if dropped := turns - len(self.messages):
            say(f"The oldest {dropped} turns leave the window of {context:,} tokens.{remembered}")
        if len(ids) > context:
            say(f"This turn takes {len(ids):,} tokens, so its start leaves the window of {context:,}.{remembered}")
        return ids

    def _read_turn(self, ids: list[int]) -> None:
        if self.memory is not None:
            # The user's own words are where the conversation differs from one with an empty turn.
            empty = self._ids("")
            start, end = max(1, _shared(ids, empty)), len(ids) - _shared(ids[::-1], empty[::-1])
            self._reader.move_to(ids[:start])
            self._reader.remember(ids[start:end])
        self._reader.move_to(ids)


def _shared(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens they have in common at the start."""
    return sum(takewhile(bool, map(eq, first, second)))
