import pytest

from pcformer.data.batches import LazyBatches


def test_a_fault_in_building_a_batch_is_not_taken_for_the_end():
    with pytest.raises(IndexError):
        list(LazyBatches(["only one"].__getitem__, range(2)))
