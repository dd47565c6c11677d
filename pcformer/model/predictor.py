"""The heads that predict a layer's next input."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pcformer.config import ModelConfig
from pcformer.model.linear import Linear
from pcformer.model.norms import build_norm, full_precision
from pcformer.model.span import Span

LOG_VARIANCE_LIMIT = 4.0


class Predictor(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, error_width, settings = config.width, config.error_width, config.predictive
        self.norm = build_norm(config)
        self.head = Linear(width, error_width, config.bias)
        self.window_heads = nn.ModuleList(Linear(width, error_width, config.bias) for _ in range(settings.window - 1))
        self.variance_head = Linear(width, error_width) if settings.precision else None
        if self.variance_head is not None:
            nn.init.zeros_(self.variance_head.weight)
            nn.init.zeros_(self.variance_head.bias)

    def forward(self, h: Tensor) -> tuple[Tensor, Tensor | None]:
        """The prediction p and, with `precision`, the log-variance v of its error."""
        normed = self.norm(h)
        if self.variance_head is None:
            return self.head(normed), None
        log_variance = full_precision(self.variance_head(normed))
        return self.head(normed), log_variance.clamp(-LOG_VARIANCE_LIMIT, LOG_VARIANCE_LIMIT)

    def window_energy(self, h: Tensor, observation: Tensor, horizon: int, span: Span) -> Tensor | None:
        """(B, T): the mean squared error of the heads that predict horizon + 1, horizon + 2, ... positions ahead."""
        if not (self.training and self.window_heads):
            return None
        normed, errors = self.norm(h), []
        for ahead, head in enumerate(self.window_heads, horizon + 1):
            expected = F.pad(head(normed), (0, 0, ahead, 0))[:, :-ahead]
            errors.append((observation.detach() - expected).square().mean(-1) * span.scored(ahead))
        return torch.stack(errors).mean(0)

    def penalty(self) -> Tensor:
        """R: the squared weights per output channel."""
        weights = [self.head.weight, *self.window_heads.parameters()]
        return torch.cat([weight.square().sum(1) for weight in weights if weight.ndim == 2]).mean()
