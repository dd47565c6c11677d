"""A class's name leads to one class, and the tests stand without the benchmarks."""

import ast
from collections import defaultdict
from pathlib import Path

from tests.test_imports import ROOT, imported_modules


def test_no_class_name_is_used_twice():
    """Each study may have its own `Options`."""
    homes = defaultdict(list)
    for path in ROOT.rglob("*.py"):
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.ClassDef) and node.name != "Options":
                homes[node.name].append(path.relative_to(ROOT).as_posix())
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_the_tests_import_no_benchmark():
    tests = Path(__file__).parent.rglob("*.py")
    assert [path.name for path in tests for name in imported_modules(path) if name.split(".")[0] == "benchmarks"] == []
