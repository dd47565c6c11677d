"""Sequences of frames, standardised and cut into windows. A target is the next frame, or NaN where none counts."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from pcformer.config import DataConfig
from pcformer.data.batches import Batch, LazyBatches, shuffled
from pcformer.data.holdout import held_out
from pcformer.data.module import Split, SplitData
from pcformer.data.readers.recordings import Layout, Recording, blocks, cut, frame_count, frame_files, read_recordings
from pcformer.data.readers.sources import own_path
from pcformer.data.splits import Splits
from pcformer.errors import UserError, did_you_mean, require
from pcformer.fingerprint import digest_of, digest_of_files
from pcformer.runs.files import read_json, write_json

FILE_NAME = "streams.json"


@dataclass(frozen=True)
class Channels:
    """One stream's part of a frame."""

    name: str
    predicted: bool
    mean: np.ndarray
    """Shaped like one frame of the stream, as is `deviation`."""
    deviation: np.ndarray

    @classmethod
    def fit(cls, name: str, predicted: bool, sequences: Sequence[np.ndarray]) -> Self:
        # Subtracting the first frame avoids cancellation, and makes the variance of a constant channel exactly zero.
        origin, count = np.array(sequences[0][0], np.float64), sum(map(len, sequences))
        sums = np.zeros((2, origin.size))
        for frames in sequences:
            for _, block in blocks(frames):
                offsets = block - origin.ravel()
                sums += offsets.sum(0), np.square(offsets).sum(0)
        shift, square = sums / count
        variance = square - shift**2
        if origin.ndim >= 2:  # Scaled by its own variance, a pixel that seldom changes would dominate the loss.
            variance.fill(variance.mean())
        deviation = np.sqrt(np.where(variance > 0, variance, 1))
        return cls(name, predicted, origin + shift.reshape(origin.shape), deviation.reshape(origin.shape))


@dataclass(frozen=True)
class FrameCodec:
    """A vector holds each stream flattened, as (x - mean) / deviation. The predicted streams come first."""

    streams: Sequence[Channels]
    sample_rate: int | None = None

    @classmethod
    def fit(cls, recordings: Sequence[Recording], layout: Layout, observed: Collection[str]) -> Self:
        for name in observed:
            hint = did_you_mean(name, layout.shapes)
            require(name in layout.shapes, f"The data has no stream {name} for data.frames.observed.{hint}")
        require(set(layout.shapes) - set(observed), "data.frames.observed names every stream; leave one to predict.")
        names = sorted(layout.shapes, key=lambda name: (name in observed, name))
        streams = [Channels.fit(name, name not in observed, [each[name] for each in recordings]) for name in names]
        return cls(streams, layout.sample_rate)

    @classmethod
    def load(cls, folder: Path) -> Self:
        path = folder / FILE_NAME
        require(path.is_file(), f"{folder} has no {FILE_NAME}; restore it from a copy of the run.")
        saved = read_json(path)
        try:
            streams = [
                Channels(each["name"], each["predicted"], *np.array([each["mean"], each["deviation"]], np.float64))
                for each in saved["streams"]
            ]
            return cls(streams, saved["sample_rate"])
        except (KeyError, TypeError, ValueError):
            raise UserError(f"{path} is damaged; restore it from a copy of the run.") from None

    def save(self, folder: Path) -> None:
        streams = [
            vars(each) | {"mean": each.mean.tolist(), "deviation": each.deviation.tolist()} for each in self.streams
        ]
        write_json(folder / FILE_NAME, {"sample_rate": self.sample_rate, "streams": streams})

    @property
    def layout(self) -> Layout:
        return Layout({stream.name: stream.mean.shape for stream in self.streams}, self.sample_rate)

    @property
    def channels(self) -> int:
        return sum(stream.mean.size for stream in self.streams)

    @cached_property
    def predicted(self) -> dict[str, int]:
        """The number of channels in each predicted stream."""
        return {stream.name: stream.mean.size for stream in self.streams if stream.predicted}

    @property
    def predicted_channels(self) -> int:
        return sum(self.predicted.values())

    def encode(self, recording: Recording) -> np.ndarray:
        """(time, channels)"""
        parts = ((recording[stream.name] - stream.mean) / stream.deviation for stream in self.streams)
        return np.concatenate([part.reshape(len(part), -1) for part in parts], 1, dtype=np.float32)

    def decode(self, vector: np.ndarray, centred: bool = False) -> dict[str, np.ndarray]:
        """One predicted vector as streams in their own units. A `centred` one, such as a spread, is only rescaled."""
        parts = np.split(vector, np.cumsum(list(self.predicted.values()))[:-1])
        return {
            stream.name: part.reshape(stream.mean.shape) * stream.deviation + (0 if centred else stream.mean)
            for stream, part in zip(self.streams, parts, strict=False)
        }


class Window(NamedTuple):
    recording: Recording
    start: int
    unscored: int = 0
    """How many of its first positions are only history."""


