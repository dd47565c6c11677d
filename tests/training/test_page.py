"""docs/how-to/lightning.md runs, at a tiny size, on a made-up copy of WikiText in the hub's layout."""

import os
import re
import shlex
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pcformer.runs.folder import RunFolder
from tests.support import made_up_text

PAGE = (Path(__file__).parents[2] / "docs/how-to/lightning.md").read_text(encoding="utf-8")
TINY = {
    "vocab_size=2048, context=128, batch_tokens=2048": "vocab_size=300, context=32, batch_tokens=256",
    '"model.width": 96, "model.heads": 3, "model.layers": 2': '"model.width": 16, "model.heads": 2, "model.layers": 1',
    "max_steps=300, val_check_interval=100": "max_steps=10, val_check_interval=5",
    "limit=20": "limit=2, queries=4",
    '{"model.layers": 6}\' --data.context 512 --trainer.max_steps 1000': (
        '{"model": {"layers": 1, "width": 24}, "train.compile": false}\' --data.context 32 --data.vocab_size 300 '
        "--data.batch_tokens 256 --trainer.max_steps 2"
    ),
}


@pytest.mark.filterwarnings("ignore:::lightning")
def test_the_page_leads_from_the_data_module_to_curves_and_a_robustness_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)  # Most of the time, otherwise.
    (hub := Path("Salesforce/wikitext/wikitext-103-raw-v1")).mkdir(parents=True)
    for seed, (split, lines) in enumerate({"train": 300, "validation": 30, "test": 30}.items()):
        rows = made_up_text(lines, seed).splitlines(keepends=True)
        pq.write_table(pa.table({"text": rows}), hub / f"{split}-00000-of-00001.parquet")
    page = PAGE
    for written, tiny in TINY.items():
        assert written in page
        page = page.replace(written, tiny)
    monkeypatch.setattr(sys, "argv", shlex.split(re.findall(r"```sh\npython (.*)\n", page)[0]))
    names = {}
    for block in re.findall(r"```py\n(.*?)```", page, re.DOTALL):
        exec(block, names)

    rows = RunFolder.existing("model.ckpt").metrics.read()
    assert [row["step"] for row in rows if "valid/free_energy" in row] == [0, 5, 10]
    assert "free energy" in Path("curves.html").read_text(encoding="utf-8").lower()
    assert "hotflip" in Path("robustness/robustness.html").read_text(encoding="utf-8")
    assert list(Path("lightning_logs").glob("*/checkpoints/*step=2.ckpt"))
