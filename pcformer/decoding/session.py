"""Incremental decoding: prefill, the KV cache, sliding the window, and for text, sampling and stopping."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pcformer.data.batches import pad_rows
from pcformer.data.tokenizer import Tokenizer
from pcformer.decoding.generation_config import logits_processors
from pcformer.decoding.sampling import Sampling
from pcformer.model import Decoder, DecoderOutput, DecoderState
from pcformer.model.vocabulary import Vocabulary

_EXPECTED_STEPS = 1024  # The cache grows past this only if it has to, since a context may be very long.


class Session:
    """Runs a decoder along a batch of sequences of any length. Call `prefill`, and then `step` for each new input.

    When a row fills the context, its last half is prefilled again from an empty state.
    """

    window: Tensor
    """(B, context, ...): the inputs that are in the KV cache."""
    output: DecoderOutput
    """The output of the latest forward pass."""
    hidden: Tensor
    """(B, D): the output at each row's last position."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self.context = decoder, decoder.config.context
        self.state: DecoderState | None = None

    def prefill(self, inputs: Tensor, lengths: Tensor | None = None, outputs: int = 1) -> None:
        """Start from right-padded inputs, (B, T, ...). A row that is longer than the context loses its start.

        A single row that continues the cached one keeps the cache. Its last `outputs` positions are always computed.
        """
        if lengths is None:
            lengths = torch.full((len(inputs),), inputs.shape[1], device=inputs.device)
        if (state := self.state) is not None and len(inputs) == 1:
            size, cached = int(lengths), state.longest
            if cached + outputs <= size <= self.context and self.window[:, :cached].equal(inputs[:, :cached]):
                self.window[:, cached:size] = inputs[:, cached:size]
                self._advance(state, inputs[:, cached:size])
                return
        self._restart(inputs, lengths, keep=lengths.clamp(max=self.context))

    def step(self, x: Tensor) -> None:
        """Add one input to each row, (B, ...)."""
        assert self.state is not None, "Call prefill first."
        if self.state.longest == self.context:
            lengths = self.state.lengths
            # Rows that are not full are prefilled again whole, which leaves them as they were.
            self._restart(self.window, lengths, keep=lengths.where(lengths < self.context, self.context // 2))
        self.window[torch.arange(len(x), device=x.device), self.state.lengths] = x
        self._advance(self.state, x[:, None])

    def select(self, rows: Tensor) -> None:
        """Keep, repeat or reorder rows before the next step: new row i is old row rows[i]."""
        assert self.state is not None, "Call prefill first."
        self.state.select(rows)
        self.window = self.window[rows]

    def forward(self, inputs: Tensor, lengths: Tensor | None, state: DecoderState) -> DecoderOutput:
        """One pass of the decoder. Here the inputs are embeddings."""
        return self.decoder(inputs, lengths, state)

    def _restart(self, inputs: Tensor, lengths: Tensor, keep: Tensor) -> None:
        """Prefill the last `keep` inputs of each row into an empty cache."""
        size, rows = int(keep.max()), torch.arange(len(keep), device=keep.device)
        index = (lengths - keep)[:, None] + torch.arange(size, device=keep.device)
        kept = inputs[rows[:, None], index.clamp(max=inputs.shape[1] - 1)]
        self.state, self.window = None, kept.new_zeros(len(kept), self.context, *kept.shape[2:])
        self.window[:, :size] = kept
        state = self.decoder.start(len(kept), room=min(self.context, size + _EXPECTED_STEPS))
        self._advance(state, kept, None if keep.min() == size else keep)

    def _advance(self, state: DecoderState, inputs: Tensor, lengths: Tensor | None = None) -> None:
        self.state = None  # Ctrl-C during the pass leaves the cache half written, and it must not be reused.
        self.output = self.forward(inputs, lengths, state)
        self.state, hidden = state, self.output.hidden
        self.hidden = hidden[:, -1] if lengths is None else hidden[torch.arange(len(hidden)), lengths - 1]


class TextSession(Session):
    """A session on token ids. The tokenizer gives the end tokens and a published model's `generation_config`."""

    def __init__(self, decoder: Decoder, vocabulary: Vocabulary, tokenizer: Tokenizer | None = None) -> None:
        super().__init__(decoder)
        self.vocabulary, self.tokenizer, self.device = vocabulary, tokenizer, vocabulary.output_weight.device

    def forward(self, inputs: Tensor, lengths: Tensor | None, state: DecoderState) -> DecoderOutput:
        return self.decoder(self.vocabulary.embedding(inputs), lengths, state, ids=inputs)

    def logits(self) -> Tensor:
        """(B, vocabulary): the logits of each row's next token."""
        return self.vocabulary.logits(self.hidden)

    def remember(self, ids: Sequence[int], start: int = 1) -> None:
        """A hook for sessions with a memory: the user, and not the model or a template, wrote `ids[start:]`."""

    @torch.inference_mode()
    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_tokens: int,
        sampling: Sampling,
        *,
        until: Sequence[str] = (),
        overrides: Mapping[str, Any] | None = None,
        constrain: Callable[[Tensor], Tensor] | None = None,
        generator: torch.Generator | None = None,
    ) -> Iterator[dict[int, int]]:
        """Yield, at each step, the new token of each unfinished prompt by its index. Steps are computed lazily.

        A row ends before an end token, or once its new text holds one of `until`. `overrides` replace keys of the
        `generation_config`. `constrain` changes the logits last. `generator` defaults to one with the sampling's seed.
        """
        tokenizer, generator = self.tokenizer, generator or sampling.generator(self.device)
        stop_ids = tokenizer.stop_ids if tokenizer else frozenset()
        processors = [tokenizer and logits_processors(tokenizer, len(prompt), overrides) for prompt in prompts]
        ids, rows = [list(prompt) for prompt in prompts], list(range(len(prompts)))

        def has_ended(row: int) -> bool:
            text = tokenizer.decode(ids[row][len(prompts[row]) :]) if tokenizer and until else ""
            return ids[row][-1] in stop_ids or any(end in text for end in until)

        inputs, lengths = pad_rows(prompt[-self.context :] for prompt in prompts)
        self.prefill(inputs.to(self.device), lengths.to(self.device))
        for step in range(1, max_tokens + 1):
            logits = self.logits()
            for at, row in enumerate(rows):
                if process := processors[row]:
                    logits[at] = process(torch.tensor([ids[row]], device=self.device), logits[at, None])[0]
            chosen = sampling.choose(constrain(logits) if constrain else logits, generator)
            for row, token in zip(rows, chosen.tolist(), strict=True):
                ids[row].append(token)
            if tokens := {row: ids[row][-1] for row in rows if ids[row][-1] not in stop_ids}:
                yield tokens
            unfinished = [at for at, row in enumerate(rows) if not has_ended(row)]
            if not unfinished or step == max_tokens:
                return
            if len(unfinished) < len(rows):
                self.select(torch.tensor(unfinished, device=self.device))
            rows = [rows[at] for at in unfinished]
            self.step(chosen[unfinished])

    def complete(
        self, prompts: Sequence[Sequence[int]], max_tokens: int, sampling: Sampling, **options: Any
    ) -> list[list[int]]:
        """All that `generate` yields, as one list of new tokens for each prompt."""
        steps = list(self.generate(prompts, max_tokens, sampling, **options))
        return [[tokens[row] for tokens in steps if row in tokens] for row in range(len(prompts))]
