"""How the time of `evaluate --memory` grows with the text: python -m benchmarks.memory.scaling RUN TEXT"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import pcformer
from pcformer.report.table import Cell, Table
from pcformer.tasks.language import LanguageTask

SIZES = 10_000, 100_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a run folder or a published model")
    parser.add_argument("text", type=Path, help="at least 100 kB")
    args = parser.parse_args()
    task, rows = pcformer.load(args.run, "cpu", task=LanguageTask), list[list[Cell]]()
    with TemporaryDirectory() as folder:
        for size in SIZES[0], *SIZES:  # The first warms up.
            file = Path(folder, f"{size}.txt")
            file.write_text(args.text.read_bytes()[:size].decode(errors="ignore"), encoding="utf-8")
            began = time.process_time()
            metrics = task.evaluate(file, memory=True)
            rows.append([size, metrics["tokens"], metrics["loss"], time.process_time() - began])
    Table(["bytes", "tokens", "loss", "CPU seconds"], rows[1:]).show()


if __name__ == "__main__":
    main()
