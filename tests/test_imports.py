"""Each package imports only from itself and from those before it. So the core imports no study."""

import ast
from pathlib import Path

import pcformer

ROOT = Path(pcformer.__file__).parent
BASE = ["threads", "errors", "console", "fingerprint"]
CORE = ["config", "runs", "report", "kernels", "model", "data", "decoding", "tasks", "learning", "loading", "training"]
STUDIES = ["memory", "experiments", "robustness", "theory"]
ORDER = [*BASE, *CORE, *STUDIES, "harness", "gpu_check", "cli"]


def imported_modules(path):
    """Imports inside functions count too."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield node.module


def test_imports_run_one_way():
    homes = {path: path.relative_to(ROOT).parts[0].removesuffix(".py") for path in ROOT.rglob("*.py")}
    assert set(homes.values()) == {*ORDER, "__init__", "__main__"}
    backward = [
        f"{path.relative_to(ROOT)} imports {module}"
        for path, home in homes.items()
        if home in ORDER
        for module in imported_modules(path)
        if module.startswith("pcformer.")
        if ORDER.index(module.split(".")[1]) > ORDER.index(home)
    ]
    assert not backward
