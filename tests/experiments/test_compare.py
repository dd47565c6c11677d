import math
import shutil

import pytest
from scipy import stats

from pcformer.config import load_config, override
from pcformer.errors import RunInterrupted, UserError
from pcformer.experiments import report
from pcformer.experiments.compare import Comparison, chosen_runs
from pcformer.experiments.sizes import ComparisonBySize
from pcformer.experiments.variants import read_variants
from pcformer.runs.folder import RunFolder

NOISE = {"predictive": [0.01, -0.01, 0.005, 0], "plain": [0, 0.01, -0.01, 0.02], "shift": [0, 0, 0.01, 0]}


def bowl(best_rates, gain=0.0):
    """Losses that are lowest at each kind's own best rate, and fall by 0.5 when the steps double."""

    def valid(config):
        kind, train = config.model.kind, config.train
        loss = 3 + 0.3 * math.log2(train.lr / best_rates.get(kind, 0.01)) ** 2 - 0.5 * math.log2(train.steps / 100)
        return {"loss": loss - gain * (kind == "predictive") + NOISE[kind][config.seed]}

    return valid


def verdict(results, key="differences"):
    return results[key][0]["verdict"]


def test_a_gain_at_one_shared_rate_vanishes_with_tuning(planted):
    planted.valid = bowl({"plain": 0.02})
    untuned = Comparison(planted.config(), rates=[1]).run()
    assert verdict(untuned) == "predictive is better (learning rates were not tuned)"
    tuned = Comparison(planted.config()).run()
    assert verdict(tuned) == "no clear difference"
    assert [row["lr"] for row in tuned["variants"]] == [0.01, 0.02]
    assert len(planted.trained) == len(set(planted.trained)) == 6 + 6 + 2


def test_the_interval_is_the_paired_one(planted):
    planted.valid = bowl({}, gain=0.1)
    [row] = Comparison(planted.config()).run()["differences"]
    low, high = stats.ttest_rel(NOISE["predictive"][:3], NOISE["plain"][:3]).confidence_interval()
    assert (row["low"], row["high"]) == pytest.approx((low - 0.1, high - 0.1))
    assert row["perplexity_ratio"]["high"] == pytest.approx(math.exp(high - 0.1))
    assert (row["verdict"], row["winner"]) == ("predictive is better", "predictive")


def test_more_seeds_rates_and_variants_train_only_what_is_new(planted):
    planted.valid = bowl({"plain": 0.04})
    first = Comparison(planted.config(), seeds=1, extend=0).run()
    assert (
        verdict(first)
        == "no verdict: one seed gives no interval (best learning rate at the edge of the grid for plain)"
    )
    assert any("for plain. Raise --extend" in warning for warning in first["warnings"])
    kinds = ["predictive", "plain", "shift"]
    results = Comparison(planted.config(), kinds, seeds=2, rates=[0.5, 1, 2, 4, 8]).run()
    assert len(planted.trained) == len(set(planted.trained)) == 3 * (5 + 1)
    pairs = [(row["variant"], row["baseline"]) for row in results["differences"]]
    assert pairs == [("predictive", "plain"), ("shift", "plain"), ("predictive", "shift")]
    assert [run.name for run in chosen_runs(planted.out)["plain"]] == [f"plain_lr0.04_steps100_seed{n}" for n in (0, 1)]


def test_the_test_split_is_reported_and_never_chooses(planted):
    planted.hashes["test"], planted.valid, planted.test = "c", bowl({}), bowl({"predictive": 0.04})
    results = Comparison(planted.config()).run()
    assert sorted(planted.tested) == sorted(run.name for runs in chosen_runs(planted.out).values() for run in runs)
    assert results["variants"][0]["lr"] == 0.01
    assert verdict(results, "test_differences") == "plain is better"
    Comparison(planted.config()).run()
    assert len(planted.tested) == 6
    planted.hashes["test"], planted.test = "changed", bowl({"plain": 0.04})
    assert verdict(Comparison(planted.config()).run(), "test_differences") == "predictive is better"


