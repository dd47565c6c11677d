"""Word alignment from cross-attention: which words of its source each word of a correction translates."""

import zlib
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from pcformer.data.batches import Batch
from pcformer.data.tokenizer import Tokenizer
from pcformer.data.typos import UNSPACED
from pcformer.model.state import real_positions
from pcformer.model.transformer import CrossAttention
from pcformer.tasks.translation_model import TranslationModel

ALIGNED_WORDS = 8
"""The most source words that one target word is aligned with."""
NO_WORD = 0
SHARE_OF_STRONGEST = 0.6
"""A source word is aligned if it gets this much of the attention that the most attended one gets."""


class Words(NamedTuple):
    hashes: list[int]
    """One for each word or punctuation mark, the same in any letter case, and never `NO_WORD`."""
    of_token: list[int]
    """The number of each token's word. The closing boundary counts as a word after the last."""


class WordSplitter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.text_of = cache(lambda id_: tokenizer.token_bytes(id_).decode(errors="surrogateescape"))

    def __call__(self, ids: Sequence[int]) -> Words:
        """`ids` end with the boundary."""
        words, of_token = list[str](), []
        for text in map(self.text_of, ids[:-1]):
            if words and not text[:1].isspace() and (words[-1].isspace() or _joined(words[-1][-1:], text[:1])):
                words[-1] += text
            else:
                words.append(text)
            of_token.append(len(words) - 1)
        hashes = [_hash(word) for word in words]
        return Words(hashes, [*of_token, len(words)])


def _hash(word: str) -> int:
    """Some tokens end in punctuation, as "18." does."""
    bare = word.strip().rstrip(".,") or word.strip()
    return zlib.crc32(bare.casefold().encode(errors="surrogateescape")) >> 1 | 1


def _joined(*characters: str) -> bool:
    """Whether both are letters, digits or parts of a character, in a script that puts spaces between words."""
    return all((one.isalnum() or not one.isprintable() or not one) and not UNSPACED.match(one) for one in characters)


def decode_with_attention(model: TranslationModel, batch: Batch) -> tuple[Tensor, Tensor]:
    """The decoder's (B, T, D) output, and (B, T, S): how much each target token has to do with each source token.

    Upper layers attend to the word that is to be translated next, and lower layers to the one that was just written.
    Both are added. With no standard cross-attention, every source token gets the same weight.
    """
    assert batch.source is not None and batch.source_lengths is not None  # noqa: PT018
    modules = [module for module in model.decoder.modules() if isinstance(module, CrossAttention)]
    projected: dict[torch.nn.Module, Tensor] = {}
    with ExitStack() as hooks:
        for linear in (linear for module in modules for linear in (module.query, module.key_value)):
            hooks.enter_context(linear.register_forward_hook(lambda part, _, output: projected.update({part: output})))
        hidden = model.decode(batch).hidden.float()
    total = hidden.new_full((*hidden.shape[:2], batch.source.shape[1]), 1e-6)
    padding = F.pad(~real_positions(batch.source_lengths, batch.source.shape[1]), (len(model.prefix), 0))
    for depth, module in enumerate(one for one in modules if one.query in projected):
        queries = module.heads(projected[module.query], module.query_norm).float()
        keys = module.heads(projected[module.key_value].chunk(2, -1)[0], module.key_norm).float()
        keys = keys.repeat_interleave(queries.shape[1] // keys.shape[1], 1)
        scores = queries @ keys.mT * (module.scale or module.head_width**-0.5)
        weights = scores.masked_fill(padding[:, None, None], -torch.inf).softmax(-1).mean(1)[..., len(model.prefix) :]
        if depth < len(modules) // 3:
            total[:, :-1] += weights[:, 1:]
        else:
            total += weights / 2
    return hidden, total


def aligned_words(attention: Tensor, source: Words, target: Words) -> Tensor:
    """(T, ALIGNED_WORDS): for each target token, the hashes of the source words that its word translates.

    A target word takes the source words that it attends to most. Each source word also goes to the target word that
    attends to it most, or none would take the "in" of "Log in".
    """
    of_source, of_target = (attention.new_tensor(words.of_token, dtype=torch.long) for words in (source, target))
    by_token = attention[: len(of_target), : len(of_source)] @ F.one_hot(of_source).float()[:, :-1]
    by_word = by_token.new_zeros(len(target.hashes) + 1, by_token.shape[1]).index_add(0, of_target, by_token)
    by_word /= of_target.bincount()[:, None]
    strength = by_word / by_word.amax(1, keepdim=True)
    chosen = (strength >= SHARE_OF_STRONGEST) | (by_word == by_word[:-1].amax(0))
    top = F.pad(strength * chosen, (0, ALIGNED_WORDS)).topk(ALIGNED_WORDS)
    hashes = F.pad(attention.new_tensor(source.hashes, dtype=torch.int32), (0, ALIGNED_WORDS))
    return hashes[top.indices].where(top.values > 0, NO_WORD)[of_target]
