"""A translator's memory: its store and index against plain loops, and corrections from the user's side."""

import json
import math

import pytest
import sacrebleu
import torch
from torch.nn import functional as F

import pcformer
from pcformer.cli.main import main
from pcformer.decoding.beam import BeamSettings
from pcformer.errors import UserError
from pcformer.memory import sentences
from pcformer.memory.alignment import ALIGNED_WORDS
from pcformer.memory.entries import Contexts, recent_tokens
from pcformer.memory.index import Index
from pcformer.memory.post_editing import document_starts, post_editing_metrics
from pcformer.memory.store import Observations
from tests.tasks.test_translation import trained_run, word_for_word, write

NEAR = [("big red dog", "groß rot Meer"), ("one big red dog", "eins groß rot Meer")]
PAIRS = [(source, target.replace("Hund", "Meer Meer")) for source, target in dict(word_for_word(12, 3)).items()]
PAIRS = NEAR + PAIRS


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return trained_run(tmp_path_factory.getbasetemp()).path


@pytest.fixture
def task(run):
    return pcformer.load(run)


def output(capsys, *words):
    capsys.readouterr()
    main([str(word) for word in words])
    return capsys.readouterr()


def observations(count, seed):
    generator = torch.Generator().manual_seed(seed)
    vectors, logits = torch.randn(count, 8, generator=generator), torch.randn(count, 20, generator=generator)
    tokens = torch.randint(20, (count,), generator=generator)
    return Observations(Contexts(vectors, recent_tokens(tokens.roll(1)), logits.log_softmax(1)), tokens)


def add(store, seen, word=7):
    store.add(store.entries_of(seen, torch.full((len(seen.tokens), ALIGNED_WORDS), word, dtype=torch.int32)))


def sources(count, end, word=7):
    return sentences.Sources(torch.full((count, 1), word), torch.tensor([[0, end]] * count), end_id=-1)


def test_the_evidence_is_the_sums_of_a_plain_loop(monkeypatch):
    monkeypatch.setattr(sentences, "MAX_FALL", math.inf)
    store, past, now = sentences.SentenceMemory(8, 20).start(), observations(12, 0), observations(1, 1)
    store.calibrate(past.contexts.vectors)
    best = now.contexts.log_probabilities.argmax()
    past.contexts.log_probabilities[:, best] = -0.5  # No entry is gated out.
    add(store, past)
    evidence = store.evidence(now.contexts, sources(1, 12))
    cosines = (store.keys(now.contexts.vectors) @ (store.entries.keys[:12].float() / 384).T)[0]
    shares, predictions = (sentences.SHARPNESSES[0] * cosines).softmax(0), past.contexts.log_probabilities.exp()
    real = evidence.log_probabilities[0].isfinite()
    assert sorted(evidence.tokens[0, real].tolist()) == sorted({*evidence.tokens[0].tolist()})
    for token, features in zip(evidence.tokens[0, real], evidence.token_features[0, real], strict=True):
        came = expected = 0.0
        for share, observed, prediction in zip(shares, past.tokens, predictions, strict=True):
            came += share * (observed == token)
            expected += share * prediction[token] * (observed == token or token in prediction.topk(8).indices)
        assert features[1] == pytest.approx(math.log1p(came / 3e-3) / 5, abs=1e-3)
        assert features[1 + sentences.KERNELS] == pytest.approx(math.log1p(expected / 3e-4) / 5, abs=2e-3)


def test_entries_out_of_reach_change_nothing():
    memory, shifted = sentences.SentenceMemory(8, 20), []
    for later in [], [observations(30, 2)]:
        store = memory.start()
        store.calibrate(observations(12, 0).contexts.vectors)
        for sentence in observations(3, 0), *later:
            add(store, sentence)
        shifted.append(memory.shifted(observations(3, 0).contexts, store, sources(3, 3)))
    torch.testing.assert_close(*shifted)
    assert not torch.allclose(shifted[0], observations(3, 0).contexts.log_probabilities)


@pytest.mark.parametrize("change", ["another word", "its token is less likely", "another token is likelier"])
def test_an_entry_counts_only_for_its_source_words_and_a_like_prediction(change):
    memory, seen, word = sentences.SentenceMemory(8, 20), observations(1, 0), 7
    store = memory.start()
    store.calibrate(observations(12, 0).contexts.vectors)
    add(store, seen)
    alone = seen.contexts.log_probabilities
    if change == "another word":
        word = 9
    elif change == "its token is less likely":
        alone[0, seen.tokens] -= sentences.MAX_FALL + 0.1
    else:
        alone[0, alone.argmin()] = 0
    contexts = seen.contexts._replace(log_probabilities=alone.clone())
    assert torch.equal(memory.shifted(contexts, store, sources(1, 1, word)), alone)


