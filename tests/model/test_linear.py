import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pcformer.model.linear import linear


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
