"""Results as files: JSON, CSV, LaTeX and HTML."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pcformer.config import expand_home
from pcformer.errors import require
from pcformer.report.table import Table
from pcformer.runs.files import to_json, write_json, write_text
from pcformer.runs.folder import is_unused, locked

REPORT, FIGURES = "report.html", "figures"
RESULTS = "results.json"

Results = dict[str, Any]
"""Plain data: what `--json` prints, and what the tables and the page are drawn from."""


def write_results(folder: Path, files: Mapping[str, Any]) -> None:
    """Write each file in the format that its name ends in, in order.

    .json takes plain data, .jsonl rows of it, .csv a Table, .tex one or several, and .html a Page, whose figures
    also go into figures/ as PDF and CSV. None removes the file, which would otherwise show earlier results.
    """
    for name, content in files.items():
        path = folder / name
        match path.suffix:
            case _ if content is None:
                path.unlink(missing_ok=True)
            case ".json":
                write_json(path, content)
            case ".jsonl":
                write_text(path, "".join(f"{to_json(row)}\n" for row in content))
            case ".csv":
                write_text(path, content.csv())
            case ".tex":
                tables = [content] if isinstance(content, Table) else content
                write_text(path, "\n".join(table.latex() for table in tables))
            case _:
                from pcformer.report.figures import save_figures  # `--help` should not wait for matplotlib.

                save_figures(content.charts, folder / FIGURES, adopt=True)
                content.write(path)


@contextmanager
def results_folder(path: str | Path, *marks: str) -> Iterator[Path]:
    """Lock a folder that is unused, or that has one of the `marks` which only the same command leaves."""
    folder = expand_home(path)
    ours = any((folder / name).exists() for name in marks)
    require(ours or is_unused(folder), f"{path} is not empty and holds other files; choose another --out.")
    with locked(folder):
        yield folder
