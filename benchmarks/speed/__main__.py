"""pcformer against its peers: python -m benchmarks.speed [PART ...]"""

import argparse
import json
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from benchmarks.speed import decoding, layer_cost, losses, training
from benchmarks.speed.harness import Contender, Result, race, side_by_side
from benchmarks.speed.shapes import DEVICE, OURS, PRECISIONS, SHAPES, peak_rate
from pcformer.console import say
from pcformer.kernels import cpu
from pcformer.report.table import Cell, Table
from pcformer.training.hardware import describe_device

QUICK_PARTS = ["training", "ours", "sharing", "generation", "engines", "beam"]
# What --quick leaves out: each side's slower modes on a CPU, and the models that no target is about.
SLOWER = {
    "training": r"llama|(transformers gpt2|litgpt), eager|as gpt2, compiled" + "|float32" * ("bf16" in PRECISIONS),
    "ours": "standard|bare loop|float32",
}


class Benchmark:
    """Each public method is a part."""

    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args, self.scratch, self.shape = args, scratch, SHAPES[args.shape]
        self.steps = args.steps or (20 if DEVICE.type == "cuda" else 1)
        self.targets: list[list[Cell]] = []
        machine = {"CPU": cpu.NAME, "device": describe_device(DEVICE), "precisions": PRECISIONS}
        self.record: dict[str, Any] = machine | {"torch": torch.__version__, "shape": vars(self.shape)}
        print(self.record, flush=True)

    def training(self) -> None:
        entries = training.against_peers(self.shape, self.steps, self.scratch)
        results = self._race("training", "Training", entries, self.steps * self.shape.batch_tokens)
        self._target("training / the fastest peer", 1.15 if DEVICE.type == "cuda" else 1.3, results, "pcformer")
        if ours := _fastest(results, "pcformer"):
            peak, flops = peak_rate(), ours.median * self.shape.flops_per_token(OURS["as gpt2"])
            self._show("Share of the peak", ["GFLOP/s", "peak", "share"], [[flops / 1e9, peak / 1e9, flops / peak]])

    def ours(self) -> None:
        entries = training.among_ours(self.shape, self.steps, self.scratch, self.args.release)
        results = self._race("ours", "Training our models", entries, self.steps * self.shape.batch_tokens)
        goal = 2 if DEVICE.type == "cpu" and cpu.HAS_BF16 else 1
        self._target("training / the release", goal, results, "pcformer predictive, Muon$", "release")
        self._target("training, predictive / plain twin", 1 / 1.08, results, ".*predictive$", ".*plain twin")

    def sharing(self) -> None:
        """Two runs of the default model, each with a thread for every core."""
        shape, steps = SHAPES["demo"], 10 * self.steps
        runs = {f"pcformer {n}": training.our_run(shape, OURS["predictive"], steps, self.scratch) for n in (1, 2)}
        pair = side_by_side(runs, steps * shape.batch_tokens, self.args.rounds, self.args.patience)
        results = dict(zip(["alone", "two together"], pair, strict=True))
        self._show_results("Side by side", "tokens/s", results)
        self._target("two runs side by side / one", 0.8, results, "two", "alone")

    def generation(self) -> None:
        entries = decoding.published_generation()
        results = self._race("generation", f"Generating with {decoding.PUBLISHED}", entries, decoding.NEW_TOKENS)
        self._target("generation / transformers", 1.5, results, "pcformer plain")
        self._target("generation, predictive / transformers", 1.2, results, "pcformer predictive")

    def engines(self) -> None:
        for precision, goal in ("float32", 1), ("int8", 0.7):
            entries = decoding.against_engines(precision, self.scratch)
            results = self._race("engines", f"Generating in {precision}", entries, decoding.NEW_TOKENS)
            self._target(f"{precision} generation / CTranslate2", goal, results, "pcformer", "CTranslate2")
            goal = goal if precision == "int8" else None
            self._target(f"{precision} generation / llama.cpp", goal, results, "pcformer", "llama")

    def small(self) -> None:
        for rows in 1, 32:
            entries = decoding.small_generation(self.shape, rows)
            self._race("small", f"Generating with random weights, batch {rows}", entries, rows * decoding.NEW_TOKENS)

    def beam(self) -> None:
        entries = decoding.beam_contenders(self.shape)
        results = self._race("beam", "Beam search", entries, decoding.SENTENCES, "sentences/s")
        self._target("beam search / transformers", 2, results, "pcformer as gpt2")

    def translation(self) -> None:
        if self.args.sentences is None:
            say("The race to translate is left out: it needs --sentences.")
            return
        sentences = self.args.sentences.read_text("utf-8").splitlines()[: decoding.SENTENCES]
        entries, title = decoding.published_translation(sentences), f"Translating with {decoding.TRANSLATOR}"
        results = self._race("translation", title, entries, len(sentences), "sentences/s")
        self._target("translation / transformers", 2, results, "pcformer, float32")

    def layer(self) -> None:
        self._show("Counted FLOPs", ["model", "FLOPs per token", "ratio"], layer_cost.flops_rows(self.shape))
        self._show("Error and scan", ["length", "ms", "KiB kept"], layer_cost.length_rows(self.shape, self.args.rounds))

    def loss(self) -> None:
        peer = next(peer for peer in ("litgpt", "transformers llama") if re.search(self.args.only, peer))
        trials = losses.steps_to_loss(self.shape, peer, self.args.steps or 600, self.scratch)
        self._show("Steps to a loss", losses.Trial._fields, trials)

    def precision(self) -> None:
        rows = losses.losses_by_precision(self.shape, self.args.steps or 600, self.scratch)
        self._show("Final loss", ["precision", "seed", "validation loss", "tokens/s"], rows)

    def _race(
        self, part: str, title: str, entries: Iterable[tuple[str, Contender]], work: float, unit: str = "tokens/s"
    ) -> dict[str, Result]:
        skipped = SLOWER.get(part) if self.args.quick else None
        chosen = {
            name: contender
            for name, contender in entries
            if re.search(self.args.only, name) and not (skipped and re.search(skipped, name))
        }
        results = race(chosen, work, self.args.rounds, self.args.patience)
        self._show_results(title, unit, results)
        return results

    def _show_results(self, title: str, unit: str, results: Mapping[str, Result]) -> None:
        rows = [[name, r.median, min(r.rates), max(r.rates), r.peak_bytes // 2**20] for name, r in results.items()]
        self._show(title, ["contender", f"median {unit}", "lowest", "highest", "peak MiB"], rows)

    def _target(
        self, measure: str, goal: float | None, results: Mapping[str, Result], ours: str, theirs: str = "(?!pcformer)"
    ) -> None:
        """`ours` and `theirs` match the start of contenders' names. Each side counts at its fastest."""
        mine, other = _fastest(results, ours), _fastest(results, theirs)
        if mine and other:
            ratio = mine.times(other)
            self.targets.append([measure, goal, ratio, goal and ("met" if ratio >= goal else "missed")])

    def _show(self, title: str, columns: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
        """Each row is saved as it comes, so that a benchmark which is cut short leaves what it had."""
        table = []
        for row in rows:
            table.append(list(row))
            self.record[title] = Table(columns, table).records()
            if self.args.json:
                self.args.json.write_text(json.dumps(self.record, indent=1))
        Table(columns, table, title).show()


def _fastest(results: Mapping[str, Result], pattern: str) -> Result | None:
    matching = (result for name, result in results.items() if re.match(pattern, name))
    return max(matching, key=lambda result: result.median, default=None)


def main() -> None:
    parts = [name for name in vars(Benchmark) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)} (default: all)")
    parser.add_argument("--quick", action="store_true", help="only what the table of targets needs")
    parser.add_argument("--shape", choices=SHAPES, default="small")
    parser.add_argument("--only", default="", metavar="REGEX", help="the contenders to run")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, help="training steps in a turn; for `loss` and `precision`, in a run")
    parser.add_argument("--patience", type=float, default=3600, help="the seconds that a contender may take to warm up")
    parser.add_argument("--release", type=lambda path: Path(path).resolve(), help="a checkout to race as well")
    parser.add_argument("--sentences", type=Path, metavar="FILE", help="English to translate, a sentence a line")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    args, began = parser.parse_args(), time.monotonic()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    with TemporaryDirectory() as scratch:
        benchmark = Benchmark(args, Path(scratch))
        for part in args.parts or (QUICK_PARTS if args.quick else parts):
            getattr(benchmark, part)()
        if benchmark.targets:
            benchmark._show("Targets", ["ratio of speeds", "target", "measured", "verdict"], benchmark.targets)
    say(f"The benchmark took {(time.monotonic() - began) / 60:.1f} minutes.")


if __name__ == "__main__":
    main()
