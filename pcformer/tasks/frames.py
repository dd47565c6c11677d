"""Predicting the next frame of continuous streams."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from pcformer.config import Config
from pcformer.console import say
from pcformer.data.batches import Batch
from pcformer.data.frames import FrameCodec, FramesData
from pcformer.data.module import Codec, Split
from pcformer.data.readers.recordings import (
    Recording,
    Streams,
    as_recording,
    cut,
    frame_count,
    frame_files,
    hop_samples,
    read_recordings,
)
from pcformer.data.readers.sources import find_files
from pcformer.data.tokenizer import Tokenizer
from pcformer.decoding.frames import PROMPT_FRAMES, FrameStream, roll_out
from pcformer.errors import UserError, require
from pcformer.kernels.matmul import full_precision
from pcformer.model import Decoder, DecoderOutput
from pcformer.model.decoder import LayerClass
from pcformer.model.state import real_positions
from pcformer.report.frame_surprise import FrameSurprise
from pcformer.report.surprise import SurpriseReport
from pcformer.tasks.measurement import Measurement, layer_errors
from pcformer.tasks.model import TaskModel
from pcformer.tasks.settings import Unused
from pcformer.tasks.task import Metric, Metrics, Task

MIN_VARIANCE = 1e-4
"""Without a floor, the likelihood of a channel that can be predicted exactly has no maximum."""
ROLLOUT_ROWS = 64
ROLLOUT_VALUES = 2**27


class FramesModel(TaskModel):
    """A linear map into the decoder and one out of it, both outside autocast: bf16 would round small changes away."""

    capturable = True

    def __init__(self, config: Config, codec: FrameCodec, layer: LayerClass) -> None:
        super().__init__()
        self.streams, self.predicted = codec.predicted, codec.predicted_channels
        self.gaussian = config.data.frames.loss == "gaussian"
        self.embedding = nn.Linear(codec.channels, config.model.width)
        self.decoder = Decoder(config.model, layer)
        # A new model repeats the last frame. Through `carry`, that needs no room in the residual stream.
        self.carry = nn.Parameter(torch.ones(self.predicted))
        self.head = nn.Linear(config.model.width, self.predicted * (2 if self.gaussian else 1))
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def embed(self, frames: Tensor) -> Tensor:
        with torch.autocast(frames.device.type, enabled=False):
            return self.embedding(frames)

    def predict(self, hidden: Tensor, frames: Tensor) -> tuple[Tensor, Tensor | None]:
        """The next frame's mean, carry * x[t] + head(hidden[t]), and with the Gaussian loss its log-variance."""
        with torch.autocast(hidden.device.type, enabled=False):
            change, *rest = self.head(full_precision(hidden)).split(self.predicted, -1)
        mean = self.carry * frames[..., : self.predicted] + change
        if not self.gaussian:
            return mean, None
        floor = math.log(MIN_VARIANCE)
        return mean, floor + nn.functional.softplus(rest[0] - floor)

    def logits(self, batch: Batch) -> Tensor:
        """(B, T, channels): the predicted next frames, which take the place of logits in this task."""
        return self.predict(self.decode(batch).hidden, batch.inputs)[0]

    def measured_positions(self, batch: Batch) -> Tensor:
        return real_positions(batch.row_lengths(), batch.inputs.shape[1]) & ~batch.targets[..., 0].isnan()

    def target_count(self, batch: Batch) -> Tensor:
        return self.measured_positions(batch).sum()

    def frame_losses(self, output: DecoderOutput, batch: Batch) -> Tensor:
        """(B, T): the mean over channels of d^2, or of (d^2 exp(-v) + v + ln 2 pi) / 2, with d = x[t+1] - mean."""
        mean, log_variance = self.predict(output.hidden, batch.inputs)
        terms = (batch.targets.nan_to_num() - mean).square()
        if log_variance is not None:
            terms = (terms * torch.exp(-log_variance) + log_variance + math.log(2 * math.pi)) / 2
        return terms.mean(-1)

    def summed_loss(self, output: DecoderOutput, batch: Batch) -> Tensor:
        return self.frame_losses(output, batch).where(self.measured_positions(batch), 0).sum()

    def frame_errors(self, output: DecoderOutput, batch: Batch) -> dict[str, Tensor]:
        """(B, T) each: the squared error of the model and of repeating the last frame, in all and by stream."""
        mean, _ = self.predict(output.hidden, batch.inputs)
        errors: dict[str, Tensor] = {}
        for metric, guess in {"mse": mean, "last_frame_mse": batch.inputs[..., : self.predicted]}.items():
            squares = (batch.targets - guess).square()
            parts = zip(self.streams, squares.split(list(self.streams.values()), -1), strict=True)
            errors |= {metric: squares.mean(-1)} | {f"{metric}/{name}": part.mean(-1) for name, part in parts}
        return errors

    def metric_sums(self, output: DecoderOutput, batch: Batch) -> dict[str, Tensor]:
        measured = self.measured_positions(batch)
        return {name: errors[measured].sum() for name, errors in self.frame_errors(output, batch).items()}

    def propose(self, batch: Batch) -> Tensor:
        """The predicted mean, beside the true next frame of the streams that are only observed."""
        return torch.cat([self.logits(batch), batch.inputs[..., self.predicted :].roll(-1, dims=1)], -1)


