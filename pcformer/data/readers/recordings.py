"""Sequences of frames, from NumPy and WAV files, in their own units and number types. Nothing is ever unpickled."""

import io
import math
import struct
import tokenize
import warnings
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np
import torch
from numpy.lib.npyio import NpzFile
from numpy.typing import ArrayLike
from scipy.io import wavfile
from torch import Tensor

from pcformer.config.data import FramesConfig
from pcformer.console import progress
from pcformer.data.readers.files import format_of, is_packed, open_file, reading
from pcformer.data.readers.sources import mention_left_out, with_format
from pcformer.errors import UserError, did_you_mean, require

MAX_UNPACKED_GIB = 32
_MAPPED_FROM_BYTES = 2**26  # Each mapped file stays open, and a folder may hold thousands of small ones.


def read_arrays(path: Path, unnamed: str, ignored: Collection[str]) -> tuple[dict[str, np.ndarray], list[str]]:
    """The arrays that are not ignored, and the names of all. The array of an .npy file is called `unnamed`."""
    with reading(path), _explaining(path, str(path)):
        mapped = not is_packed(path) and path.stat().st_size >= _MAPPED_FROM_BYTES
        content = np.load(_source(path), mmap_mode="r" if mapped else None)
    if not isinstance(content, NpzFile):
        return {unnamed: _numbers(content, str(path))}, [unnamed]
    with content:
        names = [name for name in content.files if name not in ignored]
        members = cast(zipfile.ZipFile, content.zip).infolist()
        size = sum(member.file_size for member in members if member.filename.removesuffix(".npy") not in ignored)
        require(
            size <= MAX_UNPACKED_GIB * 2**30,
            f"{path} unpacks to more than {MAX_UNPACKED_GIB} GiB; save it as .npy, which is read from disk as needed.",
        )
        return {name: _member(content, name, path) for name in names}, content.files


def _source(path: Path) -> Path | io.BytesIO:
    """Given an open file, NumPy and SciPy would read past its decompression."""
    if not is_packed(path):
        return path
    with open_file(path) as file:
        return io.BytesIO(file.read())


def holds_numbers(array: np.ndarray) -> bool:
    return array.dtype.kind in "biuf"


def _member(archive: NpzFile, name: str, path: Path) -> np.ndarray:
    with reading(path), _explaining(path, f"{name} in {path}"):
        array = archive[name]
    return _numbers(array, f"{name} in {path}")


def _numbers(array: object, origin: str) -> np.ndarray:
    if not isinstance(array, np.ndarray) or not holds_numbers(array):
        raise UserError(f"{origin} is not an array of real numbers; convert it, or name it in data.frames.ignored.")
    return array


