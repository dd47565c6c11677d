"""Running a block again with the random numbers and the running statistics of its first run."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

Buffers = dict[tuple[nn.Module, str], Tensor]


class Replay:
    def __init__(self, model: nn.Module) -> None:
        self.device = next((weight.device for weight in model.parameters()), torch.device("cpu"))
        self._initial: Buffers = {
            (module, name): buffer.clone()
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
        }
        self._updated: Buffers | None = None
        self._generators: dict[int, list[Tensor]] = {}

    @contextmanager
    def as_in_the_forward_pass(self, block: int) -> Iterator[None]:
        """A block's first run is left alone. Later ones change neither the generators nor the buffers."""
        if block not in self._generators:
            self._generators[block] = self._generator_states()
            yield
            return
        if self._updated is None:
            self._updated = {key: old for key, old in self._initial.items() if not old.equal(getattr(*key))}
        generators, buffers = self._generator_states(), {key: getattr(*key) for key in self._updated}
        self._restore(self._generators[block], {key: old.clone() for key, old in self._updated.items()})
        try:
            yield
        finally:
            self._restore(generators, buffers)

    def _generator_states(self) -> list[Tensor]:
        if self.device.type == "cpu":
            return [torch.get_rng_state()]
        return [torch.get_rng_state(), torch.get_device_module(self.device).get_rng_state(self.device)]

    def _restore(self, generators: list[Tensor], buffers: Buffers) -> None:
        torch.set_rng_state(generators[0])
        if self.device.type != "cpu":
            torch.get_device_module(self.device).set_rng_state(generators[1], self.device)
        for (module, name), buffer in buffers.items():
            setattr(module, name, buffer)
