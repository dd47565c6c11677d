import json
import re

import numpy as np
import pytest
from safetensors.torch import load_file
from scipy.io import wavfile

import pcformer
from pcformer.cli.main import main
from pcformer.report.frame_surprise import FrameSurprise, _figures, peaks, show_frame_surprise
from tests.frames.support import random_task, settings_for, world
from tests.support import flags

TRAINING = {"train.steps": 80, "train.lr": 0.02, "train.eval_every": 80, "train.checkpoint_every": 80}


def fit(folder, overrides):
    settings = settings_for(folder, world(sequences=60), {"data.frames.ignored": "image"} | overrides)
    return pcformer.fit(pcformer.load_config("frames", settings))


def printed(capsys, *arguments):
    main([str(argument) for argument in arguments])
    return capsys.readouterr().out


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frames")
    fit(folder, TRAINING)
    changed = world(time=40, seed=1)
    changed["position"][2, 25:] = changed["position"][3, 25:] + [5, 250]
    np.savez(folder / "changed.npz", **changed)
    return folder / "run"


def test_the_model_uses_the_actions(run, capsys):
    figures = json.loads(printed(capsys, "evaluate", run, "--json", "--rollout", "--inject_every", "2,never"))
    # Without the action, at least 1 - 0.7^2 of the variance is unexplained.
    assert figures["mse"] < 0.05 < 0.4 < figures["last_frame_mse"]
    assert figures["loss"] == pytest.approx(figures["mse"])
    assert {row["inject_every"] for row in figures["rollout"]} == {2, None}


def test_surprise_peaks_at_a_splice_in_an_exported_model(run, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("pcformer.report.surprise.save_figures", lambda *_: None)  # The PDFs beside the page.
    pcformer.export(run, tmp_path / "copy")
    command = "surprise", tmp_path / "copy", "--input", run.parent / "changed.npz", "--sequence", 2
    figures = json.loads(printed(capsys, *command, "--json", "--out", tmp_path / "plot.png"))
    assert (figures["peaks"][0], figures["mse"][0], len(figures["errors"][0])) == (25, None, 40)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    shown = printed(capsys, *command, "--depth", 0, "--out", tmp_path / "page.html")
    assert re.findall(r"--\n +(\d+) ", shown) == ["25", str(1 + np.argmax(figures["errors"][0][1:]))]
    assert figures["error_peaks"][0] == 1 + np.sum([layer[1:] for layer in figures["errors"]], 0).argmax()
    assert "Prediction error in layer 0" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--sequence", 6], "from 0 to 5"),
        (["--depth", 2], "from 0 to 1"),
        (["--out", "plot.txt"], ".png"),
    ],
)
def test_mistakes_in_surprise_exit_with_2(run, capsys, options, message):
    with pytest.raises(SystemExit, match="2"):
        printed(capsys, "surprise", run, "--input", run.parent / "changed.npz", *options)
    assert message in capsys.readouterr().err


def test_micro_batches_and_the_curriculum_train_the_same_model(tmp_path):
    settings = {"train.batch_tokens": 32, "train.optimizer": "adamw", "curriculum.stages": [{"teacher_forcing": 0.0}]}
    fit(tmp_path, settings)
    fit(tmp_path, settings | {"train.accumulation": 3, "out": tmp_path / "split"})
    whole, split = (load_file(tmp_path / name / "model.safetensors") for name in ("run", "split"))
    assert whole["head.weight"].any()
    for name in whole:
        np.testing.assert_allclose(split[name], whole[name], atol=1e-4)


def test_sound_is_timed_in_seconds_and_keeps_its_sample_rate(tmp_path, capsys):
    rng = np.random.default_rng(0)
    sound = rng.normal(0, 0.01, 16000)
    wavfile.write(tmp_path / "train.wav", 16000, sound)
    settings = settings_for(tmp_path, {}, {"data.train": tmp_path / "train.wav", "data.frames.loss": "gaussian"})
    printed(capsys, "fit", *flags(settings))
    sound[8000:8400] = rng.normal(0, 0.5, 400)
    wavfile.write(tmp_path / "burst.wav", 16000, sound)
    wavfile.write(tmp_path / "slow.wav", 8000, sound)
    task = pcformer.load(tmp_path / "run")
    surprise = task.surprise(tmp_path / "burst.wav")
    assert peaks(surprise.surprisal)[0] * surprise.frame_seconds == pytest.approx(0.5, abs=0.035)
    with pytest.raises(pcformer.UserError, match="8000 Hz, but the training data has 16000"):
        task.evaluate(tmp_path / "slow.wav")


@pytest.mark.parametrize("loss", ["squared", "gaussian"])
def test_surprise_on_sound_advises_the_gaussian_loss(tmp_path, capsys, loss):
    wavfile.write(path := tmp_path / "train.wav", 16000, np.random.default_rng(0).normal(0, 0.01, 4000))
    random_task(tmp_path, {}, {"data.train": path, "data.frames.loss": loss}).surprise(path)
    assert ("--data.frames.loss gaussian" in capsys.readouterr().err) == (loss == "squared")


def test_the_terminal_plot_keeps_a_lone_peak_in_a_long_sequence(capsys):
    curve = [np.nan] + [0.0] * 6400
    curve[3250], curve[3251], curve[90] = 8.0, 7.0, 1.0
    surprise = FrameSurprise(curve, curve, {"x": curve}, [])
    show_frame_surprise(surprise)
    assert capsys.readouterr().out.splitlines()[1] == f"    8.000 |{' ' * 32}█"
    assert peaks(curve)[:2] == [3250, 90]


def test_a_poor_baseline_does_not_flatten_the_models_error():
    small, large = [np.nan, 1e-4, 3e-4], [np.nan, 0.5, 0.7]
    [chart] = _figures(FrameSurprise(small, large, {"x": small}, []), layer=None)
    assert chart.axes[0].get_ylim()[1] < 1e-3
    assert chart.legends[0].texts[0].get_text() == "repeating the last frame (off the axis, near 0.6)"
