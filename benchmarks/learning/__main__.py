"""Predictive coding against backprop: the figures of docs/reference/results/learning.md.

    python -m benchmarks.learning shakespeare strength --out runs/learning

It reads $PCFORMER_DATA, and the corpora that benchmarks.corpora writes to --corpora. Finished runs are reused.
"""

import argparse
import json
import os
import statistics
import time
from pathlib import Path

from lightning.pytorch import Callback

import pcformer
from pcformer.experiments.compare import Comparison, chosen_runs
from pcformer.report.figures import Series, lines, save_figure

BACKPROP = {"backprop": {"learning.rule": "backprop"}}
QUIET = {"log.report": False, "log.progress": False, "log.every": 20, "train.eval_tokens": 4096, "train.select": "last"}
SMALL = {"model.width": 48, "model.heads": 2, "model.ffn_width": 144, "model.context": 64, "train.batch_tokens": 1024}
SMALL |= {"train.steps": 300, "train.warmup": 5, "train.lr": 0.024, "train.eval_every": 100}
DEEP = SMALL | {"model.layers": 24, "model.width": 32, "model.ffn_width": 64, "train.batch_tokens": 512}
DEEP |= {"train.steps": 200, "train.lr": 0.012}
STRENGTHS = 0.01, 0.03, 0.1, 0.3


def pc(solver="errors", **settings):
    named = {f"learning.{name}": value for name, value in settings.items()}
    return {"learning.rule": "pc", "learning.solver": solver} | named


def splits(folder):
    return {f"data.{split}": str(folder / f"{split}.txt") for split in ("train", "valid", "test")}


