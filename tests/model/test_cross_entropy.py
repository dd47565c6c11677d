import pytest
import torch
from torch.nn import functional as F

from pcformer.model import processor, vocabulary
from pcformer.model.vocabulary import IGNORE, summed_cross_entropy, token_losses


def problem():
    torch.manual_seed(0)
    hidden, weight = torch.randn(2, 300, 8, requires_grad=True), torch.randn(9000, 8, requires_grad=True)
    return hidden, weight, torch.randint(9000, (2, 300)).masked_fill(torch.rand(2, 300) < 0.2, IGNORE)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("hardware", ["mkl", "onednn", "gpu"])
def test_the_chunked_loss_equals_torchs_in_value_and_gradient(smoothing, compiled, hardware, monkeypatch):
    monkeypatch.setattr(vocabulary, "_on_a_processor", lambda _: hardware != "gpu")
    monkeypatch.setattr(processor, "PREFERS_ONEDNN", hardware == "onednn")
    torch.compiler.reset()
    hidden, weight, targets = problem()
    ours = (
        torch.compile(summed_cross_entropy, backend="aot_eager", fullgraph=True) if compiled else summed_cross_entropy
    )
    actual = ours(hidden, weight, targets, smoothing) / 7
    expected = F.cross_entropy((hidden @ weight.T).mT.double(), targets, reduction="sum", label_smoothing=smoothing) / 7
    torch.testing.assert_close(actual, expected.float())
    gradients = (torch.autograd.grad(loss, [hidden, weight]) for loss in (actual, expected))
    torch.testing.assert_close(*gradients, atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize("with_gradients", [False, True])
def test_token_losses_equal_torchs(with_gradients):
    hidden, weight, targets = problem()
    expected = F.cross_entropy((hidden @ weight.T).mT, targets, reduction="none")
    with torch.set_grad_enabled(with_gradients):
        torch.testing.assert_close(token_losses(hidden, weight, targets), expected)
