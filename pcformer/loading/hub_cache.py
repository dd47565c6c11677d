"""A model's files in the Hugging Face cache. The hub is asked only for what the cache lacks, so offline nodes work."""

import re
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from fnmatch import fnmatch
from pathlib import Path

from pcformer.config import expand_home
from pcformer.console import console, mention
from pcformer.errors import UserError, in_one_line
from pcformer.runs.folder import is_run

CONFIG_FILE, ADAPTER_FILE = "config.json", "adapter_config.json"
_TIMEOUT_SECONDS = 10


def is_hub_name(name: str) -> bool:
    """Whether it could be OWNER/MODEL. One that starts in a folder here, as runs/typo does, is a mistyped path."""
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) is not None and not Path(name.partition("/")[0]).exists()


def is_published(name: str | Path) -> bool:
    """Whether it names a model or an adapter in the format of `transformers`."""
    has_config = any((expand_home(name) / file).is_file() for file in (CONFIG_FILE, ADAPTER_FILE))
    return not is_run(name) and (has_config or is_hub_name(str(name)))


def cached_snapshot(name: str, revision: str | None = None) -> Path | None:
    """The cache's folder for the model or adapter. Its name is the commit."""
    from huggingface_hub import errors, try_to_load_from_cache

    try:
        found = [try_to_load_from_cache(name, file, revision=revision) for file in (CONFIG_FILE, ADAPTER_FILE)]
    except errors.HFValidationError:
        return None
    return next((Path(file).parent for file in found if isinstance(file, str)), None)


def complete(name: str, snapshot: Path, patterns: Sequence[str], usual: Sequence[str]) -> None:
    """Download the repository's files that match `patterns`, unless the snapshot is known to hold them all.

    `snapshot_download` caches the list of a commit's files. `transformers` instead marks each file that it did not
    find, so without a list, each of the `usual` files must be here or be marked.
    """
    from huggingface_hub import errors, get_cached_repo_tree, try_to_load_from_cache

    try:
        listed = [file.path for file in get_cached_repo_tree(name, revision=snapshot.name)]
    except errors.CachedRepoTreeNotFoundError:
        unknown = [file for file in usual if try_to_load_from_cache(name, file, revision=snapshot.name) is None]
        if unknown and _hub_answers(name, snapshot.name):
            download(name, snapshot.name, patterns)
        elif unknown:
            mention(f"The hub cannot say whether {name} has {', '.join(unknown)}; the cached files are used.")
        return
    if not all((snapshot / file).is_file() for file in listed if any(fnmatch(file, one) for one in patterns)):
        download(name, snapshot.name, patterns)


def _hub_answers(name: str, revision: str) -> bool:
    """A download has no timeout for connecting, and would hang behind a firewall."""
    from huggingface_hub import model_info

    with suppress(Exception):  # Each HTTP client has exceptions of its own.
        return bool(model_info(name, revision=revision, timeout=_TIMEOUT_SECONDS))
    return False


def download(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    try:
        with nullcontext() if console.is_terminal else disable_progress_bars():
            return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns)))
    except errors.HFValidationError:
        raise UserError(f"{name} is neither a folder nor a hub model; check the name.") from None
    except errors.RepositoryNotFoundError:
        problem = "Nor is it a hub model that is open to you; check the name, or run `hf auth login`."
    except Exception as error:
        reason, cure = in_one_line(error.__cause__ or error), f"run `hf download {name}` elsewhere and share $HF_HOME"
        if revision is not None:
            raise UserError(
                f"The cache holds only part of {name}, and the rest cannot be fetched: {reason:.200}\n"
                f"Without a network, {cure}."
            ) from None
        problem = (
            f"It cannot be fetched from the Hugging Face hub either: {reason:.200}\n"
            f"Check the name. Without a network, {cure}."
        )
    raise UserError(f"{name} is not a run folder: it does not exist. {problem}")
