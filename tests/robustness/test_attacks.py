import math
from copy import copy
from itertools import combinations, product
from random import Random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pcformer.data.tokenizer import JsonTokenizer
from pcformer.data.typos import NEIGHBOURS, typo
from pcformer.robustness import FunctionVictim, Options
from pcformer.robustness.attacks import Typos, WordOrder
from pcformer.robustness.gradients import PGD, HotFlip
from pcformer.robustness.recipes import Bugs, Synonyms
from pcformer.robustness.victims.base import Case
from pcformer.robustness.victims.classification import RunClassifier
from pcformer.robustness.words import Edit, WordSpans
from tests.robustness.reviews import WORDS, linear_victim, random_classifier

ANSWERS = {"predictive": "Good", "language": " sees Zoë .", "translation": "THE FILM IS FINE"}
texts = st.lists(st.sampled_from([*WORDS, "Zoë", "a", "!?", "世界", "\n", "  "]), min_size=1, max_size=14).map(" ".join)


def edit_distance(first, second):
    row = list(range(len(second) + 1))
    for i, a in enumerate(first, 1):
        previous, row = row, [i]
        for j, b in enumerate(second):
            row.append(min(previous[j] + (a != b), previous[j + 1] + 1, row[j] + 1))
    return row[-1]


def exhaustive(victim, case, edits, candidates):
    """The lowest score over every way to replace at most so many words."""
    words, found = case.text.split(), []
    for positions in combinations(range(len(words)), edits):
        for choice in product(*([words[position], *candidates(words[position])] for position in positions)):
            chosen = dict(zip(positions, choice, strict=True))
            found.append(" ".join(chosen.get(position, word) for position, word in enumerate(words)))
    logits, label = victim.task(found), int(case.answer)
    return (logits[:, label] - logits[:, 1 - label]).min().item()


