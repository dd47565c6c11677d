"""Reading and writing the tensors of a run, and refusing those that are damaged."""

import errno
import json
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from pcformer.errors import UserError, in_one_line, require
from pcformer.fingerprint import digest_of_weights
from pcformer.runs.files import replacing
from pcformer.runs.folder import RunFolder

_HEADER_START = 8


def save_weights(folder: RunFolder, weights: Mapping[str, Tensor], layer: str) -> None:
    """Write model.safetensors, with the layer's name and a checksum, which the format itself lacks."""
    tensors = {name: tensor.cpu().contiguous() for name, tensor in weights.items()}
    metadata = {"layer": layer, "sha256": digest_of_weights(tensors)}
    content = save(tensors, metadata)
    # safetensors writes its metadata in random order, and equal weights should give equal files.
    size = int.from_bytes(content[:_HEADER_START], "little")
    header = json.loads(content[_HEADER_START : _HEADER_START + size]) | {"__metadata__": metadata}
    with replacing(folder.weights) as file:
        file.write(content[:_HEADER_START])
        file.write(json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode().ljust(size))
        file.write(memoryview(content)[_HEADER_START + size :])


def load_weights(folder: RunFolder) -> dict[str, Tensor]:
    damaged = f"{folder.weights} is damaged"
    try:
        with safe_open(folder.weights, "pt") as file:
            weights = {name: file.get_tensor(name) for name in file.offset_keys()}
            checksum = (file.metadata() or {}).get("sha256")
    except SafetensorError as error:
        raise UserError(f"{damaged}: {in_one_line(error):.200}") from None
    if checksum:
        require(checksum == digest_of_weights(weights), f"{damaged}: its checksum does not match. Copy it again.")
    return weights


def is_intact(path: Path) -> bool:
    """torch.save writes a zip archive, whose checksums torch.load does not check."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception as error:
        _raise_if_not_damage(error)
        return False


def read_if_intact(path: Path) -> Any:
    """A file of torch.save, opened without running pickled code. None if it is damaged or holds such code."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True) if is_intact(path) else None
    except Exception as error:
        _raise_if_not_damage(error)
        return None


def _raise_if_not_damage(error: Exception) -> None:
    """A damaged archive fails in many ways. Only an I/O error or a lack of memory says nothing about the file."""
    unreadable = isinstance(error, OSError) and error.errno not in (None, errno.EINVAL, errno.ENOENT)
    if unreadable or is_out_of_memory(error):
        raise error


def is_out_of_memory(error: Exception) -> bool:
    """Only the GPU's own allocator has an exception class for it."""
    words = "out of memory|can't allocate memory|bad_alloc|ALLOC_FAILED"
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(re.search(words, str(error)))
