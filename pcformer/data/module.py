"""The base of every task's data module. The global batch is a function of the step, and ranks slice it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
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
from pcformer.data.splits import Splits
from pcformer.data.tokenizer import Tokenizer
from pcformer.errors import UserError
from pcformer.fingerprint import digest_of_code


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

    def steps_per_epoch(self) -> float:
        """How many steps make one pass over the training split. Only `train.epochs` needs it."""
        raise UserError(f"{type(self).__name__} has no method steps_per_epoch; give train.steps, not train.epochs.")

    @property
    def fingerprint(self) -> dict[str, str]:
        """What a run records of its data: `hashes`, and under `code` a hash of the class if it is a user's."""
        code = digest_of_code(type(self))
        return self.hashes | {"code": code} if code else self.hashes

    def expect(self, fingerprint: Mapping[str, str]) -> None:
        """Refuse a held-out part that is not the one with which this fingerprint's run was trained."""
        if self.config.data.train and not self.config.data.valid:
            self._check_held_out(fingerprint)

    def _check_held_out(self, fingerprint: Mapping[str, str]) -> None:
        now = self.fingerprint
        cause = f"The training data ({self.config.data.train or self.config.data.hub or 'the built-in corpus'})"
        if "code" in fingerprint and "code" in now and now["code"] != fingerprint["code"]:
            cause = f"The code of {type(self).__name__}"
        elif now["valid"] == fingerprint.get("valid"):
            return
        raise UserError(
            f"{cause}, or the way it is split, has changed since the run was trained, so the part that is held out "
            "now may have been trained on.\nRestore it, or name unseen data with --data."
        )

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
        return self._shard(batches[::every])

    def test_dataloader(self) -> "_Shard":
        return self._shard(self.evaluation_batches("test"))

    def predict_dataloader(self) -> "_Shard":
        return self.test_dataloader()

    def _shard(self, batches: Sequence[Batch]) -> "_Shard":
        rank, world_size = self.place()
        # A rank without a batch would skip Lightning's validation, and leave the others waiting for it.
        return _Shard(batches[rank::world_size] or [None])

    def place(self) -> tuple[int, int]:
        """(rank, world size)"""
        return (0, 1) if self.trainer is None else (self.trainer.global_rank, self.trainer.world_size)


class SplitData(TaskData[CodecT]):
    """A data module that finds its splits, and holds one out, through `Splits`."""

    @property
    @abstractmethod
    def splits(self) -> Splits: ...

    def has(self, split: Split) -> bool:
        return self.splits.has(split)

    def expect(self, fingerprint: Mapping[str, str]) -> None:
        # Deferred, since a command that reads no held-out part needs no training data.
        self.splits.check_held_out = partial(self._check_held_out, fingerprint)


class CorpusData(SplitData[Tokenizer], Generic[CorpusT]):
    """A data module whose splits and tokenizer are those of a corpus."""

    corpus_class: type[CorpusT]

    @cached_property
    def corpus(self) -> CorpusT:
        return self.corpus_class(self.config.data, self.given_codec)

    @property
    def splits(self) -> CorpusT:
        return self.corpus

    @property
    def codec(self) -> Tokenizer:
        return self.corpus.tokenizer

    @property
    def hashes(self) -> dict[str, str]:
        return self.corpus.hashes


# Lightning would give a DataLoader a padding DistributedSampler; it leaves these two iterables alone.


class _Steps:
    """The batches from the Trainer's count of batches on, so that a resumed run reads what an unbroken one would."""

    def __init__(self, data: TaskData) -> None:
        self.data = data

    def __len__(self) -> int:
        """With `max_epochs`, an epoch is one pass over the data. Otherwise the whole run is one epoch."""
        trainer = self.data.trainer
        if trainer is None or trainer.max_epochs is None:
            return self.data.config.train.steps
        if trainer.max_epochs < 0 <= trainer.max_steps:
            return trainer.max_steps * trainer.accumulate_grad_batches
        return max(1, round(self.data.steps_per_epoch()))

    def __iter__(self) -> Iterator[StepBatch]:
        # As a generator it reads the count at the first batch. Lightning restores the count after it calls iter().
        first = self.data.trainer.fit_loop.total_batch_idx + 1 if self.data.trainer else 0
        for step in range(first, first + len(self)):
            yield self.data.step_batch(step, *self.data.place())

    def state_dict(self) -> dict[str, Any]:
        """Empty, but it tells Lightning that this loader resumes within an epoch."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class _Shard:
    def __init__(self, batches: Sequence[Batch | None]) -> None:
        self.batches = batches

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Batch | None]:
        return iter(self.batches)
