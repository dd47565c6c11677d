"""Train SST-2 classifiers with and without defences, and attack them. See docs/reference/results/robustness.md.

    python -m benchmarks.robustness measure WORK ARM ... --seeds 0 1 2 --attacks charmer --limit 872
    python -m benchmarks.robustness table   WORK BASELINE ARM ... --limit 872
    python -m benchmarks.robustness cache   WORK ARM ... --limit 50

An arm is a name in ARMS, and then any further settings: "robust model.defence.weight=1". With --held_out, runs are
trained without 600 sentences of SST-2 train and are attacked on those, which is how settings are chosen. Otherwise they
are attacked on dev. The same command again resumes, and a larger --limit attacks only the further sentences.

PCFORMER_DATA names the data, and NLTK_DATA the folder with WordNet.
"""

import argparse
import gc
import os
import random
import re
import time
from collections.abc import Callable
from functools import cache, partial
from itertools import product
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import numpy as np

import pcformer
from pcformer.data.readers.lines import read_lines
from pcformer.report.table import Table
from pcformer.robustness import Options, compare_damage
from pcformer.robustness.attacks import Attack
from pcformer.robustness.batching import LEAST_SHARING_ROWS
from pcformer.robustness.options import ENTAILMENT
from pcformer.robustness.registry import ATTACKS
from pcformer.robustness.resources import Validity, WordNet
from pcformer.robustness.victims.base import Case
from pcformer.robustness.victims.classification import RunClassifier
from pcformer.runs.files import read_json, write_json, write_text

DATA = Path(os.environ["PCFORMER_DATA"])
NEIGHBOURS = DATA / "robustness/counterfitted_neighbors.json"
HELD_OUT, DEV_SENTENCES, SENTENCES_AT_ONCE = 600, 872, 50
WORD_BUDGETS = 0.1, 0.3

QUIET = {"log.report": False, "log.progress": False, "log.every": 100}
QUIET |= {"train.eval_every": 10**6, "train.checkpoint_every": 200, "data.hub": None}
PYTHIA = {"model.pretrained": "EleutherAI/pythia-14m", "model.dropout": 0, "model.context": 96}
PYTHIA |= {"train.optimizer": "adamw", "train.lr": 3e-4, "train.steps": 400, "train.batch_tokens": 1024}
ARMS = {
    "undefended": ("sst2", {}),
    "robust": ("sst2-robust", {}),
    "known-words": ("sst2-robust", {"model.defence.attack": None}),
    "training-only": ("sst2-robust", {"model.defence.known_words": False}),
    "plain": ("sst2-robust", {"model.kind": "plain"}),
    "states": ("sst2-robust", {"model.defence.target": "states"}),
    "negative-nudge": ("sst2-robust", {"learning.rule": "pc", "learning.sign": "negative", "learning.strength": 0.2}),
    "pythia": ("sst2", PYTHIA),
    "pythia-robust": ("sst2-robust", PYTHIA),
}

Fooled = dict[str, list[bool]]
"""For each column of the table, whether each sentence fell."""


