"""Flags made from the fields of an options dataclass, each with its help in its metadata, and lists as flags."""

from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable
from dataclasses import fields
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from pcformer.cli.arguments import Parser


def add_options(parser: Parser, options: Any) -> None:
    for field in fields(options):
        kind = get_args(field.type)[0] if get_origin(field.type) in (Union, UnionType) else field.type
        default = "" if field.default is None or kind is bool else f" (default: {field.default})"
        parser.add_argument(
            f"--{field.name}", default=field.default, help=field.metadata["help"] + default, **_reading(kind)
        )


def read_options(args: Namespace, options: Any) -> Any:
    return options(**{field.name: getattr(args, field.name) for field in fields(options)})


def listed(convert: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    """Reads values with commas between them."""

    def read(text: str) -> list[Any]:
        try:
            return [convert(word.strip()) for word in text.split(",")]
        except ValueError:
            kind = "whole numbers" if convert is int else "numbers"
            raise ArgumentTypeError(f"{text} is not a list of {kind}, such as 1,2") from None

    return read


def _reading(kind: Any) -> dict[str, Any]:
    if kind is bool:
        return {"action": "store_true"}
    if get_origin(kind) is Literal:
        return {"choices": get_args(kind)}
    if get_origin(kind) is list:
        return {"type": listed(float), "metavar": "X,X"}
    return {"type": kind, "metavar": {int: "N", float: "X", str: "TEXT"}[kind]}
