"""Made-up reviews whose label follows from their adjectives, and small models that read them."""

import random

import torch

from pcformer.config import load_config
from pcformer.data.classification import LabelledCodec
from pcformer.data.tokenizer import Tokenizer
from pcformer.model import DecoderOutput
from pcformer.robustness.victims.classification import RunClassifier
from pcformer.tasks.classification import ClassificationTask
from tests.support import TINY, randomise

ADJECTIVES = {"Good": ["fine", "warm", "sharp"], "Bad": ["dull", "flat", "limp"]}
NOUNS = ["film", "plot", "cast", "score"]
WORDS = ["the", "is", "and", *NOUNS, *ADJECTIVES["Good"], *ADJECTIVES["Bad"]]


def reviews(count, seed=0):
    rng, rows = random.Random(seed), []
    for _ in range(count):
        label = rng.choice(list(ADJECTIVES))
        parts = [f"the {rng.choice(NOUNS)} is {rng.choice(ADJECTIVES[label])}" for _ in range(rng.randint(1, 3))]
        rows.append((" and ".join(parts), label))
    return rows


def write_table(path, rows):
    path.write_text("".join(f"{text}\t{label}\n" for text, label in [("text", "label"), *rows]), encoding="utf-8")
    return path


def review_settings(folder, overrides=None):
    folder.mkdir(parents=True, exist_ok=True)
    train, valid = write_table(folder / "train.tsv", reviews(200)), write_table(folder / "valid.tsv", reviews(24, 1))
    paths = {"data.train": str(train), "data.valid": str(valid), "out": str(folder / "run")}
    size = {"data.vocab_size": 340, "model.context": 32, "model.layers": 1, "train.batch_tokens": 256}
    length = {"train.eval_every": 100, "train.checkpoint_every": 100, "log.every": 100, "log.progress": False}
    return TINY | {"task": "classification"} | paths | size | length | (overrides or {})


class WordTokenizer(Tokenizer):
    """One token for each word, so that a flip never changes the other tokens. Unknown words share one."""

    spellings = ("", " ?", " a", *(f" {word}" for word in WORDS))
    vocab_size, boundary_id, digest = len(spellings), 0, "words"

    def encode_batch(self, texts):
        numbers = {spelling: number for number, spelling in enumerate(self.spellings)}
        return [[numbers.get(f" {word}", 1) for word in text.split()] for text in texts]

    def decode(self, ids):
        return "".join(self.spellings[number] for number in ids)

    def save(self, folder):
        raise NotImplementedError


def random_classifier(overrides=None, classes=2, seed=0):
    settings = {"task": "classification", "model.width": 8, "model.heads": 2, "model.layers": 2, "model.context": 16}
    codec = LabelledCodec(WordTokenizer(), [str(number) for number in range(classes)])
    task = ClassificationTask(load_config(overrides=settings | (overrides or {})), codec)
    randomise(task.model, seed)
    return task


def linear_victim(seed=0):
    """Its logits are linear in the mean embedding. It has no floor, so attacks go on to the very worst case."""
    task = random_classifier(seed=seed)
    task.model.decoder.forward = lambda vectors, *_, **__: DecoderOutput(vectors, [])
    task.model.decode = lambda batch: DecoderOutput(task.model.embed(batch.inputs), [])
    victim = RunClassifier(task)
    victim.floor = -torch.inf
    return victim