class RecordingSplits(Splits[list[Recording]]):
    cure = ".npy, .npz or .wav files"

    def __init__(self, config: DataConfig, layout: Layout | None) -> None:
        super().__init__(config)
        self._layout = layout

    def layout(self) -> Layout:
        """The model's, or else that of the training files."""
        if self._layout is None:
            self["train"]
        assert self._layout is not None
        return self._layout

    def find(self, split: Split) -> list[Path]:
        pattern = own_path(self.config, split)
        return frame_files(super().find(split), pattern) if pattern else []

    def read(self, split: Split) -> list[Recording]:
        layout = self._layout if split == "train" else self.layout()
        recordings, found = read_recordings(self.required_files(split), self.config.frames, layout)
        self._layout = layout or found
        return recordings

    def hold_out(self, whole: list[Recording]) -> tuple[list[Recording], list[Recording]]:
        """Whole sequences at random or, if there is only one, its start and its end."""
        if len(whole) > 1:
            held = held_out(len(whole), self.config, "There is one sequence", "permutation")
            return list(compress(whole, ~held)), list(compress(whole, held))
        count = frame_count(whole[0])
        border = count - max(2, round(self.config.holdout * count))
        require(border >= 2, f"One sequence of {count} frames is too short to hold out a part; set data.valid.")
        return [cut(whole[0], 0, border)], [cut(whole[0], border)]


class FramesData(SplitData[FrameCodec]):
    @cached_property
    def splits(self) -> RecordingSplits:
        return RecordingSplits(self.config.data, self.given_codec.layout if self.given_codec else None)

    @cached_property
    def codec(self) -> FrameCodec:
        observed = self.config.data.frames.observed_names
        return self.given_codec or FrameCodec.fit(self.recordings("train"), self.splits.layout(), observed)

    @cached_property
    def hashes(self) -> dict[str, str]:
        data, train = self.config.data, digest_of_files(self.splits.required_files("train"))
        valid = (
            digest_of_files(self.splits.files("valid")) if data.valid else digest_of([train, data.holdout, data.seed])
        )
        return {"train": train, "valid": valid}

    def recordings(self, split: Split) -> list[Recording]:
        return self.splits[split]

    def prepare(self) -> dict[str, Any]:
        train, valid = self.recordings("train"), self.recordings("valid")
        return {
            "train_sequences": len(train),
            "train_frames": sum(map(frame_count, train)),
            "valid_sequences": len(valid),
            "valid_frames": sum(map(frame_count, valid)),
            "channels": self.codec.channels,
            "predicted_channels": self.codec.predicted_channels,
        }

    @property
    def rows_per_step(self) -> int:
        return max(1, self.config.train.batch_tokens // self._training_size)

    def steps_per_epoch(self) -> float:
        return len(self._slots) / self.rows_per_step

    def training_rows(self, step: int) -> np.ndarray:
        """(rows, 2): a sequence and a start. Starts are jittered, so that each epoch cuts the sequences elsewhere."""
        size, seed, rows = self._training_size, self.config.seed, self.rows_per_step
        sequence, start, last_start = self._slots[shuffled(len(self._slots), seed, step * rows, rows)].T
        shift = np.random.default_rng([seed, step]).integers(size, size=rows) - size // 2
        return np.stack([sequence, (start + shift).clip(0, last_start)], 1)

    def training_batch(self, rows: np.ndarray, rng: np.random.Generator) -> Batch:
        recordings = self.recordings("train")
        return self._batch([Window(recordings[sequence], start) for sequence, start in rows], self._training_size)

    def evaluation_batches(self, split: Split) -> Sequence[Batch]:
        return self.sliding_windows(self.recordings(split))

    def sliding_windows(self, recordings: Sequence[Recording]) -> Sequence[Batch]:
        """Each frame after a sequence's first is a target once, with the history that frame-by-frame decoding has."""
        context, size = self.config.model.context, self._window_size(recordings)
        overlap, rows = context // 2, max(1, self.evaluation_batch_tokens // size)
        windows = [
            Window(recording, start, overlap if start else 0)
            for recording in recordings
            for start in range(0, max(1, frame_count(recording) - 1 - overlap), context - overlap)
        ]
        groups = [windows[first : first + rows] for first in range(0, len(windows), rows)]
        return LazyBatches(lambda group: self._batch(group, size), groups)

    def _batch(self, windows: Sequence[Window], size: int) -> Batch:
        inputs = np.zeros((len(windows), size, self.codec.channels), np.float32)
        targets = np.full((len(windows), size, self.codec.predicted_channels), np.nan, np.float32)
        lengths = []
        for row, (recording, start, unscored) in enumerate(windows):
            frames = self.codec.encode(cut(recording, start, start + size + 1))
            lengths.append(len(frames) - 1)
            inputs[row, : lengths[-1]] = frames[:-1]
            targets[row, unscored : lengths[-1]] = frames[1 + unscored :, : targets.shape[-1]]
        return Batch(torch.from_numpy(inputs), torch.from_numpy(targets), torch.tensor(lengths))

    def _window_size(self, recordings: Sequence[Recording]) -> int:
        return min(self.config.model.context, max(map(frame_count, recordings)) - 1)

    @cached_property
    def _training_size(self) -> int:
        return self._window_size(self.recordings("train"))

    @cached_property
    def _slots(self) -> np.ndarray:
        """(windows, 3): the sequence and start of windows that tile the training split, and the last start there."""
        size, counts = self._training_size, map(frame_count, self.recordings("train"))
        return np.array(
            [
                (sequence, start, max(0, count - 1 - size))
                for sequence, count in enumerate(counts)
                for start in range(0, count - 1, size)
            ]
        )
