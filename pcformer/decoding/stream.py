"""Decoding without end, one position at a time."""

import torch
from torch import Tensor

from pcformer.model import Decoder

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
