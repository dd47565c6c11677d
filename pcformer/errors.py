"""The two ways in which pcformer fails on purpose."""

import shlex
import sys
from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from importlib.util import find_spec

EXTRAS = dict.fromkeys(["transformers", "tokenizers", "peft"], "pretrained") | {"nltk": "attacks", "lm_eval": "harness"}
"""The optional libraries, each with the extra that brings it."""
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


def require_extra(module: str, what: str, failure: type[UserError] = UserError) -> None:
    """Import an optional library, or say how to install it. A version that is too old often fails to import too."""
    try:
        import_module(module)
    except ImportError as error:
        raise failure(missing_extra(module, what, error)) from None


def missing_extra(module: str, what: str, error: ImportError) -> str:
    # Another environment's pip, which lacks pcformer, would look for that name on the index.
    python = shlex.quote(sys.executable)
    installer = f"{python} -m pip install" if find_spec("pip") else f"uv pip install --python {python}"
    return f"{what} needs an extra ({in_one_line(error):.200}). Install it: {installer} 'pcformer[{EXTRAS[module]}]'"


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that names a known word that is close, or else all of them if they are few. It may be empty."""
    words = {other.lstrip("-"): other for other in known}  # Their dashes make no two flags alike.
    if nearest := get_close_matches(word.lstrip("-"), words, n=1):
        return f" Did you mean {words[nearest[0]]}?"
    return f" Choose from {', '.join(words.values())}." if 0 < len(words) <= _MOST_CHOICES_LISTED else ""


def in_one_line(error: BaseException) -> str:
    """Another library's message, to quote in one of ours."""
    return " ".join(str(error).split())
