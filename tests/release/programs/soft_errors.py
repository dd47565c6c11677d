"""An example of the released manual, as a user copied it."""

from dataclasses import dataclass

import torch

from pcformer import PredictiveDecoderLayer
from pcformer.model import ErrorPath


class SoftErrors(ErrorPath):
    def signal(self, error, log_variance):
        limit = self.config.layer["limit"]
        return limit * torch.tanh(error / limit)


class MyLayer(PredictiveDecoderLayer):
    """The FFN reads errors that saturate, so that one surprise cannot swamp it."""

    error_path_class = SoftErrors

    @dataclass
    class Settings:
        limit: float = 1.0
