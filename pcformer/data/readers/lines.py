"""Lines of text, from files as people save them."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from pcformer.config import expand_home
from pcformer.errors import UserError, require

MAX_LINE_LENGTH = 10_000_000
BYTE_ORDER_MARK = "\ufeff"


def read_lines(path: str | Path, encoding: str | None = None) -> Iterator[str]:
    """The file's lines without their ends. Only LF ends a line; a CR before it and a byte order mark are dropped.

    `encoding` is `data.encoding`, if that setting applies to the file. Otherwise the file has to be UTF-8.
    """
    path = expand_home(path)
    with reading(path), gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        yield from decode_lines(file, str(path), encoding)


def decode_lines(stream: IO[bytes] | gzip.GzipFile, name: str, encoding: str | None = None) -> Iterator[str]:
    """As `read_lines`, for a stream such as standard input, which messages call `name`. It is left open."""
    text = io.TextIOWrapper(stream, encoding or "utf-8", newline="\n")
    number = 1
    try:
        while line := text.readline(MAX_LINE_LENGTH + len("\ufeff\r\n")):
            if number == 1 and not (line := _first_line(line, name, encoding)):
                return
            line = line.removesuffix("\n").removesuffix("\r")
            if len(line) > MAX_LINE_LENGTH:
                raise UserError(f"{name}, line {number}: longer than {MAX_LINE_LENGTH:,} characters; break it up.")
            yield line
            number += 1
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):  # Decoding runs ahead of the line being read.
            number += error.object[: error.start].decode(text.encoding, "ignore").count("\n")
        raise _wrong_encoding(name, number, encoding) from None
    finally:
        if not stream.closed:
            text.detach()


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failure to read the file into a message that names it."""
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        reason = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise UserError(f"Cannot read {path}: {reason}.") from None


def _first_line(line: str, name: str, encoding: str | None) -> str:
    """Two kinds of file decode without an error and are still misread: UTF-16 without its mark, and CR-only text."""
    if "\0" in line:
        raise _wrong_encoding(name, 1, encoding)
    require(
        line.endswith("\n") or "\r" not in line.rstrip("\r"),
        f"{name} ends its lines with CR alone; save it with LF or CRLF line ends.",
    )
    return line.removeprefix(BYTE_ORDER_MARK)


def _wrong_encoding(name: str, number: int, encoding: str | None) -> UserError:
    if encoding is None:
        return UserError(f"{name}, line {number}: not UTF-8 text. Save it as UTF-8.")
    return UserError(
        f"{name}, line {number}: not {encoding.upper()} text. "
        "Save it as UTF-8, or set data.encoding to its encoding, such as cp1252 or utf-16."
    )
