from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pcformer.data.typos import WORD, Speller, cut_words

WORDS = st.text("abc", min_size=2, max_size=5)


def distance(a, b):
    """Insertions, deletions, substitutions and swaps of neighbours, by the textbook table."""
    table = {}
    for i in range(len(a) + 1):
        for j in range(len(b) + 1):
            if not (i and j):
                table[i, j] = i + j
                continue
            ways = [table[i - 1, j] + 1, table[i, j - 1] + 1, table[i - 1, j - 1] + (a[i - 1] != b[j - 1])]
            if i > 1 and j > 1 and a[i - 2 : i] == b[j - 2 : j][::-1]:
                ways.append(table[i - 2, j - 2] + 1)
            table[i, j] = min(ways)
    return table[len(a), len(b)]


@given(st.lists(WORDS, unique=True, max_size=12), WORDS)
def test_a_new_word_becomes_the_first_known_one_within_a_slip(known, word):
    near = [other for other in known if distance(word, other) == 1]
    assert Speller(known)(word) == (word if word in known or not near else near[0])


def test_the_commonest_word_wins():
    assert Speller.of(["dual dull", "dull duel"])("dul") == "dull"


@pytest.mark.parametrize("word", ["1998", "b", "..", "a" * 41])
def test_numbers_marks_and_single_letters_stay(word):
    assert Speller(["199", "a", "...", "a" * 40])(word) == word


@pytest.mark.parametrize("text", ["这部电影非常好看而且演员很棒", "この映画はとても面白かった", "หนังเรื่องนี้สนุกมากจริง"])
def test_a_sentence_without_spaces_is_not_one_word(text):
    assert "".join(WORD.findall(text)) == text
    assert len(cut_words(text, 1.0, Random(0))) > 5
    assert Speller([text])(text[1:]) == text[1:]
