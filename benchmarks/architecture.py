"""How much code a reader has to hold in their head.

python -m benchmarks.architecture [CHECKOUT]
"""

import argparse
import ast
import json
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

TASKS = {"language", "translation", "classification", "frames"}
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


def one_step(package: Path) -> dict[str, Any]:
    """The third step of `fit` with the default layer: one that neither logs nor saves. Depth counts from the step."""
    from lightning.pytorch.callbacks import LambdaCallback

    import pcformer

    tracer = StepTracer(package)

    def switch(_: Any, module: Any, *__: Any) -> None:
        sys.setprofile(tracer if module.step == 2 else None)

    with tempfile.TemporaryDirectory() as folder:
        small = {"model.width": 16, "model.heads": 2, "model.layers": 2, "data.vocab_size": 300, "train.steps": 4}
        small |= {"data.train": __file__, "data.valid": __file__, "data.cache": folder}
        silent = {"train.accelerator": "cpu", "log.progress": False, "log.report": False, "out": f"{folder}/run"}
        pcformer.fit(
            pcformer.load_config(overrides=small | silent), callbacks=[LambdaCallback(on_train_batch_end=switch)]
        )
    files = sorted({Path(file).relative_to(package).as_posix() for file, _ in tracer.functions})
    counts = {"files": len(files), "functions": len(tracer.functions), "depth": len(tracer.deepest)}
    return counts | {"file_names": files, "deepest_calls": tracer.deepest}


def step_holders(trees: Trees) -> Iterator[str]:
    """Attributes and dataclass fields called `step` or `..._step`, in the code that trains and feeds."""
    for path, tree in trees.items():
        classes = nodes(tree, ast.ClassDef) if path.parts[0] in ("training", "data") else []
        for kind in classes:
            names = {ast.unparse(field.target) for field in kind.body if isinstance(field, ast.AnnAssign)}
            names = names if kind.decorator_list else set()
            stored = [node for node in nodes(kind, ast.Attribute) if isinstance(node.ctx, ast.Store)]
            names |= {node.attr for node in stored if ast.unparse(node.value) == "self"}
            yield from (f"{kind.name}.{name}" for name in sorted(names) if re.fullmatch(r"((next|saved)_)?step", name))


def adding(weight: str, trees: Trees) -> Iterator[str]:
    """The functions that add a term with this weight to another."""
    for path, tree in trees.items():
        for function in nodes(tree, ast.FunctionDef):
            if re.search(rf"\+ ([\w.]+\.)?{weight} \*", "\n".join(map(ast.unparse, nodes(function, ast.BinOp)))):
                yield f"{path}:{function.name}"


def task_comparisons(trees: Trees) -> Iterator[Path]:
    """The file of each comparison with a task's name outside tasks/."""
    for path, tree in trees.items():
        for node in nodes(tree, ast.Compare) if path.parts[0] != "tasks" else []:
            if any(constant.value in TASKS for constant in nodes(node, ast.Constant)):
                yield path


def naming(pattern: str, package: Path) -> list[str]:
    """The files whose code, without comments and docstrings, names a thing: the least that another would touch."""
    found = []
    for path in sorted(package.rglob("*.py")):
        tree = ast.parse(path.read_bytes())
        for statement in nodes(tree, ast.Expr):
            if isinstance(statement.value, ast.Constant):
                statement.value.value = ""
        if re.search(pattern, ast.unparse(tree), re.IGNORECASE):
            found.append(path.relative_to(package).as_posix())
    return found


def nodes(tree: ast.AST, kind: type) -> list[Any]:
    return [node for node in ast.walk(tree) if isinstance(node, kind)]


def measure(root: Path) -> dict[str, Any]:
    package = root / "pcformer"
    sources = {path.relative_to(package): path.read_bytes() for path in sorted(package.rglob("*.py"))}
    trees = {path: ast.parse(source) for path, source in sources.items()}
    pages = [path for path in [root / "README.md", *root.glob("docs/*.md")] if path.name != "settings.md"]
    comparisons = list(task_comparisons(trees))
    return {
        "source": {"lines": sum(source.count(b"\n") for source in sources.values()), "files": len(sources)},
        "one training step": one_step(package),
        "files directly in": {
            name: len(list(package.glob(f"{name}/[!_]*.py"))) for name in ("model", "training", "data")
        },
        "holders of the step number": list(step_holders(trees)),
        "functions that add beta * free energy": list(adding("beta", trees)),
        "functions that add lambda * penalty": list(adding("predictor_penalty", trees)),
        "comparisons with a task's name": {"count": len(comparisons), "files": len(set(comparisons))},
        "files that name one checkpoint family": naming("llama", package),
        "files that name one memory": naming("working_?memory", package),
        "manual": {"words": sum(len(page.read_bytes().split()) for page in pages), "pages": len(pages)},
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
