import gzip
import json
import sys
from random import Random

import numpy as np
import pytest
import torch
from rapidfuzz.distance import OSA
from safetensors.torch import load_file, save_file
from scipy.special import expit, softmax

from pcformer.errors import UserError
from pcformer.robustness import FunctionVictim, Options, attack
from pcformer.robustness.constraints import WINDOWED
from pcformer.robustness.recipes import PWWS, Adaptive, BertAttack, DeepWordBug, Synonyms, TextBugger, TextFooler
from pcformer.robustness.resources import MissingResource, SentenceEncoder, Validity, WordList, WordNet, WordVectors
from pcformer.robustness.search import SearchState
from pcformer.robustness.victims.base import Case
from pcformer.robustness.words import Edit, WordSpans
from tests.robustness.reviews import WORDS, linear_victim, reviews, write_table

NEAR = {"fine": ["warm", "sharp", "limp"], "warm": ["fine", "flat"], "dull": ["flat", "fine"], "film": ["plot", "is"]}
WEIGHTS = {"fine": 3, "warm": 2, "sharp": 1.2, "dull": -3, "flat": -2.2, "limp": -1.1, "film": 0.3, "plot": -0.4}


def margin(text):
    return 0.05 + sum(WEIGHTS.get(word, 0) for word in text.split())


def bag_of_words(texts):
    return [[expit(-margin(text)), expit(margin(text))] for text in texts]


class SmallWordNet:
    signature = "a small WordNet"

    def __init__(self, folder=None):
        pass

    def synonyms(self, word):
        return NEAR.get(word, [])

    def share_part_of_speech(self, word, other):
        return other != "is"

    def are_antonyms(self, word, other):
        return {word, other} == {"fine", "dull"}


@pytest.fixture
def resources(tmp_path, monkeypatch):
    monkeypatch.setattr("pcformer.robustness.recipes.WordNet", SmallWordNet)
    monkeypatch.setattr("pcformer.robustness.protocol.WordNet", SmallWordNet)
    (tmp_path / "near.json").write_text(json.dumps(NEAR))
    return {"protocol": "textdefender", "similarity": 0, "neighbours": tmp_path / "near.json"}


def plain_greedy_attack(text, saliency):
    """One sentence at a time, as the papers give it. Returns the text, and the distinct texts that were scored."""
    words, asked = text.split(), set()

    def score(position, word):
        asked.add(changed := " ".join(filter(None, [*words[:position], word, *words[position + 1 :]])))
        return margin(changed)

    offers = {
        at: [one for one in NEAR[word] if saliency or one != "is"] for at, word in enumerate(words) if word in NEAR
    }
    clean, left = score(0, words[0]), len(words) // 2
    drops = {at: clean - score(at, "[UNK]" if saliency else "") for at in offers}
    if saliency and offers:
        weights = softmax([expit(clean) - expit(clean - drop) for drop in drops.values()])
        best = [expit(clean) - expit(min(score(at, one) for one in offers[at])) for at in offers]
        drops = dict(zip(offers, weights * best, strict=True))
    for at in sorted(offers, key=lambda at: -round(drops[at], 9)):
        if left and (now := margin(" ".join(words))) > 0:
            scored = [(score(at, one), one) for one in offers[at]]
            lowest, word = next((pair for pair in scored if pair[0] <= 0), min(scored))
            if lowest < now:
                words[at], left = word, left - 1
    return " ".join(words), len(asked)


SHUFFLED = [" ".join(Random(seed).sample(WORDS, 7)) for seed in range(60)]
CASES = [Case(text, "Good") for text in SHUFFLED if margin(text) > 0]


