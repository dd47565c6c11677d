"""Short fine-tunings of t5-small, sized for one CPU core. Both resume.

    python -m benchmarks.translation.fine_tuning corrections $PCFORMER_DATA --out runs/fine-tuning
    python -m benchmarks.translation.fine_tuning wmt $PCFORMER_DATA --out runs/fine-tuning

`corrections` sets fine-tuning against the memory, on the same corrected messages.
`wmt` sets the predictive layer against its plain twin, on the sample of WMT's training set.
"""

import argparse
import re
import time
from pathlib import Path

import pcformer
from benchmarks.translation.post_editing import MODEL, kept, show
from pcformer.experiments.compare import Comparison
from pcformer.memory.post_editing import bleu_gain, ngram_counts
from pcformer.runs.files import write_text
from pcformer.tasks.bleu import translation_metrics
from pcformer.tasks.translation import TranslationTask

SETTINGS = {
    "task": "translation",
    "model": {"pretrained": MODEL, "context": 128, "dropout": 0},
    "train": {"optimizer": "adamw", "batch_tokens": 384, "warmup": 4, "select": "last", "checkpoint_every": 1000},
    "log": {"report": False, "progress": False, "every": 10},
}
HELD_OUT, TEST_EVERY, RATES, CORRECTION_STEPS = 60, 4, (3e-4, 1e-3, 3e-3), 80
WMT_STEPS, WMT_TRAINING, WMT_VALIDATION = 20, 1000, 50


def read_pairs(prefix: Path) -> list[tuple[str, str]]:
    return list(
        zip(*(Path(f"{prefix}.{side}").read_text("utf-8").split("\n")[:-1] for side in ("en", "de")), strict=True)
    )


def written(prefix: Path, pairs: list[tuple[str, str]]) -> Path:
    for side, lines in zip(("en", "de"), zip(*pairs, strict=True), strict=True):
        write_text(Path(f"{prefix}.{side}"), "".join(f"{line}\n" for line in lines))
    return prefix


def corrections(data: Path, out: Path) -> None:
    pairs = read_pairs(data / "postgres/valid")
    held_out = pairs[:: len(pairs) // HELD_OUT]
    corrected = [pair for pair in pairs if pair not in held_out]
    sources, references = zip(*read_pairs(data / "postgres/test")[::TEST_EVERY], strict=True)
    splits = {"train": written(out / "corrected", corrected), "valid": written(out / "held-out", held_out)}
    settings = SETTINGS | {"data": splits, "model.kind": "plain", "model.ffn_width": 2048}

    def fine_tuned(rate: float) -> dict:
        own = {"train.lr": rate, "train.steps": CORRECTION_STEPS, "out": out / f"corrections-{rate}"}
        return pcformer.fit(pcformer.load_config(overrides=settings | own))

    summaries = {rate: fine_tuned(rate) for rate in RATES}
    for rate, summary in summaries.items():
        show(f"rate {rate}", summary)
    best = out / f"corrections-{min(RATES, key=lambda rate: summaries[rate]['valid']['loss'])}"

    def translated(model: str | Path, remember: bool) -> list[str]:
        task = pcformer.load(model, task=TranslationTask)
        if remember:
            start = time.process_time()
            task.learn_corrections(corrected)
            show("learning", {"pairs": len(corrected), "core_seconds": time.process_time() - start})
        return task.translate(sources)

    systems = {"alone": (MODEL, False), "memory": (MODEL, True), "fine-tuned": (best, False), "both": (best, True)}
    outputs = {
        name: kept(out / f"{name}.json", lambda system=system: translated(*system))["result"]
        for name, system in systems.items()
    }
    for name, lines in outputs.items():
        lead = bleu_gain(ngram_counts([lines, outputs["memory"]], references, "de"))
        show(name, translation_metrics(lines, references, "de") | {"less the memory": lead})


def detokenised(line: str) -> str:
    """The sample has spaces around its punctuation, which T5 would otherwise spend the run learning."""
    return re.sub(r" (?=[.,:;!?)%]|'s\b)|(?<=\() ", "", re.sub(r'" (.*?) "', r'"\1"', line))


def wmt(data: Path, out: Path) -> None:
    training = [(detokenised(a), detokenised(b)) for a, b in read_pairs(data / "wmt14/train10k.tok")[:WMT_TRAINING]]
    validation = read_pairs(data / "wmt14/newstest2013")
    splits = {
        "train": written(out / "wmt-sample", training),
        "valid": written(out / "newstest2013", validation[:: len(validation) // WMT_VALIDATION]),
    }
    own = {"data": splits, "train.lr": 5e-5, "train.new_parts_lr": 1e-4, "train.steps": WMT_STEPS, "out": out / "wmt"}
    own |= {"model.predictive.error_width": 64}
    results = Comparison(
        pcformer.load_config(overrides=SETTINGS | own), rates=(0.25, 1, 4), extend=1, metric="loss"
    ).run()
    for row in *results["variants"], *results["differences"]:
        show(row["variant"], row)
    print(*results["warnings"], sep="\n")


if __name__ == "__main__":
    experiments = {experiment.__name__: experiment for experiment in (corrections, wmt)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("data", type=Path, help="the folder with postgres/ and wmt14/")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    experiments[arguments.experiment](arguments.data, arguments.out)
