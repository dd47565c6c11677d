"""What every formal task offers: a generator that knows its answers by construction, and an independent oracle."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from random import Random
from typing import ClassVar, Literal, NamedTuple

Word = Sequence[str]
"""Symbols in order. Where each is one character, a string will do."""
Answer = tuple[str, ...]
"""One label, or the symbols of an output string."""
Family = Literal["regular", "counting", "context-free", "beyond"]

YES, NO = ("yes",), ("no",)

_INSERT, _DELETE, _SUBSTITUTE = 1, -1, 0  # Each is also what the edit adds to the length.


class ProbeExample(NamedTuple):
    word: Word
    answer: Answer


class FormalTask(ABC):
    """A subclass's docstring is the task's description."""

    name: ClassVar[str]
    family: ClassVar[Family]
    alphabet: ClassVar[Word] = "ab"
    answers: ClassVar[Word]
    """The labels, or the symbols that an output string may hold."""
    writes_strings: ClassVar[bool] = False
    shortest: ClassVar[int] = 1
    stride: ClassVar[int] = 1
    """Inputs have the lengths shortest, shortest + stride, and so on."""

    @abstractmethod
    def draw(self, rng: Random, length: int) -> ProbeExample:
        """A random input of exactly this length, and its answer."""

    @abstractmethod
    def solve(self, word: Word) -> Answer:
        """The oracle: the answer, worked out from the input alone."""

    def draw_many(self, rng: Random, length: int, count: int) -> list[ProbeExample]:
        return [self.draw(rng, length) for _ in range(count)]

    def lengths(self, low: int, high: int) -> list[int]:
        """The lengths from low to high, inclusive, at which the task has inputs."""
        return [length for length in range(low, high + 1) if self.has_length(length)]

    def has_length(self, length: int) -> bool:
        return length >= self.shortest and (length - self.shortest) % self.stride == 0

    def longest_answer(self, length: int) -> int:
        return length if self.writes_strings else 1

    def row_size(self, length: int) -> int:
        """The most tokens that a model reads: a start token, the input and, for a string, = and the answer."""
        return 1 + length + (1 + self.longest_answer(length) if self.writes_strings else 0)

    def random_word(self, rng: Random, length: int) -> str:
        return "".join(rng.choices(self.alphabet, k=length))


class Language(FormalTask):
    """Members and non-members are equally likely at every length, so that the length gives nothing away."""

    answers = NO + YES

    @abstractmethod
    def member(self, rng: Random, length: int) -> str: ...

    @abstractmethod
    def accepts(self, word: str) -> bool:
        """The oracle."""

    def non_member(self, rng: Random, length: int) -> str:
        """Proposals are half random strings and half edited members. The oracle rejects those that are members."""
        while True:
            word = self.random_word(rng, length) if rng.random() < 0.5 else self._edited_member(rng, length)
            if not self.accepts(word):
                return word

    def hard_pair(self, rng: Random, length: int) -> tuple[str, str]:
        """A member, and a non-member that differs from it by one substitution or one swap."""
        member = self.borderline_member(rng, length)
        while True:
            symbols, (here, there) = list(member), rng.choices(range(length), k=2)
            if rng.random() < 0.5:
                symbols[here] = self._other_symbol(rng, symbols[here])
            else:
                symbols[here], symbols[there] = symbols[there], symbols[here]
            if not self.accepts(word := "".join(symbols)):
                return member, word

    def borderline_member(self, rng: Random, length: int) -> str:
        """A member that one substitution can spoil."""
        return self.member(rng, length)

    def draw(self, rng: Random, length: int) -> ProbeExample:
        return self._labelled(rng, length, is_member=rng.random() < 0.5)

    def draw_many(self, rng: Random, length: int, count: int) -> list[ProbeExample]:
        return [self._labelled(rng, length, is_member=index % 2 == 0) for index in range(count)]

    def draw_hard(self, rng: Random, length: int, count: int) -> list[ProbeExample]:
        """Each near miss comes with its member: on near misses alone, always saying no would be perfect."""
        pairs = [self.hard_pair(rng, length) for _ in range(count // 2)]
        return [example for member, miss in pairs for example in (ProbeExample(member, YES), ProbeExample(miss, NO))]

    def solve(self, word: Word) -> Answer:
        return YES if self.accepts("".join(word)) else NO

    def _labelled(self, rng: Random, length: int, is_member: bool) -> ProbeExample:
        word = self.member(rng, length) if is_member else self.non_member(rng, length)
        return ProbeExample(word, YES if is_member else NO)

    def _edited_member(self, rng: Random, length: int) -> str:
        """A member after a Geometric(1/2) number of edits. It starts at the length that lets it end at `length`."""
        edits = _random_edits(rng)
        while not self.has_length(length - sum(edits)):
            edits = _random_edits(rng)
        symbols = list(self.member(rng, length - sum(edits)))
        # Deletions come last, so that there is always a symbol to edit.
        for edit in sorted(edits, reverse=True):
            place = rng.randrange(len(symbols) + (edit == _INSERT))
            if edit == _INSERT:
                symbols.insert(place, rng.choice(self.alphabet))
            elif edit == _DELETE:
                del symbols[place]
            else:
                symbols[place] = self._other_symbol(rng, symbols[place])
        return "".join(symbols)

    def _other_symbol(self, rng: Random, symbol: str) -> str:
        return rng.choice([other for other in self.alphabet if other != symbol])


def _random_edits(rng: Random) -> list[int]:
    count = 1
    while rng.random() < 0.5:
        count += 1
    return rng.choices((_INSERT, _DELETE, _SUBSTITUTE), k=count)
