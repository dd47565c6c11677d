"""Literals: the numbers, placeholders and markup that a translation has to carry over from its source."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import count

_PRINTF = r"(?<!\d)%[-+#0]*[\d*]*(?:\.[\d*]+)?(?:hh?|ll?|z)?[a-zA-Z@]"
_TAG = r"</?(?:[A-Za-z][^<>]*|\d+/?)>|\[/?(?:[bius]|url|img|code|quote|color)(?:=[^\]]*)?\]"
_CODES = (
    r"(?:https?|ftp)://[^\s<>\"]*[^\s<>\".,;:!?)']|(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)+",
    r"<!--.*?-->|<!\[CDATA\[|\]\]>|&#?\w+;",
    r"`[^`]+`|\*+|\[(?=[^\[\]]*\]\()|\]\([^()\s]+\)",  # Markdown
    r"[$#%]?\{(?:[^{}]|\{[^{}]*\})*\}|\[\[[^\[\]]*\]\]",
    r"%[A-Z_]{2,}%|%(?:\(\w+\)|\d+\$)[-+#0]*\d*(?:\.\d+)?l*[a-zA-Z@]",
    _PRINTF,
    _TAG,
    r"(?<!\d)%\d+|\$[A-Za-z_][A-Za-z0-9_]*|(?<![\w:]):[a-z][A-Za-z0-9_]+",
    r"\\u[0-9a-fA-F]{4}|\\[nrt](?![a-z])|\\[A-Za-z]+",
    r"(?<![A-Za-z0-9])[A-Za-z0-9]*_[A-Za-z0-9_]+",
    r"[\u00b2\u00b3\u00b9\u00bc-\u00be\u2070-\u2089\u2150-\u215e]+",  # Some tokenizers turn 10² into 102.
)
_ORDERED = re.compile(f"{_PRINTF}|{_TAG}")
"""Arguments are filled in by position, and tags nest."""
_GROUPED = r"[1-9]\d{0,2}(?:[.,' \u00a0\u2009\u2019\u202f]\d{3})+(?!\d)"
_SIGN, _DATE, _HALF_OF_DAY = r"(?<![^\s(])[-\u2212]", r"\d+(?:[-/.]\d+){2,}(?!,?\d)", r"(?i: ?[ap]\.m\.| ?[ap]m\b)"
_NUMBER = rf"(?:{_SIGN})?(?:{_DATE}|{_GROUPED}(?:[.,]\d+)?|\d+(?:[.,:]\d+)*){_HALF_OF_DAY}?"
_AFTERNOON = re.compile(r"\b(1[01]|0?[1-9])(?=(?:[:.]\d\d)? ?p\.?m\b)", re.IGNORECASE)
_CLAUSE_END = re.compile(r"[,;:] | [-\u2013\u2014] ")
_FIRST_STAND_IN = 73


class Literals:
    """Finds them for one tokenizer: `unknown` are characters that it lacks, which can only be copied."""

    def __init__(self, unknown: Sequence[str] = ()) -> None:
        symbols = re.escape("".join(one for one in unknown if not one.isalnum()))
        letters = re.escape("".join(one for one in unknown if one.isalpha()))
        codes = [*_CODES]
        if symbols:
            codes.append(f"[{symbols}]")
        if letters:
            codes.append(rf"\b[{letters}]+\b")
        self.pattern = re.compile(f"(?P<code>{'|'.join(codes)})|(?P<number>{_NUMBER})")

    def survive(self, source: str, translation: str, added_numbers: bool = True) -> bool:
        """Codes must be the same. A number may be written as the other language does, or in 24-hour time.

        With `added_numbers`, the translation may have further ones, as when "twelve" becomes 12.
        """
        wanted, found = self._codes(source), self._codes(translation)
        in_order = [*filter(_ORDERED.fullmatch, wanted)] == [*filter(_ORDERED.fullmatch, found)]
        values = self._values(translation)
        readings = map(self._values, [source, _AFTERNOON.sub(lambda hour: str(int(hour[0]) + 12), source)])
        numbers = any(one <= values if added_numbers else one == values for one in readings)
        return in_order and sorted(wanted) == sorted(found) and numbers

    def masked(self, source: str, translation: str) -> tuple[str, dict[str, re.Match[str]]]:
        """The source with stand-ins, which models copy well, for its codes and the numbers that the translation lost.

        Also returns what each stand-in replaces.
        """
        lost, replaced = self._values(source) - self._values(translation), {}
        unused = (str(number) for number in count(_FIRST_STAND_IN) if str(number) not in source)

        def stand_in(match: re.Match[str]) -> str:
            if match["number"] and _value(match[0]) not in lost:
                return match[0]
            name = next(unused) if match["number"] else f"[{next(unused)}]"
            replaced[name] = match
            before, after = _touches_words(match)
            return f"{' ' if before else ''}{name}{' ' if after else ''}"

        return self.pattern.sub(stand_in, source), replaced

    def parts(self, source: str) -> list[str]:
        """Cut off the codes at its ends; failing that, cut between clauses; or else at every literal."""
        found, text = list(self.pattern.finditer(source)), source.strip()
        edges = [source.index(text), source.index(text) + len(text)]
        outer = {at for one in found if one["code"] and {*one.span()} & {*edges} for at in one.span()}
        ends = (clause.end() for clause in _CLAUSE_END.finditer(source.rstrip()))
        clauses = {end for end in ends if not any(one.start() < end <= one.end() for one in found)}
        cuts = sorted(outer - {*edges} or clauses or {at for one in found for at in one.span()} - {0, len(source)})
        return [source[start:end] for start, end in zip([0, *cuts], [*cuts, len(source)], strict=True)]

    def has_words(self, text: str) -> bool:
        return any(map(str.isalpha, self.pattern.sub("", text)))

    def spans(self, text: str) -> list[tuple[int, int]]:
        return [match.span() for match in self.pattern.finditer(text)]

    def _codes(self, text: str) -> list[str]:
        return [match[0] for match in self.pattern.finditer(text) if match["code"]]

    def _values(self, text: str) -> Counter[str]:
        return Counter(_value(match[0]) for match in self.pattern.finditer(text) if match["number"])


def unmasked(translation: str, replaced: dict[str, re.Match[str]]) -> str:
    """Undoes `Literals.masked`, with the spaces that it added."""

    def literal(found: re.Match[str]) -> str:
        if found[2] not in replaced:
            return found[0]
        before, after = _touches_words(replaced[found[2]])
        return f"{'' if before else found[1]}{replaced[found[2]][0]}{'' if after else found[3]}"

    return re.sub(r"( ?)(\[\d+\]|\d+)( ?)", literal, translation)


def _touches_words(match: re.Match[str]) -> tuple[bool, bool]:
    """Whether a code has a word right before it, and right after it."""
    before, after = match.string[: match.start()][-1:], match.string[match.end() :][:1]
    return bool(match["code"]) and before.isalnum(), bool(match["code"]) and after.isalnum()


def _value(number: str) -> str:
    """The same for 1,000.5 and 1 000,5, and for 9:00 and 9."""
    grouped = re.match(rf"\D?{_GROUPED}", number)
    if grouped and not number.startswith(grouped[0][-4], grouped.end()):  # 1,000,5 is no number.
        number = number.replace(grouped[0][-4], "")
    groups = ["".join(str(unicodedata.digit(digit)) for digit in group) for group in re.findall(r"\d+", number)]
    value = ".".join([groups[0].lstrip("0") or "0", *groups[1:]]).removesuffix(".00")
    return value if number[0].isdigit() else f"-{value}"
