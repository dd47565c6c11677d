import subprocess
import sys
from copy import deepcopy
from dataclasses import replace

import pytest

from pcformer import Config, UserError, load_config
from pcformer.config import Stage, dump_config, flatten, override
from pcformer.config.help import describe_settings
from pcformer.config.paths import with_absolute_paths
from pcformer.config.reading import choices, chosen_settings, read_as_version, recipe_names

CLEAN = "train:\n  lr: 1e-3\n  max_time: 12:30\ndata:\n  target: no\n  train: my tëxt.TXT\n"


def from_bytes(tmp_path, content, **overrides):
    (path := tmp_path / "sëttings one.YAML").write_bytes(content)
    return load_config(path, overrides)


@pytest.mark.parametrize(
    "content",
    [CLEAN.encode(), CLEAN.encode("utf-8-sig"), CLEAN.replace("\n", "\r\n").encode(), CLEAN.rstrip().encode()],
)
def test_yaml_reads_as_people_write_and_save_it(tmp_path, content):
    config = from_bytes(tmp_path, content)
    assert (config.train.lr, config.train.max_seconds) == (0.001, 750)
    assert (config.data.target, config.data.train) == ("no", "my tëxt.TXT")


def test_overrides_beat_the_file_which_beats_the_defaults(tmp_path):
    config = from_bytes(tmp_path, b"seed: 3\nmodel: {layers: 5}\n", seed="4")
    assert (config.seed, config.model.layers, config.model.width) == (4, 5, Config().model.width)


def test_flags_are_converted_by_the_settings_type():
    stages = "[{share: 0.5}, {share: 0.5, teacher_forcing: 0.9, beta: 1e-2}]"
    flags = {"model.predictive.alpha": "[0.5, 0.9]", "train.eval_tokens": "null", "out": "2024", "train.lr": "1"}
    config = load_config(overrides=flags | {"curriculum.stages": stages, "data.train": "[ab]*.txt"})
    assert (config.model.predictive.alphas, config.train.eval_tokens, config.out) == ([0.5, 0.9], None, "2024")
    assert config.curriculum.stages == [Stage(share=0.5), Stage(share=0.5, teacher_forcing=0.9, beta=0.01)]
    assert (config.train.lr, config.data.train) == (1.0, "[ab]*.txt")


@pytest.mark.parametrize("text", ["1e3", "null", "true", "010", "1_0", "a: b", "#x", "2024-01-01", "a\u2029b", "1E-3"])
def test_text_that_looks_like_something_else_survives_a_round_trip(tmp_path, text):
    config = Config(out=text)
    assert from_bytes(tmp_path, dump_config(config).encode()) == config


