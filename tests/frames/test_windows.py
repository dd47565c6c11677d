import numpy as np
import pytest

from pcformer.data.frames import FrameCodec
from pcformer.errors import UserError
from tests.frames.support import data_for, sequence, world


def numbered(lengths):
    """Each frame holds its sequence's number and its own."""
    grid = np.stack(np.meshgrid(range(len(lengths)), range(max(lengths)), indexing="ij"), -1)
    return {"x": grid, "lengths": lengths}


def numbers(data, vectors):
    return [tuple(data.codec.decode(vector)["x"].round().astype(int)) for vector in vectors.numpy()]


def test_statistics_come_from_the_training_split_alone(tmp_path):
    data = data_for(tmp_path, world(sequences=8), {"data.holdout": 0.25})
    train, valid = data.recordings("train"), data.recordings("valid")
    assert (len(train), len(valid)) == (6, 2)
    assert len({each["action"].tobytes() for each in train + valid}) == 8
    vectors = np.concatenate([data.codec.encode(each) for each in train])
    assert [stream.name for stream in data.codec.streams] == ["image", "position", "action"]
    np.testing.assert_allclose(vectors.mean(0), 0, atol=1e-5)
    np.testing.assert_allclose([vectors[:, :6].var(), *vectors[:, 6:].var(0)], 1, rtol=1e-5)
    assert np.ptp(data.codec.streams[0].deviation) == 0


def test_constant_channels_and_large_offsets_keep_their_digits(tmp_path):
    wave = np.tile([-1.0, 1.0], (3, 10))
    data = data_for(tmp_path, {"x": np.stack([1e9 + 1e-3 * wave, np.full_like(wave, 0.1)], -1)})
    np.testing.assert_allclose(data.codec.encode(data.recordings("valid")[0]).T, [wave[0], 0 * wave[0]], atol=1e-3)


def test_a_saved_codec_encodes_the_same_and_decoding_inverts_it(tmp_path):
    arrays = world() | {"reward": world()["action"][..., 0]}
    codec, recording = data_for(tmp_path, arrays).codec, sequence(arrays, 0)
    codec.save(tmp_path)
    loaded = FrameCodec.load(tmp_path)
    np.testing.assert_array_equal(loaded.encode(recording), codec.encode(recording))
    frame = loaded.decode(loaded.encode(recording)[3, : loaded.predicted_channels])
    for name in "image", "position", "reward":
        np.testing.assert_allclose(frame[name], recording[name][3], atol=1e-4)
    (tmp_path / "streams.json").write_text("{}")
    with pytest.raises(UserError, match="damaged"):
        FrameCodec.load(tmp_path)


def test_a_lone_sequence_gives_its_end_to_validation(tmp_path):
    data = data_for(tmp_path, numbered([100]))
    assert data.recordings("train")[0]["x"][:, 1].tolist() == list(range(95))
    assert data.recordings("valid")[0]["x"][:, 1].tolist() == list(range(95, 100))


@pytest.mark.parametrize("context", [2, 7, 16])
def test_every_frame_but_the_first_is_a_target(tmp_path, context):
    lengths = [2, 8, 9, 17, 18, 41]
    data = data_for(tmp_path, numbered(lengths), {"data.valid": tmp_path / "train.npz", "model.context": context})

    def targets(batches):
        found = []
        for batch in batches:
            scored = ~batch.targets[..., 0].isnan()
            found += (after := numbers(data, batch.targets[scored]))
            assert [(row, frame + 1) for row, frame in numbers(data, batch.inputs[scored])] == after
        return sorted(found)

    wanted = [(row, frame) for row, length in enumerate(lengths) for frame in range(1, length)]
    assert targets(data.evaluation_batches("valid")) == wanted
    assert set(targets(data.step_batch(step).micro_batches[0] for step in range(20))) == set(wanted)
