import pytest

from pcformer import load_config
from pcformer.training.optimizer import Schedule


def schedule(recipe=None, length=None, **train):
    return Schedule(load_config(recipe, {"train": {"steps": 110, "warmup": 10, "final_lr_ratio": 0.1} | train}), length)


@pytest.mark.parametrize(
    ("decay", "at_step_40", "final"),
    [("linear", 0.73, 0.1), ("cosine", 0.81450336, 0.1), ("inverse_sqrt", 0.5, 0.30151134), ("constant", 1, 1)],
)
def test_the_rate_warms_up_and_then_decays(decay, at_step_40, final):
    rates = [schedule(decay=decay).at(step).lr_factor for step in (0, 4, 9, 39, 109)]
    assert rates == pytest.approx([0.1, 0.5, 1, at_step_40, final])


def test_beta_decays_to_its_floor():
    assert [schedule().at(step).beta for step in (0, 100, 5000)] == pytest.approx([0.3, 0.3 * 0.999**100, 0.15])


def test_a_stage_restarts_beta_only_if_it_has_its_own():
    stages = [{"share": 0.2}, {"share": 0.3, "beta": 1.0}, {"share": 0.5, "teacher_forcing": 0.5}]
    settings = {"curriculum.stages": stages, "train.steps": 10, "objective": {"beta": 0, "gamma": 0.5, "floor": 0}}
    points = [Schedule(load_config(overrides=settings)).at(step) for step in range(7)]
    assert [point.beta for point in points] == [0, 0, 1, 0.5, 0.25, 0.125, 0.0625]
    assert [point.teacher_forcing for point in points] == [1, 1, 1, 1, 1, 0.5, 0.5]


def test_extra_steps_continue_the_last_stage_at_the_final_rate():
    extended, first = schedule("three-stage", length=110, steps=500), schedule("three-stage")
    assert [extended.at(step) for step in range(110)] == [first.at(step) for step in range(110)]
    assert extended.at(400) == pytest.approx((0.1, 0.1, 0))
