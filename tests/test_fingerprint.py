"""Which edits to a user's script change the fingerprint of its class."""

import sys
from importlib import import_module
from types import ModuleType

import pytest

from pcformer import PredictiveDecoderLayer
from pcformer.fingerprint import digest_of_code

HELPER = "def scale(x):\n    return 2 * x\n"
SCRIPT = """
import os
from math import pi, tanh as squash
from helping import *

LIMIT = 1
OPTIONS = {}
OPTIONS.update(gain=5)
config = {"train.steps": 10}

class Mine:
    def __init__(self, config):
        self.limit = scale(squash(LIMIT)) * OPTIONS["gain"] + len(os.sep)  # A comment.

if __name__ == "__main__":
    steps = 10
    os.getenv("RUN")
"""


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ("LIMIT = 1", "LIMIT = 3", True),
        ("2 * x", "3 * x", True),
        ("self.limit", "self.bound", True),
        ("tanh as", "sin as", True),
        ("gain=5", "gain=6", True),
        ("import pi,", "import e,", False),
        ("RUN", "OUT", False),
        ("A comment", "Another", False),
        (": 10", ": 20", False),
        ("steps = 10", "steps = 20", False),
    ],
)
def test_only_the_code_that_a_class_depends_on_counts(old, new, matters, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    digests = []
    for replacement in old, new:
        for name, text in {"helping": HELPER, "script": SCRIPT}.items():
            (tmp_path / f"{name}.py").write_text(text.replace(old, replacement))
        digests.append(digest_of_code(import_module("script").Mine))
        del sys.modules["script"], sys.modules["helping"]
    assert (digests[0] != digests[1]) == matters


def test_a_notebooks_class_depends_on_the_constants_and_functions_that_it_uses(tmp_path, monkeypatch):
    def digest(limit, factor, steps):
        cell = tmp_path / f"cell{limit}{factor}{steps}.py"
        cell.write_text(
            f"LIMIT, STEPS = {limit}, {steps}\ndef scale(x):\n    return {factor} * x\n"
            "class Mine:\n    def signal(self):\n        return scale(LIMIT)\n"
        )
        monkeypatch.setitem(sys.modules, "__main__", notebook := ModuleType("__main__"))
        exec(compile(cell.read_text(), str(cell), "exec"), vars(notebook))
        return digest_of_code(notebook.Mine)

    assert digest(1, 2, 10) == digest(1, 2, 20)
    assert len({digest(1, 2, 10), digest(3, 2, 10), digest(1, 3, 10)}) == 3


def test_our_own_classes_have_none():
    assert digest_of_code(PredictiveDecoderLayer) is None
