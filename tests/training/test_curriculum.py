import pytest
import torch

from pcformer.config import CurriculumConfig
from pcformer.data.batches import Batch
from pcformer.training.module import scheduled_sampling


class AddsOne:
    def propose(self, batch):
        return batch.inputs + 1


def mixed(ratio, inputs, lengths=None, **curriculum):
    batch = Batch(inputs, targets=inputs.clone(), lengths=lengths)
    result = scheduled_sampling(AddsOne(), batch, torch.tensor(ratio), CurriculumConfig(**curriculum))
    assert result.targets.equal(inputs)
    return result.inputs


def test_an_input_is_replaced_by_the_proposal_before_it_but_not_at_anchors_or_in_padding():
    inputs = torch.tensor([[0, 10, 20, 30, 40, 50, 60]])
    assert mixed(0.0, inputs, torch.tensor([6]), anchor_every=4).tolist() == [[0, 1, 11, 21, 40, 41, 60]]


def test_more_passes_come_closer_to_a_rollout():
    assert mixed(0.0, torch.tensor([[0, 10, 20, 30, 40]]), passes=3).tolist() == [[0, 1, 2, 3, 13]]


def test_each_token_is_replaced_with_probability_one_minus_the_ratio():
    torch.manual_seed(0)
    replaced = mixed(0.8, torch.zeros(200, 64))[:, 1:]
    assert replaced.mean() == pytest.approx(0.2, abs=0.015)
    assert 0 < replaced.mean(1).min() < replaced.mean(1).max() < 0.5
