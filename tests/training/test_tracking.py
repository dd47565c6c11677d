import json
import struct
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from pcformer import RunStopped
from tests.training.runs import After, Crash, Run, ask_to_stop, crash

BLOCK, FILE_HEADER, CHUNK_HEADER, ENDS_A_RECORD = 32768, 7, struct.Struct("<IHB"), (1, 4)


def records(path):
    """A .wandb file is a LevelDB log of protocol buffers. wandb has no public reader for it."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, record = path.read_bytes(), FILE_HEADER, b""
    while place < len(content):
        if -place % BLOCK < CHUNK_HEADER.size:
            place += -place % BLOCK
        _, length, kind = CHUNK_HEADER.unpack_from(content, place)
        place += CHUNK_HEADER.size + length
        record += content[place - length : place]
        if kind in ENDS_A_RECORD:
            yield Record.FromString(record)
            record = b""


def test_an_offline_run_holds_every_curve_under_one_id_across_a_resume(tmp_path, monkeypatch, capfd, request):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR":
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))
    for name, value in {"PROJECT": "theirs", "NAME": "unused", "TAGS": "a,b"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.setattr(sys, "argv", [str(tmp_path / "train.py"), str(tmp_path / "train.txt")])
    import wandb

    request.addfinalizer(wandb.teardown)
    run = Run(
        tmp_path,
        {"log.wandb": "offline", "log.wandb_group": "twins", "log.wandb_name": "ours", "log.wandb_entity": "lab"},
    )
    with pytest.raises(RunStopped):
        run.fit({}, After(2, ask_to_stop))
    run.fit()

    logged = [record for path in sorted(run.path.glob("wandb/offline-run-*/*.wandb")) for record in records(path)]
    histories = [record.history.item for record in logged if record.HasField("history")]
    rows = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in items} for items in histories]
    assert [row["train/free_energy"] for row in rows[1:]] == run.column("train/free_energy")
    assert [{key: row[key] for key in row if not key.startswith("_")} for row in rows] == run.metrics.read()
    starts = [
        (record.run.run_id, record.run.run_group, record.run.resume) for record in logged if record.HasField("run")
    ]
    assert starts == [(run.wandb_id.read_text(), "twins", True)] * 2
    first = next(record.run for record in logged if record.HasField("run"))
    assert (first.project, first.display_name, first.entity, first.tags) == ("theirs", "ours", "lab", ["a", "b"])
    uploaded = [*run.path.glob("wandb/offline-run-*/*.wandb"), *run.path.glob("wandb/offline-run-*/files/*")]
    for path in tmp_path, Path.cwd(), sys.prefix:
        assert not [file for file in uploaded if str(path).encode() in file.read_bytes()]
    assert "wandb" not in capfd.readouterr().err.replace(str(tmp_path), "")


@pytest.mark.parametrize("failing", ["init", "init.return_value.log", "init.return_value.finish"])
def test_a_failure_of_wandb_is_reported_once_and_stops_nothing(tmp_path, monkeypatch, capsys, failing):
    monkeypatch.setitem(sys.modules, "wandb", Mock(**{f"{failing}.side_effect": ConnectionError("no route")}))
    run = Run(tmp_path, {"log.wandb": "online", "train.steps": 2})
    assert run.fit()["step"] == 2
    assert run.column("step") == [1, 2]
    assert capsys.readouterr().err.count("wandb failed (no route)") == 1


def test_tensorboard_shows_each_step_once_after_a_crash(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = Run(tmp_path, {"log.tensorboard": True})
    with pytest.raises(Crash):
        run.fit({}, After(6, crash))
    run.fit()
    events = EventAccumulator(str(run.tensorboard)).Reload()
    assert [event.step for event in events.Scalars("valid/loss")] == [0, 3, 6]
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(run.column("train/loss"))
