"""Run the wikitext103 and wmt14 recipes from end to end on the CPU, with full-size corpora, models and vocabularies.

    python -m benchmarks.rehearsal $PCFORMER_DATA /tmp/rehearsal

Each stage is one command in a fresh process: copy, prepare, train until killed, resume, evaluate, report, attack.
Only the batch, the number of steps, the validation split and the samples for BLEU and the attack are small.
The same command again goes on from the first stage that has not finished. Exits with 1 if a target is missed.
"""

import argparse
import json
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import psutil

RECIPES = "wikitext103", "wmt14"
STEPS, CHECKPOINT_STEP, KILLED_AFTER_STEP = 4, 2, 3
MAX_PREPARE_SECONDS = 15 * 60
MAX_PREPARE_MEBIBYTES = 4096
MAX_PADDING = 0.15
MAX_START_SECONDS = 30

Figures = dict[str, Any]


def measure(log: Path, *arguments: object, watch: Callable[[psutil.Process], None] = lambda _: None) -> Figures:
    """Run Python with these arguments, and call `watch` ten times a second. Its output goes to files named `log`."""
    output, messages, start = log.with_suffix(".out"), log.with_suffix(".err"), time.perf_counter()
    with output.open("wb") as stdout, messages.open("wb") as stderr:
        process = psutil.Popen([sys.executable, *map(str, arguments)], stdout=stdout, stderr=stderr)
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        watch(process)
        time.sleep(0.1)
    _, status, usage = ended
    figures = {
        "status": os.waitstatus_to_exitcode(status),
        "seconds": time.perf_counter() - start,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "mebibytes": usage.ru_maxrss / 1024,
    }
    if "--json" in arguments and not status:
        figures["output"] = json.loads(output.read_bytes())
    return figures


def training_losses(run: Path) -> dict[str, float]:
    """By step, from the whole lines of a run's log."""
    log = run / "metrics.jsonl"
    rows = map(json.loads, log.read_bytes().split(b"\n")[:-1] if log.exists() else [])
    return {str(row["step"]): row["train/loss"] for row in rows if "train/loss" in row}


