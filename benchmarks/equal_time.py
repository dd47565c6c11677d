"""The third size of docs/reference/results/language.md at equal wall time. It resumes in that comparison's folder.

    python -m benchmarks.equal_time prose runs/sizes/large

`compare --equal_time` takes the times of whole runs, which on a shared machine differ by a third. Here short runs take
turns, and the strong twin then trains for as many more steps as it was faster.
"""

import argparse
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import pcformer
from pcformer.config import Config, override
from pcformer.experiments.compare import Comparison
from pcformer.experiments.variants import read_changes
from pcformer.runs.files import read_json, write_json, write_text
from pcformer.runs.folder import RunFolder

PROTOCOL = Path(__file__).with_name("results")
ROUNDS, STEPS, BEST_RATE = 7, 25, 0.5


def speed(config: Config, kind: str) -> float:
    with TemporaryDirectory() as scratch:
        write_text(valid := Path(scratch, "valid.txt"), "Only the training is timed.")
        short = {"train.steps": STEPS, "log.every": 1, "log.progress": False, "data.valid": valid, "data.test": None}
        pcformer.fit(override(config, short | {"model.kind": kind, "out": Path(scratch, "run")}))
        return median(row["tokens_per_second"] for row in RunFolder(Path(scratch, "run")).metrics.read() if row["step"])


def main(corpus: Path, out: Path) -> None:
    splits = {f"data.{split}": corpus / f"{split}.txt" for split in ("train", "valid", "test")}
    large = read_changes(str(PROTOCOL / "sizes.yaml"))["large"] or {}
    config = pcformer.load_config(PROTOCOL / "protocol.yaml", {**splits, **large, "out": out})
    if not (timed := out.with_name(f"{out.name}-time-ratios.json")).exists():
        write_json(timed, [speed(config, "strong") / speed(config, "predictive") for _ in range(ROUNDS)])
    steps = round(config.train.steps * median(ratios := read_json(timed)))
    print(f"The predictive model takes {median(ratios):.2f} times as long ({min(ratios):.2f} to {max(ratios):.2f}).")
    variants = {"predictive": {}, "strong": {"train.steps": steps}}
    results = Comparison(config, variants, rates=[BEST_RATE]).run()
    print(steps, *results["differences"], *results["test_differences"], sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("out", type=Path)
    main(**vars(parser.parse_args()))
