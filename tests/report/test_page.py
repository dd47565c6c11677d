import math

import pytest

from pcformer.errors import UserError
from pcformer.report.figures import lines
from pcformer.report.page import Page, Scale, Span
from pcformer.report.table import Table


def test_text_stays_text_in_every_block_and_nothing_is_loaded(tmp_path, read_page, awkward):
    text, shown = awkward
    page = Page(text, text)
    for add in page.heading, page.paragraph, page.verdict, page.warning:
        add(text)
    page.headline({text: text})
    page.table(Table([text], [[text]], text), folded=True)
    page.passage([Span(text, 1.0, f'">{text}')], text)
    page.figures([lines([], title=text)])
    page.write(tmp_path / "page.html")
    document = read_page(tmp_path / "page.html")
    assert document.text.count(shown) == 15
    assert document.attributes("span", "title") == [f'">{shown}']
    assert document.attributes("img", "alt") == [shown]
    assert not {"script", "link", "a"} & {tag for tag, _ in document.elements}
    assert [source[:5] for source in document.attributes("img", "src")] == ["data:"]


def test_only_phrases_wrap_in_a_table(tmp_path, read_page):
    page = Page("")
    page.table(Table(["text"], [["no-memory"], ["the checkpoint (holdout)"], ["word " * 30]]))
    page.write(tmp_path / "page.html")
    assert read_page(tmp_path / "page.html").attributes("td", "class") == ["wraps", "long"]


def test_a_passage_adds_no_spaces_and_marks_edits():
    page = Page("Attack")
    page.passage(
        [
            Span("a "),
            Span("good", edit="deleted"),
            Span("gopd", edit="inserted"),
            Span(" film"),
        ]
    )
    assert "<span>a </span><del>good</del><ins>gopd</ins><span> film</span>" in page.html()


def test_shades_darken_with_the_value_and_ignore_an_outlier():
    scale = Scale.of([*range(40), 1e9, math.nan, None])
    brightness = [sum(bytes.fromhex(scale.colour(value)[1:])) for value in range(5, 35)]
    assert brightness == sorted(set(brightness), reverse=True)
    assert scale.colour(math.nan) == Scale.of([]).colour(None) == Scale.of([2, 2]).colour(2) == "#ffffff"


@pytest.mark.parametrize(("name", "message"), [("metrics.jsonl", "ends in .html"), ("file/a.html", "Cannot write")])
def test_a_wrong_place_is_a_user_error(tmp_path, name, message):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=message):
        Page("Title").write(tmp_path / name)


def test_a_page_says_where_it_cuts_a_huge_table(tmp_path, read_page):
    page = Page("")
    page.table(Table(["n"], [[n] for n in range(2500)], "Rows"))
    page.write(tmp_path / "page.html")
    document = read_page(tmp_path / "page.html")
    assert "Rows (the first 2,000 of 2,500 rows)" in document.text
    assert sum(tag == "td" for tag, _ in document.elements) == 2000
