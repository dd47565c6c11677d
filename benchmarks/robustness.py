"""Train SST-2 classifiers with and without defences, attack them, and compare them. See docs/how-to/robustness.md.

    python benchmarks/robustness.py tune  RESULTS "plain train.lr=0.006" "predictive freelb=0.2" ...
    python benchmarks/robustness.py final RESULTS ARM ... --seeds 5
    python benchmarks/robustness.py table RESULTS

An arm is a model kind and then settings on top of the recipe `sst2`; a key without a dot is one of `model.defence`.
`pretrain=STEPS` first trains a language model of that kind. `tune` measures on sentences that it takes out of the
training data, and `final` on SST-2 dev and AdvGLUE. Several processes may be given the same command: they share the
work, and skip what RESULTS already has.
"""

import argparse
import os
import random
import re
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

import pcformer
from pcformer.data.readers.lines import read_lines
from pcformer.fingerprint import digest_of
from pcformer.report.table import Table
from pcformer.robustness import Options, attack, compare_damage
from pcformer.runs.files import read_json, write_json, write_text

HELD_OUT = 1000
QUIET = {"log.report": False, "log.progress": False, "log.every": 100, "train.eval_every": 10**6}
QUIET |= {"train.checkpoint_every": 10**6, "train.select": "last"}


def words(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[a-z0-9]+", text.lower().replace(" n't", "n't")))


def rows(path: Path) -> list[list[str]]:
    return [line.split("\t") for line in read_lines(path)][1:]


def write_splits(data: Path, work: Path) -> None:
    """Hold out whole sentences of SST-2 train, which are those that MR has too, along with all phrases of them."""
    train, reviews = rows(data / "sst2/train.tsv"), [text for text, _ in rows(data / "mr/mr.tsv")]
    whole = set(map(words, reviews))
    sentences = {words(text): [text, label] for text, label in train if words(text) in whole}
    held = random.Random(0).sample(sorted(sentences), HELD_OUT)
    phrases = {one[start:end] for one in held for start in range(len(one)) for end in range(start + 2, len(one) + 1)}
    phrases |= set(held)
    kept = [row for row in train if words(row[0]) not in phrases]
    for name, table in ("train", kept), ("valid", [sentences[one] for one in held]):
        write_text(work / f"{name}.tsv", "".join(f"{text}\t{label}\n" for text, label in [["text", "label"], *table]))
    prose = [line for path in sorted(data.glob("wikitext/*.raw")) for line in read_lines(path) if line.strip()]
    prose += [text for text in reviews if words(text) not in phrases]
    random.Random(0).shuffle(prose)
    write_text(work / "prose.txt", "".join(f" {line.strip().lower()}\n" for line in prose))


def train(arm: str, seed: int, splits: dict[str, Path], work: Path) -> Path:
    kind, *pairs = arm.split()
    given = dict(pair.split("=") for pair in pairs)
    steps = given.pop("pretrain", None)
    common = QUIET | {"model.kind": kind, "seed": seed, "data.hub": None}
    settings = {key if "." in key else f"model.defence.{key}": value for key, value in given.items()}
    if steps:
        network = {key: value for key, value in settings.items() if key.startswith("model.") and "defence" not in key}
        language = {"task": "language", "data.train": work / "prose.txt", "out": work / "language"}
        language |= {"train.steps": steps, "train.batch_tokens": 8192, "train.lr": 0.01}
        pcformer.fit(pcformer.load_config("sst2", common | network | language))
        settings["model.pretrained"] = work / "language"
    pcformer.fit(pcformer.load_config("sst2", common | splits | settings | {"out": work / "run"}))
    return work / "run"


def measure(stage: str, arm: str, seed: int, data: Path, limit: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        work, advglue = Path(scratch), data / "robustness/advglue_sst2_dev.jsonl"
        if stage == "tune" or "pretrain=" in arm:
            write_splits(data, work)
        if stage == "tune":
            splits = {"data.train": work / "train.tsv", "data.valid": work / "valid.tsv"}
            options = Options(attacks=["typos", "bugs", "hotflip", "pgd"], budgets=[0.05], radii=[0.03], limit=limit)
        else:
            splits = {"data.train": data / "sst2/train.tsv", "data.valid": data / "sst2/dev.tsv"}
            options = Options(budgets=[0.05], radii=[0.03], file=advglue, limit=limit)
        results = attack([train(arm, seed, splits, work)], options)
    [run] = results.runs
    # One digit for each example: 0 if it was wrong anyway, 1 if it withstood the attack, 2 if it fell.
    fates = {
        f"{trial.name} {trial.budget or ''}".strip(): "".join(
            str(int(total)) for total in results.measure.harms(trial.attempts).sum(1)
        )
        for trial in run.every_trial
    }
    return {"arm": arm, "seed": seed, "fates": fates} | results.summary["runs"][0]


def run_arms(args: argparse.Namespace) -> None:
    args.results.mkdir(parents=True, exist_ok=True)
    for seed in range(args.seeds):
        for arm in args.arms:
            path = args.results / f"{digest_of([args.stage, arm, seed])[:12]}.json"
            try:
                with FileLock(path.with_suffix(".lock"), timeout=0):
                    if not path.exists():
                        write_json(path, measure(args.stage, arm, seed, Path(os.environ["PCFORMER_DATA"]), args.limit))
            except Timeout:
                continue


def harms(runs: list[dict[str, Any]], trial: str) -> np.ndarray:
    fates = np.array([list(map(int, run["fates"][trial])) for run in runs])
    return np.stack([fates == 2, fates > 0], -1).astype(float)


def show_tables(args: argparse.Namespace) -> None:
    """Each arm's mean figures. Then, if arms are named, each of the others against the first."""
    arms = defaultdict(list)
    for run in sorted(map(read_json, args.results.glob("*.json")), key=lambda run: (run["arm"], run["seed"])):
        arms[run["arm"]].append(run)
    trials, table = list(next(iter(arms.values()))[0]["fates"]), []
    for arm, runs in arms.items():
        success = [np.mean(np.divide(*harms(runs, trial).sum(1).T)) for trial in trials]
        failed = sum(not check["passed"] for run in runs for check in run["checks"])
        table.append([arm, len(runs), fmean(run["clean_accuracy"] for run in runs), failed, *success])
    Table(["arm", "seeds", "clean accuracy", "failed checks", *trials], table, "Attack success").show()
    for arm in args.arms[1:]:
        found = [compare_damage(harms(arms[arm], trial), harms(arms[args.arms[0]], trial)) for trial in trials]
        lines = [[trial, *figures.values()] for trial, figures in zip(trials, found, strict=True)]
        Table(["attack", *found[0]], lines, f"{arm} against {args.arms[0]}").show()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stage", choices=["tune", "final", "table"])
    parser.add_argument("results", type=Path)
    parser.add_argument("arms", nargs="*")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--limit", type=int, default=HELD_OUT, help="attack at most this many examples")
    arguments = parser.parse_args()
    (show_tables if arguments.stage == "table" else run_arms)(arguments)
