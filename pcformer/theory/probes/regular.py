"""Tasks that a finite automaton can do."""

import math
import re
from abc import abstractmethod
from itertools import permutations
from random import Random

from pcformer.theory.probes.formal import NO, YES, Answer, FormalTask, Language, ProbeExample, Word

MODULUS = 5
_DIGITS = "01234"


class _HalfOfAllStrings(Language):
    """One symbol decides, so members and non-members together are uniform strings."""

    family = "regular"

    @abstractmethod
    def complete(self, rest: str, is_member: bool) -> str:
        """`rest` with the deciding symbol put in."""

    def member(self, rng: Random, length: int) -> str:
        return self.complete(self.random_word(rng, length - 1), is_member=True)

    def non_member(self, rng: Random, length: int) -> str:
        return self.complete(self.random_word(rng, length - 1), is_member=False)


def _a_if(condition: bool) -> str:
    return "a" if condition else "b"


class First(_HalfOfAllStrings):
    """Is the first symbol a?"""

    name = "first"

    def complete(self, rest: str, is_member: bool) -> str:
        return _a_if(is_member) + rest

    def accepts(self, word: str) -> bool:
        return word.startswith("a")


class SecondToLast(_HalfOfAllStrings):
    """Is the second-to-last symbol a?"""

    name, shortest = "second_to_last", 2

    def complete(self, rest: str, is_member: bool) -> str:
        return rest[:-1] + _a_if(is_member) + rest[-1]

    def accepts(self, word: str) -> bool:
        return word.endswith(("aa", "ab"))


class EvenPairs(_HalfOfAllStrings):
    """Do ab and ba occur an even number of times in all? That is, does the first symbol equal the last?"""

    name, shortest = "even_pairs", 2

    def complete(self, rest: str, is_member: bool) -> str:
        return rest + _a_if((rest[0] == "a") == is_member)

    def accepts(self, word: str) -> bool:
        return (word.count("ab") + word.count("ba")) % 2 == 0


class Parity(_HalfOfAllStrings):
    """Is the number of a's odd?"""

    name = "parity"

    def complete(self, rest: str, is_member: bool) -> str:
        return rest + _a_if((rest.count("a") % 2 == 0) == is_member)

    def accepts(self, word: str) -> bool:
        return bool(re.fullmatch("b*a(b*ab*a)*b*", word))


class AStar(Language):
    """Is the string in a*?"""

    name, family = "a_star", "regular"

    def member(self, rng: Random, length: int) -> str:
        return "a" * length

    def accepts(self, word: str) -> bool:
        return "b" not in word


class AbStar(Language):
    """Is the string in (ab)*?"""

    name, family, shortest, stride = "ab_star", "regular", 2, 2

    def member(self, rng: Random, length: int) -> str:
        return "ab" * (length // 2)

    def accepts(self, word: str) -> bool:
        return bool(re.fullmatch("(ab)*", word))


class OddLength(Language):
    """Is the length odd?"""

    name, family = "odd_length", "regular"

    def member(self, rng: Random, length: int) -> str:
        """At an even length there is no member, so it is one symbol shorter."""
        return self.random_word(rng, length if length % 2 else length - 1)

    def draw(self, rng: Random, length: int) -> ProbeExample:
        return ProbeExample(self.random_word(rng, length), YES if length % 2 else NO)

    def draw_many(self, rng: Random, length: int, count: int) -> list[ProbeExample]:
        """The length is the answer, so these sets balance over lengths and not within one."""
        return FormalTask.draw_many(self, rng, length, count)

    def hard_pair(self, rng: Random, length: int) -> tuple[str, str]:
        member = self.member(rng, length)
        place = rng.randint(0, len(member))
        return member, member[:place] + self.random_word(rng, 1) + member[place:]

    def accepts(self, word: str) -> bool:
        return bool(re.fullmatch(".(..)*", word))


class CycleNavigation(FormalTask):
    """Where do steps of -1, 0 and +1 end, on a cycle of 5?"""

    name, family, alphabet, answers = "cycle_navigation", "regular", "-0+", _DIGITS

    def draw(self, rng: Random, length: int) -> ProbeExample:
        word, place = self.random_word(rng, length), 0
        for symbol in word:
            place = (place + self.alphabet.index(symbol) - 1) % MODULUS
        return ProbeExample(word, (str(place),))

    def solve(self, word: Word) -> Answer:
        return (str((word.count("+") - word.count("-")) % MODULUS),)


class ModularArithmetic(FormalTask):
    """The value of an expression with +, - and *, modulo 5, with the usual precedence."""

    name, family, alphabet, answers, stride = "modular_arithmetic", "regular", _DIGITS + "+-*", _DIGITS, 2

    def draw(self, rng: Random, length: int) -> ProbeExample:
        total, term = 0, rng.randrange(MODULUS)
        word, operations = str(term), length // 2
        for operator, digit in zip(rng.choices("+-*", k=operations), rng.choices(_DIGITS, k=operations), strict=True):
            word += operator + digit
            if operator == "*":
                term = term * int(digit) % MODULUS
            else:
                total, term = total + term, int(operator + digit)
        return ProbeExample(word, (str((total + term) % MODULUS),))

    def solve(self, word: Word) -> Answer:
        terms = "".join(word).replace("-", "+-").split("+")
        return (str(sum(math.prod(map(int, term.split("*"))) for term in terms) % MODULUS),)


class FlipFlop(FormalTask):
    """The last bit that was written. A dot writes nothing."""

    name, family, alphabet, answers = "flip_flop", "regular", "01.", "01"
    _SPACINGS = 2, 4, 16, 64

    def draw(self, rng: Random, length: int) -> ProbeExample:
        """The gap, which is the number of dots after the last write, is uniform. Earlier writes are dense or sparse."""
        bit, gap, spacing = rng.choice("01"), rng.randrange(length), rng.choice(self._SPACINGS)
        history = rng.choices(self.alphabet, (0.5, 0.5, spacing - 1), k=length - gap - 1)
        return ProbeExample("".join(history) + bit + "." * gap, (bit,))

    def draw_with_gap(self, rng: Random, length: int, gap: int, count: int) -> list[ProbeExample]:
        """Pairs with two writes, 0 then 1 and 1 then 0. Whatever ignores their order scores exactly one half.

        The older write lies in the first eighth, so that the test is of fading and not of crowding by other writes.
        """
        examples, dots = [], length - gap - 2
        for _ in range(count // 2):
            before = rng.randint(0, min(dots, length // 8))
            for old, new in ("0", "1"), ("1", "0"):
                examples.append(ProbeExample("." * before + old + "." * (dots - before) + new + "." * gap, (new,)))
        return examples

    def solve(self, word: Word) -> Answer:
        return ([symbol for symbol in word if symbol != "."][-1],)


class S5(FormalTask):
    """The product of permutations of five items. Each of the 120 is one symbol."""

    name, family = "s5", "regular"
    alphabet = answers = tuple(map("".join, permutations(_DIGITS)))

    def draw(self, rng: Random, length: int) -> ProbeExample:
        """A symbol such as 10234 lists the places from which the items are taken."""
        word, items = tuple(rng.choices(self.alphabet, k=length)), _DIGITS
        for symbol in word:
            items = symbol.translate(str.maketrans(_DIGITS, items))
        return ProbeExample(word, (items,))

    def solve(self, word: Word) -> Answer:
        """Trace each final place back to where its item began."""
        places = list(_DIGITS)
        for symbol in reversed(word):
            places = [symbol[int(place)] for place in places]
        return ("".join(places),)
