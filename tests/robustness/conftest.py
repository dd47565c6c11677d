import pytest

import pcformer
from tests.robustness.reviews import review_settings, reviews
from tests.support import TINY, tiny_config


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """Trained run folders: a classifier, its plain twin, a language model and a translator."""
    root = tmp_path_factory.mktemp("attacked")
    learning = {"train.steps": 30, "train.lr": 0.02}
    configs = {
        kind: pcformer.load_config(overrides=review_settings(root, learning | {"model.kind": kind, "out": root / kind}))
        for kind in ("predictive", "plain")
    }
    quiet = learning | {"train.eval_every": 100, "train.checkpoint_every": 100, "model.layers": 1, "model.context": 48}
    configs["language"] = tiny_config(root / "text", quiet)
    for split, count in ("train", 100), ("valid", 8):
        sources = [text for text, _ in reviews(count, count)]
        (root / f"{split}.en").write_text("".join(f"{line}\n" for line in sources))
        (root / f"{split}.de").write_text("".join(f"{line.upper()}\n" for line in sources))
    pairs = {"data.train": root / "train", "data.valid": root / "valid", "data.vocab_size": 380, "out": root / "mt"}
    configs["translation"] = pcformer.load_config(
        overrides=TINY | quiet | pairs | {"task": "translation", "train.steps": 80}
    )
    for config in configs.values():
        pcformer.fit(config)
    return {name: config.out for name, config in configs.items()}


@pytest.fixture(scope="session")
def victims(runs):
    tasks = {name: pcformer.load(run, "cpu") for name, run in runs.items()}
    return {name: task.victim_class(task) for name, task in tasks.items()}
