import numpy as np
import pytest

from pcformer.report.curves import curves_page, write_report
from pcformer.report.history import read_histories
from pcformer.report.inference import regime
from pcformer.report.plots import View

pytestmark = pytest.mark.filterwarnings("error")

# As [layer][iteration]. Each iteration takes the error one layer further down.
SPREAD = [[0, 0, 0, 1e-9], [0, 0, 1e-6, 2e-6], [0, 1e-3, 1e-3, 1e-3]]


@pytest.fixture
def run(made_up_run):
    run = made_up_run("run", steps=0, finished=False)
    for step in 1, 2:
        row = {"step": step, "train/energy_before": 4.0, "train/energy_after": 3.0, "train/energy/layer_0": 1e-9}
        row |= {"train/nudge": (-0.1) ** step, "train/strength": 0.03, "train/diverged": 2}
        row |= {f"valid/energy/iteration_{k}": step * energy for k, energy in enumerate([4, 3, 2, 2])}
        row |= {f"valid/error_energy/iteration_{k}/layer_{n}": step * e for (n, k), e in np.ndenumerate(SPREAD)}
        run.metrics.append(row | {"valid/gradient_cosine": 0.999})
    return run


def test_the_page_has_every_figure_of_inference_and_counts_divergences(run, read_page):
    write_report([run], run.report)
    page = read_page(run.report)
    assert page.attributes("img", "alt") == [
        "Inference energy by iteration",
        "Spread of the error, at step 2",
        "Inference energy",
        "Inference energy by layer",
        "Change of the energy in each inference",
        "Nudge, without its sign",
        "Measured strength",
        "Cosine with backprop's gradient",
    ]
    assert "diverged 2 times in 2 steps" in page.text
    assert "is in the regime where predictive coding equals backprop" in page.text
    assert "iteration_" not in page.text


def test_the_figures_hold_the_logged_inference(run):
    view = View(only=["inference_by_iteration", "error_spread", "inference_energy_change"])
    settling, spread, change = curves_page([run], view=view).charts
    assert [row[2] for row in change.rows()] == [-25, -25]
    assert [row[2] for row in settling.rows() if row[0] == "step 2"] == [0, -25, -50, -50]
    cells = spread.axes[0].collections[0].get_array()
    assert cells.filled(0).tolist() == (2 * np.array(SPREAD)).tolist()
    assert cells.mask.tolist() == (np.array(SPREAD) == 0).tolist()
    assert [label.get_text() for label in spread.axes[0].get_yticklabels()] == ["embedding", "block 1", "block 2"]


@pytest.mark.parametrize(
    ("cosines", "words"),
    [
        ([0.5, 0.99], ["run is in the regime", "is 0.9900", "below 0.99 at 1 of 2 validations"]),
        ([1.0, 0.98999], ["run is outside the regime", "is 0.9899"]),
        ([1.0, None], ["not finite at step 1"]),
    ],
)
def test_the_regime_is_said_in_words(made_up_run, cosines, words):
    run = made_up_run("run", steps=0)
    for step, cosine in enumerate(cosines):
        run.metrics.append({"step": step, "valid/gradient_cosine": cosine})
    said = regime(*read_histories([run]))
    assert [word for word in words if word not in said] == []
