import numpy as np
import pytest
import torch
from scipy.stats import norm

from pcformer.config import CurriculumConfig
from pcformer.decoding.frames import PROMPT_FRAMES
from pcformer.errors import UserError
from pcformer.report.frame_surprise import show_frame_surprise
from pcformer.training.module import scheduled_sampling
from tests.frames.support import frames_of, random_task, sequence, world


@pytest.mark.parametrize(("kind", "context"), [("predictive", 7), ("plain", 8)])
def test_evaluation_and_surprise_equal_a_loop_over_frames(tmp_path, kind, context):
    arrays, lengths = world(sequences=3), [20, 5, 13]
    settings = {"model.kind": kind, "model.context": context, "data.frames.loss": "gaussian"}
    task = random_task(tmp_path, arrays | {"lengths": lengths}, settings)
    scales = {stream.name: stream.deviation for stream in task.codec.streams if stream.predicted}
    misses, changes, nats, errors = [], [], [], []
    for row, length in enumerate(lengths):
        frames, stream = frames_of(sequence(arrays, row))[:length], task.stream()
        forecasts = [stream.step(frame) for frame in frames]
        errors.append([forecast.error for forecast in forecasts])
        for (mean, deviation, _), last, true in zip(forecasts, frames, frames[1:], strict=False):
            misses.append(np.hstack([((true[name] - mean[name]) / scales[name]).ravel() for name in scales]))
            changes.append(np.hstack([((1.0 * true[name] - last[name]) / scales[name]).ravel() for name in scales]))
            densities = [norm.logpdf(true[name], mean[name], deviation[name]) + np.log(scales[name]) for name in scales]
            nats.append(-np.hstack([density.ravel() for density in densities]).mean())

    figures, squares = task.evaluate(split="test"), np.square(misses)
    expected = {
        "frames": 35,
        "loss": np.mean(nats),
        "mse": squares.mean(),
        "mse/image": squares[:, :6].mean(),
        "mse/position": squares[:, 6:].mean(),
        "last_frame_mse": np.square(changes).mean(),
        "last_frame_mse/position": np.square(changes)[:, 6:].mean(),
    }
    assert {name: figures[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert "mse/action" not in figures
    surprise = task.surprise(tmp_path / "train.npz", 0)
    np.testing.assert_allclose(surprise.mse, [np.nan, *squares[:19].mean(1)], rtol=1e-4)
    np.testing.assert_allclose(surprise.mse, errors[0], rtol=1e-4)
    np.testing.assert_allclose(surprise.surprisal[1:], nats[:19], rtol=1e-3)


def test_a_changed_frame_shows_in_every_curve_at_that_frame_and_not_before(tmp_path):
    task, recording = random_task(tmp_path, world()), sequence(world(), 0)
    before = task.surprise_of(recording)
    recording["position"][-1] += 100
    after = task.surprise_of(recording)
    for old, new in zip([before.mse, *before.errors], [after.mse, *after.errors], strict=True):
        assert np.flatnonzero(~np.isclose(old, new, equal_nan=True)).tolist() == [19]


def test_a_blank_batch_counts_for_nothing_and_padding_leaves_gradients_finite(tmp_path):
    task = random_task(tmp_path, world() | {"lengths": [20, 3, 4, 5, 6, 7]}, {"data.frames.loss": "gaussian"})
    batch = task.open_data()[0].step_batch(0).micro_batches[0]
    losses = task.model(batch.blank())
    assert task.model.target_count(batch.blank()) == losses.task == losses.energy.sums.sum() == 0
    (task.model(batch).task + losses.task).backward()
    assert task.model.embedding.weight.grad.isfinite().all()


def test_the_curriculum_feeds_back_predicted_streams_and_keeps_actions_true(tmp_path):
    task, recording = random_task(tmp_path, world()), sequence(world(time=6), 0)
    [batch] = task.open_data()[0].sliding_windows([recording])
    mixed = scheduled_sampling(task.model, batch, torch.tensor(0.0), CurriculumConfig(passes=4))
    stream, own = task.stream(), {}
    for position, frame in enumerate(frames_of(recording)[:-1]):
        expected = task.codec.encode({name: value[None] for name, value in (frame | own).items()})
        np.testing.assert_allclose(mixed.inputs[:, position], expected, atol=1e-4)
        own = stream.step(frame | own).mean


@pytest.mark.parametrize("every", [1, 3, None])
def test_a_rollout_equals_a_loop_that_feeds_the_model_its_own_frames(tmp_path, every):
    arrays, lengths = world(sequences=3, time=PROMPT_FRAMES + 8), [PROMPT_FRAMES + 8, PROMPT_FRAMES + 3, 4]
    task = random_task(tmp_path, arrays | {"lengths": lengths}, {"model.context": 10})
    errors, held = np.full((2, 2, 8), np.nan)
    for row in 0, 1:
        frames, stream = frames_of(sequence(arrays, row))[: lengths[row]], task.stream()
        truth, last = task.codec.encode(sequence(arrays, row))[:, :8], PROMPT_FRAMES - 1
        own = [stream.step(frame) for frame in frames[:PROMPT_FRAMES]][-1].mean
        for place, now in enumerate(range(PROMPT_FRAMES, lengths[row])):
            guess = task.codec.encode({name: value[None] for name, value in (frames[now] | own).items()})[0, :8]
            errors[row, place], held[row, place] = np.square([guess - truth[now], truth[last] - truth[now]]).mean(1)
            last = now if every and (place + 1) % every == 0 else last
            own = stream.step(frames[now] if last == now else frames[now] | own).mean
    records = task.rollout(split="test", inject_every=[every])
    assert [(row["position"], row["frames"]) for row in records] == [(n, 2 if n <= 3 else 1) for n in range(1, 9)]
    np.testing.assert_allclose([row["mse"] for row in records], np.nanmean(errors, 0), rtol=1e-3)
    np.testing.assert_allclose([row["last_frame_mse"] for row in records], np.nanmean(held, 0), rtol=1e-4)


def test_a_faulty_frame_is_refused_and_leaves_the_stream_usable(tmp_path):
    task, (first, second, *_) = random_task(tmp_path, world()), frames_of(sequence(world(), 0))
    clean, tried = task.stream(), task.stream()
    clean.step(first), tried.step(first)
    for frame in second["position"], second | {"action": [1.0]}, second | {"action": [1.0, np.nan]}:
        with pytest.raises(UserError, match="action"):
            tried.step(frame)
    assert tried.step(second).error == clean.step(second).error


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("position", lambda frames: frames[:, :1], r"position \(20, 1\).* position \(2,\)"),
        ("action", lambda frames: frames[1:], r"action \(19, 2\)"),
        ("image", lambda frames: frames[None], r"image \(1, 20, 2, 3\)"),
        ("position", lambda frames: np.where(np.arange(20)[:, None] == 7, np.nan, frames), "infinite at frame 7"),
        ("action", lambda frames: frames.astype(str), "real numbers"),
    ],
)
def test_a_faulty_sequence_in_memory_is_refused(tmp_path, name, change, message):
    task, recording = random_task(tmp_path, world()), sequence(world(), 0)
    with pytest.raises(UserError, match=message):
        task.surprise_of(recording | {name: change(recording[name])})


def test_a_sequence_in_memory_may_be_a_bare_list_or_have_other_arrays(tmp_path):
    frames = world()["position"]
    task = random_task(tmp_path, {"x": frames})
    for given in frames[0].tolist(), {"fps": 30, "x": frames[0]}:
        np.testing.assert_array_equal(task.surprise_of(given).mse, task.surprise(tmp_path / "train.npz", 0).mse)


def test_a_layer_has_no_error_before_its_horizon(tmp_path, capsys):
    task = random_task(tmp_path, world(), {"model.predictive.horizon": 3})
    surprise = task.surprise_of(sequence(world(), 0))
    assert [np.flatnonzero(np.isnan(layer)).tolist() for layer in surprise.errors] == [[0], [0, 1, 2]]
    assert surprise.as_json(layer=1)["error_peaks"][0] == np.nanargmax(surprise.errors[1])
    show_frame_surprise(task.surprise_of(sequence(world(time=2), 0)))
    assert "nan" not in capsys.readouterr().out
