"""How likely a model finds given continuations of given prompts."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pcformer.console import progress
from pcformer.data.batches import pad_rows, sorted_batches
from pcformer.kernels.cross_entropy import chunk_rows
from pcformer.model import Decoder
from pcformer.model.vocabulary import Vocabulary


class Continuation(NamedTuple):
    prompt: tuple[int, ...]
    """At least one token."""
    ids: tuple[int, ...]

    @property
    def inputs(self) -> tuple[int, ...]:
        return self.prompt + self.ids[:-1]

    def windows(self, context: int) -> Iterator["Continuation"]:
        """Split it into parts that fit the context, each with the longest prompt that fits."""
        whole = self.prompt + self.ids
        for start in range(len(self.prompt), len(whole), context):
            end = min(start + context, len(whole))
            yield Continuation(whole[max(0, end - context - 1) : start], whole[start:end])


class Likelihood(NamedTuple):
    log_probability: float
    is_greedy: bool
    """Whether each token is the likeliest in its place."""

    @classmethod
    def joined(cls, parts: Sequence["Likelihood"]) -> "Likelihood":
        return cls(float(sum(part.log_probability for part in parts)), all(part.is_greedy for part in parts))

    @classmethod
    def of_tokens(cls, logits: Tensor, tokens: Tensor) -> Iterator["Likelihood"]:
        chosen = logits.log_softmax(-1).gather(1, tokens[:, None])[:, 0]
        return map(cls, chosen.tolist(), (logits.argmax(-1) == tokens).tolist())


def likelihoods(
    decoder: Decoder, vocabulary: Vocabulary, continuations: Sequence[Continuation], batch_tokens: int
) -> list[Likelihood]:
    """Choices that differ in their last token alone share a row, and only scored positions get logits."""
    windows = [list(continuation.windows(decoder.config.context)) for continuation in continuations]
    rows: dict[tuple[int, ...], list[Continuation]] = {}
    for window in dict.fromkeys(window for parts in windows for window in parts):
        rows.setdefault(window.inputs, []).append(window)
    scores: dict[Continuation, Likelihood] = {}
    inputs = list(rows)
    with progress("Scoring", sum(map(len, inputs))) as advance:
        for numbers in sorted_batches(np.array([len(row) for row in inputs]), batch_tokens):
            scores |= _score_batch(decoder, vocabulary, [rows[inputs[number]] for number in numbers])
            advance(sum(len(inputs[number]) for number in numbers))
    return [Likelihood.joined([scores[window] for window in parts]) for parts in windows]


@torch.inference_mode()
def _score_batch(
    decoder: Decoder, vocabulary: Vocabulary, rows: list[list[Continuation]]
) -> dict[Continuation, Likelihood]:
    weight = vocabulary.output_weight
    ids, lengths = (tensor.to(weight.device) for tensor in pad_rows(row[0].inputs for row in rows))
    hidden = decoder(vocabulary.embedding(ids), lengths, ids=ids).hidden
    states = {one: hidden[at, len(one.prompt) - 1 : len(one.inputs)] for at, row in enumerate(rows) for one in row}
    targets, size = ids.new_tensor([token for one in states for token in one.ids]), chunk_rows(weight)
    chunks = zip(torch.cat(list(states.values())).split(size), targets.split(size), strict=True)
    tokens = (token for part, wanted in chunks for token in Likelihood.of_tokens(vocabulary.logits(part), wanted))
    return {one: Likelihood.joined([next(tokens) for _ in one.ids]) for one in states}
