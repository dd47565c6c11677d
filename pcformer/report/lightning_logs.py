"""Reads the metrics that Lightning's CSVLogger or TensorBoardLogger wrote for a user's own Trainer."""

import csv
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pcformer.config import Config, flatten, load_config
from pcformer.config.yaml_file import read_yaml_mapping
from pcformer.errors import UserError, in_one_line, require
from pcformer.runs.folder import RunFolder

_EVENTS = "events.out.tfevents.*"
_NO_METRICS = "epoch", "hp_metric"


@dataclass(frozen=True)
class LightningLog:
    """A logger's folder, such as lightning_logs/version_0."""

    path: Path
    table: Path | None
    """CSVLogger's file. Without one, the folder holds TensorBoard's events."""

    @classmethod
    def find(cls, path: Path) -> Self | None:
        """The log that `path` names by its folder or by its CSV file."""
        if path.suffix.lower() == ".csv" and path.is_file():
            return cls(path.parent, path)
        if RunFolder(path).metrics.path.exists():
            return None
        if (path / "metrics.csv").is_file():
            return cls(path, path / "metrics.csv")
        if versions := [*path.glob("version_*/hparams.yaml"), *path.glob("*/version_*/hparams.yaml")]:
            newest = max(versions, key=lambda file: file.stat().st_mtime).parent
            raise UserError(f"{path} holds the logs of a Trainer's runs; name one, such as {newest}.")
        return cls(path, None) if any(path.glob(_EVENTS)) else None

    @property
    def source(self) -> Path:
        """What names the run: its folder, unless its CSV file has been renamed."""
        return self.table if self.table and self.table.name != "metrics.csv" else self.path

    @property
    def report(self) -> Path:
        return self.path / "report.html" if self.source == self.path else self.source.with_suffix(".html")

    def read_config(self) -> Config | None:
        """The settings of a `TrainingModule`. Another module has none."""
        try:
            settings = read_yaml_mapping(self.path / "hparams.yaml").get("config")
            return load_config(overrides=flatten(settings)) if isinstance(settings, dict) else None
        except UserError:  # Another module's file may be missing, or hold other settings or Python objects.
            return None

    def read_rows(self) -> list[dict[str, float | None]]:
        """As in metrics.jsonl: by step, with None for a value that was not finite."""
        rows: dict[int, dict[str, float | None]] = {}
        for step, key, value in _csv_values(self.table) if self.table else _event_values(self.path):
            if key not in _NO_METRICS:
                rows.setdefault(step, {})[key] = value if math.isfinite(value) else None
        return [rows[step] | {"step": step} for step in sorted(rows)]


def _csv_values(path: Path) -> Iterator[tuple[int, str, float]]:
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        reader = csv.DictReader(filter(str.strip, file))
        header = reader.fieldnames or []
        require(
            "step" in header,
            f"{path} has no column step: split at commas, its header is {header!s:.100}. Use CSVLogger's own file.",
        )
        try:
            for row in reader:
                yield from ((int(float(row["step"])), key, float(cell)) for key, cell in row.items() if cell)
        except (ValueError, TypeError, csv.Error) as error:
            raise UserError(f"Row {reader.line_num} of {path} is not all numbers ({in_one_line(error)}).") from None


def _event_values(folder: Path) -> Iterator[tuple[int, str, float]]:
    from tensorboard.backend.event_processing.event_accumulator import SCALARS, EventAccumulator

    events = EventAccumulator(str(folder), size_guidance={SCALARS: 0}).Reload()  # 0 keeps every value.
    for key in events.Tags()[SCALARS]:
        yield from ((event.step, key, event.value) for event in events.Scalars(key))
