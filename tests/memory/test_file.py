"""A memory's file, on made-up contexts and a stand-in for a model."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from pcformer.errors import UserError
from pcformer.kernels.matmul import Linear
from pcformer.memory.correction import ErrorMemory
from pcformer.memory.file import FORMAT, StoredMemory, _sampled_fingerprint
from pcformer.memory.trust import Trust
from pcformer.model.packing import pack_for_decoding
from tests.memory.test_correction import VOCABULARY, WIDTH, text
from tests.support import randomise


def model():
    return randomise(nn.Sequential(nn.Embedding(1000, 4), Linear(256, 256)))


def opened(path, size=None, weights=None):
    return StoredMemory(ErrorMemory(WIDTH, VOCABULARY, size or 1000), [weights or model()], path, size is not None)


def read(memory, length, seed=0):
    memory.network.observe(*text(length, seed=seed), memory.store)
    return memory


def as_released(path):
    metadata = {"format": FORMAT, "version": "1", "model": _sampled_fingerprint([model()]), "capacity": "1000"}
    save_file(load_file(path), path, metadata | {"count": str(opened(path).store.count)})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "memory"


def test_a_file_continues_where_the_memory_stood(path):
    (memory := read(opened(path, 48), 70)).save()
    memory.store.trust = Trust()
    first, second = (one.network.observe(*text(30), one.store).gain for one in (memory, opened(path)))
    assert first.equal(second)


def test_a_file_keeps_its_size_unless_given_another(path):
    opened(path, 100_000).save()
    assert [opened(path, size).store.room for size in (None, 64)] == [100_000, 64]


def test_two_writers_leave_what_one_would_have_read_in_turn(path):
    read(opened(path), 30).save()
    first, second, in_turn = (
        read(opened(path), 40, 1),
        read(opened(path), 50, 2),
        read(read(opened(path), 40, 1), 50, 2),
    )
    for memory in first, second, first, second:  # Saving again adds nothing.
        memory.save()
    merged, expected = opened(path).store.tensors(), in_turn.store.tensors()
    for name in "tokens", "positions", "probabilities", "totals", "sums":
        torch.testing.assert_close(merged[name], expected[name], atol=1e-3, rtol=1e-4)
    assert len(first) == len(second) == 120


def test_writers_at_the_same_time_lose_nothing(path):
    memories = [read(opened(path), 20, seed) for seed in range(6)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(StoredMemory.save, memories))
    assert len(opened(path)) == 120


def test_a_merge_stays_within_the_size_and_counts_what_it_forgot(path):
    for memory in [read(opened(path, 64), 60, seed) for seed in range(2)]:
        memory.save()
    assert len(opened(path)) == 120 - memory.forgotten < 64


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("zeros", [(0.5, 1), (0.97, 1), (0.3, 0.4)])
def test_a_file_with_a_stretch_of_zeros_is_refused(path, released, zeros):
    read(opened(path), 40).save()
    if released:
        as_released(path)
    assert len(opened(path)) == 40
    content = bytearray(path.read_bytes())
    start, end = (int(share * len(content)) for share in zeros)
    content[start:end] = bytes(end - start)
    path.write_bytes(content)
    with pytest.raises(UserError, match="damaged"):
        opened(path)


def test_a_file_that_does_not_fit_is_refused_and_never_replaced(path):
    (memory := read(opened(path), 40)).save()
    with pytest.raises(UserError, match="memory_size 20 would lose"):
        opened(path, 20)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UserError, match="damaged"):
        opened(path)
    for metadata, message in [(None, "not a memory file"), ({"format": FORMAT, "version": "3"}, "upgrade")]:
        save_file({"weight": torch.zeros(1)}, path, metadata)
        for use in opened, memory.save:
            with pytest.raises(UserError, match=message):
                use(path)


def test_a_file_serves_the_packed_model_but_not_one_with_any_other_weight(path):
    read(opened(path), 20).save()
    pack_for_decoding(packed := model(), int8=True)
    assert not isinstance(packed[1], Linear)
    assert len(opened(path, weights=packed)) == 20
    for layer, int8 in (0, False), (1, False), (1, True):
        (changed := model())[layer].weight.data[101, 2] += 1e-6
        pack_for_decoding(changed, int8)
        with pytest.raises(UserError, match="another model"):
            opened(path, weights=changed)


def test_a_file_is_private_until_its_owner_shares_it(path, monkeypatch):
    modes, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: modes.append(os.fstat(file).st_mode & 0o777) or fsync(file))
    read(opened(path), 20).save()
    path.chmod(0o640)
    opened(path).save()
    as_released(path)
    path.chmod(0o644)
    opened(path).save()
    assert modes == [0o600, 0o640, 0o600]
    assert (path.stat().st_mode & 0o777, len(opened(path))) == (0o600, 20)


def test_opening_removes_what_a_killed_save_left(path):
    (partial := path.with_name("memory.12345.partial")).write_bytes(b"private")
    opened(path)
    assert not partial.exists()


def test_saving_keeps_a_link(path):
    opened(path).save()
    (link := path.with_name("link")).symlink_to(path)
    read(opened(link), 20).save()
    assert (link.is_symlink(), len(opened(path))) == (True, 20)
