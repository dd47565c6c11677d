from dataclasses import replace
from string import ascii_lowercase, digits, punctuation
from zlib import crc32

import numpy as np
import pytest
import torch

from pcformer.data.known_words import KnownWords
from pcformer.robustness import FunctionVictim, Options
from pcformer.robustness.charmer import Charmer
from pcformer.robustness.defences import NearestWord, SpellChecked
from pcformer.robustness.misspell import Misspell
from pcformer.robustness.rewrites import Rewrites
from pcformer.robustness.victims.base import Case
from pcformer.robustness.victims.classification import RunClassifier
from tests.robustness.reviews import WORDS, linear_victim, random_classifier, reviews

TEXTS = ["the cast is dull", "né fine", "a", "warm plot and flat score"]


def margin(text):
    """Arbitrary, so that only the same search finds the same texts. About one text in 400 is wrong."""
    return crc32(text.encode()) / 2**32 - 0.0025


def arbitrary_victim():
    return FunctionVictim(lambda texts: [[0.5 + margin(one) / 3, 0.5 - margin(one) / 3] for one in texts], ["a", "b"])


def as_in_the_paper(text, places):
    """One round of Algorithm 1, on the text with an empty slot before, between and after its characters."""
    slots = ["", *(part for character in text for part in (character, ""))]

    def written(place, character):
        return "".join([*slots[:place], character, *slots[place + 1 :]])

    probes = [margin(written(place, "" if slot == " " else " ")) for place, slot in enumerate(slots)]
    alphabet = {"", " ", *ascii_lowercase, *digits, *punctuation, *text}
    return min((written(place, one) for place in np.argsort(probes)[:places] for one in alphabet), key=margin)


def distance(a, b):
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        above, row = row, [i]
        for j, y in enumerate(b, 1):
            row.append(min(above[j] + 1, row[-1] + 1, above[j - 1] + (x != y)))
    return row[-1]


@pytest.mark.parametrize("places", [1, 3, 1000])
def test_it_finds_the_texts_that_a_plain_loop_finds(places, monkeypatch):
    monkeypatch.setattr("pcformer.robustness.charmer.CHARACTERS_PER_CALL", 5000)
    victim, texts = arbitrary_victim(), [text.replace(" ", "_") for text in TEXTS]  # Probes beside a space tie.
    victim.floor = -np.inf
    found = Charmer(Options(places=places)).texts(victim, [Case(text, "a") for text in texts], [0, 1, 2])
    once = [as_in_the_paper(text, places) for text in texts]
    assert found == [texts, once, [as_in_the_paper(text, places) for text in once]]


def test_stopping_at_the_first_success_saves_queries_and_changes_no_verdict():
    cases, attack = [Case(f"text_{number}", "a") for number in range(40)], Charmer(Options(places=3))
    early, (full := arbitrary_victim()).floor = arbitrary_victim(), -np.inf
    runs = [attack.run(victim, cases, [1, 2]) for victim in (early, full)]
    verdicts = [[[outcome.quality for outcome in row] for row in run] for run in runs]
    assert verdicts[0] == verdicts[1]
    assert 0 < sum(verdicts[0][1]) < sum(verdicts[0][0]) < len(cases)
    assert sum(outcome.queries for outcome in runs[0][1]) < sum(outcome.queries for outcome in runs[1][1])


def test_a_space_is_probed_by_deleting_it_and_queries_count_distinct_texts():
    asked = []

    def needs_its_space(texts):
        asked.extend(texts)
        return [[0.1, 0.9] if text == "nobad" else [0.9, 0.1] for text in texts]

    [[outcome]] = Charmer(Options()).run(FunctionVictim(needs_its_space, ["a", "b"]), [Case("no bad", "a")], [1])
    assert (outcome.text, outcome.queries) == ("nobad", len(set(asked)))


@pytest.mark.parametrize(("sides", "kept"), [("first", 1), ("second", 0)])
def test_a_pair_keeps_its_tab_and_the_other_side(sides, kept):
    victim = FunctionVictim(lambda pairs: arbitrary_victim().function(map("\t".join, pairs)), ["a", "b"])
    victim.paired, victim.floor = True, -np.inf
    [[text]] = Charmer(Options(sides=sides)).texts(victim, [Case("ab\tcd", "a")], [2])
    assert text.count("\t") == 1
    assert [side == old for side, old in zip(text.split("\t"), ["ab", "cd"], strict=True)] == [kept == 0, kept == 1]


@pytest.mark.parametrize("kind", ["predictive", "language", "translation", "defended"])
def test_it_harms_every_kind_of_victim_within_its_budget(victims, kind):
    victim = victims.get(kind) or SpellChecked(victims["plain"], NearestWord(WORDS))
    answer = {"language": " sees the fox", "translation": "THE FILM IS FINE"}.get(kind, "Good")
    case = Case("the film is fine", answer)
    none, one, two = (row[0] for row in Charmer(Options(places=2)).run(victim, [case], [0, 1, 2]))
    assert none.text == case.text
    assert two.score <= one.score < none.score
    assert distance(case.text, one.text) == 1
    assert distance(case.text, two.text) <= 2


