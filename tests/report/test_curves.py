from stat import S_IMODE
from statistics import fmean, stdev

import pytest
from safetensors.numpy import save_file

from pcformer.errors import UserError
from pcformer.report.curves import curves_page, write_report
from pcformer.report.history import read_histories, seed_groups
from pcformer.report.plots import View
from pcformer.report.style import PALETTE
from pcformer.runs.files import write_json

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def _render_only_two_pages(request, monkeypatch):
    """Rendering takes most of a page's time. The other tests read its text, or the charts themselves."""
    if request.node.name not in ("test_a_finished_run", "test_a_diverged_run_is_drawn_saved_and_flagged"):
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


def figure(name, *runs, view=None, **options):
    [chart] = curves_page(runs, view=View(only=[name], **view or {}), **options).charts
    return chart


def rows_of(chart):
    return list(chart.rows())


def legend_of(chart):
    return [text.get_text() for text in chart.legends[0].texts]


def by_layer(**values):
    return {f"valid/{name}/layer_{n}": value for name in values for n, value in enumerate(values[name])}


def test_a_finished_run(made_up_run, read_page, awkward):
    text, shown = awkward
    run = made_up_run(text, summary={"samples": [{"source": text, "translation": "eine Katze"}]})
    write_report([run], run.report)
    page = read_page(run.report)
    assert page.attributes("img", "alt") == [
        "Task loss",
        "Free energy",
        "Variance explained by layer",
        "Free energy by layer",
        "Prediction error by layer, at the last validation",
        "Free energy against validation loss",
        "Beta, the weight of free energy",
        "Learning rate",
        "Gradient norm",
        "Tokens per second",
    ]
    for expected in "Final metrics", "4.041", "661,248", "eine Katze", shown, "objective.gamma":
        assert expected in page.text
    assert not page.attributes("p", "role")


@pytest.mark.parametrize("samples", [[], [{"text": "a diagnosis"}]])
def test_a_page_is_private_if_it_quotes_the_users_data(made_up_run, samples):
    run = made_up_run("run", steps=0, summary={"samples": samples})
    write_report([run], run.report)
    assert S_IMODE(run.report.stat().st_mode) == (0o600 if samples else S_IMODE(run.config.stat().st_mode))


@pytest.mark.parametrize(("steps", "smoothed"), [(490, False), (500, True)])
def test_the_page_speaks_of_moving_averages_only_if_it_has_one(made_up_run, steps, smoothed):
    page = curves_page([made_up_run("run", steps=steps)], view=View(only=["loss"]))
    assert ("moving averages" in page.html()) == smoothed == (len(page.charts[0].axes[0].lines) == 3)


def test_a_squared_error_has_its_baseline_and_a_log_axis(made_up_run):
    run = made_up_run("run", steps=0, finished=False, settings={"task": "frames"})
    for step, error in enumerate([0.2, 1e-3, 1e-5]):
        run.metrics.append({"step": step, "valid/loss": error, "valid/mse": error, "valid/last_frame_mse": 0.2})
    loss, mse = curves_page([run], view=View(only=["loss", "mse"])).charts
    assert loss.axes[0].get_yscale() == mse.axes[0].get_yscale() == "log"
    assert legend_of(mse) == ["model", "repeating the last frame"]
    assert figure("loss", made_up_run("text")).axes[0].get_yscale() == "linear"


def test_teacher_forcing_is_drawn_once_it_is_below_one(made_up_run):
    run = made_up_run("run", steps=10)
    run.metrics.append({"step": 20, "teacher_forcing": 0.9})
    assert [row[2] for row in rows_of(figure("teacher_forcing", run))] == [1, 0.9]


