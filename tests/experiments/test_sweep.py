import numpy as np
import pytest

from pcformer.config import load_config
from pcformer.errors import UserError
from pcformer.experiments.report import _heat_maps
from pcformer.experiments.sweep import Sweep, read_grid

BETA, ALPHA = "objective.beta", "model.predictive.alpha"


def valley(config):
    beta, alpha = config.objective.beta, config.model.predictive.alphas[0]
    return {"loss": 3 + abs(beta - 0.1) + (1 - alpha) + config.seed / 100, "prediction_error": 1 / (1 + beta)}


def test_the_best_cell_is_chosen_on_validation_data_and_written_out(planted):
    planted.valid, planted.hashes["test"] = valley, "c"
    grid = read_grid([f"{BETA}=0,1e-1,1", f"{ALPHA}=0.5,0.9,[0.7,0.99]"])
    results = Sweep(planted.config({"data.test": "test.txt"}), grid, seeds=2).run()
    assert results["best"]["settings"] == {BETA: 0.1, ALPHA: 0.9}
    assert results["best"]["mean"] == pytest.approx(3.105)
    assert planted.tested == results["best"]["runs"]
    assert results["warnings"] == [f"The best {ALPHA}, 0.9, is at the edge of the grid. Try values beyond it."]
    best = load_config(planted.out / "best.yaml")
    assert (best.objective.beta, best.model.predictive.alpha, best.out) == (0.1, 0.9, "runs/default")
    [across] = results["correlations"]
    pairs = [[run[name] for run in results["runs"]] for name in ("prediction_error", "loss")]
    assert across["mean"] == pytest.approx(np.corrcoef(pairs)[0, 1])


def test_a_wider_grid_reuses_its_cells_in_any_order(planted):
    Sweep(planted.config(), {BETA: [0, 1], ALPHA: [0.9]}).run()
    Sweep(planted.config(), {ALPHA: [0.5, 0.9], BETA: [1.0, 0.0]}).run()
    assert len(planted.trained) == 4


def test_a_cell_with_a_diverged_seed_cannot_win(planted):
    planted.valid = lambda config: None if (config.objective.beta, config.seed) == (0.1, 1) else valley(config)
    results = Sweep(planted.config(), {BETA: [0.1, 1]}, seeds=2).run()
    assert [(cell["settings"][BETA], cell["status"]) for cell in results["cells"]] == [
        (1, "finished"),
        (0.1, "diverged"),
    ]
    assert not results["failures"]


@pytest.mark.parametrize(("metric", "high"), [("accuracy", 1), ("loss", pytest.approx(0.5 + 12.706 * 0.2, abs=1e-3))])
def test_the_interval_of_a_cell_stays_possible(planted, metric, high):
    planted.valid = lambda config: dict.fromkeys(["loss", "accuracy"], 0.3 + 0.4 * config.seed)
    best = Sweep(planted.config({"task": "classification"}), {BETA: [0]}, seeds=2, metric=metric).run()["best"]
    assert (best["low"], best["high"]) == (0, high)


def test_a_grid_with_no_result_is_a_failure(planted):
    planted.valid = lambda config: None
    results = Sweep(planted.config(), {BETA: [0, 1]}).run()
    assert results["best"] is None
    assert results["failures"]


def test_a_square_of_the_heat_map_is_the_best_over_the_other_axes(planted):
    planted.valid = valley
    results = Sweep(planted.config(), {BETA: [0, 1], "train.clip": [1], ALPHA: [0.5, 0.9]}).run()
    by_clip, by_alpha = (figure.axes[0].collections[0].get_array().data for figure in _heat_maps(results))
    assert by_clip == pytest.approx(np.array([[3.2, 4.0]]))
    assert by_alpha == pytest.approx(np.array([[3.6, 4.4], [3.2, 4.0]]))


def test_the_best_cell_is_measured_on_the_test_split_of_the_built_in_corpus(planted):
    planted.hashes["test"] = "c"
    assert Sweep(planted.config(), {BETA: [0, 1]}).run()["best"]["test"] == {"loss": 3.0}


def test_a_result_on_an_earlier_test_split_is_not_reported(planted):
    planted.hashes["test"] = "c"
    assert Sweep(planted.config({"data.train": "a.txt", "data.test": "c.txt"}), {BETA: [0]}).run()["best"]["test"]
    del planted.hashes["test"]
    assert Sweep(planted.config({"data.train": "a.txt"}), {BETA: [0]}).run()["best"]["test"] == {}


def test_a_schedulers_logs_may_lie_in_the_folder(planted):
    planted.out.mkdir()
    for name in "slurm-7_0.out", ".DS_Store":
        (planted.out / name).touch()
    assert Sweep(planted.config(), {BETA: [0]}).run()["best"]


def test_cells_with_different_tokenizers_are_never_ranked_by_their_loss(planted):
    def valid(config):
        size = config.data.vocab_size
        return {"loss": size / 100, "tokens": 10**6 // size, "bits_per_byte": 1000 / size}

    planted.valid, planted.test, grid = valid, valid, {"data.vocab_size": [300, 600]}
    assert Sweep(planted.config(), grid).run()["best"]["settings"] == {"data.vocab_size": 600}
    with pytest.raises(UserError, match="losses cannot be ranked"):
        Sweep(planted.config(), grid, metric="loss").run()
