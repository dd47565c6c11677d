"""Train a model, look at its curves and hand it on."""

from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Literal

import pcformer
from pcformer.cli.command import Measures, ReadsConfig, TakesLayer, Trains, flag
from pcformer.console import printable
from pcformer.report.table import Table
from pcformer.runs.folder import RunFolder, is_run

_SAMPLES_SHOWN = 2


@dataclass(kw_only=True)
class FitCommand(TakesLayer, Trains, ReadsConfig, Measures):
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
        RunFolder(config.out).require_ours()
        summary = pcformer.fit(config, layer=self.layer)
        if not summary:
            return
        samples, report = summary["samples"][:_SAMPLES_SHOWN], RunFolder(config.out).report
        notes = [f"{name.capitalize()}:\n{text}" for sample in samples for name, text in sample.items()]
        if report.exists():
            notes.append(f"Report: {report}")
        self.show(
            summary,
            Table.of_metrics(summary["valid"], "Validation", at_output=config.model.errors_at_output),
            ["\n\n".join(notes)] if notes else [],
        )


@dataclass(kw_only=True)
class PrepareCommand(ReadsConfig, Measures):
    """Download and tokenise the data, so that later commands work offline."""

    uses = (
        "--config wikitext103",
        "--data.train corpus.txt --data.vocab_size 8192",
    )

    def execute(self) -> None:
        config = self.read_config()
        self.show_metrics(pcformer.prepare(config))


@dataclass
class ExportCommand(TakesLayer):
    """Copy a run's model into a folder to hand on."""

    uses = (
        "runs/mine --out my-model",
        "runs/mine --format transformers --out my-model",
        "runs/lora --format peft --out my-adapter",
    )

    run: Path = flag(metavar="RUN")
    """a run folder"""
    _: KW_ONLY
    out: Path = flag(metavar="FOLDER")
    """a new folder"""
    format: Literal["pcformer", "transformers", "peft"] = "pcformer"
    """the library that is to open it"""

    def check(self) -> None:
        if not is_run(self.run):
            RunFolder.existing(self.run)  # It says what stands there instead.

    def execute(self) -> None:
        pcformer.export(self.run, self.out, self.format, self.layer)
        print(printable(str(self.out)))
