"""How tight the certificates and the meta-learning bounds are, and whether they exceed the risk on fresh data.

    python benchmarks/certificates.py $PCFORMER_DATA/multi30k/train.en [--only majority,query]

The file supplies lines for the character model. Exits with 1 if a target is missed.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pcformer import load_config
from pcformer.data.readers.lines import read_lines
from pcformer.report.results import Results
from pcformer.report.table import Table, format_cell
from pcformer.theory.certificates import BoundOptions, certify
from pcformer.theory.meta import MetaOptions, meta_learn

MAX_CPU_SECONDS = 120
SMALL = {"model.width": 32, "model.layers": 2, "model.heads": 2, "data.vocab_size": 270, "log.report": False}
QUICK = {"draws": 2000, "posterior_steps": 30, "keep_repeats": True}


class Outcome(NamedTuple):
    name: str
    claim: Results
    measured: float
    most: float | None
    """The bound has to be below this; with None, it has to be reported as vacuous."""

    @property
    def met(self) -> bool:
        tight = not self.claim["informative"] if self.most is None else self.claim["value"] <= self.most
        return tight and self.measured <= self.claim["value"]


def majority(folder: Path, _: Path) -> Iterator[Outcome]:
    """Which of two symbols is the more frequent, with a tenth of the labels flipped."""
    rng, rows = random.Random(0), []
    for _row in range(15_000):
        symbols = rng.choices("ab", k=rng.randrange(5, 16, 2))
        label = (2 * symbols.count("a") > len(symbols)) != (rng.random() < 0.1)
        rows.append(json.dumps({"text": " ".join(symbols), "label": int(label)}))
    data, fresh = _write(folder / "data.jsonl", rows[:10_000]), _write(folder / "fresh.jsonl", rows[10_000:])
    settings = {"task": "classification", "data.train": data, "train.steps": 150, "train.batch_tokens": 1024}
    result = certify(load_config(overrides=SMALL | settings), folder / "out", BoundOptions(**QUICK, check=fresh))
    yield Outcome("majority, n=5000", result["certificate"], result["check"]["randomised_model"], 0.20)


def characters(folder: Path, text: Path) -> Iterator[Outcome]:
    """About 40,000 parameters, on bytes and a few pairs of them."""
    lines = [line for line in read_lines(text) if line.strip()]
    random.Random(0).shuffle(lines)
    data, fresh = _write(folder / "data.txt", lines[:20_000]), _write(folder / "fresh.txt", lines[20_000:24_000])
    config = load_config(overrides=SMALL | {"data.train": data, "train.steps": 300, "model.context": 64})
    result = certify(config, folder / "out", BoundOptions(**QUICK, unit="line", check=fresh))
    claim = result["certificate"]
    yield Outcome(
        "characters, n=10000", claim, result["check"]["randomised_model"], claim["baselines"]["a unigram model"]
    )


def two_level(folder: Path, _: Path) -> Iterator[Outcome]:
    targets = meta_learn(folder, MetaOptions(shifts=[0, 0.1, 0.3]))["targets"]
    for target, most in zip(targets, [0.23, 0.29, None], strict=True):
        yield Outcome(f"two-level, z={target['shift']}", target["bound"], target["measured"]["randomised"], most)
    [few] = meta_learn(folder, MetaOptions(bound_tasks=50, examples=20, shifts=[0]))["targets"]
    yield Outcome("two-level, n=50, m=20", few["bound"], few["measured"]["randomised"], None)


def hyper_posterior(folder: Path, _: Path) -> Iterator[Outcome]:
    targets = meta_learn(folder, MetaOptions(hyper_posterior=True, shifts=[0, 0.1]))["targets"]
    for target, most in zip(targets, [0.23, 0.29], strict=True):
        yield Outcome(f"hyper-posterior, z={target['shift']}", target["bound"], target["measured"]["randomised"], most)


def query(folder: Path, _: Path) -> Iterator[Outcome]:
    [source] = meta_learn(folder, MetaOptions(bound="query", shifts=[0]))["targets"]
    yield Outcome("query, linear", source["bound"], source["measured"]["after_adaptation"], 0.06)


def chains(folder: Path, _: Path) -> Iterator[Outcome]:
    [source] = meta_learn(folder, MetaOptions(family="chains", shifts=[0]))["targets"]
    yield Outcome("query, token chains", source["bound"], source["measured"]["after_adaptation"], 1.85)


def _write(path: Path, lines: list[str]) -> str:
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return str(path)


def main() -> None:
    cases = {case.__name__: case for case in (majority, characters, two_level, hyper_posterior, query, chains)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="at least 24,000 lines")
    parser.add_argument("--only", default=",".join(cases), help="default: %(default)s")
    args, rows = parser.parse_args(), []
    if not cases.keys() >= set(names := args.only.split(",")):
        parser.error(f"--only takes some of {','.join(cases)}")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            began = time.process_time()
            outcomes = list(cases[name](Path(folder), args.text))
            seconds = time.process_time() - began
        for one in outcomes:
            figures = [one.claim["value"], one.measured, min(one.claim["baselines"].values())]
            target = "vacuous" if one.most is None else format_cell(one.most)
            rows.append([one.name, *figures, target, round(seconds), one.met and seconds < MAX_CPU_SECONDS])
    Table(["case", "bound", "measured", "baseline", "target", "CPU seconds", "met"], rows).show()
    sys.exit(not all(row[-1] for row in rows))


if __name__ == "__main__":
    main()
