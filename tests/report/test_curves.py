from statistics import fmean, stdev

import pytest
from safetensors.numpy import save_file

from pcformer.errors import UserError
from pcformer.report.curves import write_report
from pcformer.report.history import read_histories, seed_groups
from pcformer.report.run_figures import Curves

pytestmark = pytest.mark.filterwarnings("error")


def free_energy_figures(histories, against="steps"):
    return {chart.name: chart for chart in Curves(seed_groups(histories), against).of_free_energy()}


def rows_of(chart):
    return [row[: len(chart.columns)] for row in chart.rows()]


def test_a_finished_run(made_up_run, read_page, awkward):
    text, shown = awkward
    run = made_up_run(text, summary={"samples": [{"source": text, "translation": "eine Katze"}]})
    write_report([run], run.report)
    page = read_page(run.report)
    assert page.attributes("img", "alt") == [
        "Task loss",
        "Free energy",
        "Free energy by layer",
        "Prediction error by layer, at the last validation",
        "Free energy against validation loss",
        "Beta, the weight of free energy",
        "Teacher forcing",
        "Learning rate",
        "Gradient norm",
        "Tokens per second",
    ]
    for expected in "Final metrics", "4.041", "661,248", "eine Katze", shown, "objective.gamma":
        assert expected in page.text
    assert not page.attributes("p", "role")


def test_figures_hold_the_logged_values(made_up_run):
    run = made_up_run("run")
    validations = [row for row in run.metrics.read() if "valid/loss" in row]
    figures = dict(free_energy_figures(read_histories([run])))
    drawn = [line.get_xydata().tolist() for line in figures["free_energy"].axes[0].lines]
    for key in "valid/free_energy", "valid/mean_baseline", "valid/copy_baseline":
        assert [[row["step"], row[key]] for row in validations] in drawn
    points = figures["free_energy_against_loss"].axes[0].lines[0].get_xydata().tolist()
    assert points == [[row["valid/free_energy"], row["valid/loss"]] for row in validations]


def test_overlaid_runs_show_what_differs(made_up_run, read_page, tmp_path):
    twin = {"model.kind": "plain", "train.lr": 0.0123456}
    runs = [made_up_run("plain/seed-0", settings=twin, summary={"data_hashes": {"train": "other"}})]
    runs += [made_up_run("predictive/seed-0"), made_up_run("live/seed-0", finished=False)]
    write_report(runs, tmp_path / "all.html")
    page = read_page(tmp_path / "all.html")
    differences = page.text.partition("Settings that differ")[2].partition("live/seed-0 has not finished")[0]
    assert differences.split() == [
        *("name", "plain/seed-0", "predictive/seed-0", "live/seed-0"),
        *("model.kind", "plain", "predictive", "predictive"),
        *("train.lr", "0.0123456", "0.006", "0.006"),
    ]
    assert "may not be comparable" in page.text
    titles = page.attributes("img", "alt")
    assert "Free energy by layer: predictive/seed-0" in titles
    assert "Free energy by layer: plain/seed-0" not in titles


def test_names_are_as_short_as_tells_runs_apart(made_up_run):
    runs = [made_up_run(name, steps=0) for name in ("x/a", "y/b", "x/a")]
    assert [history.name for history in read_histories(runs)] == ["a", "b"]


def test_a_run_with_no_rows_yet(made_up_run, read_page):
    run = made_up_run("run", steps=0, finished=False)
    write_report([run], run.report)
    assert "logged 0 of 600 steps" in read_page(run.report).text


def test_a_diverged_run_is_drawn_saved_and_flagged(made_up_run, read_page, tmp_path):
    run = made_up_run("run", steps=0, finished=False)
    errors = {"valid/free_energy": 0.7, "valid/prediction_error": 0.9, "valid/mean_baseline": 0.8}
    run.metrics.append({"step": 1, "valid/accuracy": 0.5, "grad_norm": None} | errors)
    run.diverged.write_text("The weights became NaN or infinite at step 2.\n")
    write_report([run], run.report, tmp_path / "figures", "pdf")
    text = read_page(run.report).text
    assert "run diverged. The weights became NaN or infinite at step 2." in text
    assert "no better than predicting the mean: their prediction error of 0.9000 is 12.50% above its 0.8000." in text
    assert {path.name for path in (tmp_path / "figures").iterdir()} == {
        f"{name}.{suffix}" for name in ("accuracy", "free_energy") for suffix in ("pdf", "csv")
    }


def test_a_continued_run_shows_its_latest_figures_not_its_old_summary(made_up_run):
    run = made_up_run("run")
    run.metrics.append({"step": 300, "valid/loss": 3.5})
    assert read_histories([run])[0].validation()["loss"] == 3.5


@pytest.mark.parametrize(("tokens", "warned"), [(900, False), (700, True)])
def test_losses_under_different_tokenizers_are_flagged(made_up_run, read_page, tmp_path, tokens, warned):
    runs = [made_up_run(name, steps=0, summary={"valid": {"tokens": n}}) for name, n in (("a", 900), ("b", tokens))]
    write_report(runs, tmp_path / "both.html")
    assert ("may not be comparable" in read_page(tmp_path / "both.html").text) == warned


