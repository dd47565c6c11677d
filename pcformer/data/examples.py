"""A data module for a new task whose examples fit in memory."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from pcformer.config import DataConfig
from pcformer.console import warn
from pcformer.data.batches import Batch, LazyBatches, shuffled
from pcformer.data.holdout import held_out
from pcformer.data.module import Split, SplitData
from pcformer.data.splits import Splits
from pcformer.errors import require
from pcformer.fingerprint import digest_of, digest_of_files


class NoCodec:
    """For a model that needs nothing of its training data in order to read new input."""

    def save(self, folder: Path) -> None:
        pass


class ExampleData(SplitData[Any]):
    """Give `read` and `collate`. It finds the splits, holds one out, shuffles, and recognises changed files."""

    _warned_of_length = False

    @abstractmethod
    def read(self, path: Path) -> Iterable[Any]:
        """The examples in one file."""

    @abstractmethod
    def collate(self, examples: list[Any]) -> Batch:
        """One row for each example, of at most `model.context` positions."""

    @cached_property
    def splits(self) -> "_ExampleSplits":
        return _ExampleSplits(self.config.data, self.read)

    @property
    def codec(self) -> Any:
        return self.given_codec or NoCodec()

    @cached_property
    def hashes(self) -> dict[str, str]:
        data, train = self.config.data, digest_of_files(self.splits.required_files("train"))
        own = self.splits.files("valid")
        return {"train": train, "valid": digest_of_files(own) if own else digest_of([train, data.holdout, data.seed])}

    def prepare(self) -> dict[str, Any]:
        return {"train_examples": len(self.splits["train"]), "valid_examples": len(self.splits["valid"])}

    @property
    def rows_per_step(self) -> int:
        return max(1, self.config.train.batch_tokens // self.config.model.context)

    def steps_per_epoch(self) -> float:
        return len(self.splits["train"]) / self.rows_per_step

    def training_rows(self, step: int) -> np.ndarray:
        rows = self.rows_per_step
        return shuffled(len(self.splits["train"]), self.config.seed, step * rows, rows)

    def training_batch(self, rows: np.ndarray, rng: np.random.Generator) -> Batch:
        return self._batch([self.splits["train"][row] for row in rows])

    def evaluation_batches(self, split: Split) -> Sequence[Batch]:
        examples, rows = self.splits[split], max(1, self.evaluation_batch_tokens // self.config.model.context)
        return LazyBatches(lambda first: self._batch(examples[first : first + rows]), range(0, len(examples), rows))

    def _batch(self, examples: list[Any]) -> Batch:
        batch, model = self.collate(examples), self.config.model
        length = batch.inputs.shape[1]
        if length > model.context * model.carry and not self._warned_of_length:
            self._warned_of_length = True
            warn(f"A row has {length} positions. Raise model.context from {model.context}: batches are sized by it.")
        return batch


class _ExampleSplits(Splits[list[Any]]):
    cure = "a path"

    def __init__(self, config: DataConfig, read_file: Callable[[Path], Iterable[Any]]) -> None:
        super().__init__(config)
        self.read_file = read_file

    def read(self, split: Split) -> list[Any]:
        files = self.required_files(split)
        examples = [example for path in files for example in self.read_file(path)]
        require(examples, f"{files[0]} holds no example; add some.")
        return examples

    def hold_out(self, whole: list[Any]) -> tuple[list[Any], list[Any]]:
        held = held_out(len(whole), self.config, "There is one example", "permutation")
        return list(compress(whole, ~held)), list(compress(whole, held))
