"""Predicting frames one at a time: from a live source, or from the model's own output."""

import math
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from pcformer.data.frames import FrameCodec
from pcformer.data.readers.recordings import Streams, as_recording
from pcformer.decoding.rollout import segment_means, step_errors
from pcformer.decoding.session import Session
from pcformer.model import Decoder

PROMPT_FRAMES = 8
SEGMENTS = 8


class FramePredictor(Protocol):
    decoder: Decoder

    def embed(self, frames: Tensor) -> Tensor: ...

    def predict(self, hidden: Tensor, frames: Tensor) -> tuple[Tensor, Tensor | None]: ...


class Forecast(NamedTuple):
    mean: dict[str, np.ndarray]
    """The next frame of each predicted stream, in its own shape and units."""
    deviation: dict[str, np.ndarray] | None
    """Its standard deviation, if the model was trained with the Gaussian loss."""
    error: float
    """The standardised squared error of the previous forecast, about the frame just read. NaN at the first frame."""


class FrameStream:
    """The decoding state of one sequence. It has no end: memory and time per frame are bounded by the context."""

    def __init__(self, model: FramePredictor, codec: FrameCodec, device: torch.device) -> None:
        self.model, self.codec, self.device = model, codec, device
        self._session = Session(model.decoder)
        self._expected = torch.full((1, codec.predicted_channels), math.nan, device=device)

    @torch.inference_mode()
    def step(self, frame: Streams) -> Forecast:
        """Read a frame, and predict the next. Give a value for each stream by name; a lone stream needs no name."""
        recording = as_recording(frame, self.codec.layout, one_frame=True)
        x = torch.from_numpy(self.codec.encode(recording)).to(self.device)
        if self._session.state is None:
            self._session.prefill(self.model.embed(x[:, None]))
        else:
            self._session.step(self.model.embed(x))
        error = _squared_error(self._expected, x).item()
        self._expected, log_variance = self.model.predict(self._session.hidden, x)
        deviation = None
        if log_variance is not None:
            deviation = self.codec.decode((log_variance[0] / 2).exp().cpu().numpy(), centred=True)
        return Forecast(self.codec.decode(self._expected[0].cpu().numpy()), deviation, error)


@torch.inference_mode()
def roll_out(
    model: FramePredictor, truth: Tensor, lengths: Tensor, inject_every: int | None, predictor_penalty: float
) -> list[dict[str, Any]]:
    """Read the start of each row of `truth`, then the model's own frames, with a true one at every `inject_every`.

    Observed streams are always true. Gives a record for each segment of positions, in which `last_frame_mse` is the
    score of holding the last true frame that the model was given.
    """
    session, steps = Session(model.decoder), []
    session.prefill(model.embed(truth[:, :PROMPT_FRAMES]))
    frame = last_true = truth[:, PROMPT_FRAMES - 1]
    for position, true in enumerate(truth[:, PROMPT_FRAMES:].unbind(1), 1):
        mean, _ = model.predict(session.hidden, frame)
        errors = {
            "mse": _squared_error(mean, true),
            "last_frame_mse": _squared_error(last_true[:, : mean.shape[1]], true),
        }
        if inject_every and position % inject_every == 0:
            frame = last_true = true
        else:
            frame = torch.cat([mean, true[:, mean.shape[1] :]], 1)
        session.step(model.embed(frame))
        errors |= step_errors(session.output, predictor_penalty)
        steps.append({name: values[lengths >= PROMPT_FRAMES + position] for name, values in errors.items()})
    size = math.ceil(len(steps) / SEGMENTS)
    return [
        {
            "inject_every": inject_every,
            "position": min(start + size, len(steps)),
            "frames": sum(len(step["mse"]) for step in steps[start : start + size]),
            **segment_means(steps[start : start + size]),
        }
        for start in range(0, len(steps), size)
    ]


def _squared_error(predicted: Tensor, frame: Tensor) -> Tensor:
    return (predicted - frame[:, : predicted.shape[1]]).square().mean(-1)
