import errno
import fcntl
import json
import math
import os
import socket
from pathlib import Path

import pytest

from pcformer.errors import UserError
from pcformer.runs import files
from pcformer.runs.files import replacing, to_json
from pcformer.runs.folder import RunFolder, locked


def test_a_file_is_replaced_whole_or_not_at_all(tmp_path):
    def write(content, then=lambda: None):
        with replacing(tmp_path / "file") as file:
            file.write(content)
            file.flush()
            then()

    write(b"old")
    with pytest.raises(ZeroDivisionError):
        write(b"new", then=lambda: 1 / 0)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}


def test_json_stays_strict():
    assert json.loads(to_json({"a": [math.nan, (math.inf, 1.5)]})) == {"a": [None, [None, 1.5]]}


def test_half_a_line_of_metrics_is_left_out_and_a_damaged_one_is_named(tmp_path):
    metrics = RunFolder(tmp_path).metrics
    metrics.path.write_bytes(b'{"step": 1}\r\n\n{"step": 2}\n{"step": 3')
    assert metrics.read() == [{"step": 1}, {"step": 2}]
    metrics.path.write_bytes(b'{"step": 1}\n[]\n\xff\0\n{"step": 2}\n{"step": 3}\n')
    with pytest.raises(UserError, match=r"Line 2 of .* is damaged"):
        metrics.read()
    metrics.rewind(2)
    assert metrics.read() == [{"step": 1}, {"step": 2}]


def test_a_rewind_clears_only_what_came_after_its_step(tmp_path):
    folder, kept = RunFolder(tmp_path), ["checkpoints/step-9.ckpt", "checkpoints/step-10.ckpt", "notes.txt", "wandb-id"]
    kept.append("report.html")  # It stays readable until the run redraws it.
    (tmp_path / "checkpoints").mkdir()
    later = ["checkpoints/step-100.ckpt", "checkpoints/step-11.ckpt.7.partial", "summary.json", "samples.json"]
    for name in kept + later:
        (tmp_path / name).touch()
    assert folder.checkpoint_steps() == [100, 10, 9]
    folder.rewind(10)
    left = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*") if path.is_file()}
    assert left == {*kept, "checkpoints/step-100.damaged"}


def test_only_the_owner_can_read_the_samples_and_others_still_read_the_summary(tmp_path, monkeypatch):
    folder, summary = RunFolder(tmp_path), {"step": 3, "samples": [{"text": "a diagnosis"}]}
    folder.write_summary(summary)
    assert folder.read_summary() == summary
    [quoting] = (path for path in tmp_path.iterdir() if "diagnosis" in path.read_text())
    assert quoting.stat().st_mode & 0o077 == 0

    def read_as_another_user(path, read=Path.read_bytes):
        if path == quoting:
            raise PermissionError
        return read(path)

    monkeypatch.setattr(Path, "read_bytes", read_as_another_user)
    assert folder.read_summary() == {"step": 3, "samples": []}


def test_a_lock_has_one_holder_at_a_time(tmp_path):
    for _ in range(2):
        with locked(tmp_path / "new"), pytest.raises(UserError, match="Another process"), locked(tmp_path / "new"):
            pass


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_a_live_lock_holds_and_one_left_by_another_node_runs_out(tmp_path, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(files, "LEASE_SECONDS", 0.6)
    with locked(tmp_path):
        claim = (tmp_path / ".lock.lease").read_text()
        with pytest.raises(UserError, match="Another process"), locked(tmp_path):
            pass
    assert socket.gethostname() in claim
    (tmp_path / ".lock.lease").write_text(claim.replace(socket.gethostname(), "another-node"))
    with locked(tmp_path):
        assert "another-node" not in (tmp_path / ".lock.lease").read_text()
