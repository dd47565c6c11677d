import math
import random
from html.parser import HTMLParser

import pytest

from pcformer.config import load_config
from pcformer.runs.files import write_json
from pcformer.runs.folder import RunFolder


class Document(HTMLParser):
    """A page as a browser would read it."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def attributes(self, tag, name):
        return [attributes[name] for found, attributes in self.elements if found == tag and name in attributes]


def made_up_rows(steps, predictive, seed=0):
    noise = random.Random(seed)
    for step in range(10, steps + 1, 10):
        loss, energy = 4 + seed / 20 + 3.5 * math.exp(-step / 200), 0.55 + seed / 30 + 0.45 * math.exp(-step / 300)
        row = {"step": step, "train/loss": loss, "train/task_loss": noise.gauss(loss, 0.08), "teacher_forcing": 1.0}
        row |= {"lr": 6e-3 * min(step / 50, 1.05 - step / steps), "grad_norm": noise.lognormvariate(-1, 0.4)}
        row |= {"tokens_per_second": noise.gauss(21000, 600), "tokens": 2048 * step, "train_seconds": step / (9 + seed)}
        splits = ["train", "valid"] if step % 100 == 0 else ["train"]
        if "valid" in splits:
            row["valid/loss"] = loss + 0.1
        if predictive:
            row["beta"] = 0.1 * max(0.5, 0.999**step)
            for split in splits:
                row[f"{split}/free_energy"] = noise.gauss(energy, 0.006)
                row |= {f"{split}/free_energy/layer_{n}": noise.gauss(energy + 0.1 - n / 10, 0.01) for n in range(3)}
            if "valid" in splits:
                row |= {"valid/mean_baseline": energy / 4 + 0.72, "valid/copy_baseline": 1.7 - energy / 3}
                row["valid/prediction_error"] = energy
        yield row


def make_run(path, steps=200, finished=True, settings=None, summary=None):
    run, config = RunFolder(path), load_config(overrides=settings)
    run.write_config(config)
    for row in made_up_rows(steps, config.model.kind == "predictive", config.seed):
        run.metrics.append(row)
    if finished:
        figures = {"step": steps, "valid": {"loss": 4.0412, "perplexity": 56.894}, "data_hashes": {"train": "ab12"}}
        figures |= {"parameters": {"total": 661_248, "embedding": 196_608}, "versions": {"torch": "2.13.0"}}
        figures["samples"] = [{"prompt": "Once upon", "continuation": " a made-up time"}]
        write_json(run.summary, figures | (summary or {}))
    return run


@pytest.fixture
def made_up_run(tmp_path):
    return lambda name, **options: make_run(tmp_path / name, **options)


@pytest.fixture
def read_page():
    return lambda path: Document(path.read_text(encoding="utf-8"))


@pytest.fixture
def awkward():
    """Text that means something to a browser, rich, mathtext, a legend and a terminal, and how it should show."""
    text = "_<script>[red]$x^$ 猫\x1b[2J"
    return text, text.replace("\x1b", r"\x1b")
