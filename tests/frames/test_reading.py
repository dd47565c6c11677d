import pickle
import wave

import numpy as np
import pytest
from scipy import signal
from scipy.io import wavfile

from pcformer.config import load_config
from pcformer.config.data import FramesConfig
from pcformer.data.frames import FrameCodec, FramesData
from pcformer.data.readers import recordings
from pcformer.data.readers.recordings import POWER_FLOOR, Layout, log_mel, read_recordings, read_wav
from pcformer.errors import UserError
from tests.frames.support import data_for, world

X = np.arange(60.0).reshape(3, 5, 4)
TONE = 0.5 * np.sin(2 * np.pi * 1000 * np.arange(4000) / 16000)


def read(*files, layout=None, **settings):
    return read_recordings(files, FramesConfig(**settings), layout)[0]


def with_value(value):
    changed = X.copy()
    changed[1, 3, 2] = value
    return changed


@pytest.mark.parametrize("array", [X.astype(">f4"), np.asfortranarray(X), X.astype(np.uint8), X.astype(np.float16)])
@pytest.mark.parametrize("mapped", [False, True])
def test_any_number_type_and_byte_order_gives_the_same_frames(tmp_path, monkeypatch, array, mapped):
    monkeypatch.setattr(recordings, "_MAPPED_FROM_BYTES", 0 if mapped else 2**30)
    monkeypatch.setattr(recordings, "_VALUES_AT_ONCE", 8)
    with (tmp_path / "X.NPY").open("wb") as file:
        np.save(file, array)
    found, layout = read_recordings([tmp_path / "X.NPY"], FramesConfig())
    encoded = np.stack([FrameCodec.fit(found, layout, []).encode(each) for each in found])
    np.testing.assert_allclose(encoded, (X - X.mean((0, 1))) / X.std((0, 1)), atol=1e-6)


def test_lengths_cut_the_padding_off_whatever_it_holds(tmp_path):
    np.savez(tmp_path / "x.npz", x=with_value(np.nan), reward=X[..., 0], lengths=[5, 3, 2])
    found = read(tmp_path / "x.npz")
    assert [each["x"].tolist() for each in found] == [X[0].tolist(), X[1, :3].tolist(), X[2, :2].tolist()]
    assert found[1]["reward"].tolist() == [20, 24, 28]


def test_a_model_that_knows_its_frames_takes_one_bare_sequence(tmp_path):
    np.save(tmp_path / "one.npy", X[0])
    [found] = read(tmp_path / "one.npy", layout=Layout({"sensor": (4,)}))
    np.testing.assert_array_equal(found["sensor"], X[0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"x": with_value(np.nan)}, "sequence 1: x is NaN or infinite at frame 3"),
        ({"x": with_value(-np.inf)}, "NaN or infinite at frame 3"),
        ({"x": with_value(1e300)}, "NaN or infinite at frame 3"),
        ({"x": X, "action": X[:, 1:]}, r"x \(3, 5, 4\), action \(3, 4, 4\), but all streams need the same"),
        ({"x": X, "fps": 30}, "data.frames.ignored"),
        ({"x": X[0]}, r"Save x\[None\]"),
        ({"x": X[0, 0]}, "leading shape"),
        ({"x": X[:, :1]}, "needs 2 frames and has 1"),
        ({"x": X[:0]}, "empty"),
        ({}, "no stream"),
        ({"x": X.astype(complex)}, "real numbers"),
        ({"x": X.astype(str)}, "real numbers"),
        ({"x": np.array([X[0], X[1, :2]], dtype=object)}, "pickled"),
        ({"x": X, "lengths": [5, 6, 2]}, "at most 5"),
        ({"x": X, "lengths": [5, 2.5, 2]}, "whole number"),
        ({"x": X, "lengths": [5, 2]}, "each of 3"),
        ({"x": np.zeros((1, 2, 257, 256), bool)}, "over 65,536"),
    ],
)
def test_faulty_arrays_are_named(tmp_path, content, message):
    np.savez(tmp_path / "x.npz", **content)
    with pytest.raises(UserError, match=message):
        read(tmp_path / "x.npz")


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_pickles_never_run(tmp_path):
    marker = Marker(tmp_path / "ran")
    (tmp_path / "a.npy").write_bytes(pickle.dumps(marker))
    np.save(tmp_path / "b.npy", np.array([marker]))
    np.savez(tmp_path / "c.npz", x=X, info=np.array([marker]))
    for name in "a.npy", "b.npy", "c.npz":
        with pytest.raises(UserError, match="pickled"):
            read(tmp_path / name)
    assert list(read(tmp_path / "c.npz", ignored="info")[0]) == ["x"]
    assert not marker.path.exists()


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.wav"])
def test_a_damaged_file_is_read_or_refused_but_never_crashes(tmp_path, name):
    np.save(tmp_path / "x.npy", X)
    np.savez_compressed(tmp_path / "x.npz", x=X)
    wavfile.write(tmp_path / "x.wav", 16000, (TONE * 2**15).astype(np.int16))
    path, messages = tmp_path / name, []
    whole = path.read_bytes()
    cut_short = [whole[:size] for size in range(0, 140, 3)]
    changed = [whole[:at] + bytes([byte]) + whole[at + 1 :] for at in range(80) for byte in (0, 40)]
    for content in [*cut_short, *changed, b"1,2,3\n4,5,6\n"]:
        path.write_bytes(content)
        try:
            read(path)
        except UserError as error:
            messages.append(str(error))
    assert len(messages) > len(cut_short)
    assert all(name in message for message in messages)
    assert "damaged" in messages[-1]


