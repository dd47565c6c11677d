"""The part that a run held out never moves into what it trained on."""

import numpy as np
import pytest

import pcformer
from pcformer.config import load_config
from pcformer.data.batches import Batch, pad_rows
from pcformer.data.examples import ExampleData
from pcformer.errors import UserError
from pcformer.runs.folder import RunFolder
from pcformer.runs.resuming import check_same_data
from pcformer.tasks import task_class
from tests.fixtures import made_up
from tests.support import tiny_config

WRITERS = {
    "language": (made_up.text, "train.txt"),
    "translation": (made_up.parallel, "train"),
    "classification": (made_up.labelled, "train.tsv"),
    "frames": (made_up.episodes, "train.npz"),
}


@pytest.mark.parametrize("task", WRITERS)
def test_after_rows_are_removed_neither_part_is_handed_out(tmp_path, task):
    write, name = WRITERS[task]
    write(tmp_path / name, 60)
    config = load_config(overrides={"task": task, "data.train": tmp_path / name, "data.vocab_size": 300})
    trained = task_class(task).data_class(config)

    def reopened():
        data = type(trained)(config, trained.codec)
        data.expect(trained.fingerprint)
        return data

    assert np.array_equal(*(data.evaluation_batches("valid")[0].inputs for data in (reopened(), trained)))
    write(tmp_path / name, 50)
    data = reopened()
    for split in "valid", "train", "valid":
        with pytest.raises(UserError, match=f"training data .*{name}.* has changed since the run was trained"):
            data.splits[split]


def test_a_loaded_run_refuses_a_moved_part_but_still_reads_other_data(tmp_path):
    summary = pcformer.fit(tiny_config(tmp_path, {"data.valid": None, "train.steps": 1}))
    run, train = pcformer.load(tmp_path / "run", "cpu"), tmp_path / "train.txt"
    assert run.evaluate()["loss"] == pytest.approx(summary["valid"]["loss"])
    with pytest.raises(UserError, match="may have been trained on"):
        pcformer.load(tmp_path / "run", "cpu", overrides={"data.seed": 1}).evaluate()
    train.write_text("".join(train.read_text().splitlines(keepends=True)[20:]))
    with pytest.raises(UserError, match="may have been trained on"):
        run.evaluate()
    assert run.evaluate(tmp_path / "valid.txt")["loss"] > 0


class Digits(ExampleData):
    def read(self, path):
        return [[int(digit) for digit in line] for line in path.read_text().split()]

    def collate(self, examples):
        return Batch(pad_rows(examples)[0], pad_rows(examples)[0])


class FewerDigits(Digits):
    def read(self, path):
        return super().read(path)[1:]


def test_other_code_in_a_data_class_is_other_data(tmp_path):
    (tmp_path / "digits").write_text("12 34 56 78")
    config = load_config(overrides={"data.train": tmp_path / "digits"})
    before, now = Digits(config), FewerDigits(config)
    check_same_data(RunFolder(tmp_path), before.fingerprint, Digits(config).fingerprint)
    check_same_data(RunFolder(tmp_path), before.hashes, now.fingerprint)  # A released run recorded no code.
    with pytest.raises(UserError, match="The code of the data class has changed"):
        check_same_data(RunFolder(tmp_path), before.fingerprint, now.fingerprint)
    now.expect(before.fingerprint)
    with pytest.raises(UserError, match="The code of FewerDigits"):
        now.evaluation_batches("valid")