def test_with_precision_the_squared_error_is_drawn_beside_the_baselines(made_up_run):
    run = made_up_run("run", steps=0, settings={"model.predictive.precision": True})
    run.metrics.append({"step": 1, "valid/free_energy": -0.2, "valid/prediction_error": 0.9})
    lines = dict(free_energy_figures(read_histories([run])))["free_energy"].axes[0].lines
    assert [line.get_ydata().tolist() for line in lines] == [[-0.2], [0.9]]


def test_a_twins_report_shows_neither_free_energy_nor_its_weight(made_up_run, read_page):
    settings, valid = {"model.kind": "plain", "model.layers": 1}, {"loss": 4.0, "free_energy": None}
    run = made_up_run("run", steps=0, settings=settings, summary={"step": 1, "valid": valid})
    run.metrics.append({"step": 1, "beta": 0.3, "lr": 0.01})
    write_report([run], run.report)
    page = read_page(run.report)
    assert page.attributes("img", "alt") == ["Learning rate"]
    assert "Free energy" not in page.text
    assert "1 layer of width 96" in page.text


def test_seeds_share_a_line_and_a_band_against_any_axis(made_up_run, tmp_path):
    runs = {
        kind: [made_up_run(f"{kind}_seed{seed}", settings={"seed": seed, "model.kind": kind}) for seed in range(3)]
        for kind in ("predictive", "plain")
    }
    runs["plain"][0].metrics.append({"step": 300, "valid/loss": 1.0})  # Which the other seeds have not reached.
    groups = seed_groups(read_histories([*runs["predictive"], *runs["plain"]]))
    for against, key in ("steps", "step"), ("tokens", "tokens"), ("time", "train_seconds"):
        [_, chart] = Curves(groups, against).of_task()
        expected = []
        for kind, seeds in runs.items():
            for rows in zip(
                *([row for row in run.metrics.read() if "valid/loss" in row] for run in seeds), strict=False
            ):
                losses = [row["valid/loss"] for row in rows]
                ends = fmean(losses) - stdev(losses), fmean(losses) + stdev(losses)
                expected.append([kind, *map(pytest.approx, (fmean(row[key] for row in rows), fmean(losses), *ends))])
        assert rows_of(chart) == expected


def test_lines_are_named_by_what_sets_them_apart_or_by_the_user(made_up_run):
    settings = [{"seed": seed, "train.lr": rate} for rate in (0.1, 0.2) for seed in (0, 1)]
    runs = read_histories(
        [made_up_run(name, steps=0, settings=own) for name, own in zip("abcd", settings, strict=True)]
    )
    assert [group.name for group in seed_groups(runs)] == ["lr 0.1", "lr 0.2"]
    assert [group.name for group in seed_groups(runs, ["ours", "theirs"])] == ["ours", "theirs"]
    with pytest.raises(UserError, match="each of the 2 lines"):
        seed_groups(runs, ["ours"])


def test_each_layer_stands_beside_its_own_baselines_and_the_rank_is_drawn(made_up_run):
    run = made_up_run("run")
    values = {"prediction_error": [0.5, 0.6], "mean_baseline": [0.7, 0.8], "copy_baseline": [1.1, 1.2]}
    layers = {f"valid/{name}/layer_{n}": value for name in values for n, value in enumerate(values[name])}
    run.metrics.append({"step": 300, "valid/effective_rank": 31.5} | layers)
    figures = free_energy_figures(read_histories([run]))
    names = "predictor", "predicting the mean", "copying the last"
    expected = [
        [name, n, value] for name, own in zip(names, values.values(), strict=True) for n, value in enumerate(own)
    ]
    assert rows_of(figures["free_energy_by_depth"]) == expected
    assert {row[0] for row in rows_of(figures["free_energy_by_layer"])} > {f"{name}, all layers" for name in names[1:]}
    assert rows_of(figures["effective_rank"])[0][1:] == [300, 31.5]


@pytest.mark.parametrize(("error", "warning"), [(0.7212, "0.7212 is 0.21% below its 0.7227"), (0.7, None)])
def test_the_warning_gives_the_margin_in_the_tables_numbers(made_up_run, read_page, error, warning):
    run = made_up_run(
        "run", steps=0, summary={"step": 1, "valid": {"prediction_error": error, "mean_baseline": 0.7227}}
    )
    run.metrics.append({"step": 1, "valid/prediction_error": 0.73, "valid/mean_baseline": 0.72})  # On a sample.
    write_report([run], run.report)
    text = read_page(run.report).text
    assert "no better" not in text
    assert warning in text if warning else "barely better" not in text


def test_runs_of_different_layers_are_no_seeds_of_one_setting(made_up_run):
    runs = [made_up_run(f"seed{seed}", steps=0, settings={"seed": seed}) for seed in range(3)]
    for run, layer in zip(runs, ["mine:A", "mine:B", "A"], strict=True):
        save_file({}, run.weights, {"layer": layer})
    assert [len(group.runs) for group in seed_groups(read_histories(runs))] == [2, 1]
