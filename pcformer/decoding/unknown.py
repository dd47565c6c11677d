"""Replaces the unknown token in a translation by the characters that the vocabulary lacks."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from pcformer.data.sentences import UNKNOWN
from pcformer.data.tokenizer import Tokenizer

_WORD = re.compile(rf"[\w{UNKNOWN}]+")
_INITIAL = re.compile(rf"(?<![\w{UNKNOWN}]){UNKNOWN}([^\W\d_]+)(?![\w{UNKNOWN}])")
"""A word whose first letter alone is unknown."""


class UnknownCharacters:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    def restored(
        self, translation: str, source: str, corrections: Iterable[str], scores: Callable[[list[str]], Sequence[float]]
    ) -> str:
        """From the source; failing that, from the first of the `corrections` that has the word; or else by the model.

        `scores` gives the model's log-probability that the translation starts with each of some texts.
        """
        translation = self._copied(translation, source)
        for text in corrections:
            if UNKNOWN not in translation:
                break
            translation = self._spelt_as_in(translation, text)
        while self._capitals and (word := _INITIAL.search(translation)):
            before, rest, after = translation[: word.start()], word[1], translation[word.end() :]
            found = scores([f"{before}{capital.lower()}{rest.lower()}" for capital in self._capitals])
            translation = f"{before}{max(zip(found, self._capitals, strict=True))[1]}{rest}{after}"
        return translation

    def _copied(self, translation: str, source: str) -> str:
        """If the model wrote the unknown token as often as it read it, each stands for the source's characters."""
        runs, (first, *rest) = self._runs(source), translation.split(UNKNOWN)
        by_word = self._spelt_as_in(translation, source)
        if len(runs) != len(rest) or UNKNOWN not in by_word or _INITIAL.search(by_word):
            return by_word
        return first + "".join(map(str.__add__, runs, rest))

    def _spelt_as_in(self, translation: str, text: str) -> str:
        """Each word with the unknown token takes the spelling of a word of the text that encodes alike."""

        def spelling(word: re.Match[str]) -> str:
            known = word[0].split(UNKNOWN)
            if len(known) == 1 or not any(known) or not all(part in text for part in known):
                return word[0]
            unknown = "|".join(map(re.escape, self._runs(text))) or "(?!)"
            found = re.search(rf"(?<!\w){f'(?:{unknown})'.join(known)}(?!\w)", text)
            return found[0] if found else word[0]

        return _WORD.sub(spelling, translation)

    def _runs(self, text: str) -> list[str]:
        """What each unknown token in the text's encoding stands for."""
        unknown = "".join(self.tokenizer.unknown_characters([text]))
        return re.findall(f"[{re.escape(unknown)}]+", text) if unknown else []

    @cached_property
    def _capitals(self) -> list[str]:
        """The capitals that the vocabulary has only in lower case."""
        letters = "".join(filter(str.islower, map(chr, range(0x250))))
        capitals = {letter.upper() for letter in {*letters} - {*self.tokenizer.unknown_characters([letters])}}
        return self.tokenizer.unknown_characters(one for one in capitals if one.lower() in letters and len(one) == 1)
