"""The contents of a memory: how they grow to a bound, how they are searched, and their file."""

import hashlib
import os
import shutil
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from pcformer.errors import UserError, in_one_line, require
from pcformer.kernels.int8 import Int8Linear
from pcformer.memory.entries import HORIZONS, STORED_PREDICTIONS, Contexts, Entries, Moments
from pcformer.memory.evidence import Evidence, Queries, gather_evidence, recency, sums
from pcformer.memory.trust import Trust
from pcformer.model import MemoryState
from pcformer.runs.files import replacing

FORMAT, VERSION = "pcformer-memory", "1"
LEAST_CAPACITY = 16
_FORGOTTEN_SHARE = 8
_FADING_CAPACITIES = 4
_SAMPLED_ROWS = 256


class Observations(NamedTuple):
    """T consecutive positions of a text."""

    contexts: Contexts
    tokens: Tensor
    """(T,): what came next at each."""


class Store(MemoryState):
    """One store serves all rows of a batch, so `select` leaves it as it is. It never holds gradients."""

    def __init__(self, width: int, vocab_size: int, capacity: int, device: torch.device) -> None:
        super().__init__()
        require(capacity >= LEAST_CAPACITY, f"memory_size must be at least {LEAST_CAPACITY} tokens, not {capacity}.")
        self.width, self.vocab_size, self.capacity, self.device = width, vocab_size, capacity, device
        self.reset()

    def reset(self) -> None:
        self.count = 0
        """The tokens read, forgotten ones included."""
        self.entries, self.trust = Entries.none(self.device), Trust()
        self.moments = Moments(*torch.zeros(2, self.width, device=self.device))
        self.totals = torch.zeros(3, len(HORIZONS), self.vocab_size, device=self.device)

    @property
    def room(self) -> int:
        """How many tokens can be written before some are forgotten."""
        return self.capacity - len(self.entries)

    def look_up(self, contexts: Contexts) -> Evidence:
        """What all the entries say about each of these contexts, which are independent of each other."""
        keys, _ = self.moments.keys(contexts.vectors, self.count, in_order=False)
        positions = torch.full((len(keys),), self.count, device=self.device)
        likeliest = contexts.log_probabilities.topk(STORED_PREDICTIONS).indices
        return gather_evidence(self.entries, self.totals, self.count, Queries(contexts, keys, likeliest, positions))

    @torch.no_grad()
    def write(self, observations: Observations) -> Evidence:
        """File the observations, and return what each position could know before its own token came."""
        contexts, came = observations.contexts, observations.tokens[:, None]
        keys, moments = self.moments.keys(contexts.vectors, self.count, in_order=True)
        positions = self.count + torch.arange(len(came), device=self.device)
        likeliest = contexts.log_probabilities.topk(STORED_PREDICTIONS).indices
        tokens = torch.cat([came, likeliest], 1)
        probabilities = contexts.log_probabilities.gather(1, tokens).exp()
        probabilities[:, 1:] *= likeliest != came
        new = Entries(keys, contexts.recent, tokens, probabilities, positions)
        entries, count = self.entries + new, self.count + len(new)
        evidence = gather_evidence(entries, self.totals, self.count, Queries(contexts, keys, likeliest, positions))
        totals = sums(new, recency(count - 1 - positions), tokens, self.vocab_size)
        totals.addcmul_(self.totals, recency(positions.new_tensor([len(new)])))
        self.entries, self.totals, self.moments, self.count = self._bounded(entries), totals, moments, count
        return evidence

    def _bounded(self, entries: Entries) -> Entries:
        """A full memory forgets the eighth of its entries that is worth least."""
        if len(entries) < self.capacity:
            return entries
        kept = self.worth(entries).topk(self.capacity - self.capacity // _FORGOTTEN_SHARE, sorted=False)
        return entries[kept.indices.sort().values]

    def worth(self, entries: Entries) -> Tensor:
        """The size of each entry's error. It fades, or old surprises would leave no room for anything new."""
        ages = entries.positions[-1] - entries.positions
        return entries.surprisal * torch.exp(-ages / (_FADING_CAPACITIES * self.capacity))

    def tensors(self) -> dict[str, Tensor]:
        """What its file holds."""
        return vars(self.entries) | self.moments._asdict() | {"totals": self.totals}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        entries = Entries(*(tensors[one.name] for one in fields(Entries)))
        moments = Moments(*(tensors[name] for name in Moments._fields))
        self.entries, self.totals, self.moments, self.trust = entries, tensors["totals"], moments, Trust()

    def save(self, path: Path, model: str) -> None:
        """`model` is the `fingerprint` of the model whose errors these are."""
        tensors = self.tensors()
        metadata = {"format": FORMAT, "version": VERSION, "model": model, "count": str(self.count)}
        metadata["capacity"] = str(self.capacity)
        require_writable(path)
        try:
            with replacing(path.resolve()) as file:  # A link to a shared memory stays a link.
                if path.exists():  # It gives away the text that was read, so it stays as private as it was.
                    shutil.copymode(path, file.name)
                file.write(save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, metadata))
        except OSError as error:
            raise UserError(f"Cannot write {path} ({error.strerror}); choose another memory file.") from None

    def load(self, path: Path, model: str, resized: bool = True) -> None:
        """Unless `resized`, the file's capacity replaces this one's."""
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                _check_origin(metadata, path, model)
                tensors = {name: file.get_tensor(name).to(self.device, copy=True) for name in file.keys()}  # noqa: SIM118
            self.restore(tensors)
            self.count = int(metadata["count"])
            self.capacity = self.capacity if resized else int(metadata["capacity"])
        except (SafetensorError, OSError, KeyError) as error:
            detail = in_one_line(error)
            raise UserError(f"{path} is damaged or no memory file ({detail:.100}); name another file.") from None
        require(
            len(self.entries) < self.capacity,
            f"{path} holds {len(self.entries):,} tokens, and memory_size {self.capacity:,} would lose some; raise it.",
        )


