"""Score the memory and its controls on every cached text that they were not fitted on. It resumes.

python benchmarks/memory/score.py [--models gpt2] [--check]
"""

import argparse
import hashlib
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from fit import CONSTANTS, fitted
from methods import METHODS, cases
from passes import STRIDE, cached, open_model, write
from safetensors.torch import load_file
from texts import TEXTS

from pcformer.memory.trust import Trust
from pcformer.report.table import Table

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"]
OPENING, BLOCK, ENOUGH_DOCUMENTS, RESAMPLES = 1024, 512, 8, 10_000


@torch.no_grad()
def scores(path):
    """Each token's surprisal, and its gain with each method."""
    constants = b"".join(path.read_bytes() for path in CONSTANTS.values())
    saved = Path("scores", hashlib.sha256(constants).hexdigest()[:12], path.parent.name, path.name)
    if not saved.exists():
        methods = {name: (fitted(name), Trust()) for name in METHODS}
        parts = [
            {name: trust.update(network.gains(part)) for name, (network, trust) in methods.items()}
            | {"surprisal": part.surprisal}
            for part in cases(path)
        ]
        write(saved, {name: torch.cat([part[name] for part in parts]) for name in parts[0]})
    return {name: values.double().numpy() for name, values in load_file(saved).items()}


def interval(documents):
    """The mean over tokens, with a 95% bootstrap interval over documents or, where they are few, over blocks."""
    if len(documents) < ENOUGH_DOCUMENTS:
        documents = [one[start : start + BLOCK] for one in documents for start in range(0, len(one), BLOCK)]
    sums, sizes = np.array([(one.sum(), len(one)) for one in documents]).T
    draws = np.random.default_rng(0).integers(len(sums), size=(RESAMPLES, len(sums)))
    low, high = np.quantile(sums[draws].sum(1) / sizes[draws].sum(1), [0.025, 0.975])
    return f"{sums.sum() / sizes.sum():.3f} [{low:.3f}, {high:.3f}]"


def summary(model, text):
    documents = [scores(path) for path in cached(model, text)]
    joined = {name: np.concatenate([one[name] for one in documents]) for name in documents[0]}
    best = max((name for name in METHODS if name != "errors"), key=lambda name: joined[name].mean())
    return {
        "text": text,
        "documents": len(documents),
        "tokens": len(joined["surprisal"]),
        "loss alone": joined["surprisal"].mean(),
        **{name: interval([one[name] for one in documents]) for name in METHODS},
        "errors less the best control": interval([one["errors"] - one[best] for one in documents]),
        "opening": np.concatenate([one["errors"][:OPENING] for one in documents]).mean(),
        "worst opening": min(one["errors"][:OPENING].mean() for one in documents),
    }


def check(model):
    """The shortest cached article through `evaluate`, against its cached pass."""
    path = min(cached(model, "wikitext"), key=lambda path: path.stat().st_size)
    replayed, article = scores(path), TEXTS["wikitext"]()[int(path.name.split(".")[1])]
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "article.txt").write_text(article.text, "utf-8")
        metrics = open_model(model).evaluate(scratch, stride=STRIDE, memory=True)
    pairs = {"loss_without_memory": replayed["surprisal"].mean(), "gain": replayed["errors"].mean()}
    print(json.dumps({name: {"evaluate": metrics[name], "cached": value} for name, value in pairs.items()}))
    assert all(abs(metrics[name] - value) < 1e-3 for name, value in pairs.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--check", action="store_true", help="instead, compare with `evaluate --memory`")
    args = parser.parse_args()
    for model in args.models:
        if args.check:
            check(model)
        else:
            texts = [text for text in TEXTS if not text.startswith("fit-") and cached(model, text)]
            if texts:
                Table.of_records([summary(model, text) for text in texts], title=f"{model}: gains in nats").show()


if __name__ == "__main__":
    main()
