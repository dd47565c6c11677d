"""Decoding at the speed of `Task.pack`, for a model that its caller may go on to train or save."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from torch import Tensor, nn

from pcformer.model.packing import pack_for_decoding

T = TypeVar("T")

TOKENS_WORTH_PACKING = 20


class PackedWeights:
    """Copies of a model's large weights in the layout for decoding. The model holds them only within a step."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._copies: list[tuple[nn.Parameter, Tensor]] = []
        self._versions: list[tuple[int, int]] = []

    def during(self, steps: Iterator[T], max_tokens: int) -> Iterator[T]:
        """The same steps, each computed with the copies. They are made anew if the weights have changed."""
        if max_tokens < TOKENS_WORTH_PACKING:
            yield from steps
            return
        if self._versions != (versions := self._current_versions()):
            self._copies, self._versions = self._packed_copies(), versions
        while True:
            with _holding(self._copies):
                step = next(steps, None)
            if step is None:
                return
            yield step

    def _current_versions(self) -> list[tuple[int, int]]:
        """Torch counts the changes in place of every tensor but those that were made in inference mode."""
        return [(one.data_ptr(), 0 if one.is_inference() else one._version) for one in self.model.parameters()]

    def _packed_copies(self) -> list[tuple[nn.Parameter, Tensor]]:
        originals = [(parameter, parameter.data) for parameter in self.model.parameters()]
        with _holding(originals):
            pack_for_decoding(self.model)
            return [(one, one.data) for one, original in originals if one.stride() != original.stride()]


@contextmanager
def _holding(values: list[tuple[nn.Parameter, Tensor]]) -> Iterator[None]:
    before = [(parameter, parameter.data) for parameter, _ in values]
    try:
        for parameter, data in values:
            parameter.data = data
        yield
    finally:
        for parameter, data in before:
            parameter.data = data
