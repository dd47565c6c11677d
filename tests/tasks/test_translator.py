"""What a translation keeps of its source, whatever the model writes."""

import random
import re
import string

import pytest

from pcformer.config import Config
from pcformer.data.literals import Literals
from pcformer.data.sentences import UNKNOWN, split_sentences
from pcformer.decoding.unknown import UnknownCharacters
from pcformer.tasks.translator import Translation, Translator

LITERALS = [
    *("%(country)s", "%s", "%1$d", "%.2f", "{name}", "{{user.id}}", "${HOME}", "$PATH", "%USER%", "max_size"),
    *("<b>", "</b>", '<a href="x.html">', "&nbsp;", "`ls -l`", "https://example.org/a?b=1", "42", "3.5", "2024-03-05"),
]


class Latin:
    """A tokenizer that lacks some characters."""

    def unknown_characters(self, texts):
        return sorted(set().union(*texts) - {*string.ascii_letters, *string.digits, *" .,()/%äöüßá", UNKNOWN})


class Scripted(Translator):
    def __init__(self, write):
        self.codec, self.config, self.memory, self.write = Latin(), Config(), None, write

    def decode(self, sentences, advance=None):
        return [Translation(self.write(sentence.text.strip())) for sentence in sentences]


@pytest.mark.parametrize(
    ("source", "translation", "survives"),
    [
        ("It costs 1,200.50 dollars", "Es kostet 1.200,50 Dollar", True),
        ("on March 5, 2024 at 3 p.m.", "am 5. März 2024 um 15.00 Uhr", True),
        ("50% off", "50 % Rabatt", True),
        ("%(a)s of %(b)s", "%(b)s: %(a)s", True),
        ("2.5 mg", "25 mg", False),
        ("0.125 mg", "125 mg", False),
        ("0.125 mg", "0,125 mg", True),
        ("-5 degrees", "5 Grad", False),
        ("10² or ½", "102 oder 1/2", False),
        ("1,200.50", "1,200,50", False),
        ("1,000,000.5", "1.000.000,5", True),
        ("4 of 4", "4 von", False),
        ("2024-03-05", "2024-05-03", False),
        ("in %(country)s", "in %(Ländern)", False),
        ("%s has %d", "%d hat %s", False),
        ("<b>on</b>", "</b>an<b>", False),
        ("no file", "keine %s Datei", False),
    ],
)
def test_what_counts_as_the_same_literal(source, translation, survives):
    assert Literals().survive(source, translation) == survives


def test_stand_ins_keep_the_sentence_whole():
    translator = Scripted(lambda text: re.sub(r"\b5\b", "five", text).upper())
    [line] = translator.translate(["go to <b>my</b> %(country)s in 5 or 73 days"]).lines
    assert line == "GO TO <b>MY</b> %(country)s IN 5 OR 73 DAYS"


@pytest.mark.parametrize("write", [lambda text: "Wort", lambda text: text[::-1], lambda text: f"{text} {text}".upper()])
def test_literals_survive_any_model(write):
    rng = random.Random(0)
    parts = [rng.sample(LITERALS, 3) for _ in range(60)]
    sources = [f"Put {first} into{rng.choice(['', ','])} {second} and {third} now" for first, second, third in parts]
    for literals, line in zip(parts, Scripted(write).translate(sources).lines, strict=True):
        assert all(literal in line for literal in literals), (literals, line)


def test_a_sentence_does_not_end_inside_markup():
    assert len(split_sentences('See <a title="It works. Try it">this</a> now. Then go.', "en")) == 2


@pytest.mark.parametrize(
    ("translation", "source", "corrections", "restored"),
    [
        ("Dvo?ák (?)", "Dvořák (世界)", [], "Dvořák (世界)"),
        ("Dvo?ák", "Dvořák (世界)", [], "Dvořák"),
        ("?ffnen Sie ?x?", "Open {x}", [], "Öffnen Sie {x}"),
        ("?ffnen Sie es", "Open ~ it", [], "Öffnen Sie es"),
        ("?ndern und ?L", "Change and oil", [], "Ändern und ÖL"),
        ("ein Man?uvre in ?resund", "a move", ["kein Manöver", "Øresund: Manœuvre"], "ein Manœuvre in Øresund"),
        ("ein Man?uvre", "a move", [], "ein Man?uvre"),
    ],
)
def test_unknown_characters_come_from_the_source_a_correction_or_the_model(translation, source, corrections, restored):
    def scores(texts):
        return [float(text.split()[-1] in ("öffnen", "ändern", "öl")) for text in texts]

    found = UnknownCharacters(Latin()).restored(translation.replace("?", UNKNOWN), source, corrections, scores)
    assert found == restored.replace("?", UNKNOWN)
