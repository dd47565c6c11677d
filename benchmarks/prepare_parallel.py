"""Time, peak memory and padding of the wmt14 recipe's data, on real pairs repeated to WMT14's size.

    python benchmarks/prepare_parallel.py $PCFORMER_DATA/wmt14/train10k.tok $PCFORMER_DATA/ntrex/ntrex

The pairs are laid out as the hub has them. `pcformer prepare` runs twice, first with an empty cache. Exits with 1 if
a target is missed.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from prepare import measure

from pcformer.config.data import DataConfig
from pcformer.data.readers.parallel import read_pairs, split_parts

MAX_MEBIBYTES = 4096
MAX_PADDING = 0.15
VALIDATION_PAIRS = 3000


def write_split(path: Path, rows: list[dict[str, str]], count: int) -> None:
    table = pa.table({"translation": rows})
    with pq.ParquetWriter(path, table.schema) as writer:
        for start in range(0, count, len(table)):
            writer.write_table(table[: count - start])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prefixes", nargs="+", help="parallel text in .en and .de files")
    parser.add_argument("--pairs", type=int, default=4_508_785)
    arguments = parser.parse_args()
    parts = [part for prefix in arguments.prefixes for part in split_parts(DataConfig(train=prefix), "train")]
    rows = [{"de": de, "en": en} for part in parts for en, de in read_pairs(part, DataConfig())]

    with tempfile.TemporaryDirectory() as scratch:
        subset = Path(scratch, "hub", "de-en")
        subset.mkdir(parents=True)
        write_split(subset / "train-00000-of-00001.parquet", rows, arguments.pairs)
        write_split(subset / "validation-00000-of-00001.parquet", rows, VALIDATION_PAIRS)
        settings = "--config=wmt14", f"--data.hub={subset.parent}", f"--data.cache={Path(scratch, 'cache')}"
        command = "-m", "pcformer", "prepare", "--json", *settings
        cost = measure("first start", *command)
        measure("second start", *command)

    counts = json.loads(cost.output)
    print(json.dumps(counts))
    targets = {
        f"{arguments.pairs:,} pairs in under {MAX_MEBIBYTES} MiB": cost.mebibytes < MAX_MEBIBYTES,
        f"{counts['padding']:.1%} padding, under {MAX_PADDING:.0%}": counts["padding"] < MAX_PADDING,
    }
    for target, met in targets.items():
        print(f"{'met' if met else 'MISSED':<7}{target}")
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
