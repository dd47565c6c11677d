from itertools import takewhile

import pytest
import torch
from hypothesis import given

from pcformer import Config, ModelConfig, PredictiveDecoderLayer
from pcformer.data.batches import Batch
from pcformer.decoding.sampling import Sampling, Stream, generate_ids, repeats, roll_out
from pcformer.tasks.model import TokenModel
from tests.support import model_configs, randomise


def random_model(config):
    model = randomise(TokenModel(Config(model=config), 11, PredictiveDecoderLayer))
    model.decoder.control_drift(config.drift)
    return model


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
    stream, starts = Stream(decoder, x[:, :11], lengths), [0, 0, 3]
    for _ in range(8):
        stream.step(x[torch.arange(3), lengths])
        lengths = lengths + 1
        for row, end in enumerate(lengths.tolist()):
            starts[row] += 4 * (end - starts[row] > 8)
            alone = decoder(x[[row], starts[row] : end]).hidden[0, -1]
            torch.testing.assert_close(stream.hidden[row], alone, atol=1e-5, rtol=1e-5)


@given(config=model_configs)
@torch.no_grad()
def test_greedy_generation_equals_an_uncached_loop(config):
    model, prompts = random_model(config), [[1], [2, 3, 4, 5]]
    generated = generate_ids(model.decoder, model.vocabulary, prompts, 5, Sampling(temperature=0))
    for prompt, continuation in zip(prompts, generated, strict=True):
        ids = torch.tensor([prompt + continuation])
        assert model.logits(Batch(ids, ids)).argmax(-1)[0, len(prompt) - 1 : -1].tolist() == continuation


def test_generation_ends_before_the_stop_token():
    model = random_model(Config().model)
    [free] = generate_ids(model.decoder, model.vocabulary, [[1]], 12, Sampling())
    [stopped] = generate_ids(model.decoder, model.vocabulary, [[1]], 12, Sampling(), lambda token: token == free[-1])
    assert stopped == free[: free.index(free[-1])]


def test_each_row_ends_at_its_own_stop_token():
    model, prompts = random_model(Config().model), [[1], [2, 3], [4]]
    free = generate_ids(model.decoder, model.vocabulary, prompts, 12, Sampling())
    ends = {free[0][1], free[1][5]}
    stopped = generate_ids(model.decoder, model.vocabulary, prompts, 12, Sampling(), ends.__contains__)
    assert stopped == [list(takewhile(lambda token: token not in ends, row)) for row in free]


@pytest.mark.parametrize("sampling", [Sampling(temperature=1e-50), Sampling(top_p=1e-50)])
def test_a_temperature_or_mass_below_the_range_of_floats_is_greedy(sampling):
    logits = torch.tensor([[0.0, 1, 3, 2], [0, 5, 3, 2]])
    assert sampling.choose(logits, sampling.generator(logits.device)).tolist() == [2, 1]


@torch.no_grad()
def test_a_rollout_that_injects_every_token_measures_the_true_text():
    model, truth = random_model(Config().model), torch.randint(11, (2, 60))
    [record] = roll_out(model.decoder, model.vocabulary, truth, 1, Sampling())
    [free] = roll_out(model.decoder, model.vocabulary, truth, None, Sampling())
    expected = model.decode(Batch(truth, truth)).squared_errors()[..., 32:].mean().item()
    assert record["free_energy"] == pytest.approx(expected, rel=1e-5) != free["free_energy"]


def test_a_repeat_is_a_run_of_four_tokens_seen_before():
    assert repeats([1, 2, 3, 4, 9, 1, 2, 3, 4, 9]) == [False] * 8 + [True] * 2


def test_a_compiled_decoder_writes_the_same_text():
    model = random_model(ModelConfig(width=16, layers=1, heads=2, context=16))
    arguments = model.decoder, model.vocabulary, [[1, 2, 3], [4, 5, 6]], 8, Sampling()
    expected = generate_ids(*arguments)
    torch.compiler.reset()
    model.decoder.compile(backend="aot_eager", fullgraph=True)
    assert generate_ids(*arguments) == expected
