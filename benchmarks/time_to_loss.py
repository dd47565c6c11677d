"""How soon `recommended` reaches the loss of `output-errors`: the figures of docs/reference/results/language.md.

    python -m benchmarks.time_to_loss runs/time-to-loss prose code

Each corpus is a folder from `benchmarks.corpora`. The runs resume. Whole runs differ in time by a third on a shared
machine, so a run's time is its steps times the CPU time of a step, from short runs that take turns on one thread.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from pcformer.report.table import Table
from pcformer.runs.files import read_json, write_json

WIDTHS, ROUNDS, TIMED_STEPS = (64, 128), 3, 24
KINDS = "predictive", "strong"

# It uses only the public API, so that it can run on another checkout.
FIT = """
import json, sys, time
import lightning, pcformer

class Clock(lightning.Callback):
    times = []
    def on_train_batch_start(self, *_):
        self.times.append(time.process_time())

recipe, settings = json.loads(sys.argv[1])
summary = pcformer.fit(pcformer.load_config(recipe, settings), callbacks=[Clock()])
print(json.dumps(summary | {"step_seconds": [b - a for a, b in zip(Clock.times, Clock.times[1:])]}))
"""


def fit(checkout: Path, recipe: str, corpus: Path, width: int, settings: dict[str, Any]) -> dict[str, Any]:
    splits = {f"data.{split}": str(corpus.resolve() / f"{split}.txt") for split in ("train", "valid", "test")}
    shared = {"model.width": width, "model.heads": width // 32, "train.select": "last", "log.report": False}
    command = [sys.executable, "-c", FIT, json.dumps([recipe, splits | shared | settings])]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(checkout)}
    printed = subprocess.run(command, cwd=checkout, env=environment, check=True, stdout=subprocess.PIPE, text=True)
    return json.loads(printed.stdout.splitlines()[-1])


def step_seconds(checkout: Path, recipe: str, corpus: Path, width: int, **model: Any) -> float:
    with TemporaryDirectory() as scratch:
        (valid := Path(scratch, "valid.txt")).write_text("Only the training is timed.")
        short = {"train.steps": TIMED_STEPS, "data.valid": str(valid), "data.test": None, "log.progress": False}
        return median(
            fit(checkout, recipe, corpus, width, short | {"out": f"{scratch}/run", "model": model})["step_seconds"]
        )


def main(out: Path, corpora: list[Path], baseline: Path | None) -> None:
    here, out, rows = Path(__file__).parents[1], out.resolve(), []
    sides = {"baseline": (baseline.resolve(), "recommended") if baseline else (here, "output-errors")}
    sides["recommended"] = here, "recommended"
    out.mkdir(parents=True, exist_ok=True)
    for width in WIDTHS:
        if not (timed := out / f"step-seconds-{width}.json").exists():
            turns = [
                {name: step_seconds(*side, corpora[0], width) for name, side in sides.items()} for _ in range(ROUNDS)
            ]
            write_json(timed, turns)
        for corpus in corpora:
            for name, side in sides.items():
                if not (run := out / f"{corpus.name}-{width}-{name}").joinpath("summary.json").exists():
                    fit(*side, corpus, width, {"out": str(run)})
                summary, step = read_json(run / "summary.json"), median(turn[name] for turn in read_json(timed))
                figures = summary["parameters"]["total"], summary["valid"]["loss"], summary["step"] * step
                rows.append([corpus.name, width, name, *figures])
    print(Table(["corpus", "width", "recipe", "parameters", "validation loss", "CPU seconds"], rows).markdown())
    times = [
        [step_seconds(here, "recommended", corpora[0], WIDTHS[0], kind=kind) for kind in KINDS] for _ in range(ROUNDS)
    ]
    print("A predictive step, as a multiple of a strong one:", *(f"{layer / twin:.2f}" for layer, twin in times))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("corpora", type=Path, nargs="+")
    parser.add_argument(
        "--baseline", type=Path, help="a checkout whose `recommended` takes the place of `output-errors`"
    )
    main(**vars(parser.parse_args()))
