"""How close a changed text must stay to the text that it came from, as a sentence encoder judges it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pcformer.robustness.resources import SentenceEncoder
from pcformer.robustness.search import SearchState
from pcformer.robustness.words import Edit


@dataclass(frozen=True)
class Similarity:
    """A floor on the cosine between the sentence embeddings of two texts."""

    min_cosine: float
    window: int | None = None
    """Compare only this many words around an edit, before and after it. Shorter texts are not checked.

    With None, the whole text is compared with its original.
    """

    def __str__(self) -> str:
        return f"{self.min_cosine:.3g}" + (f" in {self.window} words" if self.window else "")

    def cosines(self, encoder: SentenceEncoder, edits: Sequence[tuple[SearchState, Edit]]) -> list[float]:
        pairs = {at: pair for at, (state, edit) in enumerate(edits) if (pair := self._compared(state, edit))}
        found = encoder.similarity(*zip(*pairs.values(), strict=True)).tolist() if pairs else []
        known = dict(zip(pairs, found, strict=True))
        return [known.get(at, 1.0) for at in range(len(edits))]

    def _compared(self, state: SearchState, edit: Edit) -> tuple[str, str] | None:
        if self.window is None:
            return state.words.text, state.case(edit).text
        if window := state.words.window(edit.position, self.window):
            return state.words.excerpt(window, state.edits), state.words.excerpt(window, [*state.edits, edit])
        return None


WINDOWED = Similarity(math.cos(0.5), window=15)
"""TextFooler's and TextDefender's. They state it as an angular similarity of 1 - 0.5 / pi = 0.84."""
