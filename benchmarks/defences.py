"""Measure the standard attacks and the defences on SST-2. See docs/how-to/robustness.md.

    python -m benchmarks.defences train   WORK [RUN ...]
    python -m benchmarks.defences tune    WORK           (or tune_voting)
    python -m benchmarks.defences attack  WORK TABLE --limit N

Runs are trained without 1,000 sentences of SST-2 train, on which `tune` chooses the defences' settings. `attack`
scores dev. Every stage resumes. PCFORMER_DATA names the data, and NLTK_DATA the folder with WordNet.
"""

import argparse
import os
from itertools import product
from pathlib import Path
from statistics import fmean

import numpy as np

import pcformer
from benchmarks.robustness import QUIET, rows, words, write_splits
from pcformer.report.table import Table
from pcformer.robustness import Options, attack, report
from pcformer.robustness.defences import NearestWord, SpellChecked, Voting
from pcformer.robustness.recipes import DeepWordBug, TextFooler
from pcformer.robustness.resources import WordList
from pcformer.robustness.spelling import ContextPrior, Lexicon, PredictiveReader
from pcformer.robustness.victims import victim_class
from pcformer.robustness.victims.base import Case, VictimModel
from pcformer.runs.files import write_text

DATA = Path(os.environ["PCFORMER_DATA"])
NEIGHBOURS = DATA / "robustness/counterfitted_neighbors.json"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

SMALL = {"model.width": 48, "train.lr": 0.006, "model.dropout": 0}
FINE_TUNED = {"model.pretrained": "distilbert/distilgpt2", "model.dropout": 0, "train.optimizer": "adamw"}
FINE_TUNED |= {"model.predictive.error_width": 128, "train.lr": 1e-4, "train.new_parts_lr": 5e-4}
FINE_TUNED |= {"train.steps": 60, "train.warmup": 6, "train.batch_tokens": 256}
RUNS = {
    "small": SMALL,
    "freelb": SMALL | {"model.defence.freelb": 0.1, "model.defence.freelb_steps": 1},
    "deletions": SMALL | {"model.defence.deletions": 0.6},
    "gpt2-predictive": FINE_TUNED,
    "gpt2-plain": FINE_TUNED | {"model.kind": "plain"},
}

SPELLING_DEFENCES = ["spelling", "unigram", "reading"]
# The victims, and their options beside the protocol's.
TABLES = {
    "characters": ([DISTILBERT], {"attacks": ["deepwordbug", "adaptive"], "defences": SPELLING_DEFENCES}),
    "swaps": ([DISTILBERT], {"attacks": ["textfooler"], "defences": SPELLING_DEFENCES[1:]}),
    "recipes": ([DISTILBERT], {"attacks": ["textbugger", "pwws", "bertattack"]}),
    "clean": ([DISTILBERT], {"attacks": ["typos"], "defences": SPELLING_DEFENCES, "headline": 0}),
    "certified": (["deletions"], {"attacks": ["typos"], "defences": ["voting"], "headline": 0}),
    "twins": (["gpt2-plain", "gpt2-predictive"], {"attacks": ["deepwordbug", "textfooler"]}),
    "freelb": (["small", "freelb"], {"attacks": ["deepwordbug", "textfooler", "adaptive"], "similarity": 0}),
    "voting": (["deletions"], {"attacks": ["deepwordbug", "textfooler"], "defences": ["voting"], "similarity": 0}),
}


def train(work: Path, names: list[str]) -> None:
    write_splits(DATA, work)
    held = rows(work / "valid.tsv")
    write_text(work / "check.tsv", "".join(f"{text}\t{label}\n" for text, label in [["text", "label"], *held[:100]]))
    # The lexicon: SST-2's training phrases repeat their words, so whole sentences of MR stand in for them.
    left_out = {words(text) for text, _ in held}
    reviews = [row for row in rows(DATA / "mr/mr.tsv") if words(row[0]) not in left_out]
    write_text(work / "lexicon.txt", "\n".join(text for text, _ in reviews))
    for name in names or RUNS:
        paths = {"data.train": work / "train.tsv", "data.valid": work / "check.tsv"}
        pcformer.fit(pcformer.load_config("sst2", QUIET | RUNS[name] | paths | {"data.hub": None, "out": work / name}))


def victim_of(run: Path) -> VictimModel:
    task = pcformer.load(run)
    return victim_class(type(task))(task)


def accuracy(victim: VictimModel, cases: list[Case]) -> float:
    return fmean(score > 0 for score in victim.scores(cases))


def tune(work: Path, limit: int) -> None:
    """Each defence's accuracy on clean text, and on what fooled the undefended model. Then voting's certificate."""
    victim, cases = victim_of(work / "small"), [Case(*row) for row in rows(work / "valid.tsv")[:limit]]
    options, sets = Options(protocol="textdefender", similarity=0, neighbours=NEIGHBOURS), {"clean": cases}
    for recipe in DeepWordBug(options), TextFooler(options):
        [texts] = recipe.texts(victim, cases, [0.3])
        sets[recipe.name] = [Case(text, case.answer) for text, case in zip(texts, cases, strict=True)]
    lexicon, clean, table = (work / "lexicon.txt").read_text().splitlines(), [case.text for case in cases], []

    def measure(name: str, speller: NearestWord | PredictiveReader) -> None:
        kept = fmean(map(str.__eq__, clean, speller(clean)))
        table.append([name, kept, *(accuracy(SpellChecked(victim, speller), some) for some in sets.values())])

    table.append(["none", 1.0, *(accuracy(victim, some) for some in sets.values())])
    measure("spelling", NearestWord(lexicon))
    known = Lexicon(lexicon, WordList(NEIGHBOURS))
    for name, prior in ("unigram", None), ("reading", ContextPrior(options.prior, known)):
        for costs in product((4, 6, 8), (0.5, 0.75, 1), (1, 2)):
            measure(f"{name} {costs}", PredictiveReader(known, prior, *costs))
    Table(["speller, precision, swap, novelty", "texts kept", *sets], table, f"Accuracy on {limit} sentences").show()


def tune_voting(work: Path, limit: int) -> None:
    cases, table = [Case(*row) for row in rows(work / "valid.tsv")[:limit]], []
    for name in "small", "deletions":
        victim = victim_of(work / name)
        for keep in 0.05, 0.1, 0.15, 0.2:
            radii = np.array(Voting(victim, Options.copies, keep).certify(cases))
            table.append([name, keep, *(float((radii >= radius).mean()) for radius in range(3))])
    Table(["run", "keep", "clean", "one word", "two words"], table, f"Certified on {limit} sentences").show()


def measure(work: Path, table: str, limit: int) -> None:
    victims, given = TABLES[table]
    common = {"protocol": "textdefender", "data": DATA / "sst2/dev.tsv", "limit": limit, "candidates": 8}
    options = Options(**common, neighbours=NEIGHBOURS, lexicon=work / "lexicon.txt", **given)
    results = attack([work / one if one in RUNS else one for one in victims], options, work / "attacks" / table)
    for one in report.tables(results):
        one.show()
    print(*report.notes(results), *results.summary["warnings"], sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stage", choices=["train", "tune", "tune_voting", "attack"])
    parser.add_argument("work", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--limit", type=int, default=200, help="the number of sentences")
    args = parser.parse_args()
    if args.stage == "train":
        train(args.work, args.names)
    elif args.stage == "attack":
        for name in args.names or TABLES:
            measure(args.work, name, args.limit)
    else:
        (tune if args.stage == "tune" else tune_voting)(args.work, args.limit)
