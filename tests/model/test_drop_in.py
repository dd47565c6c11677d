"""The drop-in layer, against torch's own layer and inside torch's containers."""

import copy

import pytest
import torch
from torch import nn

import pcformer
from pcformer import ModelConfig, TransformerDecoderLayer, UserError
from tests.support import randomise

ROWS, LENGTH, KEYS, WIDTH, HEADS = 3, 7, 5, 16, 2
CAUSAL = nn.Transformer.generate_square_subsequent_mask(LENGTH)


def build(**options):
    torch.manual_seed(0)
    layer = randomise(TransformerDecoderLayer(WIDTH, HEADS, 24, **{"batch_first": True} | options))
    return layer, torch.randn(ROWS, LENGTH, WIDTH), torch.randn(ROWS, KEYS, WIDTH)


@torch.no_grad()
def as_torch_layer(layer):
    """Silence the errors. The query p = head(norm(h)) is then one more linear map before torch's own."""
    ours, theirs = layer.layer, nn.TransformerDecoderLayer(WIDTH, HEADS, 24, batch_first=True, norm_first=True)
    predictor, cross = ours.error_path.predictor, ours.cross_attention
    ours.ffn.up_error.weight.zero_()
    ours.error_path.memory.gain.zero_()
    theirs.self_attn.in_proj_weight, theirs.self_attn.in_proj_bias = ours.attention.query_key_value.parameters()
    theirs.multihead_attn.in_proj_weight.copy_(
        torch.cat([cross.query.weight @ predictor.head.weight, cross.key_value.weight])
    )
    theirs.multihead_attn.in_proj_bias.copy_(torch.cat([cross.query(predictor.head.bias), cross.key_value.bias]))
    theirs.self_attn.out_proj, theirs.multihead_attn.out_proj = ours.attention.output, cross.output
    theirs.norm1, theirs.norm2, theirs.norm3 = ours.attention_norm, predictor.norm, ours.ffn_norm
    theirs.linear1, theirs.linear2 = ours.ffn.up, ours.ffn.down
    return theirs.eval()


@pytest.mark.parametrize("kind", ["bool", "float", "per head"])
def test_without_its_errors_it_is_torchs_layer_under_every_mask(kind):
    layer, x, memory = build()
    padding = torch.tensor([[0] * 7, [0, 0, 1, 0, 0, 1, 1], [0, 1, 1, 1, 0, 0, 0]]).bool()
    masks = {
        "tgt_mask": CAUSAL < 0,
        "tgt_key_padding_mask": padding,
        "memory_key_padding_mask": torch.arange(KEYS) >= torch.tensor([[5], [2], [4]]),
        "memory_mask": torch.rand((ROWS * HEADS,) * (kind == "per head") + (LENGTH, KEYS)) * torch.arange(KEYS) > 1.5,
    }
    if kind == "float":
        masks = {name: torch.where(mask, -1e9, 0) for name, mask in masks.items()}
        masks["memory_mask"] += torch.randn(LENGTH, KEYS)
    expected = as_torch_layer(layer)(x, memory, **masks)
    torch.testing.assert_close(layer(x, memory, **masks)[~padding], expected[~padding])


def test_it_is_the_one_implementation_in_every_layout():
    layer, x, _ = build()
    inner = pcformer.PredictiveDecoderLayer(layer.layer.config).eval()
    assert not inner.load_state_dict(layer.layer.state_dict(), strict=False).missing_keys
    expected, trace = inner(x)
    assert layer(x).equal(expected)
    assert pcformer.free_energy(layer).equal(pcformer.free_energy([trace]))
    torch.testing.assert_close(layer(x[1], None, CAUSAL), expected[1])
    torch.testing.assert_close(build(batch_first=False)[0](x.transpose(0, 1)), expected.transpose(0, 1))


def test_left_padding_reaches_neither_the_output_nor_the_free_energy():
    layer, x, memory = build()
    expected, energy = layer(x[:, 2:], memory), pcformer.free_energy(layer)
    padding = (torch.arange(LENGTH) < 2).expand(ROWS, -1)
    torch.testing.assert_close(layer(x, memory, tgt_key_padding_mask=padding)[:, 2:], expected)
    torch.testing.assert_close(pcformer.free_energy(layer), energy)


@pytest.mark.parametrize("batch_first", [False, True])
def test_it_trains_inside_torchs_transformer_and_can_be_copied(batch_first):
    decoder = nn.TransformerDecoder(TransformerDecoderLayer(WIDTH, HEADS, 24, 0.1, batch_first=batch_first), 2)
    encoder = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(WIDTH, HEADS, 24, batch_first=batch_first), 1, None, False
    )
    model = nn.Transformer(WIDTH, HEADS, custom_encoder=encoder, custom_decoder=decoder, batch_first=batch_first)
    source, target = (x if batch_first else x.transpose(0, 1) for x in build()[:0:-1])
    with pytest.raises(UserError, match="has had none"):
        pcformer.free_energy(model)
    output, energy = model(source, target, tgt_mask=CAUSAL), pcformer.free_energy(model)
    assert output.shape == target.shape
    torch.testing.assert_close(energy, sum(map(pcformer.free_energy, decoder.layers)) / 2)
    (output.square().mean() + energy).backward()
    assert all(parameter.grad.any() for name, parameter in decoder.named_parameters() if name.endswith("weight"))
    assert copy.deepcopy(model).decoder.layers[0].last_trace is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_it_runs_in_other_dtypes(dtype):
    layer, x, memory = build()
    expected, actual = layer(x, memory), layer.to(dtype)(x.to(dtype), memory.to(dtype))
    assert actual.dtype == dtype
    torch.testing.assert_close(actual.float(), expected, atol=0.15, rtol=0.05)


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ({"tgt_mask": torch.zeros(LENGTH, LENGTH)}, "must be the causal mask"),
        ({"tgt_mask": CAUSAL + CAUSAL.T.tril(-3)}, "must be the causal mask"),
        ({"tgt_mask": CAUSAL[:3, :3]}, "causal mask of 7"),
        ({"tgt_mask": CAUSAL + 0.5}, "no bias"),
        ({"tgt_key_padding_mask": torch.ones(ROWS, LENGTH, dtype=torch.long)}, "bool or float"),
        ({"memory_mask": torch.zeros(2, 2)}, "memory_mask has shape"),
        ({"tgt_key_padding_mask": torch.zeros(LENGTH, ROWS)}, r"has shape \(7, 3\)"),
        ({"memory_key_padding_mask": torch.zeros(KEYS, ROWS)}, r"has shape \(5, 3\)"),
        ({"memory_is_causal": True}, "needs memory_mask"),
    ],
)
def test_a_mask_that_it_cannot_honour_is_refused(masks, message):
    layer, x, memory = build()
    with pytest.raises(UserError, match=message):
        layer(x, memory, **masks)


def test_a_section_of_the_settings_may_be_a_dict():
    assert ModelConfig(predictive={"alpha": 0.5}).predictive.alphas == [0.5]
    with pytest.raises(UserError, match="Did you mean alpha"):
        ModelConfig(predictive={"alpah": 0.5})
