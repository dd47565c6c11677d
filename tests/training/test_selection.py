import math

import pytest
import torch
from safetensors.torch import load_file

from pcformer.config import TrainConfig
from pcformer.tasks import task_class
from pcformer.training.checkpoints import Selection
from tests.training.runs import After, Run, never_satisfied


def select(rule, metric, values, **settings):
    """One validation every ten steps, whose only weight is the step."""
    config, selection = TrainConfig(select=rule, steps=10 * len(values), eval_every=10, **settings), Selection()
    for step, value in zip(range(10, config.steps + 1, 10), values, strict=True):
        weights = {"weight": torch.tensor(float(step)), "unmeasured": torch.tensor(math.inf)}
        selection.consider(
            config,
            {"step": step, f"valid/{metric}": value},
            weights,
            task_class("translation").judged_by | task_class("classification").judged_by,
        )
    assert selection.weights["unmeasured"] == math.inf
    return selection.steps, selection.weights["weight"].item()


@pytest.mark.parametrize(
    ("rule", "values", "step"),
    [
        ("loss", [3, 1, 1, 2], 20),
        ("bleu", [3, 1, 4, 2], 30),
        ("accuracy", [math.nan, 0.5, math.nan], 20),
        ("last", [1, 2, 3], 30),
    ],
)
def test_the_first_of_the_best_validations_is_kept(rule, values, step):
    assert select(rule, rule, values) == ([step], step)


@pytest.mark.parametrize(("span", "steps"), [(1, [50]), (3, [30, 40, 50]), (9, [10, 20, 30, 40, 50])])
def test_an_average_spans_the_last_validations(span, steps):
    assert select("average", "loss", [1] * 5, average_last=span) == (steps, pytest.approx(sum(steps) / len(steps)))


def test_an_average_of_format_2_grows_until_its_terms_can_replace_it():
    config, selection = TrainConfig(select="average", average_last=2), Selection({"w": torch.tensor(15.0)}, [10, 20])
    for step, steps in (30, [10, 20, 30]), (40, [30, 40]):
        selection.consider(config, {"step": step}, {"w": torch.tensor(float(step))}, {})
        assert (selection.steps, selection.weights["w"]) == (steps, sum(steps) / len(steps))


def test_an_early_stop_keeps_the_average(tmp_path):
    run = Run(tmp_path, {"train.select": "average", "train.average_last": 2, "train.eval_every": 1})
    assert run.fit({}, never_satisfied())["selected_steps"] == [2, 3]


def test_the_saved_model_is_the_mean_of_the_checkpoints_also_once_the_run_is_extended(tmp_path):
    run = Run(tmp_path, {"train.select": "average", "train.average_last": 3, "train.steps": 10})
    assert run.fit()["selected_steps"] == [6, 9, 10]
    assert run.fit({"train.steps": 11})["selected_steps"] == [9, 10, 11]
    states = [torch.load(run.checkpoint(step))["weights"] for step in (9, 10, 11)]
    for name, tensor in load_file(run.weights).items():
        if not name.endswith("reference"):
            torch.testing.assert_close(tensor, sum(state[name] for state in states) / 3)


def test_the_summary_measures_the_best_weights_and_not_the_last(tmp_path):
    run = Run(tmp_path)
    summary = run.fit({}, After(6, lambda module: module.model.decoder.norm.weight.data.mul_(-30)))
    best, last = run.column("valid/loss")
    assert (summary["selected_steps"], summary["valid"]["loss"]) == ([3], pytest.approx(best))
    assert last > best + 0.1
