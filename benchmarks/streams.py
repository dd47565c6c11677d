"""Next-frame prediction on speech, video and a pendulum: the model, its plain twin and two simple baselines.

    python benchmarks/streams.py FOLDER --sentences $PCFORMER_DATA/tatoeba/tatoeba.en

Everything is tuned on validation data and scored on test data. Data, runs and results are kept in FOLDER, so the same
command continues where it stopped. Speech needs espeak-ng. Exits with 1 if a target is missed.
"""

import argparse
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np
from stream_data import SPLITS, write_simulation, write_speech

import pcformer
from pcformer.config import Config, override
from pcformer.data.frames import FramesData
from pcformer.data.readers.recordings import Recording, frame_count
from pcformer.report.table import Table
from pcformer.runs.files import read_json, write_json
from pcformer.tasks.frames import FramesTask

CASES = {
    "speech": ("speech", {}),
    "ball": ("ball", {}),
    "pendulum": ("pendulum", {"data.frames.observed": "action"}),
    "pendulum-no-actions": ("pendulum", {"data.frames.ignored": "action"}),
    "speech-gaussian": ("speech", {"data.frames.loss": "gaussian"}),
}
KINDS = "predictive", "plain"
FIRST_RATE = 6e-3
ORDERS, MOST_REGRESSORS = (1, 2, 3, 4, 6, 8, 12, 16, 32), 2048
RIDGES = [10.0**power for power in range(-9, 1)]
ANOMALIES, ANOMALY_FRAMES = ("noise", "splice", "reversal"), 4
ROLLOUT_FRAMES = 32


def remembered(path: Path, compute: Callable[[], Any]) -> Any:
    if not path.exists():
        write_json(path, compute())
    return read_json(path)


def train(config: Config, rate: float, seed: int) -> tuple[str, float]:
    """The run's folder and its validation loss."""
    out = f"{config.out}/rate-{rate:g}-seed-{seed}"
    return out, pcformer.fit(override(config, {"train.lr": rate, "seed": seed, "out": out}))["valid"]["loss"]


def tune(config: Config) -> dict[str, Any]:
    """Halve and double the rate until the best has a worse one on either side."""
    losses, best = {}, FIRST_RATE
    while untried := [rate for rate in (best / 2, best, best * 2) if rate not in losses]:
        losses |= {rate: train(config, rate, seed=0)[1] for rate in untried}
        best = min(losses, key=losses.get)
    return {"rate": best, "losses": sorted(losses.items())}


def score(config: Config, rate: float, seed: int) -> dict[str, Any]:
    task = pcformer.load(train(config, rate, seed)[0], "cpu")
    rollout = task.rollout(split="test", length=ROLLOUT_FRAMES, inject_every=[None])
    figures = task.evaluate(split="test")
    figures["rollout"] = np.average([row["mse"] for row in rollout], weights=[row["frames"] for row in rollout])
    return figures | {kind: anomaly_hits(task, kind) for kind in ANOMALIES}


def anomaly_hits(task: FramesTask, kind: str) -> dict[str, float]:
    """By each measure, the share of test sequences whose highest peak is in the anomaly or on the frame after it."""
    recordings, rng, hits = task.open_data()[0].recordings("test"), np.random.default_rng(0), []
    for recording, other in zip(recordings, [*recordings[1:], recordings[0]], strict=True):
        start = int(rng.integers(16, min(map(frame_count, (recording, other))) - 16))
        surprise = task.surprise_of(with_anomaly(recording, other, kind, start, rng))
        curves = dict(zip(("loss", "layers"), surprise.measures().values(), strict=False))
        curves["last frame"] = surprise.last_frame_mse
        hits.append({name: start <= np.nanargmax(curve) <= start + ANOMALY_FRAMES for name, curve in curves.items()})
    return {name: fmean(hit[name] for hit in hits) for name in hits[0]}


def with_anomaly(recording: Recording, other: Recording, kind: str, start: int, rng: np.random.Generator) -> Recording:
    """A few frames of noise, or of another sequence; or time running backwards, which leaves no jump to see."""
    changed, stop = {}, start + ANOMALY_FRAMES
    for name, frames in recording.items():
        noise = rng.normal(frames.mean(0), frames.std(0), frames[start:stop].shape)
        rest = {
            "noise": [noise, frames[stop:]],
            "splice": [other[name][start:stop], frames[stop:]],
            "reversal": [frames[start - 2 :: -1]],
        }
        changed[name] = np.concatenate([frames[:start], *rest[kind]])
    return changed


def linear_autoregression(config: Config) -> dict[str, Any]:
    """Ridge regression on the last frames of all streams.

    Each order gets its best ridge. It takes over the frames that have that much history, if it does better on them.
    """
    data = FramesData(config)
    frames = {split: [data.codec.encode(each) for each in data.recordings(split)] for split in SPLITS}
    history = {split: np.concatenate([np.arange(1, len(each)) for each in frames[split]]) for split in SPLITS}
    errors, chosen = {split: np.full(len(history[split]), np.inf) for split in ("valid", "test")}, {}
    for order in (order for order in ORDERS if order * data.codec.channels <= MOST_REGRESSORS):
        problems = {split: regression(frames[split], order, data.codec.predicted_channels) for split in SPLITS}
        x, y = problems["train"]
        spectrum, basis = np.linalg.eigh(x.T @ x / len(x))
        moments = basis.T @ (x.T @ y) / len(x)
        for ridge in RIDGES:
            weights = basis @ (moments / (spectrum[:, None] + ridge))
            new = {split: np.square(problems[split][0] @ weights - problems[split][1]).mean(1) for split in errors}
            if new["valid"].mean() < errors["valid"][history["valid"] >= order].mean():
                chosen = {"order": order, "ridge": ridge}
                for split in errors:
                    errors[split][history[split] >= order] = new[split]
    return chosen | {"mse": errors["test"].mean()}


