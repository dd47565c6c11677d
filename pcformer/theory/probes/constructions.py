"""Counting by hand-set attention, with no training.

Attention weights sum to 1, so their sum counts nothing. But a head that attends evenly to a start token and to the c
tokens that match a symbol gives the start token the weight w = 1 / (c + 1), and so c = 1 / w - 1.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pcformer.config import ModelConfig
from pcformer.data.batches import pad_rows
from pcformer.errors import require
from pcformer.model import ForwardContext
from pcformer.model.state import real_positions
from pcformer.model.transformer import SelfAttention

_SHARPNESS = 100.0
"""How far a matching token's attention logit lies above any other's. exp(-100) is lost in float64 rounding."""


class CountingAttention(nn.Module):
    """The decoder's own attention, with one head for each symbol. Token 0 is the start, and token i + 1 is symbol i."""

    def __init__(self, alphabet: str) -> None:
        super().__init__()
        require(alphabet and len(set(alphabet)) == len(alphabet), "The alphabet needs symbols, each only once.")
        self.alphabet, heads = alphabet, len(alphabet)
        self.width = 2 * heads  # Room for a one-hot token, and two channels for each head.
        config = ModelConfig(width=self.width, heads=heads, positions="none", qk_norm=False)
        self.attention = SelfAttention(config).double().requires_grad_(False)
        queries, keys, values = self.attention.query_key_value.weight.zero_().view(3, heads, 2, self.width)[:, :, 0]
        queries[:] = _SHARPNESS * config.head_width**0.5  # The same query for every token.
        keys[:, 0] = values[:, 0] = 1
        keys[:, 1 : heads + 1] = torch.eye(heads)
        nn.init.eye_(self.attention.output.weight)

    def encode(self, words: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Right-padded tokens, (B, T), and their lengths, the start token included."""
        unknown = set().union(*words) - set(self.alphabet)
        require(not unknown, f"The symbols {''.join(sorted(unknown))!r} are not in the alphabet {self.alphabet!r}.")
        return pad_rows([0, *(self.alphabet.index(symbol) + 1 for symbol in word)] for word in words)

    def forward(self, tokens: Tensor) -> Tensor:
        """(B, T) -> (B, T, symbols): how often each symbol has occurred so far, as 1 / (start weight) - 1."""
        x = F.one_hot(tokens, self.width).double()
        ctx = ForwardContext(x, torch.arange(x.shape[1], device=x.device)[None])
        start_weights = self.attention(x, ctx, None)[..., ::2]
        return 1 / start_weights - 1


def count_symbols(words: Sequence[str], alphabet: str) -> Tensor:
    """(words, symbols): the counts in each whole word, unrounded."""
    counter = CountingAttention(alphabet)
    tokens, lengths = counter.encode(words)
    return counter(tokens)[range(len(words)), lengths - 1]


def recognise_blocks(words: Sequence[str], alphabet: str) -> list[bool]:
    """Whether each word is a^n b^n for the alphabet ab, a^n b^n c^n for abc, and so on, with n >= 0.

    The final counts have to be equal, and no symbol may be preceded by a later letter.
    """
    counter = CountingAttention(alphabet)
    tokens, lengths = counter.encode(words)
    counts = counter(tokens)
    is_later = torch.arange(1, len(alphabet) + 1) > tokens[..., None]
    out_of_order = ((counts > 0.5) & is_later).any(-1) & real_positions(lengths, tokens.shape[1])
    totals = counts[range(len(words)), lengths - 1]
    return ((totals.amax(-1) - totals.amin(-1) < 0.5) & ~out_of_order.any(-1)).tolist()
