import math
from types import SimpleNamespace

import pytest

import pcformer
from pcformer.config import load_config
from pcformer.errors import RunStopped
from pcformer.experiments import report, reuse
from pcformer.runs.files import write_json
from pcformer.runs.folder import RunFolder


class PlantedTrainer:
    """Stands in for training with figures that a test plants, so that the right answer is known."""

    def __init__(self, out):
        self.out, self.trained, self.tested = out, [], []
        self.hashes = {"train": "a", "valid": "b"}
        self.valid = lambda config: {"loss": 3.0}
        self.test = lambda config: {"loss": 3.0}
        self.step_seconds = lambda config: 0.01
        self.descent = lambda config: 1
        self.data, self.device = {}, "cpu"
        self.parameters = lambda config: {"total": 1000 * config.model.layers, "embedding": 900}

    def config(self, overrides=None):
        return load_config(overrides={"out": self.out, "train.lr": 0.01, "train.steps": 100} | (overrides or {}))

    def fit(self, config, layer):
        folder, steps = RunFolder(config.out), config.train.steps
        self.trained.append(folder.path.name)
        folder.write_config(config)
        if (valid := self.valid(config)) is None:
            folder.diverged.touch()
            raise RunStopped("The loss became NaN.")
        for quarter in range(1, 5):
            speed = 10 / self.step_seconds(config) / (50 if quarter == 1 else 1)  # The first steps are slow.
            loss = valid["loss"] + (1 - quarter / 4) * self.descent(config)
            folder.metrics.append({"step": steps * quarter // 4, "tokens_per_second": speed, "valid/loss": loss})
        size = {"parameters": self.parameters(config), "flops_per_token": 6000}
        size |= {"tokens": 10 * steps * config.model.carry, "data": self.data, "device": self.device}
        valid = valid | {"perplexity": math.exp(min(valid["loss"], 100))} if config.task == "language" else valid
        hashes = {split: self.hashes[split] for split in ("train", "valid")}
        write_json(folder.summary, {"step": steps, "valid": valid, "data_hashes": hashes} | size)

    def load(self, run, device, layer, overrides):
        self.tested.append(RunFolder(run).path.name)
        return SimpleNamespace(evaluate=lambda split: self.test(RunFolder(run).read_config()))


@pytest.fixture
def planted(tmp_path, monkeypatch):
    trainer = PlantedTrainer(tmp_path / "out")
    monkeypatch.setattr(pcformer, "fit", trainer.fit)
    monkeypatch.setattr(pcformer, "load", trainer.load)
    monkeypatch.setattr(reuse, "prepare_data", lambda setup: trainer.hashes)
    # Drawing would take most of each test's time.
    monkeypatch.setattr(report.Page, "figures", lambda self, figures: None)
    return trainer
