"""What is measured of the release and of every later version. Public API only, so that it outlives refactoring."""

import io
import json
import re
from contextlib import redirect_stdout, suppress
from pathlib import Path

import yaml

import pcformer
from pcformer.cli.main import main
from tests.fixtures import made_up
from tests.release.programs.fading import FadingLayer
from tests.release.programs.lookback import Lookback
from tests.release.programs.soft_errors import MyLayer

HERE = Path(__file__).parent
FOLDERS = HERE.parent / "fixtures" / "format-1"
TINY = {
    "data.vocab_size": 320,
    "model.width": 8,
    "model.layers": 2,
    "model.heads": 2,
    "model.context": 48,
    "train.steps": 4,
    "train.batch_tokens": 192,
    "train.lr": 0.03,
    "train.warmup": 1,
    "train.select": "last",
    "train.accelerator": "cpu",
    "train.precision": "float32",
    "log.report": False,
    "log.progress": False,
}
DATA = {
    "language": (made_up.text, ".txt"),
    "translation": (made_up.parallel, ""),
    "classification": (made_up.labelled, ".tsv"),
    "frames": (made_up.episodes, ".npz"),
}
P, D = "model.predictive.", "model.defence."
SAMPLING = {"curriculum.stages": [{"share": 0.25, "teacher_forcing": 1.0}, {"share": 0.75, "teacher_forcing": 0.5}]}
OUTPUT = {P + "place": "output"}
RECOMMENDED = OUTPUT | {P + "backbone": "strong", P + "memory": "recall"}
RECOMMENDED |= {"model.activation": "swiglu", "model.norm": "rms", "model.rotary_share": 0.5, "model.layers": 3}
CURVES = {
    "language": {},
    "language-no-memory": {P + "memory": "none"},
    "language-recall": {P + "memory": "recall"},
    "language-working-memory": {P + "working_memory": 3, P + "alpha": [0.5, 0.9]},
    "language-plain": {"model.kind": "plain"},
    "language-shift": {"model.kind": "shift"},
    "language-observe": {"model.kind": "observe"},
    "language-precision": {P + "precision": True},
    "language-horizon": {P + "horizon": 3, P + "window": 2},
    "language-entry": {P + "entry": "attention"},
    "language-embedding": {P + "observation": "embedding", P + "error_width": 4},
    "language-drift": {"model.drift.gain": 2.0, "model.drift.reset_every": 5, "model.drift.reset_above": 1.1},
    "language-sampling": SAMPLING | {"curriculum.anchor_every": 8},
    "language-accumulation": {"train.accumulation": 2},
    "language-smoothing": {"objective.label_smoothing": 0.1},
    "language-adamw": {"train.optimizer": "adamw", "train.decay": "cosine"},
    "language-dropout": {"model.dropout": 0.1},
    "language-llama": {"model.activation": "swiglu", "model.norm": "rms", "model.kv_heads": 1},
    "translation": {},
    "translation-plain": {"model.kind": "plain", "objective.label_smoothing": 0.1},
    "translation-sampling": SAMPLING | {P + "query": "sum", "train.accumulation": 2},
    "classification": {},
    "classification-freelb": {D + "freelb": 0.1},
    "classification-defences": {D + "spelling": True, D + "typos": 0.2, D + "splits": 0.2, D + "language": 0.5},
    "frames": {"data.frames.observed": "action"},
    "frames-gaussian": {"data.frames.loss": "gaussian"},
    "frames-sampling": SAMPLING | {"data.frames.observed": "action"},
    # Recorded at 9fc3974, and those above at 6d23e2b.
    "language-strong": {"model.kind": "strong", "model.layers": 3},
    "language-strong-backbone": {P + "backbone": "strong"},
    "language-output": OUTPUT,
    "language-recommended": RECOMMENDED,
    "language-recommended-observe": RECOMMENDED | {"model.kind": "observe"},
    "translation-strong": {"model.kind": "strong"},
    "classification-strong": {"model.kind": "strong"},
    "language-own-errors": {},
    "language-own-memory": {},
    "lookback": {},
}
OWN_CLASSES = {
    "language-own-errors": {"layer": MyLayer},
    "language-own-memory": {"layer": FadingLayer},
    "lookback": {"task": Lookback},
}
COLUMNS = ("train/loss", "train/task_loss", "train/free_energy", "grad_norm", "valid/loss", "valid/free_energy")
LINES = ["the warm fox sees the snow today", "old aunt paints"]