def test_higher_accuracy_wins_and_equal_differences_give_no_verdict(planted):
    def valid(config):
        gain = 0.1 * (config.model.kind == "predictive") + 0.01 * (config.train.lr == 0.02)
        return {"accuracy": 0.6 + 0.01 * config.seed + gain} | bowl({}, gain=0.2)(config)

    planted.valid = valid
    results = Comparison(planted.config({"task": "classification"})).run()
    assert [row["lr"] for row in results["variants"]] == [0.02, 0.02]
    assert [row["verdict"] for row in results["differences"]] == [
        "no verdict: every seed gave the very same difference",
        "predictive is better",
    ]


def test_a_difference_in_accuracy_stays_possible(planted):
    planted.valid = lambda config: {
        "loss": 1,
        "accuracy": 0.5 + (config.seed - 0.3) * (config.model.kind == "plain") / 3,
    }
    results = Comparison(planted.config({"task": "classification"}), seeds=2, rates=[1]).run()
    assert (results["differences"][0]["low"], results["differences"][0]["high"]) == (-1, 1)


def test_equal_time_trains_the_faster_variant_for_longer(planted):
    planted.valid = bowl({}, gain=0.2)
    planted.step_seconds = lambda config: 0.02 if config.model.kind == "predictive" else 0.01 + config.seed / 2e4
    results = Comparison(planted.config(), seeds=1, equal_time=True).run()
    assert [row["equal_time_steps"] for row in results["variants"]] == [100, 200]
    results = Comparison(planted.config(), equal_time=True).run()
    assert results["variants"][1]["equal_time_steps"] == 200
    assert results["equal_time_differences"][0]["mean"] == pytest.approx(0.3, abs=0.01)
    assert [verdict(results), verdict(results, "equal_time_differences")] == ["predictive is better", "plain is better"]


@pytest.mark.parametrize(("gain", "expected"), [(0.2, "no verdict: the reading is biased"), (0.9, "predictive is")])
def test_a_reading_of_the_curves_can_only_favour_the_slower_variant(planted, gain, expected):
    planted.valid = bowl({}, gain)
    planted.step_seconds = lambda config: 0.025 if config.model.kind == "predictive" else 0.01
    [row] = Comparison(planted.config()).run()["equal_time_differences"]
    assert row["mean"] == pytest.approx(0.6 - gain, abs=0.01)
    assert row["verdict"].startswith(expected)


def test_a_shared_device_rules_out_a_verdict_on_time_until_each_variant_is_timed_alone(planted):
    planted.valid, planted.step_seconds = bowl({}, gain=0.2), lambda config: 0.02
    Comparison(planted.config()).run()
    (chosen_runs(planted.out)["plain"][0] / "shared-device").touch()
    results = Comparison(planted.config()).run()
    assert verdict(results, "equal_time_differences").startswith("no verdict: jobs shared a device")
    assert verdict(results) == "predictive is better"

    planted.step_seconds = lambda config: 0.02 if config.model.kind == "predictive" else 0.01
    results = Comparison(planted.config(), equal_time=True).run()
    assert [name.split("_")[0] for name in planted.trained if "timing" in name] == ["predictive", "plain"] * 2
    assert [(row["seconds"], row["equal_time_steps"]) for row in results["variants"]] == [(2, 100), (1, 200)]
    assert verdict(results, "equal_time_differences") == "plain is better"
    assert not results["warnings"]


@pytest.mark.parametrize(("gain", "expected"), [(0.2, "no verdict: the reading is biased"), (0.9, "predictive is")])
def test_a_variant_that_got_more_time_cannot_win_at_equal_time(planted, gain, expected):
    planted.valid = bowl({}, gain)
    planted.step_seconds = lambda config: 0.01 if (config.model.kind, config.train.steps) == ("plain", 100) else 0.02
    found = verdict(Comparison(planted.config(), equal_time=True).run(), "equal_time_differences")
    assert found.startswith(expected)
    assert "at 2 s and 4 s" in found


