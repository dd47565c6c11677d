import math
from itertools import product

import pytest
import torch
from hypothesis import given, settings

from pcformer.config import Config, ModelConfig
from pcformer.data.batches import pad_rows
from pcformer.data.translation import pair_batch
from pcformer.decoding.beam import BeamSettings, _log_softmax_topk, beam_search
from pcformer.errors import UserError
from pcformer.model import PredictiveDecoderLayer
from pcformer.tasks.translation_model import TranslationModel
from tests.support import model_configs, randomise

END = 1
SOURCES = [[2, 3, 1], [3, 0, 0, 2, 3, 2, 1], [0, 1], [2, 2, 0, 3, 1]]
SMALL = ModelConfig(width=16, layers=2, heads=2, context=16, tie_embeddings=False)


def model_of(config=SMALL, vocab_size=6, seed=0):
    return randomise(TranslationModel(Config(model=config), vocab_size, PredictiveDecoderLayer), seed).double()


def search(model, sources, limits, beam, penalty=0.6):
    source = model.encode(*pad_rows(sources))
    return beam_search(model.decoder, model.vocabulary, source, torch.tensor(limits), END, BeamSettings(beam, penalty))


@torch.no_grad()
def next_log_probabilities(model, source, prefixes):
    """From the parallel pass, with no decoding state."""
    batch = pair_batch([(source, [*prefix, END]) for prefix in prefixes], END, context=99)
    return model.logits(batch)[:, -1].log_softmax(-1).tolist()


def score(total, tokens, penalty):
    return total / ((5 + len(tokens)) / 6) ** penalty


def without_end(tokens):
    return [token for token in tokens if token != END]


def plain_beam_search(model, source, limit, beam, penalty):
    """One sentence, and no hypothesis is given up early."""
    live, ended = [(0.0, ())], []
    while live:
        rows = next_log_probabilities(model, source, [tokens for _, tokens in live])
        grown = [
            (total + value, (*tokens, token))
            for (total, tokens), row in zip(live, rows, strict=True)
            for token, value in enumerate(row)
        ]
        kept = sorted(grown, reverse=True)[:beam]
        live = [(total, tokens) for total, tokens in kept if tokens[-1] != END and len(tokens) < limit]
        ended += [one for one in kept if one not in live]
    return without_end(max(ended, key=lambda one: score(*one, penalty))[1])


@pytest.mark.parametrize("seed", range(3))
def test_beam_one_is_greedy_whatever_the_penalty(seed):
    model, expected = model_of(seed=seed), []
    for source in SOURCES:
        tokens = []
        while len(tokens) < 6 and END not in tokens:
            [row] = next_log_probabilities(model, source, [tokens])
            tokens.append(row.index(max(row)))
        expected.append(without_end(tokens))
    assert search(model, SOURCES, [6] * 4, beam=1, penalty=3) == expected


def test_a_wide_beam_is_exhaustive_search():
    model, limit, lengths = model_of(vocab_size=4, seed=1), 4, set()
    totals = [{(): 0.0} for _ in SOURCES]
    for (source, total), length in product(zip(SOURCES, totals, strict=True), range(limit)):
        prefixes = list(product([0, 2, 3], repeat=length))
        for prefix, row in zip(prefixes, next_log_probabilities(model, source, prefixes), strict=True):
            total |= {(*prefix, token): total[prefix] + value for token, value in enumerate(row)}
    for penalty in 0, 0.6, 2, 5:
        ended = [{ids: value for ids, value in total.items() if END in ids or len(ids) == limit} for total in totals]
        expected = [without_end(max(each, key=lambda ids: score(each[ids], ids, penalty))) for each in ended]
        assert search(model, SOURCES, [limit] * 4, beam=4**limit, penalty=penalty) == expected
        lengths |= set(map(len, expected))
    assert len(lengths) > 1, "the penalty has to matter for this test to mean anything"


@settings(max_examples=12)
@given(model_configs)
def test_a_batch_equals_a_plain_search_of_each_sentence_alone(config):
    model, limits = model_of(config), [7, 3, 5]
    expected = [plain_beam_search(model, *pair, beam=3, penalty=2) for pair in zip(SOURCES, limits, strict=False)]
    assert search(model, SOURCES[:3], limits, beam=3, penalty=2) == expected


def test_finished_sentences_leave_the_batch():
    model, rows = model_of(), []
    model.decoder.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    search(model, SOURCES, [1, 2, 2, 6], beam=3, penalty=5)
    assert rows[0] == 4
    assert 3 < rows[1] <= 9
    assert 0 < max(rows[2:]) <= 3


@pytest.mark.parametrize(("beam", "penalty"), [(0, 0.6), (10**6, 0.6), (4, -1), (4, math.nan), (4, 1e9)])
def test_impossible_settings_are_refused(beam, penalty):
    with pytest.raises(UserError, match="must be from"):
        BeamSettings(beam, penalty)


@pytest.mark.parametrize(("vocabulary", "count"), [(3, 3), (17, 4), (40, 40), (1000, 4), (1024, 70)])
def test_the_log_softmax_topk_tokens_are_those_of_a_plain_top_k(vocabulary, count):
    logits = 5 * torch.randn(6, vocabulary, generator=torch.Generator().manual_seed(0))
    expected = logits.log_softmax(-1).topk(count)
    torch.testing.assert_close(_log_softmax_topk(logits, count), tuple(expected))
