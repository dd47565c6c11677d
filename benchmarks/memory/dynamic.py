"""Dynamic evaluation (Krause et al. 2018): a step of Adam on each window's new tokens, after they have been scored.

python benchmarks/memory/dynamic.py

It costs three passes and more, so it runs on the starts of a few articles. The rate is chosen on a fitting article.
"""

from pathlib import Path

import numpy as np
import torch
from passes import STRIDE, WINDOW, cached, open_model, write
from safetensors.torch import load_file
from score import MODELS, interval, scores

RATES, TOKENS, FITTING_ARTICLE, TEST_ARTICLES = (1e-5, 3e-5, 1e-4), 3072, 2, slice(1, 4)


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


def main():
    tried = {rate: gains(cached(MODELS[0], "fit-wikipedia")[FITTING_ARTICLE], rate).mean() for rate in RATES}
    rate, paths = max(tried, key=tried.get), cached(MODELS[0], "wikitext")[TEST_ARTICLES]
    dynamic, memory = [gains(path, rate) for path in paths], [scores(path)["errors"][:TOKENS] for path in paths]
    print("On the fitting article:", ", ".join(f"{gain:.3f} at {one}" for one, gain in tried.items()))
    print(f"On {sum(map(len, dynamic))} test tokens: dynamic evaluation {interval(dynamic)}, errors {interval(memory)}")
    print(f"Errors less dynamic evaluation: {interval(list(map(np.subtract, memory, dynamic)))}")


if __name__ == "__main__":
    main()