def test_the_index_finds_the_nearest_key_among_few_candidates():
    generator = torch.Generator().manual_seed(0)
    topics = torch.randn(60, 32, generator=generator).repeat(150, 1)
    keys = (127 * F.normalize(topics + 0.3 * torch.randn(9000, 32, generator=generator))).to(torch.int8)
    queries = F.normalize(keys[::90].float() + torch.randn(100, 32, generator=generator))
    index = Index.of(keys[:6000]).covering(keys)
    products, found = index.search(queries, keys)
    exact = queries @ keys.float().T
    assert torch.allclose(products[products.isfinite()], exact.gather(1, found)[products.isfinite()], atol=1e-3)
    assert (found.gather(1, products.argmax(1, keepdim=True))[:, 0] == exact.argmax(1)).float().mean() > 0.95
    assert all(len(row[real].unique()) == real.sum() for row, real in zip(found, products.isfinite(), strict=True))


@pytest.mark.parametrize("beam", [1, 4])
def test_a_correction_takes_effect_and_a_later_one_wins(task, beam):
    assert task.translate(["big red dog"], beam) == ["groß rot Hund"]
    for correction in "groß rot Meer", "groß rot zwei", "groß rot Meer":
        task.learn("big red dog", correction)
        assert task.translate(["big red dog", "one two"], beam) == [correction, "eins zwei"]


@pytest.mark.parametrize("ids", ["a" * len(PAIRS), "aaaaabbbbbaaaaaaa"[: len(PAIRS)]])
def test_post_editing_in_batches_is_learning_line_by_line(task, ids, monkeypatch):
    monkeypatch.setattr("pcformer.memory.translation.SENTENCES_AT_ONCE", 7)
    starts = document_starts(ids)
    batched, one_by_one = task.open_memory().post_edit(PAIRS, starts, BeamSettings()), []
    assert batched != task.translate([source for source, _ in PAIRS])
    for line, (source, target) in enumerate(PAIRS):
        task.memory = None if line in starts else task.memory
        one_by_one += task.translate([source])
        task.learn(source, target)
    assert batched == one_by_one


@pytest.mark.parametrize("exact_search", [10**6, 16])
def test_no_line_sees_its_own_reference_or_a_later_one(task, exact_search, monkeypatch):
    monkeypatch.setattr("pcformer.memory.translation.SENTENCES_AT_ONCE", 6)
    monkeypatch.setattr(sentences, "EXACT_SEARCH", exact_search)
    pairs, memory = [*PAIRS[:9], PAIRS[8], PAIRS[8]], task.open_memory()
    honest = memory.post_edit(pairs, [0] * 11, BeamSettings())
    assert (memory.store.index is None) == (exact_search > 16)
    changed = [*pairs[:8], *((source, "eins eins eins") for source, _ in pairs[8:])]
    outputs = task.open_memory().post_edit(changed, [0] * 11, BeamSettings())
    assert outputs[:9] == honest[:9]
    assert outputs[9] != honest[9]


def test_corrections_add_up_in_a_file(run, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sentences, "EXACT_SEARCH", 5)
    (tmp_path / "input.txt").write_text("big red dog\none two sea\n")
    translate = "translate", run, "--input", tmp_path / "input.txt", "--memory_file", tmp_path / "memory"
    monday = write(tmp_path / "monday.tsv", [("big red dog", "groß rot Meer"), ("one two sea", "eins zwei Hund")])
    tuesday = write(tmp_path / "tuesday.tsv", [("one two sea", "eins zwei Hund"), ("big red dog", "groß rot zwei")])
    assert output(capsys, *translate, "--corrections", monday).out == "groß rot Meer\neins zwei Hund\n"
    assert "1 correction that it knew already" in output(capsys, *translate, "--corrections", tuesday).err
    assert output(capsys, *translate).out == "groß rot zwei\neins zwei Hund\n"
    saved = (tmp_path / "memory").read_bytes()
    said = output(capsys, "evaluate", run, "--data", monday, "--memory_file", tmp_path / "memory", "--json").out
    assert json.loads(said)["already_read"] == 2
    assert (tmp_path / "memory").read_bytes() == saved


def test_two_commands_on_one_file_keep_the_corrections_of_both(task, tmp_path):
    first, second = task.open_memory(tmp_path / "memory"), task.open_memory(tmp_path / "memory")
    first.learn([("big red dog", "groß rot Meer"), ("two dog", "zwei Meer")])
    second.learn([("two dog", "zwei Meer"), ("one two sea", "eins zwei Hund")])
    first.save()
    second.save()
    task.memory, together = task.open_memory(tmp_path / "memory"), task.open_memory()
    together.learn([("big red dog", "groß rot Meer"), ("two dog", "zwei Meer"), ("one two sea", "eins zwei Hund")])
    assert task.memory.store.sentences == together.store.sentences
    assert torch.equal(task.memory.store.entries.tokens[:, 0], together.store.entries.tokens[:, 0])
    assert task.translate(["big red dog", "one two sea"]) == ["groß rot Meer", "eins zwei Hund"]


def test_a_sentence_that_a_file_corrects_twice_is_learned_once(task):
    twice = [("big red dog", "groß rot Meer"), ("big  red dog", "groß rot zwei")]
    for _ in range(2):
        task.learn_corrections(twice)
        assert task.memory.store.sentences == [("big red dog", "groß rot zwei", 0)]


