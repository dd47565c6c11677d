import gzip

import pytest

from pcformer.config import DataConfig
from pcformer.errors import UserError
from pcformer.memory.translation import read_corrections

TMX = """<?xml version="1.0" encoding="{encoding}"?>
<!DOCTYPE tmx SYSTEM "tmx14.dtd">
<tmx version="1.4"><header srclang="EN-US"/><body>
<tu creationdate="20200101T000000Z" changedate="20240101T000000Z"><note>no text</note>
  <tuv xml:lang="de-DE"><seg>Größe &amp; <hi>Farbe</hi></seg></tuv>
  <tuv xml:lang="EN-US"><seg>Size &amp; <bpt i="1">&lt;b&gt;</bpt>colour<ept i="1">&lt;/b&gt;</ept></seg></tuv></tu>
<tu creationdate="20220101T000000Z"><tuv lang="en"><seg>Tea</seg></tuv><tuv lang="DE"><seg>Tee</seg></tuv></tu>
<tu><tuv xml:lang="en"><seg>Milk</seg></tuv><tuv xml:lang="fr"><seg>Lait</seg></tuv></tu>
</body></tmx>"""


def read(path, **languages):
    return read_corrections(DataConfig(test=str(path), **languages))


@pytest.mark.parametrize(
    ("name", "encoding"), [("a.tmx", "utf-8"), ("A.TMX", "utf-16"), ("a.tmx", "iso-8859-1"), ("a.tmx.gz", "utf-8")]
)
def test_units_are_read_by_date_and_without_formatting(tmp_path, capsys, name, encoding):
    content = TMX.format(encoding=encoding).replace("\n", "\r\n").encode(encoding)
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    assert read(tmp_path / name) == [("Tea", "Tee"), ("Size & colour", "Größe & Farbe")]
    said = " ".join(capsys.readouterr().err.split())
    assert "1 of the 3 units" in said
    assert "formatting codes in 1 units" in said


@pytest.mark.parametrize(
    ("text", "target", "message"),
    [
        (TMX, "es", "Its languages are de, de-de"),
        (TMX[:-30], "de", "not well-formed"),
        (TMX.replace('"EN-US"><seg>', '"de-AT"><seg>'), "de", "de-de, de-at in one unit"),
        (TMX, "en-US", "en and en-US name the same text"),
        ("<html/>", "de", "Is it a TMX file"),
    ],
)
def test_faults_are_named(tmp_path, text, target, message):
    (tmp_path / "a.tmx").write_text(text.format(encoding="utf-8"), encoding="utf-8")
    with pytest.raises(UserError, match=message):
        read(tmp_path / "a.tmx", target=target)


def test_a_missing_file_is_not_called_bad_xml(tmp_path):
    with pytest.raises(UserError, match=r"^Cannot read"):
        read(tmp_path / "absent.tmx")


def test_alternatives_and_unused_dates_are_named(tmp_path, capsys):
    text = TMX.format(encoding="utf-8").replace('"fr"><seg>Lait', '"de"><seg>Rahm</seg></tuv><tuv lang="de"><seg>Milch')
    (tmp_path / "a.tmx").write_text(text, encoding="utf-8")
    assert [target for _, target in read(tmp_path / "a.tmx")] == ["Größe & Farbe", "Tee", "Milch"]
    said = capsys.readouterr().err
    assert "only the last is used" in said
    assert "have no date" in said


def test_a_placeholder_keeps_words_apart_and_merged_variants_are_named(tmp_path, capsys):
    unit = '<tu><tuv lang="en"><seg>a<ph>br</ph>b <ph/>c<ph/>.</seg></tuv><tuv lang="de-{}"><seg>d</seg></tuv></tu>'
    (tmp_path / "a.tmx").write_text(f"<tmx><body>{unit.format('DE')}{unit.format('CH')}</body></tmx>")
    assert read(tmp_path / "a.tmx") == [("a b c.", "d")] * 2
    assert "all count as de" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    ("segment", "text"),
    [
        (r"Table<ph>\-</ph>space", "Tablespace"),
        ("Table<ph>&amp;shy;</ph>space", "Tablespace"),
        ("Table<ph>&lt;b&gt;</ph>space<ph>&lt;/b&gt;</ph>s", "Tablespaces"),
        (r"Table<ut>{\b </ut>space<ut>}</ut>", "Tablespace"),
        (r"e<ph>\_</ph>mail R<ph>&amp;amp;</ph>D", "e-mail R&D"),
        (r"one<ut>\line </ut>two<ut>&lt;br/&gt;</ut>three<it type='lb'/>four", "one two three four"),
        ("one<bpt>&lt;li&gt;</bpt>two", "one two"),
        ("&lt;f0&gt;Open&lt;/f0&gt; the&lt;br1/&gt;fi&lt;f2&gt;le&lt;/f2&gt;", "Open the file"),
        ("&lt;h1&gt;Title&lt;/h1&gt; &lt;b&gt;", "<h1>Title</h1> <b>"),
    ],
)
def test_a_code_joins_or_separates_words_as_it_does_in_the_document(tmp_path, segment, text):
    unit = f'<tu><tuv lang="en"><seg>{segment}</seg></tuv><tuv lang="de"><seg>d</seg></tuv></tu>'
    (tmp_path / "a.tmx").write_text(f"<tmx><body>{unit}</body></tmx>")
    assert read(tmp_path / "a.tmx") == [(text, "d")]
