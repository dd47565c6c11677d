"""A language model that reads and writes one text of any length, with its memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import islice, pairwise
from pathlib import Path
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from pcformer.config import expand_home
from pcformer.errors import require
from pcformer.kernels.cross_entropy import chunk_rows
from pcformer.memory.correction import CAPACITY, ErrorMemory, Scores
from pcformer.memory.entries import RECENT_TOKENS, Contexts, recent_tokens
from pcformer.memory.store import fingerprint, require_writable
from pcformer.memory.trust import Trust
from pcformer.model import Decoder, DecoderOutput, DecoderState
from pcformer.model.vocabulary import Vocabulary

_EXPECTED_TOKENS = 1024


def context_vectors(decoder: Decoder, run: Callable[[], DecoderOutput]) -> tuple[DecoderOutput, Tensor]:
    """The output of `run`, a pass of the decoder, and the (B, T, 2 D) vectors under which its errors are filed.

    They are the input of the FFN two thirds up the stack, and the final state: together they recall more than either.
    A user's layer may bypass the FFN's norm, and its own input then stands in.
    """
    middle: list[Tensor] = []
    layer = decoder.layers[max(0, 2 * len(decoder.layers) // 3 - 1)]
    with ExitStack() as hooks:
        hooks.enter_context(layer.register_forward_pre_hook(lambda _, inputs: middle.append(inputs[0])))
        if isinstance(norm := getattr(layer, "ffn_norm", None), nn.Module):
            hooks.enter_context(norm.register_forward_hook(lambda _, __, normed: middle.append(normed)))
        output = run()
    return output, torch.cat([middle[-1], output.hidden], -1).float()


class ModelMemory:
    """One model's memory of errors, and the file that it lasts in, if any."""

    saves_evaluated_text: ClassVar[bool] = True
    """Whether what `evaluate` has read belongs in the memory's file."""

    def __init__(
        self,
        decoder: Decoder,
        vocabulary: Vocabulary,
        file: Path | None = None,
        size: int | None = None,
        per_document: bool = False,
    ) -> None:
        """Loads `file` if it exists. With `per_document`, each text starts afresh.

        `size` bounds the tokens held. By default it is the one that the file was saved with.
        """
        weight, capacity = vocabulary.output_weight, CAPACITY if size is None else size
        self.network = ErrorMemory(2 * decoder.config.width, len(weight), capacity).to(weight.device)
        self._open(fingerprint(decoder, vocabulary), file, size is not None, per_document)

    def _open(self, model: str, file: Path | None, resized: bool, per_document: bool = False) -> None:
        require(file is None or not per_document, "per_document would empty the memory's file; leave one out.")
        self.store, self.model = self.network.start(), model
        self.file, self.per_document = file, per_document
        self._forgotten_earlier = 0
        if file is not None and file.exists():
            self.store.load(file, self.model, resized)
        elif file is not None:
            require_writable(file)

    def __len__(self) -> int:
        """The tokens that it holds."""
        return len(self.store.entries)

    @property
    def forgotten(self) -> int:
        """The tokens that it has read, in any document, but had no room for."""
        return self._forgotten_earlier + self.store.count - len(self)

    def has_read(self, recent: Tensor) -> bool:
        """Whether it holds an entry after these tokens, of which the latest comes first."""
        return bool((self.store.entries.recent[:, : len(recent)] == recent).all(1).any())

    def begin_document(self) -> None:
        """Trust that was earned on one text does not pass to the next."""
        if self.per_document:
            self._forgotten_earlier = self.forgotten
            self.store.reset()
        self.store.trust = Trust()

    def save(self, file: str | Path | None = None) -> None:
        path = self.file if file is None else expand_home(str(file))
        if path is None:
            raise ValueError("This memory was opened without a file; name one.")
        self.store.save(path, self.model)


def without_echoes(corrected: Tensor, alone: Tensor, window: Sequence[int], written: int) -> Tensor:
    """Take back what the memory adds to a token that the model has just written, or that would repeat a pair in view.

    Below temperature 1 a model already copies too much of what it sees, and any help tips it into a loop. The other
    tokens share what is taken back, or normalising would return it to the echoes.
    """
    pairs = (token for before, token in pairwise(window) if before == window[-1])
    echoes = torch.zeros(alone.shape[-1], dtype=torch.bool, device=alone.device)
    echoes[list({*pairs, *window[max(0, len(window) - written) :]})] = True
    if echoes.all():
        return alone
    capped = corrected.minimum(alone)
    left = (1 - capped[..., echoes].exp().sum(-1, keepdim=True)).clamp(min=1e-7).log()
    return capped.where(echoes, corrected.masked_fill(echoes, -torch.inf).log_softmax(-1) + left)


class Pass(NamedTuple):
    """One pass of the decoder, of which the last T positions are new."""

    output: DecoderOutput
    hidden: Tensor
    """(T, D)"""
    vectors: Tensor
    """(T, 2 D)"""
    recent: Tensor
    """(T, RECENT_TOKENS)"""


