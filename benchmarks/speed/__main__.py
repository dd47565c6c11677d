"""pcformer against `transformers` and `litgpt`: python -m benchmarks.speed [PART ...]"""

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import pcformer
from benchmarks.speed import decoding, layer_cost, time_to_loss, training
from benchmarks.speed.harness import Contender, race, results_table
from benchmarks.speed.shapes import DEVICE, OURS, PEERS, SHAPES
from pcformer.console import say
from pcformer.data.batches import Batch
from pcformer.report.table import Table
from pcformer.tasks.model import TokenModel
from pcformer.training.hardware import describe_device, peak_flops

MODES = "eager", "compiled"


class Benchmark:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args, self.scratch, self.shape = args, scratch, SHAPES[args.shape]

    def training(self) -> None:
        pcformer.prepare(self.shape.config())
        steps = self.args.steps or (20 if DEVICE.type == "cuda" else 2)
        entrants = self._entrants(lambda compiled: training.contenders(self.shape, steps, compiled, self.scratch))
        results = race(entrants, steps * self.shape.batch_tokens, self.args.rounds)
        results_table("Training", "tokens/s", results).show()
        if peak := peak_flops(DEVICE):
            shares = [[name, r.median * self._flops_per_token(name) / peak] for name, r in results.items()]
            Table(["contender", "share of peak FLOPs"], shares).show()

    def generation(self) -> None:
        for rows in 1, 32:
            entrants = self._entrants(lambda compiled, n=rows: decoding.generation_contenders(self.shape, n, compiled))
            results = race(entrants, rows * decoding.NEW_TOKENS, self.args.rounds)
            results_table(f"Greedy generation, batch {rows}", "tokens/s", results).show()

    def beam(self) -> None:
        entrants = self._entrants(lambda compiled: decoding.beam_contenders(self.shape, compiled))
        results_table("Beam search", "sentences/s", race(entrants, decoding.SENTENCES, self.args.rounds)).show()

    def layer(self) -> None:
        Table(["model", "FLOPs per token", "ratio"], list(layer_cost.flops_rows(self.shape)), "Counted FLOPs").show()
        rows = list(layer_cost.length_rows(self.shape, self.args.rounds))
        Table(["length", "ms", "KiB kept"], rows, "Error and scan").show()

    def loss(self) -> None:
        peers = [(p, mode == "compiled") for p in PEERS for mode in MODES if re.search(self.args.only, f"{p}, {mode}")]
        rows = []
        for row in time_to_loss.trials(self.shape, peers, self.args.steps or 600, self.scratch):
            say(" ".join(map(str, row)))
            rows.append(list(row))
        Table(["contender", "steps", "rate", "validation loss", "seconds"], rows, "Time to a loss").show()

    def _entrants(self, contenders: Callable[[bool], dict[str, Contender]]) -> dict[str, Contender]:
        named = {
            f"{name}, {mode}": contender for mode in MODES for name, contender in contenders(mode == "compiled").items()
        }
        return {name: contender for name, contender in named.items() if re.search(self.args.only, name)}

    def _flops_per_token(self, contender: str) -> int:
        config = self.shape.config(next((OURS[name] for name in OURS if name in contender), OURS["standard"]))
        model = TokenModel(config, self.shape.vocab_size, pcformer.PredictiveDecoderLayer)
        row = torch.zeros(1, config.model.context, dtype=torch.long)
        return round(model.flops(Batch(row, row)) / row.numel())


def main() -> None:
    parts = [name for name in vars(Benchmark) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts, metavar="PART", help=f"any of {', '.join(parts)}")
    parser.add_argument("--shape", choices=SHAPES, default="small")
    parser.add_argument("--only", default="", metavar="REGEX", help="the contenders to run")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, help="training steps in a turn; for `loss`, in a peer's run")
    args = parser.parse_args()
    print(f"{SHAPES[args.shape]} on {describe_device(DEVICE)}", flush=True)
    with TemporaryDirectory() as scratch:
        for part in args.parts:
            getattr(Benchmark(args, Path(scratch)), part)()


if __name__ == "__main__":
    main()
