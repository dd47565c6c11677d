"""Made-up data that a tiny model learns in a few steps."""

import json
from collections.abc import Iterable
from pathlib import Path
from random import Random

import numpy as np

WORDS = {"red": "rot", "sun": "Tag", "ice": "Eis", "owl": "Uhu"}
EXAMPLES = 200


def sentences(count: int = EXAMPLES) -> list[str]:
    """All are equally long, so that their batches share a CUDA graph."""
    rng = Random(0)
    return [" ".join(rng.choices(list(WORDS), k=6)) for _ in range(count)]


def text(folder: Path) -> Path:
    return _written(folder / "text.txt", sentences())


def translated_text(folder: Path) -> Path:
    return _written(folder / "translated.txt", map(_translated, sentences()))


def conversations(folder: Path) -> Path:
    rows = ({"prompt": line[:7], "completion": _translated(line[:7])} for line in sentences())
    return _written(folder / "conversations.jsonl", map(json.dumps, rows))


def pairs(folder: Path) -> Path:
    _written(folder / "pairs.en", sentences())
    _written(folder / "pairs.de", map(_translated, sentences()))
    return folder / "pairs"


def labelled(folder: Path) -> Path:
    """The label says whether a text is in English."""
    rows = (f"{_translated(line)}\tno" if number % 2 else f"{line}\tyes" for number, line in enumerate(sentences()))
    return _written(folder / "labelled.tsv", ["text\tlabel", *rows])


def frames(folder: Path) -> Path:
    """Points that turn on a circle."""
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, (20, 1)) + 2.0 * np.arange(64)
    np.save(path := folder / "frames.npy", np.stack([np.sin(angles), np.cos(angles)], -1).astype(np.float32))
    return path


def _translated(line: str) -> str:
    return " ".join(WORDS[word] for word in line.split())


def _written(path: Path, lines: Iterable[str]) -> Path:
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path
