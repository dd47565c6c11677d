from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pcformer.config import ModelConfig
from pcformer.model import Decoder, Encoder
from pcformer.model.decoder import count_parameters
from pcformer.model.vocabulary import Vocabulary
from tests.support import model_configs, randomise

LENGTH = 40
cases = given(config=model_configs, cross=st.booleans())
many = settings(max_examples=60)


def build(config, cross, rows=3):
    """A random decoder, an input, and the source of given rows."""
    torch.manual_seed(0)
    decoder = randomise(Decoder(config, cross_attention=cross, vocabulary=randomise(Vocabulary(config, 9))))
    decoder.control_drift(config.drift)
    encoder = randomise(Encoder(config))
    source, lengths = torch.randn(rows, 7, config.width), torch.tensor([7, 2, 5])[:rows]
    return decoder, torch.randn(rows, LENGTH, config.width), lambda r: encoder(source[r], lengths[r]) if cross else None


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)


@many
@cases
@torch.no_grad()
def test_a_later_token_never_changes_an_earlier_output(config, cross):
    decoder, x, source = build(config, cross)
    before = decoder(x, source=source([0, 1, 2]))
    for cut in 1, 9, 33:
        changed = torch.cat([x[:, :cut], torch.randn_like(x[:, cut:])], 1)
        after = decoder(changed, source=source([0, 1, 2]))
        assert after.hidden[:, :cut].equal(before.hidden[:, :cut])
        assert after.squared_errors()[..., :cut].equal(before.squared_errors()[..., :cut])
        assert not after.hidden[:, cut].allclose(before.hidden[:, cut])


@many
@cases
@torch.no_grad()
def test_padding_changes_nothing(config, cross):
    decoder, x, source = build(config, cross)
    decoder.train()  # so that the window's heads count too
    lengths = [LENGTH, 1, 13]
    together = decoder(x, torch.tensor(lengths), source=source([0, 1, 2]))
    alone = [decoder(x[[row], :length], source=source([row])) for row, length in enumerate(lengths)]
    for row, length in enumerate(lengths):
        assert_same(together.hidden[row, :length], alone[row].hidden[0])
    assert_same(together.free_energy().sums, sum(output.free_energy().sums for output in alone))
    assert_same(together.free_energy().counts, sum(output.free_energy().counts for output in alone))


@many
@cases
@torch.no_grad()
def test_cached_decoding_equals_the_parallel_pass(config, cross):
    decoder, x, source = build(config, cross)
    parallel = decoder(x, source=source([0, 1, 2]))
    state = decoder.start(3, source([0, 1, 2]))
    steps = [decoder(part, state=state) for part in x.split([4, 1, 1, 9, *[1] * 25], 1)]
    assert_same(torch.cat([step.hidden for step in steps], 1), parallel.hidden)
    assert_same(torch.cat([step.squared_errors() for step in steps], -1), parallel.squared_errors())


@settings(max_examples=20)
@cases
def test_training_through_a_state_has_the_free_energy_and_gradients_of_one_pass(config, cross):
    decoder, x, source = build(config, cross)
    decoder, x, state = decoder.train(), x.requires_grad_(), decoder.start(3, source([0, 1, 2]), LENGTH)
    whole = decoder(x, source=source([0, 1, 2]))
    parts = [decoder(part, state=state) for part in x.split([11, 1, LENGTH - 12], 1)]
    torch.testing.assert_close(sum(part.free_energy().sums for part in parts), whole.free_energy().sums)

    def gradient(outputs):
        return torch.autograd.grad(sum(one.hidden[..., 0].sum() + one.free_energy().sums.sum() for one in outputs), x)

    torch.testing.assert_close(gradient(parts), gradient([whole]), atol=1e-3, rtol=1e-3)
    state = decoder.start(3, source([0, 1, 2]))
    decoder(x[:, :5], state=state)
    state.detach()
    (late,) = gradient([decoder(x[:, 5:], state=state)])
    assert late[:, 5:].any()
    assert not late[:, :5].any()


@settings(max_examples=20)
@given(config=model_configs)
@torch.no_grad()
def test_a_layer_on_its_own_continues_from_its_state(config):
    decoder, x, _ = build(config, cross=False)
    layer = decoder.layers[-1]
    state = layer.start()
    if config.positions == "relative":
        with pytest.raises(ValueError, match="needs the ctx"):
            layer(x)
        return
    assert_same(torch.cat([layer(part, state=state)[0] for part in x.split([4, 1, 9, 26], 1)], 1), layer(x)[0])

    padded = decoder.start(3)
    decoder(x[:, :4], torch.tensor([4, 2, 1]), padded)
    with pytest.raises(ValueError, match="needs the ctx"):
        layer(x[:, 4:5], state=padded.layers[-1])


