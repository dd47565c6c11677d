"""What the standard attacks fetch on first use: files from their makers, and models from the Hugging Face hub."""

import os
import zipfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from pcformer.config import DataConfig, expand_home
from pcformer.console import console, say
from pcformer.errors import UserError, in_one_line
from pcformer.experiments.inputs import public_name

MIRROR = "PCFORMER_MIRROR"
"""The environment variable for an address under which the files lie by their names, in place of their makers'."""
TIMEOUT_SECONDS = 5, 60
"""To connect, and for each read."""


class MissingResource(UserError):
    """A default attack that lacks its resource is left out, and the table says so. One that the user named fails."""

    def __init__(self, message: str, reason: str = "an extra is not installed") -> None:
        super().__init__(message)
        self.reason = reason
        """A few words, for a table."""


def signature(name: str | Path, digest: str) -> str:
    """Identifies a resource, in reports and in the keys of stored results."""
    return f"{public_name(name)}@{digest[:8]}"


@dataclass(frozen=True)
class Download:
    """A zip archive. It enters the cache only when it is whole."""

    url: str
    sha256: str | None
    """None if its makers publish none. Then only the archive's own CRC is checked."""
    alternative: str
    """How else to supply it, for a message."""

    @property
    def name(self) -> str:
        return PurePosixPath(self.url).name

    @property
    def path(self) -> Path:
        from pcformer.data.cache import cache_folder

        # NLTK looks in a folder called corpora.
        return cache_folder(DataConfig()) / "attacks" / "corpora" / self.name

    def fetch(self) -> Path:
        import pooch

        path, mirror = self.path, os.environ.get(MIRROR)
        url = f"{mirror.rstrip('/')}/{self.name}" if mirror else self.url
        pooch.get_logger().setLevel("WARNING")
        try:
            # NLTK refuses what other accounts can write to, as a umask of 002 would allow.
            for folder in path.parent.parent, path.parent:
                folder.mkdir(0o755, parents=True, exist_ok=True)
            pooch.retrieve(url, self.sha256, path.name, path.parent, downloader=download_archive)
        except (OSError, ValueError, zipfile.BadZipFile) as error:
            raise MissingResource(
                f"Cannot fetch {url}: {_root_cause(error):.200}\n"
                f"Without a network, copy that file to {path}, or {self.alternative}.",
                f"{self.name} could not be downloaded",
            ) from None
        return path


def _root_cause(error: BaseException) -> str:
    """Such as "Connection refused", which HTTP libraries wrap in several errors of their own."""
    inner = error.__cause__ or error.__context__
    return _root_cause(inner) if inner else in_one_line(error)


def download_archive(url: str, file: str, _: Any) -> None:
    import pooch

    say(f"Downloading {url}.")
    pooch.HTTPDownloader(console.is_terminal, chunk_size=2**16, timeout=TIMEOUT_SECONDS)(url, file, None)
    with zipfile.ZipFile(file) as archive:
        if damaged := archive.testzip():
            raise zipfile.BadZipFile(f"{damaged} is damaged.")


COUNTER_FITTED = Download(
    "https://raw.githubusercontent.com/nmrksic/counter-fitting/master/word_vectors/counter-fitted-vectors.txt.zip",
    None,
    "give --vectors or --neighbours",
)
WORDNET = Download(
    "https://raw.githubusercontent.com/nltk/nltk_data/550b6625bcef1f2abff2ff770a5a0d272c9c6b2a/packages/corpora/wordnet.zip",
    "cbda5ea6eef7f36a97a43d4a75f85e07fccbb4f23657d27b4ccbc93e2646ab59",
    "give --nltk_data",
)


def require_hub_model(name: str) -> None:
    """Fail within seconds if the model is neither here nor on a hub that answers. A download could hang for long."""
    from huggingface_hub import model_info

    from pcformer.loading.hub_cache import cached_snapshot

    if expand_home(name).is_dir() or cached_snapshot(name):
        return
    try:
        model_info(name, timeout=TIMEOUT_SECONDS[0])
    except Exception as error:  # Each HTTP client has exceptions of its own.
        raise MissingResource(
            f"Cannot fetch {name} from the Hugging Face hub: {_root_cause(error):.200}\n"
            f"Without a network, run `hf download {name}` elsewhere and share $HF_HOME.",
            f"{name} could not be downloaded",
        ) from None
