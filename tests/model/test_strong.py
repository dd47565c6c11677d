"""The strong twin against its equations, written out position by position."""

import torch
from torch.nn import functional as F

from pcformer.config import ModelConfig
from pcformer.model import Decoder, ForwardContext
from tests.support import randomise

CONFIG = ModelConfig(kind="strong", width=8, heads=2, layers=3, positions="none", qk_norm=False)


def convolved(convolution, rows):
    return [
        row + sum(tap * rows[t - age] for age, tap in enumerate(convolution.taps) if age <= t)
        for t, row in enumerate(rows)
    ]


@torch.no_grad()
def test_the_strong_twin_follows_its_equations():
    decoder, x = randomise(Decoder(CONFIG)), torch.randn(1, 7, 8)
    stream, first_values = x[0], None
    for layer in decoder.layers:
        attention, normed = layer.attention, layer.attention_norm(stream)
        projected = attention.query_key_value(torch.stack(convolved(attention.convolution, normed)))
        keys, values = torch.stack(convolved(attention.shift, projected[:, 8:])).chunk(2, -1)
        if first_values is None:
            first_values = values
        else:
            values = (1 - attention.value_residual) * values + attention.value_residual * first_values
        values, mixed = values + attention.value_embedding * F.layer_norm(x[0], [8]), torch.zeros(7, 8)
        for t in range(7):
            for head, part in enumerate([slice(0, 4), slice(4, 8)]):
                weights = (keys[: t + 1, part] @ projected[t, part] / 2).softmax(0)
                mixed[t, part] = 2 * attention.gate(normed[t])[head].sigmoid() * weights @ values[: t + 1, part]
        stream = stream + attention.output(mixed)
        hidden = layer.ffn.up(torch.stack(convolved(layer.ffn_convolution, layer.ffn_norm(stream))))
        stream = stream + layer.ffn.down(F.gelu(hidden))
    torch.testing.assert_close(decoder(x).hidden[0], decoder.norm(stream))


def test_the_value_residual_survives_activation_checkpointing():
    decoder, x, gradients = randomise(Decoder(CONFIG)).train(), torch.randn(2, 7, 8), []
    for decoder.recompute_layers in False, True:
        gradients.append(torch.autograd.grad(decoder(x).hidden[..., 0].sum(), list(decoder.parameters())))
    torch.testing.assert_close(*gradients)


@torch.no_grad()
def test_an_untrained_first_head_attends_to_what_followed_the_same_token():
    torch.manual_seed(0)
    layer = Decoder(ModelConfig(kind="strong", width=64, heads=2, layers=1, positions="none")).layers[0]
    x = torch.randn(1, 10, 64).repeat(1, 2, 1)
    queries, keys, _ = layer.attention.project(x, ForwardContext(x, torch.arange(20)[None]))
    assert (queries[0, 0, 10:] @ keys[0, 0, :11].T).argmax(1).tolist() == list(range(1, 11))
