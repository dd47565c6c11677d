import bz2
import gzip
import io
import lzma
import tarfile
import zipfile

import fsspec
import numpy as np
import pytest
from scipy.io import wavfile

from pcformer.config.data import DataConfig, FramesConfig
from pcformer.data.readers.lines import read_lines
from pcformer.data.readers.recordings import frame_files, read_recordings
from pcformer.data.readers.sources import data_files, find_files, split_files
from pcformer.data.readers.tables import Column, read_table
from pcformer.errors import UserError

PACKINGS = [".gz", ".bz2", ".XZ", ".zst", ".zip", ".tar", ".tar.gz", ".tgz", ".tar.xz"]


def pack(path, members):
    """With the standard library, except for zstd."""
    suffix, content = path.suffix.lower(), next(iter(members.values()))
    if suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in members.items():
                archive.writestr(name, data)
    elif ".tar" in path.name or suffix == ".tgz":
        with tarfile.open(path, {".tar": "w", ".xz": "w:xz"}.get(suffix, "w:gz")) as archive:
            for name, data in members.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))
    elif suffix == ".zst":
        with fsspec.open(path, "wb", compression="zstd") as file:
            file.write(content)
    else:
        path.write_bytes({".gz": gzip, ".bz2": bz2, ".xz": lzma}[suffix].compress(content))
    return path


@pytest.mark.parametrize("packing", PACKINGS)
def test_every_reader_opens_packed_files(tmp_path, packing):
    def packed(name, content):
        return pack(tmp_path / f"{name}{packing}", {f"./folder/{name}": content})

    assert list(read_lines(packed("a.txt", "café\nb\n".encode()))) == ["café", "b"]
    for name, content in ("a.csv", b"text,n\nx,1\n"), ("a.jsonl", b'{"text": "x"}'), ("a.json", b'[{"text": "x"}]'):
        assert [row.cells for row in read_table(packed(name, content), [Column("", ("text",))])] == [["x"]]
    frames = np.arange(12.0).reshape(1, 6, 2)
    np.save(tmp_path / "a.npy", frames)
    wavfile.write(tmp_path / "a.wav", 8000, (np.arange(2000) % 50).astype(np.int16))
    for name in "a.npy", "a.wav":
        files = frame_files([packed(name, (tmp_path / name).read_bytes())], name)
        ([ours], _), ([plain], _) = (read_recordings(some, FramesConfig()) for some in (files, [tmp_path / name]))
        np.testing.assert_equal(ours, plain)


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_cut_or_misnamed_file_is_named(tmp_path, packing):
    path = pack(tmp_path / f"a.txt{packing}", {"a.txt": "".join(f"{n}\n" for n in range(9000)).encode()})
    for content in path.read_bytes()[:1500], b"plain text\n":
        path.write_bytes(content)
        with pytest.raises(UserError, match=r"Cannot read .*a\.txt"):
            list(read_lines(path))


@pytest.mark.parametrize("name", ["data.zip", "data.tar.gz"])
def test_an_archive_stands_for_its_one_data_file(tmp_path, name):
    members = {"README.md": b"", "__MACOSX/._a.jsonl": b"", "a.jsonl.gz": gzip.compress(b'{"text": "x"}')}
    assert [row.cells for row in read_table(pack(tmp_path / name, members), [Column("", ("text",))])] == [["x"]]
    with pytest.raises(UserError, match=r"several files \(a\.jsonl\.gz, b\.txt\); unpack it"):
        list(read_lines(pack(tmp_path / name, members | {"b.txt": b""})))


def test_a_workbook_is_not_taken_for_a_wrong_encoding(tmp_path):
    pack(tmp_path / "a.zip", {"sheet.xml": b"<x/>"}).rename(tmp_path / "a.xlsx")
    with pytest.raises(UserError, match="save the sheet as CSV"):
        list(read_lines(tmp_path / "a.xlsx"))


def test_every_file_of_a_folder_is_read_or_named(tmp_path, capsys):
    left_out = ["README.md", ".notes", "valid.npy", "transcript.txt", "backup.zip"]
    for name in "a.npy", *left_out:
        (tmp_path / name).touch()
    (tmp_path / "gone.npy").symlink_to("nowhere")
    files = split_files(DataConfig(train=str(tmp_path), valid=str(tmp_path / "valid.npy")), "train")
    assert frame_files(files, tmp_path) == [tmp_path / "a.npy"]
    messages = capsys.readouterr().err
    assert [name for name in [*left_out, "gone.npy"] if str(tmp_path / name) not in messages] == []
    assert find_files(str(tmp_path / "a*")) == [tmp_path / "a.npy"]
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("trained_on", "left_out"),
    [
        ("a.txt testament.txt unit_test.txt", "test.txt"),
        ("wiki.train.raw notes.raw", "wiki.test.raw wiki.valid.raw"),
        ("train/pos/1.txt train/neg/1.txt", "test/pos/1.txt"),
        ("a.txt b.txt~", "a.txt~ a.txt.gz"),
        ("test.txt val.txt", ""),
    ],
)
def test_a_training_folder_is_read_without_its_test_files_and_copies(tmp_path, capsys, trained_on, left_out):
    folder = tmp_path / "test"  # Only names below the folder count.
    kept, left = ([folder / name for name in names.split()] for names in (trained_on, left_out))
    for path in kept + left:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("fox\n")
    assert split_files(DataConfig(train=str(folder)), "train") == sorted(kept)
    said = capsys.readouterr().err
    assert [path for path in left if str(path) in said] == left
    assert split_files(DataConfig(train=str(folder), reading_version=2), "train") == sorted(kept + left)


def test_data_files_lists_folders_prefixes_and_a_local_hub(tmp_path):
    files = [tmp_path / name for name in ("corpus/a/b.txt", "hub/x/train.parquet", "val.de", "val.en")]
    for path in *files, tmp_path / "other.txt":
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    config = DataConfig(train=f"{tmp_path}/corpus", valid=f"{tmp_path}/val", test="gone", hub=f"{tmp_path}/hub")
    assert sorted(data_files(config)) == files
