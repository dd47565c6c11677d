"""The layer against its equations, written out position by position."""

import pytest
import torch
from torch.nn import functional as F

from pcformer.config import DriftConfig, ModelConfig, PredictiveConfig
from pcformer.model import Decoder, Errors, ForwardContext, PredictiveDecoderLayer, free_energy
from tests.support import randomise

WIDTH, LENGTH = 8, 12


def make(kind="predictive", **predictive):
    torch.manual_seed(0)
    config = ModelConfig(
        kind=kind, width=WIDTH, heads=2, layers=2, positions="none", predictive=PredictiveConfig(**predictive)
    )
    return randomise(PredictiveDecoderLayer(config, index=1)), torch.randn(1, LENGTH, WIDTH)


def by_the_equations(layer, x, drift):
    path, settings, zero = layer.error_path, layer.config.predictive, torch.zeros(WIDTH)
    ctx = ForwardContext(x, torch.arange(LENGTH)[None])
    states = (x + layer.attention(layer.attention_norm(x), ctx, None))[0]
    predictions, errors, memory, level, outputs, terms = [], [], zero, 0.0, [], []
    for t, h in enumerate(states):
        o = F.layer_norm(x[0, t], [WIDTH])
        p = {"shift": o, "observe": zero}.get(layer.config.kind)
        p = path.predictor.head(path.predictor.norm(h)) if p is None else p
        v = path.predictor.variance_head(path.predictor.norm(h)).clamp(-4, 4) if settings.precision else zero
        predictions.append((p, v))
        p, v = predictions[t - settings.horizon] if t >= settings.horizon else (zero, zero)
        errors.append(e := o - p)
        if t >= settings.horizon:
            terms.append((e**2 * torch.exp(-v) + v).mean())

        level = 0.9 * level + 0.1 * (e**2).mean()
        excess = level / path.drift.reference
        if t % (drift.reset_every or LENGTH) == 0 or excess > (drift.reset_above or 1e9):
            memory = zero
        memory = 0.9 * memory + 0.1 * e
        signal = e * torch.exp(-v / 2) * (1 + (drift.gain - 1) * (excess - 1).clamp(0, 1))
        joined = torch.cat([layer.ffn.up.weight, layer.ffn.up_error.weight], 1) @ torch.cat([layer.ffn_norm(h), signal])
        y = h + layer.ffn.down(F.gelu(joined)) + path.memory.gain * memory
        for age in range(min(t + 1, settings.working_memory)):
            y = y + path.working_memory.filter[-1 - age] * errors[t - age]
        outputs.append(y)
    return torch.stack(outputs)[None], torch.stack(terms).mean()


@pytest.mark.parametrize(
    ("settings", "drift"),
    [
        ({}, DriftConfig()),
        ({"kind": "shift"}, DriftConfig()),
        ({"kind": "observe"}, DriftConfig()),
        ({"horizon": 3, "precision": True, "working_memory": 3}, DriftConfig()),
        ({}, DriftConfig(gain=3, reset_every=5)),
        ({}, DriftConfig(reset_above=1.2)),
    ],
)
@torch.no_grad()
def test_the_layer_follows_its_equations(settings, drift):
    layer, x = make(**settings)
    layer.error_path.drift.reference.fill_(0.7)
    y, trace = layer(x, ForwardContext(x, torch.arange(LENGTH)[None], drift=drift))
    expected, energy = by_the_equations(layer, x, drift)
    torch.testing.assert_close(y, expected)
    if "kind" in settings:
        assert free_energy([trace]) == 0
    else:
        penalty = layer.error_path.predictor.head.weight.square().sum() / WIDTH
        torch.testing.assert_close(free_energy([trace], predictor_penalty=0.5), energy + 0.5 * penalty)


def test_a_plain_decoder_has_no_free_energy():
    assert free_energy(Decoder(ModelConfig(kind="plain"))(torch.zeros(1, 3, 96)).traces) == 0


def test_predicting_zero_scores_one():
    layer, x = make()
    torch.nn.init.zeros_(layer.error_path.predictor.head.weight)
    assert free_energy([layer(x)[1]]).item() == pytest.approx(1, abs=1e-3)


def test_free_energy_does_not_pull_on_the_observation_but_the_task_reaches_the_predictor():
    layer, x = make()
    y, trace = layer(x.requires_grad_())
    assert not torch.autograd.grad(free_energy([trace]), x, retain_graph=True)[0][0, -1].any()
    assert torch.autograd.grad(y.sum(), layer.error_path.predictor.head.weight)[0].any()


@torch.no_grad()
def test_window_heads_add_to_free_energy_in_training_only():
    layer, x = make(window=2)
    (y, trace), (trained_y, trained) = layer(x), layer.train()(x)
    h = x + layer.attention(layer.attention_norm(x), ForwardContext(x, torch.arange(LENGTH)[None]), None)
    predictor = layer.error_path.predictor
    two_ahead = (trace.observation[:, 2:] - predictor.window_heads[0](predictor.norm(h))[:, :-2]).square().mean(-1)
    torch.testing.assert_close((trained.energy() - trace.energy())[:, 2:], two_ahead)
    assert trained_y.equal(y)


def test_horizons_grow_with_depth():
    decoder = Decoder(ModelConfig(layers=4, predictive=PredictiveConfig(horizon=7)))
    assert [path.horizon for path in decoder.error_paths] == [1, 3, 5, 7]
    assert Decoder(ModelConfig(layers=1, predictive=PredictiveConfig(horizon=7))).predicted_horizons == [7]


@torch.no_grad()
def test_recall_looks_errors_up_by_the_cue_that_came_before_them():
    recall = make(memory="recall")[0].error_path.recall
    h, error = torch.randn(2, LENGTH, WIDTH)
    normed = recall.norm(h)
    cues, gates = F.layer_norm(recall.cue(normed).view(LENGTH, 2, 4), [4]), 2 * recall.gate(normed).sigmoid()
    expected = torch.zeros(LENGTH, 2, 4)
    for t in range(LENGTH):
        for head in range(2):
            query = recall.sharpness.view(2, 4)[head] * cues[t, head]
            scores = torch.tensor([0, *(query @ cues[s - 1, head] / 2 for s in range(1, t + 1))]).float()
            expected[t, head] = gates[t, head] * scores.softmax(0) @ error.view(LENGTH, 2, 4)[: t + 1, head]
    actual = recall(Errors(error[None], h[None]), ForwardContext(h[None], torch.arange(LENGTH)[None]), None)
    torch.testing.assert_close(actual[0], recall.output(expected.flatten(1)))
