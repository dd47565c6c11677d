"""The two ways in which pcformer fails on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches

_MOST_CHOICES_LISTED = 20


class UserError(ValueError):
    """A mistake in the settings or the input. The message names the cause and the cure; commands exit with 2."""


class RunStopped(RuntimeError):
    """Work that ended early, such as an interrupted or diverged run. Commands exit with 1."""


class RunInterrupted(RunStopped):
    """Work that a signal ended."""


class OutOfMemory(RunStopped):
    """Work that did not fit its device."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that names a known word that is close, or else all of them if they are few. It may be empty."""
    words = {other.lstrip("-"): other for other in known}  # Their dashes make no two flags alike.
    if nearest := get_close_matches(word.lstrip("-"), words, n=1):
        return f" Did you mean {words[nearest[0]]}?"
    return f" Choose from {', '.join(words.values())}." if 0 < len(words) <= _MOST_CHOICES_LISTED else ""


def in_one_line(error: BaseException) -> str:
    """Another library's message, to quote in one of ours."""
    return " ".join(str(error).split())
