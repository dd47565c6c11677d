"""A generation session in which a memory of errors corrects the model's predictions."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from pcformer.data.tokenizer import Tokenizer
from pcformer.decoding.scoring import Continuation, Likelihood
from pcformer.decoding.session import TextSession
from pcformer.errors import require
from pcformer.memory.correction import Scores
from pcformer.memory.entries import RECENT_TOKENS, Contexts, recent_tokens
from pcformer.memory.file import StoredMemory
from pcformer.model import DecoderOutput, DecoderState
from pcformer.model.vocabulary import chunk_rows
from pcformer.tasks.model import TokenModel

Ids = Sequence[int] | np.ndarray


class MemorySession(TextSession):
    """One sequence. Only text that is scored or remembered enters the memory: samples would reinforce themselves."""

    vectors: Tensor
    """(B, T, 2 D): the context vectors of the latest pass, from which keys and queries are made."""

    def __init__(self, model: TokenModel, tokenizer: Tokenizer, memory: StoredMemory, quote: int = 0) -> None:
        """With `quote`, the memory acts only where it has read that many of the last tokens in a row before.

        It then acts at full strength: the mixture weights of the latest text say nothing about an old passage.
        """
        super().__init__(model.decoder, model.vocabulary, tokenizer)
        self.memory, self.quote = memory, quote
        self._generated = 0

    def forward(self, inputs: Tensor, lengths: Tensor | None, state: DecoderState) -> DecoderOutput:
        """A context vector joins the input of the FFN two thirds up the stack with the final state."""
        middle: list[Tensor] = []
        layer = self.decoder.layers[max(0, 2 * len(self.decoder.layers) // 3 - 1)]
        with ExitStack() as hooks:
            # A user's layer may bypass the FFN's norm. The layer's input is then the last that is recorded.
            hooks.enter_context(layer.register_forward_pre_hook(lambda _, inputs: middle.append(inputs[0])))
            if isinstance(norm := getattr(layer, "ffn_norm", None), nn.Module):
                hooks.enter_context(norm.register_forward_hook(lambda _, __, normed: middle.append(normed)))
            output = super().forward(inputs, lengths, state)
        # A layer that cannot use a KV cache reruns the whole prefix, so only its last positions are new.
        self.vectors = torch.cat([middle[-1][:, -inputs.shape[1] :], output.hidden], -1).float()
        return output

    def prefill(self, inputs: Tensor, lengths: Tensor | None = None, outputs: int = 1) -> None:
        super().prefill(inputs, lengths, outputs)
        self._generated = 0

    def step(self, x: Tensor) -> None:
        super().step(x)
        self._generated += 1

    def logits(self) -> Tensor:
        logits, window = super().logits(), self._window()
        if not self.memory.store.has_read(recent_tokens(window)[-1, : self.quote]):
            return logits
        corrected = without_echoes(self._corrected(logits), logits.log_softmax(-1), window.tolist(), self._generated)
        # A repetition penalty depends on each logit's sign, so the logits keep their offset.
        return corrected + logits.logsumexp(-1, keepdim=True)

    def remember(self, ids: Sequence[int], start: int = 1, stride: int | None = None) -> None:
        for _ in self.score(ids, start, stride):
            pass

    @torch.inference_mode()
    def score(self, ids: Ids, start: int = 1, stride: int | None = None) -> Iterator[Scores]:
        """Score each token of `ids[start:]` with the memory of those before it, and then remember it."""
        rows = chunk_rows(self.vocabulary.output_weight)
        for tensors in self.windows(ids, start, stride):
            for hidden, vectors, recent, tokens in zip(*(tensor.split(rows) for tensor in tensors), strict=True):
                contexts = Contexts(vectors, recent, self.vocabulary.logits(hidden).log_softmax(-1))
                yield self.memory.network.observe(contexts, tokens, self.memory.store)

    def windows(self, ids: Ids, start: int = 1, stride: int | None = None) -> Iterator[tuple[Tensor, ...]]:
        """Predict `ids[start:]` in windows that start `stride` apart, by default half the context.

        Yields the hidden states, context vectors, recent tokens and targets of each window's new positions.
        """
        context = self.context
        stride = context - context // 2 if stride is None else stride
        require(1 <= stride <= context, f"The stride must be from 1 to model.context {context}, not {stride}.")
        text = torch.as_tensor(ids, device=self.device)
        for first in range(0, len(text), stride):
            end = min(first + context + 1, len(text))
            if (new := end - start) > 0:
                self.prefill(text[None, first : end - 1], outputs=new)
                recent = recent_tokens(text[max(0, start - RECENT_TOKENS) : end - 1])[-new:]
                yield self.output.hidden[0, -new:], self.vectors[0, -new:], recent, text[start:end]
                start = end

    @torch.inference_mode()
    def likelihood(self, continuation: Continuation) -> Likelihood:
        """The likelihood of an answer, which the memory corrects but does not remember."""
        tokens: list[Likelihood] = []
        for window in continuation.windows(self.context):
            for size, target in enumerate(torch.tensor(window.ids, device=self.device), len(window.prompt)):
                self.prefill(torch.tensor([window.inputs[:size]], device=self.device))
                tokens += Likelihood.of_tokens(self._corrected(super().logits()), target[None])
        return Likelihood.joined(tokens)

    def log_probability(self, text: Continuation) -> float:
        """Score a whole text in the windows of `Continuation.windows`. Each token is remembered once it is scored."""
        parts = list(text.windows(self.context))
        # Only the last window overlaps the one before it.
        last = [parts.pop()] if parts and len(parts[-1].prompt) > 1 else []
        total = 0.0
        for part in Continuation(text.prompt, text.ids[: len(parts) * self.context]), *last:
            for scores in self.score(part.prompt + part.ids, len(part.prompt), self.context):
                total += (scores.gain - scores.surprisal).sum().item()
        return total

    def _window(self) -> Tensor:
        assert self.state is not None, "Call prefill first."
        return self.window[0, : self.state.longest]

    def _corrected(self, logits: Tensor) -> Tensor:
        """(1, vocabulary): log-probabilities with the memory."""
        recent = recent_tokens(self._window()[-RECENT_TOKENS:])[-1:]
        contexts = Contexts(self.vectors[:, -1], recent, logits.log_softmax(-1))
        return self.memory.network.correct(contexts, self.memory.store, strongest=self.quote > 0)


def without_echoes(corrected: Tensor, alone: Tensor, window: Sequence[int], generated: int) -> Tensor:
    """Undo what the memory adds to an echo: one of the `generated` last tokens, or one that would repeat a bigram.

    Below temperature 1 a model already copies too much, and any help sends it into a loop. The other tokens share the
    removed probability, since normalising would return it to the echoes.
    """
    bigrams = (token for before, token in pairwise(window) if before == window[-1])
    echoes = torch.zeros(alone.shape[-1], dtype=torch.bool, device=alone.device)
    echoes[list({*bigrams, *window[max(0, len(window) - generated) :]})] = True
    if echoes.all():
        return alone
    capped = corrected.minimum(alone)
    left = (1 - capped[..., echoes].exp().sum(-1, keepdim=True)).clamp(min=1e-7).log()
    return capped.where(echoes, corrected.masked_fill(echoes, -torch.inf).log_softmax(-1) + left)
