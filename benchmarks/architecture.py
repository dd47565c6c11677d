"""How much code a reader has to hold in their head.

python -m benchmarks.architecture [CHECKOUT]
"""

import argparse
import ast
import json
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

STUDIES = {"experiments", "robustness", "theory", "memory"}
FRONT_ENDS = {"cli", "harness.py", "__main__.py"}
"""These use the studies. The core is everything else."""
Trees = dict[Path, ast.Module]


class StepTracer:
    """The package's files and functions that one step runs, and how many of its calls stand within one another."""

    def __init__(self, package: Path) -> None:
        self.package, self.functions, self.stack, self.deepest = str(package), set[tuple[str, str]](), [], list[str]()

    def __call__(self, frame: FrameType, event: str, _: Any) -> None:
        code = frame.f_code
        # Comprehensions are frames in some versions of Python only.
        if not code.co_filename.startswith(self.package) or code.co_name.startswith("<"):
            return
        if event == "call":
            self.functions.add((code.co_filename, code.co_qualname))
            self.stack.append(code.co_qualname)
            self.deepest = max(self.deepest, list(self.stack), key=len)
        elif event == "return":
            del self.stack[-1:]


def training(package: Path) -> dict[str, Any]:
    """The third step of `fit` with the default layer: one that neither logs nor saves. Depth counts from the step."""
    from lightning.pytorch.callbacks import LambdaCallback

    import pcformer

    tracer, callbacks = StepTracer(package), list[str]()

    def switch(trainer: Any, *_: Any) -> None:
        callbacks[:] = [type(one).__name__ for one in trainer.callbacks if one.__module__.startswith("pcformer.")]
        sys.setprofile(tracer if trainer.global_step == 2 else None)

    with tempfile.TemporaryDirectory() as folder:
        small = {"model.width": 16, "model.heads": 2, "model.layers": 2, "data.vocab_size": 300, "train.steps": 4}
        small |= {"data.train": __file__, "data.valid": __file__, "data.cache": folder}
        silent = {"train.accelerator": "cpu", "log.progress": False, "log.report": False, "out": f"{folder}/run"}
        pcformer.fit(
            pcformer.load_config(overrides=small | silent), callbacks=[LambdaCallback(on_train_batch_end=switch)]
        )
    files = sorted({Path(file).relative_to(package).as_posix() for file, _ in tracer.functions})
    counts = {"files": len(files), "functions": len(tracer.functions), "depth": len(tracer.deepest)}
    return {
        "one training step": counts | {"file_names": files, "deepest_calls": tracer.deepest},
        "callbacks that run the training loop": callbacks,
    }


def layer_forward(trees: Trees) -> dict[str, int]:
    """Without its signature and docstring. A conditional is an `if`, as a statement or an expression, or an `or`."""
    [layer] = [
        one for tree in trees.values() for one in nodes(tree, ast.ClassDef) if one.name == "PredictiveDecoderLayer"
    ]
    [forward] = [one for one in nodes(layer, ast.FunctionDef) if one.name == "forward"]
    first = forward.body[1 if ast.get_docstring(forward) else 0]
    return {
        "lines": forward.end_lineno - first.lineno + 1,
        "conditionals": len(nodes(forward, ast.If | ast.IfExp | ast.Or)),
    }


def imports_of_studies(core: Trees) -> Iterator[str]:
    for path, tree in core.items():
        modules = [f"{node.module}.{one.name}" for node in nodes(tree, ast.ImportFrom) for one in node.names]
        modules += [one.name for node in nodes(tree, ast.Import) for one in node.names]
        if any(f"{module}.".startswith(f"pcformer.{study}.") for module in modules for study in STUDIES):
            yield path.as_posix()


def repeated_class_names(trees: Trees) -> list[str]:
    """Each study may have its own `Options`."""
    homes = defaultdict(set)
    for path, tree in trees.items():
        for kind in nodes(tree, ast.ClassDef):
            homes[kind.name].add(path)
    return sorted(name for name, paths in homes.items() if len(paths) > 1 and name != "Options")


def nodes(tree: ast.AST, kind: Any) -> list[Any]:
    return [node for node in ast.walk(tree) if isinstance(node, kind)]


def measure(root: Path) -> dict[str, Any]:
    package = root / "pcformer"
    sources = {path.relative_to(package): path.read_bytes() for path in sorted(package.rglob("*.py"))}
    trees = {path: ast.parse(source) for path, source in sources.items()}
    core = {path: tree for path, tree in trees.items() if path.parts[0] not in STUDIES | FRONT_ENDS}
    lines = {path: source.count(b"\n") for path, source in sources.items()}
    return {
        "source": {"lines": sum(lines.values()), "files": len(lines), "longest file": max(lines.values())},
        "core": {"lines": sum(lines[path] for path in core), "files": len(core)},
        "core files that import a study": list(imports_of_studies(core)),
        **training(package),
        "PredictiveDecoderLayer.forward": layer_forward(trees),
        "class names used more than once": repeated_class_names(trees),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", nargs="?", type=Path, default=Path(__file__).parents[1])
    parser.add_argument("--json", action="store_true", help="also name each file and function")
    args = parser.parse_args()
    sys.path.insert(0, str(args.checkout.resolve()))
    results = measure(args.checkout.resolve())
    if args.json:
        print(json.dumps(results, indent=2))
        return
    for name, value in results.items():
        counts = {"": len(value)} if isinstance(value, list) else value
        print(f"{name:40}", ", ".join(f"{key} {n:,}".strip() for key, n in counts.items() if isinstance(n, int)))


if __name__ == "__main__":
    main()
