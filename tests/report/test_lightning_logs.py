from dataclasses import asdict

import pytest
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from pcformer.config import load_config
from pcformer.errors import UserError
from pcformer.report.curves import curves_page
from pcformer.report.history import read_histories


def logged(kind, folder, hparams):
    logger = kind(folder)
    logger.log_hyperparams(hparams)
    logger.log_metrics({"train/free_energy": 0.75, "epoch": 0}, 10)
    logger.log_metrics({"valid/prediction_error": 0.25, "valid/mean_baseline": 0.5}, 10)
    logger.log_metrics({"train/free_energy": float("nan")}, 20)
    logger.finalize("success")
    return folder / "lightning_logs" / "version_0"


@pytest.mark.parametrize("kind", [CSVLogger, TensorBoardLogger])
def test_a_loggers_folder_is_read_as_a_run(kind, tmp_path):
    config = load_config(overrides={"model.predictive.place": "output"})
    [run] = read_histories([logged(kind, tmp_path, {"config": asdict(config)})])
    assert (run.name, run.step, run.errors_at_output) == ("version_0", 20, True)
    assert run.curves["train/free_energy"] == {10: 0.75, 20: None}
    assert run.curves["valid/variance_explained"] == {10: 0.5}
    assert "epoch" not in run.curves


@pytest.mark.parametrize("hparams", [{}, {"config": "theirs"}, {"config": {"depth": 3}}, {"config": range(3)}])
def test_another_modules_log_needs_no_settings(hparams, tmp_path):
    [run] = read_histories([logged(CSVLogger, tmp_path, hparams) / "metrics.csv"])
    assert (run.config, run.last("valid/mean_baseline")) == (None, 0.5)


def test_another_modules_own_keys_are_drawn_too(tmp_path):
    (tmp_path / "metrics.csv").write_text("step,train_loss,lr\n1,2.5,0.1\n")
    assert [chart.name for chart in curves_page([tmp_path]).charts] == ["lr", "train_loss"]


def test_the_folder_of_all_versions_leads_to_one(tmp_path):
    logged(CSVLogger, tmp_path, {})
    with pytest.raises(UserError, match=r"name one, such as .*version_0"):
        read_histories([tmp_path])


@pytest.mark.parametrize(("text", "message"), [("step;lr\n1;2\n", "no column step"), ("step,lr\n1,x\n", "Row 2")])
def test_another_table_is_refused(text, message, tmp_path):
    (tmp_path / "metrics.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read_histories([tmp_path])