@pytest.mark.parametrize("chunk", [1, 8])
@pytest.mark.parametrize("recipe", [TextFooler, PWWS])
def test_a_batched_recipe_finds_what_a_plain_loop_finds(recipe, chunk, resources, monkeypatch):
    monkeypatch.setattr("pcformer.robustness.recipes.CANDIDATES_PER_CHUNK", chunk)
    calls = []
    victim = FunctionVictim(lambda texts: bag_of_words(calls.append(texts) or texts), ["Bad", "Good"])
    [outcomes] = recipe(Options(**resources | {"protocol": None})).run(victim, CASES, [0.5])
    expected = [plain_greedy_attack(case.text, recipe is PWWS) for case in CASES]
    assert [(outcome.text, outcome.queries) for outcome in outcomes] == expected
    assert 0 < np.mean([outcome.quality for outcome in outcomes]) < 1
    scored = [text for call in calls for text in call]
    assert len(scored) == len(set(scored))
    assert len(calls) < 15 < len(CASES)


def test_candidates_after_a_win_count_as_queries_but_are_not_scored(resources):
    resources["neighbours"].write_text(json.dumps({"fine": ["dull", *(f"word{number}" for number in range(29))]}))
    asked = []
    victim = FunctionVictim(lambda texts: bag_of_words(asked.extend(texts) or texts), ["Bad", "Good"])
    [[outcome]] = TextFooler(Options(**resources)).run(victim, [Case("it is fine", "Good")], [0.3])
    assert (outcome.text, outcome.queries) == ("it is dull", 1 + 3 + 30)
    assert len(asked) < 12