class Reader:
    """Runs a decoder along a text with a KV cache. A full window moves on by `stride`, and is encoded again.

    What is `read` is evidence, and goes into the memory. What the model `write`s is not: it would feed on itself.
    """

    def __init__(
        self,
        decoder: Decoder,
        vocabulary: Vocabulary,
        start: Sequence[int],
        memory: ModelMemory | None = None,
        stride: int | None = None,
    ) -> None:
        """`start` is at least one token, which is taken as given. The stride is by default half the context."""
        self.decoder, self.vocabulary, self.memory = decoder, vocabulary, memory
        self.context = context = decoder.config.context
        self.stride = context - context // 2 if stride is None else stride
        require(1 <= self.stride <= context, f"The stride must be from 1 to model.context {context}, not {stride}.")
        self.window = list(start)
        """The tokens in view. The last has not been through the decoder yet."""
        self._state: DecoderState | None = None
        self._left = [-1] * RECENT_TOKENS
        self._written = 0
        """How many of the last tokens are the model's own."""
        if memory is not None:
            memory.begin_document()

    def move_to(self, window: Sequence[int]) -> None:
        """Take these tokens as given, in place of those in view. If they only add to them, the cache stays."""
        cached = self._state.longest if self._state else 0
        if cached >= len(window) or list(window[:cached]) != self.window[:cached]:
            self._state = None
        self.window, self._written = list(window), 0

    @torch.inference_mode()
    def read(self, ids: Iterable[int]) -> Iterator[tuple[Pass, Scores | None]]:
        """Read these tokens, a window at a time. With a memory, each is scored and then remembered."""
        self._written, unread = 0, iter(ids)
        for first in unread:
            self._make_room()
            part = [first, *islice(unread, self.context - len(self.window))]
            made = self._decode(part[:-1])
            self.window.append(part[-1])
            yield made, None if self.memory is None else self._observe(self.memory, made, part)

    def score(self, ids: Iterable[int]) -> Iterator[Scores]:
        """As `read`, for the scores alone."""
        return (scores for _, scores in self.read(ids) if scores is not None)

    def remember(self, ids: Sequence[int]) -> None:
        """Read all these tokens now."""
        deque(self.read(ids), maxlen=0)

    @torch.inference_mode()
    def write(self, choose: Callable[[Tensor], Tensor], cue: int = 0) -> int:
        """Add the token that `choose` takes from the (1, vocabulary) logits.

        With a `cue`, the memory takes part only if it has read that many of the last tokens together before. It then
        has its full strength: the trust that it earned on the latest text says nothing of an old passage being quoted.
        """
        alone, corrected = self._predict(cue)
        logits = alone if corrected is None else without_echoes(corrected, alone, self.window, self._written)
        self.window.append(token := int(choose(logits)))
        self._written += 1
        return token

    @torch.inference_mode()
    def follow(self, token: int) -> Tensor:
        """Add a token that is not to be remembered, such as an answer, and return the logits that predicted it."""
        alone, corrected = self._predict(cue=0)
        self.window.append(token)
        return alone if corrected is None else corrected

    def _predict(self, cue: int) -> tuple[Tensor, Tensor | None]:
        """The next token's (1, vocabulary) logits, alone and, if the memory takes part, with it."""
        self._make_room()
        made = self._decode([])
        logits = self.vocabulary.logits(made.hidden)
        if self.memory is None or not self.memory.has_read(made.recent[0, :cue]):
            return logits, None
        contexts = Contexts(made.vectors, made.recent, logits.log_softmax(-1))
        return contexts.log_probabilities, self.memory.network.correct(contexts, self.memory.store, strongest=cue > 0)

    def _make_room(self) -> None:
        while len(self.window) > self.context:
            self._left = (self._left + self.window[: self.stride])[-RECENT_TOKENS:]
            self.window, self._state = self.window[self.stride :], None

    def _decode(self, further: Sequence[int]) -> Pass:
        """Predict what follows the window's last token, and each of the `further` ones, which join it."""
        # A pass that is interrupted leaves the cache half written, so it counts as lost until the pass is over.
        state, self._state = self._state, None
        self.window += further
        state = state or self.decoder.start(1, room=min(self.context, len(self.window) + _EXPECTED_TOKENS))
        device, new = self.vocabulary.output_weight.device, 1 + len(further)
        inputs = self.vocabulary.embedding(torch.tensor([self.window[state.longest :]], device=device))
        output, vectors = context_vectors(self.decoder, lambda: self.decoder(inputs, state=state))
        recent = recent_tokens(torch.tensor((self._left + self.window)[-new - RECENT_TOKENS :], device=device))
        self._state = state
        return Pass(output, output.hidden[0, -new:], vectors[0, -new:], recent[-new:])

    def _observe(self, memory: ModelMemory, made: Pass, ids: Sequence[int]) -> Scores:
        rows, scores = chunk_rows(self.vocabulary.output_weight), []
        tensors = made.hidden, made.vectors, made.recent, made.recent.new_tensor(ids)
        for hidden, vectors, recent, tokens in zip(*(tensor.split(rows) for tensor in tensors), strict=True):
            contexts = Contexts(vectors, recent, self.vocabulary.logits(hidden).log_softmax(-1))
            scores.append(memory.network.observe(contexts, tokens, memory.store))
        return Scores.joined(scores)
