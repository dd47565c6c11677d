"""Text as a model writes it: a token may be part of a character, and a prompt may end inside a token."""

import codecs
import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from pcformer.data.tokenizer import Tokenizer


class TextStream:
    """The text that follows `prompt_ids`, token by token. A character appears once it is whole, or never."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], owed: bytes = b"") -> None:
        """`owed` holds the prompt's last bytes, which token healing has removed and the model must write again."""
        self.tokenizer, self.prompt_ids, self._owed = tokenizer, list(prompt_ids), owed
        self._characters = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._at_start = not owed and not any(map(tokenizer.token_bytes, prompt_ids))

    @classmethod
    def healing(cls, tokenizer: Tokenizer, prompt: str) -> Self:
        """Token healing. A space belongs to the next word's token, so a model has hardly ever seen one end a token.

        The prompt's last token is taken back if it ends in white space, and `constrain` makes the model spell it anew.
        """
        ids = tokenizer.prompt_ids(prompt)
        last = tokenizer.token_bytes(ids[-1])
        if prompt[-1:].isspace() and last[-1:].isspace():
            return cls(tokenizer, ids[:-1] or [tokenizer.boundary_id], owed=last)
        return cls(tokenizer, ids)

    def constrain(self, logits: Tensor) -> Tensor:
        """(..., vocabulary): leaves only the tokens that agree with what is owed."""
        if not self._owed:
            return logits
        owed, ids = self._owed, self.tokenizer.ids_by_bytes
        allowed = [id_ for text, id_ in ids.items() if text.startswith(owed) or owed.startswith(text)]
        mask = torch.full_like(logits, -math.inf)
        mask[..., allowed] = 0
        return logits + mask

    def add(self, token: int) -> str:
        """The characters that this token completes. Bytes that can never become a character give U+FFFD."""
        written = self.tokenizer.token_bytes(token)
        if self._at_start and written:  # A special token has no bytes.
            self._at_start = False
            if not self.tokenizer.decode([token]).startswith(" "):
                written = written.removeprefix(b" ")  # The space with which Llama 2's tokenizer starts every text.
        new, self._owed = written[len(self._owed) :], self._owed[len(written) :]
        return self._characters.decode(new)