def neighbours(texts):
    """Each text with each of its words replaced by each word."""
    split = [text.split() for text in texts]
    return [" ".join([*some[:at], new, *some[at + 1 :]]) for some in split for at in range(len(some)) for new in WORDS]


@pytest.mark.parametrize(
    "settings",
    [
        {"model.predictive.working_memory": 2, "model.predictive.horizon": 2},
        {"model.kind": "strong", "model.bigrams": 37, "model.value_embeddings": True},
        {"model.positions": "learned", "model.predictive.memory": "recall"},
    ],
)
def test_cached_prefixes_save_tokens_and_change_no_logit(settings):
    task, texts, read = random_classifier(settings), neighbours(text for text, _ in reviews(12)), []
    expected, victim = task(texts), RunClassifier(task)
    victim.parameters = 10**8  # For a model as small as this one, another pass would cost more than it saves.
    task.model.decoder.register_forward_hook(lambda _, given, __: read.append(given[0].shape[:2].numel()))
    torch.testing.assert_close(victim.logits(texts).float(), expected, atol=1e-5, rtol=1e-4)
    assert sum(read) < 0.7 * sum(len(text.split()) + 1 for text in set(texts))


def test_cached_prefixes_change_no_score_of_a_language_model(victims, monkeypatch):
    victim, cases = victims["language"], [Case(text, " sees the fox") for text in neighbours(["my aunt sees Zoë ."])]
    monkeypatch.setattr(victim, "parameters", 10**8)
    assert victim.scores(cases) == pytest.approx([outcome.score for outcome in victim.assess(cases)], abs=1e-4)


def test_misspell_finds_with_one_query_the_word_that_a_bag_of_tokens_needs_most():
    victim, words = linear_victim(), ["cast", "warm", "plot", "limp", "score"]
    victim.model.head.bias.data.zero_()
    for label in "01":
        [[outcome]] = Misspell(Options(queries=1)).run(victim, [Case(" ".join(words), label)], [1])
        needed = words[np.argmax(victim.scores([Case(word, label) for word in words]))]
        assert set(words) - set(outcome.text.split()) == {needed}
        assert (outcome.queries, distance(outcome.text, " ".join(words))) == (2, 1)


def test_a_token_adds_its_own_share_to_the_mean_logits():
    task = random_classifier({"model.bigrams": 37})
    start, tokens = task.codec.encode(["the film is"], 16)[0], task.codec.tokenizer.encode("warm dull")
    before, *after = task(["the film is", "the film is warm", "the film is dull"]).numpy()
    added = RunClassifier(task).added_logits(start, np.array(tokens))
    np.testing.assert_allclose(added, 4 * np.array(after) - 3 * before, atol=1e-5)


def test_misspell_leaves_a_text_that_has_no_word_to_read():
    task = random_classifier()
    task.codec = replace(task.codec, speller=KnownWords(WORDS))
    (victim := RunClassifier(task)).floor = -np.inf
    for text in "", "qqqqqqqqq":
        assert Misspell(Options()).texts(victim, [Case(text, "0")], [1]) == [[text]]


def behind_known_words(is_wrong):
    speller = KnownWords(
        [*(f"word{number}" for number in range(500)), "quite", "a", "terrific", "sorry", "story", "bad"]
    )
    victim = FunctionVictim(
        lambda texts: [[0.1, 0.9] if is_wrong(speller.correct(text.split())) else [0.9, 0.1] for text in texts], "ab"
    )
    victim.defended, victim.known_words = True, speller.ranks
    return victim


@pytest.mark.parametrize(
    ("is_wrong", "edits"),
    [
        (lambda words: "story" not in words, 1),  # "sory" is read as the commoner "sorry".
        (lambda words: "terrific" not in words, 2),
        (lambda words: "bad" in words, 2),
    ],
)
def test_it_adapts_to_a_defence_that_undoes_its_probes_and_first_edits(is_wrong, edits):
    case = Case("quite a terrific story", "a")
    found = [row[0] for row in Charmer(Options(places=1)).run(behind_known_words(is_wrong), [case], [1, 2])]
    assert next((count for count, one in enumerate(found, 1) if not one.quality), None) == edits
    assert all(distance(case.text, one.text) <= count for count, one in enumerate(found, 1))


def test_rewrites_reach_known_words_with_two_edits():
    victim, case = behind_known_words(lambda words: "bad" in words), Case("quite x\tstory", "a")
    texts = list(Rewrites(victim)(case, range(len("quite x") * 2 + 1)))
    assert {distance(case.text, text) for text in texts} == {2}
    assert all(text.endswith("\tstory") for text in texts)
    assert min(victim.scores([Case(text, "a") for text in texts])) < 0  # "x" is three edits from "bad".
