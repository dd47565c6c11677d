"""A network as a list of blocks. Backprop runs them in order; predictive coding lets their outputs settle."""

from collections.abc import Callable, Iterable, Mapping
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

States = dict[str, Tensor]
"""Blocks' outputs, by name."""

EMBEDDING, HIDDEN, SOURCE = "embedding", "hidden", "source"
"""The states that enter and leave the decoder, and the encoder's output."""

Extra = TypeVar("Extra")


class Block(NamedTuple, Generic[Extra]):
    """A function of its arguments and its weights. It has no other way to reach another block's output."""

    inputs: Mapping[str, str]
    """Maps each keyword argument of `forward` to the state that it takes."""
    forward: Callable[..., tuple[States, Extra]]
    """Returns its outputs, and what else it has computed: for a layer, the traces of its errors."""

    def __call__(self, states: States) -> tuple[States, Extra]:
        return self.forward(**{argument: states[name] for argument, name in self.inputs.items() if name in states})


def run_blocks(blocks: Iterable[Block[list[Extra]]], states: States) -> tuple[States, list[Extra]]:
    """The forward pass. Returns the last block's outputs, and every block's traces."""
    traces: list[Extra] = []
    for block in blocks:
        outputs, own = block(states)
        # Only the next block reads `x`, and inference should not hold on to every layer's activations.
        states = {name: state for name, state in states.items() if name != block.inputs.get("x")} | outputs
        traces += own
    return outputs, traces
