import pytest
import torch

import pcformer
from pcformer.robustness.victims import victim_class
from tests.robustness.reviews import WORDS, review_settings, reviews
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
    return {name: victim_class(type(task))(task) for name, task in tasks.items()}


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    """Saves a tiny random BERT with this head, and gives its folder."""
    transformers = pytest.importorskip("transformers")
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "##s", ".", *WORDS]
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}

    def saved(head, labels=("LABEL_0", "LABEL_1")):
        folder = tmp_path_factory.mktemp("bert")
        transformers.BertTokenizer({token: number for number, token in enumerate(tokens)}).save_pretrained(folder)
        torch.manual_seed(0)
        names = dict(enumerate(labels))
        config = transformers.BertConfig(vocab_size=len(tokens), id2label=names, initializer_range=0.5, **shape)
        getattr(transformers, f"BertFor{head}")(config).save_pretrained(folder)
        return str(folder)

    return saved


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr("pcformer.robustness.report._curves", lambda results: [])
