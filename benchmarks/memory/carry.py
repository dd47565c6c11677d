"""Whether carrying a layer's moving average of errors across windows helps a small model. It resumes.

python benchmarks/memory/carry.py
"""

from pathlib import Path

from texts import DATA, articles

import pcformer
from pcformer.experiments.statistics import paired_t

SEEDS, WINDOWS = range(3), 4
SETTINGS = {
    "data.train": str(DATA / "wikitext/wiki.train.head.raw"),
    "data.valid": "carry/valid.txt",
    "data.vocab_size": 1024,
    "model.width": 48,
    "model.layers": 2,
    "model.heads": 2,
    "model.context": 32,
    "model.predictive.alpha": [0.9, 0.99],
    "train.steps": 300,
    "train.batch_tokens": 1024,
    "train.eval_every": 300,
    "log.report": False,
}
TEXT, VALID = Path("carry/test.txt"), Path("carry/valid.txt")


def losses(seed, carry):
    """On the start of WikiText's test set, without the memory carried and with it."""
    out = f"carry/{carry}-{seed}"
    pcformer.fit(pcformer.load_config(overrides=SETTINGS | {"seed": seed, "model.carry": carry, "out": out}))
    return [pcformer.load(out, overrides={"model.carry": n}).evaluate(TEXT)["loss"] for n in (1, WINDOWS)]


if __name__ == "__main__":
    TEXT.parent.mkdir(exist_ok=True)
    TEXT.write_text("".join(articles("test")[:4]), "utf-8")
    VALID.write_text(articles("valid")[0], "utf-8")
    never, in_evaluation = zip(*(losses(seed, 1) for seed in SEEDS), strict=True)
    _, always = zip(*(losses(seed, WINDOWS) for seed in SEEDS), strict=True)
    print("Never carried:", never)
    print("Carried in evaluation, less that:", paired_t(in_evaluation, never))
    print("Carried in training too, less that:", paired_t(always, never))
