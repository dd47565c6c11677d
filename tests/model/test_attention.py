import pytest
import torch

from pcformer.kernels.attention import MOST_KEYS_PER_CHANNEL, attend
from pcformer.model.decoder import causal_mask

ROWS, HEADS, KEYS, WIDTH = 2, 4, 7, 8
MASKS = {
    "causal": lambda: None,
    "padding": lambda: (torch.arange(KEYS) < torch.tensor([[3], [KEYS]]))[:, None, None],
    "ragged": lambda: causal_mask(torch.arange(KEYS).flip(0).expand(ROWS, -1), KEYS),
    "bias": lambda: torch.randn(1, HEADS, KEYS, KEYS).requires_grad_(),
}


@pytest.mark.parametrize(("kv_heads", "scale"), [(HEADS, None), (2, 0.5)])
@pytest.mark.parametrize(("kind", "length"), [*((kind, KEYS) for kind in MASKS), ("causal", 1), ("padding", 3)])
def test_products_in_bf16_give_what_torchs_kernel_does_in_float32(kind, length, kv_heads, scale):
    torch.manual_seed(0)
    shapes = (HEADS, length), (kv_heads, KEYS), (kv_heads, KEYS)
    inputs, mask = [torch.randn(ROWS, *shape, WIDTH).requires_grad_() for shape in shapes], MASKS[kind]()
    upstream, results = torch.randn(ROWS, length, HEADS, WIDTH), []
    for dtype in torch.bfloat16, torch.float32:
        mixed = attend(*(x.to(dtype) for x in inputs), mask, scale).float()
        results.append([mixed, *torch.autograd.grad(mixed, inputs + [mask] * (kind == "bias"), upstream)])
    torch.testing.assert_close(*results, atol=0.03, rtol=0.03)


@pytest.mark.parametrize(("beyond", "kept"), [(0, True), (1, False)])
def test_the_weights_of_a_long_context_are_not_kept(beyond, kept):
    length, sizes = MOST_KEYS_PER_CHANNEL * WIDTH + beyond, []
    x = torch.randn(1, 1, length, WIDTH, dtype=torch.bfloat16, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: sizes.append(saved.numel()), lambda saved: saved):
        attend(x, x, x, None)
    assert (max(sizes) >= length**2) == kept
