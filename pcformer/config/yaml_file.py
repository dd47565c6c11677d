"""YAML, read within stated limits."""

import re
from pathlib import Path
from typing import Any

import yaml

from pcformer.errors import UserError, require

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
# As in settings that were copied from a web page. YAML would take it for a letter.
_NO_BREAK_SPACE = re.compile(rb"^ *([\w.]+:)?\xc2\xa0", re.MULTILINE)


class _Loader(yaml.SafeLoader):
    """YAML as people write it: 1e-3 is a number, while `no` (Norwegian), 12:30 and dates stay text."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        # An alias can expand a small file exponentially.
        if self.check_event(yaml.AliasEvent):
            raise self._refusal("aliases are not supported; write the value out")
        if self.depth >= MAX_DEPTH:
            raise self._refusal(f"nested more than {MAX_DEPTH} levels deep")
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def _refusal(self, problem: str) -> yaml.MarkedYAMLError:
        return yaml.MarkedYAMLError(problem=problem, problem_mark=self.peek_event().start_mark)


class _Dumper(yaml.SafeDumper):
    """Quotes text that this loader, or a stock one, would take for something else."""


_Loader.yaml_implicit_resolvers = {}
for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?",
}.items():
    for _side in _Loader, _Dumper:
        _side.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)


def dump_yaml(content: Any) -> str:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def parse_yaml(text: str | bytes, origin: str) -> Any:
    require(len(text) <= MAX_BYTES, f"{origin} is larger than the limit of {MAX_BYTES // 1024} KiB for settings.")
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{origin}, line {line}: {error.problem}.") from None
    except yaml.YAMLError:
        raise UserError(f"{origin} is not UTF-8 text; save it as UTF-8.") from None


def read_yaml_mapping(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if space := _NO_BREAK_SPACE.search(text):
        line = text.count(b"\n", 0, space.start()) + 1
        raise UserError(f"{path}, line {line}: has a no-break space; type an ordinary one in its place.")
    content = parse_yaml(text, str(path))
    require(content is not None, f"{path} is empty; it should hold settings as `key: value` lines.")
    require(isinstance(content, dict), f"{path} should hold settings as `key: value` lines.")
    return content