def plain_textdefender_pwws(text):
    """Each word's best swap is found on the clean text, and they are applied in order, whether they help or not."""
    words = text.split()

    def error(position, word):
        return expit(-margin(" ".join([*words[:position], word, *words[position + 1 :]])))

    saliency = softmax([error(at, "[UNK]") for at in range(len(words))])
    best = {at: max((error(at, one), one) for one in NEAR[word]) for at, word in enumerate(words) if word in NEAR}
    for at in sorted(best, key=lambda at: -best[at][0] * saliency[at])[: -(-3 * len(words) // 10)]:
        if margin(" ".join(words)) > 0:
            words[at] = best[at][1]
    return " ".join(words)


def test_the_protocols_pwws_applies_each_words_best_neighbour(resources):
    [texts] = PWWS(Options(**resources)).texts(FunctionVictim(bag_of_words, ["Bad", "Good"]), CASES, [0.3])
    assert texts == [plain_textdefender_pwws(case.text) for case in CASES]


def test_the_protocol_takes_fifty_candidates_with_no_floor(resources, tmp_path):
    angles = {f"word{number}": number / 25 for number in range(1, 61)} | {"story": 0}
    lines = (f"{word} {np.cos(angle)} {np.sin(angle)}\n" for word, angle in angles.items())
    (tmp_path / "vectors.txt").write_text("".join(lines))

    def offers(recipe, protocol="textdefender"):
        options = Options(protocol=protocol, similarity=0, vectors=tmp_path / "vectors.txt")
        return recipe(options).candidates([WordSpans("story")])[0][0]

    assert offers(TextFooler) == offers(PWWS) == offers(TextBugger) == list(angles)[:50]
    assert offers(TextFooler, None) == [word for word in list(angles)[:50] if np.cos(angles[word]) >= 0.5]
    typos = offers(DeepWordBug)
    assert 25 < len(typos) <= 50
    assert {OSA.distance("story", typo) for typo in typos} == {1}


@pytest.mark.parametrize(
    ("recipe", "own", "under_protocol"),
    [
        (DeepWordBug, "", "0.878 in 15 words"),
        (TextFooler, "0.878 in 15 words", "0.878 in 15 words"),
        (TextBugger, "0.8", "0.878 in 15 words and 0.8"),
        (BertAttack, "0.2", "0.878 in 15 words and 0.2"),
    ],
)
def test_each_recipe_has_the_similarity_of_its_source(recipe, own, under_protocol, bert, resources, monkeypatch):
    monkeypatch.setattr("pcformer.robustness.recipes.ENCODER", tiny := bert("MaskedLM"))
    for protocol, expected in (None, own), ("textdefender", under_protocol):
        signature = recipe(Options(protocol=protocol, neighbours=resources["neighbours"], masked_model=tiny)).signature
        assert signature.partition("similarity:")[2].partition(" by ")[0] == expected
        assert (" for USE" in signature) == bool(protocol)
    assert 1 - np.arccos(WINDOWED.min_cosine) / np.pi == pytest.approx(0.840845057)


def test_the_window_is_fifteen_words_of_the_text_as_it_stands():
    class Encoder:
        def similarity(self, before, after):
            compared.extend(zip(before, after, strict=True))
            return torch.zeros(len(before))

    def cosine(words, position, edits=()):
        state = SearchState(WordSpans(" ".join(words)), "", 1, 9, 9, list(edits))
        return WINDOWED.cosines(Encoder(), [(state, Edit(position, "X"))])

    compared, letters = [], list("abcdefghijklmnopqrst")
    assert cosine([*letters[:14], ",", "!"], 3) == [1]
    assert cosine(letters, 10, [Edit(9, "Y")]) == cosine(letters, 1) == cosine(letters, 19) == [0]
    assert [tuple(side.replace(" ", "") for side in pair) for pair in compared] == [
        ("defghiYklmnopqr", "defghiYXlmnopqr"),
        ("abcdefghijklmno", "aXcdefghijklmno"),
        ("fghijklmnopqrst", "fghijklmnopqrsX"),
    ]


def test_bertattack_keeps_no_text_below_its_own_similarity(bert, monkeypatch):
    def attacked(cosine):
        monkeypatch.setattr(SentenceEncoder, "similarity", lambda _, __, texts: torch.full([len(texts)], cosine))
        return recipe.texts(FunctionVictim(bag_of_words, ["Bad", "Good"]), [Case("it is fine", "Good")], [0.4])

    recipe = BertAttack(Options(masked_model=(tiny := bert("MaskedLM")), encoder=tiny))
    assert attacked(0.21) != attacked(0.19) == [["it is fine"]]


def test_the_character_recipes_make_their_papers_typos(resources):
    [[the, word, mark]] = DeepWordBug(Options()).candidates([WordSpans("the (story), !")])
    assert the == mark == []
    assert [len(one) - len("(story),") for one in word] == [0, 0, -1, 1]
    assert all(one.startswith("(") and one.endswith("),") for one in word)
    [[bugs]] = TextBugger(Options(**resources | {"protocol": None})).candidates([WordSpans("warm")])
    assert {"wa rm", "w arm", "war m"} & set(bugs)
    assert {"wram", "w\u0430rm", "fine", "flat"} <= set(bugs)


def test_a_recipe_asks_about_no_text_that_is_too_far_away(bert, resources):
    options, asked = resources | {"encoder": bert("MaskedLM"), "similarity": 0.97}, []
    victim = FunctionVictim(lambda texts: bag_of_words(asked.extend(texts) or texts), ["Bad", "Good"])
    recipe, case = TextFooler(Options(**options)), Case("the film is fine and the cast is warm", "Good")
    offers = [case.text.replace(word, other) for word in ("fine", "warm") for other in NEAR[word]]
    cosines = recipe.encoder.similarity([case.text] * len(offers), offers)
    recipe.options = Options(**options | {"similarity": (floor := cosines.median().item() - 1e-4)})
    recipe.run(victim, [case], [0.3])
    swapped = [text for text in asked if len(text.split()) == 9]
    assert len(swapped) > 1
    assert cosines.min() < floor <= recipe.encoder.similarity([case.text] * len(swapped), swapped).min()


@pytest.mark.parametrize("recipe", [DeepWordBug, PWWS, Adaptive, Synonyms])
def test_a_similarity_that_equals_the_default_is_enforced_too(recipe, bert, resources, monkeypatch):
    monkeypatch.setattr("pcformer.robustness.recipes.ENCODER", bert("MaskedLM"))
    monkeypatch.setattr(SentenceEncoder, "similarity", lambda self, originals, texts: torch.full([len(texts)], 0.79))
    victim, case = FunctionVictim(bag_of_words, ["Bad", "Good"]), Case("the film is fine", "Good")
    listed = resources["neighbours"]
    free, bound = (recipe(Options(synonyms=listed, similarity=one)).texts(victim, [case], [1]) for one in (None, 0.8))
    assert free != bound == [[case.text]]


@pytest.mark.usefixtures("no_figures")
def test_a_resource_is_known_by_its_content_and_its_folder_stays_private(bert, tmp_path, capsys):
    def attacked():
        options = Options(data=data, attacks=["bertattack"], masked_model=masked, similarity=0, headline=0.5)
        victim = FunctionVictim(bag_of_words, version="1")
        return attack([victim], options, tmp_path / "out").summary["runs"][0]["attacks"][0]["signature"]

    masked, data = bert("MaskedLM"), write_table(tmp_path / "dev.tsv", reviews(4))
    before = attacked()
    assert attacked() == before
    assert "Attacks: 0 of 1" in capsys.readouterr().err
    weights = load_file(file := f"{masked}/model.safetensors")
    save_file({name: -value for name, value in weights.items()}, file)
    assert attacked() != before
    assert "Attacks: 1 of 1" in capsys.readouterr().err
    for name in "robustness.html", "robustness.csv", "robustness.tex":
        assert str(tmp_path.parent) not in (tmp_path / "out" / name).read_text()


def test_vectors_with_the_same_sum_differ(tmp_path):
    def signature(text):
        (tmp_path / "vectors.txt").write_text(text)
        return WordVectors(tmp_path / "vectors.txt").signature

    assert signature("a 1 0\nb 1 0\nc 0 1\n") != signature("a 1 0\nb 0 1\nc 1 0\n")


def test_bertattack_replaces_a_word_of_two_tokens_by_two(bert):
    recipe = BertAttack(Options(masked_model=bert("MaskedLM"), similarity=0, candidates=3))
    [[the, films, fine]] = recipe.candidates([WordSpans("The films fine.")])
    assert the == []
    assert len(films) == len(fine) == 3
    assert {word.removesuffix("s") for word in films} <= set(WORDS) - {"film"}


def test_a_masked_model_offers_whole_words_above_the_floor(bert):
    tiny_bert = bert("MaskedLM")
    attack = Synonyms(Options(synonyms=tiny_bert, encoder=tiny_bert, similarity=0))
    [[the, films, short, fine]] = attack.candidates([WordSpans("The films is fine.")])
    assert films == short == []
    assert {word.lower() for word in the} == set(WORDS) - {"the"}
    assert all(word.istitle() for word in the)
    assert {word[-1] for word in fine} == {"."}

    victim, case = linear_victim(), Case("the film is fine and the plot is warm", "0")
    [[free]] = attack.texts(victim, [case], [1.0])
    floor = (1 + attack.encoder.similarity([case.text], [free]).item()) / 2
    attack.options = Options(similarity=floor)
    [[bound]] = attack.texts(victim, [case], [1.0])
    assert bound not in (free, case.text)
    assert attack.encoder.similarity([case.text], [bound]).item() >= floor - 1e-6


def test_the_protocol_reports_what_papers_do(bert, resources, tmp_path, monkeypatch):
    judge = bert("SequenceClassification", ["contradiction", "entailment"])
    monkeypatch.setattr(Validity, "entails", lambda self, pairs: ["limp" not in a + b for a, b in pairs])
    data = write_table(tmp_path / "dev.tsv", rows := reviews(40))
    options = Options(**resources, data=data, entailment=judge, attacks=["textfooler", "deepwordbug"])
    [run] = attack([bag_of_words], options, tmp_path / "out").summary["runs"]
    found = [json.loads(line) for line in (tmp_path / "out/adversarial.jsonl").read_text().splitlines()]
    fooled = [row for row in found if row["attack"] == "textfooler" and row["harmed"]]
    edits = [list(zip(row["original"].split(), row["text"].split(), strict=True)) for row in fooled]
    valid = [not any("limp" in pair or pair == ("dull", "fine") for pair in pairs) for pairs in edits]
    row = run["attacks"][1]
    assert run["clean_accuracy"] == 1
    assert 0 < row["valid_success_rate"] == sum(valid) / len(rows) < row["success_rate"] == len(fooled) / len(rows)
    assert row["accuracy"] == pytest.approx(1 - row["success_rate"])
    assert row["words_changed"] == pytest.approx(np.mean([np.mean([a != b for a, b in pairs]) for pairs in edits]))
    for name in "accuracy", "success_rate", "valid_success_rate", "mean_queries", "words_changed":
        assert row[f"{name}_low"] < row[name] < row[f"{name}_high"]
    assert row["signature"].startswith("textfooler|protocol:textdefender|queries:50/word|candidates:50|neighbours:near")
    assert "near.json for its neighbours, WordNet for a tagger" in row["signature"]
    assert run["worst_case"][0]["valid_success_rate"] >= row["valid_success_rate"]
    page = (tmp_path / "out/robustness.html").read_text()
    assert page.count("<ins>") >= len(found)
    assert "(valid)" in page
    assert "not valid" in page


def test_entailment_has_to_hold_both_ways_and_on_each_side_of_a_pair(bert, monkeypatch):
    monkeypatch.setattr(Validity, "entails", lambda self, pairs: [len(a) >= len(b) for a, b in pairs])
    validity = Validity(bert("SequenceClassification", ["ENTAILMENT", "other"]), None)
    assert validity(["a b", "a b", "a\tb", "a\tbb"], ["a c", "a", "a\tc", "aa\tb"]) == [True, False, True, False]
    with pytest.raises(UserError, match="no class `entailment`"):
        Validity(bert("SequenceClassification"), None)


def test_a_recipe_without_its_resource_is_left_out_by_name(bert, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "nltk", None)
    models = {"masked_model": bert("MaskedLM"), "entailment": bert("SequenceClassification", ["no", "entailment"])}
    options = Options(protocol="textdefender", similarity=0, data=write_table(tmp_path / "a.tsv", reviews(4)), **models)
    summary = attack([bag_of_words], options, tmp_path / "out").summary
    assert [row["name"] for row in summary["runs"][0]["attacks"]] == ["deepwordbug", "bertattack"]
    assert [row["attack"] for row in summary["not_run"]] == ["textbugger", "textfooler", "pwws"]
    assert summary["warnings"][0].startswith("The worst case lacks textbugger and textfooler and pwws. Cannot fetch")
    assert "pip install" in summary["warnings"][-1]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "# made by hand\nFilm movie flick\n"),
        ("a.txt", "film: movie flick\n"),
        ("a.csv", 'Word,Synonyms\r\nfilm,"movie, flick"\r\nice cream,gelato\r\n'),
        ("a.tsv", "film\tmovie\tflick\t\n"),
        ("a.json.gz", '{"film": ["movie", "flick"]}'),
    ],
)
def test_a_word_list_is_read_however_it_was_saved(name, content, tmp_path, capsys):
    (tmp_path / name).write_bytes((gzip.compress if name.endswith(".gz") else bytes)(content.encode()))
    assert WordList(tmp_path / name).listed == {"film": ["movie", "flick"]}
    assert ("'ice cream' are left out" in capsys.readouterr().err) == ("ice" in content)


def test_vectors_give_the_neighbours_above_the_floor(tmp_path):
    (tmp_path / "vectors.txt").write_text("4 2\nfilm 1 0\nstory 3 2\nmovie 9 1\na\u00a0b -1 4\n")
    assert WordVectors(tmp_path / "vectors.txt").replacements("Film,") == ["Movie,", "Story,"]
    with pytest.raises(UserError, match="give it as --vectors"):
        WordList(tmp_path / "vectors.txt")
    (tmp_path / "list.txt").write_text("film movie story\n")
    with pytest.raises(UserError, match="a list is --neighbours"):
        WordVectors(tmp_path / "list.txt")


def test_wordnet():
    try:
        wordnet = WordNet()
    except MissingResource as missing:
        pytest.skip(str(missing))
    assert wordnet.synonyms("Films")[:2] == ["movie", "film"]
    assert wordnet.are_antonyms("happier", "unhappy")
    assert not wordnet.are_antonyms("happy", "glad")
    assert wordnet.share_part_of_speech("movie", "watch")
    assert not wordnet.share_part_of_speech("movie", "quickly")
