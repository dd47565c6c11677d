import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pcformer.kernels import cpu
from pcformer.kernels.matmul import linear, matmul


@pytest.fixture(autouse=True)
def _two_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)


@given(
    leading=st.sampled_from([(), (1,), (5,), (3, 2), (0, 2), (257,)]),
    outputs=st.sampled_from([64, 65, 128, 200]),
    with_bias=st.booleans(),
)
@torch.no_grad()
def test_few_rows_give_the_ordinary_product(leading, outputs, with_bias):
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(*shape).double() for shape in [(*leading, 1024), (outputs, 1024), (outputs,)])
    expected = torch.einsum("...i,oi->...o", x, weight) + with_bias * bias
    torch.testing.assert_close(linear(x, weight, bias if with_bias else None), expected)


def test_only_decoding_is_done_in_blocks():
    def operators(rows):
        with torch.profiler.profile() as profile:
            linear(torch.zeros(rows, 1, 256), torch.zeros(256, 256))
        return {event.name for event in profile.events()}

    assert "aten::bmm" not in operators(4)
    with torch.no_grad():
        assert "aten::bmm" in operators(4)
        assert "aten::bmm" not in operators(1000)


@pytest.fixture
def onednn(monkeypatch):
    """As on an AMD CPU with AVX-512, and for matmuls of any size."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(cpu, "PREFERS_ONEDNN", True)
    monkeypatch.setattr("pcformer.kernels.matmul.LEAST_MULTIPLICATIONS", 1)


@pytest.mark.parametrize("outputs", [5, 40])
@pytest.mark.parametrize("compiled", [False, True])
def test_onednn_gives_torchs_product_and_gradients(onednn, outputs, compiled):
    torch.manual_seed(0)
    factors = [torch.randn(*shape, requires_grad=True) for shape in [(3, 7, 16), (outputs, 16), (outputs,)]]
    ours = torch.compile(linear, backend="aot_eager", fullgraph=True) if compiled else linear
    results = []
    for function in ours, torch.nn.functional.linear:
        y = function(*factors)
        results.append([y, *torch.autograd.grad(y.sin().sum(), factors)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_onednn_does_the_forward_and_both_backward_products(onednn):
    x, weight = torch.ones(4, 8, requires_grad=True), torch.ones(6, 8, requires_grad=True)
    with torch.profiler.profile() as profile:
        linear(x, weight).sum().backward()
    names = [event.name for event in profile.events()]
    assert (names.count("mkldnn::_linear_pointwise"), names.count("aten::mm")) == (3, 0)


def test_onednn_has_second_derivatives_and_multiplies_stacks(onednn):
    torch.manual_seed(0)
    x, weight = torch.randn(4, 8, requires_grad=True), torch.randn(6, 8, requires_grad=True)
    curvatures = []
    for function in linear, torch.nn.functional.linear:
        (slope,) = torch.autograd.grad(function(x, weight).sin().sum(), x, create_graph=True)
        curvatures.append(torch.autograd.grad(slope.square().sum(), weight))
    torch.testing.assert_close(*curvatures, atol=1e-4, rtol=1e-4)
    stack = torch.randn(3, 5, 9)
    torch.testing.assert_close(matmul(stack, stack.mT), stack @ stack.mT)
