"""A `DataLoader` over batches that are a function of their number."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, Dataset, DistributedSampler


class BatchLoader(DataLoader):
    """One rank's share of `count` batches. Building one is a few slices of a memory map, so it needs no workers.

    To evaluate, the ranks share the batches out without padding, so that each counts once. To train, every rank gets
    the same number, and the next epoch goes on from the batch after the last. Lightning stores the place within an
    epoch in its checkpoints.
    """

    sampler: "_BatchNumbers"

    def __init__(
        self, build: Callable[[int], Any], count: int, rank: int, world_size: int, train: bool = False
    ) -> None:
        sampler = _BatchNumbers(count, rank, world_size, train)
        super().__init__(_Batches(build, count), batch_size=None, sampler=sampler)

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.sampler.epoch, "served": self.sampler.served}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.sampler.epoch, self.sampler.restored = state["epoch"], (state["epoch"], state["served"])


class _Batches(Dataset):
    def __init__(self, build: Callable[[int], Any], count: int) -> None:
        self.build, self.count = build, count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, number: int) -> Any:
        return self.build(number)


class _BatchNumbers(DistributedSampler):
    """A `DistributedSampler`, since Lightning wraps any other sampler in one that pads."""

    def __init__(self, count: int, rank: int, world_size: int, train: bool) -> None:
        super().__init__(range(count), world_size, rank, shuffle=train)  # type: ignore[arg-type]
        self.count, self.train = self.total_size if train else count, train
        self.served, self.restored = 0, (0, 0)

    def __len__(self) -> int:
        return len(range(self.rank, self.count, self.num_replicas))

    def __iter__(self) -> Iterator[int]:
        first = self.epoch * self.count if self.train else 0
        numbers = range(first + self.rank, first + self.count, self.num_replicas)
        (epoch, served), self.restored = self.restored, (0, 0)
        self.served = served if self.train and epoch == self.epoch else 0
        while self.served < len(numbers):
            self.served += 1
            yield numbers[self.served - 1]
        self.epoch, self.served = self.epoch + 1, 0  # For a loop that never calls `set_epoch`.
