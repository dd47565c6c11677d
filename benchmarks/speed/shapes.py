"""The shapes under test, as our settings and as the peers' models."""

import timeit
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pcformer import Config, PredictiveDecoderLayer, load_config
from pcformer.data.batches import Batch
from pcformer.kernels.matmul import matmul
from pcformer.tasks.model import TokenModel
from pcformer.training.hardware import peak_flops
from pcformer.training.precision import has_bf16

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PRECISIONS = ["bf16", "float32"] if has_bf16(DEVICE) else ["float32"]
"""Those that the device has, the fastest first."""
MODES = "eager", "compiled"

OURS: dict[str, dict[str, Any]] = {
    "as gpt2": {"model.kind": "plain", "model.positions": "learned", "model.qk_norm": False},
    "standard": {"model.kind": "plain"},
    "plain twin": {"model.kind": "plain", "model.ffn_width": None},
    "predictive": {"model.kind": "predictive", "model.ffn_width": None},
}
PEERS = ["transformers gpt2", "transformers llama", "litgpt"]


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    context: int
    vocab_size: int
    rows: int
    """In one micro-batch."""
    accumulation: int = 1

    @property
    def batch_tokens(self) -> int:
        return self.rows * self.accumulation * self.context

    def settings(self, overrides: dict[str, Any]) -> dict[str, Any]:
        """By default as the peers have it: a feed-forward network of four times the width."""
        model = {"layers": self.layers, "width": self.width, "heads": self.heads, "context": self.context}
        settings = {
            "model": model | {"ffn_width": 4 * self.width},
            "data.vocab_size": self.vocab_size,
            "train": {"batch_tokens": self.batch_tokens, "accumulation": self.accumulation, "compile": False},
            "log": {"progress": False, "report": False},
        }
        return settings | overrides

    def config(self, overrides: dict[str, Any]) -> Config:
        return load_config(overrides=self.settings(overrides))

    def flops_per_token(self, name: str) -> float:
        row = torch.zeros(1, self.context, dtype=torch.long)
        model = TokenModel(self.config(OURS[name]), self.vocab_size, PredictiveDecoderLayer)
        return model.flops(Batch(row, row)) / self.context


SHAPES = {
    "tiny": Shape(layers=1, width=32, heads=2, context=160, vocab_size=2048, rows=2),
    "demo": Shape(layers=3, width=96, heads=3, context=128, vocab_size=2048, rows=16),
    "narrow": Shape(layers=4, width=128, heads=4, context=128, vocab_size=2048, rows=8),
    "small": Shape(layers=4, width=256, heads=4, context=256, vocab_size=8192, rows=16),
    "small-batch": Shape(layers=4, width=256, heads=4, context=256, vocab_size=8192, rows=4),
    "small-32k": Shape(layers=4, width=256, heads=4, context=256, vocab_size=32768, rows=16),
    "gpt2-cpu": Shape(layers=12, width=768, heads=12, context=1024, vocab_size=32768, rows=1),
    "gpt2": Shape(layers=12, width=768, heads=12, context=1024, vocab_size=32768, rows=16, accumulation=2),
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

    import transformers

    transformers.logging.set_verbosity_error()
    common = {
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.width,
        "num_attention_heads": shape.heads,
        "max_position_embeddings": shape.context,
        "vocab_size": shape.vocab_size,
        "tie_word_embeddings": True,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    if peer == "transformers gpt2":
        config = transformers.GPT2Config(
            activation_function="gelu", resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **common
        )
    else:
        config = transformers.LlamaConfig(intermediate_size=8 * round(shape.width / 3), **common)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa").to(DEVICE)


class PeerLoss(nn.Module):
    """A peer's model and its mean loss, in one module so that they compile together."""

    def __init__(self, peer: str, shape: Shape) -> None:
        super().__init__()
        self.peer, self.model = peer, peer_model(peer, shape)

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        logits = self.model(inputs) if self.peer == "litgpt" else self.model(inputs, use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def of_batch(self, batch: Batch, precision: str) -> Tensor:
        with autocast(precision):
            return self(batch.inputs, batch.targets)
