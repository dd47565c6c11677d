"""A frozen base in training: files leave its weights out, and memory holds them in bf16 where that loses nothing."""

import shutil
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from pcformer.kernels.matmul import Linear, halved_if_exact
from pcformer.model.vocabulary import TokenEmbedding
from pcformer.runs.files import replacing
from pcformer.runs.folder import RunFolder
from pcformer.training.distributed import whole


class FrozenWeights:
    """The weights of a model that came from its base. Checksums notice any that the user's own code has changed."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self.checksums = {name: _checksum(tensor) for name, tensor in weights.items()}

    def leave_out(self, weights: Mapping[str, Tensor], prefix: str = "") -> dict[str, Tensor]:
        """The entries of a state dict that the base cannot supply. Collective: call on all ranks."""

        def is_intact(name: str, tensor: Tensor) -> bool:
            return name in self.checksums and self.checksums[name] == _checksum(whole(tensor))

        return {name: tensor for name, tensor in weights.items() if not is_intact(name.removeprefix(prefix), tensor)}

    def halve(self, model: nn.Module) -> None:
        """For mixed precision, which would otherwise make and keep a bf16 copy of each matrix in every step."""
        for weight in self._matrices(model):
            weight.data = halved_if_exact(weight.data)

    def restore(self, model: nn.Module) -> None:
        for weight in self._matrices(model):
            weight.data = weight.data.float()

    def _matrices(self, model: nn.Module) -> list[Tensor]:
        parts = model.named_modules()
        matrices = {f"{name}.weight": part.weight for name, part in parts if isinstance(part, Linear | TokenEmbedding)}
        return [weight for name, weight in matrices.items() if name in self.checksums]


def _checksum(tensor: Tensor) -> int:
    """A sum of bit patterns, which is the same on every device, and for a tensor that is halved exactly."""
    parts = tensor.detach().flatten().split(2**20)  # A whole embedding in float32 would raise the peak memory.
    return int(torch.stack([part.float().view(torch.int32).sum() for part in parts]).sum())


def copy_base(base: RunFolder, folder: RunFolder) -> None:
    """Copy the model of the run `base` into the folder, since training that run further would replace its weights."""
    if base.base.is_dir():
        copy_base(RunFolder(base.base), RunFolder(folder.base))
    for path in base.weights, *base.path.glob(base.origin.name), base.config:  # The settings mark a whole copy.
        with path.open("rb") as original, replacing(folder.base / path.name) as copy:
            shutil.copyfileobj(original, copy)
