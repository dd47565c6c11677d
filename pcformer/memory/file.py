"""A memory's file: private, checksummed, tied to one model's weights, and merged when several processes write it."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from pcformer.config import expand_home
from pcformer.errors import UserError, in_one_line, require
from pcformer.fingerprint import digest_of, digest_of_code, digest_of_weights
from pcformer.kernels.int8 import Int8Linear
from pcformer.memory.correction import ErrorMemory
from pcformer.memory.store import Store
from pcformer.model import PredictiveDecoderLayer
from pcformer.runs.files import acquire_lock, remove_partials, replacing

FORMAT, VERSION = "pcformer-memory", "2"
"""Version 1 has no checksum, and identifies its model by `_sampled_fingerprint`."""


class StoredMemory:
    """One model's memory of errors, and the file that it is kept in, if any."""

    saves_evaluated_text: ClassVar[bool] = True
    """Whether what `evaluate` has read belongs in the file."""

    def __init__(
        self, network: ErrorMemory, model: Sequence[nn.Module], file: str | Path | None, resized: bool, scope: str = ""
    ) -> None:
        """Loads `file` if it exists. Unless `resized`, its capacity replaces the network's.

        A file is only valid for the same weights of `model`, and the same `scope`, such as a language pair.
        """
        self.network, self.store = network, network.start()
        self.file = None if file is None else expand_home(str(file))
        self._fingerprints = {"1": _sampled_fingerprint(model) + scope, VERSION: fingerprint(model) + scope}
        self._checksum: str | None = None
        """The file's checksum when it was last loaded or saved."""
        if self.file is None:
            return
        remove_partials(self.file.resolve())
        if not self.file.exists():
            require_writable(self.file)
            return
        capacity = self.store.capacity
        self.store, self._checksum = self._load(self.file)
        if resized:
            held, self.store.capacity = f"{self.file} holds {len(self):,} tokens", capacity
            require(len(self) < capacity, f"{held}, and memory_size {capacity:,} would lose some; raise it.")

    def __len__(self) -> int:
        """The number of tokens that it holds."""
        return len(self.store.entries)

    @property
    def forgotten(self) -> int:
        """The number of tokens that it has read but had no room for."""
        return self.store.count - len(self)

    def save(self, file: str | Path | None = None) -> None:
        """Add what is new to its own file, keeping what other processes have added. Or write a copy to `file`."""
        path = self.file if file is None else expand_home(str(file))
        if path is None:
            raise ValueError("This memory was opened without a file; name one.")
        require_writable(path)
        target = path.resolve()  # A link to a shared memory stays a link.
        is_own = self.file is not None and target == self.file.resolve()
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with acquire_lock(target.with_name(f".{target.name}.lock")):
                store, found = self.store, _read_metadata(path) if path.exists() else None
                if is_own and found and (found["version"] != VERSION or found.get("checksum") != self._checksum):
                    store, _ = self._load(path)
                    store.capacity = max(store.capacity, self.store.capacity)
                    self.store.merge(store)
                # A file of this version was created private, so any wider mode is its owner's choice.
                checksum = self._write(store, target, private=not found or found["version"] != VERSION)
        except OSError as error:
            raise UserError(f"Cannot write {path} ({error.strerror}); choose another memory file.") from None
        if is_own:
            self.store, self._checksum = store, checksum
            store.mark_saved()

    def _load(self, path: Path) -> tuple[Store, str | None]:
        store = self.network.start()
        with _opened(path) as (file, metadata):
            require(
                metadata["model"] == self._fingerprints[metadata["version"]],
                f"{path} is the memory of another model or language pair, or from before further training, an edit "
                "of the layer or another model.context; name a new file.",
            )
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            damaged = f"{path} is damaged; restore it from a copy, or name a new file."
            require(metadata["version"] == "1" or metadata["checksum"] == _checksum(tensors, metadata), damaged)
            store.count, store.capacity = int(metadata["count"]), int(metadata["capacity"])
            store.restore({name: tensor.to(store.device) for name, tensor in tensors.items()})
            require(metadata["version"] != "1" or store.is_intact(), damaged)
        store.mark_saved()
        return store, metadata.get("checksum")

    def _write(self, store: Store, path: Path, private: bool) -> str:
        tensors = {name: tensor.cpu().contiguous() for name, tensor in store.tensors().items()}
        metadata = {"format": FORMAT, "version": VERSION, "model": self._fingerprints[VERSION]}
        metadata |= {"count": str(store.count), "capacity": str(store.capacity)}
        metadata["checksum"] = _checksum(tensors, metadata)
        with replacing(path, private) as file:
            file.write(save(tensors, metadata))
        return metadata["checksum"]


def require_writable(path: Path) -> None:
    """Check the file, if it exists, and the folder in which its replacement is written."""
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    writable = folder.is_dir() and os.access(folder, os.W_OK) and (not path.exists() or os.access(path, os.W_OK))
    require(writable, f"Cannot write {path}; choose another memory file.")


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, dict[str, str]]]:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            require(metadata.get("format") == FORMAT, f"{path} is not a memory file; name another, or a new one.")
            known = metadata["version"] in ("1", VERSION)
            require(known, f"{path} is a memory of a later version of pcformer; upgrade to read it.")
            yield file, metadata
    except (SafetensorError, OSError, KeyError) as error:
        raise UserError(f"{path} is damaged or no memory file ({in_one_line(error):.100}); name another.") from None


def _read_metadata(path: Path) -> dict[str, str]:
    with _opened(path) as (_, metadata):
        return metadata


def _checksum(tensors: dict[str, Tensor], metadata: dict[str, str]) -> str:
    return digest_of([digest_of_weights(tensors), metadata["count"], metadata["capacity"]])


def fingerprint(parts: Sequence[nn.Module]) -> str:
    """A hash of every weight, and of a user's layer. Packing a model for decoding, in int8 too, does not change it."""
    model = nn.ModuleList(parts)
    digests = {name: digest_of_weights({"weight": tensor}) for name, tensor in model.state_dict().items()}
    for name, layer in _linear_layers(model):
        if isinstance(layer, Int8Linear):
            digests[f"{name}.weight"] = layer.weight_digest
    layers = [type(part) for part in model.modules() if isinstance(part, PredictiveDecoderLayer)]
    return digest_of([digests, code] if (code := digest_of_code(*layers[:1])) else digests)


def _sampled_fingerprint(parts: Sequence[nn.Module]) -> str:
    """A hash of 256 rows of each embedding, the first row of each linear layer, and all vectors."""
    model, digest = nn.ModuleList(parts), hashlib.sha256()
    tables = [part.weight for part in model.modules() if isinstance(part, nn.Embedding)]
    samples = [table[:: 1 + len(table) // 256] for table in tables]
    samples += [one.first_row if isinstance(one, Int8Linear) else one.weight[0] for _, one in _linear_layers(model)]
    for weight in [*samples, *(weight for weight in model.parameters() if weight.ndim == 1)]:
        digest.update(weight.detach().float().cpu().numpy().tobytes())
    return digest.hexdigest()


def _linear_layers(model: nn.Module) -> Iterator[tuple[str, nn.Linear | Int8Linear]]:
    """Without the int8 copy of the output layer, whose unrounded weight the model keeps."""
    for name, part in model.named_modules():
        if isinstance(part, nn.Linear | Int8Linear) and not name.endswith("packed_output"):
            yield name, part
