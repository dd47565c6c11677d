"""A recipe or a default may change under a run. The user's own settings and the data may not."""

import pytest

import pcformer
from pcformer.config import TrainConfig, load_config, reading
from pcformer.errors import UserError
from pcformer.runs.folder import RunFolder
from pcformer.runs.resuming import CHOICES_FILE, record_choices, resumed_config
from tests.support import TINY, made_up_text

RECIPE = "data: {hub: some/set}\nmodel: {width: 32, heads: 2}\ntrain: {steps: 1000, warmup: 100, lr: 0.01}"


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "RECIPES", tmp_path)
    (tmp_path / "other.yaml").write_text(RECIPE.replace("32", "64"))
    (tmp_path / "mine.yaml").write_text(RECIPE)
    return tmp_path / "mine.yaml"


def started(tmp_path, config, recorded=True):
    folder = RunFolder(tmp_path / "run")
    folder.write_config(config)
    if recorded:
        record_choices(folder, config)
    folder.weights.touch()
    return folder


@pytest.mark.parametrize("recorded", [True, False])
def test_a_run_keeps_its_values_when_its_recipe_changes(tmp_path, recipe, capsys, recorded):
    first = load_config("mine", {"seed": 3})
    folder = started(tmp_path, first, recorded)
    recipe.write_text("data: {hub: new/set}\nmodel: {width: 96, heads: 4}\ntrain: {steps: 2000, warmup: 7, lr: 0.02}")
    assert resumed_config(folder, load_config("mine", {"seed": 3})) == first
    assert "keeps the settings with which it started: data.hub some/set, model.width 32" in capsys.readouterr().err


def test_a_run_keeps_its_values_when_a_default_changes(tmp_path, monkeypatch):
    first = load_config()
    folder = started(tmp_path, first)
    monkeypatch.setitem(TrainConfig.__init__.__kwdefaults__, "lr", 0.5)
    assert load_config().train.lr == 0.5
    assert resumed_config(folder, load_config()) == first


@pytest.mark.parametrize(
    ("source", "overrides", "change"),
    [
        ("mine", {"seed": 3, "train.lr": 0.02}, "train.lr was 0.01 and is now 0.02"),
        ("mine", {"seed": 3, "train.warmup": 5}, "train.warmup was 100 and is now 5"),
        ("mine", {}, "seed was 3 and is now 0"),
        ("other", {"seed": 3}, "model.width was 32 and is now 64"),
    ],
)
def test_what_the_user_changes_or_leaves_out_is_refused(tmp_path, recipe, source, overrides, change):
    folder = started(tmp_path, load_config("mine", {"seed": 3}))
    with pytest.raises(UserError, match=change):
        resumed_config(folder, load_config(source, overrides))


def test_a_released_run_keeps_its_unscaled_schedules_its_hub_and_its_way_of_reading(tmp_path):
    command = {"train.steps": 40, "data.train": "mine"}
    then = {"data.hub": "wmt/wmt14", "data.reading_version": 2, "objective.gamma": 0.999}
    folder = started(tmp_path, load_config("wmt14", command | then), recorded=False)
    assert resumed_config(folder, load_config("wmt14", command)) == folder.read_config()
    assert folder.read_config().train.warmup == 4000


def test_fit_scales_counts_epochs_and_extends_with_the_schedules_of_its_first_start(tmp_path, recipe):
    (tmp_path / "train.txt").write_text(made_up_text(20))
    small = {key: value for key, value in TINY.items() if key not in ("train.steps", "train.warmup", "data.vocab_size")}
    small |= {"data.train": tmp_path / "train.txt", "data.tokenizer": "bytes", "out": tmp_path / "run"}
    summary, folder = pcformer.fit(load_config("mine", small | {"train.epochs": 2})), RunFolder(tmp_path / "run")
    assert summary["tokens"] == pytest.approx(2 * summary["data"]["train_tokens"], abs=TINY["train.batch_tokens"])
    assert folder.read_config().train.warmup == 1
    assert (folder.path / CHOICES_FILE).exists()

    recipe.write_text(RECIPE.replace("0.01", "0.5"))
    assert pcformer.fit(load_config("mine", small | {"train.epochs": 2})) == summary
    longer = pcformer.fit(load_config("mine", small | {"train.epochs": 6}))
    assert longer["step"] == pytest.approx(3 * summary["step"], abs=2)
    assert (folder.read_config().train.warmup, folder.read_config().train.lr) == (1, 0.01)