def regression(sequences: list[np.ndarray], order: int, predicted: int) -> tuple[np.ndarray, np.ndarray]:
    """A row for each frame that has `order` before it: a constant and those frames; and the frame itself."""
    rows = [
        np.hstack([np.ones((len(x) - order, 1)), *(x[lag : len(x) - order + lag] for lag in range(order))])
        for x in sequences
    ]
    return np.concatenate(rows), np.concatenate([x[order:, :predicted] for x in sequences])


def spread(values: list[float]) -> str:
    return f"{fmean(values):.3g}" + (f" ± {stdev(values):.2g}" if len(values) > 1 else "")


def report(scores: dict[tuple[str, str], list[Any]], linear: dict[str, Any]) -> None:
    errors, found = [], []
    for (case, kind), runs in scores.items():
        figures = [spread([run[key] for run in runs]) for key in ("mse", "rollout", "loss")]
        errors.append([case, kind, runs[0]["rate"], runs[0]["last_frame_mse"], linear[case]["mse"], *figures])
        for measure in runs[0]["splice"]:
            shares = [f"{fmean(run[anomaly][measure] for run in runs):.0%}" for anomaly in ANOMALIES]
            found.append([case, kind, measure, *shares])
    print(Table(["case", "model", "rate", "last frame", "linear", "mse", "rollout", "loss"], errors).markdown())
    print(Table(["case", "model", "peak of", *ANOMALIES], found).markdown())


def targets(scores: dict[tuple[str, str], list[Any]], linear: dict[str, Any]) -> dict[str, bool]:
    ours, met = {case: runs for (case, kind), runs in scores.items() if kind == "predictive"}, {}
    for case in (case for case in ("speech", "speech-gaussian", "ball", "pendulum") if case in ours):
        baseline = min(linear[case]["mse"], ours[case][0]["last_frame_mse"])
        met[f"{case}: every seed beats both baselines"] = all(run["mse"] < baseline for run in ours[case])
        for measure in "loss", "layers":
            share = min(fmean(run[anomaly][measure] for run in ours[case]) for anomaly in ("noise", "splice"))
            met[f"{case}: surprise in the {measure} peaks at the noise and the splice in most sequences"] = share > 0.5
    if {"pendulum", "pendulum-no-actions"} <= set(ours):
        seen, hidden = ([run["mse"] for run in ours[case]] for case in ("pendulum", "pendulum-no-actions"))
        met["hiding the actions makes the pendulum worse"] = min(hidden) > max(seen)
    return met


def data_folder(name: str, arguments: argparse.Namespace) -> Path:
    """It gets its name when it is whole, so that an interruption leaves no part of a data set to train on."""
    folder = arguments.folder / "data" / name
    if not folder.exists():
        shutil.rmtree(unfinished := folder.with_suffix(".partial"), ignore_errors=True)
        if name == "speech":
            write_speech(unfinished, arguments.sentences or sys.exit("Speech needs --sentences."))
        else:
            write_simulation(unfinished, name)
        unfinished.rename(folder)
    return folder


def case_config(case: str, kind: str, arguments: argparse.Namespace) -> Config:
    name, settings = CASES[case]
    data = data_folder(name, arguments)
    settings = settings | {f"data.{split}": data / split for split in SPLITS}
    settings |= {"model.kind": kind, "out": arguments.folder / "runs" / f"{case}-{kind}"}
    quiet = {"train.precision": "float32", "train.checkpoint_every": 10**6, "log.every": 100, "log.report": False}
    return pcformer.load_config(arguments.config, settings | quiet)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sentences", type=Path, help="English text to speak, a sentence on each line")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--config", default="frames", help="a recipe or a YAML file")
    arguments = parser.parse_args()
    results = arguments.folder / "results"

    configs = {(case, kind): case_config(case, kind, arguments) for case in arguments.cases for kind in KINDS}
    scores = {key: [] for key in configs}
    for seed in range(arguments.seeds):
        for (case, kind), config in configs.items():
            rate = remembered(results / f"{case}-{kind}-rates.json", partial(tune, config))["rate"]
            figures = remembered(results / f"{case}-{kind}-seed-{seed}.json", partial(score, config, rate, seed))
            scores[case, kind].append(figures | {"rate": rate})
    linear = {
        case: remembered(results / f"{case}-linear.json", partial(linear_autoregression, configs[case, "plain"]))
        for case in arguments.cases
    }
    report(scores, linear)
    outcomes = targets(scores, linear)
    for target, met in outcomes.items():
        print(f"{'met' if met else 'MISSED':<7}{target}")
    return 0 if all(outcomes.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
