import pytest
import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from pcformer.kernels import cpu, cross_entropy
from pcformer.kernels.cross_entropy import summed_cross_entropy, token_losses
from pcformer.model.vocabulary import IGNORE


def problem():
    torch.manual_seed(0)
    hidden, weight = torch.randn(2, 300, 8, requires_grad=True), torch.randn(9000, 8, requires_grad=True)
    return hidden, weight, torch.randint(9000, (2, 300)).masked_fill(torch.rand(2, 300) < 0.2, IGNORE)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("hardware", ["mkl", "onednn", "gpu"])
def test_the_chunked_loss_equals_torchs_in_value_and_gradient(smoothing, compiled, hardware, monkeypatch):
    monkeypatch.setattr(cross_entropy, "_on_cpu", lambda _: hardware != "gpu")
    monkeypatch.setattr(cpu, "PREFERS_ONEDNN", hardware == "onednn")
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


@pytest.mark.parametrize("compiled", [False, True])
def test_a_frozen_output_layer_passes_the_same_gradient_on(compiled):
    torch.compiler.reset()
    hidden, weight, targets = problem()
    ours = torch.compile(summed_cross_entropy, backend="aot_eager", fullgraph=True, disable=not compiled)
    losses = ours(hidden, weight.detach(), targets), summed_cross_entropy(hidden, weight, targets)
    torch.testing.assert_close(*(torch.autograd.grad(loss, hidden) for loss in losses))


@pytest.mark.parametrize("frozen", [False, True])
def test_an_unwanted_weight_gradient_and_an_ignored_position_cost_no_matmul(frozen, monkeypatch):
    monkeypatch.setattr(cpu, "PREFERS_ONEDNN", True)  # The counter misses MKL's in-place matmul.
    hidden, weight, targets = problem()
    with FlopCounterMode(display=False) as counter:
        loss = summed_cross_entropy(hidden, weight.requires_grad_(not frozen), targets, training=frozen)
        loss.backward(inputs=[hidden])
    assert counter.get_total_flops() == 2 * (2 * int((targets != IGNORE).sum()) * weight.numel())


def test_the_weight_gradient_on_demand_is_that_of_training():
    hidden, weight, targets = problem()
    losses = (summed_cross_entropy(hidden, weight, targets, 0.1, training) / 7 for training in (False, True))
    torch.testing.assert_close(*(torch.autograd.grad(loss, [hidden, weight]) for loss in losses))


@pytest.mark.parametrize("with_gradients", [False, True])
def test_token_losses_equal_torchs(with_gradients):
    hidden, weight, targets = problem()
    expected = F.cross_entropy((hidden @ weight.T).mT, targets, reduction="none")
    with torch.set_grad_enabled(with_gradients):
        torch.testing.assert_close(token_losses(hidden, weight, targets), expected)