def test_figures_hold_the_logged_values(made_up_run):
    run = made_up_run("run")
    validations = [row for row in run.metrics.read() if "valid/loss" in row]
    drawn = [line.get_xydata().tolist() for line in figure("free_energy", run).axes[0].lines]
    for key in "valid/free_energy", "valid/mean_baseline", "valid/copy_baseline":
        assert [[row["step"], row[key]] for row in validations] in drawn
    points = figure("free_energy_against_loss", run).axes[0].lines[0].get_xydata().tolist()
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
        *("train.lr", "0.0123456", "0.012", "0.012"),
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
    assert "no better than predicting the mean: their prediction error of 0.9000" in text
    assert "0.9000 is 12.50% above the baseline's 0.8000." in text
    assert {path.name for path in (tmp_path / "figures").glob("[!.]*")} == {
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
    lines = figure("free_energy", run).axes[0].lines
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
    for against, key in ("steps", "step"), ("tokens", "tokens"), ("time", "train_seconds"):
        chart = figure("valid_loss", *runs["predictive"], *runs["plain"], against=against)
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


@pytest.fixture
def layered(made_up_run):
    """Layer 0 beats its own baseline, but not that of all layers. In layer 1, copying is the better baseline."""
    run = made_up_run("run", steps=0)
    training = {"train/free_energy": 0.6, "train/free_energy/layer_0": 0.9, "train/free_energy/layer_1": 0.3}
    layers = by_layer(prediction_error=[0.9, 0.3], mean_baseline=[1.0, 0.6], copy_baseline=[2.6, 0.4])
    overall = {"valid/free_energy": 0.6, "valid/mean_baseline": 0.8, "valid/copy_baseline": 1.5}
    run.metrics.append({"step": 0, "valid/free_energy": 0.7})
    run.metrics.append({"step": 300, "tokens": 99, "valid/effective_rank": 31.5} | training | layers | overall)
    return run


def test_each_layer_has_its_own_baseline_in_its_own_colour(layered):
    chart = figure("free_energy_by_layer", layered)
    assert rows_of(chart)[2:] == [["baseline of layer 0", 300, 1], ["baseline of layer 1", 300, 0.4]]
    colours = {line.get_ydata()[0]: line.get_color() for line in chart.axes[0].lines}
    assert colours[0.9] == colours[1] != colours[0.3] == colours[0.4]
    assert legend_of(chart) == ["layer 0", "layer 1", "each layer's own baseline"]


def test_variance_explained_is_one_less_the_error_over_the_variance(layered):
    rows = rows_of(figure("variance_explained", layered))
    assert rows[:2] == [["layer 0", 300, pytest.approx(0.1)], ["layer 1", 300, 0.5]]


def test_the_last_validation_is_drawn_by_depth_and_the_rank_by_step(layered):
    values = [row[2] for row in rows_of(figure("free_energy_by_depth", layered))]
    assert values == [0.9, 0.3, 1, 0.6, 2.6, 0.4]
    assert rows_of(figure("effective_rank", layered))[0][1:] == [300, 31.5]


def test_the_worse_baseline_leaves_the_axis_alone_and_the_legend_gives_its_value(layered):
    chart = figure("free_energy", layered)
    low, high = chart.axes[0].get_ylim()
    assert 0.55 < low < 0.6 < 0.8 < high < 0.85
    assert legend_of(chart)[-1] == "copying the last (off the axis, near 1.5)"


def test_the_validation_before_training_stands_at_no_tokens(layered):
    assert ["validation", 0, 0.7] in rows_of(figure("free_energy", layered, against="tokens"))


def test_the_outputs_error_is_not_called_a_layers(made_up_run, read_page):
    run = made_up_run("run", steps=0, finished=False, settings={"model.predictive.place": "output"})
    row = {"step": 1, "train/free_energy": 0.5, "train/free_energy/layer_0": 0.5}
    run.metrics.append(row | by_layer(free_energy=[0.5], prediction_error=[0.5], mean_baseline=[0.8]))
    assert legend_of(figure("variance_explained", run))[0] == "output"
    write_report([run], run.report)
    text = read_page(run.report).text
    assert "free_energy/output" in text
    assert "layer_0" not in text
    assert "by layer" not in text


def test_a_run_has_one_name_and_one_colour_in_figures_and_tables(made_up_run, read_page, tmp_path):
    runs = [made_up_run("a", settings={"model.kind": "plain"}), made_up_run("b")]
    for name in "valid_loss", "free_energy", "beta":  # Only the second run has the last two.
        chart = figure(name, *runs, labels=["twin", "ours"])
        assert dict(zip(legend_of(chart), chart.legends[0].get_lines(), strict=True))["ours"].get_color() == PALETTE[1]
    write_report(runs, tmp_path / "both.html", labels=["twin", "ours"], view=View(only=["lr"]))
    html = (tmp_path / "both.html").read_text()
    assert html.count(f'background:{PALETTE[1]}"></span>ours<') == html.count(">ours<") == 5
    assert html.count(">b<") == 1  # The folder.


def test_a_view_chooses_series_ranges_and_size(layered, made_up_run):
    view = {"series": ["layer 1"], "y_range": [0.1, 0.5], "size": [5, 4]}
    chart = figure("free_energy_by_layer", layered, view=view)
    assert [row[0] for row in rows_of(chart)] == ["layer 1", "baseline of layer 1"]
    assert (chart.axes[0].get_ylim(), chart.get_size_inches().tolist()) == ((0.1, 0.5), [5, 4])
    view = View(metrics=["tokens"], x_range=[100, 150])
    [chart] = curves_page([made_up_run("other")], view=view).charts
    assert chart.axes[0].get_xlim() == (100, 150)
    assert chart.axes[0].get_ylim() == pytest.approx((2048 * 97.5, 2048 * 152.5))


@pytest.mark.parametrize(
    ("view", "message"),
    [
        ({"only": ["free_enrgy"]}, "no figure free_enrgy. Did you mean free_energy?"),
        ({"metrics": ["valid/free"]}, "have not logged valid/free."),
        ({"series": ["layer 7"]}, "no line layer 7"),
        ({"y_range": [0, 1]}, "single figure"),
        ({"x_range": [5, 5]}, "a low and a high"),
        ({"x_range": [0, float("inf")]}, "a low and a high"),
        ({"size": [300, 200]}, "in inches"),
    ],
)
def test_a_view_that_cannot_be_drawn_is_refused(layered, view, message):
    with pytest.raises(UserError, match=message):
        curves_page([layered], view=View(**view))


@pytest.mark.parametrize(("error", "warning"), [(0.7212, "0.7212 is 0.21% below the baseline's 0.7227"), (0.7, None)])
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


@pytest.mark.parametrize(
    ("file", "before", "after"),
    [
        ("summary", {"data_hashes": {"train": "a"}}, {"data_hashes": {"train": "b"}}),
        ("fingerprints", {"data": {"train": "a", "valid": "a"}}, {"data": {"train": "a", "valid": "b"}}),
        ("fingerprints", {"layer": "a"}, {"layer": "b"}),
        ("origin", {"fingerprint": "a"}, {"fingerprint": "b"}),
    ],
)
def test_runs_on_edited_data_code_or_weights_are_not_averaged(made_up_run, file, before, after):
    runs = [made_up_run(f"seed{seed}", steps=0, finished=False, settings={"seed": seed}) for seed in range(4)]
    for run, record in zip(runs[1:], [before, after, before], strict=True):  # The first has recorded nothing.
        write_json(getattr(run, file), record)
    assert [[run.seed for run in group.runs] for group in seed_groups(read_histories(runs))] == [[0, 1, 3], [2]]