def test_the_grid_grows_until_each_best_rate_is_bracketed_and_goes_on_after_a_signal(planted, capsys):
    def interrupted(config):
        if config.train.lr == 0.16:
            raise RunInterrupted("Stopped by SIGINT.")
        return valid(config)

    valid, planted.valid = bowl({"predictive": 0.005, "plain": 0.08}), interrupted
    with pytest.raises(RunInterrupted):
        Comparison(planted.config()).run()
    assert "The best learning rate of plain is at an edge, so 8 x train.lr is added." in capsys.readouterr().err
    planted.valid, planted.trained = valid, []
    results = Comparison(planted.config()).run()
    assert [row["rates"] for row in results["variants"]] == [[0.25, 0.5, 1, 2, 4], [0.5, 1, 2, 4, 8, 16]]
    assert [row["lr"] for row in results["variants"]] == [0.005, 0.08]
    assert [name for name in planted.trained if name.endswith("seed0")] == ["plain_lr0.16_steps100_seed0"]
    assert (verdict(results), results["warnings"]) == ("no clear difference", [])


def test_the_grid_grows_only_so_far_and_not_by_itself_in_a_released_folder(planted):
    planted.valid = bowl({"plain": 10})
    results = Comparison(planted.config(), seeds=1).run()
    assert results["variants"][1]["rates"] == [0.5, 1, 2, 4, 8, 16, 32]
    assert "best learning rate at the edge of the grid for plain" in verdict(results)
    shutil.rmtree(planted.out / "runs")
    (planted.out / "experiment.json").write_text('{"command": "compare"}')
    assert Comparison(planted.config(), seeds=1).run()["variants"][1]["rates"][-1] == 4
    assert Comparison(planted.config(), seeds=1, extend=1).run()["variants"][1]["rates"][-1] == 8


def test_when_every_rate_diverges_lower_ones_are_tried(planted):
    planted.valid = lambda config: None if config.train.lr > 0.003 else bowl({})(config)
    results = Comparison(planted.config()).run()
    assert [(row["lr"], row["edge"]) for row in results["variants"]] == [(0.0025, None)] * 2
    assert not results["failures"]


@pytest.mark.parametrize(
    ("steps", "train_tokens", "head_start", "expected"),
    [
        (200, 2000, 0, []),
        (199, 2000, 0, ["Runs saw only 19.9 tokens for each parameter"]),
        (200, 800, 0, ["Runs read the training data up to 2.5 times"]),
        (200, 2000, 0.4, ["The lead of predictive over plain is still shrinking: 0.402 in loss halfway, 0.202 at"]),
        (200, 2000, -0.2, []),
    ],
)
def test_runs_that_are_too_short_for_a_verdict_to_last_are_named(planted, steps, train_tokens, head_start, expected):
    planted.valid, planted.data = bowl({}, gain=0.2 + 0.011 / 3), {"train_tokens": train_tokens}
    planted.descent = lambda config: 1 - head_start * (config.model.kind == "predictive")
    results = Comparison(planted.config({"model.layers": 1, "train.steps": steps})).run()
    assert len(results["warnings"]) == len(expected)
    assert all(map(str.startswith, results["warnings"], expected))


def test_the_gain_is_drawn_against_tokens_and_against_size(planted, monkeypatch):
    drawn = {}
    monkeypatch.setattr(report, "lines", lambda series, title, **_: drawn.update({title: series}))
    monkeypatch.setattr(report.Page, "figures", lambda self, figures: list(figures))
    planted.valid = lambda config: bowl({}, gain=0.4 / config.model.layers)(config)
    sizes = {"large": {"model": {"layers": 4}}, "small": {"model.layers": 2}}
    results = ComparisonBySize(planted.config(), sizes).run()
    expected = [100 * (1 - math.exp(-gain + 0.005 / 3)) for gain in (0.2, 0.1)]
    [by_size], [by_tokens] = drawn["Gain by size, at equal steps"], drawn["Gain by tokens seen"]
    assert (by_size.x, list(by_size.y)) == (pytest.approx([0.0011, 0.0031]), pytest.approx(expected))
    assert (by_size.band[0] < by_size.y).all()
    assert (by_tokens.x[-1], by_tokens.y[-1]) == pytest.approx((0.001, expected[0]))
    assert results["warnings"] == [
        "The gain of predictive shrinks from small to large. It may vanish in larger models."
    ]

    planted.trained = []
    alone = Comparison(planted.config({"model.layers": 2, "out": planted.out / "small"})).run()
    assert [{"size": "small"} | row for row in alone["differences"]] == results["differences"][1:]
    assert not planted.trained


