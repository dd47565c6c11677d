"""Tasks that no finite automaton can do: those that need counters, a stack, or more."""

import re
from abc import abstractmethod
from itertools import accumulate, zip_longest
from random import Random

from pcformer.theory.probes.formal import Answer, FormalTask, Language, ProbeExample, Word


def _shuffled(rng: Random, count: int, length: int, symbols: Word = "ab") -> str:
    """A uniform string with exactly `count` of the first symbol."""
    word = [symbols[0]] * count + [symbols[1]] * (length - count)
    rng.shuffle(word)
    return "".join(word)


class Count(FormalTask):
    """The number of a's, as that many strokes.

    With a label for each count, no model could answer past the training lengths.
    """

    name, family, answers, writes_strings = "count", "counting", "|", True

    def draw(self, rng: Random, length: int) -> ProbeExample:
        count = rng.randint(0, length)
        return ProbeExample(_shuffled(rng, count, length), ("|",) * count)

    def solve(self, word: Word) -> Answer:
        return tuple("|" for symbol in word if symbol == "a")


class Majority(Language):
    """Are there more a's than b's?"""

    name, family = "majority", "counting"

    def member(self, rng: Random, length: int) -> str:
        return _shuffled(rng, rng.randint(length // 2 + 1, length), length)

    def non_member(self, rng: Random, length: int) -> str:
        return _shuffled(rng, rng.randint(0, length // 2), length)

    def borderline_member(self, rng: Random, length: int) -> str:
        return _shuffled(rng, length // 2 + 1, length)

    def accepts(self, word: str) -> bool:
        return word.count("a") > word.count("b")


class _EqualBlocks(Language):
    family = "counting"

    def member(self, rng: Random, length: int) -> str:
        return "".join(symbol * (length // len(self.alphabet)) for symbol in self.alphabet)

    def accepts(self, word: str) -> bool:
        blocks = re.fullmatch("".join(f"({symbol}*)" for symbol in self.alphabet), word)
        return blocks is not None and len(set(map(len, blocks.groups()))) == 1


class AnBn(_EqualBlocks):
    """Is the string a^n b^n?"""

    name, shortest, stride = "anbn", 2, 2


class AnBnCn(_EqualBlocks):
    """Is the string a^n b^n c^n?"""

    name, alphabet, shortest, stride = "anbncn", "abc", 3, 3

    def hard_pair(self, rng: Random, length: int) -> tuple[str, str]:
        """A third of the near misses are a^n b^n c^m, with n off by one and the same length."""
        if rng.random() < 2 / 3:
            return super().hard_pair(rng, length)
        n = length // 3 + (rng.choice((-1, 1)) if length > 3 else -1)
        return self.member(rng, length), "a" * n + "b" * n + "c" * (length - 2 * n)


def _depths(word: str) -> list[int]:
    return list(accumulate((1 if symbol == "(" else -1 for symbol in word), initial=0))


class Dyck1(Language):
    """Are the brackets balanced?"""

    name, family, alphabet, shortest, stride = "dyck1", "counting", "()", 2, 2

    def member(self, rng: Random, length: int) -> str:
        """Uniform, by the cycle lemma: with one ) too many, exactly one rotation is a member followed by that )."""
        word = _shuffled(rng, length // 2, length + 1, "()")
        depths = _depths(word)
        cut = depths.index(min(depths))
        return (word[cut:] + word[:cut])[:-1]

    def accepts(self, word: str) -> bool:
        depths = _depths(word)
        return min(depths) == depths[-1] == 0


class Dyck2(Language):
    """Are two kinds of bracket balanced and properly nested?"""

    name, family, alphabet, shortest, stride = "dyck2", "context-free", "()[]", 2, 2

    def member(self, rng: Random, length: int) -> str:
        word, awaited = "", []
        for symbol in Dyck1().member(rng, length):
            if symbol == "(":
                pair = rng.choice(("()", "[]"))
                word += pair[0]
                awaited.append(pair[1])
            else:
                word += awaited.pop()
        return word

    def accepts(self, word: str) -> bool:
        while (shorter := word.replace("()", "").replace("[]", "")) != word:
            word = shorter
        return not word


class Palindrome(Language):
    """Does the string read the same backwards?"""

    name, family, shortest = "palindrome", "context-free", 2

    def member(self, rng: Random, length: int) -> str:
        half = self.random_word(rng, length // 2)
        return half + self.random_word(rng, length % 2) + half[::-1]

    def accepts(self, word: str) -> bool:
        return all(symbol == word[-1 - place] for place, symbol in enumerate(word))


class Reverse(FormalTask):
    """The string, backwards."""

    name, family, answers, writes_strings = "reverse", "context-free", "ab", True

    def draw(self, rng: Random, length: int) -> ProbeExample:
        answer = self.random_word(rng, length)
        return ProbeExample(answer[::-1], tuple(answer))

    def solve(self, word: Word) -> Answer:
        stack = list(word)
        return tuple(stack.pop() for _ in word)


class Duplicate(FormalTask):
    """The string, twice."""

    name, family, answers, writes_strings = "duplicate", "beyond", "ab", True

    def draw(self, rng: Random, length: int) -> ProbeExample:
        word = self.random_word(rng, length)
        return ProbeExample(word, tuple(word + word))

    def solve(self, word: Word) -> Answer:
        return tuple(word[place % len(word)] for place in range(2 * len(word)))

    def longest_answer(self, length: int) -> int:
        return 2 * length


class _BinaryOperation(FormalTask):
    """The generator calculates with whole numbers, and the oracle with columns and carries, as on paper."""

    family, answers, writes_strings, shortest = "beyond", "01", True, 3

    @abstractmethod
    def calculate(self, left: int, right: int) -> int: ...

    @abstractmethod
    def columns(self, left: list[int], right: list[int]) -> list[int]:
        """The sum in each column, before carrying."""

    def draw(self, rng: Random, length: int) -> ProbeExample:
        left_size = rng.randint(1, length - 2)
        right_size = length - 1 - left_size
        left, right = rng.getrandbits(left_size), rng.getrandbits(right_size)
        word = f"{right:0{right_size}b}{self.alphabet[-1]}{left:0{left_size}b}"[::-1]
        return ProbeExample(word, tuple(f"{self.calculate(left, right):b}"[::-1]))

    def solve(self, word: Word) -> Answer:
        left, right = ([int(bit) for bit in operand] for operand in "".join(word).split(self.alphabet[-1]))
        bits, carry = "", 0
        for column in [*self.columns(left, right), 0]:
            carry, bit = divmod(carry + column, 2)
            bits += str(bit)
        return tuple(bits.rstrip("0") or "0")


class BinaryAddition(_BinaryOperation):
    """The sum of two binary numbers, least significant bit first."""

    name, alphabet = "binary_addition", "01+"

    def calculate(self, left: int, right: int) -> int:
        return left + right

    def columns(self, left: list[int], right: list[int]) -> list[int]:
        return [a + b for a, b in zip_longest(left, right, fillvalue=0)]


class BinaryMultiplication(_BinaryOperation):
    """The product of two binary numbers, least significant bit first."""

    name, alphabet = "binary_multiplication", "01*"

    def calculate(self, left: int, right: int) -> int:
        return left * right

    def columns(self, left: list[int], right: list[int]) -> list[int]:
        columns = [0] * (len(left) + len(right) - 1)
        for i, a in enumerate(left):
            for j, b in enumerate(right):
                columns[i + j] += a * b
        return columns
