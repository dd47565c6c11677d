"""Fit the constants of the translator's memory and of its controls, on teacher-forced passes over validation data.

    python -m benchmarks.translation.fit $PCFORMER_DATA --out runs/constants
    cp runs/constants/errors.json pcformer/memory/sentence_constants.json

It prints each method's loss in nats per token on every fifth line, which it holds out.
"""

import argparse
import json
import random
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

import pcformer
from benchmarks.translation.methods import METHODS
from pcformer.memory.correction import gains_of
from pcformer.memory.entries import Contexts
from pcformer.memory.evidence import Evidence
from pcformer.memory.sentences import AlignedEntries, SentenceMemory
from pcformer.memory.translation import TranslationMemory
from pcformer.memory.trust import STRENGTHS
from pcformer.runs.files import write_text
from pcformer.tasks.translation import TranslationTask

NEWS_LINES, SHORT_JOB, REPEATED_SHARE, HELD_OUT = 300, 25, 0.1, 5
STEPS, BATCH, RATE, DECAY = 2500, 128, 0.02, 0.05

Cases = dict[str, Tensor]


def lessons(line: int, messages: int) -> dict[str, tuple[int, int]]:
    """The ranges of lines that the memory holds when it meets this one. The messages come first, and then the news."""
    rng = random.Random(line)
    if line < messages:
        ranges = {"one domain": (0, line), "a short job": (line - line % SHORT_JOB, line)}
    else:
        ranges = {"news, in order": (max(messages, line - rng.randrange(1, 2 * SHORT_JOB)), line)}
        far = line - messages > NEWS_LINES // 2
        ranges["unrelated"] = (0, line - NEWS_LINES // 3) if far else (line + NEWS_LINES // 3, messages + NEWS_LINES)
    if rng.random() < REPEATED_SHARE:
        ranges["repeated"] = rng.randrange(line + 1), rng.randint(line + 1, messages + NEWS_LINES)
    return ranges


@torch.no_grad()
def cases(memory: TranslationMemory, pairs: list, messages: int, cache: Path) -> dict[str, Cases]:
    """What the store said at each position, and what came there, for each kind of lesson."""
    store, vocabulary = memory.store, memory.task.model.vocabulary
    examples = [example for pair in pairs for example in memory.examples(pair, whole_lines=True)]
    sources = memory.sources([example.source_ids for example in examples], [range(0)] * len(examples))
    if not cache.exists():
        passes = [
            (*seen.contexts[:2], seen.tokens, lines, vars(store.entries_of(seen, words)))
            for seen, words, lines in memory.passes(examples)
        ]
        torch.save(passes, cache)
    passes = torch.load(cache)
    every_line = torch.cat([lines for *_, lines, _ in passes])
    entries = {name: torch.cat([one[-1][name] for one in passes]) for name in passes[0][-1]}
    store.add(AlignedEntries(**entries)[every_line.argsort(stable=True)])
    starts = torch.cat([torch.zeros(1).long(), every_line.bincount().cumsum(0)])
    found: dict[str, list[Cases]] = {}
    for vectors, recent, came, lines, _ in passes:
        contexts = Contexts(vectors, recent, vocabulary.logits(vectors).log_softmax(-1))
        ranges = [lessons(line, messages) for line in lines.tolist()]
        for kind in sorted({kind for one in ranges for kind in one}):
            rows = torch.tensor([row for row, one in enumerate(ranges) if kind in one])
            part = Contexts(*(tensor[rows] for tensor in contexts))
            reach = starts[torch.tensor([ranges[row][kind] for row in rows])]
            evidence = store.evidence(part, sources.part(lines[rows])._replace(reach=reach))
            own = part.log_probabilities.gather(1, came[rows, None])[:, 0]
            said = dict(zip(Evidence._fields[:4], evidence, strict=False))
            found.setdefault(kind, []).append(said | {"came": came[rows], "line": lines[rows], "own": own})
    return {kind: joined(parts) for kind, parts in found.items()}


def joined(parts: list[Cases]) -> Cases:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def at(data: Cases, rows: Tensor) -> Cases:
    return {name: tensor[rows] for name, tensor in data.items()}


def loss(network: SentenceMemory, data: Cases) -> Tensor:
    evidence = Evidence(*(data[name] for name in Evidence._fields[:4]), None)
    return -(data["own"] + gains_of(data["came"], evidence, network.read(evidence))[:, STRENGTHS.index(1)]).mean()


def fit(method: type[SentenceMemory], data: Cases) -> SentenceMemory:
    torch.manual_seed(0)
    network = method()
    optimizer = torch.optim.AdamW(network.parameters(), RATE, weight_decay=DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, STEPS, pct_start=0.1, cycle_momentum=False)
    for rows in torch.randint(len(data["came"]), (STEPS, BATCH)):
        optimizer.zero_grad()
        loss(network, at(data, rows)).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 0.3)
        optimizer.step()
        schedule.step()
    return network


def lines_of(network: SentenceMemory) -> Iterator[str]:
    for name, values in network.state_dict().items():
        yield f"{json.dumps(name)}: {json.dumps(values.double().round(decimals=4).tolist())}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with postgres/ and wmt14/")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    task = pcformer.load("google-t5/t5-small", task=TranslationTask)
    messages, news = (
        task.open_data(arguments.data / name)[0].pairs("test") for name in ("postgres/valid", "wmt14/newstest2013")
    )
    kinds = cases(TranslationMemory(task), messages + news[:NEWS_LINES], len(messages), arguments.out / "passes.pt")
    training = joined([at(data, data["line"] % HELD_OUT > 0) for data in kinds.values()])
    held = {kind: at(data, data["line"] % HELD_OUT == 0) for kind, data in kinds.items()}
    print("none", json.dumps({kind: round(-data["own"].mean().item(), 4) for kind, data in held.items()}))
    for name, method in METHODS.items():
        network = fit(method, training)
        write_text(arguments.out / f"{name}.json", "{\n" + ",\n".join(lines_of(network)) + "\n}\n")
        print(name, json.dumps({kind: round(loss(network, data).item(), 4) for kind, data in held.items()}), flush=True)


if __name__ == "__main__":
    main()
