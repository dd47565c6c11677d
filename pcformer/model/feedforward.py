"""The feed-forward network, which reads the error beside the state."""

from torch import Tensor, nn
from torch.nn import functional as F

from pcformer.config import ModelConfig
from pcformer.model.linear import Linear


class FeedForward(nn.Module):
    """ffn([x; e]), with the concatenation as two matrices, so that the error's can start at zero or train alone."""

    def __init__(self, config: ModelConfig, added_units: int = 0) -> None:
        super().__init__()
        self.activation = config.activation
        # Units beyond a pretrained model's are a network of their own, so that they too can train alone.
        inherited = round(config.ffn_ratio * config.width) if config.pretrained else config.own_ffn_width
        hidden = added_units or min(inherited, config.own_ffn_width)
        pre_activations = 2 * hidden if self.activation == "swiglu" else hidden
        self.up = Linear(config.width, pre_activations, config.bias)
        self.up_error = None if config.kind == "plain" else Linear(config.error_width, pre_activations, bias=False)
        self.down = Linear(hidden, config.width, config.bias and not added_units)
        missing = 0 if added_units else config.own_ffn_width - hidden
        self.added = FeedForward(config, missing) if missing else None

    def forward(self, x: Tensor, error: Tensor | None = None) -> Tensor:
        hidden = self.up(x)
        if self.up_error is not None:
            hidden = hidden + self.up_error(error)
        output = self.down(self._activate(hidden))
        return output if self.added is None else output + self.added(x, error)

    def _activate(self, hidden: Tensor) -> Tensor:
        if self.activation == "swiglu":
            gate, value = hidden.chunk(2, -1)
            return F.silu(gate) * value
        return F.gelu(hidden, approximate="tanh" if self.activation == "gelu_tanh" else "none")
