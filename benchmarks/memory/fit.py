"""Fit the constants of the memory and of its controls, on every cached text whose name starts with `fit-`.

python benchmarks/memory/fit.py [--methods cache]

It replaces the constants in the repository.
"""

import argparse
import json
from contextlib import contextmanager
from pathlib import Path

import torch
from methods import METHODS, Cases, cases
from passes import CACHE

from pcformer.memory import correction
from pcformer.memory.trust import STRENGTHS
from pcformer.runs.files import write_text

CONSTANTS = {
    "errors": correction.CONSTANTS,
    "no predictions": Path(__file__).with_name("no_predictions.json"),
    "cache": Path(__file__).with_name("neural_cache.json"),
}
STEPS, BATCH, RATE, DECAY = 3000, 128, 0.02, 0.05


def fitting_cases(paths):
    return {
        path: Cases.joined(part._replace(token_features=part.token_features.half()) for part in cases(path))
        for path in paths
    }


@contextmanager
def whitened_inputs(network, sample):
    """The evidence is highly correlated, and what matters lies in its differences. Whitening it speeds Adam up.

    Afterwards the whitening is part of the first layers' weights.
    """
    maps = {}

    def whiten(layer, inputs):
        if layer not in maps:
            rows = inputs[0].flatten(0, -2)
            variances, axes = torch.linalg.eigh(rows.T.cov())
            maps[layer] = rows.mean(0), axes * (variances + 1e-3).rsqrt() @ axes.T
        mean, matrix = maps[layer]
        return (inputs[0] - mean) @ matrix

    hooks = [layer.register_forward_pre_hook(whiten) for layer in network.first_layers()]
    network.gains(sample)
    yield
    for hook, (layer, (mean, matrix)) in zip(hooks, maps.items(), strict=True):
        hook.remove()
        layer.weight.data @= matrix
        layer.bias.data -= layer.weight.data @ mean


def fit(method, documents, steps=STEPS):
    """Each kind of text is drawn in proportion to the root of its length, so that Wikipedia does not rule."""
    kinds = [path.name.split(".")[0] for path, document in documents.items() for _ in document.came]
    sizes = {kind: kinds.count(kind) for kind in set(kinds)}
    data = Cases.joined(documents.values())
    torch.manual_seed(0)
    draws = torch.tensor([sizes[kind] ** -0.5 for kind in kinds]).multinomial(steps * BATCH, replacement=True)
    network = method()
    optimizer = torch.optim.AdamW(network.parameters(), RATE, weight_decay=DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, steps, pct_start=0.1, cycle_momentum=False)
    with whitened_inputs(network, data.at(draws[:4096])):
        for rows in draws.split(BATCH):
            optimizer.zero_grad()
            (-network.gains(data.at(rows))[:, STRENGTHS.index(1)].mean()).backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 0.3)
            optimizer.step()
            schedule.step()
    return network


def save(network, path):
    weights = {name: value.double().round(decimals=4).tolist() for name, value in network.state_dict().items()}
    lines = (f"{json.dumps(name)}: {json.dumps(values)}" for name, values in weights.items())
    write_text(path, "{\n" + ",\n".join(lines) + "\n}\n")


def load(network, path):
    network.load_state_dict({key: torch.tensor(values) for key, values in json.loads(path.read_bytes()).items()})
    return network


def fitted(name):
    return load(METHODS[name](), CONSTANTS[name])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    names = parser.parse_args().methods
    documents = fitting_cases(sorted(CACHE.glob("*/fit-*.safetensors")))
    print(f"{sum(len(document.came) for document in documents.values())} tokens in {len(documents)} documents")
    for name in names:
        save(fit(METHODS[name], documents), CONSTANTS[name])


if __name__ == "__main__":
    main()
