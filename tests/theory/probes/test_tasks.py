"""Generators against oracles, and oracles against answers that are known from elsewhere."""

from collections import Counter
from itertools import product
from math import comb
from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pcformer.errors import UserError
from pcformer.theory.probes import TASKS
from pcformer.theory.probes.catalogue import find_tasks
from pcformer.theory.probes.formal import NO, YES, Language

LANGUAGES = [name for name, task in TASKS.items() if isinstance(task, Language)]
seeds, sizes = st.integers(0, 2**32), st.integers(0, 40)


def nth_length(task, index):
    return task.shortest + index * task.stride


def all_words(alphabet, length):
    return map("".join, product(alphabet, repeat=length))


def test_tasks_are_found_by_name_and_by_family():
    assert len(find_tasks(["all"])) == 22
    assert [len(find_tasks([name])) for name in ("regular", "counting", "context-free", "beyond")] == [11, 5, 3, 3]
    assert [task.name for task in find_tasks(["Flip-Flop", "s5", "flip_flop"])] == ["flip_flop", "s5"]
    with pytest.raises(UserError, match="Did you mean parity"):
        find_tasks(["party"])


@pytest.mark.parametrize("name", TASKS)
@settings(max_examples=12)
@given(seed=seeds, size=sizes)
def test_generator_agrees_with_oracle(name, seed, size):
    task = TASKS[name]
    for length in task.shortest, nth_length(task, size):
        examples = task.draw_many(Random(seed), length, 4)
        assert examples == task.draw_many(Random(seed), length, 4)
        for word, answer in [*examples, task.draw(Random(seed), length)]:
            assert task.solve(word) == answer
            assert len(word) == length
            assert set(word) <= set(task.alphabet)
            assert set(answer) <= set(task.answers)
            assert len(answer) <= task.longest_answer(length)


@pytest.mark.parametrize("name", TASKS)
def test_the_longest_published_length_works(name):
    task = TASKS[name]
    word, answer = task.draw(Random(0), task.lengths(490, 500)[-1])
    assert task.solve(word) == answer


@pytest.mark.parametrize(
    ("name", "length", "members"),
    [
        *((name, 8, 2**7) for name in ("first", "second_to_last", "even_pairs", "parity")),
        *((name, 6, 1) for name in ("a_star", "ab_star", "anbn", "anbncn")),
        ("odd_length", 7, 2**7),
        ("odd_length", 8, 0),
        ("majority", 8, sum(comb(8, count) for count in range(5, 9))),
        ("dyck1", 8, 14),  # The fourth Catalan number.
        ("dyck2", 6, 5 * 2**3),
        ("palindrome", 7, 2**4),
    ],
)
def test_oracle_and_generator_have_exactly_the_known_members(name, length, members):
    task, rng = TASKS[name], Random(0)
    accepted = {word for word in all_words(task.alphabet, length) if task.accepts(word)}
    assert len(accepted) == members
    assert {task.member(rng, length) for _ in range(30 * members)} == accepted


@pytest.mark.parametrize(
    ("name", "word", "answer"),
    [
        ("first", "abb", YES),
        ("second_to_last", "bbab", YES),
        ("even_pairs", "abba", YES),
        ("parity", "abaab", YES),
        ("majority", "abab", NO),
        ("dyck2", "([)]", NO),
        ("cycle_navigation", "--0+-", "3"),
        ("flip_flop", "1.0...", "0"),
        ("count", "abaab", "|||"),
        ("reverse", "aab", "baa"),
        ("duplicate", "ab", "abab"),
        ("binary_addition", "111+1", "0001"),
        ("binary_multiplication", "11*101", "1111"),
        ("binary_multiplication", "00*101", "0"),
    ],
)
def test_worked_examples(name, word, answer):
    assert TASKS[name].solve(word) == tuple(answer)


@given(seed=seeds, size=sizes)
def test_arithmetic_agrees_with_python(seed, size):
    word, answer = TASKS["modular_arithmetic"].draw(Random(seed), 2 * size + 1)
    assert answer == (str(eval(word) % 5),)


@given(seed=seeds, size=sizes)
def test_s5_agrees_with_permutation_matrices(seed, size):
    word, [answer] = TASKS["s5"].draw(Random(seed), size + 1)
    matrices = [np.eye(5)[[int(place) for place in symbol]] for symbol in [answer, *word]]
    assert np.array_equal(matrices[0], np.linalg.multi_dot([np.eye(5), *reversed(matrices[1:])]))


@pytest.mark.parametrize("name", LANGUAGES)
def test_recognition_sets_are_balanced(name):
    task, rng = TASKS[name], Random(0)
    tested = Counter(answer for n in task.lengths(41, 60) for _, answer in task.draw_many(rng, n, 4))
    assert tested[YES] == tested[NO]
    trained = Counter(task.draw(rng, rng.choice(task.lengths(1, 20))).answer for _ in range(1000))
    assert 440 < trained[YES] < 560


@pytest.mark.parametrize("name", ["first", "second_to_last", "even_pairs", "parity", "dyck1"])
def test_strings_are_uniform(name):
    task, rng = TASKS[name], Random(0)
    words = [task.member(rng, 6) if name == "dyck1" else task.draw(rng, 3).word for _ in range(4000)]
    counts = Counter(words).values()
    assert len(counts) == (5 if name == "dyck1" else 8)
    assert max(counts) < 1.25 * min(counts)


def test_half_of_the_negatives_lie_close_to_a_member():
    rng = Random(0)
    close = [TASKS["a_star"].non_member(rng, 60).count("b") < 10 for _ in range(1000)]
    # Some edits leave a member, which is rejected, so somewhat under half remain.
    assert 300 < sum(close) < 500


@pytest.mark.parametrize("name", LANGUAGES)
@settings(max_examples=12)
@given(seed=seeds, size=sizes)
def test_a_hard_pair_is_a_member_and_a_near_miss(name, seed, size):
    task = TASKS[name]
    (member, yes), (miss, no) = task.draw_hard(Random(seed), nth_length(task, size), 2)
    assert (task.solve(member), task.solve(miss)) == (yes, no) == (YES, NO)
    if name == "odd_length":
        assert member in {miss[:place] + miss[place + 1 :] for place in range(len(miss))}
        return
    changes = sum(a != b for a, b in zip(member, miss, strict=True))
    is_swap = changes == 2 and sorted(member) == sorted(miss)
    is_anbncm = name == "anbncn" and list(miss) == sorted(miss) and miss.count("a") == miss.count("b")
    assert changes == 1 or is_swap or is_anbncm


def test_the_hard_set_of_three_blocks_holds_anbncm():
    misses = {word for word, _ in TASKS["anbncn"].draw_hard(Random(0), 9, 100)}
    assert {"aabbccccc", "aaaabbbbc"} <= misses


@given(seed=seeds, gap=st.integers(0, 18))
def test_gap_pairs_differ_only_in_order(seed, gap):
    task = TASKS["flip_flop"]
    pair = task.draw_with_gap(Random(seed), 20, gap, 2)
    assert sorted(pair[0].word) == sorted(pair[1].word)
    assert {task.solve(word) for word, _ in pair} == {("0",), ("1",)}
    for word, answer in pair:
        assert (len(word), len(word.rstrip(".")), task.solve(word)) == (20, 20 - gap, answer)
