"""Content hashes of data, weights and a user's code. A stored result is reused only if those of its inputs match."""

import ast
import hashlib
import inspect
import json
import sys
import sysconfig
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from symtable import SymbolTable, symtable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from pcformer.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor


def digest_of(value: Any) -> str:
    """Of any JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def digest_of_files(paths: Iterable[Path]) -> str:
    """Of the files' bytes. Names and times play no part: a file can change and keep both."""
    return digest_of([sha256_of(path) for path in paths])


def sha256_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from None


def digest_of_weights(weights: Mapping[str, "Tensor"]) -> str:
    """Of a state dict's names, shapes and values, whatever their device and memory layout."""
    import torch

    digest = hashlib.sha256()
    for name, tensor in sorted(weights.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def digest_of_code(*classes: type) -> str | None:
    """Of a user's classes and all of the user's code that they refer to. None if every class is pcformer's own.

    Comments, layout and unrelated statements play no part, so a script may raise its `train.steps` and resume.
    """
    own = [base for kind in classes for base in kind.__mro__ if _is_users(base, named=base is kind)]
    return digest_of([_code_of(kind) for kind in own]) if own else None


def _is_users(kind: type, named: bool) -> bool:
    """A class that the user names counts even if it is installed. Its bases count unless they are a library's."""
    if kind.__module__.partition(".")[0] == "pcformer":
        return False
    return named or kind.__module__ in ("__main__", "__mp_main__") or _is_local(sys.modules.get(kind.__module__))


@cache
def _is_local(module: ModuleType | None) -> bool:
    """Not pcformer's, not Python's own, and not in a folder of installed packages, wherever that is on the path."""
    if module is None or not (file := getattr(module, "__file__", None)) or module.__name__.startswith("pcformer."):
        return False
    path = Path(file)
    root = path.parents[min(module.__name__.count(".") + (path.stem == "__init__"), len(path.parents) - 1)]
    is_installed = path.is_relative_to(sysconfig.get_path("stdlib")) or any(root.glob("*.dist-info"))
    return module.__name__ != "pcformer" and not is_installed


def _code_of(kind: type) -> list[str]:
    module = sys.modules.get(kind.__module__)
    if module is None or not _statements(module):
        return list(_members(vars(kind), {kind}))
    return list(_reachable(module, {kind.__qualname__.partition(".")[0]}, set()))


@cache
def _statements(module: ModuleType) -> list[ast.stmt]:
    """Cached, since an edit to the file does not change the code that this process has imported."""
    try:
        body = ast.parse(Path(module.__file__ or "").read_bytes()).body
    except (AttributeError, OSError, SyntaxError, ValueError):  # A notebook, or a compiled module.
        return []
    # A class may be defined under `if __name__ == "__main__":`, beside the settings of the run.
    guards = [one for one in body if isinstance(one, ast.If) and "__name__" in ast.unparse(one.test)]
    return [one for one in body if one not in guards] + [inner for guard in guards for inner in guard.body]


def _reachable(module: ModuleType, names: set[str] | None, seen: set[str]) -> Iterator[str]:
    """The top-level statements on which these names depend, or all of them, and the user's modules that they import."""
    chosen = statements = _statements(module)
    while names is not None:
        chosen = [statement for statement in statements if (names | {"*"}) & set(_bound_by(statement, module))]
        used = {name for one in chosen for name in _globals_in(symtable(ast.unparse(one), "<statement>", "exec"))}
        if used <= names:
            break
        names |= used
    for statement in chosen:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            aliases = [alias for alias in statement.names if names is None or names & set(_bound_by(alias, module))]
            yield from (f"{getattr(statement, 'module', '')} {ast.unparse(alias)}" for alias in aliases)
        else:
            yield ast.unparse(statement)
        for imported in _imported_by(statement, module):
            if imported.__name__ not in seen:
                seen.add(imported.__name__)
                yield from _reachable(imported, None, seen)


def _globals_in(scope: SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global() and symbol.is_referenced())
    for inner in scope.get_children():
        yield from _globals_in(inner)


def _bound_by(node: ast.AST, module: ModuleType) -> Iterator[str]:
    """The global names that a statement defines, assigns into, or changes by a method such as `update`."""
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            yield node.name
        case ast.alias():
            yield node.asname or node.name.partition(".")[0]
        case ast.Name(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
            yield from (inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name))
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id=name)))):
            if not inspect.ismodule(vars(module).get(name)):
                yield name
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _bound_by(child, module)


def _imported_by(statement: ast.stmt, module: ModuleType) -> Iterator[ModuleType]:
    """The user's own modules: those that are not installed, and those of the same package."""
    names, package = [], module.__name__.partition(".")[0]
    for node in ast.walk(statement):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), module.__package__ or module.__name__)
            names += [origin, *(f"{origin}.{alias.name}" for alias in node.names)]
    for name in names:
        if name in sys.modules and (_is_local(sys.modules[name]) or name.partition(".")[0] == package):
            yield sys.modules[name]


def _members(members: Mapping[str, Any], seen: set[Any]) -> Iterator[str]:
    """For a notebook, which has no file: the constants, classes and functions among these, and those that they use."""
    for name, member in sorted(members.items()):
        if isinstance(member, bool | int | float | str) and not name.startswith("__"):
            yield f"{name} = {member!r}"
        elif isinstance(member, type) and member not in seen and _is_users(member, named=False):
            seen.add(member)
            yield from _members(vars(member), seen)
        elif inspect.isfunction(member) and member not in seen and member.__module__ == "__main__":
            seen.add(member)
            with suppress(OSError):  # A dataclass's methods have no source.
                source = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(member))))
                used = set(_globals_in(symtable(source, "<function>", "exec"))) & member.__globals__.keys()
                yield source
                yield from _members({name: member.__globals__[name] for name in used}, seen)
