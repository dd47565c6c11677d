"""Killing a run at a random moment, and what has to be the same afterwards."""

import random
import signal
import time
from typing import Any

from pcformer.cli.main import main as pcformer
from pcformer.runs.folder import Row, RunFolder
from tests.training import forked

SETTINGS = {
    "data.vocab_size": 300,
    "model.width": 16,
    "model.layers": 2,
    "model.heads": 2,
    "model.context": 16,
    "model.dropout": 0.1,
    "curriculum.stages": "[{share: 0.3}, {share: 0.7, teacher_forcing: 0.5}]",
    "train.steps": 24,
    "train.batch_tokens": 128,
    "train.accumulation": 2,
    "train.warmup": 4,
    "train.eval_every": 5,
    "train.checkpoint_every": 2,
    "train.select": "average",
    "train.average_last": 3,
    "train.accelerator": "cpu",
    "log.every": 1,
    "log.report": False,
}
STEPS_BETWEEN_KILLS = 6
_CLOCKS = ("train_seconds", "tokens_per_second")


def command(settings: dict[str, Any]) -> list[str]:
    return ["fit", *(f"--{key}={value}" for key, value in settings.items())]


def outcome(run: RunFolder) -> dict[str, Any]:
    """All that a run computes: its weights as bytes, every logged figure but the times, and its final figures."""
    rows = [{key: value for key, value in row.items() if key not in _CLOCKS} for row in run.metrics.read()]
    return {"weights": run.weights.read_bytes(), "metrics": rows, "figures": run.read_summary()["valid"]}


def finish(settings: dict[str, Any]) -> dict[str, Any]:
    status, output = forked.run(pcformer, command(settings))
    if status:
        raise RuntimeError(f"The run ended with status {status}:\n{output}")
    return outcome(RunFolder(settings["out"]))


def kill_once(settings: dict[str, Any], number: signal.Signals, rng: random.Random) -> str | None:
    """Start the run and kill it. Returns what the kill met, or None if the run was done first."""
    run, steps = RunFolder(settings["out"]), settings["train.steps"]
    old_rows, old_partials = run.metrics.read(), set(run.path.rglob("*.partial"))
    target = min(steps, max(run.checkpoint_steps(), default=0) + rng.randint(1, STEPS_BETWEEN_KILLS))

    def new_rows() -> list[Row]:
        return [row for row in run.metrics.read() if row["step"] and row not in old_rows]

    with forked.Forked(pcformer, command(settings)) as process:
        if rng.random() < 0.2:
            time.sleep(rng.uniform(0, 0.5))
        else:
            process.wait_until(lambda: any(row["step"] >= target for row in new_rows()))
            step_seconds = [settings["train.batch_tokens"] / row["tokens_per_second"] for row in new_rows()]
            time.sleep(rng.uniform(0, 1.5) * min(step_seconds, default=0))
        process.send(number, to_all=rng.random() < 0.5)
        status, output = process.wait()

    if run.summary.exists():
        return None
    if status not in (1, -number) or "Traceback" in output:
        raise RuntimeError(f"After {number.name}, the run ended with status {status}:\n{output}")
    saved, rows = max(run.checkpoint_steps(), default=0), new_rows()
    if number == signal.SIGTERM and rows and rows[-1]["step"] != saved:
        raise RuntimeError(f"SIGTERM lost the steps after {saved}:\n{output}")
    if set(run.path.rglob("*.partial")) - old_partials:
        return "a write"
    return "the end" if saved == steps else "training" if rows else "start-up"
