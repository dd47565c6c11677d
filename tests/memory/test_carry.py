"""A layer's own memory, carried through consecutive windows."""

import pytest
import torch

import pcformer
from pcformer.config import ModelConfig
from pcformer.model import Decoder
from tests.support import randomise, tiny_config


def test_without_attention_the_windows_amount_to_one_long_pass():
    decoder = randomise(Decoder(ModelConfig(width=16, layers=2, heads=2, context=8, carry=3)))
    for layer in decoder.layers:
        layer.attention.output.weight.data.zero_()
    x, lengths = torch.randn(2, 21, 16, generator=torch.Generator().manual_seed(0)), torch.tensor([21, 7])
    carried, whole = decoder.in_windows(x, lengths), decoder(x, lengths)
    torch.testing.assert_close(carried.hidden[0], whole.hidden[0])
    torch.testing.assert_close(carried.hidden[1, :7], whole.hidden[1, :7])
    torch.testing.assert_close(carried.free_energy(), whole.free_energy())


def test_a_window_feels_the_one_before_but_sends_it_no_gradient():
    decoder = randomise(Decoder(ModelConfig(width=16, layers=2, heads=2, context=8, carry=2)))
    x = torch.randn(1, 16, 16, generator=torch.Generator().manual_seed(0), requires_grad=True)
    second = decoder.in_windows(x).hidden[:, 8:]
    assert not torch.allclose(second, decoder(x[:, 8:]).hidden, atol=1e-3)
    [gradient] = torch.autograd.grad(second[..., 0].sum(), x)
    assert gradient[0].any(1).tolist() == [False] * 8 + [True] * 8


def test_a_run_trains_and_is_evaluated_with_it(tmp_path, capsys):
    config = tiny_config(tmp_path, {"model.carry": 4, "train.lr": 0.05})
    pcformer.fit(config)
    task = pcformer.load(config.out)
    carried, afresh = task.evaluate(), pcformer.load(config.out, overrides={"model.carry": 1}).evaluate()
    assert carried["tokens"] == afresh["tokens"]
    assert carried["loss"] != pytest.approx(afresh["loss"], abs=1e-5)
    assert task.evaluate(stride=16)["loss"] == pytest.approx(afresh["loss"])
    assert "model.carry has no effect" in capsys.readouterr().err