class Studies:
    def __init__(self, out, corpora):
        self.out, self.corpora, self.data = out.absolute(), corpora.absolute(), Path(os.environ["PCFORMER_DATA"])
        text = (self.data / "books/tiny-shakespeare.txt").read_text()
        self.characters = self._write("characters", text, text)

    def _write(self, name, train, held_out):
        """Split 90/5/5 in order, as FabricPC does."""
        folder, size = self.out / name, len(held_out)
        folder.mkdir(parents=True, exist_ok=True)
        first, second = int(0.9 * size), int(0.95 * size)
        for split, text in {"train": train[:first], "valid": held_out[first:second], "test": held_out[second:]}.items():
            (folder / f"{split}.txt").write_text(text, "utf-8")
        return splits(folder)

    def _compare(self, name, recipe, settings, variants, seeds=3, rates=(0.5, 1, 2), extend=2):
        config = pcformer.load_config(recipe, QUIET | settings | {"out": self.out / name})
        results = Comparison(config, variants | BACKPROP, seeds=seeds, rates=rates, baseline="backprop", extend=extend)
        results = results.run()
        for variant, runs in chosen_runs(config.out).items():
            report(study=name, variant=variant, **summarise(runs))
        for key in "differences", "test_differences":
            for row in results[key]:
                if row["baseline"] == "backprop":
                    report(study=name, kind=key, **row)
        return chosen_runs(config.out)

    def shakespeare(self):
        self._compare("shakespeare", "pc-shakespeare", self.characters, {"local": pc("local")}, extend=1)

    def race(self):
        """Short runs, to set beside fabric.py's. Times are CPU seconds of the steps."""
        for solver, steps in ("errors", 300), ("local", 140):
            own = {"train.steps": steps, "train.warmup": steps // 20, "train.eval_every": steps}
            own |= {"out": self.out / f"race/{solver}-{time.time_ns()}"}
            config, clock = pcformer.load_config("pc-shakespeare", QUIET | self.characters | pc(solver) | own), Clock()
            valid = pcformer.fit(config, callbacks=[clock])["valid"]["loss"]
            test = pcformer.load(config.out).evaluate(split="test")["loss"]
            report(study="race", variant=solver, steps=steps, seconds=sum(clock.steps), valid=valid, test=test)

    def strength(self):
        variants = {f"s{strength}": pc(strength=strength) for strength in STRENGTHS}
        variants |= {"negative": pc(strength=0.1, sign="negative"), "alternating": pc(strength=0.1, sign="alternating")}
        runs = self._compare("strength", "pc-shakespeare", self.characters | SMALL, variants)
        found, backprop = [summarise(runs[f"s{strength}"]) for strength in STRENGTHS], summarise(runs["backprop"])
        losses = [Series("predictive coding", STRENGTHS, [row["valid_loss"] for row in found], markers=True)]
        losses.append(Series("backprop", STRENGTHS, [backprop["valid_loss"]] * len(STRENGTHS)))
        cosines = [Series("predictive coding", STRENGTHS, [row["cosine"] for row in found], markers=True)]
        for name, series, label in ("loss", losses, "validation loss"), ("cosine", cosines, "cosine to backprop"):
            figure = lines(series, x_label="strength", y_label=label, log_x=True)
            figure.axes[0].set_xticks(STRENGTHS, map(str, STRENGTHS))
            save_figure(figure, self.out / f"strength-{name}.png")

    def batch_of_one(self):
        one = {"model.context": 32, "train.batch_tokens": 32, "train.steps": 1000, "train.eval_every": 500}
        settings = self.characters | SMALL | one | {"train.optimizer": "adamw", "train.lr": 0.004}
        self._compare("batch-of-one", "pc-shakespeare", settings, {"s0.03": pc(), "s0.3": pc(strength=0.3)})

    def forgetting(self):
        """Every variant starts from one model of prose, so that only the rule after the switch differs."""
        prose, code = (self._sample(name) for name in ("prose", "code"))
        source = self.out / "forgetting-source"
        first = QUIET | SMALL | prose | BACKPROP["backprop"] | {"train.steps": 800, "out": source}
        before = pcformer.fit(pcformer.load_config("pc-shakespeare", first))["valid"]["loss"]
        second = {"model.pretrained": str(source), "model.kind": "plain", "train.steps": 150, "train.warmup": 15}
        second |= {"train.batch_tokens": 1024, "train.lr": 0.024, "model.ffn_width": SMALL["model.ffn_width"]}
        runs = self._compare("forgetting", None, code | second, {"s0.03": pc(), "s0.3": pc(strength=0.3)})
        for variant, folders in runs.items():
            after = [pcformer.load(folder).evaluate(prose["data.valid"])["loss"] for folder in folders]
            report(study="forgetting", variant=variant, prose_before=before, prose_after=after)
        # A lower learning rate forgets less by itself, so also compare at equal ones.
        for folder in sorted((self.out / "forgetting/runs").glob("*_seed0")):
            report(
                study="forgetting", run=folder.name, prose=pcformer.load(folder).evaluate(prose["data.valid"])["loss"]
            )

    def _sample(self, corpus):
        with (self.corpora / corpus / "train.txt").open(encoding="utf-8") as file:
            text = file.read(1_000_000)
        return self._write(corpus, text, text)

    def stability(self):
        """At learning rates far above the best. A run has failed if it ends above the loss of a unigram model, 3.3."""
        for lr in 0.1, 0.3, 1.0:
            for name, rule in (BACKPROP | {"errors": pc(), "local": pc("local")}).items():
                own = {"train.lr": lr, "train.steps": 150, "out": self.out / f"stability/{name}-{lr}"}
                config = pcformer.load_config("pc-shakespeare", QUIET | self.characters | SMALL | rule | own)
                try:
                    pcformer.fit(config)
                    report(study="stability", variant=name, **summarise([Path(config.out)]))
                except pcformer.RunStopped as error:
                    report(study="stability", variant=name, lr=lr, stopped=str(error).partition("\n")[0])

    def prose(self):
        settings = splits(self.corpora / "prose") | {"train.eval_every": 820}
        self._compare("prose", "output-errors", settings, {"errors": pc()}, rates=[1])

    def deep(self):
        self._compare("deep", "pc-shakespeare", self.characters | DEEP, {"errors": pc()})

    def deep_for_longer(self):
        settings = self.characters | DEEP | {"train.steps": 800, "train.warmup": 50, "train.eval_every": 400}
        self._compare("deep-for-longer", "pc-shakespeare", settings, {"errors": pc()}, 1, (1, 2), 0)

    def multi30k(self):
        files = {"train": "train", "valid": "val", "test": "test_2016_flickr"}
        settings = {f"data.{split}": str(self.data / "multi30k" / name) for split, name in files.items()}
        settings |= {"model.width": 64, "model.heads": 2, "model.encoder_layers": 2, "model.dropout": 0.0}
        settings |= {"data.vocab_size": 2000, "train.steps": 600, "train.batch_tokens": 1024, "train.lr": 0.01}
        self._compare(
            "multi30k", "multi30k-laptop", settings | {"train.eval_every": 600}, {"errors": pc()}, 1, (1, 2), 1
        )

    def sst2(self):
        settings = {"data.train": str(self.data / "sst2/train.tsv"), "data.valid": str(self.data / "sst2/dev.tsv")}
        self._compare("sst2", "sst2", settings | {"train.steps": 400}, {"errors": pc()}, 1, [1])

    def distilgpt2(self):
        wikitext = self.data / "wikitext"
        held_out = (wikitext / "wiki.valid.raw").read_text("utf-8")[:400_000]
        settings = self._write("wikitext", (wikitext / "wiki.train.head.raw").read_text("utf-8"), held_out)
        settings |= {"model.pretrained": "distilbert/distilgpt2", "model.kind": "plain", "model.ffn_width": 3072}
        settings |= {"model.context": 128, "train.batch_tokens": 256, "train.steps": 24, "train.warmup": 4}
        settings |= {"train.optimizer": "adamw", "train.lr": 2e-4, "train.eval_tokens": 256}
        self._compare("distilgpt2", None, settings, {"errors": pc()}, 1, [1])

    def step_time(self):
        """CPU seconds of a whole step of `fit`, in three interleaved rounds."""
        seconds = {}
        for round_ in range(3):
            for name, rule in (BACKPROP | {"errors": pc(), "local": pc("local")}).items():
                own = {"train.steps": 16, "out": self.out / f"time/{name}-{round_}-{time.time_ns()}"}
                clock = Clock()
                pcformer.fit(
                    pcformer.load_config("pc-shakespeare", QUIET | self.characters | rule | own), callbacks=[clock]
                )
                seconds.setdefault(name, []).extend(clock.steps[3:])
        for name, steps in seconds.items():
            median = statistics.median(steps)
            report(
                study="step time", variant=name, seconds=median, ratio=median / statistics.median(seconds["backprop"])
            )


class Clock(Callback):
    def __init__(self):
        self.steps = []

    def on_train_batch_start(self, *_):
        self.start = time.process_time()

    def on_train_batch_end(self, *_):
        self.steps.append(time.process_time() - self.start)


def summarise(runs):
    """Means over the seeds. The cosine and the strength are also means over training."""
    rows = [json.loads(line) for run in runs for line in (run / "metrics.jsonl").read_text().splitlines()]
    summaries = [json.loads((run / "summary.json").read_text()) for run in runs]
    found = {"lr": pcformer.load_config(runs[0] / "config.yaml").train.lr, "seeds": len(runs)}
    for metric in "loss", "bleu", "accuracy":
        if metric in summaries[0]["valid"]:
            found[f"valid_{metric}"] = statistics.fmean(summary["valid"][metric] for summary in summaries)
    for name, key in {"cosine": "valid/gradient_cosine", "strength": "train/strength"}.items():
        if values := [row[key] for row in rows if row.get(key) is not None and row["step"] > 20]:
            found[name] = statistics.fmean(values)
    return found | {"diverged": max(row.get("train/diverged", 0) for row in rows)}


def report(**figures):
    print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    names = [name for name in vars(Studies) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("studies", nargs="+", choices=names)
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    parser.add_argument("--corpora", type=Path, default=Path())
    arguments = parser.parse_args()
    studies = Studies(arguments.out, arguments.corpora)
    for name in arguments.studies:
        getattr(studies, name)()