@contextmanager
def _explaining(path: Path, origin: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except MemoryError:
        raise UserError(f"{origin} does not fit in memory; save it as .npy, which is read as needed.") from None
    except (ValueError, RuntimeError, zipfile.BadZipFile, tokenize.TokenError) as error:
        # NumPy takes any file that it does not recognise for a pickle.
        if "object" in str(error).lower() and _is_numpy_or_pickle(path):
            raise UserError(
                f"{origin} holds pickled Python objects, which can run code and are never loaded.\n"
                "Save plain arrays of numbers; pad sequences of unequal length, and add an array called lengths."
            ) from None
        raise UserError(f"{origin} is damaged or is not a NumPy file; write it with numpy.save or savez.") from None


def _is_numpy_or_pickle(path: Path) -> bool:
    with open_file(path) as file:
        return file.read(2).startswith((b"\x93N", b"PK", b"\x80"))


POWER_FLOOR = 1e-6
"""Keeps the logarithm of digital silence near that of a quiet room."""
MIN_RATE, MAX_RATE = 1_000, 768_000
_FRAMES_AT_ONCE = 4096


def read_wav(path: Path) -> tuple[np.ndarray, int]:
    """The mean of the channels, on a scale from -1 to 1, and the sample rate."""
    try:
        with reading(path), warnings.catch_warnings(action="ignore", category=wavfile.WavFileWarning):
            rate, samples = wavfile.read(_source(path))
    except UserError:
        raise
    # scipy does not check a header before it computes with it.
    except (ValueError, TypeError, struct.error, ZeroDivisionError, UnboundLocalError, MemoryError):
        raise UserError(f"{path} is damaged, or is not an uncompressed WAV file; convert it to PCM WAV.") from None
    require(MIN_RATE <= rate <= MAX_RATE, f"{path} has a rate of {rate} Hz; resample it to {MIN_RATE}-{MAX_RATE} Hz.")
    sound = samples.mean(1, dtype=np.float32) if samples.ndim == 2 else samples.astype(np.float32)
    if samples.dtype.kind != "f":
        sound /= 2.0 ** (8 * samples.itemsize - 1)
        sound -= samples.dtype.kind == "u"  # 8-bit silence is 128.
    return sound, rate


def log_mel(sound: np.ndarray, rate: int, config: FramesConfig) -> np.ndarray:
    """(frames, bands): ln(mel filters @ |FFT(Hann window * sound)|^2 + POWER_FLOOR), for each whole window."""
    size = round(config.window_ms * rate / 1000)
    if len(sound) < size:
        return np.zeros((0, config.mel_bands), np.float32)
    window, filters = torch.hann_window(size), _mel_filters(size, rate, config.mel_bands)
    pieces = torch.as_tensor(sound, dtype=torch.float32).unfold(0, size, hop_samples(rate, config))
    powers = [torch.fft.rfft(some * window).abs().square() @ filters for some in pieces.split(_FRAMES_AT_ONCE)]
    return (torch.cat(powers) + POWER_FLOOR).log().numpy()


def hop_samples(rate: int, config: FramesConfig) -> int:
    return round(config.hop_ms * rate / 1000)


def _mel_filters(size: int, rate: int, bands: int) -> Tensor:
    """(FFT bins, bands): triangles from 0 Hz to half the rate, evenly spaced in mel = ln(1 + f / 700)."""
    edges = 700 * np.expm1(np.linspace(0, np.log1p(rate / 1400), bands + 2))
    frequencies = np.fft.rfftfreq(size, 1 / rate)
    filters = np.stack([np.interp(frequencies, edges[band : band + 3], [0, 1, 0]) for band in range(bands)], 1)
    require(
        filters.any(0).all(),
        f"Windows of {size} samples leave some of {bands} mel bands empty; "
        "lower data.frames.mel_bands or raise data.frames.window_ms.",
    )
    return torch.from_numpy(filters).float()


SUFFIXES = ".npy", ".npz", ".wav"
MAX_CHANNELS = 2**16
_VALUES_AT_ONCE = 2**22

Recording = dict[str, np.ndarray]
"""One sequence: an array shaped (time, ...) for each stream."""

Streams = Mapping[str, ArrayLike] | ArrayLike
"""Values under the streams' names. A lone stream needs no name."""


@dataclass(frozen=True)
class Layout:
    """The frame shapes and sample rate, which all the files of a run must share."""

    shapes: Mapping[str, tuple[int, ...]]
    """The shape of one frame in each stream."""
    sample_rate: int | None = None
    """Set if the frames come from WAV files."""


def frame_count(recording: Recording) -> int:
    return len(next(iter(recording.values())))


def cut(recording: Recording, start: int, stop: int | None = None) -> Recording:
    return {name: frames[start:stop] for name, frames in recording.items()}


def blocks(frames: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Chunks of (first frame, flattened frames), for arrays that are larger than memory."""
    size = max(1, _VALUES_AT_ONCE // frames[0].size)
    for start in range(0, len(frames), size):
        yield start, frames[start : start + size].reshape(-1, frames[0].size)


def frame_files(files: Sequence[Path], pattern: str | Path) -> list[Path]:
    """Those that can hold frames. A folder of sound often has transcripts in it too."""
    usable = with_format(files, SUFFIXES)
    require(usable, f"{pattern} is no {', '.join(SUFFIXES[:-1])} or {SUFFIXES[-1]} file and holds none; convert it.")
    mention_left_out(files, usable, f"as no {', '.join(SUFFIXES)} files")
    return usable


def read_recordings(
    files: Sequence[Path], config: FramesConfig, layout: Layout | None = None
) -> tuple[list[Recording], Layout]:
    """The sequences of all the files. Each file has to agree with `layout`, or else with the first file."""
    recordings, reference = [], "the training data"
    with progress("Reading frames", len(files)) as advance:
        for path in files:
            found, own = (_read_sound if format_of(path) == ".wav" else _read_streams)(path, config, layout)
            if layout is None:
                layout, reference = own, str(path)
            _check_agreement(own, layout, path, reference)
            for number, recording in enumerate(found):
                _check_values(recording, f"{path}, sequence {number}" if len(found) > 1 else str(path))
            recordings += found
            advance(1)
    assert layout is not None
    return recordings, layout


def as_recording(streams: Streams, layout: Layout, one_frame: bool = False) -> Recording:
    """Values from memory, checked as those from a file are. With `one_frame`, they have no time axis."""
    named = streams if isinstance(streams, Mapping) else {next(iter(layout.shapes)): streams}
    given = {name: np.asarray(named[name]) for name in layout.shapes if name in named}
    time = () if one_frame else next((array.shape[:1] for array in given.values() if array.ndim), (0,))
    found = {name: array.shape for name, array in given.items()}
    origin = "This frame" if one_frame else "This sequence"
    if found != {name: time + shape for name, shape in layout.shapes.items()}:
        wanted = _listed(layout.shapes) + ("" if one_frame else " in each frame, behind one time axis")
        raise UserError(f"{origin} has {_listed(found) or 'no known stream'}, but the model reads {wanted}.")
    for name, array in given.items():
        require(holds_numbers(array), f"{origin}: {name} is not an array of real numbers.")
    recording = {name: array[None] for name, array in given.items()} if one_frame else given
    _check_values(recording, origin, least_frames=1 if one_frame else 2)
    return recording


def _check_values(recording: Recording, origin: str, least_frames: int = 2) -> None:
    count = frame_count(recording)
    require(count >= least_frames, f"{origin} is too short: it needs {least_frames} frames and has {count}.")
    for name, frames in recording.items():
        for start, block in blocks(frames) if frames.dtype.kind == "f" else ():
            with np.errstate(over="ignore"):
                finite = np.isfinite(block.astype(np.float32, copy=False)).all(1)
            if not finite.all():
                raise UserError(
                    f"{origin}: {name} is NaN or infinite at frame {start + finite.argmin()}. "
                    "Fill in such values, or cut the sequence there."
                )


def _read_sound(path: Path, config: FramesConfig, layout: Layout | None) -> tuple[list[Recording], Layout]:
    sound, rate = read_wav(path)
    return [{"audio": log_mel(sound, rate, config)}], Layout({"audio": (config.mel_bands,)}, rate)


def _read_streams(path: Path, config: FramesConfig, layout: Layout | None) -> tuple[list[Recording], Layout]:
    known = layout.shapes if layout else {}
    unnamed = next(iter(known)) if len(known) == 1 else "frames"
    arrays, names = read_arrays(path, unnamed, config.ignored_names)
    if layout is None:  # The first training file shows up a misspelt name. Later files may lack what is ignored.
        for name in config.ignored_names:
            require(name in names, f"{path} has no {name} for data.frames.ignored.{did_you_mean(name, names)}")
    lengths = arrays.pop("lengths", None)
    require(arrays, f"{path} has no stream to read; check the file and data.frames.ignored.")
    if lengths is None and all(array.ndim and array.shape[1:] == known.get(name) for name, array in arrays.items()):
        arrays = {name: array[None] for name, array in arrays.items()}  # Known frames leave no doubt: one sequence.
    sequences, time = _leading_axes(arrays, path, known)
    recordings = [
        {name: array[row, :length] for name, array in arrays.items()}
        for row, length in enumerate(_checked_lengths(lengths, sequences, time, path))
    ]
    return recordings, Layout({name: array.shape[2:] for name, array in arrays.items()})


def _leading_axes(arrays: Recording, path: Path, known: Mapping[str, tuple[int, ...]]) -> tuple[int, int]:
    shapes = [array.shape for array in arrays.values()]
    found = f"{path} has {_listed({name: array.shape for name, array in arrays.items()})}"
    require(
        known or max(map(len, shapes)) != 2,
        f"{found}, but frames are shaped (sequences, time, channels).\n"
        "Save x[None] if x is one sequence of vectors, or x[..., None] if it holds sequences of single numbers.",
    )
    require(
        all(len(shape) >= 2 and shape[:2] == shapes[0][:2] for shape in shapes),
        f"{found}, but all streams need the same leading shape (sequences, time).\n"
        "Trim them to one length, and name arrays that are no streams in data.frames.ignored.",
    )
    require(all(map(math.prod, shapes)), f"{found}, which is empty.")
    channels = sum(math.prod(shape[2:]) for shape in shapes)
    require(channels <= MAX_CHANNELS, f"{found}: over {MAX_CHANNELS:,} values in a frame. Shrink the frames.")
    return shapes[0][0], shapes[0][1]


def _checked_lengths(lengths: np.ndarray | None, sequences: int, time: int, path: Path) -> list[int]:
    if lengths is None:
        return [time] * sequences
    require(
        lengths.shape == (sequences,) and np.isin(lengths, np.arange(time + 1)).all(),
        f"lengths in {path} must hold a whole number of frames, at most {time}, for each of {sequences} sequences.",
    )
    return lengths.astype(int).tolist()


def _check_agreement(own: Layout, wanted: Layout, path: Path, reference: str) -> None:
    if own.sample_rate not in (None, wanted.sample_rate):
        require(wanted.sample_rate, f"{path} is sound, but {reference} holds arrays; use one kind of file.")
        raise UserError(
            f"{path} has a sample rate of {own.sample_rate} Hz, but {reference} has {wanted.sample_rate} Hz; "
            "resample them to one rate."
        )
    require(
        own.shapes == wanted.shapes,
        f"The frames of {path} are shaped {_listed(own.shapes)}, but those of {reference} {_listed(wanted.shapes)}.\n"
        "Every file needs the same streams, shaped (sequences, time, ...); different streams go in one .npz file.",
    )


def _listed(shapes: Mapping[str, tuple[int, ...]]) -> str:
    return f"{', '.join(f'{name} {shape}' for name, shape in shapes.items()):.400}"
