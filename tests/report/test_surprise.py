import json
import math
import re

import pytest

from pcformer.errors import UserError
from pcformer.report.surprise import Surprise, TextSurprise, show_surprise, write_surprise

SURPRISE = Surprise(["A", " cat", "\n"], [[math.nan, 1.0, 0.25], [math.nan, 2.0, 0.75]], [3.0, 5.0, 0.5])


@pytest.fixture
def terminal(monkeypatch):
    for name in "NO_COLOR", "COLORTERM":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")


@pytest.mark.parametrize(("layer", "errors"), [(None, ["-", "1.500", "0.5000"]), (0, ["-", "1.000", "0.2500"])])
def test_a_pipe_gets_a_table(capsys, layer, errors):
    show_surprise(SURPRISE, layer)
    rows = [line.rsplit(maxsplit=2) for line in capsys.readouterr().out.splitlines()[2:]]
    assert list(zip(*rows, strict=True)) == [('"A"', '" cat"', r'"\n"'), tuple(errors), ("3.000", "5.000", "0.5000")]


def test_a_terminal_gets_shaded_text_and_no_foreign_escape_code(capsys, terminal, awkward):
    text, shown = awkward
    show_surprise(Surprise(["calm ", text], [[0.1, 0.9]], [1.0, 1.0]))
    out = capsys.readouterr().out
    assert re.sub(r"\x1b\[[\d;]*m", "", out).startswith(f"calm {shown}\n\nMean prediction error: 0.1000")
    assert len(set(re.findall(r"48;5;(\d+)m", out.splitlines()[0]))) == 2


def test_a_terminal_without_colour_gets_the_table(capsys, terminal, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    show_surprise(SURPRISE)
    assert "1.500" in capsys.readouterr().out


@pytest.mark.parametrize("layer", [-1, 2])
def test_a_layer_that_does_not_exist(layer):
    with pytest.raises(UserError, match="from 0 to 1"):
        show_surprise(SURPRISE, layer)


def test_the_page_has_the_mean_surprisal_and_each_layer(tmp_path, read_page):
    write_surprise(SURPRISE, tmp_path / "surprise.html")
    page = read_page(tmp_path / "surprise.html")
    assert page.attributes("span", "title")[1::3] == ["1.500", "5.000", "1.000", "2.000"]
    assert page.attributes("span", "title")[::3] == ["not predicted", "3.000", "not predicted", "not predicted"]
    assert page.text.count("A cat\n") == page.attributes("p", "class").count("legend") == 4


def test_a_plain_model_has_only_surprisal(tmp_path, read_page, capsys):
    plain = Surprise(["A"], [], [3.0])
    show_surprise(plain)
    write_surprise(plain, tmp_path / "surprise.html")
    assert "3.000" in capsys.readouterr().out
    assert read_page(tmp_path / "surprise.html").attributes("span", "title") == ["3.000"]
    with pytest.raises(UserError, match="only surprisal"):
        show_surprise(plain, 0)


@pytest.mark.parametrize("layers", [0, 1, 3])
def test_a_long_text_passes_in_blocks_and_its_page_stays_small(layers, tmp_path, capsys, monkeypatch, read_page):
    monkeypatch.setattr("pcformer.report.surprise.BLOCK", 256)
    monkeypatch.setattr("pcformer.report.surprise.MOST_SPANS", 500)
    values = [9.0 if 2560 <= n < 2600 else n / 3000 for n in range(3000)]
    whole = Surprise([f" t{n}" for n in range(3000)], [values] * layers, values)
    unprinted = []

    def parts():
        printed = 0
        for start in range(0, 3000, 70):
            printed += capsys.readouterr().out.count('" t')
            unprinted.append(start - printed)
            yield whole.cut(start, start + 70)

    TextSurprise(parts()).present(None, as_json=False, out=None)
    assert max(unprinted) < 256
    capsys.readouterr()
    TextSurprise(whole.cut(n, n + 70) for n in range(0, 3000, 70)).present(None, True, tmp_path / "page.html")
    assert json.loads(capsys.readouterr().out) == vars(whole)
    page = read_page(tmp_path / "page.html")
    assert len(page.attributes("span", "title")) <= 500 + 10 * 128
    assert page.text.partition("From token ")[2].startswith("2,560")
    assert f"room for the first {500 // (layers + 2)} tokens" in page.text
    assert {path.suffix for path in (tmp_path / "page-figures").glob("[!.]*")} == {".pdf", ".csv"}
