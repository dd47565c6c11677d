"""Which edits to a user's script change the fingerprint of its class."""

import sys
from importlib import import_module

import pytest

from pcformer import PredictiveDecoderLayer
from pcformer.fingerprint import digest_of_code

HELPER = "def scale(x):\n    return 2 * x\n"
SCRIPT = """
from helping import scale

LIMIT = 1
config = {"train.steps": 10}

class Mine:
    def __init__(self, config):
        self.limit = scale(LIMIT)  # A comment.

if __name__ == "__main__":
    steps = 10
"""


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ("LIMIT = 1", "LIMIT = 3", True),
        ("2 * x", "3 * x", True),
        ("self.limit", "self.bound", True),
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


def test_our_own_classes_have_none():
    assert digest_of_code(PredictiveDecoderLayer) is None
