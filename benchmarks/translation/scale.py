"""The time and memory of translating with as many entries as 100,000 corrected pairs make.

    python -m benchmarks.translation.scale $PCFORMER_DATA --out runs/post-editing

Learning that many real pairs takes hours on a CPU. The entries are instead copies, with noise on their keys, of
those that `benchmarks.translation.post_editing` has left in --out.
"""

import argparse
import json
import resource
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from operator import add
from pathlib import Path

import torch
from torch.nn import functional as F

import pcformer
from benchmarks.translation.post_editing import MODEL
from pcformer.memory.sentences import AlignedEntries, SentenceStore
from pcformer.tasks.translation import TranslationTask

PAIRS, TIMED_LINES, RECALL_QUERIES = 100_000, 64, 128
NOISE = 10
"""In steps of a key's int8 channels. A copy's cosine with its original is about 0.92."""


def noisy(keys: torch.Tensor) -> torch.Tensor:
    moved = F.normalize(keys + NOISE * torch.randn(keys.shape)) * keys.float().norm(dim=1, keepdim=True)
    return moved.round().clamp(-127, 127).to(torch.int8)


def seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def recall(store: SentenceStore) -> float:
    """How often the index finds an entry again from a noisy copy of its key."""
    wanted = torch.randint(store.count, (RECALL_QUERIES,))
    _, found = store.index.search(noisy(store.entries.keys[wanted]).float(), store.entries.keys)
    return (found == wanted[:, None]).any(1).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with postgres/")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    task, sentences = pcformer.load(MODEL, task=TranslationTask), torch.load(arguments.out / "errors.pt")
    pairs = task.open_data(arguments.data / "postgres/valid")[0].pairs("test")[:TIMED_LINES]
    real, memory = reduce(add, (AlignedEntries(**one) for one in sentences.values())), task.open_memory()
    for _ in range(-(-PAIRS // len(sentences))):
        memory.store.add(replace(real, keys=noisy(real.keys)))
    figures = {
        "tokens": len(memory),
        "index_seconds": seconds(memory.store.update_index),
        "recall": recall(memory.store),
    }
    with tempfile.TemporaryDirectory() as folder:
        memory.save(file := Path(folder, "memory"))
        del memory
        figures["file_gib"], memory = file.stat().st_size / 2**30, task.open_memory(file)
    for name, used in [("without", None), ("with", memory)] * 2:
        task.memory = used
        figures.setdefault(f"seconds_{name}", []).append(seconds(lambda: task.translate([one for one, _ in pairs])))
    figures["ratio"] = sum(figures["seconds_with"]) / sum(figures["seconds_without"])
    task.learn(*pairs[0])  # The first makes room for more.
    figures["learn_seconds"] = seconds(lambda: [task.learn(*pair) for pair in pairs[1:11]]) / 10
    with torch.no_grad():
        figures["forward_seconds"] = (
            seconds(lambda: [task.model.logits(task.batch([a], [b])) for a, b in pairs[1:11]]) / 10
        )
    print(json.dumps(figures | {"peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}))


if __name__ == "__main__":
    main()
