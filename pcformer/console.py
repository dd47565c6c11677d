"""Messages and progress, on standard error. Standard output is kept for results."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

_mentioned: ContextVar[set[str]] = ContextVar("mentioned")
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """The text with its control characters spelt out, so that it cannot steer a terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match.group())[1:-1], text)


def say(message: str) -> None:
    console.print(printable(message))


def warn(*messages: str) -> None:
    for message in messages:
        say(f"Warning: {message}")


def mention(message: str) -> None:
    """A remark on the user's files or settings, which a command may go through many times."""
    if message not in (mentioned := _mentioned.get(set())):
        mentioned.add(message)
        say(message)


@contextmanager
def mentioning_once() -> Iterator[None]:
    token = _mentioned.set(set())
    try:
        yield
    finally:
        _mentioned.reset(token)


@contextmanager
def progress(description: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Show a passing progress bar on a terminal, and nothing in a log. Yields a function that advances it."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(printable(description), total=total)
        yield lambda amount: bar.advance(task, amount)
