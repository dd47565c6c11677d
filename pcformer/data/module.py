"""What the data modules of all tasks share: the global batch is a function of the step, and devices slice it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import torch
from lightning.pytorch import LightningDataModule

from pcformer.config import Config
from pcformer.data.batches import Batch, StepBatch
from pcformer.data.corpus import Corpus
from pcformer.data.readers.sources import Split
from pcformer.data.tokenizer import Tokenizer


class Codec(Protocol):
    """What a model must keep of its training data in order to read new input, such as a tokenizer."""

    def save(self, folder: Path) -> None: ...


CodecT = TypeVar("CodecT", bound=Codec)
CorpusT = TypeVar("CorpusT", bound=Corpus)


class TaskData(LightningDataModule, ABC, Generic[CodecT]):
    """Constructing one reads nothing. Given a codec, it reads only the splits that are asked for."""

    def __init__(self, config: Config, codec: CodecT | None = None) -> None:
        super().__init__()
        self.config = config
        self.given_codec = codec

    @property
    @abstractmethod
    def codec(self) -> CodecT:
        """The codec that was given, or else one made from the training split."""

    @property
    @abstractmethod
    def hashes(self) -> dict[str, str]:
        """Content hashes of the `train` and `valid` splits."""

    @abstractmethod
    def prepare(self) -> dict[str, Any]:
        """Read, check and cache all that training needs, and return counts that describe it."""

    @abstractmethod
    def training_rows(self, step: int) -> np.ndarray:
        """Keys of the rows in the global batch that follows `step` finished steps."""

    @abstractmethod
    def training_batch(self, rows: np.ndarray, rng: np.random.Generator) -> Batch: ...

    @abstractmethod
    def evaluation_batches(self, split: Split) -> Sequence[Batch]:
        """Batches that hold each example exactly once, and do not depend on the number of devices."""

    def has(self, split: Split) -> bool:
        return split != "test" or self.config.data.test is not None

    @property
    def evaluation_batch_tokens(self) -> int:
        """The same on any number of devices. Without gradients it needs less memory than a micro-batch in training."""
        return min(self.config.train.batch_tokens, 8192)

    def step_batch(self, step: int, rank: int = 0, world_size: int = 1) -> StepBatch:
        """The whole batch is built and then sliced, so that its noise, such as typos, does not depend on the layout."""
        whole = self.training_batch(self.training_rows(step), np.random.default_rng([self.config.seed, step, 0]))
        accumulation, rows = self.config.train.accumulation, torch.arange(len(whole.inputs))
        shares = rows.tensor_split(world_size * accumulation)[rank * accumulation : (rank + 1) * accumulation]
        batches = [whole.map(itemgetter(s)) if len(s) else whole.map(itemgetter(rows[:1])).blank() for s in shares]
        return StepBatch(step, batches)

    def setup(self, stage: str) -> None:
        self.prepare()

    def train_dataloader(self) -> "_Steps":
        return _Steps(self)

    def val_dataloader(self) -> "_Shard":
        batches, limit = self.evaluation_batches("valid"), self.config.train.eval_tokens
        every = 1 if limit is None else max(1, len(batches) * self.evaluation_batch_tokens // limit)
        rank, world_size = self.place()
        # A rank without a batch would skip Lightning's validation, and leave the others waiting for it.
        return _Shard(batches[::every][rank::world_size] or [None])

    def place(self) -> tuple[int, int]:
        """This process's rank, and how many there are."""
        return (0, 1) if self.trainer is None else (self.trainer.global_rank, self.trainer.world_size)


class CorpusData(TaskData[Tokenizer], Generic[CorpusT]):
    """A data module whose splits and tokenizer are those of a corpus."""

    corpus_class: type[CorpusT]

    @cached_property
    def corpus(self) -> CorpusT:
        return self.corpus_class(self.config.data, self.given_codec)

    @property
    def codec(self) -> Tokenizer:
        return self.corpus.tokenizer

    @property
    def hashes(self) -> dict[str, str]:
        return self.corpus.hashes

    def has(self, split: Split) -> bool:
        return self.corpus.has(split)


# Lightning would give a DataLoader a padding DistributedSampler; it leaves these two iterables alone.


class _Steps:
    """The whole run as one long epoch, from the step that the module in training has reached."""

    def __init__(self, data: TaskData) -> None:
        self.data = data

    def __len__(self) -> int:
        return self.data.config.train.steps

    def __iter__(self) -> Iterator[StepBatch]:
        trainer = self.data.trainer
        for step in range(getattr(trainer and trainer.lightning_module, "step", 0), len(self)):
            yield self.data.step_batch(step, *self.data.place())


class _Shard:
    def __init__(self, batches: Sequence[Batch | None]) -> None:
        self.batches = batches

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Batch | None]:
        return iter(self.batches)
