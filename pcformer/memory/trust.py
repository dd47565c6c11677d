"""The weight given to the memory: a Bayesian mixture over strengths of its correction, of which one is 0."""

import numpy as np
import torch
from torch import Tensor

STRENGTHS = (0.0, 0.5, 1.0, 1.5)
PRIOR = (0.15, 0.25, 0.5, 0.1)
SHARE = 0.002
"""After each token, this share of the posterior returns to the prior (fixed share; Herbster and Warmuth 1998)."""


class Trust:
    """On any text, the first T tokens lose at most ln(1 / PRIOR[0]) + T ln(1 / (1 - SHARE)) nats to the bare model."""

    def __init__(self) -> None:
        self.weights = np.array(PRIOR)

    def update(self, gains: Tensor) -> Tensor:
        """(T, strengths) -> (T,): the mixture's ln p'(token) - ln p(token), from that of each strength."""
        log_ratios, returned = gains.cpu().double().numpy(), SHARE * np.array(PRIOR)
        mixed = log_ratios.max(1)
        for position, ratios in enumerate(np.exp(log_ratios - mixed[:, None])):
            joint = self.weights * ratios
            mixed[position] += np.log(total := joint.sum())
            self.weights = (1 - SHARE) / total * joint + returned
        return torch.from_numpy(mixed).to(gains)

    def mix(self, gains: Tensor) -> Tensor:
        """(..., strengths) -> (...), as `update`, but for candidates, and without changing the weights."""
        return (gains + gains.new_tensor(np.log(self.weights))).logsumexp(-1)
