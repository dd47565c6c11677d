"""WikiText-103 and WMT14 as Lightning data modules, for any model and any `Trainer`.

A batch is a dict of right-padded int64 tensors in the convention of `transformers`, so `model(**batch).loss` works.
"""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Generic, TypeVar, get_args

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader

from pcformer.config import Config, load_config
from pcformer.config.paths import with_absolute_paths
from pcformer.config.reading import RECIPES
from pcformer.data.batches import Batch
from pcformer.data.language import RunningTextData
from pcformer.data.loaders import BatchLoader
from pcformer.data.module import CorpusData, Split
from pcformer.data.tokenizer import Tokenizer
from pcformer.data.translation import TranslationData
from pcformer.errors import require
from pcformer.model.vocabulary import IGNORE

DataT = TypeVar("DataT", bound=CorpusData)
Tensors = dict[str, Tensor]


class NamedDataModule(LightningDataModule, ABC, Generic[DataT]):
    """The data of a recipe, with the same tokenizer and the same cache as `pcformer fit` uses."""

    def __init__(self, task_data: DataT) -> None:
        super().__init__()
        self.task_data = task_data
        """The data module that `pcformer fit` would use."""

    @property
    def config(self) -> Config:
        return self.task_data.config

    @property
    def tokenizer(self) -> Tokenizer:
        """Unless one was given, it is trained on first use, and cached."""
        return self.task_data.codec

    @property
    def vocab_size(self) -> int:
        """That of the tokenizer. A small corpus may yield fewer pieces than were asked for."""
        return self.tokenizer.vocab_size

    def prepare_data(self) -> None:
        """Download every split, train the tokenizer, and write the tokens to the cache."""
        for split in filter(self.task_data.has, get_args(Split)):
            self.task_data.corpus.tokens(split)

    def setup(self, stage: str | None = None) -> None:
        """Open the cached tokens of the splits that the stage needs."""
        if stage in ("fit", None):
            self.task_data.prepare()
        else:
            self.task_data.corpus.tokens("valid" if stage == "validate" else "test")

    def train_dataloader(self) -> DataLoader:
        """An epoch is one pass over the data, to the nearest batch. Each has a new order, which `seed` fixes."""
        batches = max(1, round(self.task_data.steps_per_epoch()))
        return BatchLoader(self.training_batch, batches, *self._place(), train=True)

    def val_dataloader(self) -> DataLoader:
        return self._evaluation_loader("valid")

    def test_dataloader(self) -> DataLoader:
        return self._evaluation_loader("test")

    def predict_dataloader(self) -> DataLoader:
        loader = self.test_dataloader()  # Lightning re-creates this loader, which it cannot do with a subclass.
        return DataLoader(loader.dataset, batch_size=None, sampler=loader.sampler)

    def training_batch(self, step: int) -> Tensors:
        return self.as_dict(self.task_data.step_batch(step).micro_batches[0])

    def _evaluation_loader(self, split: Split) -> DataLoader:
        batches = self.task_data.evaluation_batches(split)
        return BatchLoader(lambda index: self.as_dict(batches[index]), len(batches), *self._place())

    def _save_arguments(self, **arguments: Any) -> None:
        """A checkpoint that holds a Path does not load with `weights_only`. Loggers get no local paths."""
        plain = {name: str(value) if isinstance(value, Path) else value for name, value in arguments.items()}
        self.save_hyperparameters(plain, logger=False)

    def _place(self) -> tuple[int, int]:
        return (0, 1) if self.trainer is None else (self.trainer.global_rank, self.trainer.world_size)

    @abstractmethod
    def as_dict(self, batch: Batch) -> Tensors: ...


class WikiText103DataModule(NamedDataModule[RunningTextData]):
    """Raw WikiText-103, in rows of `context` tokens.

    A batch has `input_ids`, `attention_mask` and `labels`, each (rows, tokens). The labels are aligned with the inputs,
    so the logits at position t are scored against `labels[:, t + 1]`. A label of -100 is not scored. Rows overlap by
    one token, so that validation and test score each token of the text exactly once.

    Args:
        hub: A Hugging Face data set, or a local folder in its layout.
        vocab_size: The size of the BPE vocabulary to train.
        context: The tokens in a row.
        batch_tokens: The tokens in one device's batch.
        tokenizer: Instead of training one: a sentencepiece model, a tokenizer.json, a run folder, or `bytes`.
        seed: Fixes the order of the training batches.
        cache: The folder for downloads and tokens. By default $PCFORMER_CACHE, or ~/.cache/pcformer.
        subset: The data set's configuration.
        revision: The data set's commit, branch or tag. By default the commit that the recipe names.
    """

    def __init__(
        self,
        hub: str | Path = "Salesforce/wikitext",
        *,
        vocab_size: int = 32768,
        context: int = 1024,
        batch_tokens: int = 8192,
        tokenizer: str | Path | None = None,
        seed: int = 0,
        cache: str | Path | None = None,
        subset: str | None = "wikitext-103-raw-v1",
        revision: str | None = None,
    ) -> None:
        require(context >= 2, f"context must be at least 2, not {context}: a row's first token is not predicted.")
        data: dict[str, Any] = {"hub": hub, "subset": subset, "revision": revision, "cache": cache}
        data |= {"vocab_size": vocab_size, "tokenizer": tokenizer}
        super().__init__(_RowsWithTheirTargets(_config("wikitext103", data, context, batch_tokens, seed)))
        self._save_arguments(**data, context=context, batch_tokens=batch_tokens, seed=seed)

    def as_dict(self, batch: Batch) -> Tensors:
        lengths = batch.row_lengths()
        labels = torch.cat([torch.full_like(batch.targets[:, :1], IGNORE), batch.targets], dim=1)
        input_ids = torch.cat([batch.inputs, torch.zeros_like(batch.inputs[:, :1])], dim=1)
        # A row's last token is only a target so far. If it is not scored, it is the boundary between two documents.
        last = labels.gather(1, lengths[:, None])
        input_ids.scatter_(1, lengths[:, None], last.masked_fill(last == IGNORE, self.tokenizer.boundary_id))
        return {"input_ids": input_ids, "attention_mask": _mask(lengths + 1, input_ids), "labels": labels}


