"""Check pcformer on this machine's GPU, time it, and print a table for a report. Exits with 1 if a check fails."""

import argparse
import platform
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import pcformer
from pcformer.console import printable, say
from pcformer.gpu_check.checks import CHECKS, Workspace
from pcformer.gpu_check.runner import CheckResult, run_checks
from pcformer.gpu_check.speed import AS_GPT2, GPT2_SMALL, Shape, our_speed, peer_speed
from pcformer.report.table import Cell, Table
from pcformer.training.hardware import describe_device, peak_flops
from pcformer.training.precision import has_bf16

SECONDS = 450
TINY = Shape(layers=1, width=32, heads=2, context=32, vocab_size=256, rows=2, accumulation=2)
OURS, PEER = "speed of pcformer", "speed of transformers"
TARGET_RATIO, TARGET_SHARE = 1.15, 0.45
_BYTES_FOR_A_ROW = 2**31
"""The GPU memory that each row of a micro-batch may take, with the peer's logits and a share of the optimiser."""


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m pcformer.gpu_check", description=__doc__)
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the time for all (default: %(default)s)")
    seconds = parser.parse_args(argv).seconds
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    shape, precision = _shape_for(device), "bf16" if has_bf16(device) else "float32"
    if device.type == "cpu":
        say("torch finds no CUDA GPU, so the checks run on the CPU, and a tiny model is timed.")
    results = {}
    with TemporaryDirectory(prefix="pcformer-") as folder:
        space = Workspace(Path(folder), device.type)
        checks: dict[str, Callable[[], object]] = {name: partial(check, space) for name, check in CHECKS.items()}
        for name, speed in {OURS: our_speed, PEER: peer_speed}.items():
            checks[name] = partial(speed, shape, device, precision)
        for result in run_checks(checks, seconds / 2, seconds):
            results[result.name] = result
            say(f"{len(results)}/{len(checks)} {result.name}: {'passed' if result.passed else 'FAILED'}")
    rows = [*_machine(device, shape, precision), *map(_row, results.values()), *_targets(results, device, shape)]
    print(printable(Table(["check", "result", "finding", "seconds"], rows).markdown()))
    sys.exit(not all(result.passed for result in results.values()))


def _shape_for(device: torch.device) -> Shape:
    if device.type == "cpu":
        return TINY
    rows = torch.cuda.get_device_properties(device).total_memory // _BYTES_FOR_A_ROW
    return replace(GPT2_SMALL, rows=min(GPT2_SMALL.rows, max(1, rows)))


def _machine(device: torch.device, shape: Shape, precision: str) -> list[list[Cell]]:
    software = f"pcformer {pcformer.__version__}, Python {platform.python_version()}, torch {torch.__version__}"
    model = f"depth {shape.layers}, width {shape.width}, {shape.batch_tokens:,} tokens"
    return [
        ["device", "", describe_device(device), ""],
        ["software", "", f"{software}, Lightning {version('lightning')}", ""],
        ["timed model", "", f"GPT-2, {model} a step, {precision}, compiled", ""],
    ]


def _row(result: CheckResult) -> list[Cell]:
    finding = result.finding if isinstance(result.finding, str) else f"{result.finding:,.0f} tokens/s"
    return [result.name, "passed" if result.passed else "FAILED", finding, round(result.seconds)]


def _targets(results: Mapping[str, CheckResult], device: torch.device, shape: Shape) -> list[list[Cell]]:
    """They are set for a GPU, and missing one is no failure."""

    def row(name: str, value: float, target: float, form: str) -> list[Cell]:
        if device.type == "cpu":
            return [name, "", form.format(value), ""]
        return [name, "met" if value >= target else "missed", f"{form.format(value)}; target {form.format(target)}", ""]

    ours, peer, rows = results[OURS], results[PEER], []
    if ours.passed and peer.passed:
        rows.append(row("against transformers", ours.finding / peer.finding, TARGET_RATIO, "{:.2f} times"))
    if ours.passed:
        flops = ours.finding * shape.flops_per_token(AS_GPT2)
        if peak := peak_flops(device):
            rows.append(row("share of peak", flops / peak, TARGET_SHARE, "{:.0%}"))
        else:
            rows.append(["share of peak", "", f"{flops / 1e12:.3g} TFLOP/s; this device's peak is unknown", ""])
    return rows


if __name__ == "__main__":
    main()
