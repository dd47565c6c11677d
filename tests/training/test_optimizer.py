from copy import deepcopy

import pytest
import torch

from pcformer import Decoder, ModelConfig
from pcformer.config import TrainConfig
from pcformer.training.optimizer import MuonAdamW, orthogonalise


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_the_values(shape):
    matrices = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    core = left.mT @ orthogonalise(matrices) @ right.mT
    values = core.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(core, values.diag_embed(), atol=1e-4, rtol=0)
    assert 0.65 < values.min() < values.max() < 1.25


@pytest.mark.parametrize("rank", [1, 4, 16])
@pytest.mark.parametrize("shape", [(16, 16), (16, 24), (24, 16), (16, 64), (64, 16)])
def test_orthogonalising_applies_the_quintic_to_each_singular_value(shape, rank):
    torch.manual_seed(0)
    matrix = torch.randn(shape[0], rank) @ torch.randn(rank, shape[1])
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(orthogonalise(matrix[None])[0].double(), left * values @ right, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "bf16", "tolerance"), [("adamw", False, 1e-4), ("muon", False, 0.05), ("muon", True, 0.05)]
)
def test_steps_match_torchs_optimisers(name, bf16, tolerance):
    """torch's Muon iterates in bf16, hence its tolerance."""
    torch.manual_seed(0)
    ours = Decoder(ModelConfig(width=16, heads=2, layers=2))
    theirs, initial = deepcopy(ours), deepcopy(ours)
    optimizer = MuonAdamW(ours, TrainConfig(optimizer=name, lr=0.02, adamw_lr_ratio=0.5, adam_beta1=0.7), bf16=bf16)
    optimizer.set_lr_factor(0.5)
    matrices, vectors = ([p for p in theirs.parameters() if (p.ndim == 2) == wanted] for wanted in (True, False))
    references = [
        torch.optim.AdamW(vectors, 0.005 if name == "muon" else 0.01, (0.7, 0.95), weight_decay=0),
        torch.optim.Muon(matrices, 0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
        if name == "muon"
        else torch.optim.AdamW(matrices, 0.01, (0.7, 0.95), weight_decay=0.1),
    ]
    for _ in range(3):
        for mine, reference in zip(ours.parameters(), theirs.parameters(), strict=True):
            reference.grad = torch.randn_like(mine)
            mine.grad = reference.grad.clone()
        for stepper in optimizer, *references:
            stepper.step()
    for mine, reference, start in zip(ours.parameters(), theirs.parameters(), initial.parameters(), strict=True):
        assert (mine - reference).norm() < tolerance * (reference - start).norm()