@pytest.mark.parametrize("share", [0.05, 0.5])
@pytest.mark.parametrize(("steps", "restarts"), [(1, 1), (10, 3)])
def test_pgd_reaches_the_closed_form_on_a_linear_model(share, steps, restarts):
    victim, cases = linear_victim(), [Case("the film is fine", "0"), Case("dull", "1")]
    [outcomes] = PGD(Options(steps=steps, restarts=restarts)).run(victim, cases, [share])
    head = victim.model.head
    for case, outcome in zip(cases, outcomes, strict=True):
        vectors = victim.model.vocabulary.embedding(torch.tensor(victim.tokenizer.encode(case.text)))
        sign = 1 if case.answer == "0" else -1
        direction, offset = sign * (head.weight[0] - head.weight[1]), sign * (head.bias[0] - head.bias[1])
        worst = direction @ vectors.mean(0) + offset - share * direction.norm() * vectors.norm(dim=1).mean()
        assert outcome.score == pytest.approx(worst.item(), abs=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_hotflip_agrees_with_exhaustive_search_on_a_linear_model(seed):
    victim, case = linear_victim(seed), Case("the film is fine", str(seed % 2))
    outcomes = HotFlip(Options()).run(victim, [case], [0.25, 0.5])
    for edits, [outcome] in enumerate(outcomes, 1):
        assert outcome.score == pytest.approx(exhaustive(victim, case, edits, lambda _: ["a", *WORDS]), abs=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_ranked_search_agrees_with_exhaustive_search_when_words_add_up(seed, tmp_path):
    listed = {"film": ["plot", "cast"], "fine": ["warm", "sharp", "dull"], "the": ["a"]}
    (tmp_path / "list.txt").write_text("".join(f"{word} {' '.join(others)}\n" for word, others in listed.items()))
    victim, case = linear_victim(seed), Case("the film is fine", "1")
    [[outcome]] = Synonyms(Options(synonyms=tmp_path / "list.txt")).run(victim, [case], [1.0])
    assert outcome.score == pytest.approx(exhaustive(victim, case, 4, lambda word: listed.get(word, [])), abs=1e-5)


def test_bugs_go_for_the_word_that_matters(victims):
    victim = victims["predictive"]
    [[outcome]] = Bugs(Options()).run(victim, [Case("the film is dull", "Bad")], [0.25])
    assert outcome.text.startswith("the film is ")
    assert outcome.score < victim.scores([Case("the film is dull", "Bad")])[0]


@pytest.fixture(scope="module")
def word_list(tmp_path_factory):
    path = tmp_path_factory.mktemp("lists") / "words.txt"
    path.write_text("".join(f"{word} {' '.join(WORDS[-3:])}\n" for word in [*WORDS, "Zoë", "a"]), encoding="utf-8")
    return path


@settings(max_examples=50)
@given(
    text=texts,
    share=st.sampled_from([0, 0.1, 0.34, 1]),
    kind=st.sampled_from([Typos, WordOrder, Bugs, Synonyms, HotFlip]),
    name=st.sampled_from(list(ANSWERS)),
)
def test_no_text_attack_exceeds_its_budget(victims, word_list, text, share, kind, name):
    attack = kind(Options(queries=60, synonyms=word_list))
    [[changed]] = attack.texts(victims[name], [Case(text, ANSWERS[name])], [share])
    assert edit_distance(WordSpans(text).words, WordSpans(changed).words) <= share * len(WordSpans(text))
    if kind is not WordOrder and "世" not in text:
        assert WordSpans(changed).gaps == WordSpans(text).gaps


@settings(max_examples=12)
@given(text=texts, share=st.sampled_from([0, 0.02, 3]), name=st.sampled_from(list(ANSWERS)))
def test_pgd_moves_only_the_text_and_within_its_radius(victims, text, share, name):
    victim = victims[name]
    rows = victim.encode([Case(text, ANSWERS[name]), Case("the film", ANSWERS[name])])
    batch = victim.collate(rows)
    with torch.no_grad():
        before, after = victim.embed(batch), PGD(Options(steps=3)).worst_vectors(victim, batch, share)
    moved = (after - before).norm(dim=-1) / before.norm(dim=-1)
    assert moved.max() <= share + 1e-5
    ids, exposed = victim.exposed(batch)
    assert not moved[~exposed].any()
    assert victim.tokenizer.decode(ids[1, exposed[1]].tolist()).strip() == "the film"


def test_pgd_without_steps_is_noise_even_with_one_start():
    victim = linear_victim()
    batch = victim.collate(victim.encode([Case("fine", "0"), Case("dull", "1"), Case("warm", "0")] * 4))
    with torch.no_grad():
        before, after = victim.embed(batch), PGD(Options(restarts=1)).worst_vectors(victim, batch, 0.1, steps=0)
    moved = ((after - before).norm(dim=-1) / before.norm(dim=-1))[:, 1]
    assert {round(share, 4) for share in moved.tolist()} == {0, 0.1}


@pytest.mark.parametrize("name", ANSWERS)
def test_attacks_leave_the_model_as_it_was(victims, name):
    victim = victims[name]
    before = {key: tensor.clone() for key, tensor in victim.model.state_dict().items()}
    for kind in HotFlip, PGD:
        kind(Options(steps=1)).run(victim, [Case("the film is fine", ANSWERS[name])], [0.25])
    torch.testing.assert_close(victim.model.state_dict(), before, rtol=0, atol=0)
    assert all(weight.grad is None for weight in victim.model.parameters())


@pytest.mark.parametrize("kind", [Bugs, HotFlip])
@pytest.mark.parametrize("queries", [1, 2, 7, 30])
def test_a_search_keeps_to_its_queries(kind, queries):
    victim, asked = linear_victim(), []
    scores = victim.scores
    victim.scores = lambda cases: (asked.extend(cases), scores(cases))[1]
    [[outcome]] = kind(Options(queries=queries)).run(
        victim, [Case("the film is fine and the plot is warm", "0")], [1.0]
    )
    assert len(asked) == len(set(asked)) == outcome.queries == queries


def test_a_search_stops_once_the_model_is_fooled():
    victim = RunClassifier(random_classifier(classes=3))
    text = "the film is fine and the plot is warm"
    [state] = HotFlip(Options()).search(victim, [Case(text, victim.task.classify([text])[0])], 1.0)
    before_the_last = Case(state.words.edited(state.edits[:-1]), state.answer)
    assert state.score <= 0 < victim.scores([before_the_last])[0]
    assert victim.task.classify([state.case().text]) != [state.answer]


@pytest.mark.parametrize("kind", [Typos, WordOrder])
def test_noise_is_the_same_for_every_model_and_batch(kind, victims):
    case, other = Case("the film is fine and the plot is warm", "Good"), Case("the cast is dull", "Bad")
    [[alone]] = kind(Options()).texts(victims["predictive"], [case], [0.5])
    assert kind(Options()).texts(victims["plain"], [other, case], [0.5])[0][1] == alone != case.text
    assert kind(Options(seed=1)).texts(victims["plain"], [case], [0.5]) != [[alone]]


@given(st.text("aZé1'", min_size=2, max_size=6).filter(lambda word: any(map(str.isalpha, word))), st.integers(0, 99))
def test_a_typo_is_one_typo(word, seed):
    mistyped = typo(word, Random(seed))
    assert edit_distance(word, mistyped) == 1 or (
        edit_distance(word, mistyped) == 2 and sorted(word) == sorted(mistyped)
    )


def test_keyboard_neighbours():
    assert set(NEIGHBOURS["s"]) == set("weadzx")


def test_listed_misspellings_keep_capitals_and_punctuation(tmp_path):
    (tmp_path / "list.csv").write_text("\ufeffBecause;becuase;because\r\n\r\nfriend,freind\r\n", encoding="utf-8")
    attack = Typos(Options(misspellings=tmp_path / "list.csv"))
    assert attack.perturbed(WordSpans("Because, (FRIEND)"), 1) == "Becuase, (FREIND)"


def test_language_bits_match_a_plain_loop(victims):
    victim, case = victims["language"], Case(" the fox sees", " my aunt .")
    ids, bits = [victim.tokenizer.boundary_id, *victim.tokenizer.encode(case.text)], 0.0
    for token in victim.tokenizer.encode(case.answer):
        hidden = victim.model.decoder(victim.model.vocabulary.embedding(torch.tensor([ids]))).hidden[0, -1]
        bits -= victim.model.vocabulary.logits(hidden).log_softmax(-1)[token].item() / math.log(2)
        ids.append(token)
    assert -victim.assess([Case(" a heron follows Zoë", " ."), case])[1].quality == pytest.approx(bits, rel=1e-4)


def test_a_translator_is_attacked_as_it_is_deployed(victims):
    victim, sources = victims["translation"], ["the film is fine", "the cast is dull and the plot is flat"]
    outcomes = victim.assess([Case(source, source.upper()) for source in sources])
    assert [outcome.output for outcome in outcomes] == victim.task.translate(sources)


def test_a_continuation_gets_no_second_space(victims):
    """Llama 2's tokenizer puts a space before every text that it is given."""
    tokenizers = pytest.importorskip("tokenizers")
    pieces = ["<s>", "\u2581", "\n", "a", "b", "\u2581a", "\u2581b"]
    merges = [("\u2581", "a"), ("\u2581", "b")]
    llama = tokenizers.Tokenizer(tokenizers.models.BPE({piece: at for at, piece in enumerate(pieces)}, merges))
    steps = tokenizers.normalizers.Prepend("\u2581"), tokenizers.normalizers.Replace(" ", "\u2581")
    llama.normalizer = tokenizers.normalizers.Sequence(list(steps))
    victim = copy(victims["language"])
    victim.tokenizer = JsonTokenizer(llama.to_str(), 0)
    for case in Case("a b", " a b"), Case(" a b", " a b"), Case("a", "b"):
        [(text, answer)] = victim.encode([case])
        assert text + answer == victim.tokenizer.encode((case.text + case.answer).lstrip())


@given(st.lists(st.sampled_from(["ab", "世", " ", "  ", "\t"]), max_size=9).map("".join), st.data())
def test_dropping_words_keeps_the_others_and_a_pair_its_tab(text, data):
    words = WordSpans(text)
    dropped = data.draw(st.sets(st.sampled_from(range(len(words))))) if len(words) else set()
    changed = words.edited(Edit(position, "") for position in dropped)
    assert WordSpans(changed).words == [word for position, word in enumerate(words.words) if position not in dropped]
    assert changed.count("\t") == text.count("\t")


@pytest.mark.parametrize("text", ["这部电影非常好看我很喜欢", "หนังเรื่องนี้สนุกมาก", "この映画はとても面白い"])
@pytest.mark.parametrize("kind", [Typos, WordOrder, Bugs])
def test_text_without_spaces_is_attacked_by_characters(kind, text):
    victim = FunctionVictim(lambda texts: [[0.9, 0.1] if one == text else [0.1, 0.9] for one in texts], "01")
    [[changed]] = kind(Options()).texts(victim, [Case(text, "0")], [0.2])
    assert " " not in changed
    assert 1 <= edit_distance(WordSpans(text).words, WordSpans(changed).words) <= 0.2 * len(WordSpans(text))
