"""A command's first line of progress, which comes before the imports that take seconds."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.abc import MetaPathFinder
from typing import Any

from pcformer.console import say

SLOW_LIBRARIES = {"torch": "PyTorch", "matplotlib": "Matplotlib", "scipy": "SciPy", "datasets": "datasets"}


class _Announcer(MetaPathFinder):
    """Sees each import, and leaves it to the other finders."""

    def __init__(self, silent: bool) -> None:
        self.silent = silent

    def find_spec(self, name: str, *_: Any, **__: Any) -> None:
        if name in SLOW_LIBRARIES and not self.silent:
            self.silent = True
            say(f"Loading {SLOW_LIBRARIES[name]}.")


@contextmanager
def announcing_slow_imports() -> Iterator[None]:
    """The line comes with the first slow import, so a mistake that is refused before it is all that a user reads."""
    rank = os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0"))
    sys.meta_path.insert(0, announcer := _Announcer(silent=rank != "0" or "torch" in sys.modules))
    try:
        yield
    finally:
        sys.meta_path.remove(announcer)
