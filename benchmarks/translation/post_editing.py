"""What t5-small gains from corrections: post-editing PostgreSQL's messages and news, beside the memory's controls.

    python -m benchmarks.translation.post_editing $PCFORMER_DATA --constants runs/constants --out runs/post-editing

The controls' constants come from `benchmarks.translation.fit`. Translations are kept in --out, so that it can be
stopped and resumed. It prints one JSON object for each row of the manual's tables.
"""

import argparse
import json
import re
import time
from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from pathlib import Path
from typing import Any

import torch
from scipy.stats import binomtest

import pcformer
from benchmarks.translation.methods import METHODS, fitted
from pcformer.decoding.beam import BeamSettings
from pcformer.memory.post_editing import bleu_gain, document_starts, ngram_counts, post_editing_metrics
from pcformer.memory.sentences import AlignedEntries
from pcformer.memory.translation import CorrectedSentence, TranslationMemory
from pcformer.runs.files import read_json, replacing, write_json
from pcformer.tasks.translation import TranslationTask

MODEL = "google-t5/t5-small"
TERM = re.compile(r"(?<=\s)[A-ZÄÖÜ][\w-]{3,}")
"""A German noun: a capitalised word that does not start its line."""


class CachedMemory(TranslationMemory):
    """The model's errors on a sentence are the same for every method, so they are computed once and kept in a file."""

    def __init__(self, task: TranslationTask, cache: Path) -> None:
        super().__init__(task)
        self.cache, self.passed = cache, torch.load(cache) if cache.exists() else {}

    def entries_of(self, examples: Sequence[CorrectedSentence]) -> AlignedEntries:
        if new := [one for one in examples if str(one) not in self.passed]:
            entries, end = super().entries_of(new), 0
            for one in new:
                self.passed[str(one)] = vars(entries[end : (end := end + len(one.target_ids))])
            with replacing(self.cache) as file:
                torch.save(self.passed, file)
        return reduce(add, (AlignedEntries(**self.passed[str(one)]) for one in examples))


def kept(path: Path, work: Callable[[], Any]) -> dict[str, Any]:
    if not path.exists():
        start, result = time.process_time(), work()
        write_json(path, {"result": result, "core_seconds": time.process_time() - start})
    return read_json(path)


def show(name: str, figures: dict[str, Any]) -> None:
    print(json.dumps({"name": name} | figures), flush=True)


def term_rates(references: list[str], baseline: list[str], outputs: list[str]) -> dict[str, Any]:
    """Of the terms that the model alone missed in their first line, the share that each system has in their second."""
    due: dict[str, list[int]] = {}
    for line, reference in enumerate(references):
        for term in set(TERM.findall(reference)):
            due.setdefault(term, []).append(line)

    def has(text: str, term: str) -> bool:
        return term in re.findall(r"[\w-]+", text)

    again = {term: lines[1] for term, lines in due.items() if lines[1:] and not has(baseline[lines[0]], term)}
    rates: dict[str, Any] = {"terms": len(again)}
    for name, texts in ("with", outputs), ("without", baseline):
        test = binomtest(sum(has(texts[line], term) for term, line in again.items()), len(again))
        rates[name] = [test.statistic, *test.proportion_ci(method="wilson")]
    return rates


class Experiment:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.task = arguments, pcformer.load(MODEL, task=TranslationTask)
        self.search = BeamSettings(arguments.beam)

    def pairs(self, name: str) -> list[tuple[str, str]]:
        return self.task.open_data(self.arguments.data / name)[0].pairs("test")

    def translations(self, name: str, method: str | None, pairs: list, starts: Sequence[int] = ()) -> list[str]:
        def work() -> list[str]:
            if method is None:
                return self.task.translate([source for source, _ in pairs], self.search.beam)
            memory = CachedMemory(self.task, self.arguments.out / "errors.pt")
            if method != "errors":  # That is the memory as it ships.
                memory.network = fitted(method, self.arguments.constants)
            return memory.post_edit(pairs, starts, self.search)

        return kept(self.arguments.out / f"{name}-{len(pairs)}-beam{self.search.beam}-{method}.json", work)["result"]

    def postgres(self) -> None:
        pairs = self.pairs("postgres/test")
        references, starts, outputs = [target for _, target in pairs], [0] * len(pairs), {}
        baseline = self.translations("postgres", None, pairs)
        for method in self.arguments.methods:
            outputs[method] = lines = self.translations("postgres", method, pairs, starts)
            terms = term_rates(references, baseline, lines)
            show(f"postgres, {method}", post_editing_metrics(lines, baseline, references, starts, "de") | terms)
        for control in sorted({*outputs} - {"errors"}):
            counts = ngram_counts([outputs["errors"], outputs[control]], references, "de")
            show(f"postgres, errors less {control}", bleu_gain(counts))

    def news(self) -> None:
        """Unrelated lines are the first line of each document, then the second of each, and so on."""
        ids = (self.arguments.data / "ntrex/ntrex.ids").read_text().split()
        chosen = list(dict.fromkeys(ids))[:: self.arguments.every_document]
        ids, pairs = zip(
            *(one for one in zip(ids, self.pairs("ntrex/ntrex"), strict=True) if one[0] in chosen), strict=True
        )
        baseline = self.translations("ntrex", None, list(pairs))
        places = [line - start for line, start in enumerate(document_starts(ids))]
        orders = {
            "unrelated": (sorted(range(len(ids)), key=places.__getitem__), places),
            "by-document": (range(len(ids)), ids),
        }
        for name, (order, groups) in orders.items():
            ordered, starts = [pairs[line] for line in order], document_starts([groups[line] for line in order])
            lines = self.translations(f"ntrex-{name}", "errors", ordered, starts)
            alone, references = [baseline[line] for line in order], [target for _, target in ordered]
            show(f"ntrex, {name}", post_editing_metrics(lines, alone, references, starts, "de"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with postgres/ and ntrex/")
    parser.add_argument("--constants", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--beam", type=int, default=4)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS), help="with errors among them")
    parser.add_argument("--sets", nargs="+", choices=["postgres", "news"], default=["postgres", "news"])
    parser.add_argument("--every_document", type=int, default=1, metavar="N", help="take every Nth news document")
    experiment = Experiment(parser.parse_args())
    for name in experiment.arguments.sets:
        getattr(experiment, name)()


if __name__ == "__main__":
    main()