# Commands whose finished folders are kept. Each runs beside its data, into out/.
_SMALL = TINY | {"model.layers": 1, "train.steps": 2}
_ON_FRAMES = _SMALL | {"task": "frames", "data.train": "train.npz", "data.valid": "valid.npz"}
_PROBE = {key: _SMALL[key] for key in _SMALL if key.startswith(("model.", "train.")) and key != "model.context"}
_PROBE["log.report"] = False
del _PROBE["train.select"]
EXPERIMENTS = {
    "compare": ("--variants=predictive,plain --rates=1 --seeds=1", _ON_FRAMES),
    "sweep": ("--grid objective.beta=0,0.3 --seeds=1", _ON_FRAMES),
    "probe": (
        "parity --variants=predictive --rates=1 --seeds=1 --train_lengths=2-6 --test_lengths=7-9 --examples=2",
        _PROBE,
    ),
}


def read(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def flat(tree, prefix=""):
    if not isinstance(tree, dict):
        return {prefix[:-1]: tree}
    return {name: value for key in tree for name, value in flat(tree[key], f"{prefix}{key}.").items()}


def printed(*argv):
    with redirect_stdout(io.StringIO()) as output, suppress(SystemExit):
        main(list(argv))
    return output.getvalue()


def experiment(command):
    own, settings = EXPERIMENTS[command]
    flags = [f"--{key}={str(value).lower()}" for key, value in settings.items()]
    return json.loads(printed(command, *own.split(), *flags, "--out=out", "--json"))


def write_data(task):
    if task == "lookback":
        made_up.write_lines(Path("digits.txt"), [str(7**power) for power in range(12, 44)])
        return {"data.train": "digits.txt", "data.valid": "digits.txt"}
    write, suffix = DATA[task]
    write(Path(f"train{suffix}"), 32)
    write(Path(f"valid{suffix}"), 4)
    return {"task": task, "data.train": f"train{suffix}", "data.valid": f"valid{suffix}"}


def curve(name):
    """Trains in the working directory."""
    every_step = {"out": "run", "log.every": 1, "train.eval_every": 1}
    settings = TINY | write_data(name.split("-")[0]) | every_step | CURVES[name]
    pcformer.fit(pcformer.load_config(overrides=settings), **OWN_CLASSES.get(name, {}))
    rows = [json.loads(line) for line in Path("run/metrics.jsonl").read_text(encoding="utf-8").splitlines()]
    rows = [row for row in rows if row["step"] > 0]  # The releases did not validate before training.
    figures = {column: [row[column] for row in rows if column in row] for column in COLUMNS}
    if "drift" in name:  # It acts on the finished model only.
        figures["evaluated"] = [pcformer.load("run", "cpu").evaluate()["loss"]]
    return {column: values for column, values in figures.items() if values}


def outputs():
    """Of kept weights, since training again would add its rounding to near ties."""
    texts = {}
    for name in ("language", "memories", "published"):
        task = pcformer.load(FOLDERS / name / "run", "cpu")
        texts[name] = [task.generate(line, max_tokens=12, temperature=0) for line in LINES]
    for name in ("translation", "fluent"):
        task = pcformer.load(FOLDERS / name / "run", "cpu")
        texts[name] = [task.translate(LINES, beam=beam) for beam in (1, 4)]
    texts["classification"] = pcformer.load(FOLDERS / "classification" / "run", "cpu").classify(LINES)
    return texts


def flags(command):
    return sorted(set(re.findall(r"(?<![\w-])--[a-z][\w.]*\w", printed(command, "--help"))))


def defaults():
    settings = flat(yaml.safe_load(printed("fit", "--print_config")))
    return {key: value for key, value in settings.items() if key != "format_version"}
