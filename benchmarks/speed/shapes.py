"""The shapes under test, as our settings and as the peers' models."""

import timeit
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pcformer.gpu_check.speed import AS_GPT2, GPT2_SMALL, PeerLoss, Shape, transformers_model
from pcformer.kernels.matmul import matmul
from pcformer.training.hardware import peak_flops
from pcformer.training.precision import has_bf16

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PRECISIONS = ["bf16", "float32"] if has_bf16(DEVICE) else ["float32"]
"""Those that the device has, the fastest first."""
MODES = "eager", "compiled"

OURS: dict[str, dict[str, Any]] = {
    "as gpt2": AS_GPT2 | {"model.bias": False},
    "standard": {"model.kind": "plain"},
    "plain twin": {"model.kind": "plain", "model.ffn_width": None},
    "predictive": {"model.kind": "predictive", "model.ffn_width": None},
}
PEERS = ["transformers gpt2", "transformers llama", "litgpt"]


SHAPES = {
    "tiny": Shape(layers=1, width=32, heads=2, context=160, vocab_size=2048, rows=2),
    "demo": Shape(layers=3, width=96, heads=3, context=128, vocab_size=2048, rows=16),
    "narrow": Shape(layers=4, width=128, heads=4, context=128, vocab_size=2048, rows=8),
    "small": Shape(layers=4, width=256, heads=4, context=256, vocab_size=8192, rows=16),
    "small-batch": Shape(layers=4, width=256, heads=4, context=256, vocab_size=8192, rows=4),
    "small-32k": Shape(layers=4, width=256, heads=4, context=256, vocab_size=32768, rows=16),
    "gpt2-cpu": Shape(layers=12, width=768, heads=12, context=1024, vocab_size=32768, rows=1),
    "gpt2": GPT2_SMALL,
}


def autocast(precision: str) -> torch.autocast:
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=precision == "bf16")


def peak_rate(size: int = 2048) -> float:
    """FLOP/s: a known GPU's from its data sheet, and otherwise the best of a large matmul at the fastest precision."""
    matrix = torch.randn(size, size, dtype=torch.bfloat16 if "bf16" in PRECISIONS else torch.float32, device=DEVICE)
    multiply = partial(matmul, matrix, matrix.T)
    return peak_flops(DEVICE) or 2 * size**3 / min(timeit.repeat(lambda: multiply()[0, 0].item(), number=1, repeat=10))


def peer_model(peer: str, shape: Shape) -> Any:
    """With tied embeddings, no dropout, fused attention, and each library's cheapest equivalent activation."""
    if peer == "litgpt":
        import litgpt

        sizes = {"n_layer": shape.layers, "n_embd": shape.width, "n_head": shape.heads, "block_size": shape.context}
        options = {"bias": False, "rotary_percentage": 1.0, "parallel_residual": False}
        model = litgpt.GPT(litgpt.Config(padded_vocab_size=shape.vocab_size, **sizes, **options))
        model.apply(model._init_weights)
        model.lm_head.weight = model.transformer.wte.weight
        return model.to(DEVICE)

    return transformers_model(peer.removeprefix("transformers "), shape).to(DEVICE)


class _LitGPTLoss(PeerLoss):
    def logits(self, inputs: Tensor) -> Tensor:
        return self.model(inputs)


def peer_with_loss(peer: str, shape: Shape) -> PeerLoss:
    return (_LitGPTLoss if peer == "litgpt" else PeerLoss)(peer_model(peer, shape))
