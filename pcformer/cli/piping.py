"""The input of the commands that answer line by line."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from pcformer.config import expand_home
from pcformer.console import say
from pcformer.data.readers.lines import decode_lines


def input_chunks(
    args: Namespace, read_file: Callable[[Path], Iterator[str]], size: int, what: str
) -> Iterator[list[str]]:
    """`--input` or standard input, `size` lines at a time. Each line typed at a terminal is a chunk of its own."""
    if args.input not in (None, "-"):
        lines = read_file(expand_home(args.input))
    else:
        # How the run's corpus was saved says nothing about a terminal or a pipe.
        lines = decode_lines(sys.stdin.buffer, "stdin", args.overrides.get("data.encoding", "utf-8"))
        if sys.stdin.isatty():
            say(f"Type one {what} on each line. Ctrl-D ends.")
            size = 1
    while chunk := list(islice(lines, size)):
        yield chunk
