from itertools import takewhile
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given

from pcformer import Config, ModelConfig, PredictiveDecoderLayer
from pcformer.config import PredictiveConfig
from pcformer.data.batches import Batch
from pcformer.data.tokenizer import SpecialTokens
from pcformer.decoding.rollout import repeats, roll_out
from pcformer.decoding.sampling import Sampling
from pcformer.decoding.session import Session, TextSession
from pcformer.tasks.measurement import Measurement
from pcformer.tasks.model import TokenModel
from tests.support import model_configs, randomise


def random_model(config):
    model = randomise(TokenModel(Config(model=config), 11, PredictiveDecoderLayer))
    model.decoder.control_drift(config.drift)
    return model


def session_of(model, ends=()):
    return TextSession(model.decoder, model.vocabulary, SimpleNamespace(stop_ids=ends, special=SpecialTokens()))


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(), [0.15, 0.5, 0.05, 0.3]),
        (Sampling(temperature=0), [0, 1, 0, 0]),
        (Sampling(temperature=1e-30), [0, 1, 0, 0]),
        (Sampling(temperature=0.5), [0.0616, 0.6849, 0.0068, 0.2466]),
        (Sampling(top_k=2), [0, 0.625, 0, 0.375]),
        (Sampling(top_p=0.85), [0.1579, 0.5263, 0, 0.3158]),
        (Sampling(top_p=0.01), [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_the_right_frequencies(sampling, expected):
    logits = torch.tensor([0.15, 0.5, 0.05, 0.3]).log().expand(20_000, 4)
    chosen = sampling.choose(logits, sampling.generator(logits.device))
    assert (chosen.bincount(minlength=4) / len(chosen)).tolist() == pytest.approx(expected, abs=0.01)


@given(config=model_configs)
@torch.no_grad()
def test_a_full_row_re_encodes_its_last_half_window_and_other_rows_do_not_notice(config):
    config.context = 8
    decoder, x, lengths = random_model(config).decoder, torch.randn(3, 24, config.width), torch.tensor([2, 7, 11])
    session, starts = Session(decoder), [0, 0, 3]
    session.prefill(x[:, :11], lengths)
    for _ in range(8):
        session.step(x[torch.arange(3), lengths])
        lengths = lengths + 1
        for row, end in enumerate(lengths.tolist()):
            starts[row] += 4 * (end - starts[row] > 8)
            alone = decoder(x[[row], starts[row] : end]).hidden[0, -1]
            torch.testing.assert_close(session.hidden[row], alone, atol=1e-5, rtol=1e-5)


@given(config=model_configs)
@torch.no_grad()
def test_greedy_generation_equals_an_uncached_loop(config):
    model, prompts = random_model(config), [[1], [2, 3, 4, 5]]
    generated = session_of(model).complete(prompts, 5, Sampling(temperature=0))
    for prompt, continuation in zip(prompts, generated, strict=True):
        ids = torch.tensor([prompt + continuation])
        assert model.logits(Batch(ids, ids)).argmax(-1)[0, len(prompt) - 1 : -1].tolist() == continuation


@given(config=model_configs)
def test_each_row_ends_at_its_own_stop_token_and_the_others_do_not_notice(config):
    config.context = 8
    model, prompts, greedy = random_model(config), [[1], [2, 3, 5, 7], [4]], Sampling(temperature=0)
    free = session_of(model).complete(prompts, 10, greedy)
    ends = {free[1][2]}
    stopped = session_of(model, ends).complete(prompts, 10, greedy)
    assert stopped == [list(takewhile(lambda token: token not in ends, row)) for row in free]


@pytest.mark.parametrize(
    ("ids", "outputs", "computed"), [("1234", 1, 1), ("1234", 2, 4), ("123", 1, 3), ("1934", 1, 4)]
)
@torch.no_grad()
def test_a_prefill_keeps_the_cache_only_if_it_continues_it(ids, outputs, computed):
    model, ids = random_model(Config().model), torch.tensor([[int(digit) for digit in ids]])
    (session := session_of(model)).prefill(torch.tensor([[1, 2, 3]]))
    session.prefill(ids, outputs=outputs)
    assert session.output.hidden.shape[1] == computed
    torch.testing.assert_close(session.logits(), model.logits(Batch(ids, ids))[:, -1], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("sampling", [Sampling(temperature=1e-50), Sampling(top_p=1e-50)])
def test_a_temperature_or_mass_below_the_range_of_floats_is_greedy(sampling):
    logits = torch.tensor([[0.0, 1, 3, 2], [0, 5, 3, 2]])
    assert sampling.choose(logits, sampling.generator(logits.device)).tolist() == [2, 1]


@pytest.mark.parametrize("precision", [False, True])
def test_a_rollout_that_injects_every_token_measures_the_true_text_as_evaluation_does(precision):
    model, truth = (
        random_model(ModelConfig(predictive=PredictiveConfig(precision=precision))),
        torch.randint(11, (2, 60)),
    )
    [record], [free] = (roll_out(session_of(model), truth, every, Sampling(), 0.1) for every in (1, None))
    (measurement := Measurement()).add(model, Batch(truth, truth.where(torch.arange(60) >= 32, -100)))
    for name in "free_energy", "prediction_error":
        assert record[name] == pytest.approx(measurement.metrics(0.1)[name], rel=1e-4) != free[name]


@pytest.mark.parametrize("kind", ["plain", "shift", "observe"])
def test_a_twins_rollout_has_no_free_energy(kind):
    [record] = roll_out(
        session_of(random_model(ModelConfig(kind=kind))), torch.randint(11, (2, 36)), 1, Sampling(), 0.1
    )
    assert record["free_energy"] is None
    assert "prediction_error" not in record


def test_a_repeat_is_a_run_of_four_tokens_seen_before():
    assert repeats([1, 2, 3, 4, 9, 1, 2, 3, 4, 9]) == [False] * 8 + [True] * 2


def test_a_compiled_decoder_writes_the_same_text():
    model = random_model(ModelConfig(width=16, layers=1, heads=2, context=16))
    arguments = [[1, 2, 3], [4, 5, 6]], 8, Sampling()
    expected = session_of(model).complete(*arguments)
    torch.compiler.reset()
    model.decoder.compile(backend="aot_eager", fullgraph=True)
    assert session_of(model).complete(*arguments) == expected