def require_writable(path: Path) -> None:
    """The file, if it exists, and the folder in which its successor is made."""
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    writable = folder.is_dir() and os.access(folder, os.W_OK) and (not path.exists() or os.access(path, os.W_OK))
    require(writable, f"Cannot write {path}; choose another memory file.")


def _check_origin(metadata: dict[str, str], path: Path, model: str) -> None:
    require(metadata.get("format") == FORMAT, f"{path} is not a memory file; name another, or a new one.")
    require(metadata["version"] == VERSION, f"{path} is a memory of a later version of pcformer; upgrade to read it.")
    require(
        metadata["model"] == model,
        f"{path} is the memory of another model or language pair, or from before further training; name a new file.",
    )


def fingerprint(*parts: nn.Module) -> str:
    """A hash of the norms, gains and biases, of a sample of each embedding, and of each linear map's first row.

    Training changes some of these, even if it is LoRA's. Packing for decoding does not, so a memory serves both forms.
    """
    model, digest = nn.ModuleList(parts), hashlib.sha256()
    tables = [part.weight for part in model.modules() if isinstance(part, nn.Embedding)]
    samples = [table[:: 1 + len(table) // _SAMPLED_ROWS] for table in tables]
    maps = (part for name, part in model.named_modules() if not name.endswith("packed_output"))
    samples += [_first_row(part) for part in maps if isinstance(part, nn.Linear | Int8Linear)]
    for weight in [*samples, *(weight for weight in model.parameters() if weight.ndim == 1)]:
        digest.update(weight.detach().float().cpu().numpy().tobytes())
    return digest.hexdigest()


def _first_row(layer: nn.Linear | Int8Linear) -> Tensor:
    return layer.first_row if isinstance(layer, Int8Linear) else layer.weight[0]
