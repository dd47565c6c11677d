"""Opening plain, compressed and archived files alike."""

import lzma
import re
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path, PurePath
from typing import IO

from fsspec.compression import compr
from fsspec.implementations.tar import TarFileSystem
from fsspec.implementations.zip import ZipFileSystem
from fsspec.utils import infer_compression

from pcformer.console import mention
from pcformer.errors import UserError, require

if sys.version_info >= (3, 14):
    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError

# What systems, archivers and publishers leave beside the data.
NOT_DATA = {"__macosx", "__pycache__", "_success", "desktop.ini", "thumbs.db"}
NOT_DATA |= {"dataset_dict.json", "dataset_info.json", "state.json"}
NOT_DATA |= {name + suffix for name in ("readme", "license", "licence") for suffix in ("", ".md", ".txt")}
MOST_LISTED = 8

_PACKING = re.compile(r"(?P<archive>\.zip|\.tgz|\.tar)?(\.gz|\.bz2|\.xz|\.lzma|\.zst)?$", re.IGNORECASE)
_DAMAGE = EOFError, zlib.error, lzma.LZMAError, ZstdError, zipfile.BadZipFile, tarfile.TarError


@contextmanager
def open_file(path: Path) -> Iterator[IO[bytes]]:
    """The file's bytes, decompressed. An archive stands for the one data file in it."""
    with _unpacked(path) as (name, file), compr[infer_compression(name)](file, mode="rb") as content:
        yield content


def is_packed(path: PurePath) -> bool:
    return unpacked_name(path) != path.name


def unpacked_name(path: PurePath) -> str:
    """`train.csv` for `train.csv.gz` and for `train.csv.tar.xz`."""
    return _PACKING.sub("", path.name, count=1)


def named_format(path: PurePath) -> str:
    """The lower-cased extension, under that of any packing."""
    return PurePath(unpacked_name(path)).suffix.lower()


def format_of(path: Path) -> str:
    """As `named_format`, but for an archive, the format of the file inside."""
    if not _archive_suffix(path):
        return named_format(path)
    with _unpacked(path) as (name, _):
        return named_format(PurePath(name)) or named_format(path)


def is_data(path: PurePath) -> bool:
    return NOT_DATA.isdisjoint({path.name.lower(), path.parent.name.lower()})


def listed(names: Iterable[object]) -> str:
    """For a message: the first few, and how many more there are."""
    words = [f"{name!s:.200}" for name in names]
    more = f" and {len(words) - MOST_LISTED:,} more" if len(words) > MOST_LISTED else ""
    return ", ".join(words[:MOST_LISTED]) + more


def name_of(files: Sequence[Path]) -> str:
    return str(files[0]) if len(files) == 1 else f"{files[0]} (with {len(files) - 1:,} more)"


def mention_left_out_rows(where: object, count: int, why: str) -> None:
    if count:
        mention(f"{where}: {'1 row is' if count == 1 else f'{count:,} rows are'} left out, since {why}.")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failure to read the file into a message that names it."""
    try:
        yield
    except (OSError, *_DAMAGE) as error:
        reason = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise UserError(f"Cannot read {path}: {reason}.") from None


def _archive_suffix(path: Path) -> str:
    packing = _PACKING.search(path.name.lower())
    return (packing and packing["archive"]) or ""


@contextmanager
def _unpacked(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    """The name and the bytes of the file, or of the one in an archive. They may still be compressed."""
    suffix = _archive_suffix(path)
    with reading(path), path.open("rb") as file:
        if not suffix:
            yield path.name, file
            return
        compression = "gzip" if suffix == ".tgz" else infer_compression(path.name)
        with closing(ZipFileSystem(file) if suffix == ".zip" else TarFileSystem(file, compression=compression)) as fs:
            files = [name for name, entry in fs.find("", detail=True).items() if entry["type"] == "file"]
            names = [name for name in files if is_data(PurePath(name)) and not PurePath(name).name.startswith(".")]
            require(names, f"{path} holds no data file.")
            require(
                len(names) == 1, f"{path} holds several files ({listed(names)}); unpack it, and name those to read."
            )
            try:
                member = fs.open(names[0])
            except RuntimeError:  # A password, or a method that Python lacks.
                raise UserError(f"{path} is encrypted or packed in a rare way; unpack it first.") from None
            with member:
                yield names[0], member
