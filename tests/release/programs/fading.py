"""An example of the released manual, as a user copied it."""

import torch

import pcformer
from pcformer.model import ErrorPath, Memory
from pcformer.model.recurrence import accumulated


class Fading(Memory):
    def __init__(self, config):
        super().__init__()
        self.output = torch.nn.Linear(config.error_width, config.width)

    def write(self, errors, span, state):
        return accumulated("sum", errors.error.abs(), errors.error.new_full((1, 1, 1), -0.1), span, state)

    def read(self, contents, span):
        return self.output(contents)


class FadingPath(ErrorPath):
    def build_memories(self):
        return {"fading": Fading(self.config)}


class FadingLayer(pcformer.PredictiveDecoderLayer):
    error_path_class = FadingPath