@torch.no_grad()
def test_the_moving_average_outlives_a_window():
    decoder, x, _ = build(ModelConfig(width=8, heads=2, layers=1), cross=False)
    first = decoder.start(3)
    errors = [decoder(x[:, :20], state=first).traces[0].error]
    trace = decoder(x[:, 20:], state=decoder.start(3, after=first)).traces[0]
    average = torch.zeros(3, 8)
    for error in torch.cat([*errors, trace.error], 1).unbind(1):
        average = 0.9 * average + 0.1 * error
    assert_same(trace.correction[:, -1], decoder.error_paths[0].memory.gain * average)


@pytest.fixture
def _empty_tensors_hold_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@many
@pytest.mark.usefixtures("_empty_tensors_hold_nan")
@given(config=model_configs, cross=st.booleans(), room=st.sampled_from([0, 12, LENGTH]))
@torch.no_grad()
def test_unequal_turns_and_reordered_rows_equal_the_parallel_pass(config, cross, room):
    decoder, x, source = build(config, cross)
    parallel = decoder(x, source=source([0, 1, 2])).hidden
    state, rows, seen = decoder.start(3, source([0, 1, 2]), room), torch.arange(3), torch.zeros(3, dtype=torch.long)
    turns = (
        ([2, 11, 5], [0, 1, 2]),
        ([7, 0, 1], [2, 0, 0, 1]),
        ([1, 3, 2, 3], [0, 2, 1, 3]),
        (None, [1, 0]),
        (None, [0]),
    )
    for lengths, order in turns:
        counts = torch.ones_like(seen) if lengths is None else torch.tensor(lengths)
        positions = seen[:, None] + torch.arange(int(counts.max()))
        real = positions < (seen + counts)[:, None]
        inputs = torch.where(real[..., None], x[rows[:, None], positions], 9.0)
        hidden = decoder(inputs, None if lengths is None else counts, state).hidden
        assert_same(hidden[real], parallel[rows[:, None], positions][real])
        state.select(torch.tensor(order))
        rows, seen = rows[order], (seen + counts)[order]


@given(config=model_configs)
@torch.no_grad()
def test_the_encoder_ignores_padding_and_looks_both_ways(config):
    encoder, x = randomise(Encoder(config)), torch.randn(2, 9, config.width)
    together = encoder(x, torch.tensor([9, 4])).states
    assert_same(together[1, :4], encoder(x[1:, :4], torch.tensor([4])).states[0])
    assert not together[0, 0].allclose(encoder(x[:1, :4], torch.tensor([4])).states[0, 0])


@pytest.mark.parametrize("kind", ["plain", "shift", "observe", "strong"])
@pytest.mark.parametrize("cross", [False, True])
@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
def test_twins_match_the_predictive_parameter_count(kind, cross, activation):
    def parameters(kind):
        config = ModelConfig(kind=kind, width=128, heads=4, layers=1, activation=activation)
        return count_parameters(Decoder(config, cross_attention=cross))

    assert parameters(kind) == pytest.approx(parameters("predictive"), rel=0.008)


def test_an_explicit_ffn_width_is_not_widened():
    assert Decoder(ModelConfig(kind="plain", ffn_width=100)).layers[0].ffn.down.in_features == 100


def test_learned_positions_refuse_a_longer_sequence():
    with pytest.raises(ValueError, match="9 positions exceed the 8"):
        Decoder(ModelConfig(positions="learned", context=8))(torch.zeros(1, 9, 96))


@settings(max_examples=15)
@cases
def test_a_block_reaches_other_blocks_through_its_arguments_alone(config, cross):
    decoder, x, source = build(replace(config, layers=3), cross)
    source = source([0, 1, 2])
    states = {"embedding": x} | ({"source": source.states.detach()} if cross else {})
    for block, layer in zip(
        decoder.blocks(decoder.context(x, source_mask=source and source.mask)), decoder.layers, strict=True
    ):
        decoder.zero_grad()
        outputs, _ = block(states)
        sum(output.square().sum() for output in outputs.values()).backward()
        reached = [other for other in decoder.layers if any(p.grad is not None for p in other.parameters())]
        assert reached == [layer]
        states |= {name: output.detach() for name, output in outputs.items()}
    assert_same(states["hidden"], decoder(x, source=source).hidden)


@pytest.mark.parametrize("every", [7, 25, 1000])
@torch.no_grad()
def test_the_memory_is_reset_by_the_position_in_the_document_and_not_in_the_window(every):
    config = ModelConfig(width=8, heads=2, layers=1, context=10, carry=4, drift={"reset_every": every})
    decoder, x, _ = build(config, cross=False)
    [trace], average = decoder.in_windows(x).traces, 0
    for t, error in enumerate(trace.error.unbind(1)):
        average = (0.9 * average if t % every else 0) + 0.1 * error
        assert_same(trace.correction[:, t], decoder.error_paths[0].memory.gain * average)
