"""Whether a correction changes what a nearly equal sentence says, on model-written minimal pairs.

    python -m benchmarks.translation.minimal_pairs --half test

Each row of minimal_pairs.tsv has a source such as "Take {2|4} tablets.", a correction of its first reading, and regular
expressions that a translation of the second reading needs and must not have. The constants were tuned on the odd rows.
"""

import argparse
import csv
import json
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pcformer
from pcformer.decoding.beam import BeamSettings
from pcformer.memory.translation import TranslationMemory
from pcformer.tasks.translation import TranslationTask

_READINGS = re.compile(r"\{(.*)\|(.*)\}")


class MinimalPair(NamedTuple):
    kind: str
    source: str
    correction: str
    other: str
    needs: str
    forbids: str

    def is_wrong(self, translation: str) -> bool:
        forbidden = self.forbids and re.search(self.forbids, translation, re.IGNORECASE)
        return bool(forbidden) or not re.search(self.needs, translation, re.IGNORECASE)


def minimal_pairs(half: str) -> list[MinimalPair]:
    with Path(__file__).with_suffix(".tsv").open(encoding="utf-8") as file:
        rows = list(csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE))[1:]
    return [
        MinimalPair(kind, _READINGS.sub(r"\1", source), correction, _READINGS.sub(r"\2", source), needs, forbids)
        for kind, source, correction, needs, forbids in rows[half == "test" :: 2]
    ]


def translations(task: TranslationTask, pairs: list[MinimalPair], search: BeamSettings) -> dict[str, list[str]]:
    """Of the other readings: without a memory, after its own correction alone, and after all the corrections."""
    others, memory = [pair.other for pair in pairs], TranslationMemory(task)
    memory.learn([(pair.source, pair.correction) for pair in pairs], whole_lines=True)
    starts = [sentence.start for sentence in memory.store.sentences]
    own = list(map(range, starts, [*starts[1:], len(memory)]))
    translator = task.translator(search, memory)
    return {
        "no memory": task.translator(search).translate(others).lines,
        "one correction": translator.translate(others, reaches=own).lines,
        "all corrections": translator.translate(others).lines,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--half", choices=["tuning", "test"], required=True)
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--beam", type=int, default=4)
    arguments = parser.parse_args()
    pairs, task = minimal_pairs(arguments.half), pcformer.load(arguments.model, task=TranslationTask)
    for name, lines in translations(task, pairs, BeamSettings(arguments.beam)).items():
        wrong = {pair: line for pair, line in zip(pairs, lines, strict=True) if pair.is_wrong(line)}
        figures = {"name": name, "pairs": len(pairs), "wrong": len(wrong), **Counter(pair.kind for pair in wrong)}
        print(json.dumps(figures | {"lines": {pair.other: line for pair, line in wrong.items()}}, ensure_ascii=False))


if __name__ == "__main__":
    main()
