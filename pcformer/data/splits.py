"""The training, validation and test splits of a run, for any type of example."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Generic, TypeVar

from pcformer.config import DataConfig
from pcformer.data.readers.sources import Split, split_files
from pcformer.errors import require

T = TypeVar("T")


class Splits(ABC, Generic[T]):
    """Splits are read lazily, and each needs only its own files."""

    cure: ClassVar[str] = "a path, or data.hub to a set that has one"

    def __init__(self, config: DataConfig) -> None:
        self.config = config
        self.check_held_out: Callable[[], None] = _accept
        """Called before a split that is cut from the training data is first handed out. It raises to refuse."""
        self._files: dict[Split, list[Any]] = {}
        self._contents: dict[Split, T] = {}

    def find(self, split: Split) -> list[Any]:
        """What `read` takes. Empty if the split has no files of its own."""
        return split_files(self.config, split)

    @abstractmethod
    def read(self, split: Split) -> T:
        """All that `required_files(split)` hold."""

    @abstractmethod
    def hold_out(self, whole: T) -> tuple[T, T]:
        """The part to train on, and the part to validate on."""

    def __getitem__(self, split: Split) -> T:
        """Without validation files, part of the training data is held out."""
        if split not in self._contents:
            if split != "test" and not self.files("valid"):
                self._contents["train"], self._contents["valid"] = self.hold_out(self.read("train"))
            else:
                self._contents[split] = self.read(split)
        if self.is_cut_from_training_data(split):
            self._check()
        return self._contents[split]

    def is_cut_from_training_data(self, split: Split) -> bool:
        return split != "test" and not self.files("valid")

    def _check(self) -> None:
        check, self.check_held_out = self.check_held_out, _accept  # The check reads the splits too.
        try:
            check()
        except BaseException:
            self.check_held_out = check
            raise

    def has(self, split: Split) -> bool:
        return split != "test" or bool(self.config.test or self.files(split))

    def files(self, split: Split) -> list[Any]:
        if split not in self._files:
            self._files[split] = self.find(split)
        return self._files[split]

    def required_files(self, split: Split) -> list[Any]:
        require(self.files(split), f"There is no {split} split; set data.{split} to {self.cure}.")
        return self.files(split)


def _accept() -> None:
    pass