def test_the_plots_are_scaled_to_what_decides_and_name_the_rates_that_diverged(planted, monkeypatch):
    drawn, bowls = {}, bowl({"plain": 0.02}, gain=0.1)
    monkeypatch.setattr(report, "lines", lambda series, title, **axes: drawn.update({title: (series, axes)}))
    monkeypatch.setattr(report.Page, "figures", lambda self, figures: list(figures))
    planted.valid = lambda config: None if (config.model.kind, config.train.lr) == ("plain", 0.04) else bowls(config)
    planted.descent = lambda config: 1 + (config.model.kind == "plain")
    Comparison(planted.config(), seeds=1).run()
    series, axes = drawn["Tuning, on the first seed"]
    assert [line.label for line in series] == ["predictive", "plain (diverged at 0.04)"]
    assert axes["y_range"][0] < 2.91 < 3.3 < axes["y_range"][1] < series[0].y[-1]
    [gain], axes = drawn["Gain by tokens seen"]
    assert axes["y_range"][0] < 0 < gain.y[1] < axes["y_range"][1] < gain.y[0]


def test_sizes_that_were_compared_one_by_one_are_joined(planted):
    planted.valid, sizes = bowl({}), {"short": {"train.steps": 100}, "long": {"train.steps": 200}}
    for name, changes in sizes.items():
        Comparison(planted.config(changes | {"out": planted.out / name}), seeds=1, rates=[1]).run()
    (planted.out / "notes").mkdir()
    with pytest.raises(UserError, match="not empty"):
        ComparisonBySize(planted.config(), sizes, seeds=1, rates=[1]).run()
    (planted.out / "notes").rmdir()
    results = ComparisonBySize(planted.config(), sizes, seeds=1, rates=[1]).run()
    assert (len(planted.trained), len(results["differences"])) == (4, 2)
    assert results["warnings"][-1].startswith("short and long have the same number of parameters")


def test_runs_from_different_devices_are_timed_again_on_one(planted):
    planted.valid, planted.step_seconds = bowl({}, gain=0.2), lambda config: 0.04
    Comparison(planted.config(), ["predictive", "shift"]).run()
    planted.device, planted.step_seconds = "a faster one", lambda config: 0.01 * (1 + (config.model.kind != "plain"))
    assert "different devices" in verdict(Comparison(planted.config()).run(), "equal_time_differences")
    results = Comparison(planted.config(), equal_time=True).run()
    assert [row["equal_time_steps"] for row in results["variants"]] == [100, 200]
    assert verdict(results, "equal_time_differences") == "plain is better"


def test_more_tokens_in_a_step_and_larger_layers_beside_a_large_embedding_are_named(planted):
    planted.valid = bowl({}, gain=0.2)
    planted.parameters = lambda config: {"total": 10_000 + 10 * config.model.layers, "embedding": 10_000}
    results = Comparison(planted.config(), {"big": {"model.carry": 2, "model.layers": 4}, "plain": None}).run()
    assert verdict(results) == (
        "big is better (big has 33% more parameters outside the embedding; big saw 100% more tokens)"
    )


def test_failed_jobs_are_survived_and_retried_and_diverged_ones_are_not(planted):
    def flaky(config):
        if (config.model.kind, config.seed) == ("plain", 1):
            raise ZeroDivisionError("planted")
        return None if config.train.lr == 0.04 else bowl({})(config)

    planted.valid = flaky
    results = Comparison(planted.config()).run()
    assert results["failures"] == {"plain_lr0.01_steps100_seed1": "ZeroDivisionError: planted"}
    assert "only 2 of 3 seeds" in verdict(results)
    assert [len(runs) for runs in chosen_runs(planted.out).values()] == [2, 2]
    planted.valid, planted.trained = bowl({}), []
    assert not Comparison(planted.config()).run()["failures"]
    assert planted.trained == ["plain_lr0.01_steps100_seed1"]


def test_a_variant_that_always_diverges_is_a_failure(planted):
    planted.valid = lambda config: None if config.model.kind == "plain" else bowl({})(config)
    results = Comparison(planted.config(), equal_time=True).run()
    assert len(results["failures"]) == 3
    assert results["differences"] == results["equal_time_differences"] == []


