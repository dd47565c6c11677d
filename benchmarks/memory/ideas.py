"""Two more ways to learn from errors, each as a second stage above the memory, beside its twin without predictions.

python benchmarks/memory/ideas.py corrected|embeddings

Both stages are fitted on two thirds of gpt2's fitting documents, and scored on the others.
"""

import argparse
from pathlib import Path

import torch
from fit import fit, fitting_cases, load, save
from methods import Cases, Errors, NoPredictions, cases_of
from passes import CACHE, output_layer, replay
from safetensors.torch import load_file
from score import interval
from torch import nn

from pcformer.memory import CAPACITY, Store
from pcformer.memory.correction import blocks, gains_by_strength
from pcformer.memory.entries import HORIZONS
from pcformer.memory.evidence import recency
from pcformer.memory.trust import STRENGTHS

FOLDER, FIRST_STAGE = CACHE / "gpt2", Path("ideas/first stage.json")
PATHS = sorted(FOLDER.glob("fit-*.safetensors"))
HELD_OUT = PATHS[1::3]
FITTED = [path for path in PATHS if path not in HELD_OUT]
FULL, STEPS = STRENGTHS.index(1), 1500
TOKENS, SAMPLES, EVERY = 3072, 256, 2
NEIGHBOUR_KERNELS = [0, 2]


def first_stage():
    if not FIRST_STAGE.exists():
        save(fit(Errors, fitting_cases(FITTED), STEPS), FIRST_STAGE)
    return load(Errors(), FIRST_STAGE)


@torch.no_grad()
def corrected_blocks(network, contexts, tokens):
    """Each block with its evidence and ln p'."""
    store = Store(contexts.vectors.shape[1], contexts.log_probabilities.shape[1], CAPACITY, tokens.device)
    for block in blocks(contexts, tokens, store):
        evidence = store.write(block)
        gains = gains_by_strength(evidence, network.read(evidence))[..., FULL]
        corrected = block.contexts.log_probabilities + gains[:, :1]
        yield block, evidence, corrected.scatter_add_(1, evidence.tokens, gains[:, 1:] - gains[:, :1])


def report(errors, observations):
    errors, observations = ([one.double().numpy() for one in gains] for gains in (errors, observations))
    lead = [a - b for a, b in zip(errors, observations, strict=True)]
    print(f"{sum(map(len, errors))} tokens in {len(errors)} documents; gains beyond the memory's own:")
    print(f"errors {interval(errors)}, no predictions {interval(observations)}, difference {interval(lead)}")


def corrected():
    """A second memory stores the corrected predictions, so it learns from the errors of the first."""
    network, documents = first_stage(), {}
    for path in PATHS:
        contexts, tokens = replay(path)
        predictions = torch.cat([part for *_, part in corrected_blocks(network, contexts, tokens)])
        parts = cases_of(contexts._replace(log_probabilities=predictions), tokens)
        documents[path] = Cases.joined(part._replace(token_features=part.token_features.half()) for part in parts)
    stages = [fit(method, {path: documents[path] for path in FITTED}, STEPS) for method in (Errors, NoPredictions)]
    with torch.no_grad():
        report(*([stage.gains(documents[path])[:, FULL] for path in HELD_OUT] for stage in stages))


@torch.no_grad()
def likenesses(network, path, embeddings, centre):
    """How far each kernel's sum of errors, or of observations, points to the token that came and to samples of p'.

    (T, 1 + SAMPLES, 2, kernels). Samples stand in for the vocabulary. Observations are taken less `centre`.
    """
    contexts, tokens = replay(path, TOKENS, whole_vocabulary=True)
    errors, observations, parts = embeddings[:0], embeddings[:0], []
    for block, evidence, predictions in corrected_blocks(network, contexts, tokens):
        totals = predictions.exp_().cumsum_(1)
        samples = torch.searchsorted(totals, torch.rand(len(totals), SAMPLES) * totals[:, -1:])
        positions, came = len(errors) + torch.arange(len(totals)), embeddings[block.tokens]
        errors = torch.cat([errors, came - nn.functional.embedding_bag(samples, embeddings)])
        observations = torch.cat([observations, came - centre])
        rows, near = positions[::EVERY], evidence.neighbours.shares()[::EVERY, NEIGHBOUR_KERNELS]
        lately = recency(rows[:, None] - 1 - torch.arange(len(errors)))
        places = evidence.neighbours.entries.positions[::EVERY, None].expand_as(near)
        near = near.new_zeros(*near.shape[:2], len(errors)).scatter_add_(2, places, near)
        weights = torch.cat([near, lately / (lately.sum(2, keepdim=True) + HORIZONS[0])], 1)
        directions = torch.cat([weights @ errors, weights @ observations], 1)
        words = embeddings[torch.cat([block.tokens[:, None], samples], 1)[::EVERY]]
        parts.append((words @ directions.mT).unflatten(2, (2, -1)))
    return torch.cat(parts)


def embeddings():
    """Every logit moves by the product of its embedding with summed errors, so a correction reaches related tokens."""
    torch.manual_seed(0)
    network, table = first_stage(), output_layer(FOLDER)
    variances, axes = torch.linalg.eigh(table[::8].T.cov())
    table = nn.functional.normalize((table - table.mean(0)) @ (axes * variances.rsqrt()), dim=1)
    centre = table[torch.cat([load_file(path)["ids"] for path in FITTED])].mean(0)
    fitted = torch.cat([likenesses(network, path, table, centre) for path in FITTED[::3]])
    held_out = [likenesses(network, path, table, centre) for path in HELD_OUT]

    def gains(rates, products, kind):
        shifts = (products[:, :, kind] / fitted[:, 1, kind].std(0)) @ rates
        return shifts[:, 0] - shifts[:, 1:].exp().mean(1).log()

    def held_out_gains(kind):
        rates = torch.zeros(fitted.shape[-1], requires_grad=True)
        optimizer = torch.optim.LBFGS([rates], line_search_fn="strong_wolfe")

        def loss():
            optimizer.zero_grad()
            (value := -gains(rates, fitted, kind).mean()).backward()
            return value

        optimizer.step(loss)
        return [gains(rates.detach(), products, kind) for products in held_out]

    report(held_out_gains(0), held_out_gains(1))


if __name__ == "__main__":
    ideas = {idea.__name__: idea for idea in (corrected, embeddings)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ideas", nargs="+", choices=ideas)
    for name in parser.parse_args().ideas:
        ideas[name]()
