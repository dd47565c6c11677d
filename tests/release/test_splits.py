"""A released run without `data.valid` holds out what it held out then. The hashes are those of the release."""

import gzip
import json
import lzma
from pathlib import Path

import numpy as np
import pytest

import pcformer
from pcformer.tasks import task_class

LINES = [f"line {number % 37}\u00a0of {number % 150}" for number in range(4500)]
LABELS = ["3.1", "3.10", "010", "10", "Good", "good"]


def write_files():
    Path("a.txt").write_text("\n\n".join(LINES), encoding="utf-8")
    Path("a.jsonl").write_text("\n".join(json.dumps({"text": f"{line}\nends."}) for line in LINES[:60]))
    rows = (f"why,{line},{LABELS[number % 6]}" for number, line in enumerate(LINES[:60] * 2))
    Path("a.csv").write_text("\n".join(["question,sentence,label", *rows]), encoding="utf-8")
    Path("pairs").mkdir()
    for name, module in ("a.{}.gz", gzip), ("b.{}.xz", lzma):
        for language in "en", "de":
            Path("pairs", name.format(language)).write_bytes(module.compress("\n".join(LINES[:60] * 2).encode()))
    np.save("a.npy", np.arange(40.0).repeat(3).reshape(40, 3, 1))


def held_out(task, train):
    settings = f"format_version: 1\ntask: {task}\ndata: {{train: {train}, seed: 3, holdout: 0.1}}"
    Path("config.yaml").write_text(settings)
    data = task_class(task).data_class(pcformer.load_config("config.yaml"))
    if task == "frames":
        return [int(one["frames"][0, 0]) for one in data.recordings("valid")]
    return [digest[:12] for digest in data.hashes.values()]


@pytest.mark.parametrize(
    ("task", "train", "released"),
    [
        ("language", "a.txt", ["8fac704f67f0", "54de92d2b7bc"]),
        ("language", "a.jsonl", ["822a383a06fc", "898e240f4687"]),
        ("classification", "a.csv", ["c18d09c41256", "9c0321b9e33e"]),
        ("translation", "pairs", ["85de0f3eb842", "2cb61e4e9373"]),
        ("frames", "a.npy", [17, 23, 30, 32]),
    ],
)
def test_a_released_split_is_held_out_again(tmp_path, monkeypatch, task, train, released):
    monkeypatch.chdir(tmp_path)
    write_files()
    assert held_out(task, train) == released
