"""Lines of text, from files as people save them."""

import codecs
import io
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from pcformer.config import expand_home
from pcformer.console import mention
from pcformer.data.readers.files import format_of, open_file
from pcformer.errors import UserError

MAX_LINE_LENGTH = 10_000_000
BYTE_ORDER_MARK = "\ufeff"
NOT_TEXT = {
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "is a workbook; save the sheet as CSV UTF-8"),
    **dict.fromkeys((".docx", ".odt", ".rtf", ".pdf", ".epub"), "is a formatted document; save it as plain text"),
    **dict.fromkeys((".7z", ".rar", ".lz4", ".br"), "is packed in a way that is not read; unpack it first"),
    **dict.fromkeys((".parquet", ".arrow", ".feather"), "is a table, but lines of text are needed here"),
    **dict.fromkeys((".npy", ".npz", ".wav"), "holds no text; such files are for --task frames"),
}


def read_lines(path: str | Path, encoding: str | None = None) -> Iterator[str]:
    """The file's lines without their ends. LF or CRLF ends a line, and CR only where there is no LF.

    `encoding` is `data.encoding`, if that setting applies to the file. Otherwise the file has to be UTF-8.
    """
    path = expand_home(path)
    if fault := NOT_TEXT.get(format_of(path)):
        raise UserError(f"{path} {fault}.")
    with open_file(path) as file:
        yield from decode_lines(file, str(path), encoding)


def decode_lines(stream: IO[bytes], name: str, encoding: str | None = None) -> Iterator[str]:
    """As `read_lines`, for a stream such as standard input, which messages call `name`. It is left open."""
    for number, line in enumerate(decode_pieces(stream, name, encoding, MAX_LINE_LENGTH + len("\ufeff\r\n")), 1):
        # A file with no LF at all may be what Excel saves as "CSV (Macintosh)".
        ends_in_cr = number == 1 and not line.endswith("\n") and "\r" in line
        line = line.removesuffix("\n").removesuffix("\r")
        if len(line) > MAX_LINE_LENGTH:
            cure = "save it with LF or CRLF line ends" if ends_in_cr else "break it up"
            raise UserError(f"{name}, line {number}: longer than {MAX_LINE_LENGTH:,} characters; {cure}.")
        if number == 1 and "\r" in line and not ends_in_cr:
            mention(
                f"Warning: {name} has CR within its first line, which ends no line beside LF; save it with LF only."
            )
        yield from line.split("\r") if ends_in_cr else [line]


def decode_pieces(stream: IO[bytes], name: str, encoding: str | None, size: int) -> Iterator[str]:
    """The stream's lines with their ends, a long one in pieces of `size` characters."""
    text = io.TextIOWrapper(stream, encoding or "utf-8", newline="\n")
    number, in_doubt = 1, not codecs.lookup(text.encoding).name.startswith("utf")
    try:
        piece = text.readline(size).removeprefix(BYTE_ORDER_MARK)
        if "\0" in piece:  # UTF-16 without its mark decodes without an error.
            raise UnicodeError
        while piece:
            if in_doubt and not piece.isascii():
                in_doubt = False
                _warn_if_utf8(piece, text.encoding, f"{name}, line {number}")
            yield piece
            number += piece.endswith("\n")
            piece = text.readline(size)
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):  # Decoding runs ahead of the line being read.
            number += error.object[: error.start].decode(text.encoding, "ignore").count("\n")
        raise _wrong_encoding(name, number, encoding) from None
    finally:
        if not stream.closed:
            text.detach()


def _warn_if_utf8(text: str, encoding: str, where: str) -> None:
    """A legacy encoding takes almost any bytes, so nothing else would show that it is the wrong one."""
    with suppress(UnicodeError):
        if not text.encode(encoding).decode().isascii():
            mention(
                f"Warning: {where} looks like UTF-8, which data.encoding {encoding} garbles. That setting applies to "
                "every file of the command; save them all as UTF-8, and leave it out."
            )


def _wrong_encoding(name: str, number: int, encoding: str | None) -> UserError:
    if encoding is None:
        return UserError(f"{name}, line {number}: not UTF-8 text. Save it as UTF-8.")
    return UserError(
        f"{name}, line {number}: not {encoding.upper()} text. "
        "Save it as UTF-8, or set data.encoding to its encoding, such as cp1252 or utf-16.\n"
        "That setting applies to every file of the command, so files of mixed encodings have to be saved again."
    )
