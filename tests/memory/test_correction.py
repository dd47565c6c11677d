"""The memory on made-up contexts, with no model beneath it."""

import math

import pytest
import torch

from pcformer.memory.correction import ErrorMemory
from pcformer.memory.entries import HORIZONS, STORED_PREDICTIONS, Contexts, recent_tokens
from pcformer.memory.evidence import KERNELS, NEIGHBOUR_KERNELS, SHARPNESSES, top_columns
from pcformer.memory.store import Observations
from pcformer.memory.trust import PRIOR, SHARE, Trust

WIDTH, VOCABULARY = 40, 200


def text(length, period=23, seed=0):
    """A text that repeats, read by a model that does not notice: its state shows the last token, and it guesses."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(VOCABULARY, (period,), generator=generator).repeat(length // period + 2)[: length + 1]
    vectors = torch.randn(VOCABULARY, WIDTH, generator=generator)[ids[:-1]]
    vectors += 0.3 * torch.randn(length, WIDTH, generator=generator)
    logits = 2 * torch.randn(length, VOCABULARY, generator=generator)
    return Contexts(vectors, recent_tokens(ids[:-1]), logits.log_softmax(-1)), ids[1:]


def observed(contexts, tokens, capacity=1000):
    memory = ErrorMemory(WIDTH, VOCABULARY, capacity)
    store = memory.start()
    return memory, store, memory.observe(contexts, tokens, store)


def test_it_learns_what_the_model_keeps_missing_and_says_from_where():
    _, _, scores = observed(*text(200))
    assert scores.gain[100:].mean() > 2
    assert (scores.sources[100:] % 23 == 0).all()
    assert (scores.sources[100:] > 0).all()


@pytest.mark.parametrize("capacity", [1000, 48])
def test_a_block_scores_as_a_distribution_does_token_by_token(capacity):
    contexts, tokens = text(150)
    memory, whole, scores = observed(contexts, tokens, capacity)
    store = memory.start()
    for position, token in enumerate(tokens):
        one = contexts.part(slice(position, position + 1))
        [corrected] = memory.correct(one, store)
        assert corrected.exp().sum().item() == pytest.approx(1, abs=1e-5)
        assert corrected[token].item() == pytest.approx((scores.gain - scores.surprisal)[position].item(), abs=1e-3)
        memory.observe(one, token[None], store)
        assert len(store.entries) < capacity
    assert store.entries.positions.tolist() == whole.entries.positions.tolist()


def test_a_full_memory_keeps_the_larger_errors():
    contexts, tokens = text(64)
    _, store, scores = observed(contexts, tokens, capacity=64)
    forgotten = sorted(set(range(64)) - set(store.entries.positions.tolist()))
    assert len(forgotten) == 8
    assert scores.surprisal[forgotten].max() < scores.surprisal.median()


def test_nothing_later_changes_a_score():
    (contexts, tokens), (other, other_tokens) = text(100), text(100, seed=1)
    changed = Contexts(*(torch.cat([own[:60], rest[60:]]) for own, rest in zip(contexts, other, strict=True)))
    scores = observed(changed, torch.cat([tokens[:60], other_tokens[60:]]))[2]
    torch.testing.assert_close(scores.gain[:60], observed(contexts, tokens)[2].gain[:60], atol=1e-4, rtol=0)


def test_rows_are_corrected_independently_and_leave_no_trace():
    contexts, tokens = text(90)
    memory, store, _ = observed(contexts.part(slice(80)), tokens[:80])
    together = memory.correct(contexts.part(slice(80, 90)), store)
    alone = [memory.correct(contexts.part(slice(row, row + 1)), store) for row in range(80, 90)]
    torch.testing.assert_close(together, torch.cat(alone), atol=1e-4, rtol=0)
    assert store.count == 80


def test_the_sums_are_those_of_a_plain_loop():
    contexts, tokens = text(50, period=7)
    store = ErrorMemory(WIDTH, VOCABULARY).start()
    store.write(Observations(contexts.part(slice(30)), tokens[:30]))
    evidence = store.write(Observations(contexts.part(slice(30, 50)), tokens[30:]))
    now, keys, predicted = 49, store.entries.keys, contexts.log_probabilities.exp()
    alike = torch.exp(SHARPNESSES[0] * (keys[:now] @ keys[now] - 1))
    kernels = {0: alike / alike.sum(), NEIGHBOUR_KERNELS: torch.exp(-torch.arange(now).flip(0) / HORIZONS[0])}
    real = evidence.log_probabilities[-1].isfinite()
    assert set(tokens.tolist()) <= set(evidence.tokens[-1][real].tolist())
    for word, features in zip(evidence.tokens[-1][real], evidence.token_features[-1][real], strict=True):
        for kernel, weights in kernels.items():
            came = expected = surprise = 0.0
            for earlier, weight in enumerate(weights.tolist()):
                probability = predicted[earlier, word].item()
                if tokens[earlier] == word:
                    came, surprise = came + weight, surprise - weight * math.log(probability)
                if tokens[earlier] == word or word in predicted[earlier].topk(STORED_PREDICTIONS).indices:
                    expected += weight * probability
            wanted = [math.log1p(came / 3e-3), math.log1p(expected / 3e-4), surprise / (came + 1e-2)]
            assert (5 * features[1 + kernel :: KERNELS]).tolist() == pytest.approx(wanted, abs=1e-3)


def test_the_worst_text_costs_no_more_than_the_bound():
    memory = ErrorMemory(WIDTH, VOCABULARY)
    store, (contexts, tokens), lost = memory.start(), text(120), 0.0
    for position in range(len(tokens)):
        one = contexts.part(slice(position, position + 1))
        worst = (memory.correct(one, store) - one.log_probabilities).argmin(1)
        lost -= memory.observe(one, worst, store).gain.item()
    assert 0 < lost <= -math.log(PRIOR[0]) - len(tokens) * math.log(1 - SHARE)
    assert -math.log(PRIOR[0]) / 1024 - math.log(1 - SHARE) < 0.005


def test_trust_returns_after_a_long_bad_stretch():
    trust, helpful = Trust(), torch.tensor([0.0, 0.5, 1.0, 0.5]).expand(20, -1)
    assert trust.update(-5 * helpful.repeat(100, 1))[-1] > -0.01
    assert trust.update(helpful)[-1] > 0.9


@pytest.mark.parametrize("columns", [5, 39, 40, 1003])
def test_the_fast_top_k_is_exact(columns):
    x = torch.randn(3, columns, generator=torch.Generator().manual_seed(0)).cumsum(1)
    values, index = top_columns(x, 5)
    assert values.sort(descending=True).values.equal(x.topk(5).values)
    assert x.gather(1, index).equal(values)
