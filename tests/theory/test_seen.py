import json
import random
import textwrap
import unicodedata

import pytest

from pcformer.config import DataConfig
from pcformer.theory import overlap
from pcformer.theory.overlap import seen_in_running_text, seen_whole
from pcformer.theory.units import TextUnits, Unit

WORDS = [f"w{number}" for number in range(400)]


def units(texts):
    return [Unit(text) for text in texts]


def lines_of(words, size):
    return [" ".join(words[start : start + size]) for start in range(0, len(words), size)]


@pytest.mark.parametrize("lines_per_chunk", [1, 1000])
def test_seen_text_is_found_however_it_was_cut_or_spelt(monkeypatch, lines_per_chunk):
    monkeypatch.setattr(overlap, "LINES_PER_CHUNK", lines_per_chunk)
    known = units([*lines_of(WORDS[:200], 7), "A short caf\u00e9's end."])
    cases = {
        "  ".join(WORDS[33:120]).upper(): (True, False),
        " ".join(WORDS[160:260]): (True, False),
        " ".join(WORDS[210:]): (False, False),
        unicodedata.normalize("NFD", "a short caf\u00e9\u2019s end .\n"): (True, True),
        "w5 w6 w7 w8": (True, False),
        "w5 w7 w6 w8": (False, False),
        "\n".join(["w1", "w2 w3", *lines_of(WORDS[210:240], 6)]): (False, False),
    }
    found = zip(seen_in_running_text(units(cases), known), seen_whole(units(cases), known), strict=True)
    assert dict(zip(cases, found, strict=True)) == cases


@pytest.mark.parametrize("line_words", [1, 5, 12, 20, 40])
@pytest.mark.parametrize("unit_words", [3, 15, 80])
def test_every_piece_of_shuffled_lines_is_found_and_no_new_one(line_words, unit_words):
    def pieces(words):
        lines = lines_of(words, line_words)
        random.Random(0).shuffle(lines)
        return units(lines_of(" ".join(f"{line}\n" for line in lines).split(" "), unit_words))

    known = units(lines_of(WORDS[:200], line_words))
    assert all(seen_in_running_text(pieces(WORDS[:200]), known))
    assert not any(seen_in_running_text(pieces(WORDS[200:]), known))


def test_text_without_spaces_is_found():
    old, new = ("".join(random.Random(seed).choices("ACGT", k=2000)) for seed in (0, 1))
    assert all(seen_in_running_text(units(textwrap.wrap(old[7:], 440)), [Unit(old)]))
    assert not any(seen_in_running_text(units(textwrap.wrap(new, 440)), [Unit(old)]))


@pytest.mark.parametrize(
    ("row", "settings", "kind", "documents"),
    [
        ("row {}", {}, "document", 20),
        ("row {}", {"rows": "lines"}, "block", 1),
        (" row {} \n", {}, "block", 1),
        (" row {} \n", {"rows": "documents"}, "document", 20),
        (" row {} \n", {"reading_version": 1}, "document", 20),
    ],
)
def test_rows_that_are_the_lines_of_one_text_are_no_independent_units(row, settings, kind, documents, tmp_path):
    rows, path = [row.format(number) for number in range(20)], tmp_path / "text.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in rows))
    source = TextUnits(DataConfig(train=str(path), **settings))
    read = [unit.text for unit in source.read("train", "document", block_size=40)]
    assert (source.kind("train"), len(read)) == (kind, documents)
    assert "".join(read) == "".join(text.removesuffix("\n") + "\n" for text in rows)
