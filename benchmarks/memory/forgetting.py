"""What a full memory should forget: the oldest entries, the smallest errors, or a mix as it does. On fitting texts."""

import torch
from fit import fitted
from methods import cases
from passes import cached

from pcformer.memory.store import Store
from pcformer.memory.trust import Trust

CAPACITY = 1024


class ForgetsOldest(Store):
    def worth(self, entries):
        return entries.positions


class ForgetsSmallestError(Store):
    def worth(self, entries):
        return entries.surprisal


@torch.no_grad()
def gain(paths, capacity, store_class):
    network, gains = fitted("errors"), []
    for path in paths:
        trust = Trust()
        gains += [trust.update(network.gains(part)) for part in cases(path, capacity, store_class)]
    return torch.cat(gains).mean().item()


if __name__ == "__main__":
    paths = cached("gpt2", "fit-wikipedia")[2:5] + cached("gpt2", "fit-novel")[:1]
    print(f"nothing forgotten: {gain(paths, 2**20, Store):.4f}")
    for store_class in (ForgetsOldest, ForgetsSmallestError, Store):
        print(f"{store_class.__name__}, {CAPACITY} entries: {gain(paths, CAPACITY, store_class):.4f}")
