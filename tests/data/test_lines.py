import gzip
import io

import pytest

from pcformer.data.readers.lines import MAX_LINE_LENGTH, decode_lines, read_lines
from pcformer.errors import UserError

LINES = ["café", "", " a\u2028b\u2029c\x85d\x0ce\rf ", "last"]
CLEAN = "\n".join(LINES) + "\n"


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("a.txt", CLEAN.encode(), "utf-8"),
        ("a.txt", CLEAN.encode("utf-8-sig"), "utf-8"),
        ("a.txt", CLEAN.replace("\n", "\r\n").encode(), "utf-8"),
        ("a.txt", CLEAN[:-1].encode(), "utf-8"),
        ("a.txt", CLEAN.replace("\n", "\r\n").encode("utf-16"), "utf-16"),
        ("mön fichier.TXT.GZ", gzip.compress(CLEAN.encode(), mtime=0), "utf-8"),
    ],
    ids=["clean", "bom", "crlf", "no-last-newline", "utf-16", "gzip"],
)
def test_ways_of_saving_change_nothing(tmp_path, name, content, encoding):
    (tmp_path / name).write_bytes(content)
    assert list(read_lines(tmp_path / name, encoding)) == LINES


@pytest.mark.parametrize("line", [1, 2, 1365, 1366, 5000])
def test_a_wrong_encoding_names_the_file_the_line_and_the_setting(tmp_path, line):
    (tmp_path / "a.txt").write_bytes("éé.\n".encode() * (line - 1) + "café\n".encode("cp1252") + b"more\n" * 9)
    with pytest.raises(UserError, match=rf"a\.txt, line {line}: .*data\.encoding.*\n.*applies to every file"):
        list(read_lines(tmp_path / "a.txt", "utf-8"))
    with pytest.raises(UserError, match=rf"line {line}: not UTF-8 text\. Save it as UTF-8\.$"):
        list(read_lines(tmp_path / "a.txt"))


def test_utf16_without_its_mark_is_refused():
    with pytest.raises(UserError, match=r"data\.encoding"):
        list(decode_lines(io.BytesIO("one\ntwo\n".encode("utf-16-le")), "standard input", "utf-8"))


def test_cr_ends_the_lines_of_a_file_that_has_no_lf():
    assert list(decode_lines(io.BytesIO(b"one\r\rtwo\r"), "input")) == ["one", "", "two"]


def test_an_overlong_line_is_refused_without_reading_all_of_it():
    stream = io.BytesIO(b"x" * MAX_LINE_LENGTH + b"\r\n" + b"x" * 2 * MAX_LINE_LENGTH)
    lines = decode_lines(stream, "big")
    assert len(next(lines)) == MAX_LINE_LENGTH
    with pytest.raises(UserError, match="big, line 2: longer than 10,000,000"):
        next(lines)
    assert stream.tell() < 2.1 * MAX_LINE_LENGTH


def test_a_byte_order_mark_alone_is_an_empty_file():
    assert list(decode_lines(io.BytesIO("".encode("utf-8-sig")), "input")) == []


def test_unreadable_files_are_named(tmp_path):
    (tmp_path / "cut.gz").write_bytes(gzip.compress(CLEAN.encode())[:-12])
    for name in "absent.txt", "cut.gz":
        with pytest.raises(UserError, match=f"Cannot read .*{name}"):
            list(read_lines(tmp_path / name))
