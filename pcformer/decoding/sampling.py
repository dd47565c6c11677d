"""Generating text: decoding without end, choosing each next token, and rollouts on the model's own output."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pcformer.config import checks
from pcformer.data.batches import pad_rows
from pcformer.model import Decoder
from pcformer.model.vocabulary import Vocabulary

_EXPECTED_STEPS = 1024  # The cache grows past this only if it has to, since a context may be very long.


class Stream:
    """Feeds a decoder through its state. A row that fills the context re-encodes its last half from a zero state."""

    hidden: Tensor
    """(B, D): the output at each row's latest position."""

    def __init__(self, decoder: Decoder, prompts: Tensor, lengths: Tensor) -> None:
        """Start with right-padded vectors, (B, T, D). Of a prompt longer than the context, the end is read."""
        self.decoder, self.context = decoder, decoder.config.context
        self.rows = torch.arange(len(prompts), device=prompts.device)
        self.window = prompts.new_zeros(len(prompts), self.context, prompts.shape[-1])
        self._encode(prompts, lengths, keep=lengths.clamp(max=self.context))

    def step(self, x: Tensor) -> None:
        """Read one more vector in each row, (B, D)."""
        if self.state.longest == self.context:
            lengths = self.state.lengths
            # The other rows are encoded again whole, which leaves them as they were.
            self._encode(self.window, lengths, keep=lengths.where(lengths < self.context, self.context // 2))
        self.window[self.rows, self.state.lengths] = x
        self._output, self._last = self.decoder(x[:, None], state=self.state), torch.zeros_like(self.rows)
        self.hidden = self._output.hidden[:, 0]

    def select(self, rows: Tensor) -> None:
        """Keep, repeat or reorder rows before the next step: new row i is old row rows[i]."""
        self.state.select(rows)
        self.window, self.rows = self.window[rows], torch.arange(len(rows), device=rows.device)

    def squared_errors(self) -> Tensor:
        """(layers, B): the prediction error at each row's latest position."""
        return self._output.squared_errors()[:, self.rows, self._last]

    def _encode(self, vectors: Tensor, lengths: Tensor, keep: Tensor) -> None:
        size = int(keep.max())
        index = (lengths - keep)[:, None] + torch.arange(size, device=keep.device)
        kept = vectors[self.rows[:, None], index.clamp(max=vectors.shape[1] - 1)]
        self.window[:, :size] = kept
        self.state = self.decoder.start(len(kept), room=min(self.context, size + _EXPECTED_STEPS))
        self._output, self._last = self.decoder(kept, None if keep.min() == size else keep, self.state), keep - 1
        self.hidden = self._output.hidden[self.rows, self._last]


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    """0 is greedy."""
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        checks.at_least(0, self, "", "temperature", "seed")
        checks.positive(self, "", "top_k", "top_p")
        checks.share(self, "", "top_p")

    def generator(self, device: torch.device) -> torch.Generator:
        return torch.Generator(device).manual_seed(self.seed)

    def choose(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        """(B, vocabulary) -> (B,)"""
        if self.temperature < torch.finfo(logits.dtype).tiny:
            return logits.argmax(-1)
        logits = (logits - logits.amax(-1, keepdim=True)) / self.temperature
        if self.top_k is not None and self.top_k < logits.shape[-1]:
            logits = logits.masked_fill(logits < logits.topk(self.top_k).values[:, -1:], -math.inf)
        if self.top_p < 1:
            # Tokens below this floor hold less than 1 - top_p between them, and sorting them would take milliseconds.
            shares, floor = logits.softmax(-1), (1 - self.top_p) / (2 * logits.shape[-1])
            ranked, order = shares.topk(int((shares >= floor).sum(-1).max()))
            beyond = ranked.cumsum(-1) - ranked >= max(self.top_p, torch.finfo(ranked.dtype).tiny)
            logits = logits.masked_fill(torch.ones_like(shares, dtype=torch.bool).scatter(-1, order, beyond), -math.inf)
        return draw(logits, generator)


def draw(logits: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """A sample from softmax(logits), by the Gumbel trick: unlike `multinomial`, it never waits for the GPU."""
    return (logits - torch.empty_like(logits).exponential_(generator=generator).log()).argmax(-1)


@torch.inference_mode()
def sample_steps(
    decoder: Decoder,
    vocabulary: Vocabulary,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    constrain: Callable[[Tensor], Tensor] = lambda logits: logits,
) -> Iterator[list[int]]:
    """The next token of each prompt, without end. A step is computed only when it is asked for."""
    device = vocabulary.output_weight.device
    ids, lengths = (tensor.to(device) for tensor in pad_rows(prompt[-decoder.config.context :] for prompt in prompts))
    stream, generator = Stream(decoder, vocabulary.embedding(ids), lengths), sampling.generator(device)
    while True:
        chosen = sampling.choose(constrain(vocabulary.logits(stream.hidden)), generator)
        yield chosen.tolist()
        stream.step(vocabulary.embedding(chosen))


def generate_ids(
    decoder: Decoder,
    vocabulary: Vocabulary,
    prompts: Sequence[Sequence[int]],
    max_tokens: int,
    sampling: Sampling,
    is_end: Callable[[int], bool] = lambda token: False,
) -> list[list[int]]:
    """Continue each prompt by `max_tokens` tokens, or up to the first that `is_end`."""
    rows: list[list[int]] = [[] for _ in prompts]
    open_rows, steps = list(range(len(prompts))), sample_steps(decoder, vocabulary, prompts, sampling)
    while open_rows and len(rows[open_rows[0]]) < max_tokens:
        tokens = next(steps)
        open_rows = [row for row in open_rows if not is_end(tokens[row])]
        for row in open_rows:
            rows[row].append(tokens[row])
    return rows


PROMPT_TOKENS = 32
SEGMENT_TOKENS = 128
REPEAT_TOKENS = 4


@torch.inference_mode()
def roll_out(
    decoder: Decoder, vocabulary: Vocabulary, truth: Tensor, inject_every: int | None, sampling: Sampling
) -> list[dict[str, Any]]:
    """Read the start of each row of `truth`, then sample the rest, taking the true token at every `inject_every`.

    Gives one record for each segment of positions. `inject_every` 1 is the true text itself.
    """
    prompts, future = truth[:, :PROMPT_TOKENS], truth[:, PROMPT_TOKENS:]
    stream = Stream(decoder, vocabulary.embedding(prompts), torch.full_like(truth[:, 0], PROMPT_TOKENS))
    generator, tokens, errors = sampling.generator(truth.device), [], []
    for position, true_token in enumerate(future.T, 1):
        sampled = sampling.choose(vocabulary.logits(stream.hidden), generator)
        tokens.append(true_token if inject_every and position % inject_every == 0 else sampled)
        stream.step(vocabulary.embedding(tokens[-1]))
        errors.append(stream.squared_errors().mean())
    repeated = torch.tensor([repeats(row) for row in torch.stack(tokens, 1).tolist()], dtype=torch.float32).mean(0)
    segments = zip(torch.stack(errors).split(SEGMENT_TOKENS), repeated.split(SEGMENT_TOKENS), strict=True)
    return [
        {
            "inject_every": inject_every,
            "position": number * SEGMENT_TOKENS + len(error),
            "free_energy": None if math.isnan(energy := error.mean().item()) else energy,
            "repetition": repetition.mean().item(),
        }
        for number, (error, repetition) in enumerate(segments)
    ]


def repeats(tokens: list[int]) -> list[bool]:
    """Whether the run of REPEAT_TOKENS tokens that ends at each position has occurred before."""
    first_seen: dict[tuple[int, ...], int] = {}
    ends = range(1, len(tokens) + 1)
    return [first_seen.setdefault(tuple(tokens[max(0, end - REPEAT_TOKENS) : end]), end) < end for end in ends]