@pytest.mark.parametrize("name", recipe_names())
def test_every_recipe_loads_and_survives_a_round_trip(tmp_path, name):
    config = load_config(name)
    assert from_bytes(tmp_path, dump_config(config).encode()) == config == override(config, {})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("model: {widht: 8}", r"Unknown setting model.widht. Did you mean model.width\?"),
        ("steps: 8", r"Did you mean train.steps\?"),
        ("model: {width: 100}", "model.width 100 is not divisible by model.heads 3"),
        ("widht: 8", r"Did you mean model.width\?"),
        ("device: cpu", r"Did you mean train.accelerator\?"),
        ("resume: true", "Unknown setting resume. `pcformer fit --help` lists"),
        ("model: {kind: plane}", "kind cannot be 'plane'; it takes one of predictive, plain, strong, shift, observe.$"),
        ("model: {layers: 2.5}", "model.layers cannot be 2.5; it takes a whole number.$"),
        ("model.predictive.alpha: 0.5,0.9", r"it takes a number or a list such as \[0.5,0.9\].$"),
        ("data: {train: true}", "data.train needs a value; it takes text or null.$"),
        ("model: {layers: }", "model.layers needs a value"),
        ("data: corpus.txt", "data is a section; name one of its settings, such as data.train"),
        ("train: {lr: -1}", "train.lr must be above 0"),
        ("train: {lr: .nan}", "train.lr"),
        ("seed: 9223372036854775808", r"seed must be .* below 2\^63"),
        pytest.param("train: {steps: " + "9" * 400 + "}", r"train.steps must be .* below 2\^63", id="huge"),
        ("train: {lr: 1e999}", "train.lr must be a finite number"),
        ("data: {train: ''}", "data.train is empty"),
        ("data: {train: '#1.txt'}", r"write null for no value, or \./#1.txt"),
        ("curriculum: {stages: [{share: }]}", "only beta may be null"),
        ("train: {max_time: soon}", "not a duration"),
        ("curriculum: {stages: [{share: 0.5}]}", "add up to 0.5"),
        ("curriculum: {stages: [{shares: 1}]}", "shares"),
        ("seed: 1\nseed: 2", "line 2: seed is set twice"),
        ("seed: 1\nout:\xa0runs", "line 2: has a no-break space"),
        ("train:\n\xa0\xa0steps: 8", "line 2: has a no-break space"),
        ("", "is empty"),
        ("- seed", "key: value"),
        ("seed: [1", "line 1"),
        ("format_version: 99", "format_version 99.*upgrade"),
        ("a: &a [1]\nb: *a", "aliases"),
        pytest.param("a: " + "[" * 100_000, "nested more than 16", id="deep"),
        pytest.param("#" * 300_000, "limit of 256 KiB", id="large"),
    ],
)
def test_a_mistake_is_named(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        from_bytes(tmp_path, content.encode())


def test_another_encoding_is_named(tmp_path):
    with pytest.raises(UserError, match="not UTF-8"):
        from_bytes(tmp_path, CLEAN.encode("latin-1"))


@pytest.mark.parametrize("name", ["wikitext", ""])
def test_an_unknown_recipe_lists_the_real_ones(name):
    with pytest.raises(UserError, match="wikitext103"):
        load_config(name)


def test_every_setting_is_explained():
    assert not [setting.key for setting in describe_settings() if not setting.description.endswith(".")]


def test_every_setting_can_say_what_it_takes():
    for key in flatten(Config()).keys() - {"train.max_time"}:  # It has a message of its own.
        with pytest.raises(UserError, match=f"{key} cannot be .*; it takes [a-z]"):
            load_config(overrides={key: [[1]]})


def test_a_tilde_is_read_as_a_shell_reads_it(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "~draft.yaml").write_text("data: {train: ~/a.txt, valid: ~nouser/b.txt, hub: ~nouser/c}")
    data = with_absolute_paths(load_config("~draft.yaml")).data
    assert (data.train, data.valid) == (f"{tmp_path}/home/a.txt", f"{tmp_path}/~nouser/b.txt")


def test_help_and_reports_import_no_torch():
    program = """
import sys
from contextlib import suppress
from pcformer.cli.main import COMMANDS, main
import pcformer.report.curves
for name in COMMANDS:
    with suppress(SystemExit):
        main([name, "--help"])
    assert "torch" not in sys.modules, name
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_what_was_chosen_survives_every_way_of_copying_and_building():
    loaded = load_config(overrides={"model.context": 128, "train.steps": 7})
    expected = {"model.context": 128, "train.steps": 7, "seed": 1}
    assert chosen_settings(replace(loaded, seed=1)) == chosen_settings(override(loaded, {"seed": 1})) == expected
    assert chosen_settings(replace(deepcopy(loaded), seed=1)) == expected
    assert chosen_settings(replace(Config(), seed=1)) == flatten(Config(seed=1))


def test_a_single_layer_of_format_1_keeps_ignoring_its_horizon(tmp_path):
    config = load_config(overrides={"model.layers": 1, "model.predictive.horizon": 3})
    for version, horizon in [(1, 1), (2, 3)]:
        (tmp_path / "config.yaml").write_text(dump_config(config, version))
        assert load_config(tmp_path / "config.yaml").model.predictive.horizon == horizon
        assert read_as_version(config, version).model.predictive.horizon == horizon


@pytest.mark.parametrize(
    ("settings", "lr"),
    [
        ({}, 0.012),
        ({"model.width": 48}, 0.012),
        ({"model.width": 384}, 0.006),
        ({"model.width": 384, "train.optimizer": "adamw"}, 0.003),
        ({"model.width": 384, "train.lr": 0.012}, 0.012),
    ],
)
def test_the_default_learning_rate_follows_the_width_however_that_is_set(settings, lr):
    assert load_config(overrides=settings).train.lr == lr
    assert override(load_config(overrides={"model.width": 768}), {"model.width": 96} | settings).train.lr == lr


def test_the_default_learning_rate_is_no_choice_of_the_users_after_they_replace_the_width():
    config = load_config()
    assert choices(replace(config, model=replace(config.model, width=384))).by_user == {"model.width"}


def test_an_older_format_keeps_its_default_learning_rate_and_the_users_own():
    assert read_as_version(load_config(overrides={"model.width": 768}), 2).train.lr == 0.006
    assert read_as_version(load_config(overrides={"train.lr": 0.012}), 2).train.lr == 0.012
