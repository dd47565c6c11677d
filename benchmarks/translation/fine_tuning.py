"""Short fine-tunings of t5-small: on a translator's corrections beside the memory, and on WMT with and without errors.

    python -m benchmarks.translation.fine_tuning $PCFORMER_DATA corrections --out runs/t5-tuning
    python -m benchmarks.translation.fine_tuning $PCFORMER_DATA wmt --out runs/t5-tuning

Each has one rate and one seed. Results are kept in --out, so that it can be stopped and resumed.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

import pcformer
from benchmarks.translation.post_editing import MODEL, kept, show
from pcformer.config import load_config
from pcformer.experiments.statistics import paired_bootstrap
from pcformer.runs.files import write_text
from pcformer.tasks.bleu import bleu_metrics
from pcformer.tasks.post_editing import bleu_gain, ngram_counts
from pcformer.tasks.translation import TranslationTask

SETTINGS = {
    "task": "translation",
    "model.pretrained": MODEL,
    "model.context": 128,
    "log.progress": False,
    "train.optimizer": "adamw",
    "train.batch_tokens": 512,
    "train.warmup": 4,
    "train.select": "last",
}
VALIDATION_PAIRS = 8


def table(path: Path, pairs: list) -> str:
    write_text(path, "".join(json.dumps({"en": source, "de": target}) + "\n" for source, target in pairs))
    return str(path)


def fine_tuned(folder: Path, pairs: list, settings: dict[str, Any]) -> tuple[TranslationTask, float]:
    """The model, and the seconds that `fit` took. Nothing is chosen on its few validation pairs."""
    train, valid = table(folder / "train.jsonl", pairs), table(folder / "valid.jsonl", pairs[:VALIDATION_PAIRS])
    paths = {"data.train": train, "data.valid": valid, "out": str(folder / "run")}
    once = dict.fromkeys(["train.eval_every", "train.checkpoint_every"], settings["train.steps"])
    config = load_config(overrides=SETTINGS | paths | once | settings)
    seconds = kept(folder / "fit.json", lambda: pcformer.fit(config) and None)["core_seconds"]
    return pcformer.load(folder / "run", task=TranslationTask), seconds


def corrections(task: TranslationTask, data: Path, out: Path, lines: int, steps: int) -> None:
    """Both learn postgres/valid, and then translate the first lines of postgres/test greedily."""
    lessons, test = (task.open_data(data / "postgres" / name)[0].pairs("test") for name in ("valid", "test"))
    sources, references = zip(*test[:lines], strict=True)

    def with_memory() -> list[str]:
        (out / "learning.json").unlink(missing_ok=True)
        kept(out / "learning.json", lambda: task.learn_corrections(lessons))
        return task.translate(sources, beam=1)

    outputs = {"none": kept(out / "none.json", lambda: task.translate(sources, beam=1))["result"]}
    outputs["memory"] = kept(out / "memory.json", with_memory)["result"]
    plain = {"model.kind": "plain", "model.ffn_width": 2048, "train.lr": 1e-3, "train.steps": steps}
    tuned, seconds = fine_tuned(out / "tuned", lessons, plain)
    outputs["fine-tuned"] = kept(out / "tuned.json", lambda: tuned.translate(sources, beam=1))["result"]
    scores = {name: bleu_metrics(texts, references, "de")["bleu"] for name, texts in outputs.items()}
    times = {"learning_seconds": kept(out / "learning.json", list)["core_seconds"], "fine_tuning_seconds": seconds}
    gain = bleu_gain(ngram_counts([outputs["memory"], outputs["fine-tuned"]], references, "de"))
    show("corrections; the gain is the memory's over fine-tuning", scores | times | gain)


@torch.no_grad()
def losses(task: TranslationTask, pairs: list) -> list[float]:
    """Each pair's loss per token."""
    batches = (task.batch(*zip(*pairs[start : start + 8], strict=True)) for start in range(0, len(pairs), 8))
    scored = ((task.model.vocabulary.token_losses(task.model.decode(one).hidden, one.targets), one) for one in batches)
    return [loss for each, batch in scored for loss in (each.sum(1) / batch.lengths).tolist()]


def wmt(task: TranslationTask, data: Path, out: Path, lines: int, steps: int) -> None:
    """The sample is tokenised, unlike any test set, so the loss is measured on its own last lines."""
    pairs = task.open_data(data / "wmt14/train10k.tok")[0].pairs("test")
    held = sorted(pairs[-lines:], key=lambda pair: len(pair[1]))
    scores = {"published": kept(out / "published.json", lambda: losses(task, held))["result"]}
    for kind in "predictive", "plain":
        settings = {"model.kind": kind, "train.lr": 2e-4, "train.new_parts_lr": 1e-3, "train.steps": steps}
        tuned, _ = fine_tuned(out / kind, pairs[:-lines], settings)
        scores[kind] = kept(out / f"{kind}.json", lambda tuned=tuned: losses(tuned, held))["result"]
    difference = paired_bootstrap(scores["predictive"], scores["plain"])
    show("wmt", {name: np.mean(each) for name, each in scores.items()} | {"predictive_less_plain": str(difference)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with postgres/ and wmt14/")
    parser.add_argument("experiment", choices=["corrections", "wmt"])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--lines", type=int, default=400, help="the lines that are scored")
    parser.add_argument("--steps", type=int, default=40, help="of 512 tokens; 40 are one pass over the corrections")
    arguments = parser.parse_args()
    task, experiment = (
        pcformer.load(MODEL, task=TranslationTask),
        {"corrections": corrections, "wmt": wmt}[arguments.experiment],
    )
    experiment(task, arguments.data, arguments.out / arguments.experiment, arguments.lines, arguments.steps)


if __name__ == "__main__":
    main()
