"""The memory and its two controls. All three see the same keys, neighbours and kernels, and are fitted alike."""

import json
from pathlib import Path

import torch
from torch import Tensor, nn

from pcformer.memory.correction import UNITS
from pcformer.memory.evidence import Evidence
from pcformer.memory.sentences import KERNELS, SentenceMemory


class Errors(SentenceMemory):
    def __init__(self) -> None:
        super().__init__(width=0, vocab_size=0, constants=None)


class NoPredictions(Errors):
    """It does not know what the model had expected. The inputs for X and S get two more views of O."""

    def read(self, contents: Evidence) -> Tensor:
        own, came = contents.token_features[..., :1], contents.token_features[..., 1 : 1 + KERNELS]
        views = torch.cat([own, came, torch.tanh(4 * came), came.square()], -1)
        return super().read(contents._replace(token_features=views))


class NearestNeighbours(Errors):
    """kNN-MT (Khandelwal et al. 2021): a mixture of p and each kernel's share of the neighbours at which w came.

    A network gives the mixture's weights at each position, as in adaptive kNN-MT (Zheng et al. 2021).
    """

    def __init__(self) -> None:
        super().__init__()
        self.shift[-1] = nn.Linear(UNITS[1], KERNELS)

    def read(self, contents: Evidence) -> Tensor:
        shares = 3e-3 * torch.expm1(5 * contents.token_features[..., 1 : 1 + KERNELS])  # Undoes `scaled`.
        odds = (self.shift(self.of_position(contents.position_features)) - 2).clamp(max=20).exp()
        real, own = contents.log_probabilities.isfinite(), contents.log_probabilities.clamp(min=-50)
        return torch.log1p((shares * odds[:, None]).sum(-1) / own.exp()).where(real, 0)


METHODS = {"errors": Errors, "no_predictions": NoPredictions, "knn_mt": NearestNeighbours}


def fitted(name: str, folder: Path) -> SentenceMemory:
    network, weights = METHODS[name](), json.loads((folder / f"{name}.json").read_bytes())
    network.load_state_dict({key: torch.tensor(values) for key, values in weights.items()})
    return network