class Rehearsal:
    def __init__(self, recipe: str, data: Path, scratch: Path) -> None:
        self.recipe, self.data, self.folder = recipe, data, scratch / recipe
        self.run, self.cache = self.folder / "run", self.folder / "cache"
        self.settings = f"--config={recipe}", f"--data.hub={self.folder / 'hub'}", f"--data.cache={self.cache}"

    def stages(self) -> dict[str, Callable[[Path], Figures]]:
        stages = {"copy": self.copy, "prepare": self.prepare, "train": self.train, "resume": self.resume}
        evaluate = partial(self.command, "evaluate", self.run, "--json")
        if self.recipe == "wmt14":
            # The loss covers every pair. Translations of one token keep the beam search out of this stage.
            stages["evaluate"] = partial(evaluate, "--split=test", "--whole_lines", "--beam=1", "--max_tokens=1")
            stages["bleu"] = partial(evaluate, f"--data={self.folder / 'test-sample'}", "--whole_lines")
        else:
            stages["evaluate"] = partial(evaluate, "--split=test")
        small_attack = "--split=test", "--limit=4", "--attacks=typos,pgd", "--budgets=0.1", "--radii=0.03", "--steps=2"
        stages["report"] = partial(self.command, "report", self.run)
        stages["attack"] = partial(self.command, "attack", self.run, *small_attack, f"--out={self.folder / 'attack'}")
        return stages

    def command(self, *arguments: object, log: Path, **options: Any) -> Figures:
        return measure(log, "-m", "pcformer", *arguments, **options)

    def copy(self, log: Path) -> Figures:
        return measure(log, "-m", "benchmarks.rehearsal_data", self.recipe, self.data, self.folder)

    def prepare(self, log: Path) -> Figures:
        shutil.rmtree(self.cache, ignore_errors=True)
        return self.command("prepare", *self.settings, "--json", log=log)

    def train(self, log: Path) -> Figures:
        shutil.rmtree(self.run, ignore_errors=True)
        figures = self.fit(log, kill=True)
        return figures | {"status": int(str(KILLED_AFTER_STEP) not in figures["losses"])}

    def resume(self, log: Path) -> Figures:
        return self.fit(log, kill=False)

    def fit(self, log: Path, kill: bool) -> Figures:
        start, ready = time.perf_counter(), {}

        def watch(process: psutil.Process) -> None:
            # fit describes the model once data, weights and optimiser state are loaded, just before its first step.
            if not ready and b" parameters, on " in log.with_suffix(".err").read_bytes():
                ready.update(seconds=time.perf_counter() - start, cpu_seconds=sum(process.cpu_times()[:2]))
            if kill and str(KILLED_AFTER_STEP) in training_losses(self.run):
                process.kill()

        small = {
            "train.steps": STEPS,
            "train.batch_tokens": 1024,
            "train.accumulation": 1,
            "train.eval_every": STEPS,
            "train.checkpoint_every": CHECKPOINT_STEP,
            "train.accelerator": "cpu",
            "train.compile": "false",
            "log.every": 1,
            "data.valid": self.folder / "valid-sample",
            "out": self.run,
        }
        flags = (f"--{key}={value}" for key, value in small.items())
        figures = self.command("fit", *self.settings, *flags, "--json", log=log, watch=watch)
        return figures | {"ready": ready, "losses": training_losses(self.run)}

    def results(self, until: str | None) -> dict[str, Figures]:
        results = {}
        self.folder.mkdir(parents=True, exist_ok=True)
        for name, stage in self.stages().items():
            stored = self.folder / f"{name}.json"
            if not stored.exists():
                figures = stage(log=self.folder / name)
                if figures["status"]:
                    sys.exit(f"{self.recipe}: {name} failed; see {stored.with_suffix('.err')}.")
                stored.write_text(json.dumps(figures, indent=2))
            results[name] = figures = json.loads(stored.read_bytes())
            cost = "{seconds:7.1f} s {cpu_seconds:7.1f} CPU s {mebibytes:6.0f} MiB".format(**figures)
            print(f"{self.recipe:<12}{name:<9}{cost}", flush=True)
            if name == until:
                break
        return results


def targets(results: dict[str, Figures]) -> Iterator[tuple[str, bool]]:
    if prepare := results.get("prepare"):
        yield f"prepared in under {MAX_PREPARE_SECONDS} s", prepare["seconds"] < MAX_PREPARE_SECONDS
        yield f"prepared in under {MAX_PREPARE_MEBIBYTES} MiB", prepare["mebibytes"] < MAX_PREPARE_MEBIBYTES
        if padding := prepare["output"].get("padding"):
            yield f"{padding:.1%} of the training batches is padding, under {MAX_PADDING:.0%}", padding < MAX_PADDING
    for name in "train", "resume":
        if ready := results.get(name, {}).get("ready"):
            took = "{seconds:.1f} s ({cpu_seconds:.1f} CPU s)".format(**ready)
            yield (
                f"{name} is ready to step in {took}, under {MAX_START_SECONDS} s",
                ready["seconds"] < MAX_START_SECONDS,
            )
    if "resume" in results:
        before, after = (results[name]["losses"][str(KILLED_AFTER_STEP)] for name in ("train", "resume"))
        yield f"the step that the kill undid has the same loss again: {before} and {after}", before == after


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of real data, with wikitext/, wmt14/ and ntrex/")
    parser.add_argument("scratch", type=Path, help="a folder with 15 GB of room")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument("--until", metavar="STAGE", help="stop after this stage")
    arguments = parser.parse_args()
    missed = False
    for recipe in arguments.recipes:
        results = Rehearsal(recipe, arguments.data, arguments.scratch.absolute()).results(arguments.until)
        for target, met in targets(results):
            print(f"{recipe:<12}{'met' if met else 'MISSED':<9}{target}")
            missed |= not met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