def test_a_corrected_sentence_comes_back_letter_for_letter(task):
    task.learn("one dog. Two dog.", "Ö\u00a0m² {x}")
    assert task.translate(["one dog.  Two dog."]) == ["Ö\u00a0m² {x}"]


def test_a_term_carries_over_to_other_sentences_but_not_to_other_words(task):
    task.learn_corrections([("big red dog", "groß rot Meer"), ("two red dog", "zwei rot Meer")])
    wanted = {"one big red dog": "eins groß rot Meer", "big red two": "groß rot zwei", "big red": "groß rot"}
    assert task.translate(list(wanted)) == list(wanted.values())
    assert task.translate(["one red dog"]) in (["eins rot Meer"], ["eins rot Hund"])


@pytest.mark.parametrize("wrong", ["groß rot Hund", "big red sea"])
def test_a_near_matchs_translation_or_a_copy_gives_way_to_the_models_own(task, wrong, monkeypatch):
    def insist(logits, hidden, ids, rows):
        return logits.index_fill(1, torch.tensor([wanted[ids.shape[1] - 1]]), 1e4)

    task.learn("big red dog", "groß rot Hund")
    [wanted] = task.batch(["big red dog"], [wrong]).targets.tolist()
    monkeypatch.setattr(task.memory, "correction", lambda *_: insist)
    assert task.translate(["big red sea"], beam=1) == ["groß rot Meer"]
    monkeypatch.setattr(task.memory, "near_matches", lambda *_: [])
    assert task.translate(["big red sea"], beam=1) == [wrong]


def test_entries_of_a_version_1_file_correct_only_their_own_sentence(task):
    task.learn_corrections([("big red dog", "groß rot Meer"), ("two red dog", "zwei rot Meer")])
    tensors, store = task.memory.store.tensors(), task.memory.network.start()
    store.count = len(task.memory)
    store.restore({name: tensor for name, tensor in tensors.items() if name not in ("words", "sentences")})
    task.memory.store = store
    assert task.translate(["big red dog", "one big red dog"]) == ["groß rot Meer", "eins groß rot Hund"]


def test_what_cannot_be_learned_is_named(task, capsys):
    task.learn_corrections([("one", " "), ("one " * 99, "eins"), ("one dog. Two dog.", "eins Hund. Zwei Hund.")])
    said = " ".join(capsys.readouterr().err.split())
    assert "1 correction with a blank side" in said
    assert "1 correction with a sentence beyond model.context" in said
    task.memory = task.open_memory(size=16)
    with pytest.raises(UserError, match="raise memory_size"):
        task.learn_corrections(PAIRS)
    assert not len(task.memory)
    assert not task.memory.store.sentences


def test_evaluate_plays_a_post_editor(run, task, tmp_path, capsys):
    data, ids, page = write(tmp_path / "pairs.tsv", PAIRS * 2), tmp_path / "ids", tmp_path / "gain.html"
    metrics = json.loads(output(capsys, "evaluate", run, "--data", data, "--memory", "--json", "--out", page).out)
    assert metrics["bleu_without_memory"] == task.evaluate(data)["bleu"]
    assert 0 < metrics["gain_low"] < metrics["bleu"] - metrics["bleu_without_memory"] < metrics["gain_high"]
    assert "By the number of corrections" in page.read_text()
    ids.write_text("".join(f"{line}\n" for line in range(2 * len(PAIRS))))
    assert task.evaluate(data, memory=True, documents=ids)["gain"] == 0


def test_the_gains_are_sacrebleus_and_their_spans_cover_every_line():
    references = [target for _, target in word_for_word(330, 0)]
    baseline, outputs = ([line.replace(word, "x") for line in references] for word in ("e", "rot"))
    metrics = post_editing_metrics(outputs, baseline, references, [0] * 330, "de")
    curve = metrics["gain_by_corrections"]
    assert [(span["from"], span["to"]) for span in curve] == [(0, 49), (50, 99), (100, 199), (200, 329)]
    for span in *curve, metrics | {"from": 0, "to": 329}:
        lines = slice(span["from"], span["to"] + 1)
        own, alone = (sacrebleu.corpus_bleu(one[lines], [references[lines]]).score for one in (outputs, baseline))
        assert span["gain_low"] < own - alone == pytest.approx(span["gain"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("translate --memory", "give --corrections"),
        ("translate --memory_file absent", "give --corrections"),
        ("translate --corrections absent", "absent"),
        ("translate --corrections ids --memory_file ids", "is an input"),
        ("translate --corrections ids --memory_file twelve", "no memory file"),
        ("evaluate --documents ids", "add --memory"),
        ("evaluate --documents ids --memory", "one id for each of the 12 pairs"),
        ("evaluate --documents twelve --memory_file new", "leave out its file"),
    ],
)
def test_mistakes_are_named(run, tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ids").write_text("a\nb\n")
    (tmp_path / "twelve").write_text("a\nb\n" * 6)
    command, *options = words.split()
    with pytest.raises(SystemExit, match="2"):
        main([command, str(run), *options])
    assert message in " ".join(capsys.readouterr().err.split())