class FramesTask(Task[FrameCodec, FramesData, FramesModel]):
    data_class = FramesData
    purpose = "predicting the next frame of a stream"
    judged_by: ClassVar = {"mse": Metric("mean squared error"), "loss": Metric("loss per channel")}
    reads = "data.frames.", "curriculum."

    @classmethod
    def inherited_codec(cls, config: Config, tokenizer: Tokenizer | None, codec: Codec | None) -> Codec | None:
        """From a model of text only the decoder carries over, and the data makes its own codec."""
        if not isinstance(codec, FrameCodec):
            return None
        theirs, ours = [stream.name for stream in codec.streams if not stream.predicted], config.data.frames
        named = ",".join(theirs) or "null"
        require(
            ours.observed is None or set(ours.observed_names) == set(theirs),
            f"{config.model.pretrained} was trained with data.frames.observed {named}, and its weights depend on that; "
            "leave the setting out, or train without model.pretrained.",
        )
        if theirs and ours.observed is None:
            say(f"As in {config.model.pretrained}, data.frames.observed is {named}.")
        return codec

    @staticmethod
    def load_codec(folder: Path) -> FrameCodec:
        return FrameCodec.load(folder)

    def build_model(self, layer: LayerClass) -> FramesModel:
        return FramesModel(self.config, self.codec, layer)

    def unused_settings(self, data: FramesData | None = None) -> Unused:
        yield from super().unused_settings(data)
        if not self.codec.sample_rate:
            yield ("data.frames.mel_bands", "data.frames.window_ms", "data.frames.hop_ms"), "the data is not sound"

    def final_metrics(self, data: FramesData, split: Split, measurement: Measurement) -> Metrics:
        return {"frames": measurement.targets, "sequences": len(data.recordings(split))}

    def stream(self) -> FrameStream:
        """A new decoding state, whose `step` reads one frame and predicts the next."""
        return FrameStream(self.model.eval(), self.codec, self.device)

    def surprise_report(self, path: Path | None, text: str | None, sequence: int | None) -> SurpriseReport:
        if path is None:
            raise UserError("A frames run reads no text; give it --input FILE.")
        return self.surprise(path, sequence)

    def surprise(self, path: str | Path, sequence: int | None = None) -> FrameSurprise:
        """The error at each frame of one sequence in a file: by default, the first."""
        files = frame_files(find_files(str(path)), path)
        recordings, _ = read_recordings(files, self.config.data.frames, self.codec.layout)
        last = len(recordings) - 1
        if sequence is None and last:
            say(f"{path} holds {last + 1:,} sequences. This is the first; --sequence chooses another.")
        require(0 <= (sequence or 0) <= last, f"{path} has no sequence {sequence}; choose one from 0 to {last}.")
        if self.codec.sample_rate and not self.model.gaussian:
            say(
                "In sound, the squared error is often highest at an ordinary pause. "
                "To find anomalies, train with --data.frames.loss gaussian."
            )
        return self.surprise_of(recordings[sequence or 0])

    @torch.inference_mode()
    def surprise_of(self, streams: Streams) -> FrameSurprise:
        """As `surprise`, for arrays shaped (time, ...) under the streams' names."""
        recording = as_recording(streams, self.codec.layout)
        model, layers = self.model.eval(), defaultdict[int, list[float]](list)
        by_frame = defaultdict[str, list[float]](lambda: [math.nan])
        # A frame's error in a layer arises when it is read, so a further frame makes the last one an input too.
        extended = {name: np.concatenate([frames, frames[-1:]]) for name, frames in recording.items()}
        for batch in self.open_data()[0].sliding_windows([extended]):
            batch = batch.to(self.device)
            output, fresh = model.decode(batch), model.measured_positions(batch)
            for layer, errors in enumerate(layer_errors(output)[:, fresh].tolist()):
                layers[layer] += errors
            curves = model.frame_errors(output, batch) | {"loss": model.frame_losses(output, batch)}
            for name, values in curves.items():
                by_frame[name] += values[fresh].tolist()
        for curve in by_frame.values():
            curve.pop()
        rate = self.codec.sample_rate
        return FrameSurprise(
            mse=by_frame["mse"],
            last_frame_mse=by_frame["last_frame_mse"],
            streams={name: by_frame[f"mse/{name}"] for name in model.streams},
            errors=list(layers.values()),
            surprisal=by_frame["loss"] if model.gaussian else None,
            frame_seconds=hop_samples(rate, self.config.data.frames) / rate if rate else None,
        )

    def rollout(
        self,
        data: str | Path | None = None,
        split: Split = "valid",
        length: int = 1024,
        inject_every: Sequence[int | None] = (1, 4, 16, None),
    ) -> list[dict[str, Any]]:
        """The error by position while the model reads its own frames, for `length` frames or until the data ends."""
        require(length >= 1, f"A rollout needs at least 1 frame, not {length}.")
        module, split = self.open_data(data, split)
        rows = [torch.from_numpy(self.codec.encode(row)) for row in self._stretches(module.recordings(split), length)]
        truth = pad_sequence(rows, batch_first=True).to(self.device)
        lengths = torch.tensor([len(row) for row in rows], device=self.device)
        model, penalty = self.model.eval(), self.config.objective.predictor_penalty
        return [record for every in inject_every for record in roll_out(model, truth, lengths, every, penalty)]

    def _stretches(self, recordings: Sequence[Recording], length: int) -> list[Recording]:
        """An even sample of stretches that do not overlap, each of a prompt and up to `length` frames more."""
        size = min(PROMPT_FRAMES + length, max(map(frame_count, recordings)))
        require(size > PROMPT_FRAMES, f"A rollout needs a sequence of more than {PROMPT_FRAMES} frames.")
        stretches = [
            cut(recording, start, start + size)
            for recording in recordings
            if frame_count(recording) > PROMPT_FRAMES
            for start in range(0, max(1, frame_count(recording) - size + 1), size)
        ]
        rows = min(len(stretches), ROLLOUT_ROWS, max(1, ROLLOUT_VALUES // (size * self.codec.channels)))
        return [stretches[row] for row in np.linspace(0, len(stretches) - 1, rows, dtype=int)]