def test_an_archive_that_unpacks_too_large_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(recordings, "MAX_UNPACKED_GIB", 2**-20)
    np.savez_compressed(tmp_path / "x.npz", x=np.zeros((4, 20, 8)))
    with pytest.raises(UserError, match="unpacks to more"):
        read(tmp_path / "x.npz")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.frames.observed": "actoin"}, "Did you mean action"),
        ({"data.frames.ignored": ["imgae"]}, "Did you mean image"),
        ({"data.frames.observed": "action, image,position"}, "leave one to predict"),
        ({"data.frames.ignored": "action"}, "both name action"),
        ({"data.train": None}, "set data.train"),
        ({"data.train": __file__}, r"no \.npy"),
    ],
)
def test_faulty_settings_are_named(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        data_for(tmp_path, world(), settings).prepare()


def test_validation_frames_must_be_shaped_like_the_training_frames(tmp_path):
    np.save(tmp_path / "valid.npy", X[..., :3])
    with pytest.raises(UserError, match=r"x \(3,\), but those of the training data x \(4,\)"):
        data_for(tmp_path, {"x": X}, {"data.valid": tmp_path / "valid.npy"}).prepare()


@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_every_bit_depth_is_on_one_scale_and_stereo_is_averaged(tmp_path, width):
    levels = (np.stack([1.5 * TONE, 0.5 * TONE], 1) * 2 ** (8 * width - 1)).round().astype("<i4")
    with wave.open(str(tmp_path / "x.wav"), "wb") as file:
        file.setparams((2, width, 16000, 0, "NONE", ""))
        file.writeframes((levels + 128 * (width == 1)).view(np.uint8).reshape(-1, 4)[:, :width].tobytes())
    sound, rate = read_wav(tmp_path / "x.wav")
    assert rate == 16000
    np.testing.assert_allclose(sound, TONE, atol=max(1e-6, 2.0 ** (1 - 8 * width)))


def test_log_mel_equals_scipys_spectrogram_under_triangles():
    sound = TONE + np.random.default_rng(0).normal(0, 0.01, len(TONE))
    window = signal.get_window("hann", 400)
    hertz, _, spectrum = signal.stft(sound, 16000, window, 400, 240, boundary=None, padded=False)
    edges = 700 * (10 ** (np.linspace(0, 2595 * np.log10(1 + 8000 / 700), 42) / 2595) - 1)
    low, centre, high = edges[:-2, None], edges[1:-1, None], edges[2:, None]
    filters = np.minimum((hertz - low) / (centre - low), (high - hertz) / (high - centre)).clip(min=0)
    frames = log_mel(sound, 16000, FramesConfig())
    np.testing.assert_allclose(frames, np.log(filters @ abs(spectrum * window.sum()) ** 2 + POWER_FLOOR).T, atol=1e-2)
    assert frames.mean(0).argmax() == abs(centre - 1000).argmin()


def test_a_folder_of_sound_needs_one_sample_rate(tmp_path):
    config = load_config(overrides={"task": "frames", "data.train": tmp_path})
    wavfile.write(tmp_path / "a.wav", 16000, TONE)
    wavfile.write(tmp_path / "b.WAV", 16000, TONE)
    (tmp_path / "a.txt").write_text("a transcript")
    assert FramesData(config).prepare()["train_frames"] == 1 + (4000 - 400) // 160
    wavfile.write(tmp_path / "c.wav", 8000, TONE)
    with pytest.raises(UserError, match=r"c\.wav has a sample rate of 8000 Hz, but .*a\.wav has 16000"):
        FramesData(config).prepare()
    with pytest.raises(UserError, match="mel bands empty"):
        read(tmp_path / "c.wav", mel_bands=200)
    with pytest.raises(UserError, match="too short"):
        read(tmp_path / "c.wav", window_ms=1000)
