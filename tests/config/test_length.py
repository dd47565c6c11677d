from dataclasses import replace

import pytest

from pcformer.config import Config, TrainConfig, flatten, load_config, override
from pcformer.config.length import planned, scaled
from pcformer.errors import UserError


def changes(config, plan):
    return dict(sorted((key, value) for key, value in flatten(plan).items() if value != flatten(config)[key]))


def test_a_shrunk_recipe_keeps_the_shape_of_its_schedules_and_says_so(capsys):
    config = load_config("wmt14", {"train.steps": 1000})
    plan = planned(config, None)
    assert changes(config, plan) == {
        "log.every": 1,
        "objective.gamma": pytest.approx(0.99999**100),
        "train.average_last": 1,  # Five validations would be half of this run, not a twentieth.
        "train.checkpoint_every": 100,
        "train.eval_every": 100,
        "train.warmup": 40,
    }
    assert "scaled to 1,000 steps, from the 100,000 of wmt14: " in capsys.readouterr().err
    assert scaled(override(plan, {"seed": 1})) == replace(plan, seed=1)


def test_without_a_recipe_the_warm_up_and_the_intervals_scale():
    config = load_config(overrides={"train.steps": 120})
    assert changes(config, scaled(config)) == {"train.checkpoint_every": 40, "train.eval_every": 40, "train.warmup": 10}


def test_what_the_user_set_is_never_scaled(tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text("train: {warmup: 50}")
    recipe = load_config("wikitext103", {"train.steps": 40})
    for config in (
        load_config("wikitext103", {"train.steps": 40, "train.warmup": 300}),
        load_config(tmp_path / "mine.yaml", {"train.steps": 40}),
        replace(recipe, train=replace(recipe.train, warmup=60)),
        Config(train=TrainConfig(steps=40)),
    ):
        assert planned(config, None).train.warmup == config.train.warmup
        assert f"ends at step 40, within train.warmup {config.train.warmup}" in capsys.readouterr().err


@pytest.mark.parametrize("steps", [0, 12000, 50000])
def test_a_run_that_is_not_shrunk_keeps_the_recipe(steps, capsys):
    config = load_config("wikitext103", {"train.steps": steps})
    assert planned(config, None) == config
    assert not capsys.readouterr().err


def test_epochs_become_steps_unless_steps_are_given_later(tmp_path):
    train = planned(load_config("wikitext103", {"train.epochs": 1.5}), lambda: 800).train
    assert (train.steps, train.epochs, train.warmup) == (1200, None, 30)
    (tmp_path / "mine.yaml").write_text("train: {epochs: 3}")
    assert planned(load_config(tmp_path / "mine.yaml", {"train.steps": 7}), None).train.steps == 7
    with pytest.raises(UserError, match=r"either train\.steps or train\.epochs"):
        load_config(overrides={"train.steps": 7, "train.epochs": 3})


@pytest.mark.parametrize(
    ("overrides", "hub"),
    [
        ({"data.train": "a"}, (None, None)),
        ({"data.valid": "b"}, ("wmt/wmt14", "de-en")),
        ({"data.train": "a", "data.hub": "wmt/wmt14"}, ("wmt/wmt14", "de-en")),
    ],
)
def test_local_training_data_replaces_the_hub_of_a_recipe(overrides, hub):
    for config in load_config("wmt14", overrides), override(load_config("wmt14"), overrides):
        assert (config.data.hub, config.data.subset) == hub
