"""Small models, settings and texts that many tests share."""

import random

import torch
from hypothesis import strategies as st

from pcformer.config import DriftConfig, ModelConfig, PredictiveConfig, load_config

KINDS = ["predictive", "plain", "shift", "observe", "strong"]
CURRICULUM = {"curriculum.stages": [{"share": 0.5, "teacher_forcing": 0.9}, {"share": 0.5, "teacher_forcing": 0.7}]}


def randomise(module, seed=0):
    """Give every parameter a value: a path whose gain starts at zero would pass any test."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            is_scale = "norm" in name and name.endswith("weight")
            parameter.copy_(1 + 0.2 * noise if is_scale else noise * parameter.shape[-1] ** -0.5)
        for name, buffer in module.named_buffers():
            if name.endswith(("reference", ".deviation", ".mean")):
                buffer.copy_(0.5 + torch.rand(buffer.shape, generator=generator))
    return module.eval()


predictive_configs = st.builds(
    PredictiveConfig,
    place=st.sampled_from(["layers", "layers", "output"]),
    backbone=st.sampled_from(["plain", "strong"]),
    observation=st.sampled_from(["input", "embedding"]),
    error_width=st.sampled_from([None, 8]),
    entry=st.sampled_from(["ffn", "attention"]),
    query=st.sampled_from(["prediction", "state", "sum"]),
    window=st.integers(1, 3),
    horizon=st.integers(1, 4),
    memory=st.sampled_from(["average", "average", "recall", "recall", "none"]),
    alpha=st.sampled_from([0.9, 0.0, [0.5, 0.99]]),
    precision=st.booleans(),
    working_memory=st.sampled_from([0, 1, 3]),
    standardise=st.booleans(),
)
drift_configs = st.builds(
    DriftConfig,
    gain=st.sampled_from([1.0, 3.0]),
    reset_every=st.sampled_from([None, 5]),
    reset_above=st.sampled_from([None, 1.1]),
)
model_configs = st.builds(
    ModelConfig,
    kind=st.sampled_from(["predictive", "predictive", *KINDS]),
    width=st.just(16),
    layers=st.integers(1, 3),
    heads=st.just(4),
    context=st.just(48),
    kv_heads=st.sampled_from([None, 2]),
    activation=st.sampled_from(["gelu", "gelu_tanh", "swiglu"]),
    norm=st.sampled_from(["layer", "rms"]),
    bias=st.booleans(),
    positions=st.sampled_from(["rotary", "sinusoidal", "learned", "none"]),
    qk_norm=st.booleans(),
    tie_embeddings=st.booleans(),
    predictive=predictive_configs,
    drift=drift_configs,
)

TINY = {
    "data.vocab_size": 300,
    "model.width": 16,
    "model.layers": 2,
    "model.heads": 2,
    "model.context": 16,
    "train.steps": 6,
    "train.batch_tokens": 128,
    "train.warmup": 2,
    "train.eval_every": 3,
    "train.checkpoint_every": 3,
    "train.accelerator": "cpu",
    "log.every": 1,
    "log.report": False,
}


def made_up_text(lines, seed=0):
    rng = random.Random(seed)
    subjects, verbs = ["the fox", "a heron", "my aunt", "Zoë"], ["sees", "paints", "follows", "forgets"]
    return "".join(f"{rng.choice(subjects)} {rng.choice(verbs)} {rng.choice(subjects)} .\n" for _ in range(lines))


def tiny_settings(folder, overrides=None):
    """Dotted settings for a language-model run of a second or so, on made-up text written into `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.txt").write_text(made_up_text(300), encoding="utf-8")
    (folder / "valid.txt").write_text(made_up_text(25, seed=1), encoding="utf-8")
    paths = {"data.train": folder / "train.txt", "data.valid": folder / "valid.txt", "out": folder / "run"}
    return TINY | {key: str(path) for key, path in paths.items()} | (overrides or {})


def tiny_config(folder, overrides=None):
    return load_config(overrides=tiny_settings(folder, overrides))


def flags(settings):
    """Dotted settings as command-line arguments."""
    return [f"--{key}={value}" for key, value in settings.items()]
