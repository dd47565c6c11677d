import pickle
from string import ascii_lowercase

import pytest

from pcformer.data.known_words import KnownWords

WORDS = ["the", "a", "is", "film", "had", "bad", "round", "terrific", "n't", "around"]
FILLER = [f"word{number}" for number in range(1000)]


def read(text, words=WORDS):
    return " ".join(KnownWords(words).correct(text.split()))


def test_no_single_edit_changes_how_distinct_words_are_read():
    text, speller = "terrific film round", KnownWords([*FILLER, "film", "round", "terrific"])
    for at in range(len(text)):
        for new in ["", " ", "#", *ascii_lowercase]:
            for typed in text[:at] + new + text[at:], text[:at] + new + text[at + 1 :]:
                assert speller.correct(typed.split()) == text.split(), typed


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("the flim is terrfiic", "the film is terrific"),
        ("nxt", "n't"),
        ("xad", "had"),
        ("bad", "bad"),
        ("the qqqq film", "the film"),
        ("t" * 100_000, ""),
        ("这部电影非常好看", "这部电影非常好看"),
    ],
    ids=lambda text: text[:20],
)
def test_words_are_corrected_kept_or_left_out(typed, expected):
    assert read(typed) == expected


def test_known_words_are_joined_only_into_one_that_is_likelier_than_both():
    assert read("a round", [*FILLER, *WORDS]) == "around"
    assert read("a round", ["a", "round", *FILLER, "around"]) == "a round"


def test_only_words_that_stay_unknown_count_as_left_out():
    assert KnownWords(WORDS).count_left_out(["the", "qqqq", "terr", "ific", "flim"]) == 1


def test_it_can_be_sent_to_another_process():
    assert pickle.loads(pickle.dumps(KnownWords(WORDS)))("flim") == "film"
