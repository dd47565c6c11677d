"""The run folder: where each file lives, its log of metrics, and who may write there."""

import json
import os
import re
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from filelock import Timeout
from safetensors import SafetensorError, safe_open

from pcformer.config import Config, dump_config, expand_home, load_config
from pcformer.config.reading import FORMAT_VERSION
from pcformer.config.yaml_file import read_yaml_mapping
from pcformer.console import say
from pcformer.errors import UserError, require
from pcformer.runs.files import PARTIAL_SUFFIX, acquire_lock, read_json, to_json, write_json, write_text

Row = dict[str, float]


@dataclass(frozen=True)
class MetricsLog:
    path: Path

    def read(self) -> list[Row]:
        """Every whole line. A live or killed run may end in half a line, which is left out."""
        rows = []
        for number, row in self._numbered_rows():
            require(row, f"Line {number} of {self.path} is damaged; delete that line.")
            rows.append(row)
        return rows

    def append(self, row: Row) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(to_json(row) + "\n")

    def sync(self) -> None:
        """Force the lines to disk, so that a checkpoint never outlives the metrics that led to it."""
        with self.path.open("ab") as file:
            os.fsync(file.fileno())

    def rewind(self, step: int) -> None:
        """Drop the lines that a start from `step` is about to write again, and those that a crash garbled."""
        if self.path.exists():
            kept = [row for _, row in self._numbered_rows() if row and step and row["step"] <= step]
            write_text(self.path, "".join(to_json(row) + "\n" for row in kept))

    def _numbered_rows(self) -> list[tuple[int, Row]]:
        lines = self.path.read_bytes().split(b"\n")[:-1] if self.path.exists() else []
        return [(number, _parsed(line)) for number, line in enumerate(lines, 1) if line.strip()]


def _parsed(line: bytes) -> Row:
    """Empty if the line is damaged."""
    try:
        row = json.loads(line)
    except ValueError:
        return {}
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else {}


