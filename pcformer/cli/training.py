"""Train a model, look at its curves and hand it on."""

from dataclasses import KW_ONLY, dataclass
from itertools import chain
from pathlib import Path
from typing import Literal

import pcformer
from pcformer.cli.command import Command, Measures, ReadsConfig, TakesLayer, Trains, flag
from pcformer.console import printable
from pcformer.experiments.compare import chosen_runs, is_comparison
from pcformer.report.table import Table
from pcformer.runs.folder import RunFolder

_SAMPLES_SHOWN = 2


@dataclass(kw_only=True)
class Fit(TakesLayer, Trains, ReadsConfig, Measures):
    """Train a model. The same command again resumes it."""

    uses = (
        "",
        "--data.train corpus.txt --train.steps 2000 --out runs/mine",
        "--task classification --data.train reviews.tsv --out runs/reviews",
        "--model.pretrained openai-community/gpt2 --data.train corpus.txt --out runs/tuned",
        "--config wikitext2 --print_config",
    )

    def execute(self) -> None:
        config = self.read_config()
        summary = pcformer.fit(config, layer=self.layer)
        if not summary:
            return
        samples, report = summary["samples"][:_SAMPLES_SHOWN], RunFolder(config.out).report
        notes = [f"{name.capitalize()}:\n{text}" for sample in samples for name, text in sample.items()]
        notes += [f"Report: {report}"] * report.exists()
        self.show(summary, Table.of_metrics(summary["valid"], "Validation"), ["\n\n".join(notes)] * bool(notes))


@dataclass(kw_only=True)
class Prepare(ReadsConfig, Measures):
    """Download and tokenise the data, so that later commands work offline."""

    uses = (
        "--config wikitext103-recommended",
        "--data.train corpus.txt --data.vocab_size 8192",
    )

    def execute(self) -> None:
        config = self.read_config()
        self.show_metrics(pcformer.prepare(config))


@dataclass
class Report(Command):
    """Draw the training curves of one or several runs."""

    uses = (
        "runs/mine",
        "runs/mine runs/plain --legend ours,plain --out both.html --figures figures",
    )

    runs: list[str] = flag(nargs="+", type=str, metavar="RUN")
    """run folders, finished or not, or a `compare` folder; seeds of one setting share a line and a band"""
    _: KW_ONLY
    out: Path | None = flag(None, metavar="FILE")
    """the .html page (default: RUN/report.html, or ./report.html for several)"""
    figures: Path | None = flag(None, metavar="FOLDER")
    """also save each figure here, as a column-wide PDF with its numbers as CSV"""
    format: Literal["png", "pdf"] = "png"
    """of --figures: png saves an image beside each PDF, and pdf does not"""
    against: Literal["steps", "tokens", "time"] = "steps"
    """the horizontal axis"""
    legend: list[str] | None = None
    """a name for each line, in order"""

    def execute(self) -> None:
        from pcformer.report.curves import write_report

        runs, labels = list[RunFolder](), list[str]()
        for path in self.runs:
            variants = chosen_runs(path) if is_comparison(path) else {}
            runs += map(RunFolder.existing, chain(*variants.values()) if variants else [path])
            labels += variants
        out = self.out or (runs[0].report if len(runs) == 1 else Path("report.html"))
        named = self.legend or (labels if len(self.runs) == 1 else None)
        write_report(runs, out, self.figures, self.format, self.against, named or None)
        print(printable(str(out)))


@dataclass
class Export(TakesLayer):
    """Copy a run's model into a folder to hand on."""

    uses = (
        "runs/mine --out my-model",
        "runs/mine --format transformers --out my-model",
    )

    run: Path = flag(metavar="RUN")
    """a run folder"""
    _: KW_ONLY
    out: Path = flag(metavar="FOLDER")
    """a new folder"""
    format: Literal["pcformer", "transformers"] = "pcformer"
    """the library that is to open it"""

    def execute(self) -> None:
        pcformer.export(self.run, self.out, self.format, self.layer)
        print(printable(str(self.out)))