def test_a_signal_ends_the_whole_comparison(planted):
    def interrupted(config):
        raise RunInterrupted("Stopped by SIGINT.")

    planted.valid = interrupted
    with pytest.raises(RunInterrupted):
        Comparison(planted.config()).run()
    assert len(planted.trained) == 1


def test_jobs_one_by_one_do_all_the_work(planted):
    planted.valid = bowl({"plain": 0.02})
    assert Comparison(planted.config()).job_table().rows == [["tuning", "0-7"], ["seeds", "8-13"]]
    with pytest.raises(UserError, match="needs the results of job 0"):
        Comparison(planted.config()).run_job(8)
    for index in range(14):
        Comparison(planted.config()).run_job(index)
    assert len(planted.trained) == 12
    assert verdict(Comparison(planted.config()).run()) == "no clear difference"
    assert len(planted.trained) == 12


def test_variants_from_a_file_and_what_makes_them_unequal(planted, tmp_path):
    text = "deep:\r\n  model: {layers: 6}\r\n  train.lr: 1e-3\r\n  train.steps: 200\r\nplain:\r\n"
    (tmp_path / "v.yaml").write_text(text, encoding="utf-8-sig")
    planted.valid = lambda config: bowl({})(config) | {"tokens": config.model.layers}
    results = Comparison(planted.config(), read_variants(str(tmp_path / "v.yaml")), rates=[3]).run()
    assert [row["lr"] for row in results["variants"]] == [0.003, 0.03]
    for words in "no verdict: their tokenizers differ", "deep has 100% more parameters", "unequal steps":
        assert words in verdict(results)


def test_each_learning_rule_gets_its_own_learning_rate_on_the_same_model(planted):
    def valid(config):
        is_pc = config.learning.rule == "pc"
        kinds.add(config.model.kind)
        return {"loss": bowl({"plain": 0.02 if is_pc else 0.01})(config)["loss"] + is_pc * (0.2 + config.seed / 100)}

    planted.valid, kinds = valid, set()
    results = Comparison(planted.config({"model.kind": "plain"}), ["backprop", "pc"]).run()
    assert [(row["variant"], row["lr"]) for row in results["variants"]] == [("backprop", 0.01), ("pc", 0.02)]
    assert (results["baseline"], verdict(results), kinds) == ("backprop", "backprop is better", {"plain"})


def test_schedules_shrink_with_the_runs_and_new_runs_keep_those_of_the_folder(planted):
    def warmups():
        return {RunFolder(run).read_config().train.warmup for run in (planted.out / "runs").iterdir()}

    usual = load_config().train
    Comparison(planted.config(), seeds=1, rates=[1]).run()
    assert warmups() == {round(usual.warmup * 100 / usual.steps)} != {usual.warmup}
    for run in map(RunFolder, (planted.out / "runs").iterdir()):  # As a release, which scaled nothing, left them.
        run.write_config(override(run.read_config(), {"train.warmup": usual.warmup}))
    Comparison(planted.config(), ["predictive", "plain", "shift"], seeds=2, rates=[1, 2], extend=0).run()
    assert (len(planted.trained), warmups()) == (9, {usual.warmup})


def test_a_file_of_the_users_is_not_replaced_and_their_folders_stay_off_the_page(planted, tmp_path):
    config = planted.config({"data.train": tmp_path / "patients" / "notes.txt"})
    Comparison(config, seeds=1, rates=[1]).run()
    page = (planted.out / "report.html").read_text()
    assert "notes.txt" in page
    assert str(tmp_path) not in page
    with pytest.raises(UserError, match="is an input"):
        Comparison(planted.config({"data.test": planted.out / "runs.csv"}), seeds=1, rates=[1]).run()


def test_runs_of_other_settings_or_data_are_not_reused(planted):
    Comparison(planted.config(), seeds=1, rates=[1]).run()
    with pytest.raises(UserError, match=r"objective.beta was 0.3 and is now 0.7"):
        Comparison(planted.config({"objective.beta": 0.7})).run()
    planted.hashes["train"] = "changed"
    with pytest.raises(UserError, match=r"data.train has changed"):
        Comparison(planted.config()).run()
    assert len(planted.trained) == 2
