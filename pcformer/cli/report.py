"""The `report` command."""

from dataclasses import KW_ONLY, dataclass
from itertools import chain
from pathlib import Path
from typing import ClassVar, Literal

from pcformer.cli.command import Command, flag
from pcformer.console import printable
from pcformer.errors import require
from pcformer.experiments.compare import chosen_runs, is_comparison
from pcformer.report.history import open_run
from pcformer.report.lightning_logs import LightningLog
from pcformer.report.plots import View
from pcformer.runs.folder import RunFolder


@dataclass
class ReportCommand(Command):
    """Draw the training curves of one or several runs."""

    takes = View
    headings: ClassVar = {"choosing what is drawn": "only metrics series x_range y_range size against legend"}
    uses = (
        "runs/mine",
        "runs/mine runs/plain --legend ours,plain --out both.html --figures figures",
        "runs/mine --only variance_explained --x_range 100,600 --size 5,3 --out explained.pdf",
        "lightning_logs/version_0",
    )

    runs: list[str] = flag(nargs="+", type=str, metavar="RUN")
    """run folders, finished or not; a `compare` folder; or a checkpoint or logger's folder of your own Trainer"""
    _: KW_ONLY
    out: Path | None = flag(None, metavar="FILE")
    """the .html page, or a .pdf, .png or .svg of one figure (default: RUN/report.html, or ./report.html for several)"""
    figures: Path | None = flag(None, metavar="FOLDER")
    """also save each figure here, as a PDF with its numbers as CSV"""
    format: Literal["png", "pdf"] = "png"
    """of --figures: png saves an image beside each PDF, and pdf does not"""
    against: Literal["steps", "tokens", "time"] = "steps"
    """the horizontal axis"""
    legend: list[str] | None = None
    """a name for each line, in order; runs that differ only in their seed share a line"""

    def execute(self) -> None:
        from pcformer.report.curves import GENERATOR, write_report
        from pcformer.report.page import generator_of

        view, runs, labels = View(**self.options), list[RunFolder | LightningLog](), list[str]()
        for path in self.runs:
            variants = chosen_runs(path) if is_comparison(path) else {}
            runs += map(open_run, chain(*variants.values()) if variants else [path])
            labels += variants
        out = self.out or (runs[0].report if len(runs) == 1 else Path("report.html"))
        if not self.out and out.exists():
            in_its_run_folder = isinstance(runs[0], RunFolder) and out.parent == runs[0].path and len(runs) == 1
            ours = in_its_run_folder or generator_of(out) == GENERATOR
            require(ours, f"pcformer report did not write {out}, and will not replace it; move it or give --out.")
        named = self.legend or (labels if len(self.runs) == 1 else None)
        write_report(runs, out, self.figures, self.format, self.against, named or None, view)
        print(printable(str(out)))