LOCK_NAME = ".lock"
_LOG_SUFFIXES = (".log", ".out", ".err")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = expand_home(path)
        self.source = self.path
        """The path that the user gave: this folder, or the Lightning checkpoint that it was unpacked from."""
        self.config = self.path / "config.yaml"
        self.metrics = MetricsLog(self.path / "metrics.jsonl")
        self.weights = self.path / "model.safetensors"
        self.summary = self.path / "summary.json"
        self.samples = self.path / "samples.json"
        self.report = self.path / "report.html"
        self.wandb_id = self.path / "wandb-id"
        self.lightning = self.path / "lightning"
        self.diverged = self.path / "diverged"
        self.origin = self.path / "pretrained.json"
        self.base = self.path / "frozen-base"
        self.symbols = self.path / "symbols.json"
        self.fingerprints = self.path / "fingerprints.json"
        self.token_ids = self.path / "token-ids.json"
        self.tensorboard = self.path / "tensorboard"

    @classmethod
    def existing(cls, path: str | Path) -> Self:
        """A run folder, or a temporary one that holds what a Lightning checkpoint of a `TrainingModule` does."""
        folder = cls(path)
        if _is_checkpoint(source := folder.path):
            from pcformer.runs.packed import unpacked  # It imports torch, which a report does not need.

            folder = cls(unpacked(source))
            folder.source, folder.report = source, source.with_suffix(".html")
        if not folder.config.is_file():
            raise UserError(f"{path} is not a run folder: {_instead(folder.path)}.")
        return folder

    def read_config(self) -> Config:
        return load_config(self.config)

    def write_config(self, config: Config) -> None:
        write_text(self.config, dump_config(config, self.format_version()))

    def format_version(self) -> int:
        """A run keeps the version under which it began, since that says how its command is read."""
        begun = self.config.is_file() and self.has_work()
        return read_yaml_mapping(self.config).get("format_version", FORMAT_VERSION) if begun else FORMAT_VERSION

    def layer_name(self) -> str:
        """Of the layer that the weights were trained with. Empty if the folder has no weights that open."""
        with suppress(OSError, SafetensorError), safe_open(self.weights, "numpy") as file:
            return (file.metadata() or {}).get("layer", "")
        return ""

    def read_summary(self) -> dict[str, Any]:
        """The final metrics; empty until the run has finished. Only the run's owner gets its `samples`."""
        if not self.summary.exists():
            return {}
        summary = {"samples": []} | read_json(self.summary)  # Earlier releases kept the samples in that file.
        with suppress(FileNotFoundError, PermissionError):
            summary["samples"] = read_json(self.samples)
        return summary

    def write_summary(self, summary: dict[str, Any]) -> None:
        """The samples quote the user's data, so they go into a private file. The summary marks the run as finished."""
        if summary["samples"]:
            write_json(self.samples, summary["samples"], private=True)
        write_json(self.summary, {key: value for key, value in summary.items() if key != "samples"})

    def read_fingerprints(self) -> dict[str, Any]:
        """Of the code of the `layer` and the `task`, and of the `data`. Empty for a run of format 1 or 2."""
        return read_json(self.fingerprints) if self.fingerprints.exists() else {}

    def has_work(self) -> bool:
        """Whether starting afresh here would lose anything."""
        return self.weights.exists() or bool(self.checkpoint_steps())

    def require_ours(self) -> None:
        """Refuse a folder of other things than logs. A run writes its config.yaml before anything else."""
        unused = is_unused(self.path)
        is_run = self.config.is_file() and b"format_version:" in self.config.read_bytes()
        require(is_run or unused, f"{self.path} is not empty and holds no run; choose another --out.")

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step}.ckpt"

    def checkpoint_steps(self) -> list[int]:
        """The steps that have a checkpoint, newest first."""
        names = (re.fullmatch(r"step-(\d+)\.ckpt", path.name) for path in self.path.glob("checkpoints/*"))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def rewind(self, step: int) -> None:
        """Clear what was written after the state at `step`. Only the lock's holder may call this."""
        stale = [self.summary, self.samples, *self.path.glob(f"*{PARTIAL_SUFFIX}")]
        stale += self.path.glob(f"checkpoints/*{PARTIAL_SUFFIX}")
        if not self.has_work():  # An earlier start may have had other settings.
            stale += [self.report, self.wandb_id, self.diverged, self.origin, *self.path.glob("tokenizer.*")]
            shutil.rmtree(self.base, ignore_errors=True)
        for path in stale:
            path.unlink(missing_ok=True)
        self._set_aside_what_cannot_be_resumed(step)
        self.metrics.rewind(step)

    def _set_aside_what_cannot_be_resumed(self, step: int) -> None:
        for damaged in [self.checkpoint(later) for later in self.checkpoint_steps() if later > step]:
            damaged.replace(damaged.with_suffix(".damaged"))
        if self.weights.exists() and not self.checkpoint(step).exists():
            written = time.strftime("%Y%m%d-%H%M%S", time.localtime(self.weights.stat().st_mtime))
            kept = self.weights.replace(self.path / f"abandoned-{written}.safetensors")
            say(f"The weights that it had reached are kept as {kept}.")


def is_run(path: str | Path) -> bool:
    """Whether it is a run folder or a Lightning checkpoint."""
    folder = RunFolder(path)
    return folder.config.is_file() or _is_checkpoint(folder.path)


def _is_checkpoint(path: Path) -> bool:
    return path.suffix.lower() == ".ckpt" and path.is_file()


def _instead(path: Path) -> str:
    """What stands where a run was expected, such as a file of a run, or the folder of a comparison."""
    if not path.exists():
        return "it does not exist"
    above = [config for parent in path.parents[:2] for config in parent.glob("config.yaml")]
    configs = [*sorted(path.glob("*/config.yaml")), *sorted(path.glob("runs/*/config.yaml")), *above]
    return f"name one, such as {configs[0].parent}" if configs else "it has no config.yaml"


def is_unused(folder: Path, but_for: Collection[Path] = ()) -> bool:
    """Whether it holds nothing but hidden files, half-written files and logs, such as a scheduler's."""
    return all(path in but_for or path.name.endswith((PARTIAL_SUFFIX, *_LOG_SUFFIXES)) for path in folder.glob("[!.]*"))


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the only writer of a folder."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = acquire_lock(folder / LOCK_NAME, timeout=0)
    except Timeout:
        raise UserError(f"Another process is writing {folder}; wait for it, or choose another --out.") from None
    except OSError as error:
        raise UserError(f"Cannot write to {folder} ({error.strerror}); choose another --out.") from None
    with lock:
        yield
