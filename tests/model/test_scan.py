import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from pcformer.model.recurrence import decay_scan


def plain_loop(inputs, decay, memory):
    decay = decay.repeat_interleave(inputs.shape[-1] // decay.shape[-1], -1).expand_as(inputs)
    outputs = []
    for value, factor in zip(inputs.split(1, 1), decay.split(1, 1), strict=True):
        memory = factor * memory + value
        outputs.append(memory)
    return torch.cat(outputs, 1)


@pytest.mark.parametrize("length", [1, 2, 31, 32, 33, 1025, 8192])
@pytest.mark.parametrize("varying", [False, True])
def test_the_scan_equals_a_plain_loop_in_value_and_gradient(length, varying):
    torch.manual_seed(length)
    inputs, initial = torch.randn(2, length, 8, requires_grad=True), torch.randn(2, 1, 8, requires_grad=True)
    decay = torch.tensor([0.0, 0.1, 0.9, 0.999]).view(1, 1, 4)
    if varying:
        decay = decay * (torch.rand(2, length, 1) > 0.01)
    weights = torch.randn(2, length, 8)

    def value_and_gradients(memory):
        return memory.float(), *torch.autograd.grad((memory * weights).sum(), [inputs, initial])

    expected = value_and_gradients(plain_loop(inputs.double(), decay.double(), initial.double()))
    actual = value_and_gradients(decay_scan(inputs, decay.log(), initial))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_the_scan_stays_in_float32_under_autocast():
    inputs, log_decay = torch.randn(1, 100, 4), torch.tensor([[[0.9]]]).log()
    with torch.autocast("cpu", torch.bfloat16):
        mixed = decay_scan(inputs, log_decay)
    assert mixed.equal(decay_scan(inputs, log_decay))


def test_the_work_grows_linearly():
    def flops(length):
        with FlopCounterMode(display=False) as counter:
            decay_scan(torch.zeros(1, length, 16), torch.zeros(1, 1, 1))
        return counter.get_total_flops()

    assert flops(10240) < 10.5 * flops(1024)
