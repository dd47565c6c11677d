"""Dynamic evaluation (Krause et al. 2018): a step of Adam on each window's new tokens, after they have been scored.

python benchmarks/memory/dynamic.py 3e-5 1e-5 1e-4

It costs three passes and more, so it runs on the starts of a few articles. The rates are tried on those
same articles, which favours it.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from passes import STRIDE, WINDOW, cached, open_model, write
from safetensors.torch import load_file
from score import MODELS, interval, scores

TOKENS, ARTICLES = 3072, slice(1, 4)


def losses(path, rate):
    saved = Path("dynamic", str(rate), path.name)
    if not saved.exists():
        model, ids, parts = open_model(MODELS[0]).model, load_file(path)["ids"][: TOKENS + 1], []
        optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
        starts = range(0, max(1, len(ids) - 1 - (WINDOW - STRIDE)), STRIDE)
        for start in starts:
            window, first = ids[start : start + WINDOW + 1], WINDOW - STRIDE if start else 0
            hidden = model.decoder(model.vocabulary.embedding(window[None, :-1])).hidden[0, first:]
            loss = torch.nn.functional.cross_entropy(
                model.vocabulary.logits(hidden), window[1 + first :], reduction="none"
            )
            parts.append(loss.detach())
            if start != starts[-1]:
                optimizer.zero_grad()
                loss.mean().backward()
                optimizer.step()
        write(saved, {"losses": torch.cat(parts)})
    return load_file(saved)["losses"].double().numpy()


def gains(path, rate):
    return scores(path)["surprisal"][:TOKENS] - losses(path, rate)


def main(rates):
    paths = cached(MODELS[0], "wikitext")[ARTICLES]
    memory = [scores(path)["errors"][:TOKENS] for path in paths]
    print(f"{sum(map(len, memory))} tokens. The memory of errors gains {interval(memory)}")
    for rate in rates:
        dynamic = [gains(path, rate) for path in paths]
        lead = interval(list(map(np.subtract, memory, dynamic)))
        print(f"At rate {rate}, dynamic evaluation gains {interval(dynamic)}; the memory leads by {lead}", flush=True)


if __name__ == "__main__":
    main(map(float, sys.argv[1:]))
