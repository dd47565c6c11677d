import math
from collections import Counter
from itertools import combinations, product
from random import Random

import numpy as np
import pytest
import torch
from scipy.special import softmax

import pcformer
from pcformer.robustness import FunctionVictim, Options, PredictiveReader, attack
from pcformer.robustness.defences import NearestWord, SpellChecked, Voting
from pcformer.robustness.recipes import Adaptive, Bugs
from pcformer.robustness.resources import WordList
from pcformer.robustness.spelling import CONTEXT_SHARE, ContextPrior, Lexicon
from pcformer.robustness.victims.base import Case

CLEAN = ["the film is fine"] * 20 + ["the plot is dull", "the hall is full", "the cast is full"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("the flim is  fnie", "the film is  fine"),
        ("The FLIM, is (Fne).", "The FILM, is (Fine)."),
        ("the f\u0456lm is fi ne", "the film is fine"),
        ("the plot\tis dull", "the plot\tis dull"),
        ("the plot is gull", "the plot is full"),
        ("Zanzibar 1984 世界 a", "Zanzibar 1984 世界 a"),
        ("", ""),
    ],
)
def test_a_spelling_defence_repairs_typos_and_leaves_the_rest(text, expected):
    assert PredictiveReader(CLEAN)([text]) == [expected]


def test_a_rare_word_is_read_as_its_neighbour_when_the_odds_pay_the_cost(tmp_path):
    (tmp_path / "near.txt").write_text("plot film\n")
    lexicon = Lexicon(CLEAN, WordList(tmp_path / "near.txt"))
    [cheap], [dear] = (PredictiveReader(lexicon, precision=2, swap_cost=cost).read(["the plot"]) for cost in (1, 2))
    assert cheap == ("the film", pytest.approx(math.log(20) - 2))
    assert dear == ("the plot", 0)


def test_reading_in_context_is_bayes_rule_by_a_plain_loop(runs):
    """Every two-letter word is within two typos of every other, so the whole lexicon competes."""
    task, counts = pcformer.load(runs["language"], "cpu"), Counter(my=5, me=1, to=3, so=2, fo=1, au=4)
    reader = PredictiveReader(list(counts.elements()), runs["language"], precision=0.5, novelty_cost=99)
    first, changed = {word: task.codec.encode(f" {word}")[0] for word in counts}, 0
    for before, word in product(["", "my", "so to"], ["mx", "xo", "xx"]):
        ids = [task.codec.boundary_id, *task.codec.encode(f" {before}".rstrip())]
        hidden = task.model.decoder(task.model.vocabulary.embedding(torch.tensor([ids]))).hidden[0, -1]
        tokens, scores = task.model.vocabulary.logits(hidden).softmax(-1).tolist(), {}
        for known, count in counts.items():
            alike = sum(counts[other] for other in counts if first[other] == first[known])
            predicted = tokens[first[known]] / sum(tokens[one] for one in set(first.values())) * count / alike
            prior = CONTEXT_SHARE * predicted + (1 - CONTEXT_SHARE) * count / counts.total()
            scores[known] = math.log(prior) - 0.5 * sum(map(str.__ne__, known, word))
        [best] = reader.corrections(before, [word])
        assert best == max(scores, key=scores.get) == reader([f"{before} {word}"])[0].split()[-1]
        error = reader.read([f"{before} {word}"])[0].error
        assert error == pytest.approx(scores[best] + math.log(counts.total()) + 0.5 * 99, abs=1e-4)
        changed += best != PredictiveReader(list(counts.elements()), None, 0.5, novelty_cost=99)([word])[0]
    assert changed


def test_a_prior_reads_beyond_its_context(runs):
    prior = ContextPrior(runs["language"], Lexicon(CLEAN), "cpu")
    words = tuple(" ".join(CLEAN).split())
    long, short = prior.predictions([words, words[:3]])
    assert len(long) == len(words) + 1 > prior.context
    np.testing.assert_allclose(long[3].state, short[3].state, atol=1e-5)


@pytest.mark.parametrize("reader", [NearestWord(CLEAN), PredictiveReader(CLEAN)], ids=["spelling", "unigram"])
def test_the_adaptive_attack_finds_the_typo_that_is_read_as_another_word(reader):
    model = FunctionVictim(lambda texts: [[0.1, 0.9] if "full" in text else [0.9, 0.1] for text in texts], "01")
    victim, case = SpellChecked(model, reader), Case("the plot is dull", "0")
    [[adaptive]] = Adaptive(Options(slips=1, candidates=4)).run(victim, [case], [0.25])
    assert (adaptive.quality, reader([adaptive.text])) == (0, ["the plot is full"])
    assert adaptive.text != case.text
    assert adaptive.queries <= 5
    assert Bugs(Options()).run(SpellChecked(model, reader), [Case("the film is fine", "0")], [0.25])[0][0].quality == 1


@pytest.mark.parametrize(("classes", "keep"), [(2, 0.1), (3, 0.1), (2, 0.25)])
def test_the_certificate_is_what_brute_force_finds(classes, keep):
    """A word for each class decides any copy that keeps it, which is the worst that a replacement can do."""
    rng, labels = Random(classes), list(map(str, range(classes)))
    leaning = {word: np.array([rng.gauss(0, 1) + 0.8 * (at == 0) for at in range(classes)]) for word in "abcdefgh"}
    leaning |= {label: 99 * np.eye(classes)[at] for at, label in enumerate(labels)}
    model = FunctionVictim(lambda texts: [softmax(sum(map(leaning.get, text.split()))) for text in texts], labels)
    voting, texts = Voting(model, 15, keep), [rng.choices("abcdefgh", k=rng.randint(3, 9)) for _ in range(14)]

    def survives(words, count):
        changed = [
            Case(" ".join(rival if at in positions else word for at, word in enumerate(words)), "0")
            for positions in combinations(range(len(words)), count)
            for rival in labels[1:]
        ]
        return min(voting.scores(changed)) > 0

    certified = voting.certify([Case(" ".join(words), "0") for words in texts])
    assert certified == [sum(survives(words, count) for count in range(3)) - 1 for words in texts]
    assert len(set(certified)) >= 3


@pytest.mark.usefixtures("no_figures")
def test_each_defence_is_a_row_and_meets_the_adaptive_attack(runs, tmp_path, monkeypatch):
    defences = ["spelling", "reading", "voting"]
    given = {"budgets": [0.25], "headline": 0.25, "copies": 8, "queries": 30}
    monkeypatch.setattr("pcformer.robustness.protocol.SMALL_MODEL", 0)  # Without charmer, which is slow.
    options = Options(defences=defences, prior=runs["language"], limit=6, **given)
    summary = attack([runs["plain"]], options, tmp_path).summary
    rows = {run["defence"]: {row["name"]: row["success_rate"] for row in run["attacks"]} for run in summary["runs"]}
    assert list(rows) == [None, *defences]
    for run in summary["runs"][1:]:
        own = rows[run["defence"]]
        assert own.keys() == {"deepwordbug", "adaptive", "transfer"}
        assert run["worst_case"][0]["success_rate"] >= max(own.values())
    assert rows["reading"]["deepwordbug"] < rows[None]["deepwordbug"]
    assert ("plain + reading", "plain + spelling") in {
        (row["variant"], row["baseline"]) for row in summary["differences"]
    }
    voting = summary["runs"][-1]
    assert [row["words"] for row in voting["certified"]] == [1, 2]
    assert {"error of reading", "word frequency", "perplexity"} <= {
        row["signal"] for row in summary["runs"][0]["detection"]
    }