class WMT14DataModule(NamedDataModule[TranslationData]):
    """WMT14 English-German with a joint vocabulary, in batches of similar length.

    A batch has the source as `input_ids` and `attention_mask`, and the target as `labels`, padded with -100. Both end
    in the tokenizer's boundary. `decoder_input_ids` is the start token followed by the target, so the logits at
    position t are scored against `labels[:, t]`. Validation is newstest2013, and test is newstest2014.

    Args:
        hub: A Hugging Face data set, or a local folder in its layout.
        source: The language to translate from.
        target: The language to translate into.
        vocab_size: The size of the BPE vocabulary to train.
        context: The most tokens in a sentence. Longer training pairs are dropped, and a line says how many.
        batch_tokens: The most tokens, with padding, on either side of one device's batch.
        max_length_ratio: Training pairs in which one side is more than this many times as long are dropped too.
        tokenizer: Instead of training one: a sentencepiece model, a tokenizer.json, a run folder, or `bytes`.
        seed: Fixes the order of the training batches.
        cache: The folder for downloads and tokens. By default $PCFORMER_CACHE, or ~/.cache/pcformer.
        subset: The data set's configuration.
        revision: The data set's commit, branch or tag. By default the commit that the recipe names.
    """

    def __init__(
        self,
        hub: str | Path = "wmt/wmt14",
        *,
        source: str = "en",
        target: str = "de",
        vocab_size: int = 32768,
        context: int = 256,
        batch_tokens: int = 8192,
        max_length_ratio: float = 3.0,
        tokenizer: str | Path | None = None,
        seed: int = 0,
        cache: str | Path | None = None,
        subset: str | None = "de-en",
        revision: str | None = None,
    ) -> None:
        data: dict[str, Any] = {"hub": hub, "subset": subset, "revision": revision, "cache": cache}
        data |= {"vocab_size": vocab_size, "tokenizer": tokenizer}
        data |= {"source": source, "target": target, "max_length_ratio": max_length_ratio}
        super().__init__(TranslationData(_config("wmt14", data, context, batch_tokens, seed)))
        self._save_arguments(**data, context=context, batch_tokens=batch_tokens, seed=seed)

    def as_dict(self, batch: Batch) -> Tensors:
        # Empty rows keep the shapes of batches few, but a row that is all padding gives NaN in most models.
        filled = batch.row_lengths() > 0
        inputs, targets, _, source, source_lengths = batch.map(lambda tensor: tensor[filled])
        assert source is not None
        assert source_lengths is not None
        mask = _mask(source_lengths, source)
        return {"input_ids": source, "attention_mask": mask, "decoder_input_ids": inputs, "labels": targets}


class _RowsWithTheirTargets(RunningTextData):
    """Reads one token fewer than the context, so that a row fits it together with its last target."""

    @property
    def row_length(self) -> int:
        return self.config.model.context - 1

    @property
    def rows_per_step(self) -> int:
        return max(1, self.config.train.batch_tokens // self.config.model.context)


def _config(recipe: str, data: dict[str, Any], context: int, batch_tokens: int, seed: int) -> Config:
    """Of the recipe, only the task and the data: the model and its training are the caller's."""
    whole = load_config(RECIPES / f"{recipe}.yaml")
    if data["revision"] is None and data["hub"] == whole.data.hub:
        data = data | {"revision": whole.data.revision}
    settings = {"task": whole.task, "seed": seed, "model.context": context, "train.batch_tokens": batch_tokens}
    return with_absolute_paths(load_config(overrides=settings | {"data": data}))


def _mask(lengths: Tensor, padded: Tensor) -> Tensor:
    return (torch.arange(padded.shape[1]) < lengths[:, None]).long()
