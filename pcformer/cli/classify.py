from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from pcformer.cli.arguments import Parser, load_run
from pcformer.cli.piping import input_chunks
from pcformer.config import DataConfig
from pcformer.console import printable
from pcformer.data.readers.lines import read_lines
from pcformer.data.readers.tables import is_table, read_table, text_column
from pcformer.runs.files import to_json

_CHUNK_TEXTS = 2000


def add_arguments(parser: Parser) -> None:
    parser.add_run("data.text_column")
    parser.add_argument("--input", metavar="FILE", help="one text on each line, or a table (default: standard input)")
    parser.add_argument("--json", action="store_true", help="for each text, print an object with the probabilities")


def run(args: Namespace) -> None:
    task = load_run(args, "classification")
    for chunk in input_chunks(args, partial(_texts, task.config.data), _CHUNK_TEXTS, "text"):
        print(*_lines(task, chunk, args.json), sep="\n", flush=True)


def _texts(data: DataConfig, path: Path) -> Iterator[str]:
    if is_table(path):
        return (row.cells[0] for row in read_table(path, [text_column(data)], data.encoding))
    return read_lines(path, data.encoding)


def _lines(task: Any, texts: list[str], as_json: bool) -> Iterator[str]:
    """One line for each text. A blank text gets no label."""
    for text, shares in zip(texts, task(texts).softmax(-1).tolist(), strict=True):
        probabilities = dict(zip(task.codec.labels, shares, strict=True)) if text.strip() else {}
        label = max(probabilities, key=probabilities.__getitem__, default=None)
        yield (
            to_json({"text": text, "label": label, "probabilities": probabilities})
            if as_json
            else printable(label or "")
        )