def words(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[a-z0-9]+", text.lower().replace(" n't", "n't")))


def rows(path: Path) -> list[list[str]]:
    return [line.split("\t") for line in read_lines(path)][1:]


def held_out_splits(work: Path) -> tuple[Path, Path]:
    """Holds out whole sentences, which are the rows that MR has too, and all phrases of them.

    A single word stays in training if another sentence has it, so that unknown words are as common as in dev.
    """
    train, whole = rows(DATA / "sst2/train.tsv"), {words(text) for text, _ in rows(DATA / "mr/mr.tsv")}
    sentences = {words(text): [text, label] for text, label in train if words(text) in whole}
    held = random.Random(0).sample(sorted(sentences), HELD_OUT)
    phrases = {one[start:end] for one in held for start in range(len(one)) for end in range(start + 1, len(one) + 1)}
    gone = phrases - {(word,) for text, _ in train if words(text) not in phrases for word in words(text)}
    kept = [row for row in train if words(row[0]) not in gone]
    for name, table in ("train", kept), ("valid", [sentences[one] for one in held]):
        write_text(work / f"{name}.tsv", "".join(f"{text}\t{label}\n" for text, label in [["text", "label"], *table]))
    return work / "train.tsv", work / "valid.tsv"


def train(arm: str, seed: int, splits: tuple[Path, Path], folder: Path) -> None:
    """Notes the CPU time, which after a resume is that of the last part alone."""
    name, *pairs = arm.split()
    recipe, settings = ARMS[name]
    own = dict(pair.split("=") for pair in pairs) | {"data.train": splits[0], "data.valid": splits[1], "seed": seed}
    config, start = pcformer.load_config(recipe, QUIET | settings | own | {"out": folder / "run"}), time.process_time()
    accuracy = pcformer.fit(config)["valid"]["accuracy"]
    write_json(folder / "training.json", {"accuracy": accuracy, "cpu_seconds": time.process_time() - start})


def character_attack(attack: Attack, label: str, victim: RunClassifier, cases: list[Case]) -> Fooled:
    found = zip(attack.budgets, attack.run(victim, cases, attack.budgets), strict=True)
    return {f"{label} {edits}": [not one.quality for one in outcomes] for edits, outcomes in found}


@cache
def loaded(name: str) -> tuple:
    return ATTACKS[name](Options(neighbours=NEIGHBOURS)), Validity(ENTAILMENT, WordNet(None))


def word_attack(name: str, victim: RunClassifier, cases: list[Case]) -> Fooled:
    (attack, is_valid), fooled = loaded(name), {}
    for budget, outcomes in zip(WORD_BUDGETS, attack.run(victim, cases, WORD_BUDGETS), strict=True):
        won = [at for at, outcome in enumerate(outcomes) if not outcome.quality]
        valid = dict(zip(won, is_valid([cases[at].text for at in won], [outcomes[at].text for at in won]), strict=True))
        fooled[f"{name} {budget}"] = [at in valid for at in range(len(cases))]
        fooled[f"{name} {budget} valid"] = [valid.get(at, False) for at in range(len(cases))]
    return fooled


def as_in_the_paper(victim: RunClassifier, cases: list[Case]) -> Fooled:
    """Charmer without what it adds behind a defence."""
    victim.defended = False
    return character_attack(ATTACKS["charmer"](Options(edits=[1, 2])), "paper", victim, cases)


MEASURES: dict[str, Callable[[RunClassifier, list[Case]], Fooled]] = {
    "charmer": partial(character_attack, ATTACKS["charmer"](Options(edits=[1, 2])), "charmer"),
    "one-edit": partial(character_attack, ATTACKS["charmer"](Options(edits=[1])), "charmer"),
    "paper": as_in_the_paper,
    "misspell": partial(character_attack, ATTACKS["misspell"](Options(edits=[1, 2])), "misspell"),
    "textfooler": partial(word_attack, "textfooler"),
    "bertattack": partial(word_attack, "bertattack"),
}


def attack(name: str, cases: list[Case], folder: Path) -> None:
    """Stores a digit for each sentence and column: 0 if it was wrong anyway, 1 if it held, 2 if it fell."""
    path = folder / f"{name}.json"
    stored = read_json(path) if path.exists() else {"sentences": 0, "cpu_seconds": 0, "fates": {}}
    victim = RunClassifier(pcformer.load(folder / "run", "cpu"))
    gc.collect()
    gc.disable()  # An attack makes millions of small tuples, and no cycles worth looking for.
    while some := cases[stored["sentences"] :][:SENTENCES_AT_ONCE]:
        start, right = time.process_time(), np.array(victim.scores(some)) > 0
        for column, fooled in MEASURES[name](victim, [some[at] for at in np.flatnonzero(right)]).items():
            fates = right.astype(int)
            fates[right] += fooled
            stored["fates"][column] = stored["fates"].get(column, "") + "".join(map(str, fates))
        stored["sentences"] += len(some)
        stored["cpu_seconds"] += time.process_time() - start
        write_json(path, stored)
    gc.enable()


def measure(args: argparse.Namespace) -> None:
    args.work.mkdir(parents=True, exist_ok=True)
    splits = held_out_splits(args.work) if args.held_out else (DATA / "sst2/train.tsv", DATA / "sst2/dev.tsv")
    cases = [Case(*row) for row in rows(splits[1])]
    random.Random(0).shuffle(cases)
    for seed in args.seeds:
        for arm in args.arms:
            if not ((folder := args.work / arm / str(seed)) / "training.json").exists():
                train(arm, seed, splits, folder)
            for name in args.attacks:
                attack(name, cases[: args.limit], folder)


def fates_of(folder: Path, limit: int) -> dict[str, np.ndarray]:
    """The columns that have been measured on the first `limit` sentences."""
    stored = (read_json(path)["fates"] for name in MEASURES if (path := folder / f"{name}.json").exists())
    fates = {key: np.array([*map(int, own[:limit])]) for one in stored for key, own in one.items() if len(own) >= limit}
    for edits in 1, 2:
        if f"charmer {edits}" in fates:
            fates[f"worst {edits}"] = np.max([own for key, own in fates.items() if key.endswith(f" {edits}")], 0)
    return fates


def show_tables(args: argparse.Namespace) -> None:
    """The success rates in percent, and their change against the first arm on the seeds that both have."""
    trained, attacked, baseline = [], [], {}
    for arm in args.arms:
        folders = {path.parent.name: path.parent for path in sorted((args.work / arm).glob("*/training.json"))}
        runs = [read_json(folder / "training.json") for folder in folders.values()]
        accuracies = [100 * run["accuracy"] for run in runs]
        trained.append([arm, fmean(accuracies), listed(accuracies), fmean(run["cpu_seconds"] for run in runs)])
        fates = {seed: fates_of(folder, args.limit) for seed, folder in folders.items()}
        for column in dict.fromkeys(column for own in fates.values() for column in own):
            seeds = {seed: own[column] for seed, own in fates.items() if column in own}
            harms = {seed: np.stack([own == 2, own > 0], -1).astype(float) for seed, own in seeds.items()}
            rates, change = [100 * np.divide(*own.sum(0)) for own in harms.values()], ""
            if arm == args.arms[0]:
                baseline[column] = harms
            elif shared := sorted(harms.keys() & baseline.get(column, {}).keys()):
                found = compare_damage(
                    *(np.array([side[seed] for seed in shared]) for side in (harms, baseline[column]))
                )
                change = "{relative:.0%} ({relative_low:.0%} to {relative_high:.0%})".format(**found)
            attacked.append([arm, column, fmean(rates), listed(rates), change])
    Table(["arm", "accuracy", "by seed", "CPU seconds"], trained, "Training").show()
    Table(["arm", "attack", "success", "by seed", "change"], attacked, f"On {args.limit} sentences").show()


def time_cache(args: argparse.Namespace) -> None:
    """Charmer's CPU time with and without the KV cache of shared prefixes. The two take turns."""
    cases, table = [Case(*row) for row in rows(DATA / "sst2/dev.tsv")[: args.limit]], []
    for arm in args.arms:
        task, seconds = pcformer.load(args.work / arm / "0/run", "cpu"), {True: 0.0, False: 0.0}
        for first, cached in product(range(0, len(cases), SENTENCES_AT_ONCE), seconds):
            with patch("pcformer.robustness.batching.LEAST_SHARING_ROWS", LEAST_SHARING_ROWS if cached else 10**9):
                start = time.process_time()
                ATTACKS["charmer"](Options()).texts(RunClassifier(task), cases[first:][:SENTENCES_AT_ONCE], [1])
                seconds[cached] += time.process_time() - start
        table.append([arm, seconds[False], seconds[True], seconds[False] / seconds[True]])
    Table(["arm", "without", "with", "speed-up"], table, f"CPU seconds for {len(cases)} sentences").show()


def listed(values: list[float]) -> str:
    return ", ".join(f"{value:.1f}" for value in values)


STAGES = {"measure": measure, "table": show_tables, "cache": time_cache}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("work", type=Path)
    parser.add_argument("arms", nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--attacks", choices=MEASURES, nargs="*", default=["charmer"])
    parser.add_argument("--limit", type=int, default=DEV_SENTENCES, help="attack the first so many, in a fixed shuffle")
    parser.add_argument("--held_out", action="store_true")
    arguments = parser.parse_args()
    STAGES[arguments.stage](arguments)
