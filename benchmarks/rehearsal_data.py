"""Local copies of WikiText-103 and WMT14 in the hub's layout, with training splits of the real size.

    python -m benchmarks.rehearsal_data wikitext103 $PCFORMER_DATA copy/

Validation and test are the real splits. Training rows are drawn from the real training rows at hand, and three words
in ten are replaced from a Zipf-distributed lexicon of millions of forms. So rows seldom repeat and rare words keep
coming, as in a real corpus, and no cache of lines or words makes the copy faster to prepare.
"""

import argparse
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

WIKITEXT_WORDS = 103_227_021
"""As WikiText counts them: with one for each line."""
WMT_PAIRS = 4_508_785
REPLACED_SHARE = 0.3
LEXICON_SIZE = 2_000_000
ROWS_AT_ONCE = 20_000
SAMPLE_LINES = 24


class Varied:
    """Copies of real rows, each with other words replaced."""

    def __init__(self, rows: Sequence[str], rng: np.random.Generator) -> None:
        split = [row.split() for row in rows]
        words = [word for word, _ in Counter(word for row in split for word in row).most_common()]
        index = {word: place for place, word in enumerate(words)}
        stems = [word for word in words if word.isalpha()]
        # The rare forms join the start of one real word to the end of another.
        pairs = rng.integers(len(stems), size=(LEXICON_SIZE - len(words), 2)).tolist()
        self.lexicon = pa.array(words + [stems[first][:5] + stems[second][-4:].lower() for first, second in pairs])
        self.rows = pa.array([[index[word] for word in row] for row in split], pa.list_(pa.int32()))
        self.rng = rng

    def draw(self, numbers: np.ndarray) -> pa.Array:
        rows = self.rows.take(numbers)
        words = rows.values.to_numpy().copy()
        replaced = self.rng.random(len(words)) < REPLACED_SHARE
        words[replaced] = LEXICON_SIZE ** self.rng.random(replaced.sum()) - 1  # Log-uniform ranks follow Zipf's law.
        return pc.binary_join(pa.ListArray.from_arrays(rows.offsets, self.lexicon.take(words)), " ")


def read_lines(*paths: Path) -> list[str]:
    return [line for path in paths for line in path.read_text("utf-8").removesuffix("\n").split("\n")]


def write_shards(folder: Path, split: str, shards: int, tables: Callable[[int], Iterable[pa.Table]]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for shard in range(shards):
        first, *rest = tables(shard)
        with pq.ParquetWriter(folder / f"{split}-{shard:05}-of-{shards:05}.parquet", first.schema) as writer:
            for table in first, *rest:
                writer.write_table(table, row_group_size=1000)  # As on the hub.


def wikitext_rows(lines: Iterable[str]) -> pa.Table:
    """The hub's rows keep their line end, and blank lines are empty."""
    return pa.table({"text": [line + "\n" if line.strip() else "" for line in lines]})


def wikitext103(data: Path, out: Path) -> None:
    rng, subset = np.random.default_rng(0), out / "hub" / "wikitext-103-raw-v1"
    lines = read_lines(data / "wikitext/wiki.train.head.raw")
    varied = Varied(lines, rng)

    def half(_: int) -> Iterator[pa.Table]:
        words = 0
        while words < WIKITEXT_WORDS / 2:
            rows = []
            for line, row in zip(lines, varied.draw(np.arange(len(lines))).to_pylist(), strict=True):
                rows += ["", f" {row} ", ""] if line.lstrip().startswith("=") else [f" {row} "]
            words += sum(len(row.split()) + 1 for row in rows)
            yield wikitext_rows(rows)

    write_shards(subset, "train", 2, half)
    valid, test = (read_lines(data / f"wikitext/wiki.{split}.raw") for split in ("valid", "test"))
    write_shards(subset, "validation", 1, lambda _: [wikitext_rows(valid)])
    write_shards(subset, "test", 1, lambda _: [wikitext_rows(test)])
    (out / "valid-sample").write_text("\n".join(valid[:SAMPLE_LINES]) + "\n", "utf-8")


def wmt_rows(german: Sequence[str] | pa.Array, english: Sequence[str] | pa.Array) -> pa.Table:
    return pa.table({"translation": pa.StructArray.from_arrays([german, english], ["de", "en"])})


def wmt14(data: Path, out: Path) -> None:
    rng, subset = np.random.default_rng(0), out / "hub" / "de-en"

    def sides(*prefixes: str) -> list[list[str]]:
        return [read_lines(*(data / f"{prefix}.{language}" for prefix in prefixes)) for language in ("de", "en")]

    german, english = (Varied(side, rng) for side in sides("wmt14/train10k.tok", "ntrex/ntrex"))

    def third(shard: int) -> Iterator[pa.Table]:
        numbers = rng.integers(len(german.rows), size=len(range(shard, WMT_PAIRS, 3)))
        for part in np.array_split(numbers, len(numbers) // ROWS_AT_ONCE):
            yield wmt_rows(german.draw(part), english.draw(part))

    write_shards(subset, "train", 3, third)
    valid, test = sides("wmt14/newstest2013"), sides("wmt14/newstest2014")
    write_shards(subset, "validation", 1, lambda _: [wmt_rows(*valid)])
    write_shards(subset, "test", 1, lambda _: [wmt_rows(*test)])
    for name, split in ("valid-sample", valid), ("test-sample", test):
        for language, lines in zip(("de", "en"), split, strict=True):
            sample = lines[:: len(lines) // SAMPLE_LINES][:SAMPLE_LINES]
            (out / f"{name}.{language}").write_text("\n".join(sample) + "\n", "utf-8")


COPIES = {"wikitext103": wikitext103, "wmt14": wmt14}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", choices=COPIES)
    parser.add_argument("data", type=Path, help="the folder of real data")
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    COPIES[arguments.recipe](arguments.data, arguments.out)
