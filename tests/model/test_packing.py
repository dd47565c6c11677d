import copy

import pytest
import torch
from torch.nn import functional as F

from pcformer import PredictiveDecoderLayer, UserError, load_config
from pcformer.data.batches import Batch
from pcformer.decoding.sampling import Sampling
from pcformer.decoding.session import TextSession
from pcformer.kernels.int8 import GROUP, Int8Linear
from pcformer.model import packing
from pcformer.model.packing import pack_for_decoding
from pcformer.tasks.model import TokenModel


@pytest.mark.parametrize("leading", [(), (1, 1), (2, 2), (5, 7), (0,)])
@pytest.mark.parametrize("outputs", [GROUP, 3 * GROUP + 5])
@torch.no_grad()
def test_an_int8_product_is_exact_for_its_rounded_weights(leading, outputs, monkeypatch):
    monkeypatch.setattr("pcformer.kernels.int8._UNPACKED_AT_ONCE", 1)
    torch.manual_seed(0)
    x, weight, bias = torch.randn(*leading, 48), torch.randn(outputs, 48), torch.randn(outputs)
    layer = Int8Linear(weight, bias)
    torch.testing.assert_close(layer(x), F.linear(x, layer.weight, bias), atol=1e-4, rtol=1e-4)
    half_a_step = (weight.amax(0) - weight.amin(0)) / 255 / 2
    assert 0 < ((layer.weight - weight).abs() / half_a_step).max() < 1.001


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(packing, "LEAST_INT8_WEIGHTS", 1)
    monkeypatch.setattr(packing, "LEAST_UNCACHED_WEIGHTS", 1)
    monkeypatch.setattr("pcformer.kernels.matmul.LEAST_WEIGHTS", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    torch.manual_seed(0)
    settings = {"model": {"layers": 2, "width": 32, "heads": 2, "context": 16, "tie_embeddings": False, "bias": True}}
    return TokenModel(load_config(overrides=settings), 150, PredictiveDecoderLayer).eval()


@pytest.mark.parametrize("prompts", [[[1, 2]], [[1, 2], [3]]])
def test_weights_stored_by_columns_generate_the_same(model, prompts):
    packed = copy.deepcopy(model)
    pack_for_decoding(packed)
    assert packed.vocabulary.output_weight.stride(0) == 1
    before, after = (TextSession(m.decoder, m.vocabulary).complete(prompts, 10, Sampling(0)) for m in (model, packed))
    assert before == after


@torch.no_grad()
def test_an_int8_model_is_scored_with_the_weights_that_it_decodes_with(model):
    batch = Batch(*torch.randint(150, (2, 3, 16)))
    exact = model.logits(batch)
    pack_for_decoding(model, int8=True)
    rounded = model.logits(batch)
    assert 0 < (rounded - exact).abs().max() < 0.02 * exact.abs().max()
    losses = model.vocabulary.token_losses(model.decode(batch).hidden, batch.targets)
    expected = F.cross_entropy(rounded.mT, batch.targets, reduction="none")
    torch.testing.assert_close(losses, expected)
    assert not any(isinstance(part, torch.nn.Linear) for part in model.modules())


def test_int8_is_refused_on_another_device(model):
    with pytest.raises(UserError, match="--device cpu"):
        pack_for_decoding(model.to("meta"), int8=True)
